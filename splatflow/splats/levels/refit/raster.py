"""Blend footprints into a picture, and carry its error back to each footprint.

A tile is 8 by 8 patches, a bit of a word for each, and a patch's 4 by 4 samples are the lanes. A
tile is blended, scored and differentiated while it is in cache. The backward pass also goes from
the front, since the final colour tells what lies behind each splat. Every sum has one fixed order.
"""

from typing import Any

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from splatflow.core.intrinsics import prefetch
from splatflow.core.jit import inline, kernel
from splatflow.core.lanes import (
    LANES,
    Lanes,
    bits,
    evens,
    least,
    least_positive,
    load,
    most,
    odds,
    ones,
    spread,
    store,
    where,
)
from splatflow.formats.splat_values import Array
from splatflow.splats.levels.refit.viewing import TILE

PATCHES, PLANES = 64, 4
"""A picture holds bytes, as (tile, patch, plane, lane): three colours and the transmittance."""
MOST_ROWS = 1 << 20

# A footprint is a row of sixteen floats. A sample (dx, dy) from its centre lies at
# u = UX dx + UY dy and v = VY dy, and is inside if u² + v² < 1. The last four bound its tiles.
X, Y, UX, UY, VY, PEAK, RED, GREEN, BLUE, DEPTH, LEFT, RIGHT, TOP, BOTTOM = range(14)
# So is its gradient: the sums of the loss's slope by 1 - u² - v², times u, v, uu, uv and vv; then
# its slopes by the log of the peak, and by each colour. `BLAME` puts its share of the
# squared error in place of the slope by red.
BY_U, BY_V, BY_UU, BY_UV, BY_VV, BY_PEAK, BY_COLOUR = range(7)

RECORD, SCORE, BLAME, DIFFERENTIATE = range(4)
"""Keep the picture; or find its error, and then each splat's part in that, or the gradients."""

FAINTEST = 1 / 255
_OPAQUE, _MOST_ALPHA = 1 / 512, 0.998
# The error is its mean over backgrounds of this mean and variance: any colour may lie behind.
_GREY, _GREY_VARIANCE = 0.5, 0.12
# A patch of the canvas: colours, transmittance, and the ceilings that `render/blend.py` explains.
# The backward pass has the slope by each colour, transmittance, and what is still to come.
_CLEAR, _CEILING, _BEHIND, _LAYERS = 3, 4, 4, 7
_DIGIT, _AHEAD, _BATCH, _LISTED = 11, 6, 32, 6
# After the patches come a batch's footprints, and the list of their patches.
_BATCH_VALUES = PATCHES * _LAYERS * LANES
_STEPS = _BATCH_VALUES + _BATCH * LANES
CANVAS_FLOATS = _STEPS + _BATCH * PATCHES + _LISTED

_LANE_X, _LANE_Y = ((at - 1.5).astype(np.float32) for at in np.divmod(np.arange(LANES), 4)[::-1])
_PATCH_X, _PATCH_Y = (
    (4 * at + 2).astype(np.float32) for at in np.divmod(np.arange(PATCHES), 8)[::-1]
)
_SAMPLE_X, _SAMPLE_Y = _PATCH_X[:, None] + _LANE_X, _PATCH_Y[:, None] + _LANE_Y
PEAK_SCALE = 1 / (1.6487**8 - 1)


@inline
def _alpha(u: Lanes, v: Lanes, peak: Lanes) -> Lanes:
    """The engine's falloff: exp(4 (1 - u² - v²)) - 1, within 0.1% of its peak."""
    inside = most(1 - u * u - v * v, 0)
    power = (inside * 0.0252 + 0.1235) * (inside * inside) + (inside * 0.5 + 1)
    power *= power
    power *= power
    return least((power * power - 1) * peak, _MOST_ALPHA)


@inline
def _placed(footprints: Array, at: Any, left: Any, top: Any) -> tuple[Any, Any, Any, Any, Any]:
    """Return UX, UY and VY, and u and v at the tile's corner."""
    ux, uy, vy = (
        footprints[np.uint64(at + UX)],
        footprints[np.uint64(at + UY)],
        footprints[np.uint64(at + VY)],
    )
    x, y = left - footprints[np.uint64(at + X)], top - footprints[np.uint64(at + Y)]
    return ux, uy, vy, ux * x + uy * y, vy * y


