"""One photo's camera, in the form that every file of cameras is read into."""

import math
from typing import NamedTuple

import numpy as np

from splatflow.formats.damage import DamagedError
from splatflow.formats.splat_values import Array

# Lets a rotation pass that was printed with two decimals.
_MOST_STRETCH = 0.02


class Lens(NamedTuple):
    width: float
    height: float
    fx: float
    fy: float

    @classmethod
    def of_panorama(cls, width: float) -> "Lens":
        """Return the square of 90° in the middle of a picture that goes all the way round."""
        return cls(width / 4, width / 4, width / 8, width / 8)


class Photo(NamedTuple):
    """A pinhole camera. Distortion and the principal point are ignored."""

    name: str
    axes: Array
    """Rows: the picture's right, down and forward directions, in world coordinates."""
    eye: Array
    width: int
    height: int
    fx: float
    """The focal length, in pixels."""
    fy: float

    @classmethod
    def of(cls, name: str, to_world: Array, lens: Lens) -> "Photo":
        """Check a pose whose columns are right, down, forward and the eye, at any one scale."""
        if not all(0 < value < math.inf for value in lens) or min(lens[:2]) < 1:
            raise DamagedError(
                f"gives {name!r:.80} a size of {lens.width:g} x {lens.height:g} and focal lengths "
                f"of {lens.fx:g} and {lens.fy:g} pixels, which no camera has"
            )
        if not np.isfinite(to_world).all():
            raise DamagedError(f"gives {name!r:.80} a pose with a number that is not finite")
        left, sizes, right = np.linalg.svd(to_world[:3, :3].T)
        axes = left @ right
        if np.ptp(sizes) >= _MOST_STRETCH * sizes[0] or np.linalg.det(axes) < 0:
            raise DamagedError(f"gives {name!r:.80} a pose that is no rotation and shift")
        eye = to_world[:3, 3].copy()
        return cls(name, axes, eye, round(lens.width), round(lens.height), lens.fx, lens.fy)
