"""PSNR and SSIM over the pixels in which either picture shows something."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from splatflow.formats.splat_values import Array

EQUAL_PSNR = 100.0
"""What equal pictures score, since JSON has no infinity."""

# The window and the constants of Wang et al., 2004.
_RADIUS, _SIGMA, _DARK, _FLAT = 5, 1.5, 0.01**2, 0.03**2
_WINDOW = np.exp(-((np.arange(-_RADIUS, _RADIUS + 1) / _SIGMA) ** 2) / 2)
_WINDOW = (_WINDOW / _WINDOW.sum()).round(7).astype(np.float32)


class Score(NamedTuple):
    """Sums over pixels, so that views can be pooled."""

    pixels: int
    squared_error: float
    similarity: float

    @classmethod
    def of(cls, first: Array, second: Array, shown: Array, with_ssim: bool = True) -> "Score":
        """Score the `shown` pixels of two pictures, each (channel, row, column) from 0 to 1."""
        error = similarity = 0.0
        for a, b in zip(first, second, strict=True):
            error += float(np.square(a - b)[shown].sum(dtype=np.float64))
            if with_ssim:  # It takes longer than drawing does.
                similarity += float(_similarity(a, b)[shown].sum(dtype=np.float64))
        return cls(int(shown.sum()), error / len(first), similarity / len(first))

    @classmethod
    def pooled(cls, scores: Iterable["Score"]) -> "Score":
        return cls(*map(sum, zip(*scores, strict=True)))

    @property
    def psnr(self) -> float:
        if not self.squared_error:
            return EQUAL_PSNR
        return min(10 * math.log10(self.pixels / self.squared_error), EQUAL_PSNR)

    @property
    def ssim(self) -> float:
        return min(self.similarity / self.pixels, 1.0) if self.pixels else 1.0


def _similarity(a: Array, b: Array) -> Array:
    mean_a, mean_b = _blurred(a), _blurred(b)
    product, squares = mean_a * mean_b, mean_a * mean_a + mean_b * mean_b
    covariance, variances = _blurred(a * b) - product, _blurred(a * a + b * b) - squares
    above = (2 * product + _DARK) * (2 * covariance + _FLAT)
    return np.asarray(above / ((squares + _DARK) * (variances + _FLAT)))


def _blurred(values: Array) -> Array:
    (height, width), padded = values.shape, np.pad(values, _RADIUS, "symmetric")
    down = sum(weight * padded[at : at + height] for at, weight in enumerate(_WINDOW))
    down = np.asarray(down)
    return np.asarray(sum(weight * down[:, at : at + width] for at, weight in enumerate(_WINDOW)))