@inline
def _patches(ux: Any, uy: Any, vy: Any, u0: Any, v0: Any) -> Any:
    """Return a bit for each patch of the tile in which the footprint may show."""
    found, slack_u, slack_v = np.uint64(0), spread(ux + abs(uy)) * 1.5, spread(vy) * 1.5
    for part in range(PATCHES // LANES):
        x, y = load(_PATCH_X, part), load(_PATCH_Y, part)
        u, v = most(abs(x * ux + y * uy + u0) - slack_u, 0), most(abs(y * vy + v0) - slack_v, 0)
        found |= bits(u * u + v * v < 0.95) << np.uint64(LANES * part)
    return found


@inline
def _paint(footprints: Array, at: Any) -> tuple[Lanes, Lanes, Lanes, Lanes]:
    return (
        spread(footprints[np.uint64(at + PEAK)]),
        spread(footprints[np.uint64(at + RED)]),
        spread(footprints[np.uint64(at + GREEN)]),
        spread(footprints[np.uint64(at + BLUE)]),
    )


@inline
def _halved(first: Lanes, second: Lanes) -> Lanes:
    """Add neighbouring lanes. Four rounds of this turn sixteen values into their sixteen sums."""
    return evens(first, second) + odds(first, second)


@inline
def _total(value: Lanes) -> Lanes:
    for _ in range(4):
        value = _halved(value, value)
    return value


@inline
def _forward(
    footprints: Array, rows: Array, left: Any, top: Any, canvas: Array, drawn: Array
) -> tuple[int, int]:
    """Blend a tile, and note the patches of each row. Return the rows used and patches drawn.

    Most footprints touch a few patches, and a loop over those would end at a misprediction. So
    the patches of a batch of rows are first put in one list.
    """
    for patch in range(PATCHES):
        for layer in range(_LAYERS):
            store(canvas, patch * _LAYERS + layer, layer >= _CLEAR)
    u, work, open_ = np.uint64, 0, ~np.uint64(0)
    steps, batch = canvas[_STEPS:].view(np.uint32), canvas[_BATCH_VALUES:]
    for first in range(0, len(rows), _BATCH):
        if not open_:
            return first, work
        count, is_bright = 0, False
        for j in range(min(_BATCH, len(rows) - first)):
            prefetch(footprints, np.int64(rows[u(min(first + j + _BATCH, len(rows) - 1))]) * LANES)
            row = np.int64(rows[u(first + j)])
            ux, uy, vy, u0, v0 = _placed(footprints, row * LANES, left, top)
            own = load(footprints, row)
            store(batch, j, own)
            batch[u(j * LANES + X)], batch[u(j * LANES + Y)] = u0, v0
            is_bright |= bits(own > 1) >> u(RED) & u(7) != 0
            drawn[u(first + j)] = todo = _patches(ux, uy, vy, u0, v0) & open_
            end = count + ones(todo)
            for more in range(count, max(end, count + 1), _LISTED):
                for k in range(_LISTED):
                    steps[u(more + k)] = u(j * LANES << 8) | trailing_zeros(todo)
                    todo &= todo - u(1)
            count = end
        for step in range(count):
            which, mine = u(steps[step]) & u(PATCHES - 1), u(steps[step]) >> u(8)
            x, y, at = load(_SAMPLE_X, which), load(_SAMPLE_Y, which), np.int64(which) * _LAYERS
            across = x * batch[mine + u(UX)] + y * batch[mine + u(UY)] + batch[mine + u(X)]
            down = y * batch[mine + u(VY)] + batch[mine + u(Y)]
            alpha = _alpha(across, down, spread(batch[mine + u(PEAK)]))
            clear = load(canvas, at + _CLEAR)
            weight = where((alpha > FAINTEST) & (clear > _OPAQUE), alpha * clear, 0)
            for k in range(3):
                colour = load(canvas, at + k)
                store(canvas, at + k, colour + weight * batch[mine + u(RED + k)])
                if is_bright:  # Otherwise the sum can only fall, and a later one will serve.
                    ceiling = least_positive(load(canvas, at + _CEILING + k), colour + clear)
                    store(canvas, at + _CEILING + k, ceiling)
            clear -= weight
            store(canvas, at + _CLEAR, clear)
            open_ &= ~(u(bits(clear > _OPAQUE) == 0) << which)
        work += count
    return len(rows), work


@inline
def _record(canvas: Array, picture: Array, tile: int) -> None:
    for patch in range(PATCHES):
        at, to = patch * _LAYERS, (tile * PATCHES + patch) * PLANES
        for k in range(3):
            colour = least(load(canvas, at + k), load(canvas, at + _CEILING + k))
            store(picture, to + k, least(colour, 1) * 255 + 0.5)
        store(picture, to + _CLEAR, load(canvas, at + _CLEAR) * 255 + 0.5)


@inline
def _score(canvas: Array, picture: Array, tile: int, blames: bool) -> Lanes:
    """Return the squared error, and leave in the canvas what the backward pass starts from."""
    loss = spread(0)
    for patch in range(PATCHES):
        at, to = patch * _LAYERS, (tile * PATCHES + patch) * PLANES
        clear = load(canvas, at + _CLEAR)
        leak = clear - load(picture, to + _CLEAR) * (1 / 255)
        square = leak * leak * (3 * _GREY_VARIANCE)
        behind = leak * (3 * _GREY_VARIANCE) * clear
        for k in range(3):
            colour = load(canvas, at + k)
            error = least(colour, load(canvas, at + _CEILING + k))
            error += leak * _GREY - load(picture, to + k) * (1 / 255)
            square += error * error
            behind += error * (colour + clear * _GREY)
            store(canvas, at + k, error)
        loss += square
        if blames:
            store(canvas, at, square / most(1 - clear, 0.1))
        store(canvas, at + _CLEAR, 1)
        store(canvas, at + _BEHIND, behind)
    return loss


@inline
def _backward(
    footprints: Array,
    rows: Array,
    left: Any,
    top: Any,
    canvas: Array,
    drawn: Array,
    fitted: int,
    sums: Array,
) -> None:
    """Add the gradients of half the squared error to `sums`, for the first `fitted` rows."""
    for entry in range(len(rows)):
        ahead = np.int64(rows[np.uint64(min(entry + _AHEAD, len(rows) - 1))])
        prefetch(sums, ahead * LANES)
        todo, row = drawn[entry], np.int64(rows[entry])
        if not todo:
            continue
        ux, uy, vy, u0, v0 = _placed(footprints, row * LANES, left, top)
        peak, red, green, blue = _paint(footprints, row * LANES)
        none = spread(0)
        by_u = by_v = by_uu = by_uv = by_vv = by_peak = by_red = by_green = by_blue = none
        while todo:
            patch = trailing_zeros(todo)
            todo &= todo - np.uint64(1)
            x, y, at = load(_SAMPLE_X, patch), load(_SAMPLE_Y, patch), np.int64(patch) * _LAYERS
            u, v = x * ux + y * uy + u0, y * vy + v0
            alpha, clear = _alpha(u, v, peak), load(canvas, at + _CLEAR)
            shows = (alpha > FAINTEST) & (clear > _OPAQUE)
            weight = where(shows, alpha * clear, 0)
            r, g, b = load(canvas, at), load(canvas, at + 1), load(canvas, at + 2)
            own = r * red + g * green + b * blue
            behind = load(canvas, at + _BEHIND) - weight * own
            store(canvas, at + _BEHIND, behind)
            store(canvas, at + _CLEAR, clear - weight)
            by_red, by_green = by_red + weight * r, by_green + weight * g
            by_blue += weight * b
            slope = where(shows & (alpha < _MOST_ALPHA), clear * own - behind / (1 - alpha), 0)
            by_peak += slope * alpha
            slope *= alpha + peak
            along_u, along_v = slope * u, slope * v
            by_u, by_v = by_u + along_u, by_v + along_v
            by_uu, by_uv, by_vv = by_uu + along_u * u, by_uv + along_u * v, by_vv + along_v * v
        if row < fitted:
            first = _halved(_halved(by_u, by_v), _halved(by_uu, by_uv))
            second = _halved(_halved(by_vv, by_peak), _halved(by_red, by_green))
            third = _halved(_halved(_halved(by_blue, none), none), none)
            store(sums, row, load(sums, row) + _halved(_halved(first, second), third))


@kernel
def draw(
    footprints: Array,
    items: Array,
    across: int,
    picture: Array,
    task: int,
    fitted: int,
    sums: Array,
    canvas: Array,
) -> tuple[float, int, int]:
    """Do a `task` for sorted `items`. Return the error, and the rows and patches that it drew.

    An item has its row in bits 20 to 39, and below that five bits each for its first and last
    column and row of tiles.
    """
    tiles = len(picture) // (TILE * TILE * PLANES)
    starts = np.zeros(tiles + 1, np.int64)
    for item in items:
        for down in range(item >> 10 & 31, (item >> 15 & 31) + 1):
            for tile in range(down * across + (item & 31), down * across + (item >> 5 & 31) + 1):
                starts[np.uint64(tile + 1)] += 1
    longest = 0
    for tile in range(tiles):
        longest = max(longest, starts[tile + 1])
        starts[tile + 1] += starts[tile]
    # A fog of wide splats is listed a few tiles at a time.
    listed, drawn = np.empty(4 * len(items), np.uint32), np.empty(longest, np.uint64)
    cursors, loss, used, work, first, end = np.empty(tiles, np.int64), spread(0), 0, 0, 0, 0
    for tile in range(tiles):
        if tile == end:
            first = tile
            while end < tiles and starts[end + 1] - starts[first] <= len(listed):
                cursors[end] = starts[end] - starts[first]
                end += 1
            for item in items:
                for down in range(item >> 10 & 31, (item >> 15 & 31) + 1):
                    low, high = down * across + (item & 31), down * across + (item >> 5 & 31)
                    for to in range(max(low, first), min(high + 1, end)):
                        listed[np.uint64(cursors[np.uint64(to)])] = item >> 20 & MOST_ROWS - 1
                        cursors[np.uint64(to)] += 1
        rows = listed[starts[tile] - starts[first] : starts[tile + 1] - starts[first]]
        left, top = np.float32(tile % across * TILE), np.float32(tile // across * TILE)
        count, patches = _forward(footprints, rows, left, top, canvas, drawn)
        used, work = used + count, work + patches
        if task == RECORD:
            _record(canvas, picture, tile)
        else:
            loss += _score(canvas, picture, tile, task == BLAME)
        if task >= BLAME:
            _backward(footprints, rows[:count], left, top, canvas, drawn, fitted, sums)
    store(canvas, 0, _total(loss))
    return float(canvas[0]), used, work


@kernel
def list_by_depth(footprints: Array, shown: Array, items: Array, spare: Array) -> int:
    """Fill `items` for the lanes that each group's bits in `shown` name. Return their number."""
    words, count, low, high = footprints.view(np.int32), 0, 1 << 31, 0
    for group in range(len(shown)):
        todo = np.uint64(shown[group])
        while todo:
            row = group * LANES + np.int64(trailing_zeros(todo))
            todo &= todo - np.uint64(1)
            item = row
            for side in range(BOTTOM, LEFT - 1, -1):
                item = item << 5 | np.int64(footprints[np.uint64(row * LANES + side)])
            depth = np.int64(words[np.uint64(row * LANES + DEPTH)])
            items[np.uint64(count)], spare[np.uint64(count)] = item, depth
            count, low, high = count + 1, min(low, int(depth)), max(high, int(depth))

    # Positive floats sort as their bits do. Two digits of those tell depths to a few millionths.
    shift, digit = 0, (1 << _DIGIT) - 1
    while high - low >> shift >= 1 << 2 * _DIGIT:
        shift += 1
    places = np.zeros((2, digit + 2), np.uint32)
    for at in range(count):
        key = spare[at] - low >> shift
        items[at] |= key << 40
        places[0, np.uint64((key & digit) + 1)] += 1
        places[1, np.uint64((key >> _DIGIT) + 1)] += 1
    for turn in range(2):
        for value in range(digit):
            places[turn, value + 1] += places[turn, value]
        for at in range(count):
            key = np.uint64(items[at] >> 40 + _DIGIT * turn & digit)
            spare[places[turn, key]] = items[at]
            places[turn, key] += 1
        items, spare = spare, items
    return count
