"""Exact nearest neighbours among points in Morton order, one window of them at a time.

A point is four float32: x, y, z and its size. Runs of the order are compact, so a tree of boxes
over them needs no sorting of its own.
"""

from dataclasses import dataclass

import numpy as np

from splatflow.core.jit import inline, kernel
from splatflow.formats.splat_values import Array

NEIGHBOURS = 16
OUTLINE_BOXES = 16

_LEAF = 16
_GLANCE = 24
_BATCH = 4096


class BoxTree:
    """A bounding box tree in heap order: the root is 1, and n's children are 2n and 2n + 1."""

    def __init__(self, points: Array) -> None:
        self.points = points
        leaves = max(OUTLINE_BOXES, 1 << ((len(points) - 1) // _LEAF).bit_length())
        self.boxes = np.empty((2 * leaves, 6), np.float32)
        _fill_boxes(points, self.boxes)

    @property
    def outline(self) -> Array:
        """A few boxes that hold every point. An empty one runs from +inf to -inf."""
        return self.boxes[OUTLINE_BOXES : 2 * OUTLINE_BOXES].copy()


@dataclass(frozen=True)
class Neighbours:
    """For each query, the closest points so far in order. The first is the query itself."""

    queries: Array
    squares: Array
    """Squared distances, infinite where no point has been found yet."""
    found: Array

    @classmethod
    def within(cls, tree: BoxTree, rows: Array) -> "Neighbours":
        """Search a tree for the neighbours of some of its own points."""
        shape = len(rows), NEIGHBOURS + 1
        nearest = cls(tree.points[rows], np.full(shape, np.inf), np.zeros((*shape, 4), np.float32))
        nearest.search(tree)
        return nearest

    def __getitem__(self, which: Array | slice) -> "Neighbours":
        return Neighbours(self.queries[which], self.squares[which], self.found[which])

    def search(self, tree: BoxTree) -> None:
        """Take in the closer points of a tree that has not been searched before."""
        _search(tree.points, tree.boxes, self.queries, self.squares, self.found)

    def may_gain_from(self, outline: Array) -> bool:
        return bool(_any_closer(np.array(outline), self.queries, self.squares))


def closest(tree: BoxTree, places: Array, within: float) -> Array:
    """Return the point of a tree that is closest to each of (n, 3) places, or else infinities."""
    found = np.empty((len(places), 4), np.float32)
    for start in range(0, len(places), _BATCH):
        queries = np.pad(places[start : start + _BATCH], ((0, 0), (0, 1))).astype(np.float32)
        # With every rank but the last already unbeatable, a search is for one point.
        squares = np.tile([*[-1.0] * NEIGHBOURS, within**2], (len(queries), 1))
        nearest = Neighbours(queries, squares, np.empty((*squares.shape, 4), np.float32))
        nearest.found[:, NEIGHBOURS] = np.inf
        nearest.search(tree)
        found[start : start + _BATCH] = nearest.found[:, NEIGHBOURS]
    return found


def plainly_crowded(points: Array, count: int, radius: float) -> Array:
    """Mark points that have `count` others within `radius` among the rows next to their own."""
    crowded = np.empty(len(points), bool)
    _glance(points, count, radius * radius, crowded)
    return crowded


@inline
def _square_to_box(boxes: Array, node: int, x: float, y: float, z: float) -> float:
    a = max(max(boxes[node, 0] - x, x - boxes[node, 3]), 0.0)
    b = max(max(boxes[node, 1] - y, y - boxes[node, 4]), 0.0)
    c = max(max(boxes[node, 2] - z, z - boxes[node, 5]), 0.0)
    return float(a * a + b * b + c * c)


@inline
def _square_to_point(points: Array, row: int, x: float, y: float, z: float) -> float:
    a, b, c = points[row, 0] - x, points[row, 1] - y, points[row, 2] - z
    return float(a * a + b * b + c * c)


@inline
def _place(points: Array, row: int) -> tuple[float, float, float]:
    # In float64, where the square of no float32 overflows.
    return np.float64(points[row, 0]), np.float64(points[row, 1]), np.float64(points[row, 2])


@kernel
def _fill_boxes(points: Array, boxes: Array) -> None:
    leaves = len(boxes) // 2
    for leaf in range(leaves):
        for axis in range(3):
            low, high = np.float32(np.inf), np.float32(-np.inf)
            for row in range(leaf * _LEAF, min((leaf + 1) * _LEAF, len(points))):
                value = points[np.uint64(row), axis]
                low, high = min(low, value), max(high, value)
            boxes[leaves + leaf, axis], boxes[leaves + leaf, 3 + axis] = low, high
    for node in range(leaves - 1, 0, -1):
        for axis in range(3):
            boxes[node, axis] = min(boxes[2 * node, axis], boxes[2 * node + 1, axis])
            boxes[node, 3 + axis] = max(boxes[2 * node, 3 + axis], boxes[2 * node + 1, 3 + axis])


@kernel
def _search(points: Array, boxes: Array, queries: Array, squares: Array, found: Array) -> None:
    leaves = len(boxes) // 2
    pending = np.empty(64, np.int64)
    for query in range(len(queries)):
        x, y, z = _place(queries, query)
        pending[0], depth = 1, 1
        while depth:
            depth -= 1
            node = pending[depth]
            if _square_to_box(boxes, node, x, y, z) >= squares[query, NEIGHBOURS]:
                continue
            if node < leaves:
                left = _square_to_box(boxes, 2 * node, x, y, z)
                nearer = 2 * node + (_square_to_box(boxes, 2 * node + 1, x, y, z) < left)
                pending[depth], pending[depth + 1] = nearer ^ 1, nearer
                depth += 2
                continue
            first = (node - leaves) * _LEAF
            for row in range(first, min(first + _LEAF, len(points))):
                square = _square_to_point(points, row, x, y, z)
                if square < squares[query, NEIGHBOURS]:
                    rank = NEIGHBOURS
                    while rank and square < squares[query, rank - 1]:
                        squares[query, rank] = squares[query, rank - 1]
                        for k in range(4):
                            found[query, rank, k] = found[query, rank - 1, k]
                        rank -= 1
                    squares[query, rank] = square
                    for k in range(4):
                        found[query, rank, k] = points[row, k]


@kernel
def _any_closer(boxes: Array, queries: Array, squares: Array) -> bool:
    for query in range(len(queries)):
        x, y, z = _place(queries, query)
        for node in range(len(boxes)):
            if _square_to_box(boxes, node, x, y, z) < squares[query, NEIGHBOURS]:
                return True
    return False


@kernel
def _glance(points: Array, count: int, square: float, crowded: Array) -> None:
    for row in range(len(points)):
        x, y, z = _place(points, row)
        near = 0
        for step in range(1, _GLANCE + 1):
            if row >= step:
                near += _square_to_point(points, row - step, x, y, z) <= square
            if row + step < len(points):
                near += _square_to_point(points, row + step, x, y, z) <= square
            if near >= count:
                break
        crowded[row] = near >= count
