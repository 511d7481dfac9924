"""The tiles that a viewer has fetched and draws, once a view that began empty has settled."""

from typing import NamedTuple

import numpy as np

from splatflow.core.arrays import Array
from splatflow.lod.judge.tree import TileTree
from splatflow.lod.judge.visibility import Visibility


class Selection(NamedTuple):
    """The tiles that a view draws and loads, as a flag for each."""

    drawn: Array
    loaded: Array
    indexed: Array
    """Whether the tileset and subtree files that describe it were fetched."""
    splats: Array | None = None
    """How many it adds to the picture, if a viewer may draw only some of a tile's."""


class TilesetTraversal:
    """Follows CesiumJS without its optional shortcuts: skipped levels and the dynamic error."""

    def __init__(self, tree: TileTree) -> None:
        self._tree, tiles = tree, tree.tiles
        self._has_children = tree.any_child(np.ones(tree.count, bool))
        self._missing = tiles["missing_count"] > 0
        # Such a tile is replaced only when all its children are there, in view or not.
        self._waits = tree.is_node & ~tree.adds
        self._opens_file = tree.is_reference | tiles["implicit"] & (tiles["index_count"] > 0)
        self._in_add = (tree.adds & ~tree.is_reference)[tree.parent] & (tree.parent >= 0)
        self._culled_by_children = (
            self._has_children & ~tree.adds & ~tiles["implicit"] & _holds_its_children(tree)
        )

    def select(self, seen: Visibility, reach: Array, tileset_reach: float) -> Selection:
        """A tile refines within its `reach`, and the tileset shows within its own."""
        tree, parent, is_node = self._tree, self._tree.parent, self._tree.is_node
        opens = self._has_children & (tree.is_reference | (reach > seen.distance))
        plain = seen.in_frustum & seen.in_request_volume
        wanted = plain & ~(self._in_add & (reach[parent] <= seen.distance))
        wanted &= ~self._culled_by_children | tree.any_child(plain)
        wanted[0] &= not tileset_reach <= seen.distance[0]
        visible, unready = wanted.copy(), np.where(is_node, self._missing, ~opens)
        for rows in reversed(tree.generations if self._opens_file.any() else ()):
            above = parent[rows]
            unready[above[unready[rows] & ~is_node[above]]] = True
            visible[above[tree.is_reference[above] & ~is_node[above]]] = False
            shown = above[visible[rows]]
            visible[shown] = wanted[shown]
        holds_back = ~seen.in_request_volume | unready & (is_node | self._opens_file)
        refines = opens & tree.any_child(visible) & ~(self._waits & tree.any_child(holds_back))
        visited, awaited, fetched = np.zeros((3, tree.count), bool)
        visited[0], fetched[0] = visible[0], wanted[0]
        for rows in tree.generations:
            above = parent[rows]
            entered = visited[above] & opens[above]
            passes_on = awaited[above] & opens[above] & ~is_node[above]
            awaited[rows] = entered & self._waits[above] | passes_on
            visited[rows], fetched[rows] = entered & visible[rows], entered & wanted[rows]
            refines[rows] &= refines[above]
        fetched |= awaited
        uncovered = refines[parent] | (parent < 0)
        drawn = visited & is_node & ~self._missing & seen.content_in_frustum
        indexed = fetched | (fetched & tree.is_reference)[parent] | (parent < 0)
        return Selection(drawn & (tree.adds | uncovered & ~refines), fetched & is_node, indexed)


def select_by_distance(tree: TileTree, seen: Visibility, near: Array, far: Array) -> Selection:
    """For Cogs assets and streamed SOG. The PlayCanvas engine loads what is behind the eye too."""
    chosen = tree.is_node & (near <= seen.distance) & (seen.distance < far)
    chosen &= tree.tables.is_sog | seen.in_frustum
    return Selection(chosen & (tree.tiles["missing_count"] == 0), chosen, tree.parent < 0)


def _holds_its_children(tree: TileTree) -> Array:
    """The test by which CesiumJS may cull a tile when none of its children is in view."""
    boxed = np.isin(tree.tiles["volume_shape"], ("box", "region"))
    centres, sticks_out = tree.tiles["volume_centre"], ~boxed
    offset = centres - centres[tree.parent]
    apart = np.linalg.norm(offset, axis=1)
    spare = -apart
    for part in "xyz":
        half = np.abs(tree.tiles[f"volume_{part}"])
        spare += np.einsum("ni,ni->n", half[tree.parent] - half, np.abs(offset)) / apart
    return np.asarray(boxed & ~tree.is_reference & ~tree.any_child(sticks_out | (spare <= 0)))
