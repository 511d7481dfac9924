"""Lay out the report's charts: a value by level on a log scale, with its limits."""

import math
from collections.abc import Container, Sequence
from typing import NamedTuple

import numpy as np

from splatflow.core.arrays import Array
from splatflow.lod.judge.findings import number

WIDTH, HEIGHT = 380, 220
LEFT, RIGHT, TOP, BOTTOM = 48, 372, 10, 184
_MOST_LABELS, _MOST_TICKS = 12, 7


class Limit(NamedTuple):
    """Values beyond it break a rule, on the levels from `first` up to, but without, `stop`."""

    value: float
    is_upper: bool
    first: int = 0
    stop: int | None = None


class Mark(NamedTuple):
    x: float
    low: float
    median: float
    high: float
    at_fault: bool
    tip: str


class Zone(NamedTuple):
    """The area beyond a limit."""

    x: float
    width: float
    y: float
    height: float
    line: float
    label: str
    label_y: float


class Chart(NamedTuple):
    title: str
    caption: str
    ticks: list[tuple[float, str]]
    labels: list[tuple[float, int]]
    zones: list[Zone]
    marks: list[Mark]


def chart(
    title: str,
    caption: str,
    by_level: Sequence[Array],
    limits: Sequence[Limit] = (),
    exempt: Container[int] = (),
) -> Chart | None:
    """Return None where no level has a value above zero."""
    count = len(by_level)
    shown = [values[(values > 0) & np.isfinite(values)] for values in by_level]
    extremes = [float(pick(values)) for values in shown if len(values) for pick in (np.min, np.max)]
    if not extremes:
        return None
    limits = [limit for limit in limits if limit.value > 0 and limit.first < count]
    extremes += [limit.value for limit in limits]
    lowest, highest = (math.log10(pick(extremes)) for pick in (min, max))
    margin = max(0.2, (highest - lowest) * 0.1)
    lowest, highest = max(lowest - margin, -300), min(highest + margin, 300)
    column = (RIGHT - LEFT) / count

    def x_of(level: float) -> float:
        return round(LEFT + column * (level + 0.5), 1)

    def y_of(value: float) -> float:
        share = (math.log10(value) - lowest) / (highest - lowest) if value > 0 else 0
        return round(BOTTOM - (BOTTOM - TOP) * min(max(share, 0), 1), 1)

    zones = []
    for limit in limits:
        x, line = x_of(limit.first - 0.5), y_of(limit.value)
        width = round(x_of((limit.stop or count) - 0.5) - x, 1)
        y, height = (TOP, line - TOP) if limit.is_upper else (line, BOTTOM - line)
        label = f"{'max' if limit.is_upper else 'min'} {_short(limit.value)}"
        label_y = round(line + (-4 if limit.is_upper else 11), 1)
        zones.append(Zone(x, width, y, round(height, 1), line, label, label_y))
    marks = []
    for level, values in enumerate(by_level):
        if len(values):
            low, median, high = np.sort(values)[[0, len(values) // 2, -1]].tolist()
            at_fault = level not in exempt and any(
                high > limit.value if limit.is_upper else low < limit.value
                for limit in limits
                if limit.first <= level < (limit.stop or count)
            )
            spread = f", from {number(low)} to {number(high)}" * (low < high)
            tip = f"Level {level}: {number(median)}{spread}"
            marks.append(Mark(x_of(level), y_of(low), y_of(median), y_of(high), at_fault, tip))
    ticks = [(y_of(value), _short(value)) for value in _ticks(lowest, highest)]
    labels = [(x_of(level), level) for level in range(0, count, -(-count // _MOST_LABELS))]
    return Chart(title, caption, ticks, labels, zones, marks)


def _ticks(lowest: float, highest: float) -> list[float]:
    powers = range(math.floor(lowest), math.ceil(highest) + 1)
    for steps in ((1, 1.5, 2, 3, 5, 7), (1, 2, 5), (1, 3), (1,)):
        candidates = (step * 10.0**power for power in powers for step in steps)
        ticks = [value for value in candidates if lowest <= math.log10(value) <= highest]
        if len(ticks) <= _MOST_TICKS:
            return ticks
    return ticks[:: -(-len(ticks) // _MOST_TICKS)]


def _short(value: float) -> str:
    for size, letter in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if size <= value < 1e12:
            return f"{value / size:.3g}{letter}"
    return f"{value:.3g}"
