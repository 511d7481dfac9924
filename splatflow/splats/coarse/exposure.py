"""How much each splat of a window shows, from all sides and from any distance.

The window is drawn along a few lines, both ways. A splat hides only what is close behind it, since
a camera could stand in any wider gap. So no result depends on where a scan will be seen from.
"""

import math

import numpy as np
from numpy import float32 as f32

from splatflow.core.jit import inline, kernel
from splatflow.formats.splat_values import SH_C0, Array, Block
from splatflow.splats.levels.shapes import OPACITY, shapes_of
from splatflow.splats.levels.table import SplatTable

# Through the corners of a cube, so that none runs along a wall.
_LINES = np.array([(1, 1, 1), (1, -1, 1), (-1, 1, 1), (-1, -1, 1)]) / math.sqrt(3)
_LONGEST_SIDE, _MARGIN, _STRAYS = 640, 32, 0.01
_GAP = 64.0
"""In pixels, which are about as wide as a splat: a camera could stand in so much room."""
_BLUR, _REACH, _WIDEST = 0.3, 6.0, 64
"""A pixel's variance, the squared deviations at which a splat ends, and the pixels."""
_BACKDROP_VARIANCE = 0.16

# The columns of a footprint, and the layers of a pixel.
_X, _Y, _DEPTH, _XX, _XY, _YY, _WIDE, _TALL, _PEAK, _COLOUR, _WORDS = *range(10), 12
_CLEAR, _BARE, _LAST, _BEHIND, _LAYERS = 0, 1, 2, 3, 6


