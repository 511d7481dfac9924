"""Open a terrain store: the variable `height` and its coordinates."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import xarray as xr

from splatflow.core.arrays import Array
from splatflow.core.errors import SplatflowError
from splatflow.core.tokens import token
from splatflow.storage.location import Location
from splatflow.storage.store import Shard, Store, open_store
from splatflow.terrain.catalog import INPUTS
from splatflow.terrain.marks import marked
from splatflow.terrain.sources.model import Dem, Read

KIND = "terrain"


def _checked(root: Location) -> Store:
    if root.is_local and not root.existing().is_folder:
        names = ", ".join(name for each in INPUTS for name in each.names if ".json" not in name)
        raise SplatflowError(
            f"The name {root} does not tell a format of terrain: {names}, or a store, which is a "
            "folder. Convert other rasters to a GeoTIFF with gdal_translate."
        )
    store = open_store(root, KIND)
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


def open_model(root: Location, no_data: float | None, _: Sequence[str]) -> Dem:
    store = _checked(root)
    height = store.specs["height"]
    coords = {}
    for dim in height.dims:
        if spec := store.specs.get(dim):
            values = np.concatenate([store.shard(dim, at)() for at in np.ndindex(spec.grid)])
            coords[dim] = xr.Variable(dim, values, spec.attrs)
    model = Dem(
        *("zarr", store.token, height.shape, np.dtype(height.dtype), height.shard),
        partial(_shard, store),
        [store.root],
        dims=height.dims,
        coords=coords,
        attrs=height.attrs,
        details=store.details,
    )
    return model if no_data is None or np.isnan(no_data) else _with_voids(model, no_data)


def _shard(store: Store, rows: range, columns: range) -> Shard:
    down, across = store.specs["height"].shard
    return store.shard("height", (rows.start // down, columns.start // across))


def _with_voids(model: Dem, mark: float) -> Dem:
    dtype = np.promote_types(model.dtype, np.float32)
    reader = partial(_reader, model.reader, mark, dtype)
    return replace(model, token=token(model.token, mark), dtype=dtype, reader=reader, details=None)


def _reader(reader: Any, mark: float, dtype: np.dtype[Any], rows: range, columns: range) -> Read:
    return partial(_read, reader(rows, columns), mark, dtype)


def _read(read: Read, mark: float, dtype: np.dtype[Any]) -> Array:
    stored = read()
    return np.where(marked(stored, mark), np.nan, stored.astype(dtype))
