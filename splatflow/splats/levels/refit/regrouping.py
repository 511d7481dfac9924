"""Choose again which splats to merge, so that the merged ones go where the pictures are wrong.

Plain merging cannot know what is hidden, nor what is seen from close by. Here each round weighs
the splats of a group by the error that was blamed on it in the round before.
"""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from splatflow.formats.splat_values import Array, Block
from splatflow.splats.levels.moments import merge_groups
from splatflow.splats.levels.pairing import choose_groups
from splatflow.splats.levels.refit.fitting import Fitting
from splatflow.splats.levels.shapes import shapes_of
from splatflow.splats.levels.table import SplatTable

_ROUNDS = 2
# Against the error at this quantile. What no picture showed must still look right to someone who
# goes there, so it keeps some weight. Pictures miss more of a place than of an object.
_USUAL, _LEAST_ERROR, _LEAST_IN_A_PLACE, _MOST_ERROR = 0.7, 0.25, 0.4, 100.0
_FRACTION_BITS = 20


def regrouped(
    original: Block, sizes: Array, counts: Array, fitting: Fitting, shares_counts: bool
) -> tuple[Block, Array]:
    """Merge each cell of `sizes` rows by itself to its count. Return the splats and the counts.

    With `shares_counts`, only their total is kept.
    """
    importance = np.ones(len(original["position"]))
    least = _LEAST_IN_A_PLACE if fitting.is_walked else _LEAST_ERROR
    merged, group = _merged(original, sizes, counts, importance)
    for _ in range(_ROUNDS):
        errors = np.nan_to_num(fitting.blame(merged)).clip(0)
        if not errors.any():
            break
        usual = np.quantile(errors[errors > 0], _USUAL)
        weights = np.sqrt((errors / usual + least).clip(max=_MOST_ERROR))
        importance *= weights[group]
        if shares_counts:
            wants = np.add.reduceat(np.sqrt(weights), np.cumsum(counts) - counts)
            counts = shared_out(int(counts.sum()), wants, sizes)
        merged, group = _merged(original, sizes, counts, importance)
    return merged, counts


def shared_out(total: int, wants: Array, limits: Array) -> Array:
    """Return whole shares of a total in proportion to `wants`, each from 1 to its limit."""
    low, high = 0.0, float((limits / wants).max())
    for _ in range(60):
        middle = (low + high) / 2
        low, high = (
            (middle, high) if (middle * wants).clip(1, limits).sum() < total else (low, middle)
        )
    # In fixed point, so that rounding the running total cannot take a share past its limit.
    shares = np.rint((high * wants).clip(1, limits) * (1 << _FRACTION_BITS)).astype(np.int64)
    totals = (np.cumsum(shares) + (1 << _FRACTION_BITS - 1)) >> _FRACTION_BITS
    return np.asarray(np.diff(totals, prepend=0))


def joined(blocks: Sequence[Block]) -> Block:
    return {name: np.concatenate([block[name] for block in blocks]) for name in blocks[0]}


def rows_of(block: Block, rows: slice | Array) -> Block:
    return {name: values[rows] for name, values in block.items()}


def slices_of(sizes: Array) -> list[slice]:
    return [slice(*ends) for ends in pairwise([0, *np.cumsum(sizes).tolist()])]


def _merged(original: Block, sizes: Array, counts: Array, importance: Array) -> tuple[Block, Array]:
    blocks, groups = [], []
    for rows, to in zip(slices_of(sizes), slices_of(counts), strict=True):
        cell, count = SplatTable.of(rows_of(original, rows)), to.stop - to.start
        shapes = shapes_of(cell).table
        group = choose_groups(shapes, count, importance[rows])
        blocks.append(merge_groups(cell, shapes, group, count).block())
        groups.append(group + to.start)
    return joined(blocks), np.concatenate(groups)
