"""Choose the bounding volumes to replace, and fit boxes to the measured content."""

from itertools import product
from typing import NamedTuple

import numpy as np

from splatflow.core.arrays import Array
from splatflow.lod.judge.cameras import volume_corners
from splatflow.lod.judge.tree import TileTree
from splatflow.lod.report.result import Audit
from splatflow.lod.sources.hierarchy import tile_spans
from splatflow.lod.sources.volumes import BOX, REGION, SPHERE, fences, in_world, longitude_span
from splatflow.place.globe import RADIUS, from_ecef

OUTSIDE, OUTSIDE_ANCESTOR = "ContentOutsideBoundingVolume", "ContentOutsideAncestorVolume"
LOOSE = "BoundingVolumeTooLoose"
# Of the longest side, since viewers place vertices in float32. It also gives a flat tile a height.
_MARGIN, _LEAST_MARGIN = 1e-4, 1e-6
# A region is curved, so the corners of a box are not enough to test it.
_BOX_POINTS = np.array(list(product((0, 0.5, 1), repeat=3)))


class VolumeRepairs(NamedTuple):
    small: Array
    """Whether content leaves the tile's volume."""
    loose: Array
    contents: list[tuple[int, int]]
    """The row and the index of each content that leaves a volume of its own."""
    left: dict[str, Array]
    """By rule, the tiles that will still break it."""


def volume_repairs(audit: Audit, declared: Array, movable: Array) -> VolumeRepairs:
    """`declared` are the hierarchy's rows, and `movable` flags those whose volume can be set."""
    tree, tiles = audit.viewer.tree, audit.tables.tiles
    outside, strayed, loose = map(audit.breaks, (OUTSIDE, OUTSIDE_ANCESTOR, LOOSE))
    small, stuck = np.zeros((2, tree.count), bool)
    small[tiles["ancestor"][strayed]] = True
    small |= outside & [all(at.volume is None for at in own) for own in declared["contents"]]
    # The tolerance is a share of the volume, so what passed in a loose one may fail in its new one.
    allowed = audit.rules.bounding_volume_tolerance * np.fmin(tiles["node_size"], tree.width)
    overhangs = np.fmax(tiles["outside"], tiles["outside_ancestor"]) > allowed
    overhangs &= not {OUTSIDE, OUTSIDE_ANCESTOR} <= set(audit.rules.ignore)
    tested, contents = np.zeros(tree.count, bool), []
    while (due := (outside | strayed | (small | loose) & movable & overhangs) & ~tested).any():
        tested |= due
        for rows in (np.flatnonzero(due[span]) + span.start for span in tile_spans(tree.count)):
            contents += _contents_outside(tree, declared, rows[movable[rows]], allowed)
            above = rows
            while len(rows):
                leaves = _overhang(tree, rows, declared["volume"][above]) > allowed[rows]
                small[above[leaves]] = True
                stuck[rows[leaves & ~movable[above] & (above != rows)]] = True
                going = tree.parent[above] >= 0
                rows, above = rows[going], tree.parent[above[going]]
    left = {OUTSIDE: outside & ~movable, OUTSIDE_ANCESTOR: strayed & stuck, LOOSE: loose & ~movable}
    return VolumeRepairs(small & movable, loose & movable, contents, left)


def extents_to_hold(tree: TileTree) -> tuple[Array, Array]:
    """Return the corners of all content in and below each tile. A missing file keeps its volume."""
    low, high = (np.array(tree.tiles[f"aligned_{side}"]) for side in ("low", "high"))
    missing = np.flatnonzero(tree.tiles["missing_count"] > 0)
    # The row that stands for a damaged index file has no volume.
    owners = np.where(tree.tiles["volume_shape"][missing] == "", tree.parent[missing], missing)
    kept = volume_corners(tree, owners.clip(0))
    low[missing], high[missing] = np.fmin(low[missing], kept[0]), np.fmax(high[missing], kept[1])
    return tree.gathered(low, np.fmin), tree.gathered(high, np.fmax)


def fitted_box(low: Array, high: Array, axes: Array, transform: Array) -> list[float]:
    """Return the `box`, in a tile's own space, that has these corners along `axes` in the world."""
    half = (high - low) / 2 + max(_MARGIN * (high - low).max(), _LEAST_MARGIN)
    world = np.vstack([(low + high) / 2 @ axes - transform[:3, 3], axes * half[:, None]])
    box = np.linalg.solve(transform[:3, :3], world.T).T
    decimals = 8 - int(np.floor(np.log10(np.abs(box[1:]).max())))
    return [round(value, decimals) + 0.0 for value in box.ravel().tolist()]


def _contents_outside(
    tree: TileTree, declared: Array, rows: Array, allowed: Array
) -> list[tuple[int, int]]:
    found = []
    for row in rows.tolist():
        for index, content in enumerate(declared["contents"][row]):
            if content.volume and tree.tiles["outside"][row] > allowed[row]:
                volume = in_world(np.array([content.volume]), declared["transform"][row][None])
                if _overhang(tree, np.array([row]), volume)[0] > allowed[row]:
                    found.append((row, index))
    return found


def _overhang(tree: TileTree, rows: Array, volumes: Array) -> Array:
    """Return how far the box around each tile's own content leaves a volume."""
    low, high = (tree.tiles[f"aligned_{side}"][rows, None] for side in ("low", "high"))
    points, fence = (low + (high - low) * _BOX_POINTS) @ tree.axes, fences(volumes)
    offsets = points - fence[:, None, 1:4]
    along = np.abs(offsets @ fence[:, 4:13].reshape(-1, 3, 3).transpose(0, 2, 1))
    longitude, latitude, height = from_ecef(points)
    west, south, east, north, bottom, top = volumes[:, 1:7].T[..., None]
    half, latitude = longitude_span(west, east) / 2, np.radians(latitude)
    turn = np.abs((np.radians(longitude) - west - half + np.pi) % (2 * np.pi) - np.pi)
    angle = np.max([(turn - half) * np.cos(latitude), south - latitude, latitude - north], axis=0)
    by_kind = {
        BOX: (along - fence[:, None, 13:16]).max(axis=2),
        SPHERE: np.linalg.norm(offsets, axis=2) - fence[:, 4:5],
        REGION: np.max([angle * RADIUS, bottom - height, height - top], axis=0),
    }
    chosen = np.select([volumes[:, :1] == kind for kind in by_kind], [*by_kind.values()])
    return np.asarray(chosen.max(axis=1))
