"""Decide which cells of a thinned cloud hang together with its subject.

Splats close to each other make a piece, and pieces whose splats are large enough to meet make a
part. Large parts stay. So does any part that rests on one that stays, by a gap that is small for
its own splats or for its own width. The rest are clumps.
"""

from typing import NamedTuple

import numpy as np

from splatflow.formats.splat_values import Array, opacity_of, unit_quaternions
from splatflow.splats.edits.connected.contact import Balls, join_voxels
from splatflow.splats.edits.connected.thinning import Lattice, Thinned
from splatflow.splats.sort.morton import morton_keys

BYTES_PER_CELL = 300
"""The most that `detached` holds, with the cells themselves."""

# Gaps that still join: in cells of level 0, in voxels of the finest level in use, in a part's
# usual splat, and in its radius.
_GAP_UNITS, _GAP_VOXELS, _GAP_SPLATS, _GAP_RADII = 2.5, 2.25, 4.0, 0.5
# A splat bears others as far out as it is this opaque.
_SOLID = 0.2
# Fewer splats may be leaves whose twig the scan lacks, and stay at so many times the gap.
_SPECK, _SPECK_GAPS = 50, 3
# A part is no clump with more splats than this share of all, or than a lesser share within limits.
_LARGE_SHARE, _LESSER_SHARE, _LIMITS = 0.1, 0.005, (3000, 20_000)
# Nor with this share of the subject's radius, unless it is a speck.
_LARGE_RADIUS = 0.25
_MORTON_SIDE, _BATCH = 2.0**21, 1 << 16


class ClumpRule(NamedTuple):
    """What the sample found of the subject, and what the user asks."""

    fence: Array
    """The corners of the box beyond which is background."""
    radius: float
    """The usual distance of the subject's splats from their middle."""
    largest_clump: int | None
    drop_background: bool

    def within(self, position: Array) -> Array:
        x, y, z = ((position >= self.fence[0]) & (position <= self.fence[1])).T
        return np.asarray(x & y & z)


def detached(cells: Thinned, lattice: Lattice, rule: ClumpRule) -> Array:
    """Return the keys of the cells that go, in order. `cells` are rearranged in place."""
    if not len(cells.keys):
        return cells.keys
    by_key = _sort_in_space(cells, rule.fence)
    position, counts = cells.block["position"], cells.counts
    a, b, c = cells.block["log_scale"].T
    log_size = np.maximum(np.maximum(a, b), c).clip(min=np.log(lattice.unit) - 8)
    least_gap = max(_GAP_UNITS * lattice.unit, _GAP_VOXELS * lattice.cell / 4)
    parts = _parts(cells, by_key, log_size, least_gap, lattice.cell)

    total, is_within = np.bincount(parts, counts), rule.within(position)
    variance = np.zeros(len(total))
    for along in position.T:
        variance += _means(parts, counts, (along - _means(parts, counts, along)[parts]) ** 2)
    size, radius = np.exp(_means(parts, counts, log_size)), np.sqrt(variance)
    gap = np.maximum(_GAP_SPLATS * size, _GAP_RADII * radius).clip(min=least_gap)

    within = np.bincount(parts, counts * is_within)
    is_background, is_speck = 2 * within < total, total < _SPECK
    if (largest := rule.largest_clump) is None:
        whole = within.sum()
        largest = min(_LARGE_SHARE * whole, np.clip(_LESSER_SHARE * whole, *_LIMITS))
        stays = (radius >= _LARGE_RADIUS * rule.radius) & ~is_background & ~is_speck
    else:
        stays = np.zeros(len(total), bool)
    stays |= (within > largest) | (within == within.max())
    if not rule.drop_background:
        stays |= is_background

    fresh = stays.copy()
    while fresh.any():
        fresh = _resting(cells, parts, ~stays, gap, on=fresh)
        stays |= fresh
    specks, wide = is_speck & ~stays, _SPECK_GAPS * gap
    specks &= ~_resting(cells, parts, specks, wide, on=~stays & ~is_speck)
    stays |= _resting(cells, parts, specks, wide, on=stays)
    return np.sort(cells.keys[~stays[parts]])


