"""`grade`: exposure, white balance and saturation.

All three come to one 3 x 3 matrix on the sRGB values that a cloud holds. A colour is a sum of
harmonics and a pixel a sum of colours, so the same matrix then grades the view from every side.
"""

import math
import re
from functools import partial

import numpy as np

from splatflow.core.arguments import number_between
from splatflow.core.errors import SplatflowError
from splatflow.core.jit import inline, kernel
from splatflow.formats.splat_values import SH_C0, Array, Block
from splatflow.formats.strided import flat_rows
from splatflow.splats.cloud import Cloud
from splatflow.splats.datasets import on_datasets

# With sRGB taken as this power of light, a gain on light is a gain on sRGB values.
_GAMMA = 2.2
_LUMINANCE = np.array([0.2126, 0.7152, 0.0722])
_XYZ_TO_RGB = np.array(
    [[3.2406, -1.5372, -0.4986], [-0.9689, 1.8758, 0.0415], [0.0557, -0.2040, 1.0570]]
)
_DAYLIGHT = 6500.0
# Below the first, sRGB has no blue to raise. The fit of a glowing body's colour ends at the second.
_KELVINS = 2000.0, 15000.0


@on_datasets
def grade(
    cloud: Cloud,
    *,
    exposure: float = 0.0,
    white_balance: float | str | None = None,
    saturation: float = 1.0,
) -> Cloud:
    """Correct the colours, in every band of harmonics. Lazy.

    Args:
        exposure: Stops, from -10 to 10. Each doubles the light.
        white_balance: The light to make white: its temperature from 2,000 to 15,000 kelvins, or
            the colour "#RRGGBB" that something white or grey has in it. 6500 changes nothing, and
            less takes out the orange of lamps.
        saturation: 0 gives greys, 1 changes nothing, and up to 10 gives stronger colours.

    >>> cloud = splatflow.open_cloud("scan.ply")
    >>> brighter = splatflow.grade(cloud, exposure=0.5, white_balance=4500, saturation=1.1)
    """
    gains = np.full(3, 2 ** (number_between("exposure, in stops,", exposure, -10, 10) / _GAMMA))
    if white_balance is not None and np.ptp(white := _white_of(white_balance)):
        gains *= (_LUMINANCE @ white**_GAMMA) ** (1 / _GAMMA) / white
    saturation = number_between("saturation", saturation, 0, 10)
    mixing = (saturation * np.eye(3) + (1 - saturation) * _LUMINANCE) * gains
    if (mixing == np.eye(3)).all():
        return cloud
    # A colour is 0.5 more than its harmonics give, and that half is graded too.
    offsets = {"sh_dc": (mixing.sum(axis=1) - 1) * 0.5 / SH_C0, "sh_rest": np.zeros(3)}
    columns = {}
    for name in offsets.keys() & cloud.columns.keys():
        rows = np.column_stack([mixing, offsets[name]]).astype(np.float32)
        shape = cloud.columns[name].shape
        columns[name] = cloud.mapped(partial(_graded, name, rows), [name], np.float32, shape)
    return cloud.with_columns(**columns)


def _white_of(light: object) -> Array:
    """Return the sRGB colour of something white or grey in this light."""
    if isinstance(light, str):
        if colour := re.fullmatch("#?([0-9a-f]{6})", text := light.strip().lower()):
            if not all(channels := bytes.fromhex(colour[1])):
                raise SplatflowError(
                    f"white_balance cannot make {light!r} grey, since it lacks red, green or blue. "
                    "Give the colour of something that should be white or grey."
                )
            return np.array([channel / 255 for channel in channels])
        if not (kelvins := re.fullmatch(r"([0-9]+\.?[0-9]*) ?k?", text)):
            raise SplatflowError(
                "white_balance must be a temperature such as 3200, or the colour of something "
                f"that should be grey, such as '#c8b89a', not {light!r:.40}."
            )
        light = float(kelvins[1])
    temperature = number_between("white_balance, in kelvins,", light, *_KELVINS)
    return np.asarray((_glow(temperature) / _glow(_DAYLIGHT)) ** (1 / _GAMMA))


def _glow(kelvins: float) -> Array:
    """Return the linear RGB of a black body, by Krystek's fit of its CIE 1960 u and v."""
    powers = np.array([1, kelvins, kelvins * kelvins])
    u = powers @ [0.860117757, 1.54118254e-4, 1.28641212e-7]
    u /= powers @ [1, 8.42420235e-4, 7.08145163e-7]
    v = powers @ [0.317398726, 4.22806245e-5, 4.20481691e-8]
    v /= powers @ [1, -2.89741816e-5, 1.61456053e-7]
    return np.asarray(_XYZ_TO_RGB @ [3 * u, 2 * v, 4 - u - 10 * v] / (2 * v))


def _graded(name: str, rows: Array, block: Block) -> Array:
    graded = np.empty(block[name].shape, np.float32)
    coeffs = math.prod(graded.shape[2:])
    _mix(*flat_rows(block[name]), coeffs, rows.flatten(), graded.reshape(-1))
    return graded


@kernel
def _mix(values: Array, stride: int, coeffs: int, m: Array, mixed: Array) -> None:
    # A loop of a known length is unrolled, which nearly halves the time at the usual degrees.
    if coeffs == 1:
        _mix_rows(values, stride, 1, m, mixed)
    elif coeffs == 15:
        _mix_rows(values, stride, 15, m, mixed)
    else:
        _mix_rows(values, stride, coeffs, m, mixed)


@inline
def _mix_rows(values: Array, stride: int, coeffs: int, m: Array, mixed: Array) -> None:
    u = np.uint64
    rr, rg, rb, r0, gr, gg, gb, g0 = m[0], m[1], m[2], m[3], m[4], m[5], m[6], m[7]
    br, bg, bb, b0, green, blue = m[8], m[9], m[10], m[11], u(coeffs), u(2 * coeffs)
    for row in range(len(mixed) // (3 * coeffs)):
        for k in range(coeffs):
            at, to = u(row) * u(stride) + u(k), u(row) * u(3 * coeffs) + u(k)
            r, g, b = values[at], values[at + green], values[at + blue]
            mixed[to] = rr * r + rg * g + rb * b + r0
            mixed[to + green] = gr * r + gg * g + gb * b + g0
            mixed[to + blue] = br * r + bg * g + bb * b + b0
