"""Rivers as channels: a disc around each sample of a stream, which grows with its drainage area.

A world with plains has its beds cut to these discs, so they are part of the stored-data promise.
"""

from collections.abc import Iterator
from itertools import product

import numpy as np
from numpy import float32

from splatflow.core.arrays import Floats, Integers

LEAST_AREA = 1600  # samples that drain into the head of a river
WIDTH_PER_ROOT = float32(1 / 32)  # Width goes as the square root of the area.
REACH = 12  # samples from the middle of the widest river to its bank

_OFFSETS = sorted((i * i + j * j, i, j) for i, j in product(range(-REACH, REACH + 1), repeat=2))


def widths_for(areas: Floats) -> Floats:
    """Return the width in samples of a river with each drainage area, or 0 for none."""
    widths = np.minimum(WIDTH_PER_ROOT * np.sqrt(areas), float32(2 * REACH))
    return np.where(areas >= LEAST_AREA, widths, float32(0))


def spread(areas: Floats, values: Floats, onto: Floats, choose: np.ufunc) -> Floats:
    """Return `onto`, with the values of the rivers that cover each land sample chosen in.

    It is `REACH` samples smaller on each side.
    """
    out = np.pad(onto, REACH)
    for i, j, down, across in _discs(widths_for(areas)):
        at = i + (down + REACH), j + (across + REACH)
        out[at] = choose(out[at], values[i, j])
    inner = np.s_[REACH:-REACH, REACH:-REACH]
    return np.where(areas[inner] > 0, out[inner][inner], onto[inner])


def _discs(widths: Floats) -> Iterator[tuple[Integers, Integers, int, int]]:
    """Yield each offset, after the rows and columns of the rivers that reach so far."""
    i, j = np.nonzero(widths)
    squares = widths[i, j] * widths[i, j] / 4
    for square, down, across in _OFFSETS:
        reaching = squares >= square
        if not reaching.any():
            return
        i, j, squares = i[reaching], j[reaching], squares[reaching]
        yield i, j, down, across
