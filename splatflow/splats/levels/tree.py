"""The bounding volume hierarchy of a streamed scene, from cuts of the Morton order."""

import math
from collections.abc import Sequence

import numpy as np

from splatflow.core.jit import kernel
from splatflow.core.sizes import ceil_div
from splatflow.formats.sog.streamed import LodNode, Point
from splatflow.formats.splat_values import Array
from splatflow.formats.strided import flat_rows

# Viewers choose a level for each leaf. Smaller leaves choose better, but lengthen lod-meta.json.
LEAF_ROWS = 1 << 14
# A small leaf is still cut if that shrinks it this much, as parting floaters from the rest does.
_WORTH_A_CUT = 0.25
_TOO_FEW_TO_CUT = 1024
_SMALL_CUT_DEPTH = 8
_FREE_DEPTH = 32
# A cut is sought only at the longest step in each so many rows.
_RUN_ROWS = 32


def cut_into_leaves(position: Array) -> list[int]:
    """Return the row that ends each leaf."""
    runs = ceil_div(len(position), _RUN_ROWS) + 1
    low, high, edges = np.empty((runs, 3)), np.empty((runs, 3)), np.zeros(runs + 1, np.int64)
    runs = _fill_runs(*flat_rows(position), len(position), low, high, edges)
    return _ends(low[:runs], high[:runs], edges[: runs + 1], 0)


def _ends(low: Array, high: Array, edges: Array, depth: int) -> list[int]:
    rows, stop = int(edges[-1] - edges[0]), int(edges[-1])
    is_small = rows <= LEAF_ROWS
    if rows < _TOO_FEW_TO_CUT or (is_small and depth >= _SMALL_CUT_DEPTH):
        return [stop]
    cut, size = _best_cut(low, high, depth, edges)
    if is_small and size > _WORTH_A_CUT:
        return [stop]
    earlier = _ends(low[:cut], high[:cut], edges[: cut + 1], depth + 1)
    return earlier + _ends(low[cut:], high[cut:], edges[cut:], depth + 1)


@kernel
def _fill_runs(
    position: Array, stride: int, rows: int, low: Array, high: Array, edges: Array
) -> int:
    """Part the rows at the longest step in each stretch. Fill the runs' boxes, and count them."""
    u, runs = np.uint64, 0
    for start in range(1, rows + _RUN_ROWS, _RUN_ROWS):
        longest, end = np.float32(-1), rows
        for row in range(start, min(start + _RUN_ROWS, rows)):
            step = np.float32(0)
            for at in range(row * stride, row * stride + 3):
                step += abs(position[u(at)] - position[u(at - stride)])
            longest, end = max(longest, step), row if step > longest else end
        x0 = y0 = z0 = np.float32(np.inf)
        x1 = y1 = z1 = -x0
        for row in range(edges[runs], end):
            at = row * stride
            x, y, z = position[u(at)], position[u(at + 1)], position[u(at + 2)]
            x0, y0, z0, x1, y1, z1 = (
                min(x0, x),
                min(y0, y),
                min(z0, z),
                max(x1, x),
                max(y1, y),
                max(z1, z),
            )
        low[runs, 0], low[runs, 1], low[runs, 2] = x0, y0, z0
        high[runs, 0], high[runs, 1], high[runs, 2] = x1, y1, z1
        runs += 1
        edges[runs] = end
    return runs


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


def _best_cut(low: Array, high: Array, depth: int, edges: Array | None = None) -> tuple[int, float]:
    """Return where to cut a row of boxes, and the parts' mean size as a share of the whole's.

    `edges` is a running total of what the boxes count for, if that is not one each.
    """
    if depth >= _FREE_DEPTH:  # Readers recurse, so no scene may make the tree deep.
        return len(low) // 2, 1.0
    low, high = (np.require(corner, np.float64, ["C", "W"]) for corner in (low, high))
    edges = np.arange(len(low) + 1) if edges is None else edges
    return _cheapest_cut(low, high, edges, np.empty((2, len(low))))


@kernel
def _cheapest_cut(low: Array, high: Array, edges: Array, diagonals: Array) -> tuple[int, float]:
    count = len(low)
    for side in range(2):
        x0 = y0 = z0 = np.inf
        x1 = y1 = z1 = -np.inf
        for step in range(count):
            at = count - 1 - step if side else step
            x0, y0, z0 = min(x0, low[at, 0]), min(y0, low[at, 1]), min(z0, low[at, 2])
            x1, y1, z1 = max(x1, high[at, 0]), max(y1, high[at, 1]), max(z1, high[at, 2])
            x, y, z = x1 - x0, y1 - y0, z1 - z0
            diagonals[side, at] = x * x + y * y + z * z
    sizes, after, whole = diagonals[0], diagonals[1, 1:], math.sqrt(diagonals[1, 0])
    if whole == 0:
        return count // 2, 1.0
    for at in range(count - 1):
        share = (edges[at + 1] - edges[0]) / (edges[count] - edges[0])
        sizes[at] = (share * math.sqrt(sizes[at]) + (1 - share) * math.sqrt(after[at])) / whole
        # The second term settles near ties in favour of even parts.
        after[at] = sizes[at] + 0.1 * abs(share - 0.5)
    best, least = 0, after[0]
    for at in range(count - 1):
        if after[at] < least:
            best, least = at, after[at]
    return best + 1, sizes[best]
