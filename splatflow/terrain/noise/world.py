"""A generated world as a dask array and as attributes, and recognising a window of one."""

from collections.abc import Mapping
from copy import copy
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import xarray as xr
from dask.base import tokenize

from splatflow.core.sizes import ceil_div
from splatflow.storage.store import storable_attrs
from splatflow.terrain.noise.recipe import Generated, Recipe
from splatflow.terrain.quantize import claimed_domain
from splatflow.terrain.scratch_raster import Sliced

# A recipe must give the same world in every later release, or else carry a new version.
RECIPE_VERSION = 1
MAX_SIDE = 2**30
BLOCK_SIDE = 512  # dask computes whole blocks, so a small window must not touch large ones
MOST_BLOCKS_A_SIDE = 2**19  # dask holds about 90 bytes for each
SOUTHWARD = {"direction": "south"}  # marks a y that grows down the page, unlike a northing

PLAIN_FIELDS = ("seed", "kind", "octaves", "wavelength", "lacunarity", "gain", "warp")
RECIPE_ATTRIBUTES = (
    *("recipe_version", "world_size", *PLAIN_FIELDS),
    *("land_fraction", "period", "island", "plains", "cell_size", "domain"),
)


@dataclass(frozen=True)
class World:
    recipe: Recipe
    width: int
    height: int
    cell_size: float

    @classmethod
    def of(cls, recipe: Recipe, width: int, height: int, cell_size: float) -> "World":
        if recipe.island or (recipe.kind == "fluvial" and not recipe.period):
            recipe = replace(recipe, size=(width, height))
        return cls(recipe, width, height, cell_size)

    @property
    def shape(self) -> tuple[int, int]:
        return self.height, self.width

    def lazy(self, block_shape: tuple[int, ...] = (BLOCK_SIDE, BLOCK_SIDE)) -> Any:
        """Return a dask array whose graph lists no block until that block is asked for."""
        return copy(_lazy(self, repr(self), blocks_for(self.shape, block_shape)))

    def attributes(self) -> dict[str, Any]:
        """Return the recipe as flat values, which every format of xarray can hold."""
        recipe, domain = self.recipe, self.recipe.domain
        values = {
            "recipe_version": RECIPE_VERSION,
            "world_size": [self.width, self.height],
            **{name: getattr(recipe, name) for name in PLAIN_FIELDS},
            "land_fraction": recipe.land_fraction,
            "period": list(recipe.period) if recipe.period else None,
            "island": 1 if recipe.island else None,  # netCDF has no booleans.
            "plains": recipe.plains or None,
            "cell_size": self.cell_size,
            "domain": [domain.min, domain.max, domain.step],
        }
        return {name: value for name, value in values.items() if value is not None}


def recipe_of(attributes: Mapping[Any, Any]) -> dict[str, Any] | None:
    """Return the recipe that a field came from, ready for JSON. It may have been edited since."""
    if "recipe_version" not in attributes:
        return None
    return storable_attrs({key: attributes[key] for key in RECIPE_ATTRIBUTES if key in attributes})


def blocks_for(shape: tuple[int, ...], wanted: tuple[int, ...] = ()) -> tuple[int, ...]:
    sides = zip(shape, wanted or (BLOCK_SIDE,) * len(shape), strict=True)
    return tuple(max(block, ceil_div(side, MOST_BLOCKS_A_SIDE)) for side, block in sides)


@lru_cache(maxsize=1)  # Telling an unedited window makes the same array again.
def _lazy(world: World, spelled: str, block_shape: tuple[int, ...]) -> Any:
    heights = Sliced(Generated(world.recipe, 0, 0), world.shape, world.recipe.domain.dtype)
    return heights.lazy(block_shape, f"heightfield-{tokenize(spelled, block_shape)}")


def unedited_window(field: xr.DataArray) -> tuple[World, int, int] | None:
    """Return the world of which `field` is a plain window, and the window's top and left.

    Attributes survive edits, so they only suggest the world: dask's name for the array proves it.
    """
    if field.chunks is None or field.dims != ("y", "x"):
        return None
    try:
        world = _from_attributes(field.attrs)
        top, left = (round(float(field[dim][0]) / world.cell_size) for dim in field.dims)
        window = world.lazy()[top : top + field.shape[0], left : left + field.shape[1]]
    except (ArithmeticError, LookupError, TypeError, ValueError):
        return None
    return (world, top, left) if window.name == field.data.name else None


def _from_attributes(attributes: Mapping[Any, Any]) -> World:
    domain = claimed_domain(attributes)
    width, height = attributes["world_size"]
    if domain is None or max(width, height) > MAX_SIDE:
        raise ValueError("not a recipe")
    recipe = Recipe(
        **{name: attributes[name] for name in PLAIN_FIELDS},
        domain=domain,
        land_fraction=attributes.get("land_fraction"),
        period=tuple(attributes["period"]) if "period" in attributes else None,
        island=bool(attributes.get("island")),
        plains=attributes.get("plains", 0),
    )
    return World.of(recipe, width, height, attributes["cell_size"])