def exposure(block: Block, pixel: float) -> tuple[Array, Array]:
    """Return the mean square of the light that leaves each splat, and of that times its contrast.

    The contrast is with what lies behind it. `pixel` is a length about that of the splats.
    """
    shapes, position = shapes_of(SplatTable.of(block)).table, block["position"].astype(np.float64)
    colour = (0.5 + SH_C0 * block["sh_dc"]).clip(0, 1).astype(np.float32, order="C")
    ranked = np.sort(position[:: 1 + len(position) // 2048], axis=0)
    low, high = ranked[int(_STRAYS * len(ranked))], ranked[-1 - int(_STRAYS * len(ranked))]
    position -= (low + high) / 2
    pixel = max(pixel, math.hypot(*high - low) / (_LONGEST_SIDE - 2 * _MARGIN))
    side = int(math.hypot(*high - low) / pixel) + 2 * _MARGIN
    footprints, sums = np.empty((len(shapes), _WORDS), np.float32), np.zeros((2, len(shapes)))
    canvas, found = np.empty(side * side * _LAYERS, f32), np.empty((2, 2, len(shapes)), f32)
    for line in _LINES:
        right = np.array([line[1], -line[0], 0]) / math.hypot(*line[:2])
        axes = np.array([right, np.cross(line, right), line]).round(9) / pixel
        depth = sum(position[:, at] * axes[2, at] for at in range(3))
        depth = np.clip(depth * 256, -(2.0**40), 2.0**40).astype(np.int64)
        order = np.sort(depth << 20 | np.arange(len(depth))) & (1 << 20) - 1
        _project(position, shapes, colour, order, axes, side / 2, footprints)
        for way, (light, contrast) in enumerate(found):
            _sweep(footprints, way, side, canvas, light, contrast)
        # What one sweep has drawn before a splat is behind it for the other.
        sums[0, order] += found[0, 0] + found[1, 0]
        sums[1, order] += found[0, 0] * found[1, 1] + found[1, 0] * found[0, 1]
    seen, contrasted = sums / (2 * len(_LINES))
    return seen, contrasted


@inline
def _along(shape: Array, a: Array, b: Array) -> float:
    own = shape[0] * a[0] * b[0] + shape[1] * a[1] * b[1] + shape[2] * a[2] * b[2]
    own += shape[3] * (a[0] * b[1] + a[1] * b[0]) + shape[4] * (a[0] * b[2] + a[2] * b[0])
    return float(own + shape[5] * (a[1] * b[2] + a[2] * b[1]))


@kernel
def _project(
    position: Array,
    shapes: Array,
    colour: Array,
    order: Array,
    axes: Array,
    middle: float,
    out: Array,
) -> None:
    right, down = axes[0], axes[1]
    for at in range(len(order)):
        row = order[at]
        shape, x, y, z = shapes[row], position[row, 0], position[row, 1], position[row, 2]
        for axis in range(3):
            along = x * axes[axis, 0] + y * axes[axis, 1] + z * axes[axis, 2]
            out[at, _X + axis] = min(max(along + middle, -1e8), 1e8)
            out[at, _COLOUR + axis] = colour[row, axis]
        xx, yy = max(_along(shape, right, right), 0.0), max(_along(shape, down, down), 0.0)
        xy = _along(shape, right, down)
        sharp = max(xx * yy - xy * xy, 0.0)
        blurred = sharp + _BLUR * (xx + yy + _BLUR)
        xx, yy, scale = xx + _BLUR, yy + _BLUR, 1 / (blurred * _REACH)
        out[at, _XX], out[at, _XY], out[at, _YY] = yy * scale, -2 * xy * scale, xx * scale
        out[at, _WIDE] = min(math.sqrt(0.7 * _REACH * xx), _WIDEST)
        out[at, _TALL] = min(math.sqrt(0.7 * _REACH * yy), _WIDEST)
        # Blurring must not make it hide more.
        out[at, _PEAK] = min(shape[OPACITY], 1.0) * math.sqrt(sharp / blurred)


@kernel
def _sweep(
    footprints: Array, backwards: int, side: int, canvas: Array, light: Array, contrast: Array
) -> None:
    """Note the squared light that reaches each splat, and its contrast with those before it."""
    u, one, count = np.uint64, f32(1), len(footprints)
    for pixel in range(side * side):
        canvas[u(pixel * _LAYERS + _CLEAR)] = canvas[u(pixel * _LAYERS + _BARE)] = 1
        for layer in range(_LAST, _LAYERS):
            canvas[u(pixel * _LAYERS + layer)] = 0.5
    for index in range(count):
        row = count - 1 - index if backwards else index
        own = footprints[row]
        x, y, depth, peak = own[_X], own[_Y], own[_DEPTH], own[_PEAK]
        xx, xy, yy = own[_XX], own[_XY], own[_YY]
        red, green, blue = own[_COLOUR], own[_COLOUR + 1], own[_COLOUR + 2]
        # A splat off the canvas is in full view.
        weights, lights, gaps = f32(1e-6), f32(1e-6), f32(1e-6 * 3 * _BACKDROP_VARIANCE)
        left, right = max(int(x - own[_WIDE]) + 1, 0), min(int(x + own[_WIDE]) + 1, side)
        for line in range(max(int(y - own[_TALL]) + 1, 0), min(int(y + own[_TALL]) + 1, side)):
            dy = f32(line) - y
            for column in range(left, right):
                dx, at = f32(column) - x, u((line * side + column) * _LAYERS)
                share = max(one - (dx * (xx * dx + xy * dy) + yy * dy * dy), f32(0))
                share = min(share, one) * share
                alpha, weight = peak * share, share * share
                shade = max(one - abs(depth - canvas[at + u(_LAST)]) * f32(1 / _GAP), f32(0))
                clear, bare = one - (one - canvas[at + u(_CLEAR)]) * shade, canvas[at + u(_BARE)]
                r, g = red - canvas[at + u(_BEHIND)], green - canvas[at + u(_BEHIND + 1)]
                b = blue - canvas[at + u(_BEHIND + 2)]
                weights, lights = weights + weight, lights + weight * clear * clear
                gaps += weight * (r * r + g * g + b * b + f32(3 * _BACKDROP_VARIANCE) * bare * bare)
                canvas[at + u(_CLEAR)], canvas[at + u(_BARE)] = (
                    clear - alpha * clear,
                    bare - alpha * bare,
                )
                canvas[at + u(_LAST)] = depth
                canvas[at + u(_BEHIND)] += alpha * r
                canvas[at + u(_BEHIND + 1)] += alpha * g
                canvas[at + u(_BEHIND + 2)] += alpha * b
        light[row], contrast[row] = lights / weights, gaps / (3 * weights)
