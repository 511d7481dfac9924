"""Put the splats of a SOG file in an order in which each pixel is like the one to its left.

Within each group of neighbours in space, the next splat is the one left whose place, shape and
colour are nearest to the last. That costs about a bit in position, and saves several in the rest.
"""

from typing import Any

import numpy as np

from splatflow.core.intrinsics import nearest_column
from splatflow.core.jit import inline, kernel
from splatflow.formats.splat_values import Array

_GROUP = 256
# Three bytes each of position, rotation and scale; green, red and blue less green, and opacity.
_TRAITS, _HIGH_BYTES, _COLOUR = 13, 1, 4
_USUAL_GAP, _LEAST_GAP = 6.0, 0.65
"""A trait is scaled so that neighbours differ by the first, as if their codes did by the second."""
_TAKEN = 0xFFFF


def reorder(pixels: Array, runs: Array) -> None:
    """Move splats within the rows between `runs`, which rise.

    `pixels` is (image, splat), in words: low and high bytes of position, rotation, scale, colour,
    and any others.
    """
    _reorder(pixels, np.array(runs, np.int64))


@inline
def _scale_into(table: Array, trait: int, values: Array, count: int) -> None:
    total, gaps = np.int32(values[0]), np.int32(0)
    for at in range(1, count):
        total = np.int32(total + values[at])
        gaps = np.int32(gaps + np.int32(abs(values[at] - values[at - 1])))
    scale = np.float32(_USUAL_GAP / (gaps / count + _LEAST_GAP))
    shift = np.float32(128 - scale * total / count)
    line = table[trait * _GROUP :]
    for at in range(_GROUP):
        scaled = np.float32(values[at]) * scale + shift
        line[at] = np.int32(min(max(scaled, np.float32(0)), np.float32(255)))


@inline
def _byte(word: Any, channel: int) -> Any:
    return np.int32(word >> 8 * channel & 0xFF)


@kernel
def _reorder(pixels: Array, runs: Array) -> None:
    table, values = np.zeros(_TRAITS * _GROUP, np.uint8), np.zeros(_GROUP, np.int32)
    ranks, order = np.empty(_GROUP, np.uint16), np.empty(_GROUP, np.uint8)
    before = np.empty(_GROUP, np.uint32)
    for run in range(len(runs) - 1):
        for start in range(runs[run], runs[run + 1], _GROUP):
            count = min(_GROUP, runs[run + 1] - start)
            for trait in range(_TRAITS):
                image = min(_HIGH_BYTES + trait // 3, _COLOUR)
                words, channel = pixels[image, start:], trait - 3 * (image - _HIGH_BYTES)
                less_green = (image == _COLOUR) & (channel & 1 == 0)
                for at in range(count):
                    values[at] = _byte(words[at], channel) - less_green * _byte(words[at], 1)
                _scale_into(table, trait, values, count)
            for at in range(_GROUP):
                ranks[at] = at if at < count else _TAKEN
            last = np.uint8(0)
            for at in range(count):
                order[at], ranks[last] = last, _TAKEN
                last = np.uint8(nearest_column(table, _TRAITS, _GROUP, last, ranks))
            for image in range(len(pixels)):
                words = pixels[image, start:]
                for at in range(count):
                    before[at] = words[at]
                for at in range(count):
                    words[at] = before[order[at]]
