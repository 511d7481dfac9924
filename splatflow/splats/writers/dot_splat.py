"""Write a `.splat` file."""

from splatflow.core.errors import warn
from splatflow.core.written import Written
from splatflow.engine.job import Job
from splatflow.engine.plan import Plan, PlanContext
from splatflow.engine.workspace.joining import joining
from splatflow.engine.workspace.workspace import Workspace
from splatflow.formats.dot_splat import RECORD, encode_splat
from splatflow.formats.splat_values import Array, Block, Clamped
from splatflow.splats.cloud import Cloud
from splatflow.splats.edits.transforms import with_coeffs
from splatflow.splats.sort.arrange import Arrangement
from splatflow.splats.writers import lossy
from splatflow.splats.writers.labels import warn_of_lost_attributes
from splatflow.storage.location import Location


def write(cloud: Cloud, destination: Location, order: str = "keep") -> Job[Written]:
    sink = lossy.sliced_sink(with_coeffs(cloud, 0), 2 * RECORD.itemsize)
    rows = Arrangement(cloud, order, sink)

    def plan(context: PlanContext) -> Plan[Written]:
        encoding = lossy.encoding(rows, _encode, RECORD.itemsize, context)
        file = joining(destination, rows.count * RECORD.itemsize, len(rows.spans()), context)

        def run(workspace: Workspace) -> Written:
            warn_of_lost_attributes(cloud, ".splat")
            if cloud.coeffs:
                warn(
                    "Dropped the higher harmonics, which .splat cannot hold. SPZ and SOG keep them."
                )
            (records,), tallies = encoding.run(workspace)
            written = lossy.written(rows, tallies, ".splat")
            file.run(workspace, records)
            return written

        return Plan([encoding, file], run)

    return rows.job(destination, plan)


def _encode(block: Block) -> tuple[list[Array], Clamped]:
    records, clamped = encode_splat(block)
    return [records.view("u1")], clamped
