"""Replace each group of splats by the one Gaussian that has its mean, covariance and colour.

Splats are weighed by how much they show: their opacity and their area as seen from all around.
"""

import math

import numpy as np

from splatflow.core.intrinsics import copy_items
from splatflow.core.jit import inline, kernel
from splatflow.core.lanes import (
    LANES,
    Lanes,
    aligned,
    bits,
    exp,
    least,
    load,
    load_columns,
    log,
    most,
    root,
    spread,
    store,
    store_columns,
    where,
)
from splatflow.formats.splat_values import EXCESS, Array
from splatflow.splats.levels.shapes import AREA, EMPHASIS, OPACITY, POSITION, area, blended
from splatflow.splats.levels.table import LEADING_WORDS, SplatTable

_MOST_OPAQUE, _LEAST_OPAQUE = 0.9999, 1e-30
_GROWTH_POWER, _LOG_MOST_GROWTH = 0.4, math.log(4)
# Of an opacity past the knee, this share is given up for growth.
_KNEE, _GIVEN_UP, _KNEE_POWER = 0.6, 0.4, 0.5
_FULL = _KNEE + (1 - _KNEE) / (1 - _GIVEN_UP)
# Its square must fit float32.
_FARTHEST = 1e17
# Of a covariance's trace. float32 cannot tell a smaller variance from none.
_THINNEST = 1e-7
_THIRD_SCALE, _MINUS_INFINITY = 5, 0xFF800000
# Positions and colours are summed as offsets from a group's first, which keeps their precision.
_IS_OFFSET = np.array([POSITION <= column < AREA for column in range(LANES)], np.float32)


def merge_groups(splats: SplatTable, shapes: Array, group: Array, count: int) -> SplatTable:
    """Return `count` splats, of which splat i stands for the rows whose `group` is i.

    A splat that is alone in its group comes back bit for bit. Any mark, such as that of the
    environment, is the group's first.
    """
    layout, sums = splats.layout, aligned(count, LANES)
    harmonics = layout.columns["sh_rest"].words if "sh_rest" in layout.columns else 0
    merged, firsts = np.empty((count, layout.words), np.uint32), np.empty(count, np.uint32)
    tables = splats.records, splats.records.view(np.float32), merged, merged.view(np.float32)
    totals = np.zeros((count, 4))
    found = _sum_groups(*tables, harmonics, shapes, group, _IS_OFFSET, firsts, totals, sums)
    _fit(sums, firsts[:found], merged)
    if EXCESS in layout.columns:
        merged[firsts[:found], layout.columns[EXCESS].offset] = 0
    return SplatTable(merged, layout)


@kernel
def _sum_groups(
    records: Array,
    values: Array,
    merged: Array,
    means: Array,
    harmonics: int,
    shapes: Array,
    group: Array,
    is_offset: Array,
    firsts: Array,
    totals: Array,
    sums: Array,
) -> int:
    """Start each merged record as its group's first, and average its harmonics.

    `values` and `means` are the two tables as floats. `sums` gets a shape for each group, with its
    coverage for an opacity, and then whether any member is solid. `firsts` ends as a list of the
    groups that have several members, whose length is returned.
    """
    words, offsets = records.shape[1], load(is_offset, 0)
    for row in range(len(group) - 1, -1, -1):
        firsts[group[row]] = row
    for to in range(len(firsts)):
        copy_items(merged, to * words, records, firsts[to] * words, words)
    for row in range(len(group)):
        to, coverage = group[row], np.float64(shapes[row, OPACITY]) * shapes[row, AREA]
        share, before = coverage * shapes[row, EMPHASIS], totals[to, 0]
        each = 1 / (before + share)
        u, v = before * each, share * each if before else 1.0
        totals[to, 0] = before + share
        totals[to, 1] += coverage
        totals[to, 2] += records[row, _THIRD_SCALE] != _MINUS_INFINITY
        totals[to, 3] += 1
        own = load(shapes, row) - load(shapes, firsts[to]) * offsets
        own = most(least(own, _FARTHEST), -_FARTHEST)
        store(sums, to, blended(load(sums, to), own, spread(u), spread(v)))
        for word in range(np.uint64(LEADING_WORDS), np.uint64(LEADING_WORDS + harmonics)):
            means[to, word] = u * means[to, word] + v * values[row, word]
    found = np.uint64(0)
    for to in range(len(firsts)):
        store(sums, to, load(sums, to) + load(shapes, firsts[to]) * offsets)
        sums[to, OPACITY], sums[to, OPACITY + 1] = totals[to, 1], totals[to, 2]
        firsts[found] = to
        found += np.uint64(totals[to, 3] > 1)
    return int(found)


