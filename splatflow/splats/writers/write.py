"""`write_cloud`: the output's name picks the writer."""

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from splatflow.core.errors import SplatflowError
from splatflow.core.records import Output, load, output_for, taking_options_of
from splatflow.core.resources import Resources
from splatflow.core.written import Written
from splatflow.engine.job import Job
from splatflow.splats.catalog.outputs import COARSENESS, OUTPUTS, has_levels, merges
from splatflow.splats.cloud import Cloud
from splatflow.splats.datasets import from_dataset
from splatflow.splats.frames import stating_up
from splatflow.splats.writers.conventions import converted, with_known_up
from splatflow.storage.address import PathLike
from splatflow.storage.location import Location

if TYPE_CHECKING:
    import xarray as xr

_GOALS = {"max_size", "min_psnr"}


@taking_options_of(OUTPUTS)
def write_cloud(
    cloud: "xr.Dataset",
    destination: PathLike,
    *,
    resources: Resources | None = None,
    overwrite: bool = False,
    **options: Any,
) -> Written:
    """Compute a cloud's kept splats and write them. The output appears whole or not at all.

    Args:
        cloud: Any Dataset of the cloud schema, backed by numpy or by dask in any chunks.
        destination: A path or URL. Its name picks the format, as ``scan.compressed.ply`` or
            ``site/tileset.json`` does.
        {options}
        overwrite: Replace an earlier output, once the new one is whole.

    >>> cloud = splatflow.open_cloud("scan.ply")
    >>> splatflow.write_cloud(cloud, "scan.compressed.ply").count == cloud.sizes["splat"]
    True
    """
    return cloud_job(from_dataset(cloud), destination, **options).run(resources, overwrite)


def cloud_job(cloud: Cloud, destination: PathLike | Location, **options: Any) -> Job[Written]:
    location = Location.of(destination)
    format, options = output_for(OUTPUTS, location.name, location, options)
    if "refit" in options and not merges(format, options):
        raise SplatflowError(
            f"There is nothing to refit, since no splats are merged for {location}. Give --refit "
            "with --decimate, --max-size or --min-psnr, or for an output with levels."
        )
    cloud = converted(stating_up(cloud, options.pop("up", None)), format.conventions)
    write = partial(_job, format, options, location=location)
    if any(option == format.conventions.unnamed_with for option in options.items()):
        return write(cloud)
    return with_known_up(cloud, format.conventions, write)


def _job(format: Output, options: dict[str, Any], cloud: Cloud, location: Location) -> Job[Written]:
    if options.keys() & _GOALS:
        return _searching(format, options, cloud, location)
    if "cameras" in options and not _draws(format):
        raise SplatflowError(
            f"For {location}, cameras only give the views of a max_size or a min_psnr. Add one."
        )
    job: Job[Written] = load(format.function)(cloud, location, **options)
    settings = repr((sorted(options.items()), cloud.origin, cloud.attrs))
    return replace(job, identity=(job.identity, settings))


def _searching(
    format: Output, options: dict[str, Any], cloud: Cloud, location: Location
) -> Job[Written]:
    from splatflow.splats.quality.search.job import searching_job
    from splatflow.splats.quality.search.trials import Format

    ours = {name: options[name] for name in options.keys() & {*_GOALS, "cameras", "refit"}}
    theirs = {"cameras"} if _draws(format) else set()
    others = {name: at for name, at in options.items() if name not in ours.keys() - theirs}
    coarseness = others.pop("coarseness", None)

    def write(cloud: Cloud, location: Location, coarseness: float, refit: bool) -> Job[Written]:
        chosen = {"coarseness": coarseness, "refit": refit and has_levels(format)}
        return _job(
            format, others | {name: at for name, at in chosen.items() if at}, cloud, location
        )

    reopens = "open_cloud" in format.readers and not others.keys() & {"location", "height_offset"}
    has_dial = COARSENESS in format.options and reopens and others.get("order", "tight") == "tight"
    if coarseness is None and not has_dial:
        coarseness = 0
    form = Format(write, location.name, reopens, has_levels(format))
    return searching_job(cloud, location, form, coarseness, **ours)


def _draws(format: Output) -> bool:
    """Whether it is a picture or a page, which has a camera of its own."""
    return not format.readers
