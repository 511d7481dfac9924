"""Four rules on LOD switch distances. One distance serves several, so they share its advice."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from splatflow.core.arrays import Array
from splatflow.lod.judge.cost_impact import CostImpact, cost_share, effect
from splatflow.lod.judge.costs import Viewer
from splatflow.lod.judge.exemptions import exemptions
from splatflow.lod.judge.findings import ROUNDING, RuleCheck, number, rounded_up


class DistanceRule(NamedTuple):
    """A rule, with the factors on the switching distance that would satisfy each tile."""

    check: RuleCheck
    least: Array
    most: Array
    late_remedy: str
    """What to do, other than moving the distance, for a tile that refines too late."""
    early_remedy: str
    is_far: bool = False


class Switching:
    """Picks one factor for each level's distance."""

    def __init__(self, viewer: Viewer, explained: Array) -> None:
        self._viewer, self._tables = viewer, viewer.tree.tables
        self._lever = "geometric error" if self._tables.is_tileset else "switching distance"
        ignored = viewer.rules.ignore
        self.distance_rules = [
            each for each in _distance_rules(viewer) if each.check.id not in ignored
        ]
        self.factors = np.ones(self._tables.level_count)
        self._cures_all: dict[int, bool] = {}
        self._effects: dict[tuple[int, ...], CostImpact] = {}
        for knob in range(len(self.factors)):
            bounds = [np.empty((2, 0))]
            for each in self.distance_rules:
                rows = (self.knobs(each) == knob) & ~explained & ~np.isnan(each.least + each.most)
                bounds.append(np.array([each.least[rows], each.most[rows]]))
            self.factors[knob], self._cures_all[knob] = _best_factor(*np.hstack(bounds))
        self._keep_levels_in_order()

    def knobs(self, rule: DistanceRule) -> Array:
        """Return, for each tile, the level whose distance decides the rule."""
        return np.asarray(self._viewer.tree.level - rule.is_far)

    def direction(self, rule: DistanceRule, rows: Array) -> int:
        """Return 1 or -1 if a longer or shorter distance is advised for these tiles of a level."""
        factor = self.factors[self.knobs(rule)[rows[0]]]
        if factor > 1 and (rule.least[rows] > 1).any():
            return 1
        return -1 if factor < 1 and (rule.most[rows] < 1).any() else 0

    def advice(self, rule: DistanceRule, rows: Array) -> str:
        knob = int(self.knobs(rule)[rows[0]])
        if not self.direction(rule, rows):
            return f"No change of the {self._lever} alone suits these: {self.remedy(rule, rows)}."
        if rule.is_far:
            # Worded as no order, since this level may have one of its own.
            times = number(self.factors[knob])
            change = (
                f"Level {knob}'s {self._lever} decides this, and should be {times} times its value."
            )
        else:
            change = self.change((knob,))
        return f"{change} {self.effect((knob,)).words} Or {self.remedy(rule, rows)}."

    def remedy(self, rule: DistanceRule, rows: Array) -> str:
        late, early = (rule.least[rows] > 1).any(), (rule.most[rows] < 1).any()
        if late and early:
            return "make the tiles more alike in size and detail"
        return rule.late_remedy if late else rule.early_remedy

    def change(self, knobs: tuple[int, ...]) -> str:
        """Word the factors of levels that all move one way."""
        grows = self.factors[knobs[0]] > 1
        parts: list[str] = []
        for knob in knobs:
            owner = f"level {knob}'s"
            lever = "" if parts else f" {self._lever}"
            parts.append(f"{owner}{lever} by {number(self.factors[knob] ** (1 if grows else -1))}")
        ending = " or more" if all(map(self._cures_all.get, knobs)) else ", which suits most tiles"
        return f"{'Multiply' if grows else 'Divide'} {', '.join(parts)}{ending}."

    def effect(self, knobs: tuple[int, ...]) -> CostImpact:
        if knobs not in self._effects:
            factors = np.ones_like(self.factors)
            factors[list(knobs)] = self.factors[list(knobs)]
            self._effects[knobs] = effect(self._viewer, self._viewer.with_distances(factors))
        return self._effects[knobs]

    def fetched_early(self, offenders: list[tuple[DistanceRule, Array]]) -> CostImpact:
        """Weigh the tiles that these have loaded before they are needed."""
        tree = self._viewer.tree
        refines, appears = np.zeros((2, tree.count), bool)
        for rule, rows in offenders:
            (appears if rule.is_far else refines)[rows[rule.most[rows] < 1]] = True
        early = appears | refines[tree.coarser] & (tree.coarser >= 0)
        subject = "Tiles that are fetched early are"
        return cost_share(self._viewer, "bytes", tree.tiles["byte_count"] * early, subject)

    def _keep_levels_in_order(self) -> None:
        """Drop factors that would make a tile refine before it has appeared."""
        tree, at = self._viewer.tree, self._viewer.transitions
        rows = np.flatnonzero(tree.is_node & (tree.level > 0) & (at.near < at.far * (1 - ROUNDING)))
        level, share = tree.level[rows], at.near[rows] / at.far[rows]
        while (
            crossed := share * self.factors[level] >= self.factors[level - 1] * (1 - ROUNDING)
        ).any():
            finer = level[crossed].min()
            self.factors[finer if self.factors[finer] > 1 else finer - 1] = 1


