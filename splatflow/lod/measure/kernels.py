"""Measure primitives at all their placements, in float64, many in one call that frees the GIL."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from splatflow.core.jit import inline, kernel
from splatflow.formats.gltf.buffers import Array
from splatflow.formats.gltf.geometry import Primitive
from splatflow.formats.tiles.content import EARTH_RADIUS, POLAR_RADIUS
from splatflow.lod.sources.volumes import BOX, FENCE_ANCESTOR, REGION, SPHERE

# Places in the totals. The first three each hold a sum, a minimum and a maximum.
AREA, MIN_EDGE, MAX_EDGE, DEGENERATE, LOW, HIGH, OUTSIDE = 0, 3, 6, 9, 10, 13, 16
# How far it leaves an ancestor's volume, and whose; then its box along the asset's axes.
BEYOND, ANCESTOR, ALIGNED_LOW, ALIGNED_HIGH = 17, 18, 19, 22
_NO_BOX = [np.inf] * 3 + [-np.inf] * 3
NO_TOTALS = np.array([*[0, np.inf, -np.inf] * 3, 0, *_NO_BOX, 0, 0, -1, *_NO_BOX])

FINE, NOT_FINITE = -1, -2

# Past this a squared area would overflow.
_FARTHEST = 1e60
# Three rows each of squared values, sums, minima and maxima.
_LANE_ROWS, _LANES = 12, 128


class Work(NamedTuple):
    primitive: Primitive
    fences: Array
    file: int
    """The row of the totals that it adds to."""


def measure(queue: Sequence[Work], totals: Array, axes: Array) -> Array:
    """Add to `totals`. Return for each `FINE`, `NOT_FINITE`, or an index that is out of range.

    `axes` has the three directions of the aligned box, or no rows to leave it out.
    """
    primitives, fences, files = zip(*queue, strict=True)
    positions, corners, triangles, _, placements, _ = zip(*primitives, strict=True)
    lengths = np.array([list(map(len, part)) for part in (positions, corners, placements, fences)])
    ends = lengths.cumsum(axis=1)
    most_vertices = lengths[0].max()
    outcomes = np.empty(len(queue), np.int64)
    _measure(
        _joined(positions, np.float32),
        _joined(corners, np.uint32),
        _joined(placements, np.float64),
        _joined(fences, np.float64),
        np.vstack([ends - lengths, ends, triangles, files]),
        np.empty(most_vertices, np.bool_),
        np.empty((most_vertices, 3)),
        np.empty((_LANE_ROWS, _LANES)),
        np.ascontiguousarray(axes),
        totals,
        outcomes,
    )
    return outcomes


def _joined(parts: Sequence[Array], dtype: type) -> Array:
    whole: Array = np.empty((sum(map(len, parts)), *parts[0].shape[1:]), dtype)
    return np.concatenate(parts, out=whole, casting="unsafe")


@kernel
def _measure(
    positions: Array,
    corners: Array,
    placements: Array,
    fences: Array,
    plan: Array,
    used: Array,
    world: Array,
    lanes: Array,
    axes: Array,
    totals: Array,
    outcomes: Array,
) -> None:
    for item in range(len(outcomes)):
        vertices = positions[plan[0, item] : plan[4, item]]
        drawn = corners[plan[1, item] : plan[5, item]]
        flags, sums = used[: len(vertices)], totals[plan[9, item]]
        outcomes[item] = _mark(drawn, flags)
        for instance in range(plan[2, item], plan[6, item]):
            matrix = placements[instance]
            if outcomes[item] == FINE and not _place(vertices, matrix, flags, world, sums):
                outcomes[item] = NOT_FINITE
            if outcomes[item] != FINE:
                break
            for fence in range(plan[3, item], plan[7, item]):
                distance = _beyond(fences[fence], matrix, flags, world)
                if fences[fence, FENCE_ANCESTOR] < 0:
                    sums[OUTSIDE] = _more(sums[OUTSIDE], distance)
                elif distance > sums[BEYOND]:
                    sums[BEYOND], sums[ANCESTOR] = distance, fences[fence, FENCE_ANCESTOR]
            if len(axes):
                _align(axes, matrix, flags, world, sums)
            if plan[8, item]:
                _add_triangles(drawn, plan[8, item], world, lanes, sums)


@inline
def _mark(corners: Array, used: Array) -> int:
    """Flag the vertices that are drawn. This check is what makes the later loops safe."""
    for vertex in range(len(used)):
        used[vertex] = False
    count = np.uint64(len(used))
    for corner in range(len(corners)):
        index = corners[corner]
        if index >= count:
            return int(index)
        used[index] = True
    return FINE


@inline
def _place(positions: Array, matrix: Array, used: Array, world: Array, totals: Array) -> bool:
    """Fill `world`, leaving out the translation: at the Earth's radius it would cost precision."""
    xx, xy, xz = matrix[0, 0], matrix[0, 1], matrix[0, 2]
    yx, yy, yz = matrix[1, 0], matrix[1, 1], matrix[1, 2]
    zx, zy, zz = matrix[2, 0], matrix[2, 1], matrix[2, 2]
    low_x = low_y = low_z = math.inf
    high_x = high_y = high_z = -math.inf
    if not abs(matrix[0, 3]) + abs(matrix[1, 3]) + abs(matrix[2, 3]) < _FARTHEST:
        return False
    for vertex in range(len(used)):
        if used[vertex]:
            a, b, c = positions[vertex, 0], positions[vertex, 1], positions[vertex, 2]
            x, y, z = xx * a + xy * b + xz * c, yx * a + yy * b + yz * c, zx * a + zy * b + zz * c
            if not abs(x) + abs(y) + abs(z) < _FARTHEST:
                return False
            world[vertex, 0], world[vertex, 1], world[vertex, 2] = x, y, z
            low_x, low_y, low_z = _less(low_x, x), _less(low_y, y), _less(low_z, z)
            high_x, high_y, high_z = _more(high_x, x), _more(high_y, y), _more(high_z, z)
    _widen(totals, LOW, low_x + matrix[0, 3], high_x + matrix[0, 3])
    _widen(totals, LOW + 1, low_y + matrix[1, 3], high_y + matrix[1, 3])
    _widen(totals, LOW + 2, low_z + matrix[2, 3], high_z + matrix[2, 3])
    return True


