"""Open a store, an elevation model or a heightmap, by its name."""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import NoReturn

import numpy as np
import xarray as xr

from splatflow.core import arguments
from splatflow.core.errors import SplatflowError
from splatflow.core.records import load
from splatflow.core.resources import Resources
from splatflow.storage.address import PathLike
from splatflow.storage.location import Location
from splatflow.terrain.catalog import input_for
from splatflow.terrain.marks import UNMARKED
from splatflow.terrain.sources import store
from splatflow.terrain.sources.model import Dem
from splatflow.terrain.sources.resample import resampled


def open_terrain(
    path: PathLike,
    *,
    size: tuple[int, int] | None = None,
    no_data: float | None = None,
    allow_hosts: Iterable[str] = (),
    resources: Resources | None = None,
) -> xr.DataArray:
    """Open a terrain lazily. Samples that have no data are NaN.

    Args:
        path: A store that `write_terrain` made, a GeoTIFF, ``.hgt``, ``.asc``, ``.bil`` or VRT, or
            a ``.png``, ``.r16`` or ``.raw`` heightmap. A JSON file beside a heightmap gives its
            range, spacing and tiles.
        size: Resample the same area to this (width, height), bilinearly.
        no_data: A stored value that marks voids, besides any that the file names. Without it, a
            GeoTIFF's -32768 or -9999 that lies far from all other heights is not taken for a
            height. With NaN it is.
        allow_hosts: Other hosts that a VRT may refer to, or ``"*"`` for any.
        resources: A model whose list of blocks alone would pass their memory is refused.

    `xarray.open_zarr` reads a store's heights too, but takes a lost shard for sea level. Here a
    lost shard is refused at once, and a damaged one when it is read.

    >>> import splatflow as sf, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     _ = sf.write_terrain(sf.heightfield(300, 200, seed=7), f"{folder}/land.zarr")
    ...     land = open_terrain(f"{folder}/land.zarr")
    >>> land.shape, land.attrs["seed"]
    ((200, 300), 7)
    """
    model = open_model(path, no_data, resources, allow_hosts)
    if size is not None:
        (model := resampled(model, size)).check_fits(resources)
    return model.lazy()


def open_model(
    path: PathLike, no_data: float | None, resources: Resources | None, allow_hosts: Iterable[str]
) -> Dem:
    location = Location.of(path)
    all_are_heights = isinstance(no_data, float | np.floating) and math.isnan(no_data)
    if no_data is not None and not all_are_heights:
        no_data = arguments.number("no_data", no_data, finite=False)
    format = input_for(location.name)
    hosts = [allow_hosts] if isinstance(allow_hosts, str) else list(allow_hosts)
    model: Dem = (
        load(format.function)(location, no_data, hosts)
        if format
        else store.open_model(location, no_data)
    )
    model.check_fits(resources)
    if all_are_heights:  # The writers look for the usual marks too.
        model = replace(model, attrs={**model.attrs, UNMARKED: 1})
    return model


def refuse(location: Location, *_: object) -> NoReturn:
    location.existing()
    format = input_for(location.name)
    assert format
    raise SplatflowError(
        f"{location} is named as {format.title}, which splatflow does not read. Convert it to a "
        "GeoTIFF with gdal_translate."
    )
