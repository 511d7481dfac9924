"""The bounding volume hierarchy of a streamed scene, from cuts of the Morton order."""

import math
from collections.abc import Sequence

import numpy as np

from splatflow.core.jit import kernel
from splatflow.formats.sog.streamed import LodNode, Point
from splatflow.formats.splat_values import Array

# Viewers choose a level for each leaf. Smaller leaves choose better, but lengthen lod-meta.json.
LEAF_ROWS = 1 << 14
# A small leaf is still cut if that shrinks it this much, as parting floaters from the rest does.
_WORTH_A_CUT = 0.25
_TOO_FEW_TO_CUT = 1024
_SMALL_CUT_DEPTH = 8
_FREE_DEPTH = 32


def cut_into_leaves(position: Array) -> list[int]:
    """Return the row that ends each leaf."""
    return _ends(position.astype(np.float64), 0, len(position), 0)


def _ends(points: Array, start: int, stop: int, depth: int) -> list[int]:
    # Not a closure, whose cycle would keep each window's points until the collector runs.
    is_small = stop - start <= LEAF_ROWS
    if stop - start < _TOO_FEW_TO_CUT or (is_small and depth >= _SMALL_CUT_DEPTH):
        return [stop]
    cut, size = _best_cut(points[start:stop], points[start:stop], depth)
    if is_small and size > _WORTH_A_CUT:
        return [stop]
    middle = start + cut
    return _ends(points, start, middle, depth + 1) + _ends(points, middle, stop, depth + 1)


def join_leaves(leaves: Sequence[LodNode]) -> LodNode:
    """Return a binary tree over the leaves, which keep their order."""
    low = np.array([leaf.low for leaf in leaves])
    high = np.array([leaf.high for leaf in leaves])

    def join(start: int, stop: int, depth: int) -> LodNode:
        if stop - start == 1:
            return leaves[start]
        lows, highs = low[start:stop], high[start:stop]
        cut = start + _best_cut(lows, highs, depth)[0]
        children = join(start, cut, depth + 1), join(cut, stop, depth + 1)
        return LodNode(
            tuple(lows.min(axis=0).tolist()), tuple(highs.max(axis=0).tolist()), children
        )

    return join(0, len(leaves), 0)


def cut_into_siblings(
    low: Array, high: Array, counts: Array, most_splats: int, most_boxes: int, depth: int = 0
) -> list[range]:
    """Cut a row of boxes, each with a count of splats, into runs within both limits."""
    if len(low) == 1 or (len(low) <= most_boxes and counts.sum() <= most_splats):
        return [range(len(low))]
    cut, limits = _best_cut(low, high, depth)[0], (most_splats, most_boxes, depth + 1)
    later = cut_into_siblings(low[cut:], high[cut:], counts[cut:], *limits)
    earlier = cut_into_siblings(low[:cut], high[:cut], counts[:cut], *limits)
    return [*earlier, *(range(run.start + cut, run.stop + cut) for run in later)]


def short_box(low: Array, high: Array) -> tuple[Point, Point]:
    """Round a box outwards, to about a thousandth of its size, so that it is short as text."""
    farthest = float(np.abs([low, high]).max())
    size = max(float((high - low).max()), farthest * 1e-5, 1e-12)
    digits = 3 - math.floor(math.log10(size))
    x, y, z = (round(float(value) - 10.0**-digits, digits) for value in low)
    far_x, far_y, far_z = (round(float(value) + 10.0**-digits, digits) for value in high)
    return (x, y, z), (far_x, far_y, far_z)


def _best_cut(low: Array, high: Array, depth: int) -> tuple[int, float]:
    """Return where to cut a row of boxes, and the parts' mean size as a share of the whole's."""
    if depth >= _FREE_DEPTH:  # Readers recurse, so no scene may make the tree deep.
        return len(low) // 2, 1.0
    low, high = (np.require(corner, np.float64, ["C", "W"]) for corner in (low, high))
    return _cheapest_cut(low, high, np.empty((2, len(low))))


@kernel
def _cheapest_cut(low: Array, high: Array, diagonals: Array) -> tuple[int, float]:
    count = len(low)
    for side in range(2):
        x0 = y0 = z0 = np.inf
        x1 = y1 = z1 = -np.inf
        for step in range(count):
            at = count - 1 - step if side else step
            x0, y0, z0 = min(x0, low[at, 0]), min(y0, low[at, 1]), min(z0, low[at, 2])
            x1, y1, z1 = max(x1, high[at, 0]), max(y1, high[at, 1]), max(z1, high[at, 2])
            diagonals[side, at] = (x1 - x0) ** 2 + (y1 - y0) ** 2 + (z1 - z0) ** 2
    sizes, after, whole = diagonals[0], diagonals[1, 1:], math.sqrt(diagonals[1, 0])
    if whole == 0:
        return count // 2, 1.0
    for at in range(count - 1):
        share = (at + 1) / count
        sizes[at] = (share * math.sqrt(sizes[at]) + (1 - share) * math.sqrt(after[at])) / whole
        # The second term settles near ties in favour of even parts.
        after[at] = sizes[at] + 0.1 * abs(share - 0.5)
    best, least = 0, after[0]
    for at in range(count - 1):
        if after[at] < least:
            best, least = at, after[at]
    return best + 1, sizes[best]
