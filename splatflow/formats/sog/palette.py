"""Cluster the higher harmonics into a palette.

Plain k-means compares every splat with each of 65,536 entries. Here a few hundred coarse cells are
found first; then the cluster that gains most from it is halved, over and over; and last, each splat
looks for a better entry in the few cells nearest to it.

Nothing is random, and no sum goes through BLAS, whose rounding follows the processor and its
threads. Entries come out in tree order, in which neighbours are alike and so compress well.
"""

import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np

from splatflow.core.jit import inline, kernel
from splatflow.core.sizes import batches, ceil_div
from splatflow.formats.splat_values import Array

_COARSE_SAMPLE = 256
"""Rows for each coarse cell."""
_COARSE_ROUNDS = 4
_SPLIT_ROUNDS = 4
_FINE_ROUNDS = 2
_PROBES = 3
_LANES = 8
_SLICE_ROWS = 1 << 15
_SPLIT_PARTS = 64

Map = Callable[..., Iterable[Any]]
"""`map`, or that of a pool of threads. The result is the same."""
Prices = tuple[float, float]


def fit_palette(
    points: Array,
    weights: Array,
    size: int,
    each: Map = map,
    row_price: float = 0,
    entry_price: float = 0,
) -> tuple[Array, Array]:
    """Return at most `size` entries, and each row's label, with little weighted squared error.

    `points` are finite float32 rows and `weights` are positive. If the rows take no more than
    `size` distinct values, they are kept exactly, unless there are prices: the error that halving
    a cluster must remove for each of its rows, and besides.
    """
    prices = row_price, entry_price
    coarse = _coarse_cells(points, weights, math.isqrt(size), each, prices)
    probes = _nearest(points, coarse, min(_PROBES, len(coarse)), each)
    labels, exact = _halve_clusters(points, weights, probes[:, 0], size, each, prices)
    entries = _means(points, weights, labels)
    if exact:
        return entries, labels
    cell_of_entry = np.empty(len(entries), probes.dtype)
    cell_of_entry[labels] = probes[:, 0]
    firsts = np.searchsorted(cell_of_entry, np.arange(len(coarse) + 1))
    cells = np.flatnonzero(np.diff(firsts)).tolist()
    for _ in range(_FINE_ROUNDS):
        scorers = {cell: _Scorer(entries[firsts[cell] : firsts[cell + 1]]) for cell in cells}
        improve = partial(_improve, points, probes, scorers, firsts, labels)
        list(each(improve, batches(len(points), 2 * _SLICE_ROWS)))
        entries = _means(points, weights, labels, entries)
    return entries, labels


