"""A house with all that troubles a walker. z is up, and the ground floor is at 0."""

from functools import cache

import numpy as np

from tests.splats.render.scenes import painted

STOREY, RISER, TREAD = 2.8, 0.175, 0.27
TABLE, LOW_TABLE = ((1, 3.6, 0), (2.4, 4.6, 0.75)), ((5.6, 1, 0), (6.8, 1.8, 0.3))
STRAYS = [(2.5, 2.5, 1.2), (6, 3, 1.0), (3, 2, STOREY + 1.3)]


def sheet(low, high, *holes, spacing=0.05):
    """Return points on a flat rectangle, but for those in any of these boxes."""
    sides = (np.arange(a, b + spacing / 2, spacing) for a, b in zip(low, high, strict=True))
    points = np.stack(np.meshgrid(*sides), axis=-1).reshape(-1, 3)
    for least, most in holes:
        points = points[~((points >= least) & (points <= most)).all(axis=1)]
    return points


def block(low, high, *holes):
    """Return the top and the sides of a box."""
    faces = [(axis, end[axis]) for axis in range(3) for end in (low, high)]
    faces = [np.where(np.arange(3) == axis, at, [low, high]) for axis, at in faces]
    return np.vstack([sheet(*corners, *holes) for corners in faces[:4] + faces[5:]])


@cache
def house_points():
    """Two rooms of 4 by 6 with a door at y = 3, under one of 8 by 6 with a balcony.

    The stairs rise to the west along the north wall.
    """
    window = (-1, 1, 0.2), (0.1, 2.4, 2.4)
    balcony_door = (7.9, 2.4, STOREY), (9, 3.6, STOREY + 2.1)
    stairwell = (2.7, 5, 0), (7.2, 6.1, 9)
    by_the_wall, hole = ((-1, -1, -1), (4, 1, 1)), ((5, 2.4, -1), (6.6, 3.8, 1))
    upper_hole = (1, 1, 0), (2.2, 2.2, 9)
    random = np.random.default_rng(0)
    sky = random.normal(size=(600, 3))
    parts = [
        block((0, 0, 0), (8, 6, 2 * STOREY - 0.2), window, balcony_door),
        sheet((0, 0, 0), (8, 6, 0), by_the_wall, hole),
        sheet((0, 0, STOREY - 0.2), (8, 6, STOREY - 0.2), stairwell, upper_hole),
        sheet((0, 0, STOREY), (8, 6, STOREY), stairwell, upper_hole),
        sheet((8, 2, STOREY), (9.6, 4, STOREY)),
        sheet((4, 0, 0), (4, 5, STOREY - 0.2), ((3, 2.6, -1), (5, 3.4, 2.05))),
        block(*TABLE),
        block(*LOW_TABLE),
        block((4.5, 0.1, STOREY), (6.5, 1.7, STOREY + 0.6)),
        block((0.1, 3, STOREY), (0.9, 4.6, STOREY + 0.9)),
        *(
            block((7 - (n + 1) * TREAD, 5, n * RISER), (7 - n * TREAD, 6, (n + 1) * RISER))
            for n in range(16)
        ),
        *(random.normal(at, 0.02, (12, 3)) for at in STRAYS),
        60 * sky / np.linalg.norm(sky, axis=1)[:, None],
    ]
    points = np.vstack(parts)
    return points + random.normal(0, 0.002, points.shape)


def cloud_of(points, size=0.025):
    return painted(points, (0.5, 0.5, 0.5), size)


def house():
    return cloud_of(house_points()).assign_attrs(up="z")


def hill(side=24, spacing=0.15):
    """Return ground with no walls, which rises by 2 to its middle."""
    x, y, _ = sheet((0, 0, 0), (side, side, 0), spacing=spacing).T
    points = np.column_stack([x, y, hill_height(x, y, side)])
    return cloud_of(points, 0.5 * spacing).assign_attrs(up="z")


def hill_height(x, y, side=24):
    return 2 * np.exp(-((x - side / 2) ** 2 + (y - side / 2) ** 2) / 30)


def in_viewer(points):
    """Return where the viewer has points with z up."""
    return np.asarray(points, float)[..., [0, 2, 1]] * (1, 1, -1)


def from_viewer(points):
    return np.asarray(points, float)[..., [0, 2, 1]] * (1, -1, 1)
