"""SPZ's attributes, as tables of bytes with a row for each splat. Axes are stored as they come."""

import math
from collections.abc import Sequence

import numpy as np

from splatflow.core.errors import SplatflowError
from splatflow.formats import splat_values
from splatflow.formats.splat_values import Array, Block

USUAL_BITS = 12
LARGEST_FIXED = 2**23 - 1
COLOUR_SCALE = 0.15
ROTATION_STEPS = 511 * math.sqrt(2)


def row_widths(version: int, coeffs: int) -> list[int]:
    """Return the bytes a splat of position, alpha, colour, scale, rotation and any harmonics."""
    return [9, 1, 3, 3, 3 if version == 2 else 4] + [3 * coeffs] * (coeffs > 0)


def choose_fractional_bits(reach: float) -> int:
    """Return the bits after the binary point for coordinates up to `reach` in magnitude."""
    if reach > LARGEST_FIXED:
        raise SplatflowError(
            f"SPZ holds coordinates up to ±{LARGEST_FIXED:,}, and these reach {reach:,.0f}. "
            "Crop it or move it with --crop-box or --translate, or write .compressed.ply."
        )
    # A tiny scene gets more than the usual, so that it still spans a thousand steps.
    bits = max(USUAL_BITS, min(30, 10 - math.frexp(reach)[1]))
    while reach * 2**bits > LARGEST_FIXED:
        bits -= 1
    return bits


def decode_spz(tables: Sequence[Array], fractional_bits: int) -> Block:
    """Decode the same rows of each attribute, given as (rows, width) bytes."""
    position, alpha, colour, scale, rotation, *harmonics = tables
    codes = np.arange(256)
    block = {
        "position": decode_positions(position, fractional_bits),
        "log_scale": scale * np.float32(1 / 16) - np.float32(10),
        "rotation": decode_rotations_v2(rotation)
        if rotation.shape[1] == 3
        else _rotations(rotation),
        "sh_dc": ((codes / 255 - 0.5) / COLOUR_SCALE).astype(np.float32)[colour],
        "opacity_logit": splat_values.logit_of(codes / 255)[alpha[:, 0]],
    }
    for table in harmonics:
        by_channel = table.reshape(len(table), table.shape[1] // 3, 3).transpose(0, 2, 1)
        block["sh_rest"] = rest = by_channel.astype(np.float32, order="C")
        rest *= np.float32(1 / 128)
        rest -= np.float32(1)
    return block


def decode_positions(table: Array, fractional_bits: int) -> Array:
    # Shifted into the top of an int32, which puts the sign in its place.
    wide = np.zeros((table.size // 9, 3, 4), np.uint8)
    wide[:, :, 1:] = table.reshape(-1, 3, 3)
    return wide.view("<i4")[:, :, 0].astype(np.float32) * np.float32(2.0 ** (-8 - fractional_bits))


def decode_rotations_v2(table: Array) -> Array:
    x, y, z = (np.arange(256) / 127.5 - 1)[table.T]
    w = np.sqrt(np.maximum(0, 1 - (x * x + y * y + z * z)))
    return np.stack([w, x, y, z], axis=1, dtype=np.float32, casting="same_kind")


def _rotations(table: Array) -> Array:
    packed = np.ascontiguousarray(table).view("<u4")[:, 0]
    values = np.concatenate([np.arange(512), -np.arange(512)]) / ROTATION_STEPS
    a, b, c = (values[packed >> shift & 1023] for shift in (20, 10, 0))
    largest, dropped = np.sqrt(np.maximum(0, 1 - (a * a + b * b + c * c))), packed >> 30
    rotation = np.empty((len(table), 4), np.float32)
    for index, (before, after) in enumerate([(a, a), (b, a), (c, b), (c, c)]):
        kept = np.where(index < dropped, before, after)
        rotation[:, (index + 1) % 4] = np.where(index == dropped, largest, kept)
    return rotation
