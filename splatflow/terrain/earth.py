"""Coordinate reference systems, through rasterio."""

import math
import re
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from splatflow.core.errors import SplatflowError, require

Doubles = NDArray[np.float64]

# A code, PROJ text or WKT. GDAL would also follow a URL or a file name, which data must not choose.
_DEFINITION = re.compile(r"\s*(?:[A-Za-z][\w-]*:[\w+:]+\s*|\+\w.*|[A-Z_]+\s*\[.*)", re.DOTALL)
_GEOGRAPHIC_SPELLINGS = ("EPSG:4326", "OGC:CRS84", "GEOGCS", "GEOGCRS")


def parse_crs(text: str) -> Any:
    rasterio = require("rasterio", "geotiff", "A CRS")
    advice = "Give a code such as EPSG:32633, or PROJ or WKT text."
    if not _DEFINITION.fullmatch(text):
        raise SplatflowError(f"{text!r:.80} is not a CRS. {advice}")
    try:
        with rasterio.Env():
            return rasterio.CRS.from_user_input(text)
    except ValueError as error:
        raise SplatflowError(f"{text!r:.80} is not a CRS ({error!s:.200}). {advice}") from None


class Units(NamedTuple):
    is_geographic: bool = False
    across: float = 1.0
    """Degrees or metres in one unit of the coordinates."""
    up: float = 1.0
    """Metres in one unit of the heights."""


@lru_cache(maxsize=32)
def units_of(text: str) -> Units:
    """Heights take the CRS's vertical unit, or else its horizontal one if that is a length."""
    try:
        crs = parse_crs(text)
        across = float(crs.units_factor[1])
    except ValueError:  # Formats that only pass the text on need no library to understand it.
        return Units(text.upper().startswith(_GEOGRAPHIC_SPELLINGS))
    up = _vertical_unit(crs.to_dict(projjson=True))
    if crs.is_geographic:
        return Units(True, round(math.degrees(across), 12), up or 1.0)
    return Units(False, across, up or across)


def _vertical_unit(crs: dict[str, Any]) -> float | None:
    for axis in crs.get("coordinate_system", {}).get("axis", ()):
        if axis["direction"] == "up":
            unit = axis["unit"]
            return float(unit["conversion_factor"]) if isinstance(unit, dict) else 1.0
    parts = [*crs.get("components", ()), *([crs["source_crs"]] if "source_crs" in crs else ())]
    return next(filter(None, map(_vertical_unit, parts)), None)


def to_degrees(text: str, x: Doubles, y: Doubles) -> tuple[Doubles, Doubles]:
    """Return WGS 84 longitudes and latitudes, which are NaN if the CRS has no such places."""
    return _transformed(_parsed(text), _parsed("EPSG:4326"), x, y)


def is_on_earth(text: str, x: Doubles, y: Doubles, tolerance: float) -> bool:
    """Whether projected places go to the globe and come back, as those beyond its edge do not."""
    back = _transformed(_parsed("EPSG:4326"), _parsed(text), *to_degrees(text, x, y))
    return bool((np.hypot(back[0] - x, back[1] - y) <= tolerance).all())


_parsed = lru_cache(maxsize=32)(parse_crs)


def _transformed(source: Any, target: Any, x: Doubles, y: Doubles) -> tuple[Doubles, Doubles]:
    rasterio, warp = (require(name, "geotiff", "A CRS") for name in ("rasterio", "rasterio.warp"))
    try:
        with rasterio.Env():
            places = np.array(warp.transform(source, target, x.ravel(), y.ravel()))
    except Exception:  # GDAL's errors have no public base class.
        places = np.full((2, x.size), np.nan)
    places[~np.isfinite(places)] = np.nan
    return places[0].reshape(x.shape), places[1].reshape(x.shape)
