"""Choose which neighbouring splats to merge, among up to 65,536 at a time.

Each round lines the splats up along a Z curve, prices merging each with the few that follow it,
and makes the cheapest merges. The curve is turned and shifted between rounds, so neighbours that
one round parts meet in the next. Candidates lie side by side in memory, so the pricing vectorizes;
that makes it far faster than a search for nearest neighbours.

The price of a merge is the pair's weight, times how much it swells their outline plus how much it
blurs their colours. The constants were chosen by the PSNR of pictures of real captures.
"""

import math
from functools import cache

import numpy as np
from numpy.typing import NDArray

from splatflow.core.intrinsics import copy_items, gather_columns
from splatflow.core.jit import inline, kernel
from splatflow.formats.splat_values import Block
from splatflow.splats.edits.motion import matrix_of
from splatflow.splats.levels.exponential import exp
from splatflow.splats.levels.moments import LOG_SIZE, OPACITY, Table

Traits = NDArray[np.float32]

# The columns of a table of traits, whose rows are one cache line each.
_WEIGHT, _X, _Y, _Z, _XX, _YY, _ZZ, _XY, _XZ, _YZ, _R, _G, _B, _WIDTH = range(14)
_COLUMNS = 16

_REACH = 12
_TILE = 256
_STRIDE = _TILE + 16
_MERGED_PER_ROUND = 0.22

_COLOUR_PRICE = np.float32(3.0)
_CONTRAST_WEIGHT = 3.5
_CONTRAST_ROWS = 32
# Sizes are judged against those of the splats around. A distant backdrop has huge splats, which
# are no larger on screen, and by world size they would starve the subject.
_SIZE_ROWS = 1024
_WORLD_SIZE_POWER = 0.35
_BLUR = 0.005
# In units of the window's typical splat. Fourth powers of this must fit float32.
_FARTHEST = 1e8


def choose_groups(
    block: Block, shapes: Table, count: int, importance: Table | None = None
) -> NDArray[np.int32]:
    """Return a group from 0 to `count` - 1 for each of up to 65,536 valid splats.

    The rows must be in a spatial order. Groups are numbered by their first row, so they keep it.
    `importance`, around 1, multiplies each splat's weight.
    """
    rows = len(shapes)
    leader = np.arange(rows, dtype=np.int32)
    if rows == count:
        return leader
    traits, cells = _traits(block, shapes)
    if importance is not None:
        traits[:, _WEIGHT] *= importance
    spare = np.empty_like(traits)
    alive, spare_alive = leader.copy(), leader.copy()
    keys = np.empty(rows, np.int64)  # The row is in the low 16 bits, so no two are equal.
    partner, ranks = np.empty(rows, np.int32), np.empty(rows, np.uint32)
    turn = 0
    while rows > count:
        _curve_keys(traits[:rows], _frame(turn), 1 / cells[turn % 2], keys)
        keys[:rows].sort()
        _line_up(keys[:rows], traits, alive, spare, spare_alive)
        _price(spare[:rows], partner, ranks)
        ranks[:rows].sort()
        wanted = min(rows - count, math.ceil(rows * _MERGED_PER_ROUND))
        rows = _merge(ranks[:rows], partner, wanted, spare, spare_alive, leader, traits, alive)
        turn += 1
    _number_groups(leader)
    return leader


