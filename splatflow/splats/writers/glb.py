"""Write a `.glb` with `KHR_gaussian_splatting`, turned to stand in glTF's axes."""

from functools import partial

from splatflow.core.errors import SplatflowError, warn
from splatflow.core.sizes import format_size
from splatflow.core.written import Written
from splatflow.engine.job import Job
from splatflow.engine.plan import Plan, PlanContext
from splatflow.engine.workspace.joining import joining
from splatflow.engine.workspace.workspace import Workspace
from splatflow.formats.gltf.container import MOST_BYTES
from splatflow.formats.gltf.splats import MOST_COEFFS, encode_tables, plain_frame, row_widths
from splatflow.formats.splat_values import Array, Block, Clamped
from splatflow.splats.cloud import Cloud
from splatflow.splats.edits.transforms import with_coeffs
from splatflow.splats.sort.arrange import Arrangement
from splatflow.splats.writers import lossy
from splatflow.splats.writers.gltf_placement import GltfPlacement
from splatflow.splats.writers.labels import warn_of_extras
from splatflow.storage.location import Location

_JSON_BYTES = 20_000


def write(cloud: Cloud, destination: Location, order: str = "keep") -> Job[Written]:
    held, placement = with_coeffs(cloud, MOST_COEFFS), GltfPlacement.local(cloud)
    widths = row_widths(held.coeffs)
    rows = Arrangement(held, order, lossy.sliced_sink(held, 2 * sum(widths)))

    def plan(context: PlanContext) -> Plan[Written]:
        size = rows.count * sum(widths)
        if rows.is_counted and size > MOST_BYTES - _JSON_BYTES:
            raise SplatflowError(
                f"A .glb ends at 4 GiB, and {rows.count:,} splats need {format_size(size)}. Write "
                "3D Tiles (tileset.json), or use --decimate or --sh-degree."
            )
        encoding = lossy.encoding(rows, partial(_encode, placement), sum(widths), context)
        file = joining(destination, size, len(rows.spans()) * len(widths), context)

        def run(workspace: Workspace) -> Written:
            warn_of_gltf_losses(cloud)
            tables, tallies = encoding.run(workspace)
            written = lossy.written(rows, tallies, "glTF")
            box = lossy.box_of(tallies)
            shift = placement.anchor.tolist()
            head, tail = plain_frame(written.count, held.coeffs, box, shift, placement.extras)
            file.run(workspace, [head, *(span for table in tables for span in table), tail])
            return written

        return Plan([encoding, file], run)

    return rows.job(destination, plan)


def warn_of_gltf_losses(cloud: Cloud) -> None:
    warn_of_extras(cloud)
    if cloud.coeffs > MOST_COEFFS:
        warn("Dropped the fourth band of harmonics, which glTF cannot hold. SPZ keeps it.")


def _encode(placement: GltfPlacement, block: Block) -> tuple[list[Array], Clamped]:
    return encode_tables(placement.to_gltf(block)), Clamped()
