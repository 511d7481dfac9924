"""Choose a setting in few trials.

Where the format has a coarseness, a model picks the count and the degree, near whose best values
the result hardly changes. One knob is then turned until the goal is just met.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import count

from splatflow.splats.coarse.steps import MOST_COARSENESS
from splatflow.splats.quality.search.goal import Goal, Measures, Setting, psnr_of
from splatflow.splats.quality.search.model import Model, merging_curve

# How near is enough after each trial. A size or a score is no smooth function of a knob, so later
# trials settle for less, and at last bisect.
_NEAR_IN_SIZE = 0.0003, 0.0003, 0.0005, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1
_NEAR_IN_DB = 0.15, 0.15, 0.25, 0.4, 0.6, 0.9
_DEAR_IN_SIZE, _DEAR_IN_DB = 4, 2
"""The places in those at which to begin, where a trial is dear or a knob is rough."""
_NOTCHES = 100
# In units of `Goal.cost`: the gain that is worth another merge, another refit, or a degree's trial.
_WORTH_MERGING, _WORTH_REFITTING, _RIVAL = 0.015, 0.05, 0.1
_MOST_COUNTS = 4
_MAY_FIT_WHOLE = 1.5


@dataclass
class Search:
    goal: Goal
    measures: Measures
    total: int
    degree: int
    coarseness: float | None
    """None if it is to be chosen."""
    refit: bool
    met: list[Setting] = field(default_factory=list)
    """Those that were judged, and meet the goal."""

    def best(self) -> Setting | None:
        whole = Setting(self.degree, self.total, self.coarseness or 0, self.refit)
        planned = self.measures.planned_size(self.degree, self.total)
        may_fit = self.goal.psnr is None and planned <= _MAY_FIT_WHOLE * self.goal.size
        if may_fit and self._excess(whole) <= 0:
            self._note(whole)
        elif self.coarseness is not None or not self._by_model():
            self._by_count(self.coarseness or 0)
        asked = [setting for setting in self.met if setting.refit == self.refit]
        return min(asked or self.met, key=self._cost, default=None)

    def _by_count(self, coarseness: float) -> None:
        degree, start = self.degree, None
        while degree >= 0:
            found = self._settle_count(Setting(degree, self.total, coarseness), start)
            if self.goal.psnr is None and found and found.splats == self.total:
                break
            if self.goal.psnr is not None:
                if not found:
                    break
                start = found.splats
            degree = (self.measures.judged(found).degree if found else degree) - 1
        if self.refit and (plain := min(self.met, key=self._cost, default=None)):
            start = plain.splats if self.goal.psnr is None else math.ceil(0.55 * plain.splats)
            degree = self.measures.judged(plain).degree
            self._settle_count(plain._replace(degree=degree, refit=True), start)

    def _by_model(self) -> bool:
        """Return False if the effect of coarseness cannot be scored."""
        model = Model(self.goal, self.measures, self.total)
        model.learn_file(first := self._located(model, [self.degree], _WORTH_MERGING))
        if not (judged := self.measures.judged(first)).is_encoded:
            return False
        self._note(first)
        degrees = [self.degree]
        for degree in reversed(range(judged.degree)):
            model.learn_degree(Setting(degree, first.splats))
            least = min(model.best(at)[0] for at in degrees)
            if (rival := model.best(degree))[0] < least + _RIVAL:
                model.learn_file(setting := self._located(model, [degree], _RIVAL))
                self._note(setting)
                degrees.append(degree)
            elif rival[1].splats == self.total:  # A lower degree would only be further off.
                break
        worth = _WORTH_REFITTING if self.refit else _WORTH_MERGING
        model = model.refitting() if self.refit else model
        near = self._located(model, degrees, worth)
        if not self._settle_coarseness(model, near) and near.degree < self.degree:
            self._settle_coarseness(model, self._located(model, [self.degree], worth))
        return True

    def _located(self, model: Model, degrees: list[int], worth: float) -> Setting:
        """Return about the best setting, at a count whose merging is known."""
        for tried in count():
            known = min(model.best(degree, model.known_counts(degree)) for degree in degrees)
            free = min(model.best(degree) for degree in degrees)
            if known[0] <= free[0] + worth or tried == _MOST_COUNTS:
                break
            model.learn_merging(free[1])
        return known[1]

    def _settle_coarseness(self, model: Model, near: Setting) -> Setting | None:
        def setting_at(fineness: int) -> Setting:
            return near._replace(coarseness=(MOST_COARSENESS * _NOTCHES - fineness) / _NOTCHES)

        def foreseen(fineness: int) -> float:
            level = setting_at(fineness).coarseness
            return float(self.goal.excess(*model.foreseen(near.degree, near.splats, level)))

        knob = range(MOST_COARSENESS * _NOTCHES + 1)
        found, is_met = self._settle(
            knob, setting_at, foreseen, None, self._nearness(_DEAR_IN_SIZE, 0)
        )
        if is_met and abs(self._excess(found)) <= self._nearness(-3, -2)[0]:
            return self._note(found)
        return self._settle_count(found, found.splats)

    def _settle_count(self, like: Setting, start: int | None) -> Setting | None:
        def setting_at(splats: int) -> Setting:
            return like._replace(splats=splats)

        def foreseen(splats: int) -> float:
            if self.goal.psnr is not None:
                return float(psnr_of(merging_curve(splats / self.total) / 2500)) - self.goal.psnr
            return splats * row_bytes / self.goal.size - 1

        knob, row_bytes = range(1, self.total + 1), 0.0
        if self.goal.psnr is None:
            planned = partial(self.measures.planned_size, like.degree)
            start = start or max(1, bisect_left(knob, self.goal.size + 1.0, key=planned))
            row_bytes = self.measures.size(setting_at(start)) / start
        nearness = (
            self._nearness(_DEAR_IN_SIZE, _DEAR_IN_DB) if like.refit else self._nearness(0, 0)
        )
        found, is_met = self._settle(knob, setting_at, foreseen, start, nearness)
        return self._note(found) if is_met else None

    def _settle(
        self,
        knob: range,
        setting_at: Callable[[int], Setting],
        foreseen: Callable[[int], float],
        start: int | None,
        nearness: Sequence[float],
    ) -> tuple[Setting, bool]:
        """Return the setting that just meets the goal, or else the last, by secants.

        The size rises along the knob, and `foreseen` gives about the excess.
        """
        side = -1 if self.goal.psnr is None else 1

        def place_of(excess: float) -> int:
            return knob[0] + bisect_left(knob, excess, key=foreseen) - (side < 0)

        under, over, best, last = knob[0] - 1, knob[-1] + 1, None, None
        at = place_of(side * nearness[0] / 3) if start is None else start
        for trial in count():
            at = min(max(at, under + 1), over - 1)
            excess = self._excess(setting := setting_at(at))
            is_met, near = bool(self.goal.is_met(excess)), nearness[min(trial, len(nearness) - 1)]
            under, over = (under, at) if is_met == (side > 0) else (at, over)
            best = setting if is_met else best
            if under + 1 == over or (best and abs(self._excess(best)) <= near):
                break
            point, slope = (foreseen(at), excess), 1.0
            if last and point[0] != last[0]:
                slope = min(max((point[1] - last[1]) / (point[0] - last[0]), 0.05), 20)
            at, last = place_of(point[0] + (side * near / 3 - excess) / slope), point
            is_between = under in knob and over in knob
            if trial >= len(nearness) or (is_between and not under <= at <= over):
                at = (under + over) // 2
        return best or setting, best is not None

    def _nearness(self, in_size: int, in_db: int) -> Sequence[float]:
        return _NEAR_IN_SIZE[in_size:] if self.goal.psnr is None else _NEAR_IN_DB[in_db:]

    def _excess(self, setting: Setting) -> float:
        """A size needs no pictures."""
        error = 0 if self.goal.psnr is None else self.measures.judged(setting).error
        return float(self.goal.excess(self.measures.size(setting), error))

    def _cost(self, setting: Setting) -> float:
        return float(
            self.goal.cost(self.measures.size(setting), self.measures.judged(setting).error)
        )

    def _note(self, setting: Setting) -> Setting:
        self.measures.judged(setting)
        if self.goal.is_met(self._excess(setting)):
            self.met.append(setting)
        return setting
