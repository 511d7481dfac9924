"""Bounding volumes as oriented boxes, and the axes along which an asset is best measured."""

from typing import Any

import numpy as np

from splatflow.formats.gltf.buffers import Array
from splatflow.formats.tiles.content import EARTH_RADIUS, POLAR_RADIUS
from splatflow.lod.sources.volumes import BOX, REGION, SPHERE, longitude_span

_SQUASH = (POLAR_RADIUS / EARTH_RADIUS) ** 2
_NEAR_THE_GROUND = 100_000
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


def on_earth(point: Array) -> bool:
    distance = np.linalg.norm(point)
    return bool(POLAR_RADIUS - _NEAR_THE_GROUND < distance < EARTH_RADIUS + _NEAR_THE_GROUND)


def cartesian(longitude: Any, latitude: Any, height: Any) -> Array:
    radius = EARTH_RADIUS / np.sqrt(1 - (1 - _SQUASH) * np.sin(latitude) ** 2)
    axial, z = (radius + height) * np.cos(latitude), (radius * _SQUASH + height) * np.sin(latitude)
    return np.stack([axial * np.cos(longitude), axial * np.sin(longitude), z], axis=-1)


def geodetic(points: Array) -> tuple[Array, Array, Array]:
    """Return longitude, latitude and height, by Bowring's formula."""
    a, b, (x, y, z) = EARTH_RADIUS, POLAR_RADIUS, points.T
    axial = np.hypot(x, y)
    angle = np.arctan2(z * a, axial * b)
    latitude = np.arctan2(
        z + (a * a / b - b) * np.sin(angle) ** 3, axial - (a - b * b / a) * np.cos(angle) ** 3
    )
    cos, sin = np.cos(latitude), np.sin(latitude)
    return np.arctan2(y, x), latitude, axial * cos + z * sin - np.hypot(a * cos, b * sin)


def east_north_up(longitude: Any, latitude: Any) -> Array:
    """Return the three directions as the rows of (..., 3, 3)."""
    cos, sin, flat, rise = np.cos(longitude), np.sin(longitude), np.cos(latitude), np.sin(latitude)
    rows = [[-sin, cos, 0 * cos], [-rise * cos, -rise * sin, flat], [flat * cos, flat * sin, rise]]
    return np.moveaxis(np.array(rows), (0, 1), (-2, -1))


def asset_axes(root: Array) -> Array:
    """Return three unit rows that follow the root's box, nearest to east, north and up.

    A box in world axes would overstate a tile that lies aslant, as every tile on the Earth does.
    """
    if not np.isfinite(root).all():
        return np.eye(3)
    placed = on_earth(root[0])
    usual = east_north_up(*geodetic(root[0])[:2]) if placed else np.eye(3)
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
    origin, axes = cartesian(longitude, latitude, 0), east_north_up(longitude, latitude)
    rim = [
        *((west, at, top) for at in (south, np.clip(0, south, north), north)),
        *((longitude, at, top) for at in (south, north)),
        *((west, at, bottom) for at in (south, north)),
    ]
    local = np.array([np.einsum("nij,nj->ni", axes, cartesian(*at) - origin) for at in rim])
    low, high = local.min(axis=0), local.max(axis=0)
    high[:, 0], high[:, 2] = -low[:, 0], top
    centres = origin + np.einsum("ni,nij->nj", (low + high) / 2, axes)
    boxes = np.concatenate([centres[:, None], axes * (high - low)[:, :, None] / 2], axis=1)
    wide = span > np.pi
    boxes[wide, 0], boxes[wide, 1:] = 0, (EARTH_RADIUS + top[wide, None, None]) * np.eye(3)
    return boxes
