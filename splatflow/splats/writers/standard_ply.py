"""Write a standard 3DGS PLY."""

import math
from contextlib import nullcontext
from functools import partial
from typing import Any

import numpy as np

from splatflow.core.errors import SplatflowError, warn
from splatflow.core.sizes import cut
from splatflow.core.written import Written
from splatflow.engine.calls import Call
from splatflow.engine.job import Job
from splatflow.engine.plan import Plan, PlanContext, Stage
from splatflow.engine.workspace.joining import filling
from splatflow.engine.workspace.workspace import Workspace
from splatflow.formats.ply.comments import format_comments
from splatflow.formats.ply.dialect import PLAIN_NAME
from splatflow.formats.ply.header import Element, Property, format_header, properties_by_variable
from splatflow.formats.splat_values import EXCESS, Array, Block, whole_opacity
from splatflow.splats.cloud import WINDOW_ROWS, Cloud, PackedFile, PackedSource
from splatflow.splats.excess import by_opacity, limit_opacity
from splatflow.splats.sort.arrange import Arrangement, Sink
from splatflow.splats.sort.records import Lossless, RecordField, Rows, StreamedRows
from splatflow.splats.writers.labels import warn_of_extras
from splatflow.storage.location import Location
from splatflow.storage.page_cache import releasing_behind
from splatflow.storage.pieces import Assembler

_NORMALS = slice(3, 6)
# Rows that go from a packed file to the output at once. Twice as many are slower to write.
_DECODED_ROWS = 32_768
# PLY has no such types of its own, and most readers refuse the names that some writers gave them.
_WIDENED = {"b1": "u1", "i8": "f8", "u8": "f8", "f2": "f4"}
# Turning the axes x to y to z, once or twice, brings the first or the second to the third place.
_CYCLES = np.array([[0.5, 0.5, 0.5, 0.5], [0.5, -0.5, -0.5, -0.5], [1, 0, 0, 0]], np.float32)


def write(
    cloud: Cloud,
    destination: Location,
    order: str = "keep",
    extra_properties: bool = False,
    two_scales: bool = False,
    opacity_logits: bool = False,
) -> Job[Written]:
    job = partial(_job, destination, order, extra_properties, two_scales)
    if opacity_logits or not cloud.has(EXCESS):
        return job(limit_opacity(cloud))
    note = "opacity_linear. For readers that do not know it, pass --opacity-logits"
    return by_opacity(cloud, job(cloud), job(cloud.without(EXCESS)), note)


def _job(
    destination: Location, order: str, extra_properties: bool, two_scales: bool, cloud: Cloud
) -> Job[Written]:
    held = _thinnest_last(cloud) if two_scales else cloud
    if is_linear := cloud.has(EXCESS):
        linear = cloud.mapped(whole_opacity, ["opacity_logit"], np.float32)
        held = held.with_columns(opacity_logit=linear).without(EXCESS)
    layout, found = _layout(held, cloud.extras if extra_properties else [], is_linear)
    if two_scales:
        del found["scale_2"]
    properties = [Property(name, _WIDENED.get(kind, kind)) for name, (kind, _) in found.items()]
    kinds, offsets = zip(*found.values(), strict=True)
    stored = np.dtype(
        {"names": [*found], "formats": kinds, "offsets": offsets, "itemsize": 4 * layout.words}
    )
    row = np.dtype([(prop.name, f"<{prop.type}") for prop in properties])
    window_bytes = 8 * layout.words + row.itemsize * (row != stored)
    sink = Sink(layout, fixed_bytes=window_bytes * min(WINDOW_ROWS, cloud.count), streams=True)
    rows = Arrangement(held, order, sink)
    is_as_read = order == "keep" and not held.filters
    source = held.details(PackedSource, layout.variables) if is_as_read else None
    packed = source if source and source.files else None

    def plan(context: PlanContext) -> Plan[Written]:
        comments = format_comments(cloud.origin, cloud.attrs)
        header = format_header(comments, [Element("vertex", rows.count, properties)])
        if packed:
            writing = _unpacking(packed, layout, cloud, context)
            spans, step = [run for file in packed.files for run in file.runs], _DECODED_ROWS
        else:
            writing, spans, step = rows.ranges("Writing"), rows.spans(), WINDOW_ROWS
        writes = [row.itemsize * n for span in spans for n in cut(len(span), step)]
        file = filling(destination, len(header) + row.itemsize * rows.count, writes, context)

        def run(workspace: Workspace) -> Written:
            if not extra_properties:
                warn_of_extras(cloud)
            if two_scales and cloud.attrs.get("render_mode") != "2dgs":
                warn("These splats are not 2DGS, so each was flattened along its thinnest axis.")
            with file.run(workspace) as parts:
                parts.write(0, header)
                how = () if packed else (_write_rows, stored, row)
                writing.run(workspace, *how, parts, len(header))
            return rows.written()

        return Plan([writing, file], run)

    identity = rows.identity, bool(packed)
    return rows.job(destination, plan, identity=identity, unpacks=source is not None)


