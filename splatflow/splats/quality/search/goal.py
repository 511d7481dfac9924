"""What a search chooses among, and what it aims for."""

from typing import NamedTuple, Protocol

import numpy as np

from splatflow.formats.splat_values import Array
from splatflow.splats.quality.metrics import EQUAL_PSNR

_OUT_OF_REACH = 1000


class Setting(NamedTuple):
    degree: int
    splats: int
    coarseness: float = 0
    refit: bool = False


class Judged(NamedTuple):
    error: float
    """The mean squared error of its pictures."""
    degree: int
    """That of the harmonics which the file holds."""
    is_encoded: bool
    """Whether the error includes the format's own."""


class Measures(Protocol):
    """Each is worked out once, however often it is asked for."""

    def planned_size(self, degree: int, splats: int) -> float:
        """Exact for a format whose rows have one width, and otherwise a first guess."""

    def size(self, setting: Setting) -> int: ...

    def judged(self, setting: Setting) -> Judged: ...

    def merging_error(self, setting: Setting) -> float:
        """The error before any encoding."""


class Goal(NamedTuple):
    """With a `psnr`, the smallest file that reaches it. Else the best of at most `size` bytes."""

    size: int
    psnr: float | None

    def excess(self, size: Array | float, error: Array | float) -> Array:
        """Return how far a file is past the goal, in dB or as a share. It rises with the size."""
        return np.asarray(size / self.size - 1 if self.psnr is None else psnr_of(error) - self.psnr)

    def is_met(self, excess: Array | float) -> Array:
        return np.asarray(excess <= 0 if self.psnr is None else excess >= 0)

    def cost(self, size: Array | float, error: Array | float) -> Array:
        """Return what to minimize. A difference of 0.01 is worth about 1% of the bytes."""
        own = -psnr_of(error) / 8 if self.psnr is None else np.log(size)
        excess = self.excess(size, error)
        return np.where(self.is_met(excess), own, _OUT_OF_REACH + abs(excess)).round(9)


def psnr_of(error: Array | float) -> Array:
    return np.asarray(-10 * np.log10(np.maximum(error, 10 ** (-EQUAL_PSNR / 10)))).round(9)
