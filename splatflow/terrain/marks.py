"""Detect no-data values such as -9999 in a raster that does not declare them."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from splatflow.core.arrays import Array, Flags
from splatflow.core.errors import SplatflowError

LOW_MARKS = (-32768, -32767, -9999, -99999, -999999, -(2**31), -(2**31) + 1)
HIGH_MARKS = (32767, 65535)
UNMARKED = "every_value_is_a_height"
NO_HEIGHT = 1e30  # The ends of the floats are rounded in many ways.
# The sea floor does pass -9999, and packed heights do reach -32768, but with others close by.
LEAST_GAP, LEAST_GAP_IN_SPREADS = 1000, 1 / 8


def marked(stored: Array, mark: float) -> Flags:
    """Compare in the stored type, in which a float may have been rounded."""
    if stored.dtype.kind != "f":
        return np.asarray(stored == mark)
    with np.errstate(over="ignore"):
        own = stored.dtype.type(mark)
    if NO_HEIGHT < abs(mark) < np.inf:
        return np.isclose(stored.astype(np.float64), mark, rtol=1e-4)
    return np.asarray(stored == own)


def stray_marks(stored: Array, voids: Flags, marks: tuple[int, ...]) -> Flags | None:
    """Find the samples of a block that hold a usual mark, far outside all its other heights."""
    known = ~voids & np.isfinite(stored)
    if not known.any():
        return None
    values = stored if known.all() else stored[known]
    ends = float(values.min()), float(values.max())
    if not any(end in marks or abs(end) > NO_HEIGHT for end in ends):
        return None
    suspects = known & _is_mark(stored, marks)
    if (rest := stored[known & ~suspects]).size:
        low, high = np.float64(rest.min()), np.float64(rest.max())
        suspects &= (stored < low - _gap(high - low)) | (stored > high + _gap(high - low))
    return suspects if suspects.any() else None


def denies_marks(attributes: Mapping[Any, Any]) -> bool:
    """Whether the user has said that every value is a height."""
    return UNMARKED in attributes or str(attributes.get("nodata")) == "nan"


def lowest_unmarked(values: Array, lowest: float) -> float:
    """Return the lowest value that is no usual mark, given the lowest of all."""
    if lowest not in LOW_MARKS and lowest >= -NO_HEIGHT:
        return lowest
    rest = values[~_is_mark(values, LOW_MARKS)]
    return float(rest.min()) if rest.size else np.inf


def check_no_pit(lowest: float, unmarked: float, highest: float) -> None:
    if np.isfinite(unmarked) and unmarked - lowest > _gap(highest - unmarked):
        raise SplatflowError(
            f"The terrain holds {lowest:.9g}, far below its other heights, which begin at "
            f"{unmarked:g}. If that marks missing data, give --no-data {lowest:.9g}, or set an "
            "array's attribute nodata to it. If it is a height, give nan."
        )


def _is_mark(values: Array, marks: tuple[int, ...]) -> Flags:
    """Not `isin`, which would copy a block in a wider type."""
    found = (values < -np.float64(NO_HEIGHT)) | (values > np.float64(NO_HEIGHT))
    for mark in marks:
        found |= values == np.float64(mark)
    return found


def _gap(spread: float) -> float:
    return max(LEAST_GAP, LEAST_GAP_IN_SPREADS * spread)