@inline
def _align(axes: Array, matrix: Array, used: Array, world: Array, totals: Array) -> None:
    xx, xy, xz = axes[0, 0], axes[0, 1], axes[0, 2]
    yx, yy, yz = axes[1, 0], axes[1, 1], axes[1, 2]
    zx, zy, zz = axes[2, 0], axes[2, 1], axes[2, 2]
    low_x = low_y = low_z = math.inf
    high_x = high_y = high_z = -math.inf
    for vertex in range(len(used)):
        if used[vertex]:
            a, b, c = world[vertex, 0], world[vertex, 1], world[vertex, 2]
            x, y, z = xx * a + xy * b + xz * c, yx * a + yy * b + yz * c, zx * a + zy * b + zz * c
            low_x, low_y, low_z = _less(low_x, x), _less(low_y, y), _less(low_z, z)
            high_x, high_y, high_z = _more(high_x, x), _more(high_y, y), _more(high_z, z)
    a, b, c = matrix[0, 3], matrix[1, 3], matrix[2, 3]
    x, y, z = xx * a + xy * b + xz * c, yx * a + yy * b + yz * c, zx * a + zy * b + zz * c
    _widen(totals, ALIGNED_LOW, low_x + x, high_x + x)
    _widen(totals, ALIGNED_LOW + 1, low_y + y, high_y + y)
    _widen(totals, ALIGNED_LOW + 2, low_z + z, high_z + z)


