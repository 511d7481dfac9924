"""Tell real change from what floaters, foliage, edges and coarse splats do to a surface.

A region is connected pixels that rise or sink together, with no cliff between. Each square of the
map finds its own, and those that cross its sides are then joined.
"""

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from splatflow.formats.splat_values import Array
from splatflow.splats.maps.change.surfaces import THICKNESS, Evidence

HALO = 32
"""How far past a square its pixels' fates can depend on others."""

_MOST_ECHO = 0.2
# A surface is replaced where each scan has so many times the other's opacity about its own.
_CONTRAST = 3
# A region that is mostly replaced is real in any shape, with so many splats on each surface.
_REPLACED_SHARE, _REPLACED_SPLATS = 0.6, 20
# Clear of a region's rim. One that is higher than it is wide needs more, in that ratio.
_LEAST_UPPER_SPLATS, _LEAST_LOWER_SPLATS = 20, 2
# So does one that is under so many spacings high, as a few splats can be off by that.
_THIN, _MORE_IF_THIN = 1.5, 10
_SIDES = np.s_[:-2, 1:-1], np.s_[2:, 1:-1], np.s_[1:-1, :-2], np.s_[1:-1, 2:]


class Limits(NamedTuple):
    noise: float
    spacing: float
    pixel_size: float


class Regions(NamedTuple):
    """Those of one square that are real, or that may be once they are joined."""

    names: Array
    sums: Array
    """For each: pixels, gap, wall, the upper surface's splats and the lower's, the pixels that are
    replaced, and the splats of the sparser surface in those."""
    leaving: Array
    """Rows of a region's name, and a pixel of the next square that it takes in."""
    entering: Array
    """The same for the pixels of its own first row and column."""


def find_regions(found: Evidence, pixels: Array, limits: Limits) -> tuple[Array, Regions]:
    """Return the name of each pixel's region, or -1. Both arrays have a halo around the square.

    `pixels` are their numbers in the whole map. A region is named for one of its own.
    """
    # On a slope each scan echoes a layer that lies on it, with the splats that are uphill.
    is_replaced = (found.top > _CONTRAST * found.echo) & (found.bottom > _CONTRAST * found.beneath)
    is_changed = (abs(found.rise) > limits.noise) & ((found.echo < _MOST_ECHO) | is_replaced)
    rise = np.where(is_changed, found.rise, np.nan)
    own, wider = np.s_[HALO:-HALO, HALO:-HALO], np.s_[HALO : 1 - HALO, HALO : 1 - HALO]
    rising, sinking = (_spread(at, _rim(limits), np.logical_and) for at in (rise > 0, rise < 0))
    is_inner = (rising | sinking)[own]

    rise, pixels, step = rise[wider], pixels[wider], max(limits.spacing, limits.pixel_size)
    index = np.arange(rise.size).reshape(rise.shape)
    here, links = np.s_[:-1, :-1], []
    for there in (np.s_[:-1, 1:], np.s_[1:, :-1]):
        one, other = rise[here], rise[there]
        joins = (one * other > 0) & (abs(one - other) < np.fmax(abs(one), abs(other)) / 2 + step)
        links.append([index[here][joins], index[there][joins]])
    roots = _roots(rise.size, *np.hstack(links))
    names = np.where(np.isnan(rise), -1, pixels.ravel()[roots].reshape(rise.shape))

    leaving = np.column_stack([np.r_[at[:-1, -1], at[-1, :-1]] for at in (names, pixels)])
    entering = np.column_stack([np.r_[at[:-1, 0], at[0, :-1]] for at in (names, pixels)])
    leaving = leaving[(leaving[:, 0] >= 0) & (leaving[:, 0] != leaving[:, 1])]
    entering, names, is_changed = entering[entering[:, 0] >= 0], names[here], is_changed[own]
    known, region = np.unique(names[is_changed], return_inverse=True)
    splats = found.upper_splats[own] * is_inner, found.lower_splats[own] * is_inner
    fewer = np.minimum(found.upper_splats, found.lower_splats) * is_replaced
    parts = is_changed, abs(found.rise[own]), found.wall[own], *splats, is_replaced[own], fewer[own]
    sums = np.column_stack([np.bincount(region, part[is_changed]) for part in parts])
    wanted = _are_real(sums, limits) | np.isin(known, np.r_[leaving[:, 0], entering[:, 0]])
    return names, Regions(known[wanted], sums[wanted], leaving, entering)


