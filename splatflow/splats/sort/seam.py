"""The one chunk that holds both the last of the bulk and the first outliers.

Its steps are as coarse as the outliers are far, which may be thousands of times the size of the
bulk. So the bulk's part is made compact, and lies where the chunk's grid has a point.
"""

from itertools import product

import numpy as np

from splatflow.formats.ply.compressed import CHUNK_ROWS
from splatflow.formats.splat_values import Array

_TOPS, _SHIFTS = np.array([2047, 1023, 2047]), np.array([21, 11, 0], np.uint32)


def fill_seam(position: Array, near: Array, outliers: Array) -> None:
    """Move to the front of `outliers` those that make the smallest chunk with the rows `near`.

    They lie towards one corner if they can, since a bound is the one value that decodes exactly.
    """
    wanted = CHUNK_ROWS - len(near)
    offsets = position[outliers].astype(np.float64) - _middle(position[near])
    nearest = np.argsort(np.abs(offsets).max(axis=1), kind="stable")
    is_above = offsets[nearest] >= 0
    octants = (nearest[(is_above == side).all(axis=1)] for side in product([True, False], repeat=3))
    choices = [rows[:wanted] for rows in (*octants, nearest) if len(rows) >= wanted]
    chosen = min(choices, key=lambda rows: np.ptp([*offsets[rows], np.zeros(3)], axis=0).sum())
    outliers[:] = np.concatenate([outliers[chosen], np.delete(outliers, chosen)])


def anchor_seam(points: Array, near: int, bounds: Array, words: Array) -> None:
    """Encode a chunk's positions again, with a grid point amid its first `near`.

    This changes only an axis along which those would all round to one or two values anyway.
    """
    points, middle = points.astype(np.float64), _middle(points[:near])
    for axis, (top, shift) in enumerate(zip(_TOPS, _SHIFTS, strict=True)):
        low, high, at = float(bounds[axis]), float(bounds[3 + axis]), float(middle[axis])
        if (step := (high - low) / top) <= max(np.ptp(points[:near, axis]), 1e-5):
            continue
        below = int((at - low) / step)
        if at - low < step:
            low = at
        elif high - at < step:
            high = at
        elif (stretched := low + (at - low) / below * top) < np.finfo(np.float32).max:
            high = stretched
        bounds[axis], bounds[3 + axis] = low, high
        low, high = float(bounds[axis]), float(bounds[3 + axis])
        fractions = np.nan_to_num((points[:, axis] - low) / (high - low)).clip(0, 1)
        words &= ~(np.uint32(top) << shift)
        words |= (fractions * top + 0.5).astype(np.uint32) << shift


def _middle(points: Array) -> Array:
    return np.asarray((points.min(axis=0).astype(np.float64) + points.max(axis=0)) / 2)
