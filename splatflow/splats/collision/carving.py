"""Make a tile's final voxels: all is solid but the air that a walker's floors open into."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from splatflow.core.jit import kernel
from splatflow.core.sizes import round_up
from splatflow.formats.splat_values import Array
from splatflow.formats.voxel_octree import BLOCK, FULL, masks_of
from splatflow.splats.collision.grid import (
    HALO,
    SIDE,
    TILE,
    Tile,
    VoxelGrid,
    by_tile,
    squeezed,
    stored,
    tiles_around,
    unsqueezed,
)
from splatflow.splats.collision.reach import CELL, DEPTH, FLOOR, TOP
from splatflow.storage.location import Location
from splatflow.storage.pieces import Span

_SLAB, _LEVEL_CELL, _LID_STEP = 2, 0.24, 0.4
_AT_ONCE = 2**18
_OPEN, _AIR = 1, 2


class TileParts(NamedTuple):
    tile: Tile
    solid: Span | None
    shafts: list[Span]


def store_shafts(
    spaces: Array, grid: VoxelGrid, folder: Location
) -> tuple[dict[Tile, list[Span]], Array]:
    """Store the spaces by tile, as rows of x, z, bottom, top and whether a walker stands there.

    Also return the corners of the box that holds them all.
    """
    found: dict[Tile, list[Span]] = {}
    # A wide cell on a slope has floor below its highest, which its own voxels then give.
    sunk = max(round((grid.cell_size - _LEVEL_CELL) / 2 / grid.size), 0) * (grid.cell > 1)
    # A lid in steps takes far fewer nodes and triangles than one that follows the ground.
    step, corners = 1 << max(round(np.log2(_LID_STEP / grid.size)), 0), []
    for first in range(0, len(spaces), _AT_ONCE):
        some = spaces[first : first + _AT_ONCE]
        z, x = (at * grid.cell for at in np.divmod(some[:, CELL], grid.cells[0]))
        bottom, top = some[:, FLOOR] - sunk, some[:, TOP]
        top = np.where(top - some[:, FLOOR] < grid.body.lid, top, round_up(top, step))
        shafts = np.column_stack([x, z, bottom, top, some[:, DEPTH] == 0]).astype(np.int32)
        low = np.column_stack([x, bottom - _SLAB, z])
        high = np.column_stack([x + grid.cell, top, z + grid.cell])
        corners += [low.min(axis=0), high.max(axis=0)]
        tiles = by_tile(*tiles_around(low - HALO, high + HALO - 1))
        spans = stored(folder / str(first), [squeezed(shafts[rows]) for rows in tiles.values()])
        for tile, span in zip(tiles, spans, strict=True):
            found.setdefault(tile, []).append(span)
    return dict(sorted(found.items())), np.array([np.min(corners, 0), np.max(corners, 0)])


def carve(tiles: Sequence[TileParts], grid: VoxelGrid, file: Location) -> dict[Tile, Span]:
    """Store the blocks of those tiles that have any air."""
    parts, stack, core = {}, np.empty(SIDE**3, np.int32), slice(HALO, -HALO)
    for tile, bits, spans in tiles:
        shafts = np.concatenate([unsqueezed(span, np.int32) for span in spans]).reshape(-1, 5)
        shafts[:, :4] -= (np.array(tile) * TILE - HALO)[[0, 2, 1, 1]]
        solid = np.unpackbits(unsqueezed(bits, np.uint8)) if bits else np.zeros(SIDE**3, np.uint8)
        space = np.zeros(SIDE**3, np.uint8)
        _carve(solid, shafts, grid.cell, grid.body.head, space, stack)
        masks = masks_of(space.reshape(SIDE, SIDE, SIDE)[core, core, core] != _AIR)
        if (masks != FULL).any():
            parts[tile] = squeezed(masks)
    return dict(zip(parts, stored(file, list(parts.values())), strict=True))


def blocks_of(span: Span | None) -> Array:
    """Return a carved tile's masks. One that was not stored is all solid."""
    shape = (TILE // BLOCK,) * 3
    return unsqueezed(span, np.uint64).reshape(shape).copy() if span else np.full(shape, FULL)


@kernel
def _carve(solid: Array, shafts: Array, cell: int, head: int, space: Array, stack: Array) -> None:
    u = np.uint64
    # Slabs come second: the air of one storey may reach up to the floor of the next.
    for is_slab in (False, True):
        for at in range(len(shafts)):
            x, z, bottom, top = shafts[at, 0], shafts[at, 1], shafts[at, 2], shafts[at, 3]
            if is_slab:
                bottom, top = bottom - _SLAB * shafts[at, 4], bottom
            for k in range(z, z + cell):
                for j in range(max(bottom, 0), min(top, SIDE)):
                    row = (k * SIDE + j) * SIDE + x
                    for i in range(row, row + cell):
                        space[u(i)] = 0 if is_slab else _OPEN - solid[u(i)]
    # What no floor opens into, such as the back of a wall or the inside of a sofa, stays solid.
    for at in range(len(shafts)):
        bottom, top = shafts[at, 2], shafts[at, 3]
        y = min(max(bottom + head // 2, 0), SIDE - 1)
        if not (shafts[at, 4] and bottom <= y < top):
            continue
        first = ((shafts[at, 1] + cell // 2) * SIDE + y) * SIDE + shafts[at, 0] + cell // 2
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
