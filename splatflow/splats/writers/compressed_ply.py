"""Write a compressed PLY: any rows give three pieces, whose places follow from the count."""

from functools import partial

import xarray as xr

from splatflow.core.sizes import ceil_div
from splatflow.core.written import Written
from splatflow.formats.ply.compressed import CHUNK_ROWS, Packed, compressed_header
from splatflow.splats.schema import coeffs_in
from splatflow.splats.sort.arrange import Arrangement
from splatflow.splats.writers.common import (
    Options,
    Outline,
    comments_for,
    committed,
    surveyed_job,
    warn_of_extras,
)
from splatflow.splats.writers.packing import Packer
from splatflow.storage.location import Location
from splatflow.storage.pieces import Assembler


def estimate(cloud: xr.Dataset, options: Options) -> tuple[Arrangement, float]:
    """Return the arrangement, and the output's bytes a splat."""
    return Packer(cloud, options.order).arrangement, 16 + 72 / CHUNK_ROWS + 3 * min(
        coeffs_in(cloud), 15
    )


def outline(cloud: xr.Dataset, options: Options) -> Outline:
    original = Packer(cloud, options.order).original
    return Outline("Copying", len(original.ranges())) if original else Outline("Encoding")


def write(cloud: xr.Dataset, destination: Location, options: Options) -> Written:
    packer = Packer(cloud, options.order)
    arrangement, comments = packer.arrangement, comments_for(cloud)
    with surveyed_job(cloud, arrangement, destination, options, comments) as job:
        warn_of_extras(cloud)
        count = arrangement.count
        header = compressed_header(count, packer.coeffs, comments, packer.chunk_floats)
        vertices_at = len(header) + 4 * packer.chunk_floats * ceil_div(count, CHUNK_ROWS)
        sh_at = vertices_at + 16 * count
        size = sh_at + 3 * packer.coeffs * count
        job.need_space(output=size, scratch=arrangement.scratch_bytes)
        file = job.file(size)
        file.write(0, header)
        place = partial(_place, file, len(header), vertices_at, sh_at)
        # Elsewhere each write is a file or a request of its own.
        packer.run(job, place, by_window=file.in_place)
        return committed(job, arrangement)


def _place(
    file: Assembler, chunks_at: int, vertices_at: int, sh_at: int, start: int, tables: Packed
) -> None:
    file.write(chunks_at + start // CHUNK_ROWS * tables.chunks[0].nbytes, tables.chunks)
    file.write(vertices_at + 16 * start, tables.vertices)
    if tables.sh is not None:
        file.write(sh_at + start * tables.sh.shape[1], tables.sh)
