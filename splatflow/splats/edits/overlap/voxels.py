"""Sparse voxel grids. A cell's key is 21 bits per axis; at level n, the low n of each are 0."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from splatflow.core.jit import kernel
from splatflow.formats.splat_values import Array
from splatflow.formats.strided import counting, flat_rows
from splatflow.splats.edits.neighbours import BoxTree, closest
from splatflow.splats.sort.morton import morton_keys

LEVELS = 19
"""At one more, the key of a neighbour could overflow."""
MOST_SIDE = 1 << 18
"""In cells, for the box of a grid."""

_BITS, _MIDDLE, _REACH = 21, 1 << 20, 1 << 19
_EACH_AXIS = 1 << 2 * _BITS | 1 << _BITS | 1
# Outside its box a cell is about this many times as far off as it is wide, so a sky takes few.
_OUTER_CELLS = 8
_WHOLE = np.array([0, 0, 0, *[2.0**_BITS] * 4])


@dataclass(frozen=True)
class VoxelGrid:
    centre: Array
    half: Array
    """Of the sides of its box, in cells."""
    cell: float

    def keys(self, position: Array, level: int = 0) -> Array:
        """A position that is not finite gets the key 0."""
        keys = np.empty(len(position), np.int64)
        _fill_keys(*flat_rows(position), np.r_[self.centre, self.half, self.cell], keys)
        return at_level(keys, level)

    def positions(self, places: Array) -> Array:
        """Return where the corners of some cells are."""
        return np.asarray(self.centre + (places - _MIDDLE) * self.cell)

    def finest_levels(self, keys: Array) -> Array:
        """Return the level of the smallest cell at each key, which is 0 within the box."""
        outside = (np.abs(corners(keys) - _MIDDLE) - self.half).max(axis=1)
        return np.asarray(np.frexp(outside.clip(0) // _OUTER_CELLS)[1], np.int8)


class Cells(NamedTuple):
    """Distinct keys in order, and the splats in each."""

    keys: Array
    counts: Array

    @classmethod
    def of(cls, keys: Array, counts: Array, level: int) -> "Cells":
        distinct, slots = np.unique(at_level(keys, level), return_inverse=True)
        return cls(distinct, np.bincount(slots, counts, len(distinct)).astype(np.int64))

    def where(self, rows: Array) -> "Cells":
        return Cells(self.keys[rows], self.counts[rows])

    def span_in(self, keys: Array, level: int) -> slice:
        """Return a part of some keys in order, which holds all that are next to these cells."""
        step = _EACH_AXIS << level
        ends = (self.keys[0] - step, self.keys[-1] + step + 1) if len(self.keys) else (0, 0)
        return slice(*np.searchsorted(keys, ends))

    def around(self, keys: Array, level: int) -> Array:
        """Return the splats in the 27 cells around each of some keys, which are in order."""
        sums = np.zeros(len(keys), np.int64)
        _add_around(self.keys, self.counts, keys, 1 << level, sums)
        return sums


class CellIndex:
    """A nearest-neighbour index of voxels."""

    def __init__(self, keys: Array, labels: Array | int = 0) -> None:
        points = np.empty((len(keys), 4), np.float32)
        points[:, :3], points[:, 3], self._tree = corners(keys), labels, None
        if len(keys):
            order = morton_keys(points[:, :3], counting(len(keys)), _WHOLE).argsort()
            self._tree = BoxTree(points[order])

    def closest(self, places: Array, within: float = np.inf) -> tuple[Array, Array]:
        """Return the corner and the label of the cell closest to each place, or infinities."""
        none = np.full((len(places), 4), np.inf)
        found = closest(self._tree, places, within) if self._tree else none
        return found[:, :3], found[:, 3]

    def distances(self, places: Array) -> Array:
        return np.asarray(np.linalg.norm(self.closest(places)[0] - places, axis=1))


def at_level(keys: Array, level: int) -> Array:
    return np.asarray(keys & ~(((1 << level) - 1) * _EACH_AXIS))


def corners(keys: Array) -> Array:
    return np.array(keys[:, None] >> np.array([2 * _BITS, _BITS, 0]) & (1 << _BITS) - 1, np.float64)


def among(keys: Array, ordered: Array) -> Array:
    if not len(ordered):
        return np.zeros(len(keys), bool)
    return np.asarray(ordered.take(np.searchsorted(ordered, keys), mode="clip") == keys)


@kernel
def _fill_keys(position: Array, stride: int, grid: Array, keys: Array) -> None:
    for row in range(len(keys)):
        at = row * stride
        x, y = (position[at] - grid[0]) / grid[6], (position[at + 1] - grid[1]) / grid[6]
        z = (position[at + 2] - grid[2]) / grid[6]
        if not abs(x) + abs(y) + abs(z) < np.inf:
            keys[row] = 0
            continue
        shrink = _REACH / max(abs(x), abs(y), abs(z), float(_REACH))
        a, b, c = x * shrink, y * shrink, z * shrink
        outside = max(abs(a) - grid[3], abs(b) - grid[4], abs(c) - grid[5])
        side = 1
        while side * _OUTER_CELLS <= outside:
            side *= 2
        key = int(a + _MIDDLE) << 2 * _BITS | int(b + _MIDDLE) << _BITS | int(c + _MIDDLE)
        keys[row] = key & ~((side - 1) * _EACH_AXIS)


@kernel
def _add_around(keys: Array, counts: Array, centres: Array, side: int, sums: Array) -> None:
    for line in range(9):
        shift, first = side * (((line // 3 - 1) << 2 * _BITS) + ((line % 3 - 1) << _BITS)), 0
        for row in range(len(centres)):
            middle = centres[row] + shift
            while first < len(keys) and keys[first] < middle - side:
                first += 1
            for at in range(first, min(first + 3, len(keys))):
                sums[row] += counts[at] if keys[at] <= middle + side else 0
