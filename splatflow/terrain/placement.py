"""Where the samples of a terrain lie, and how far apart they are on the ground."""

import math
from collections.abc import Hashable
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from splatflow.core import arguments
from splatflow.core.arrays import Array, Doubles
from splatflow.core.errors import SplatflowError
from splatflow.place.crs import LON_LAT, crs_text, is_on_earth, parsed, pyproj, refined, units_of
from splatflow.place.frame import Frame
from splatflow.terrain.attributes import UNIT_ATTRIBUTES, metres_in, rescaled
from splatflow.terrain.noise.world import SOUTHWARD

# A map's scale changes slowly, so it is measured this many metres apart, and interpolated.
SCALE_PITCH = 10_000
HIGHEST_LATITUDE = 89.94  # At a pole, a row has no length.


class Axis(NamedTuple):
    """The easting or northing of the first sample, and the signed step to the next."""

    start: float
    step: float

    def at(self, numbers: Any) -> Doubles:
        return np.asarray(self.start + self.step * np.asarray(numbers), np.float64)


@dataclass(frozen=True)
class Placement:
    """Making one needs no pyproj, so that a format which only passes a CRS on needs none."""

    x: Axis
    y: Axis
    shape: tuple[int, ...]
    crs: str | None
    unit: str | None = None
    """That of the heights, as the data spells it."""
    positive: str | None = None
    """"up" or "down", if the data says so apart from its CRS."""

    @property
    def frame(self) -> Frame:
        of_crs = Frame(crs=self.crs).units.up
        is_depth = self.positive == "down" or of_crs < 0
        metres = metres_in(self.unit) or abs(of_crs)
        return Frame(crs=self.crs, height_unit=-metres if is_depth else metres)

    @property
    def upward(self) -> int:
        """Return 1 for heights, and -1 for depths."""
        return 1 if self.frame.units.up > 0 else -1

    def ground_steps(self, rows: Any, columns: Any) -> tuple[Doubles, Doubles]:
        """Return the signed steps in x and y on a grid of samples, in the unit of the heights."""
        frame, x, y = self.frame, self.x.at(columns), self.y.at(rows)
        is_geographic, across, up = frame.units
        if is_geographic:
            latitudes = y.clip(-HIGHEST_LATITUDE / across, HIGHEST_LATITUDE / across)
            along_x, along_y = frame.ground_scale(0, latitudes[:, None])
        elif self.crs:
            pitch = max(SCALE_PITCH / across, abs(self.x.step), abs(self.y.step))
            along_x, along_y = _interpolated_scales(frame, x, y, pitch)
        else:
            along_x, along_y = frame.ground_scale([[0]], [[0]])
        return self.x.step * along_x / abs(up), self.y.step * along_y / abs(up)

    def middle_steps(self) -> tuple[float, float]:
        step_x, step_y = self.ground_steps(*([(side - 1) / 2] for side in self.shape))
        return step_x.item(), step_y.item()


def _interpolated_scales(frame: Frame, x: Doubles, y: Doubles, pitch: float) -> list[Doubles]:
    """The nodes count from the map's zero, so that no block or window changes a sample's scale."""
    j, i = np.floor(x / pitch), np.floor(y / pitch)
    nodes = (range(int(at.min()), int(at.max()) + 2) for at in (j, i))
    measured = _measured_scales(frame, *nodes, pitch)
    right, lower = x / pitch - j, (y / pitch - i)[:, None]
    j, i = ((at - at.min()).astype(np.intp) for at in (j, i))
    scales = []
    for known in measured:
        if not np.ptp(known):
            scales.append(known[:1, :1])
            continue
        narrow = known[:, j] + right * (known[:, j + 1] - known[:, j])
        scales.append(narrow[i] + lower * (narrow[i + 1] - narrow[i]))
    return scales


@lru_cache(maxsize=16)
def _measured_scales(
    frame: Frame, across: range, down: range, pitch: float
) -> tuple[Doubles, Doubles]:
    return frame.ground_scale(np.array(across) * pitch, np.array(down)[:, None] * pitch)


def crs_of(field: xr.DataArray) -> str | None:
    """Find a CRS in the attributes, or where rioxarray and CF keep it."""
    described = (coord.attrs.get("crs_wkt") for coord in field.coords.values())
    return next((crs_text(text) for text in (field.attrs.get("crs"), *described) if text), None)


def positions(field: xr.DataArray, dim: Hashable) -> Array | None:
    return np.asarray(field[dim].values) if _has_positions(field, dim) else None


def _has_positions(field: xr.DataArray, dim: Hashable) -> bool:
    return dim in field.coords and field[dim].dtype.kind in "iuf"


def _runs_south(field: xr.DataArray) -> bool:
    """Whether y counts down the page, as it does in a generated world."""
    rows = field.dims[0]
    return not _has_positions(field, rows) or SOUTHWARD.items() <= field[rows].attrs.items()


def placement_of(field: xr.DataArray) -> Placement:
    """Read the coordinates as eastings and northings. Without any, row 0 is the north edge."""
    rows, columns = field.dims
    origin = arguments.pair("origin", field.attrs.get("world_origin", (0, 0)))
    east, north = (arguments.number("origin", value) for value in origin)
    x, y = _axis(field, columns), _axis(field, rows)
    hint = field.attrs.get("cell_size")
    usual = float(hint) if isinstance(hint, int | float) and 0 < hint < math.inf else None
    usual = usual or abs(x.step or y.step) or 1.0
    if _runs_south(field):
        y = Axis(-y.start, -y.step)
    x, y = Axis(east + x.start, x.step or usual), Axis(north + y.start, y.step or -usual)
    return Placement(x, y, field.shape, *_meaning(field))


