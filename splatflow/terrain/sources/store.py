"""Open a terrain store: the variable `height` and its coordinates."""

from functools import partial

import numpy as np
import xarray as xr

from splatflow.core.errors import SplatflowError
from splatflow.storage.location import Location
from splatflow.storage.store import Shard, Store, open_store
from splatflow.terrain.sources.model import Model

KIND = "terrain"


def _checked(root: Location) -> Store:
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


def open_model(root: Location) -> Model:
    store = _checked(root)
    height = store.specs["height"]
    coords = {}
    for dim in height.dims:
        if spec := store.specs.get(dim):
            values = np.concatenate([store.shard(dim, at)() for at in np.ndindex(spec.grid)])
            coords[dim] = xr.Variable(dim, values, spec.attrs)
    return Model(
        *("zarr", store.token, height.shape, np.dtype(height.dtype), height.shard),
        partial(_shard, store),
        [store.root],
        dims=height.dims,
        coords=coords,
        attrs=height.attrs,
        details=store.details,
    )


def _shard(store: Store, rows: range, columns: range) -> Shard:
    down, across = store.specs["height"].shard
    return store.shard("height", (rows.start // down, columns.start // across))
