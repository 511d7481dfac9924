"""A tree in which every node is a splat, for a viewer that opens the largest node first.

It is built in tiers. A task merges up to a window of nodes, and cuts the result as the viewer would
from afar. The nodes on the cut go on to the next tier, and those under it are a *section*: a run of
the file that belongs to one place, and that no view needs until it sees the cut's size there.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from splatflow.core.sizes import ceil_div
from splatflow.formats.rad.container import CHUNK_ROWS
from splatflow.formats.rad.values import CHILD_COUNT, CHILD_START, MOST_OPACITY, lod_size
from splatflow.formats.splat_values import (
    EXCESS,
    Array,
    Block,
    opacity_of,
    split_opacity,
    whole_opacity,
)
from splatflow.splats.cloud import WINDOW_ROWS
from splatflow.splats.levels.moments import OPACITY, merge_groups, shapes_of
from splatflow.splats.levels.pairing import choose_groups
from splatflow.splats.levels.windows import RecordSpan, read_pieces, records_of
from splatflow.splats.sort.records import Lossless, RecordField, Rows
from splatflow.splats.validity import only_valid
from splatflow.storage.location import Location

SECTION = "section"
"""Which section holds a node's children. Its `child_start` counts from the start of that."""
ROOT_SECTION = 0
TIER_RATIO = 4
NODES_PER_SPLAT = 1.4
"""For plans. It is never above 1.5."""

_LINKS = CHILD_COUNT, CHILD_START, SECTION
# Halving looks no better on any budget, and takes a sixth more nodes.
_LEVEL_RATIO = 3
# So many, with all that is merged from them, fit the first chunk.
_MOST_UNDER_ROOT = 2 * CHUNK_ROWS // 3 - 1000
_ROOT_CHILDREN = 16
# Merging goes on to this share of a cut, which can then take coarser nodes where they are small.
_PAST_THE_CUT = 6
# A node that lies this many times its parent's size away is given to an ancestor. The viewer judges
# by the parent's distance, so a speck of sky could otherwise hide what is close to the camera.
_STRAY_SIZES = 4
# A viewer with no budget still draws the nodes that are under a pixel, and specks merge worst. So
# this share of the finest merged nodes is widened to one size, at which they are opened together.
_WIDENED_SHARE = 0.25
# `merge_groups` widens a splat whose opacity would pass 1. Spark draws such opacities, which looks
# 1.5 dB better, so they are all divided by this for the merge.
_DIMMING = 8192


class Branch(NamedTuple):
    """What a task leaves in scratch."""

    section: RecordSpan
    cut: RecordSpan
    given: int
    """The nodes that it began with."""


def node_layout(splats: Lossless) -> Lossless:
    columns, words = dict(splats.columns), splats.words
    for name in (EXCESS, *_LINKS):
        if name not in columns:
            columns[name] = RecordField(words, (), "float32" if name == EXCESS else "uint32")
            words += 1
    return Lossless(columns, words)


def tier_shares(splats: int) -> list[float]:
    """Return the share of its nodes that each tier under the root's passes on."""
    shares, left = [], float(splats)
    while left > _MOST_UNDER_ROOT * TIER_RATIO:
        shares.append(1 / TIER_RATIO)
        left /= TIER_RATIO
    return [*shares, min(_MOST_UNDER_ROOT / left, 1)]


