"""A tree in which every node is a splat, for a viewer that opens the largest node first."""

from typing import TYPE_CHECKING

import numpy as np

from splatflow.core.sizes import ceil_div
from splatflow.formats.rad.values import CHILD_COUNT, CHILD_START, MOST_OPACITY, lod_size
from splatflow.formats.splat_values import (
    EXCESS,
    Array,
    Block,
    opacity_of,
    split_opacity,
    whole_opacity,
)
from splatflow.splats.levels.moments import merge_groups
from splatflow.splats.levels.pairing import choose_groups
from splatflow.splats.levels.shapes import OPACITY, shapes_of
from splatflow.splats.levels.table import SplatTable

if TYPE_CHECKING:
    from splatflow.splats.levels.refit.viewing import Viewing

SECTION = "section"
"""Which section holds a node's children. Its `child_start` counts from the start of that."""
LINKS = CHILD_COUNT, CHILD_START, SECTION
LEAST_SIZE = "least_size"
"""What `widen_smallest` goes by. A merged node takes that of its first child."""

# Halving looks no better on any budget, and takes a sixth more nodes.
_LEVEL_RATIO = 3
# A node that lies this many times its parent's size away is given to an ancestor. The viewer judges
# by the parent's distance, so a speck of sky could otherwise hide what is close to the camera.
_STRAY_SIZES = 4
# A viewer with no budget still draws the nodes that are under a pixel, and specks merge worst. So
# this share of the finest merged nodes is widened to one size, at which they are opened together:
# a view that would draw well over half of a place's splats gets them all.
_WIDENED_SHARE, _MOST_WIDENING = 0.6, 3
# `merge_groups` widens a splat whose opacity would pass 1. Spark draws such opacities, which looks
# 1.4 dB better, so they are all divided by this for the merge.
_DIMMING = 8192
# The fitting draws an opacity above 1 as a Gaussian that is cut off at 1, which covers as much as
# Spark's pile if that has this many times the excess.
_PILED_EXCESS = 1.53


