"""Turn splats into small records of ellipsoids in voxels, and spill those to scratch by tile."""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from splatflow.core.jit import inline, kernel
from splatflow.formats.splat_values import Array, Block
from splatflow.formats.strided import flat_rows
from splatflow.splats.cloud import ENVIRONMENT
from splatflow.splats.collision.grid import HALO, TILE, Tile, VoxelGrid
from splatflow.splats.levels.exponential import exp
from splatflow.splats.sort.records import kept_rows
from splatflow.storage.location import Location
from splatflow.storage.pieces import Span

NAMES = "position", "log_scale", "rotation", "opacity_logit"
WORDS = 10
"""A record's int16s: its centre from the corner of a tile's halo, its peak, and its axes.

The axes are a Cholesky factor for z, y and x in turn: zz, yz, xz, yy, xy and xx.
"""
PLACE_STEPS, AXIS_STEPS, OPAQUE = 64, 1024, 4096
"""The steps in a voxel, for the centre and for the axes, and in an optical depth of 1."""
EDGE = 5.5
"""The square of the standard deviations at which a splat ends."""
BYTES_PER_RECORD = 4 * WORDS + 4
"""While they wait to be spilled."""

# In voxels: the variance that makes the smallest splat reach a centre, and the largest size drawn.
_BLUR, _LARGEST = 0.16, 23.0
_MOST_TILES_TOUCHED, _FAINTEST, _HAZE_METRES = 8, 0.02, 0.5

_Spill = tuple[Location, Array]
"""A file, and rows of a tile's x, y and z and its count of records."""


def spill_by_tile(
    blocks: Iterable[Block], firsts: Sequence[int], grid: VoxelGrid, most: int, folder: Location
) -> list[_Spill]:
    """Hold at most `most` records at a time."""
    records, grouped = (np.empty((most, WORDS), np.int16) for _ in range(2))
    tiles, count, spills = np.empty(most, np.int32), 0, list[_Spill]()
    # With whole numbers at the voxels' centres.
    matrix = grid.to_voxels - [0, 0, 0, 0.5]
    unit = float(np.linalg.norm(matrix[1, :3]))
    haze = max(_HAZE_METRES / grid.size, 2) * grid.growth
    limits = np.array([*grid.shape, unit, unit * grid.growth, haze], np.float64)

    def spill() -> None:
        counts = np.bincount(tiles[:count])
        _group(records, tiles[:count], np.cumsum(counts) - counts, grouped)
        (file := folder / f"{firsts[0]}-{len(spills)}").write(grouped[:count])
        used = np.flatnonzero(counts)
        spills.append((file, np.column_stack([*np.unravel_index(used, grid.tiles), counts[used]])))

    for block in blocks:
        rows = kept_rows(block)
        if ENVIRONMENT in block:
            rows = rows[~block[ENVIRONMENT][rows]]
        flats, strides = zip(*(flat_rows(block[name]) for name in NAMES), strict=True)
        while len(rows):
            done, count = _record(
                flats, strides, rows, matrix, limits, grid.tiles, records, tiles, count
            )
            if len(rows := rows[done:]):
                spill()
                count = 0
        del block, flats  # Or it is held while the next is read.
    if count:
        spill()
    return spills


def spans_by_tile(spills: Iterable[_Spill]) -> dict[Tile, list[Span]]:
    found: dict[Tile, list[Span]] = {}
    for file, index in spills:
        start = 0
        for x, y, z, count in index.tolist():
            found.setdefault((x, y, z), []).append(Span(file, start, size := 2 * WORDS * count))
            start += size
    return dict(sorted(found.items()))


@kernel
def _group(records: Array, tiles: Array, starts: Array, grouped: Array) -> None:
    for row in range(len(tiles)):
        to = starts[tiles[row]]
        starts[tiles[row]] = to + 1
        for word in range(WORDS):
            grouped[np.uint64(to), word] = records[row, word]


@inline
def _touched(middle: float, reach: float, side: float) -> tuple[int, int]:
    return int(max(middle - reach, 0.0)) // TILE, int(min(middle + reach, side - 1)) // TILE + 1


