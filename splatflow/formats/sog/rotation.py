"""Choose the three bytes of each rotation in a SOG file.

Rotations are the format's largest error. Spinning a disc about its normal, or a needle about its
length, changes nothing, so of the eight ways to round, the one that least changes the splat's shape
is taken. None is taken that turns it further than rounding to the nearest ever can.
"""

import math
from typing import Any

import numpy as np
from numpy import float32 as f32

from splatflow.core.jit import inline, kernel
from splatflow.formats.sog.decode import V2_FIRST_TAG
from splatflow.formats.splat_values import Array

_V2_STEPS = 127.5 * math.sqrt(2)
_V3_STEPS = 254 / math.pi
# Squared sines of half the turn: half a step on three axes, which version 2 can double.
_V2_WORST, _V3_WORST = 3 / _V2_STEPS**2, 0.75 / _V3_STEPS**2
_BLUR = 0.05
"""The variance that a pixel adds, as a share of the largest: it hides how thin a thin axis is."""
_ANY_TURN = 0.01
"""What a turn costs even where it changes no shape, so that a sphere is rounded to the nearest."""


# The columns of a tile, which a loop can vectorize over.
_TILE = 256
_W, _X, _Y, _Z, _RED, _GREEN, _BLUE, _DROPPED, _ABOUT_X, _ABOUT_Y, _ABOUT_Z, _LEAST, _BEST = range(
    0, 13 * _TILE, _TILE
)


def encode_rotations(rotation: Array, log_scale: Array, version: int) -> Array:
    """Return the RGBA pixels of valid quaternions, given with finite log scales."""
    pixels = np.empty((len(rotation), 4), np.uint8)
    _encode(rotation, log_scale, version == 3, pixels)
    return pixels


@inline
def _variance(log_scale: Any, top: Any) -> Any:
    """About exp(2 * (log_scale - top)), by arithmetic that vectorizes."""
    share = max(f32(1) + (log_scale - top) * f32(1 / 16), f32(0.5))
    for _ in range(5):
        share *= share
    return share


@inline
def _turn_cost(first: Any, second: Any) -> Any:
    """The squared change of shape when a turn mixes two axes of these variances."""
    gap = first - second
    return gap * gap / ((first + f32(_BLUR)) * (second + f32(_BLUR))) + f32(_ANY_TURN)


@inline
def _decoded_v2(red: Any, green: Any, blue: Any, dropped: Any) -> tuple[Any, Any, Any, Any]:
    step, zero = f32(1 / _V2_STEPS), f32(127.5)
    a, b, c = (red - zero) * step, (green - zero) * step, (blue - zero) * step
    largest = np.sqrt(max(f32(0), f32(1) - a * a - b * b - c * c))
    return (
        largest if dropped == f32(0) else a,
        a if dropped == f32(0) else largest if dropped == f32(1) else b,
        b if dropped < f32(2) else largest if dropped == f32(2) else c,
        largest if dropped == f32(3) else c,
    )


@inline
def _decoded_v3(red: Any, green: Any, blue: Any) -> tuple[Any, Any, Any, Any]:
    step, zero = f32(1 / _V3_STEPS), f32(128)
    a, b, c = (red - zero) * step, (green - zero) * step, (blue - zero) * step
    # Taylor's series in the half angle, of its cosine and of its sine over itself.
    square, cosine, scale = a * a + b * b + c * c, f32(1), f32(1)
    for term in range(5, 0, -1):
        cosine = f32(1) - cosine * square * f32(1 / (2 * term * (2 * term - 1)))
        scale = f32(1) - scale * square * f32(1 / (2 * term * (2 * term + 1)))
    return cosine, a * scale, b * scale, c * scale


