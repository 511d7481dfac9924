"""Turn splats into footprints: the ellipse, colour and depth that each has in one picture.

The filter, the falloff and the limits are the PlayCanvas engine's, so pictures show what it shows.
"""

import math
from typing import NamedTuple

import numpy as np

from splatflow.core.jit import inline, kernel
from splatflow.formats.splat_values import (
    EXCESS,
    MOST_EXCESS,
    SH_C0,
    Array,
    Block,
    coeffs_of,
    excess_in,
)
from splatflow.formats.strided import flat_rows
from splatflow.splats.render.blend import (
    COLOUR_UNIT,
    CORE_CODES,
    FAINTEST,
    OPACITY_UNIT,
    WIDEST_CORE,
    WORDS,
)
from splatflow.splats.render.camera import Camera

REACH = math.sqrt(8)
"""The standard deviations at which a footprint ends."""
SPECK_VARIANCE = 0.05
"""Viewers skip a splat that has less along its longer axis, in pixels squared."""

_BLUR, _MIP_BLUR = 0.3, 0.1
# Without it, a far view of an anti-aliased cloud would be too faint to draw anything.
_LEAST_MIP_SHARE = 0.1
_PADDING = 0.05
_CORE_OFFSET, _CORE_GAIN = 0.5384, 0.6250

# A batch holds a line for each value of its splats, so that the arithmetic vectorizes along them.
_BATCH = 256
_POSITION, _LOG_SCALE, _ROTATION, _LOGIT = 0, 3, 6, 10
_X, _Y, _DEPTH, _WIDE, _LEAN, _TALL, _SLOPE_X, _SLOPE_Y, _PEAK, _HALF_WIDTH = range(11, 21)
_EXCESS, _LINES = 21, 22

Vector = tuple[float, float, float]


class _Lens(NamedTuple):
    right: Vector
    down: Vector
    forward: Vector
    eye: Vector
    low: Vector
    high: Vector
    zoom: float
    width: float
    height: float
    perspective: bool
    mip: bool
    thickness: float
    least_variance: float
    most_variance: float
    least_share: float
    enormous: float
    sky_variance: float


def project(
    block: Block, rows: Array, camera: Camera, mode: str, side: int, records: Array, boxes: Array
) -> int:
    """Fill `records` with the footprints of those `rows` that show, and return their number.

    `boxes` gets each one's first and last column and row of tiles, of `side` pixels.
    """
    assert len(records) >= len(rows) <= len(boxes)
    vectors = (tuple(map(float, row)) for row in (*camera.axes, camera.eye, *camera.fence))
    shorter, longer = sorted((camera.width, camera.height))
    lens = _Lens._make(
        (
            *vectors,
            *map(float, (camera.zoom, camera.width, camera.height)),
            camera.perspective,
            mode == "mip",
            float(mode != "2dgs"),
            SPECK_VARIANCE * camera.skips_specks,
            (shorter / REACH) ** 2 if camera.perspective and not camera.is_face else math.inf,
            _LEAST_MIP_SHARE * (not camera.skips_specks),
            float(camera.enormous),
            float(longer**2 * np.isinf(camera.fence).all()),
        )
    )
    names = "position", "log_scale", "rotation", "opacity_logit", "sh_dc"
    columns = [*(block[name] for name in names), block.get("sh_rest", block["sh_dc"])]
    # Without any excess, every row reads the same zero.
    excess = excess_in(block) if EXCESS in block else np.zeros(1, np.float32)
    flats, strides = zip(*map(flat_rows, columns), strict=True)
    flats, strides = (*flats, flat_rows(excess)[0]), (*strides, int(EXCESS in block))
    words, shift = records.reshape(-1), side.bit_length() - 1
    return _project(flats, strides, coeffs_of(block), rows, lens, shift, words, boxes.reshape(-1))


