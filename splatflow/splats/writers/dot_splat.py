"""Write a `.splat` file."""

import xarray as xr

from splatflow.core.errors import warn
from splatflow.core.written import Written
from splatflow.formats.dot_splat import RECORD, encode_splat
from splatflow.formats.splat_values import Clamped
from splatflow.splats.schema import coeffs_in
from splatflow.splats.sort.arrange import Arrangement
from splatflow.splats.sort.records import Rows
from splatflow.splats.writers import lossy
from splatflow.splats.writers.common import Options, Outline, surveyed_job, warn_of_extras
from splatflow.storage.location import Location
from splatflow.storage.pieces import Span


def estimate(cloud: xr.Dataset, options: Options) -> tuple[Arrangement, float]:
    """Return the arrangement, and the output's bytes a splat."""
    sink = lossy.sliced_sink(cloud.drop_vars("sh_rest", errors="ignore"), 2 * RECORD.itemsize)
    return Arrangement(cloud, options.order or "keep", sink), RECORD.itemsize


def outline(cloud: xr.Dataset, options: Options) -> Outline:
    size = cloud.sizes["splat"] * RECORD.itemsize
    return Outline("Encoding", later={"Joining": 1}, scratch_bytes=size)


def write(cloud: xr.Dataset, destination: Location, options: Options) -> Written:
    arrangement, _ = estimate(cloud, options)
    with surveyed_job(cloud, arrangement, destination, options) as job:
        warn_of_extras(cloud)
        lossy.warn_of_lost_attributes(cloud, ".splat")
        if coeffs_in(cloud):
            warn("Dropped the higher harmonics, which .splat cannot hold. SPZ and SOG keep them.")
        size = arrangement.count * RECORD.itemsize
        job.need_space(output=size, scratch=size + arrangement.scratch_bytes)
        spans, tallies = zip(*arrangement.run("Encoding", _encode, job.scratch), strict=True)
        lossy.valid_count(tallies)
        job.concatenate([Span(job.scratch / name, 0, size) for name, size in spans if size])
        return lossy.finished(job, arrangement, tallies, ".splat")


def _encode(rows: Rows, scratch: Location) -> tuple[tuple[str, int], lossy.Tally]:
    pieces, clamped = [], Clamped()
    for block in lossy.valid_slices(rows):
        records, more = encode_splat(block)
        pieces.append(records.view("u1"))
        clamped += more
    name = f"encoded/{rows.start}"
    size = (scratch / name).write(*pieces)
    return (name, size), lossy.Tally(size // RECORD.itemsize, dict(clamped))
