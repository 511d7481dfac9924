"""Kernels that measure glTF primitives in world space, many in one call that frees the GIL."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from splatflow.core.arrays import Array
from splatflow.core.intrinsics import gather_cached_columns
from splatflow.core.jit import inline, kernel
from splatflow.formats.gltf.primitives import Primitive
from splatflow.lod.sources.volumes import BOX, FENCE_ANCESTOR, REGION, SPHERE
from splatflow.place.globe import POLAR_RADIUS, RADIUS

# Places in the totals. The first three each hold a sum, a minimum and a maximum.
AREA, MIN_EDGE, MAX_EDGE, DEGENERATE, LOW, HIGH, OUTSIDE = 0, 3, 6, 9, 10, 13, 16
# How far it leaves an ancestor's volume, and whose; then its box along the asset's axes.
BEYOND, ANCESTOR, ALIGNED_LOW, ALIGNED_HIGH = 17, 18, 19, 22
_NO_BOX = [np.inf] * 3 + [-np.inf] * 3
NO_TOTALS = np.array([*[0, np.inf, -np.inf] * 3, 0, *_NO_BOX, 0, 0, -1, *_NO_BOX])

FINE, NOT_FINITE = -1, -2

# Past this a squared area would overflow.
_FARTHEST = 1e60
_LANES = 128
# From the lanes' three sums to their minima and on to their maxima, and from x to y to z of their
# corners. Unless it is a constant, testing whether rows overlap takes a third of the kernel's time.
_STRIDE = 3 * _LANES
_HIGHEST_KEY = 2**63 - 1
_NO_LOW, _NO_HIGH = (_HIGHEST_KEY,) * 3, (-_HIGHEST_KEY,) * 3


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
    ends = [[0, *accumulate(map(len, part))] for part in (positions, corners, placements, fences)]
    most_vertices = max(map(len, positions))
    outcomes = np.empty(len(queue), np.int64)
    _measure(
        _joined(positions, np.float32),
        _joined(corners, np.uint32),
        _joined(placements, np.float64),
        _joined(fences, np.float64),
        np.array([*(at[:-1] for at in ends), *(at[1:] for at in ends), triangles, files]),
        np.empty(most_vertices, np.uint8),
        np.empty((3, most_vertices)),
        np.empty(4 * most_vertices),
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
    padded: Array,
    axes: Array,
    totals: Array,
    outcomes: Array,
) -> None:
    """`world` gets the placed vertices by axis, and `padded` in rows that one instruction loads."""
    lanes, ends = np.empty(3 * _STRIDE), np.empty((4, _STRIDE))
    for item in range(len(outcomes)):
        vertices = positions[plan[0, item] : plan[4, item]]
        drawn = corners[plan[1, item] : plan[5, item]]
        flags, sums = used[: len(vertices)], totals[plan[9, item]]
        outcomes[item] = _mark(drawn, flags)
        if outcomes[item] != FINE or not len(drawn):
            continue
        _replace_unused(vertices, flags, drawn[0])
        count = len(vertices)
        for instance in range(plan[2, item], plan[6, item]):
            matrix = placements[instance]
            if not _place(vertices.reshape(-1), matrix, count, world, padded, sums):
                outcomes[item] = NOT_FINITE
                break
            for fence in range(plan[3, item], plan[7, item]):
                distance = _beyond(fences[fence], matrix, count, world)
                if fences[fence, FENCE_ANCESTOR] < 0:
                    sums[OUTSIDE] = _more(sums[OUTSIDE], distance)
                elif distance > sums[BEYOND]:
                    sums[BEYOND], sums[ANCESTOR] = distance, fences[fence, FENCE_ANCESTOR]
            if len(axes):
                _align(axes, matrix, count, world, sums)
            if plan[8, item]:
                _add_triangles(drawn, plan[8, item], padded, ends, lanes, sums)


@inline
def _mark(corners: Array, used: Array) -> int:
    """Flag the vertices that are drawn. This check is what makes the later loops safe."""
    for vertex in range(len(used)):
        used[vertex] = 0
    highest = np.uint32(0)
    for corner in range(len(corners)):
        highest = max(highest, corners[corner])
    if highest >= len(used):
        for index in corners:
            if index >= len(used):
                return int(index)
    for corner in range(len(corners)):
        used[corners[corner]] = 1
    return FINE


@inline
def _replace_unused(positions: Array, used: Array, drawn: int) -> None:
    """Put a vertex that is drawn in place of each other one, so that no later loop must ask."""
    count = 0
    for vertex in range(len(used)):
        count += used[vertex]
    for vertex in range(len(used) if count < len(used) else 0):
        if not used[vertex]:
            for axis in range(3):
                positions[vertex, axis] = positions[drawn, axis]


@inline
def _place(
    positions: Array, matrix: Array, count: int, world: Array, padded: Array, totals: Array
) -> bool:
    """Fill `world`, leaving out the translation: at the Earth's radius it would cost precision."""
    near = int(abs(matrix[0, 3]) + abs(matrix[1, 3]) + abs(matrix[2, 3]) < _FARTHEST)
    rows, low, high = _rows(matrix), _NO_LOW, _NO_HIGH
    for at in range(count):
        x, y, z = _turned(rows, positions[3 * at], positions[3 * at + 1], positions[3 * at + 2])
        near += abs(x) + abs(y) + abs(z) < _FARTHEST
        world[0, at], world[1, at], world[2, at] = x, y, z
        low, high = _with_point(low, high, x, y, z)
    for at in range(count):
        x, y, z = world[0, at], world[1, at], world[2, at]
        padded[4 * at], padded[4 * at + 1], padded[4 * at + 2], padded[4 * at + 3] = x, y, z, 0.0
    if near > count:
        _widen(totals, LOW, low, high, (matrix[0, 3], matrix[1, 3], matrix[2, 3]))
    return near > count