@dataclass(frozen=True)
class TreeBuilder:
    layout: Lossless
    folder: Location

    def windows(self, rows: Rows, share: float) -> list[tuple[int, Branch]]:
        """Build the lowest tier of a range, by section. A window with no valid splat has none."""
        branches = []
        for start in range(0, len(rows), WINDOW_ROWS):
            block = only_valid(rows.block(start, start + WINDOW_ROWS))
            if count := len(block["position"]):
                block.setdefault(EXCESS, np.zeros(count, np.float32))
                block |= {name: np.zeros(count, np.uint32) for name in _LINKS}
                section = ROOT_SECTION + 1 + (rows.start + start) // WINDOW_ROWS
                branches.append((section, self._branch(block, share, section)))
        return branches

    def tier(self, cuts: list[RecordSpan], share: float, section: int) -> Branch:
        return self._branch(read_pieces(cuts, self.layout), share, section)

    def root(self, cuts: list[RecordSpan]) -> RecordSpan:
        """Build the first section, which begins with the root."""
        tree = _Tree(read_pieces(cuts, self.layout))
        tree.merge_down_to(_ROOT_CHILDREN)
        tree.crown()
        tree.rehome_strays()
        rows = tree.link(tree.parent >= 0, ROOT_SECTION, first=1)
        return self._spilled(tree, ROOT_SECTION, np.append(tree.top, rows))

    def _branch(self, block: Block, share: float, section: int) -> Branch:
        tree = _Tree(block)
        given = len(tree.top)
        kept = max(1, int(given * share))
        if kept < given:
            tree.merge_down_to(ceil_div(kept, _PAST_THE_CUT))
            tree.rehome_strays()
        is_open = np.append(tree.opened_for(kept), True)
        is_under = ~is_open[tree.parent]
        rows, cut = tree.link(is_under, section), np.flatnonzero(~is_under & ~is_open[:-1])
        tree.widen_smallest(rows)
        cut = cut[np.argsort(tree.place[cut], kind="stable")]
        file = self._spilled(tree, section, np.append(rows, cut)).file
        return Branch(RecordSpan(file, 0, len(rows)), RecordSpan(file, len(rows), len(cut)), given)

    def _spilled(self, tree: "_Tree", section: int, rows: Array) -> RecordSpan:
        file = self.folder / f"section-{section}"
        file.write(records_of(tree.nodes, self.layout).take(rows, axis=0))
        return RecordSpan(file, 0, len(rows))


class _Tree:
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

    def widen_smallest(self, rows: Array) -> None:
        """Widen the smallest merged nodes among these, if they stand for splats of the scan."""
        rows = rows[rows >= self.given]
        if len(rows) and not self.nodes[CHILD_COUNT][: self.given].any():
            least = np.quantile(self.size[rows], _WIDENED_SHARE, method="lower")
            rows = rows[self.size[rows] < least]
            growth = np.minimum(least / self.size[rows], 2)
            self.nodes["log_scale"][rows] += np.log(growth)[:, None]
            opacity = whole_opacity(_taken(self.nodes, rows))
            _set_opacity(self.nodes, rows, np.where(opacity > 1, opacity, opacity / growth))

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

    def link(self, is_held: Array, section: int, first: int = 0) -> Array:
        """Return a section's rows, with families in order of place, and point parents at them."""
        rows = np.flatnonzero(is_held)
        above = self.parent[rows]
        rows = rows[np.argsort(self.place[above] * len(self.parent) - above, kind="stable")]
        starts = np.flatnonzero(np.diff(self.parent[rows], prepend=-1))
        parents = self.parent[rows[starts]]
        links = np.diff(starts, append=len(rows)), first + starts, section
        for name, values in zip(_LINKS, links, strict=True):
            self.nodes[name][parents] = values
        return rows

    def _children(self, parents: Array) -> Array:
        return np.bincount(parents + 1, minlength=len(self.parent) + 1)[1:]

    def _merged(self, level: Block, count: int) -> tuple[Block, Block]:
        """Merge the top to `count` nodes. Return those, and the new ones among them."""
        shapes = shapes_of(level)
        if level[EXCESS].any():
            rows = np.flatnonzero((level[EXCESS] > 0) & (level["opacity_logit"] == np.inf))
            shapes[rows, OPACITY] = np.minimum(1 + level[EXCESS][rows], MOST_OPACITY)
        group = choose_groups(level, shapes, count)
        shapes[:, OPACITY] /= _DIMMING
        coarser = merge_groups(level, shapes, group, count)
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


def _set_opacity(block: Block, rows: Array, opacity: Array) -> None:
    for name, values in split_opacity(np.minimum(opacity, MOST_OPACITY)).items():
        block[name][rows] = values


def _taken(block: Block, rows: Array) -> Block:
    return {name: values.take(rows, axis=0) for name, values in block.items()}
