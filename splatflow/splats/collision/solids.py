"""Turn a tile's splats into solid voxels without strays, and into the runs of its cells."""

from collections.abc import Sequence

import numpy as np

from splatflow.core.jit import kernel
from splatflow.formats.splat_values import Array
from splatflow.splats.collision.density import solid_voxels
from splatflow.splats.collision.grid import HALO, SIDE, TILE, Tile, VoxelGrid, squeezed, stored
from splatflow.storage.location import Location
from splatflow.storage.pieces import Span

_STRAY_METRES = 0.35
# The share of a cell's layer from which it counts: a thin wall does, and a chair's leg does not.
_FILLED = 0.25
_NEW, _KEPT, _SEEN = 1, 2, 3


def solidify(
    tiles: Sequence[tuple[Tile, list[Span]]], grid: VoxelGrid, file: Location
) -> tuple[list[Span], int]:
    """Store the bits of each tile with its halo, and last the runs of all. Count those too.

    A run is a cell's index, and the first and the next layer of something that fills it.
    """
    parts, runs, cell, (across, deep) = [], [], grid.cell, grid.cells
    # A stray must end inside the halo, or two tiles would judge it differently.
    longest = min(max(round(_STRAY_METRES / grid.size), 1), HALO - 1)
    for tile, spans in tiles:
        solid, counts = solid_voxels(spans), np.zeros((TILE // cell,) * 2 + (TILE + 2,), np.uint8)
        _drop_strays(solid, longest, cell, counts)
        parts.append(squeezed(np.packbits(solid)))
        is_filled = counts >= _FILLED * cell**2
        z, x, y = np.nonzero(is_filled[..., 1:] != is_filled[..., :-1])
        x, z = x[::2] + tile[0] * TILE // cell, z[::2] + tile[2] * TILE // cell
        found = np.column_stack([x + z * across, y.reshape(-1, 2) + tile[1] * TILE])
        runs.append(found[(x < across) & (z < deep)].astype(np.int32))
    return stored(file, [*parts, squeezed(*runs)]), sum(map(len, runs))


@kernel
def _drop_strays(solid: Array, longest: int, cell: int, counts: Array) -> None:
    """Clear each detached group that fits in a small cube, and count the rest by cell and layer."""
    group = np.empty((2 * longest + 3) ** 3, np.int64)
    for first in range(len(solid)):
        if not solid[first]:
            continue
        z, y, x = first // SIDE**2, first // SIDE % SIDE, first % SIDE
        if solid[first] == _NEW:
            x0, x1, y0, y1, z1 = x, x, y, y, z
            group[0], solid[first], size, done, is_kept = first, _SEEN, 1, 0, False
            while done < size and not is_kept:
                at = group[done]
                done += 1
                k, j, i = at // SIDE**2, at // SIDE % SIDE, at % SIDE
                x0, x1, y0, y1, z1 = min(x0, i), max(x1, i), min(y0, j), max(y1, j), max(z1, k)
                is_kept = max(x1 - x0, y1 - y0, z1 - z) >= longest
                is_kept |= min(i, j, k) == 0 or max(i, j, k) == SIDE - 1
                for way in range(0 if is_kept else 27):
                    other = at + ((way // 9 - 1) * SIDE + way // 3 % 3 - 1) * SIDE + way % 3 - 1
                    if solid[other] == _KEPT:
                        is_kept = True
                        break
                    if solid[other] == _NEW:
                        group[size], solid[other] = other, _SEEN
                        size += 1
            for member in range(size):
                solid[group[member]] = _KEPT * is_kept
        if solid[first] and min(x, y, z) >= HALO and max(x, y, z) < HALO + TILE:
            counts[(z - HALO) // cell, (x - HALO) // cell, y - HALO + 1] += 1
