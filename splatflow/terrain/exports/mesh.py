"""One tile of terrain as a mesh, and how far samples lie from such a mesh."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from splatflow.core.arrays import Array, Doubles, Floats, Integers
from splatflow.core.jit import kernel
from splatflow.formats.gltf.glb_mesh import encode_draco_glb, encode_glb, index_type
from splatflow.terrain.exports.ground import Ground
from splatflow.terrain.exports.simplify import simplified
from splatflow.terrain.relief import SUN, ColourScale

GROUND_COLOUR = (0.42, 0.4, 0.3)
ROUNDING_SHARE = 0.2  # of a compact mesh's tolerance; simplifying has the rest
MOST_COLOUR_ERROR = 20  # of 255, which keeps coasts where they are


@dataclass(frozen=True)
class TileMesh:
    """A tile's grid of vertices. Arrays are (vertices, 3), in the tileset's frame."""

    shape: tuple[int, int]
    north_up: bool
    heights: Doubles
    points: Doubles
    ups: Doubles
    normals: Doubles

    @classmethod
    def of(
        cls, ground: Ground, heights: Doubles, rows: Integers, columns: Integers, at: list[range]
    ) -> "TileMesh":
        """Take the vertices `at` of a grid, whose vertices are the samples `rows` and `columns`.

        Normals look one vertex further where the grid goes on, so that neighbouring tiles agree.
        """
        down, across = (slice(max(each.start - 1, 0), each.stop + 1) for each in at)
        heights = heights[down, across]
        points, ups = ground.points(rows[down], columns[across], heights)
        shape, top, left = (len(at[0]), len(at[1])), int(at[0].start > 0), int(at[1].start > 0)
        inner, normals = np.s_[top : top + shape[0], left : left + shape[1]], np.empty((*shape, 3))
        _normals(normals, points, top, left, 1.0 if ground.north_up else -1.0)
        if np.isnan(normals).any():  # At a pole a whole row is one point.
            normals = np.where(np.isnan(normals), ups[inner], normals)
        vectors = (each.reshape(-1, 3) for each in (points[inner], ups[inner], normals))
        return cls(shape, ground.north_up, heights[inner].reshape(-1), *vectors)

    def plain_glb(self, skirt: float) -> list[Any]:
        """Return the buffers of a glTF file that has every vertex."""
        triangles, rim = _topology(*self.shape, self.north_up)
        corner = self.points[0] - self.heights[0] * self.ups[0]
        positions = _y_up(self._with_hem(self.points, rim, skirt), corner)
        normals = _y_up(np.concatenate([self.normals, self.normals[rim]]), np.zeros(3))
        translation = corner[0], corner[2], -corner[1]
        return encode_glb(
            positions, normals, triangles, translation=translation, colour=GROUND_COLOUR
        )

    def compact_glb(self, skirt: float, tolerance: float, scale: ColourScale) -> list[Any]:
        """Return those of one that is coloured, and within `tolerance` of that."""
        colours = self._colours(scale)
        values = np.concatenate([self.points, colours], axis=1).reshape(*self.shape, 6)
        triangles = simplified(values, (1 - ROUNDING_SHARE) * tolerance, MOST_COLOUR_ERROR)
        used = np.bincount(triangles.ravel(), minlength=len(colours)) > 0
        rim = _topology(*self.shape, self.north_up)[1]
        rim, numbers = rim[used[rim]], np.cumsum(used) - 1
        points = self._with_hem(self.points[used], rim, skirt)
        triangles = np.concatenate([numbers[triangles], _skirt(numbers[rim], numbers[-1] + 1)])
        colours = np.concatenate([colours[used], colours[rim]]) / 255
        linear = np.where(colours > 0.04045, ((colours + 0.055) / 1.055) ** 2.4, colours / 12.92)
        return encode_draco_glb(
            _y_up(points, corner := points[0]),
            np.rint(255 * linear).astype(np.uint8),
            triangles if self.north_up else triangles[:, ::-1],
            translation=(corner[0], corner[2], -corner[1]),
            # Rounding moves a point by up to 0.87 of this, which leaves room for float32's own.
            step=ROUNDING_SHARE * tolerance,
        )

    def _with_hem(self, points: Doubles, rim: Integers, skirt: float) -> Doubles:
        return np.concatenate([points, self.points[rim] - skirt * self.ups[rim]])

    def _colours(self, scale: ColourScale) -> Doubles:
        """Tint and shade as a preview does, with the sun in each place's own north-west."""
        east = np.cross([0.0, 1.0, 0.0], self.ups)
        east /= np.maximum(np.sqrt((east * east).sum(axis=1, keepdims=True)), 1e-9)
        sun = SUN[0] * east + SUN[1] * np.cross(self.ups, east) + SUN[2] * self.ups
        light = np.maximum((self.normals * sun).sum(axis=1), 0)
        colours = scale.tint(self.heights) * scale.brightness(self.heights, light)[:, None]
        return np.asarray(np.clip(colours, 0, 255))