def _sort_in_space(cells: Thinned, fence: Array) -> Array:
    """Put cells in a Morton order of all space, drawn in to the fence. Return their keys' order."""
    by_key = cells.keys.argsort()  # Settles ties, in whatever order the table was filled.
    offsets = (cells.block["position"] - fence.mean(axis=0)) / np.ptp(fence, axis=0).max()
    offsets /= 1 + np.sqrt(np.einsum("ij,ij->i", offsets, offsets))[:, None]
    places = ((offsets + 1) * (_MORTON_SIDE / 2 - 1)).astype(np.float32)
    keys = morton_keys(places, by_key.astype(np.uint32), np.array([0, 0, 0, *[_MORTON_SIDE] * 4]))
    bits = np.uint64(len(keys).bit_length())
    ranks = np.sort(keys >> bits << bits | np.arange(len(keys), dtype=np.uint64))
    ranks = (ranks & (np.uint64(1) << bits) - np.uint64(1)).astype(np.int64)
    order = by_key[ranks]
    for column in cells:
        column[:] = column.take(order, axis=0)
    by_key[ranks] = np.arange(len(ranks))
    return by_key


def _parts(cells: Thinned, by_key: Array, log_size: Array, gap: float, cell: float) -> Array:
    """Number the parts from 0. Haze joins one solid splat or else other haze, so is no bridge."""
    position, forest = cells.block["position"], np.arange(len(cells.keys))
    solid, haze = np.flatnonzero(cells.masks), np.flatnonzero(cells.masks == 0)
    # Above the finest level voxels are too coarse, and would join what large splats lie between.
    finest = by_key[(log_size[by_key] <= np.log(cell)) & (cells.masks[by_key] != 0)]
    join_voxels(cells.keys, cells.masks, finest, 4 * gap / cell, forest)
    balls = Balls(position, solid, gap)
    balls.join(forest)
    host = balls.nearest(position[haze], gap + cell)
    del balls
    forest[haze[host >= 0]] = forest[host[host >= 0]]
    # By a piece's usual splat, so that the few large splats in a clump reach nothing.
    reach = _GAP_SPLATS * np.exp(_means(forest, cells.counts, log_size))[forest]
    coarse, loose = solid[reach[solid] > gap], haze[host < 0]
    Balls(position, coarse, reach[coarse]).join(forest)
    Balls(position, loose, reach[loose].clip(min=gap + cell)).join(forest)
    return np.asarray(np.cumsum(forest == np.arange(len(forest)))[forest] - 1)


def _means(labels: Array, counts: Array, values: Array) -> Array:
    return np.asarray(np.bincount(labels, counts * values) / np.bincount(labels, counts).clip(1))


def _resting(cells: Thinned, parts: Array, loose: Array, gap: Array, on: Array) -> Array:
    """Return which `loose` parts come within their gap of a solid splat of the parts `on`."""
    resting, rows = np.zeros(len(loose), bool), np.flatnonzero(loose[parts])
    if not len(rows):
        return resting
    balls = Balls(cells.block["position"], rows, gap[parts[rows]])
    bearing = np.flatnonzero(on[parts] & (cells.masks != 0))
    for start in range(0, len(bearing), _BATCH):
        block = cells._replace(rows=cells.rows.take(bearing[start : start + _BATCH], axis=0)).block
        deviations = np.sqrt(2 * np.log((opacity_of(block["opacity_logit"]) / _SOLID).clip(1)))
        semiaxes = np.exp(block["log_scale"], dtype=np.float64) * deviations[:, None]
        with np.errstate(all="ignore"):
            rotation = unit_quaternions(block["rotation"])
        rotation[np.isnan(rotation)] = 0
        resting[parts[balls.touched(block["position"], semiaxes, rotation)]] = True
    return resting
