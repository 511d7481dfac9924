"""Choose the three bytes of each rotation in a SOG file.

Rotations are the format's largest error. Spinning a disc about its normal, or a needle about its
length, changes nothing, so of the eight ways to round, the one that least changes the splat's shape
is taken. None is taken that turns it further than rounding to the nearest ever can.
"""

import math

import numpy as np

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


def encode_rotations(rotation: Array, log_scale: Array, version: int) -> Array:
    """Return the RGBA pixels of valid quaternions, given with finite log scales."""
    pixels = np.empty((len(rotation), 4), np.uint8)
    _encode(rotation, log_scale, version == 3, pixels)
    return pixels


@inline
def _turn_cost(first: float, second: float) -> float:
    """The squared change of shape when a turn mixes two axes of these variances."""
    return (first - second) ** 2 / ((first + _BLUR) * (second + _BLUR)) + _ANY_TURN


@inline
def _decoded(
    red: float, green: float, blue: float, dropped: int
) -> tuple[float, float, float, float]:
    """`dropped` is the index of version 2's largest component, or -1 for version 3."""
    if dropped < 0:
        a, b, c = (red - 128) / _V3_STEPS, (green - 128) / _V3_STEPS, (blue - 128) / _V3_STEPS
        half_angle = max(math.sqrt(a * a + b * b + c * c), 1e-12)
        scale = math.sin(half_angle) / half_angle
        return math.cos(half_angle), a * scale, b * scale, c * scale
    step = 1 / _V2_STEPS
    a, b, c = (red - 127.5) * step, (green - 127.5) * step, (blue - 127.5) * step
    largest = math.sqrt(max(0.0, 1 - a * a - b * b - c * c))
    return (
        largest if dropped == 0 else a,
        a if dropped == 0 else largest if dropped == 1 else b,
        b if dropped < 2 else largest if dropped == 2 else c,
        largest if dropped == 3 else c,
    )


@kernel
def _encode(rotation: Array, log_scale: Array, v3: bool, pixels: Array) -> None:
    for row in range(len(rotation)):
        # In float64, since the squares of a valid float32 quaternion may underflow or overflow.
        w, x = np.float64(rotation[row, 0]), np.float64(rotation[row, 1])
        y, z = np.float64(rotation[row, 2]), np.float64(rotation[row, 3])
        unit = 1 / math.sqrt(w * w + x * x + y * y + z * z)
        w, x, y, z = w * unit, x * unit, y * unit, z * unit
        if v3:
            sine, dropped = math.sqrt(x * x + y * y + z * z), -1
            scale = math.copysign(math.atan2(sine, abs(w)) / max(sine, 1e-12) * _V3_STEPS, w)
            red, green, blue = x * scale + 128, y * scale + 128, z * scale + 128
        else:
            dropped = 0
            for index in range(1, 4):
                if abs(rotation[row, index]) > abs(rotation[row, dropped]):
                    dropped = index
            scale = math.copysign(_V2_STEPS, rotation[row, dropped])
            red = (w if dropped > 0 else x) * scale + 127.5
            green = (x if dropped > 1 else y) * scale + 127.5
            blue = (y if dropped > 2 else z) * scale + 127.5
        top = max(log_scale[row, 0], log_scale[row, 1], log_scale[row, 2])
        along_x = math.exp(2.0 * (log_scale[row, 0] - top))
        along_y = math.exp(2.0 * (log_scale[row, 1] - top))
        along_z = math.exp(2.0 * (log_scale[row, 2] - top))
        about_x, about_y = _turn_cost(along_y, along_z), _turn_cost(along_x, along_z)
        about_z = _turn_cost(along_x, along_y)
        low_red, low_green = min(max(int(red), 0), 254), min(max(int(green), 0), 254)
        low_blue = min(max(int(blue), 0), 254)
        least, best = np.inf, 0
        for corner in range(8):
            s, a, b, c = _decoded(
                low_red + (corner & 1),
                low_green + (corner >> 1 & 1),
                low_blue + (corner >> 2),
                dropped,
            )
            # The turn from the true rotation to this one, about the splat's own axes.
            turn_x = (w * a - x * s - y * c + z * b) ** 2
            turn_y = (w * b - y * s - z * a + x * c) ** 2
            turn_z = (w * c - z * s - x * b + y * a) ** 2
            excess = max(0.0, turn_x + turn_y + turn_z - (_V3_WORST if v3 else _V2_WORST))
            cost = about_x * turn_x + about_y * turn_y + about_z * turn_z + 1e6 * excess
            if cost < least:
                least, best = cost, corner
        pixels[row, 0], pixels[row, 1] = low_red + (best & 1), low_green + (best >> 1 & 1)
        pixels[row, 2], pixels[row, 3] = (
            low_blue + (best >> 2),
            255 if v3 else V2_FIRST_TAG + dropped,
        )
