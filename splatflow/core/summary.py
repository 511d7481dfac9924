"""Statistics that can be merged: a summary, and a histogram for quantiles."""

import math
from dataclasses import dataclass, field

import numpy as np

from splatflow.core.arrays import Array

# A histogram's bin is a float32's exponent and the first 8 bits of its fraction.
_DROPPED_BITS = 15


@dataclass(frozen=True, slots=True)
class Summary:
    """Count, sum, minimum and maximum. `a + b` summarizes both, and `Summary()` nothing."""

    count: int = 0
    sum: float = 0.0
    min: float = math.inf
    max: float = -math.inf

    @classmethod
    def of(cls, values: Array) -> "Summary":
        if not values.size:
            return cls()
        total = float(values.sum(dtype=np.float64))
        return cls(values.size, total, float(values.min()), float(values.max()))

    def __add__(self, other: "Summary") -> "Summary":
        return Summary(
            self.count + other.count,
            self.sum + other.sum,
            min(self.min, other.min),
            max(self.max, other.max),
        )

    @property
    def mean(self) -> float:
        return self.sum / self.count if self.count else math.nan


@dataclass(frozen=True)
class LogHistogram:
    """Values from 0 up, with quantiles right to 0.2% at any magnitude. `a + b` holds both's."""

    summary: Summary = field(default_factory=Summary)
    bins: Array = field(default_factory=lambda: np.empty(0, np.uint16))
    counts: Array = field(default_factory=lambda: np.empty(0, np.int64))

    @classmethod
    def of(cls, values: Array) -> "LogHistogram":
        values = np.ascontiguousarray(values, np.float32)
        counts = np.bincount(values.view(np.uint32) >> _DROPPED_BITS)
        bins = np.flatnonzero(counts != 0)
        return cls(Summary.of(values), bins.astype(np.uint16), counts[bins])

    def __add__(self, other: "LogHistogram") -> "LogHistogram":
        bins = np.union1d(self.bins, other.bins)
        counts = np.zeros(len(bins), np.int64)
        for part in (self, other):
            counts[np.searchsorted(bins, part.bins)] += part.counts
        return LogHistogram(self.summary + other.summary, bins, counts)

    def quantile(self, share: float) -> float:
        """Return the least value that this share of them do not pass, or NaN if there are none."""
        if not self.summary.count:
            return math.nan
        found = int(self.bins[np.searchsorted(np.cumsum(self.counts), share * self.summary.count)])
        middle = float(np.uint32((2 * found + 1) << (_DROPPED_BITS - 1)).view(np.float32))
        if math.isnan(middle):  # The bin of infinity.
            return math.inf
        return min(max(middle, self.summary.min), self.summary.max)