class NodeTree:
    """Some nodes, and after them those that are merged from them. A parent follows its children."""

    def __init__(self, nodes: Block) -> None:
        count = len(nodes["position"])
        self.nodes, self.given = nodes, count
        self.parent = np.full(count, -1)
        self.place = np.arange(count)
        """The first of the given nodes that lies under each."""
        self.top = np.arange(count)
        """Those with no parent, by place."""
        self.size = lod_size(nodes["log_scale"], whole_opacity(nodes))

    def merge_down_to(self, most: int) -> None:
        level, added = self.nodes, []
        while len(self.top) > most:
            level, merged = self._merged(level, ceil_div(len(self.top), _LEVEL_RATIO))
            added.append(merged)
        self._add(added)

    def crown(self) -> None:
        """Give all one root, so wide that the viewer opens it from wherever its children show."""
        if len(self.top) > 1:
            level = _taken(self.nodes, self.top)
            root, _ = self._merged(level, 1)
            reach = np.abs(level["position"].astype(np.float64) - root["position"]).max()
            root["log_scale"] = root["log_scale"].clip(np.float32(np.log(reach / 8 + 1e-30)))
            self._add([root])

    def rehome_strays(self) -> None:
        position, rows = self.nodes["position"], np.flatnonzero(self.parent >= 0)
        while len(rows := rows[self.parent[self.parent[rows]] >= 0]):
            above = self.parent[rows]
            x, y, z = np.abs(position.take(rows, 0) / 2 - position.take(above, 0) / 2).T
            rows = rows[np.maximum(np.maximum(x, y), z) > _STRAY_SIZES / 2 * self.size[above]]
            # A merged node that lost every child would pass for a splat of the scan.
            children = self._children(self.parent) - self._children(self.parent[rows])
            rows = rows[children[self.parent[rows]] > 0]
            self.parent[rows] = self.parent[self.parent[rows]]

    def choose_least_size(self, rows: Array) -> None:
        """Take it from the merged nodes among these, if those stand for splats of the scan."""
        rows = rows[rows >= self.given]
        if len(rows) and not self.nodes[CHILD_COUNT][: self.given].any():
            least = np.quantile(self.size[rows], _WIDENED_SHARE, method="lower")
            self.nodes[LEAST_SIZE][:] = least

    def opened_for(self, budget: int) -> Array:
        """Return which nodes a distant viewer opens, with a budget of so many splats."""
        merged = np.arange(len(self.size) - 1, self.given - 1, -1)
        turn = np.append(self.size, np.inf)
        while (turn[merged] > (above := turn[self.parent[merged]])).any():
            turn[merged] = np.minimum(turn[merged], above)
        merged = merged[np.argsort(-turn[merged], kind="stable")]
        drawn = len(self.top) + np.cumsum(self._children(self.parent)[merged] - 1)
        is_open = np.zeros(len(self.size), bool)
        is_open[merged[drawn <= budget]] = True
        return is_open

    def refit(self, most: int, fewest: int, viewing: "Viewing") -> None:
        """Fit the merged nodes of each cut, from `most` by halves, to the given ones under them."""
        from splatflow.splats.levels.refit.fitting import refit

        is_fitted = np.arange(len(self.parent)) < self.given
        budgets = [most >> step for step in range(32) if most >> step > 1.4 * fewest] + [fewest]
        for budget in budgets:
            is_open = np.append(self.opened_for(budget), True)
            is_drawn = is_open[self.parent] & ~is_open[:-1]
            if not len(rows := np.flatnonzero(is_drawn & ~is_fitted)):
                continue
            is_under = np.append(is_drawn & ~is_fitted, False)
            while (is_under[self.parent] & ~is_under[:-1]).any():
                is_under[:-1] |= is_under[self.parent]
            original = self._to_fit(np.flatnonzero(is_under[: self.given]))
            halo = np.flatnonzero(is_drawn & is_fitted)
            rows = rows[np.argsort(self.place[rows], kind="stable")]
            around = self._to_fit(halo) if len(halo) else None
            fitted = refit(original, self._to_fit(rows), viewing, around)
            fitted[EXCESS] *= _PILED_EXCESS
            for name, values in fitted.items():
                self.nodes[name][rows] = values
            is_fitted[rows] = True

    def _to_fit(self, rows: Array) -> Block:
        looks = {name: at for name, at in self.nodes.items() if name not in (*LINKS, LEAST_SIZE)}
        splats = _taken(looks, rows)
        return splats | {EXCESS: splats[EXCESS] / np.float32(_PILED_EXCESS)}

    def link(self, is_held: Array, section: int, first: int = 0) -> Array:
        """Return a section's rows, with families in order of place, and point parents at them."""
        rows = np.flatnonzero(is_held)
        above = self.parent[rows]
        rows = rows[np.argsort(self.place[above] * len(self.parent) - above, kind="stable")]
        starts = np.flatnonzero(np.diff(self.parent[rows], prepend=-1))
        parents = self.parent[rows[starts]]
        links = np.diff(starts, append=len(rows)), first + starts, section
        for name, values in zip(LINKS, links, strict=True):
            self.nodes[name][parents] = values
        return rows

    def _children(self, parents: Array) -> Array:
        return np.bincount(parents + 1, minlength=len(self.parent) + 1)[1:]

    def _merged(self, level: Block, count: int) -> tuple[Block, Block]:
        """Merge the top to `count` nodes. Return those, and the new ones among them."""
        shapes = shapes_of(splats := SplatTable.of(level)).table
        if level[EXCESS].any():
            rows = np.flatnonzero((level[EXCESS] > 0) & (level["opacity_logit"] == np.inf))
            shapes[rows, OPACITY] = np.minimum(1 + level[EXCESS][rows], MOST_OPACITY)
        group = choose_groups(shapes, count)
        shapes[:, OPACITY] /= _DIMMING
        coarser = merge_groups(splats, shapes, group, count).block()
        is_new = np.bincount(group) > 1
        new, first = np.flatnonzero(is_new), np.empty(count, np.int64)
        _set_opacity(coarser, new, opacity_of(coarser["opacity_logit"][new]) * _DIMMING)
        first[group[::-1]] = self.top[::-1]
        self.place = np.append(self.place, self.place[first[new]])
        first[new] = len(self.parent) + np.arange(len(new))
        self.parent[self.top] = np.where(is_new[group], first[group], -1)
        self.parent, self.top = np.append(self.parent, np.full(len(new), -1)), first
        return coarser, _taken(coarser, new)

    def _add(self, blocks: list[Block]) -> None:
        sizes = [lod_size(block["log_scale"], whole_opacity(block)) for block in blocks]
        self.size = np.concatenate([self.size, *sizes])
        for name, values in self.nodes.items():
            self.nodes[name] = np.concatenate([values, *(block[name] for block in blocks)])


def widen_smallest(nodes: Block) -> None:
    """Bring merged nodes up to their least size. It comes last, so that no merge inherits it."""
    rows = np.flatnonzero(nodes[CHILD_COUNT])
    merged = _taken({name: nodes[name] for name in ("log_scale", "opacity_logit", EXCESS)}, rows)
    opacity = whole_opacity(merged)
    growth = nodes[LEAST_SIZE][rows] / lod_size(merged["log_scale"], opacity).clip(1e-30)
    rows, opacity, growth = (
        at[growth > 1] for at in (rows, opacity, growth.clip(max=_MOST_WIDENING))
    )
    nodes["log_scale"][rows] += np.log(growth)[:, None]
    _set_opacity(nodes, rows, np.where(opacity > 1, opacity, opacity / growth))


def _set_opacity(block: Block, rows: Array, opacity: Array) -> None:
    for name, values in split_opacity(np.minimum(opacity, MOST_OPACITY)).items():
        block[name][rows] = values


def _taken(block: Block, rows: Array) -> Block:
    return {name: values.take(rows, axis=0) for name, values in block.items()}
