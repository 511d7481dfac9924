"""Kernels that stack octaves of gradient noise on an endless triangular lattice.

The lattice lies in horizontal rows, every other one shifted by half a step, so it can be stretched
to fit a period. A vertex's gradient comes from a hash of its whole coordinate, not from a table
that would repeat. Its bump fades as ``fade(dx) * fade(dy)``. That is nearly as round as a simplex
bump, and it lets a lattice row be summed along x once and then serve every sample row in reach.

Only + - * / and square roots are used, and every number derives from global sample indices in a
fixed order. So a sample has the same bits in any window, on a grid or alone, on any machine.

A `lattice` is (vertices a sample, offset, period in vertices, hash key) for x, then the same for y.
A `state` is planes: the height so far, and two that any but a plain octave hands to the next.
"""

from typing import Any

import numpy as np
from numpy import float32, int32, uint32
from numpy.typing import NDArray

from splatflow.core.intrinsics import copy_items, gather_cached_columns
from splatflow.core.jit import inline, kernel

ROW_SPACING = 0.8660254037844386  # in steps along a row; also the radius of a bump
BUMP_SCALE = 2.6  # brings an octave to about -1..1
_LANES = 256

# How an octave joins those before it. SLOPED is PLAIN, and sums the slope for the gullies after it.
PLAIN, SLOPED, RIDGE, BILLOW, GULLY = range(5)

Floats = NDArray[np.float32]
Doubles = NDArray[np.float64]


@inline
def _mix(bits: Any) -> Any:
    bits = uint32(uint32(bits ^ (bits >> uint32(16))) * uint32(0x7FEB352D))
    bits = uint32(uint32(bits ^ (bits >> uint32(15))) * uint32(0x846CA68B))
    return uint32(bits ^ (bits >> uint32(16)))


@inline
def _wrapped(index: float, period: float) -> Any:
    return int32(index - np.floor((index + 0.5) * (1 / period)) * period)


@inline
def _gradient(column: Any, row: Any, key_x: Any, key_y: Any) -> tuple[Any, Any]:
    bits = _mix(uint32(_mix(uint32(uint32(column) ^ key_x)) + _mix(uint32(uint32(row) ^ key_y))))
    x = float32(int32(bits & uint32(0xFFFF))) - float32(32767.5)
    y = float32(int32(bits >> uint32(16))) - float32(32767.5)
    scale = float32(BUMP_SCALE) / np.sqrt(x * x + y * y)
    return x * scale, y * scale


@inline
def _fade(distance: Any) -> tuple[Any, Any, Any, Any]:
    """Return the weight, the weight times the distance, and the derivatives of both."""
    room = float32(1) - distance * distance
    room = room if room > float32(0) else float32(0)
    weight, change = room * room * room, float32(-6) * distance * room * room
    return weight, weight * distance, change, weight + change * distance


@inline
def _along_row(part: Any, x0: Any, y0: Any, x1: Any, y1: Any) -> tuple[Any, Any, Any, Any]:
    """Return value and tilt at `part` of the way between two vertices, and their x derivatives."""
    w0, wd0, c0, cd0 = _fade(part * float32(1 / ROW_SPACING))
    w1, wd1, c1, cd1 = _fade((part - float32(1)) * float32(1 / ROW_SPACING))
    return wd0 * x0 + wd1 * x1, w0 * y0 + w1 * y1, cd0 * x0 + cd1 * x1, c0 * y0 + c1 * y1


@inline
def _off_row(fade: Any, value: Any, tilt: Any, value_x: Any, tilt_x: Any) -> tuple[Any, Any, Any]:
    """Return a lattice row's share of the noise, and of its derivatives in x and y."""
    w, wd, c, cd = fade
    return w * value + wd * tilt, w * value_x + wd * tilt_x, c * value + cd * tilt


