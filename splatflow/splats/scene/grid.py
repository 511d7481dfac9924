"""A coarse grid of cells over a box."""

import math
from typing import NamedTuple

import numpy as np

from splatflow.formats.splat_values import Array


class Grid(NamedTuple):
    low: Array
    cell: Array
    """A cell's three sides."""
    shape: tuple[int, ...]

    @classmethod
    def spanning(cls, low: Array, high: Array, cell: Array) -> "Grid":
        return cls(low, cell, tuple(int(count) + 1 for count in (high - low) // cell))

    def middles(self, axis: int) -> Array:
        return np.asarray(self.low[axis] + (np.arange(self.shape[axis]) + 0.5) * self.cell[axis])

    def locate(self, points: Array) -> tuple[Array, Array]:
        """Return which points are in the grid, and the flat index of each of those."""
        x, y, z = cells = np.floor((points - self.low) / self.cell).T
        inside = np.logical_and.reduce(
            [(at >= 0) & (at < n) for at, n in zip(cells, self.shape, strict=True)]
        )
        return inside, ((x * self.shape[1] + y) * self.shape[2] + z)[inside].astype(np.int64)

    def sums(self, points: Array, weights: Array) -> Array:
        inside, index = self.locate(points)
        return np.bincount(index, weights[inside], math.prod(self.shape)).reshape(self.shape)


def quantiles_by_square(
    points: Array, side: float, shares: list[float]
) -> tuple[Array, list[Array]]:
    """Return each point's square of the plan, and these quantiles of z in each square."""
    keys = np.floor(points[:, 0] / side) * 2**24 + np.floor(points[:, 1] / side)
    _, square, counts = np.unique(keys, return_inverse=True, return_counts=True)
    rising = np.argsort(points[:, 2])
    ranked = points[rising[np.argsort(square[rising], kind="stable")], 2]
    starts = np.cumsum(counts) - counts
    return square, [ranked[starts + (share * counts).astype(int)] for share in shares]
