"""Round splats to SPZ's tables of bytes."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy import float32 as f32

from splatflow.core.intrinsics import copy_items, prefetch
from splatflow.core.jit import inline, kernel
from splatflow.formats.rounding.alpha import alpha_byte
from splatflow.formats.splat_values import Array, Block, Clamped, coeffs_of, unit_quaternions
from splatflow.formats.spz.attributes import (
    COLOUR_SCALE,
    LARGEST_FIXED,
    ROTATION_STEPS,
    decode_rotations_v2,
)
from splatflow.formats.strided import flat_rows

_FIRST_BAND_STEP, _HIGHER_BAND_STEP = 8, 16
"""Harmonics keep 5 and 4 bits of their bytes, as Niantic's library leaves them, to compress."""

# The bits of a splat's note.
_INVALID, _ODD_COLOUR, _ODD_SCALE, _ODD_HARMONIC = 1, 2, 4, 8
_CLAMPS = {
    _ODD_COLOUR: "a colour outside -0.44 to 1.44",
    _ODD_SCALE: "a log scale outside -10 to 5.94",
    _ODD_HARMONIC: "a harmonic outside -1 to 1",
}
_COLOUR_GAIN, _HARMONIC_LIMIT = 255 * COLOUR_SCALE, 1.04
_TILE, _HARMONIC_ROWS, _FIXED_ROWS = 256, 16, 64
# Where each column starts in a tile.
_POSITION, _COLOUR, _SCALE, _ROTATION, _LOGIT, _END = (_TILE * at for at in (0, 3, 6, 9, 13, 14))


def encode_splats(block: Block, version: int) -> tuple[list[Array], Clamped]:
    """Return the tables of the valid splats. The first holds positions, still as floats."""
    count, coeffs = len(block["position"]), coeffs_of(block)
    tables: list[Array] = [np.empty((count, 3), f32)]
    tables += [np.empty((count, width), np.uint8) for width in (1, 3, 3, 4)]
    notes = np.empty(count, np.uint8)
    names = "position", "opacity_logit", "sh_dc", "log_scale", "rotation"
    given: list[Any] = [part for name in names for part in flat_rows(np.asarray(block[name], f32))]
    given += [*(table.reshape(-1) for table in tables), notes]
    _quantize(*given)
    if coeffs:
        tables.append(np.empty((count, 3 * coeffs), np.uint8))
        steps = np.full((_HARMONIC_ROWS, 3, coeffs), _HIGHER_BAND_STEP, f32)
        steps[:, :, :3] = _FIRST_BAND_STEP
        rest = flat_rows(np.asarray(block["sh_rest"], f32))
        _quantize_harmonics(*rest, coeffs, steps.reshape(-1), tables[-1].reshape(-1), notes)
    noted = int(np.bitwise_or.reduce(notes))
    valid = np.flatnonzero(notes & _INVALID == 0) if noted & _INVALID else None
    if valid is not None:
        notes, *tables = (table.take(valid, axis=0) for table in (notes, *tables))
    if version == 2:
        tables[4] = _rotations_v2(block["rotation"] if valid is None else block["rotation"][valid])
    odd = {what: int(np.count_nonzero(notes & bit)) for bit, what in _CLAMPS.items() if noted & bit}
    return tables, +Counter(odd)


def encode_positions(
    position: Array, fractional_bits: int, centre: Sequence[float] = (0.0, 0.0, 0.0)
) -> Array:
    """Take float32 positions, and store them about `centre`."""
    table = np.empty((len(position), 9), np.uint8)
    flat, _ = flat_rows(np.ascontiguousarray(position, f32))
    centres = np.array([centre], np.float64).repeat(_FIXED_ROWS, axis=0).reshape(-1)
    if _fix(flat, centres, 2.0**fractional_bits, table.reshape(-1)):
        raise ValueError(f"A position does not fit with {fractional_bits} fractional bits.")
    return table


def _rotations_v2(rotation: Array) -> Array:
    """Near half a turn the implied w magnifies rounding, so a cell's best corner is kept."""
    unit = unit_quaternions(rotation)
    unit *= np.where(unit[:, :1] < 0, -1, 1)
    low = np.floor(unit[:, 1:] * 127.5 + 127.5).clip(0, 254).astype(np.uint8, order="C")
    best, fit = low.copy(), np.zeros(len(unit))
    for corner in np.ndindex(2, 2, 2):
        codes = low + np.array(corner, np.uint8)
        own = np.abs((unit_quaternions(decode_rotations_v2(codes)) * unit).sum(axis=1))
        best[own > fit] = codes[own > fit]
        fit = np.maximum(fit, own)
    return best


@inline
def _byte(code: f32) -> int:
    code = code if code > f32(0) else f32(0)
    return np.int32(code if code < f32(255) else f32(255))  # type: ignore[return-value]


@inline
def _ten_bits(steps: float) -> int:
    steps = np.rint(steps)
    size = abs(steps) if abs(steps) < 511.0 else 511.0
    return np.int32(size + 512.0 if steps < 0 else size)  # type: ignore[return-value]


