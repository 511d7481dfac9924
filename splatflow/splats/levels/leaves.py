"""Choose how many levels of detail a streamed SOG gets, and build them for each leaf."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from splatflow.core.errors import SplatflowError
from splatflow.formats.sog.streamed import MAX_LEVELS
from splatflow.formats.splat_values import Array
from splatflow.splats.cloud import ENVIRONMENT, WINDOW_ROWS
from splatflow.splats.levels.moments import merge_groups
from splatflow.splats.levels.pairing import choose_groups
from splatflow.splats.levels.shapes import shapes_of
from splatflow.splats.levels.table import SplatTable
from splatflow.splats.levels.tree import LEAF_ROWS, cut_into_leaves
from splatflow.splats.levels.windows import RecordSpan
from splatflow.splats.sort.records import Rows
from splatflow.storage.location import Location

DEFAULT_RATIO = 0.5

# By default, levels are added until the coarsest loads at once, or a leaf has few splats left.
_QUICK_LOAD_ROWS = 65_536
_FEW_PER_LEAF = 8
_MOST_DEFAULT_LEVELS = 16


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


def window_file(folder: Location, index: int) -> Location:
    return folder / f"window-{index}"


def build_levels(
    rows: Rows, levels: int, ratio: float, folder: Location
) -> tuple[list[WindowLeaves], list[RecordSpan]]:
    """Spill every level of each window of a range, and apart from those its environment.

    A window with no valid splat is left out.
    """
    windows, environment = [], []
    for start in range(0, len(rows), WINDOW_ROWS):
        splats = SplatTable.from_rows(rows, start, start + WINDOW_ROWS).valid()
        index = (rows.start + start) // WINDOW_ROWS
        if ENVIRONMENT in splats.layout.columns and (is_sky := splats[ENVIRONMENT]).any():
            sky = splats.records[is_sky]
            environment.append(RecordSpan(folder / f"environment-{index}", 0, len(sky)))
            environment[-1].file.write(sky)
            splats = splats.rows(~is_sky)
        if len(splats):
            windows.append(_spill_window(splats, levels, ratio, folder, index))
    return windows, environment


def _spill_window(
    window: SplatTable, levels: int, ratio: float, folder: Location, index: int
) -> WindowLeaves:
    edges = np.array([0, *cut_into_leaves(window["position"])])
    # Rounding the running totals keeps each level's count true, however small the leaves.
    shares = np.diff(np.rint(np.outer(ratio ** np.arange(levels), edges)).astype(np.int64))
    counts = np.maximum(np.minimum.accumulate(shares), 1)
    boxes = np.empty((levels, len(edges) - 1, 2, 3))
    records: list[list[Array]] = [[] for _ in range(levels)]
    # Each leaf is merged by itself. So all its levels show the same things, and leaves drawn at
    # different levels meet without gaps or overlaps.
    for leaf, (start, stop) in enumerate(pairwise(edges)):
        splats = window.rows(slice(start, stop))
        for level in range(levels):
            records[level].append(splats.records)
            shapes, boxes[level, leaf] = shapes_of(splats)
            if level + 1 < levels:
                count = int(counts[level + 1, leaf])
                splats = merge_groups(splats, shapes, choose_groups(shapes, count), count)
    # Linux caches one long write in large pages, which are quicker to fill, to read and to free.
    # Joining all levels at once would hold each twice, which the plan does not count.
    coarser = [np.concatenate(records.pop(1)) for _ in range(1, levels)]
    window_file(folder, index).write(window.records, *coarser)
    return WindowLeaves(index, counts, boxes[:, :, 0].min(axis=0), boxes[:, :, 1].max(axis=0))
