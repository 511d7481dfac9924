"""Check the arguments that users give to any job. Each check returns the value in a plain type."""

import math
import numbers
from collections.abc import Collection
from typing import Any

from splatflow.core.errors import SplatflowError, suggest

Triple = tuple[float, float, float]


def number(name: str, value: Any, *, positive: bool = False, finite: bool = True) -> float:
    value = _unwrapped(value)
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        try:
            real = float(value)
        except OverflowError:
            real = math.nan
        if (
            not math.isnan(real)
            and (real > 0 or not positive)
            and not (finite and math.isinf(real))
        ):
            return real
    wanted = f"a {'finite ' * finite}number{' above 0' * positive}"
    raise SplatflowError(f"{name} must be {wanted}, not {value!r:.60}.")


def number_between(name: str, value: object, least: float, most: float) -> float:
    real = number(name, value)
    if not least <= real <= most:
        raise SplatflowError(f"{name} must be from {least:g} to {most:g}, not {real:g}.")
    return real


def whole_number(name: str, value: object, least: int, most: float = math.inf) -> int:
    value = _unwrapped(value)
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise SplatflowError(f"{name} must be a whole number, not {value!r:.60}.")
    if not least <= int(value) <= most:
        wanted = f"from {least:,} to {most:,}" if most < math.inf else f"at least {least:,}"
        raise SplatflowError(f"{name} must be {wanted}, not {int(value):,}.")
    return int(value)


def switch(name: str, value: object) -> bool:
    """Refuse text such as "no", which Python takes for true."""
    if not isinstance(value := _unwrapped(value), bool):
        raise SplatflowError(f"{name} must be True or False, not {value!r:.60}.")
    return value


def choice(name: str, value: Any, known: Collection[Any]) -> Any:
    if not isinstance(value, str | numbers.Real) or value not in known:
        # Text that spells a number is no near miss.
        advice = suggest(str(value) * isinstance(next(iter(known)), str), map(str, known))
        raise SplatflowError(f"Unknown {name} {value!r:.60}. {advice}")
    return value


def pair(name: str, value: Any) -> tuple[Any, Any]:
    first, second = parts(name, value, 2, "two numbers")
    return first, second


def interval(name: str, value: Any, least_span: float = 0) -> tuple[float, float]:
    low, high = (number(name, end) for end in pair(name, value))
    if not least_span < high - low < math.inf:
        raise SplatflowError(f"{name} must go from low to high, not {low:g} to {high:g}.")
    return low, high


def triple(name: str, value: Any, *, finite: bool = True) -> Triple:
    x, y, z = parts(name, value, 3, "three numbers: x, y and z")
    axes = zip("xyz", (x, y, z), strict=True)
    x, y, z = (number(f"The {axis} of {name}", at, finite=finite) for axis, at in axes)
    return x, y, z


def parts(name: str, value: Any, count: int, wanted: str) -> list[Any]:
    """Return the items of a sequence or an array, which must have `count` of them."""
    ordered = isinstance(value, tuple | list) or getattr(value, "ndim", 0) > 0
    if not ordered or len(value) != count:
        raise SplatflowError(f"{name} must be {wanted}, not {value!r:.80}.")
    return list(value)


def _unwrapped(value: Any) -> Any:
    """Take the number out of a 0-d array, such as `cloud.position.max()` gives."""
    return value.__array__().item() if getattr(value, "shape", None) == () else value
