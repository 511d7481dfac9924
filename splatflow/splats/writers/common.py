"""What the writers share: their options, and the start and end of a job."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from types import MappingProxyType
from typing import TYPE_CHECKING, NamedTuple

import xarray as xr

from splatflow.core.errors import warn
from splatflow.core.written import Written
from splatflow.engine.dask_arrays import inputs_of
from splatflow.engine.resources import Resources
from splatflow.engine.workspace.workspace import Job
from splatflow.formats.ply.comments import epsg_code, format_comments
from splatflow.splats.schema import extra_variables, origin_of
from splatflow.splats.sort.arrange import Arrangement
from splatflow.storage.location import Location

if TYPE_CHECKING:
    from splatflow.lod.rules import LodRules


@dataclass(frozen=True, kw_only=True)
class Options:
    """`write_cloud`'s options, each None unless the user gave it."""

    order: str | None = None
    spz_version: int | None = None
    sog_version: int | None = None
    levels: int | None = None
    level_ratio: float | None = None
    statistics: "bool | LodRules | None" = None
    resources: Resources | None = None
    overwrite: bool = False


class Outline(NamedTuple):
    """What a writer would do after the sort, for a dry run. It assumes that every row is kept."""

    stage: str
    tasks: int | None = None
    """None for one a planned range."""
    later: Mapping[str, int] = MappingProxyType({})
    """The tasks of each further stage."""
    task_bytes: int = 0
    """The peak of those tasks."""
    scratch_bytes: int = 0
    """Beyond the sort's."""
    files: int = 1


@contextmanager
def surveyed_job(
    cloud: xr.Dataset,
    arrangement: Arrangement,
    destination: Location,
    options: Options,
    settings: object = None,
    companions: Sequence[str] = (),
) -> Iterator[Job]:
    """Open the job and survey the cloud. `settings` is whatever else decides the output's bytes."""
    with Job(
        destination,
        options.resources,
        overwrite=options.overwrite,
        identity=(arrangement.identity, settings),
        inputs=inputs_of(cloud),
        companions=companions,
    ) as job:
        arrangement.survey(job, job.scratch)
        yield job


def committed(job: Job, arrangement: Arrangement) -> Written:
    size = job.commit()
    return Written(
        path=str(job.destination), count=arrangement.count, bytes=size, dropped=arrangement.dropped
    )


def comments_for(cloud: xr.Dataset) -> list[str]:
    """Return the comment lines that carry the origin, CRS and render mode."""
    crs = cloud.attrs.get("crs")
    if crs is not None and epsg_code(crs) is None:
        warn(f"The CRS {crs!r:.60} was left out: only a store holds one that is not an EPSG code.")
    return format_comments(origin_of(cloud), cloud.attrs)


def warn_of_extras(cloud: xr.Dataset) -> None:
    if extras := extra_variables(cloud):
        warn(f"Left out {', '.join(extras)}: only a .zarr store holds extra variables.")
