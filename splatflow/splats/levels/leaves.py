"""Choose how many levels of detail a streamed SOG gets, and build them for each leaf."""

import math
from dataclasses import dataclass
from itertools import chain, pairwise

import numpy as np

from splatflow.core.errors import SplatflowError
from splatflow.core.jit import kernel
from splatflow.formats.sog.streamed import MAX_LEVELS
from splatflow.formats.splat_values import Array, Block
from splatflow.splats.cloud import ENVIRONMENT, WINDOW_ROWS
from splatflow.splats.levels.moments import merge_groups, shapes_of
from splatflow.splats.levels.pairing import choose_groups
from splatflow.splats.levels.tree import LEAF_ROWS, cut_into_leaves
from splatflow.splats.levels.windows import RecordSpan, records_of
from splatflow.splats.sort.records import Lossless, Rows
from splatflow.splats.validity import only_valid
from splatflow.storage.location import Location

DEFAULT_RATIO = 0.5

# By default, levels are added until the coarsest loads at once, or a leaf has few splats left.
_QUICK_LOAD_ROWS = 65_536
_FEW_PER_LEAF = 8
_MOST_DEFAULT_LEVELS = 16
# A leaf's box reaches this many standard deviations past each splat's centre.
_DEVIATIONS = 2


@dataclass(frozen=True)
class WindowLeaves:
    """What a window's scratch file holds: each level in turn, and in a level each leaf in turn."""

    index: int
    counts: Array
    """Splats, by level and leaf."""
    low: Array
    high: Array


def level_count(splats: int, levels: int | None, ratio: float) -> int:
    """Return the levels to build from this many splats, or refuse more than they can fill."""
    leaf, most = min(splats, LEAF_ROWS // 2), 1
    while most < MAX_LEVELS and 1 <= leaf * ratio**most <= leaf * ratio ** (most - 1) - 1:
        most += 1
    if levels is None:
        levels = 1
        while (
            levels < min(most, _MOST_DEFAULT_LEVELS)
            and splats * ratio ** (levels - 1) > _QUICK_LOAD_ROWS
            and leaf * ratio**levels >= _FEW_PER_LEAF
        ):
            levels += 1
    elif levels > most:
        limit = f"{splats:,} splats" if leaf == splats else f"A node of about {leaf:,} splats"
        raise SplatflowError(
            f"{limit} can fill at most {most} level{'s' * (most > 1)} at a ratio of {ratio:g}, "
            f"not {levels}. Lower --levels, or write a single .sog."
        )
    return int(levels)


def box_of_splats(position: Array, shapes: Array) -> Array:
    box = np.empty((2, 3))
    _fill_box(position, shapes, box)
    return box


@kernel
def _fill_box(position: Array, shapes: Array, box: Array) -> None:
    for axis in range(3):
        low, high = np.inf, -np.inf
        for row in range(len(position)):
            reach = _DEVIATIONS * math.sqrt(shapes[row, axis])
            low, high = (
                min(low, position[row, axis] - reach),
                max(high, position[row, axis] + reach),
            )
        box[0, axis], box[1, axis] = low, high


def window_file(folder: Location, index: int) -> Location:
    return folder / f"window-{index}"


def build_levels(
    rows: Rows, levels: int, ratio: float, folder: Location
) -> tuple[list[WindowLeaves], list[RecordSpan]]:
    """Spill every level of each window of a range, and apart from those its environment.

    A window with no valid splat is left out.
    """
    assert isinstance(rows.layout, Lossless)
    windows, environment = [], []
    for start in range(0, len(rows), WINDOW_ROWS):
        block = only_valid(rows.block(start, start + WINDOW_ROWS))
        index = (rows.start + start) // WINDOW_ROWS
        if ENVIRONMENT in block and (is_sky := block[ENVIRONMENT]).any():
            sky = records_of({name: at[is_sky] for name, at in block.items()}, rows.layout)
            environment.append(RecordSpan(folder / f"environment-{index}", 0, len(sky)))
            environment[-1].file.write(sky)
            block = {name: at[~is_sky] for name, at in block.items()}
        if len(block["position"]):
            windows.append(_spill_window(block, levels, ratio, rows.layout, folder, index))
    return windows, environment


def _spill_window(
    block: Block, levels: int, ratio: float, layout: Lossless, folder: Location, index: int
) -> WindowLeaves:
    edges = np.array([0, *cut_into_leaves(block["position"])])
    # Rounding the running totals keeps each level's count true, however small the leaves.
    shares = np.diff(np.rint(np.outer(ratio ** np.arange(levels), edges)).astype(np.int64))
    counts = np.maximum(np.minimum.accumulate(shares), 1)
    low, high = np.full((len(edges) - 1, 3), np.inf), np.full((len(edges) - 1, 3), -np.inf)
    records: list[list[Array]] = [[] for _ in range(levels)]
    # Each leaf is merged by itself. So all its levels show the same things, and leaves drawn at
    # different levels meet without gaps or overlaps.
    for leaf, (start, stop) in enumerate(pairwise(edges)):
        splats = {name: values[start:stop] for name, values in block.items()}
        for level in range(levels):
            records[level].append(records_of(splats, layout))
            shapes = shapes_of(splats)
            box = box_of_splats(splats["position"], shapes)
            low[leaf], high[leaf] = np.minimum(low[leaf], box[0]), np.maximum(high[leaf], box[1])
            if level + 1 < levels:
                count = int(counts[level + 1, leaf])
                splats = merge_groups(splats, shapes, choose_groups(splats, shapes, count), count)
    window_file(folder, index).write(*chain.from_iterable(records))
    return WindowLeaves(index, counts, low, high)
