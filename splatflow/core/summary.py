"""The count, sum, minimum and maximum of some values, in a form that can be merged."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, slots=True)
class Summary:
    """Count, sum, minimum and maximum. `a + b` summarizes both, and `Summary()` nothing."""

    count: int = 0
    sum: float = 0.0
    min: float = math.inf
    max: float = -math.inf

    @classmethod
    def of(cls, values: NDArray[Any]) -> "Summary":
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