def _traits(block: Block, shapes: Table) -> tuple[Traits, tuple[float, float]]:
    """Return the table of traits, and the cells of a grid that spans it and of a fine one."""
    sample = slice(None, None, max(1, len(shapes) // 256))
    position = block["position"]
    centre = _median(position[sample].astype(np.float64))
    steps = np.abs(position[1:][sample].astype(np.float64) - position[:-1][sample]).max(axis=1)
    step = float(_median(steps))
    unit = max(math.exp(_median(shapes[sample, LOG_SIZE])), step / 1000)
    traits = np.empty((len(shapes), _COLUMNS), np.float32)
    running = np.zeros((len(shapes) + 1, 5))
    reach = _fill_traits(position, block["sh_dc"], shapes, centre, unit, running, traits)
    # 16 bits per axis cannot both span far floaters and resolve the bulk, so rounds take turns.
    # The fine grid wraps around, and ties on the wide one keep the order of the round before.
    wide = max(reach, 1.0) / (1 << 14)
    return traits, (wide, min(wide, max(step / unit, 1e-3) / 16))


def _median(sample: Table) -> Table:
    """numpy's own takes ten times as long for so few, and holds Python's lock meanwhile."""
    ranked = np.sort(sample, axis=0)
    return np.asarray((ranked[(len(ranked) - 1) // 2] + ranked[len(ranked) // 2]) / 2)


@cache
def _frame(turn: int) -> Table:
    """Return this round's rotation, and its shift in cells, as a 3 x 4 matrix."""
    draws = np.array([(turn + 1) * math.sqrt(p) % 1 - 0.5 for p in (2, 3, 5, 7, 11, 13, 17)])
    return np.column_stack([matrix_of(draws[:4]), draws[4:] * (1 << 16)])


@kernel
def _fill_traits(
    position: NDArray[np.float32],
    sh_dc: NDArray[np.float32],
    shapes: Table,
    centre: Table,
    unit: float,
    running: Table,
    traits: Traits,
) -> float:
    """Fill `traits`, and return the largest coordinate. `running` takes cumulative sums."""
    rows, reach, log_unit, per_unit = len(traits), 0.0, math.log(unit), 1 / unit
    for row in range(rows):
        opacity = shapes[row, OPACITY] + 1e-3
        for axis in range(3):
            offset = (position[row, axis] - centre[axis]) * per_unit
            offset = min(max(offset, -_FARTHEST), _FARTHEST)
            reach = max(reach, abs(offset))
            traits[row, _X + axis] = offset
            colour = min(max(0.5 + 0.28209479177387814 * sh_dc[row, axis], -0.5), 1.5)
            traits[row, _R + axis] = colour
            running[row + 1, axis] = running[row, axis] + opacity * colour
        running[row + 1, 3] = running[row, 3] + opacity
        log_size = min(max(shapes[row, LOG_SIZE] - log_unit, -7.0), 14.0)
        running[row + 1, 4] = running[row, 4] + log_size

    arounds, by_size = np.empty(rows), np.empty(rows)
    for row in range(rows):
        low, high = max(row - _SIZE_ROWS, 0), min(row + _SIZE_ROWS + 1, rows)
        arounds[row] = (running[high, 4] - running[low, 4]) / (high - low)
    for row in range(rows):
        arounds[row], by_size[row] = exp(arounds[row]), exp((_WORLD_SIZE_POWER - 1) * arounds[row])

    for row in range(rows):
        around = arounds[row]
        trace = shapes[row, 0] + shapes[row, 1] + shapes[row, 2]
        scale = min(1 / unit**2, _FARTHEST**2 / trace)
        blur = _BLUR * (around * around + scale * trace)
        for column in range(6):
            traits[row, _XX + column] = scale * shapes[row, column] + (blur if column < 3 else 0.0)
        t = traits[row]
        t[_WIDTH] = _width(t[_XX], t[_YY], t[_ZZ], t[_XY], t[_XZ], t[_YZ])

        low, high = max(row - _CONTRAST_ROWS, 0), min(row + _CONTRAST_ROWS + 1, rows)
        each, contrast = 1 / (running[high, 3] - running[low, 3]), 0.0
        for axis in range(3):
            contrast += (t[_R + axis] - (running[high, axis] - running[low, axis]) * each) ** 2
        t[_WEIGHT] = (
            math.sqrt(shapes[row, OPACITY] + 1e-6)
            * t[_WIDTH]
            * by_size[row]
            * (1 + _CONTRAST_WEIGHT * contrast)
        )
    return reach


@inline
def _width(xx: float, yy: float, zz: float, xy: float, xz: float, yz: float) -> float:
    """Return the square root of a covariance's typical projected area."""
    minors = xx * yy + (xx + yy) * zz - (xy * xy + xz * xz + yz * yz)
    # Rounding can leave a long needle with no area.
    least = float(np.float32(1e-5) * (xx + yy + zz) * (xx + yy + zz))
    return math.sqrt(math.sqrt(max(minors, least)))


@inline
def _spread(cell: int) -> int:
    bits = cell & 0xFFFF
    bits = (bits | bits << 16) & 0x0000FF0000FF
    bits = (bits | bits << 8) & 0x00F00F00F00F
    bits = (bits | bits << 4) & 0x0C30C30C30C3
    return (bits | bits << 2) & 0x249249249249


@kernel
def _curve_keys(traits: Traits, frame: Table, per_unit: float, keys: NDArray[np.int64]) -> None:
    for row in range(len(traits)):
        x, y, z, key = traits[row, _X], traits[row, _Y], traits[row, _Z], 0
        for axis in range(3):
            along = frame[axis, 0] * x + frame[axis, 1] * y + frame[axis, 2] * z
            key = key << 1 | _spread(math.floor(along * per_unit + frame[axis, 3]))
        keys[row] = key << 16 | row


@kernel
def _line_up(
    keys: NDArray[np.int64],
    traits: Traits,
    alive: NDArray[np.int32],
    lined: Traits,
    lined_alive: NDArray[np.int32],
) -> None:
    for place in range(len(keys)):
        row = keys[place] & 0xFFFF
        lined_alive[place] = alive[row]
        copy_items(lined, place * _COLUMNS, traits, row * _COLUMNS, _COLUMNS)


@inline
def _pair_price(tile: Traits, a: int, b: int) -> float:
    weight = tile[a] + tile[b]
    u = tile[a] / weight
    v = tile[b] / weight
    uv = u * v
    x = tile[_X * _STRIDE + a] - tile[_X * _STRIDE + b]
    y = tile[_Y * _STRIDE + a] - tile[_Y * _STRIDE + b]
    z = tile[_Z * _STRIDE + a] - tile[_Z * _STRIDE + b]
    width = _width(
        u * tile[_XX * _STRIDE + a] + v * tile[_XX * _STRIDE + b] + uv * x * x,
        u * tile[_YY * _STRIDE + a] + v * tile[_YY * _STRIDE + b] + uv * y * y,
        u * tile[_ZZ * _STRIDE + a] + v * tile[_ZZ * _STRIDE + b] + uv * z * z,
        u * tile[_XY * _STRIDE + a] + v * tile[_XY * _STRIDE + b] + uv * x * y,
        u * tile[_XZ * _STRIDE + a] + v * tile[_XZ * _STRIDE + b] + uv * x * z,
        u * tile[_YZ * _STRIDE + a] + v * tile[_YZ * _STRIDE + b] + uv * y * z,
    )
    before = u * tile[_WIDTH * _STRIDE + a] + v * tile[_WIDTH * _STRIDE + b]
    red = tile[_R * _STRIDE + a] - tile[_R * _STRIDE + b]
    green = tile[_G * _STRIDE + a] - tile[_G * _STRIDE + b]
    blue = tile[_B * _STRIDE + a] - tile[_B * _STRIDE + b]
    blurring = uv * (red * red + green * green + blue * blue)
    return float(weight * (abs(width - before) / before + _COLOUR_PRICE * blurring))


@kernel
def _price(traits: Traits, partner: NDArray[np.int32], keys: NDArray[np.uint32]) -> None:
    """Find each row's cheapest partner, and a key that sorts the rows by that price."""
    rows = len(traits)
    # A tile holds columns at offsets known when compiling, or the loops would not vectorize.
    columns, places = np.empty((_COLUMNS, _STRIDE), np.float32), np.arange(_STRIDE)
    tile = columns.reshape(-1)
    price = np.empty(_STRIDE, np.float32)
    best = np.full(rows, np.inf, np.float32)
    for start in range(0, rows, _TILE):
        held = min(rows - start, _TILE + _REACH)
        gather_columns(columns, traits[start:], _COLUMNS, places[:held], _COLUMNS)
        for gap in range(1, _REACH + 1):
            pairs = min(held - gap, _TILE)
            for place in range(pairs):
                price[place] = _pair_price(tile, place, place + gap)
            for side in range(2):
                first, step = start + side * gap, np.int32(gap - 2 * side * gap)
                cheapest, steps = best[first:], partner[first:]
                for place in range(pairs):
                    # Read once: a choice between two reads is compiled to a slow gather.
                    offered, least, so_far = price[place], cheapest[place], steps[place]
                    steps[place] = step if offered < least else so_far
                    cheapest[place] = offered if offered < least else least
    for row in range(rows):
        partner[row] += row
        # Floats that are not negative sort as their bits do. The leading 16 tell them to 0.4%.
        keys[row] = np.float32(best[row]).view(np.int32) >> 15 << 16 | row


@kernel
def _merge(
    keys: NDArray[np.uint32],
    partner: NDArray[np.int32],
    wanted: int,
    traits: Traits,
    alive: NDArray[np.int32],
    leader: NDArray[np.int32],
    left: Traits,
    left_alive: NDArray[np.int32],
) -> int:
    """Make up to `wanted` of the cheapest merges, copy what remains to `left`, and count it."""
    # The dearest third waits for a round that offers it better partners.
    for rank in range(2 * len(keys) // 3):
        row = keys[rank] & 0xFFFF
        other = partner[row]
        if other < 0 or partner[other] < 0:
            continue
        partner[row] = partner[other] = -1
        a, b = traits[row], traits[other]
        weight = a[_WEIGHT] + b[_WEIGHT]
        u, v = a[_WEIGHT] / weight, b[_WEIGHT] / weight
        x, y, z = a[_X] - b[_X], a[_Y] - b[_Y], a[_Z] - b[_Z]
        for column in range(_X, _WIDTH):
            a[column] += v * (b[column] - a[column])
        a[_XX] += u * v * x * x
        a[_YY] += u * v * y * y
        a[_ZZ] += u * v * z * z
        a[_XY] += u * v * x * y
        a[_XZ] += u * v * x * z
        a[_YZ] += u * v * y * z
        a[_WEIGHT], a[_WIDTH] = weight, _width(a[_XX], a[_YY], a[_ZZ], a[_XY], a[_XZ], a[_YZ])
        earlier, later = min(alive[row], alive[other]), max(alive[row], alive[other])
        leader[later], alive[row], alive[other] = earlier, earlier, -1
        wanted -= 1
        if wanted == 0:
            break
    kept = 0
    for row in range(len(keys)):
        copy_items(left, kept * _COLUMNS, traits, row * _COLUMNS, _COLUMNS)
        left_alive[kept] = alive[row]
        kept += alive[row] >= 0
    return kept


@kernel
def _number_groups(leader: NDArray[np.int32]) -> None:
    """Turn each row's link to an earlier row of its group into the group's number."""
    groups = 0
    for row in range(len(leader)):
        if leader[row] == row:
            leader[row] = groups
            groups += 1
        else:
            leader[row] = leader[leader[row]]
