"""Cesium's quantized-mesh 1.0, with the extension for vertex normals."""

import math
import struct
from typing import Any

import numpy as np

from splatflow.core.arrays import Array, Doubles
from splatflow.core.jit import inline, kernel
from splatflow.place.globe import ECCENTRICITY_SQUARED, POLAR_RADIUS, RADIUS

LAST = 32767
_NORMALS = 1
_FAR = 1e6  # Earth radii. No nearer point stands for a hemisphere.


def encode(
    heights: Array,
    vertices: Array,
    indices: Array,
    corner: tuple[float, float],
    cell: float,
    reach: tuple[float, float],
) -> list[Any]:
    """Return the buffers of a tile whose vertices are nodes of a square grid.

    Args:
        heights: The grid, north up, with one more node all round for the normals.
        vertices: The (row, column) of each, not counting that margin. Under 65,536.
        indices: Counter-clockwise triangles, which first use the vertices in their order.
        corner: The longitude and latitude of the tile's north-west corner, in radians.
        cell: The angle between nodes.
        reach: Heights that the tile's range must include.
    """
    count, cells, inner = len(vertices), len(heights) - 3, heights[1:-1, 1:-1]
    low = float(np.float32(min(inner.min(), reach[0])))
    high = float(np.float32(max(inner.max(), reach[1])))
    places, normals = np.empty((3, count), "<u2"), np.empty((count, 2), np.uint8)
    points, codes, volume = np.empty((count, 3)), np.empty(indices.size, "<u2"), np.empty(7)
    _code_vertices(places, normals, points, heights, vertices, *corner, cell, low, high)
    _code_indices(codes, indices)
    _enclose(volume, points)
    buffers = [struct.pack("<3d2f7dI", *volume[:3], low, high, *volume, count), places]
    buffers += [struct.pack("<I", indices.size // 3), codes]
    rows, columns = vertices.T
    for is_on_edge in (columns == 0, rows == cells, columns == cells, rows == 0):
        edge = is_on_edge.nonzero()[0].astype("<u2")
        buffers += [struct.pack("<I", edge.size), edge]
    return [*buffers, struct.pack("<BI", _NORMALS, normals.size), normals]


@inline
def _zigzag(change: int) -> int:
    return (change << 1) ^ (change >> 63)


@kernel
def _code_vertices(
    places: Array,
    normals: Array,
    points: Doubles,
    heights: Array,
    vertices: Array,
    west: float,
    north: float,
    cell: float,
    low: float,
    high: float,
) -> None:
    cells = heights.shape[0] - 3
    angles = np.empty((cells + 1, 5))
    for k in range(cells + 1):
        angles[k, 0], angles[k, 1] = math.cos(west + k * cell), math.sin(west + k * cell)
        angles[k, 2], angles[k, 3] = math.cos(north - k * cell), math.sin(north - k * cell)
        angles[k, 4] = RADIUS / math.sqrt(1 - ECCENTRICITY_SQUARED * angles[k, 3] ** 2)
    scale, pitch = LAST / (high - low) if high > low else 0.0, LAST / cells
    last_u = last_v = last_w = 0
    for k in range(len(vertices)):
        i, j = vertices[k, 0], vertices[k, 1]
        height = heights[i + 1, j + 1]
        u, v = int(j * pitch + 0.5), int((cells - i) * pitch + 0.5)
        w = int((height - low) * scale + 0.5)
        places[0, k], places[1, k] = _zigzag(u - last_u), _zigzag(v - last_v)
        places[2, k] = _zigzag(w - last_w)
        last_u, last_v, last_w = u, v, w
        cos, sin = angles[j, 0], angles[j, 1]
        flat, rise, across = angles[i, 2], angles[i, 3], angles[i, 4]
        points[k, 0], points[k, 1] = (across + height) * flat * cos, (across + height) * flat * sin
        points[k, 2] = (across * (1 - ECCENTRICITY_SQUARED) + height) * rise
        # The normal in east, north and up, times the length of two cells along the row.
        narrowing = max(flat, cell)
        east, up = heights[i + 1, j] - heights[i + 1, j + 2], 2 * cell * across * narrowing
        northward = (heights[i + 2, j + 1] - heights[i, j + 1]) * narrowing
        outward = up * flat - northward * rise
        x, y, z = outward * cos - east * sin, outward * sin + east * cos, up * rise
        z += northward * flat
        unit = 1 / (abs(x) + abs(y) + abs(z))
        x, y = x * unit, y * unit
        if z < 0:
            x, y = math.copysign(1 - abs(y), x), math.copysign(1 - abs(x), y)
        normals[k, 0], normals[k, 1] = int(127.5 * x + 128), int(127.5 * y + 128)


@kernel
def _code_indices(codes: Array, indices: Array) -> None:
    highest = 0
    for k in range(indices.size):
        codes[k] = highest - indices[k]
        highest = max(highest, indices[k] + 1)


@kernel
def _enclose(volume: Doubles, points: Doubles) -> None:
    """Find a sphere around the points, and a point that the horizon hides only after them all."""
    for axis in range(3):
        least = most = points[0, axis]
        for k in range(len(points)):
            least, most = min(least, points[k, axis]), max(most, points[k, axis])
        volume[axis] = (least + most) / 2
    # That point is in a space where the ellipsoid is the unit sphere.
    wide, tall = 1 / RADIUS, 1 / POLAR_RADIUS
    a, b, c = volume[0] * wide, volume[1] * wide, volume[2] * tall
    length = math.sqrt(a * a + b * b + c * c)
    a, b, c, furthest, nearness = a / length, b / length, c / length, 0.0, 1.0
    for k in range(len(points)):
        x, y, z = points[k, 0], points[k, 1], points[k, 2]
        furthest = max(furthest, (x - volume[0]) ** 2 + (y - volume[1]) ** 2 + (z - volume[2]) ** 2)
        x, y, z = x * wide, y * wide, z * tall
        squared, along = x * x + y * y + z * z, x * a + y * b + z * c
        if squared < 1:
            nearness = min(nearness, along / math.sqrt(squared))
        else:
            aside = max(squared - along * along, 0.0)
            nearness = min(nearness, (along - math.sqrt(aside * (squared - 1))) / squared)
    distance = 1 / max(nearness, 1 / _FAR)
    volume[3] = math.sqrt(furthest) * (1 + 1e-4)  # Rounding moves the vertices.
    volume[4], volume[5], volume[6] = a * distance, b * distance, c * distance
