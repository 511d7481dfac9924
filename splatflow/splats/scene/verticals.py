"""Judge one direction as a scan's vertical, from the columns of a grid along it.

Along the true one, level sheets cover the plan, things stand on them, and the scan is thin.
"""

import math
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from splatflow.formats.splat_values import Array
from splatflow.place.axes import turned
from splatflow.splats.scene.grid import Grid, quantiles_by_square
from splatflow.splats.scene.sample import trimmed

FLAT = 0.35
"""Lower than this against its narrower side, a scan is ground whatever its relief."""

_TAIL, _LAYERS, _POINTS_IN_A_COLUMN = 0.03, 24, 24
# In shares of a storey: from over the blur of a floor, to under a lamp.
_FURNITURE = 0.12, 0.42
# The shares of the plan that a floor and a ceiling cover, and of the points that may lie under.
_LEAST_FLOOR, _WHOLE_FLOOR, _LEAST_CEILING, _MOST_BENEATH = 0.4, 0.7, 0.4, 0.1
# The share of a layer that floaters may fill, and by which a sheet fills more than its neighbours.
_STRAYS, _LEAST_SHEET = 0.03, 0.04
_MOST_REFLECTED, _CLEARLY_STANDING = 0.25, 0.25
# Rooms of over this many times their height are as likely as any. A wider span is a house's side.
_USUAL_ROOM, _USUAL_SITE = 1.6, 8


@dataclass(frozen=True)
class Vertical:
    """What the points show with one direction taken for up."""

    up: Array
    height: float
    layer: float
    slenderness: float
    """The narrower side of the plan, over the extent along up."""
    cover: float = 0.0
    """The share of the plan that the floor covers."""
    bare: float = 0.0
    """The share of the plan that has nothing over the floor."""
    beneath: float = 0.0
    standing: float = 0.0
    """From 1 if things only stand on the level sheets, to -1 if they only hang from them."""
    storey: float | None = None
    storeys: int = 0

    @property
    def is_level(self) -> bool:
        """Whether it has a floor. An object's side is none: that is narrow, or all covered."""
        if not (self.storey or self.bare > _LEAST_FLOOR / 2 or self.slenderness > _USUAL_ROOM):
            return False
        least = _LEAST_FLOOR if self.slenderness > 0.75 else _WHOLE_FLOOR
        is_polished = self.storey and self.cover >= _WHOLE_FLOOR
        return self.cover >= least and self.beneath <= (
            _MOST_REFLECTED if is_polished else _MOST_BENEATH
        )

    @property
    def is_flat(self) -> bool:
        return self.slenderness > 1 / FLAT

    @property
    def shows_up(self) -> bool:
        return self.standing >= _CLEARLY_STANDING

    @property
    def is_boxed(self) -> bool:
        """Whether it has a whole floor and a ceiling, as a room has, but a crate too."""
        return bool(self.score and self.storey and self.cover > _WHOLE_FLOOR)

    @property
    def is_plausible(self) -> bool:
        """Whether things stand on its floor, or it is open ground, or an empty room."""
        is_room = self.is_boxed and self.slenderness > 1.2
        return bool(self.score and (self.shows_up or self.is_flat or is_room))

    @property
    def score(self) -> float:
        cover = max(self.cover * self.is_level, _LEAST_FLOOR * self.is_flat)
        width = min(
            self.slenderness * max(self.storeys, 1), _USUAL_ROOM if self.storey else _USUAL_SITE
        )
        return cover * max(1.1 + self.standing, 0.1) * math.sqrt(width)


def both_ways_up(points: Array, opacity: Array, frame: Array) -> list[Vertical]:
    local = turned(frame, points)
    low, high = trimmed(local[:8192], _TAIL)
    sides = np.maximum(high - low, 1e-4 * (high - low).max() or 1.0)
    side = math.sqrt(sides[0] * sides[1] * _POINTS_IN_A_COLUMN / len(points))

    def judged(layer: float) -> list[Vertical]:
        cell = np.array([side, side, layer])
        # Half a layer more puts a floor at the trimmed end in the middle of one.
        grid = Grid.spanning(low - cell * (1, 1, 6.5), low + sides + cell * (1, 1, 6), cell)
        columns = grid.sums(local, opacity / opacity.mean()).reshape(-1, grid.shape[2])
        columns, heights = columns[columns.sum(axis=1) >= 3], grid.middles(2)
        blank = Vertical(frame[2], float(np.median(local[:, 2])), layer, sides[:2].min() / sides[2])
        flipped = replace(blank, up=-blank.up, height=-blank.height)
        return [
            _judged(blank, columns, heights),
            _judged(flipped, columns[:, ::-1], -heights[::-1]),
        ]

    found = judged(sides[2] / _LAYERS)
    if (storey := found[0].storey or found[1].storey) and storey < 0.6 * sides[2]:
        found = judged(storey / _LAYERS)
    if found[0].is_flat and not any(each.is_level for each in found):
        # More rises from uneven ground than sinks into it.
        _, (lowest, middle, highest) = quantiles_by_square(local, 3 * side, [0.05, 0.5, 0.95])
        relief = float((highest + lowest - 2 * middle).sum() / ((highest - lowest).sum() or 1))
        found = [replace(at, standing=way * relief) for at, way in zip(found, (1, -1), strict=True)]
    return found


