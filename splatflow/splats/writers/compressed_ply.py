"""Write a PlayCanvas compressed PLY. Each task writes its chunks, vertices and harmonics."""

from functools import partial

from splatflow.core.sizes import ceil_div
from splatflow.core.written import Written
from splatflow.engine.job import Job
from splatflow.engine.plan import Plan, PlanContext
from splatflow.engine.workspace.joining import filling
from splatflow.engine.workspace.workspace import Workspace
from splatflow.formats.ply.comments import format_comments
from splatflow.formats.ply.compressed import CHUNK_ROWS, Packed, compressed_header
from splatflow.splats.cloud import Cloud
from splatflow.splats.writers.labels import warn_of_extras
from splatflow.splats.writers.packing import Packer
from splatflow.storage.location import Location
from splatflow.storage.pieces import Assembler


def write(cloud: Cloud, destination: Location, order: str | None = None) -> Job[Written]:
    packer = Packer(cloud, order)
    rows, chunk_bytes = packer.rows, 4 * packer.chunk_floats

    def plan(context: PlanContext) -> Plan[Written]:
        comments = format_comments(cloud.origin, cloud.attrs)
        header = compressed_header(rows.count, packer.coeffs, comments, packer.chunk_floats)
        vertices_at = len(header) + chunk_bytes * ceil_div(rows.count, CHUNK_ROWS)
        sh_at = vertices_at + 16 * rows.count
        packing = packer.plan()
        widths = [chunk_bytes / CHUNK_ROWS, 16, 3 * packer.coeffs][: 3 if packer.coeffs else 2]
        writes = [int(len(span) * width) for span in packing.stages()[-1].tasks for width in widths]
        file = filling(destination, sh_at + 3 * packer.coeffs * rows.count, writes, context)

        def run(workspace: Workspace) -> Written:
            warn_of_extras(cloud)
            with file.run(workspace) as parts:
                parts.write(0, header)
                place = partial(_place, parts, len(header), vertices_at, sh_at)
                # Elsewhere each write is a file or a request of its own.
                packing.run(workspace, place, by_window=parts.in_place)
            return rows.written()

        return Plan([packing, file], run)

    return rows.job(destination, plan)


def _place(
    file: Assembler, chunks_at: int, vertices_at: int, sh_at: int, start: int, tables: Packed
) -> None:
    file.write(chunks_at + start // CHUNK_ROWS * tables.chunks[0].nbytes, tables.chunks)
    file.write(vertices_at + 16 * start, tables.vertices)
    if tables.sh is not None:
        file.write(sh_at + start * tables.sh.shape[1], tables.sh)
