"""Fit the 256 values that a SOG file's scales, colours or harmonics may take."""

import math

import numpy as np

from splatflow.core.jit import inline, kernel
from splatflow.formats.splat_values import Array

ENTRIES = 256
_BINS = 1 << 17
_KNEE = 8.0
"""Bins are even well below this magnitude and widen past it, so that no outlier coarsens them."""
_POLISH_ROUNDS = 8
_THRIFTY_GAP = 0.03
"""No values further apart are joined to save bits, so that the worst error does not grow."""
_TILE = 512
# A pixel's blur hides an axis as it gets shorter than the longest.
_FADING, _THINNEST = 0.3, 0.15


def fit_codebook(
    values: Array, weights: Array, are_scales: bool = False, thrift: float = 0
) -> tuple[Array, Array]:
    """Return 256 rising float32 entries, and the byte that stands for each value.

    `values` are finite float32 rows, and `weights` say how much an error in each row matters.
    Of three log scales, the smaller matter less. Values that came from a codebook, or from bytes,
    are kept exactly.

    The least error crowds entries where values are common, which costs the most bits. `thrift` is
    the price of a bit for every value, over that of using up all the entries.
    """
    sums = np.zeros((_BINS, 3))
    _fill_bins(values, weights, are_scales, sums)
    used = np.flatnonzero(sums[:, 0] != 0)
    mass, moment, counts = sums.take(used, axis=0).T.copy()
    prices = counts * (thrift * ENTRIES / values.size)
    starts, means = _merge_neighbours(np.array([mass, moment, prices])), moment / mass
    for _ in range(0 if thrift else _POLISH_ROUNDS):  # Polishing knows only the error.
        entries = np.add.reduceat(moment, starts) / np.add.reduceat(mass, starts)
        borders = np.searchsorted(means, (entries[1:] + entries[:-1]) / 2)
        starts = np.unique(np.append(0, borders[borders < len(used)]))
    entries = np.add.reduceat(moment, starts) / np.add.reduceat(mass, starts)
    code_of_bin = np.zeros(_BINS, np.uint8)
    code_of_bin[used] = np.searchsorted((entries[1:] + entries[:-1]) / 2, means)
    codes = np.empty(values.shape, np.uint8)
    _look_up(values.ravel(), code_of_bin, codes.ravel())
    return np.pad(entries, (0, ENTRIES - len(entries)), "edge").astype(np.float32), codes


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


@inline
def _find_bins(values: Array, bins: Array) -> None:
    """In a loop of its own, where the divisions vectorize."""
    for at in range(len(values)):
        share = values[at] / (abs(values[at]) + _KNEE) + 1.0
        bins[at] = min(np.int32(share * (_BINS // 2)), _BINS - 1)


@kernel
def _fill_bins(values: Array, weights: Array, are_scales: bool, sums: Array) -> None:
    u, width = np.uint64, values.shape[1]
    bins = np.empty(_TILE * width, np.uint32)
    for start in range(0, len(values), _TILE):
        some = values[start : start + _TILE].ravel()
        _find_bins(some, bins)
        for row in range(len(some) // width):
            first, whole = np.uint64(row * width), np.float64(weights[start + row])
            top = max(some[first], some[first + u(1)], some[first + u(2)]) if are_scales else 0.0
            for at in range(first, first + u(width)):
                weight = whole
                if are_scales:
                    weight *= max(1 - _FADING * (top - some[at]), _THINNEST) ** 3
                sums[bins[at], 0] += weight
                sums[bins[at], 1] += weight * some[at]
                sums[bins[at], 2] += 1


@kernel
def _look_up(values: Array, code_of_bin: Array, codes: Array) -> None:
    bins = np.empty(_TILE, np.uint32)
    for start in range(0, len(values), _TILE):
        found = codes[start : start + _TILE]
        _find_bins(values[start : start + _TILE], bins)
        for at in range(len(found)):
            found[at] = code_of_bin[bins[at]]
