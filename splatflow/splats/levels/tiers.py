"""Build a tree of splats out of core, in tiers.

A task merges up to a window of nodes, and cuts the result as a viewer would from afar. The nodes on
the cut go on to the next tier, and those under it are a *section*: a run of the file that belongs
to one place, and that no view needs until it sees the cut's size there.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from splatflow.core.sizes import ceil_div
from splatflow.formats.rad.container import CHUNK_ROWS
from splatflow.formats.rad.values import displaced_by_float16, shift_to_zero
from splatflow.formats.splat_values import EXCESS, Array, Block
from splatflow.splats.cloud import WINDOW_ROWS
from splatflow.splats.levels.nodes import LEAST_SIZE, LINKS, NodeTree
from splatflow.splats.levels.table import records_of
from splatflow.splats.levels.windows import RecordSpan, read_pieces
from splatflow.splats.sort.records import Lossless, RecordField, Rows
from splatflow.splats.validity import only_valid
from splatflow.storage.location import Location

if TYPE_CHECKING:
    from splatflow.splats.levels.refit.viewing import Viewing

ROOT_SECTION = 0
TIER_RATIO = 4
NODES_PER_SPLAT = 1.42
"""As is usual, for plans. It is at most 1.5."""

# So many, with all that is merged from them, fit the first chunk.
_MOST_UNDER_ROOT = 2 * CHUNK_ROWS // 3 - 1000
_ROOT_CHILDREN = 16
# Merging goes on to this share of a cut, which can then take coarser nodes where they are small.
_PAST_THE_CUT = 6
_FEWEST_REFITTED = 256


class Branch(NamedTuple):
    """What a task leaves in scratch."""

    section: RecordSpan
    cut: RecordSpan
    displaced: int
    """How many of the nodes that it was given float16 would displace."""


def node_layout(splats: Lossless) -> Lossless:
    columns, words = dict(splats.columns), splats.words
    for name in (EXCESS, LEAST_SIZE, *LINKS):
        if name not in columns:
            columns[name] = RecordField(words, (), "uint32" if name in LINKS else "float32")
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
    viewing: "Viewing | None" = None
    """Given if merged nodes are to be refitted."""

    def windows(self, rows: Rows, share: float) -> list[tuple[int, Branch]]:
        """Build the lowest tier of a range, by section. A window with no valid splat has none."""
        branches = []
        for start in range(0, len(rows), WINDOW_ROWS):
            block = only_valid(rows.block(start, start + WINDOW_ROWS))
            if count := len(block["position"]):
                block.setdefault(EXCESS, np.zeros(count, np.float32))
                block[LEAST_SIZE] = np.zeros(count, np.float32)
                block |= {name: np.zeros(count, np.uint32) for name in LINKS}
                section = ROOT_SECTION + 1 + (rows.start + start) // WINDOW_ROWS
                branches.append((section, self._branch(block, share, section)))
        return branches

    def tier(self, cuts: list[RecordSpan], share: float, section: int) -> Branch:
        return self._branch(read_pieces(cuts, self.layout), share, section)

    def root(self, cuts: list[RecordSpan]) -> tuple[RecordSpan, Array]:
        """Build the first section, which begins with the root. Add the scene's `shift_to_zero`."""
        tree = NodeTree(read_pieces(cuts, self.layout))
        shift = shift_to_zero(tree.nodes["position"])
        tree.merge_down_to(_ROOT_CHILDREN)
        tree.crown()
        tree.rehome_strays()
        if self.viewing:
            tree.refit(tree.given // 2, min(_FEWEST_REFITTED, tree.given // 2), self.viewing)
        rows = tree.link(tree.parent >= 0, ROOT_SECTION, first=1)
        tree.choose_least_size(rows)
        return self._spilled(tree, ROOT_SECTION, np.append(tree.top, rows)), shift

    def _branch(self, block: Block, share: float, section: int) -> Branch:
        displaced = np.count_nonzero(displaced_by_float16(block["position"], block["log_scale"]))
        tree = NodeTree(block)
        given = len(tree.top)
        kept = max(1, int(given * share))
        if kept < given:
            tree.merge_down_to(ceil_div(kept, _PAST_THE_CUT))
            tree.rehome_strays()
            if self.viewing:
                tree.refit(given // 2, kept, self.viewing)
        is_open = np.append(tree.opened_for(kept), True)
        is_under = ~is_open[tree.parent]
        rows, cut = tree.link(is_under, section), np.flatnonzero(~is_under & ~is_open[:-1])
        tree.choose_least_size(np.append(rows, cut))
        cut = cut[np.argsort(tree.place[cut], kind="stable")]
        file = self._spilled(tree, section, np.append(rows, cut)).file
        spans = RecordSpan(file, 0, len(rows)), RecordSpan(file, len(rows), len(cut))
        return Branch(*spans, int(displaced))

    def _spilled(self, tree: NodeTree, section: int, rows: Array) -> RecordSpan:
        file = self.folder / f"section-{section}"
        file.write(records_of(tree.nodes, self.layout).take(rows, axis=0))
        return RecordSpan(file, 0, len(rows))
