"""Draw splats in any order, with no sort: each scatters opaque dots, and the nearest dot wins.

A splat scatters as many dots as its Gaussian has weight, so the share of a pixel's samples that
it takes is its opacity there. Its row seeds the scatter. A canvas is uint32 samples, 16 bits
of depth above 16 of colour, so canvases drawn from any parts of a cloud merge by their minimum.
"""

from dataclasses import dataclass
from functools import cache
from statistics import NormalDist

import numpy as np

from splatflow.core.jit import inline, kernel
from splatflow.formats.splat_values import SH_C0, Array, Block
from splatflow.formats.strided import flat_rows
from splatflow.splats.render.camera import Camera

EMPTY = 2**32 - 1
# A splat that fills the picture fades instead of hiding it.
LARGEST_SHARE = 1 / 8
# Dots fall on each other, so an opaque splat scatters this much more than its weight.
OVERLAP = 0.6

_DEPTHS = 65_534
_NORMAL_BITS = 13
_BATCH = 4096
# A tile holds a line for each value of its splats, so that the arithmetic vectorizes along them.
_TILE = 256
_POSITION, _LOG_SCALE, _ROTATION, _COLOUR, _LOGIT = 0, 3, 6, 10, 13
_LEFT, _TOP, _DEPTH, _WIDE, _LEAN, _TALL, _WEIGHT, _LINES = range(14, 22)


@dataclass(frozen=True)
class Brush:
    camera: Camera
    samples: int
    """Along each side of a pixel."""
    least_variance: float
    """Added to every splat, in samples squared, so that the smallest still show."""
    density: float
    """At most 1. Below it, splats scatter fewer dots than their weight."""

    @property
    def shape(self) -> tuple[int, int]:
        return self.camera.height * self.samples, self.camera.width * self.samples

    def draw(self, block: Block, start: int, rows: Array, canvas: Array) -> None:
        """Draw some rows of a block that begins at the cloud's row `start`."""
        near, far = self.camera.depths
        steps = _DEPTHS / (far - near or 1)
        view = self.camera.matrix * [[self.samples], [self.samples], [steps]]
        view[2, 3] -= near * steps
        settings = [self.least_variance, self.density, LARGEST_SHARE * canvas.size]
        _draw(
            *flat_rows(block["position"]),
            *flat_rows(block["log_scale"]),
            *flat_rows(block["rotation"]),
            *flat_rows(block["sh_dc"]),
            *flat_rows(block["opacity_logit"]),
            start,
            rows,
            np.concatenate([view.ravel(), self.camera.fence.ravel(), settings]),
            _normal_quantiles(),
            canvas.reshape(-1),
            canvas.shape[1],
        )


