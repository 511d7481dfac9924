"""Find which cells and splats lie near each other, and join them.

A forest is an array of parents, in which a root is the lowest row of its tree and its own parent.
"""

import numpy as np

from splatflow.core.jit import inline, kernel
from splatflow.formats.splat_values import Array
from splatflow.splats.edits.connected.thinning import KEY_BITS

_LEAF = 16
_JOIN, _NEAREST, _TOUCH = range(3)
_NO_SHAPES = np.empty((0, 7))


def join_voxels(keys: Array, masks: Array, rows: Array, reach: float, forest: Array) -> None:
    """Join cells side by side that have voxels within `reach` voxels. `rows` sorts their keys."""
    steps, voxels = np.argwhere(np.ones((3, 3, 3)))[14:] - 1, np.argwhere(np.ones((4, 4, 4)))
    offsets = 4 * steps[:, None, None] + voxels - voxels[:, None]
    is_near = (offsets**2).sum(axis=3) <= reach**2
    near = (is_near << np.arange(64)).sum(axis=2)
    shifts = (steps << KEY_BITS * np.arange(3)[::-1]).sum(axis=1)
    _join_voxels(keys[rows], masks[rows], rows, shifts, near, forest)
    _flatten(forest)


class Balls:
    """Some rows of a cloud, each with a radius, under a tree of boxes.

    The search is fast only if rows that are close in number are close in space.
    """

    def __init__(self, position: Array, rows: Array, radius: Array | float) -> None:
        self.rows, self._balls = rows, _balls(position[rows], radius)

    def join(self, forest: Array) -> None:
        """Join every two that each hold the other's centre."""
        if len(self.rows):
            # Most are in one tree already, and any pair that matters has a row outside it.
            roots = forest[self.rows]
            asking = np.flatnonzero(roots != np.bincount(roots).argmax())
            self._search(_JOIN, self._balls[asking], self.rows[asking], forest)
            _flatten(forest)

    def nearest(self, position: Array, within: float) -> Array:
        """Return the row whose centre is nearest to each position, or -1."""
        found = np.full(len(position), -1)
        self._search(_NEAREST, _balls(position, within), found, found)
        return found

    def touched(self, position: Array, semiaxes: Array, rotation: Array) -> Array:
        """Return the rows that touch any of some ellipsoids, whose quaternions have length 1."""
        found, (a, b, c) = np.zeros(len(self.rows), np.int64), semiaxes.T
        queries = _balls(position, np.maximum(np.maximum(a, b), c))
        self._search(_TOUCH, queries, found, found, np.hstack([semiaxes, rotation]))
        return np.asarray(self.rows[found > 0])

    def _search(
        self, mode: int, queries: Array, asking: Array, found: Array, shapes: Array = _NO_SHAPES
    ) -> None:
        if len(queries) and len(self.rows):
            boxes = self._boxes(self._balls[:, 3] if mode == _TOUCH else 0)
            _search(mode, self._balls, self.rows, boxes, queries, asking, shapes, found)

    def _boxes(self, margin: Array | float) -> Array:
        """In heap order: node 1 is the root, and node n's children are 2n and 2n + 1.

        A box is its lowest corner, then its highest negated, so that one minimum serves both.
        """
        starts = np.arange(0, len(self.rows), _LEAF)
        first = 1 << (len(starts) - 1).bit_length()
        boxes = np.full((2 * first, 6), np.inf)
        for side in range(6):
            ends = self._balls[:, side % 3] * (1 if side < 3 else -1) - margin
            boxes[first : first + len(starts), side] = np.minimum.reduceat(ends, starts)
        while first := first // 2:
            children = boxes[2 * first : 4 * first]
            boxes[first : 2 * first] = np.minimum(children[::2], children[1::2])
        return boxes


def _balls(position: Array, radius: Array | float) -> Array:
    balls = np.empty((len(position), 4))
    balls[:, :3], balls[:, 3] = position, radius
    return balls


def _flatten(forest: Array) -> None:
    while ((grandparents := forest[forest]) != forest).any():
        forest[:] = grandparents


@inline
def _unite(forest: Array, one: int, other: int) -> None:
    """Rem's algorithm, which shortens the paths as it climbs."""
    while forest[one] != forest[other]:
        if forest[one] < forest[other]:
            one, other = other, one
        forest[one], one = forest[other], forest[one]


@kernel
def _join_voxels(
    keys: Array, masks: Array, rows: Array, shifts: Array, near: Array, forest: Array
) -> None:
    for step in range(len(shifts)):
        other = 0
        for cell in range(len(keys)):
            wanted = keys[cell] + shifts[step]
            while other < len(keys) - 1 and keys[other] < wanted:
                other += 1
            if keys[other] == wanted and forest[rows[cell]] != forest[rows[other]]:
                within = 0
                for voxel in range(64):
                    within |= near[step, voxel] & -(masks[cell] >> voxel & 1)
                if within & masks[other]:
                    _unite(forest, rows[cell], rows[other])


@kernel
def _search(
    mode: int,
    balls: Array,
    rows: Array,
    boxes: Array,
    queries: Array,
    asking: Array,
    shapes: Array,
    found: Array,
) -> None:
    """One kernel for the three searches, since each would take a second to compile."""
    leaves = len(boxes) // 2
    for query in range(len(queries)):
        x, y, z, reach = queries[query, 0], queries[query, 1], queries[query, 2], queries[query, 3]
        limit, node, first, span = reach * reach, 1, 0, leaves * _LEAF
        while first < len(balls):
            a = max(boxes[node, 0] - x, x + boxes[node, 3], 0.0)
            b = max(boxes[node, 1] - y, y + boxes[node, 4], 0.0)
            c = max(boxes[node, 2] - z, z + boxes[node, 5], 0.0)
            if a * a + b * b + c * c <= limit:
                if node < leaves:
                    node, span = 2 * node, span // 2
                    continue
                for at in range(first, min(first + _LEAF, len(balls))):
                    a, b, c = balls[at, 0] - x, balls[at, 1] - y, balls[at, 2] - z
                    square, radius = a * a + b * b + c * c, balls[at, 3]
                    if mode == _JOIN:
                        if square <= min(limit, radius * radius):
                            _unite(found, asking[query], rows[at])
                    elif mode == _NEAREST:
                        if square < limit:
                            limit, found[query] = square, rows[at]
                    elif not found[at] and square <= (reach + radius) * (reach + radius):
                        # The offset, turned back into the ellipsoid's own axes.
                        w, i = shapes[query, 3], shapes[query, 4]
                        j, k = shapes[query, 5], shapes[query, 6]
                        p, q, r = 2 * (k * b - j * c), 2 * (i * c - k * a), 2 * (j * a - i * b)
                        a = (a + w * p + k * q - j * r) / (shapes[query, 0] + radius)
                        b = (b + w * q + i * r - k * p) / (shapes[query, 1] + radius)
                        c = (c + w * r + j * p - i * q) / (shapes[query, 2] + radius)
                        found[at] = a * a + b * b + c * c <= 1
            first += span
            while node & 1 and node > 1:
                node, span = node // 2, span * 2
            node += 1
