"""Fit the 256 values that a SOG file's scales, colours or harmonics may take."""

import math

import numpy as np

from splatflow.core.jit import kernel
from splatflow.formats.splat_values import Array

ENTRIES = 256
BINS = 1 << 17
KNEE = 8.0
"""Bins are even well below this magnitude and widen past it, so that no outlier coarsens them."""
_POLISH_ROUNDS = 8
_THRIFTY_GAP = 0.03
"""No values further apart are joined to save bits, so that the worst error does not grow."""
_FIRST_GROUPS = 2048
"""Of more bins than this, those are joined at once that lie within this part of their span."""


def fit_codebook(values: Array, weights: Array) -> tuple[Array, Array]:
    """Return 256 rising float32 entries, and the byte that stands for each value.

    `values` are finite float32 rows, and `weights` say how much an error in each row matters.
    Values that came from a codebook, or from bytes, are kept exactly.
    """
    flat, each = values.ravel(), np.repeat(weights.astype(np.float64), values.shape[1])
    bins = np.minimum((flat / (abs(flat) + KNEE) + 1) * (BINS // 2), BINS - 1).astype(np.intp)
    used = np.flatnonzero(mass := np.bincount(bins, each))
    means = np.bincount(bins, each * flat)[used] / mass[used]
    book, code_of_bin = fit_bins(used, means, mass[used], np.zeros(len(used)))
    return book, code_of_bin[bins].reshape(values.shape)


def fit_bins(used: Array, values: Array, mass: Array, shares: Array) -> tuple[Array, Array]:
    """Return the entries for bins with these rising values and weights, and each bin's byte.

    The least error crowds entries where values are common, which costs the most bits. `shares` are
    in proportion to the bins' counts. Their sum is the price of a bit for every value, over that of
    using up all the entries.
    """
    sums, starts = np.array([mass, mass * values, shares * ENTRIES]), np.arange(len(used))
    if len(used) > _FIRST_GROUPS:
        span = values[-len(used) // 20] - values[len(used) // 20]
        groups = np.floor(values * (_FIRST_GROUPS / span))
        starts = np.append(0, np.flatnonzero(groups[1:] != groups[:-1]) + 1)

    def entries_from(starts: Array) -> Array:
        return np.asarray(np.add.reduceat(sums[1], starts) / np.add.reduceat(mass, starts))

    starts = starts[_merge_neighbours(np.ascontiguousarray(np.add.reduceat(sums, starts, axis=1)))]
    for _ in range(0 if shares.any() else _POLISH_ROUNDS):  # Polishing knows only the error.
        entries = entries_from(starts)
        borders = np.searchsorted(values, (entries[1:] + entries[:-1]) / 2)
        starts = np.unique(np.append(0, borders[borders < len(used)]))
    entries, code_of_bin = entries_from(starts), np.zeros(BINS, np.uint8)
    borders = np.searchsorted(values, (entries[1:] + entries[:-1]) / 2, "right")
    sizes = np.diff(borders, prepend=0, append=len(used))
    code_of_bin[used] = np.repeat(np.arange(len(entries), dtype=np.uint8), sizes)
    return np.pad(entries, (0, ENTRIES - len(entries)), "edge").astype(np.float32), code_of_bin


def _merge_neighbours(sums: Array) -> Array:
    """Join the neighbours that add the least error for what it saves; return each group's start.

    The rows of `sums` are the weights, the weighted values, and the price of a bit for each value.
    """
    count, starts = sums.shape[1], np.arange(sums.shape[1])
    while count > ENTRIES:
        cost, wanted = np.empty(count - 1), (count - ENTRIES + 3) // 4
        _price_borders(sums, cost)
        limit = np.partition(cost, wanted - 1)[wanted - 1]
        count = _join(cost, limit, wanted - int((cost < limit).sum()), starts, sums)
    return starts[:count]


@kernel
def _price_borders(sums: Array, cost: Array) -> None:
    mass, moment, price = sums[0], sums[1], sums[2]
    for at in range(len(cost)):
        a, b = mass[at], mass[at + 1]
        gap = moment[at + 1] / b - moment[at] / a
        # One entry, and about the entropy of the choice between the two.
        saved = 1 + 2 * math.sqrt(price[at] * price[at + 1]) * (gap < _THRIFTY_GAP)
        cost[at] = gap * gap * b * a / ((b + a) * saved)


@kernel
def _join(cost: Array, limit: float, ties: int, starts: Array, sums: Array) -> int:
    """Remove the borders under `limit` and so many at it, but no two in a row. Count the rest."""
    last, joins = 0, False
    for at in range(len(cost)):
        is_tie = (cost[at] == limit) & (ties > 0)
        ties -= is_tie
        joins = ((cost[at] < limit) | is_tie) & (not joins)
        before, start = last, starts[last]
        last += not joins
        for row in range(3):
            sums[row, last] = sums[row, before] * joins + sums[row, at + 1]
        starts[last] = start if joins else starts[at + 1]
    return last + 1
