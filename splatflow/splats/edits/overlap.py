"""Trim overlapping blocks of a site, so that each place keeps the splats of one.

The ground is cut into cells. A block's depth in a cell is its distance from ground that other
blocks cover and it does not. So the site's own edge and a lake that none covers move no seam.
"""

import math
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import accumulate

import numpy as np

from splatflow.core.errors import warn
from splatflow.core.jit import kernel
from splatflow.core.sizes import MB
from splatflow.engine.columns import filled, mapped, per_block
from splatflow.engine.job import Job
from splatflow.engine.plan import Plan, Setting
from splatflow.engine.workspace.workspace import Workspace
from splatflow.formats.splat_values import Array, Block
from splatflow.splats.cloud import Cloud
from splatflow.splats.frames import up_direction
from splatflow.splats.scan import Scan

NAME = "overlap"

_SAMPLE_ROWS, _MOST_SAMPLED = 4096, 1 << 20
_SPLATS_PER_CELL, _LEAST_SIDE, _MOST_SIDE, _MOST_CELLS = 32, 48, 256, 1 << 21
# With under this share of a cell's fullest block, a block has only floaters or a fringe there.
_COVERING = 1 / 16
# Chamfer steps. Next to ground that it lacks, a block may cover only a part of its cell.
_STRAIGHT, _DIAGONAL, _FAR = 5, 7, 1 << 24
_TASKS_PER_SLOT = 4


@dataclass(frozen=True)
class _Grid:
    """With a rim, in which every position that lies farther out counts."""

    plane: Array
    """Takes a position to its column and row, less `low`."""
    low: Array
    shape: tuple[int, int]

    def cells(self, position: Array) -> Array:
        cells = np.empty(len(position), np.int64)
        places = np.ascontiguousarray(position).reshape(-1)
        _find_cells(places, self.plane.flatten(), self.low[0], self.low[1], *self.shape, cells)
        return cells


