"""The six axis directions, by the names that the attribute `up` has."""

import numpy as np

from splatflow.core.arguments import Triple
from splatflow.core.arrays import Doubles
from splatflow.core.errors import SplatflowError

Up = str | Triple
"""An axis, or the unit vector of a cloud that lies on the globe."""

AXES = ("x", "y", "z", "-x", "-y", "-z")
Y_UP_TO_Z_UP = np.array([[1.0, 0, 0], [0, 0, -1], [0, 1, 0]])


def checked_axis(up: object) -> str:
    axis = up.lower().removeprefix("+") if isinstance(up, str) else None
    if axis is None or axis not in AXES:
        raise SplatflowError(f"up must be one of {', '.join(AXES)}, not {up!r:.40}.")
    return axis


def direction_of(up: Up) -> Doubles:
    if not isinstance(up, str):
        return np.array(up)
    return np.asarray(np.vstack([np.eye(3), -np.eye(3)])[AXES.index(up)] + 0.0)


def nearest_axis(direction: Doubles) -> str:
    return AXES[int(np.argmax([*direction, *-direction]))]


def upright(up: str) -> Doubles:
    """Return the turn to glTF's axes, which on a map are east, up and south.

    From a trainer's -y it is half a turn about z, as in splat-transform.
    """
    upward, east = direction_of(up), direction_of({"-y": "-x", "x": "-y", "-x": "y"}.get(up, "x"))
    return np.asarray(np.array([east, upward, np.cross(east, upward)]) + 0.0)


def turned(axes: Doubles, points: Doubles) -> Doubles:
    """Return the points' coordinates along the rows of `axes`."""
    # Not a matrix product, whose rounding depends on the processor.
    return np.asarray(sum(axes[:, k : k + 1] * points[:, k] for k in range(3))).T
