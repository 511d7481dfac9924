"""Places on the WGS 84 ellipsoid, in the Earth-centred coordinates (ECEF) of 3D Tiles."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

RADIUS = 6_378_137.0
_FLATTENING = 1 / 298.257223563
_ECCENTRICITY_SQUARED = _FLATTENING * (2 - _FLATTENING)


def to_ecef(longitude: ArrayLike, latitude: ArrayLike, height: ArrayLike) -> NDArray[Any]:
    """Take degrees, and metres above the ellipsoid. The last axis of the result is x, y, z."""
    east, north = np.radians(longitude), np.radians(latitude)
    across = RADIUS / np.sqrt(1 - _ECCENTRICITY_SQUARED * np.sin(north) ** 2)
    ring = (across + height) * np.cos(north)
    z = (across * (1 - _ECCENTRICITY_SQUARED) + height) * np.sin(north)
    return np.stack(np.broadcast_arrays(ring * np.cos(east), ring * np.sin(east), z), axis=-1)


def east_north_up(point: NDArray[Any]) -> NDArray[Any]:
    """Return the matrix whose columns point east, north and up at a point near the surface."""
    x, y, z = point
    east, ring = np.arctan2(y, x), np.hypot(x, y)
    north = np.arctan2(z, ring * (1 - _ECCENTRICITY_SQUARED))
    for _ in range(4):
        across = RADIUS / np.sqrt(1 - _ECCENTRICITY_SQUARED * np.sin(north) ** 2)
        north = np.arctan2(z + _ECCENTRICITY_SQUARED * across * np.sin(north), ring)
    eastward = np.array([-np.sin(east), np.cos(east), 0.0])
    upward = np.array([np.cos(north) * np.cos(east), np.cos(north) * np.sin(east), np.sin(north)])
    return np.column_stack([eastward, np.cross(upward, eastward), upward])
