"""Write a standard 3DGS PLY. The sort's record is the file's own row."""

import numpy as np

from splatflow.core.sizes import cut
from splatflow.core.written import Written
from splatflow.engine.job import Job
from splatflow.engine.plan import Plan, Setting
from splatflow.engine.workspace.joining import filling
from splatflow.engine.workspace.workspace import Workspace
from splatflow.formats.ply.standard import properties_by_variable, standard_header
from splatflow.splats.cloud import WINDOW_ROWS, Cloud
from splatflow.splats.sort.arrange import Arrangement, Sink
from splatflow.splats.sort.records import Lossless, RecordField, Rows
from splatflow.splats.writers.labels import comments_for, warn_of_lost_comments
from splatflow.storage.location import Location
from splatflow.storage.pieces import Assembler

_NORMALS = slice(3, 6)


def write(cloud: Cloud, destination: Location, order: str = "keep") -> Job[Written]:
    fields, words = {}, 0
    for name, properties in properties_by_variable(cloud.coeffs).items():
        if properties and name != "normal":
            fields[name] = RecordField(words, cloud.columns[name].shape, "float32")
        words += len(properties)
    sink = Sink(Lossless(fields, words), fixed_bytes=8 * words * min(WINDOW_ROWS, cloud.count))
    rows = Arrangement(cloud, order, sink)

    def plan(setting: Setting) -> Plan[Written]:
        header = standard_header(rows.count, cloud.coeffs, comments_for(cloud))
        writing = rows.ranges("Writing")
        writes = [4 * words * n for span in rows.spans() for n in cut(len(span), WINDOW_ROWS)]
        file = filling(destination, len(header) + 4 * words * rows.count, writes, setting)

        def run(workspace: Workspace) -> Written:
            warn_of_lost_comments(cloud)
            with file.run(workspace) as parts:
                parts.write(0, header)
                writing.run(workspace, _write_rows, parts, len(header))
            return rows.written()

        return Plan([writing, file], run)

    return rows.job(destination, plan)


def _write_rows(rows: Rows, file: Assembler, body_at: int) -> None:
    for start in range(0, len(rows), WINDOW_ROWS):
        window = np.take(rows.records, rows.order[start : start + WINDOW_ROWS], axis=0)
        window[:, _NORMALS] = 0
        file.write(body_at + (rows.start + start) * window[0].nbytes, window)
