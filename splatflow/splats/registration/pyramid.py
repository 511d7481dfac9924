"""A sample of a scan, averaged in cubic cells of every size."""

import math
from functools import cached_property

import numpy as np

from splatflow.formats.splat_values import Array
from splatflow.splats.registration.neighbourhoods import Neighbourhoods

PER_OCTAVE = 3
PATCH = 3.0
"""The radius of a patch of surface, in cells."""

# The cell of level 0, in median distances from the middle.
_FINEST, _KEY_BITS = 1 / 512, 21
# Finer levels have nearly a cell for each splat, so it does not pay to make others from them.
_FROM_FINER = 15
# Where fewer splats than this lie within two cells, they are floaters more than a surface.
_SPARSE = 4.0
# Levels with more cells take too much memory to keep for long.
_LARGE = 65_536


class Level:
    """The occupied cells of one size, in order along x, y and z."""

    def __init__(self, finer: Array, cell: float, corner: Array) -> None:
        """A row is x, y, z, weight, splats and three colours."""
        index = np.floor((finer[:, :3] - corner) / cell).astype(np.int64) + 2 ** (_KEY_BITS - 1)
        keys = index[:, 0] << 2 * _KEY_BITS | index[:, 1] << _KEY_BITS | index[:, 2]
        member = np.unique(keys, return_inverse=True)[1]
        mass, splats = np.bincount(member, finer[:, 3]), np.bincount(member, finer[:, 4])
        means = [np.bincount(member, finer[:, 3] * finer[:, k]) / mass for k in (0, 1, 2, 5, 6, 7)]
        self.cells = np.stack([*means[:3], mass, splats, *means[3:]], axis=1, dtype=np.float32)
        self.cell = cell

    @property
    def places(self) -> Array:
        return self.cells[:, :3]

    @cached_property
    def patches(self) -> Neighbourhoods:
        return self.within(PATCH * self.cell)

    def within(self, reach: float) -> Neighbourhoods:
        return Neighbourhoods(self.cells, reach)


class EvenedLevel(Level):
    """Weighs all surface alike, however many splats a trainer or a level of detail spent on it."""

    @cached_property
    def places(self) -> Array:
        """The centres of the cells that are part of a surface."""
        return np.asarray(self.cells[self._density >= _SPARSE, :3], np.float64)

    def within(self, reach: float) -> Neighbourhoods:
        points = self.cells.copy()
        points[:, 3] /= self._density + _SPARSE
        return Neighbourhoods(points, reach)

    @cached_property
    def _density(self) -> Array:
        reach = 2 * self.cell
        return Neighbourhoods(self.cells, reach).weights(self.cells[:, :3], reach)


class Pyramid:
    """Level 0 is the finest. Each is made when it is asked for."""

    def __init__(self, points: Array, kind: type[Level] = EvenedLevel) -> None:
        """A row is x, y, z, a weight and three colours."""
        self.splats = evenly(points, 8192)[:, :3].astype(np.float64)
        self._middle = np.median(self.splats, axis=0)
        distance = np.linalg.norm(self.splats - self._middle, axis=1)
        self._size = float(np.median(distance)) or 1.0
        self.width = 2 * float(np.quantile(distance, 0.9)) or 1.0
        """Of the sphere that holds nine splats in ten, which no turn changes."""
        reach = self.cell(0) * 2 ** (_KEY_BITS - 2)
        self.splats = self.splats[distance < reach]
        is_near = (abs(points[:, :3] - self._middle) < reach).all(axis=1)
        self._points = np.insert(points[is_near], 4, 1.0, axis=1)
        self._points[:, 3] /= self._points[:, 3].mean(dtype=np.float64)
        self.has_colour = bool(np.ptp(points[:, 4:], axis=0).max() > 0.01)
        self._kind = kind
        self._levels: dict[int, Level] = {}

    def __getitem__(self, level: int) -> Level:
        if level not in self._levels:
            # The next level stays: a scale that is being refined may waver between two.
            self._levels = {
                at: kept
                for at, kept in self._levels.items()
                if len(kept.cells) < _LARGE or abs(at - level) == 1
            }
            # A cell is exactly eight of those an octave below.
            finer = self[level - PER_OCTAVE].cells if level >= _FROM_FINER else self._points
            self._levels[level] = self._kind(finer, self.cell(level), self._middle)
        return self._levels[level]

    def patches(self, radius: float) -> Neighbourhoods:
        return self[self.level_of(radius / PATCH)].patches

    def cell(self, level: int) -> float:
        return float(self._size * _FINEST * 2 ** (level / PER_OCTAVE))

    def level_of(self, cell: float) -> int:
        """Return the finest level whose cells are at least this large."""
        return max(math.ceil(PER_OCTAVE * math.log2(cell / self.cell(0)) - 1e-9), 0)


def evenly(rows: Array, most: int) -> Array:
    """Return at most so many rows, from all along."""
    return rows if len(rows) <= most else rows[np.arange(most) * len(rows) // most]