@inline
def _exp(power: float) -> float:
    """Within 0.001%, several times faster than the library's, and the same on every machine."""
    octaves = min(max(power * 1.4426950408889634, -120.0), 120.0) + 127.0
    whole = np.int32(octaves)
    f = octaves - whole
    scale = np.int32(whole << 23).view(np.float32)
    return float(scale * (1 + f * (0.69304484 + f * (0.2412802 + f * (0.0522425 + f * 0.0134267)))))


@inline
def _three(batch: Array, line: int, j: int) -> Vector:
    return batch[line * _BATCH + j], batch[(line + 1) * _BATCH + j], batch[(line + 2) * _BATCH + j]


@inline
def _load(values: Array, at: int, width: int, batch: Array, line: int, j: int) -> None:
    for k in range(width):
        batch[np.uint64((line + k) * _BATCH + j)] = values[np.uint64(at + k)]


@inline
def _dot(a: Vector, b: Vector) -> float:
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]


@inline
def _along(direction: Vector, axes: tuple[Vector, Vector, Vector], sizes: Vector) -> Vector:
    a, b, c = _dot(direction, axes[0]), _dot(direction, axes[1]), _dot(direction, axes[2])
    return a * sizes[0], b * sizes[1], c * sizes[2]


@inline
def _sheared(across: Vector, ray: float, deep: Vector, zoom: float) -> Vector:
    a, b, c = across[0] - ray * deep[0], across[1] - ray * deep[1], across[2] - ray * deep[2]
    return zoom * a, zoom * b, zoom * c


@inline
def _ellipses(batch: Array, lens: _Lens) -> None:
    """Find each splat's ellipse and its peak opacity, which is 0 if it is not to be drawn."""
    blur = _MIP_BLUR if lens.mip else _BLUR
    for j in range(_BATCH):
        px, py, pz = _three(batch, _POSITION, j)
        s0, s1, s2 = _three(batch, _LOG_SCALE, j)
        w, (x, y, z) = batch[_ROTATION * _BATCH + j], _three(batch, _ROTATION + 1, j)
        logit, norm = batch[_LOGIT * _BATCH + j], w * w + x * x + y * y + z * z
        shown = (px >= lens.low[0]) & (py >= lens.low[1]) & (pz >= lens.low[2])
        shown &= (px <= lens.high[0]) & (py <= lens.high[1]) & (pz <= lens.high[2])
        shown &= (s0 < np.inf) & (s1 < np.inf) & (s2 < np.inf) & (logit == logit)
        shown &= (norm > 0) & (norm < np.inf)

        offset = px - lens.eye[0], py - lens.eye[1], pz - lens.eye[2]
        across, down = _dot(lens.right, offset), _dot(lens.down, offset)
        depth = _dot(lens.forward, offset)
        nearness = 1 / depth if lens.perspective else 0.0
        zoom = lens.zoom * nearness if lens.perspective else lens.zoom
        shown &= (zoom > 0) & (abs(depth) < 1e37)

        k = 2 / norm
        axes = (
            (1 - k * (y * y + z * z), k * (x * y + w * z), k * (x * z - w * y)),
            (k * (x * y - w * z), 1 - k * (x * x + z * z), k * (y * z + w * x)),
            (k * (x * z + w * y), k * (y * z - w * x), 1 - k * (x * x + y * y)),
        )
        sizes = _exp(s0), _exp(s1), _exp(s2) * lens.thickness
        deep = _along(lens.forward, axes, sizes)
        u = _sheared(_along(lens.right, axes, sizes), across * nearness, deep, zoom)
        v = _sheared(_along(lens.down, axes, sizes), down * nearness, deep, zoom)
        a, b, c = _dot(u, u), _dot(u, v), _dot(v, v)
        spread = np.sqrt((a - c) * (a - c) / 4 + b * b)
        major = (a + c) / 2 + spread
        minor = max(major - 2 * spread, 0.0)
        shown &= major >= lens.least_variance
        shown &= (major < lens.sky_variance) | (_dot(sizes, sizes) < lens.enormous * lens.enormous)

        blurred = (major + blur) * (minor + blur)
        share = max(np.sqrt(major * minor / blurred), lens.least_share) if lens.mip else 1.0
        peak = share / (1 + _exp(-logit)) + share * min(batch[_EXCESS * _BATCH + j], MOST_EXCESS)
        du, dv = _dot(deep, u), _dot(deep, v)
        batch[_SLOPE_X * _BATCH + j] = (du * (c + blur) - dv * b) / blurred
        batch[_SLOPE_Y * _BATCH + j] = (dv * (a + blur) - du * b) / blurred

        long, short = min(major + blur, lens.most_variance), min(minor + blur, lens.most_variance)
        kept = (long - short) / (major - minor + 1e-30)
        a, b, c = short + kept * max(a - minor, 0.0), kept * b, short + kept * max(c - minor, 0.0)
        left, top = zoom * across + lens.width / 2, zoom * down + lens.height / 2
        half_width, tall = REACH * np.sqrt(a), REACH * np.sqrt(c)
        shown &= (left + half_width > 0) & (left - half_width < lens.width)
        shown &= (top + tall > 0) & (top - tall < lens.height) & (half_width + tall < 1e9)

        batch[_X * _BATCH + j], batch[_Y * _BATCH + j] = left, top
        batch[_DEPTH * _BATCH + j], batch[_HALF_WIDTH * _BATCH + j] = depth, half_width
        batch[_WIDE * _BATCH + j] = REACH * np.sqrt(long * short / c)
        batch[_LEAN * _BATCH + j], batch[_TALL * _BATCH + j] = b / c, tall
        batch[_PEAK * _BATCH + j] = peak if shown else 0.0


