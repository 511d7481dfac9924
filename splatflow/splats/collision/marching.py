"""The surface between solid voxels and air, by marching cubes. It is closed and manifold.

Air that touches only along an edge or at a corner is kept apart, by the same rule on both sides of
a cube's face. So cubes agree with their neighbours, in other tiles too.
"""

from functools import cache
from itertools import product

import numpy as np

from splatflow.core.jit import kernel
from splatflow.formats.splat_values import Array

_Edge = frozenset[int]
"""Two corners of a cube. A corner's bits are its x, y and z."""


def surface(solid: Array) -> tuple[Array, Array]:
    """Return vertices in half voxels from the first centre, and triangles that face the air.

    `solid` is a cube, indexed by z, y and x.
    """
    side, (counts, edges) = len(solid), _cases()
    corners = solid.view(np.uint8)
    corners = corners[..., :-1] + 2 * corners[..., 1:]
    corners = corners[:, :-1] + 4 * corners[:, 1:]
    corners = corners[:-1] + 16 * corners[1:]
    cubes = np.flatnonzero(corners + np.uint8(1) > 1)
    cases = corners.reshape(-1)[cubes]
    triangles = np.empty((counts[cases].sum(), 3), np.int32)
    vertices = np.empty((3 * len(cubes) + 6 * side**2, 3), np.int32)
    count = _march(cubes, cases, side, counts, edges, vertices, triangles.reshape(-1))
    return vertices[:count], triangles


@cache
def _cases() -> tuple[Array, Array]:
    """Return each case's count of triangles, and their corners in half voxels."""
    counts, edges = np.zeros(256, np.int64), np.zeros((256, 30, 3), np.int64)
    for case in range(256):
        corners = [edge for loop in _loops(case) for edge in _triangulated(loop) or []]
        counts[case] = len(corners) // 3
        for at, edge in enumerate(corners):
            edges[case, at] = [sum(end >> axis & 1 for end in edge) for axis in range(3)]
    return counts, edges


def _loops(case: int) -> list[list[_Edge]]:
    following = {}
    for axis, end in product(range(3), range(2)):
        one, other = 1 << (axis + 1) % 3, 1 << (axis + 2) % 3
        ring = [end << axis | at for at in (0, one, one | other, other)][:: 1 if end else -1]
        is_solid = [case >> corner & 1 for corner in ring]
        for last in range(4):
            if is_solid[last] and not is_solid[first := last - 1]:
                while not is_solid[first - 1]:
                    first -= 1
                leaving = frozenset([ring[last], ring[last - 1]])
                following[leaving] = frozenset([ring[first], ring[first - 1]])
    loops = []
    while following:
        loops.append([next(iter(following))])
        while (edge := following.pop(loops[-1][-1])) != loops[-1][0]:
            loops[-1].append(edge)
    return loops


def _triangulated(loop: list[_Edge]) -> list[_Edge] | None:
    """No diagonal may lie in a face of the cube, since the next cube might have it too."""
    if len(loop) < 3:
        return []
    for apex in range(1, len(loop) - 1):
        halves = loop[: apex + 1], loop[apex:]
        if not any(len(half) > 2 and _share_a_face(half[0], half[-1]) for half in halves):
            one, other = map(_triangulated, halves)
            if one is not None and other is not None:
                return [loop[0], loop[apex], loop[-1], *one, *other]
    return None


def _share_a_face(one: _Edge, other: _Edge) -> bool:
    return any(len({corner >> axis & 1 for corner in one | other}) == 1 for axis in range(3))


@kernel
def _march(
    cubes: Array,
    cases: Array,
    side: int,
    counts: Array,
    edges: Array,
    vertices: Array,
    corners: Array,
) -> int:
    # Cubes come in order of z, so two layers of edges hold every vertex that is still needed.
    known, count, at = np.zeros((2, side, side, 3), np.int32), 0, 0
    for cube in range(len(cubes)):
        z, rest = divmod(cubes[cube], (side - 1) ** 2)
        y, x = divmod(rest, side - 1)
        for corner in range(3 * counts[cases[cube]]):
            edge = edges[cases[cube], corner]
            i, j, k = 2 * x + edge[0], 2 * y + edge[1], 2 * z + edge[2]
            place = k >> 1 & 1, j >> 1, i >> 1, (j & 1) + 2 * (k & 1)
            if not known[place] or vertices[known[place] - 1, 2] != k:
                vertices[count, 0], vertices[count, 1], vertices[count, 2] = i, j, k
                count += 1
                known[place] = count
            corners[at] = known[place] - 1
            at += 1
    return count
