"""Coordinate reference systems, through pyproj. Here x is always east, and y north."""

import math
import re
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from splatflow.core.arrays import Doubles
from splatflow.core.errors import SplatflowError, require, warn

LON_LAT, LON_LAT_HEIGHT, EARTH_CENTRED = "EPSG:4326", "EPSG:4979", "EPSG:4978"

_CODE = re.compile(
    r"(?:epsg[\s=:]+)?0*([1-9][0-9]{0,8})(?:\s*\+\s*(?:epsg:+)?0*([1-9][0-9]{0,8}))?", re.IGNORECASE
)
# A code, PROJ text, WKT or PROJJSON. PROJ would also guess at a name, and may guess wrong.
_DEFINITION = re.compile(r"[A-Za-z][\w-]*:[\w+:.,]+|\+\w.*|[A-Za-z_]+\s*\[.*|\{.*", re.DOTALL)
# Countries stretch a zone of UTM this far past its edge.
_USUAL_OVERREACH, _MOST_OVERREACH = 0.5, 5.0


class Units(NamedTuple):
    is_geographic: bool = False
    across: float = 1.0
    """Degrees or metres in one unit of x and y."""
    up: float = 1.0
    """Metres upward in one unit of the heights: negative for depths."""


def epsg_code(crs: object) -> str | None:
    """Return the code of "EPSG:32651", 32651, or "EPSG:32651+5773" with its heights; else None."""
    match = _CODE.fullmatch(str(crs).strip())
    return "+".join(filter(None, match.groups())) if match else None


def crs_text(crs: object) -> str:
    """Return the usual spelling of a code, a definition or a CRS object. It needs no pyproj."""
    return f"EPSG:{code}" if (code := epsg_code(crs)) else str(crs).strip()


def pyproj() -> Any:
    return require("pyproj", "crs", "A CRS")


@lru_cache(maxsize=64)
def parsed(text: str, name: str = "CRS") -> Any:
    library, text = pyproj(), crs_text(text)
    try:
        if _DEFINITION.fullmatch(text):
            return library.CRS.from_user_input(text)
    except (library.exceptions.CRSError, ValueError):
        pass
    raise SplatflowError(
        f"The {name} {text!r:.80} is not a known CRS. Give a code such as EPSG:32633, or PROJ or "
        "WKT text."
    )


def checked_crs(crs: object, name: str = "crs") -> str:
    """Return the usual text for a CRS whose coordinates are lengths, as those of splats are."""
    system = parsed(text := crs_text(crs), name)
    if not (system.is_projected or is_geocentric(text)):
        kind = "is in degrees" if system.is_geographic else "is not a map of the Earth"
        raise SplatflowError(
            f"The {name} {text:.60} {kind}, and splats need lengths. Use a projected one, such as "
            "the site's zone of UTM."
        )
    return text


def is_geocentric(text: str) -> bool:
    return crs_text(text) == EARTH_CENTRED or bool(parsed(text).is_geocentric)


def same_crs(first: object, second: object) -> bool:
    """Whether two spellings name one CRS. Two EPSG codes are compared without pyproj."""
    one, other = crs_text(first), crs_text(second)
    if one == other or (epsg_code(one) and epsg_code(other)):
        return one == other
    is_defined = all(map(_DEFINITION.fullmatch, (one, other)))
    return is_defined and bool(parsed(one).equals(parsed(other), ignore_axis_order=True))


def refined(stated: object, given: object) -> str | None:
    """Return the CRS of data that states one and is given one, or None if they contradict.

    Either may add a system of heights to the other's map.
    """
    one, other = crs_text(stated), crs_text(given)
    if same_crs(one, other):
        return one
    systems = parsed(one), parsed(other)
    with_heights = [len(system.axis_info) > 2 for system in systems]
    if all(with_heights) or not map_of(one).equals(map_of(other), ignore_axis_order=True):
        return None
    return other if with_heights[1] else one


def map_of(text: str) -> Any:
    """Return a CRS without its heights."""
    system = parsed(text)
    return system if system.is_geocentric else (system.sub_crs_list or [system])[0].to_2d()


@lru_cache(maxsize=64)
def units_of(text: str) -> Units:
    """Heights with no unit of their own take that of the map, or metres if that is an angle."""
    system = parsed(text)
    across, axes = system.axis_info[0].unit_conversion_factor, system.axis_info
    if system.is_geographic:
        across = round(math.degrees(across), 12)
    if len(axes) < 3:
        return Units(system.is_geographic, across, 1.0 if system.is_geographic else across)
    sign = -1 if axes[2].direction == "down" else 1
    return Units(system.is_geographic, across, sign * axes[2].unit_conversion_factor)


