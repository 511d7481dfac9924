"""A small procedural scene for the demo: an island with a lighthouse, pines and a boat."""

from functools import cache

import numpy as np
import xarray as xr

from splatflow.formats.splat_values import SH_C0, Array
from splatflow.splats.cloud import DIMS, Cloud
from splatflow.splats.datasets import from_dataset

RADIUS = 5.0
_SUN = np.array([0.55, 0.35, 0.76])
_SAND, _GRASS, _ROCK = (0.93, 0.83, 0.58), (0.33, 0.60, 0.22), (0.52, 0.48, 0.45)
_SHALLOWS, _DEEP = (0.30, 0.82, 0.80), (0.04, 0.25, 0.52)
_RED, _WHITE, _WOOD = (0.85, 0.13, 0.12), (0.97, 0.96, 0.93), (0.42, 0.26, 0.14)

# Points with z up, their normals, their colours, and the width of their discs.
Surface = tuple[Array, Array, Array, float]


@cache
def demo_cloud() -> Cloud:
    """Return the scene, in random order as after training, and with -y up as viewers expect."""
    random = np.random.default_rng(1)
    surfaces = [*_island(random), *_lighthouse(random), *_pines(random), *_boat(random)]
    point, normal, colour = (np.concatenate([part[i] for part in surfaces]) for i in range(3))
    width = np.concatenate([np.full(len(part[0]), part[3]) for part in surfaces])
    normal /= np.linalg.norm(normal, axis=1, keepdims=True)
    lit = colour * (0.55 + 0.55 * np.clip(normal @ _SUN, 0, 1))[:, None]
    lit *= random.normal(1, 0.025, (len(lit), 1))

    point, normal = (values[:, [0, 2, 1]] * (1, -1, 1) for values in (point, normal))
    normal *= np.where(normal[:, 2:] < 0, -1, 1)
    # The shortest turn from a disc's own z axis to the normal.
    rotation = np.stack([1 + normal[:, 2], -normal[:, 1], normal[:, 0], np.zeros(len(normal))], 1)
    values = {
        "position": point,
        "log_scale": np.log(width[:, None] * (1, 1, 0.2)) + random.normal(0, 0.12, point.shape),
        "rotation": rotation,
        "sh_dc": (lit - 0.5) / SH_C0,
        "opacity_logit": random.normal(3, 0.5, len(point)),
    }
    order = random.permutation(len(point))
    variables = {name: (DIMS[name], v[order].astype(np.float32)) for name, v in values.items()}
    return from_dataset(xr.Dataset(variables, attrs={"title": "splatflow demo"}))


def _height(x: Array | float, y: Array | float) -> Array:
    hills = 1.5 * np.exp(-((x + 0.9) ** 2 + (y - 0.7) ** 2) / 2.4)
    hills = hills + 1.05 * np.exp(-((x - 1.6) ** 2 + (y + 0.6) ** 2) / 1.7)
    rough = 0.09 * np.sin(2.7 * x + 1.3 * np.sin(2 * y)) * np.cos(2.3 * y + 0.5)
    fine = 0.025 * np.sin(8 * x + 3 * y) * np.sin(7 * y - 2 * x)
    return np.asarray(hills + rough + fine * hills + 0.12 - 0.03 * (x * x + y * y))


def _blend(first: Array | tuple[float, ...], second: tuple[float, ...], share: Array) -> Array:
    share = np.clip(share, 0, 1)[:, None]
    return np.asarray(np.asarray(first) * (1 - share) + np.asarray(second) * share)


def _island(random: np.random.Generator) -> list[Surface]:
    distance, angle = (
        RADIUS * np.sqrt(random.random(200_000)),
        random.uniform(0, 2 * np.pi, 200_000),
    )
    x, y = distance * np.cos(angle), distance * np.sin(angle)
    z, step = _height(x, y), 1e-3
    normal = (
        np.stack([z - _height(x + step, y), z - _height(x, y + step), np.full_like(z, step)], 1)
        / step
    )
    land = _blend(_blend(_SAND, _GRASS, (z - 0.1) * 9), _ROCK, (np.hypot(*normal.T[:2]) - 0.95) * 4)
    sea = _blend(_blend(_SHALLOWS, _DEEP, -z * 2.2), _WHITE, 1 + z * 45)
    ripples = np.stack(
        [0.16 * np.sin(14 * distance + 2 * x), 0.1 * np.sin(11 * y + x), np.ones_like(z)], 1
    )
    wet = (z < 0)[:, None]
    points = np.stack([x, y, np.maximum(z, 0)], 1)
    return [(points, np.where(wet, ripples, normal), np.where(wet, sea, land), 0.024)]


def _cone(
    random: np.random.Generator,
    foot: Array,
    radii: tuple[float, float],
    height: float,
    colour: tuple[float, ...],
    width: float = 0.012,
) -> Surface:
    area = np.pi * sum(radii) * np.hypot(height, radii[0] - radii[1])
    count = int(area / width**2) + 20
    up, angle = random.random(count), random.uniform(0, 2 * np.pi, count)
    ring = np.stack([np.cos(angle), np.sin(angle)], 1)
    radius = radii[0] + (radii[1] - radii[0]) * up
    points = foot + np.column_stack([ring * radius[:, None], height * up])
    normals = np.column_stack([ring * height, np.full(count, radii[0] - radii[1])])
    return points, normals, np.tile(colour, (count, 1)), width


def _lighthouse(random: np.random.Generator) -> list[Surface]:
    stripes = [
        ((0.3 - 0.022 * i, 0.278 - 0.022 * i), 0.32, _WHITE if i % 2 else _RED) for i in range(5)
    ]
    top = [
        ((0.19, 0.29), 0.06, _WOOD),
        ((0.15, 0.15), 0.22, (1.6, 1.4, 0.5)),
        ((0.24, 0.0), 0.24, _RED),
    ]
    foot, parts = np.array([1.5, -0.55, _height(1.5, -0.55) - 0.1]), []
    for radii, height, colour in [*stripes, *top]:
        parts.append(_cone(random, foot, radii, height, colour))
        foot = foot + np.array([0, 0, height])
    return parts


def _pines(random: np.random.Generator) -> list[Surface]:
    parts = []
    for x, y in random.normal((-1.0, 0.7), 0.85, (60, 2)):
        if _height(x, y) > 0.3 and np.hypot(x - 1.5, y + 0.55) > 1.1:
            size, foot = random.uniform(0.7, 1.15), np.array([x, y, _height(x, y)])
            green = (random.uniform(0.06, 0.16), random.uniform(0.32, 0.46), 0.18)
            parts.append(_cone(random, foot, (0.025, 0.02), 0.14 * size, _WOOD))
            for tier in range(3):
                base = foot + np.array([0, 0, size * (0.11 + 0.13 * tier)])
                parts.append(
                    _cone(random, base, (size * (0.17 - 0.04 * tier), 0), 0.24 * size, green)
                )
    return parts


def _boat(random: np.random.Generator) -> list[Surface]:
    shapes = (
        (0.0, (0.24, 0.42), 0.13, _WOOD, 0.36),
        (0.11, (0.4, 0.0), 0.01, _SAND, 0.36),
        (0.18, (0.32, 0.0), 0.75, (1.3, 1.3, 1.25), 0.06),
    )
    parts = []
    for z, radii, height, colour, beam in shapes:
        points, normals, colours, width = _cone(random, np.array([0, 0, z]), radii, height, colour)
        parts.append(
            (points * (1, beam, 1) + (0.6, -3.7, 0), normals / (1, beam, 1), colours, width)
        )
    return parts
