"""Write a `.splat` file."""

from splatflow.core.errors import warn
from splatflow.core.written import Written
from splatflow.engine.job import Job
from splatflow.engine.plan import Plan, Setting
from splatflow.engine.workspace.joining import joining
from splatflow.engine.workspace.workspace import Workspace
from splatflow.formats.dot_splat import RECORD, encode_splat
from splatflow.formats.splat_values import Clamped
from splatflow.splats.cloud import Cloud
from splatflow.splats.edits.transforms import with_coeffs
from splatflow.splats.sort.arrange import Arrangement
from splatflow.splats.sort.records import Rows
from splatflow.splats.writers import lossy
from splatflow.splats.writers.labels import warn_of_lost_attributes
from splatflow.storage.location import Location
from splatflow.storage.pieces import Span
from splatflow.storage.requests import requests_to_write


def write(cloud: Cloud, destination: Location, order: str = "keep") -> Job[Written]:
    sink = lossy.sliced_sink(with_coeffs(cloud, 0), 2 * RECORD.itemsize)
    rows = Arrangement(cloud, order, sink)

    def plan(setting: Setting) -> Plan[Written]:
        size, spans = rows.count * RECORD.itemsize, rows.spans()
        writes = sum(requests_to_write(setting.scratch, len(at) * RECORD.itemsize) for at in spans)
        encoding = rows.ranges("Encoding", scratch_bytes=size, requests=writes)
        file = joining(destination, size, len(spans), setting)

        def run(workspace: Workspace) -> Written:
            warn_of_lost_attributes(cloud, ".splat")
            if cloud.coeffs:
                warn(
                    "Dropped the higher harmonics, which .splat cannot hold. SPZ and SOG keep them."
                )
            folder = workspace.folder("encoded")
            pieces, tallies = zip(*encoding.run(workspace, _encode, folder), strict=True)
            written = lossy.written(rows, tallies, ".splat")
            file.run(workspace, [Span(folder / name, 0, size) for name, size in pieces if size])
            return written

        return Plan([encoding, file], run)

    return rows.job(destination, plan)


def _encode(rows: Rows, folder: Location) -> tuple[tuple[str, int], lossy.Tally]:
    pieces, clamped = [], Clamped()
    for block in lossy.valid_slices(rows):
        records, more = encode_splat(block)
        pieces.append(records.view("u1"))
        clamped += more
    name = str(rows.start)
    size = (folder / name).write(*pieces)
    return (name, size), lossy.Tally(size // RECORD.itemsize, dict(clamped))
