"""Runs of splats whose values are rounded to the same multiples of a format's codes."""

from typing import NamedTuple

import numpy as np

from splatflow.formats.splat_values import Array

STRIDES = np.array([1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64])
POWERS = 1 << np.arange(13)
"""For codes of several bytes, where any other stride would fill the low byte with noise."""


class Bands(NamedTuple):
    splats: int
    length: int

    @property
    def edges(self) -> Array:
        return np.append(np.arange(0, self.splats, self.length), self.splats)

    def strides(self, steps: Array, choices: Array = STRIDES) -> Array:
        """Return each band's stride: that with the error of its splats' `steps`, in codes."""
        edges = self.edges
        usual = np.add.reduceat(1 / np.square(steps, dtype=float), edges[:-1]) / np.diff(edges)
        return np.asarray(choices[np.searchsorted(choices[1:] * choices[:-1], 1 / usual)])

    def spread(self, strides: Array) -> Array:
        """Return a float32 for each splat, from a value for each band."""
        return np.repeat(strides.astype(np.float32), np.diff(self.edges))


def rounded(values: Array, stride: Array, least: float, most: float) -> Array:
    """Return the nearest multiples of the stride within these limits."""
    steps = np.rint(values / stride).clip(np.ceil(least / stride), np.floor(most / stride))
    return np.asarray(steps * stride)