@kernel
def _quantize(
    position: Array,
    position_stride: int,
    logit: Array,
    logit_stride: int,
    sh_dc: Array,
    colour_stride: int,
    log_scale: Array,
    scale_stride: int,
    rotation: Array,
    rotation_stride: int,
    positions: Array,
    alphas: Array,
    colours: Array,
    scales: Array,
    rotations: Array,
    notes: Array,
) -> None:
    u, tile, words = np.uint64, np.empty(_END, f32), np.empty(3 * _TILE, np.uint32)
    for start in range(0, len(notes), _TILE):
        rows = min(_TILE, len(notes) - start)
        # Several short loops, since one would run out of registers.
        for j in range(rows):
            row = start + j
            prefetch(position, (row + _TILE) * position_stride)
            copy_items(positions, 3 * row, position, row * position_stride, 3)
            for k in range(3):
                tile[u(_POSITION + k * _TILE + j)] = position[u(row * position_stride + k)]
        for j in range(rows):
            tile[u(_LOGIT + j)] = opacity = logit[u((start + j) * logit_stride)]
            alphas[u(start + j)] = alpha_byte(np.float64(opacity))
        for j in range(rows):
            for k in range(3):
                tile[u(_COLOUR + k * _TILE + j)] = sh_dc[u((start + j) * colour_stride + k)]
                tile[u(_SCALE + k * _TILE + j)] = log_scale[u((start + j) * scale_stride + k)]
            for k in range(4):
                tile[u(_ROTATION + k * _TILE + j)] = rotation[u((start + j) * rotation_stride + k)]
        for j in range(_TILE):
            is_valid, colour, scale = abs(tile[_LOGIT + j]) <= f32(np.inf), 0, 0
            odd_colour = odd_scale = False
            for k in range(3):
                shade, size = tile[_COLOUR + k * _TILE + j], tile[_SCALE + k * _TILE + j]
                is_valid &= abs(tile[_POSITION + k * _TILE + j]) < f32(np.inf)
                is_valid &= (abs(shade) < f32(np.inf)) & (size < f32(np.inf))
                odd_colour |= abs(shade) > f32(128 / _COLOUR_GAIN)
                odd_scale |= (size < f32(-10.04)) & (size > f32(-np.inf)) | (size > f32(5.97))
                colour |= _byte(np.rint(shade * f32(_COLOUR_GAIN) + f32(127.5))) << 8 * k
                scale |= _byte(np.rint((size + f32(10)) * f32(16))) << 8 * k
            # In float64, since the squares of a valid float32 quaternion may underflow or overflow.
            w, x = np.float64(tile[_ROTATION + j]), np.float64(tile[_ROTATION + _TILE + j])
            y = np.float64(tile[_ROTATION + 2 * _TILE + j])
            z = np.float64(tile[_ROTATION + 3 * _TILE + j])
            length = np.sqrt(x * x + y * y + z * z + w * w)
            is_valid &= (length > 0) & (length < np.inf)
            largest, top = (1, y) if abs(y) > abs(x) else (0, x)
            largest, top = (2, z) if abs(z) > abs(top) else (largest, top)
            largest, top = (3, w) if abs(w) > abs(top) else (largest, top)
            steps = (-ROTATION_STEPS if top < 0 else ROTATION_STEPS) / length
            a = _ten_bits((y if largest < 1 else x) * steps)
            b = _ten_bits((z if largest < 2 else y) * steps)
            c = _ten_bits((w if largest < 3 else z) * steps)
            note = _ODD_COLOUR * odd_colour | _ODD_SCALE * odd_scale if is_valid else _INVALID
            words[j] = largest << 30 | a << 20 | b << 10 | c
            words[_TILE + j], words[2 * _TILE + j] = colour | note << 24, scale
        copy_items(rotations, 4 * start, words, 0, 4 * rows)
        for j in range(rows):
            copy_items(colours, 3 * (start + j), words, _TILE + j, 3)
            copy_items(scales, 3 * (start + j), words, 2 * _TILE + j, 3)
            notes[u(start + j)] = words[u(_TILE + j)] >> 24


@kernel
def _quantize_harmonics(
    sh_rest: Array, stride: int, coeffs: int, steps: Array, table: Array, notes: Array
) -> None:
    """A row is too short for a vector loop, so several are rounded together."""
    u, width = np.uint64, 3 * coeffs
    values, codes = np.zeros(len(steps), f32), np.empty(len(steps), np.uint8)
    for start in range(0, len(notes), _HARMONIC_ROWS):
        rows, odd = min(_HARMONIC_ROWS, len(notes) - start), 0
        for j in range(rows):
            copy_items(values, j * width, sh_rest, (start + j) * stride, width)
        for k in range(len(steps)):
            value, step = values[k], steps[k]
            odd |= not abs(value) <= f32(_HARMONIC_LIMIT)
            codes[k] = _byte(np.rint(value * (f32(128) / step)) * step + f32(128))
        for j in range(rows):
            for line in range(0, width, 16):
                prefetch(sh_rest, (start + j + _HARMONIC_ROWS) * stride + line)
            for k in range(coeffs):
                for channel in range(3):
                    code = codes[u(j * width + channel * coeffs + k)]
                    table[u((start + j) * width + 3 * k + channel)] = code
        for k in range(rows * width * odd):
            size = abs(values[k])
            if not size <= f32(_HARMONIC_LIMIT):
                note = _ODD_HARMONIC if size < np.inf else _INVALID
                notes[start + k // width] |= note


@kernel
def _fix(values: Array, centres: Array, scale: float, table: Array) -> int:
    """Write each as 24 bits, and count those that do not fit. `centres` repeats along them."""
    u, misfits = np.uint64, 0
    for start in range(0, len(values), len(centres)):
        for at in range(min(len(centres), len(values) - start)):
            fixed, to = np.rint((values[u(start + at)] - centres[at]) * scale), 3 * (start + at)
            fits = abs(fixed) <= LARGEST_FIXED
            misfits += not fits
            word = np.int32(fixed if fits else 0.0)
            table[u(to)], table[u(to + 1)], table[u(to + 2)] = word, word >> 8, word >> 16
    return misfits
