"""Write one SOG, zipped or as a folder. Images and codebooks span the cloud, so it is one task."""

from dataclasses import replace

import xarray as xr

from splatflow.core.errors import SplatflowError, warn
from splatflow.core.written import Written
from splatflow.engine.workspace.workspace import Job
from splatflow.formats.sog import encode as sog_encode
from splatflow.formats.sog.archive import zip_files
from splatflow.formats.sog.decode import META_NAME, MODELS, USUAL_FILES
from splatflow.splats.schema import coeffs_in, splat_variables
from splatflow.splats.sort import sizing as plan
from splatflow.splats.sort.arrange import Arrangement, Sink
from splatflow.splats.sort.records import Lossless, Rows
from splatflow.splats.writers import lossy
from splatflow.splats.writers.common import (
    Options,
    Outline,
    comments_for,
    surveyed_job,
    warn_of_extras,
)
from splatflow.storage.location import Location

_NOTICEABLE_SHARE = 0.05


def estimate(cloud: xr.Dataset, options: Options) -> tuple[Arrangement, float]:
    """Return the arrangement, and the output's usual bytes a splat."""
    coeffs = _coeffs(cloud, options)
    if coeffs < coeffs_in(cloud):
        cloud = cloud.isel(coeff=slice(coeffs))
    layout = Lossless.of(cloud, splat_variables(cloud))
    palette = min(1, sog_encode.MAX_PALETTE / max(1, cloud.sizes["splat"]))
    size = 13.5 + (2 + 3 * coeffs * palette) * (coeffs > 0)
    return Arrangement(cloud, options.order or "morton", Sink(layout)), size


def outline(cloud: xr.Dataset, options: Options) -> Outline:
    arrangement, _ = estimate(cloud, options)
    # Filters may keep few enough. Until they have run, only the least that it takes is known.
    count = 1 if "keep" in cloud.variables else arrangement.count
    sog_encode.check_count(count)
    peak = _task_bytes(arrangement, count, _coeffs(cloud, options))
    return Outline("Encoding", tasks=1, task_bytes=peak)


def write(cloud: xr.Dataset, destination: Location, options: Options) -> Written:
    arrangement, row_bytes = estimate(cloud, options)
    version, zipped = _version(options), destination.name.lower() != META_NAME
    coeffs = _coeffs(cloud, options)
    model = MODELS.get(str(cloud.attrs.get("render_mode")))
    comments = comments_for(cloud)
    images = () if zipped else USUAL_FILES
    with surveyed_job(cloud, arrangement, destination, options, (version, comments), images) as job:
        sog_encode.check_count(arrangement.count)
        _plan_one_task(job, arrangement, coeffs)
        job.need_space(
            output=int(1.5 * row_bytes * arrangement.count), scratch=arrangement.scratch_bytes
        )
        warn_of_extras(cloud)
        if coeffs < coeffs_in(cloud):
            warn("Dropped the fourth band of harmonics, which needs --sog-version 3.")
        settings = version, model, comments, job.staged, zipped
        ((tally, displaced),) = arrangement.run(
            "Encoding", _encode, *settings, ranges=[(0, arrangement.count)]
        )
        if displaced > _NOTICEABLE_SHARE:
            warn(
                f"SOG has 16 bits an axis, which moves {displaced:.0%} of these splats by more "
                "than their own size. Crop far splats, or write .compressed.ply or streamed SOG."
            )
        return lossy.finished(job, arrangement, [tally], "SOG", obsolete=images)


def _version(options: Options) -> int:
    return 2 if options.sog_version is None else options.sog_version


def _coeffs(cloud: xr.Dataset, options: Options) -> int:
    sog_encode.check_version(version := _version(options))
    return min(coeffs_in(cloud), sog_encode.MAX_COEFFS[version])


def _task_bytes(arrangement: Arrangement, count: int, coeffs: int) -> int:
    """The records, the block made of them, and the encoder's own needs."""
    work = replace(arrangement.work(remote=False), rows=count)
    encoding = count * work.record_bytes + sog_encode.encode_bytes(count, coeffs)
    return plan.range_bytes(work, count, plan.WINDOW_ROWS) + encoding


def _plan_one_task(job: Job, arrangement: Arrangement, coeffs: int) -> None:
    """Refuse before the sort if the kept splats do not fit, and leave room for them if they do."""
    count = arrangement.count
    peak = _task_bytes(arrangement, count, coeffs)
    try:
        job.budget.require(peak, f"one SOG file of {count:,} splats")
    except SplatflowError as error:
        raise SplatflowError(
            f"{error} Or write streamed SOG (lod-meta.json) or SPZ, which are made in pieces."
        ) from None
    # With this, the sort keeps its runs in memory only if they fit beside the task.
    arrangement.plan = replace(arrangement.plan, write_bytes=peak)


def _encode(
    rows: Rows, version: int, model: str | None, comments: list[str], target: Location, zipped: bool
) -> tuple[lossy.Tally, float]:
    block = lossy.only_valid(rows.block())
    tally = lossy.Tally(len(block["position"]))
    lossy.valid_count([tally])
    files = sog_encode.encode_sog(block, version=version, model=model, comments=comments)
    if zipped:
        target.write(zip_files(files))
    else:
        for name, data in files.items():
            (target if name == META_NAME else target.parent / name).write(data)
    return tally, sog_encode.displaced_share(block)
