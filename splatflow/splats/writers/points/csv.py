"""Write a CSV with splat-transform's columns, which are a PLY's, and any extra variables."""

from collections.abc import Mapping

import numpy as np

from splatflow.core.errors import SplatflowError, warn
from splatflow.core.written import Written
from splatflow.engine.job import Job
from splatflow.engine.plan import Plan, PlanContext
from splatflow.engine.workspace.joining import joining
from splatflow.engine.workspace.workspace import Workspace
from splatflow.formats.csv_rows import format_rows
from splatflow.formats.ply.header import properties_by_variable
from splatflow.formats.splat_values import Array
from splatflow.formats.spreadsheet import as_text
from splatflow.splats.cloud import Cloud
from splatflow.splats.frames import NEEDS_AN_ORIGIN, frame_of
from splatflow.splats.sort.arrange import Arrangement, Sink
from splatflow.splats.sort.records import Lossless, Rows
from splatflow.splats.writers.points.extras import ExtraColumn, extra_columns
from splatflow.storage.location import Location
from splatflow.storage.pieces import Span, spilled
from splatflow.storage.requests import requests_to_write

_USUAL_BYTES, _MOST_BYTES = 11, 16
_VALUES_AT_ONCE = 2**17


def write(cloud: Cloud, destination: Location, order: str = "keep") -> Job[Written]:
    groups = {n: at for n, at in properties_by_variable(cloud.coeffs).items() if n in cloud.columns}
    groups.pop("normal", None)
    names, extras = [name for each in groups.values() for name in each], extra_columns(cloud, "CSV")
    if twice := sorted({name.lower() for name in extras} & {*names}):
        raise SplatflowError(f"A CSV cannot have an extra column {twice[0]!r}. Rename it.")
    header = (",".join(map(as_text, [*names, *extras])) + "\n").encode()
    # A scene from the globe is in its own level frame, to which its origin cannot be added.
    frame = frame_of(cloud)
    origin = np.array((not frame.is_earth_centred and frame.origin) or (0.0, 0.0, 0.0))
    width = len(names) + len(extras)
    wide = 3 * int(origin.any()) + sum(column.dtype.itemsize > 4 for column in extras.values())
    layout = Lossless.of(cloud.columns, [*groups, *cloud.extras])
    sink = Sink(layout, row_bytes=_MOST_BYTES * (width + wide), fixed_bytes=80 * _VALUES_AT_ONCE)
    rows = Arrangement(cloud, order, sink)

    def plan(context: PlanContext) -> Plan[Written]:
        line, spans = _USUAL_BYTES * width, rows.spans()
        encoding = rows.ranges(
            "Encoding",
            scratch_bytes=rows.count * line,
            requests=sum(requests_to_write(context.scratch, len(at) * line) for at in spans),
            gil_bound=all(at.is_local for at in (context.scratch, *cloud.inputs)),
        )
        file = joining(destination, rows.count * line, len(spans), context)

        def run(workspace: Workspace) -> Written:
            if frame.is_earth_centred:
                warn("CSV cannot say where on the globe this scene stands. Give a map as --to-crs.")
            elif frame.crs:
                warn(f"CSV has no place for the CRS {frame.crs:.60}. Give it as --crs to open it.")
            step, folder = max(1, _VALUES_AT_ONCE // width), workspace.folder("lines")
            lines = encoding.run(workspace, _encode, [*groups], extras, origin, step, folder)
            file.run(workspace, [header, *lines])
            return rows.written()

        return Plan([encoding, file], run)

    return rows.job(destination, plan)


def _encode(
    rows: Rows,
    variables: list[str],
    extras: Mapping[str, ExtraColumn],
    origin: Array,
    step: int,
    folder: Location,
) -> Span:
    texts = []
    for start in range(0, len(rows), step):
        block = rows.block(start, start + step)
        if origin.any():
            world = block["position"] + origin
            block["position"] = world.round(6) if abs(origin).max() > NEEDS_AN_ORIGIN else world
        tables = [*(block[name] for name in variables), *(at.of(block) for at in extras.values())]
        texts.append(format_rows([table.reshape(len(table), -1) for table in tables]))
    return spilled(folder / str(rows.start), *texts)
