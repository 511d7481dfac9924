"""A mergeable histogram of values from 0 up, whose quantiles are right to 0.2% at any magnitude."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from splatflow.core.summary import Summary

Array = NDArray[Any]

# A bin is a float32's exponent and the first 8 bits of its fraction.
_DROPPED_BITS = 15


@dataclass(frozen=True)
class LogHistogram:
    """`a + b` holds the values of both, and `LogHistogram()` none."""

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
