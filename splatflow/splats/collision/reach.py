"""Find the floors that a walker can reach, cell by cell, and close the holes in them.

A cell of the plan may have a floor in each storey. This errs towards letting the walker through,
since the voxels themselves stop it. It only decides where there is a floor and where the scan ends.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from splatflow.core.jit import inline, kernel
from splatflow.formats.splat_values import Array
from splatflow.splats.collision.grid import Body, VoxelGrid

CELL, FLOOR, BOTTOM, TOP, DEPTH, REGION, BASE, _NEXT = range(8)
"""The columns of `spaces`.

The air is from BOTTOM to TOP. DEPTH is 0 on a floor, and counts the cells into furniture or a wall.
BASE is the FLOOR, until furniture is found.
"""
_WAYS = (1, 0), (-1, 0), (0, 1), (0, -1), (1, 1), (-1, -1), (1, -1), (-1, 1)
_NONE = -(2**30)
# A kernel is compiled again for an int32 or a literal, and a tuple must be of one type.
_wide: Callable[[Any], int] = np.int64  # type: ignore[assignment]


class Runs(NamedTuple):
    """What fills each cell, from the lowest up."""

    starts: Array
    """Where each cell's runs begin."""
    bottom: Array
    top: Array
    has_headroom: Array

    @classmethod
    def of(cls, rows: Array, grid: VoxelGrid) -> "Runs":
        order = np.lexsort((rows[:, 1], rows[:, 0]))
        cell, bottom, top = (column[order] for column in rows.T)
        starts = np.zeros(grid.cells[0] * grid.cells[1] + 1, np.int32)
        np.add.at(starts[1:], cell, np.int32(1))
        has_headroom = np.ones(len(cell), bool)
        has_headroom[:-1] = (cell[1:] != cell[:-1]) | (bottom[1:] - top[:-1] >= grid.body.head)
        return cls(np.cumsum(starts, out=starts), bottom, top, has_headroom)


def spaces(runs: Runs, seeds: Array, grid: VoxelGrid, most: int) -> Array:
    """Return a row for each space over a floor that is reached from rows of a cell and a floor.

    A space's region is the first seed that reaches it.
    """
    found, latest = np.empty((most, 8), np.int32), np.full(len(runs.starts) - 1, -1, np.int32)
    return found[: _flood(runs, seeds, *grid.cells, grid.body, found, latest)]


@inline
def _floor_near(runs: Runs, cell: int, y: int, step: int) -> int:
    for run in range(runs.starts[cell], runs.starts[cell + 1]):
        if runs.has_headroom[run] and abs(runs.top[run] - y) <= step:
            return int(runs.top[run])
    return _NONE


@inline
def _is_void(runs: Runs, cell: int, y: int, body: Body) -> bool:
    """Whether it has neither a floor at about this height nor anything in a walker's way."""
    for run in range(runs.starts[cell], runs.starts[cell + 1]):
        if runs.top[run] >= y - body.step and runs.bottom[run] < y + body.head:
            return False
    return True


@inline
def _has_gap(runs: Runs, cell: int, y: int, body: Body) -> bool:
    free_from = y + body.step
    for run in range(runs.starts[cell], runs.starts[cell + 1]):
        if min(runs.bottom[run], y + body.jump) - free_from >= body.gap:
            return True
        free_from = max(free_from, runs.top[run])
    return y + body.jump - free_from >= body.gap


@inline
def _is_reached(found: Array, latest: Array, cell: int, low: int, high: int) -> bool:
    """Whether the cell has a floor between these heights already."""
    space = latest[cell]
    while space >= 0 and not low < found[space, FLOOR] < high:
        space = found[space, _NEXT]
    return bool(space >= 0)


@kernel
def _add(
    runs: Runs, body: Body, found: Array, latest: Array, count: int, space: tuple[int, ...]
) -> int:
    cell, y, depth, region = space
    if count == len(found) or _is_reached(found, latest, cell, y - body.head, y + body.head):
        return count
    top = y + body.lid
    for run in range(runs.starts[cell], runs.starts[cell + 1]):
        if runs.top[run] > y + body.jump:
            top = min(top, runs.top[run])
    found[count, CELL], found[count, FLOOR], found[count, TOP] = cell, y, top
    found[count, DEPTH], found[count, REGION], found[count, _NEXT] = depth, region, latest[cell]
    found[count, BOTTOM], found[count, BASE], latest[cell] = y, y, count
    return count + 1