def _judged(vertical: Vertical, columns: Array, heights: Array) -> Vertical:
    """Add what the columns show. Each counts the points in its layers, from the lowest."""
    filled = columns >= 0.5
    # A floor may be tilted or uneven by a layer either way.
    padded = np.pad(filled, [(0, 0), (1, 1)])
    near = padded[:, :-2] | filled | padded[:, 2:]
    cover = near.sum(axis=0) / max(len(columns), 1)
    begins = cover - np.pad(cover, (4, 0))[:-4] >= _LEAST_FLOOR
    if not begins.any():
        return vertical
    # What a polished floor reflects is a sheet too, but a faint one.
    mass = columns.sum(axis=0) / columns.sum()
    held = np.convolve(mass, np.ones(3), "same") * begins
    first = int((held >= 0.25 * held.max()).argmax())
    if mass[: max(first - 2, 0)].sum() > _MOST_REFLECTED:
        first = int(begins.argmax())
    floor = first + int(filled[:, first : first + 4].sum(axis=0).argmax())
    vertical = replace(
        vertical,
        height=float(heights[floor]),
        cover=float(cover[floor]),
        beneath=float(mass[: max(floor - 3, 0)].sum()),
    )
    if rooms := [room for room in _rooms(filled, near) if room[1] > floor + 1]:
        storey = np.median([top - bottom for bottom, top in rooms]) * vertical.layer
        standing = np.mean([_furnishing(filled[:, bottom : top + 1]) for bottom, top in rooms])
        return replace(vertical, standing=float(standing), storey=float(storey), storeys=len(rooms))
    area = filled.mean(axis=0)
    above, under = area[floor + 3 :].sum(), area[: max(floor - 2, 0)].sum()
    bare = near[:, floor] & ~filled[:, floor + 4 :].any(axis=1)
    return replace(vertical, standing=_lead(above / 3, under / 3), bare=float(bare.mean()))


def _rooms(filled: Array, near: Array) -> list[tuple[int, int]]:
    """Return the layers of each storey's floor and ceiling. There are none under an open sky."""
    area = np.convolve(filled.mean(axis=0), [0.25, 0.5, 0.25], "same")
    around = sliding_window_view(np.pad(area, 3), 7)
    peaks = area - np.maximum(around[:, :3].min(axis=1), around[:, 4:].min(axis=1))
    peaks *= (area > around[:, 2]) & (area >= around[:, 4])
    sheets = np.flatnonzero(peaks >= max(_LEAST_SHEET, 0.25 * peaks.max())).tolist()
    tallest, rooms = np.diff(sheets).max(initial=0), []
    for bottom, top in pairwise(sheets):
        if top - bottom >= max(0.6 * tallest, 4):
            # A bed or a dropped ceiling is a sheet too, with a larger one close behind it.
            reach = int(0.45 * (top - bottom))
            bottom -= _clearly_largest(peaks[bottom::-1][: reach + 1])
            top += _clearly_largest(peaks[top:][: reach + 1])
            is_roofed = near[:, top - reach : top + reach].any(axis=1) & near[:, bottom]
            if is_roofed.sum() >= _LEAST_CEILING * near[:, bottom].sum():
                rooms.append((bottom, top))
    return rooms if sum(top - bottom for bottom, top in rooms) >= len(area) / 4 else []


def _clearly_largest(peaks: Array) -> int:
    """Return 0 unless another is far larger: the two faces of a slab are much alike."""
    return int(peaks.argmax()) if peaks.max() > 1.2 * peaks[0] else 0


def _furnishing(room: Array) -> float:
    """Return above 0 if a room's lowest layer is its floor, and below 0 if that is its ceiling."""
    # Walls reach from floor to ceiling, and would drown what stands between them.
    is_open = room[:, room.shape[1] // 4 : -(room.shape[1] // 4)].mean(axis=1) < 0.35
    area = room[is_open].sum(axis=0) / max(is_open.sum(), 1)
    area = (area - np.quantile(area, 0.2)).clip(0)  # What is left of thinly sampled walls.
    window = slice(*(math.ceil(at * len(area) - 0.4) for at in _FURNITURE))
    # Furniture fills a range of heights, so roots favour it over a step in the ceiling.
    low, high = (np.sqrt(side[window]).mean() ** 2 for side in (area, area[::-1]))
    # A floor is one plane, and is seen from nearer than a ceiling.
    return _lead(low, high) + 0.5 * _lead(area[:2].sum(), area[-2:].sum())


def _lead(one: float, other: float) -> float:
    return float((one - other) / (one + other + _STRAYS))
