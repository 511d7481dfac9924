"""Fit the 256 values that a SOG file's scales, colours or harmonics may take."""

import numpy as np

from splatflow.core.jit import inline, kernel
from splatflow.formats.splat_values import Array

ENTRIES = 256
_BINS = 1 << 17
_KNEE = 8.0
"""Bins are even well below this magnitude and widen past it, so that no outlier coarsens them."""
_POLISH_ROUNDS = 8


def fit_codebook(values: Array, weights: Array) -> tuple[Array, Array]:
    """Return 256 rising float32 entries, and the byte that stands for each value.

    `values` are finite float32 rows, and `weights` say how much an error in each row matters.
    Values that came from a codebook, or from bytes, are kept exactly.
    """
    mass, moment = np.zeros(_BINS), np.zeros(_BINS)
    _fill_bins(values, weights, mass, moment)
    used = np.flatnonzero(mass)
    mass, moment = mass[used], moment[used]
    starts = _merge_neighbours(mass, moment)
    for _ in range(_POLISH_ROUNDS):
        entries = np.add.reduceat(moment, starts) / np.add.reduceat(mass, starts)
        borders = np.searchsorted(moment / mass, (entries[1:] + entries[:-1]) / 2)
        starts = np.unique(np.append(0, borders[borders < len(used)]))
    entries = np.add.reduceat(moment, starts) / np.add.reduceat(mass, starts)
    code_of_bin = np.zeros(_BINS, np.uint8)
    code_of_bin[used] = np.searchsorted((entries[1:] + entries[:-1]) / 2, moment / mass)
    codes = np.empty(values.shape, np.uint8)
    _look_up(values, code_of_bin, codes)
    return np.pad(entries, (0, ENTRIES - len(entries)), "edge").astype(np.float32), codes


def _merge_neighbours(mass: Array, moment: Array) -> Array:
    """Join the neighbours that add the least squared error; return each group's first bin."""
    starts = np.arange(len(mass))
    while (excess := len(starts) - ENTRIES) > 0:
        cost = np.diff(moment / mass) ** 2 * mass[1:] * mass[:-1] / (mass[1:] + mass[:-1])
        cheap = np.zeros(len(cost), bool)
        cheap[np.argsort(cost, kind="stable")[: (excess + 3) // 4]] = True
        # Every other one of a row of cheap borders, so that no group is in two merges.
        index = np.arange(len(cost))
        last_dear = np.maximum.accumulate(np.where(cheap, -1, index))
        kept = np.flatnonzero(np.append(True, (index - last_dear) % 2 == 0))
        starts = starts[kept]
        mass, moment = np.add.reduceat(mass, kept), np.add.reduceat(moment, kept)
    return starts


@inline
def _bin_of(value: float) -> int:
    return min(int((value / (abs(value) + _KNEE) + 1.0) * (_BINS // 2)), _BINS - 1)


@kernel
def _fill_bins(values: Array, weights: Array, mass: Array, moment: Array) -> None:
    for row in range(values.shape[0]):
        weight = np.float64(weights[row])
        for column in range(values.shape[1]):
            index = _bin_of(values[row, column])
            mass[index] += weight
            moment[index] += weight * values[row, column]


@kernel
def _look_up(values: Array, code_of_bin: Array, codes: Array) -> None:
    for row in range(values.shape[0]):
        for column in range(values.shape[1]):
            codes[row, column] = code_of_bin[_bin_of(values[row, column])]
