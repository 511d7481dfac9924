"""From what a user asks of a picture, and a sample of the cloud, to a camera."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from splatflow.core import progress
from splatflow.core.arguments import Triple, number, number_between, pair, triple, whole_number
from splatflow.core.errors import SplatflowError
from splatflow.formats.splat_values import Array
from splatflow.place.axes import checked_axis, nearest_axis
from splatflow.splats.cloud import Cloud
from splatflow.splats.frames import up_direction
from splatflow.splats.render.camera import Camera, Up, axes_towards, orbit_axes, turned
from splatflow.splats.render.project import SPECK_VARIANCE
from splatflow.splats.render.sample import Sample, trimmed

SMALLEST_SIZE, LARGEST_SIZE = 16, 8192
AZIMUTH, ELEVATION, FOV = 30.0, 25.0, 45.0

# The frame takes in all but the strays, unless that puts it far from the body, as a haze would.
_STRAYS, _BODY_TAIL, _BODY_REACH, _MARGIN = 0.001, 0.01, 0.25, 0.03
# A corner holds as few splats as the strays are, over this share of a side.
_TIP = 0.05
# Lower than this against its narrower side, a cloud is taken for ground.
_FLAT = 0.35
# The same for the middle half of a cloud that also has tall parts.
_LAYER = 0.7
# An end of a cloud, as a share of its height, and how much broader it must be to be its base.
_END, _BROADER = 0.15, 4


@dataclass(frozen=True)
class View:
    """What is asked for. Points are relative to the cloud's origin."""

    size: int | tuple[int, int]
    up: Up | None = None
    azimuth: float = AZIMUTH
    elevation: float = ELEVATION
    eye: Triple | None = None
    target: Triple | None = None
    fov: float | None = None

    @classmethod
    def of(cls, cloud: Cloud, size: Any, up: Any = None, **given: Any) -> "View":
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
        return cls(checked_size(size), known_up(cloud, up), **given)

    def camera(self, sample: Sample) -> Camera:
        up = self.up or likely_up(sample)
        if self.eye is not None:
            return looking(sample, self.size, up, self.eye, self.target, self.fov or FOV)
        axes, subject = orbit_axes(up, self.azimuth, self.elevation), sample.subject
        start, stop = _frame(subject, axes)
        middle = (start + stop) / 2
        if self.target is not None:
            middle = turned(axes, np.array([self.target]))[0]
        if self.fov:
            width, height = _sides(self.size)
            zoom = _focal_length(height, self.fov)
            aim = None if self.target is None else middle
            middle = _eye_that_fits(subject, axes, np.array([width, height]) / zoom, aim)
        else:
            sides = (stop - start)[:2]
            sides += 2 * _MARGIN * sides.max() or np.ptp(sample.fence, axis=0).max() / 2
            zoom = float((np.array(_sides(self.size)) / sides).min())
            longer = self.size if isinstance(self.size, int) else 0
            fitted = (max(round(zoom * side), longer // 2) for side in sides)
            width, height = fitted if longer else _sides(self.size)
            middle[2] = (sample.fence * axes[2]).min(axis=0).sum()
        eye, is_deep = turned(axes.T, middle[None])[0], bool(self.fov)
        camera = Camera(width, height, axes, eye, zoom, perspective=is_deep, fence=sample.fence)
        return replace(camera, enormous=enormous_for(sample))


def looking(
    sample: Sample, size: int | tuple[int, int], up: Up, eye: Any, target: Any, fov: float
) -> Camera:
    """Return a view in perspective of all the splats, by default towards the subject's middle."""
    direction = np.subtract(np.mean(body_of(sample), axis=0) if target is None else target, eye)
    if not direction.any():
        raise _no_direction(eye)
    width, height = _sides(size)
    axes, zoom = axes_towards(up, direction), _focal_length(height, fov)
    camera = Camera(width, height, axes, np.array(eye), zoom, perspective=True)
    return as_in_a_viewer(replace(camera, enormous=enormous_for(sample)), sample)


def stand_in_camera(size: int | tuple[int, int]) -> Camera:
    """Return a camera of this size, for a plan that is made before the survey."""
    return Camera(*_sides(size), np.eye(3), np.zeros(3), 1.0)


def middle_of_view(camera: Camera, sample: Sample) -> Array:
    """Return the point ahead of the eye that is as deep as the subject's middle."""
    forward = camera.axes[2]
    depth = ((body_of(sample).mean(axis=0) - camera.eye) * forward).sum()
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
    low, high = map(point_text, body_of(sample) + origin_of(cloud))
    return f"Most lie between {low} and {high}."


def point_text(point: Any) -> str:
    return f"({', '.join(f'{value:.9g}' for value in point)})"


def known_up(cloud: Cloud, up: object = None) -> Up | None:
    """Return the axis that the user or else the cloud says points up, if either does."""
    if up is not None:
        return checked_axis(up)
    if (direction := up_direction(cloud)) is None:
        return None
    x, y, z = direction.tolist()
    return nearest_axis(direction) if abs(direction).max() == 1 else (x, y, z)


def likely_up(sample: Sample) -> str:
    """Return the one guess that every output shares, and say that it is one."""
    up = "z" if is_flat(sample, "z") or _has_ground_at_low_z(sample) else _likely_y(sample)
    progress.note_once(f"Guessed that {up} is up. If it is not, give --up.")
    return up


def _has_ground_at_low_z(sample: Sample) -> bool:
    """Whether most splats lie in a layer at the bottom, as on a walk among tall things."""
    points, (low, high) = sample.subject.position, body_of(sample)
    core = np.ptp(trimmed(points, 0.25), axis=0)
    is_low = np.median(points[:, 2]) < low[2] + _END * (high - low)[2]
    return bool(is_low and core[2] < _LAYER * core[:2].min())


def _likely_y(sample: Sample) -> str:
    """Trainers take their axes from a camera, whose y points down. A broad base outweighs that."""
    points, (low, high) = sample.subject.position, body_of(sample)
    end = _END * (high - low)[1]
    ends = points[:, 1] <= low[1] + end, points[:, 1] >= high[1] - end
    at_low, at_high = (points[end, ::2].std(axis=0).prod() for end in ends)
    return "y" if at_low > _BROADER * at_high else "-y"


def is_flat(sample: Sample, up: Up) -> bool:
    from_above = turned(orbit_axes(up, 0, 90), sample.subject.position)
    sides = np.ptp(trimmed(from_above, _BODY_TAIL), axis=0)
    return bool(sides[2] < _FLAT * sides[:2].min())


def body_of(sample: Sample) -> Array:
    """Return the lowest and highest corner of the subject."""
    return np.array(trimmed(sample.subject.position, _BODY_TAIL))


def enormous_for(sample: Sample) -> float:
    """Return the standard deviation of a splat that would swallow the whole subject."""
    return math.hypot(*np.ptp(body_of(sample), axis=0)) + 4 * sample.usual_reach


def as_in_a_viewer(camera: Camera, sample: Sample) -> Camera:
    """Skip specks as a viewer does, unless they are most of what there is to see."""
    pixels, zoom = camera.seen(sample.position)
    zoom *= ((pixels >= 0) & (pixels <= (camera.width, camera.height))).all(axis=1)
    # A few splats near the eye must not outweigh all the others.
    areas = np.minimum((sample.radius * zoom) ** 2, 100) * sample.opacity
    specks = areas[(sample.longest * zoom) ** 2 < SPECK_VARIANCE].sum()
    return replace(camera, skips_specks=bool(2 * specks <= areas.sum()))


def _frame(subject: Sample, axes: Array) -> tuple[Array, Array]:
    """Return the corners of what the picture must hold, along its axes."""
    seen = turned(axes, subject.position)
    reach = (subject.reach * (subject.longest <= enormous_for(subject)))[:, None]
    low, high = trimmed(seen, _BODY_TAIL)
    side = (high - low)[:2].max()
    room, tip = _BODY_REACH * side + subject.usual_reach, _TIP * side
    start = np.maximum(trimmed(seen - reach, _STRAYS)[0] - tip, (seen - reach).min(axis=0))
    stop = np.minimum(trimmed(seen + reach, _STRAYS)[1] + tip, (seen + reach).max(axis=0))
    return np.maximum(start, low - room), np.minimum(stop, high + room)


def _eye_that_fits(subject: Sample, axes: Array, spans: Array, aim: Array | None) -> Array:
    """Return the nearest eye, along the axes, for a picture that spans this much at depth 1."""
    start, stop = _frame(subject, axes)
    seen, slopes = turned(axes, subject.position).clip(start, stop), spans / (2 + 4 * _MARGIN)
    flare = slopes * seen[:, 2:]
    low = trimmed(np.maximum(seen - subject.usual_reach, start)[:, :2] + flare, _STRAYS / 4)[0]
    high = trimmed(np.minimum(seen + subject.usual_reach, stop)[:, :2] - flare, _STRAYS / 4)[1]
    middle = (low + high) / 2 if aim is None else aim[:2]
    back = (np.maximum(high - middle, middle - low) / slopes).max()
    clear = _MARGIN * (stop - start).max() or 1.0
    return np.array([*middle, min(-back, start[2] - clear)])


def _sides(size: int | tuple[int, int]) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else size


def _focal_length(height: int, fov: float) -> float:
    return height / 2 / math.tan(math.radians(fov) / 2)


def _no_direction(eye: Any) -> SplatflowError:
    return SplatflowError(
        f"The eye and the target are both at {point_text(eye)}, so there is no direction to "
        "look in. Move one of them."
    )
