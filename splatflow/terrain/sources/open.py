"""Open a store, an elevation model or a heightmap, by its name."""

import xarray as xr

from splatflow.core.records import load
from splatflow.storage.address import PathLike
from splatflow.storage.location import Location
from splatflow.terrain.catalog import input_for
from splatflow.terrain.sources import store
from splatflow.terrain.sources.model import Model
from splatflow.terrain.sources.resample import resampled


def open_terrain(path: PathLike, *, size: tuple[int, int] | None = None) -> xr.DataArray:
    """Open a terrain lazily. Samples that have no data are NaN.

    Args:
        path: A store that `write_terrain` made, a GeoTIFF, or a ``.png``, ``.r16`` or ``.raw``
            heightmap. A JSON file beside a heightmap gives its range, spacing and tiles.
        size: Resample the same area to this (width, height), bilinearly.

    `xarray.open_zarr` reads a store's heights too, but takes a lost shard for sea level. Here a
    lost shard is refused at once, and a damaged one when it is read.

    >>> import splatflow as sf, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     _ = sf.write_terrain(sf.heightfield(300, 200, seed=7), f"{folder}/land.zarr")
    ...     land = open_terrain(f"{folder}/land.zarr")
    >>> land.shape, land.attrs["seed"]
    ((200, 300), 7)
    """
    model = open_model(path)
    return (model if size is None else resampled(model, size)).lazy()


def open_model(path: PathLike) -> Model:
    location = Location.of(path)
    format = input_for(location.name)
    model: Model = (load(format.function) if format else store.open_model)(location)
    return model
