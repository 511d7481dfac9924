"""One task of a terrain tileset: mesh a tile, and several levels of the tiles under it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from splatflow.core.arrays import Doubles, Integers
from splatflow.core.errors import SplatflowError
from splatflow.lod.tileset_json import tile_pieces
from splatflow.storage.location import Location
from splatflow.storage.pieces import spilled
from splatflow.terrain.exports import mesh
from splatflow.terrain.exports.pyramid import Measures, Pyramid, TileKey, bounding_box, marks
from splatflow.terrain.relief import ColourScale
from splatflow.terrain.scratch_raster import Heights, ScratchRaster

HIGHEST = 1e15  # far inside float32, skirts and squared slopes included


@dataclass(frozen=True)
class LevelGroup:
    """Levels `base` to `top`, made from the raster of the vertices of `base`."""

    pyramid: Pyramid
    base: int
    top: int
    heights: Heights
    following: ScratchRaster | None
    """Where the vertices of the level above `top` go."""
    staging: Location
    scale: ColourScale
    """Colours compact meshes."""
    metres: float
    """In one unit of `heights`."""


class _Window:
    """A region's vertices, with a margin for the normals of its coarsest level."""

    def __init__(self, group: LevelGroup, region: TileKey) -> None:
        self.group, self.region = group, region
        step, margin = 1 << group.base, 2 << (group.top - group.base)
        spans = group.pyramid.covered(region, step)
        self.rows, self.columns = (
            marks(cells, step, span.start - margin, span.stop + margin)
            for cells, span in zip(group.pyramid.cells, spans, strict=True)
        )
        top, left = (max(span.start - margin, 0) for span in spans)
        window = range(top, top + self.rows.size), range(left, left + self.columns.size)
        self.values: Doubles = group.heights.read(*window) * np.float64(group.metres)

    def vertices(self, level: int) -> tuple[Integers, Integers]:
        """Return the rows and columns of a level's vertices, in the region and next to it."""
        pyramid, step = self.group.pyramid, 1 << level
        spans = pyramid.covered(self.region, step)
        rows, columns = (
            marks(cells, step, span.start - 1, span.stop + 1)
            for cells, span in zip(pyramid.cells, spans, strict=True)
        )
        return rows, columns

    def at(self, rows: Integers, columns: Integers) -> Doubles:
        i, j = np.searchsorted(self.rows, rows), np.searchsorted(self.columns, columns)
        return np.ascontiguousarray(self.values[i][:, j])


def write_leaves(group: LevelGroup, region: TileKey, listing: Location) -> tuple[Any, ...]:
    """Write a region of the lowest group, and its part of the tileset's JSON to `listing`.

    Return that part, the deviations by level, and the lowest and highest sample.
    """
    window = _Window(group, region)
    measures = _measure(window)
    _write_meshes(window, measures)
    text = b"".join(tile_json(group.pyramid, measures, region, lambda _: None))
    return spilled(listing, text), *measures.under(group.pyramid, region)


def write_parents(group: LevelGroup, measures: Measures, region: TileKey) -> None:
    _write_meshes(_Window(group, region), measures)


def windows_read(pyramid: Pyramid, level: int) -> Iterator[tuple[range, range]]:
    """Yield about what the regions of the lowest group, which are tiles of `level`, read."""
    margin, (rows, columns) = 2 << level, (range(cells + 1) for cells in pyramid.cells)
    for region in pyramid.tiles(level):
        top, bottom, left, right = pyramid.corners(region)
        yield (
            rows[max(top - margin, 0) : bottom + margin + 1],
            columns[max(left - margin, 0) : right + margin + 1],
        )


def tile_json(
    pyramid: Pyramid, measures: Measures, tile: TileKey, ready: Callable[[TileKey], Any]
) -> Iterator[Any]:
    """Yield a tile's JSON in pieces. `ready` gives a whole subtree's piece, if there is one."""
    if (piece := ready(tile)) is not None:
        yield piece
        return
    bounds = measures.bounds(pyramid, tile)
    below = pyramid.below(tile, tile.level - 1) if tile.level else []
    children = (tile_json(pyramid, measures, child, ready) for child in below)
    yield from tile_pieces(bounding_box(pyramid, tile, bounds), bounds.error, tile.path, children)