@inline
def _harmonics(direction: Vector, coeffs: int, basis: Array) -> None:
    """The real basis of 3DGS, without its constant term."""
    length = np.sqrt(_dot(direction, direction))
    x, y, z = direction[0] / length, direction[1] / length, direction[2] / length
    xx, yy, zz = x * x, y * y, z * z
    basis[0], basis[1], basis[2] = -0.48860251 * y, 0.48860251 * z, -0.48860251 * x
    if coeffs > 3:
        basis[3], basis[4] = 1.09254843 * x * y, -1.09254843 * y * z
        basis[5], basis[6] = 0.31539157 * (3 * zz - 1), -1.09254843 * x * z
        basis[7] = 0.54627422 * (xx - yy)
    if coeffs > 8:
        basis[8], basis[9] = -0.59004359 * y * (3 * xx - yy), 2.89061144 * x * y * z
        basis[10], basis[11] = -0.4570458 * y * (5 * zz - 1), 0.37317633 * z * (5 * zz - 3)
        basis[12], basis[13] = -0.4570458 * x * (5 * zz - 1), 1.44530572 * z * (xx - yy)
        basis[14] = -0.59004359 * x * (xx - 3 * yy)
    if coeffs > 15:
        basis[15], basis[16] = 2.50334294 * x * y * (xx - yy), -1.77013077 * y * z * (3 * xx - yy)
        basis[17], basis[18] = 0.9461747 * x * y * (7 * zz - 1), -0.66904654 * y * z * (7 * zz - 3)
        basis[19] = 0.10578555 * (zz * (35 * zz - 30) + 3)
        basis[20] = -0.66904654 * x * z * (7 * zz - 3)
        basis[21] = 0.47308735 * (xx - yy) * (7 * zz - 1)
        basis[22] = -1.77013077 * x * z * (xx - 3 * yy)
        basis[23] = 0.62583574 * (xx * (xx - 3 * yy) - yy * (3 * xx - yy))


@inline
def _bits(value: float) -> int:
    return int(np.float32(value).view(np.uint32))


@inline
def _colour_code(colour: float) -> int:
    return int(min(max(colour * COLOUR_UNIT + 0.5, 0.0), 65535.0))


