"""The views by which a cloud is judged: around an object, or from far and near over a site."""

from typing import NamedTuple

import numpy as np

from splatflow.formats.splat_values import Array
from splatflow.splats.render.camera import Camera, Up, orbit_axes
from splatflow.splats.render.framing import (
    FOV,
    View,
    as_in_a_viewer,
    body_of,
    is_flat,
    looking,
    middle_of_view,
)
from splatflow.splats.render.sample import Sample

# Azimuths and elevations. None is along an axis, where a regular scene lines up with the pixels.
_AROUND_AN_OBJECT = [(20 + 45 * turn, (8, 32, 18, 55)[turn % 4]) for turn in range(8)]
_AROUND_A_SITE = [(20, 30), (110, 50), (200, 35), (290, 70)]
_OVER_A_SITE = [(20 + 137.5 * turn, (35, 55, 45)[turn % 3]) for turn in range(8)]
# The usual splat's longest standard deviation, in pixels: so small in a view of the whole that the
# detail is lost, and so large in the closest view.
_LOST, _CLOSEST = 0.3, 2.0
_CANDIDATES = 64


class Viewpoint(NamedTuple):
    camera: Camera
    target: Array


def viewpoints(sample: Sample, size: int | tuple[int, int], up: Up) -> list[Viewpoint]:
    def around(azimuth: float, elevation: float) -> Viewpoint:
        camera = as_in_a_viewer(View(size, up, azimuth, elevation, fov=FOV).camera(sample), sample)
        return Viewpoint(camera, middle_of_view(camera, sample))

    whole, target = around(*_AROUND_A_SITE[0])
    far = float(np.sqrt(((target - whole.eye) ** 2).sum()))
    splat = float(np.median(sample.subject.longest)) * whole.zoom
    if splat > _LOST * far and not is_flat(sample, up):
        return [around(*angles) for angles in _AROUND_AN_OBJECT]

    found = [around(*angles) for angles in _AROUND_A_SITE]
    near = min(max(splat / _CLOSEST, far / 10**4), far / 4)
    distances = np.geomspace(far / 2.5, near, len(_OVER_A_SITE))
    for place, distance, angles in zip(_places(sample), distances, _OVER_A_SITE, strict=True):
        eye = place - distance * orbit_axes(up, *angles)[2]
        found.append(Viewpoint(looking(sample, size, up, eye, place, FOV), place))
    return found


def _places(sample: Sample) -> list[Array]:
    """Return splats of the subject that lie far apart. The sample is in no spatial order."""
    subject = sample.subject
    points = subject.position[subject.within(body_of(sample))][:_CANDIDATES]
    places, gaps = [], np.full(len(points), np.inf)
    for _ in _OVER_A_SITE:
        places.append(points[gaps.argmax()])
        gaps = np.minimum(gaps, ((points - places[-1]) ** 2).sum(axis=1))
    return places
