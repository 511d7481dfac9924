"""Make every level of a web map, the finest from the terrain and each other from the one below."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import chain, product
from typing import Any

import numpy as np
import xarray as xr

from splatflow.core.arrays import Array
from splatflow.core.errors import SplatflowError
from splatflow.core.sizes import MB
from splatflow.engine.calls import Call
from splatflow.engine.plan import Plan, PlanContext, Stage
from splatflow.engine.workspace.workspace import Workspace
from splatflow.storage.location import Location
from splatflow.storage.requests import requests_to_write
from splatflow.terrain.exports.web_maps.surface import Surface
from splatflow.terrain.heights import Raster
from splatflow.terrain.placement import Placement, check_on_earth, placement_of
from splatflow.terrain.scratch_raster import Heights, ScratchRaster

BLOCK_CELLS = 1024
TASK_BYTES = 56 * MB  # mostly the samples under a block that lies askew on the terrain
ERROR_IN_SPACINGS, ERROR_IN_RANGES = 1 / 16, 1 / 1024

Block = tuple[int, int, int]
"""A level, and a row and column of its blocks of tiles."""
Writer = Callable[[int, range, range, Array], Any]
"""Takes a level, a block's rows and columns of tiles, and its nodes with one more all round."""


def place_on_earth(field: xr.DataArray, destination: Location) -> tuple[Placement, str]:
    rows, columns = field.shape
    if min(rows, columns) < 2:
        raise SplatflowError(f"{destination} needs at least 2x2 samples, not {columns}x{rows}.")
    place = placement_of(field)
    if not place.crs:
        raise SplatflowError(
            f"{destination} is a map of the Earth, and this terrain has no place on it. Give it a "
            "crs and an origin, as in --crs EPSG:32633 --origin 400000,5200000."
        )
    check_on_earth(field, projected=True)
    return place, place.crs


