"""Open a terrain store: the variable `height` and its coordinates."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import xarray as xr

from splatflow.core.errors import SplatflowError
from splatflow.engine.columns import Source
from splatflow.engine.dask_arrays import lazy_array
from splatflow.storage.address import PathLike
from splatflow.storage.location import Location
from splatflow.storage.requests import requests_to_read
from splatflow.storage.shards import ArraySpec, Index
from splatflow.storage.store import Store, open_store

KIND = "terrain"


def lazy_heights(
    spec: ArraySpec, name: str, reader: Callable[[int], Callable[[], Any]], root: Location
) -> Any:
    """Return a dask array with a block for each shard."""
    rows, dtype = (1,) * math.prod(spec.grid), np.dtype(spec.dtype)
    source = Source(
        f"height-{name}", rows, reader, dtype=dtype, inputs=[root], requests=requests_to_read(root)
    )
    return lazy_array(source, spec.lengths)


def shard_window(spec: ArraySpec, index: Index) -> tuple[range, range]:
    top, left = (at * side for at, side in zip(index, spec.shard, strict=True))
    rows, columns = spec.shape_at(index)
    return range(top, top + rows), range(left, left + columns)


def open_terrain_store(path: PathLike | Location) -> Store:
    store = open_store(Location.of(path), KIND)
    height = store.specs.get("height")
    sound = (
        height is not None
        and len(set(height.dims)) == 2
        and all(
            store.specs[dim].shape == (size,)
            for dim, size in zip(height.dims, height.shape, strict=True)
            if dim in store.specs
        )
    )
    if not sound:
        raise SplatflowError(
            f"{store.root} is damaged: it has no 2D variable 'height' that fits its coordinates. "
            "Write or copy it again."
        )
    return store


def field_of(store: Store) -> xr.DataArray:
    height = store.specs["height"]
    coords = {}
    for dim in height.dims:
        if spec := store.specs.get(dim):
            values = np.concatenate([store.shard(dim, at)() for at in np.ndindex(spec.grid)])
            coords[dim] = xr.Variable(dim, values, spec.attrs)
    data = lazy_heights(height, store.token, partial(store.nth_shard, "height"), store.root)
    return xr.DataArray(data, dims=height.dims, coords=coords, name="height", attrs=height.attrs)


def open_terrain(path: PathLike) -> xr.DataArray:
    """Open a store that `write_terrain` made, lazily.

    `xarray.open_zarr` reads the same heights, but takes a lost shard for sea level. Here a lost
    shard is refused at once, and a damaged one when it is read.

    >>> import splatflow as sf, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     _ = sf.write_terrain(sf.heightfield(300, 200, seed=7), f"{folder}/land.zarr")
    ...     land = open_terrain(f"{folder}/land.zarr")
    >>> land.shape, land.attrs["seed"]
    ((200, 300), 7)
    """
    return field_of(open_terrain_store(path))
