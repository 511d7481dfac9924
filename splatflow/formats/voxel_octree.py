"""The SuperSplat viewer's collision voxels, format 1.1: an octree of blocks of 4 x 4 x 4 voxels.

Nodes are stored breadth first, so each level is in Morton order. A level of the whole tree is
therefore the same level of its subtrees, one after another, and those can be encoded apart.
"""

import json
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from splatflow.formats.splat_values import Array

BLOCK = 4
MOST_NODES = 2**24
FULL = np.uint64(2**64 - 1)
_SOLID = 0xFF000000


class Level(NamedTuple):
    """Nodes in Morton order."""

    is_solid: Array
    octants: Array
    """For each that is only partly solid, a bit for each child. For a block, one for each voxel."""

    def words(self, first: int) -> Array:
        """`first` is the index of the first child of any of these, or of the first block's mask."""
        words = np.full(len(self.is_solid), _SOLID, "<u4")
        if self.octants.dtype == np.uint64:
            words[~self.is_solid] = first + np.arange(len(self.octants))
        else:
            children = np.bitwise_count(self.octants).astype(np.int64)
            starts = first + np.cumsum(children) - children
            words[~self.is_solid] = self.octants.astype(np.int64) << 24 | starts
        return words


def masks_of(solid: Array) -> Array:
    """Return the 64 bits of each block. Both arrays are indexed by z, y and x."""
    z, y, x = (side // BLOCK for side in solid.shape)
    rows = np.ascontiguousarray(solid).view(np.uint32).reshape(z, BLOCK, y, BLOCK, x)
    voxels = np.ascontiguousarray(rows.transpose(0, 2, 4, 1, 3)).view(np.uint8)
    return np.packbits(voxels.reshape(-1), bitorder="little").view("<u8").reshape(z, y, x)


def voxels_of(masks: Array) -> Array:
    z, y, x = masks.shape
    bits = np.unpackbits(np.ascontiguousarray(masks).view(np.uint8), bitorder="little")
    rows = bits.view(np.uint32).reshape(z, y, x, BLOCK, BLOCK).transpose(0, 3, 1, 4, 2)
    return np.ascontiguousarray(rows).view(bool).reshape(BLOCK * z, BLOCK * y, BLOCK * x)


def morton_codes(places: Array) -> Array:
    """`places` has rows of x, y and z, each under 2**21."""
    codes = np.zeros(len(places), np.int64)
    for bit in range(int(places.max(initial=0)).bit_length()):
        codes |= ((places >> bit & 1) << 3 * bit + np.arange(3)).sum(axis=1)
    return codes


def subtree(masks: Array) -> list[Level]:
    """Return the levels of a cube of blocks, from its root down."""
    masks = masks.reshape(-1)[_morton_order(side := len(masks))]
    codes = np.flatnonzero(masks)
    levels, shown = levels_over(codes, masks[codes] == FULL, side.bit_length() - 1)
    masks = masks[codes[shown]]
    return [*levels, Level(masks == FULL, masks[masks != FULL])]


def levels_over(codes: Array, is_solid: Array, depth: int) -> tuple[list[Level], Array]:
    """Return `depth` levels over nodes with these rising Morton codes, from the root down.

    Also return which of the nodes are in the tree, and not inside a solid one.
    """
    if not depth:
        return [], np.ones(len(codes), bool)
    firsts = np.flatnonzero(np.diff(codes >> 3, prepend=-1))
    octants = np.bitwise_or.reduceat((1 << (codes & 7)).astype(np.uint8), firsts)
    is_whole = np.logical_and.reduceat(is_solid, firsts) & (octants == 255)
    levels, shown = levels_over(codes[firsts] >> 3, is_whole, depth - 1)
    level = Level(is_whole[shown], octants[~is_whole])
    return [*levels, level], np.repeat(~is_whole, np.bitwise_count(octants))


def manifest(
    grid: Array, scene: Array, voxel_size: float, depth: int, counts: Array, **more: Any
) -> bytes:
    """Return the JSON file. `counts` are of all nodes, those with children, and mixed blocks."""
    nodes, interior, mixed = counts.tolist()
    document = {
        "version": "1.1",
        "asset": {"generator": "splatflow"},
        "gridBounds": dict(zip(("min", "max"), grid.round(9).tolist(), strict=True)),
        "sceneBounds": dict(zip(("min", "max"), scene.round(3).tolist(), strict=True)),
        "voxelResolution": voxel_size,
        "leafSize": BLOCK,
        "treeDepth": depth,
        "numInteriorNodes": interior,
        "numMixedLeaves": mixed,
        "nodeCount": nodes,
        "leafDataCount": 2 * mixed,
    }
    return json.dumps(document | more, indent=2).encode() + b"\n"


@cache
def _morton_order(side: int) -> Array:
    return np.argsort(morton_codes(np.indices((side,) * 3).reshape(3, -1)[::-1].T))
