"""A view of a cloud, in the coordinates of its positions."""

import math
from dataclasses import KW_ONLY, dataclass, field, replace

import numpy as np

from splatflow.formats.splat_values import Array
from splatflow.place.axes import Up, direction_of, turned


def _everywhere() -> Array:
    return np.array([[-np.inf] * 3, [np.inf] * 3])


@dataclass(frozen=True)
class Camera:
    width: int
    height: int
    axes: Array
    """The picture's right, down and forward directions."""
    eye: Array
    """It is seen at the middle of the picture, and depths count from it."""
    zoom: float
    """Pixels per unit; in perspective, at a depth of 1."""
    _: KW_ONLY
    perspective: bool = False
    fence: Array = field(default_factory=_everywhere)
    """The lowest and highest corner of what is drawn."""
    enormous: float = math.inf
    """A splat with a larger standard deviation is left out. With no fence it may be part of a sky,
    so that must also pass the picture."""
    skips_specks: bool = False
    """Whether to leave out splats far smaller than a pixel, as viewers do."""
    is_face: bool = False
    """Whether it is one face of a panorama. Its depths are distances from the eye."""

    @property
    def fov(self) -> float:
        """In perspective, the degrees from top to bottom."""
        return round(2 * math.degrees(math.atan(self.height / 2 / self.zoom)), 9)

    def moved(self, shift: Array) -> "Camera":
        return replace(self, eye=self.eye + shift, fence=self.fence + shift)

    def seen(self, points: Array) -> tuple[Array, Array]:
        """Return where points fall, and the pixels per unit there: 0 if they are not drawn."""
        local = turned(self.axes, points - self.eye)
        zoom = np.full(len(points), self.zoom)
        if self.perspective:
            zoom = np.where(local[:, 2] > 0, zoom / np.maximum(local[:, 2], 1e-30), 0)
        zoom *= ((points >= self.fence[0]) & (points <= self.fence[1])).all(axis=1)
        return local[:, :2] * zoom[:, None] + (self.width / 2, self.height / 2), zoom


def orbit_axes(up: Up, azimuth: float, elevation: float) -> Array:
    """Return the picture's right, down and forward directions, which are right-handed."""
    if isinstance(up, str):
        # From the front, x points right where it can.
        upward, right = direction_of(up), np.eye(3)[int(up[-1] == "x")]
    else:
        upward, right = np.array(up), np.array([-up[1], up[0], 0]) / math.hypot(*up[:2])
    front = np.cross(right, upward)
    turn, tilt = math.radians(azimuth % 360), math.radians(elevation)
    level = math.cos(turn) * front + math.sin(turn) * right
    right = math.cos(turn) * right - math.sin(turn) * front
    forward = -math.cos(tilt) * level - math.sin(tilt) * upward
    # Rounding makes the view from above exact, and hides what differs between maths libraries.
    return np.asarray(np.round([right, np.cross(forward, right), forward], 14) + 0.0)


def axes_towards(up: Up, direction: Array) -> Array:
    """Return the axes of an upright picture that looks along `direction`."""
    right, down, forward = turned(orbit_axes(up, 0, 0), direction[None])[0].tolist()
    azimuth = math.atan2(-right, forward) if right or forward else 0.0
    elevation = math.atan2(down, math.hypot(right, forward))
    return orbit_axes(up, math.degrees(azimuth), math.degrees(elevation))
