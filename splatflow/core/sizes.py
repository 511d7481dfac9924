"""Sizes as people type and read them, and cutting work by size. MB is 10^6 bytes, MiB 2^20."""

import math
import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from typing import Any

from splatflow.core.errors import SplatflowError

MB = 10**6
MOST_UNPACKED_RATIO = 200
MIB = 2**20

_SIZE = re.compile(r"\s*(\d{1,18}(?:\.\d*)?|\.\d+)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)


def parse_size(text: str) -> int:
    match = _SIZE.fullmatch(text)
    if match is None:
        raise SplatflowError(f"{text!r} is not a size. Write it like 512MB, 1.5GB or 2GiB.")
    number, prefix, binary = match.groups()
    power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
    unit: int = (1024 if binary else 1000) ** power
    return round(float(number) * unit)


def format_size(size: float) -> str:
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size >= scale * 0.9995:
            digits = ".3g" if size < 999 * scale else ",.0f"
            return f"{size / scale:{digits}} {unit}"
    return f"{size:.0f} bytes"


def ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def cut(total: int, step: int) -> tuple[int, ...]:
    """Return lengths of `step` that add up to `total`, but for a shorter last one."""
    whole, rest = divmod(total, step)
    return (step,) * whole + (rest,) * (rest > 0 or not whole)


def packed(
    sizes: Sequence[int], most: int, among: Iterable[int] | None = None, cap: float = math.inf
) -> list[list[int]]:
    """Group indices of `sizes` in order: up to `cap` with a total up to `most`, or else one."""
    groups: list[list[int]] = [[]]
    total = 0
    for index in range(len(sizes)) if among is None else among:
        if total and sizes[index] and (total + sizes[index] > most or len(groups[-1]) >= cap):
            groups.append([])
            total = 0
        groups[-1].append(index)
        total += sizes[index]
    return groups


def touched(edges: Any, span: range) -> range:
    """Return the intervals between ascending `edges` that a span has a part in."""
    return range(bisect_right(edges, span.start) - 1, bisect_left(edges, span.stop))


def batches(count: int, step: int) -> list[range]:
    return [range(at, min(at + step, count)) for at in range(0, count, step)]


def slices(items: Any, step: int) -> list[Any]:
    """Cut a sequence or an array into consecutive slices of `step` items."""
    return [items[at : at + step] for at in range(0, len(items), step)]


def most_unpacked(size: int) -> int:
    """Return the most that a compressed file may grow to. Real scans grow less than 10 times."""
    return max(256_000_000, MOST_UNPACKED_RATIO * size)


def parse_sides(text: str) -> int | tuple[int, int]:
    """Turn "1024" into a number, and "1920x1080" into a width and a height."""
    sides = [side.strip().replace("_", "") for side in re.split("[xX×]", text)]
    if len(sides) > 2 or not all(side.isdecimal() and len(side) < 19 for side in sides):
        raise SplatflowError(f"{text!r:.40} is not a size such as 1024 or 1920x1080")
    return (int(sides[0]), int(sides[1])) if sides[1:] else int(sides[0])