def _best_factor(least: Array, most: Array) -> tuple[float, bool]:
    """Return the mildest factor inside the most ranges, and whether it is inside all.

    It is 1 unless it mends at least half of what is wrong.
    """
    candidates = np.concatenate(
        [[1], rounded_up(least[least > 1]), 1 / rounded_up(1 / most[most < 1])]
    )
    candidates = candidates[np.isfinite(np.log(candidates))]
    broken = len(least) - np.searchsorted(np.sort(least), candidates * (1 + 2 * ROUNDING), "right")
    broken += np.searchsorted(np.sort(most), candidates * (1 - 2 * ROUNDING), "left")
    best = np.lexsort([np.abs(np.log(candidates)), broken])[0]
    return float(candidates[best]) if 2 * broken[best] <= broken[0] else 1.0, not broken[best]


def _distance_rules(viewer: Viewer) -> Iterator[DistanceRule]:
    tree, rules, at = viewer.tree, viewer.rules, viewer.transitions
    # Its distances are the viewer's, and its nodes keep one size while those triple at each level.
    if tree.tables.is_streamed:
        return
    low, high = rules.split_point_screen_cover_min, rules.split_point_screen_cover_max
    exempt = exemptions(viewer)

    def cover_at(cover: Array, distance: Array) -> Callable[[int], str]:
        return lambda row: f"{number(cover[row])} at a distance of {number(distance[row])}"

    def out_of_range(name: str, cover: Array, distance: Array, is_far: bool) -> DistanceRule:
        # The coarsest level's own limit replaces the range on both sides of its transition.
        cover = largest = np.where(tree.level > is_far, cover, np.nan)
        deciders = tree.coarser if is_far else np.arange(tree.count)
        if is_far and tree.tables.is_tileset:
            # Siblings appear together, so a small one at the rim is judged by the largest.
            by_parent = np.full(tree.count + 1, np.nan)
            np.fmax.at(by_parent, deciders, cover)
            largest = np.where(np.isnan(cover), cover, by_parent[deciders])
        least = np.where(exempt.late[deciders], np.minimum(cover / high, 1), cover / high)
        most = np.where(exempt.early[deciders], np.maximum(largest / low, 1), largest / low)
        check = RuleCheck(
            name, (least > 1) | (most < 1), cover, np.maximum(low / cover, cover / high),
            f"the share of the screen's height is outside {low:g} to {high:g} at the switch to the "
            f"{'coarser' if is_far else 'finer'} level",
            cover_at(cover, distance), "",
        )  # fmt: skip
        remedies = "use smaller tiles", "use larger tiles or fewer levels"
        return DistanceRule(check, least, most, *remedies, is_far)

    most = rules.split_point_screen_cover_furthest_split_max
    cover = np.where((tree.level == 0) & ~exempt.coarsest, at.near_cover, np.nan)
    check = RuleCheck(
        "NearScreenCoverAtCoarsestLodTooBig", cover > most, cover, cover,
        f"the coarsest level fills more than {most:g} of the screen's height when it refines",
        cover_at(cover, at.near), "",
    )  # fmt: skip
    unbounded = np.full(tree.count, np.inf)
    yield DistanceRule(check, cover / most, unbounded, "add a coarser level above it", "")
    yield out_of_range("NearScreenCoverOutOfRange", at.near_cover, at.near, is_far=False)
    yield out_of_range("FarScreenCoverOutOfRange", at.far_cover, at.far, is_far=True)
    edge = np.where(exempt.early, np.nan, at.detail_pixels)
    least = rules.split_point_min_triangle_edge_length
    check = RuleCheck(
        "TriangleMeanMaxEdgeTooSmall", edge < least, edge, -edge,
        f"the mean longest edge is under {least:g} px at the switch to the finer level",
        lambda row: f"{number(edge[row])} px at a distance of {number(at.near[row])}", "",
    )  # fmt: skip
    yield DistanceRule(check, np.zeros(tree.count), edge / least, "", "simplify the tiles")
