"""The views by which a cloud is judged: around an object, over a site, or from inside a place."""

import math
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from splatflow.core import progress
from splatflow.core.errors import SplatflowError
from splatflow.formats.cameras.photo import Photo
from splatflow.formats.splat_values import Array
from splatflow.splats.cloud import Cloud
from splatflow.splats.render.camera import Camera, orbit_axes
from splatflow.splats.render.framing import (
    FOV,
    View,
    as_in_a_viewer,
    in_shape,
    looking,
    middle_of_view,
    origin_of,
    posed,
)
from splatflow.splats.scene import standpoints
from splatflow.splats.scene.sample import Sample
from splatflow.splats.scene.survey import Scene
from splatflow.storage.address import PathLike
from splatflow.storage.location import Location

Item = TypeVar("Item")
Size = int | tuple[int, int]

MOST_PHOTOS = 32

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


class OwnCameras(NamedTuple):
    """The user's photos, if any, with their eyes relative to the cloud's origin."""

    photos: Sequence[Photo] = ()
    files: Sequence[Location] = ()

    @classmethod
    def of(cls, cloud: Cloud, path: PathLike | None) -> "OwnCameras":
        if path is None:
            return cls()
        from splatflow.splats.sources.cameras import camera_files, read_cameras

        photos = [photo._replace(eye=photo.eye - origin_of(cloud)) for photo in read_cameras(path)]
        return cls(photos, camera_files(path))

    @property
    def identity(self) -> list[object]:
        return [[np.asarray(value).tolist() for value in photo] for photo in self.photos]


def viewpoints(scene: Scene, size: Size, photos: Sequence[Photo] = ()) -> list[Viewpoint]:
    if len(photos) > MOST_PHOTOS:
        progress.note_once(f"Using {MOST_PHOTOS} of the {len(photos):,} cameras, evenly spaced.")
    if photos:
        return of_photos(scene, size, evenly(photos, MOST_PHOTOS))
    return from_inside(scene, size) if scene.is_seen_from_inside else _from_outside(scene, size)


def of_photos(scene: Scene, size: Size, photos: Sequence[Photo]) -> list[Viewpoint]:
    """A size of one number is the longer side, in the first photo's shape."""
    size = in_shape(size, (photos[0].width, photos[0].height))
    found, sample = [], scene.sample
    for photo in photos:
        fov = 2 * math.degrees(math.atan(photo.height / 2 / photo.fy))
        camera = posed(sample, size, photo.axes, photo.eye, fov)
        pixels, zoom = camera.seen(sample.position)
        zoom = zoom[(zoom > 0) & ((pixels >= 0) & (pixels <= size)).all(axis=1)]
        depth = camera.zoom / np.median(zoom) if len(zoom) else 1.0
        found.append(Viewpoint(camera, camera.eye + depth * camera.axes[2]))
    return found


def from_inside(scene: Scene, size: Size, fov: float | None = None) -> list[Viewpoint]:
    if not scene.standpoints:
        raise _no_place(scene)
    return [
        Viewpoint(looking(scene.sample, size, scene.up, *at, fov or standpoints.FOV), at.target)
        for at in scene.standpoints
    ]


def from_the_centre(scene: Scene, size: Size, fov: float | None) -> Camera:
    if not scene.centre:
        raise _no_place(scene)
    return looking(scene.sample, size, scene.up, *scene.centre, fov or standpoints.FOV)


def _no_place(scene: Scene) -> SplatflowError:
    reason = "it is an object" if scene.kind == "object" else "no free floor was found in it"
    return SplatflowError(
        f"There is no place to stand in this scan: {reason}. Give --eye and --target, or --cameras."
    )


def evenly(items: Sequence[Item], most: int) -> list[Item]:
    count = min(most, len(items))
    return [items[at * len(items) // count] for at in range(count)]


def _from_outside(scene: Scene, size: Size) -> list[Viewpoint]:
    sample, up = scene.sample, scene.up

    def around(azimuth: float, elevation: float) -> Viewpoint:
        camera = as_in_a_viewer(View(size, azimuth, elevation, fov=FOV).camera(sample, up), sample)
        return Viewpoint(camera, middle_of_view(camera, sample))

    whole, target = around(*_AROUND_A_SITE[0])
    far = float(np.sqrt(((target - whole.eye) ** 2).sum()))
    splat = float(np.median(sample.subject.longest)) * whole.zoom
    if splat > _LOST * far and scene.kind != "site":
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
    points = subject.position[subject.within(sample.body)][:_CANDIDATES]
    places, gaps = [], np.full(len(points), np.inf)
    for _ in _OVER_A_SITE:
        places.append(points[gaps.argmax()])
        gaps = np.minimum(gaps, ((points - places[-1]) ** 2).sum(axis=1))
    return places
