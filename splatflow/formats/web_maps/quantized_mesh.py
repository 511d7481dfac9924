"""Cesium's quantized-mesh 1.0, with the extension for vertex normals."""

import math
import struct
from typing import Any

import numpy as np

from splatflow.core.arrays import Array, Doubles
from splatflow.core.jit import inline, kernel
from splatflow.place.globe import ECCENTRICITY_SQUARED, POLAR_RADIUS, RADIUS

LAST = 32767
_NORMALS, _LANES = 1, 64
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
    count, cells = len(vertices), len(heights) - 3
    places, normals = np.empty((3, count), "<u2"), np.empty(count, "<u2")
    points, volume = np.empty((3, count)), np.empty(7)
    words = np.empty(2 + indices.size + 4 * (cells + 3), "<u2")
    low, high = _code_vertices(places, normals, points, heights, vertices, *corner, cell, *reach)
    length = _code_indices(words, indices, vertices, cells)
    _enclose(volume, points)
    numbers = volume.tolist()
    header = struct.pack("<3d2f7dI", *numbers[:3], low, high, *numbers, count)
    return [header, places, words[:length], struct.pack("<BI", _NORMALS, 2 * count), normals]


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
) -> tuple[float, float]:
    """Return the range of heights, which includes `low` and `high`."""
    cells = heights.shape[0] - 3
    least, most = np.full(cells + 1, low, np.float32), np.full(cells + 1, high, np.float32)
    for row in range(1, cells + 2):
        line = heights[row, 1:]
        for k in range(cells + 1):
            least[k], most[k] = min(least[k], line[k]), max(most[k], line[k])
    low, high = float(least.min()), float(most.max())
    angles = np.empty((cells + 1, 5))
    for k in range(cells + 1):
        angles[k, 0], angles[k, 1] = math.cos(west + k * cell), math.sin(west + k * cell)
        angles[k, 2], angles[k, 3] = math.cos(north - k * cell), math.sin(north - k * cell)
        angles[k, 4] = RADIUS / math.sqrt(1 - ECCENTRICITY_SQUARED * angles[k, 3] ** 2)
    scale, pitch = LAST / (high - low) if high > low else 0.0, LAST / cells
    last_u = last_v = last_w = 0
    # Each vertex's inputs are gathered first, so that the arithmetic runs on whole vectors.
    near = np.empty((8, len(vertices)))
    for k in range(len(vertices)):
        i, j = np.uint32(vertices[k, 0]), np.uint32(vertices[k, 1])
        height = heights[i + 1, j + 1]
        u, v = int(j * pitch + 0.5), int((cells - i) * pitch + 0.5)
        w = int((height - low) * scale + 0.5)
        places[0, k], places[1, k] = _zigzag(u - last_u), _zigzag(v - last_v)
        places[2, k] = _zigzag(w - last_w)
        last_u, last_v, last_w = u, v, w
        near[0, k], near[1, k], near[2, k] = angles[j, 0], angles[j, 1], angles[i, 2]
        near[3, k], near[4, k], near[5, k] = angles[i, 3], angles[i, 4], height
        near[6, k] = heights[i + 1, j] - heights[i + 1, j + 2]
        near[7, k] = heights[i + 2, j + 1] - heights[i, j + 1]
    for k in range(len(vertices)):
        ring = (near[4, k] + near[5, k]) * near[2, k]
        points[0, k], points[1, k] = ring * near[0, k], ring * near[1, k]
        points[2, k] = (near[4, k] * (1 - ECCENTRICITY_SQUARED) + near[5, k]) * near[3, k]
    for k in range(len(vertices)):
        cos, sin, flat, rise = near[0, k], near[1, k], near[2, k], near[3, k]
        # The normal in east, north and up, times the length of two cells along the row.
        narrowing = max(flat, cell)
        east, northward = near[6, k], near[7, k] * narrowing
        up = 2 * cell * near[4, k] * narrowing
        outward = up * flat - northward * rise
        x, y, z = outward * cos - east * sin, outward * sin + east * cos, up * rise
        z += northward * flat
        unit = 1 / (abs(x) + abs(y) + abs(z))
        x, y = x * unit, y * unit
        folded = math.copysign(1 - abs(y), x), math.copysign(1 - abs(x), y)
        x, y = folded[0] if z < 0 else x, folded[1] if z < 0 else y
        normals[k] = np.int32(127.5 * x + 128) | np.int32(127.5 * y + 128) << 8
    return low, high


@kernel
def _code_indices(words: Array, indices: Array, vertices: Array, cells: int) -> int:
    """Write the triangles and then the four edges, each after its count. Return their length."""
    words[0], words[1] = indices.size // 3 & 0xFFFF, indices.size // 3 >> 16
    codes, unused = words[2:], 0
    for k in range(indices.size):
        codes[k] = code = unused - indices[k]
        unused -= (code - 1) >> 63  # 0 takes a new vertex. `max` would compile to a branch.
    rim, count = np.empty(4 * cells + 1, np.uint32), 0
    for k in range(len(vertices)):
        i, j = vertices[k, 0], vertices[k, 1]
        if (min(i, j) == 0) | (max(i, j) == cells):
            rim[count] = k
            count += 1
    end = 2 + indices.size
    for axis, at in ((1, 0), (0, cells), (1, cells), (0, 0)):
        start = end = end + 2
        for k in rim[:count]:
            if vertices[k, axis] == at:
                words[end] = k
                end += 1
        words[start - 2], words[start - 1] = end - start, 0
    return int(end)


@kernel
def _enclose(volume: Doubles, points: Doubles) -> None:
    """Find a sphere around the points, and a point that the horizon hides only after them all."""
    count = points.shape[1]
    for axis in range(3):
        least, most = _range(points[axis])
        volume[axis] = (least + most) / 2
    # That point is in a space where the ellipsoid is the unit sphere.
    (p, q, r), wide, tall = volume[:3], 1 / RADIUS, 1 / POLAR_RADIUS
    a, b, c = p * wide, q * wide, r * tall
    length = math.sqrt(a * a + b * b + c * c)
    a, b, c = a / length, b / length, c / length
    distances, nearness = np.empty(count), np.empty(count)
    for k in range(count):
        x, y, z = points[0, k], points[1, k], points[2, k]
        distances[k] = (x - p) * (x - p) + (y - q) * (y - q) + (z - r) * (z - r)
        x, y, z = x * wide, y * wide, z * tall
        squared, along = x * x + y * y + z * z, x * a + y * b + z * c
        is_under, aside = squared < 1, max(squared - along * along, 0.0)
        root = math.sqrt(squared if is_under else aside * (squared - 1))
        nearness[k] = (along if is_under else along - root) / (root if is_under else squared)
    distance = 1 / max(min(_range(nearness)[0], 1.0), 1 / _FAR)
    volume[3] = math.sqrt(_range(distances)[1]) * (1 + 1e-4)  # Rounding moves the vertices.
    volume[4], volume[5], volume[6] = a * distance, b * distance, c * distance


@inline
def _range(values: Doubles) -> tuple[float, float]:
    """Return the least and the most, by lanes, since a plain loop of floats does not vectorize."""
    least, most = np.full(_LANES, np.inf), np.full(_LANES, -np.inf)
    for start in range(0, values.size, _LANES):
        some = values[start : start + _LANES]
        for k in range(some.size):
            least[k], most[k] = min(least[k], some[k]), max(most[k], some[k])
    return least.min(), most.max()
