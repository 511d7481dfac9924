"""The result of one rule on all tiles, and the findings and causes that report it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from splatflow.core.arrays import Array
from splatflow.lod.judge.cost_impact import CostImpact

# Scaling by a rotation can part two equal errors by a rounding.
ROUNDING = 1e-9
WORST_NAMED = 5


class Offender(NamedTuple):
    name: str
    value: float
    """The figure that the rule judged."""
    detail: str
    """The same in words, led by the name."""


@dataclass(frozen=True, kw_only=True)
class Finding:
    """One rule that some tiles of one level break."""

    id: str
    level: int
    count: int
    """The number of tiles that break it."""
    summary: str
    advice: str
    worst: tuple[Offender, ...]
    severity: int = 0
    fault: bool = False
    """Whether something is missing, broken or never drawn. Otherwise it is advice."""
    fails: bool = False
    """Whether it fails the audit, by the rules' `fail_on`."""
    rank: int = 0
    """The place of its cause, from 1 for the one that matters most."""
    tiles: tuple[str, ...] = field(default=(), repr=False)
    """The names of all that break it, the worst first."""
    rows: Array = field(repr=False, compare=False)
    """Their rows in the table of tiles."""

    @property
    def what(self) -> str:
        worst = "; ".join(offender.detail for offender in self.worst)
        return f"{self.summary} Worst: {worst}. {self.advice}"


@dataclass(frozen=True, kw_only=True)
class Cause:
    """One thing to fix, with all the findings that follow from it."""

    rules: tuple[str, ...]
    levels: tuple[int, ...]
    fault: bool
    summary: str
    worst: tuple[Offender, ...]
    advice: str
    share: float
    rows: Array
    """All the tiles that `summary` counts, the worst first."""
    detail: Callable[[int], str]
    """Gives the words of an `Offender` for any of them."""

    @property
    def heading(self) -> str:
        kind = "Fault" if self.fault else "Advice"
        return f"{kind}: {', '.join(self.rules)}, at {levels_in_words(self.levels)}"


class Tier(IntEnum):
    """Causes are ranked by this, and then by their cost impact."""

    FAULT = 0
    WASTE = 1
    """Mending it makes views cheaper and no worse."""
    TUNING = 2
    """Mending it trades cost against looks."""


class RuleCheck(NamedTuple):
    """One rule's result for every tile."""

    id: str
    breaks: Array
    values: Array
    badness: Array
    complaint: str | Callable[[Array], str]
    """Follows "3 of 16 tiles: ". As a function, it takes their rows."""
    figure: Callable[[int], str]
    advice: str
    faulty: Array | bool = False
    """Where breaking it is a fault."""
    tier: Tier = Tier.TUNING
    """Its tier if it is no fault."""
    impact: Callable[[], CostImpact] = CostImpact
    explains: Array | None = None
    """The tiles whose errors and distances cannot be judged until this is mended."""
    names_itself: bool = False
    """Whether `figure` begins with the name of the file."""


def number(value: float) -> str:
    """Return three significant digits, or all of a large whole part."""
    if not np.isfinite(value):
        return "–" if np.isnan(value) else "∞"
    return f"{value:,.0f}" if 999.5 <= abs(value) < 1e12 else f"{value:.3g}"


def rounded_up(values: Array) -> Array:
    """Round up to three digits, so that following the advice is enough."""
    step = 10 ** (np.floor(np.log10(values)) - 2)
    return np.asarray(np.ceil(values / step * (1 - ROUNDING)) * step)


def levels_in_words(levels: tuple[int, ...]) -> str:
    first, last = levels[0], levels[-1]
    if len(levels) > 2 and last - first == len(levels) - 1:
        return f"levels {first} to {last}"
    return f"level{'s' * (len(levels) > 1)} {', '.join(map(str, levels))}"
