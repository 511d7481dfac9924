"""What lies within a range of depths under each pixel, whether or not it is hidden from above."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from splatflow.core.jit import inline, kernel
from splatflow.formats.splat_values import Array
from splatflow.splats.render.bins import Strip
from splatflow.splats.render.blend import CORE_CODES, OPACITY_UNIT, WORDS

# Sums are whole numbers, so that the order of the footprints cannot change them.
_UNIT = 2.0**24


class Layer(NamedTuple):
    opacity: Array
    """Summed over the splats, so it can pass 1."""
    depth: Array
    splats: Array
    """How many there are to the pixel, where a faint one counts for less."""


def layer(strips: Sequence[Strip], middle: Array, reach: Array, per_pixel: float = np.inf) -> Layer:
    """Return what lies within `reach` of the depths `middle`, in the square that the strips make.

    A third axis gives several layers in one pass. A footprint also reaches no further than
    `per_pixel` for each pixel of its radius.
    """
    left, top, *_ = strips[0].tiling.box(strips[0].tiles)
    sums = np.zeros((*middle.shape, 3), np.int64)
    limits = np.stack([middle, np.where(reach > 0, reach, np.nan)], axis=-1, dtype=np.float32)
    for strip in strips if (reach > 0).any() else ():
        for box, records in strip.unsorted():
            assert box[0] + box[2] - left <= middle.shape[1]
            assert box[1] + box[3] - top <= middle.shape[0]
            square = left, top, middle.shape[1], middle[0, 0].size
            _gather(records.ravel(), box, square, float(per_pixel), limits.ravel(), sums.ravel())
    weight, moment, count = np.moveaxis(sums, -1, 0)
    found = (weight, _UNIT), (moment, weight.clip(1)), (count, _UNIT)
    opacity, past, splats = (np.divide(*each, dtype=np.float32) for each in found)
    return Layer(opacity, (middle + reach * past).astype(np.float32), splats)


@inline
def _float(bits: Any) -> Any:
    return np.uint32(bits).view(np.float32)


@kernel
def _gather(
    records: Array,
    box: tuple[int, int, int, int],
    square: tuple[int, int, int, int],
    per_pixel: float,
    limits: Array,
    sums: Array,
) -> None:
    u, (left, top, width, height) = np.uint64, box
    for at in range(0, len(records), WORDS):
        x, y, depth = _float(records[u(at)]), _float(records[u(at + 1)]), _float(records[u(at + 2)])
        wide, lean = _float(records[u(at + 3)]), _float(records[u(at + 4)])
        tall, slopes = _float(records[u(at + 5)]), np.int64(records[u(at + 6)])
        code = np.int64(records[u(at + 8)]) >> 16
        peak = _UNIT if code < CORE_CODES else code * (_UNIT / OPACITY_UNIT)
        slope_x, slope_y = _float(slopes << 16), _float(slopes & 0xFFFF0000)
        own_reach, narrowness = per_pixel * np.sqrt(wide * tall), 1 / wide
        per_weight = 4 / (np.pi * wide * tall)
        for row in range(max(int(y - tall + 0.5), top), min(int(y + tall + 0.5), top + height)):
            down = row + 0.5 - y
            room, centre = max(1 - (down / tall) ** 2, 0.0), x + lean * down
            half, first = wide * np.sqrt(room), (row - square[1]) * square[2] - square[0]
            stop = min(int(centre + half + 0.5), left + width)
            for column in range(max(int(centre - half + 0.5), left), stop):
                # Its cube is close to the renderer's falloff.
                inside = max(room - ((column + 0.5 - centre) * narrowness) ** 2, 0.0)
                weight, pixel = peak * inside * inside * inside, first + column
                here = depth + slope_y * down + slope_x * (column + 0.5 - x)
                for cell in range(pixel * square[3], (pixel + 1) * square[3]):
                    past, reach = here - limits[u(2 * cell)], limits[u(2 * cell + 1)]
                    if abs(past) <= reach and abs(past) <= own_reach:
                        sums[u(3 * cell)] += int(weight)
                        sums[u(3 * cell + 1)] += int(weight * past / reach)
                        sums[u(3 * cell + 2)] += int(weight * per_weight)
