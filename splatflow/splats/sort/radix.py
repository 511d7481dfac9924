"""A stable sort of 64-bit keys, for buckets that fit in cache.

numpy's stable sort of such keys is a merge sort, and its vectorized one is not stable. Here an item
holds the leading 32 bits in which keys differ, and an index, and three passes of a radix sort order
those. Keys that still tie are few, and are sorted the same way by the bits that are left.
"""

import numpy as np

from splatflow.core.jit import inline, kernel
from splatflow.formats.splat_values import Array
from splatflow.formats.strided import counting

_DIGIT_BITS, _DIGITS = 11, 3
_DIGIT_VALUES = 2**_DIGIT_BITS
_LOW_HALF = 2**32 - 1
# Shorter runs are sorted by insertion.
_SHORTEST_RADIX = 48


def stable_argsort(keys: Array) -> Array:
    """Return `argsort(keys, kind="stable")`, for fewer than 2^32 unsigned keys."""
    order = np.empty(len(keys), np.uint32)
    sort_by(keys, counting(len(keys)), order)
    return order


@kernel
def sort_by(keys: Array, values: Array, order: Array) -> None:
    """Fill `order` with the uint32 `values`, in the stable order of their keys."""
    u = np.uint64
    items = np.empty((2, len(keys)), np.uint64)
    counts = np.empty((_DIGITS, _DIGIT_VALUES), np.uint32)
    pending = np.empty((len(keys) // _SHORTEST_RADIX + 1, 2), np.int64)
    for j in range(len(order)):
        order[j] = j
    pending[0, 0], pending[0, 1], depth = 0, len(order), 1
    while depth:
        depth -= 1
        start, stop = pending[depth, 0], pending[depth, 1]
        rows, ranked = order[start:stop], items[1, start:stop]
        is_exact = _sort_leading_bits(keys, rows, items[0, start:stop], ranked, counts)
        first = int(np.int64(0))  # A literal would have `_insert_each` compiled twice.
        for j in range(1, 0 if is_exact else len(rows) + 1):
            if j == len(rows) or (ranked[j] ^ ranked[j - 1]) > u(_LOW_HALF):
                if j - first >= _SHORTEST_RADIX:
                    pending[depth, 0], pending[depth, 1] = start + first, start + j
                    depth += 1
                elif j - first > 1:
                    _insert_each(keys, rows, first, j)
                first = j
    for j in range(len(order)):
        order[j] = values[order[j]]


@inline
def _sort_leading_bits(keys: Array, rows: Array, even: Array, odd: Array, counts: Array) -> bool:
    """Order `rows`, and leave their items in `odd`. Return whether no bit was left out."""
    u, mask = np.uint64, np.uint64(_DIGIT_VALUES - 1)
    low, high = ~u(0), u(0)
    for j in range(len(rows)):
        key = keys[rows[j]]
        low, high = min(low, key), max(high, key)
    dropped = u(0)
    while (high - low) >> dropped > u(_LOW_HALF):
        dropped += u(1)
    for digit in range(_DIGITS):
        for value in range(_DIGIT_VALUES):
            counts[digit, value] = 0
    for j in range(len(rows)):
        leading = (keys[rows[j]] - low) >> dropped
        even[j] = leading << u(32) | u(rows[j])
        for digit in range(_DIGITS):
            counts[digit, leading >> u(digit * _DIGIT_BITS) & mask] += 1
    for digit in range(_DIGITS):
        source, target = (odd, even) if digit % 2 else (even, odd)
        places, total, shift = counts[digit], 0, u(32 + digit * _DIGIT_BITS)
        for value in range(len(places)):
            places[value], total = total, total + places[value]
        for j in range(len(source)):
            bin_ = source[j] >> shift & mask
            target[places[bin_]] = source[j]
            places[bin_] += 1
    for j in range(len(rows)):
        rows[j] = odd[j] & u(_LOW_HALF)
    return bool(dropped == 0)


@inline
def _insert_each(keys: Array, rows: Array, start: int, stop: int) -> None:
    for j in range(start + 1, stop):
        row, at = rows[j], j
        while at > start and keys[rows[at - 1]] > keys[row]:
            rows[at] = rows[at - 1]
            at -= 1
        rows[at] = row
