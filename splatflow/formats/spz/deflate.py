"""Deflate pieces of a table so that they join into one stream (RFC 1951).

Most of SPZ's tables are noise, where a search for repeats is slow and finds only harmful ones. zlib
can skip the search, but then still takes ten times as long as these kernels.
"""

import zlib
from typing import Any

import numpy as np

from splatflow.core.intrinsics import store_word
from splatflow.core.jit import inline, kernel
from splatflow.core.sizes import ceil_div
from splatflow.formats.huffman import LENGTH_BITS, LENGTH_MASK, fill_code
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
_FEW_BYTES, _WORTHWHILE_RUNS = 2048, 0.02
_SYMBOL_BITS = 9


def deflated(raw: memoryview) -> bytes | memoryview:
    """Compress a piece so that it ends on a byte, and any other can follow in the same stream."""
    if len(raw) < 2 * _PROBES * _WINDOW or _has_repeats(raw):
        return _by_zlib(raw, zlib.Z_DEFAULT_STRATEGY)
    return _by_codes(raw, 1.0)


def deflated_quickly(raw: memoryview) -> bytes | memoryview:
    """The same for one of many short tables, in which the only repeats looked for are runs."""
    packed = _by_codes(raw, _WORTHWHILE_RUNS) if len(raw) >= _FEW_BYTES else None
    return packed or _by_zlib(raw, zlib.Z_RLE)


def _by_codes(raw: memoryview, most_runs: float) -> memoryview:
    """Return nothing if more than that share of the bytes lie in runs."""
    data = np.frombuffer(raw.toreadonly(), np.uint8)
    room = len(data) * _LONGEST // 8 + _MOST_OVERHEAD * ceil_div(len(data), _BLOCK)
    packed, words = np.empty(room, np.uint8), data[: len(data) // 8 * 8].view(np.int64)
    return packed[: _deflate(data, words, most_runs, packed)].data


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


@inline
def _count(data: Array, start: int, stop: int, tallies: Array, counts: Array) -> None:
    # Four tallies, or a run of one byte would wait for each addition in turn.
    u = np.uint64
    for at in range(start, stop - 3, 4):
        for lane in range(4):
            tallies[u(256 * lane + data[u(at + lane)])] += np.uint32(1)
    for at in range(stop - stop % 4, stop):
        tallies[data[at]] += np.uint32(1)
    for at in range(256):
        counts[at] = tallies[at] + tallies[256 + at] + tallies[512 + at] + tallies[768 + at]
        tallies[at] = tallies[256 + at] = tallies[512 + at] = tallies[768 + at] = 0
    counts[_END_OF_BLOCK] = 1


@inline
def _rank(counts: Array, keys: Array, rising: Array) -> int:
    """List the symbols that occur, from the rarest, and count them."""
    used = 0
    for symbol in range(len(counts)):
        keys[used] = counts[symbol] << _SYMBOL_BITS | symbol
        used += counts[symbol] > 0
    for at in range(used):
        below = 0
        for other in range(used):
            below += keys[other] < keys[at]
        rising[below] = keys[at] & (1 << _SYMBOL_BITS) - 1
    return used


@inline
def _put(packed: Array, end: Any, held: Any, value: Any, bits: Any) -> tuple[Any, Any]:
    """Write up to 56 bits from bit `end` on. `held` is the last byte's, until that is full."""
    held |= value << (end & 7)
    store_word(packed, end >> 3, np.uint64(held))
    return end + bits, held >> ((end & 7) + bits & ~7)


@kernel
def _deflate(data: Array, words: Array, most_runs: float, packed: Array) -> int:
    """One call does it all, since threads queue for the GIL after each. Return the length."""
    u, i, runs = np.uint64, np.int64, 0
    for at in range(len(words) * (most_runs < 1)):
        runs += (words[at] ^ words[at] >> 8) << 8 == 0
    if 8 * runs > most_runs * len(data):
        return 0
    tallies, code = np.zeros(4 * 256, np.uint32), np.empty(_SYMBOLS + 2, np.uint32)
    counts, keys, rising = np.empty(_SYMBOLS, i), np.empty(_SYMBOLS, i), np.empty(_SYMBOLS, i)
    end = held = i(0)  # Each literal would have a helper compiled again.
    for start in range(0, len(data), _BLOCK):
        stop = min(start + _BLOCK, len(data))
        _count(data, start, stop, tallies, counts)
        for symbol in range(len(code)):
            code[symbol] = 0
        fill_code(counts, rising[: _rank(counts, keys, rising)], _LONGEST, code)
        end, held = _put(packed, end, held, i(_BLOCK_HEAD), i(17 + 3 * 3))
        end, held = _put(packed, end, held, i(_LENGTH_CODES), i(16 * 3))
        for symbol in range(len(code)):
            length = i(code[symbol]) & LENGTH_MASK if symbol < _SYMBOLS else 1
            end, held = _put(packed, end, held, i(_REVERSED[length]), i(4))
        for at in range(start, stop - 3, 4):
            value = bits = 0
            for lane in range(4):
                entry = int(i(code[data[u(at + lane)]]))
                value, bits = value | (entry >> LENGTH_BITS) << bits, bits + (entry & LENGTH_MASK)
            end, held = _put(packed, end, held, value, bits)
        for at in range(stop - stop % 4, stop + 1):
            entry = int(i(code[data[at] if at < stop else _END_OF_BLOCK]))
            end, held = _put(packed, end, held, entry >> LENGTH_BITS, entry & LENGTH_MASK)
    # An empty stored block ends on a byte.
    end, held = _put(packed, end, held, i(0), 3 + (-(end + 3) & 7))
    return int(_put(packed, end, held, i(0xFFFF0000), i(32))[0] >> 3)
