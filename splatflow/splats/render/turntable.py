"""Cameras that go once around an upright axis, with a framing that holds still."""

import math
from dataclasses import replace

import numpy as np

from splatflow.formats.splat_values import Array
from splatflow.place.axes import Up, direction_of, turned
from splatflow.splats.render.camera import Camera, orbit_axes
from splatflow.splats.render.framing import MARGIN, View, enormous_for, frame_around, sides_of
from splatflow.splats.scene.sample import Sample

_SIDES_FITTED = 24


def circling(camera: Camera, pivot: Array, up: Up, count: int) -> list[Camera]:
    """Return the camera at even steps to its right around the pivot, which may be its own eye."""
    start = orbit_axes(up, 0, 0)
    held = turned(start, np.vstack([camera.axes, camera.eye - pivot]))
    # On the spot, it looks to the right as a reader's eye would.
    turn = 360 if (camera.eye != pivot).any() else -360
    steps = (turned(orbit_axes(up, turn * at / count, 0).T, held) for at in range(count))
    return [replace(camera, axes=step[:3], eye=pivot + step[3]) for step in steps]


def framed_all_round(view: View, sample: Sample, up: Up) -> tuple[Camera, Array]:
    """Return the nearest camera that holds the subject from every side, and its pivot."""
    subject, upward, above = sample.subject, direction_of(up), orbit_axes(up, 0, 90)
    pivot = turned(above.T, np.mean(frame_around(subject, above), axis=0)[None])[0]
    pivot = pivot if view.target is None else np.array(view.target)
    azimuths = view.azimuth + np.arange(_SIDES_FITTED) * 360 / _SIDES_FITTED
    sides = [orbit_axes(up, azimuth, view.elevation) for azimuth in azimuths]
    frames = np.array([frame_around(subject, at) - turned(at, pivot[None]) for at in sides])
    low, high = frames[:, 0].min(axis=0), frames[:, 1].max(axis=0)
    if view.target is None and abs(level := (sides[0][1] * upward).sum()) > 0.2:
        drop = (low + high) / 2 * (0, 1, 0)
        pivot, low, high = pivot + upward * drop[1] / level, low - drop, high - drop

    if view.fov:
        aimed = replace(view, target=tuple(pivot.tolist()))
        fits = [replace(aimed, azimuth=azimuth).camera(sample, up) for azimuth in azimuths]
        distance = max(math.dist(at.eye, pivot) for at in fits)
        return replace(fits[0], eye=pivot - distance * sides[0][2]), pivot
    spans = 2 * np.maximum(-low, high)[:2]
    spans += 2 * MARGIN * spans.max() or np.ptp(sample.fence, axis=0).max() / 2
    zoom, (width, height) = float((sides_of(view.size) / spans).min()), sides_of(view.size)
    if isinstance(view.size, int):
        width, height = (max(round(zoom * span), view.size // 2) for span in spans)
    eye = pivot - math.hypot(*abs(sample.fence - pivot).max(axis=0)) * sides[0][2]
    camera = Camera(width, height, sides[0], eye, zoom, fence=sample.fence)
    return replace(camera, enormous=enormous_for(sample)), pivot
