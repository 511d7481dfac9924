"""What the writers need to know of a user's DataArray: its heights and their recipe."""

from contextlib import suppress
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr

from splatflow.core import arguments
from splatflow.core.errors import SplatflowError
from splatflow.terrain.attributes import unpacked
from splatflow.terrain.noise.world import RECIPE_ATTRIBUTES, recipe_of

X_NAMES = ("x", "lon", "longitude", "easting")
Y_NAMES = ("y", "lat", "latitude", "northing")


def as_field(field: Any) -> xr.DataArray:
    """Return a DataArray of real numbers whose two dims are rows and then columns."""
    if isinstance(field, xr.Dataset) and "height" in field:
        field = field["height"]
    elif isinstance(field, np.ndarray | da.Array) and field.ndim == 2:
        field = xr.DataArray(field, dims=("y", "x"))
    if not isinstance(field, xr.DataArray):
        raise SplatflowError(
            f"Terrain must be a 2D xarray.DataArray of heights, not {type(field).__name__}."
        )
    while field.ndim > 2 and 1 in field.shape:  # such as the one band of a raster
        field = field.squeeze(field.dims[field.shape.index(1)])
    sizes = ", ".join(f"{dim}: {size:,}" for dim, size in field.sizes.items())
    if field.ndim != 2:
        raise SplatflowError(f"Terrain must have two dims, not ({sizes}). Select one 2D layer.")
    if not field.size:
        raise SplatflowError(f"The terrain has a size of zero ({sizes}). Check its window.")
    if field.dtype.kind not in "biuf" or field.dtype.itemsize > 8:
        raise SplatflowError(f"Heights must be real numbers, not values of type {field.dtype}.")
    first, second = (str(dim).lower() for dim in field.dims)
    upright: xr.DataArray = field.T if first in X_NAMES and second in Y_NAMES else field
    return unpacked(upright)


def cut_window(field: xr.DataArray, window: Any) -> xr.DataArray:
    if not isinstance(window, tuple | list) or len(window) != 4:
        raise SplatflowError(f"window must be (x, y, width, height) in samples, not {window!r}.")
    names = (("x", 0), ("y", 0), ("width", 1), ("height", 1))
    left, top, width, height = (
        arguments.whole_number(f"The window's {name}", value, least, 2**40)
        for (name, least), value in zip(names, window, strict=True)
    )
    rows, columns = field.shape
    if left + width > columns or top + height > rows:
        raise SplatflowError(
            f"The window of {width:,}x{height:,} samples at ({left:,}, {top:,}) passes the edge of "
            f"the terrain, which is {columns:,}x{rows:,}. Move it or make it smaller."
        )
    return field[top : top + height, left : left + width]


def height_type(field: xr.DataArray) -> np.dtype[Any]:
    """Return the type in which the heights are written."""
    name = {"bool": "uint8", "float16": "float32"}.get(field.dtype.name, field.dtype.name)
    return np.dtype(name)


def provenance(field: xr.DataArray) -> dict[str, Any]:
    """Return for JSON the recipe that a field came from, and where that world begins."""
    if (recipe := recipe_of(field.attrs)) is None:
        return {}
    origin = [0.0, 0.0]
    with suppress(TypeError, ValueError):
        shifts = (field.attrs.get(name, origin) for name in ("world_origin", "recipe_origin"))
        origin = [float(first) + float(second) for first, second in zip(*shifts, strict=True)]
    return {"recipe": recipe} | ({"recipe_origin": origin} if any(origin) else {})


def recipe_attributes(recipe: Any, origin: Any) -> dict[str, Any]:
    """Return the attributes of an export, given what `provenance` wrote."""
    given = recipe if isinstance(recipe, dict) else {}
    found = {name: given[name] for name in RECIPE_ATTRIBUTES if name in given}
    return found | ({"recipe_origin": origin} if found and origin else {})