def _measure(window: _Window) -> Measures:
    """Measure every leaf's samples against the mesh of every level of the pyramid."""
    pyramid = window.group.pyramid
    leaves = pyramid.below(window.region, 0)
    shape = leaves[-1].i - leaves[0].i + 1, leaves[-1].j - leaves[0].j + 1
    top, left = int(window.rows[0]), int(window.columns[0])
    bounds = (
        np.array([pyramid.corners(leaf) for leaf in leaves]) - [top, top, left, left]
    ).tolist()
    parts = [window.values[y0 : y1 + 1, x0 : x1 + 1] for y0, y1, x0, x1 in bounds]
    low, high = np.array([(part.min(), part.max()) for part in parts]).T
    if (furthest := max(-low.min(), high.max())) > HIGHEST:
        raise SplatflowError(
            f"A height of size {furthest:g} is too large for a mesh, whose limit is {HIGHEST:g}. "
            "If it marks missing data, give those samples a height first."
        )
    deviations = np.zeros((pyramid.top + 1, len(leaves)))
    for level in range(1, len(deviations)):
        rows, columns, heights = _mesh_over(window, level)
        coarse = heights, rows - top, columns - left, bool(pyramid.leaf_error)
        for number, (y0, y1, x0, x1) in enumerate(bounds):
            deviations[level, number] = mesh.deviation(window.values, y0, y1, x0, x1, *coarse)
    return Measures(
        leaves[0], deviations.reshape(-1, *shape), low.reshape(shape), high.reshape(shape)
    )


def _mesh_over(window: _Window, level: int) -> tuple[Integers, Integers, Doubles]:
    """Return the vertices of the cells of a level that cover the region."""
    top, bottom, left, right = window.group.pyramid.corners(window.region)
    rows, columns = window.vertices(level)
    rows, columns = rows[_reaching(rows, top, bottom)], columns[_reaching(columns, left, right)]
    if np.isin(rows, window.rows).all() and np.isin(columns, window.columns).all():
        return rows, columns, window.at(rows, columns)
    # Cells so coarse that they pass the region's edge have few corners.
    read = window.group.heights.read
    corners = [
        [read(range(y, y + 1), range(x, x + 1)).item() for x in columns.tolist()]
        for y in rows.tolist()
    ]
    return rows, columns, np.array(corners, np.float64) * window.group.metres


def _reaching(vertices: Integers, start: int, stop: int) -> slice:
    """Return the fewest vertices that have the samples `start` to `stop` between them."""
    first = int(np.searchsorted(vertices, start, "right")) - 1
    return slice(first, int(np.searchsorted(vertices, stop)) + 1)


def _write_meshes(window: _Window, measures: Measures) -> None:
    group, pyramid = window.group, window.group.pyramid
    for level in range(group.base, group.top + 1):
        if level == group.base:
            rows, columns, heights = window.rows, window.columns, window.values
        else:
            rows, columns = window.vertices(level)
            heights = window.at(rows, columns)
        for tile in pyramid.below(window.region, level):
            top, bottom, left, right = pyramid.corners(tile)
            down = range(rows.size)[_reaching(rows, top, bottom)]
            across = range(columns.size)[_reaching(columns, left, right)]
            skirt = measures.bounds(pyramid, tile).skirt
            patch = mesh.TileMesh.of(pyramid.ground, heights, rows, columns, [down, across])
            if pyramid.leaf_error:
                buffers = patch.compact_glb(skirt, pyramid.tolerance(level), group.scale)
            else:
                buffers = patch.plain_glb(skirt)
            (group.staging / tile.path).write(*buffers)
    if group.following:
        _, i, j = window.region
        step, edges = 2 << group.top, (group.following.row_edges, group.following.column_edges)
        rows = marks(pyramid.cells[0], step, edges[0][i], edges[0][i + 1] - 1)
        columns = marks(pyramid.cells[1], step, edges[1][j], edges[1][j + 1] - 1)
        group.following.write(i, j, window.at(rows, columns))


def following_edges(cells: int, tile_cells: int, level: int) -> tuple[int, ...]:
    """Share out the vertices of the level above `level` among the tiles of `level`."""
    vertices: Integers = marks(cells, 2 << level)
    starts = np.searchsorted(vertices, marks(cells, tile_cells << level)[:-1])
    return (*starts.tolist(), vertices.size)
