"""Put the splats of a SOG file in an order in which each pixel is like the one to its left.

Within each group of neighbours in space, the next splat is the one left whose place, shape and
colour are nearest to the last. That costs about a bit in position, and saves several in the rest.
"""

from itertools import pairwise

import numpy as np
from numpy import float32 as f32
from numpy import int32 as i32

from splatflow.core.intrinsics import copy_items, nearest_column
from splatflow.core.jit import kernel
from splatflow.formats.splat_values import Array

_GROUP = 256
_ABREAST = 8
"""A step waits for the one before it, so this many groups take theirs in turn."""
_PLACE, _QUATS, _SCALES, _COLOURS = range(1, 5)
# Each has an image, a channel, whether green is taken from it, and the usual gap between neighbours
# to which it is scaled. Of a position, only the high bytes can be made alike.
_TRAITS = np.array(
    [
        *((_PLACE, axis, False, 9) for axis in range(3)),
        *((_QUATS, axis, False, 8) for axis in range(3)),
        *((_SCALES, axis, False, 9) for axis in range(3)),
        *((_COLOURS, channel, channel % 2 == 0, gap) for channel, gap in enumerate((8, 9, 8, 7))),
    ],
    i32,
)
_COUNT = len(_TRAITS)
_TABLE = (1 + _COUNT) * _GROUP
_LEAST_GAP = 0.65
"""Neighbours count as differing by this many codes more."""
_HEAD_START = 2
"""A splat counts as nearer by its gap from the mean, halved so often. Or odd ones come last."""
_MIDDLE, _USUAL_SUM = 128, 96
_TAKEN = 0xFFFF


def reorder(pixels: Array, runs: Array) -> None:
    """Move splats within the rows between `runs`, which rise.

    `pixels` is (image, splat), in words: low and high bytes of position, rotation, scale, colour,
    and any others.
    """
    starts = [np.arange(*run, _GROUP) for run in pairwise(np.array(runs, np.int64))]
    # A load that straddles two lines of cache takes twice as long.
    room = np.empty(_ABREAST * (_TABLE + 2 * _GROUP) + 64, np.uint8)
    tables, ranks = np.split(room[-room.ctypes.data % 64 :][: len(room) - 64], [_ABREAST * _TABLE])
    edges = np.concatenate([*starts, [runs[-1]]])
    _reorder(pixels, edges, _TRAITS, tables, ranks.view(np.uint16))


@kernel
def _reorder(pixels: Array, edges: Array, traits: Array, tables: Array, ranks: Array) -> None:
    """Half of Σ|a - b| is Σ max(a - b, 0) + Σb / 2, less a term that is the same for every b."""
    u, images = np.uint64, len(pixels)
    values, sums = np.empty(_GROUP, f32), np.empty(_GROUP, i32)
    orders = np.empty((_ABREAST, _GROUP), np.uint8)
    before = np.empty((_ABREAST, images, _GROUP), np.uint32)
    for first in range(0, len(edges) - 1, _ABREAST):
        groups = min(_ABREAST, len(edges) - 1 - first)
        for group in range(groups):
            start, own = edges[first + group], before[group]
            count, orders[group, 0] = edges[first + group + 1] - start, 0
            for image in range(images):
                copy_items(own, image * _GROUP, pixels, image * pixels.shape[1] + start, count)
                for at in range(count, _GROUP):
                    own[image, u(at)] = own[image, u(count - 1)]
            for at in range(_GROUP):
                column = (2 * at + at // (_GROUP // 2)) % _GROUP
                ranks[u(group * _GROUP + at)] = column if 0 < column < count else _TAKEN
                sums[at] = 2 * _USUAL_SUM - _MIDDLE * _COUNT
            for trait in range(len(traits)):
                words, shift = own[traits[trait, 0]], 8 * traits[trait, 1] & 24
                green = 255 * traits[trait, 2] & 255
                total, gaps = i32(0), i32(0)
                for at in range(_GROUP):
                    value = i32(i32(words[at] >> shift & 255) - i32(words[at] >> 8 & green))
                    values[at], total = f32(value), i32(total + value)
                for at in range(_GROUP - 1):
                    gaps = i32(gaps + i32(abs(values[at + 1] - values[at])))
                scale = f32(traits[trait, 3] / (gaps / count + _LEAST_GAP))
                middle, line = f32(total / _GROUP), tables[group * _TABLE + (1 + trait) * _GROUP :]
                for at in range(_GROUP):
                    scaled = (values[at] - middle) * scale + f32(_MIDDLE + 0.5)
                    line[at] = code = i32(min(max(scaled, f32(0)), f32(255)))
                    sums[at] = i32(sums[at] + code - (i32(abs(code - _MIDDLE)) >> _HEAD_START))
            for at in range(_GROUP):
                tables[u(group * _TABLE + at)] = min(max(i32(sums[at] >> 1), i32(0)), i32(255))
        for at in range(_GROUP - 1):
            for group in range(groups):
                last, table, own_ranks = orders[u(group), at], group * _TABLE, group * _GROUP
                last = nearest_column(tables, table, ranks, own_ranks, last, _COUNT, _GROUP)
                orders[u(group), at + 1] = last
            # Apart, since some processors let no load pass a store whose address is not yet known.
            for group in range(groups):
                last = orders[u(group), at + 1]
                ranks[u(group * _GROUP + (last & 1) * (_GROUP // 2) + (last >> 1))] = _TAKEN
        for group in range(groups):
            start, order = edges[first + group], orders[group]
            for image in range(images):
                words, given = pixels[image, start : edges[first + group + 1]], before[group, image]
                for at in range(len(words)):
                    words[u(at)] = given[order[u(at)]]
