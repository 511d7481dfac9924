"""Join many models into one. Each lies over those before it, which show through its voids."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from splatflow.core.arrays import Array, Integers
from splatflow.core.errors import SplatflowError
from splatflow.core.tokens import token
from splatflow.place.crs import refined
from splatflow.place.route import Route
from splatflow.terrain.placement import Axis, Placement, placement_of
from splatflow.terrain.sources.model import Dem, Read, Window, check_size, coordinates
from splatflow.terrain.sources.warp import ON_THE_EDGE, Warp, warped

BLOCK_SIDE = 1024
MOST_MISFIT = 0.05  # of a sample. Text headers round a spacing such as 1/3600.


class Tile(NamedTuple):
    model: Dem
    """Without coordinates: those of thousands of tiles would not fit in memory."""
    place: Placement

    @classmethod
    def of(cls, model: Dem) -> "Tile":
        return cls(replace(model, coords={}), placement_of(model.blank))

    def __str__(self) -> str:
        return str(self.model.inputs[0])


class Piece(NamedTuple):
    """A model on the grid of the mosaic."""

    model: Dem
    top: int
    left: int
    factor: float = 1
    """Brings its heights to the mosaic's unit."""


def mosaic(tiles: Sequence[Tile]) -> Dem:
    """Return the tiles on a north-up grid of their finest spacing, in the first one's unit."""
    layers = layers_of(tiles)
    first = layers[0]
    if other := next((at for at in layers if at.place.crs != first.place.crs), None):
        raise SplatflowError(
            f"{first} is in {first.place.crs!s:.60}, and {other} is in {other.place.crs!s:.60}. "
            "Bring them to one with --to-crs (to_crs=)."
        )
    grid = common_grid([at.place for at in layers], first.place)
    return overlaid([piece_on(grid, at, at.place) for at in layers], grid)


def layers_of(tiles: Sequence[Tile]) -> list[Tile]:
    """Join each run of tiles that share a grid, so that it is resampled with no seams."""
    unplaced = [at for at in tiles if not at.model.attrs.get("crs")]
    if len(stacked := [at for at in unplaced if at.place.x.start == at.place.y.start == 0]) > 1:
        raise SplatflowError(
            f"{stacked[0]} and {stacked[1]} do not say where they lie, so they cannot be joined. "
            "Put a world file beside each."
        )
    runs: list[list[Tile]] = []
    for tile in map(Tile, (at.model for at in tiles), side_by_side([*_in_shared_crs(tiles)])):
        if runs and _corner_on(runs[-1][0].place, tile.place):
            runs[-1].append(tile)
        else:
            runs.append([tile])
    layers = []
    for run in runs:
        grid = _around(run[0].place, [at.place for at in run])
        pieces = [piece_on(grid, at, at.place) for at in run]
        layers.append(Tile(_joined(pieces, grid), grid) if len(run) > 1 else run[0])
    return layers


def _in_shared_crs(tiles: Sequence[Tile]) -> Iterator[Placement]:
    """Give one spelling to each CRS, with the system of heights that any of its tiles names."""
    stated = dict.fromkeys(filter(None, (at.place.crs for at in tiles)))
    shared: list[str] = []
    for crs in stated:
        known = next((at for at in shared if refined(at, crs)), None)
        shared = [*(at for at in shared if at != known), refined(known or crs, crs) or crs]
    names = {crs: next(at for at in shared if refined(at, crs)) for crs in stated}
    for tile in tiles:
        if stated and not tile.place.crs:
            raise SplatflowError(
                f"{tile} has no CRS, where another tile is in {shared[0]:.60}. Put its .prj file "
                "beside it, or give --crs."
            )
        yield replace(tile.place, crs=names.get(tile.place.crs or ""))


def side_by_side(places: Sequence[Placement]) -> list[Placement]:
    """Count longitudes past 180°, if the places lie on both sides of that."""
    turns = np.array([360 * (at.frame.units[:2] == (True, 1)) for at in places])
    starts = np.array([at.x.start for at in places])
    moved = starts + turns * (starts < 0)
    if not turns.any() or not np.ptp(moved[turns > 0]) < 180 < np.ptp(starts[turns > 0]):
        return list(places)
    return [replace(at, x=Axis(float(x), at.x.step)) for at, x in zip(places, moved, strict=True)]


def _corner_on(grid: Placement, place: Placement) -> tuple[int, int] | None:
    """Return the row and column of a place's first sample, if all its samples are the grid's."""
    corner = []
    for axis, own, count in zip((grid.y, grid.x), (place.y, place.x), place.shape, strict=True):
        first, last = (own.at([0, count - 1]) - axis.start) / axis.step
        corner.append(start := round(first))
        if max(abs(first - start), abs(last - start - count + 1)) > MOST_MISFIT:
            return None
    return (corner[0], corner[1]) if grid.crs == place.crs else None