@inline
def _cut_gully(state: Floats, row: int, at: Any, by_x: Any, by_y: Any, amplitude: Any) -> None:
    """The noise's derivative across the slope so far is drawn out downhill. Folding it at zero
    gives spurs with gullies between them. On level ground it fades, as it has no direction.
    """
    x, y = state[1, row, at], state[2, row, at]
    across = (x * by_y - y * by_x) / np.sqrt(x * x + y * y + float32(0.4))
    state[0, row, at] += amplitude * float32(0.36) * (float32(1) - abs(across))
    state[1, row, at] = float32(0.85) * x + float32(0.4) * by_x
    state[2, row, at] = float32(0.85) * y + float32(0.4) * by_y


@inline
def _join(state: Floats, row: int, octave: Floats, how: int, amplitude: Any) -> None:
    """Add `octave`, which holds noise and its two derivatives, to one row of `state`."""
    if how == PLAIN:
        for at in range(octave.shape[1]):
            state[0, row, at] += amplitude * octave[0, at]
    elif how == SLOPED:
        for at in range(octave.shape[1]):
            state[0, row, at] += amplitude * octave[0, at]
            state[1, row, at] += octave[1, at]
            state[2, row, at] += octave[2, at]
    elif how == GULLY:
        for at in range(octave.shape[1]):
            _cut_gully(state, row, at, octave[1, at], octave[2, at], amplitude)
    elif how == RIDGE:
        # Detail gathers on the ridges: the second plane damps it wherever they were low.
        for at in range(octave.shape[1]):
            crest = float32(1) - abs(octave[0, at])
            crest *= crest * (float32(1) - state[1, row, at])
            state[0, row, at] += amplitude * crest
            state[1, row, at] = max(float32(0.8) - float32(1.6) * crest, float32(0))
    else:
        for at in range(octave.shape[1]):
            state[0, row, at] += amplitude * abs(octave[0, at])


@kernel
def add_on_grid(
    state: Floats, top: int, left: int, lattice: Doubles, how: int, amplitude: float
) -> None:
    """Add an octave to `state`, whose first sample is at row `top` and column `left`."""
    per_x, offset_x, period_x, key_x = lattice[0], lattice[1], lattice[2], uint32(lattice[3])
    per_y, offset_y, period_y, key_y = lattice[4], lattice[5], lattice[6], uint32(lattice[7])
    _, rows, columns = state.shape
    first = np.floor(left * per_x + offset_x) - 1
    vertices = int((left + columns) * per_x + offset_x - first) + 3
    gx, gy = np.empty(vertices, np.float32), np.empty(vertices, np.float32)
    # For even lattice rows and for odd: each column's vertex, and how far past it the column lies.
    cell, part = np.empty((2, columns), np.uint32), np.empty((2, columns), np.float32)
    for odd in range(2):
        for at in range(columns):
            u = (left + at) * per_x + offset_x - 0.5 * odd
            cell[odd, at], part[odd, at] = int32(np.floor(u) - first), u - np.floor(u)
    sums, octave = np.empty((2, 4, columns), np.float32), np.empty((3, columns), np.float32)
    summed = int(np.floor(top * per_y + offset_y)) - 1
    for row in range(rows):
        v = (top + row) * per_y + offset_y
        above = int(np.floor(v))
        for j in range(max(summed + 1, above), above + 2):
            summed, odd, wrapped = j, j & 1, _wrapped(float(j), period_y)
            for i in range(vertices):
                gx[i], gy[i] = _gradient(_wrapped(first + i, period_x), wrapped, key_x, key_y)
            a, b, c, d = sums[odd, 0], sums[odd, 1], sums[odd, 2], sums[odd, 3]
            # The look-ups have a loop of their own, so that the arithmetic vectorizes.
            for at in range(columns):
                before, after = cell[odd, at], cell[odd, at] + uint32(1)
                a[at], b[at], c[at], d[at] = gx[before], gy[before], gx[after], gy[after]
            for at in range(columns):
                a[at], b[at], c[at], d[at] = _along_row(part[odd, at], a[at], b[at], c[at], d[at])
        even_fade = _fade(float32(v - (above + (above & 1))))
        odd_fade = _fade(float32(v - (above + 1 - (above & 1))))
        if how == PLAIN:  # The same, without the derivatives.
            for at in range(columns):
                even = even_fade[0] * sums[0, 0, at] + even_fade[1] * sums[0, 1, at]
                rest = odd_fade[0] * sums[1, 0, at] + odd_fade[1] * sums[1, 1, at]
                state[0, row, at] += float32(amplitude) * (even + rest)
            continue
        for at in range(columns):
            p = _off_row(even_fade, sums[0, 0, at], sums[0, 1, at], sums[0, 2, at], sums[0, 3, at])
            q = _off_row(odd_fade, sums[1, 0, at], sums[1, 1, at], sums[1, 2, at], sums[1, 3, at])
            octave[0, at], octave[1, at], octave[2, at] = p[0] + q[0], p[1] + q[1], p[2] + q[2]
        _join(state, row, octave, how, float32(amplitude))


