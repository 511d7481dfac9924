"""Foresee the size and the error of any setting, from a few trials.

The errors of merging, of dropped harmonics and of rounding add up. The curves have the shapes that
real captures showed, and trials set their heights, so a poor shape only costs more trials.
"""

from dataclasses import dataclass, field

import numpy as np

from splatflow.formats.splat_values import COEFFS_BY_DEGREE, Array
from splatflow.splats.coarse.steps import ERROR_GROWTH, MOST_COARSENESS
from splatflow.splats.quality.search.goal import Goal, Measures, Setting

# A usual capture: the error of merging, what refitting leaves of it, and a file at one coarseness.
_MERGING, _AFTER_REFITTING = 4e-4, 0.45
_COARSENESS, _ROUNDING, _SHARE_OF_PLAN = 6.8, 1e-4, 0.55
# Sparser splats take more bytes each, and are larger against their steps.
_BYTES_POWER, _ROUNDING_POWER = 0.88, 0.6
_BYTES_A_LEVEL, _BYTES_A_LEVEL_AND_COEFF = 0.8, 0.06
_LEVELS = np.linspace(0, MOST_COARSENESS, 101)


def merging_curve(share: Array | float) -> Array:
    """Return how the error grows as a smaller share of the splats is kept."""
    return np.asarray((1.0001 - share) ** 1.7 / share**0.8)


@dataclass
class Model:
    goal: Goal
    measures: Measures
    total: int
    refits: bool = False
    merged: dict[int, float] = field(default_factory=dict)
    """By count, the error of merging alone."""
    floors: dict[int, float] = field(default_factory=dict)
    """By degree, the error of the harmonics that it lacks."""
    files: dict[int, tuple[Setting, float, float]] = field(default_factory=dict)
    """By degree, the last trial with its size and its error of rounding."""
    _before: "Model | None" = None
    _tried: list[Setting] = field(default_factory=list)

    def refitting(self) -> "Model":
        return Model(self.goal, self.measures, self.total, True, {}, self.floors, self.files, self)

    def learn_merging(self, setting: Setting) -> None:
        error, floor = self.measures.merging_error(setting), self.floors.get(setting.degree, 0)
        self._tried.append(setting)
        if setting.splats < self.total:
            self.merged[setting.splats] = max(error - floor, error / 10, 1e-12)

    def known_counts(self, degree: int) -> Array:
        """A merge serves any degree, and a refit only its own."""
        counts = [at.splats for at in self._tried if at.degree == degree or not self.refits]
        return np.array([*counts, self.total])

    def learn_degree(self, setting: Setting) -> None:
        """Learn it at a count whose merging is known."""
        error = self.measures.merging_error(setting) - self.merged.get(setting.splats, 0)
        self.floors[setting.degree] = max(error, 0)

    def learn_file(self, setting: Setting) -> None:
        error = self.measures.judged(setting).error
        rounding = max(error - float(self._unencoded(setting.degree, setting.splats)), error / 50)
        self.files[setting.degree] = setting, self.measures.size(setting), rounding

    def foreseen(
        self, degree: int, splats: Array | int, level: Array | float
    ) -> tuple[Array, Array]:
        """Return the size and the error."""
        known, size, rounding = self.files.get(degree) or self._guessed_file(degree)
        share, coarser = splats / known.splats, level - known.coarseness
        saving = _BYTES_A_LEVEL + _BYTES_A_LEVEL_AND_COEFF * COEFFS_BY_DEGREE[degree]
        sizes = np.maximum(size - saving * known.splats * coarser, size / 3) * share**_BYTES_POWER
        errors = rounding * ERROR_GROWTH ** (2.1 * coarser) * share**_ROUNDING_POWER
        return sizes, self._unencoded(degree, splats) + errors

    def best(self, degree: int, counts: Array | None = None) -> tuple[float, Setting]:
        """Return the least cost at any count, or at one of these, and its setting."""
        if counts is None:
            shares = np.append(np.geomspace(1 / self.total, 0.1, 200), np.linspace(0.1, 1, 181))
            counts = np.unique(np.rint(shares * self.total).clip(1))
        costs = self.goal.cost(*self.foreseen(degree, counts[:, None], _LEVELS[1:]))
        row, column = divmod(int(costs.argmin()), costs.shape[1])
        splats, level = int(counts[row]), round(float(_LEVELS[1 + column]), 2)
        return float(costs.min()), Setting(degree, splats, level, self.refits)

    def _unencoded(self, degree: int, splats: Array | int) -> Array:
        return np.asarray(self.floors.get(degree, 0) + self._merging(splats))

    def _merging(self, splats: Array | int) -> Array:
        if not self.merged and self._before:
            return _AFTER_REFITTING * self._before._merging(splats)
        counts = np.array(sorted(self.merged) or [self.total // 2 + 1])
        curve = merging_curve(counts / self.total)
        heights = (
            np.log([self.merged[at] for at in counts] / curve)
            if self.merged
            else [np.log(_MERGING)]
        )
        height = np.exp(np.interp(np.log(splats), np.log(counts), heights))
        return np.asarray(height * merging_curve(splats / self.total) * (splats < self.total))

    def _guessed_file(self, degree: int) -> tuple[Setting, float, float]:
        planned = self.measures.planned_size
        for other, size, rounding in self.files.values():
            share = planned(degree, other.splats) / planned(other.degree, other.splats)
            return other, size * share, rounding
        splats = min(self.total // 2 + 1, 100_000)
        size = _SHARE_OF_PLAN * min(planned(degree, splats), 1000 * splats)
        return (
            Setting(degree, splats, _COARSENESS),
            size,
            _ROUNDING * (2 * splats / self.total) ** 0.6,
        )
