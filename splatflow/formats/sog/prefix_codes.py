"""The Huffman codes of lossless WebP (RFC 9649), and how its stream describes them."""

from collections.abc import Iterable

import numpy as np

from splatflow.core.jit import kernel
from splatflow.formats.splat_values import Array

Field = tuple[int, int]
"""A value and its number of bits."""

_LONGEST, _LONGEST_FOR_LENGTHS = 15, 7
_LENGTH_ORDER = 17, 18, 0, 1, 2, 3, 4, 5, 16, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15
# The symbols for runs of unused ones: the shortest run, and the bits that add to it.
_GAPS = (18, 11, 7), (17, 3, 3)


def fit_code(counts: Array, longest: int = _LONGEST) -> Array:
    """Return each symbol's bits in stream order, with their number in the upper half of a word."""
    code, used = np.zeros(len(counts), np.uint32), np.flatnonzero(counts)
    if len(used) == 1 and (used[0] > 255 or longest < _LONGEST):  # No short form can name it.
        used = np.array([int(not used[0]), used[0]])
    if len(used) > 1:
        _huffman(counts, used[np.argsort(counts[used], kind="stable")], longest, code)
    return code


def field_of(code: Array, symbol: int) -> Field:
    return int(code[symbol]) & 0xFFFF, int(code[symbol]) >> 16


def only_symbol(symbol: int) -> Field:
    """Describe a code of one symbol, which then takes no bits."""
    return 0b101 | symbol << 3, 11


def described(code: Array, counts: Array) -> list[Field]:
    """Describe the code that was fitted to these counts."""
    if not len(used := np.flatnonzero(code)):
        return [only_symbol(int(counts.argmax()))]
    entries: list[tuple[int, Field]] = []
    gaps = np.diff(used, prepend=-1, append=len(code)) - 1
    for gap, length in zip(gaps.tolist(), [*(code[used] >> 16).tolist(), 0], strict=True):
        for symbol, least, bits in _GAPS:
            while gap >= least:
                more = min(gap - least, (1 << bits) - 1)
                entries.append((symbol, (more, bits)))
                gap -= least + more
        entries += [(0, (0, 0))] * gap + [(length, (0, 0))] * (length > 0)
    tally = np.bincount([symbol for symbol, _ in entries], minlength=len(_LENGTH_ORDER))
    inner = fit_code(tally, _LONGEST_FOR_LENGTHS)
    fields = [field_of(inner, symbol) for symbol in range(len(inner))]
    head = [(0, 1), (15, 4), *((fields[symbol][1], 3) for symbol in _LENGTH_ORDER), (0, 1)]
    return [joined([*head, *(at for symbol, more in entries for at in (fields[symbol], more))])]


def joined(fields: Iterable[Field]) -> Field:
    whole, length = 0, 0
    for value, bits in fields:
        whole, length = whole | value << length, length + bits
    return whole, length


@kernel
def _huffman(counts: Array, rising: Array, limit: int, code: Array) -> None:
    """Fill in the canonical code of the symbols in `rising`."""
    leaves, least, longest = len(rising), 1, limit + 1
    weight, depth = np.empty(2 * leaves - 1, np.int64), np.empty(2 * leaves - 1, np.int64)
    while longest > limit:
        for leaf in range(leaves):
            weight[leaf] = max(counts[rising[leaf]], least)
        # Leaves and inner nodes both come in rising order. `depth` first holds each one's parent.
        leaf, inner = 0, leaves
        for node in range(leaves, len(weight)):
            weight[node] = 0
            for _ in range(2):
                if leaf < leaves and (inner == node or weight[leaf] <= weight[inner]):
                    child, leaf = leaf, leaf + 1
                else:
                    child, inner = inner, inner + 1
                weight[node] += weight[child]
                depth[child] = node
        depth[-1], longest, least = 0, 0, 2 * least
        for node in range(len(depth) - 2, -1, -1):
            depth[node] = depth[depth[node]] + 1
            longest = max(longest, depth[node])
    for leaf in range(leaves):
        code[rising[leaf]] = depth[leaf] << 16
    number = 0
    for length in range(1, longest + 1):
        for symbol in range(len(code)):
            if code[symbol] >> 16 == length:
                for bit in range(length):
                    code[symbol] |= (number >> bit & 1) << (length - 1 - bit)
                number += 1
        number *= 2
