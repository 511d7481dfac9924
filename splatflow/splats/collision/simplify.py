"""Simplify a tile's surface by collapsing edges, so that it stays manifold and fits its neighbours.

A vertex only ever merges into another, so all stay on the lattice of half voxels and the arithmetic
is the same everywhere. The error is the quadric of Garland and Heckbert.
"""

import math

import numpy as np

from splatflow.core.jit import inline, kernel
from splatflow.formats.splat_values import Array

# A vertex that stands for n triangles may be at a summed square distance of this times the root of
# n from their planes, in half voxels. A mean would lose thin things, and a sum keep every stair of
# a slanting wall.
_TOLERANCES = 0.5, 3.0, 10.0, 24.0
_MOST_COUNTED, _MOST_NEIGHBOURS, _ROOM_FOR_NEIGHBOURS = 10_000, 24, 64
# The cosine of the most that a triangle may turn, and its least height over its longest side.
_LEAST_TURN, _THINNEST = 0.3, 0.01
_GONE = -1


def simplified(vertices: Array, triangles: Array, last: int) -> tuple[Array, Array]:
    """Return fewer of both. Vertices on the border, with a coordinate of 0 or `last`, stay."""
    planes = np.packbits(np.hstack([vertices == 0, vertices == last]), axis=1)[:, 0]
    corners = triangles.reshape(-1)
    _collapse(vertices, corners, planes)
    used, corners = np.unique(triangles[triangles[:, 0] != _GONE], return_inverse=True)
    return vertices[used], corners.reshape(-1, 3).astype(np.int32)


@inline
def _normal(points: Array, a: int, b: int, c: int) -> tuple[float, float, float, float]:
    """Return it at twice the triangle's area, and the square of the longer side at `a`."""
    ux, uy, uz = (
        points[b, 0] - points[a, 0],
        points[b, 1] - points[a, 1],
        points[b, 2] - points[a, 2],
    )
    vx, vy, vz = (
        points[c, 0] - points[a, 0],
        points[c, 1] - points[a, 1],
        points[c, 2] - points[a, 2],
    )
    longer = max(ux * ux + uy * uy + uz * uz, vx * vx + vy * vy + vz * vz)
    return 1.0 * (uy * vz - uz * vy), 1.0 * (uz * vx - ux * vz), 1.0 * (ux * vy - uy * vx), longer


@inline
def _error(q: Array, of: int, points: Array, at: int) -> float:
    x, y, z = points[at, 0], points[at, 1], points[at, 2]
    return float(
        x * (q[of, 0] * x + 2 * (q[of, 1] * y + q[of, 2] * z + q[of, 3]))
        + y * (q[of, 4] * y + 2 * (q[of, 5] * z + q[of, 6]))
        + z * (q[of, 7] * z + 2 * q[of, 8])
        + q[of, 9]
    )


@inline
def _gather(vertex: int, corners: Array, first: Array, link: Array, fan: Array) -> int:
    """Fill `fan` with each of its corners and the two vertices after it, and unlink those gone."""
    count, before, corner = 0, -1, first[vertex]
    while corner >= 0:
        if corners[corner] != _GONE:
            if count < len(fan):
                base = corner - corner % 3
                fan[count, 0] = corner
                fan[count, 1] = corners[base + (corner + 1) % 3]
                fan[count, 2] = corners[base + (corner + 2) % 3]
            count, before = count + 1, corner
        elif before < 0:
            first[vertex] = link[corner]
        else:
            link[before] = link[corner]
        corner = link[corner]
    return count


@inline
def _keeps_shape(points: Array, fan: Array, count: int, gone: int, kept: int) -> bool:
    for at in range(count):
        b, c = fan[at, 1], fan[at, 2]
        if b != kept and c != kept:
            x, y, z, _ = _normal(points, gone, b, c)
            i, j, k, longer = _normal(points, kept, b, c)
            area = i * i + j * j + k * k
            least = _LEAST_TURN * math.sqrt(area * (x * x + y * y + z * z))
            if area <= (_THINNEST * longer) ** 2 or x * i + y * j + z * k < least:
                return False
    return True


