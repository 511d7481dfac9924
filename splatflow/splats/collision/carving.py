"""Make a tile's final voxels: all is solid but the air that a walker's floors open into."""

from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

from splatflow.core.jit import kernel
from splatflow.formats.splat_values import Array
from splatflow.formats.voxel_octree import BLOCK, FULL, masks_of
from splatflow.splats.collision.furniture import STAIR, UNCLIMBED
from splatflow.splats.collision.grid import (
    HALO,
    SIDE,
    TILE,
    Tile,
    VoxelGrid,
    squeezed,
    stored,
    unsqueezed,
)
from splatflow.splats.collision.reach import BASE, BOTTOM, CELL, DEPTH, FLOOR, TOP
from splatflow.storage.location import Location
from splatflow.storage.pieces import Span

_SLAB = 2
_LID_STEP, _WIDEST_CRACK = 0.4, 0.16
_X, _Z, _BOTTOM, _TOP, _FLOOR, _SEAT, _PADDED, _IS_STOOD_ON = range(8)
"""A shaft's columns. What is solid between _SEAT and _PADDED is made so up to the latter."""
_AT_ONCE = 2**17
_OPEN, _AIR = 1, 2


class TileParts(NamedTuple):
    tile: Tile
    solid: Span | None
    shafts: list[Span]