@lru_cache(maxsize=8)
def _topology(rows: int, columns: int, north_up: bool) -> tuple[Array, Integers]:
    """Return the triangles of a grid and its skirt, and the vertices that the skirt hangs from."""
    grid = np.arange(rows * columns).reshape(rows, columns)
    rim = np.concatenate([grid[:-1, 0], grid[-1, :-1], grid[:0:-1, -1], grid[0, :0:-1]])
    cells = _halves(grid[:-1, :-1], grid[1:, :-1], grid[1:, 1:], grid[:-1, 1:])
    triangles = np.concatenate([cells, _skirt(rim, grid.size)])
    wound = triangles if north_up else triangles[:, ::-1]
    return np.ascontiguousarray(wound, index_type(grid.size + rim.size)), rim


def _skirt(rim: Integers, first: int) -> Integers:
    hem = first + np.arange(rim.size)
    return _halves(rim, hem, np.roll(hem, -1), np.roll(rim, -1))


def _halves(a: Integers, b: Integers, c: Integers, d: Integers) -> Integers:
    return np.stack([a, b, c, a, c, d], axis=-1).reshape(-1, 3)


def _y_up(vectors: Doubles, origin: Doubles) -> Floats:
    out = np.empty(vectors.shape, np.float32)
    out[:, 0], out[:, 1] = vectors[:, 0] - origin[0], vectors[:, 2] - origin[2]
    out[:, 2] = origin[1] - vectors[:, 1]
    return out


@kernel
def _normals(out: Doubles, points: Doubles, top: int, left: int, sign: float) -> None:
    for row in range(out.shape[0]):
        i = top + row
        above, below = max(i - 1, 0), min(i + 1, points.shape[0] - 1)
        for column in range(out.shape[1]):
            j = left + column
            before, after = max(j - 1, 0), min(j + 1, points.shape[1] - 1)
            ax = points[below, j, 0] - points[above, j, 0]
            ay = points[below, j, 1] - points[above, j, 1]
            az = points[below, j, 2] - points[above, j, 2]
            bx = points[i, after, 0] - points[i, before, 0]
            by = points[i, after, 1] - points[i, before, 1]
            bz = points[i, after, 2] - points[i, before, 2]
            x, y, z = ay * bz - az * by, az * bx - ax * bz, ax * by - ay * bx
            unit = sign / np.sqrt(x * x + y * y + z * z)
            out[row, column, 0], out[row, column, 1] = x * unit, y * unit
            out[row, column, 2] = z * unit


@kernel
def deviation(
    samples: Doubles,
    top: int,
    bottom: int,
    left: int,
    right: int,
    mesh: Doubles,
    rows: Integers,
    columns: Integers,
    either: bool,
) -> float:
    """Return how far any sample from `top` to `bottom` and `left` to `right` lies from a mesh.

    The mesh's vertices are at `rows` and `columns` of `samples`, and may lie outside it. Its cells
    are split as `_topology` splits them, or with `either` along the worse diagonal.
    """
    furthest = 0.0
    for i in range(rows.size - 1):
        for row in range(max(rows[i], top), min(rows[i + 1], bottom) + 1):
            v = (row - rows[i]) / (rows[i + 1] - rows[i])
            for j in range(columns.size - 1):
                if columns[j + 1] < left or columns[j] > right:
                    continue
                a, b, c, d = mesh[i, j], mesh[i + 1, j], mesh[i + 1, j + 1], mesh[i, j + 1]
                share = 1 / (columns[j + 1] - columns[j])
                for column in range(max(columns[j], left), min(columns[j + 1], right) + 1):
                    u = (column - columns[j]) * share
                    rise = v * (b - a) + u * (c - b) if v > u else u * (d - a) + v * (c - d)
                    furthest = max(furthest, abs(samples[row, column] - a - rise))
                    if either:
                        rise = u * (d - a) + v * (b - a) + max(u + v - 1, 0) * (a + c - b - d)
                        furthest = max(furthest, abs(samples[row, column] - a - rise))
    return furthest