def _coarse_cells(points: Array, weights: Array, cells: int, each: Map, prices: Prices) -> Array:
    stride = max(1, len(points) // (cells * _COARSE_SAMPLE))
    points, weights = (np.ascontiguousarray(array[::stride]) for array in (points, weights))
    whole, prices = np.zeros(len(points), np.uint16), (prices[0], prices[1] / stride)
    labels, _ = _halve_clusters(points, weights, whole, cells, each, prices)
    centres = _means(points, weights, labels)
    for _ in range(_COARSE_ROUNDS):
        labels = _nearest(points, centres, 1, each)[:, 0].astype(np.int32)
        centres = _means(points, weights, labels, centres)
    return centres


def _grouped(cells: Array, count: int) -> tuple[Array, Array]:
    """Return indices in order of cell, and where each cell starts and the last one ends."""
    order = np.argsort(cells, kind="stable").astype(np.int32)
    return order, np.append(0, np.cumsum(np.bincount(cells, minlength=count)))


def _halve_clusters(
    points: Array, weights: Array, cells: Array, size: int, each: Map, prices: Prices
) -> tuple[Array, bool]:
    """Split the cells into `size` clusters; also say whether each holds one value alone."""
    order, edges = _grouped(cells, 0)
    edges = np.unique(edges)
    # A cluster is a range of `order`, already arranged as its two halves.
    starts, stops = edges[:-1].copy(), edges[1:].copy()
    plan_splits = partial(_plan_splits, points, weights, order, each, prices)
    middles, gains = plan_splits(starts, stops)
    while (room := size - len(starts)) and gains.any():
        # In small batches, so that a half which gains much gets its turn before the room is gone.
        batch = min((len(starts) + 3) // 4, (room + 2) // 3, np.count_nonzero(gains))
        chosen = np.zeros(len(starts), bool)
        chosen[np.argsort(-gains, kind="stable")[:batch]] = True
        new_starts = np.concatenate([starts[chosen], middles[chosen]])
        new_stops = np.concatenate([middles[chosen], stops[chosen]])
        halves = new_starts, new_stops, *plan_splits(new_starts, new_stops)
        starts, stops, middles, gains = (
            np.concatenate([old[~chosen], new])
            for old, new in zip((starts, stops, middles, gains), halves, strict=True)
        )
    labels = np.empty(len(points), np.int32)
    sizes = np.diff(np.sort(starts), append=len(points))
    labels[order] = np.repeat(np.arange(len(starts), dtype=np.int32), sizes)
    return labels, not (gains.any() or any(prices))


def _plan_splits(
    points: Array,
    weights: Array,
    order: Array,
    each: Map,
    prices: Prices,
    starts: Array,
    stops: Array,
) -> tuple[Array, Array]:
    middles, gains = starts.copy(), np.zeros(len(starts))

    def split(part: range) -> None:
        own = (array[part.start : part.stop] for array in (starts, stops, middles, gains))
        _split(points, weights, order, *own, *np.empty((3, points.shape[1])))

    list(each(split, batches(len(starts), ceil_div(len(starts), _SPLIT_PARTS))))
    return middles, (gains - prices[0] * (stops - starts) - prices[1]).clip(0)


def _means(points: Array, weights: Array, labels: Array, before: Array | None = None) -> Array:
    """Return each cluster's weighted mean; an empty one stays where it was."""
    if before is None:
        before = np.zeros((labels.max() + 1, points.shape[1]), np.float32)
    sums, mass = np.zeros(before.shape), np.zeros((len(before), 1))
    _accumulate(points, weights, labels, sums, mass)
    return np.asarray(np.divide(sums, mass, out=before, where=mass > 0, casting="same_kind"))


class _Scorer:
    """Half the squared distance from rows to centres, less a term that a row's scores share."""

    def __init__(self, centres: Array) -> None:
        count, dims = centres.shape
        padded = -(-count // 16) * 16
        self.columns = np.zeros((-(-dims // _LANES) * _LANES, padded), np.float32)
        self.columns[:dims, :count] = centres.T
        self.offsets = np.full(padded, np.inf, np.float32)
        self.offsets[:count] = np.square(centres, dtype=np.float64).sum(axis=1) / 2

    def closest(self, points: Array, rows: Array, count: int) -> tuple[Array, Array]:
        """Return each row's `count` nearest centres, and the score of the nearest."""
        winners, best = np.empty((len(rows), count), np.uint16), np.empty(len(rows), np.float32)
        point, scores = np.zeros(len(self.columns), np.float32), np.empty_like(self.offsets)
        _closest(points, rows, self.columns, self.offsets, point, scores, winners, best)
        return winners, best


def _nearest(points: Array, centres: Array, count: int, each: Map) -> Array:
    scorer = _Scorer(centres)

    def nearest(rows: range) -> Array:
        return scorer.closest(points, np.arange(rows.start, rows.stop, dtype=np.int32), count)[0]

    return np.concatenate(list(each(nearest, batches(len(points), _SLICE_ROWS))))


def _improve(
    points: Array,
    probes: Array,
    scorers: dict[int, _Scorer],
    firsts: Array,
    labels: Array,
    part: range,
) -> None:
    """Give each of some rows the best entry of the cells that it probes."""
    points, probes, labels = (array[part.start : part.stop] for array in (points, probes, labels))
    visits, first_visit = _grouped(probes.ravel(), len(firsts) - 1)
    visits //= probes.shape[1]
    best = np.full(len(points), np.inf, np.float32)
    for cell, scorer in scorers.items():
        rows = visits[first_visit[cell] : first_visit[cell + 1]]
        winners, score = scorer.closest(points, rows, 1)
        better = score < best[rows]
        best[rows[better]], labels[rows[better]] = score[better], firsts[cell] + winners[better, 0]


@inline
def _lowest(scores: Array) -> int:
    """`argmin`, by a minimum of integers, which vectorizes."""
    least = np.int64(2**62)
    for at in range(len(scores)):
        bits = np.int64(np.float32(scores[at]).view(np.int32))
        least = min(least, (bits ^ (bits >> 31 & 0x7FFFFFFF)) << 16 | at)
    return int(least & 0xFFFF)


@kernel
def _closest(
    points: Array,
    rows: Array,
    columns: Array,
    offsets: Array,
    point: Array,
    out: Array,
    winners: Array,
    best: Array,
) -> None:
    # The inner loop runs across centres, so it vectorizes with no change to the order of a sum.
    for index in range(len(rows)):
        for dim in range(points.shape[1]):
            point[dim] = points[rows[index], dim]
        for centre in range(len(offsets)):
            out[centre] = offsets[centre]
        for dim in range(0, len(point), _LANES):
            a, b, c, d = point[dim], point[dim + 1], point[dim + 2], point[dim + 3]
            e, f, g, h = point[dim + 4], point[dim + 5], point[dim + 6], point[dim + 7]
            lanes = columns[dim : dim + _LANES]
            for k in range(len(offsets)):
                low = (a * lanes[0, k] + b * lanes[1, k]) + (c * lanes[2, k] + d * lanes[3, k])
                high = (e * lanes[4, k] + f * lanes[5, k]) + (g * lanes[6, k] + h * lanes[7, k])
                out[k] -= low + high
        for rank in range(winners.shape[1]):
            winners[index, rank] = winner = _lowest(out)
            if not rank:
                best[index] = out[winner]
            out[winner] = np.inf


@kernel
def _accumulate(points: Array, weights: Array, labels: Array, sums: Array, mass: Array) -> None:
    for row in range(len(points)):
        weight, label = np.float64(weights[row]), labels[row]
        mass[label, 0] += weight
        for dim in range(points.shape[1]):
            sums[label, dim] += weight * points[row, dim]


@kernel
def _split(
    points: Array,
    weights: Array,
    order: Array,
    starts: Array,
    stops: Array,
    middles: Array,
    gains: Array,
    mean: Array,
    normal: Array,
    pull: Array,
) -> None:
    """Arrange each range as two halves by 2-means, and note how much error that would remove."""
    dims = points.shape[1]
    for cluster in range(len(starts)):
        start, stop = starts[cluster], stops[cluster]
        # Sums are relative to one member, so that equal rows have a spread of exactly zero.
        base, mass = points[order[start]], 0.0
        for dim in range(dims):
            mean[dim] = 0.0
        for index in range(start, stop):
            point, weight = points[order[index]], np.float64(weights[order[index]])
            mass += weight
            for dim in range(dims):
                mean[dim] += weight * (point[dim] - base[dim])
        for dim in range(dims):
            mean[dim] = base[dim] + mean[dim] / mass
        farthest, seed = 0.0, order[start]
        for index in range(start, stop):
            point, spread = points[order[index]], 0.0
            for dim in range(dims):
                spread += (point[dim] - mean[dim]) * (point[dim] - mean[dim])
            if spread * weights[order[index]] > farthest:
                farthest, seed = spread * weights[order[index]], order[index]
        for dim in range(dims):
            normal[dim] = points[seed, dim] - mean[dim]
        threshold, middle = 0.0, start
        for _ in range(_SPLIT_ROUNDS if farthest > 0 else 0):
            limit, near_mass, before, middle = threshold, 0.0, middle, start
            for dim in range(dims):
                limit += mean[dim] * normal[dim]
                pull[dim] = 0.0
            for index in range(start, stop):
                row = order[index]
                point, red, green, blue = points[row], 0.0, 0.0, 0.0
                for dim in range(dims // 3):
                    red += point[3 * dim] * normal[3 * dim]
                    green += point[3 * dim + 1] * normal[3 * dim + 1]
                    blue += point[3 * dim + 2] * normal[3 * dim + 2]
                if red + green + blue > limit:
                    order[index], order[middle] = order[middle], row
                    middle += 1
                    weight = np.float64(weights[row])
                    near_mass += weight
                    for dim in range(dims):
                        pull[dim] += weight * (point[dim] - mean[dim])
            if middle in (start, stop):
                gains[cluster] = 0.0
                break
            # The halves' means lie at pull / near_mass and -pull / far_mass from the whole's.
            far_mass, length = max(mass - near_mass, 1e-30), 0.0
            for dim in range(dims):
                normal[dim] = pull[dim]
                length += pull[dim] * pull[dim]
            threshold = length * (1 / near_mass - 1 / far_mass) / 2
            middles[cluster], gains[cluster] = middle, length * (1 / near_mass + 1 / far_mass)
            if middle == before:
                break