@inline
def _turn(pp: Lanes, qq: Lanes, pq: Lanes, pr: Lanes, qr: Lanes) -> tuple[Lanes, ...]:
    """Make one Jacobi rotation, which clears `pq` and leaves the larger variance in `pp`.

    Return the new pp, qq, pr and qr, and the cosine and sine of half the angle.
    """
    gap, middle = (pp - qq) * 0.5, (pp + qq) * 0.5
    radius = root(gap * gap + pq * pq)
    # Two forms of the leading eigenvector: each is free of cancellation on its own side.
    larger = most(radius + abs(gap), 1e-15)
    cos = where(gap < 0, abs(pq), larger)
    sin = where(gap < 0, where(pq < 0, 0 - larger, larger), pq)
    each = 1 / root(cos * cos + sin * sin)
    cos, sin = cos * each, sin * each
    half_cos = root((1 + cos) * 0.5)
    pr, qr = cos * pr + sin * qr, cos * qr - sin * pr
    return middle + radius, middle - radius, pr, qr, half_cos, sin / (half_cos + half_cos)


@kernel
def _fit(sums: Array, groups: Array, merged: Array) -> None:
    last, zero = len(groups) - 1, spread(0)
    for at in range(0, last + 1, LANES):
        xx, yy, zz, xy, xz, yz, coverage, solid, px, py, pz, red, green, blue = load_columns(
            sums, AREA, groups, at, last
        )
        trace = xx + yy + zz
        each = 1 / trace
        xx, yy, zz, xy, xz, yz = xx * each, yy * each, zz * each, xy * each, xz * each, yz * each
        w, x, y, z = spread(1), zero, zero, zero
        for _ in range(8):
            xx, yy, xz, yz, c, t = _turn(xx, yy, xy, xz, yz)
            w, x, y, z = w * c - z * t, x * c + y * t, y * c - x * t, z * c + w * t
            xx, zz, xy, yz, c, t = _turn(xx, zz, xz, zero, yz)
            w, x, y, z = w * c + y * t, x * c + z * t, y * c - w * t, z * c - x * t
            yy, zz, xy, xz, c, t = _turn(yy, zz, yz, xy, zero)
            w, x, y, z = w * c - x * t, x * c + w * t, y * c + z * t, z * c - y * t
            yz = zero
            if not bits(xy * xy + xz * xz > 1e-8 * xx * most(zz, _THINNEST)):
                break
        xx, yy, zz = most(xx, _THINNEST), most(yy, _THINNEST), most(zz, _THINNEST)
        opacity = most(coverage * each / area(xx, yy, zz), _LEAST_OPAQUE)
        # Few formats hold an opacity above 1, and members hide each other well before that, so the
        # splat grows instead. It grows by less than the excess, part of which lay hidden.
        held = least(opacity - _GIVEN_UP * most(opacity - _KNEE, 0), _MOST_OPAQUE)
        early = _KNEE_POWER * log(least(opacity, _FULL) / held)
        size = trace * exp(least(most(early, _GROWTH_POWER * log(opacity)), _LOG_MOST_GROWTH))
        a, b, logit = log(size * xx) * 0.5, log(size * yy) * 0.5, log(held / (1 - held))
        # A cloud of discs (2DGS) stays one: its viewers ignore the third scale.
        c = where(solid > 0, log(size * zz) * 0.5, -np.inf)
        fitted = px, py, pz, a, b, c, w, x, y, z, red, green, blue, logit
        store_columns(merged, fitted, groups, at, last)
