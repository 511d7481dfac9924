"""The Morton order: its grid and its keys.

A key is 21 bits per axis with x highest in each triple. After that bulk come the strays around
it, then the far outliers, each with 20 bits per axis, and last any position that is not finite.
Ties go by source row.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from splatflow.core.intrinsics import gather_columns
from splatflow.core.jit import inline, kernel
from splatflow.formats.splat_values import Array
from splatflow.formats.strided import flat_rows

FIRST_OUTLIER = 2**63 + 2**62
NOT_FINITE = 2**64 - 1
SAMPLE_SIZE = 4096
ORDER_VERSION = 3
"""A store in the Morton order of another version is sorted again."""

_CELLS, _FIRST_STRAY = 2**21, 2**63
# Strays lie within so many sides of the bulk's centre. They may be a part of the subject, and they
# move by under 0.3% of a side in any chunk that they share with it.
_STRAYING = 2
# The bulk is what lies within a quarter of a side of the box that holds all but these tails.
_TAIL, _FENCE = 0.005, 0.25
# A splat just past the grid joins its neighbours. Further out it would cost the 255 others in its
# chunk more accuracy than it loses among the strays.
_MARGIN = 1 / 256
# A void spans this ratio of distances. Beyond it, samples must differ in these leading bits.
_VOID, _SKY_BITS = 2, 7
# Positions go through a tile of columns, so that the work on them vectorizes.
_TILE = 256


class PositionSample(NamedTuple):
    """A deterministic sample, independent of order and chunking: the lowest hashes."""

    hashes: Array
    positions: Array
    ceiling: int = NOT_FINITE
    """No position that hashes this high can be one. Those below it are sorted out by `merged`."""

    @classmethod
    def none(cls) -> "PositionSample":
        return cls(np.empty(0, np.uint64), np.empty((0, 3), np.float32))

    def including(self, position: Array, rows: Array) -> "PositionSample":
        # Most rows cannot be among the lowest. If duplicates leave too few, look at all of them.
        if (bound := NOT_FINITE * 2 * SAMPLE_SIZE // max(len(rows), 1)) < self.ceiling:
            found = self._with_those_under(bound, position, rows).merged()
            if found.ceiling < bound:
                return found
        found = self._with_those_under(self.ceiling, position, rows)
        return found.merged() if len(found.hashes) > 2 * SAMPLE_SIZE else found

    def merged(self, *others: "PositionSample") -> "PositionSample":
        hashes, positions, _ = zip(self, *others, strict=True)
        joined = np.concatenate(hashes)
        ranked = joined.take(order := joined.argsort())
        is_new = np.ones(len(order), bool)
        is_new[1:] = ranked[1:] != ranked[:-1]
        lowest, first = ranked[is_new][:SAMPLE_SIZE], order[is_new][:SAMPLE_SIZE]
        ceiling = int(lowest[-1]) if len(lowest) == SAMPLE_SIZE else NOT_FINITE
        return PositionSample(lowest, np.concatenate(positions).take(first, axis=0), ceiling)

    def _with_those_under(self, bound: int, position: Array, rows: Array) -> "PositionSample":
        known = len(self.hashes)
        hashes = np.empty(known + len(rows), np.uint64)
        positions = np.empty((known + len(rows), 3), np.float32)
        hashes[:known], positions[:known] = self.hashes, self.positions
        count = _add_under(np.uint64(bound), *flat_rows(position), rows, hashes, positions, known)
        return PositionSample(hashes[:count].copy(), positions[:count].copy(), self.ceiling)

    def grid(self) -> Array:
        """Return the bulk's lowest and highest corner and its longest side, as seven numbers."""
        points = (
            self.merged().positions.astype(np.float64) if len(self.hashes) else np.zeros((1, 3))
        )
        points = _without_sky(points)
        ranked = np.sort(points, axis=0)
        tail = int(len(points) * _TAIL)
        low, high = ranked[tail], ranked[-1 - tail]
        reach = _FENCE * (high - low).max()
        bulk = points[((points >= low - reach) & (points <= high + reach)).all(axis=1)]
        low, high = bulk.min(axis=0), bulk.max(axis=0)
        return np.array([*low, *high, (high - low).max() or 1.0])


