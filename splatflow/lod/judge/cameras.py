"""The cameras whose views are costed: three that suit any asset, or the user's own."""

import math
from typing import NamedTuple

import numpy as np

from splatflow.core.arrays import Array
from splatflow.core.errors import SplatflowError
from splatflow.lod.judge.tree import TileTree
from splatflow.lod.rules import LodRules
from splatflow.place.globe import east_north_up, is_near_the_ground, to_ecef

# Ground is at least this much wider than it is high, whichever axis its maker took for up.
_FLATNESS = 3
_EYE_HEIGHT = 0.1
"""Above the finest tile, as a share of its width."""
_FLOATER_SHARE, _FLOATER_SPREAD = 0.01, 3
"""So few points at each side are left out of the frame, if they widen it so many times."""
_STRAY_GAP = 10
"""Tiles this many times as far out as all before them are left out of the frame."""

COMPASSES = np.array(
    [[[0, 1, 0], [0, 0, 1], [1, 0, 0]], [[1, 0, 0], [0, 0, -1], [0, 1, 0]], np.eye(3)]
)
"""East, north and up, for each axis that may be up."""


class LodCamera(NamedTuple):
    """A camera in world space."""

    name: str
    eye: Array
    target: Array
    up: Array

    def planes(self, rules: LodRules) -> Array:
        """Return the inward normals of the frustum's planes, which all pass through the eye."""
        forward = _unit(self.target - self.eye)
        right = np.cross(forward, self.up)
        tall = math.tan(rules.reference_field_of_view / 2)
        sides = ((right, tall * rules.reference_aspect_ratio), (self.up, tall))
        slanted = [_unit(forward * half + sign * way) for way, half in sides for sign in (1, -1)]
        return np.array([forward, *slanted])


def footprints(tree: TileTree) -> tuple[Array, Array]:
    """Return each tile's corners along the asset's axes: its content's, or else its volume's."""
    low, high = (np.array(tree.tiles[f"aligned_{side}"]) for side in ("low", "high"))
    unknown = np.flatnonzero(np.isnan(low[:, 0]))
    low[unknown], high[unknown] = volume_corners(tree, unknown)
    return low, high


def volume_corners(tree: TileTree, rows: Array) -> tuple[Array, Array]:
    boxes = tree.boxes("volume", rows) @ tree.axes.T
    half = np.abs(boxes[:, 1:]).sum(axis=1)
    return boxes[:, 0] - half, boxes[:, 0] + half


def flat_axis(sides: Array) -> int | None:
    """Return the axis across a box that is as flat as ground."""
    thinnest, second, _ = np.argsort(sides, kind="stable")
    return int(thinnest) if sides[thinnest] * _FLATNESS < sides[second] else None


