"""Camera animations: SuperSplat's, splat-transform's, nerfstudio's, and lists of our own views."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from splatflow.formats.cameras.photo import Lens, Photo
from splatflow.formats.damage import DamagedError
from splatflow.formats.splat_values import Array

MOST_FRAMES = 20_000
FPS, FOV = 30.0, 60.0
EYE, TARGET, UP, LENS = slice(0, 3), slice(3, 6), slice(6, 9), 9

# PlayCanvas shows a file turned by half a turn about z.
_FROM_PLAYCANVAS = np.array([-1, -1, 1] * 3 + [1])


class Track(NamedTuple):
    """Keys, with a cubic spline through them as SuperSplat makes it."""

    keys: Array
    """Rows: an eye, a target, an up vector or else zeros, and the degrees from top to bottom."""
    times: Array
    """In frames."""
    frames: int
    fps: float = FPS
    smoothness: float | None = 1.0
    """With None, each key is held until the next."""
    period: float | None = None
    shape: tuple[float, float] = (16, 9)
    is_from_viewer: bool = False
    """Whether its points are positions as a file holds them, since viewers ignore an origin."""

    @classmethod
    def through(cls, keys: Any, **more: Any) -> "Track":
        """Return a track with a key at each frame."""
        return cls(np.array(keys, float), np.arange(len(keys), dtype=float), len(keys), **more)

    def poses(self, count: int) -> Array:
        """Return rows like those of `keys`, for this many frames over its whole length."""
        times, keys = self.times, self.keys
        step = self.frames / count if self.period else (self.frames - 1) / max(count - 1, 1)
        at = np.arange(count) * step
        if self.smoothness is None or len(keys) == 1:
            return np.asarray(keys[(np.searchsorted(times, at, "right") - 1).clip(0)])
        if self.period:
            times = np.r_[times[-2:] - self.period, times, times[:2] + self.period]
            keys = np.vstack([keys[-2:], keys, keys[:2]])
        before, after = (np.clip(np.arange(len(keys)) + by, 0, len(keys) - 1) for by in (-1, 1))
        spans = (times[after] - times[before]).clip(1e-9)[:, None]
        slopes = self.smoothness * (keys[after] - keys[before]) / spans
        key = (np.searchsorted(times, at, "right") - 1).clip(0, len(keys) - 2)
        span = np.diff(times).clip(1e-9)[key, None]
        t = ((at - times[key])[:, None] / span).clip(0, 1)
        bend = span * t * (1 - t) * (slopes[key] * (1 - t) - slopes[key + 1] * t)
        return np.asarray(keys[key] + (keys[key + 1] - keys[key]) * t * t * (3 - 2 * t) + bend)


def track_of_photos(photos: Sequence[Photo]) -> Track:
    keys = [
        [
            *at.eye,
            *at.eye + at.axes[2],
            *-at.axes[1],
            2 * np.degrees(np.arctan(at.height / 2 / at.fy)),
        ]
        for at in photos
    ]
    return Track.through(keys, shape=(photos[0].width, photos[0].height))


def track_in(document: Any) -> Track | None:
    """Return the animation that parsed JSON holds, or None if it may be a trainer's cameras."""
    document = {"frames": document} if isinstance(document, list) else document
    listed = document.get("frames", document.get("views", ()))
    if "poseSets" in document:
        track = _of_editor(document)
    elif "animTracks" in document:
        track = _of_viewer(document)
    elif "camera_path" in document:
        track = _of_nerfstudio(document)
    elif listed and "target" in listed[0]:
        track = _of_list(listed, float(document.get("frameRate", FPS)))
    else:
        return None
    numbers = np.r_[track.keys.ravel(), track.times, track.smoothness or 0, track.period or 0]
    if not (abs(numbers) < 1e30).all():
        raise DamagedError("has a number that is not finite")
    if not len(track.keys) or track.frames < 1:
        raise DamagedError("has no frames")
    if len(track.times) != len(track.keys) or (np.diff(track.times) < 0).any():
        raise DamagedError("does not give each key a time, in order")
    if not 0 < track.fps < np.inf:
        raise DamagedError(f"has a frame rate of {track.fps:g}")
    if not (abs(track.keys[:, LENS] - 90) < 90).all():
        raise DamagedError("has a field of view that is not between 0 and 180 degrees")
    return track._replace(keys=track.keys * _FROM_PLAYCANVAS) if track.is_from_viewer else track


def _key(eye: Any, target: Any, up: Any, fov: Any) -> list[float]:
    return [*np.array([eye, target, up], float).reshape(9), float(fov)]


def _of_list(frames: Sequence[Mapping[str, Any]], fps: float) -> Track:
    is_ours = "eye" in frames[0]
    eye, up = ("eye", (0, 0, 0)) if is_ours else ("position", (0, 1, 0))
    keys = [_key(at[eye], at["target"], at.get("up", up), at.get("fov", FOV)) for at in frames]
    return Track.through(keys, fps=fps, is_from_viewer=not is_ours)


def _of_editor(document: Mapping[str, Any]) -> Track:
    timeline, fov = document["timeline"], document.get("camera", {}).get("fov", FOV)
    frames, fps = int(timeline["frames"]), float(timeline.get("frameRate", FPS))
    poses = document["poseSets"][0]["poses"] if document["poseSets"] else []
    order = sorted((float(at.get("frame", n * fps)), n) for n, at in enumerate(poses))
    timed = [(time, poses[n]) for time, n in order if time < frames]
    keys = [_key(at["position"], at["target"], (0, 1, 0), at.get("fov", fov)) for _, at in timed]
    times, smoothness = np.array([time for time, _ in timed]), float(timeline.get("smoothness", 1))
    period = frames if timeline.get("loop", True) else None
    return Track(np.array(keys), times, frames, fps, smoothness, period, is_from_viewer=True)


def _of_viewer(document: Mapping[str, Any]) -> Track:
    if not document["animTracks"]:
        raise DamagedError("has no camera animation")
    track = document["animTracks"][0]
    fps, seconds = float(track.get("frameRate", FPS)), float(track["duration"])
    times, values = np.array(track["keyframes"]["times"], float), track["keyframes"]["values"]
    eyes, targets = (np.reshape(values[name], (-1, 3)) for name in ("position", "target"))
    fovs = values.get("fov") or [FOV] * len(eyes)
    poses = zip(eyes, targets, fovs, strict=True)
    keys = [_key(eye, target, (0, 1, 0), fov) for eye, target, fov in poses]
    smoothness = None if track.get("interpolation") == "step" else float(track.get("smoothness", 1))
    # The viewer takes a second more to come back from a key at the very end.
    period = (seconds + (seconds == times[-1] / fps)) * fps
    looping = period if track.get("loopMode") == "repeat" else None
    frames = int(seconds * fps + 0.5)
    return Track(
        np.array(keys), times.ravel(), frames, fps, smoothness, looping, is_from_viewer=True
    )


def _of_nerfstudio(document: Mapping[str, Any]) -> Track:
    width, height = float(document["render_width"]), float(document["render_height"])
    photos = []
    for number, camera in enumerate(document["camera_path"]):
        pose = np.array(camera["camera_to_world"], float).reshape(4, 4) * [1, -1, -1, 1]
        focal = height / 2 / np.tan(np.radians(float(camera["fov"])) / 2)
        photos.append(Photo.of(f"frame {number}", pose, Lens(width, height, focal, focal)))
    return track_of_photos(photos)._replace(fps=float(document.get("fps", FPS)))
