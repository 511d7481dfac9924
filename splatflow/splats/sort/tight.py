"""The tight order: regroup each window of the Morton order into compact chunks.

A window is cut in two at a multiple of 256, and so is each part, until only chunks are left. Each
cut takes the axis and the place that give the smallest quantization steps, which parts a floor from
what stands on it where a median would not. The work is done on 64-bit items, 16 bits per axis and
16 for the splat's place in the window, so that moving a splat is one store.
"""

import numpy as np

from splatflow.core.intrinsics import copy_items, gather_columns, least_lanes, part_eight
from splatflow.core.jit import inline, kernel
from splatflow.formats.ply.compressed import CHUNK_ROWS
from splatflow.formats.splat_values import Array
from splatflow.formats.strided import flat_rows
from splatflow.splats.sort.seam import fill_seams

_TOP, _INT_MAX = 0xFFFF, 2**31 - 1
# Keeps rows of a table from starting on the same lines of the cache.
_STAGGER = 16
# A part that spans fewer steps than this is measured again from its floats.
_COARSE = 512
# Cuts are chosen from this many splats of a window, sorted into at most this many slabs an axis.
_SAMPLE, _SLABS = 4096, 64
# Past this depth cuts are even, so that no input can make a window quadratic.
_MOST_UNEVEN_CUTS = 24
# The items that `part_eight` can spoil, and the cells whose ties are counted at once.
_SPOILT, _STRETCH = 8, 128


def tighten(position: Array, window: Array, bulk: int, finite: int) -> None:
    """Regroup the indices of one window. Its first `bulk` rows are not outliers, and its first
    `finite` have a finite position; either may lie outside it.
    """
    flat, stride = flat_rows(position)
    # Outliers are regrouped apart: spread among the bulk, each would spoil a whole chunk.
    stop = min(len(window), finite)
    bulk = min(max(bulk, 0), stop)
    seams = fill_seams(position, window[:stop], bulk)
    for part in (window[: seams.start], window[seams.stop : stop]):
        if len(part) > CHUNK_ROWS:
            _regroup(flat, stride, part)


@inline
def _span(values: Array) -> tuple[np.float64, np.float64]:
    """Return the least and the greatest, through integers of the same order, which vectorize."""
    bits, i = values.view(np.int32), np.int32
    low, high = i(_INT_MAX), i(-_INT_MAX)
    for j in range(len(bits)):
        ordered = i(bits[j] ^ bits[j] >> 31 & _INT_MAX)
        low, high = low if low < ordered else ordered, high if high > ordered else ordered
    least, most = i(low ^ low >> 31 & _INT_MAX), i(high ^ high >> 31 & _INT_MAX)
    return np.float64(least.view(np.float32)), np.float64(most.view(np.float32))


@inline
def _measure(position: Array, stride: int, rows: Array, items: Array, points: Array) -> None:
    """Place the items' splats on a grid of cubes that just holds them."""
    u, chosen = np.uint64, points[3, : len(items)].view(np.uint32)
    for j in range(len(items)):
        chosen[j] = rows[items[j] & u(_TOP)]
    gather_columns(points, position, stride, chosen, 3)
    (a, x1), (b, y1) = _span(points[0, : len(items)]), _span(points[1, : len(items)])
    c, z1 = _span(points[2, : len(items)])
    side = max(x1 - a, y1 - b, z1 - c)
    scale = _TOP / side if 0 < side < np.inf else 0.0
    for j in range(len(items)):
        cell_x = u(np.int32((points[0, j] - a) * scale) & _TOP)
        cell_y = u(np.int32((points[1, j] - b) * scale) & _TOP)
        cell_z = u(np.int32((points[2, j] - c) * scale) & _TOP)
        items[j] = cell_x << u(48) | cell_y << u(32) | cell_z << u(16) | items[j] & u(_TOP)


