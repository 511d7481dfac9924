"""Bounding volumes as oriented boxes, and the axes along which an asset is best measured."""

import numpy as np

from splatflow.core.arrays import Array
from splatflow.lod.sources.volumes import BOX, REGION, SPHERE, longitude_span, region_point
from splatflow.place.globe import RADIUS, east_north_up, is_near_the_ground

# A box that leans more than about 8° on the Earth was not fitted to the ground.
_UPRIGHT = 0.99


def oriented_boxes(volumes: Array) -> Array:
    """Return (n, 4, 3) centres and half axes of boxes around volumes, or NaN for unknown ones."""
    kind, boxes = volumes[:, 0], np.full((len(volumes), 4, 3), np.nan)
    boxes[kind == BOX] = volumes[kind == BOX, 1:].reshape(-1, 4, 3)
    spheres = volumes[kind == SPHERE]
    boxes[kind == SPHERE, 0] = spheres[:, 1:4]
    boxes[kind == SPHERE, 1:] = spheres[:, 4, None, None] * np.eye(3)
    if (kind == REGION).any():
        boxes[kind == REGION] = _around_regions(*volumes[kind == REGION, 1:7].T)
    return boxes


def asset_axes(root: Array) -> Array:
    """Return three unit rows that follow the root's box, nearest to east, north and up.

    A box in world axes would overstate a tile that lies aslant, as every tile on the Earth does.
    """
    if not np.isfinite(root).all():
        return np.eye(3)
    placed = is_near_the_ground(root[0])
    usual = east_north_up(root[0]).T if placed else np.eye(3)
    lengths = np.linalg.norm(root[1:], axis=1)
    if np.count_nonzero(lengths) < 2:
        return usual
    left, _, right = np.linalg.svd(root[1:] / np.where(lengths, lengths, 1)[:, None])
    axes = left @ right
    along = axes @ usual.T
    up = int(np.abs(along[:, 2]).argmax())
    east = max((axis for axis in range(3) if axis != up), key=lambda axis: abs(along[axis, 0]))
    if placed and abs(along[up, 2]) < _UPRIGHT:
        return usual
    x, z = (axes[row] * np.copysign(1, along[row, at]) for row, at in ((east, 0), (up, 2)))
    turned = np.array([x, np.cross(z, x), z])
    return np.eye(3) if np.allclose(turned, np.eye(3), rtol=0, atol=1e-12) else turned


def _around_regions(
    west: Array, south: Array, east: Array, north: Array, bottom: Array, top: Array
) -> Array:
    """The box on the tangent plane at the middle, by which CesiumJS culls a region."""
    span = longitude_span(west, east)
    longitude, latitude = west + span / 2, (south + north) / 2
    origin = region_point(longitude, latitude, 0)
    axes = east_north_up(origin).transpose(0, 2, 1)
    rim = [
        *((west, at, top) for at in (south, np.clip(0, south, north), north)),
        *((longitude, at, top) for at in (south, north)),
        *((west, at, bottom) for at in (south, north)),
    ]
    local = np.array([np.einsum("nij,nj->ni", axes, region_point(*at) - origin) for at in rim])
    low, high = local.min(axis=0), local.max(axis=0)
    high[:, 0], high[:, 2] = -low[:, 0], top
    centres = origin + np.einsum("ni,nij->nj", (low + high) / 2, axes)
    boxes = np.concatenate([centres[:, None], axes * (high - low)[:, :, None] / 2], axis=1)
    wide = span > np.pi
    boxes[wide, 0], boxes[wide, 1:] = 0, (RADIUS + top[wide, None, None]) * np.eye(3)
    return boxes
