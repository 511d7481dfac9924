"""Find the floor or the ground of a scan in any pose, and which side of it is up."""

import math
from dataclasses import dataclass

import numpy as np

from splatflow.formats.splat_values import Array
from splatflow.place.axes import turned
from splatflow.splats.scene.planes import (
    Facets,
    along,
    frame_around,
    principal_axes,
    sharpest,
    wall_heading,
)
from splatflow.splats.scene.sample import Sample
from splatflow.splats.scene.verticals import FLAT, Vertical, both_ways_up

_CLEAR_LEAD = 1.25
# No direction is further than 55 degrees from an axis.
_NEAR_HINT, _SAME_AXIS = math.cos(math.radians(56)), math.cos(math.radians(20))


@dataclass(frozen=True)
class Floor:
    axes: Array
    """Rows: two level directions, along the walls if there are any, and up."""
    height: float
    """Along up. For uneven ground, its usual height."""
    storey: float | None
    """The clear height up to the ceiling, if there is one."""
    has_walls: bool
    doubt: str
    """Why up may be another direction, if it may."""
    rivals: list[Vertical]
    """The directions that score about as well, with the most furnished first."""


def find_floor(sample: Sample, facets: Facets, hint: Array | None, is_place: bool) -> Floor | None:
    """Return the floor of a subject, if it has one. `hint` is roughly up."""
    points, opacity = sample.position, sample.opacity + 1e-6
    if not np.ptp(points, axis=0).any():
        return None
    distances = ((points - np.median(points, axis=0)) ** 2).sum(axis=1)
    principal = principal_axes(points, 1.0 * (distances <= np.quantile(distances, 0.9)))[2]
    verticals = [
        vertical
        for frame in _likely_axes(points, facets, principal, hint)
        for vertical in both_ways_up(points, opacity, frame)
        if hint is None or along(hint, vertical.up) > _NEAR_HINT
    ]
    best = max(verticals, key=lambda each: each.score)
    if not (best.is_plausible or (is_place and best.is_boxed)):
        return None
    if best.is_level:
        up = _fitted(points, opacity, best)
    else:
        up = principal[:, 0] * (np.sign(along(best.up, principal[:, 0])) or 1)
    if not best.storey:  # Ground may slope, and buildings do not.
        up = facets.plumb(up)
    frame = frame_around(up.round(7))
    local = turned(frame, points)
    is_floor = abs(along(best.up, points) - best.height) <= 2 * best.layer
    if (heading := wall_heading(local[~is_floor, :2])) is not None:
        frame = _spun(frame, heading)
    height = float(np.median(local[is_floor | ~is_floor.any(), 2]))
    rivals = [each for each in verticals if _CLEAR_LEAD * each.score > best.score]
    rivals.sort(key=lambda each: -each.standing)
    doubt = _doubt(best, rivals, hint is not None)
    return Floor(frame, height, best.storey, heading is not None, doubt, rivals)


def _doubt(best: Vertical, rivals: list[Vertical], is_hinted: bool) -> str:
    if any(abs(along(best.up, each.up)) < 0.7 for each in rivals):
        return "two of its sides could each be the floor"
    if not best.is_level and best.slenderness < 2 / FLAT:
        return "its ground is too uneven"
    if not (best.shows_up or is_hinted):
        return "too little stands on its floor to tell above from below"
    return ""


def _spun(frame: Array, angle: float) -> Array:
    return frame_around(frame[2], math.cos(angle) * frame[0] + math.sin(angle) * frame[1])


def _likely_axes(
    points: Array, facets: Facets, principal: Array, hint: Array | None
) -> list[Array]:
    """Return a frame around each way that surfaces face, and around the scan's thinnest way."""
    faces, found = facets.directions(3), list[Array]()
    if len(faces) > 1:  # Walls may show better than a bare floor does.
        faces.append(frame_around(faces[0], faces[1])[1])
    for up in [*faces, principal[:, 0], *([] if hint is None else [hint])]:
        if all(abs(along(up, known[2])) < _SAME_AXIS for known in found):
            others = (at for at in [*faces, *principal.T[::-1]] if abs(along(up, at)) < 0.7)
            found.append(sharpest(frame_around(up, next(others)), points))
    return found


def _fitted(points: Array, opacity: Array, vertical: Vertical) -> Array:
    """Return the normal of the plane through the floor's points, by ever narrower bands."""
    up, height, band = vertical.up, vertical.height, 2 * vertical.layer
    is_near = abs(along(up, points) - height) < 2 * band
    points, opacity = points[is_near], opacity[is_near]
    for _ in range(8):
        weights = opacity * (1 - ((along(up, points) - height) / band) ** 2).clip(0) ** 2
        if not weights.any():
            break
        middle, spreads, axes = principal_axes(points, weights)
        if abs(along(up, axes[:, 0])) < _SAME_AXIS:
            break
        up = axes[:, 0] * np.sign(along(up, axes[:, 0]))
        height, band = float(along(up, middle)), min(band, max(3 * spreads[0], band / 2))
    return up
