"""The CRS of a LAS file, from its WKT or its GeoTIFF keys."""

import io
import warnings
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from splatflow.core.errors import SplatflowError, require
from splatflow.core.text import decode_text
from splatflow.formats.damage import DamagedError
from splatflow.formats.splat_values import Array
from splatflow.place.crs import parsed, pyproj, units_of

_WKT, _KEYS, _DOUBLES, _TEXTS = 2112, 34735, 34736, 34737
_MODEL, _GEODETIC, _PROJECTED, _METHOD, _LINEAR_UNIT = 1024, 2048, 3072, 3075, 3076
_VERTICAL, _VERTICAL_UNIT, _CONVERSION = 4096, 4099, 3074
_CODES, _ELLIPSOIDS = range(1024, 32767), range(5001, 5034)
_METRES = {9001: 1.0, 9002: 0.3048, 9003: 1200 / 3937}
# GeoTIFF 1.0 gave heights the codes of their datums: NGVD 29 and NAVD 88 are still met.
_OLD_HEIGHTS = {5101: 5701, 5102: 7968, 5103: 5703, 5105: 5705}


class Projection(NamedTuple):
    crs: str | None = None
    factors: tuple[float, float, float] = (1.0, 1.0, 1.0)
    """The CRS's units in one of the file's, where its keys name others."""
    doubt: str = ""
    """A clause on what could not be read."""


def projection_of(records: Mapping[int, bytes], bounds: Array) -> Projection:
    text = records.get(_WKT, b"").partition(b"\0")[0].strip(b"'\" \r\n")
    words = _numbers(records.get(_KEYS, b""), "<u2")
    entries = words[4 : len(words) // 4 * 4].reshape(-1, 4).tolist()
    keys = {key: value for key, place, _, value in entries if not place and value}
    if not text and not keys:
        return Projection()
    pyproj()
    try:
        system = parsed(decode_text(text)) if text else _map_of(keys, records)
    except _Unread as cause:
        return Projection(doubt=str(cause))
    except SplatflowError:
        return Projection(doubt="its CRS is not a known one, so it has none. Give --crs")
    if system is not None and system.is_geographic:
        if not (abs(bounds[:, :2]) <= (360, 90)).all():
            return Projection(doubt="its CRS is in degrees, which its points are not. Give --crs")
        raise DamagedError(
            f"is in degrees ({system.name:.60}), and splats need lengths. Project it first, as "
            "with PDAL's filters.reprojection"
        )
    if system is None or not (system.is_projected or system.is_geocentric):
        return Projection()
    return Projection(_name_of(system)) if text else _with_heights(system, keys)


def wkt_of(crs: str) -> str:
    """LAS 1.4 asks for the first version of WKT, which cannot say every CRS."""
    try:
        return str(parsed(crs).to_wkt("WKT1_GDAL") or parsed(crs).to_wkt())
    except pyproj().exceptions.CRSError:
        return str(parsed(crs).to_wkt())


class _Unread(Exception):
    pass


def _numbers(data: bytes, dtype: str) -> Any:
    return np.frombuffer(data, dtype, len(data) // np.dtype(dtype).itemsize)


def _name_of(system: Any) -> str:
    """Return its codes, if they say the same as its text."""
    parts = (at.source_crs if at.is_bound else at for at in system.sub_crs_list or [system])
    codes = [_code_of(part) for part in parts]
    return f"EPSG:{'+'.join(map(str, codes))}" if all(codes) else str(system.to_wkt())


def _code_of(system: Any) -> Any:
    # WKT 1 often leaves out the order of the axes, which lowers PROJ's confidence.
    stated = system.to_json_dict().get("id", {})
    code = stated.get("code") if stated.get("authority") == "EPSG" else system.to_epsg(90)
    try:
        known = parsed(f"EPSG:{code}")
    except SplatflowError:
        return None
    if known.equals(system, ignore_axis_order=True):
        return code
    # It warns that PROJ text says less, and some projections have none.
    with warnings.catch_warnings(action="ignore"), suppress(pyproj().exceptions.CRSError):
        return code if known.is_projected and known.to_proj4() == system.to_proj4() else None
    return None


def _map_of(keys: Mapping[int, int], records: Mapping[int, bytes]) -> Any:
    if keys.get(_PROJECTED) in _CODES:
        return parsed(f"EPSG:{keys[_PROJECTED]}")
    if keys.keys() & {_METHOD, _CONVERSION}:
        return parsed(_by_gdal(records))
    is_mapped = keys.get(_MODEL, 1) == 1
    return parsed(f"EPSG:{keys[_GEODETIC]}") if not is_mapped and _GEODETIC in keys else None


def _by_gdal(records: Mapping[int, bytes]) -> str:
    """Return the WKT of keys that spell out a projection, by way of a GeoTIFF of one pixel."""
    from PIL import Image, TiffImagePlugin

    try:
        rasterio = require("rasterio", "geotiff", "its CRS, which has no code,")
    except SplatflowError as error:
        raise _Unread(f"{error}, or give --crs") from None
    tags, file = TiffImagePlugin.ImageFileDirectory_v2(), io.BytesIO()
    for tag, kind, values in (
        (_KEYS, 3, tuple(_numbers(records[_KEYS], "<u2").tolist())),
        (_DOUBLES, 12, tuple(_numbers(records.get(_DOUBLES, b""), "<f8").tolist())),
        (_TEXTS, 2, records.get(_TEXTS, b"").replace(b"\0", b"|").decode("ascii", "replace")),
    ):
        if values:
            tags.tagtype[tag], tags[tag] = kind, values
    Image.new("L", (1, 1)).save(file, "TIFF", tiffinfo=tags)
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            rasterio.MemoryFile(file.getvalue()) as held,
            held.open(driver="GTiff") as raster,
        ):
            return str(raster.crs.to_wkt()) if raster.crs else ""
    except (rasterio.errors.RasterioError, rasterio.errors.CRSError, UnicodeError):
        return ""


def _with_heights(system: Any, keys: Mapping[int, int]) -> Projection:
    crs, doubt = _name_of(system), ""
    code = _OLD_HEIGHTS.get(keys.get(_VERTICAL, 0), keys.get(_VERTICAL))
    if code in _CODES and code not in _ELLIPSOIDS and len(system.axis_info) < 3:
        try:
            if (heights := parsed(f"EPSG:{code}")).is_vertical:
                crs = _name_of(pyproj().crs.CompoundCRS(system.name, [system, heights]))
        except (SplatflowError, pyproj().exceptions.CRSError):
            doubt = f"its system of heights, {code}, is not a known one. Add it with --crs"
    _, across, up = units_of(crs)
    flat = _METRES.get(keys.get(_LINEAR_UNIT, 0), across) / across
    # Heights with no unit and no system of their own are in the map's unit.
    tall = flat if len(parsed(crs).axis_info) < 3 else 1.0
    if keys.get(_VERTICAL_UNIT) in _METRES:
        tall = _METRES[keys[_VERTICAL_UNIT]] / abs(up)
    # The two feet are mixed up so often that the CRS's own is the better guide.
    flat, tall = (1.0 if abs(factor - 1) < 1e-5 else factor for factor in (flat, tall))
    return Projection(crs, (flat, flat, tall), doubt)
