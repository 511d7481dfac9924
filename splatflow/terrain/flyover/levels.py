"""A terrain's heights at every power-of-two step, of which any tile can be read quickly."""

import math
from collections.abc import Sequence
from functools import partial
from itertools import product
from typing import NamedTuple

import numpy as np

from splatflow.core.sizes import MB, ceil_div
from splatflow.engine.calls import Call
from splatflow.engine.plan import Plan, PlanContext, Stage
from splatflow.engine.workspace.workspace import Workspace
from splatflow.terrain.heights import Raster
from splatflow.terrain.noise.world import unedited_window
from splatflow.terrain.overview import Overview
from splatflow.terrain.scratch_raster import Heights, ScratchRaster

TILE_SIDE = 256
# A tile also has its neighbours' first samples, so that they meet, and a rim for slopes.
TILE_SAMPLES = TILE_SIDE + 3
TILE_BYTES = 4 * TILE_SAMPLES**2
FILE_SIDE = 1024
HALVING_BYTES = 48 * MB


class Levels(NamedTuple):
    heights: Sequence[Heights]
    """Level n has every 2**nth sample, and the last is one tile."""
    shape: tuple[int, ...]
    low: float
    high: float

    def has(self, level: int, column: int, row: int) -> bool:
        places = zip((row, column), self.shape, strict=True)
        return level < len(self.heights) and all(at * TILE_SIDE << level < n for at, n in places)

    def tile(self, level: int, column: int, row: int) -> bytes:
        """Return float32 heights by rows, with NaN for voids. The terrain's edges are repeated."""
        spans, margins = [], []
        for at, side in zip((row, column), _shape_at(self.shape, level), strict=True):
            first = at * TILE_SIDE - 1
            spans.append(span := range(max(first, 0), min(first + TILE_SAMPLES, side)))
            margins.append((span.start - first, first + TILE_SAMPLES - span.stop))
        return np.pad(self.heights[level].read(*spans).astype("<f4"), margins, "edge").tobytes()


def levels_of(raster: Raster, context: PlanContext) -> Plan[Levels]:
    """A generated world needs no work ahead. Any other terrain is read once, into scratch."""
    shape, window = raster.field.shape, unedited_window(raster.field)
    coarser = range(1, (ceil_div(max(shape), TILE_SIDE) - 1).bit_length() + 1)
    reading = raster.plan(context)
    halvings = {level: _halving(shape, level) for level in coarser if not window}

    def run(workspace: Workspace) -> Levels:
        terrain = reading.run(workspace)
        heights = [terrain.heights]
        for level in coarser:
            if window:
                heights.append(Overview(window[0].recipe, *window[1:], 1 << level))
                continue
            rows, columns = ((*range(0, n, FILE_SIDE), n) for n in _shape_at(shape, level))
            half = ScratchRaster(workspace.folder("level"), rows, columns, np.dtype(np.float32))
            workspace.run(halvings[level], partial(Call, _halve, heights[-1], half))
            heights.append(half)
        return Levels(heights, shape, float(terrain.survey.low), float(terrain.survey.high))

    return Plan([reading, *halvings.values()], run)


def _shape_at(shape: tuple[int, ...], level: int) -> list[int]:
    return [ceil_div(side, 1 << level) for side in shape]


def _halving(shape: tuple[int, ...], level: int) -> Stage:
    sides = _shape_at(shape, level)
    files = list(product(*(range(ceil_div(side, FILE_SIDE)) for side in sides)))
    return Stage(f"Level {level}", files, HALVING_BYTES, scratch_bytes=4 * math.prod(sides))


def _halve(fine: Heights, half: ScratchRaster, file: tuple[int, int]) -> None:
    i, j = file
    edges = (half.row_edges, i), (half.column_edges, j)
    rows, columns = (range(2 * at[n], 2 * at[n + 1] - 1) for at, n in edges)
    half.write(i, j, fine.read(rows, columns)[::2, ::2])
