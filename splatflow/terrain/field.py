"""What the writers need to know of a user's DataArray: its heights, and where they lie."""

import math
from collections.abc import Hashable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import dask.array as da
import numpy as np
import xarray as xr
from numpy.typing import NDArray

from splatflow.core import arguments
from splatflow.core.errors import SplatflowError
from splatflow.terrain.noise.world import SOUTHWARD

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
    in_degrees: bool

    def ground_steps(self, rows: int) -> tuple[float, float]:
        """Return the signed steps in x and y, with degrees turned into metres at mid latitude."""
        if not self.in_degrees:
            return self.x.step, self.y.step
        latitude = math.radians(self.y.start + self.y.step * (rows - 1) / 2)
        east = METRES_PER_DEGREE * max(math.cos(latitude), 1e-3)
        return self.x.step * east, self.y.step * METRES_PER_DEGREE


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
    if dim in field.coords and field[dim].dtype.kind in "iuf":
        return np.asarray(field[dim].values)
    return None


def placement_of(field: xr.DataArray) -> Placement:
    """Read the coordinates as eastings and northings. Without any, row 0 is the north edge."""
    rows, columns = field.dims
    origin = arguments.pair("origin", field.attrs.get("world_origin", (0, 0)))
    east, north = (arguments.number("origin", value) for value in origin)
    x, y = _axis(field, columns), _axis(field, rows)
    hint = field.attrs.get("cell_size")
    usual = float(hint) if isinstance(hint, int | float) and 0 < hint < math.inf else None
    usual = usual or abs(x.step or y.step) or 1.0
    if positions(field, rows) is None or SOUTHWARD.items() <= field[rows].attrs.items():
        y = Axis(-y.start, -y.step)
    crs = crs_of(field)
    in_degrees = str(columns).lower() in ("lon", "longitude") or (crs or "").upper().startswith(
        ("EPSG:4326", "OGC:CRS84", "GEOGCS", "GEOGCRS")
    )
    return Placement(
        Axis(east + x.start, x.step or usual),
        Axis(north + y.start, y.step or -usual),
        crs,
        in_degrees,
    )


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
