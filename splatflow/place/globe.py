"""Places on the WGS 84 ellipsoid, in the Earth-centred coordinates (ECEF) of 3D Tiles.

Angles are in degrees, and the last axis of an array of points is x, y, z.
"""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from splatflow.core.arrays import Doubles

RADIUS = 6_378_137.0
POLAR_RADIUS = 6_356_752.3142451793
ECCENTRICITY_SQUARED = 1 - (POLAR_RADIUS / RADIUS) ** 2
_NEAR_THE_GROUND = 100_000


def to_ecef(longitude: ArrayLike, latitude: ArrayLike, height: ArrayLike) -> Doubles:
    """Take metres above the ellipsoid."""
    east, north = np.radians(longitude), np.radians(latitude)
    across = RADIUS / np.sqrt(1 - ECCENTRICITY_SQUARED * np.sin(north) ** 2)
    ring = (across + height) * np.cos(north)
    z = (across * (1 - ECCENTRICITY_SQUARED) + height) * np.sin(north)
    return np.stack(np.broadcast_arrays(ring * np.cos(east), ring * np.sin(east), z), axis=-1)


def from_ecef(points: ArrayLike) -> tuple[Any, Any, Any]:
    """Return longitude, latitude and height, by Bowring's formula."""
    a, b, (x, y, z) = RADIUS, POLAR_RADIUS, np.moveaxis(np.asarray(points, np.float64), -1, 0)
    ring = np.hypot(x, y)
    angle = np.arctan2(z * a, ring * b)
    north = np.arctan2(
        z + (a * a / b - b) * np.sin(angle) ** 3, ring - (a - b * b / a) * np.cos(angle) ** 3
    )
    cos, sin = np.cos(north), np.sin(north)
    height = ring * cos + z * sin - np.hypot(a * cos, b * sin)
    return np.degrees(np.arctan2(y, x)), np.degrees(north), height


def east_north_up(points: ArrayLike) -> Doubles:
    """Return (..., 3, 3) matrices whose columns point east, north and up at points on the Earth."""
    east, north = np.radians(from_ecef(points)[:2])
    cos, sin, flat, rise = np.cos(east), np.sin(east), np.cos(north), np.sin(north)
    rows = [[-sin, -rise * cos, flat * cos], [cos, -rise * sin, flat * sin], [0 * cos, flat, rise]]
    return np.moveaxis(np.array(rows), (0, 1), (-2, -1))


def ground_axes(point: ArrayLike, heading: float) -> Doubles:
    """Return `east_north_up` at a point, turned clockwise as seen from above."""
    cos, sin = np.round([np.cos(np.radians(heading)), np.sin(np.radians(heading))], 15)
    return np.asarray(east_north_up(point) @ [[cos, sin, 0], [-sin, cos, 0], [0, 0, 1]])


def heading_of(point: ArrayLike, first_axis: Doubles) -> float:
    """Return the heading whose `ground_axes` begin with this direction, once it is made level."""
    east, north, _ = first_axis @ east_north_up(point)
    return round(float(np.degrees(np.arctan2(-north, east))), 9) % 360


def is_near_the_ground(point: ArrayLike) -> bool:
    distance = np.linalg.norm(point)
    return bool(POLAR_RADIUS - _NEAR_THE_GROUND < distance < RADIUS + _NEAR_THE_GROUND)
