"""Fit the 256 values that a SOG file's scales, colours or harmonics may take."""

import numpy as np

from splatflow.core.jit import inline, kernel
from splatflow.formats.splat_values import Array

ENTRIES = 256
_BINS = 1 << 17
_KNEE = 8.0
"""Bins are even well below this magnitude and widen past it, so that no outlier coarsens them."""
_POLISH_ROUNDS = 8
_TILE = 512
# A pixel's blur hides an axis as it gets shorter than the longest.
_FADING, _THINNEST = 0.3, 0.15


def fit_codebook(values: Array, weights: Array, are_scales: bool = False) -> tuple[Array, Array]:
    """Return 256 rising float32 entries, and the byte that stands for each value.

    `values` are finite float32 rows, and `weights` say how much an error in each row matters.
    Of three log scales, the smaller matter less. Values that came from a codebook, or from bytes,
    are kept exactly.
    """
    sums = np.zeros((_BINS, 2))
    _fill_bins(values, weights, are_scales, sums)
    used = np.flatnonzero(sums[:, 0] != 0)
    mass, moment = sums.take(used, axis=0).T.copy()
    starts, means = _merge_neighbours(mass, moment), moment / mass
    for _ in range(_POLISH_ROUNDS):
        entries = np.add.reduceat(moment, starts) / np.add.reduceat(mass, starts)
        borders = np.searchsorted(means, (entries[1:] + entries[:-1]) / 2)
        starts = np.unique(np.append(0, borders[borders < len(used)]))
    entries = np.add.reduceat(moment, starts) / np.add.reduceat(mass, starts)
    code_of_bin = np.zeros(_BINS, np.uint8)
    code_of_bin[used] = np.searchsorted((entries[1:] + entries[:-1]) / 2, means)
    codes = np.empty(values.shape, np.uint8)
    _look_up(values.ravel(), code_of_bin, codes.ravel())
    return np.pad(entries, (0, ENTRIES - len(entries)), "edge").astype(np.float32), codes


def _merge_neighbours(mass: Array, moment: Array) -> Array:
    """Join the neighbours that add the least squared error; return each group's first bin."""
    count, starts, mass, moment = len(mass), np.arange(len(mass)), mass.copy(), moment.copy()
    while count > ENTRIES:
        cost, wanted = np.empty(count - 1), (count - ENTRIES + 3) // 4
        _price_borders(mass, moment, cost)
        limit = np.partition(cost, wanted - 1)[wanted - 1]
        count = _join(cost, limit, wanted - int((cost < limit).sum()), starts, mass, moment)
    return starts[:count]


@kernel
def _price_borders(mass: Array, moment: Array, cost: Array) -> None:
    for at in range(len(cost)):
        a, b = mass[at], mass[at + 1]
        cost[at] = (moment[at + 1] / b - moment[at] / a) ** 2 * b * a / (b + a)


@kernel
def _join(cost: Array, limit: float, ties: int, starts: Array, mass: Array, moment: Array) -> int:
    """Remove the borders under `limit` and so many at it, but no two in a row. Count the rest."""
    last, joins = 0, False
    for at in range(len(cost)):
        is_tie = (cost[at] == limit) & (ties > 0)
        ties -= is_tie
        joins = ((cost[at] < limit) | is_tie) & (not joins)
        weight, total, start = mass[last] * joins, moment[last] * joins, starts[last]
        last += not joins
        mass[last], moment[last] = weight + mass[at + 1], total + moment[at + 1]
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


@kernel
def _look_up(values: Array, code_of_bin: Array, codes: Array) -> None:
    bins = np.empty(_TILE, np.uint32)
    for start in range(0, len(values), _TILE):
        found = codes[start : start + _TILE]
        _find_bins(values[start : start + _TILE], bins)
        for at in range(len(found)):
            found[at] = code_of_bin[bins[at]]
