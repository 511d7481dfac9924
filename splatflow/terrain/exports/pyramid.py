"""The layout of a pyramid of terrain tiles, with the error and bounds of each tile.

Level 0 has a vertex at every sample, and each level above has every second vertex of the one below.
Vertices and tile edges both follow `marks`, so each level's are among those of the level below.
"""

from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import numpy as np

from splatflow.core.arrays import Doubles, Integers
from splatflow.terrain.exports.ground import Ground

# A smooth parent's error, in its own cells. At a viewer's usual 16 pixels, a tile of the default
# size then refines when it is 1.6 screens tall, and its children start at 0.8.
LEAST_ERROR_IN_CELLS = 1.28
_MOST_STRETCH = 1.2  # a rim tile that is wider than this many others has a larger least error
LEAST_ERROR_GROWTH = 1.25
SKIRT_REACH_LEVELS = 3  # a skirt closes the gap to a neighbour this much coarser or finer
SIMPLIFYING_ERROR_IN_CELLS = 1 / 16
FLOAT32_SLACK = 2.0**-21


def mark_count(cells: int, step: int) -> int:
    """Return into how many spans of `step` an axis is cut. Less than half a span joins the last."""
    return max((2 * cells + step) // (2 * step), 1)


def marks(cells: int, step: int, start: int = 0, stop: int | None = None) -> Integers:
    """Return the samples at the cuts `start` to `stop`, both included, as far as they exist."""
    last = mark_count(cells, step)
    numbers = np.arange(max(start, 0), (last if stop is None else min(stop, last)) + 1)
    return np.where(numbers == last, cells, numbers * step)


class TileKey(NamedTuple):
    level: int
    i: int
    j: int

    @property
    def path(self) -> str:
        return f"tiles/{self.level}/{self.i}/{self.j}.glb"


@dataclass(frozen=True)
class Pyramid:
    cells: tuple[int, int]
    """Down and across: one less than the samples."""
    tile_cells: int
    ground: Ground
    leaf_error: float = 0
    """In metres. Above 0, meshes are simplified and rounded."""

    def tolerance(self, level: int) -> float:
        """Return how far a level's meshes may be from those that have all their vertices."""
        least = SIMPLIFYING_ERROR_IN_CELLS * self.ground.cell if level else 0
        return self.leaf_error and max(self.leaf_error, least) * (1 << level)

    @property
    def top(self) -> int:
        level = 0
        while self.grid(level) != (1, 1):
            level += 1
        return level

    def grid(self, level: int) -> tuple[int, int]:
        down, across = (mark_count(cells, self.tile_cells << level) for cells in self.cells)
        return down, across

    def tiles(self, level: int) -> list[TileKey]:
        return [TileKey(level, i, j) for i, j in np.ndindex(self.grid(level))]

    def covered(self, tile: TileKey, step: int) -> tuple[range, range]:
        """Return the spans of `step` samples that make up a tile, down and across."""
        size = self.tile_cells << tile.level

        def spans(at: int, cells: int) -> range:
            is_last = at + 1 == mark_count(cells, size)
            stop = mark_count(cells, step) if is_last else (at + 1) * size // step
            return range(at * size // step, stop)

        return spans(tile.i, self.cells[0]), spans(tile.j, self.cells[1])

    def below(self, tile: TileKey, level: int) -> list[TileKey]:
        return [
            TileKey(level, i, j) for i, j in product(*self.covered(tile, self.tile_cells << level))
        ]

    def corners(self, tile: TileKey) -> tuple[int, int, int, int]:
        """Return the samples at the tile's top, bottom, left and right."""
        rows, columns = self.covered(tile, 1)
        return rows.start, rows.stop, columns.start, columns.stop


class TileBounds(NamedTuple):
    error: float
    skirt: float
    low: float
    high: float


@dataclass(frozen=True)
class Measures:
    """The mesh errors and height ranges under a block of tiles of one level, from `first` on."""

    first: TileKey
    deviations: Doubles
    """(level, i, j): the furthest that a sample under that tile lies from that level's mesh."""
    low: Doubles
    high: Doubles

    def under(self, pyramid: Pyramid, tile: TileKey) -> tuple[Doubles, float, float]:
        """Return the deviations by level, and the lowest and highest sample."""
        down, across = pyramid.covered(tile, pyramid.tile_cells << self.first.level)
        i = slice(down.start - self.first.i, down.stop - self.first.i)
        j = slice(across.start - self.first.j, across.stop - self.first.j)
        low, high = float(self.low[i, j].min()), float(self.high[i, j].max())
        return self.deviations[:, i, j].max(axis=(1, 2)), low, high

    def bounds(self, pyramid: Pyramid, tile: TileKey) -> TileBounds:
        """Every figure grows with the level and the area, so a parent's passes its children's."""
        deviations, low, high = self.under(pyramid, tile)
        slack = FLOAT32_SLACK * max(abs(low), abs(high))
        ground, reach = pyramid.ground, tile.level + SKIRT_REACH_LEVELS
        deviations = deviations + [
            pyramid.tolerance(level) + ground.sag(level) for level in range(len(deviations))
        ]
        cell, error = ground.cell * 2**tile.level, pyramid.leaf_error
        for deviation in deviations[1 : tile.level + 1].tolist():
            error = max(LEAST_ERROR_GROWTH * error, deviation + slack)
        if tile.level:
            cells = max(map(len, pyramid.covered(tile, 1 << tile.level)))
            stretch = max(1, cells / pyramid.tile_cells / _MOST_STRETCH)
            error = max(error, LEAST_ERROR_IN_CELLS * cell * stretch)
        own, neighbours = (float(deviations[: last + 1].max()) for last in (tile.level, reach))
        skirt = own + neighbours + cell / 2 + 4 * slack
        return TileBounds(error, skirt, low - skirt - slack, high + slack)


def bounding_box(pyramid: Pyramid, tile: TileKey, bounds: TileBounds) -> list[float]:
    # Vertices are float32 offsets from the tile's corner.
    slack = pyramid.ground.cell * 4 * (pyramid.tile_cells << tile.level) * FLOAT32_SLACK
    margin = slack + pyramid.tolerance(tile.level)
    return pyramid.ground.box(pyramid.corners(tile), bounds.low, bounds.high, margin)
