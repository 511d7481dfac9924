"""SPZ's attributes, as tables of bytes with a row for each splat. Axes are stored as they come."""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np

from splatflow.core.errors import SplatflowError
from splatflow.formats import splat_values
from splatflow.formats.splat_values import Array, Block, Clamped, coeffs_of, rows_outside, to_bytes

USUAL_BITS = 12
_LARGEST_FIXED = 2**23 - 1
COLOUR_SCALE = 0.15
ROTATION_STEPS = 511 * math.sqrt(2)
_FIRST_BAND_STEP, _HIGHER_BAND_STEP = 8, 16
"""Harmonics keep 5 and 4 bits of their bytes, as Niantic's library leaves them, to compress."""


def row_widths(version: int, coeffs: int) -> list[int]:
    """Return the bytes a splat of position, alpha, colour, scale, rotation and any harmonics."""
    return [9, 1, 3, 3, 3 if version == 2 else 4] + [3 * coeffs] * (coeffs > 0)


def choose_fractional_bits(reach: float) -> int:
    """Return the bits after the binary point for coordinates up to `reach` in magnitude."""
    if reach > _LARGEST_FIXED:
        raise SplatflowError(
            f"SPZ holds coordinates up to ±{_LARGEST_FIXED:,}, and these reach {reach:,.0f}. "
            "Crop it or move it with --crop-box or --translate, or write .compressed.ply."
        )
    # A tiny scene gets more than the usual, so that it still spans a thousand steps.
    bits = max(USUAL_BITS, min(30, 10 - math.frexp(reach)[1]))
    while reach * 2**bits > _LARGEST_FIXED:
        bits -= 1
    return bits


def decode_spz(tables: Sequence[Array], fractional_bits: int) -> Block:
    """Decode the same rows of each attribute, given as (rows, width) bytes."""
    position, alpha, colour, scale, rotation, *harmonics = tables
    codes = np.arange(256)
    block = {
        "position": decode_positions(position, fractional_bits),
        "log_scale": scale * np.float32(1 / 16) - np.float32(10),
        "rotation": _rotations_v2(rotation) if rotation.shape[1] == 3 else _rotations(rotation),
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


def encode_positions(position: Array, fractional_bits: int) -> Array:
    fixed = np.rint(position * np.float32(2.0**fractional_bits))
    if np.abs(fixed).max(initial=0) > _LARGEST_FIXED:
        raise ValueError(f"A position does not fit with {fractional_bits} fractional bits.")
    words = fixed.astype("<i4", order="C").view(np.uint8).reshape(-1, 4)
    return np.stack([words[:, 0], words[:, 1], words[:, 2]], axis=1).reshape(-1, 9)


def encode_attributes(block: Block, version: int = 4) -> tuple[list[Array], Clamped]:
    """Return the tables that follow the positions of valid splats."""
    with np.errstate(over="ignore"):
        tables = [
            to_bytes(splat_values.opacity_of(block["opacity_logit"]) * 255)[:, None],
            to_bytes(block["sh_dc"] * np.float32(255 * COLOUR_SCALE) + np.float32(127.5)),
            to_bytes((block["log_scale"] + np.float32(10)) * np.float32(16)),
            (_pack_rotations_v2 if version == 2 else _pack_rotations)(block["rotation"]),
        ]
        if coeffs_of(block):
            tables.append(_pack_harmonics(block["sh_rest"]))
    colour_limit = 128 / (255 * COLOUR_SCALE)
    clamped = {
        "a colour outside -0.44 to 1.44": rows_outside(block["sh_dc"], -colour_limit, colour_limit),
        "a log scale outside -10 to 5.94": rows_outside(block["log_scale"], -10.04, 5.97),
    }
    if coeffs_of(block):
        clamped["a harmonic outside -1 to 1"] = rows_outside(block["sh_rest"], -1.04, 1.04)
    return [np.ascontiguousarray(table) for table in tables], +Counter(clamped)


def is_held_exactly(rotation: Array, version: int) -> Array:
    """Return whether each quaternion is one that the version holds, as if read from it."""
    parts = abs(np.ascontiguousarray(rotation.T))
    codes = (
        parts[1:] * np.float32(127.5) + np.float32(0.5)
        if version == 2
        else parts * np.float32(ROTATION_STEPS)
    )
    with np.errstate(invalid="ignore"):
        return np.asarray((abs(codes - np.rint(codes)) < 0.002).sum(axis=0) >= 3)


def _rotations_v2(table: Array) -> Array:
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


def _pack_rotations_v2(rotation: Array) -> Array:
    """Near half a turn the implied w magnifies rounding, so a cell's best corner is kept."""
    unit = splat_values.unit_quaternions(rotation)
    unit *= np.where(unit[:, :1] < 0, -1, 1)
    low = np.floor(unit[:, 1:] * 127.5 + 127.5).clip(0, 254).astype(np.uint8)
    best, fit = low.copy(), np.zeros(len(unit))
    for corner in np.ndindex(2, 2, 2):
        codes = low + np.array(corner, np.uint8)
        own = np.abs((splat_values.unit_quaternions(_rotations_v2(codes)) * unit).sum(axis=1))
        best[own > fit] = codes[own > fit]
        fit = np.maximum(fit, own)
    return best


def _pack_rotations(rotation: Array) -> Array:
    unit = splat_values.unit_quaternions(rotation[:, [1, 2, 3, 0]])
    dropped = np.abs(unit).argmax(axis=1)
    scale = np.copysign(ROTATION_STEPS, unit[np.arange(len(unit)), dropped])
    packed = dropped.astype("<u4")
    for index in range(3):
        steps = np.rint(np.where(index < dropped, unit[:, index], unit[:, index + 1]) * scale)
        packed = packed << 10 | (np.abs(steps) + 512 * (steps < 0)).astype("<u4")
    return np.asarray(packed.view(np.uint8).reshape(-1, 4))


def _pack_harmonics(sh_rest: Array) -> Array:
    count, _, coeffs = sh_rest.shape
    step = np.full((3, coeffs), _HIGHER_BAND_STEP, np.float32)
    step[:, :3] = _FIRST_BAND_STEP
    values = sh_rest * (128 / step)
    np.rint(values, out=values)
    values *= step
    values += 128
    codes = np.clip(values, 0, 255, out=values).astype(np.uint8)
    return np.asarray(codes.transpose(0, 2, 1).reshape(count, 3 * coeffs))
