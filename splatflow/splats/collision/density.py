"""Add up how much light the splats stop in each voxel, in a bounded table that spills to scratch.

The sums are whole numbers, so they do not depend on the order of the splats or on the spills.
"""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from splatflow.core.jit import inline, kernel
from splatflow.formats.splat_values import Array, Block
from splatflow.formats.strided import flat_rows
from splatflow.splats.cloud import ENVIRONMENT
from splatflow.splats.collision.grid import (
    HALO,
    SIDE,
    TILE,
    Tile,
    VoxelGrid,
    by_tile,
    squeezed,
    stored,
    tiles_around,
    unsqueezed,
)
from splatflow.splats.levels.exponential import exp
from splatflow.splats.sort.records import kept_rows
from splatflow.storage.location import Location
from splatflow.storage.pieces import Span

NAMES = "position", "log_scale", "rotation", "opacity_logit"
BRICK_BYTES = 2_000
"""For each brick of 8 x 8 x 8 voxels that the table can hold, with what a spill takes."""
FEWEST_BRICKS = 2**13

_BRICK, _OPAQUE = HALO, 4096
_SOLID = round(0.35 * _OPAQUE)
# In voxels: the variance that makes the smallest splat reach a centre, and the largest size drawn.
_BLUR, _LARGEST = 0.16, 24.0
# The square of the standard deviations at which a splat ends, and the bricks that one can touch.
_EDGE, _MOST_TOUCHED = 5.5, 16**3
_FAINTEST, _HAZE_METRES = 0.02, 0.5


def deposit(
    blocks: Iterable[Block], firsts: Sequence[int], grid: VoxelGrid, most: int, folder: Location
) -> list[tuple[Location, Array]]:
    """Return the files of spills. Each has rows of a tile's x, y and z, its start and its size."""
    table, spills = _Table(most), list[tuple[Location, Array]]()
    # With whole numbers at the voxels' centres.
    matrix = grid.to_voxels - [0, 0, 0, 0.5]
    unit = float(np.linalg.norm(matrix[1, :3]))
    limits = np.array([*grid.shape, unit, max(_HAZE_METRES / grid.size, 2)], np.float64)
    for block in blocks:
        rows = kept_rows(block)
        if ENVIRONMENT in block:
            rows = rows[~block[ENVIRONMENT][rows]]
        flats, strides = zip(*(flat_rows(block[name]) for name in NAMES), strict=True)
        while len(rows := rows[_deposit(flats, strides, rows, matrix, limits, *table.arrays) :]):
            spills.append(table.spill(folder / f"{firsts[0]}-{len(spills)}"))
        del block, flats  # Or it is held while the next is read.
    if table.count[0]:
        spills.append(table.spill(folder / f"{firsts[0]}-{len(spills)}"))
    return spills


