"""Open our own store, or a zarr group of the same schema that another tool wrote."""

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from splatflow.core.errors import SplatflowError
from splatflow.engine.columns import Source
from splatflow.formats.splat_values import COEFFS_BY_DEGREE, Array
from splatflow.splats.cloud import DIMS, SIZES, Cloud, MortonCounts, StoredOrder
from splatflow.splats.datasets import from_dataset
from splatflow.splats.limits import with_limits
from splatflow.splats.sort.morton import ORDER_VERSION
from splatflow.storage.location import Location
from splatflow.storage.requests import requests_to_read
from splatflow.storage.store import ForeignStoreError, Store, open_store
from splatflow.storage.store_names import MANIFEST

if TYPE_CHECKING:
    import xarray as xr

KIND = "cloud"


def open_stored_cloud(location: Location) -> Cloud:
    try:
        store = open_store(location, KIND)
    except ForeignStoreError:
        return _open_foreign(location)
    _check_schema(store)
    details = store.details
    is_morton = details["order"] == "morton" and details.get("order_version") == ORDER_VERSION
    order = StoredOrder(MortonCounts(details["bulk"], details["finite"]) if is_morton else None)
    bounds = np.array(details["bounds"], np.float64).reshape(-1, 2, 3)
    columns = {
        name: Source(
            f"{name}-{store.token}",
            spec.lengths[0],
            partial(store.nth_shard, name),
            dtype=np.dtype(spec.dtype),
            shape=spec.shape[1:],
            dims=spec.dims,
            attrs=spec.attrs,
            variable=name,
            inputs=[location],
            requests=requests_to_read(location),
            details=order,
        )
        for name, spec in store.specs.items()
        if name != "origin"
    }
    attrs = {name: value for name, value in store.attrs.items() if name != "coordinates"}
    origin = tuple(store.shard("origin", (0,))().tolist()) if "origin" in store.specs else None
    cloud = Cloud(columns, origin, attrs)
    return with_limits(cloud, bounds if len(bounds) == len(cloud.rows) else None)


def _check_schema(store: Store) -> None:
    """The checksum leaves out the names of dimensions and the shapes of shards."""
    specs = {name: spec for name, spec in store.specs.items() if name != "origin"}
    sizes = {
        (dim, size)
        for spec in store.specs.values()
        for dim, size in zip(spec.dims, spec.shape, strict=True)
    }
    sound = (
        all(
            specs[name].dims == dims if name in specs else name == "sh_rest"
            for name, dims in DIMS.items()
        )
        and len({(spec.dims[0], spec.shard[0]) for spec in specs.values()}) == 1
        and all(spec.shard[1:] == spec.shape[1:] for spec in specs.values())
        and len(dict(sizes)) == len(sizes)
        and SIZES.items() <= sizes
        and ("sh_rest" not in specs or dict(sizes)["coeff"] in COEFFS_BY_DEGREE)
        and ("origin" not in store.specs or store.specs["origin"].dims == ("axis",))
    )
    if not sound:
        raise SplatflowError(
            f"{store.root} is damaged: its arrays are not those of a cloud. Write or copy it again."
        )


def _open_foreign(location: Location) -> Cloud:
    import xarray as xr

    # Writing a group anew writes this file too.
    mark = (location / (MANIFEST if (location / MANIFEST).exists() else ".zgroup")).pinned()
    try:
        dataset = xr.open_zarr(location.url, chunks=None, consolidated=False)
        dataset.encoding["source"] = location.url
        cloud = from_dataset(dataset, partial(_read_foreign, location, mark))
    except Exception as error:  # zarr and its codecs raise every kind.
        raise SplatflowError(f"{location} is a zarr group, but not a cloud. {error}") from None
    # The Dataset's own variables are not in dask, so all but an index are to be replaced.
    index = {name: column for name, column in cloud.columns.items() if name == "splat"}
    return replace(cloud, base=cloud.base._replace(columns=index, filters=()))


def _read_foreign(location: Location, mark: Location, rows: "xr.Variable") -> Array:
    try:
        return rows.to_numpy()
    except Exception as error:
        raise SplatflowError(
            f"{location} has a chunk that cannot be read: {error}. Write or copy it again."
        ) from None
    finally:
        mark.read(0, 1)
