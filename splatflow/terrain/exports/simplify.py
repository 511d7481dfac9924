"""Leave out the vertices of a grid that its triangles do not need.

The triangles are those of repeated bisection (Evans and others, 2001), so they have no cracks and
are unions of the grid's half cells. A triangle is split at the middle of its longest side if it
misses any vertex under it, or if a smaller one there is split.
"""

import numpy as np

from splatflow.core.arrays import Doubles, Flags, Integers
from splatflow.core.jit import inline, kernel


def simplified(values: Doubles, tolerance: float, contrast: float) -> Integers:
    """Return triangles, by the numbers of their vertices, wound from down to across.

    `values` is (rows, columns, 6): a place, which is kept within the distance `tolerance`, and a
    colour, of which each part is kept within `contrast`.
    """
    side = 1 << (max(values.shape[:2]) - 2).bit_length()
    splits = np.zeros((side + 1, side + 1), np.bool_)
    _mark(splits, values, tolerance, contrast)
    triangles = np.empty((2 * values.shape[0] * values.shape[1], 3), np.int64)
    return triangles[: _collect(triangles, splits, values.shape[0], values.shape[1])]


@inline
def _misses(
    values: Doubles, i: int, j: int, u: int, v: int, tolerance: float, contrast: float
) -> bool:
    """Judge the triangle with the corners (i, j) ± (u, v), and (i - v, j + u)."""
    top, bottom = min(i - abs(u), i - v), max(i + abs(u), i - v)
    left, right = min(j - abs(v), j + u), max(j + abs(v), j + u)
    last_row, last_column = values.shape[0] - 1, values.shape[1] - 1
    if min(top, left) < 0 or top >= last_row or left >= last_column:
        return False
    if bottom > last_row or right > last_column:
        return True  # It crosses the edge of a grid that is smaller than the square.
    size = u * u + v * v
    for row in range(top, bottom + 1):
        for column in range(left, right + 1):
            along, aside = (row - i) * u + (column - j) * v, (column - j) * u - (row - i) * v
            if aside < 0 or abs(along) + aside > size:
                continue
            a, b = (size - aside + along) / (2 * size), (size - aside - along) / (2 * size)
            squared = 0.0
            for k in range(6):
                gap = a * values[i + u, j + v, k] + b * values[i - u, j - v, k]
                gap += (1 - a - b) * values[i - v, j + u, k] - values[row, column, k]
                if k < 3:
                    squared += gap * gap
                elif abs(gap) > contrast:
                    return True
            if squared > tolerance * tolerance:
                return True
    return False


@kernel
def _mark(splits: Flags, values: Doubles, tolerance: float, contrast: float) -> None:
    side, step = splits.shape[0] - 1, 1
    while step < side:
        # The middles of the squares' sides, and then those of their diagonals.
        for diagonal in range(2):
            reach = step if diagonal else step // 2
            for i in range(step * diagonal, side + 1, step << diagonal):
                odd = (i // step) & 1
                for j in range(step if diagonal or not odd else 0, side + 1, 2 * step):
                    if diagonal:
                        u, v = step, step if (i // step + j // step) & 2 else -step
                        split = splits[i - step, j] | splits[i + step, j]
                        split |= splits[i, j - step] | splits[i, j + step]
                    else:
                        u, v, split = step * odd, step * (1 - odd), False
                        for row in (i - reach, i + reach):
                            for column in (j - reach, j + reach):
                                if reach and 0 <= row <= side and 0 <= column <= side:
                                    split |= splits[row, column]
                    splits[i, j] = (
                        split
                        or _misses(values, i, j, u, v, tolerance, contrast)
                        or _misses(values, i, j, -u, -v, tolerance, contrast)
                    )
        step *= 2


@kernel
def _collect(triangles: Integers, splits: Flags, rows: int, columns: int) -> int:
    side, count = splits.shape[0] - 1, 0
    # Each has the ends of its longest side first.
    pending = [(side, side, 0, 0, side, 0), (0, 0, side, side, 0, side)]
    while pending:
        ai, aj, bi, bj, ci, cj = pending.pop()
        i, j = (ai + bi) // 2, (aj + bj) // 2
        if min(ai, bi, ci) >= rows - 1 or min(aj, bj, cj) >= columns - 1:
            continue
        if abs(ai - ci) + abs(aj - cj) > 1 and splits[i, j]:
            pending.append((ci, cj, ai, aj, i, j))
            pending.append((bi, bj, ci, cj, i, j))
        else:
            triangles[count] = ai * columns + aj, bi * columns + bj, ci * columns + cj
            count += 1
    return count