@inline
def _peak_code(peak: float) -> int:
    if peak <= 1:
        return int(peak * OPACITY_UNIT + 0.5)
    # The core with which a footprint covers `peak` times what it does with none.
    core = math.sqrt(_CORE_OFFSET**2 + _CORE_GAIN * (peak - 1)) - _CORE_OFFSET
    return min(int(core / WIDEST_CORE * (CORE_CODES - 1) + 0.5), CORE_CODES - 1)


@inline
def _tile(pixel: float, extent: float, shift: int) -> int:
    return int(min(max(pixel, 0.0), extent - 1)) >> shift


@kernel
def _project(
    columns: tuple[Array, ...],
    strides: tuple[int, ...],
    coeffs: int,
    rows: Array,
    lens: _Lens,
    shift: int,
    records: Array,
    boxes: Array,
) -> int:
    position, log_scale, rotation, logit, sh_dc, sh_rest, excess = columns
    u, count = np.uint64, 0
    batch, listed, basis = np.zeros(_LINES * _BATCH), np.empty(_BATCH, np.int64), np.zeros(24)
    for first in range(0, len(rows), _BATCH):
        held = min(_BATCH, len(rows) - first)
        for j in range(held):
            row = rows[u(first + j)]
            _load(position, row * strides[0], 3, batch, _POSITION, j)
            _load(log_scale, row * strides[1], 3, batch, _LOG_SCALE, j)
            _load(rotation, row * strides[2], 4, batch, _ROTATION, j)
            _load(logit, row * strides[3], 1, batch, _LOGIT, j)
            _load(excess, row * strides[6], 1, batch, _EXCESS, j)
        _ellipses(batch, lens)
        shown = 0
        for j in range(held):  # Listing them avoids a wild branch.
            listed[u(shown)] = j
            shown += batch[_PEAK * _BATCH + j] > FAINTEST
        for index in range(shown):
            j = listed[index] & (_BATCH - 1)
            row = rows[u(first + j)]
            at = row * strides[4]
            red, green = 0.5 + SH_C0 * sh_dc[u(at)], 0.5 + SH_C0 * sh_dc[u(at + 1)]
            blue = 0.5 + SH_C0 * sh_dc[u(at + 2)]
            if coeffs:
                px, py, pz = _three(batch, _POSITION, j)
                ray = px - lens.eye[0], py - lens.eye[1], pz - lens.eye[2]
                _harmonics(ray if lens.perspective else lens.forward, coeffs, basis)
                at = row * strides[5]
                for k in range(coeffs):
                    red += basis[k] * sh_rest[u(at + k)]
                    green += basis[k] * sh_rest[u(at + coeffs + k)]
                    blue += basis[k] * sh_rest[u(at + 2 * coeffs + k)]
            if not abs(red) + abs(green) + abs(blue) < np.inf:
                continue
            out = count * WORDS
            for k in range(6):
                records[u(out + k)] = _bits(batch[(_X + k) * _BATCH + j])
            slope_x, slope_y, peak = _three(batch, _SLOPE_X, j)
            records[u(out + 6)] = _bits(slope_x) + 0x8000 >> 16 | _bits(slope_y) + 0x8000 & ~0xFFFF
            records[u(out + 7)] = _colour_code(red) | _colour_code(green) << 16
            records[u(out + 8)] = _colour_code(blue) | _peak_code(peak) << 16
            x, y, _ = _three(batch, _X, j)
            half_width = batch[_HALF_WIDTH * _BATCH + j] + _PADDING
            tall = batch[_TALL * _BATCH + j] + _PADDING
            boxes[u(4 * count)] = _tile(x - half_width + 0.5, lens.width, shift)
            boxes[u(4 * count + 1)] = _tile(x + half_width - 0.5, lens.width, shift)
            boxes[u(4 * count + 2)] = _tile(y - tall + 0.5, lens.height, shift)
            boxes[u(4 * count + 3)] = _tile(y + tall - 0.5, lens.height, shift)
            count += 1
    return count