def store_shafts(
    spaces: Array, grid: VoxelGrid, folder: Location
) -> tuple[dict[Tile, list[Span]], Array]:
    """Store the spaces by tile, as shafts in voxels.

    Also return the corners of the box that holds them all.
    """
    found: dict[Tile, list[Span]] = {}
    # A lid in steps takes far fewer nodes and triangles than one that follows the ground.
    step, corners = 1 << max(round(np.log2(_LID_STEP / grid.size)), 0), []
    for first in range(0, len(spaces), _AT_ONCE):
        some = spaces[first : first + _AT_ONCE]
        z, x = (at * grid.cell for at in np.divmod(some[:, CELL], grid.cells[0]))
        bottom, top = some[:, BOTTOM], some[:, TOP]
        top = np.where(top - some[:, FLOOR] < grid.body.lid, top, top + -top % step)
        seat = some[:, BASE] + round(STAIR / grid.size)
        padded = some[:, BASE] + round(UNCLIMBED / grid.size)
        padded = np.where(some[:, BASE] < some[:, FLOOR], padded, seat)
        columns = x, z, bottom, top, some[:, FLOOR], seat, padded, some[:, DEPTH] == 0
        shafts = np.column_stack(columns).astype(np.int32)
        low = np.column_stack([x, bottom - _SLAB, z])
        high = np.column_stack([x + grid.cell, top, z + grid.cell])
        corners += [low.min(axis=0), high.max(axis=0)]
        tiles = _by_tile((low - HALO) // TILE, (high + HALO - 1) // TILE)
        spans = stored(folder / str(first), [squeezed(shafts[rows]) for rows in tiles.values()])
        for tile, span in zip(tiles, spans, strict=True):
            found.setdefault(tile, []).append(span)
    return dict(sorted(found.items())), np.array([np.min(corners, 0), np.max(corners, 0)])


def _by_tile(first: Array, last: Array) -> dict[Tile, Array]:
    """Return the rows that touch each tile, given the first and the last tile of each."""
    steps = list(product(*map(range, (last - first).max(axis=0) + 1)))
    parts = [np.flatnonzero((first + step <= last).all(axis=1)) for step in steps]
    tiles = np.concatenate([first[rows] + step for rows, step in zip(parts, steps, strict=True)])
    order = np.lexsort(tiles.T)
    rows, tiles = np.concatenate(parts)[order], tiles[order]
    starts = np.flatnonzero(np.r_[True, (tiles[1:] != tiles[:-1]).any(axis=1)])
    return dict(zip(map(tuple, tiles[starts].tolist()), np.split(rows, starts[1:]), strict=True))


def carve(tiles: Sequence[TileParts], grid: VoxelGrid, file: Location) -> dict[Tile, Span]:
    """Store the blocks of those tiles that have any air."""
    parts, stack, core = {}, np.empty(SIDE**3, np.int32), slice(HALO, -HALO)
    for tile, bits, spans in tiles:
        shafts = np.concatenate([unsqueezed(span, np.int32) for span in spans]).reshape(-1, 8)
        shafts[:, :_IS_STOOD_ON] -= (np.array(tile) * TILE - HALO)[[0, 2, 1, 1, 1, 1, 1]]
        solid = np.unpackbits(unsqueezed(bits, np.uint8)) if bits else np.zeros(SIDE**3, np.uint8)
        space = np.zeros(SIDE**3, np.uint8)
        _open(solid, shafts, grid.cell, space)
        # Air that a cube of three voxels does not fit in is a crack, and leads nowhere.
        if has_cracks := grid.size <= _WIDEST_CRACK / 2:
            space = _spread(space, np.bitwise_and)
        _fill(shafts, grid.cell, grid.body.head, space, stack)
        air = _spread(space == _AIR, np.bitwise_or) if has_cracks else space == _AIR
        masks = ~masks_of(air.reshape(SIDE, SIDE, SIDE)[core, core, core])
        if (masks != FULL).any():
            parts[tile] = squeezed(masks)
    return dict(zip(parts, stored(file, list(parts.values())), strict=True))


def blocks_of(span: Span | None) -> Array:
    """Return a carved tile's masks. One that was not stored is all solid."""
    shape = (TILE // BLOCK,) * 3
    return unsqueezed(span, np.uint64).reshape(shape).copy() if span else np.full(shape, FULL)


def _spread(voxels: Array, join: np.ufunc) -> Array:
    """Join each with the 26 around it, in place. Rows wrap around, but only in the halo."""
    for stride in (1, SIDE, SIDE**2):
        pairs = join(voxels[:-stride], voxels[stride:])
        join(pairs[:-stride], pairs[stride:], out=voxels[stride:-stride])
    return voxels


@kernel
def _open(solid: Array, shafts: Array, cell: int, space: Array) -> None:
    u = np.uint64
    # Slabs come second: the air of one storey may reach up to the floor of the next.
    for is_slab in (False, True):
        for at in range(len(shafts)):
            x, z, bottom, top = shafts[at, :_FLOOR]
            if is_slab:
                bottom, top = bottom - _SLAB * shafts[at, _IS_STOOD_ON], bottom
            for k in range(z, z + cell):
                for j in range(max(bottom, 0), min(top, SIDE)):
                    row = (k * SIDE + j) * SIDE + x
                    for i in range(row, row + cell):
                        space[u(i)] = 0 if is_slab else _OPEN - solid[u(i)]
    for at in range(len(shafts)):
        for j in range(max(shafts[at, _SEAT], 0) + 1, min(shafts[at, _PADDED], SIDE)):
            for k in range(shafts[at, _Z], shafts[at, _Z] + cell):
                row = (k * SIDE + j) * SIDE + shafts[at, _X]
                for i in range(row, row + cell):
                    space[u(i)] &= space[u(i - SIDE)]


@kernel
def _fill(shafts: Array, cell: int, head: int, space: Array, stack: Array) -> None:
    """Mark the air. What no floor opens into, as behind a wall or inside a sofa, stays solid."""
    u = np.uint64
    for at in range(len(shafts)):
        x, z, _, top, floor = shafts[at, :_SEAT]
        y = min(max(floor + head // 2, 1), SIDE - 2)
        if not (shafts[at, _IS_STOOD_ON] and floor <= y < top):
            continue
        first = ((z + cell // 2) * SIDE + y) * SIDE + x + cell // 2
        if space[first] != _OPEN:
            continue
        stack[0], space[first], size = first, _AIR, 1
        while size:
            size -= 1
            row, low = divmod(np.int64(stack[size]), SIDE)
            start, high = row * SIDE, low + 1
            while low > 0 and space[u(start + low - 1)] == _OPEN:
                low -= 1
                space[u(start + low)] = _AIR
            while high < SIDE and space[u(start + high)] == _OPEN:
                space[u(start + high)] = _AIR
                high += 1
            for dy, dz in ((1, 0), (-1, 0), (0, 1), (0, -1)):
                if 0 <= row % SIDE + dy < SIDE and 0 <= row // SIDE + dz < SIDE:
                    beside, was_open = start + (dy + dz * SIDE) * SIDE, False
                    for i in range(beside + low, beside + high):
                        is_open = space[u(i)] == _OPEN
                        if is_open and not was_open:
                            stack[size], space[u(i)] = i, _AIR
                            size += 1
                        was_open = is_open