def tiles_of(surface: Surface, level: int) -> tuple[range, range]:
    """Return the rows and columns of a level's tiles. The root level covers the Earth."""
    tiling, spans = surface.tiling, (surface.rows, surface.columns)
    side = tiling.cells << surface.level - level
    rows, columns = (
        range(max(at.start - 1, 0) // side, min(at.stop // side + 1, count))
        if level
        else range(count)
        for at, count in zip(spans, tiling.shape(level), strict=True)
    )
    return rows, columns


def tile_count(surface: Surface) -> int:
    return sum(math.prod(map(len, tiles_of(surface, at))) for at in range(surface.level + 1))


def _block_edges(surface: Surface, level: int) -> list[list[int]]:
    """Blocks begin at multiples of their side, so that each is one run of a Hilbert curve."""
    side = BLOCK_CELLS // surface.tiling.cells
    return [
        [at.start, *range((at.start // side + 1) * side, at.stop, side), at.stop]
        for at in tiles_of(surface, level)
    ]


def blocks_of(surface: Surface, level: int) -> list[Block]:
    down, across = (range(len(edges) - 1) for edges in _block_edges(surface, level))
    return list(product([level], down, across))


def _block(surface: Surface, level: int, i: int, j: int) -> tuple[list[range], ...]:
    """Return a block's tiles, their nodes and a margin, and those of them that have a height."""
    tiling, (down, across) = surface.tiling, _block_edges(surface, level)
    tiles = [range(*down[i : i + 2]), range(*across[j : j + 2])]
    margin = 1 + tiling.is_mesh
    nodes = [range(at.start * tiling.cells - 1, at.stop * tiling.cells + margin) for at in tiles]
    pairs = zip(nodes, _extent(surface, level), strict=True)
    return tiles, nodes, [range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in pairs]


def _extent(surface: Surface, level: int) -> list[range]:
    """Return a level's nodes that have a height: those under the tiles of the next finer one."""
    if level == surface.level:
        return [surface.rows, surface.columns]
    half, closing = surface.tiling.cells // 2, surface.tiling.is_mesh
    return [range(at.start * half, at.stop * half + closing) for at in tiles_of(surface, level + 1)]


def _kept(surface: Surface, level: int, scratch: Location) -> ScratchRaster:
    """Return where the blocks of the next finer level leave this one's extent."""
    half = surface.tiling.cells // 2
    rows, columns = (
        (*(edge * half - span.start for edge in at[:-1]), len(span))
        for at, span in zip(_block_edges(surface, level + 1), _extent(surface, level), strict=True)
    )
    return ScratchRaster(scratch / str(level), rows, columns, np.dtype("f4"))


@dataclass(frozen=True)
class _Tiler:
    surface: Surface
    heights: Heights
    scratch: Location
    writer: Writer

    def block(self, level: int, i: int, j: int) -> tuple[float, Any]:
        surface, tiling, error = self.surface, self.surface.tiling, 0.0
        (down, across), nodes, known = _block(surface, level, i, j)
        values = np.zeros([len(at) for at in nodes], np.float32)
        rows, columns = _within(known, nodes)
        part = values[rows.start : rows.stop, columns.start : columns.stop]
        if all(known) and level == surface.level:
            part[:], error = surface.sample(self.heights, *known)
        elif all(known):
            window = _within(known, _extent(surface, level))
            part[:] = _kept(surface, level, self.scratch).read(*window)
        for lines, at, count in zip((values, values.T), nodes, tiling.shape(level), strict=True):
            if at.start < 0:  # The map's own edge is no cliff.
                lines[0] = lines[1]
            if at.stop > count * tiling.cells + tiling.is_mesh:
                lines[-1] = lines[-2]
        if level:
            above, inner = _kept(surface, level - 1, self.scratch), values[1:-1, 1:-1]
            halved: Array = inner[::2, ::2]
            if not tiling.is_mesh:
                halved = (halved + inner[1::2, ::2] + inner[::2, 1::2] + inner[1::2, 1::2]) / 4
            height, width = np.diff(above.row_edges)[i], np.diff(above.column_edges)[j]
            above.write(i, j, halved[:height, :width])
        return error, self.writer(level, down, across, values)


def _requests(raster: Raster, surface: Surface, context: PlanContext, block: Block) -> int:
    if context.scratch.is_local:
        return 0
    level, known = block[0], _block(surface, *block)[2]
    count = requests_to_write(context.scratch) if level else 0
    if not all(known):
        return count
    if level == surface.level:
        rows, columns = surface.under(*known)[0]
        return count + raster.requests(context, [(rows, columns)])
    window = _within(known, _extent(surface, level))
    return count + _kept(surface, level, context.scratch).requests(*window)


def _within(parts: list[range], wholes: list[range]) -> list[range]:
    return [range(a.start - b.start, a.stop - b.start) for a, b in zip(parts, wholes, strict=True)]


def _make(tiler: _Tiler, blocks: list[Block]) -> list[tuple[float, Any]]:
    return [tiler.block(*block) for block in blocks]


def tiling(raster: Raster, surface: Surface, context: PlanContext) -> Plan[tuple[float, list[Any]]]:
    """Plan `run(workspace, heights, writer)`.

    It returns the most by which the finest nodes' cells miss a sample, and the writer's results.
    """
    levels = [blocks_of(surface, level) for level in range(surface.level, -1, -1)]
    wide = [[[block] for block in blocks] for blocks in levels if len(blocks) > 4]
    # The levels of a few blocks are not worth a stage each.
    groups = [*wide, [[block for blocks in levels[len(wide) :] for block in blocks]]]
    names = ["Tiling", *["Coarsening"] * len(wide)]
    requests, size = partial(_requests, raster, surface, context), TASK_BYTES + raster.read_bytes
    stages = [
        Stage(name, tasks, size, requests=sum(map(requests, chain(*tasks))))
        for name, tasks in zip(names, groups, strict=True)
    ]

    def run(workspace: Workspace, heights: Heights, writer: Writer) -> tuple[float, list[Any]]:
        tiler = _Tiler(surface, heights, workspace.folder("levels"), writer)
        made = [
            block
            for stage in stages
            for task in workspace.run(stage, lambda blocks: Call(_make, tiler, blocks))
            for block in task
        ]
        return max(error for error, _ in made), [result for _, result in made]

    return Plan(stages, run, scratch_bytes=tile_count(surface) * surface.tiling.cells**2)


def allowance(surface: Surface, low: float, high: float) -> float:
    """Return what the finest level may give up for smaller tiles, if heights have this range."""
    return min(surface.spacing * ERROR_IN_SPACINGS, abs(high - low) * ERROR_IN_RANGES + 0.01)


def check_heights(low: float, high: float, limit: float, destination: Location) -> None:
    if (furthest := max(abs(low), abs(high))) > limit:
        raise SplatflowError(
            f"A height of size {furthest:g} m is too large for {destination}, whose limit is "
            f"{limit:g} m. If it marks missing data, name it with --no-data and add --fill-voids."
        )


def stated(error: float) -> float:
    """Round an error up to millimetres, and allow one more for float32."""
    return math.ceil(error * 1000 + 1) / 1000
