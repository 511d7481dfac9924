"""Resample a terrain onto another grid, in any CRS, as `gdalwarp -r bilinear` does.

A new sample is a void if the old one under it is. Else voids have no weight.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from splatflow.core.arrays import Array, Doubles
from splatflow.core.errors import SplatflowError
from splatflow.core.jit import kernel
from splatflow.core.sizes import round_up, slices
from splatflow.core.tokens import token
from splatflow.place.crs import units_of
from splatflow.place.route import Route
from splatflow.terrain.placement import Placement
from splatflow.terrain.sources.model import Dem, Read, Window, overlap

BLOCK_SIDE, BYTES_PER_SAMPLE = 1024, 64
# Projecting a sample costs more than all the rest. So every 16th is, and the others are
# interpolated wherever every 32nd would come this close, in old samples and in units of height.
PITCH, MOST_MISFIT = 16, 0.004
PROBES, PROJECTED_AT_ONCE = 33, 2**16
ON_THE_EDGE = 1e-6  # of a sample


@dataclass(frozen=True)
class Warp:
    source: Placement
    target: Placement
    route: Route | None = None
    """From the source's CRS to the target's, if they differ."""

    def at(self, rows: Array, columns: Array) -> Doubles:
        """Return the old row and column of new samples, and what their heights gain."""
        x, y = np.broadcast_arrays(self.target.x.at(columns), self.target.y.at(rows))
        lift, old = np.zeros(x.shape), self.source
        if route := self.route:
            x, y = route.back(x, y)
            if route.height_offset is None:
                ground = route(np.column_stack([x.ravel(), y.ravel(), lift.ravel()]))
                lift = ground[:, 2].reshape(x.shape) * units_of(route.target).up
            lift = (lift + (route.height_offset or 0)) / self.target.frame.units.up
            if (units := old.frame.units).is_geographic:
                turn = 360 / units.across
                x = x - turn * np.rint((x - old.x.at(old.shape[1] / 2)) / turn)
        return np.array([(y - old.y.start) / old.y.step, (x - old.x.start) / old.x.step, lift])

    def over(self, rows: range, columns: range) -> Doubles:
        """As `at`, for a window. Nodes count from the grid's corner, so no block changes one."""
        given = np.array(rows), np.array(columns)
        if not self.route:
            return self.at(given[0][:, None], given[1])
        cell = 2 * PITCH
        down, across = (
            np.arange(at.start // cell * cell, round_up(at.stop, cell) + 1, PITCH)
            for at in (rows, columns)
        )
        nodes, i, j = self.at(down[:, None], across), given[0] - down[0], given[1] - across[0]
        guess = _between(nodes[:, ::2, ::2], np.arange(down.size) / 2, np.arange(across.size) / 2)
        fits = (np.abs(guess - nodes) <= MOST_MISFIT).all(axis=0)
        is_smooth = np.asarray(sliding_window_view(fits, (3, 3))[::2, ::2].all(axis=(2, 3)))
        planes = _between(nodes, i / PITCH, j / PITCH)
        rest = np.flatnonzero(~is_smooth[i // cell][:, j // cell])
        for some in slices(rest, PROJECTED_AT_ONCE):
            i, j = np.divmod(some, len(columns))
            planes[:, i, j] = self.at(i + rows.start, j + columns.start)
        return planes

    @cached_property
    def reach(self) -> tuple[float, float]:
        """The old rows and columns on each side that a new sample weighs: more where it shrinks.

        GDAL goes by the two sizes alone, which blurs a strip that is turned a quarter.
        """
        rows, columns = (side / 2 + np.array([0, 1]) for side in self.target.shape)
        near = self.at(rows[:, None], columns)[:2]
        most = np.abs(near[:, 1, 0] - near[:, 0, 0]) + np.abs(near[:, 0, 1] - near[:, 0, 0])
        ratios = np.divide(self.source.shape, self.target.shape)
        ratios = np.where(ratios > 1.25 * most, most, ratios).clip(1)
        ratios = np.where(np.abs(ratios - ratios.round()) < 0.05, ratios.round(), ratios)
        return (float(ratios[0]), float(ratios[1])) if ratios.max() > 1 / 0.95 else (1.0, 1.0)

    def check_route(self) -> None:
        """Where PROJ lacks a grid it may find no place for any sample, and all would be voids."""
        old = self.source
        middle = [old.x.at((old.shape[1] - 1) / 2), old.y.at((old.shape[0] - 1) / 2), 0]
        if self.route and not np.isfinite(self.route(np.array([middle]))).all():
            names = " + ".join(leg.name for leg in self.route.legs)
            raise SplatflowError(f"PROJ cannot run {names} here. Every worker needs its grid.")

    def needs(self, rows: range, columns: range) -> Window:
        """Return a window of the source that holds all that these new samples weigh."""
        down, across = (np.linspace(at[0], at[-1], PROBES) for at in (rows, columns))
        probes, spans = self.at(down[:, None], across)[:2], []
        for places, reach, count in zip(probes, self.reach, self.source.shape, strict=True):
            margin = reach + np.max([np.abs(np.diff(places, axis=at)).max() for at in (0, 1)])
            spans.append(_around(places, margin, count) if np.isfinite(margin) else range(count))
        return spans[0], spans[1]


def _between(nodes: Doubles, rows: Doubles, columns: Doubles) -> Doubles:
    """Interpolate planes. A place on a node takes nothing from the next, which may be NaN."""
    (top, bottom), (left, right) = (
        (np.floor(at).astype(np.intp), np.ceil(at).astype(np.intp)) for at in (rows, columns)
    )
    planes = np.empty((len(nodes), rows.size, columns.size))
    for known, plane in zip(nodes, planes, strict=True):
        narrow = known[:, left] + (columns - left) * (known[:, right] - known[:, left])
        np.subtract(narrow[bottom], narrow[top], out=plane)
        plane *= (rows - top)[:, None]
        plane += narrow[top]
    return planes


def _around(places: Doubles, margin: float, count: int) -> range:
    first, last = np.clip([np.nanmin(places) - margin, np.nanmax(places) + margin + 1], 0, count)
    return range(math.floor(first), math.ceil(last))


def warped(model: Dem, warp: Warp) -> Dem:
    """Return the new heights, in the target's unit. Their place is for the caller to give."""
    dtype, shape = np.promote_types(model.dtype, np.float32), warp.target.shape
    samples = math.prod(min(side, BLOCK_SIDE) for side in shape)
    return replace(
        model,
        token=token(model.token, warp.source, warp.target, warp.route),
        shape=shape,
        dtype=dtype,
        block=(BLOCK_SIDE, BLOCK_SIDE),
        reader=partial(_reader, model, warp, dtype),
        reads_any_window=True,
        working_bytes=model.read_bytes + BYTES_PER_SAMPLE * samples,
    )


def _reader(model: Dem, warp: Warp, dtype: Any, rows: range, columns: range) -> Read:
    parts = model.parts(warp.needs(rows, columns))
    return partial(_block, parts, warp, warp.reach, rows, columns, dtype)


def _block(
    parts: Sequence[tuple[Window, Read]],
    warp: Warp,
    reach: tuple[float, float],
    rows: range,
    columns: range,
    dtype: Any,
) -> Array:
    shape, (height, width) = (len(rows), len(columns)), warp.source.shape
    if not parts:
        return np.full(shape, np.nan, dtype)
    warp.check_route()
    y, x, lift = warp.over(rows, columns).reshape(3, -1)
    outside = ~(np.abs(y - (height - 1) / 2) <= height / 2 + ON_THE_EDGE)
    outside |= ~(np.abs(x - (width - 1) / 2) <= width / 2 + ON_THE_EDGE)
    if outside.all():
        return np.full(shape, np.nan, dtype)
    y[outside] = x[outside] = np.nan
    down, across = _around(y, reach[0], height), _around(x, reach[1], width)
    (total, weight), is_known = np.zeros((2, y.size)), np.zeros(y.size, bool)
    for (i, j), read in parts:
        if overlap(i, down) and overlap(j, across):
            values = np.ascontiguousarray(read(), np.float64)
            _add(total, weight, is_known, y, x, values, i.start, j.start, *reach, height, width)
    if not np.isfinite(lift[is_known]).all():
        raise SplatflowError(
            "Part of the terrain lies outside the grid of its height datum. Leave that part out, "
            "or give the metres to add as --height-offset."
        )
    weight[~is_known] = np.nan
    total /= weight
    total *= warp.source.frame.units.up / warp.target.frame.units.up
    total += lift
    return total.astype(dtype).reshape(shape)


@kernel
def _add(
    total: Doubles,
    weight: Doubles,
    is_known: Array,
    y: Doubles,
    x: Doubles,
    values: Doubles,
    top: int,
    left: int,
    tall: float,
    wide: float,
    height: int,
    width: int,
) -> None:
    """Add the old samples from `top` and `left` on, of `height` by `width`, to the new ones."""
    bottom, right = top + values.shape[0], left + values.shape[1]
    for n in range(y.size):
        if not (top - tall < y[n] < bottom + tall and left - wide < x[n] < right + wide):
            continue
        under_i = min(max(int(y[n] + 0.5 + ON_THE_EDGE), 0), height - 1)
        under_j = min(max(int(x[n] + 0.5 + ON_THE_EDGE), 0), width - 1)
        for i in range(max(int(y[n] - tall), top), min(int(y[n] + tall) + 1, bottom)):
            of_row = 1 - abs(i - y[n]) / tall
            for j in range(max(int(x[n] - wide), left), min(int(x[n] + wide) + 1, right)):
                of_column, value = 1 - abs(j - x[n]) / wide, values[i - top, j - left]
                if of_row > 0 and of_column > 0 and not np.isnan(value):
                    total[n] += of_row * of_column * value
                    weight[n] += of_row * of_column
                    is_known[n] |= i == under_i and j == under_j