def _unpacking(
    packed: PackedSource, layout: Lossless, cloud: Cloud, context: PlanContext
) -> Plan[Any]:
    """Plan a task for each of the source's files, which decodes it straight into rows."""
    files = sorted(packed.files, key=lambda file: -file.decoding_bytes)
    stage = Stage(
        "Writing",
        files,
        # Harmonics are looked up and turned in tables of their own.
        files[0].decoding_bytes + 3 * 4 * layout.words * _DECODED_ROWS,
        requests=packed.requests,
        purpose=f"unpacking the images of {cloud.inputs[0]}",
    )
    room = max(stage.task_bytes, context.budget.task_bytes)

    def run(workspace: Workspace, output: Assembler, body_at: int) -> None:
        with releasing_behind(output.location.url) if output.in_place else nullcontext():
            workspace.run(
                stage, lambda file: Call(_write_file, file, layout, room, output, body_at)
            )

    return Plan([stage], run)


def _layout(
    cloud: Cloud, extras: list[str], is_linear: bool
) -> tuple[Lossless, dict[str, tuple[str, int]]]:
    """Return the record, and the type and the byte offset in it of each property."""
    fields, words, found = {}, 0, {}
    groups = {name: names for name, names in properties_by_variable(cloud.coeffs).items() if names}
    if is_linear:
        groups["opacity_logit"] = ["opacity_linear"]
    taken = {name for names in groups.values() for name in names}
    for variable, names in [*groups.items(), *((n, _names(cloud, n, taken)) for n in extras)]:
        column = cloud.columns["position" if names[0] == "nx" else variable]
        dtype = column.dtype if variable in extras else np.dtype("f4")
        field = RecordField(words, column.shape, dtype.name)
        if names[0] != "nx":
            fields[variable] = field
        for index, name in enumerate(names):
            found[name] = dtype.str[1:], 4 * words + index * dtype.itemsize
        words += field.words
    return Lossless(fields, words), found


def _names(cloud: Cloud, variable: str, taken: set[str]) -> list[str]:
    """Return the properties of an extra variable, and add them to those `taken`."""
    column = cloud.columns[variable]
    names = [f"{variable}_{at}" for at in range(math.prod(column.shape))]
    names = names if column.shape else [variable]
    if column.dtype.kind not in "biuf" or column.dtype.itemsize > 8 or not names:
        raise SplatflowError(
            f"A PLY holds booleans and numbers, but {variable!r} is {column.dtype} of shape "
            f"{(cloud.count, *column.shape)}. Convert it or drop it."
        )
    if not PLAIN_NAME.fullmatch(variable) or not taken.isdisjoint(map(str.lower, names)):
        raise SplatflowError(f"A PLY cannot have an extra property {names[0]!r:.60}. Rename it.")
    taken.update(map(str.lower, names))
    return names


def _thinnest_last(cloud: Cloud) -> Cloud:
    """Return the same splats with their axes renamed, so that the third scale is the least."""
    return cloud.with_columns(
        log_scale=cloud.mapped(_cycled_scales, ["log_scale"], np.float32, (3,)),
        rotation=cloud.mapped(_cycled_rotations, ["log_scale", "rotation"], np.float32, (4,)),
    )


def _thinnest(block: Block) -> Array:
    return np.asarray(2 - block["log_scale"][:, ::-1].argmin(axis=1))


def _cycled_scales(block: Block) -> Array:
    return np.take_along_axis(block["log_scale"], (_thinnest(block)[:, None] + [1, 2, 3]) % 3, 1)


def _cycled_rotations(block: Block) -> Array:
    thinnest = _thinnest(block)
    (a, b, c, d), (w, x, y, z) = block["rotation"].T, _CYCLES[thinnest].T
    with np.errstate(all="ignore"):
        product = [
            a * w - b * x - c * y - d * z,
            a * x + b * w + c * z - d * y,
            a * y - b * z + c * w + d * x,
            a * z + b * y - c * x + d * w,
        ]
    return np.where(thinnest[:, None] == 2, block["rotation"], np.stack(product, axis=1))


def _write_file(
    source: PackedFile, layout: Lossless, room: int, file: Assembler, body_at: int
) -> None:
    columns = {name: field.offset for name, field in layout.columns.items()}
    table = np.zeros((_DECODED_ROWS, layout.words), np.float32)
    for start, window in source.windows(columns, table, room):
        file.write(body_at + 4 * layout.words * start, window)


def _write_rows(
    rows: Rows | StreamedRows,
    stored: np.dtype[np.void],
    row: np.dtype[np.void],
    file: Assembler,
    body_at: int,
) -> None:
    at = body_at + rows.start * row.itemsize
    for window in rows.record_windows():
        window[:, _NORMALS].view("V12")[:] = bytes(12)  # As one item, which is far quicker.
        packed = window.view(stored).astype(row, copy=False).view(np.uint8)
        file.write(at, packed)
        at += packed.nbytes