def solid_voxels(spans: Sequence[Span]) -> Array:
    """Return a tile with its halo, from its parts of the spills."""
    side = SIDE // _BRICK
    sums, is_used = np.zeros((side**3, _BRICK**3), np.uint32), np.zeros(side**3, bool)
    for span in spans:
        words = unsqueezed(span, np.uint16)
        places = words[: len(words) // (1 + _BRICK**3)]
        sums[places] += words[len(places) :].reshape(len(places), -1)
        is_used[places] = True
    solid = np.zeros((side, _BRICK, side, _BRICK, side), np.uint64)
    z, y, x = np.nonzero(is_used.reshape(side, side, side))
    solid[z, :, y, :, x] = (sums[is_used] >= _SOLID).view(np.uint64).reshape(-1, _BRICK, _BRICK)
    return solid.view(np.uint8).reshape(SIDE, SIDE, SIDE)


def spans_by_tile(spills: Iterable[tuple[Location, Array]]) -> dict[Tile, list[Span]]:
    found: dict[Tile, list[Span]] = {}
    for file, index in spills:
        for x, y, z, start, size in index.tolist():
            found.setdefault((x, y, z), []).append(Span(file, start, size))
    return dict(sorted(found.items()))


class _Table:
    """A hash table from a brick's place to its sums."""

    def __init__(self, most: int) -> None:
        self.slots = np.full(1 << (2 * most - 1).bit_length(), -1, np.int32)
        self.keys, self.count = np.empty(most, np.int64), np.zeros(1, np.int64)
        self.sums = np.zeros((most, _BRICK**3), np.uint16)
        self.arrays = self.slots, self.keys, self.sums.reshape(-1), self.count

    def spill(self, file: Location) -> tuple[Location, Array]:
        places = self.keys[: self.count[0], None] >> np.array([0, 21, 42]) & 2**21 - 1
        bricks, side = TILE // _BRICK, SIDE // _BRICK
        tiles, parts = by_tile(*tiles_around(np.maximum(places - 1, 0), places + 1, bricks)), []
        for tile, rows in tiles.items():
            x, y, z = (places[rows] + 1 - bricks * np.array(tile)).T
            parts.append(squeezed(((z * side + y) * side + x).astype(np.uint16), self.sums[rows]))
        self.slots[:], self.sums[: len(places)], self.count[0] = -1, 0, 0
        return file, np.column_stack([list(tiles), [span[1:] for span in stored(file, parts)]])


@inline
def _brick(key: int, slots: Array, keys: Array, count: Array) -> int:
    mask = len(slots) - 1
    slot = (key * 0x1E3779B97F4A7C15 >> 36) & mask
    while slots[slot] >= 0:
        if keys[slots[slot]] == key:
            return int(slots[slot])
        slot = (slot + 1) & mask
    slots[slot], keys[count[0]] = count[0], key
    count[0] += 1
    return int(slots[slot])


@inline
def _span(middle: float, reach: float, side: float) -> tuple[int, int]:
    return math.ceil(max(middle - reach, 0.0)), math.floor(min(middle + reach, side - 1)) + 1


@kernel
def _deposit(
    columns: tuple[Array, ...],
    strides: tuple[int, ...],
    rows: Array,
    m: Array,
    limits: Array,
    slots: Array,
    keys: Array,
    sums: Array,
    count: Array,
) -> int:
    """Return how many of the rows were added before the table was full."""
    u = np.uint64
    position, log_scale, rotation, logit = columns
    nx, ny, nz, unit, haze = limits[0], limits[1], limits[2], limits[3], limits[4]
    last_key, start, axes, variance = np.int64(-1), np.int64(0), np.empty((3, 3)), np.empty(3)
    for j in range(len(rows)):
        if count[0] + _MOST_TOUCHED > len(keys):
            return j
        at = rows[j] * strides[0]
        px, py, pz = position[u(at)], position[u(at + 1)], position[u(at + 2)]
        cx = m[0, 0] * px + m[0, 1] * py + m[0, 2] * pz + m[0, 3]
        cy = m[1, 0] * px + m[1, 1] * py + m[1, 2] * pz + m[1, 3]
        cz = m[2, 0] * px + m[2, 1] * py + m[2, 2] * pz + m[2, 3]
        at = rows[j] * strides[2]
        w, x = np.float64(rotation[u(at)]), np.float64(rotation[u(at + 1)])
        y, z = np.float64(rotation[u(at + 2)]), np.float64(rotation[u(at + 3)])
        norm, clear = w * w + x * x + y * y + z * z, -logit[u(rows[j] * strides[3])]
        # Each of these comparisons is false for a NaN.
        is_drawn = 0 <= cx < nx and 0 <= cy < ny and 0 <= cz < nz and 0 < norm < np.inf
        for k in range(3):
            size = log_scale[u(rows[j] * strides[1] + k)]
            is_drawn &= size < 40
            variance[k] = exp(2 * min(max(size, -40.0), 40.0)) * (unit * unit)
        a, b, c = variance[0], variance[1], variance[2]
        if not (is_drawn and clear < 40) or min(a, b, c) > haze * haze:
            continue
        # Blurring spreads a small splat, and must not add to the light that its broad side stops.
        most, middle = max(a, b, c), max(min(a, b), min(max(a, b), c))
        cover = math.sqrt(most * middle / ((most + _BLUR) * (middle + _BLUR)))
        opacity = 1 / (1 + exp(max(clear, -40.0)))
        if opacity < _FAINTEST:
            continue
        peak = opacity * cover * (_OPAQUE / _EDGE**2)

        scale = 1 / (norm * unit)
        r0 = w * w + x * x - y * y - z * z, 2 * (x * y - w * z), 2 * (x * z + w * y)
        r1 = 2 * (x * y + w * z), w * w - x * x + y * y - z * z, 2 * (y * z - w * x)
        r2 = 2 * (x * z - w * y), 2 * (y * z + w * x), w * w - x * x - y * y + z * z
        for i in range(3):
            axes[i, 0] = (m[i, 0] * r0[0] + m[i, 1] * r1[0] + m[i, 2] * r2[0]) * scale
            axes[i, 1] = (m[i, 0] * r0[1] + m[i, 1] * r1[1] + m[i, 2] * r2[1]) * scale
            axes[i, 2] = (m[i, 0] * r0[2] + m[i, 1] * r1[2] + m[i, 2] * r2[2]) * scale
        xx = yy = zz = _BLUR
        xy = xz = yz = 0.0
        for k in range(3):
            ax, ay, az, spread = axes[0, k], axes[1, k], axes[2, k], min(variance[k], _LARGEST**2)
            xx, yy, zz = xx + spread * ax * ax, yy + spread * ay * ay, zz + spread * az * az
            xy, xz, yz = xy + spread * ax * ay, xz + spread * ax * az, yz + spread * ay * az
        # The variance of y given z, and of x given both, bound each row of voxels exactly.
        by_z = 1 / zz
        y_on_z, x_on_z = yz * by_z, xz * by_z
        yy, xy = yy - y_on_z * yz, xy - y_on_z * xz
        by_y = 1 / yy
        x_on_y = xy * by_y
        xx -= x_on_z * xz + x_on_y * xy
        by_x = 1 / xx
        for iz in range(*_span(cz, math.sqrt(_EDGE * zz), nz)):
            dz = iz - cz
            left_z, my = max(_EDGE - dz * dz * by_z, 0.0), cy + y_on_z * dz
            for iy in range(*_span(my, math.sqrt(left_z * yy), ny)):
                dy = iy - my
                left_y, mx = max(left_z - dy * dy * by_y, 0.0), cx + x_on_z * dz + x_on_y * dy
                row_key, row = (iz >> 3) << 42 | (iy >> 3) << 21, (iz & 7) << 6 | (iy & 7) << 3
                for ix in range(*_span(mx, math.sqrt(left_y * xx), nx)):
                    key = row_key | ix >> 3
                    if key != last_key:
                        start = _brick(key, slots, keys, count) << 9
                        last_key = key
                    # Close to a Gaussian, and it ends.
                    left = left_y - (ix - mx) * (ix - mx) * by_x
                    voxel = u(start + row + (ix & 7))
                    sums[voxel] = min(sums[voxel] + int(peak * left * left + 0.5), 65535)
    return len(rows)