def real_names(squares: Sequence[Regions], limits: Limits) -> list[Array]:
    """Join the squares' regions, and return the names of the real ones in each square."""
    names, sums, leaving, entering = map(np.concatenate, zip(*squares, strict=True))
    order, entering = np.argsort(names), entering[np.argsort(entering[:, 1])]
    beyond = entering[np.searchsorted(entering[:, 1], leaving[:, 1]), 0]
    ends = (order[np.searchsorted(names, at, sorter=order)] for at in (leaving[:, 0], beyond))
    roots = _roots(len(names), *ends)
    joined = np.column_stack([np.bincount(roots, part)[roots] for part in sums.T])
    are_real = np.split(_are_real(joined, limits), np.cumsum([len(at.names) for at in squares]))
    return [square.names[is_real] for square, is_real in zip(squares, are_real, strict=False)]


def settled(found: Evidence, is_real: Array, limits: Limits) -> Array:
    """Return the rise, with NaN where it passes the noise and is no real change.

    A region takes in the slopes that run out from it, which rough ground echoes. Where it surrounds
    a false change, such as a floater over a heap, it is filled in from the sides.
    """
    rise, inner = found.rise, np.s_[1:-1, 1:-1]
    is_doubted = (abs(rise) > limits.noise) & ~is_real
    real = np.where(is_real, rise, np.nan)
    for _ in range(HALO // 2) if is_real.any() else ():
        taken = reduce(np.logical_or, [real[side] / rise[inner] >= 1 for side in _SIDES])
        if not (taken := taken & is_doubted[inner]).any():
            break
        real[inner][taken], is_doubted[inner][taken] = rise[inner][taken], False
    if not is_real.any():
        return np.where(is_doubted, np.nan, rise)
    between = (_between(real) + _between(real.T).T) / 2
    change = np.where(is_doubted, between, rise).astype(np.float32)
    return _with_true_edges(change, found.bare_rise, limits)


def _with_true_edges(change: Array, bare_rise: Array, limits: Limits) -> Array:
    """Take back the splats that jut over a cliff, which widen a building and narrow a trench."""
    reach = min(2 * _rim(limits), HALO // 2)
    low, high = (_spread(change, reach, pick) for pick in (np.fmin, np.fmax))
    is_at_cliff = (high - low > THICKNESS * limits.spacing) & ~np.isnan(change)
    return np.where(is_at_cliff, bare_rise.clip(low, high), change)


def _are_real(sums: Array, limits: Limits) -> Array:
    pixels, gap, wall, upper, lower, replaced, fewer = sums.T
    height, width = gap / pixels.clip(1), np.sqrt(pixels).clip(1)
    slenderness = height / (width * limits.pixel_size)
    is_afloat = (slenderness > 1) & (wall < width)
    least = np.maximum(slenderness, np.where(height < _THIN * limits.spacing, _MORE_IF_THIN, 1))
    is_resolved = (upper >= least * _LEAST_UPPER_SPLATS) & (lower >= least * _LEAST_LOWER_SPLATS)
    is_replaced = (replaced >= _REPLACED_SHARE * pixels) & (fewer >= _REPLACED_SPLATS)
    return np.asarray(is_resolved & ~is_afloat | is_replaced)


def _roots(count: int, one: Array, other: Array) -> Array:
    """Return the lowest node that each is connected with, by links from `one` to `other`."""
    forest = np.arange(count)
    while len(one):
        np.minimum.at(forest, np.maximum(one, other), np.minimum(one, other))
        while ((higher := forest[forest]) != forest).any():
            forest = higher
        apart = forest[one] != forest[other]
        one, other = forest[one[apart]], forest[other[apart]]
    return forest


def _rim(limits: Limits) -> int:
    return min(max(round(limits.spacing / limits.pixel_size), 1), HALO // 2)


def _spread(values: Array, reach: int, pick: np.ufunc) -> Array:
    """Give each pixel the pick of those within reach of it."""
    for axis in (0, 1):
        values = reduce(pick, (np.roll(values, by, axis) for by in range(-reach, reach + 1)))
    return values


def _between(values: Array) -> Array:
    """Interpolate along rows, across runs of NaN whose ends are both within half of the halo."""
    columns, is_known = np.arange(values.shape[1], dtype=np.int32), ~np.isnan(values)
    before = np.maximum.accumulate(np.where(is_known, columns, 0), axis=1)
    after = np.minimum.accumulate(np.where(is_known, columns, columns[-1])[:, ::-1], axis=1)[
        :, ::-1
    ]
    first, last = (np.take_along_axis(values, at, axis=1) for at in (before, after))
    found = first + (last - first) * (columns - before) / (after - before).clip(1)
    return np.where(np.maximum(columns - before, after - columns) <= HALO // 2, found, np.nan)