def trimming(cloud: Cloud, counts: Sequence[int]) -> Job[Cloud]:
    """Return the job that trims a merge of blocks with so many rows each."""
    scan, ends = Scan(cloud, ["position"]), np.cumsum(counts)
    steps = np.maximum(1, np.array(counts) // min(_SAMPLE_ROWS, _MOST_SAMPLED // len(counts) or 1))

    def plan(setting: Setting) -> Plan[Cloud]:
        tasks = _TASKS_PER_SLOT * setting.budget.slots
        sampling = scan.plan("Outlining", tasks, setting)
        counting = scan.plan("Mapping", tasks, setting, 32 * MB, "finding where blocks overlap")

        def run(workspace: Workspace) -> Cloud:
            samples = [at for task in sampling.run(workspace, _sample, ends, steps) for at in task]
            which, position = (np.concatenate(part) for part in zip(*samples, strict=True))
            blocks = np.split(position, np.searchsorted(which, np.arange(1, len(counts))))
            if sum(len(block) > 0 for block in blocks) < 2:
                return cloud
            grid, windows = _grid(cloud, blocks, steps)
            owners = _owners(grid, windows, _summed(counting.run(workspace, _count, ends, grid)))
            starts = per_block(cloud.rows, [0, *accumulate(cloud.rows)])
            is_kept = partial(_is_kept, ends, grid, zlib.compress(owners.tobytes(), 1))
            return cloud.narrowed(mapped(is_kept, [starts, cloud.blocks(["position"])], bool), NAME)

        return Plan([sampling, counting], run)

    stand_in = cloud.narrowed(filled(cloud.rows, True, bool), NAME)
    return Job(plan, inputs=cloud.inputs, expected=lambda _: replace(stand_in, exact=False))


def _whose(ends: Array, first: int, rows: int) -> Array:
    """Return the number of each row's block."""
    return np.repeat(np.arange(len(ends)), np.diff((ends - first).clip(0, rows), prepend=0))


def _sample(
    blocks: Iterable[Block], firsts: list[int], ends: Array, steps: Array
) -> list[tuple[Array, Array]]:
    found = []
    for first, block in zip(firsts, blocks, strict=True):
        which = _whose(ends, first, len(block["position"]))
        # Hashed, since every nth splat of a regular scan may lie on one line.
        luck = np.arange(first, first + len(which), dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
        rows = np.flatnonzero((luck / 2.0**64 * steps[which] < 1) & block.get("keep", True))
        rows = rows[np.isfinite(block["position"][rows]).all(axis=1)]
        found.append((which[rows], block["position"][rows]))
    return found


def _grid(cloud: Cloud, samples: list[Array], steps: Array) -> tuple[_Grid, dict[int, Array]]:
    """Return a grid over the blocks' bulk, and the cells within which each may own ground."""
    if (up := up_direction(cloud)) is None:
        spread = np.ptp(np.percentile(np.concatenate(samples), [5, 95], axis=0), axis=0)
        up = np.eye(3)[2 - spread[::-1].argmin()]
    ahead = np.cross(up, np.eye(3)[np.abs(up).argmin()])
    plane = np.array([ahead, np.cross(up, ahead)]) / np.linalg.norm(ahead)
    boxes, cells = {}, []
    for number, sample in enumerate(samples):
        if len(sample):
            low, high = np.percentile(sample @ plane.T, [5, 95], axis=0)
            boxes[number] = np.array([low - (high - low) / 2, high + (high - low) / 2])
            side = math.sqrt(len(sample) * steps[number] / _SPLATS_PER_CELL)
            cells.append(np.sqrt(np.prod(high - low)) / np.clip(side, _LEAST_SIDE, _MOST_SIDE))
    corners = np.concatenate([*boxes.values()])
    low, size = corners.min(axis=0), np.ptp(corners, axis=0)
    wanted = float(np.median(cells))
    cell = max(wanted, math.sqrt(size.prod() / _MOST_CELLS), size.max() / 2**16, 1e-30)
    if cell > 8 * wanted > 0:
        warn(
            f"The inputs lie so far apart that overlaps under {4 * cell:.3g} wide were left. "
            "Trim each site by itself."
        )
    columns, rows = (size / cell).astype(int) + 3
    windows = {number: ((box - low) / cell).astype(int) + 1 for number, box in boxes.items()}
    return _Grid(plane / cell, low / cell - 1, (int(columns), int(rows))), windows


def _count(blocks: Iterable[Block], firsts: list[int], ends: Array, grid: _Grid) -> Array:
    """Return a row of (block × cells + cell), and a row of the splats in each."""
    total = np.empty((2, 0), np.int64)
    for first, block in zip(firsts, blocks, strict=True):
        cells = grid.cells(block["position"])
        keys = _whose(ends, first, len(cells)) * math.prod(grid.shape) + cells
        own = np.unique(keys[block.get("keep", slice(None))], return_counts=True)
        total = _summed([total, np.array(own)])
    return total


def _summed(tables: Sequence[Array]) -> Array:
    keys, counts = np.hstack(tables)
    distinct, slots = np.unique(keys, return_inverse=True)
    return np.array([distinct, np.bincount(slots, counts)], np.int64)


def _owners(grid: _Grid, windows: dict[int, Array], table: Array) -> Array:
    """Return the one block that each cell keeps, or -1 where it keeps them all."""
    (which, cells), counts = np.divmod(table[0], math.prod(grid.shape)), table[1]
    fullest = np.zeros(grid.shape, np.int32)
    np.maximum.at(fullest.reshape(-1), cells, counts)
    covering = counts >= _COVERING * fullest.reshape(-1)[cells]
    which, cells = which[covering], cells[covering]
    owners, deepest = np.full(grid.shape, -1, np.int32), np.full(grid.shape, _DIAGONAL, np.int32)
    for number, ((left, top), (right, bottom)) in windows.items():
        window = np.s_[left : right + 1, top : bottom + 1]
        covered = np.zeros(grid.shape, bool)
        covered.reshape(-1)[cells[slice(*np.searchsorted(which, [number, number + 1]))]] = True
        lacking = np.pad((fullest[window] > 0) & ~covered[window], 1)
        # A lone cell is another block's floater, or a gap between this one's splats.
        around = np.lib.stride_tricks.sliding_window_view(lacking, (3, 3)).sum(axis=(2, 3))
        depth = np.where(lacking & np.pad(around >= 3, 1), 0, _FAR).astype(np.int32)
        _spread(depth)
        wins = covered[window] & (depth[1:-1, 1:-1] > deepest[window])
        owners[window][wins], deepest[window][wins] = number, depth[1:-1, 1:-1][wins]
    return owners


def _is_kept(ends: Array, grid: _Grid, owners: bytes, first: int, block: Block) -> Array:
    owner = _unpacked(owners)[grid.cells(block["position"])]
    return np.asarray((owner < 0) | (owner == _whose(ends, first, len(owner))))


@lru_cache(maxsize=1)
def _unpacked(owners: bytes) -> Array:
    return np.frombuffer(zlib.decompress(owners), np.int32)


@kernel
def _find_cells(
    position: Array, m: Array, left: float, top: float, columns: int, rows: int, cells: Array
) -> None:
    for at in range(len(cells)):
        x, y, z = position[3 * at], position[3 * at + 1], position[3 * at + 2]
        column = m[0] * x + m[1] * y + m[2] * z - left
        row = m[3] * x + m[4] * y + m[5] * z - top
        is_inside = 0 <= column < columns and 0 <= row < rows
        cells[at] = int(column) * rows + int(row) if is_inside else 0


@kernel
def _spread(depth: Array) -> None:
    """Give each cell within the rim its distance from the nearest zero."""
    columns, rows = depth.shape
    for way in (1, -1):
        for i in range(1, columns - 1):
            x = i if way > 0 else columns - 1 - i
            for j in range(1, rows - 1):
                y = j if way > 0 else rows - 1 - j
                straight = min(depth[x - way, y], depth[x, y - way]) + _STRAIGHT
                diagonal = min(depth[x - way, y - 1], depth[x - way, y + 1]) + _DIAGONAL
                depth[x, y] = min(depth[x, y], straight, diagonal)
