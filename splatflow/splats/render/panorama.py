"""An equirectangular picture, from the six faces of a cube.

Faces sort by distance, and draw a splat alike (`blend.Face`). One that is wider than a face can
still be missing from the next, so they also overlap a little and fade into each other.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from splatflow.core.sizes import batches
from splatflow.formats.splat_values import Array
from splatflow.splats.render.camera import Camera
from splatflow.splats.render.drawing import Mosaic

# At a depth of 1: half of a face's side, and where it starts to fade.
_EDGE, _FADE = 1.08, 0.92
# Each face's right, down and forward directions, along those of the panorama's middle.
_X, _Y, _Z = np.eye(3)
_FACES = np.array(
    [[_X, _Y, _Z], [-_Z, _Y, _X], [-_X, _Y, -_Z], [_Z, _Y, -_X], [_X, _Z, -_Y], [_X, -_Z, _Y]]
)
_PIXELS_AT_ONCE = 2**16
BAND_BYTES = 250 * _PIXELS_AT_ONCE


def faces(camera: Camera) -> list[Camera]:
    """Take a camera that has the size of the panorama, and looks at its middle."""
    zoom = camera.width / math.tau
    side = 2 * math.ceil(_EDGE * zoom) + 2
    face = replace(camera, width=side, height=side, zoom=zoom, perspective=True, is_face=True)
    return [replace(face, axes=(turn[:, :, None] * camera.axes).sum(axis=1)) for turn in _FACES]


def stitched(pictures: Sequence[Mosaic], camera: Camera) -> Array:
    (width, height), face = (camera.width, camera.height), faces(camera)[0]
    blank = pictures[0].read(range(1), range(1))
    whole = np.empty((height, width, blank.shape[2]), blank.dtype)
    east, ahead = _sines_and_cosines(math.tau, width)
    down, level = _sines_and_cosines(math.pi, height)
    for band in batches(height, max(_PIXELS_AT_ONCE // width, 1)):
        rows = np.s_[band.start : band.stop, None]
        rays = np.stack(np.broadcast_arrays(level[rows] * east, down[rows], level[rows] * ahead))
        rays, count = rays.reshape(3, -1), len(band) * width
        total, weights = np.zeros((count, blank.shape[2]), np.float32), np.zeros(count, np.float32)
        for turn, picture in zip(_FACES, pictures, strict=True):
            x, y, z = (rays[abs(axis).argmax()] * np.float32(axis.sum()) for axis in turn)
            if len(seen := np.flatnonzero(np.maximum(abs(x), abs(y)) < _EDGE * z)):
                places = np.array([x[seen], y[seen]]) / z[seen]
                fading = ((_EDGE - abs(places)) / (_EDGE - _FADE)).clip(1e-4, 1)
                weight = (fading * fading * (3 - 2 * fading)).prod(axis=0)
                weights[seen] += weight
                total[seen] += _sampled(picture, places * face.zoom + (face.width - 1) / 2, weight)
        total /= weights[:, None]
        whole[band.start : band.stop] = (total + 0.5 * (blank.dtype == np.uint8)).reshape(
            len(band), width, -1
        )
    return whole


def _sines_and_cosines(span: float, pixels: int) -> Array:
    angles = ((np.arange(pixels) + 0.5) / pixels - 0.5) * span
    # Rounding hides what differs between maths libraries.
    return np.array([np.sin(angles), np.cos(angles)]).round(9).astype(np.float32)


def _sampled(picture: Mosaic, places: Array, weight: Array) -> Array:
    """Return the values between pixels, at these columns and rows, times their weights."""
    corners = np.floor(places)
    (across, down), corners = (places - corners)[..., None], corners.astype(np.intp)
    (left, top), (right, bottom) = corners.min(axis=1), corners.max(axis=1) + 2
    window = picture.read(range(top, bottom), range(left, right))
    values, stride = window.reshape(-1, window.shape[2]), right - left
    first = (corners[1] - top) * stride + corners[0] - left
    upper, lower = (
        values.take(at, axis=0) * (1 - across) + values.take(at + 1, axis=0) * across
        for at in (first, first + stride)
    )
    return np.asarray((upper + (lower - upper) * down) * weight[:, None])