@inline
def _align(axes: Array, matrix: Array, count: int, world: Array, totals: Array) -> None:
    rows, low, high = _rows(axes), _NO_LOW, _NO_HIGH
    for at in range(count):
        x, y, z = _turned(rows, world[0, at], world[1, at], world[2, at])
        low, high = _with_point(low, high, x, y, z)
    _widen(totals, ALIGNED_LOW, low, high, _turned(rows, matrix[0, 3], matrix[1, 3], matrix[2, 3]))


@inline
def _add_triangles(
    corners: Array, count: int, padded: Array, ends: Array, lanes: Array, totals: Array
) -> None:
    """Each lane has its own sum, so the result is the same at any width of vector."""
    width, flat = min(count, _LANES), ends.reshape(-1)
    for row in range(3):
        for at in range(row * _LANES, row * _LANES + width):
            lanes[at], lanes[_STRIDE + at], lanes[2 * _STRIDE + at] = 0.0, math.inf, 0.0
    degenerate = 0
    for start in range(0, count, _LANES):
        filled = min(_LANES, count - start)
        gather_cached_columns(ends, padded, 4, corners[3 * start : 3 * (start + filled)], 4)
        for lane in range(filled):
            i, j, k = 3 * lane, 3 * lane + _STRIDE, 3 * lane + 2 * _STRIDE
            x, y, z = flat[i], flat[j], flat[k]
            ux, uy, uz = flat[i + 1] - x, flat[j + 1] - y, flat[k + 1] - z
            vx, vy, vz = flat[i + 2] - x, flat[j + 2] - y, flat[k + 2] - z
            u, v, w = _square(ux, uy, uz), _square(vx, vy, vz), _square(vx - ux, vy - uy, vz - uz)
            area = _square(uy * vz - uz * vy, uz * vx - ux * vz, ux * vy - uy * vx) / 4
            degenerate += area == 0
            _accumulate(lanes, lane, area)
            _accumulate(lanes, _LANES + lane, _less(_less(u, v), w))
            _accumulate(lanes, 2 * _LANES + lane, _more(_more(u, v), w))
    for row in range(3):
        total, low, high = 0.0, totals[3 * row + 1], totals[3 * row + 2]
        for at in range(row * _LANES, row * _LANES + width):
            total += lanes[at]
            low, high = _less(low, lanes[_STRIDE + at]), _more(high, lanes[2 * _STRIDE + at])
        totals[3 * row] += total
        totals[3 * row + 1], totals[3 * row + 2] = low, high
    totals[DEGENERATE] += degenerate


