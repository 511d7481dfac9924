"""The flat surfaces in a sample of points, and the directions that they face.

Normals come from positions. Splats' own shortest axes are far noisier, and round splats have none.
"""

import math
from typing import NamedTuple

import numpy as np

from splatflow.formats.splat_values import Array
from splatflow.place.axes import turned
from splatflow.splats.scene.sample import trimmed

_POINTS_IN_A_FACET, _ROW_BITS = 16, 20
# A flat facet is thinner than this against its width.
_FLAT = 0.2
# How many times the usual width a solid facet may have, if it is flat and if it is not.
_SPARSEST = 10, 3
_AGREEING, _APART = math.cos(math.radians(8)), math.cos(math.radians(30))
_MOST_VOTERS = 768
# Walls with under this share of all the surface hardly count.
_FEW_WALLS, _CLEAR_LEAN = 0.001, math.radians(3)
_POINTS_FOR_PLANES, _POINTS_FOR_WALLS, _CLEAR_WALLS = 8192, 32_768, 3


class Facets(NamedTuple):
    normal: Array
    share: Array
    """Of the area of all facets, flat or not."""
    solid: Array
    """The rows that are not thinly scattered, as floaters and a far background are."""

    @classmethod
    def of(cls, points: Array, opacity: Array) -> "Facets":
        """Fit a plane to each group of near points, and keep those that fit."""
        groups = _groups(points)
        weights = opacity[groups] + 1e-6
        _, spreads, axes = principal_axes(np.moveaxis(points.T[:, groups], 0, -1), weights)
        area = spreads[:, 1] * spreads[:, 2]
        # A few facets of the background would outweigh all others.
        area = np.minimum(area, np.quantile(area, 0.75))
        is_flat = (spreads[:, 0] < _FLAT * spreads[:, 1]) & (area > 0)
        is_solid = spreads[:, 1] <= np.median(spreads[:, 1]) * np.where(is_flat, *_SPARSEST)
        rows = np.sort(groups[is_solid], axis=None)
        return cls(axes[is_flat, :, 0], area[is_flat] / area.sum(), rows)

    def directions(self, most: int) -> list[Array]:
        """Return the normals that most area has, each well apart from those before it."""
        step = len(self.share) // _MOST_VOTERS + 1
        normal, share = self.normal[::step], self.share[::step]
        agree, found = abs(turned(normal, normal)) > _AGREEING, list[Array]()
        while len(found) < most and share.any():
            votes = share * agree[(share * agree).sum(axis=1).argmax()]
            found.append(np.linalg.eigh(_scatter(normal, votes))[1][:, 2])
            share = share * (abs(along(found[-1], normal)) < _APART)
        return found

    def plumb(self, up: Array) -> Array:
        """Return the direction in which the walls stand, if they clearly lean against `up`."""
        one, other = (
            self._replace(normal=self.normal[at::2], share=self.share[at::2])._plumb(up)
            for at in (0, 1)
        )
        lean = min(math.dist(up, one), math.dist(up, other))
        return one + other if lean > max(_CLEAR_LEAN, 2 * math.dist(one, other)) else up

    def _plumb(self, up: Array) -> Array:
        unless_shown = _FEW_WALLS * (np.eye(3) - np.outer(up, up))
        for degrees in (40, 20, 10, 5):
            is_wall = abs(along(up, self.normal)) < math.sin(math.radians(degrees))
            walls = _scatter(self.normal, self.share * is_wall)
            best = np.linalg.eigh(walls + unless_shown)[1][:, 0]
            up = best * np.sign(along(up, best))
        return up


