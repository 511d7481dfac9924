"""What a raster's attributes say of its values, by CF's names: their unit, packing and voids."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr

from splatflow.core import arguments

UNIT_ATTRIBUTES = ("units", "positive")
NO_DATA_ATTRIBUTES = ("_FillValue", "missing_value", "nodata")
BLOCK_SIDE = 1024

# GDAL's unit is free text, such as "Foot_US" or "meters above sea level". The first match counts.
_METRES_IN = {
    r"(us|u s|survey) (survey )?(ft|foot|feet)|(ft|foot|feet) ?(us|u s|survey)": 1200 / 3937,
    r"ft|foot|feet": 0.3048,
    r"m|masl|met(er|re)s?": 1.0,
    r"dm|decimet(er|re)s?": 0.1,
    r"cm|centimet(er|re)s?": 0.01,
    r"mm|millimet(er|re)s?": 0.001,
    r"km|kilomet(er|re)s?": 1000.0,
    r"inch(es)?": 0.0254,
    r"yd|yards?": 0.9144,
    r"fath|fathoms?": 1.8288,
}


def metres_in(unit: object) -> float | None:
    """Return None for what is no length, such as the degrees of a slope."""
    words = " ".join(re.findall(r"[a-z]+", unit.lower())) if isinstance(unit, str) else ""
    return next(
        (size for name, size in _METRES_IN.items() if re.search(rf"\b({name})\b", words)), None
    )


def no_data_values(attributes: Mapping[Any, Any]) -> list[Any]:
    """Return the values that mark a gap in a raster that was read without masking."""
    given = (attributes.get(name) for name in NO_DATA_ATTRIBUTES)
    return [value for value in given if isinstance(value, int | float | np.number)]


def unpacked(field: xr.DataArray) -> xr.DataArray:
    """Apply `scale_factor` and `add_offset`, which rioxarray by default leaves to its user."""
    usual = {"scale_factor": 1, "add_offset": 0}
    scale, offset = (arguments.number(name, field.attrs.get(name, n)) for name, n in usual.items())
    return field if (scale, offset) == (1, 0) else rescaled(field, scale, offset)


def rescaled(field: xr.DataArray, scale: float, offset: float) -> xr.DataArray:
    """Return lazy floats with NaN for no-data, less the attributes that told of the old values."""
    stored = (field if field.chunks else field.chunk(BLOCK_SIDE)).data
    values = stored.astype(np.float64) * scale + offset
    for mark in no_data_values(field.attrs):
        values = np.where(stored == mark, np.nan, values)
    result = field.copy(deep=False, data=values.astype(np.promote_types(field.dtype, np.float32)))
    stale = ("scale_factor", "add_offset", "domain", *NO_DATA_ATTRIBUTES)
    result.attrs = {name: value for name, value in field.attrs.items() if name not in stale}
    result.encoding = {name: value for name, value in field.encoding.items() if name == "source"}
    return result