@inline
def _accumulate(lanes: Array, at: int, square: float) -> None:
    value = math.sqrt(square)
    lanes[at] += value
    lanes[_STRIDE + at] = _less(lanes[_STRIDE + at], value)
    lanes[2 * _STRIDE + at] = _more(lanes[2 * _STRIDE + at], value)


@inline
def _beyond(fence: Array, matrix: Array, count: int, world: Array) -> float:
    """Return how far the farthest vertex lies outside a volume."""
    x, y, z = matrix[0, 3], matrix[1, 3], matrix[2, 3]
    kind, most = fence[0], 0
    if kind != REGION:
        x, y, z = x - fence[1], y - fence[2], z - fence[3]
    if kind == BOX:
        rows = _rows(fence[4:13].reshape(3, 3))
        for at in range(count):
            a, b, c = _turned(rows, world[0, at] + x, world[1, at] + y, world[2, at] + z)
            a, b, c = abs(a) - fence[13], abs(b) - fence[14], abs(c) - fence[15]
            most = _farther(most, _more(_more(a, b), c))
    elif kind == SPHERE:
        for at in range(count):
            square = _square(world[0, at] + x, world[1, at] + y, world[2, at] + z)
            most = _farther(most, math.sqrt(square) - fence[4])
    elif kind == REGION:
        for at in range(count):
            a, b, c = world[0, at] + x, world[1, at] + y, world[2, at] + z
            most = _farther(most, _beyond_region(fence, a, b, c))
    return _number(most)


@inline
def _beyond_region(fence: Array, x: float, y: float, z: float) -> float:
    """Bowring's geodetic latitude, kept as a cosine and a sine so that no angle is computed."""
    a, b = RADIUS, POLAR_RADIUS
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
def _rows(m: Array) -> Any:
    return (m[0, 0], m[0, 1], m[0, 2]), (m[1, 0], m[1, 1], m[1, 2]), (m[2, 0], m[2, 1], m[2, 2])


@inline
def _turned(rows: Any, a: float, b: float, c: float) -> tuple[float, float, float]:
    (xx, xy, xz), (yx, yy, yz), (zx, zy, zz) = rows
    return xx * a + xy * b + xz * c, yx * a + yy * b + yz * c, zx * a + zy * b + zz * c


@inline
def _key(number: float) -> int:
    """Return an integer in the same order: a search for the least float does not vectorize."""
    bits = np.float64(number).view(np.int64)
    return int(bits ^ (bits >> 63 & _HIGHEST_KEY))


@inline
def _number(key: int) -> float:
    return float(np.int64(key ^ (key >> 63 & _HIGHEST_KEY)).view(np.float64))


@inline
def _farther(most: int, distance: float) -> int:
    return max(most, _key(_more(distance, 0.0)))


@inline
def _with_point(low: Any, high: Any, x: float, y: float, z: float) -> Any:
    i, j, k = _key(x), _key(y), _key(z)
    low = min(low[0], i), min(low[1], j), min(low[2], k)
    return low, (max(high[0], i), max(high[1], j), max(high[2], k))


@inline
def _widen(totals: Array, place: int, low: Any, high: Any, moved: Any) -> None:
    for axis in range(3):
        at = place + axis
        totals[at] = _less(totals[at], _number(low[axis]) + moved[axis])
        totals[at + 3] = _more(totals[at + 3], _number(high[axis]) + moved[axis])