@inline
def _weigh(tile: Array, at: int, corner: int, decoded: Any, worst: float) -> None:
    """Note a corner as the best so far, if it is."""
    (s, a, b, c), w, x, y, z = decoded, tile[_W + at], tile[_X + at], tile[_Y + at], tile[_Z + at]
    # The turn from the true rotation to this one, about the splat's own axes.
    i, j = w * a - x * s - y * c + z * b, w * b - y * s - z * a + x * c
    k = w * c - z * s - x * b + y * a
    i, j, k = i * i, j * j, k * k
    cost = tile[_ABOUT_X + at] * i + tile[_ABOUT_Y + at] * j + tile[_ABOUT_Z + at] * k
    cost += f32(1e6) * max(f32(0), i + j + k - f32(worst))
    least, best = tile[_LEAST + at], tile[_BEST + at]
    tile[_LEAST + at], tile[_BEST + at] = min(cost, least), f32(corner) if cost < least else best


@inline
def _load(tile: Array, at: int, q: Array, v3: bool) -> None:
    """Put a unit quaternion in the tile, with the lowest corner of its cell."""
    # In float64, since the squares of a valid float32 quaternion may underflow or overflow.
    w, x, y, z = np.float64(q[0]), np.float64(q[1]), np.float64(q[2]), np.float64(q[3])
    largest = max(max(abs(w), abs(x)), max(abs(y), abs(z)))
    past_w = abs(w) < largest
    past_x = past_w & (abs(x) < largest)
    dropped = past_w + past_x + (past_x & (abs(y) < largest))
    unit = 1 / math.sqrt(w * w + x * x + y * y + z * z)
    if v3:
        sine = math.sqrt(x * x + y * y + z * z)
        scale = math.copysign(math.atan2(sine, abs(w)) / max(sine, 1e-300) * _V3_STEPS, w)
        red, green, blue = x * scale + 128, y * scale + 128, z * scale + 128
    else:
        scale = math.copysign(_V2_STEPS * unit, q[dropped])
        red, green = q[1 - past_w] * scale + 127.5, q[2 - past_x] * scale + 127.5
        blue = q[3 - (dropped > 2)] * scale + 127.5
    tile[_W + at], tile[_X + at], tile[_Y + at] = w * unit, x * unit, y * unit
    tile[_Z + at], tile[_DROPPED + at], tile[_LEAST + at] = z * unit, dropped, np.inf
    tile[_RED + at], tile[_GREEN + at] = min(int(red), 254), min(int(green), 254)
    tile[_BLUE + at] = min(int(blue), 254)


@kernel
def _encode(rotation: Array, log_scale: Array, v3: bool, pixels: Array) -> None:
    tile = np.empty(_BEST + _TILE, np.float32)
    for start in range(0, len(rotation), _TILE):
        rows = min(_TILE, len(rotation) - start)
        for at in range(rows):
            _load(tile, at, rotation[start + at], v3)
            for axis in range(3):
                tile[_ABOUT_X + axis * _TILE + at] = log_scale[start + at, axis]
        for at in range(rows):
            x, y, z = tile[_ABOUT_X + at], tile[_ABOUT_Y + at], tile[_ABOUT_Z + at]
            top = max(x, max(y, z))
            x, y, z = _variance(x, top), _variance(y, top), _variance(z, top)
            tile[_ABOUT_X + at], tile[_ABOUT_Y + at] = _turn_cost(y, z), _turn_cost(x, z)
            tile[_ABOUT_Z + at] = _turn_cost(x, y)
        for corner in range(8):
            r, g, b = f32(corner & 1), f32(corner >> 1 & 1), f32(corner >> 2)
            for at in range(0 if v3 else rows):
                red, green, blue = tile[_RED + at] + r, tile[_GREEN + at] + g, tile[_BLUE + at] + b
                found = _decoded_v2(red, green, blue, tile[_DROPPED + at])
                _weigh(tile, at, corner, found, _V2_WORST)
            for at in range(rows if v3 else 0):
                red, green, blue = tile[_RED + at] + r, tile[_GREEN + at] + g, tile[_BLUE + at] + b
                _weigh(tile, at, corner, _decoded_v3(red, green, blue), _V3_WORST)
        for at in range(rows):
            for channel in range(3):
                step = int(tile[_BEST + at]) >> channel & 1
                pixels[start + at, channel] = int(tile[_RED + channel * _TILE + at]) + step
            pixels[start + at, 3] = 255 if v3 else V2_FIRST_TAG + int(tile[_DROPPED + at])