@inline
def _bound(items: Array, box: Array) -> int:
    """Fill `box` with each axis's lowest cell and extent, and return the largest extent."""
    u, h = np.uint64, np.uint16
    x0 = y0 = z0 = h(_TOP)
    x1 = y1 = z1 = h(0)
    for j in range(len(items)):
        x, y, z = h(items[j] >> u(48)), h(items[j] >> u(32)), h(items[j] >> u(16))
        x0, y0, z0 = min(x0, x), min(y0, y), min(z0, z)
        x1, y1, z1 = max(x1, x), max(y1, y), max(z1, z)
    box[0, 0], box[1, 0], box[2, 0] = x0, y0, z0
    box[0, 1], box[1, 1], box[2, 1] = x1 - x0, y1 - y0, z1 - z0
    return int(max(box[0, 1], box[1, 1], box[2, 1]))


@inline
def _step(lows: np.uint64, flipped_highs: np.uint64) -> float:
    """Return what a splat's error in this box is proportional to. y has one bit less."""
    u, f = np.uint64, np.float32
    extents = ~flipped_highs - lows
    dx, dz = f(np.int32(extents >> u(48))), f(np.int32(extents >> u(16) & u(_TOP)))
    dy = f(np.int32(extents >> u(31) & u(2 * _TOP)))
    return float(np.sqrt(dx * dx + dy * dy + dz * dz))


