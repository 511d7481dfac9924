"""Sixteen float32 as one value inside kernels, with the usual operators.

numba vectorizes only long and simple loops. Each lane here has IEEE arithmetic of its own, so
results are the same whatever the width of the processor's registers. Nothing checks bounds.

These are the declarations, and `lanes_lowering` has their code.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

LANES = 16
Lanes = Any
"""Or a number, which stands for itself in every lane."""


def aligned(*shape: int, zeroed: bool = True) -> NDArray[Any]:
    """Return float32 that start on a cache line, so that no load straddles two."""
    room = (np.zeros if zeroed else np.empty)(math.prod(shape) + LANES, np.float32)
    start = -room.ctypes.data % (4 * LANES) // 4
    return room[start : start + math.prod(shape)].reshape(shape)


def load(array: NDArray[Any], at: Any) -> Lanes:
    """Return the `at`th sixteen of a contiguous array of float32 or bytes, taken as flat."""


def store(array: NDArray[Any], at: Any, value: Lanes) -> None:
    """The reverse. For bytes, values must be from 0 to under 256, and are rounded down."""


def load_tile(tile: NDArray[Any], width: Any, item: Any, stride: Any) -> Any:
    """Return `width`, a constant, sixteens of float32: from any item on, and `stride` apart."""


def load_columns(table: NDArray[Any], width: Any, rows: Any, first: Any, last: Any) -> Any:
    """Return a tuple of the first `width` columns of sixteen rows of a table of 32-bit floats.

    They are `rows[first]` and on, or `first` and on if `rows` is None. Past `last`, that one is
    repeated. `width` is a constant.
    """


def store_columns(table: NDArray[Any], columns: Any, rows: Any, first: Any, last: Any) -> None:
    """The reverse."""


def spread(number: Any) -> Lanes:
    """Return the number in every lane."""


def root(value: Lanes) -> Lanes:
    """Return the square root."""


def least(first: Lanes, second: Lanes) -> Lanes:
    """Return the minimum, or `second` if either is NaN."""


def least_positive(first: Lanes, second: Lanes) -> Lanes:
    """The same, where none is negative.

    To store `least` where it came from compiles to a masked store, which stalls the next load.
    """


def most(first: Lanes, second: Lanes) -> Lanes:
    """Return the maximum, or `second` if either is NaN."""


def where(mask: Any, chosen: Lanes, otherwise: Lanes) -> Lanes:
    """Choose lane by lane. A mask comes from `<` or `>`, and masks combine by `&` and `|`."""


def bits(mask: Any) -> Any:
    """Return a uint64 with a bit for each lane of a mask."""


def ones(word: Any) -> Any:
    """Return how many bits of a uint64 are set."""


def evens(first: Lanes, second: Lanes) -> Lanes:
    """Return the even lanes of `first`, and then those of `second`."""


def odds(first: Lanes, second: Lanes) -> Lanes:
    """The same for the odd lanes."""


def picked(value: Lanes, places: Any) -> Lanes:
    """Return the lanes that a constant tuple of sixteen names. `LANES` names a zero."""


def floor(value: Lanes) -> Lanes:
    """Round down to a whole number."""


def exp(power: Lanes) -> Lanes:
    """Within 3e-7 of the true value, for a power within ±80."""


def log(value: Lanes) -> Lanes:
    """Within 3e-7, or that share of the result, for a value from 1e-37 to 1e38."""
