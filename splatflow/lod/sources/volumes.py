"""Bounding volumes: reading them, their size, and the form in which a kernel tests them.

A volume is 13 numbers: its kind, then the numbers of 3D Tiles, padded with zeros.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from splatflow.core.arrays import Array
from splatflow.formats.damage import DamagedError
from splatflow.place.globe import to_ecef

Volume = tuple[float, ...]

UNKNOWN, BOX, SPHERE, REGION = 0, 1, 2, 3
NO_VOLUME: Volume = (UNKNOWN,) + (0.0,) * 12
FENCE_WIDTH, FENCE_ANCESTOR = 17, 16

_KINDS = {"box": (BOX, 12), "region": (REGION, 6), "sphere": (SPHERE, 4)}
# Far enough from overflow that a volume under a transform can still be squared.
_LARGEST = 1e50


def finite_numbers(values: Any, count: int, what: str) -> tuple[float, ...]:
    try:
        numbers = tuple(map(float, values))
    except (TypeError, ValueError, OverflowError):
        numbers = ()
    if len(numbers) != count or not math.hypot(*numbers) < _LARGEST:
        raise DamagedError(f"has {values!r:.80} as {what}, which must be {count} finite numbers")
    return numbers


def parse_volume(field: dict[str, Any] | None) -> Volume:
    """Return a tile's volume, or `NO_VOLUME` where only an extension (S2 cells) gives one."""
    for key, (kind, count) in _KINDS.items():
        if field and key in field:
            return (kind, *finite_numbers(field[key], count, f"a {key}"), *NO_VOLUME[1 + count :])
    return NO_VOLUME


def box_volume(low: Sequence[float], high: Sequence[float]) -> Volume:
    x, y, z = ((b - a) / 2 for a, b in zip(low, high, strict=True))
    return (BOX, low[0] + x, low[1] + y, low[2] + z, x, 0, 0, 0, y, 0, 0, 0, z)


def subdivided(root: Volume, level: int, cell: Sequence[int]) -> Volume:
    """Return the volume of an implicit tile. With two coordinates the third axis stays whole."""
    share = 0.5**level
    numbers = list(root)
    if root[0] == BOX:
        for axis, index in enumerate(cell):
            shift = (2 * index + 1) * share - 1
            for component in range(3):
                half = root[4 + 3 * axis + component]
                numbers[1 + component] += half * shift
                numbers[4 + 3 * axis + component] = half * share
    elif root[0] == REGION:
        extents = (longitude_span(root[1], root[3]), root[4] - root[2], root[6] - root[5])
        for (low, high), extent, index in zip(
            ((1, 3), (2, 4), (5, 6)), extents, cell, strict=False
        ):
            numbers[low] = root[low] + extent * share * index
            numbers[high] = numbers[low] + extent * share
    else:
        return NO_VOLUME if level else root
    return tuple(numbers)


def in_world(volumes: Array, transforms: Array) -> Array:
    """Apply (n, 4, 4) transforms to (n, 13) volumes. Regions ignore them."""
    linear, world = transforms[:, :3, :3], volumes.copy()
    vectors = volumes[:, 1:].reshape(-1, 4, 3) @ linear.transpose(0, 2, 1)
    vectors[:, 0] += transforms[:, :3, 3]
    boxes, spheres = volumes[:, 0] == BOX, volumes[:, 0] == SPHERE
    world[boxes, 1:] = vectors[boxes].reshape(-1, 12)
    world[spheres, 1:4] = vectors[spheres, 0]
    world[spheres, 4] *= np.linalg.norm(linear[spheres], axis=1).max(axis=1)
    return world


def longest_sides(world: Array) -> Array:
    """Return the longest side of each volume's box, or NaN. A region's sides are its chords."""
    kind, regions = world[:, 0], world[:, 0] == REGION
    box = 2 * np.linalg.norm(world[:, 4:].reshape(-1, 3, 3), axis=2).max(axis=1)
    sides = np.select([kind == BOX, kind == SPHERE], [box, 2 * world[:, 4]], np.nan)
    west, south, east, north, bottom, top = world[regions, 1:7].T
    widest = np.clip(0, south, north)
    span = np.minimum(longitude_span(west, east), np.pi)
    width = np.linalg.norm(region_point(span, widest, top) - region_point(0, widest, top), axis=1)
    length = np.linalg.norm(region_point(0, north, top) - region_point(0, south, top), axis=1)
    sides[regions] = np.max([width, length, top - bottom], axis=0)
    return np.asarray(sides)


def fences(world: Array) -> Array:
    """Return (n, 17) rows for the kernel, each led by its kind.

    A box has its centre, three unit face normals and three half extents. A sphere has its centre
    and radius. A region has the cosine and sine of its middle longitude, of half its width, of its
    south and of its north, and then its two heights. Last comes the row of the ancestor whose
    volume it is, or -1.
    """
    rows = np.zeros((len(world), FENCE_WIDTH))
    rows[:, :5], rows[:, FENCE_ANCESTOR] = world[:, :5], -1
    boxes, regions = world[:, 0] == BOX, world[:, 0] == REGION
    if boxes.any():
        # Axes may be skewed, or zero for a flat tile: a sliver of thickness makes them invertible.
        left, lengths, right = np.linalg.svd(world[boxes, 4:].reshape(-1, 3, 3))
        lengths = np.maximum(lengths, 1e-9 * lengths[:, :1] + 1e-30)
        normals = (left / lengths[:, None, :]) @ right
        halves = 1 / np.linalg.norm(normals, axis=2)
        rows[boxes, 4:13] = (normals * halves[:, :, None]).reshape(-1, 9)
        rows[boxes, 13:16] = halves
    if regions.any():
        west, south, east, north = world[regions, 1:5].T
        half = longitude_span(west, east) / 2
        angles = np.stack([west + half, half, south, north], axis=1)
        rows[regions, 1:9:2], rows[regions, 2:9:2] = np.cos(angles), np.sin(angles)
        rows[regions, 9:11] = world[regions, 5:7]
    return rows


def longitude_span(west: Any, east: Any) -> Any:
    return east - west + 2 * math.pi * (east < west)


def region_point(longitude: Any, latitude: Any, height: Any) -> Array:
    """Return Earth-centred coordinates, for angles in radians as regions have them."""
    return to_ecef(np.degrees(longitude), np.degrees(latitude), height)
