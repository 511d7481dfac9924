"""Encode the tables of a `.compressed.ply`, in two steps with the sort between them.

Rotation, alpha and harmonics need no chunk bounds, so `prepack` finishes them first, which shrinks
what the sort must move. A record is these 32-bit words:

    0-2 position    3-5 log scale    6-8 sh_dc    9 rotation    10... alpha byte, harmonics bytes
"""

from collections.abc import Iterable
from typing import Any

import numpy as np

from splatflow.core.intrinsics import copy_items, gather_cached_columns, gather_columns, prefetch
from splatflow.core.jit import inline, kernel
from splatflow.formats.ply.compressed import CHUNK_ROWS, MOST_COEFFS, Packed
from splatflow.formats.rounding.alpha import alpha_byte
from splatflow.formats.splat_values import SH_C0, Array, Block, coeffs_of
from splatflow.formats.strided import flat_rows

SCALE_LIMIT = 20.0
SMALLEST_RANGE = 1e-5

_ALPHA_BYTE, _FIXED_WORDS = 40, 11
_TILE, _SLOTS_AHEAD = 256, 24
# Keeps rows of a table from starting on the same lines of the cache.
_STAGGER = 16
_INT_MAX, _INFINITY_BITS = 2**31 - 1, 0x7F800000


def record_words(coeffs: int) -> int:
    return -(-(_ALPHA_BYTE + 1 + 3 * coeffs) // 4)


def prepack(block: Block, rows: Array, records: Array, slots: Array) -> None:
    """Make `records[slots]` from the splats `rows` of a block."""
    names = ("position", "log_scale", "sh_dc", "rotation", "opacity_logit")
    arguments: list[Any] = [part for name in names for part in flat_rows(block[name])]
    coeffs = min(coeffs_of(block), MOST_COEFFS)
    arguments += flat_rows(block["sh_rest"][:, :, :coeffs] if coeffs else block["sh_dc"])
    arguments += [3 * coeffs, rows, records.reshape(-1), records.shape[1], slots]
    _prepack(*arguments)


def encode(records: Array, orders: Iterable[Array], count: int, coeffs: int) -> tuple[Packed, int]:
    """Return the tables for `count` records, and how many of those have no finite position.

    Each of `orders` indexes the next of them: whole chunks, but for the last.
    """
    chunks = np.empty((-(-count // CHUNK_ROWS), 18), np.float32)
    vertices = np.empty((count, 4), np.uint32)
    sh = np.empty((count, 3 * coeffs), np.uint8)
    flat, lost, start = records.reshape(-1), 0, 0
    for order in orders:
        stop = start + len(order)
        bounds = chunks[start // CHUNK_ROWS : -(-stop // CHUNK_ROWS)]
        tables = bounds, vertices[start:stop].ravel(), sh[start:stop].ravel()
        lost += _encode(flat, flat.view(np.uint8), records.shape[1], order, *tables)
        start = stop
    return Packed(chunks, vertices, sh if coeffs else None), lost


@inline
def _ten_bits(part: float) -> int:
    return int(np.int32((part * 0.5**0.5 + 0.5) * 1023 + 0.5))


@inline
def _rotation_word(w: float, x: float, y: float, z: float) -> int:
    length = np.sqrt(w * w + x * x + y * y + z * z)
    largest, top = 0, w
    largest, top = (1, x) if abs(x) > abs(top) else (largest, top)
    largest, top = (2, y) if abs(y) > abs(top) else (largest, top)
    largest, top = (3, z) if abs(z) > abs(top) else (largest, top)
    usable = (length >= 1e-20) & (length < np.inf)
    signed = -length if top < 0 else length
    a = (x if largest < 1 else w) / signed if usable else 0.0
    b = (y if largest < 2 else x) / signed if usable else 0.0
    c = (z if largest < 3 else y) / signed if usable else 0.0
    index = largest if usable else 0
    return index << 30 | _ten_bits(a) << 20 | _ten_bits(b) << 10 | _ten_bits(c)


@inline
def _harmonic_codes(values: Array, wide: Array, codes: Array) -> None:
    f = np.float32
    for k in range(len(values)):
        code = np.floor(values[k] * f(32)) + f(128)
        code = code if code == code else f(128)
        code = code if code > f(0) else f(0)
        wide[k] = np.int32(code if code < f(255) else f(255))
    for k in range(len(values)):
        codes[k] = wide[k]


@kernel
def _prepack(
    position: Array,
    position_stride: int,
    scale: Array,
    scale_stride: int,
    dc: Array,
    dc_stride: int,
    rotation: Array,
    rotation_stride: int,
    logit: Array,
    logit_stride: int,
    harmonics: Array,
    harmonics_stride: int,
    width: int,
    rows: Array,
    records: Array,
    words: int,
    slots: Array,
) -> None:
    # Rotations go through a tile of columns, where their square roots and divisions vectorize.
    quats = np.empty((4, _TILE), np.float32)
    packed = np.empty(_TILE, np.uint32)
    # A row's harmonics are too few for a vector loop, so the span of several rows is done whole.
    span, first, stop = 8 * harmonics_stride, 0, 0
    wide, codes, as_bytes = (
        np.empty(span, np.int32),
        np.empty(span, np.uint8),
        records.view(np.uint8),
    )
    u, last = np.uint64, np.uint64(len(rows) - 1)
    outs = np.empty(_TILE + _SLOTS_AHEAD, np.uint64)
    # One loop for all of a splat's variables would run out of registers.
    for start in range(0, len(rows), _TILE):
        some, places = rows[start : start + _TILE], slots[start : start + len(outs)]
        gather_columns(quats, rotation, rotation_stride, rows[start:], 4)
        for j in range(len(some)):
            w, x = np.float64(quats[0, j]), np.float64(quats[1, j])
            packed[j] = _rotation_word(w, x, np.float64(quats[2, j]), np.float64(quats[3, j]))
        for j in range(len(places)):
            outs[j] = u(places[j]) * u(words)
        for j in range(len(some)):
            prefetch(records, outs[j + _SLOTS_AHEAD])
            prefetch(records, outs[j + _SLOTS_AHEAD] + u(_FIXED_WORDS - 1))
            row, out = u(some[j]), outs[j]
            copy_items(records, out, position, row * u(position_stride), 3)
            copy_items(records, out + u(3), scale, row * u(scale_stride), 3)
            copy_items(records, out + u(6), dc, row * u(dc_stride), 3)
            records[out + u(9)] = packed[j]
        for j in range(len(some)):
            # Or the next tile would wait for its reads.
            prefetch(rotation, u(rows[min(u(start + j + _TILE), last)]) * u(rotation_stride))
            records[outs[j] + u(10)] = alpha_byte(np.float64(logit[u(some[j]) * u(logit_stride)]))
        for j in range(len(some) if width else 0):
            begin, later = int(some[j]) * harmonics_stride, u(rows[min(u(start + j + _TILE), last)])
            for line in range(0, width + 16, 16):
                prefetch(harmonics, later * u(harmonics_stride) + u(line))
            prefetch(records, outs[j + _SLOTS_AHEAD] + u(words // 2))
            prefetch(records, outs[j + _SLOTS_AHEAD] + u(words - 1))
            if begin < first or begin + width > stop:
                first, stop = begin, min(begin + span, len(harmonics))
                _harmonic_codes(harmonics[first:stop], wide, codes)
            copy_items(as_bytes, outs[j] * u(4) + u(_ALPHA_BYTE + 1), codes, begin - first, width)


@inline
def _sortable(bits: np.int32) -> np.int32:
    """Map a float's bits to an integer of the same order, and back: integer minima vectorize."""
    return np.int32(bits ^ ((bits >> 31) & _INT_MAX))


@inline
def _finite_range(bits: Array, size: int) -> tuple[np.float32, np.float32]:
    low, high = np.int32(_INT_MAX), np.int32(-_INT_MAX)
    for j in range(size):
        low, high = min(low, _sortable(bits[j])), max(high, _sortable(bits[j]))
    if low < -_INFINITY_BITS or high >= _INFINITY_BITS:
        low, high = np.int32(_INT_MAX), np.int32(-_INT_MAX)
        for j in range(size):
            if bits[j] & _INT_MAX < _INFINITY_BITS:
                low, high = min(low, _sortable(bits[j])), max(high, _sortable(bits[j]))
    if low > high:
        return np.float32(0), np.float32(0)
    return np.int32(_sortable(low)).view(np.float32), np.int32(_sortable(high)).view(np.float32)


@inline
def _append_field(
    values: Array, size: int, low: float, high: float, bits: int, words: Array
) -> None:
    top = float((1 << bits) - 1)
    span = high - low if high - low >= SMALLEST_RANGE else np.inf
    for j in range(size):
        value = np.float64(values[j])
        fraction = (value - low) / span if value < high else 1.0
        fraction = fraction if (value > low) & (value < np.inf) else 0.0
        words[j] = words[j] << np.uint32(bits) | np.uint32(np.int32(fraction * top + 0.5))


@kernel
def _encode(
    records: Array,
    as_bytes: Array,
    words: int,
    order: Array,
    chunks: Array,
    vertices: Array,
    sh: Array,
) -> int:
    u, limit = np.uint64, np.float32(SCALE_LIMIT)
    bits = np.empty((_FIXED_WORDS, CHUNK_ROWS + _STAGGER), np.int32)
    values = bits.view(np.float32)
    packed = np.empty((3, CHUNK_ROWS), np.uint32)
    lost, sh_bytes = 0, len(sh) // max(1, len(order))
    for chunk in range(len(chunks)):
        start = chunk * CHUNK_ROWS
        size = min(CHUNK_ROWS, len(order) - start)
        rows = order[start : start + size]
        gather_cached_columns(bits, records, words, rows, 8)
        gather_cached_columns(bits[7:], records[7:], words, rows, 4)
        x, y, z, alpha = values[0], values[1], values[2], bits[10]
        for j in range(size):
            # NaN if any is not finite, so that such a splat widens no chunk on any axis.
            poison = (x[j] - x[j]) + (y[j] - y[j]) + (z[j] - z[j])
            x[j], y[j], z[j] = x[j] + poison, y[j] + poison, z[j] + poison
            alpha[j] &= 255 if poison == 0 else 0
            lost += poison != 0
        for k in range(9):
            # The next chunk is fetched a part at a time, while this one's arithmetic goes on.
            for j in range(k * CHUNK_ROWS // 9, (k + 1) * CHUNK_ROWS // 9):
                ahead = u(order[u(min(start + CHUNK_ROWS + j, len(order) - 1))]) * u(words)
                prefetch(records, ahead)
                prefetch(records, ahead + u(words // 2))
                prefetch(records, ahead + u(words - 1))
            group, axis = k // 3, k % 3
            column = values[k]
            if group == 1:
                for j in range(size):
                    value = column[j]
                    column[j] = -limit if value < -limit else limit if value > limit else value
            if group == 2:
                for j in range(size):
                    column[j] = 0.5 + SH_C0 * column[j]
            low, high = _finite_range(bits[k], size)
            chunks[chunk, 6 * group + axis], chunks[chunk, 6 * group + 3 + axis] = low, high
            width = 8 if group == 2 else 10 if axis == 1 else 11
            _append_field(column, size, np.float64(low), np.float64(high), width, packed[group])
        out = vertices[4 * start : 4 * (start + size)]
        for j in range(size):
            out[4 * j], out[4 * j + 1], out[4 * j + 2] = packed[0, j], bits[9, j], packed[1, j]
            out[4 * j + 3] = packed[2, j] << 8 | alpha[j]
        for j in range(size if sh_bytes else 0):
            at = u(rows[j]) * u(4 * words) + u(_ALPHA_BYTE + 1)
            copy_items(sh, (start + j) * sh_bytes, as_bytes, at, sh_bytes)
    return lost
