"""For every point of a window: how far its nearest neighbours reach, and how they lie.

A search for all points need not know who the neighbours are, which makes it several times as fast
as `Neighbours`. One sweep finds each point's reach. A second sums the moments of what lies within
that, and so ties count alike in whatever window they are met.
"""

from typing import Any

import numpy as np

from splatflow.core.jit import inline, kernel
from splatflow.formats.splat_values import Array
from splatflow.splats.edits.neighbours import BoxTree

_LEAF = 16
"""The points in a leaf of a `BoxTree`."""
RANKS = 16
"""The point itself is the first."""
MOMENTS = 10
"""The count, the sums of x, y and z from the point, and those of xx, yy, zz, xy, xz and yz."""


class Neighbourhoods:
    def __init__(self, tree: BoxTree, farthest: float = np.inf, step: int = 1) -> None:
        """Search a tree for the neighbours of each `step`th of its own points."""
        self._tree, self._step = tree, step
        count, most = len(tree.points[::step]), min(farthest**2, float(np.finfo(np.float32).max))
        self._squares = np.full((count, RANKS), most, np.float32)
        self.moments = np.zeros((0, MOMENTS))
        self.take_in(tree)

    @property
    def reach(self) -> Array:
        return np.asarray(np.sqrt(self._squares[:, -1]))

    def boxes(self) -> Array:
        """Return, for each leaf of its tree, a box that holds all its points' neighbours."""
        reach = np.maximum.reduceat(self.reach, np.arange(0, len(self._squares), _LEAF))
        leaves = self._tree.boxes[len(self._tree.boxes) // 2 :][: len(reach)]
        with np.errstate(over="ignore"):
            grown = leaves + np.float32(1.001) * reach[:, None] * np.repeat([-1, 1], 3).astype("f4")
        return np.asarray(grown)

    def begin_sums(self) -> None:
        """From now on, what is taken in adds to the moments."""
        self.moments = np.zeros((len(self._squares), MOMENTS))
        self.take_in(self._tree)

    def take_in(self, tree: BoxTree, boxes: Array | None = None) -> None:
        """Sweep a tree once. For another than its own, give the `boxes`."""
        boxes = np.empty((0, 6), np.float32) if boxes is None else boxes
        queries = self._tree.points
        _sweep(queries, self._step, boxes, tree.points, tree.boxes, self._squares, self.moments)


@inline
def _square_to_box(boxes: Array, node: int, x: float, y: float, z: float) -> Any:
    at, zero = np.uint64(node), np.float32(0)
    a = max(max(boxes[at, 0] - x, x - boxes[at, 3]), zero)
    b = max(max(boxes[at, 1] - y, y - boxes[at, 4]), zero)
    c = max(max(boxes[at, 2] - z, z - boxes[at, 5]), zero)
    return a * a + b * b + c * c


@inline
def _meets_a_leaf(boxes: Array, near: Array, leaf: int, pending: Array) -> bool:
    pending[0], depth = 1, 1
    while depth:
        depth -= 1
        node, meets = pending[depth], True
        for k in range(3):
            meets &= (boxes[node, k] <= near[leaf, 3 + k]) & (near[leaf, k] <= boxes[node, 3 + k])
        if meets and 2 * node >= len(boxes):
            return True
        if meets:
            pending[depth], pending[depth + 1] = 2 * node, 2 * node + 1
            depth += 2
    return False


@kernel
def _sweep(
    queries: Array, step: int, near: Array, points: Array, boxes: Array, squares: Array, sums: Array
) -> None:
    u, leaves, is_own, is_summing = np.uint64, len(boxes) // 2, not len(near), len(sums) > 0
    pending, gaps = np.empty(64, np.int64), np.empty(64, np.float32)
    closer, found = np.empty(_LEAF + 1, np.int64), np.empty(_LEAF + 1, np.float32)
    ranked, is_near = np.zeros(2 * RANKS + 2, np.float32), True
    for query in range(len(squares)):
        if not is_own and query % _LEAF == 0:
            is_near = _meets_a_leaf(boxes, near, query // _LEAF, pending)
        if not is_near:
            continue
        own = u(query * step)
        x, y, z, bound = (
            queries[own, 0],
            queries[own, 1],
            queries[own, 2],
            squares[query, RANKS - 1],
        )
        pending[0], gaps[0], depth = 1, 0, 1
        if is_own:  # Start at its leaf, where the bound shrinks soonest, and work outwards.
            node = leaves + query * step // _LEAF
            above, depth = 0, 0
            while node >> above > 1:
                above += 1
            for level in range(above - 1, -1, -1):
                other = (node >> level) ^ 1
                pending[u(depth)], gaps[u(depth)] = other, _square_to_box(boxes, other, x, y, z)
                depth += gaps[u(depth)] < bound
            pending[depth], gaps[depth] = node, 0
            depth += 1
        while depth:
            depth -= 1
            node = pending[u(depth)]
            if not gaps[u(depth)] < bound:
                continue
            if node < leaves:
                left = _square_to_box(boxes, 2 * node, x, y, z)
                right = _square_to_box(boxes, 2 * node + 1, x, y, z)
                nearer = 2 * node + (right < left)
                pending[u(depth)], gaps[u(depth)] = nearer ^ 1, max(left, right)
                depth += max(left, right) < bound
                pending[u(depth)], gaps[u(depth)] = nearer, min(left, right)
                depth += min(left, right) < bound
                continue
            first, count = (node - leaves) * _LEAF, 0
            for row in range(first, min(first + _LEAF, len(points))):
                a, b, c = points[u(row), 0] - x, points[u(row), 1] - y, points[u(row), 2] - z
                closer[u(count)], found[u(count)] = row, a * a + b * b + c * c
                count += a * a + b * b + c * c < bound
            for each in range(count):
                square, at = found[u(each)], u(closer[u(each)])
                if not is_summing:
                    # An insertion with no branch, which vectorizes.
                    for rank in range(RANKS):
                        ranked[u(rank + 1)] = squares[u(query), u(rank)]
                    for rank in range(RANKS):
                        before, here = ranked[u(rank)], ranked[u(rank + 1)]
                        here = square if square < here else here
                        squares[u(query), u(rank)] = before if before > here else here
                elif square > 0:
                    p = np.float64(points[at, 0] - x)
                    q, r = np.float64(points[at, 1] - y), np.float64(points[at, 2] - z)
                    terms = 1.0, p, q, r, p * p, q * q, r * r, p * q, p * r, q * r
                    for k in range(MOMENTS):
                        sums[u(query), u(k)] += terms[k]
            bound = squares[u(query), RANKS - 1]
