"""What the writers need to know of a user's DataArray: its heights, and where they lie."""

import math
from collections.abc import Hashable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import dask.array as da
import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import NDArray

from splatflow.core import arguments
from splatflow.core.errors import SplatflowError
from splatflow.terrain.earth import Units, is_on_earth, units_of
from splatflow.terrain.noise.world import SOUTHWARD, recipe_of

X_NAMES = ("x", "lon", "longitude", "easting")
Y_NAMES = ("y", "lat", "latitude", "northing")
METRES_PER_DEGREE = 111_195.0


class Axis(NamedTuple):
    """The easting or northing of the first sample, and the signed step to the next."""

    start: float
    step: float


@dataclass(frozen=True)
class Placement:
    x: Axis
    y: Axis
    crs: str | None
    units: Units

    def steps_at(self, row: Any) -> tuple[Any, float]:
        """Return the signed steps in x and y at some rows, in the unit of the heights."""
        is_geographic, across, up = self.units
        if not is_geographic:
            return self.x.step * across / up, self.y.step * across / up
        latitude = np.radians((self.y.start + self.y.step * row) * across)
        length = across * METRES_PER_DEGREE / up
        return self.x.step * length * np.maximum(np.cos(latitude), 1e-3), self.y.step * length

    def ground_steps(self, rows: int) -> tuple[float, float]:
        """Return the steps in the middle of a terrain of this many rows."""
        step_x, step_y = self.steps_at((rows - 1) / 2)
        return float(step_x), step_y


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
    return upright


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


def crs_of(field: xr.DataArray) -> str | None:
    """Find a CRS in the attributes, or where rioxarray and CF keep it."""
    if field.attrs.get("crs"):
        return str(field.attrs["crs"])
    described = (coord.attrs.get("crs_wkt") for coord in field.coords.values())
    return next((str(text) for text in described if text), None)


def positions(field: xr.DataArray, dim: Hashable) -> NDArray[Any] | None:
    return np.asarray(field[dim].values) if _has_positions(field, dim) else None


def _has_positions(field: xr.DataArray, dim: Hashable) -> bool:
    return dim in field.coords and field[dim].dtype.kind in "iuf"


def placement_of(field: xr.DataArray) -> Placement:
    """Read the coordinates as eastings and northings. Without any, row 0 is the north edge."""
    rows, columns = field.dims
    origin = arguments.pair("origin", field.attrs.get("world_origin", (0, 0)))
    east, north = (arguments.number("origin", value) for value in origin)
    x, y = _axis(field, columns), _axis(field, rows)
    hint = field.attrs.get("cell_size")
    usual = float(hint) if isinstance(hint, int | float) and 0 < hint < math.inf else None
    usual = usual or abs(x.step or y.step) or 1.0
    if not _has_positions(field, rows) or SOUTHWARD.items() <= field[rows].attrs.items():
        y = Axis(-y.start, -y.step)
    crs = crs_of(field)
    return Placement(
        Axis(east + x.start, x.step or usual),
        Axis(north + y.start, y.step or -usual),
        crs,
        units_of(crs) if crs else Units(str(columns).lower() in ("lon", "longitude")),
    )


def check_on_earth(field: xr.DataArray, *, projected: bool) -> None:
    """Refuse coordinates that the CRS does not have. A whole-world map has `projected` ones."""
    try:
        place = placement_of(field)
    except SplatflowError:
        return  # The formats that need a place refuse uneven coordinates themselves.
    axes = zip((place.x, place.y), field.shape[::-1], strict=True)
    x, y = (axis.start + axis.step * (count - 1) * np.array([0, 0.5, 1]) for axis, count in axes)
    if place.units.is_geographic:
        limits = np.array([360, 90]) / place.units.across + 1e-6
        if np.abs(x).max() <= limits[0] and np.abs(y).max() <= limits[1] and np.ptp(x) <= limits[0]:
            return
        advice = "They are longitudes and latitudes there: for metres, give a projected CRS."
    else:
        tolerance = max(abs(place.x.step), abs(place.y.step), 1000)
        xs, ys = np.meshgrid(x, y)
        if not (projected and place.crs) or is_on_earth(place.crs, xs, ys, tolerance):
            return
        advice = "Check the CRS and the origin."
    raise SplatflowError(
        f"Part of the terrain is no place on Earth in {place.crs or 'degrees':.80}: x goes from "
        f"{x[0]:.10g} to {x[2]:.10g}, and y from {y[0]:.10g} to {y[2]:.10g}. {advice}"
    )


def provenance(field: xr.DataArray) -> dict[str, Any]:
    """Return for JSON the recipe that a field came from, and where that world begins."""
    if (recipe := recipe_of(field.attrs)) is None:
        return {}
    origin = [0.0, 0.0]
    with suppress(TypeError, ValueError):
        shifts = (field.attrs.get(name, origin) for name in ("world_origin", "recipe_origin"))
        origin = [float(first) + float(second) for first, second in zip(*shifts, strict=True)]
    return {"recipe": recipe} | ({"recipe_origin": origin} if any(origin) else {})


def describe_place(field: xr.DataArray) -> dict[str, Any]:
    """Return the placement for JSON, with None for what uneven coordinates leave open."""
    place: dict[str, Any] = dict.fromkeys(("spacing", "first_sample", "first_row", "first_column"))
    with suppress(SplatflowError):
        placement = placement_of(field)
        x, y = placement.x, placement.y
        place["spacing"], place["first_sample"] = [abs(x.step), abs(y.step)], [x.start, y.start]
        place["first_row"] = "north" if y.step < 0 else "south"
        place["first_column"] = "west" if x.step > 0 else "east"
    return {**place, "crs": crs_of(field)}


def _axis(field: xr.DataArray, dim: Hashable) -> Axis:
    """Return a step of 0 where the coordinates give none."""
    index = field.indexes.get(dim)
    if isinstance(index, pd.RangeIndex) and len(index) > 1:  # A wide world's are never listed.
        return Axis(float(index.start), float(index.step))
    given = positions(field, dim)
    if given is None:
        return Axis(0.0, 0.0)
    values = given.astype(np.float64)
    step = (values[-1] - values[0]) / max(values.size - 1, 1)
    rounding = np.spacing(np.abs(given).max()) if given.dtype.kind == "f" else 0
    stray = np.abs(values - (values[0] + step * np.arange(values.size))).max()
    if not stray <= 0.01 * abs(step) + 2 * rounding or (values.size > 1 and not step):
        raise SplatflowError(
            f"The coordinate {dim!r} is not evenly spaced: it strays by {stray:g} from steps of "
            f"{step:g}. Resample the terrain onto an even grid, or drop the coordinate."
        )
    return Axis(float(values[0]), float(step))
