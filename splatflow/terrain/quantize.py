"""Domains of evenly spaced levels, and the mapping of values onto them."""

import math
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass
from fractions import Fraction
from functools import cached_property, lru_cache, partial
from typing import Any, Literal

import dask.array as da
import numpy as np
import xarray as xr

from splatflow.core import arguments
from splatflow.core.arrays import Doubles
from splatflow.core.errors import SplatflowError, SplatflowWarning, warn
from splatflow.terrain.attributes import UNIT_ATTRIBUTES, no_data_values, unpacked

BLOCK_SAMPLES = 2**20
EXACT_INTEGERS = 2**53
# A step such as 1/49 is stored a hair too large; its last level should not be lost to that.
STEP_ROUNDING = Fraction(1, 10**15)
PLACE_ATTRIBUTES = ("crs", "world_origin", "cell_size")


@dataclass(frozen=True)
class Domain:
    """The levels ``min + k * step`` that do not pass `max`, in the unit of the heights.

    >>> Domain(-10, 20, step=4).top
    18
    >>> Domain(0, 0.3, step=0.1).count
    4
    >>> Domain(-7500, 1000).dtype
    dtype('int16')
    """

    min: float
    max: float
    _: KW_ONLY
    step: float = 1

    def __post_init__(self) -> None:
        for name in ("min", "max", "step"):
            value = arguments.number(f"A domain's {name}", getattr(self, name))
            whole = value.is_integer() and abs(value) <= EXACT_INTEGERS
            object.__setattr__(self, name, int(value) if whole else value)
        if self.step <= 0:
            raise SplatflowError(f"A domain's step must be above 0, not {self.step}.")
        if self.min > self.max:
            raise SplatflowError(
                f"A domain's min ({self.min}) is above its max ({self.max}). Swap them."
            )
        if self.count > EXACT_INTEGERS or math.isinf(self.max - self.min):
            raise SplatflowError(
                f"The domain {self.min}..{self.max} by {self.step} has more levels than a float64 "
                "can tell apart. Use a larger step or a narrower range."
            )

    @cached_property
    def count(self) -> int:
        """The number of levels."""
        steps = (_decimal(self.max) - _decimal(self.min)) / _decimal(self.step)
        return math.floor(steps + min(steps * STEP_ROUNDING, Fraction(1, 1000))) + 1

    @cached_property
    def top(self) -> float:
        """The highest level, which is below `max` where the step does not divide the range."""
        last = _decimal(self.min) + (self.count - 1) * _decimal(self.step)
        if isinstance(self.min, int) and isinstance(self.step, int):
            return min(int(last), math.floor(self.max))
        return float(min(last, _decimal(self.max)))

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        """The smallest integer type that holds the levels, or float64 if they are not whole."""
        if not isinstance(self.top, int) or self.top - self.min > EXACT_INTEGERS:
            return np.dtype(np.float64)
        kind = "u" if self.min >= 0 else "i"
        ranges = (np.iinfo(f"{kind}{size}") for size in (1, 2, 4, 8))
        return next(r.dtype for r in ranges if r.min <= self.min and self.top <= r.max)


def _decimal(value: float) -> Fraction:
    """Return the number as the user wrote it: 0.1 is a tenth."""
    return Fraction(repr(value))


def levels_at(index: Doubles, domain: Domain) -> Doubles:
    """Turn whole level numbers into their levels, in place."""
    if whole := _in_whole_numbers(domain):
        # Whole numbers and one division give the nearest float: 0.3, not 0.30000000000000004.
        low, step, scale = whole
        if step != 1:
            index *= step
        index += low
        if scale != 1:
            index /= scale
            np.minimum(index, domain.top, out=index)
        return index
    last = index == domain.count - 1
    index *= domain.step
    index += domain.min
    index[last] = domain.top
    return np.minimum(index, domain.top, out=index)


@lru_cache(maxsize=64)
def _in_whole_numbers(domain: Domain) -> tuple[float, float, int] | None:
    """Return the lowest level and the step, times a scale, if floats hold every level so."""
    low, step = _decimal(domain.min), _decimal(domain.step)
    scale = math.lcm(low.denominator, step.denominator)
    is_exact = (abs(low) + domain.count * step + 1) * scale <= EXACT_INTEGERS
    return (float(low * scale), float(step * scale), scale) if is_exact else None


def levels_up_to_zero(domain: Domain) -> int:
    """Count the levels that are not land."""
    count = math.floor(-_decimal(domain.min) / _decimal(domain.step)) + 1
    return min(max(count, 0), domain.count)


def as_domain(domain: object) -> Domain:
    if not isinstance(domain, Domain):
        raise SplatflowError(f"domain must be a Domain(min, max, step=...), not {domain!r}.")
    return domain