@kernel
def _record(
    columns: tuple[Array, ...],
    strides: tuple[int, ...],
    rows: Array,
    m: Array,
    limits: Array,
    shape: tuple[int, int, int],
    records: Array,
    tiles: Array,
    count: int,
) -> tuple[int, int]:
    """Return how many of the rows there was room for, and the new count of records."""
    u = np.uint64
    position, log_scale, rotation, logit = columns
    nx, ny, nz, unit, grown, haze = limits
    powers = np.empty(4)
    for j in range(len(rows)):
        if count + _MOST_TILES_TOUCHED > len(tiles):
            return j, count
        at = rows[j] * strides[0]
        px, py, pz = position[u(at)], position[u(at + 1)], position[u(at + 2)]
        cx = m[0, 0] * px + m[0, 1] * py + m[0, 2] * pz + m[0, 3]
        cy = m[1, 0] * px + m[1, 1] * py + m[1, 2] * pz + m[1, 3]
        cz = m[2, 0] * px + m[2, 1] * py + m[2, 2] * pz + m[2, 3]
        at = rows[j] * strides[2]
        w, x = np.float64(rotation[u(at)]), np.float64(rotation[u(at + 1)])
        y, z = np.float64(rotation[u(at + 2)]), np.float64(rotation[u(at + 3)])
        norm, powers[3] = w * w + x * x + y * y + z * z, -logit[u(rows[j] * strides[3])]
        for k in range(3):
            powers[k] = 2 * log_scale[u(rows[j] * strides[1] + k)]
        # Each of these comparisons is false for a NaN.
        is_drawn = 0 <= cx < nx and 0 <= cy < ny and 0 <= cz < nz and 0 < norm < np.inf
        for k in range(4):
            is_drawn &= powers[k] < 80
        if not is_drawn:
            continue
        for k in range(4):
            powers[k] = exp(max(powers[k], -80.0))
        a, b, c = powers[0] * grown**2, powers[1] * grown**2, powers[2] * grown**2
        opacity = 1 / (1 + powers[3])
        if opacity < _FAINTEST or min(a, b, c) > haze * haze:
            continue
        # Blurring spreads a small splat, and must not add to the light that its broad side stops.
        most, middle = max(a, b, c), max(min(a, b), min(max(a, b), c))
        peak = opacity * math.sqrt(most * middle / ((most + _BLUR) * (middle + _BLUR)))

        r0 = w * w + x * x - y * y - z * z, 2 * (x * y - w * z), 2 * (x * z + w * y)
        r1 = 2 * (x * y + w * z), w * w - x * x + y * y - z * z, 2 * (y * z - w * x)
        r2 = 2 * (x * z - w * y), 2 * (y * z + w * x), w * w - x * x - y * y + z * z
        xx = yy = zz = _BLUR
        xy = xz = yz = 0.0
        variances, scale = (a, b, c), 1 / (norm * unit) ** 2
        for k in range(3):
            ax = m[0, 0] * r0[k] + m[0, 1] * r1[k] + m[0, 2] * r2[k]
            ay = m[1, 0] * r0[k] + m[1, 1] * r1[k] + m[1, 2] * r2[k]
            az = m[2, 0] * r0[k] + m[2, 1] * r1[k] + m[2, 2] * r2[k]
            spread = min(variances[k] * scale, _LARGEST**2 / (ax * ax + ay * ay + az * az))
            xx, yy, zz = xx + spread * ax * ax, yy + spread * ay * ay, zz + spread * az * az
            xy, xz, yz = xy + spread * ax * ay, xz + spread * ax * az, yz + spread * ay * az
        # This is under half a tile, so a splat touches at most two each way.
        reach = math.sqrt(EDGE * max(xx, yy, zz)) + HALO + 1
        zz = math.sqrt(zz)
        yz, xz = yz / zz, xz / zz
        yy = math.sqrt(yy - yz * yz)
        xy = (xy - xz * yz) / yy
        axes = zz, yz, xz, yy, xy, math.sqrt(xx - xz * xz - xy * xy)
        ix, iy, iz = int(cx * PLACE_STEPS), int(cy * PLACE_STEPS), int(cz * PLACE_STEPS)
        for tx in range(*_touched(cx, reach, nx)):
            for ty in range(*_touched(cy, reach, ny)):
                for tz in range(*_touched(cz, reach, nz)):
                    row = u(count)
                    records[row, 0] = ix - (tx * TILE - HALO) * PLACE_STEPS
                    records[row, 1] = iy - (ty * TILE - HALO) * PLACE_STEPS
                    records[row, 2] = iz - (tz * TILE - HALO) * PLACE_STEPS
                    records[row, 3] = int(peak * OPAQUE + 0.5)
                    for k in range(6):
                        records[row, 4 + k] = int(axes[k] * AXIS_STEPS)
                    tiles[row] = (tx * shape[1] + ty) * shape[2] + tz
                    count += 1
    return len(rows), count