@kernel
def _floor_of_hole(
    runs: Runs, body: Body, found: Array, latest: Array, place: tuple[int, ...], heights: Array
) -> int:
    """Return the height of the floors around a void cell, if floors and walls enclose it."""
    x, y, z, across, deep = place
    floors = misses = 0
    for dx, dz in _WAYS:
        is_hit = False
        for far in range(1, body.widest_hole + 1):
            if not (0 <= x + far * dx < across and 0 <= z + far * dz < deep):
                break
            cell = x + far * dx + (z + far * dz) * across
            if not _is_void(runs, cell, y, body):
                heights[floors], is_hit = _floor_near(runs, cell, y, body.step), True
                floors += heights[floors] != _NONE
                break
            # A drop to a floor is no hole: this is the side of a table, or of stairs.
            if _is_reached(found, latest, cell, y - body.jump, y - body.step):
                break
        misses += not is_hit
        if misses > 1:
            return _NONE
    for one in heights[:floors]:
        lower = higher = 0
        for other in heights[:floors]:
            lower, higher = lower + (other < one), higher + (other > one)
        if 2 * lower < floors and 2 * higher <= floors:
            return int(one)
    return y


@kernel
def _flood(
    runs: Runs, seeds: Array, across: int, deep: int, body: Body, found: Array, latest: Array
) -> int:
    count = walked = closed = _wide(0)
    heights, on_floor = np.empty(len(_WAYS), np.int64), _wide(0)
    for region in range(len(seeds)):
        space = seeds[region, 0], seeds[region, 1], on_floor, region
        count = _add(runs, body, found, latest, count, space)
        while closed < count:
            # Every real floor comes first, or a stairwell would be closed as a hole.
            is_walking = walked < count
            at = walked if is_walking else closed
            walked, closed = walked + is_walking, closed + (not is_walking)
            y = _wide(found[at, FLOOR])
            for dx, dz in _WAYS[:4]:
                x, z = found[at, CELL] % across + dx, found[at, CELL] // across + dz
                if not (0 <= x < across and 0 <= z < deep):
                    continue
                cell, floor = x + z * across, _wide(_NONE)
                if is_walking:
                    floor = _floor_near(runs, cell, y, body.step)
                elif _is_void(runs, cell, y, body) and not _is_reached(
                    found, latest, cell, y - body.jump, y + body.head
                ):
                    place = x, y, z, across, deep
                    floor = _floor_of_hole(runs, body, found, latest, place, heights)
                if floor != _NONE:
                    space = cell, floor, on_floor, region
                    count = _add(runs, body, found, latest, count, space)
    # A real floor may cover only part of its cell, as a stair's edge does. Its voxels tell which.
    for at in range(count):
        cell, y = found[at, CELL], _wide(found[at, FLOOR])
        for dx, dz in _WAYS:
            x, z = cell % across + dx, cell // across + dz
            if 0 <= x < across and 0 <= z < deep and _floor_near(runs, cell, y, on_floor) == y:
                beside = latest[x + z * across]
                while beside >= 0:
                    if y - body.head // 2 <= found[beside, FLOOR] < found[at, BOTTOM]:
                        found[at, BOTTOM] = found[beside, FLOOR]
                    beside = found[beside, _NEXT]
    # The floor goes on under furniture and into the walls, so that their own voxels are met.
    at = 0
    while at < count:
        cell, y, depth = found[at, CELL], _wide(found[at, BOTTOM]), found[at, DEPTH] + 1
        if depth == 1 or (depth <= body.deepest_furniture and _has_gap(runs, cell, y, body)):
            for dx, dz in _WAYS:
                x, z = cell % across + dx, cell // across + dz
                is_inside = 0 <= x < across and 0 <= z < deep
                if is_inside and not _is_void(runs, x + z * across, y, body):
                    space = x + z * across, y, depth, _wide(found[at, REGION])
                    count = _add(runs, body, found, latest, count, space)
        at += 1
    return int(count)
