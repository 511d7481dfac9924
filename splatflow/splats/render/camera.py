"""Where a preview looks from, and how it frames the bulk of a cloud."""

import math
from dataclasses import dataclass

import numpy as np

from splatflow.core.errors import SplatflowError
from splatflow.formats.splat_values import Array

UP_AXES = ("x", "y", "z", "-x", "-y", "-z")

# What is drawn lies within three quarters of a side of the box that holds all but these tails.
_TAIL, _FENCE = 0.1, 0.75
# The frame takes in all but the strays, unless that puts it far from the body, as a haze would.
_STRAYS, _BODY_TAIL, _BODY_REACH, _MARGIN = 0.001, 0.01, 0.25, 0.04
# Lower than this against its narrower side, a cloud is taken for ground.
_FLAT = 0.35
# An end of a cloud, as a share of its height, and how much broader it must be to be its base.
_END, _BROADER = 0.15, 4


@dataclass(frozen=True)
class Camera:
    """An orthographic view."""

    width: int
    height: int
    matrix: Array
    """Rows that take (x, y, z, 1) to pixels rightwards, pixels downwards, and depth in pixels."""
    fence: Array
    """The lowest and highest corner of what is drawn. A far background would hide the subject."""

    @classmethod
    def framing(
        cls, sample: Array, size: int, up: str | None, azimuth: float, elevation: float
    ) -> "Camera":
        """Frame a sample of splats: rows of a finite position, and how far the splat reaches."""
        points, usual = sample[:, :3], float(np.quantile(sample[:, 3], 0.75))
        low, high = _trimmed(points, _TAIL)
        slack = _FENCE * (high - low).max() or np.ptp(points, axis=0).max()
        slack = slack + usual or 1.0
        fence = np.array([low - slack, high + slack])
        sample = sample[((points >= fence[0]) & (points <= fence[1])).all(axis=1)]

        axes = _axes(up or _likely_up(sample[:, :3]), azimuth, elevation)
        seen, reach = np.einsum("ij,nj->ni", axes, sample[:, :3]), sample[:, 3:]
        low, high = _trimmed(seen, _BODY_TAIL)
        room = _BODY_REACH * (high - low)[:2].max() + usual
        start = np.maximum(_trimmed(seen - reach, _STRAYS)[0], low - room)
        stop = np.minimum(_trimmed(seen + reach, _STRAYS)[1], high + room)
        sides = (stop - start)[:2]
        sides += 2 * _MARGIN * sides.max() or slack
        zoom = size / sides.max()
        width, height = (max(round(zoom * side), size // 2) for side in sides)
        shift = np.array([width / 2, height / 2, 0]) - zoom * (start + stop) / 2
        return cls(width, height, np.column_stack([zoom * axes, shift]), fence)

    @property
    def zoom(self) -> float:
        """Pixels a unit."""
        return math.hypot(*self.matrix[0, :3])

    @property
    def depths(self) -> tuple[float, float]:
        """The nearest and furthest depth within the fence."""
        ends = self.fence * self.matrix[2, :3]
        return ends.min(axis=0).sum() + self.matrix[2, 3], ends.max(axis=0).sum() + self.matrix[
            2, 3
        ]


def checked_up(up: object) -> str:
    axis = up.lower().removeprefix("+") if isinstance(up, str) else None
    if axis is None or axis not in UP_AXES:
        raise SplatflowError(f"up must be one of {', '.join(UP_AXES)}, not {up!r:.40}.")
    return axis


def _trimmed(points: Array, share: float) -> tuple[Array, Array]:
    ranked, tail = np.sort(points, axis=0), int(share * len(points))
    return ranked[tail], ranked[-1 - tail]


def _likely_up(points: Array) -> str:
    """Surveys have z up. Trainers take their axes from a camera, whose y points down."""
    low, high = _trimmed(points, _BODY_TAIL)
    sides = high - low
    if sides[2] < _FLAT * sides[:2].min():
        return "z"
    ends = points[:, 1] <= low[1] + _END * sides[1], points[:, 1] >= high[1] - _END * sides[1]
    at_low, at_high = (points[end, ::2].std(axis=0).prod() for end in ends)
    return "y" if at_low > _BROADER * at_high else "-y"


def _axes(up: str, azimuth: float, elevation: float) -> Array:
    """Return the picture's right, down and forward directions, which are right-handed."""
    upward = np.eye(3)["xyz".index(up[-1])] * (-1 if up[0] == "-" else 1)
    # From the front, x points right where it can.
    right = np.eye(3)[int(up[-1] == "x")]
    front = np.cross(right, upward)
    turn, tilt = math.radians(azimuth % 360), math.radians(elevation)
    level = math.cos(turn) * front + math.sin(turn) * right
    right = math.cos(turn) * right - math.sin(turn) * front
    forward = -math.cos(tilt) * level - math.sin(tilt) * upward
    return np.array([right, np.cross(forward, right), forward])
