"""Find low furniture, which the viewer's walker would step onto as if it were a stair.

It is a small island that rises from one large floor by more than a stair does, and leads nowhere.
"""

import numpy as np

from splatflow.core.jit import kernel
from splatflow.formats.splat_values import Array
from splatflow.splats.collision.grid import VoxelGrid
from splatflow.splats.collision.reach import BASE, CELL, FLOOR

STAIR, UNCLIMBED = 0.22, 0.55
"""In metres: the highest riser, and a height that stops the walker."""
BYTES_PER_FLOOR = 120

_TALLEST = 1.3
# In square metres. Floor that only the furniture leads to is a gap behind it, or else a room.
_LEAST_FLOOR, _LARGEST_ISLAND, _LARGEST_GAP = 8.0, 12.0, 1.0


def mark_furniture(floors: Array, grid: VoxelGrid) -> None:
    """Set the BASE of each of these spaces that is on furniture to the floor around that."""
    height, area, stair = floors[:, FLOOR], grid.cell_size**2, round(STAIR / grid.size)
    one, other = _steps(floors, grid)
    rise, is_rim = abs(height[one] - height[other]), np.zeros(len(floors), bool)
    # Around a steep edge, a cushion or a fold would pass for a stair.
    is_steep = rise > stair
    for _ in range(2):
        is_rim[one[is_steep]] = is_rim[other[is_steep]] = True
        is_steep = is_rim[one] | is_rim[other]
    is_gentle = rise <= np.where(is_steep, stair // 3, stair)
    level = _groups(len(floors), one[is_gentle], other[is_gentle])
    is_floor = np.bincount(level)[level] * area >= _LEAST_FLOOR
    is_inland = ~is_floor[one] & ~is_floor[other]
    island = _groups(len(floors), one[is_inland], other[is_inland])

    is_shore = is_floor[one] != is_floor[other]
    shore, inland = (
        np.where(is_floor[one], *ends)[is_shore] for ends in ((one, other), (other, one))
    )
    base, first, last = (np.full(len(floors), at, np.int32) for at in (-(2**30), len(floors), -1))
    np.maximum.at(base, island[inland], height[shore])
    np.minimum.at(first, island[inland], level[shore])
    np.maximum.at(last, island[inland], level[shore])
    lowest = np.full(len(floors), 2**30, np.int32)
    np.minimum.at(lowest, island[inland], height[shore])
    is_low = height - lowest[island] <= stair
    is_furniture = (first == last) & (
        np.bincount(island, None, len(floors)) * area <= _LARGEST_ISLAND
    )
    is_furniture &= np.bincount(island, is_low, len(floors)) * area <= _LARGEST_GAP
    is_furniture[island[(height - lowest[island]) * grid.size > _TALLEST]] = False
    is_marked = is_furniture[island] & ~is_low
    # The edge of a soft thing counts as floor, so its highest shore may be well above the rest.
    floors[is_marked, BASE] = np.minimum(base, lowest + stair // 2)[island[is_marked]]


def _steps(floors: Array, grid: VoxelGrid) -> tuple[Array, Array]:
    """Return the pairs of spaces that a step joins."""
    keys = (floors[:, CELL].astype(np.int64) << 32) + floors[:, FLOOR]
    order, step, pairs = np.argsort(keys).astype(np.int32), grid.body.step, []
    keys = keys[order]
    for ahead in (1, grid.cells[0]):
        wanted = keys + (ahead << 32)
        found = np.searchsorted(keys, wanted - step).clip(max=len(keys) - 1)
        is_joined = abs(keys[found] - wanted) <= step
        pairs.append([order[is_joined], order[found[is_joined]]])
    one, other = np.concatenate(pairs, axis=1)
    return one, other


@kernel
def _groups(count: int, ones: Array, others: Array) -> Array:
    """Return for each item the first of all that these pairs join it to."""
    leaders = np.empty(count, np.int32)
    for item in range(count):
        leaders[item] = item
    for pair in range(len(ones)):
        one, other = ones[pair], others[pair]
        while leaders[one] != leaders[other]:
            if leaders[one] < leaders[other]:
                one, other = other, one
            above = leaders[one]
            leaders[one] = leaders[other]
            one = above
    for item in range(count):
        leaders[item] = leaders[leaders[item]]
    return leaders
