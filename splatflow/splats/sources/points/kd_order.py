"""Put a window's points in the order of a k-d tree, in which a `BoxTree`'s boxes do not overlap."""

import numpy as np

from splatflow.core.jit import kernel
from splatflow.formats.splat_values import Array

_LEAF = 16


def kd_order(points: Array) -> Array:
    """Take (n, 4) finite points. Runs of a power of two are halved on their longest sides."""
    moved = points.copy()
    moved[:, 3] = np.arange(len(points))
    _split(moved, 1 << (len(points) - 1).bit_length())
    return moved[:, 3].astype(np.intp)


@kernel
def _split(points: Array, span: int) -> None:
    u = np.uint64
    while span > _LEAF:
        for first in range(0, len(points) - span // 2, span):
            low, high, middle = first, min(first + span, len(points)) - 1, first + span // 2
            axis, longest = 0, -1.0
            for k in range(3):
                least = most = points[low, k]
                for row in range(low, high + 1, max(1, span // 64)):
                    least, most = min(least, points[u(row), k]), max(most, points[u(row), k])
                if most - least > longest:
                    axis, longest = k, most - least
            while low < high:  # Hoare's selection, which equal values do not slow.
                pivot, left, right = points[middle, axis], low, high
                while left <= right:
                    while points[u(left), u(axis)] < pivot:
                        left += 1
                    while pivot < points[u(right), u(axis)]:
                        right -= 1
                    if left <= right:
                        for k in range(4):
                            held = points[u(left), k]
                            points[u(left), k] = points[u(right), k]
                            points[u(right), k] = held
                        left, right = left + 1, right - 1
                if right < middle:
                    low = left
                if middle < left:
                    high = right
        span //= 2
