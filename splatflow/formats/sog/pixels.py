"""Turn SOG's pixels, given as (splats, 4) bytes, into values."""

import numpy as np

from splatflow.core.jit import kernel
from splatflow.formats.splat_values import Array

V2_FIRST_TAG = 252
_V2_PARTS = (np.arange(256) / 127.5 - 1) / np.sqrt(2)
# By the dropped part of a quaternion: the places of the other three.
_KEPT = np.array([[1, 2, 3], [0, 2, 3], [0, 1, 3], [0, 1, 2]], np.uint8)


def positions(low_bytes: Array, high_bytes: Array, values: Array) -> Array:
    """`values` has those of the 65,536 codes of each axis in turn."""
    position = np.empty((len(low_bytes), 3), np.float32)
    _positions(_flat(low_bytes), _flat(high_bytes), values, position.reshape(-1))
    return position


def looked_up(pixels: Array, books: Array) -> Array:
    """Return the values of the first three channels, each by its row of (3, 256) `books`."""
    values = np.empty((len(pixels), 3), np.float32)
    _look_up(_flat(pixels), books.astype(np.float32).ravel(), values.reshape(-1))
    return values


def rotations_v2(pixels: Array) -> Array:
    rotation = np.empty((len(pixels), 4), np.float32)
    _rotations_v2(_flat(pixels), rotation.reshape(-1))
    return rotation


def rotations_v3(pixels: Array) -> Array:
    x, y, z = vector = ((np.arange(256) - 128) / 127)[pixels[:, :3].T]
    length = np.sqrt(x * x + y * y + z * z)
    rotation = np.empty((len(pixels), 4), np.float32)
    rotation[:, 0] = np.cos(np.pi / 2 * length)
    vector *= np.sin(np.pi / 2 * length) / np.maximum(length, 1e-12)
    rotation[:, 1:] = vector.T
    return rotation


def _flat(pixels: Array) -> Array:
    """A decoder's pixels are read-only, so all are made so, for the kernels to have one form."""
    flat = np.ascontiguousarray(pixels, np.uint8).reshape(-1).view()
    flat.flags.writeable = False
    return flat


@kernel
def _positions(low_bytes: Array, high_bytes: Array, values: Array, position: Array) -> None:
    for row in range(len(position) // 3):
        for axis in range(3):
            code = high_bytes[4 * row + axis] * 256 + low_bytes[4 * row + axis]
            position[3 * row + axis] = values[65536 * axis + code]


@kernel
def _look_up(pixels: Array, books: Array, values: Array) -> None:
    for row in range(len(values) // 3):
        for channel in range(3):
            values[3 * row + channel] = books[256 * channel + pixels[4 * row + channel]]


@kernel
def _rotations_v2(pixels: Array, rotation: Array) -> None:
    for row in range(len(rotation) // 4):
        at, dropped = 4 * row, int(np.int64(pixels[4 * row + 3])) - V2_FIRST_TAG
        a, b, c = _V2_PARTS[pixels[at]], _V2_PARTS[pixels[at + 1]], _V2_PARTS[pixels[at + 2]]
        if dropped < 0:  # Viewers draw a pixel with no tag unrotated.
            a, b, c, dropped = 0.0, 0.0, 0.0, 0
        rotation[at + dropped] = np.sqrt(max(0.0, 1 - (a * a + b * b + c * c)))
        rotation[at + _KEPT[dropped, 0]] = a
        rotation[at + _KEPT[dropped, 1]] = b
        rotation[at + _KEPT[dropped, 2]] = c
