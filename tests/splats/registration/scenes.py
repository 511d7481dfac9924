"""Places that can be scanned again and again. No two scans share a splat, and z is up."""

import numpy as np

from tests.splats.render.scenes import painted

ROOM = (0, 0, 0), (6, 4, 2.6)
FURNITURE = [
    ((1.5, 1.4, 0), (3, 2.4, 0.75)),
    ((0, 0.2, 0), (0.8, 2.2, 0.6)),
    ((4, 2.4, 0), (6, 4, 0.55)),
    ((3.8, 0, 0), (5, 0.6, 2)),
    ((0.5, 3.5, 1.2), (2.5, 4, 2)),
]


def waves(points, length, seed, count=40):
    """Return a pattern that never repeats, with a standard deviation of 1."""
    random = np.random.default_rng(seed)
    numbers = random.normal(size=(count, 3)) * np.exp(random.uniform(-1, 1, (count, 1))) / length
    phases = np.einsum("ni,wi->nw", points, numbers) + random.uniform(0, 7, count)
    return np.sin(phases.astype(np.float32)).sum(axis=1) * (2 / count) ** 0.5


def pattern(points, length, seed=0):
    return 0.5 + 0.13 * np.column_stack([waves(points, length, seed + k) for k in range(3)])


def faces(random, boxes, density, axes=(0, 1, 2)):
    found = []
    for low, high in boxes:
        for axis in axes:
            for end in {low[axis], high[axis]}:
                area = np.delete(np.subtract(high, low), axis).prod()
                found.append(random.uniform(low, high, (int(area * density), 3)))
                found[-1][:, axis] = end
    return np.vstack(found)


def scanned(random, points, colour, spacing):
    noisy = colour + random.normal(0, 0.03, points.shape) if np.ndim(colour) else colour
    return painted(points + random.normal(0, 0.1 * spacing, points.shape), noisy, spacing)


def site(seed, west=0, east=100, *, place=0, grey=False, density=6, heap=False, houses=40):
    """Return a strip of a hilly village of 100 by 60."""
    random, plan = np.random.default_rng(seed), np.random.default_rng(100 + place)
    corners = plan.uniform((0, 0, 0), (94, 54, 0), (houses, 3))
    boxes = [(at, at + plan.uniform(2, 6, 3)) for at in corners]
    points = faces(random, [((0, 0, 0), (100, 60, 0)), *boxes], density)
    points = points[(west < points[:, 0]) & (points[:, 0] < east)]
    colour = pattern(points, 1.5, 10 * place)
    points[:, 2] += waves(points * (1, 1, 0), 12, 7 + place)
    if heap:
        rise = (3 - np.hypot(points[:, 0] - 50, points[:, 1] - 30) / 3).clip(0)
        points[:, 2] += rise
        colour[rise > 0] = 0.7, 0.6, 0.3
        # The light has changed too: it is dimmer, warmer, and shaded by clouds.
        colour *= (0.8, 0.7, 0.55) * (1 + 0.2 * waves(points, 15, 99))[:, None]
    return scanned(random, points, 0.5 if grey else colour, density**-0.5)


def room(seed, furniture=FURNITURE, density=250):
    random = np.random.default_rng(seed)
    return scanned(random, faces(random, [ROOM, *furniture], density), 0.5, density**-0.5)


def plane(seed):
    random = np.random.default_rng(seed)
    points = faces(random, [((0, 0, 0), (10, 10, 0))], 200)
    return scanned(random, points, np.full(points.shape, 0.5), 0.07)


def corridor(seed, start=0):
    random = np.random.default_rng(seed)
    points = faces(random, [((start, 0, 0), (start + 12, 2, 2.6))], 200, axes=(1, 2))
    return scanned(random, points, 0.2 + 0.2 * points[:, [1, 2, 2]], 0.07)


def terrace(seed, houses=range(5)):
    """Return a row of plots of 10 by 14, which are alike in shape and in colour."""
    random = np.random.default_rng(seed)
    plot = [((0, 0, 0), (10, 14, 0)), ((1, 2, 0), (7, 8, 5)), ((6, 10, 0), (9, 12, 2))]
    parts = [faces(random, plot, 18) for _ in houses]
    points = np.vstack(
        [part + np.array([10 * at, 0, 0]) for at, part in zip(houses, parts, strict=True)]
    )
    return scanned(random, points, pattern(np.vstack(parts), 1), 0.25)


def boulder(seed, side):
    """Return most of an object with no floor, as it is seen from one side."""
    random = np.random.default_rng(seed)
    points = random.normal(size=(30_000, 3))
    points /= np.linalg.norm(points, axis=1, keepdims=True)
    points = points[points @ side > -0.5]
    colour = pattern(points, 0.12)
    return scanned(random, points * (1 + 0.08 * waves(points, 0.4, 5))[:, None], colour, 0.02)
