"""Add up how much light a tile's splats stop in each voxel, and so find the solid ones.

The sums are whole numbers, so they depend neither on the order of the splats nor on the tile.
"""

import math
from collections.abc import Sequence

import numpy as np

from splatflow.core.jit import inline, kernel
from splatflow.core.sizes import MB
from splatflow.formats.splat_values import Array
from splatflow.splats.collision.ellipsoids import AXIS_STEPS, EDGE, OPAQUE, PLACE_STEPS, WORDS
from splatflow.splats.collision.grid import SIDE
from splatflow.storage.pieces import Span, joined, recut

_SOLID, _READ_BYTES = round(0.35 * OPAQUE), 2 * WORDS * MB // 4


def solid_voxels(spans: Sequence[Span]) -> Array:
    """Return a tile with its halo as flat bytes, from its records."""
    sums = np.zeros(SIDE**3, np.uint16)
    for pieces in recut(spans, _READ_BYTES):
        _add(np.frombuffer(joined(pieces), np.int16).reshape(-1, WORDS), sums)
    return (sums >= _SOLID).view(np.uint8)


@inline
def _ends(middle: float, reach: float) -> tuple[int, int]:
    return max(math.ceil(middle - reach), 0), min(math.floor(middle + reach) + 1, SIDE)


@kernel
def _add(records: Array, sums: Array) -> None:
    for at in range(len(records)):
        word = records[at]
        cx, cy, cz = word[0] / PLACE_STEPS, word[1] / PLACE_STEPS, word[2] / PLACE_STEPS
        zz, yz, xz = word[4] / AXIS_STEPS, word[5] / AXIS_STEPS, word[6] / AXIS_STEPS
        yy, xy, xx = word[7] / AXIS_STEPS, word[8] / AXIS_STEPS, word[9] / AXIS_STEPS
        peak, by_z, by_y, by_x = word[3] * (1 / EDGE**2), 1 / zz, 1 / yy, 1 / xx
        for z in range(*_ends(cz, zz * math.sqrt(EDGE))):
            dz = (z - cz) * by_z
            left_z, middle_y = max(EDGE - dz * dz, 0.0), cy + yz * dz
            for y in range(*_ends(middle_y, yy * math.sqrt(left_z))):
                dy = (y - middle_y) * by_y
                left_y, middle_x = max(left_z - dy * dy, 0.0), cx + xz * dz + xy * dy
                for x in range(*_ends(middle_x, xx * math.sqrt(left_y))):
                    # Close to a Gaussian, and it ends.
                    left = left_y - ((x - middle_x) * by_x) ** 2
                    voxel = np.uint64((z * SIDE + y) * SIDE + x)
                    sums[voxel] = min(sums[voxel] + int(peak * left * left + 0.5), _SOLID)