def height_datum(text: str) -> str | None:
    """Return the name of the datum that heights count from, unless that is the ellipsoid."""
    heights = (at.source_crs if at.is_bound else at for at in parsed(text).sub_crs_list)
    names = (at.datum.name for at in heights if at.is_vertical)
    # PROJ text that gives heights only a unit has this datum.
    return next((name for name in names if name != "unknown" or "geoidgrids" in text), None)


def to_degrees(text: str, x: ArrayLike, y: ArrayLike, z: ArrayLike = 0) -> tuple[Doubles, Doubles]:
    """Return rough longitudes and latitudes, which are NaN where the CRS has no place.

    They may lack a shift of datum, so they serve for checks. A `Route` gives exact ones.
    """
    x, y, z = np.broadcast_arrays(*(np.asarray(at, np.float64) for at in (x, y, z)))
    places = np.array(_rough(text).transform(x, y, z)[:2])
    places[~np.isfinite(places)] = np.nan
    return places[0], places[1]


def is_on_earth(text: str, x: Doubles, y: Doubles, tolerance: float) -> bool:
    """Whether places on a map go to the globe and come back, as those beyond its edge do not."""
    back = _rough(text).transform(*to_degrees(text, x, y), direction="INVERSE")
    return bool((np.hypot(back[0] - x, back[1] - y) <= tolerance).all())


def ground_scale(text: str, x: ArrayLike, y: ArrayLike) -> tuple[Doubles, Doubles]:
    """Return the metres on the ground that one unit of x covers at these places, and one of y."""
    x, y = np.broadcast_arrays(np.asarray(x, np.float64), np.asarray(y, np.float64))
    is_geographic, across, _ = units_of(text)
    if (own := map_of(text).geodetic_crs) is None:  # A site's own grid is true to scale.
        return np.full(x.shape, across), np.full(x.shape, across)
    half, degrees = (1e-5 if is_geographic else 1) / across, units_of(own.to_wkt()).across

    def place(dx: float, dy: float) -> Doubles:
        return np.array(to_own_ellipsoid(text).transform(x + dx, y + dy), np.float64) * degrees

    along_x, along_y = (
        own.get_geod().inv(*place(-dx, -dy), *place(dx, dy))[2] for dx, dy in ((half, 0), (0, half))
    )
    return np.asarray(along_x) / (2 * half), np.asarray(along_y) / (2 * half)


def degrees_of(crs: str, point: Doubles) -> tuple[float, float]:
    """Return the rough longitude and latitude of a cloud's origin, or refuse one that has none."""
    lon, lat = to_degrees(crs, *point)
    if np.isnan(lon + lat) or (is_geocentric(crs) and not 6.2e6 < np.linalg.norm(point) < 6.5e6):
        raise SplatflowError(
            f"The cloud lies at ({', '.join(f'{at:,.0f}' for at in point)}), which is no place on "
            f"Earth in {crs:.60}. Check its CRS and its origin."
        )
    return float(lon), float(lat)


def check_area(
    crs: str, lon: float, lat: float, advice: str, *, strict: bool = False, what: str = "cloud"
) -> None:
    """Refuse a place that is far outside the area for which a CRS is meant."""
    system = parsed(crs)
    if not (area := (system.sub_crs_list or [system])[0].area_of_use):
        return
    width = (area.east - area.west) % 360 or 360
    past_east = (lon - area.west) % 360 - width
    aside = min(past_east, 360 - width - past_east) if past_east > 0 else 0
    outside = max(aside, area.south - lat, lat - area.north)
    problem = (
        f"The {what} lies at longitude {lon:.4f} and latitude {lat:.4f}, outside the area of use "
        f"of {crs:.60}: longitudes {area.west:g} to {area.east:g}, latitudes {area.south:g} "
        f"to {area.north:g}."
    )
    if outside > (_USUAL_OVERREACH if strict else _MOST_OVERREACH):
        raise SplatflowError(f"{problem} {advice}")
    if outside > _USUAL_OVERREACH:
        warn(f"The {what} lies a little outside the area of use of {crs:.60}. {advice}")


@lru_cache(maxsize=64)
def to_own_ellipsoid(text: str) -> Any:
    """It involves no datum, so it serves for a map of Mars too."""
    return pyproj().Transformer.from_crs(map_of(text), map_of(text).geodetic_crs, always_xy=True)


@lru_cache(maxsize=64)
def _rough(text: str) -> Any:
    library, end = pyproj(), LON_LAT_HEIGHT if is_geocentric(text) else LON_LAT
    try:
        return library.Transformer.from_crs(map_of(text), end, always_xy=True)
    except library.exceptions.ProjError:
        raise SplatflowError(f"The CRS {text:.60} is not a map of the Earth.") from None
