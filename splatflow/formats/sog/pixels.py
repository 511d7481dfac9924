"""Turn SOG's pixels, given as (splats, 4) bytes, into values.

Each function fills some columns of a float32 table with a row for each pixel, from `column` on.
"""

import numpy as np

from splatflow.core.jit import kernel
from splatflow.formats.splat_values import Array

V2_FIRST_TAG = 252
_V2_PARTS = (np.arange(256) / 127.5 - 1) / np.sqrt(2)
# By the dropped part of a quaternion: the places of the other three.
_KEPT = np.array([[1, 2, 3], [0, 2, 3], [0, 1, 3], [0, 1, 2]], np.uint8)


def positions(low_bytes: Array, high_bytes: Array, values: Array, out: Array, column: int) -> None:
    """`values` has those of the 65,536 codes of each axis in turn."""
    _positions(_flat(low_bytes), _flat(high_bytes), values, out, column)


def look_up(pixels: Array, books: Array, out: Array, column: int) -> None:
    """Give the first three channels their values, each by its row of (3, 256) `books`."""
    _look_up(_flat(pixels), books, out, column)


def look_up_alpha(pixels: Array, book: Array, out: Array, column: int) -> None:
    _look_up(_flat(pixels), book[None], out, column)


def rotations_v2(pixels: Array, out: Array, column: int) -> None:
    _rotations_v2(_flat(pixels), out, column)


def rotations_v3(pixels: Array, out: Array, column: int) -> None:
    x, y, z = vector = ((np.arange(256) - 128) / 127)[pixels[:, :3].T]
    length = np.sqrt(x * x + y * y + z * z)
    out[:, column] = np.cos(np.pi / 2 * length)
    vector *= np.sin(np.pi / 2 * length) / np.maximum(length, 1e-12)
    out[:, column + 1 : column + 4] = vector.T


def _flat(pixels: Array) -> Array:
    """A decoder's pixels are read-only, so all are made so, for the kernels to have one form."""
    flat = np.ascontiguousarray(pixels, np.uint8).reshape(-1).view()
    flat.flags.writeable = False
    return flat


@kernel
def _positions(low_bytes: Array, high_bytes: Array, values: Array, out: Array, column: int) -> None:
    first = max(column, 0)  # Or each index is tested for counting from the end.
    for row in range(len(out)):
        for axis in range(3):
            code = high_bytes[4 * row + axis] * 256 + low_bytes[4 * row + axis]
            out[row, first + axis] = values[65536 * axis + code]


@kernel
def _look_up(pixels: Array, books: Array, out: Array, column: int) -> None:
    """One book is for alpha."""
    first = max(column, 0)
    for row in range(len(out)):
        if len(books) == 1:
            out[row, first] = books[0, pixels[4 * row + 3]]
        else:
            for channel in range(3):
                out[row, first + channel] = books[channel, pixels[4 * row + channel]]


@kernel
def _rotations_v2(pixels: Array, out: Array, column: int) -> None:
    first = max(column, 0)
    for row in range(len(out)):
        at, dropped = 4 * row, int(np.int64(pixels[4 * row + 3])) - V2_FIRST_TAG
        a, b, c = _V2_PARTS[pixels[at]], _V2_PARTS[pixels[at + 1]], _V2_PARTS[pixels[at + 2]]
        if dropped < 0:  # Viewers draw a pixel with no tag unrotated.
            a, b, c, dropped = 0.0, 0.0, 0.0, 0
        out[row, first + dropped] = np.sqrt(max(0.0, 1 - (a * a + b * b + c * c)))
        out[row, first + _KEPT[dropped, 0]] = a
        out[row, first + _KEPT[dropped, 1]] = b
        out[row, first + _KEPT[dropped, 2]] = c
