"""Choose which neighbouring splats to merge, among up to 65,536 at a time.

Each round lines the splats up along a Z curve, prices merging each with the few that follow it,
and makes the cheapest merges. The curve is turned and shifted between rounds, so neighbours that
one round parts meet in the next. That is far faster than a search for nearest neighbours.

No loop over splats has a branch that depends on them, which a processor would often guess wrong.
"""

from functools import cache

import numpy as np

from splatflow.core.jit import inline, kernel
from splatflow.core.lanes import LANES, aligned, floor, load, load_columns, spread, store
from splatflow.core.sizes import ceil_div
from splatflow.formats.splat_values import Array
from splatflow.splats.edits.motion import matrix_of
from splatflow.splats.levels.pricing import REACH, empty_tile, find_partners
from splatflow.splats.levels.shapes import POSITION, blended
from splatflow.splats.levels.traits import WEIGHT, traits_of

# The dearer splats wait for a round that offers them better partners.
_CHEAPER_SHARE = 0.6
_MOST_MERGED_PER_ROUND = 0.25
# A pair weighs more than its parts by this share of their lesser weight, which evens out groups.
_ADDED_WEIGHT = np.float32(0.15)
_CELLS_PER_STEP = 8
_FRAMES = 64
# Prices are ranked over 64 octaves from 2^-24, by their bits.
_LEAST_PRICE, _PRICE_BITS = (127 - 24) << 23, 29


def choose_groups(shapes: Array, count: int, importance: Array | None = None) -> Array:
    """Return a group from 0 to `count` - 1 for each of up to 65,536 valid splats.

    The rows must be in a spatial order. Groups are numbered by their first row, so they keep it.
    `importance`, around 1, multiplies each splat's weight.
    """
    rows = len(shapes)
    leader, order = np.arange(rows, dtype=np.uint32), np.arange(rows + 1, dtype=np.uint32)
    if rows == count:
        return leader
    traits, step, farthest = traits_of(shapes)
    if importance is not None:
        traits[:rows, WEIGHT] *= importance
    # So few bits per axis cannot both span far floaters and resolve the bulk, so rounds take turns.
    # The fine grid wraps around, and ties on the wide one keep the order of the round before.
    cells, wide = 1 << min(max(rows.bit_length() - 2, 9), 13), 3 * farthest
    grids = 1 / wide, 1 / min(wide, step * cells / _CELLS_PER_STEP)
    sorting = np.empty(rows, np.int64), np.empty(rows, np.int64), np.empty(cells, np.uint32)
    floats, is_taken = aligned(3, ceil_div(rows, LANES) * LANES, zeroed=False), np.empty(rows, "u1")
    _pair_up(
        traits,
        count,
        leader,
        order,
        _frames(),
        *grids,
        *sorting,
        floats,
        is_taken,
        REACH,
        empty_tile(),
    )
    return leader


@cache
def _frames() -> Array:
    """Return a rotation and a shift for each round, as 3 x 4 matrices."""
    draws = np.outer(np.arange(1, _FRAMES + 1), np.sqrt([2, 3, 5, 7, 11, 13, 17])) % 1 - 0.5
    return np.ascontiguousarray(np.dstack([matrix_of(draws[:, :4]), draws[:, 4:]]), np.float32)


@kernel
def _pair_up(
    traits: Array,
    count: int,
    leader: Array,
    order: Array,
    frames: Array,
    per_wide: float,
    per_fine: float,
    items: Array,
    spare: Array,
    counts: Array,
    floats: Array,
    is_taken: Array,
    reach: int,
    tile: Array,
) -> None:
    """`order` lists the rows that are left. `leader` links each row to an earlier of its group."""
    rows, turn, digit = len(leader), 0, 1
    while 1 << digit < len(counts):
        digit += 1
    while rows > count:
        if turn:
            frame, per_grid = frames[turn % _FRAMES], per_fine if turn % 2 else per_wide
            _curve_keys(traits, order, rows, frame, per_grid, len(counts), floats, items)
            for shift in range(16, 16 + 3 * digit, digit):
                _sort_by_digit(items, spare, rows, shift, counts)
                items, spare = spare, items
            for at in range(rows):
                order[at] = items[at] & 0xFFFF
        order[rows] = len(leader)
        find_partners(traits, order, rows, reach, tile, floats)
        for at in range(rows):
            price = int(np.float32(floats[0, at]).view(np.int32)) - _LEAST_PRICE
            rank = min(max(price, 0), (1 << _PRICE_BITS) - 1)
            items[at] = rank << 32 | abs(at + np.int32(floats[1, at])) << 16 | at
            is_taken[at] = 0
        _sort_by_digit(items, spare, rows, 32 + _PRICE_BITS - digit, counts)
        wanted = min(rows - count, int(rows * _MOST_MERGED_PER_ROUND) + 1)
        pairs = _take_free(spare, int(rows * _CHEAPER_SHARE), wanted, is_taken)
        _merge(spare, pairs, traits, order, rows, leader)
        rows, turn = rows - pairs, turn + 1

    groups = 0
    for at in range(len(leader)):
        row, leader[at] = leader[at], groups
        leader[at], groups = leader[row], groups + (row == at)


