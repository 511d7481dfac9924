"""Trim overlapping blocks of a site, so that each place keeps the splats of one.

One pass samples the blocks, to size a grid of cubes. Another counts their splats in it.
"""

import math
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from itertools import accumulate

import numpy as np

from splatflow.core import progress
from splatflow.core.errors import warn
from splatflow.engine.columns import filled, mapped, per_block
from splatflow.engine.job import Job
from splatflow.engine.plan import Plan, PlanContext
from splatflow.engine.workspace.workspace import Workspace
from splatflow.formats.splat_values import Array, Block
from splatflow.splats.cloud import Cloud
from splatflow.splats.edits.overlap.ownership import BlockShape, given_up
from splatflow.splats.edits.overlap.voxels import MOST_SIDE, Cells, VoxelGrid, among
from splatflow.splats.scan import Scan

NAME = "overlap"

_SAMPLE_ROWS, _MOST_SAMPLED = 4096, 1 << 20
_SPLATS_PER_CELL, _LEAST_SIDE, _MOST_SIDE = 32, 48, 256
_MOST_CELLS, _CELL_BYTES = 1 << 20, 48
# Cells suit the finest block, down to this share of what suits a usual one.
_FINEST = 1 / 16
_TASKS_PER_SLOT = 4

_Tables = tuple[int, dict[int, Cells]]
"""A level, and the cells of some blocks by their numbers."""