@inline
def _rows_about(v: float) -> tuple[float, float]:
    """Return the even lattice row and the odd one that `v` lies between."""
    above = np.floor(v)
    half = np.floor(above * 0.5)
    return (above - half) * 2, half * 2 + 1


@inline
def _hash_ends(ends: Floats, x: Doubles, y: Doubles, lattice: Doubles, odd: int) -> None:
    """Fill in the gradients of the vertices before and after each point, in its even or odd row."""
    per_x, offset_x, period_x, key_x = lattice[0], lattice[1], lattice[2], uint32(lattice[3])
    per_y, offset_y, period_y, key_y = lattice[4], lattice[5], lattice[6], uint32(lattice[7])
    for at in range(len(x)):
        rows = _rows_about(y[at] * per_y + offset_y)
        i = np.floor(x[at] * per_x + offset_x - 0.5 * odd)
        j = _wrapped(rows[1] if odd else rows[0], period_y)
        ends[0, at], ends[1, at] = _gradient(_wrapped(i, period_x), j, key_x, key_y)
        ends[2, at], ends[3, at] = _gradient(_wrapped(i + 1, period_x), j, key_x, key_y)


@inline
def _tabulate_ends(table: Floats, top: float, left: float, lattice: Doubles) -> None:
    """The same for both rows, and for every half step between two rows, from `top` and `left`."""
    period_x, key_x, period_y, key_y = (
        lattice[2],
        uint32(lattice[3]),
        lattice[6],
        uint32(lattice[7]),
    )
    tall, halves, _ = table.shape
    gradients = np.empty(halves + 4, np.float32)
    for j in range(tall + 1):
        odd, wrapped = int(top + j) & 1, _wrapped(top + j, period_y)
        for i in range(halves // 2 + 2):
            column = _wrapped(left - 1 + i, period_x)
            gradients[2 * i], gradients[2 * i + 1] = _gradient(column, wrapped, key_x, key_y)
        for band in range(max(j - 1, 0), min(j + 1, tall)):
            for half in range(halves):
                to = (band * halves + half) * 8 + 4 * odd
                copy_items(table, to, gradients, (half + 2 - odd) & ~1, 4)


@inline
def _from_row(where: Floats, ends: Floats, odd: int, at: int) -> tuple[Any, Any, Any]:
    x0, y0 = ends[4 * odd, at], ends[4 * odd + 1, at]
    x1, y1 = ends[4 * odd + 2, at], ends[4 * odd + 3, at]
    a, b, c, d = _along_row(where[2 * odd, at], x0, y0, x1, y1)
    return _off_row(_fade(where[2 * odd + 1, at]), a, b, c, d)


@kernel
def add_at_points(
    state: Floats,
    x: Doubles,
    y: Doubles,
    box: Doubles,
    lattice: Doubles,
    how: int,
    amplitude: float,
) -> None:
    """Add the same octave at any points: `x` and `y`, in samples, are shaped like a plane.

    `box` has the least and the greatest x, then y. Unless the points are sparse in it, the
    gradients of its vertices are hashed once and looked up.
    """
    per_x, offset_x, per_y, offset_y = lattice[0], lattice[1], lattice[4], lattice[5]
    _, rows, columns = state.shape
    left, top = np.floor(box[0] * per_x + offset_x), np.floor(box[2] * per_y + offset_y)
    halves = 2 * (np.floor(box[1] * per_x + offset_x) + 1 - left)
    tall = np.floor(box[3] * per_y + offset_y) + 1 - top
    is_dense = 2 * halves * tall <= rows * columns
    table = np.empty((int(tall), int(halves), 8) if is_dense else (0, 0, 8), np.float32)
    _tabulate_ends(table, top, left, lattice)
    cell, where = np.zeros(min(_LANES, columns), np.uint32), np.empty((4, _LANES), np.float32)
    ends, octave = np.empty((8, _LANES), np.float32), np.empty((3, columns), np.float32)
    first = top * halves + 2 * left - 1
    for row in range(rows):
        for start in range(0, columns, _LANES):
            count = min(_LANES, columns - start)
            for at in range(count):
                column = np.uint64(start + at)
                u, v = x[row, column] * per_x + offset_x, y[row, column] * per_y + offset_y
                even, odd = _rows_about(v)
                i, k = np.floor(u), np.floor(u - 0.5)
                where[0, at], where[1, at] = u - i, v - even
                where[2, at], where[3, at] = u - 0.5 - k, v - odd
                cell[at] = int32(np.floor(v) * halves + (i + k - first)) * 8
            if is_dense:
                gather_cached_columns(ends, table, 1, cell, 8)
            else:
                xs, ys = x[row, start : start + count], y[row, start : start + count]
                for side in range(2):
                    _hash_ends(ends[4 * side :], xs, ys, lattice, side)
            if how == GULLY:  # In one loop, the division costs nothing beside the products.
                for at in range(count):
                    p, q = _from_row(where, ends, 0, at), _from_row(where, ends, 1, at)
                    column = np.uint64(start + at)
                    _cut_gully(state, row, column, p[1] + q[1], p[2] + q[2], float32(amplitude))
                continue
            for at in range(count):
                p, q = _from_row(where, ends, 0, at), _from_row(where, ends, 1, at)
                for part in range(3):
                    octave[part, np.uint64(start + at)] = p[part] + q[part]
        if how != GULLY:
            _join(state, row, octave, how, float32(amplitude))


@kernel
def displace(out: Doubles, dx: Floats, dy: Floats, top: int, left: int, reach: float) -> None:
    """Fill `out` with the x and the y of a window's samples, moved by `reach` times a noise."""
    for row in range(dx.shape[0]):
        for at in range(dx.shape[1]):
            out[0, row, at] = np.float64(left + at) + float32(reach) * dx[row, at]
            out[1, row, at] = np.float64(top + row) + float32(reach) * dy[row, at]


@kernel
def level_numbers(
    out: Doubles, raw: Floats, low: float, high: float, curve: Doubles, last: float
) -> None:
    """Map low..high through the evenly spaced table `curve`, and round down to 0..`last`."""
    spans = curve.size - 2  # The last entry repeats, for a value at the very top.
    scale = spans / (high - low)
    span, ends = np.zeros(_LANES, np.uint32), np.empty((2, _LANES))
    for start in range(0, raw.size, _LANES):
        some, found = raw[start : start + _LANES], out[start : start + _LANES]
        for at in range(len(some)):
            found[at] = min(max((some[at] - low) * scale, 0.0), spans)
            span[at] = int32(found[at])
        gather_cached_columns(ends, curve, 1, span, 2)
        for at in range(len(some)):
            level = ends[0, at] + (found[at] - int32(span[at])) * (ends[1, at] - ends[0, at])
            found[at] = min(np.floor(level), last)