def common_grid(places: Sequence[Placement], meaning: Placement) -> Placement:
    """Return a grid that covers the places, with the CRS and unit of `meaning`."""

    def finest(axes: list[Axis], sign: int) -> Axis:
        least = min(abs(axis.step) for axis in axes)
        axis = next(at for at in axes if abs(at.step) < least * (1 + 1e-5))
        return Axis(axis.start, sign * abs(axis.step))

    x, y = finest([at.x for at in places], 1), finest([at.y for at in places], -1)
    return _around(replace(meaning, x=x, y=y), places)


def _around(grid: Placement, places: Sequence[Placement]) -> Placement:
    """Return the part of an endless grid that covers the places."""
    rows, columns = (
        range(min(at.start for at in spans), max(at.stop for at in spans))
        for spans in zip(*(_covered(grid, place) for place in places), strict=True)
    )
    return _part(grid, rows, columns)


def _part(grid: Placement, rows: range, columns: range) -> Placement:
    x, y = (Axis(float(at.at(n.start)), at.step) for at, n in ((grid.x, columns), (grid.y, rows)))
    return replace(grid, x=x, y=y, shape=(len(rows), len(columns)))


def _covered(grid: Placement, place: Placement) -> Window:
    """Return the samples of an endless grid that lie in the pixels of a place."""
    spans = []
    for axis, own, count in zip((grid.y, grid.x), (place.y, place.x), place.shape, strict=True):
        low, high = sorted((own.at([-0.5, count - 0.5]) - axis.start) / axis.step)
        spans.append(range(math.ceil(low - ON_THE_EDGE), math.floor(high + ON_THE_EDGE) + 1))
    return spans[0], spans[1]


def piece_on(
    grid: Placement, tile: Tile, footprint: Placement, route: Route | None = None
) -> Piece:
    """`footprint` is where the tile lies in the grid's CRS, to which `route` leads."""
    if not route and (corner := _corner_on(grid, replace(tile.place, crs=grid.crs))):
        return Piece(tile.model, *corner, tile.place.frame.units.up / grid.frame.units.up)
    rows, columns = _covered(grid, footprint)
    warp = Warp(tile.place, _part(grid, rows, columns), route)
    return Piece(warped(tile.model, warp), rows.start, columns.start)


def overlaid(pieces: Sequence[Piece], grid: Placement) -> Dem:
    model = _joined(pieces, grid)
    attrs = {"crs": grid.crs, "units": grid.unit, "positive": grid.positive}
    attrs = {name: value for name, value in attrs.items() if value}
    return replace(model, coords=coordinates(grid.shape, grid.x, grid.y), attrs=attrs)


def _joined(pieces: Sequence[Piece], grid: Placement) -> Dem:
    models = [piece.model for piece in pieces]
    check_size(f"The terrain around {models[0].inputs[0]}", grid.shape)
    dtype = np.result_type(np.float32, *{at.dtype for at in models})
    boxes = np.array([(at.top, at.left, *at.model.shape) for at in pieces]).T
    is_alike = len({repr(at.encoding) for at in models}) == 1
    return Dem(
        " and ".join(dict.fromkeys(at.format for at in models)),
        token(grid, [(at.model.token, *at[1:]) for at in pieces]),
        *(grid.shape, dtype, (BLOCK_SIDE, BLOCK_SIDE)),
        partial(_reader, pieces, boxes, dtype),
        [*dict.fromkeys(file for at in models for file in at.inputs)],
        encoding=models[0].encoding if is_alike else {},
        reads_any_window=True,
        working_bytes=max(at.read_bytes for at in models),
    )


def _reader(
    pieces: Sequence[Piece], boxes: Integers, dtype: Any, rows: range, columns: range
) -> Read:
    tops, lefts, heights, widths = boxes
    touches = (tops < rows.stop) & (tops + heights > rows.start)
    touches &= (lefts < columns.stop) & (lefts + widths > columns.start)
    parts = []
    for model, top, left, factor in (pieces[at] for at in np.flatnonzero(touches).tolist()):
        down, across = rows.start - top, columns.start - left
        own = range(down, down + len(rows)), range(across, across + len(columns))
        for (i, j), read in model.parts(own):
            parts.append((read, i.start - down, j.start - across, factor))
    return partial(_block, parts, (len(rows), len(columns)), dtype)


def _block(
    parts: Sequence[tuple[Read, int, int, float]], shape: tuple[int, int], dtype: Any
) -> Array:
    heights = np.full(shape, np.nan, dtype)
    for read, top, left, factor in parts:
        values = read() if factor == 1 else read() * np.float64(factor)
        under = heights[top : top + values.shape[0], left : left + values.shape[1]]
        np.copyto(under, values, where=~np.isnan(values))
    return heights
