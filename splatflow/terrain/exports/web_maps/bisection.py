"""Mesh a square of heights by repeated bisection, keeping every node of its edges.

A triangle misses the heights under it by no more than its worse half does, plus the change at the
node that splits it. That bound takes one pass over the nodes.
"""

import numpy as np

from splatflow.core.arrays import Array
from splatflow.core.jit import kernel


def triangulated(heights: Array, tolerance: float, sag: float) -> tuple[Array, Array]:
    """Return the (row, column) of the vertices in order of first use, and the triangles' indices.

    A side has 2^k + 1 nodes, and at most 129. A line across two cells lies `sag` under the ground.
    """
    heights = np.ascontiguousarray(heights)
    errors = np.zeros(heights.shape, np.float32)
    errors[:: len(errors) - 1] = errors[:, :: len(errors) - 1] = np.inf
    _bound(errors, heights, sag)
    vertices = np.empty((heights.size + 1, 2), np.uint8)
    indices = np.empty(6 * heights.size, np.uint16)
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
    """Split all triangles of one size at a time, in place and in order.

    It has no branch on the data, since no processor can foresee which triangles split.
    """
    # A node is its row * 256 + column, so that the middle of two is their mean.
    side, total = len(errors) - 1, 2
    is_needed = np.zeros(256 * (side + 1), np.uint8)
    for i in range(side + 1):
        line, flags = errors[i], is_needed[256 * i :]
        for j in range(side + 1):
            flags[j] = line[j] > tolerance
    # A triangle packs the ends of its longest side and its third corner, with 16 bits for each.
    now, then = np.empty(2 * side * side + 1, np.int64), np.empty(2 * side * side + 1, np.int64)
    now[0], now[1] = 257 * side | 256 * side << 32, 257 * side << 16 | side << 32
    for _ in range(2 * int(np.log2(side))):
        now, then, before, total = then, now, total, 0
        for k in range(before):
            a, b, c = then[k] & 0xFFFF, then[k] >> 16 & 0xFFFF, then[k] >> 32
            middle = (a + b) >> 1
            splits = 1 & is_needed[np.uint64(middle)]
            now[np.uint64(total + 1)] = c | a << 16 | middle << 32
            now[np.uint64(total)] = then[k] + splits * ((b | c << 16 | middle << 32) - then[k])
            total += 1 + splits
    numbers, count = np.full(is_needed.size, -1, np.int16), 0
    for k in range(total):
        for corner in range(3):
            node = np.uint64(now[k] >> 16 * corner & 0xFFFF)
            is_new = numbers[node] >> 15  # all bits, or none
            number = numbers[node] + (is_new & count + 1)
            vertices[np.uint64(count), 0], vertices[np.uint64(count), 1] = node >> 8, node & 255
            numbers[node] = indices[np.uint64(3 * k + corner)] = number
            count -= is_new
    return count, 3 * total
