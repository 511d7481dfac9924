"""Mesh a square of heights by repeated bisection, keeping every node of its edges.

A triangle misses the heights under it by no more than its worse half does, plus the change at the
node that splits it. That bound takes one pass over the nodes.
"""

import numpy as np

from splatflow.core.arrays import Array
from splatflow.core.jit import kernel


def triangulated(heights: Array, tolerance: float, sag: float) -> tuple[Array, Array]:
    """Return the (row, column) of the vertices in order of first use, and the triangles' indices.

    A side has 2^k + 1 nodes. A line across two cells lies `sag` under the ground.
    """
    heights = np.ascontiguousarray(heights)
    errors = np.zeros(heights.shape, np.float32)
    errors[:: len(errors) - 1] = errors[:, :: len(errors) - 1] = np.inf
    _bound(errors, heights, sag)
    vertices, indices = np.empty((heights.size, 2), np.int32), np.empty(6 * heights.size, np.int32)
    count, corners = _collect(vertices, indices, errors, tolerance)
    return vertices[:count], indices[:corners]


@kernel
def _bound(errors: Array, heights: Array, sag: float) -> None:
    side, step = len(heights) - 1, 1
    while step < side:
        half, bend = step // 2, sag * step * step
        for i in range(step, side, step):  # the middles of the squares' sides
            u = step * (i // step & 1)
            v = step - u
            for j in range(step + u, side, 2 * step):
                error = abs((heights[i - u, j - v] + heights[i + u, j + v]) / 2 - heights[i, j])
                if half:
                    upper = max(errors[i - half, j - half], errors[i - half, j + half])
                    error += max(upper, errors[i + half, j - half], errors[i + half, j + half])
                errors[i, j] = error + bend
        for i in range(step, side, 2 * step):  # and those of their diagonals
            for j in range(step, side, 2 * step):
                v = step if (i + j) & 2 * step else -step
                error = abs(
                    (heights[i - step, j - v] + heights[i + step, j + v]) / 2 - heights[i, j]
                )
                upright = max(errors[i - step, j], errors[i + step, j])
                finer = max(upright, errors[i, j - step], errors[i, j + step])
                # The smallest squares have their other nodes on sides that the split leaves still.
                errors[i, j] = (error + finer if half else max(error + bend, finer)) + 2 * bend
        step *= 2


@kernel
def _collect(vertices: Array, indices: Array, errors: Array, tolerance: float) -> tuple[int, int]:
    # A node is its row * 256 + column, so that the middle of two is their mean.
    side, count, corners, depth = len(errors) - 1, 0, 0, 2
    numbers, pending = np.full(256 * (side + 1), -1, np.int32), np.empty((32, 4), np.int64)
    # Each has the ends of its longest side, its third corner, and twice its area.
    pending[0, 0], pending[0, 1], pending[0, 2] = 257 * side, 0, 256 * side
    pending[1, 0], pending[1, 1], pending[1, 2] = 0, 257 * side, side
    pending[0, 3] = pending[1, 3] = side * side
    while depth:
        depth -= 1
        a, b, c, area = pending[depth, 0], pending[depth, 1], pending[depth, 2], pending[depth, 3]
        while area > 1 and errors[(a + b) >> 9, (a + b) >> 1 & 255] > tolerance:
            middle, area = (a + b) >> 1, area >> 1
            pending[depth, 0], pending[depth, 1], pending[depth, 2] = c, a, middle
            pending[depth, 3] = area
            a, b, c, depth = b, c, middle, depth + 1
        for node in (a, b, c):
            if numbers[node] < 0:
                vertices[count, 0], vertices[count, 1], numbers[node] = node >> 8, node & 255, count
                count += 1
            indices[corners] = numbers[node]
            corners += 1
    return count, corners
