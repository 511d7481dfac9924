"""Places whose floors, rooms and furniture are known. Each has z up, and its floor at 0."""

from functools import cache

import numpy as np

from tests.splats.render.scenes import painted

HEIGHT = 2.6
# Two rooms, of 5 by 4 and 4 by 4, with a door between them.
WALLS = [((5, 0, 0), (5, 1.5, HEIGHT)), ((5, 2.5, 0), (5, 4, HEIGHT))]
FURNITURE = {
    "table": ((1.5, 1.4, 0), (3, 2.4, 0.75)),
    "sofa": ((0, 0.2, 0), (0.8, 2.2, 0.6)),
    "bed": ((7, 2, 0), (9, 3.6, 0.55)),
    "stool": ((6, 0.4, 0), (6.5, 0.9, 0.5)),
}


def box(low, high, spacing=0.07):
    """Return points on the faces of a box, which may be flat."""
    random, sides = np.random.default_rng(0), np.subtract(high, low)
    faces = []
    for axis in range(3):
        for end in {low[axis], high[axis]}:
            faces.append(
                random.uniform(low, high, (int(np.delete(sides, axis).prod() / spacing**2), 3))
            )
            faces[-1][:, axis] = end
    points = np.vstack(faces)
    return points + random.normal(0, 0.003, points.shape)


def coloured(parts, size=0.05):
    colours = np.random.default_rng(1).uniform(0.1, 0.9, (len(parts), 3))
    return painted(np.vstack(parts), colours.repeat([len(part) for part in parts], axis=0), size)


@cache
def flat():
    boxes = [((0, 0, 0), (9, 4, HEIGHT)), *WALLS, *FURNITURE.values()]
    return coloured([box(*corners) for corners in boxes])


def empty_room():
    return coloured([box((0, 0, 0), (6, 4, HEIGHT), 0.1)], 0.07)


@cache
def street(slope=0.0, walked=True):
    """Return houses along x, whose splats grow with their distance from a walk along it."""
    random = np.random.default_rng(0)
    ground = random.uniform((-30, -12, 0), (30, 12, 0), (14_000, 3))
    houses = [
        box((x, y, 0), (x + 7, y + 5, random.uniform(5, 9)), 0.35)
        for x in range(-28, 25, 11)
        for y in (-11, 6)
    ]
    points = np.vstack([ground, *(house[house[:, 2] > 0.02] for house in houses)])
    if walked:
        distance = np.hypot(points[:, 1], points[:, 2] - 1.6)
        is_kept = random.uniform(size=len(points)) < (6 / distance) ** 2
        points, size = points[is_kept], 0.04 * distance[is_kept]
    points[:, 2] += slope * points[:, 0]
    return painted(points, (0.5, 0.5, 0.5), size if walked else 0.25)