def claimed_domain(attributes: Mapping[Any, Any]) -> Domain | None:
    """Return the domain that attributes name. They outlive edits, so check the heights too."""
    try:
        low, high, step = attributes["domain"]
        return Domain(low, high, step=step)
    except (KeyError, TypeError, ValueError):
        return None


def quantize(
    values: Any,
    domain: Domain,
    *,
    method: Literal["bins", "nearest"] = "bins",
    input_range: tuple[float, float] = (-1, 1),
) -> Any:
    """Map `input_range` onto the levels of `domain`. Values beyond it take the end levels.

    With ``"bins"`` each level takes an equal share of the range. With ``"nearest"`` the range is
    stretched from the lowest level to the highest, and each value takes the closest.

    A DataArray or dask array gives a lazy one; a numpy array or a list gives a numpy array. The
    type is ``domain.dtype``. NaN raises `SplatflowError` when it is met, and values
    that lie mostly outside `input_range` get a warning then.

    >>> quantize([-1, -0.66, 0, 0.46, 1], Domain(-5, 5)).tolist()
    [-5, -4, 0, 3, 5]
    >>> quantize([12.4, 87.9], Domain(0, 100, step=5), method="nearest", input_range=(0, 100))
    array([10, 90], dtype=uint8)
    """
    domain = as_domain(domain)
    arguments.choice("method", method, ("bins", "nearest"))
    low, high = arguments.interval("input_range", input_range)
    block = partial(_quantize_block, domain=domain, method=method, low=low, high=high)

    def lazily(array: Any, no_data: Sequence[float] = ()) -> Any:
        _check_numbers(array.dtype)
        meta = np.empty((0,) * array.ndim, domain.dtype)
        return da.map_blocks(block, array, no_data=no_data, what="values of a block", meta=meta)

    if isinstance(values, xr.DataArray):
        values = unpacked(values)
        source = values if values.chunks is not None else values.chunk(_blocks(values))
        result = source.copy(deep=False, data=lazily(source.data, no_data_values(values.attrs)))
        # Packing and a recipe describe the old numbers, but the place on Earth still holds.
        is_stretched = low != domain.min or high not in (domain.max, domain.top)
        kept = PLACE_ATTRIBUTES + (() if is_stretched else UNIT_ATTRIBUTES)
        result.attrs = {key: values.attrs[key] for key in kept if key in values.attrs}
        result.attrs["domain"] = [domain.min, domain.max, domain.step]
        result.encoding = {}
        return result
    return lazily(values) if isinstance(values, da.Array) else block(values)


def _blocks(values: xr.DataArray) -> dict[Any, Any]:
    sizes = da.core.normalize_chunks("auto", values.shape, limit=BLOCK_SAMPLES, dtype=np.uint8)
    return dict(zip(values.dims, sizes, strict=True))


def _warn_of_range(low: float, high: float, what: str) -> None:
    message = (
        f"Most {what} lie outside quantize's input_range of {low:g} to {high:g}, and take the "
        "domain's end levels. For heights, give their own range as input_range."
    )
    if distributed := sys.modules.get("distributed"):
        with suppress(ValueError):  # Not on a worker, whose own warnings nobody sees.
            distributed.get_worker()
            distributed.warn(message, SplatflowWarning)
            return
    warn(message)


def _check_numbers(dtype: np.dtype[Any]) -> None:
    if dtype.kind not in "biuf":
        raise SplatflowError(f"quantize needs real numbers, not values of type {dtype}.")


def _quantize_block(
    values: Any,
    *,
    domain: Domain,
    method: str,
    low: float,
    high: float,
    no_data: Sequence[float] = (),
    what: str = "values",
) -> Any:
    try:
        array = np.asanyarray(values)
    except (TypeError, ValueError) as error:
        raise SplatflowError(f"quantize needs one array of numbers: {error}") from error
    _check_numbers(array.dtype)
    share = np.ma.filled(array.astype(np.float64), np.nan).reshape(-1)
    for value in no_data:
        share[array.reshape(-1) == value] = np.nan
    if missing := np.count_nonzero(np.isnan(share)):
        raise SplatflowError(
            f"Cannot quantize NaN or no-data values (found {missing:,} among {share.size:,}): no "
            "level stands for them. Give them a height first, for example with .fillna(0)."
        )
    if 2 * np.count_nonzero((share < low) | (share > high)) > share.size:
        _warn_of_range(low, high, what)
    np.clip(share, low, high, out=share)
    share -= low
    share /= high - low
    if method == "bins":
        share *= domain.count
    else:
        share *= domain.count - 1
        share += 0.5
    np.minimum(np.floor(share, out=share), domain.count - 1, out=share)
    return levels_at(share, domain).astype(domain.dtype, copy=False).reshape(array.shape)