def wall_heading(plan: Array) -> float | None:
    """Return the angle from x to the nearest walls, if points seen from above show any.

    Along that angle and across it, walls collapse to spikes in a histogram.
    """
    if len(plan) < 16 * _POINTS_IN_A_FACET:
        return None
    plan = plan[:_POINTS_FOR_WALLS] - np.median(plan[:_POINTS_FOR_WALLS], axis=0)
    distances = np.hypot(*plan.T)
    reach = np.quantile(distances, 0.95)
    x, y = plan[distances < reach].T / (reach or 1)

    def spikes(degrees: float, bins: int) -> float:
        cos, sin = bins * math.cos(math.radians(degrees)), bins * math.sin(math.radians(degrees))
        lines = (cos * x + sin * y + bins, cos * y - sin * x + bins)
        counts = (np.bincount(line.astype(np.int64), minlength=2 * bins) for line in lines)
        return float(sum((np.diff(each) ** 2).sum() for each in counts))

    coarse = [spikes(degrees, 64) for degrees in range(-45, 45, 2)]
    if not max(coarse) > _CLEAR_WALLS * np.median(coarse):
        return None
    best = 2.0 * int(np.argmax(coarse)) - 45
    for step in (0.5, 0.1):
        best = max((best + at * step for at in range(-4, 5)), key=lambda at: spikes(at, 200))
    return math.radians(best)


def sharpest(frame: Array, points: Array) -> Array:
    """Tilt a frame by a few degrees, so that planes across its last axis are thinnest."""
    local = turned(frame, points[:_POINTS_FOR_PLANES])
    low, high = trimmed(local, 0.03)
    height = max((high - low)[2], 0.02 * (high - low).max()) or 1.0
    x, y, z = (local[((local >= low) & (local <= high)).all(axis=1)] - low).T / height

    def spikes(slopes: tuple[float, float]) -> int:
        heights = 48 * (z + slopes[0] * x + slopes[1] * y)
        counts = np.bincount((heights - heights.min(initial=0)).astype(np.int64))
        return int((counts**2).sum())

    a = b = 0.0
    for step in (0.06, 0.03, 0.015, 0.008):
        a, b = max(((a + i, b + j) for i in (0, -step, step) for j in (0, -step, step)), key=spikes)
    return frame_around(frame[2] + a * frame[0] + b * frame[1], frame[0])


def frame_around(up: Array, across: Array | None = None) -> Array:
    """Return right-handed rows that end in `up`, and begin as near to `across` or x as can be."""
    up = up / math.hypot(*up)
    first = np.eye(3)[int(abs(up[0]) > 0.8)] if across is None else across
    first = first - along(up, first) * up
    first = first / math.hypot(*first)
    return np.array([first, np.cross(up, first), up])


def along(direction: Array, points: Array) -> Array:
    return np.asarray(sum(points[..., k] * direction[k] for k in range(3)))


def principal_axes(points: Array, weights: Array) -> tuple[Array, Array, Array]:
    """Return the middle, the standard deviations from the least, and their axes as columns."""
    weights = (weights / weights.sum(axis=-1, keepdims=True))[..., None]
    middle = (weights * points).sum(axis=-2)
    offsets = points - middle[..., None, :]
    variances, axes = np.linalg.eigh(_outer_sums(weights * offsets, offsets))
    return middle, np.sqrt(variances.clip(0)), axes


def _scatter(normal: Array, weights: Array) -> Array:
    return _outer_sums(weights[:, None] * normal, normal)


def _outer_sums(a: Array, b: Array) -> Array:
    """Not a matrix product, whose rounding depends on the threads of the maths library."""
    sums = [[(a[..., k] * b[..., n]).sum(axis=-1) for k in range(3)] for n in range(3)]
    return np.moveaxis(np.array(sums), (0, 1), (-2, -1))


def _groups(points: Array) -> Array:
    """Return the rows of each leaf of a k-d tree, so that a facet's size follows the density."""
    levels = max(len(points) // _POINTS_IN_A_FACET, 1).bit_length() - 1
    groups, lines = np.arange(len(points) >> levels << levels)[None], points.T.copy()
    # Plain sorts of place and row in one integer are fast, and the same on every processor.
    low, side = lines.min(axis=1, keepdims=True), np.ptp(lines, axis=1).max() or 1
    keys = ((lines - low) / side * 2**40).astype(np.int64) << _ROW_BITS | np.arange(len(points))
    for _ in range(levels):
        some = lines[:, groups[:, :: groups.shape[1] // _POINTS_IN_A_FACET]]
        widest = abs(some - some.mean(axis=2, keepdims=True)).sum(axis=2).argmax(axis=0)
        ranked = np.sort(keys.take(widest[:, None] * len(points) + groups))
        groups = (ranked & 2**_ROW_BITS - 1).reshape(2 * len(groups), -1)
    return groups