@inline
def _stays_manifold(
    fan: Array, count: int, other: Array, others: int, kept: int, planes: Array
) -> bool:
    """The two vertices may share only the neighbours of the two triangles between them."""
    shared = 0
    for at in range(count):
        neighbour, is_shared = fan[at, 1], False
        for row in range(others):
            is_shared |= (other[row, 1] == neighbour) | (other[row, 2] == neighbour)
        shared += is_shared
        # The next tile might make the same edge.
        if not is_shared and neighbour != kept and planes[neighbour] & planes[kept]:
            return False
    return shared == 2


@kernel
def _collapse(points: Array, corners: Array, planes: Array) -> None:
    quadrics, weights = np.zeros((len(points), 10)), np.zeros(len(points), np.int32)
    first, link = np.full(len(points), -1, np.int32), np.empty(len(corners), np.int32)
    for base in range(0, len(corners), 3):
        a = corners[base]
        x, y, z, _ = _normal(points, a, corners[base + 1], corners[base + 2])
        w, by = (
            -(x * points[a, 0] + y * points[a, 1] + z * points[a, 2]),
            1 / (x * x + y * y + z * z),
        )
        terms = x * x, x * y, x * z, x * w, y * y, y * z, y * w, z * z, z * w, w * w
        for corner in range(base, base + 3):
            vertex = corners[corner]
            link[corner], first[vertex] = first[vertex], corner
            weights[vertex] += 1
            for term in range(10):
                quadrics[vertex, term] += terms[term] * by
    fan = np.empty((_ROOM_FOR_NEIGHBOURS, 3), np.int32)
    other, costs = np.empty_like(fan), np.empty(len(fan))
    # The round in which each vertex may next be tried. One that grew waits, so all grow evenly.
    due, turn = np.zeros(len(points), np.int32), 0
    for tolerance in _TOLERANCES:
        due[:], has_changed = turn, True
        while has_changed:
            has_changed = False
            for gone in range(len(points)):
                if due[gone] != turn or planes[gone] or first[gone] < 0:
                    continue
                count = _gather(gone, corners, first, link, fan)
                for at in range(count):
                    kept = fan[at, 1]
                    error = _error(quadrics, gone, points, kept)
                    error += _error(quadrics, kept, points, kept)
                    most = tolerance * math.sqrt(min(weights[gone] + weights[kept], _MOST_COUNTED))
                    costs[at] = error + 1e-4 * weights[kept] if error <= most else np.inf
                while True:
                    best = 0
                    for at in range(count):
                        best = at if costs[at] < costs[best] else best
                    if costs[best] == np.inf:
                        break
                    costs[best], kept = np.inf, fan[best, 1]
                    if not _keeps_shape(points, fan, count, gone, kept):
                        continue
                    others = _gather(kept, corners, first, link, other)
                    if not 2 < count + others - 4 <= _MOST_NEIGHBOURS:
                        continue
                    if not _stays_manifold(fan, count, other, others, kept, planes):
                        continue
                    for at in range(count):
                        corner, due[fan[at, 1]] = fan[at, 0], max(due[fan[at, 1]], turn)
                        if fan[at, 1] == kept or fan[at, 2] == kept:
                            base = corner - corner % 3
                            corners[base] = corners[base + 1] = corners[base + 2] = _GONE
                        else:
                            corners[corner], link[corner], first[kept] = kept, first[kept], corner
                        if fan[at, 1] < gone or fan[at, 1] == kept:
                            due[fan[at, 1]] = turn + 1
                    for term in range(10):
                        quadrics[kept, term] += quadrics[gone, term]
                    weights[kept] += weights[gone]
                    first[gone], has_changed = -1, True
                    break
            turn += 1
