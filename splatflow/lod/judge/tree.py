"""The table of tiles as a tree, walked one depth at a time."""

from functools import cached_property

import numpy as np

from splatflow.core.arrays import Array
from splatflow.lod.measure.tables import BOX_PARTS, Tables
from splatflow.lod.sources.boxes import asset_axes


class TileTree:
    """The tiles with their parents and depths. Every array has a value for each tile."""

    def __init__(self, tables: Tables) -> None:
        self.tables, self.tiles = tables, tables.tiles
        self.parent: Array = self.tiles["parent"]
        self.count = len(self.parent)
        self._children = np.flatnonzero(self.parent >= 0)
        rows = self._children[np.argsort(self.tiles["depth"][self._children], kind="stable")]
        self.generations = np.split(rows, np.flatnonzero(np.diff(self.tiles["depth"][rows])) + 1)
        """The rows that have a parent, by depth."""
        self.is_node: Array = self.tiles["content_count"] > 0
        """Whether it has content of its own."""
        self.refines = self.any_child(self.gathered(self.is_node, np.logical_or))
        """Whether content lies below it."""
        self.level: Array = np.minimum(self.tiles["level"], tables.level_count - 1)
        """An empty leaf may lie below the finest level, and is reported there."""
        self.coarser = np.full(self.count, -1)
        """The nearest ancestor that has content, or -1."""
        for rows in self.generations:
            above = self.parent[rows]
            self.coarser[rows] = np.where(self.is_node[above], above, self.coarser[above])
        self.adds: Array = self.tiles.get("refine", np.zeros(self.count)) == "ADD"
        self.is_reference: Array = self.tiles.get("external_count", np.zeros(self.count)) > 0
        self.axes = asset_axes(self.boxes("volume", 0)) if tables.is_tileset else np.eye(3)
        """The directions along which `aligned_low` and `aligned_high` were measured."""

    def boxes(self, name: str, rows: Array | slice | int) -> Array:
        """Return the centres and half axes of one kind of volume, as (..., 4, 3)."""
        return np.stack([self.tiles[f"{name}_{part}"][rows] for part in BOX_PARTS], axis=-2)

    @cached_property
    def extent(self) -> tuple[Array, Array]:
        """The corners, along `axes`, of the content in and below each tile, or NaN."""
        low, high = self.tiles["aligned_low"], self.tiles["aligned_high"]
        return self.gathered(low, np.fmin), self.gathered(high, np.fmax)

    @cached_property
    def width(self) -> Array:
        """The longest side of `extent`."""
        return np.asarray((self.extent[1] - self.extent[0]).max(axis=1))

    def any_child(self, flags: Array) -> Array:
        found = np.zeros(self.count, bool)
        found[self.parent[self._children[flags[self._children]]]] = True
        return found

    def gathered(self, values: Array, merge: np.ufunc) -> Array:
        """Merge into each tile's value those of all its descendants."""
        merged = np.array(values)
        for rows in reversed(self.generations):
            merge.at(merged, self.parent[rows], merged[rows])
        return merged

    def below(self, flags: Array) -> Array:
        """Return whether some ancestor is flagged."""
        found = np.zeros(self.count, bool)
        for rows in self.generations:
            found[rows] = found[self.parent[rows]] | flags[self.parent[rows]]
        return found

    def over_finer(self, values: Array) -> Array:
        """Sum the values of the nearest tiles with content below each tile."""
        sums = np.zeros(self.count)
        for rows in reversed(self.generations):
            passed = np.where(self.is_node[rows], values[rows], sums[rows])
            np.add.at(sums, self.parent[rows], passed)
        return sums
