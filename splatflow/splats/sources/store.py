"""Open our own store, or a zarr group of the same schema that another tool wrote."""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import xarray as xr

from splatflow.core.errors import SplatflowError
from splatflow.formats.splat_values import Array
from splatflow.splats.blocks import Provenance, aligned, source_if_unedited
from splatflow.splats.schema import checked, with_origin
from splatflow.storage.location import Location
from splatflow.storage.store import ForeignStoreError, Store, open_store

KIND = "cloud"


class MortonCounts(NamedTuple):
    """How many rows of the Morton order come before the outliers, and before lost positions."""

    bulk: int
    finite: int


@dataclass(frozen=True)
class StoredCloud:
    store: Store

    @property
    def shard_bounds(self) -> Array:
        """(shard, low or high, axis): the box of each shard's finite positions, or NaN."""
        return np.array(self.store.details["bounds"], np.float64).reshape(-1, 2, 3)


def open_stored_cloud(location: Location) -> xr.Dataset:
    try:
        store = open_store(location, KIND)
    except ForeignStoreError:
        return _open_foreign(location)
    provenance = Provenance(StoredCloud(store))
    variables = {
        name: xr.Variable(spec.dims, store.array(name, source=provenance), spec.attrs)
        for name, spec in store.specs.items()
        if name != "origin"
    }
    provenance.names.update({name: variable.data.name for name, variable in variables.items()})
    attrs = {name: value for name, value in store.attrs.items() if name != "coordinates"}
    origin = store.shard("origin", (0,))() if "origin" in store.specs else None
    return checked(with_origin(xr.Dataset(variables, attrs=attrs), origin))


def morton_counts(cloud: xr.Dataset) -> MortonCounts | None:
    """Return the counts if the cloud's rows, kept or not, are in Morton order already."""
    stored = source_if_unedited(cloud, StoredCloud, ["position"])
    if stored is None or stored.store.details["order"] != "morton":
        return None
    return MortonCounts(stored.store.details["bulk"], stored.store.details["finite"])


def _open_foreign(location: Location) -> xr.Dataset:
    try:
        cloud = checked(xr.open_zarr(location.url, chunks=None, consolidated=False))
    except Exception as error:  # zarr and its codecs raise every kind.
        raise SplatflowError(f"{location} is a zarr group, but not a cloud. {error}") from None
    variables = {str(name): v for name, v in cloud.variables.items() if "splat" in v.dims}
    variables.pop("splat", None)
    cloud = cloud.assign(
        {
            name: variables[name].copy(deep=False, data=array)
            for name, array in aligned(variables, partial(_read_foreign, location)).items()
        }
    )
    cloud.encoding["source"] = location.url
    return cloud


def _read_foreign(location: Location, rows: xr.Variable) -> Array:
    try:
        return rows.to_numpy()
    except Exception as error:
        raise SplatflowError(
            f"{location} has a chunk that cannot be read: {error}. Write or copy it again."
        ) from None