def _meaning(field: xr.DataArray) -> tuple[str | None, str | None, str | None]:
    """Return the CRS, and the unit and direction of the heights."""
    in_degrees = str(field.dims[1]).lower() in ("lon", "longitude")
    unit, positive = (field.attrs.get(name) for name in UNIT_ATTRIBUTES)
    return (
        crs_of(field) or (LON_LAT if in_degrees else None),
        unit if isinstance(unit, str) and unit else None,
        positive.lower() if isinstance(positive, str) else None,
    )


def upward_of(field: xr.DataArray) -> int:
    """Return 1 for heights and -1 for depths, however uneven the coordinates are."""
    return Placement(Axis(0, 1), Axis(0, -1), field.shape, *_meaning(field)).upward


def placed(field: xr.DataArray, crs: Any, origin: Any) -> xr.DataArray:
    """Give a field the CRS and the origin that it lacks. What it states is never replaced."""
    stated = crs_of(field)
    if origin is not None:
        if stated:
            raise SplatflowError(
                f"The terrain already has its place, in {stated:.60}, and an origin would move it "
                "from there. Leave out origin (--origin)."
            )
        place = [arguments.number("origin", value) for value in arguments.pair("origin", origin)]
        field = field.assign_attrs(world_origin=place)
    return field if crs is None else field.assign_attrs(crs=completed_crs(stated, crs))


def completed_crs(stated: str | None, crs: Any, name: object = "The terrain") -> str:
    parsed(given := crs_text(crs), "crs")
    if not (both := refined(stated, given) if stated else given):
        raise SplatflowError(
            f"{name} is in {stated:.60}, not {given:.60}: crs (--crs) can only add a CRS or a "
            "height datum that is missing. Reproject it with --to-crs or gdalwarp, or correct a "
            "wrong label with gdal_translate -a_srs."
        )
    return both


def check_unplaced(field: xr.DataArray, name: str) -> xr.DataArray:
    """Refuse an origin for a file with coordinates of its own: it could be a place or a shift."""
    place = placement_of(field.assign_attrs(world_origin=(0, 0)))
    if not _runs_south(field) and any(abs(start) > abs(step) for start, step in (place.x, place.y)):
        raise SplatflowError(
            f"{name} already has its place, with its first sample at ({place.x.start:.10g}, "
            f"{place.y.start:.10g}), and an origin would move it from there. Leave out --origin."
        )
    return field


def backward_axes(field: xr.DataArray) -> tuple[bool, bool]:
    """Tell whether the rows run north, and whether the columns run west."""
    ends = (
        field[dim][[0, -1]].values if _has_positions(field, dim) else (0, 1) for dim in field.dims
    )
    (top, bottom), (left, right) = ends
    return bool(top > bottom if _runs_south(field) else top < bottom), bool(left > right)


def as_heights(field: xr.DataArray) -> xr.DataArray:
    """Turn depths into heights above the same datum."""
    if field.dtype.kind == "b" or upward_of(field) > 0:
        return field
    heights = rescaled(field, -1, 0).assign_attrs(positive="up")
    if (crs := crs_of(field)) and units_of(crs).up < 0:
        system = parsed(crs).to_json_dict()
        vertical = system.get("components", [system])[-1]
        vertical = vertical.get("source_crs", vertical)
        axis = vertical["coordinate_system"]["axis"][-1]
        axis |= {"name": "Gravity-related height", "abbreviation": "H", "direction": "up"}
        for part in system, vertical:
            part["name"] = part["name"].replace("depth", "height")
            part.pop("id", None)
        heights.attrs["crs"] = pyproj().CRS.from_json_dict(system).to_wkt()
    return heights


def check_on_earth(field: xr.DataArray, *, projected: bool) -> None:
    """Refuse coordinates that the CRS does not have. A whole-world map has `projected` ones."""
    try:
        place = placement_of(field)
        units = place.frame.units
    except SplatflowError:
        return  # The formats that need a place refuse uneven coordinates or an unknown CRS.
    axes = zip((place.x, place.y), field.shape[::-1], strict=True)
    x, y = (axis.at((count - 1) * np.array([0, 0.5, 1])) for axis, count in axes)
    if units.is_geographic:
        limits = np.array([360, 90]) / units.across + 1e-6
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
        f"Part of the terrain is no place on Earth in {place.crs:.80}: x goes from "
        f"{x[0]:.10g} to {x[2]:.10g}, and y from {y[0]:.10g} to {y[2]:.10g}. {advice}"
    )


def grid_entries(x: Axis, y: Axis) -> dict[str, Any]:
    return {
        "spacing": [abs(x.step), abs(y.step)],
        "first_sample": [x.start, y.start],
        "first_row": "north" if y.step < 0 else "south",
        "first_column": "west" if x.step > 0 else "east",
    }


def describe_place(field: xr.DataArray) -> dict[str, Any]:
    """Return the placement for JSON, with None for what uneven coordinates leave open."""
    place: dict[str, Any] = dict.fromkeys(("spacing", "first_sample", "first_row", "first_column"))
    with suppress(SplatflowError):
        placement = placement_of(field)
        place |= grid_entries(placement.x, placement.y)
    crs, unit, _ = _meaning(field)
    return {**place, "crs": crs, "units": unit}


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
