"""Coordinate reference systems, through pyproj. Here x is always east, and y north."""

import re
from functools import lru_cache
from typing import Any

import numpy as np

from splatflow.core.errors import SplatflowError, require, warn
from splatflow.formats.splat_values import Array

LON_LAT, LON_LAT_HEIGHT = "EPSG:4326", "EPSG:4979"

_CODE = re.compile(r"(?:epsg:+ ?)?([0-9]+)(?:\+(?:epsg:)?([0-9]+))?", re.IGNORECASE)
# A code, PROJ text or WKT. PROJ would also guess at a name, and may guess wrong.
_DEFINITION = re.compile(r"[A-Za-z][\w-]*:[\w+:.,]+|\+\w.*|[A-Za-z_]+\s*\[.*", re.DOTALL)
# Countries stretch a zone of UTM this far past its edge.
_USUAL_OVERREACH, _MOST_OVERREACH = 0.5, 5.0


def checked_crs(crs: Any, name: str = "crs") -> str:
    """Return the usual text for a code, a definition or a pyproj CRS that can hold a cloud."""
    text = str(crs).strip()
    if code := _CODE.fullmatch(text):
        text = "EPSG:" + "+".join(filter(None, code.groups()))
    system = parsed(text, name)
    if not (system.is_projected or system.is_geocentric):
        kind = "is in degrees" if system.is_geographic else "is not a map of the Earth"
        raise SplatflowError(
            f"The {name} {text:.60} {kind}, and splats need lengths. Use a projected one, such as "
            "the site's zone of UTM."
        )
    return text


@lru_cache(maxsize=64)
def parsed(text: str, name: str = "CRS") -> Any:
    pyproj = require("pyproj", "crs", "A CRS")
    try:
        if _DEFINITION.fullmatch(text):
            return pyproj.CRS.from_user_input(text)
    except (pyproj.exceptions.CRSError, ValueError):
        pass
    raise SplatflowError(
        f"The {name} {text!r:.80} is not a known CRS. Give a code such as EPSG:32633, or PROJ or "
        "WKT text."
    )


def metres_per_unit(text: str) -> tuple[float, float]:
    """Across and up. Heights with no unit of their own take that of the map."""
    axes = parsed(text).axis_info
    return axes[0].unit_conversion_factor, axes[-1].unit_conversion_factor


def geoid_of(text: str) -> str | None:
    """Return the name of the datum that heights are above, unless that is the ellipsoid."""
    heights = (at.source_crs or at for at in parsed(text).sub_crs_list if at.is_vertical)
    return next((at.datum.name for at in heights), None)


@lru_cache(maxsize=64)
def across(source: str, target: str) -> Any:
    """Return a transformer that leaves a map's heights out."""
    ends = [parsed(text) for text in (source, target)]
    if not any(end.is_geocentric for end in ends):
        ends = [end.to_2d() for end in ends]
    pyproj = require("pyproj", "crs", "A CRS")
    try:
        return pyproj.Transformer.from_crs(*ends, always_xy=True)
    except pyproj.exceptions.ProjError:
        raise SplatflowError(f"PROJ knows no way from {source:.60} to {target:.60}.") from None


@lru_cache(maxsize=64)
def with_heights(source: str, target: str) -> Any:
    """Return a transformer that converts heights too, or None if PROJ lacks the grid for it."""
    pyproj = require("pyproj", "crs", "A CRS")
    ends = (parsed(text).to_3d() for text in (source, target))
    try:
        return pyproj.Transformer.from_crs(*ends, always_xy=True, allow_ballpark=False)
    except pyproj.exceptions.ProjError:
        return None


def degrees_of(crs: str, point: Array) -> tuple[float, float]:
    """Return the longitude and latitude of a cloud's origin, or refuse one that has none."""
    lon, lat, _ = across(crs, LON_LAT_HEIGHT).transform(*point)
    if not np.isfinite([lon, lat]).all() or (
        parsed(crs).is_geocentric and not 6.2e6 < np.linalg.norm(point) < 6.5e6
    ):
        raise SplatflowError(
            f"The cloud lies at {_shown(point)}, which is no place on Earth in {crs:.60}. "
            "Check its CRS and its origin."
        )
    return lon, lat


def check_area(crs: str, lon: float, lat: float, advice: str, *, strict: bool = False) -> None:
    """Refuse a place that is far outside the area for which a CRS is meant."""
    system = parsed(crs)
    if not (area := (system.sub_crs_list or [system])[0].area_of_use):
        return
    width = (area.east - area.west) % 360 or 360
    past_east = (lon - area.west) % 360 - width
    aside = min(past_east, 360 - width - past_east) if past_east > 0 else 0
    outside = max(aside, area.south - lat, lat - area.north)
    problem = (
        f"The cloud lies at longitude {lon:.4f} and latitude {lat:.4f}, outside the area of use of "
        f"{crs:.60}: longitudes {area.west:g} to {area.east:g}, latitudes {area.south:g} to "
        f"{area.north:g}."
    )
    if outside > (_USUAL_OVERREACH if strict else _MOST_OVERREACH):
        raise SplatflowError(f"{problem} {advice}")
    if outside > _USUAL_OVERREACH:
        warn(f"The cloud lies a little outside the area of use of {crs:.60}. {advice}")


def _shown(point: Array) -> str:
    return f"({', '.join(f'{value:,.0f}' for value in point)})"
