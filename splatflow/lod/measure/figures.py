"""The statistics of tiles as table rows, and of a level as a summary that can be merged."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from splatflow.core.arrays import Array
from splatflow.core.summary import Summary
from splatflow.lod.measure.textures import TEXTURE_COUNTS, Figures, shared_textures

COUNTS = (
    "node_count", "model_count", "missing_count", "byte_count", "triangle_count",
    "degenerate_triangle_count", "point_count", "splat_count", "primitive_count", "file_count",
    "geometry_gpu_bytes", "missing_texture_count", *TEXTURE_COUNTS,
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
    LEVEL_ROW.descr
    + [(name, "f8", 3) for name in ("low", "high", "aligned_low", "aligned_high")]
    + [("outside", "f8"), ("outside_ancestor", "f8"), ("ancestor", "i8")]
    + [("texture_width", "i4"), ("texture_height", "i4")]
    + [(name, "O") for name in ("problem", "damaged_texture", "unknown_texture", "shared_textures")]
)


def blank_rows(count: int, dtype: np.dtype[np.void] = TILE_ROW) -> Array:
    rows = np.zeros(count, dtype)
    for name in dtype.names or ():
        if dtype[name].base.kind != "i":
            rows[name] = "" if dtype[name].hasobject else np.nan
        elif name == "ancestor":
            rows[name] = -1
    return rows


@dataclass(frozen=True)
class LevelTally:
    """Some tiles of one level. `a + b` is the tally of both."""

    counts: Mapping[str, int] = field(default_factory=lambda: dict.fromkeys(COUNTS, 0))
    summaries: Mapping[str, Summary] = field(
        default_factory=lambda: dict.fromkeys(SUMMARIES, Summary())
    )

    shared: Mapping[str, Figures] = field(default_factory=dict)
    """The images that other tiles may use too. `counts` has each of them once."""

    @classmethod
    def of(cls, rows: Array) -> "LevelTally":
        counts = {name: int(rows[name].sum()) for name in COUNTS}
        shared: dict[str, Figures] = {}
        for text in filter(None, rows["shared_textures"]):
            _share(counts, shared, shared_textures(text))
        return cls(counts, {name: _summary(rows, name) for name in SUMMARIES}, shared)

    def __add__(self, other: "LevelTally") -> "LevelTally":
        counts = {name: self.counts[name] + other.counts[name] for name in COUNTS}
        shared = dict(self.shared)
        _share(counts, shared, other.shared)
        summaries = {name: self.summaries[name] + other.summaries[name] for name in SUMMARIES}
        return LevelTally(counts, summaries, shared)


def _share(counts: dict[str, int], known: dict[str, Figures], more: Mapping[str, Figures]) -> None:
    """Take out of `counts` what it has twice. An image that anyone mipmaps counts with them."""
    for key, figures in more.items():
        if key in known:
            for name, *both in zip(TEXTURE_COUNTS, known[key], figures, strict=True):
                counts[name] -= min(both)
            figures = tuple(map(max, known[key], figures))
        known[key] = figures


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
