"""The ten rules. Each judges every tile, and is reported once a level."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from splatflow.formats.gltf.buffers import Array
from splatflow.lod.measure.tables import Tables
from splatflow.lod.rules import LodRules
from splatflow.lod.view import View

WORST_NAMED = 5
# Scaling by a rotation can part two equal errors by a rounding.
_ROUNDING = 1e-9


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

    @property
    def what(self) -> str:
        worst = "; ".join(offender.detail for offender in self.worst)
        return f"{self.summary} Worst: {worst}. {self.advice}"


class _Rule(NamedTuple):
    id: str
    breaks: Array
    values: Array
    badness: Array
    complaint: str
    """Follows "3 of 16 tiles: "."""
    figure: Callable[[int], str]
    advice: str | Callable[[Array], str]


def findings_of(tables: Tables, view: View, rules: LodRules) -> list[Finding]:
    """Return the findings by level, with the faults of the data before those of its tuning."""
    tiles, findings = tables.tiles, []
    with np.errstate(all="ignore"):
        for rule in (*_faults(tables, view, rules), *_tuning(tables, view, rules)):
            for level in sorted(set(tiles["level"][rule.breaks].tolist())):
                findings.append(_finding(rule, level, tables, view))
    return sorted(findings, key=lambda finding: finding.level)


def number(value: float) -> str:
    """Return three significant digits, or all of a large whole part."""
    if not np.isfinite(value):
        return "–" if np.isnan(value) else "∞"
    return f"{value:,.0f}" if 999.5 <= abs(value) < 1e12 else f"{value:.3g}"


def _finding(rule: _Rule, level: int, tables: Tables, view: View) -> Finding:
    tiles = tables.tiles
    here = tiles["level"] == level
    rows = np.flatnonzero(rule.breaks & here)
    total = int(np.count_nonzero(here & (view.is_node | rule.breaks)))
    worst = []
    for row in rows[np.argsort(-rule.badness[rows], kind="stable")[:WORST_NAMED]].tolist():
        name, figure = tiles["name"][row], rule.figure(row)
        detail = figure if rule.id == "MissingContent" else f"{name} ({figure})"
        worst.append(Offender(name, float(rule.values[row]), detail))
    noun = ("node" if tables.unit == "splat" else "tile") + "s" * (total != 1)
    return Finding(
        id=rule.id,
        level=level,
        count=len(rows),
        summary=f"{len(rows):,} of {total:,} {noun}: {rule.complaint}.",
        advice=rule.advice if isinstance(rule.advice, str) else rule.advice(rule.values[rows]),
        worst=tuple(worst),
    )


def _faults(tables: Tables, view: View, rules: LodRules) -> Iterator[_Rule]:
    tiles = tables.tiles
    missing = tiles["missing_count"]
    yield _Rule(
        "MissingContent", missing > 0, missing, missing,
        "content is missing or damaged, so the figures are incomplete",
        lambda row: tiles["problem"][row],
        "Restore or export these files again, or remove the references to them.",
    )  # fmt: skip
    outside, share = tiles["outside"], tiles["outside"] / tiles["node_size"]
    yield _Rule(
        "ContentOutsideBoundingVolume", share > rules.bounding_volume_tolerance, outside, share,
        "content lies outside the bounding volume, so viewers may cull it while it is in view",
        lambda row: f"by {number(outside[row])}, {number(100 * share[row])}% of its size",
        "Compute the volumes from the content. If it is far outside, check the up axis and the "
        "transforms.",
    )  # fmt: skip
    if tables.unit == "triangle":
        counts, most = tiles["triangle_count"], rules.max_triangles_per_tile
        yield _Rule(
            "TooManyTrianglesInTile", counts > most, counts, counts,
            f"more than {number(most)} triangles, which a viewer loads and draws all at once",
            lambda row: f"{counts[row]:,}",
            "Split these tiles, or simplify them and move the detail to a finer level.",
        )  # fmt: skip
    if tables.kind == "3D Tiles":
        error, above = tiles["geometric_error"], tiles["parent_error"]
        not_less = view.is_node & np.isfinite(error) & (error >= above * (1 - _ROUNDING))
        yield _Rule(
            "GeometricErrorNotDecreasing", not_less, error, error - above,
            "the geometric error is not below the parent's, so viewers skip the level or gain "
            "nothing by it",
            lambda row: f"{number(error[row])} against {number(above[row])}",
            "Give each tile a smaller error than its parent; half is usual.",
        )  # fmt: skip
        stuck = view.refines & (error == 0) & (tiles["external_count"] == 0)
        yield _Rule(
            "ZeroGeometricErrorWithChildren", stuck, error, np.nan_to_num(tiles["node_size"]),
            "the geometric error is 0, so viewers never load the children",
            lambda row: f"{number(tiles['node_size'][row])} across",
            "Give every tile that has children an error above 0.",
        )  # fmt: skip


def _tuning(tables: Tables, view: View, rules: LodRules) -> Iterator[_Rule]:
    tiles, unit = tables.tiles, tables.unit
    lever = {"3D Tiles": "geometric error", "streamed SOG": "LOD base distance"}.get(
        tables.kind, "switching distance"
    )
    owner = "the viewer's" if unit == "splat" else "this level's"
    coarsest = tiles["level"] == 0
    low, high = rules.split_point_screen_cover_min, rules.split_point_screen_cover_max

    def cover_at(cover: Array, distance: Array) -> Callable[[int], str]:
        return lambda row: f"{number(cover[row])} at a distance of {number(distance[row])}"

    def out_of_range(name: str, cover: Array, distance: Array, other: str, whose: str) -> _Rule:
        def advice(covers: Array) -> str:
            late, early = covers[covers > high], covers[covers < low]
            sentences = []
            if len(late):
                sentences.append(
                    f"Above the range, detail arrives late: multiply {whose} {lever} by "
                    f"{_factor(late.max() / high)} or more, or use smaller {_nouns(unit)}."
                )
            if len(early):
                sentences.append(
                    f"Below the range, detail is fetched early: divide {whose} {lever} by "
                    f"{_factor(low / early.min())} or more, or use larger {_nouns(unit)}."
                )
            return " ".join(sentences)

        return _Rule(
            name, ~coarsest & ((cover < low) | (cover > high)), cover,
            np.maximum(low / cover, cover / high),
            f"the share of the screen's height is outside {low:g} to {high:g} on giving way to the "
            f"{other} level",
            cover_at(cover, distance), advice,
        )  # fmt: skip

    most = rules.split_point_screen_cover_furthest_split_max
    yield _Rule(
        "NearScreenCoverAtCoarsestLodTooBig", coarsest & (view.near_cover > most),
        view.near_cover, view.near_cover,
        f"the coarsest level fills more than {most:g} of the screen's height when it gives way",
        cover_at(view.near_cover, view.near),
        lambda covers: f"Multiply {owner} {lever} by {_factor(covers.max() / most)} or more, or "
        "add a coarser level above it.",
    )  # fmt: skip
    yield out_of_range("NearScreenCoverOutOfRange", view.near_cover, view.near, "finer", owner)
    parents = owner if unit == "splat" else "the coarser level's"
    yield out_of_range("FarScreenCoverOutOfRange", view.far_cover, view.far, "coarser", parents)
    if unit == "triangle":
        edge, least = view.detail_pixels, rules.split_point_min_triangle_edge_length
        yield _Rule(
            "TriangleMeanMaxEdgeTooSmall", edge < least, edge, -edge,
            f"the mean longest edge is under {least:g} px on giving way to the finer level",
            lambda row: f"{number(edge[row])} px at a distance of {number(view.near[row])}",
            lambda edges: f"Simplify this level, or divide its {lever} by "
            f"{_factor(least / edges.min())} or more so that it is kept for longer.",
        )  # fmt: skip
    growth, needed = view.growth, rules.per_level_min_triangle_increase
    yield _Rule(
        "TooLittleTriangleIncrease", growth < needed, growth, -growth,
        f"refining draws under {needed:g} times as many {unit}s, so the finer level adds little",
        lambda row: f"{number(growth[row])} times",
        f"Simplify these {_nouns(unit)} further, or leave out one of the two levels.",
    )  # fmt: skip


def _factor(value: float) -> str:
    """Round up, so that following the advice is enough."""
    step = 10 ** (np.floor(np.log10(value)) - 2)
    return number(np.ceil(value / step * (1 - _ROUNDING)) * step)


def _nouns(unit: str) -> str:
    return "nodes" if unit == "splat" else "tiles"
