"""Fill the voids of a raster from their rims, in any window and at any size.

Each level of a pyramid holds the means of the known samples of the one below. From the top down, a
level's voids take the level above, and then relax towards their neighbours, as a membrane would.
A window makes `LEVELS` levels for itself. Above those, every `LEVELS`th is kept in scratch.
"""

from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np

from splatflow.core.arrays import Array, Doubles
from splatflow.core.jit import kernel
from splatflow.core.sizes import MB, batches, ceil_div
from splatflow.engine.calls import Call
from splatflow.engine.plan import Plan, PlanContext, Stage
from splatflow.engine.workspace.workspace import Workspace
from splatflow.storage.requests import requests_to_write
from splatflow.terrain.scratch_raster import Heights, ScratchRaster

LEVELS, RELAXATIONS = 3, 22
FACTOR = 2**LEVELS
HALO = (RELAXATIONS + 2) * FACTOR
PATCH_SIDE, FILE_SIDE = 512, 128
FILLING_BYTES = 40 * MB


@dataclass(frozen=True)
class Filled:
    heights: Heights
    shape: tuple[int, ...]
    above: "Filled | None"

    def read(self, rows: range, columns: range) -> Array:
        values = self.heights.read(rows, columns)
        for down, across in product(*(batches(side, PATCH_SIDE) for side in values.shape)):
            at = slice(down.start, down.stop), slice(across.start, across.stop)
            if self.above and np.isnan(values[at]).any():
                values[at] = self._filled(rows[at[0]], columns[at[1]], self.above)
        return values

    def _filled(self, rows: range, columns: range, above: "Filled") -> Doubles:
        coarse = [
            range(max(at.start - HALO, 0) // FACTOR, ceil_div(min(at.stop + HALO, side), FACTOR))
            for at, side in zip((rows, columns), self.shape, strict=True)
        ]
        down, across = _under(coarse, self.shape)
        levels = _pyramid(self.heights.read(down, across))
        filled = above.read(*coarse)
        for level in reversed(levels[:-1]):
            _fill(level, filled, RELAXATIONS)
            filled = level
        top, left = rows.start - down.start, columns.start - across.start
        return filled[top : top + len(rows), left : left + len(columns)]


def filling(shape: tuple[int, ...], context: PlanContext) -> Plan[Filled]:
    """Plan the kept levels. `run(workspace, heights)` returns heights that have no NaN."""
    shapes = [shape]
    while max(shapes[-1]) > 1:
        shapes.append(tuple(ceil_div(side, FACTOR) for side in shapes[-1]))
    grids = [[batches(side, FILE_SIDE) for side in each] for each in shapes[1:]]
    stages = [Stage("Averaging", list(product(*grid)), FILLING_BYTES) for grid in grids]

    def run(workspace: Workspace, heights: Heights) -> Filled:
        rasters = [heights]
        for stage, grid, below in zip(stages, grids, shapes, strict=False):
            rows, columns = ((*(at.start for at in cuts), cuts[-1].stop) for cuts in grid)
            scratch = ScratchRaster(workspace.folder("means"), rows, columns)
            calls = {at: Call(_average, rasters[-1], below, scratch, at) for at in stage.tasks}
            workspace.run(stage, calls.__getitem__)
            rasters.append(scratch)
        filled = None
        for raster, each in zip(rasters[::-1], shapes[::-1], strict=True):
            filled = Filled(raster, each, filled)
        assert filled
        return filled

    requests = 2 * sum(len(stage.tasks) for stage in stages) * requests_to_write(context.scratch)
    return Plan(stages, run, scratch_bytes=shape[0] * shape[1] // 7, requests=requests)


def _average(
    heights: Heights, shape: tuple[int, ...], to: ScratchRaster, at: tuple[range, ...]
) -> None:
    means = _pyramid(heights.read(*_under(at, shape)))[-1]
    to.write(at[0].start // FILE_SIDE, at[1].start // FILE_SIDE, means)


def _under(coarse: Any, shape: tuple[int, ...]) -> list[range]:
    spans = zip(coarse, shape, strict=True)
    return [range(at.start * FACTOR, min(at.stop * FACTOR, side)) for at, side in spans]


def _pyramid(values: Array) -> list[Doubles]:
    levels = [np.array(values, np.float64)]
    for _ in range(LEVELS):
        levels.append(np.empty([ceil_div(side, 2) for side in levels[-1].shape]))
        _halve(levels[-2], levels[-1])
    return levels


@kernel
def _halve(fine: Doubles, coarse: Doubles) -> None:
    for i in range(coarse.shape[0]):
        for j in range(coarse.shape[1]):
            total = count = 0.0
            for row in range(2 * i, min(2 * i + 2, fine.shape[0])):
                for column in range(2 * j, min(2 * j + 2, fine.shape[1])):
                    if not np.isnan(fine[row, column]):
                        total, count = total + fine[row, column], count + 1
            coarse[i, j] = total / count


@kernel
def _fill(fine: Doubles, coarse: Doubles, rounds: int) -> None:
    """Fill the NaN of `fine` from `coarse`, and relax them. Each round reaches one sample."""
    last_row, last_column = fine.shape[0] - 1, fine.shape[1] - 1
    voids = np.isnan(fine)
    for i in range(last_row + 1):
        a, b = i // 2, min(max(i // 2 + 2 * (i & 1) - 1, 0), coarse.shape[0] - 1)
        for j in range(last_column + 1):
            if voids[i, j]:
                c, d = j // 2, min(max(j // 2 + 2 * (j & 1) - 1, 0), coarse.shape[1] - 1)
                fine[i, j] = (
                    9 * coarse[a, c] + 3 * (coarse[a, d] + coarse[b, c]) + coarse[b, d]
                ) / 16
    # The squares of one colour at a time, as on a chessboard.
    for turn in range(rounds):
        for i in range(last_row + 1):
            for j in range((i + turn) & 1, last_column + 1, 2):
                if voids[i, j]:
                    down = fine[max(i - 1, 0), j] + fine[min(i + 1, last_row), j]
                    across = fine[i, max(j - 1, 0)] + fine[i, min(j + 1, last_column)]
                    fine[i, j] = (down + across) / 4
