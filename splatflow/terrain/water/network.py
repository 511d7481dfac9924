"""A drainage network on a grid of square cells, with one node somewhere in each cell.

Every land node links to one of its eight neighbours, its receiver. Along a link the height never
rises and the area never falls, and no links form a ring. Each step keeps this true, so all land
drains. Quantizing is monotone: it makes flats but no pits.

The heights are part of the stored-data promise. They come from + - * / and square roots alone, in
a fixed order, so they have the same bits on every machine.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Links = NDArray[np.uint8]

HEIGHT, AREA, X, Y, FLOOR, CHANCE = range(6)
"""The planes of `nodes`. A height is a share of the land's range, and the others are in cells: the
drainage area, the place in the cell, how far the valley floor reaches, and a random 0 to 1."""
PLANES = 6

# A link is 3 * rows down + columns across + 4. An outlet lies beyond the world's edge.
OUTLET, SEA, UNLINKED = 4, 9, 10
DOWN = np.array([-1, -1, -1, 0, 0, 0, 1, 1, 1, 0, 0])
ACROSS = np.array([-1, 0, 1, -1, 0, 1, -1, 0, 1, 0, 0])
BOUNDLESS = np.float32(1e30)  # the area of the sea and of an outlet


class Network(NamedTuple):
    level: int
    """A cell is 2 ** level samples wide."""
    top: int
    left: int
    nodes: Floats
    links: Links

    def cut(self, rows: range, columns: range) -> "Network":
        """Return a copy of these cells. Past its edges the network repeats."""
        i = np.arange(rows.start - self.top, rows.stop - self.top) % self.links.shape[0]
        j = np.arange(columns.start - self.left, columns.stop - self.left) % self.links.shape[1]
        nodes, links = (each.take(i, -2).take(j, -1) for each in (self.nodes, self.links))
        return Network(self.level, rows.start, columns.start, nodes, links)

    def samples(self) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """Return the column and row of the sample under each node."""
        rows, columns = self.links.shape
        return (
            sample_at(self.left + np.arange(columns), self.nodes[X], self.level),
            sample_at(self.top + np.arange(rows)[:, None], self.nodes[Y], self.level),
        )


def sample_at(cells: NDArray[Any], places: Floats, level: int) -> NDArray[np.float64]:
    side = float(1 << level)
    return np.asarray(cells * side + np.floor(places * np.float32(side)), np.float64)
