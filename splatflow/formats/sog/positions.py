"""Positions in a SOG file: 16 bits an axis, across the range of sign(x) ln(1 + |x|)."""

import math
from typing import Any

import numpy as np

from splatflow.core.jit import inline, kernel
from splatflow.formats.sog.decode import from_log
from splatflow.formats.splat_values import Array

OPAQUE = np.uint32(0xFF000000)
SAMPLED = 1 << 14
"""Enough splats for `displaced`."""

_TILE = 256
_ROOT_HALF = int(np.float64(math.sqrt(0.5)).view(np.int64))


def box_of(position: Array) -> Array:
    # numpy is several times faster over long rows than along a column.
    whole = len(position) // 256 * 256
    rows = position[:whole].reshape(-1, 3 * 256)
    ends = [end.reduce(rows).reshape(-1, 3) for end in (np.minimum, np.maximum) if whole]
    some = np.vstack([*ends, position[whole:]])
    return np.array([some.min(axis=0), some.max(axis=0)])


def log_bounds(box: Array) -> Array:
    return _to_log(box) + 0.0  # Which zero was the least depends on the order of the splats.


def log_step(bounds: Array) -> Array:
    low, high = bounds
    return np.where(high > low, high - low, 1) / 65535


def position_codes(position: Array, bounds: Array) -> Array:
    """Return them unrounded and by axis, since numpy is slow to broadcast over rows of three."""
    logs = _to_log(np.ascontiguousarray(position.T))
    return np.asarray((logs - bounds[0, :, None]) * (1 / log_step(bounds))[:, None])


def position_error(bounds: Array) -> Array:
    """Return, for each axis, the farthest that encoding within these log bounds moves a splat."""
    low, high = bounds
    farthest = np.maximum(np.abs(low), np.abs(high))
    half_step = from_log(farthest + (high - low) / 65535 / 2) - from_log(farthest)
    return np.asarray(half_step + from_log(farthest) * 2.0**-23)


def displaced(position: Array, log_scale: Array, bounds: Array) -> Array:
    """Return whether encoding moves each splat by more than its largest deviation."""
    low, high = bounds
    found = from_log(low + (high - low) / 65535 * np.rint(position_codes(position, bounds).T))
    moved = np.linalg.norm(found - position, axis=1)
    return np.asarray(np.log(moved + 1e-30) > log_scale.max(axis=1))


def fill_pixels(records: Array, bounds: Array, pixels: Array, start: int = 0) -> None:
    """Put records, which begin with a position, in the columns of `pixels` from `start` on.

    Its rows are the images: low and high bytes of position, and then a record's other words.
    """
    assert start + len(records) <= pixels.shape[1]
    assert records.shape[1] - 1 <= len(pixels)
    grid = np.array([bounds[0], 1 / log_step(bounds)]).reshape(-1)
    _fill(records, grid, pixels, start)


def _to_log(position: Array) -> Array:
    wide = position.astype(np.float64)
    return np.asarray(np.copysign(np.log1p(np.abs(wide)), wide))


@inline
def _log(value: Any) -> Any:
    """Within 1e-15. It vectorizes, and is the same with every maths library."""
    bits = np.float64(value).view(np.int64)
    twos = (bits - _ROOT_HALF) >> 52
    rest = np.int64(bits - (twos << 52)).view(np.float64)
    ratio, total = (rest - 1) / (rest + 1), 2 / 17
    for odd in range(15, 0, -2):
        total = total * (ratio * ratio) + 2 / odd
    return total * ratio + np.int32(twos) * 0.6931471805599453


@kernel
def _fill(records: Array, grid: Array, pixels: Array, first: int) -> None:
    u, words = np.uint64, records.shape[1]
    tile = np.zeros(3 * _TILE, np.uint32)
    for start in range(0, len(records), _TILE):
        held = min(_TILE, len(records) - start)
        for at in range(held):
            for axis in range(3):
                tile[u(axis * _TILE + at)] = records[u(start + at), axis]
        for axis in range(len(grid) // 2):
            low, scale, line = grid[axis], grid[3 + axis], tile[axis * _TILE :]
            for at in range(_TILE):
                value = np.float64(np.uint32(line[at]).view(np.float32))
                code = (np.copysign(_log(1 + abs(value)), value) - low) * scale
                line[at] = np.int32(min(max(code + 0.5, 0.0), 65535.0))
        lows, highs = pixels[0, first + start :], pixels[1, first + start :]
        for at in range(held):
            x, y, z = tile[u(at)], tile[u(_TILE + at)], tile[u(2 * _TILE + at)]
            lows[u(at)] = x & 255 | (y & 255) << 8 | (z & 255) << 16 | OPAQUE
            highs[u(at)] = x >> 8 | y & 0xFF00 | (z & 0xFF00) << 8 | OPAQUE
        for word in range(3, words):
            image = pixels[word - 1, first + start :]
            for at in range(held):
                image[u(at)] = records[u(start + at), u(word)]
