"""Build a tileset's tiles: each parent holds its children's splats, merged to a quarter.

A node's task spills that quarter of its own splats, so a parent only reads its children's in turn.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise, starmap
from typing import Any, NamedTuple

import numpy as np

from splatflow.core.sizes import ceil_div
from splatflow.formats.splat_values import Array, Block
from splatflow.splats.cloud import WINDOW_ROWS
from splatflow.splats.levels.moments import merge_groups
from splatflow.splats.levels.pairing import choose_groups
from splatflow.splats.levels.shapes import shapes_of
from splatflow.splats.levels.splitting import split_wide
from splatflow.splats.levels.table import SplatTable, records_of
from splatflow.splats.levels.tree import LEAF_ROWS, cut_into_leaves, cut_into_siblings
from splatflow.splats.levels.windows import RecordSpan, read_table
from splatflow.splats.sort.records import Lossless, Rows, positions_in
from splatflow.splats.validity import only_valid
from splatflow.storage.location import Location

SHRINKING = 4
MOST_ROWS = 3 * LEAF_ROWS // 2

_MOST_CHILDREN = 8
# Of the distances by which merging moves centres. The largest are those of floaters.
_BLUR_QUANTILE = 0.75
# CesiumJS leaves out splats that are under a pixel wide, which would thin a distant node. So each
# is widened by this share of the node's blur. Chosen by the PSNR of pictures of real captures.
SOFTENING = 0.45


class BuiltTile(NamedTuple):
    name: str
    count: int  # type: ignore[assignment]
    box: Array
    """Around its own splats, and not those below it."""
    coarser: RecordSpan
    """Its splats as its parent shows them."""
    blur: float
    """How far those lie from its own."""
    saved: Any
    wide: int
    """How many of its splats were saved in pieces, for being too wide."""
    shrunk: int
    """How many of those the pieces do not wholly cover."""
    own: RecordSpan | None = None
    """Its splats, if `coarser` is to be refitted to them."""


@dataclass(frozen=True)
class TileBuilder:
    layout: Lossless
    folder: Location
    save: Callable[[str, Block], Any]
    """Writes a node's splats under its name."""
    place: Callable[[Block], Block]
    """Moves the source's splats to the tree's frame."""
    refits: bool = False
    """Whether each `coarser` will be refitted, which then sees to its least width."""

    def leaves(self, rows: Rows) -> list[BuiltTile]:
        nodes = []
        for start in range(0, len(rows), WINDOW_ROWS):
            block = only_valid(self.place(rows.block(start, start + WINDOW_ROWS)))
            if len(splats := SplatTable(records_of(block, self.layout), self.layout)):
                window = (rows.start + start) // WINDOW_ROWS
                edges = [0, *cut_into_leaves(block["position"])]
                parts = {
                    f"0/{window}-{leaf}": (
                        splats.rows(own),
                        {n: at[own] for n, at in block.items()},
                    )
                    for leaf, own in enumerate(starmap(slice, pairwise(edges)))
                }
                nodes += self._nodes(parts, [0.0] * len(parts))
        return nodes

    def parents(
        self, families: dict[str, list[RecordSpan]], blurs: Sequence[float]
    ) -> list[BuiltTile]:
        parts = {name: read_table(at, self.layout) for name, at in families.items()}
        return self._nodes({name: (at, at.block()) for name, at in parts.items()}, blurs)

    def _nodes(
        self, parts: dict[str, tuple[SplatTable, Block]], blurs: Sequence[float]
    ) -> list[BuiltTile]:
        file, nodes, records, start = self.folder / next(iter(parts)), [], [], 0
        for (name, (splats, block)), own_blur in zip(parts.items(), blurs, strict=True):
            position, (shapes, box) = block["position"], shapes_of(splats)
            fewer = ceil_div(len(position), SHRINKING)
            group = choose_groups(shapes, fewer)
            merged = merge_groups(splats, shapes, group, fewer)
            blur = _blur(position, merged.records, group)
            records.append(merged.records)
            softening = 0 if self.refits else SOFTENING * own_blur
            shown, wide, shrunk = split_wide(_softened(block, softening))
            if wide:
                box = shapes_of(SplatTable.of(shown)).box
            coarser, saved = RecordSpan(file, start, fewer), self.save(name, shown)
            node, start = (
                BuiltTile(name, len(position), box, coarser, blur, saved, wide, shrunk),
                start + fewer,
            )
            if self.refits:
                records.append(splats.records)
                node, start = (
                    node._replace(own=RecordSpan(file, start, node.count)),
                    start + node.count,
                )
            nodes.append(node)
        file.write(*records)
        return nodes


def _blur(position: Array, merged: Array, group: Array) -> float:
    moved = positions_in(merged.take(group[::7], axis=0))
    x, y, z = moves = np.subtract(moved.T, position[::7].T, dtype=np.float64, order="C")
    moves *= moves
    squares, rank = x + y + z, _BLUR_QUANTILE * (len(x) - 1)
    squares.sort()
    low, high = squares[math.floor(rank)], squares[math.ceil(rank)]
    return math.sqrt(low + rank % 1 * (high - low))


def _softened(splats: Block, deviation: float) -> Block:
    if not deviation:
        return splats
    variance = np.exp(2 * splats["log_scale"].clip(max=40), dtype=np.float64) + deviation**2
    return splats | {"log_scale": (np.log(variance) / 2).astype(np.float32)}


def siblings(nodes: Sequence[BuiltTile]) -> list[range]:
    """Cut a level into runs of nodes that share a parent."""
    boxes = np.array([node.box for node in nodes])
    counts = np.array([node.coarser.rows for node in nodes])
    return cut_into_siblings(boxes[:, 0], boxes[:, 1], counts, MOST_ROWS, _MOST_CHILDREN)
