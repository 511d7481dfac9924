"""What makes a splat a floater, judged from its 16 nearest neighbours.

A splat's gap is the distance to its 8th neighbour. A floater's gap is far above the scene's usual
one, and it is not part of something sparse but real: a sheet, a line, or large splats that meet.
"""

import numpy as np

from splatflow.core.summary import LogHistogram
from splatflow.formats.splat_values import Array
from splatflow.splats.edits.neighbours import NEIGHBOURS, Neighbours

GAP_RANK = 8

# Real captures keep 99.5% of their splats within 4 to 9 median gaps. Those with a background
# reach 70, and there the widest tenth sets the limit.
_MEDIAN_GAPS, _WIDE_GAPS = 10, 3
_OWN_SIZES, _NEIGHBOURS_SIZES = 4, 8
# The share of a neighbourhood's variance that lies across its plane; a haze has about 0.2.
_FLATNESS = 0.04
# On a sheet these ranks lie at 0.5 and 0.7 of the 16th's distance, and in a far clump at 1.
_EVENNESS = {4: 0.8, 8: 0.92}
_BATCH = 4096


def widest_gap(gaps: LogHistogram, strength: float) -> float:
    """Return the gap above which a splat is isolated. `gaps` is a sample of those above 0."""
    # Among splats that nearly all coincide, the few gaps are those of the floaters themselves.
    if gaps.summary.count <= NEIGHBOURS:
        return 0.0
    return max(_MEDIAN_GAPS * gaps.quantile(0.5), _WIDE_GAPS * gaps.quantile(0.9)) / strength


def is_isolated(nearest: Neighbours, widest: float) -> Array:
    """Searching further can only turn this false."""
    return nearest.squares[:, GAP_RANK] > widest * widest


def is_floater(nearest: Neighbours, widest: float) -> Array:
    floater = is_isolated(nearest, widest)
    for start in range(0, len(floater), _BATCH):
        batch = nearest[start : start + _BATCH]
        suspects = floater[start : start + _BATCH]
        suspects &= ~_meets_its_like(batch)
        suspects[suspects] = ~_lies_on_a_sheet(batch[suspects])
    return floater


def _meets_its_like(nearest: Neighbours) -> Array:
    gap = np.sqrt(nearest.squares[:, GAP_RANK])
    large = (nearest.found[:, 1:, 3] > gap[:, None] / _NEIGHBOURS_SIZES).sum(axis=1)
    return np.asarray((nearest.queries[:, 3] > gap / _OWN_SIZES) & (large >= NEIGHBOURS // 2))


def _lies_on_a_sheet(nearest: Neighbours) -> Array:
    offsets = nearest.found[:, :, :3].astype(np.float64)
    offsets -= offsets.mean(axis=1, keepdims=True)
    variances = np.linalg.eigvalsh(np.einsum("nki,nkj->nij", offsets, offsets))
    sheet = variances[:, 0] < _FLATNESS * variances.sum(axis=1)
    for rank, share in _EVENNESS.items():
        sheet &= nearest.squares[:, rank] < share**2 * nearest.squares[:, NEIGHBOURS]
    return np.asarray(sheet)
