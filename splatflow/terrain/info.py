"""What a terrain store holds."""

from typing import Any

from splatflow.core.resources import Resources
from splatflow.storage.address import PathLike
from splatflow.terrain.field import describe_place
from splatflow.terrain.noise.world import recipe_of
from splatflow.terrain.store import KIND, field_of, open_terrain_store


def describe_terrain(path: PathLike, *, resources: Resources | None = None) -> dict[str, Any]:
    """Describe a store from its manifest and coordinates. No height is read, so no work is run."""
    store = open_terrain_store(path)
    field = field_of(store)
    return {
        "kind": KIND,
        "format": "zarr",
        "width": field.shape[1],
        "height": field.shape[0],
        "count": field.size,
        "dtype": field.dtype.name,
        "bytes": None if store.root.is_http else sum(store.root.files().values()),
        **{name: store.details.get(name) for name in ("min", "max", "mean", "land_fraction")},
        "domain": field.attrs.get("domain"),
        **describe_place(field),
        "recipe": recipe_of(field.attrs),
    }
