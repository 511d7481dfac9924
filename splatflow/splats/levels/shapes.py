"""What pairing and merging need to know of each splat, in a row of sixteen float32."""

from typing import NamedTuple

import numpy as np

from splatflow.core.jit import inline, kernel
from splatflow.core.lanes import (
    LANES,
    Lanes,
    aligned,
    exp,
    least,
    load,
    load_columns,
    most,
    picked,
    root,
    store,
    store_columns,
)
from splatflow.formats.splat_values import EXCESS, MOST_EXCESS, Array, excess_in
from splatflow.splats.levels.table import LEADING_WORDS, SplatTable

# The columns. The first six hold the covariance: xx, yy, zz, xy, xz, yz.
OPACITY, LOG_SIZE, POSITION, SH_DC, AREA, EMPHASIS = 6, 7, 8, 11, 14, 15
# Of an offset, the columns whose products it adds to a covariance.
_ACROSS = (8, 9, 10, 8, 8, 9, *[LANES] * 10)
_DOWN = (8, 9, 10, 9, 10, 10, *[LANES] * 10)

# Past these, sums of variances would leave float32.
_LEAST_LOG_SCALE, _MOST_LOG_SCALE = -30.0, 19.0
# An opacity is never quite zero, so that a group of invisible splats still has a mean.
_MOST_LOGIT = 30.0
# Viewers blur a splat by a fraction of a pixel, so a needle shows more than its area suggests.
_NEEDLE_AREA = 0.006
_DEVIATIONS = 2


class Shapes(NamedTuple):
    table: Array
    box: Array
    """Two standard deviations past every centre."""


def shapes_of(splats: SplatTable) -> Shapes:
    """There must be at least one splat, and all must be valid."""
    room, box = aligned(len(splats) + 6, LANES, zeroed=False), np.empty((2, 3))
    _fill_shapes(splats.records, room[:-6], room[-6:], box)
    if EXCESS in splats.layout.columns:
        excess = excess_in({name: splats[name] for name in ("opacity_logit", EXCESS)})
        room[:-6, OPACITY] += np.minimum(excess, MOST_EXCESS)
    return Shapes(room[:-6], box)


@inline
def blended(first: Lanes, second: Lanes, u: Lanes, v: Lanes) -> Lanes:
    """Return the mean of two rows with the shares `u` and `v`, and their joint covariance."""
    offset = first - second
    return u * first + v * second + picked(offset, _ACROSS) * u * (picked(offset, _DOWN) * v)


@inline
def area(a: Lanes, b: Lanes, c: Lanes) -> Lanes:
    """Return a measure of the mean projected area, from the variances along a splat's own axes.

    For a disc it is about the product of its axes.
    """
    trace = a + b + c
    each = 1 / trace
    a, b, c = a * each, b * each, c * each
    return trace * root(a * b + (a + b) * c + _NEEDLE_AREA)


@kernel
def _fill_shapes(records: Array, shapes: Array, ends: Array, box: Array) -> None:
    last = len(records) - 1
    for axis in range(3):
        store(ends, axis, np.inf)
        store(ends, 3 + axis, -np.inf)
    for row in range(0, last + 1, LANES):
        px, py, pz, a, b, c, w, x, y, z, red, green, blue, logit = load_columns(
            records, LEADING_WORDS, None, row, last
        )
        a = most(least(a, _MOST_LOG_SCALE), _LEAST_LOG_SCALE)
        b = most(least(b, _MOST_LOG_SCALE), _LEAST_LOG_SCALE)
        c = most(least(c, _MOST_LOG_SCALE), _LEAST_LOG_SCALE)
        longest = most(a, most(b, c))
        a, b, c = exp(a + a), exp(b + b), exp(c + c)
        largest = most(most(abs(w), abs(x)), most(abs(y), abs(z)))
        w, x, y, z = w / largest, x / largest, y / largest, z / largest
        s = 2 / (w * w + x * x + y * y + z * z)
        ax, ay, az = 1 - s * (y * y + z * z), s * (x * y + w * z), s * (x * z - w * y)
        bx, by, bz = s * (x * y - w * z), 1 - s * (x * x + z * z), s * (y * z + w * x)
        cx, cy, cz = s * (x * z + w * y), s * (y * z - w * x), 1 - s * (x * x + y * y)
        xx = a * ax * ax + b * bx * bx + c * cx * cx
        yy = a * ay * ay + b * by * by + c * cy * cy
        zz = a * az * az + b * bz * bz + c * cz * cz
        xy = a * ax * ay + b * bx * by + c * cx * cy
        xz = a * ax * az + b * bx * bz + c * cx * cz
        yz = a * ay * az + b * by * bz + c * cy * cz
        opacity = 1 / (1 + exp(least(most(0 - logit, -_MOST_LOGIT), _MOST_LOGIT)))
        shown = area(a, b, c)
        # An opaque splat also hides what it overlaps, and a small one holds more detail, so they
        # count for more than their coverage.
        emphasis = root(opacity / root(root(shown)))
        own = xx, yy, zz, xy, xz, yz, opacity, longest, px, py, pz, red, green, blue, shown
        store_columns(shapes, (*own, emphasis), None, row, last)
        for axis in range(3):
            reach = _DEVIATIONS * root(own[axis])
            store(ends, axis, least(load(ends, axis), own[POSITION + axis] - reach))
            store(ends, 3 + axis, most(load(ends, 3 + axis), own[POSITION + axis] + reach))
    for axis in range(3):
        low, high = ends[axis, 0], ends[3 + axis, 0]
        for lane in range(LANES):
            low, high = min(low, ends[axis, lane]), max(high, ends[3 + axis, lane])
        box[0, axis], box[1, axis] = low, high
