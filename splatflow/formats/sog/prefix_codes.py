"""The Huffman codes of lossless WebP (RFC 9649), and how its stream describes them."""

from collections.abc import Iterable

import numpy as np

from splatflow.core.jit import kernel
from splatflow.formats.huffman import LENGTH_BITS, LENGTH_MASK, fill_code
from splatflow.formats.splat_values import Array

Field = tuple[int, int]
"""A value and its number of bits."""

_LONGEST, _LONGEST_FOR_LENGTHS = 14, 7
"""The format allows 15. With one less, a pixel and the rest of a byte fit in a word."""
LENGTH_ORDER = np.array([17, 18, 0, 1, 2, 3, 4, 5, 16, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15])
# The symbols for runs of unused ones, with the shortest run of each and the bits that add to it.
_SHORT_GAP, _LONG_GAP = (17, 3, 3), (18, 11, 7)


def fit_code(counts: Array, longest: int = _LONGEST) -> Array:
    """Return each symbol's bits in stream order, above a byte that holds their number."""
    code, used = np.zeros(len(counts), np.uint32), counts.nonzero()[0]
    if len(used) == 1 and (used[0] > 255 or longest < _LONGEST):  # No short form can name it.
        used = np.array([int(not used[0]), used[0]])
    if len(used) > 1:
        _huffman(counts, used[counts[used].argsort(kind="stable")], longest, code)
    return code


def field_of(code: Array, symbol: int) -> Field:
    return int(code[symbol]) >> LENGTH_BITS, int(code[symbol]) & LENGTH_MASK


def only_symbol(symbol: int) -> Field:
    """Describe a code of one symbol, which then takes no bits."""
    return 0b101 | symbol << 3, 11


def described(code: Array, counts: Array) -> list[Field]:
    """Describe the code that was fitted to these counts."""
    if not len(used := code.nonzero()[0]):
        return [only_symbol(int(counts.argmax()))]
    symbols, more = (code & LENGTH_MASK).astype(np.intp), np.zeros((2, len(code)), np.intp)
    edges = np.concatenate([[-1], used, [len(code)]])
    for at in (edges[1:] - edges[:-1] > _SHORT_GAP[1]).nonzero()[0].tolist():
        start, stop = int(edges[at]) + 1, int(edges[at + 1])
        while (gap := stop - start) >= _SHORT_GAP[1]:
            symbol, least, width = _LONG_GAP if gap >= _LONG_GAP[1] else _SHORT_GAP
            gap = min(gap, least + (1 << width) - 1)
            symbols[start : start + gap] = -1
            symbols[start], more[:, start] = symbol, (gap - least, width)
            start += gap
    kept = (symbols >= 0).nonzero()[0]
    symbols, (extra, extra_bits) = symbols[kept], more.take(kept, axis=1)
    inner = fit_code(np.bincount(symbols, minlength=len(LENGTH_ORDER)), _LONGEST_FOR_LENGTHS)
    lengths = inner & LENGTH_MASK
    head = [(0, 1), (15, 4), *((length, 3) for length in lengths[LENGTH_ORDER].tolist()), (0, 1)]
    values = inner[symbols] >> LENGTH_BITS | extra << lengths[symbols]
    # A field has up to 14 bits. So it spills into one 16-bit word at most, and sums are exact.
    ends = (bits := lengths[symbols] + extra_bits).cumsum()
    words = np.bincount((ends - bits) >> 4, values << ((ends - bits) & 15)).astype("<u4")
    low, high = (
        int.from_bytes(at.tobytes(), "little") for at in words.view("<u2").reshape(-1, 2).T
    )
    return [joined(head), (low | high << 16, int(ends[-1]))]


def joined(fields: Iterable[Field]) -> Field:
    whole, length = 0, 0
    for value, bits in fields:
        whole, length = whole | value << length, length + bits
    return whole, length


@kernel
def _huffman(counts: Array, rising: Array, limit: int, code: Array) -> None:
    fill_code(counts, rising, limit, code)
