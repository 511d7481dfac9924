"""Open stores, elevation models or heightmaps, each by its name, as one terrain."""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

import numpy as np
import xarray as xr

from splatflow.core import arguments
from splatflow.core.errors import SplatflowError
from splatflow.core.records import load
from splatflow.core.resources import Resources
from splatflow.storage.address import PathLike
from splatflow.storage.location import Location
from splatflow.storage.requests import map_in_threads
from splatflow.terrain.catalog import input_for
from splatflow.terrain.marks import UNMARKED
from splatflow.terrain.placement import completed_crs, crs_of
from splatflow.terrain.sources import store
from splatflow.terrain.sources.model import Dem
from splatflow.terrain.sources.mosaic import Tile, mosaic
from splatflow.terrain.sources.reproject import reprojected
from splatflow.terrain.sources.resample import resampled

SIDE_FILES = (
    ".prj",
    ".hdr",
    ".stx",
    ".blw",
    ".xml",
    ".msk",
    ".ovr",
    ".tfw",
    ".tifw",
    ".pgw",
    ".pngw",
    ".wld",
)


def open_terrain(
    path: PathLike | Iterable[PathLike],
    *,
    size: tuple[int, int] | None = None,
    no_data: float | None = None,
    crs: str | None = None,
    to_crs: str | None = None,
    height_offset: float | None = None,
    allow_hosts: Iterable[str] = (),
    resources: Resources | None = None,
) -> xr.DataArray:
    """Open a terrain lazily. Samples that have no data are NaN.

    Args:
        path: A store that `write_terrain` made, a GeoTIFF, ``.hgt``, ``.asc``, ``.bil`` or VRT, or
            a ``.png``, ``.r16`` or ``.raw`` heightmap. A JSON file beside a heightmap gives its
            range, spacing and tiles. Several paths, or a glob, open as one mosaic: each lies over
            those before it, and gaps are voids.
        size: Resample the same area to this (width, height), bilinearly.
        no_data: A stored value that marks voids, besides any that the file names. Without it, a
            GeoTIFF's -32768 or -9999 that lies far from all other heights is not taken for a
            height. With NaN it is.
        crs: The CRS of the files that name none. It may add a height datum to their own.
        to_crs: Reproject to this CRS, as ``gdalwarp -r bilinear`` does. Tiles may then be in
            several. `size` sets the samples of the new grid.
        height_offset: Metres to add on the way to `to_crs`, in place of a geoid's grid.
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
    if to_crs is not None:
        move = partial(reprojected, crs=to_crs, height_offset=height_offset, size=size)
        return open_model(path, no_data, resources, allow_hosts, crs, move).lazy()
    if height_offset is not None:
        raise SplatflowError("height_offset applies only to a change of CRS. Give to_crs too.")
    model = open_model(path, no_data, resources, allow_hosts, crs)
    if size is not None:
        (model := resampled(model, size)).check_fits(resources)
    return model.lazy()


def open_model(
    path: PathLike | Iterable[PathLike],
    no_data: float | None,
    resources: Resources | None,
    allow_hosts: Iterable[str],
    crs: str | None = None,
    join: Callable[[list[Tile]], Dem] | None = None,
) -> Dem:
    """`join` takes the place of the plain mosaic, and gets even a single file."""
    all_are_heights = isinstance(no_data, float | np.floating) and math.isnan(no_data)
    if no_data is not None and not all_are_heights:
        no_data = arguments.number("no_data", no_data, finite=False)
    hosts = [allow_hosts] if isinstance(allow_hosts, str) else list(allow_hosts)

    def opened(location: Location) -> Dem:
        format = input_for(location.name)
        found: Dem = (load(format.function) if format else store.open_model)(
            location, no_data, hosts
        )
        return found

    def tile(location: Location) -> Tile:
        model, place = Tile.of(opened(location))
        return Tile(
            model, replace(place, crs=completed_crs(place.crs, crs, location)) if crs else place
        )

    if len(files := _files(path)) > 1 or join:
        is_local = all(file.is_local for file in files)
        model = (join or mosaic)([*map(tile, files)] if is_local else map_in_threads(tile, files))
    else:
        model = opened(files[0])
        if crs is not None:
            named = completed_crs(crs_of(model.blank), crs, files[0])
            model = replace(model, attrs={**model.attrs, "crs": named})
    model.check_fits(resources)
    if all_are_heights:  # The writers look for the usual marks too.
        model = replace(model, attrs={**model.attrs, UNMARKED: 1})
    return model


def _files(path: PathLike | Iterable[PathLike]) -> list[Location]:
    """A pattern such as `tiles/*` also matches side files, which are left to their rasters."""
    paths: Any = (
        path if isinstance(path, Iterable) and not isinstance(path, str | bytes) else [path]
    )
    files = [*dict.fromkeys(match for each in paths for match in Location.of(each).matches())]
    if not files:
        raise SplatflowError("No input was given.")
    named = set(files)

    def is_side_file(file: Location) -> bool:
        if file.name.lower().endswith(".json"):  # That of a tiled export stands for its tiles.
            return not input_for(file.name) or file.parent / file.name[:-5] in named
        return file.name.lower().endswith(SIDE_FILES)

    return [file for file in files if not is_side_file(file)] or files


def refuse(location: Location, *_: object) -> NoReturn:
    location.existing()
    format = input_for(location.name)
    assert format
    raise SplatflowError(
        f"{location} is named as {format.title}, which splatflow does not read. Convert it to a "
        "GeoTIFF with gdal_translate."
    )
