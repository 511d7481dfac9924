"""Cluster the higher harmonics into a palette.

Plain k-means compares every splat with each of 65,536 entries. Here a few hundred coarse cells are
found first; then the cluster that gains most from it is halved, over and over; and last, each splat
looks for a better entry in the few cells nearest to it.

Nothing is random, and no sum goes through BLAS, whose rounding follows the processor and its
threads. Entries come out in tree order, in which neighbours are alike and so compress well.
"""

import math

import numpy as np

from splatflow.core.jit import kernel
from splatflow.formats.splat_values import Array

_COARSE_SAMPLE = 256
"""Rows for each coarse cell."""
_COARSE_ROUNDS = 4
_SPLIT_ROUNDS = 4
_FINE_ROUNDS = 2
_PROBES = 3
_LANES = 8
_SCORES_AT_ONCE = 1 << 16


def fit_palette(points: Array, weights: Array, size: int) -> tuple[Array, Array]:
    """Return at most `size` entries, and each row's label, with little weighted squared error.

    `points` are finite float32 rows and `weights` are positive. If the rows take no more than
    `size` distinct values, they are kept exactly.
    """
    coarse = _coarse_cells(points, weights, math.isqrt(size))
    probes = _nearest(points, coarse, min(_PROBES, len(coarse)))
    labels, exact = _halve_clusters(points, weights, probes[:, 0], size)
    entries = _means(points, weights, labels)
    if exact:
        return entries, labels
    cell_of_entry = np.empty(len(entries), probes.dtype)
    cell_of_entry[labels] = probes[:, 0]
    first_entry = np.searchsorted(cell_of_entry, np.arange(len(coarse) + 1))
    visits, first_visit = _grouped(probes.ravel(), len(coarse))
    visits //= probes.shape[1]
    for _ in range(_FINE_ROUNDS):
        best = np.full(len(points), np.inf, np.float32)
        for cell in np.flatnonzero(np.diff(first_entry)):
            rows = visits[first_visit[cell] : first_visit[cell + 1]]
            first, stop = first_entry[cell : cell + 2]
            _improve(points, rows, entries[first:stop], first, best, labels)
        entries = _means(points, weights, labels, entries)
    return entries, labels


def _coarse_cells(points: Array, weights: Array, cells: int) -> Array:
    stride = max(1, len(points) // (cells * _COARSE_SAMPLE))
    points, weights = (np.ascontiguousarray(array[::stride]) for array in (points, weights))
    labels, _ = _halve_clusters(points, weights, np.zeros(len(points), np.uint16), cells)
    centres = _means(points, weights, labels)
    for _ in range(_COARSE_ROUNDS):
        labels = _nearest(points, centres, 1)[:, 0].astype(np.int32)
        centres = _means(points, weights, labels, centres)
    return centres


def _grouped(cells: Array, count: int) -> tuple[Array, Array]:
    """Return indices in order of cell, and where each cell starts and the last one ends."""
    order = np.argsort(cells, kind="stable").astype(np.int32)
    return order, np.append(0, np.cumsum(np.bincount(cells, minlength=count)))


def _halve_clusters(points: Array, weights: Array, cells: Array, size: int) -> tuple[Array, bool]:
    """Split the cells into `size` clusters; also say whether each holds one value alone."""
    order, edges = _grouped(cells, 0)
    edges = np.unique(edges)
    # A cluster is a range of `order`, already arranged as its two halves.
    starts, stops = edges[:-1].copy(), edges[1:].copy()
    middles, gains = _plan_splits(points, weights, order, starts, stops)
    while (room := size - len(starts)) and gains.any():
        # In small batches, so that a half which gains much gets its turn before the room is gone.
        batch = min((len(starts) + 3) // 4, (room + 2) // 3, np.count_nonzero(gains))
        chosen = np.zeros(len(starts), bool)
        chosen[np.argsort(-gains, kind="stable")[:batch]] = True
        new_starts = np.concatenate([starts[chosen], middles[chosen]])
        new_stops = np.concatenate([middles[chosen], stops[chosen]])
        halves = new_starts, new_stops, *_plan_splits(points, weights, order, new_starts, new_stops)
        starts, stops, middles, gains = (
            np.concatenate([old[~chosen], new])
            for old, new in zip((starts, stops, middles, gains), halves, strict=True)
        )
    labels = np.empty(len(points), np.int32)
    sizes = np.diff(np.sort(starts), append=len(points))
    labels[order] = np.repeat(np.arange(len(starts), dtype=np.int32), sizes)
    return labels, not gains.any()


def _plan_splits(
    points: Array, weights: Array, order: Array, starts: Array, stops: Array
) -> tuple[Array, Array]:
    middles, gains = starts.copy(), np.zeros(len(starts))
    work = np.empty((3, points.shape[1]))
    _split(points, weights, order, starts, stops, middles, gains, work[0], work[1], work[2])
    return middles, gains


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
        self.step = max(1, _SCORES_AT_ONCE // padded)

    def __call__(self, points: Array, rows: Array) -> Array:
        scores = np.empty((len(rows), len(self.offsets)), np.float32)
        point = np.zeros(len(self.columns), np.float32)
        _score(points, rows, self.columns, self.offsets, point, scores)
        return scores


def _nearest(points: Array, centres: Array, count: int) -> Array:
    scorer = _Scorer(centres)
    nearest = np.empty((len(points), count), np.uint16)
    for start in range(0, len(points), scorer.step):
        rows = np.arange(start, min(start + scorer.step, len(points)), dtype=np.int32)
        scores = scorer(points, rows)
        for rank in range(count):
            nearest[start : start + scorer.step, rank] = winners = scores.argmin(axis=1)
            scores[rows - start, winners] = np.inf
    return nearest


def _improve(
    points: Array, rows: Array, entries: Array, first: int, best: Array, labels: Array
) -> None:
    scorer = _Scorer(entries)
    for start in range(0, len(rows), scorer.step):
        some = rows[start : start + scorer.step]
        scores = scorer(points, some)
        winners = scores.argmin(axis=1)
        score = scores[np.arange(len(some)), winners]
        better = score < best[some]
        best[some[better]], labels[some[better]] = score[better], first + winners[better]


@kernel
def _score(
    points: Array, rows: Array, columns: Array, offsets: Array, point: Array, scores: Array
) -> None:
    # The inner loop runs across centres, so it vectorizes with no change to the order of a sum.
    for index in range(len(rows)):
        out = scores[index]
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