@inline
def _add_triangles(corners: Array, count: int, world: Array, lanes: Array, totals: Array) -> None:
    """Square roots are most of the cost, so they are taken by rows, where they vectorize."""
    width = min(count, _LANES)
    for row in range(3):
        for lane in range(width):
            lanes[3 + row, lane], lanes[6 + row, lane], lanes[9 + row, lane] = 0.0, math.inf, 0.0
    degenerate = 0
    for start in range(0, count, _LANES):
        filled = min(_LANES, count - start)
        for lane in range(filled):
            first = np.uint64(3 * (start + lane))
            a, b, c = corners[first], corners[first + np.uint64(1)], corners[first + np.uint64(2)]
            x, y, z = world[a, 0], world[a, 1], world[a, 2]
            ux, uy, uz = world[b, 0] - x, world[b, 1] - y, world[b, 2] - z
            vx, vy, vz = world[c, 0] - x, world[c, 1] - y, world[c, 2] - z
            u, v, w = _square(ux, uy, uz), _square(vx, vy, vz), _square(vx - ux, vy - uy, vz - uz)
            area = _square(uy * vz - uz * vy, uz * vx - ux * vz, ux * vy - uy * vx) / 4
            degenerate += area == 0
            lanes[0, lane] = area
            lanes[1, lane], lanes[2, lane] = _less(_less(u, v), w), _more(_more(u, v), w)
        for row in range(3):
            _accumulate(lanes[row], lanes[3 + row], lanes[6 + row], lanes[9 + row], filled)
    for row in range(3):
        total, low, high = 0.0, totals[3 * row + 1], totals[3 * row + 2]
        for lane in range(width):
            total += lanes[3 + row, lane]
            low, high = _less(low, lanes[6 + row, lane]), _more(high, lanes[9 + row, lane])
        totals[3 * row] += total
        totals[3 * row + 1], totals[3 * row + 2] = low, high
    totals[DEGENERATE] += degenerate


@inline
def _accumulate(squares: Array, sums: Array, lows: Array, highs: Array, count: int) -> None:
    for lane in range(count):
        value = math.sqrt(squares[lane])
        sums[lane] += value
        lows[lane], highs[lane] = _less(lows[lane], value), _more(highs[lane], value)


@inline
def _beyond(fence: Array, matrix: Array, used: Array, world: Array) -> float:
    """Return how far the farthest vertex lies outside a volume."""
    x, y, z = matrix[0, 3], matrix[1, 3], matrix[2, 3]
    kind, most = fence[0], 0.0
    if kind != REGION:
        x, y, z = x - fence[1], y - fence[2], z - fence[3]
    for vertex in range(len(used)):
        if used[vertex]:
            px, py, pz = world[vertex, 0] + x, world[vertex, 1] + y, world[vertex, 2] + z
            if kind == BOX:
                first = abs(fence[4] * px + fence[5] * py + fence[6] * pz) - fence[13]
                second = abs(fence[7] * px + fence[8] * py + fence[9] * pz) - fence[14]
                third = abs(fence[10] * px + fence[11] * py + fence[12] * pz) - fence[15]
                most = _more(most, _more(_more(first, second), third))
            elif kind == SPHERE:
                most = _more(most, math.sqrt(_square(px, py, pz)) - fence[4])
            elif kind == REGION:
                most = _more(most, _beyond_region(fence, px, py, pz))
    return most


@inline
def _beyond_region(fence: Array, x: float, y: float, z: float) -> float:
    """Bowring's geodetic latitude, kept as a cosine and a sine so that no angle is computed."""
    a, b = EARTH_RADIUS, POLAR_RADIUS
    axial = math.sqrt(x * x + y * y) + 1e-9
    inverse = 1 / math.sqrt(_square(axial * b, z * a, 0.0))
    cos, sin = axial * b * inverse, z * a * inverse
    cos, sin = axial - (a - b * b / a) * cos * cos * cos, z + (a * a / b - b) * sin * sin * sin
    inverse = 1 / math.sqrt(_square(cos, sin, 0.0))
    cos, sin = cos * inverse, sin * inverse
    height = axial * cos + z * sin - math.sqrt(_square(a * cos, b * sin, 0.0))
    along, across = x * fence[1] + y * fence[2], abs(y * fence[1] - x * fence[2])
    sideways = _past(along, across, fence[3], fence[4], axial)
    southward = _past(cos, -sin, fence[5], -fence[6], 1.0)
    northward = _past(cos, sin, fence[7], fence[8], 1.0)
    upward = _more(fence[9] - height, height - fence[10])
    return _more(_more(sideways, upward), _more(southward, northward) * (a + height))


@inline
def _past(x: float, y: float, cos: float, sin: float, length: float) -> float:
    """Return how far a vector has turned beyond a direction: its distance from that ray."""
    side = y * cos - x * sin
    return length if side > 0 and x * cos + y * sin < 0 else side


@inline
def _square(x: float, y: float, z: float) -> float:
    return x * x + y * y + z * z


@inline
def _less(a: float, b: float) -> float:
    return a if a < b else b


@inline
def _more(a: float, b: float) -> float:
    return a if a > b else b


@inline
def _widen(totals: Array, place: int, low: float, high: float) -> None:
    totals[place] = _less(totals[place], low)
    totals[place + 3] = _more(totals[place + 3], high)
