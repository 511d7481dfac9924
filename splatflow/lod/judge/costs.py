"""What each view downloads and draws, as the asset stands or after a change."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from splatflow.core.arrays import Array
from splatflow.lod.judge.cameras import AssetExtent
from splatflow.lod.judge.chunks import select_chunks
from splatflow.lod.judge.transitions import Transitions, distance_per_error
from splatflow.lod.judge.traversal import Selection, TilesetTraversal, select_by_distance
from splatflow.lod.judge.tree import TileTree
from splatflow.lod.judge.visibility import visibility_of
from splatflow.lod.measure.textures import TextureSums
from splatflow.lod.rules import LodRules


class Cost(NamedTuple):
    """What a view takes. Requests, bytes and GPU memory count loaded tiles, the rest drawn ones."""

    drawn_tiles: int
    loaded_tiles: int
    requests: int
    bytes: int
    triangles: int
    points: int
    splats: int
    draw_calls: int
    gpu_bytes: int


@dataclass(frozen=True, eq=False)
class ViewCost:
    """One camera, in world space, and what it costs."""

    name: str
    eye: tuple[float, ...]
    target: tuple[float, ...]
    up: tuple[float, ...]
    cost: Cost
    first_picture: Cost
    """The coarsest tiles in view, and the files that lead to them."""
    drawn: Array = field(repr=False)
    """A flag for each tile."""
    loaded: Array = field(repr=False)


class Viewer:
    def __init__(self, tree: TileTree, transitions: Transitions, rules: LodRules) -> None:
        self.tree, self.transitions, self.rules = tree, transitions, rules
        self.site, self.textures = AssetExtent(tree), TextureSums(tree.tiles)
        self._traversal = TilesetTraversal(tree) if tree.tables.is_tileset else None
        self._cameras = self.site.cameras(rules)
        self._visibilities = [visibility_of(tree, camera, rules) for camera in self._cameras]
        self.views = [
            ViewCost(
                camera.name,
                tuple(camera.eye.tolist()),
                tuple(camera.target.tolist()),
                tuple(camera.up.tolist()),
                self._cost(selection),
                self._cost(self._first(selection)),
                selection.drawn,
                selection.loaded,
            )
            for camera, selection in zip(self._cameras, self._selections(), strict=True)
        ]

    def with_errors(self, errors: Array | None = None, top: float | None = None) -> list[Cost]:
        """Return the costs if the tiles, or the tileset itself, had these geometric errors."""
        return list(map(self._cost, self._selections(errors=errors, top=top)))

    def with_distances(self, factors: Array) -> list[Cost]:
        """Return the costs if each level refined at its factor times today's distance."""
        tree = self.tree
        if self._traversal:
            scale = np.where(tree.is_node, factors[tree.level], 1)
            return self.with_errors(tree.tiles["geometric_error"] * scale)
        near = self.transitions.near * factors[tree.level]
        far = self.transitions.far * np.append(1, factors)[tree.level]
        return [
            self._cost(select_by_distance(tree, seen, near, far)) for seen in self._visibilities
        ]

    def with_volumes_fitted(self, fitted: Array) -> list[Cost]:
        return list(map(self._cost, self._selections(fitted=fitted)))

    def _selections(
        self, errors: Array | None = None, top: float | None = None, fitted: Array | None = None
    ) -> list[Selection]:
        tree, visibilities = self.tree, self._visibilities
        if fitted is not None:
            visibilities = [
                visibility_of(tree, camera, self.rules, fitted) for camera in self._cameras
            ]
        if tree.tables.is_rad:
            return [select_chunks(tree, camera, self.rules) for camera in self._cameras]
        if not self._traversal:
            near, far = self.transitions.near, self.transitions.far
            return [select_by_distance(tree, seen, near, far) for seen in visibilities]
        scale = distance_per_error(self.rules)
        reach = scale * (tree.tiles["geometric_error"] if errors is None else errors)
        top = scale * (tree.tiles["tileset_error"][0] if top is None else top)
        return [self._traversal.select(seen, reach, top) for seen in visibilities]

    def _first(self, selection: Selection) -> Selection:
        tree = self.tree
        coarsest = tree.is_node & (tree.coarser < 0)
        if self._traversal:
            coarsest &= selection.loaded
        else:
            coarsest &= tree.gathered(selection.loaded, np.logical_or)
        indexed = selection.indexed & (tree.coarser < 0)
        return Selection(coarsest, coarsest, indexed, selection.splats)

    def _cost(self, selection: Selection) -> Cost:
        tiles, is_streamed = self.tree.tiles, self.tree.tables.is_streamed
        drawn, loaded, indexed = map(np.flatnonzero, selection[:3])
        fetched = loaded
        if self.tree.tables.is_sog:
            # A file comes whole for any of its nodes. Their rows are together, and the first
            # counts its requests.
            files = np.cumsum(tiles["file_count"] > 0)
            fetched = np.flatnonzero(np.isin(files, files[loaded]))

        def total(name: str, rows: Array) -> int:
            return int(tiles[name][rows].sum()) if name in tiles else 0

        images = self.textures.total(selection.loaded)
        splats = total("splat_count", drawn)
        if selection.splats is not None:
            splats = round(selection.splats[drawn].sum())
        return Cost(
            len(drawn),
            len(loaded),
            total("index_count", indexed) + total("file_count", fetched) + images["file_count"],
            total("index_bytes", indexed) + total("byte_count", fetched) + images["file_bytes"],
            total("triangle_count", drawn),
            0 if is_streamed else total("point_count", drawn) - splats,
            splats,
            int(splats > 0) if is_streamed else total("primitive_count", drawn),
            total("geometry_gpu_bytes", fetched) + images["gpu_bytes"],
        )