@inline
def _best_cut(items: Array, box: Array, every: int, slabs: Array, after: Array) -> tuple[int, int]:
    """Return the axis and the count to put first that promise the least error, from a sample.

    A slab is its lowest cells, its highest with their bits flipped, and its count.
    """
    u, count, empty = np.uint64, len(items), ~np.uint64(0)
    sampled = (count + every - 1) // every
    used = min(_SLABS, 8 + sampled // 16)
    for axis in range(3):
        for slab in range(used):
            slabs[axis, slab, 0], slabs[axis, slab, 1], slabs[axis, slab, 2] = empty, empty, 0
    corner = u(box[0, 0] << 48 | box[1, 0] << 32 | box[2, 0] << 16)
    reach = u(used << 16)
    scales = reach // u(box[0, 1] + 1), reach // u(box[1, 1] + 1), reach // u(box[2, 1] + 1)
    for j in range(sampled):
        item = items[u(j * every)] - corner
        for axis in range(3):
            at = (item >> u(48 - 16 * axis) & u(_TOP)) * scales[axis] >> u(16)
            slabs[axis, at, 0] = least_lanes(slabs[axis, at, 0], item)
            slabs[axis, at, 1] = least_lanes(slabs[axis, at, 1], ~item)
            slabs[axis, at, 2] += u(1)
    best, best_axis, best_cut = np.inf, 0, CHUNK_ROWS
    for axis in range(3):
        # A cut falls inside a slab, so that slab counts on both of its sides.
        lows = highs = empty
        for back in range(used):
            at = u(used - 1 - back)
            lows = least_lanes(lows, slabs[axis, at, 0])
            highs = least_lanes(highs, slabs[axis, at, 1])
            after[at, 0], after[at, 1] = lows, highs
        lows, highs, seen = empty, empty, 0
        for slab in range(used):
            lows = least_lanes(lows, slabs[axis, slab, 0])
            highs = least_lanes(highs, slabs[axis, slab, 1])
            first = max(seen + CHUNK_ROWS - 1, CHUNK_ROWS) & -CHUNK_ROWS
            seen += int(np.int64(slabs[axis, slab, 2])) * every
            last = min(seen, count - 1) & -CHUNK_ROWS
            if first <= last and slabs[axis, slab, 2]:
                step, step_after = _step(lows, highs), _step(after[slab, 0], after[slab, 1])
                cut = last if step < step_after else first
                error = step * cut + step_after * (count - cut)
                if error < best:
                    best, best_axis, best_cut = error, axis, cut
    return best_axis, best_cut


@inline
def _count_below(cells: Array, limit: int) -> int:
    """Some cell must reach `limit`, or a whole window's count would not fit its 16 bits."""
    count, narrow = np.uint16(0), np.uint16(limit)
    for j in range(len(cells)):
        count = np.uint16(count + (cells[j] < narrow))
    return int(count)


@inline
def _threshold(cells: Array, low: int, high: int, cut: int) -> tuple[int, int]:
    """Return the limit that the `cut` lowest cells lie under, and how many of them lie at it.

    A bisection, since counting vectorizes so well that sixteen counts cost less than a histogram.
    """
    below = 0
    while low < high and below < cut:
        middle = (low + high + 1) // 2
        count = _count_below(cells, middle)
        low, high, below = (middle, high, count) if count <= cut else (low, middle - 1, below)
    return low, cut - below


@inline
def _after_ties(cells: Array, limit: int, ties: int) -> int:
    """Return how many cells it takes to include the first `ties` that are at `limit`."""
    done, narrow = np.uint64(0), np.uint16(limit)
    while ties and done + _STRETCH <= len(cells):
        found = np.uint16(0)
        for j in range(_STRETCH):
            found = np.uint16(found + (cells[done + np.uint64(j)] == narrow))
        if found >= ties:
            break
        ties, done = ties - int(np.int64(found)), done + np.uint64(_STRETCH)
    while ties:
        ties, done = ties - (cells[done] == narrow), done + np.uint64(1)
    return int(done)


@inline
def _partition(items: Array, cells: Array, limit: int, ties: int, upper: Array) -> None:
    """Close up the items under `limit` and the first `ties` at it. Move the rest to `upper`.

    That spoils some items after the last of `upper`.
    """
    u = np.uint64
    kept, done, stop = u(0), u(0), u(_after_ties(cells, limit, ties))
    for under in range(limit + 1, limit - 1, -1):
        while done + u(8) <= stop:
            kept += part_eight(items, kept, upper, done - kept, cells, done, under)
            done += u(8)
        while done < stop:
            items[kept] = upper[done - kept] = items[done]
            kept, done = kept + u(cells[done] < under), done + u(1)
        stop = u(len(items))


@kernel
def _regroup(position: Array, stride: int, order: Array) -> None:
    count = len(order)
    rows = np.empty(count, np.uint32)
    items = np.empty((2, count + _SPOILT), np.uint64)
    neighbours = np.empty(_SPOILT, np.uint64)
    points = np.empty((4, count + _STAGGER), np.float32)
    cells = np.empty(count, np.uint16)
    pending = np.empty((_MOST_UNEVEN_CUTS + 16, 4), np.int64)
    box = np.empty((3, 2), np.int64)
    slabs, after = np.empty((3, _SLABS, 4), np.uint64), np.empty((_SLABS, 2), np.uint64)
    every = max(1, count // _SAMPLE)
    for j in range(count):
        rows[j], items[0, j] = order[j], j
    pending[0, 0], pending[0, 1], pending[0, 2], pending[0, 3] = 0, count, 0, 0
    depth = 1
    while depth:
        depth -= 1
        start, stop, side = pending[depth, 0], pending[depth, 1], pending[depth, 2]
        level = pending[depth, 3]
        part = items[side, start:stop]
        if stop - start <= CHUNK_ROWS:
            for j in range(stop - start):
                order[np.uint64(start + j)] = rows[part[j] & np.uint64(_TOP)]
            continue
        for attempt in range(2):
            if attempt:
                _measure(position, stride, rows, part, points)
            extent = _bound(part, box)
            if extent >= _COARSE:
                break
        if extent and level < _MOST_UNEVEN_CUTS:
            axis, cut = _best_cut(part, box, every, slabs, after)
        else:
            axis = 0 if box[0, 1] == extent else 1 if box[1, 1] == extent else 2
            cut = (stop - start + CHUNK_ROWS - 1) // CHUNK_ROWS // 2 * CHUNK_ROWS
        for j in range(len(part)):
            cells[j] = part[j] >> np.uint64(48 - 16 * axis)
        limit, ties = _threshold(cells[: len(part)], box[axis, 0], box[axis, 0] + box[axis, 1], cut)
        other = items[1 - side]
        copy_items(neighbours, 0, other, stop, _SPOILT)
        _partition(part, cells[: len(part)], limit, ties, other[start + cut :])
        copy_items(other, stop, neighbours, 0, _SPOILT)
        for low, high, holder in ((start + cut, stop, 1 - side), (start, start + cut, side)):
            pending[depth, 0], pending[depth, 1] = low, high
            pending[depth, 2], pending[depth, 3] = holder, level + 1
            depth += 1