def resolved(canvas: Array, samples: int, background: tuple[int, int, int]) -> Array:
    """Return the bytes of each pixel's mean red, green and blue."""
    pixels = np.empty((canvas.shape[0] // samples, canvas.shape[1] // samples, 3), np.uint8)
    _resolve(canvas, samples, np.array(background, np.float64), pixels)
    return pixels


@cache
def _normal_quantiles() -> Array:
    count, normal = 2**_NORMAL_BITS, NormalDist()
    return np.array([normal.inv_cdf((at + 0.5) / count) for at in range(count)], np.float32)


@inline
def _exp(power: float) -> float:
    """Within 0.4%, several times faster than the library's, and the same on every machine."""
    octaves = min(max(power * 1.4426950408889634, -120.0), 120.0) + 127.0
    whole = np.int32(octaves)
    part = octaves - whole
    scale = np.int32(whole << 23).view(np.float32)
    return float(scale * (1.0 + part * (0.6565 + 0.3435 * part)))


@inline
def _next(state: np.uint64) -> np.uint64:
    return np.uint64(state * np.uint64(6364136223846793005) + np.uint64(1442695040888963407))


@inline
def _seeded(row: int) -> np.uint64:
    state = np.uint64(row + 1) * np.uint64(0x9E3779B97F4A7C15)
    return _next(state ^ state >> np.uint64(32))


@inline
def _code(sh_dc: float, steps: int, dither: float) -> int:
    return int(min(max(0.5 + SH_C0 * sh_dc, 0.0), 1.0) * steps + dither)


@inline
def _three(tile: Array, line: int, j: int) -> tuple[float, float, float]:
    return tile[line * _TILE + j], tile[(line + 1) * _TILE + j], tile[(line + 2) * _TILE + j]


@inline
def _load(values: Array, at: int, width: int, tile: Array, line: int, j: int) -> None:
    for k in range(width):
        tile[np.uint64((line + k) * _TILE + j)] = values[np.uint64(at + k)]


@inline
def _seen(m: Array, size: float, x: float, y: float, z: float) -> tuple[float, float]:
    return size * (m[0] * x + m[1] * y + m[2] * z), size * (m[4] * x + m[5] * y + m[6] * z)


@inline
def _project(tile: Array, m: Array) -> None:
    """Find each splat's ellipse and its weight in dots, which is 0 if it is not to be drawn."""
    for j in range(_TILE):
        px, py, pz = _three(tile, _POSITION, j)
        s0, s1, s2 = _three(tile, _LOG_SCALE, j)
        w, (x, y, z) = tile[_ROTATION * _TILE + j], _three(tile, _ROTATION + 1, j)
        red, green, blue = _three(tile, _COLOUR, j)
        logit, norm = tile[_LOGIT * _TILE + j], w * w + x * x + y * y + z * z
        shown = (px >= m[12]) & (py >= m[13]) & (pz >= m[14])
        shown &= (px <= m[15]) & (py <= m[16]) & (pz <= m[17])
        shown &= (s0 < np.inf) & (s1 < np.inf) & (s2 < np.inf) & (logit == logit) & (norm > 0)
        shown &= norm + abs(red) + abs(green) + abs(blue) < np.inf

        k = 2 / norm
        a, b = _seen(m, _exp(s0), 1 - k * (y * y + z * z), k * (x * y + w * z), k * (x * z - w * y))
        c, d = _seen(m, _exp(s1), k * (x * y - w * z), 1 - k * (x * x + z * z), k * (y * z + w * x))
        e, f = _seen(m, _exp(s2), k * (x * z + w * y), k * (y * z - w * x), 1 - k * (x * x + y * y))
        wide = np.sqrt(m[18] + a * a + c * c + e * e)
        lean = (a * b + c * d + e * f) / wide
        tall = np.sqrt(max(m[18] + b * b + d * d + f * f - lean * lean, 0.0))
        alpha = 1 / (1 + _exp(-logit))
        weight = min(2 * np.pi * wide * tall * alpha * (1 + OVERLAP * alpha), m[20]) * m[19]

        tile[_LEFT * _TILE + j] = m[0] * px + m[1] * py + m[2] * pz + m[3]
        tile[_TOP * _TILE + j] = m[4] * px + m[5] * py + m[6] * pz + m[7]
        tile[_DEPTH * _TILE + j] = m[8] * px + m[9] * py + m[10] * pz + m[11]
        tile[_WIDE * _TILE + j], tile[_LEAN * _TILE + j], tile[_TALL * _TILE + j] = wide, lean, tall
        tile[_WEIGHT * _TILE + j] = weight if shown else 0.0


@inline
def _place(places: Array, dots: Array, count: int, canvas: Array) -> None:
    for k in range(count):
        canvas[places[k]] = min(canvas[places[k]], dots[k])


@kernel
def _draw(
    position: Array,
    position_stride: int,
    log_scale: Array,
    scale_stride: int,
    rotation: Array,
    rotation_stride: int,
    sh_dc: Array,
    colour_stride: int,
    logit: Array,
    logit_stride: int,
    start: int,
    rows: Array,
    settings: Array,
    normals: Array,
    canvas: Array,
    width: int,
) -> None:
    """`settings` is the view's matrix, the fence, the least variance, density and most dots."""
    u, height = np.uint64, len(canvas) // width
    tile, drawn = np.zeros(_LINES * _TILE), np.empty(_TILE, np.int64)
    # Dots wait here, so that their cache misses overlap when they are placed.
    places, dots, waiting = np.empty(_BATCH, np.uint32), np.empty(_BATCH, np.uint32), 0
    for first in range(0, len(rows), _TILE):
        held = min(_TILE, len(rows) - first)
        for j in range(held):
            row = rows[u(first + j)]
            _load(position, row * position_stride, 3, tile, _POSITION, j)
            _load(log_scale, row * scale_stride, 3, tile, _LOG_SCALE, j)
            _load(rotation, row * rotation_stride, 4, tile, _ROTATION, j)
            _load(sh_dc, row * colour_stride, 3, tile, _COLOUR, j)
            _load(logit, row * logit_stride, 1, tile, _LOGIT, j)
        _project(tile, settings)
        # Most splats of a large cloud round to no dot. Listing the others avoids a wild branch.
        listed = 0
        for j in range(held):
            tile[_WEIGHT * _TILE + j] += (
                np.int64(_seeded(start + rows[u(first + j)]) >> u(48)) / 65536
            )
            drawn[u(listed)] = j
            listed += tile[_WEIGHT * _TILE + j] >= 1
        for index in range(listed):
            j = drawn[index] & (_TILE - 1)
            state = _seeded(start + rows[u(first + j)])
            dither = np.int64(state >> u(32) & u(255)) / 256
            red, green, blue = _three(tile, _COLOUR, j)
            left, top, depth = _three(tile, _LEFT, j)
            wide, lean, tall = _three(tile, _WIDE, j)
            dot = int(min(max(depth, 0.0), _DEPTHS)) << 16 | _code(red, 31, dither) << 11
            dot |= _code(green, 63, dither) << 5 | _code(blue, 31, dither)
            for _ in range(int(tile[_WEIGHT * _TILE + j])):
                state = _next(state)
                one = normals[state >> u(64 - _NORMAL_BITS)]
                other = normals[state << u(_NORMAL_BITS) >> u(64 - _NORMAL_BITS)]
                across, down = left + wide * one, top + lean * one + tall * other
                if (across >= 0) & (across < width) & (down >= 0) & (down < height):
                    places[u(waiting)], dots[u(waiting)] = int(down) * width + int(across), dot
                    waiting += 1
                    if waiting == _BATCH:
                        _place(places, dots, waiting, canvas)
                        waiting = 0
    _place(places, dots, waiting, canvas)


@kernel
def _resolve(canvas: Array, samples: int, background: Array, pixels: Array) -> None:
    for row in range(pixels.shape[0]):
        for column in range(pixels.shape[1]):
            red = green = blue = 0.0
            for down in range(row * samples, (row + 1) * samples):
                for across in range(column * samples, (column + 1) * samples):
                    dot = canvas[down, across]
                    red += background[0] if dot == EMPTY else (dot >> 11 & 31) * (255 / 31)
                    green += background[1] if dot == EMPTY else (dot >> 5 & 63) * (255 / 63)
                    blue += background[2] if dot == EMPTY else (dot & 31) * (255 / 31)
            pixels[row, column, 0] = int(red / (samples * samples) + 0.5)
            pixels[row, column, 1] = int(green / (samples * samples) + 0.5)
            pixels[row, column, 2] = int(blue / (samples * samples) + 0.5)
