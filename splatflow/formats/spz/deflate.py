"""Deflate pieces of a table so that they join into one stream (RFC 1951).

Most of SPZ's tables are noise, where a search for repeats is slow and finds only harmful ones. zlib
can skip the search, but then still takes ten times as long as these kernels.
"""

import zlib

import numpy as np

from splatflow.core.intrinsics import copy_items
from splatflow.core.jit import inline, kernel
from splatflow.core.sizes import ceil_div
from splatflow.formats.sog.prefix_codes import LENGTH_BITS, LENGTH_MASK, fit_code
from splatflow.formats.splat_values import Array

_BLOCK, _WINDOW = 1 << 16, 1 << 15
_PROBES, _PROBE_BYTES, _WORTHWHILE_SAVING = 4, 8192, 0.015
_END_OF_BLOCK, _SYMBOLS = 256, 257
_LONGEST = 14
"""Four codes then fit in a word, beside what is left of a byte."""
# A block with its own codes: 257 symbols, two unused distances, and 19 codes for their lengths.
_BLOCK_HEAD = 0b10 << 1 | 1 << 8 | 15 << 13
# The three of those 19 that stand for runs are unused, and each of the rest has four bits.
_LENGTH_CODES = sum(4 << 3 * at for at in range(16))
_REVERSED = np.array([int(f"{length:04b}"[::-1], 2) for length in range(16)], np.uint8)
_MOST_OVERHEAD = 160
_FEW_BYTES, _WORTHWHILE_RUNS, _EACH_BYTE = 2048, 0.02, np.uint64(0x0101010101010101)


def deflated(raw: memoryview) -> bytes | memoryview:
    """Compress a piece so that it ends on a byte, and any other can follow in the same stream."""
    if len(raw) < 2 * _PROBES * _WINDOW or _has_repeats(raw):
        return _by_zlib(raw, zlib.Z_DEFAULT_STRATEGY)
    return _by_codes(np.frombuffer(raw.toreadonly(), np.uint8))


def deflated_quickly(raw: memoryview) -> bytes | memoryview:
    """The same for one of many short tables, in which the only repeats looked for are runs."""
    data = np.frombuffer(raw.toreadonly(), np.uint8)
    if len(data) < _FEW_BYTES or _bytes_in_runs(data) > _WORTHWHILE_RUNS * len(data):
        return _by_zlib(raw, zlib.Z_RLE)
    return _by_codes(data)


def _bytes_in_runs(data: Array) -> int:
    """Count by words of eight equal bytes."""
    words = data[: len(data) // 8 * 8].view(np.uint64)
    return 8 * int(np.count_nonzero(words == (words & np.uint64(255)) * _EACH_BYTE))


def _by_codes(data: Array) -> memoryview:
    counts = np.zeros((ceil_div(len(data), _BLOCK), _SYMBOLS), np.int64)
    _count(data, counts)
    codes = np.array([fit_code(each, _LONGEST) for each in counts])
    bits = int((counts * (codes & LENGTH_MASK)).sum())
    packed = np.empty(bits // 8 + _MOST_OVERHEAD * len(counts), np.uint8)
    return packed[: _write_blocks(data, codes, packed)].data


def _by_zlib(raw: memoryview, strategy: int, before: bytes | memoryview = b"") -> bytes:
    packer = zlib.compressobj(5, zlib.DEFLATED, -zlib.MAX_WBITS, 9, strategy, before)
    return packer.compress(raw) + packer.flush(zlib.Z_SYNC_FLUSH)


def _has_repeats(raw: memoryview) -> bool:
    searched = plain = 0
    for probe in range(_PROBES):
        start = (2 * probe + 1) * len(raw) // (2 * _PROBES)
        sample = raw[start : start + _PROBE_BYTES]
        searched += len(_by_zlib(sample, zlib.Z_DEFAULT_STRATEGY, raw[start - _WINDOW : start]))
        plain += len(_by_zlib(sample, zlib.Z_HUFFMAN_ONLY))
    return searched < (1 - _WORTHWHILE_SAVING) * plain


@kernel
def _count(data: Array, counts: Array) -> None:
    # Four tallies, or a run of one byte would wait for each addition in turn.
    u, tallies = np.uint64, np.zeros(4 * 256, np.uint32)
    for block in range(len(counts)):
        start, stop = block * _BLOCK, min((block + 1) * _BLOCK, len(data))
        for at in range(start, stop - 3, 4):
            for lane in range(4):
                tallies[u(256 * lane + data[u(at + lane)])] += np.uint32(1)
        for at in range(stop - stop % 4, stop):
            tallies[data[at]] += np.uint32(1)
        for at in range(len(tallies)):
            counts[block, at & 255] += tallies[at]
            tallies[at] = 0
        counts[block, _END_OF_BLOCK] = 1


@inline
def _put(word: Array, as_bytes: Array, packed: Array, end: int, value: int, bits: int) -> int:
    """Write up to 56 bits from bit `end` on. `word` keeps the last byte's, until that is full."""
    held = word[0] | np.int64(value) << (end & 7)
    word[0] = held
    copy_items(packed, end >> 3, as_bytes, 0, 8)
    word[0] = held >> ((end & 7) + bits & ~7)
    return end + bits


@kernel
def _write_blocks(data: Array, codes: Array, packed: Array) -> int:
    u, word, end = np.uint64, np.zeros(1, np.int64), 0
    as_bytes = word.view(np.uint8)
    for block in range(len(codes)):
        code, start, stop = codes[block], block * _BLOCK, min((block + 1) * _BLOCK, len(data))
        end = _put(word, as_bytes, packed, end, _BLOCK_HEAD, 17 + 3 * 3)
        end = _put(word, as_bytes, packed, end, _LENGTH_CODES, 16 * 3)
        for symbol in range(_SYMBOLS + 2):
            length = np.int64(code[symbol]) & LENGTH_MASK if symbol < _SYMBOLS else 1
            end = _put(word, as_bytes, packed, end, _REVERSED[length], 4)
        for at in range(start, stop - 3, 4):
            value = bits = 0
            for lane in range(4):
                entry = int(np.int64(code[data[u(at + lane)]]))
                value, bits = value | (entry >> LENGTH_BITS) << bits, bits + (entry & LENGTH_MASK)
            end = _put(word, as_bytes, packed, end, value, bits)
        for at in range(stop - stop % 4, stop + 1):
            entry = int(np.int64(code[data[at] if at < stop else _END_OF_BLOCK]))
            end = _put(word, as_bytes, packed, end, entry >> LENGTH_BITS, entry & LENGTH_MASK)
    # An empty stored block ends on a byte.
    end = _put(word, as_bytes, packed, end, 0, 3 + (-(end + 3) & 7))
    return _put(word, as_bytes, packed, end, 0xFFFF0000, 32) >> 3
