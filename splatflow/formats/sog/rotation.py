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
from splatflow.formats.rounding.ellipsoids import FLAT_LOG_SCALE
from splatflow.formats.splat_values import Array

V2_STEPS = 127.5 * math.sqrt(2)
V3_STEPS = 254 / math.pi
# Squared sines of half the turn: half a step on three axes, which version 2 can double.
_V2_WORST, _V3_WORST = 3 / V2_STEPS**2, 0.75 / V3_STEPS**2
_BLUR = 0.05
"""The variance that a pixel adds, as a share of the largest: it hides how thin a thin axis is."""
_ANY_TURN = 0.01
"""What a turn costs even where it changes no shape, so that a sphere is rounded to the nearest."""


# The columns of a tile, which a loop can vectorize over.
_TILE = 256
_W, _X, _Y, _Z, _RED, _GREEN, _BLUE, _STRIDE, _ABOUT_X, _ABOUT_Y, _ABOUT_Z, _LEAST, _BEST = range(
    0, 13 * _TILE, _TILE
)


def encode_rotations(rotation: Array, log_scale: Array, version: int, strides: Array) -> Array:
    """Return the pixels, as words, of splats from `least_turned`.

    Each splat's bytes differ from 128 by multiples of its stride, which is a float32.
    """
    pixels = np.empty(len(rotation), "<u4")
    _encode(rotation.reshape(-1), log_scale.reshape(-1), strides, version == 3, pixels)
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
def _decoded_v2(red: Any, green: Any, blue: Any) -> tuple[Any, Any, Any, Any]:
    step, zero = f32(1 / V2_STEPS), f32(127.5)
    a, b, c = (red - zero) * step, (green - zero) * step, (blue - zero) * step
    return np.sqrt(max(f32(0), f32(1) - a * a - b * b - c * c)), a, b, c


@inline
def _decoded_v3(red: Any, green: Any, blue: Any) -> tuple[Any, Any, Any, Any]:
    step, zero = f32(1 / V3_STEPS), f32(128)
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
    i, j, k, stride = i * i, j * j, k * k, tile[_STRIDE + at]
    cost = tile[_ABOUT_X + at] * i + tile[_ABOUT_Y + at] * j + tile[_ABOUT_Z + at] * k
    cost += f32(1e6) * max(f32(0), i + j + k - f32(worst) * stride * stride)
    least, best = tile[_LEAST + at], tile[_BEST + at]
    tile[_LEAST + at], tile[_BEST + at] = min(cost, least), f32(corner) if cost < least else best


@inline
def _lowest(code: Any, stride: Any) -> Any:
    """The code at or below this one that has another above it, a stride away."""
    least, most = -np.floor(f32(128) / stride), np.floor(f32(127) / stride) - f32(1)
    return f32(128) + stride * min(max(np.floor((code - f32(128)) / stride), least), most)


@inline
def _corner(tile: Array, at: int, corner: Any) -> tuple[Any, Any, Any]:
    stride = tile[_STRIDE + at]
    return (
        tile[_RED + at] + stride * f32(corner & 1),
        tile[_GREEN + at] + stride * f32(corner >> 1 & 1),
        tile[_BLUE + at] + stride * f32(corner >> 2),
    )


@kernel
def _encode(rotation: Array, log_scale: Array, strides: Array, v3: bool, pixels: Array) -> None:
    u, tile = np.uint64, np.empty(_BEST + _TILE, np.float32)
    zero = f32(128 if v3 else 127.5)
    for start in range(0, len(pixels), _TILE):
        rows = min(_TILE, len(pixels) - start)
        for at in range(rows):
            for axis in range(4):
                tile[_W + axis * _TILE + at] = rotation[u(4 * (start + at) + axis)]
            for axis in range(3):
                tile[_ABOUT_X + axis * _TILE + at] = log_scale[u(3 * (start + at) + axis)]
            # Until the costs begin, their column holds the codes in a unit of the quaternion.
            tile[_STRIDE + at], tile[_LEAST + at] = strides[u(start + at)], V2_STEPS
        for at in range(rows if v3 else 0):
            i, j, k = tile[_X + at], tile[_Y + at], tile[_Z + at]
            sine = math.sqrt(np.float64(i * i + j * j + k * k))
            tile[_LEAST + at] = math.atan2(sine, tile[_W + at]) / max(sine, 1e-300) * V3_STEPS
        for at in range(rows):
            x, y, z = tile[_ABOUT_X + at], tile[_ABOUT_Y + at], tile[_ABOUT_Z + at]
            top = max(max(x, y), max(z, f32(FLAT_LOG_SCALE)))
            x, y, z = _variance(x, top), _variance(y, top), _variance(z, top)
            tile[_ABOUT_X + at], tile[_ABOUT_Y + at] = _turn_cost(y, z), _turn_cost(x, z)
            tile[_ABOUT_Z + at], scale = _turn_cost(x, y), tile[_LEAST + at]
            tile[_RED + at] = _lowest(tile[_X + at] * scale + zero, tile[_STRIDE + at])
            tile[_GREEN + at] = _lowest(tile[_Y + at] * scale + zero, tile[_STRIDE + at])
            tile[_BLUE + at] = _lowest(tile[_Z + at] * scale + zero, tile[_STRIDE + at])
            tile[_LEAST + at] = np.inf
        for corner in range(8):
            for at in range(0 if v3 else rows):
                red, green, blue = _corner(tile, at, corner)
                _weigh(tile, at, corner, _decoded_v2(red, green, blue), _V2_WORST)
            for at in range(rows if v3 else 0):
                red, green, blue = _corner(tile, at, corner)
                _weigh(tile, at, corner, _decoded_v3(red, green, blue), _V3_WORST)
        for at in range(rows):
            red, green, blue = _corner(tile, at, np.int32(tile[_BEST + at]))
            # Half a turn about z more makes z the largest part. Its tag is an alpha of 255, which
            # is what WebP predicts for the first pixel, so that the channel takes no bits.
            red, blue = (red, blue) if v3 else (f32(255) - blue, f32(255) - red)
            colour = np.int32(red) | np.int32(green) << 8 | np.int32(blue) << 16
            pixels[u(start + at)] = colour | 0xFF000000