@inline
def _curve_keys(
    traits: Array,
    order: Array,
    rows: int,
    frame: Array,
    per_grid: float,
    cells: int,
    floats: Array,
    keys: Array,
) -> None:
    """Each key ends in its row, in 16 bits."""
    for batch in range((rows + LANES - 1) // LANES):
        own = load_columns(traits, LANES, order, batch * LANES, rows - 1)
        x, y, z = own[POSITION], own[POSITION + 1], own[POSITION + 2]
        for axis in range(3):
            along = frame[axis, 0] * x + frame[axis, 1] * y + frame[axis, 2] * z
            along = along * per_grid + frame[axis, 3]
            store(floats, axis * (floats.shape[1] // LANES) + batch, (along - floor(along)) * cells)
    for at in range(rows):
        key = np.int64(0)
        for axis in range(3):
            bits = np.int64(np.int32(floats[axis, at])) & 0xFFFF
            bits = (bits | bits << 16) & 0x0000FF0000FF
            bits = (bits | bits << 8) & 0x00F00F00F00F
            bits = (bits | bits << 4) & 0x0C30C30C30C3
            key = key << 1 | (bits | bits << 2) & 0x249249249249
        keys[at] = key << 16 | order[at]


@inline
def _sort_by_digit(items: Array, into: Array, rows: int, shift: int, counts: Array) -> None:
    """Make one pass of a radix sort. Ties keep their order."""
    mask, total = np.uint64(len(counts) - 1), 0
    for digit in range(len(counts)):
        counts[digit] = 0
    for at in range(rows):
        counts[np.uint64(items[at] >> shift) & mask] += 1
    for digit in range(len(counts)):
        total, counts[digit] = total + counts[digit], total
    for at in range(rows):
        item = items[at]
        own = np.uint64(item >> shift) & mask
        place = counts[own]
        counts[own], into[place] = place + 1, item


@inline
def _take_free(pairs: Array, offered: int, wanted: int, is_taken: Array) -> int:
    """Move to the front, and count, the pairs of places that share none with an earlier one."""
    taken = 0
    for at in range(offered):
        pair = pairs[at]
        a, b = pair & 0xFFFF, pair >> 16 & 0xFFFF
        is_free = (is_taken[a] | is_taken[b]) ^ 1
        is_taken[a], is_taken[b] = is_taken[a] | is_free, is_taken[b] | is_free
        pairs[np.uint64(taken)] = pair
        taken += int(np.int64(is_free))
        if taken == wanted:
            break
    return taken


@inline
def _merge(pairs: Array, count: int, traits: Array, order: Array, rows: int, leader: Array) -> None:
    """Merge each pair of places into its earlier row, and close the gaps in `order`."""
    gone, kept = len(leader), np.uint64(0)
    for at in range(count):
        a, b = pairs[at] & 0xFFFF, pairs[at] >> 16 & 0xFFFF
        earlier, later = min(order[a], order[b]), max(order[a], order[b])
        first, second = traits[earlier, WEIGHT], traits[later, WEIGHT]
        u, v = first / (first + second), second / (first + second)
        joint = blended(load(traits, earlier), load(traits, later), spread(u), spread(v))
        store(traits, earlier, joint)
        traits[earlier, WEIGHT] = first + second + _ADDED_WEIGHT * u * second
        leader[later], order[a], order[b] = earlier, earlier, gone
    for at in range(rows):
        row = order[kept] = order[at]
        kept += np.uint64(row != gone)
