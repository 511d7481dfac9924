"""The figures of tiles as table rows, and of a level as a summary that can be merged."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from splatflow.core.summary import Summary
from splatflow.formats.gltf.buffers import Array

COUNTS = (
    "node_count", "model_count", "missing_count", "byte_count", "triangle_count",
    "degenerate_triangle_count", "point_count", "splat_count",
)  # fmt: skip
SUMMARIES = {
    "node_size": "node_count",
    "model_size": "model_count",
    "triangle_area": "triangle_count",
    "triangle_min_edge": "triangle_count",
    "triangle_max_edge": "triangle_count",
    "splat_size": "splat_count",
}
"""Each summary, with the count that weighs its mean."""
PARTS = ("mean", "min", "max")

LEVEL_ROW = np.dtype(
    [(name, "i8") for name in COUNTS]
    + [(f"{name}_{part}", "f8") for name in SUMMARIES for part in PARTS]
)
TILE_ROW = np.dtype(
    [*LEVEL_ROW.descr, ("low", "f8", 3), ("high", "f8", 3), ("outside", "f8"), ("problem", "O")]
)


def blank_rows(count: int, dtype: np.dtype[np.void] = TILE_ROW) -> Array:
    rows = np.zeros(count, dtype)
    for name in dtype.names or ():
        if name not in COUNTS:
            rows[name] = "" if name == "problem" else np.nan
    return rows


@dataclass(frozen=True)
class LevelTally:
    """Some tiles of one level. `a + b` is the tally of both."""

    counts: Mapping[str, int] = field(default_factory=lambda: dict.fromkeys(COUNTS, 0))
    summaries: Mapping[str, Summary] = field(
        default_factory=lambda: dict.fromkeys(SUMMARIES, Summary())
    )

    @classmethod
    def of(cls, rows: Array) -> "LevelTally":
        return cls(
            {name: int(rows[name].sum()) for name in COUNTS},
            {name: _summary(rows, name) for name in SUMMARIES},
        )

    def __add__(self, other: "LevelTally") -> "LevelTally":
        return LevelTally(
            {name: self.counts[name] + other.counts[name] for name in COUNTS},
            {name: self.summaries[name] + other.summaries[name] for name in SUMMARIES},
        )


def level_rows(tallies: Mapping[int, LevelTally], levels: int) -> Array:
    rows = blank_rows(levels, LEVEL_ROW)
    for level, tally in tallies.items():
        for name, count in tally.counts.items():
            rows[name][level] = count
        for name, summary in tally.summaries.items():
            for part in PARTS if summary.count else ():
                rows[f"{name}_{part}"][level] = getattr(summary, part)
    return rows


def _summary(rows: Array, name: str) -> Summary:
    known = ~np.isnan(rows[f"{name}_mean"])
    if not known.any():
        return Summary()
    mean, low, high = (rows[f"{name}_{part}"][known] for part in PARTS)
    weights = rows[SUMMARIES[name]][known]
    total = float((mean * weights).sum())
    return Summary(int(weights.sum()), total, float(low.min()), float(high.max()))
