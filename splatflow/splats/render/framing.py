"""From what a user asks of a picture, and a sample of the cloud, to a camera."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from splatflow.core.arguments import Triple, number, number_between, pair, triple, whole_number
from splatflow.core.errors import SplatflowError
from splatflow.formats.splat_values import Array
from splatflow.place.axes import Up, turned
from splatflow.splats.cloud import Cloud
from splatflow.splats.render.camera import Camera, axes_towards, orbit_axes
from splatflow.splats.render.project import SPECK_VARIANCE
from splatflow.splats.scene.sample import BODY_TAIL, Sample, trimmed

SMALLEST_SIZE, LARGEST_SIZE = 16, 8192
AZIMUTH, ELEVATION, FOV = 30.0, 25.0, 45.0

# The frame takes in all but the strays, unless that puts it far from the body, as a haze would.
_STRAYS, _BODY_REACH, MARGIN = 0.001, 0.25, 0.03
# A corner holds as few splats as the strays are, over this share of a side.
_TIP = 0.05


@dataclass(frozen=True)
class View:
    """What is asked for. Points are relative to the cloud's origin."""

    size: int | tuple[int, int]
    azimuth: float = AZIMUTH
    elevation: float = ELEVATION
    eye: Triple | None = None
    target: Triple | None = None
    fov: float | None = None

    @classmethod
    def of(cls, cloud: Cloud, size: Any, **given: Any) -> "View":
        """Check a user's options, whose points are the world's."""
        given = {name: value for name, value in given.items() if value is not None}
        for name in given.keys() & {"azimuth", "elevation"}:
            given[name] = number(name, given[name])
            if "eye" in given:
                raise SplatflowError(f"Give either an eye or an {name}: both place the camera.")
        if "fov" in given:
            given["fov"] = number_between("fov, in degrees,", given["fov"], 0.01, 179)
        points = {name: triple(name, given[name]) for name in ("eye", "target") if name in given}
        if "eye" in points and points["eye"] == points.get("target"):
            raise _no_direction(points["eye"])
        for name, point in points.items():
            given[name] = tuple(np.subtract(point, origin_of(cloud)).tolist())
            number_between(f"The {name}'s distance", math.hypot(*given[name]), 0, 1e30)
        return cls(checked_size(size), **given)

    def camera(self, sample: Sample, up: Up) -> Camera:
        if self.eye is not None:
            return looking(sample, self.size, up, self.eye, self.target, self.fov or FOV)
        axes, subject = orbit_axes(up, self.azimuth, self.elevation), sample.subject
        start, stop = frame_around(subject, axes)
        middle = (start + stop) / 2
        if self.target is not None:
            middle = turned(axes, np.array([self.target]))[0]
        if self.fov:
            width, height = sides_of(self.size)
            zoom = focal_length(height, self.fov)
            aim = None if self.target is None else middle
            middle = _eye_that_fits(subject, axes, np.array([width, height]) / zoom, aim)
        else:
            sides = (stop - start)[:2]
            sides += 2 * MARGIN * sides.max() or np.ptp(sample.fence, axis=0).max() / 2
            zoom = float((np.array(sides_of(self.size)) / sides).min())
            longer = self.size if isinstance(self.size, int) else 0
            fitted = (max(round(zoom * side), longer // 2) for side in sides)
            width, height = fitted if longer else sides_of(self.size)
            middle[2] = (sample.fence * axes[2]).min(axis=0).sum()
        eye, is_deep = turned(axes.T, middle[None])[0], bool(self.fov)
        camera = Camera(width, height, axes, eye, zoom, perspective=is_deep, fence=sample.fence)
        return replace(camera, enormous=enormous_for(sample))


def looking(
    sample: Sample, size: int | tuple[int, int], up: Up, eye: Any, target: Any, fov: float
) -> Camera:
    """Return a view in perspective of all the splats, by default towards the subject's middle."""
    direction = np.subtract(np.mean(sample.body, axis=0) if target is None else target, eye)
    if not direction.any():
        raise _no_direction(eye)
    return posed(sample, size, axes_towards(up, direction), eye, fov)


def posed(sample: Sample, size: int | tuple[int, int], axes: Array, eye: Any, fov: float) -> Camera:
    width, height = sides_of(size)
    camera = Camera(width, height, axes, np.array(eye), focal_length(height, fov), perspective=True)
    return as_in_a_viewer(replace(camera, enormous=enormous_for(sample)), sample)


def stand_in_camera(size: int | tuple[int, int]) -> Camera:
    """Return a camera of this size, for a plan that is made before the survey."""
    return Camera(*sides_of(size), np.eye(3), np.zeros(3), 1.0)


def middle_of_view(camera: Camera, sample: Sample) -> Array:
    """Return the point ahead of the eye that is as deep as the subject's middle."""
    forward = camera.axes[2]
    depth = ((sample.body.mean(axis=0) - camera.eye) * forward).sum()
    return np.asarray(camera.eye + depth * forward)


def checked_size(size: Any) -> int | tuple[int, int]:
    if not isinstance(size, tuple | list):
        return whole_number("size", size, SMALLEST_SIZE, LARGEST_SIZE)
    width, height = (
        whole_number(f"The picture's {name}", side, SMALLEST_SIZE, LARGEST_SIZE)
        for name, side in zip(("width", "height"), pair("size", size), strict=True)
    )
    return width, height


def origin_of(cloud: Cloud) -> Array:
    return np.array(cloud.origin or (0.0, 0.0, 0.0))


def whereabouts(cloud: Cloud, sample: Sample) -> str:
    low, high = map(point_text, sample.body + origin_of(cloud))
    return f"Most lie between {low} and {high}."


def point_text(point: Any) -> str:
    return f"({', '.join(f'{value:.9g}' for value in point)})"


def enormous_for(sample: Sample) -> float:
    """Return the standard deviation of a splat that would swallow the whole subject."""
    return math.hypot(*np.ptp(sample.body, axis=0)) + 4 * sample.usual_reach


def as_in_a_viewer(camera: Camera, sample: Sample) -> Camera:
    """Skip specks as a viewer does, unless they are most of what there is to see."""
    pixels, zoom = camera.seen(sample.position)
    zoom *= ((pixels >= 0) & (pixels <= (camera.width, camera.height))).all(axis=1)
    # A few splats near the eye must not outweigh all the others.
    areas = np.minimum((sample.radius * zoom) ** 2, 100) * sample.opacity
    specks = areas[(sample.longest * zoom) ** 2 < SPECK_VARIANCE].sum()
    return replace(camera, skips_specks=bool(2 * specks <= areas.sum()))


def frame_around(subject: Sample, axes: Array) -> tuple[Array, Array]:
    """Return the corners of what the picture must hold, along its axes."""
    seen = turned(axes, subject.position)
    reach = (subject.reach * (subject.longest <= enormous_for(subject)))[:, None]
    low, high = trimmed(seen, BODY_TAIL)
    side = (high - low)[:2].max()
    room, tip = _BODY_REACH * side + subject.usual_reach, _TIP * side
    start = np.maximum(trimmed(seen - reach, _STRAYS)[0] - tip, (seen - reach).min(axis=0))
    stop = np.minimum(trimmed(seen + reach, _STRAYS)[1] + tip, (seen + reach).max(axis=0))
    return np.maximum(start, low - room), np.minimum(stop, high + room)


def _eye_that_fits(subject: Sample, axes: Array, spans: Array, aim: Array | None) -> Array:
    """Return the nearest eye, along the axes, for a picture that spans this much at depth 1."""
    start, stop = frame_around(subject, axes)
    seen, slopes = turned(axes, subject.position).clip(start, stop), spans / (2 + 4 * MARGIN)
    flare = slopes * seen[:, 2:]
    low = trimmed(np.maximum(seen - subject.usual_reach, start)[:, :2] + flare, _STRAYS / 4)[0]
    high = trimmed(np.minimum(seen + subject.usual_reach, stop)[:, :2] - flare, _STRAYS / 4)[1]
    middle = (low + high) / 2 if aim is None else aim[:2]
    back = (np.maximum(high - middle, middle - low) / slopes).max()
    clear = MARGIN * (stop - start).max() or 1.0
    return np.array([*middle, min(-back, start[2] - clear)])


def sides_of(size: int | tuple[int, int]) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else size


def in_shape(size: int | tuple[int, int], shape: tuple[float, float]) -> tuple[int, int]:
    """A size of one number is the longer side of a picture of this shape."""
    if not isinstance(size, int):
        return size
    width, height = (max(round(size * side / max(shape)), SMALLEST_SIZE) for side in shape)
    return width, height


def focal_length(height: int, fov: float) -> float:
    return height / 2 / math.tan(math.radians(fov) / 2)


def _no_direction(eye: Any) -> SplatflowError:
    return SplatflowError(
        f"The eye and the target are both at {point_text(eye)}, so there is no direction to "
        "look in. Move one of them."
    )