def trimming(cloud: Cloud, counts: Sequence[int], names: Sequence[str]) -> Job[Cloud]:
    """Return the job that trims a merge of blocks with so many rows each."""
    scan, ends = Scan(cloud, ["position"]), np.cumsum(counts)
    steps = np.maximum(1, np.array(counts) // min(_SAMPLE_ROWS, _MOST_SAMPLED // len(counts) or 1))

    def plan(context: PlanContext) -> Plan[Cloud]:
        tasks, held = _TASKS_PER_SLOT * context.budget.slots, min(scan.rows, _MOST_CELLS)
        sampling = scan.plan("Outlining", tasks, context)
        purpose = "finding where blocks overlap"
        counting = scan.plan("Mapping", tasks, context, _CELL_BYTES * held, purpose)

        def run(workspace: Workspace) -> Cloud:
            found = [at for task in sampling.run(workspace, _sample, ends, steps) for at in task]
            which, position = (np.concatenate(part) for part in zip(*found, strict=True))
            samples = np.split(position, np.searchsorted(which, np.arange(1, len(counts))))
            if sum(len(sample) > 0 for sample in samples) < 2:
                return cloud
            grid, outlines, wanted = _grid(samples, steps)
            level, tables = _summed(counting.run(workspace, _count, ends, grid))
            if (cell := grid.cell * 2**level) > 8 * wanted:
                warn(
                    f"The inputs are so many, or so far apart, that overlaps under {6 * cell:.3g} "
                    "wide were left. Trim each part of the site by itself."
                )
            none = Cells(*np.empty((2, 0), np.int64))
            cells = [tables.get(number, none) for number in range(len(counts))]
            gone = given_up(grid, cells, outlines, level)
            _say_shares(names, cells, gone)
            keys = [own.keys[rows] for own, rows in zip(cells, gone, strict=True)]
            is_kept = partial(_is_kept, ends, grid, level, [*map(_packed, keys)])
            starts = per_block(cloud.rows, [0, *accumulate(cloud.rows)])
            return cloud.narrowed(mapped(is_kept, [starts, cloud.blocks(["position"])], bool), NAME)

        return Plan([sampling, counting], run)

    stand_in = cloud.narrowed(filled(cloud.rows, True, bool), NAME)
    return Job(plan, inputs=cloud.inputs, expected=lambda _: replace(stand_in, exact=False))


def _runs(ends: Array, first: int, rows: int) -> Iterator[tuple[int, slice]]:
    """Yield the number of each block that has some of these rows, and which."""
    edges = np.r_[0, (ends - first).clip(0, rows)]
    for number in np.flatnonzero(np.diff(edges)).tolist():
        yield number, slice(edges[number], edges[number + 1])


def _sample(
    blocks: Iterable[Block], firsts: list[int], ends: Array, steps: Array
) -> list[tuple[Array, Array]]:
    found = []
    for first, block in zip(firsts, blocks, strict=True):
        which = np.searchsorted(ends, numbers := first + np.arange(len(block["position"])), "right")
        # Hashed, since every nth splat of a regular scan may lie on one line.
        luck = numbers.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
        rows = np.flatnonzero((luck / 2.0**64 * steps[which] < 1) & block.get("keep", True))
        rows = rows[np.isfinite(block["position"][rows]).all(axis=1)]
        found.append((which[rows], block["position"][rows]))
    return found


def _grid(samples: list[Array], steps: Array) -> tuple[VoxelGrid, list[BlockShape], float]:
    """Return a grid around the blocks' bulk, their outlines, and the cell of a usual block."""
    outlines, box, cells = [], [], []
    for sample, step in zip(samples, steps, strict=True):
        outlines.append(BlockShape.of(sample))
        sides = outlines[-1].sides
        if len(sample):
            low, high = np.percentile(sample, [25, 75], axis=0)
            box += [low - sides[2], high + sides[2]]
        if sides[2]:
            across = np.clip(
                math.sqrt(len(sample) * step / _SPLATS_PER_CELL), _LEAST_SIDE, _MOST_SIDE
            )
            cells.append(math.sqrt(sides[2] * max(sides[1], sides[2] / across)) / across)
    low, size = np.min(box, axis=0), np.ptp(box, axis=0)
    usual = float(np.median(cells)) if cells else size.max() or 1.0
    cell = float(max(min(cells, default=0), _FINEST * usual, size.max() / MOST_SIDE))
    return VoxelGrid(low + size / 2, size / 2 / cell, cell), outlines, usual


def _count(blocks: Iterable[Block], firsts: list[int], ends: Array, grid: VoxelGrid) -> _Tables:
    total: _Tables = 0, {}
    for first, block in zip(firsts, blocks, strict=True):
        keys, own = grid.keys(block["position"], total[0]) * block.get("keep", 1), {}
        for number, rows in _runs(ends, first, len(keys)):
            own[number] = Cells(*np.unique(keys[rows][keys[rows] > 0], return_counts=True))
        total = _summed([total, (total[0], own)])
    return total


def _summed(parts: Sequence[_Tables]) -> _Tables:
    """Add tables, at the finest level at which they fit. No order of adding changes that."""
    level, by_block = max(own for own, _ in parts), dict[int, list[tuple[int, Cells]]]()
    for own, tables in parts:
        for number, cells in tables.items():
            by_block.setdefault(number, []).append((own, cells))
    total = {
        number: found[0][1]
        if len(found) == 1 and found[0][0] == level
        else Cells.of(*Cells(*np.hstack([cells for _, cells in found])), level)
        for number, found in by_block.items()
    }
    while sum(len(cells.keys) for cells in total.values()) > _MOST_CELLS:
        level += 1
        total = {number: Cells.of(*cells, level) for number, cells in total.items()}
    return level, total


def _say_shares(names: Sequence[str], tables: list[Cells], gone: list[Array]) -> None:
    for name, cells, rows in zip(names, tables, gone, strict=True):
        if whole := int(cells.counts.sum()):
            kept = whole - int(cells.counts[rows].sum())
            progress.note(f"Trimming keeps {kept / whole:.1%} of {name}: {kept:,} of {whole:,}")


def _is_kept(
    ends: Array, grid: VoxelGrid, level: int, gone: list[bytes], first: int, block: Block
) -> Array:
    keys = grid.keys(block["position"], level)
    kept = np.empty(len(keys), bool)
    for number, rows in _runs(ends, first, len(keys)):
        kept[rows] = ~among(keys[rows], _unpacked(gone[number]))
    return kept


def _packed(keys: Array) -> bytes:
    return zlib.compress(np.diff(keys, prepend=0).tobytes(), 1)


@lru_cache(maxsize=4)
def _unpacked(keys: bytes) -> Array:
    return np.frombuffer(zlib.decompress(keys), np.int64).cumsum()
