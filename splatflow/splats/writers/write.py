"""`write_cloud`: the output's name picks the writer."""

import dataclasses
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, NamedTuple

import xarray as xr

from splatflow.core.errors import SplatflowError
from splatflow.core.written import Written
from splatflow.engine.resources import Resources
from splatflow.splats.schema import checked
from splatflow.splats.sort.arrange import check_order
from splatflow.splats.writers.common import Options
from splatflow.storage.location import Location, PathLike

if TYPE_CHECKING:
    from splatflow.lod.rules import LodRules


class Format(NamedTuple):
    name: str
    """A file's whole name, or its ending if this begins with a dot."""
    writer: str
    """A module of `writers` that has `write`, `estimate` and `outline`."""
    options: tuple[str, ...]


FORMATS = (
    Format(".compressed.ply", "compressed_ply", ("order",)),
    Format(".ply", "standard_ply", ("order",)),
    Format(".zarr", "store", ("order",)),
    Format(".splat", "dot_splat", ("order",)),
    Format(".spz", "spz", ("order", "spz_version")),
    Format(".sog", "sog", ("order", "sog_version")),
    Format("meta.json", "sog", ("order", "sog_version")),
    Format("lod-meta.json", "streamed_sog", ("sog_version", "levels", "level_ratio", "statistics")),
)


def write_cloud(
    cloud: xr.Dataset,
    destination: PathLike,
    *,
    order: str | None = None,
    spz_version: int | None = None,
    sog_version: int | None = None,
    levels: int | None = None,
    level_ratio: float | None = None,
    statistics: "bool | LodRules" = False,
    resources: Resources | None = None,
    overwrite: bool = False,
) -> Written:
    """Compute a cloud's kept splats and write them. The output appears whole or not at all.

    Args:
        cloud: Any Dataset of the cloud schema, backed by numpy or by dask in any chunks.
        destination: A path or URL. Its name picks the format: ``.compressed.ply``, ``.ply``,
            ``.zarr``, ``.splat``, ``.spz``, ``.sog``, ``meta.json`` or ``lod-meta.json``.
        order: "tight", "morton" or "keep". The default is "tight" for a compressed PLY, "morton"
            for a store and "keep" for a standard PLY.
        spz_version: 4 (the default) or 3.
        sog_version: 2 (the default) or 3.
        levels: Levels of a streamed SOG; by default enough for its size.
        level_ratio: The share of splats that each coarser level keeps; by default 0.5.
        statistics: Audit a streamed SOG, by the default rules or by these.
        overwrite: Replace an earlier output, once the new one is whole.

    >>> cloud = splatflow.open_cloud("scan.ply")
    >>> splatflow.write_cloud(cloud, "scan.compressed.ply").count == cloud.sizes["splat"]
    True
    """
    location = Location.of(destination)
    options = Options(
        order=order,
        spz_version=spz_version,
        sog_version=sog_version,
        levels=levels,
        level_ratio=level_ratio,
        statistics=statistics or None,
        resources=resources,
        overwrite=overwrite,
    )
    written: Written = writer_for(location, options).write(checked(cloud), location, options)
    return written


def writer_for(destination: Location, options: Options) -> ModuleType:
    """Return the writer for this name, or refuse a name or an option that does not fit."""
    name = destination.name.lower()
    fitting = [f for f in FORMATS if name == f.name or (f.name[0] == "." and name.endswith(f.name))]
    if not fitting:
        names = ", ".join(known.name for known in FORMATS)
        raise SplatflowError(
            f"The name {destination} does not tell a splat format. End it in one of: {names}."
        )
    for field in dataclasses.fields(options):
        if getattr(options, field.name) is not None and field.name not in fitting[0].options:
            takers = [known.name for known in FORMATS if field.name in known.options]
            if takers:
                raise SplatflowError(
                    f"The option {field.name} does not apply to {destination}, "
                    f"only to {', '.join(takers)}."
                )
    if options.order is not None:
        check_order(options.order)
    return import_module(f"splatflow.splats.writers.{fitting[0].writer}")