def _without_sky(points: Array) -> Array:
    """Leave out a backdrop that lies thinly spread beyond a void, however many splats it has."""
    core, tail = len(points) // 4, int(len(points) * _TAIL)
    if not tail:
        return points
    ranked = np.sort(points, axis=0)
    densest = (ranked[core:] - ranked[:-core]).argmin(axis=0)
    offsets = points - ranked[densest + core // 2, np.arange(3)]
    distance = np.abs(offsets).max(axis=1)
    reach = np.sort(distance)
    # A void may hold as many strays as a tail does.
    for edge in core + np.flatnonzero(reach[core + tail :] > _VOID * reach[core:-tail]):
        if np.count_nonzero(beyond := distance > _VOID * reach[edge]) <= tail:
            break
        # The outliers' grid coarsens with distance, so it would not serve a second subject.
        octave = np.frexp(distance[beyond])[1][:, None]
        cells = np.floor(np.ldexp(offsets[beyond], _SKY_BITS - octave))
        # np.unique would import numpy.ma, which takes longer than all of this.
        if 2 * len(set(map(tuple, np.hstack([cells, octave]).tolist()))) > len(cells):
            return np.asarray(points[~beyond])
    return points


def morton_keys(position: Array, rows: Array, grid: Array) -> Array:
    return keying(position, grid)(rows)


def keying(position: Array, grid: Array) -> Callable[[Array], Array]:
    """Return a function that gives the keys of some rows."""
    (flat, stride), grid = flat_rows(position), np.array(grid)

    def keys_of(rows: Array) -> Array:
        keys = np.empty(len(rows), np.uint64)
        _keys(flat, stride, rows, grid, keys)
        return keys

    return keys_of


@kernel
def _add_under(
    bound: np.uint64,
    position: Array,
    stride: int,
    rows: Array,
    hashes: Array,
    positions: Array,
    count: int,
) -> int:
    """Put the rows that hash under `bound` after the first `count`, and return the new count."""
    u, exponent = np.uint64, np.uint64(0x7F800000)
    points = np.empty((3, _TILE), np.float32)
    bits, found = points.view(np.uint32), np.empty(_TILE, np.uint64)
    for start in range(0, len(rows), _TILE):
        gather_columns(points, position, stride, rows[start:], 3)
        held, under = min(_TILE, len(rows) - start), 0
        for j in range(held):
            x, y, z = u(bits[0, j]), u(bits[1, j]), u(bits[2, j])
            mixed = (x << u(32) | y) * u(0x9E3779B97F4A7C15)
            mixed = (mixed ^ mixed >> u(32) ^ z) * u(0xD6E8FEB86659FD93)
            mixed = (mixed ^ mixed >> u(32)) * u(0xD6E8FEB86659FD93)
            finite = (x & exponent != exponent) & (y & exponent != exponent)
            finite &= z & exponent != exponent
            found[j] = mixed >> u(1) << u(1) if finite else u(NOT_FINITE)
            under += found[j] < bound
        for j in range(held if under else 0):
            if found[j] < bound:
                hashes[count] = found[j]
                for axis in range(3):
                    positions[count, axis] = points[axis, j]
                count += 1
    return count


@inline
def _spread(cell: int) -> np.uint64:
    """Put two zeros before each of 21 bits. By arithmetic, since a table would not vectorize."""
    u = np.uint64
    bits = u(cell)
    bits = (bits | bits << u(32)) & u(0x001F00000000FFFF)
    bits = (bits | bits << u(16)) & u(0x001F0000FF0000FF)
    bits = (bits | bits << u(8)) & u(0x100F00F00F00F00F)
    bits = (bits | bits << u(4)) & u(0x10C30C30C30C30C3)
    return u((bits | bits << u(2)) & u(0x1249249249249249))


@inline
def _key(a: int, b: int, c: int) -> np.uint64:
    return np.uint64(_spread(a) << np.uint64(2) | _spread(b) << np.uint64(1) | _spread(c))


@inline
def _bulk_cell(offset: float) -> int:
    held = offset if offset > 0.0 else 0.0
    return int(np.int64(np.uint32(np.int32(held if held < _CELLS - 1.0 else _CELLS - 1.0))))


@inline
def _outlier_cell(sides_from_centre: float) -> int:
    """Return a cell on a grid that coarsens with distance, so that it reaches every float."""
    distance = np.float32(1 + min(abs(sides_from_centre), 1e38))
    steps = (int(distance.view(np.int32)) - 0x3F800000) >> 11
    return _CELLS // 4 + steps if sides_from_centre >= 0 else _CELLS // 4 - 1 - steps


@kernel
def _keys(position: Array, stride: int, rows: Array, grid: Array, keys: Array) -> None:
    u, side = np.uint64, grid[6]
    x0, y0, z0, scale = grid[0], grid[1], grid[2], _CELLS / side
    x1, y1, z1 = (grid[3] - x0) * scale, (grid[4] - y0) * scale, (grid[5] - z0) * scale
    margin = _MARGIN * _CELLS
    points = np.empty((3, _TILE), np.float32)
    for start in range(0, len(rows), _TILE):
        some, found = rows[start : start + _TILE], keys[start : start + _TILE]
        gather_columns(points, position, stride, rows[start:], 3)
        # All are taken to be of the bulk. The few others are redone.
        flags = u(0)
        for j in range(len(some)):
            x, y = (points[0, j] - x0) * scale, (points[1, j] - y0) * scale
            z = (points[2, j] - z0) * scale
            inside = (x >= -margin) & (y >= -margin) & (z >= -margin)
            inside &= (x <= x1 + margin) & (y <= y1 + margin) & (z <= z1 + margin)
            key = _key(_bulk_cell(x), _bulk_cell(y), _bulk_cell(z))
            key = key if inside else u(NOT_FINITE)
            found[j] = key
            flags |= key
        for j in range(len(some) if flags >= u(FIRST_OUTLIER) else 0):
            x, y = (points[0, j] - x0) * scale, (points[1, j] - y0) * scale
            z = (points[2, j] - z0) * scale
            if found[j] == u(NOT_FINITE) and abs(x) + abs(y) + abs(z) < np.inf:
                x, y, z = (x - x1 / 2) / _CELLS, (y - y1 / 2) / _CELLS, (z - z1 / 2) / _CELLS
                is_far = max(abs(x), abs(y), abs(z)) > _STRAYING
                key = _key(_outlier_cell(x), _outlier_cell(y), _outlier_cell(z))
                found[j] = key | (u(FIRST_OUTLIER) if is_far else u(_FIRST_STRAY))
