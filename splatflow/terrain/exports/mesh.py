"""One tile of terrain as a mesh, and how far samples lie from such a mesh."""

from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from splatflow.core.jit import kernel
from splatflow.formats.gltf.glb_mesh import encode_glb, index_type
from splatflow.terrain.field import Axis

Doubles = NDArray[np.float64]
Integers = NDArray[np.int64]

GROUND_COLOUR = (0.42, 0.4, 0.3)


def tile_glb(
    heights: Doubles,
    rows: Integers,
    columns: Integers,
    inner: tuple[range, range],
    axes: tuple[Axis, Axis],
    skirt: float,
) -> list[Any]:
    """Return the buffers of a glTF file for the vertices `inner` of a grid.

    `rows` and `columns` are the samples at which the grid's vertices lie. Normals look one vertex
    beyond `inner` where the grid goes on, so that they agree along the edges of neighbouring tiles.
    """
    (down, across), (x, y) = inner, axes
    top, left = int(rows[down.start]), int(columns[across.start])
    triangles, rim = _topology(len(down), len(across), x.step * y.step < 0)
    count = len(down) * len(across)
    positions, normals = np.empty((2, count + rim.size, 3), np.float32)
    east = np.multiply(columns - left, x.step, dtype=np.float64)
    south = np.multiply(rows - top, -y.step, dtype=np.float64)
    _vertices(
        positions, normals, heights, east, south, down.start, down.stop, across.start, across.stop
    )
    positions[count:], normals[count:] = positions[rim], normals[rim]
    positions[count:, 1] -= np.float32(skirt)
    corner = [x.start + left * x.step, 0, -(y.start + top * y.step)]
    return encode_glb(positions, normals, triangles, translation=corner, colour=GROUND_COLOUR)


@lru_cache(maxsize=8)
def _topology(rows: int, columns: int, north_up: bool) -> tuple[NDArray[Any], Integers]:
    """Return the triangles of a grid and its skirt, and the vertices that the skirt hangs from."""
    grid = np.arange(rows * columns).reshape(rows, columns)
    a, b, c, d = grid[:-1, :-1], grid[1:, :-1], grid[1:, 1:], grid[:-1, 1:]
    rim = np.concatenate([grid[:-1, 0], grid[-1, :-1], grid[:0:-1, -1], grid[0, :0:-1]])
    hem = grid.size + np.arange(rim.size)
    quads = [(a, b, c, d), (rim, hem, np.roll(hem, -1), np.roll(rim, -1))]
    triangles = np.concatenate(
        [np.stack([p, q, r, p, r, s], axis=-1).reshape(-1, 3) for p, q, r, s in quads]
    )
    wound = triangles if north_up else triangles[:, ::-1]
    return np.ascontiguousarray(wound, index_type(grid.size + rim.size)), rim


@kernel
def _vertices(
    positions: NDArray[np.float32],
    normals: NDArray[np.float32],
    heights: Doubles,
    east: Doubles,
    south: Doubles,
    top: int,
    bottom: int,
    left: int,
    right: int,
) -> None:
    at = 0
    for i in range(top, bottom):
        above, below = max(i - 1, 0), min(i + 1, south.size - 1)
        for j in range(left, right):
            before, after = max(j - 1, 0), min(j + 1, east.size - 1)
            fall_x = (heights[i, before] - heights[i, after]) / (east[after] - east[before])
            fall_z = (heights[above, j] - heights[below, j]) / (south[below] - south[above])
            up = 1 / np.sqrt(fall_x * fall_x + fall_z * fall_z + 1)
            positions[at, 0], positions[at, 1], positions[at, 2] = east[j], heights[i, j], south[i]
            normals[at, 0], normals[at, 1], normals[at, 2] = fall_x * up, up, fall_z * up
            at += 1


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
) -> float:
    """Return how far any sample from `top` to `bottom` and `left` to `right` lies from a mesh.

    The mesh's vertices are at `rows` and `columns` of `samples`, and may lie outside it. Its cells
    are split as `_topology` splits them.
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
    return furthest