class AssetExtent:
    """Where an asset lies, and which way is up."""

    def __init__(self, tree: TileTree) -> None:
        low, high = footprints(tree)
        placed = np.isfinite(low + high).all(axis=1)
        rows = np.flatnonzero(placed & tree.is_node if (placed & tree.is_node).any() else placed)
        if not len(rows):
            low, high, rows = np.zeros((tree.count, 3)), np.ones((tree.count, 3)), np.arange(1)
        leaves = rows[~tree.refines[rows]] if not tree.refines[rows].all() else rows
        middle, reach = _bulk(low[leaves], high[leaves])
        if math.isfinite(reach):
            rows, leaves = (
                at[(np.maximum(middle - low[at], high[at] - middle) <= reach).all(axis=1)]
                for at in (rows, leaves)
            )
        self.low, self.high = low[rows].min(axis=0), high[rows].max(axis=0)
        """Along the tree's axes."""
        points = tree.tiles["splat_count" if tree.tables.is_streamed else "point_count"][leaves]
        if points.any() and not np.any(tree.tiles.get("triangle_count", 0)):
            bulk = _least_but_few(low[leaves], points), -_least_but_few(-high[leaves], points)
            if (self.high - self.low).max() > _FLOATER_SPREAD * (bulk[1] - bulk[0]).max():
                self.low, self.high = bulk
        sides, middle = self.high - self.low, (self.low + self.high) / 2
        self.centre, self.radius = middle @ tree.axes, float(np.linalg.norm(sides)) / 2 or 1.0
        up = 1 if tree.tables.kind in ("glTF", "streamed SOG", "Spark .rad") else 2
        if (thin := flat_axis(sides)) is not None and not is_near_the_ground(self.centre):
            up = thin
        self.compass = COMPASSES[up]
        """East, north and up, in terms of the tree's axes."""
        self._directions = self.compass @ tree.axes
        # By its farthest corner, since a tile of floaters is centred too, and is no surface.
        apart = np.maximum(middle - low[leaves], high[leaves] - middle) @ self.compass[:2].T
        leaf = leaves[np.linalg.norm(apart, axis=1).argmin()]
        spot = (low[leaf] + high[leaf]) / 2
        spot[up] = high[leaf, up]
        self._spot = spot @ tree.axes
        self._spot_width = float((high[leaf] - low[leaf]).max()) or self.radius

    def cameras(self, rules: LodRules) -> list[LodCamera]:
        given = [np.reshape(numbers, (-1, 3)) for numbers in rules.cameras]
        if rules.geographic_cameras and np.linalg.norm(self.centre) + self.radius < 6e6:
            raise SplatflowError(
                "A geographic camera needs an asset that is placed on the Earth, and this one is "
                "not. Give the camera in the asset's own coordinates (--camera)."
            )
        for numbers in rules.geographic_cameras:
            given.append(to_ecef(*np.reshape(numbers, (-1, 3)).T))
        if given:
            return [self._aimed(f"camera {n}", *points) for n, points in enumerate(given, 1)]
        narrowest = math.tan(rules.reference_field_of_view / 2) * min(
            rules.reference_aspect_ratio, 1
        )
        far = self.radius / math.sin(math.atan(narrowest))
        near = 2 * _EYE_HEIGHT * self._spot_width
        return [
            self._looking_north("whole asset", self.centre, far, pitch=45),
            self._looking_north("part way in", self._spot, math.sqrt(far * near), pitch=45),
            self._looking_north("at the surface", self._spot, near, pitch=30),
        ]

    def _directions_at(self, point: Array) -> Array:
        return east_north_up(point).T if is_near_the_ground(point) else self._directions

    def _looking_north(self, name: str, target: Array, distance: float, pitch: float) -> LodCamera:
        back = np.array([0, -math.cos(math.radians(pitch)), math.sin(math.radians(pitch))])
        return self._aimed(name, target + distance * back @ self._directions_at(target), target)

    def _aimed(self, name: str, eye: Array, target: Array | None = None) -> LodCamera:
        target = self.centre if target is None else target
        _, north, up = self._directions_at(target)
        if np.array_equal(eye, target):
            target = eye + north * (self.radius + 1e-6 * np.linalg.norm(eye))
        forward = _unit(target - eye)
        right = _unit(np.cross(forward, north if abs(forward @ up) > 0.9999 else up))
        return LodCamera(name, eye, target, np.cross(right, forward))


def _bulk(low: Array, high: Array) -> tuple[Array, float]:
    """Return a centre, and the reach beyond which a third of the boxes at most lie far apart."""
    # The median, but numpy's own takes longer to import `numpy.ma` than the views take in all.
    middle = np.sort((low + high) / 2, axis=0)[[(len(low) - 1) // 2, len(low) // 2]].mean(axis=0)
    nearest = np.maximum(low - middle, middle - high).max(axis=1)
    order = np.argsort(nearest, kind="stable")
    reach = np.maximum.accumulate(np.maximum(middle - low, high - middle).max(axis=1)[order])
    gaps = (nearest[order[1:]] > _STRAY_GAP * reach[:-1]) & (reach[:-1] > 0)
    gaps[: math.ceil(2 * len(order) / 3) - 1] = False
    return middle, _STRAY_GAP * float(reach[gaps.argmax()]) if gaps.any() else math.inf


def _least_but_few(corners: Array, points: Array) -> Array:
    order = np.argsort(corners, axis=0, kind="stable")
    passed = (points[order].cumsum(axis=0) > _FLOATER_SHARE * points.sum()).argmax(axis=0)
    return np.asarray(np.take_along_axis(corners, order, axis=0)[passed, range(3)])


def _unit(vector: Array) -> Array:
    return np.asarray(vector / np.linalg.norm(vector))
