"""Resample a terrain to another size over the same area.

As in GDAL's bilinear resampling, a sample stands for the pixel around it, and the triangle that
weighs its neighbours widens when pixels grow. Voids and what lies past the edge have no weight.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from splatflow.core import arguments
from splatflow.core.arrays import Array, Doubles
from splatflow.core.jit import kernel
from splatflow.core.tokens import token
from splatflow.terrain.noise.world import RECIPE_ATTRIBUTES
from splatflow.terrain.placement import placement_of
from splatflow.terrain.sources.model import MAX_SIDE, Dem, Read, Window, band_shape, check_size

BLOCK_SIDE = 1024
LEAST_KNOWN_WEIGHT = 0.5


class _Span(NamedTuple):
    """New samples along one axis, which are `step` of the `total` old ones apart."""

    start: int
    stop: int
    step: float
    total: int

    @property
    def needs(self) -> range:
        reach = max(self.step, 1)
        first, last = ((at + 0.5) * self.step - 0.5 for at in (self.start, self.stop - 1))
        return range(
            max(math.floor(first - reach) + 1, 0), min(math.ceil(last + reach), self.total)
        )


def checked_shape(size: Any) -> tuple[int, int]:
    sides = zip(("width", "height"), arguments.pair("size", size), strict=True)
    width, height = (arguments.whole_number(f"The {name}", n, 1, MAX_SIDE) for name, n in sides)
    return height, width


def resampled(model: Dem, size: Any) -> Dem:
    height, width = shape = checked_shape(size)
    if shape == model.shape:
        return model
    check_size(model.inputs[0], shape)
    old, coords = model.lazy(), dict[str, Any]()
    placement_of(old)  # It refuses uneven coordinates.
    for dim, before, after in zip(model.dims, model.shape, shape, strict=True):
        # Rows without coordinates run south.
        given = old[dim].values if dim in old.coords else np.arange(before) * (-1) ** (not coords)
        step = (float(given[-1]) - float(given[0])) / (before - 1) if before > 1 else 1
        places = given[0] + step * ((np.arange(after) + 0.5) * before / after - 0.5)
        coords[dim] = xr.Variable(dim, places, old[dim].attrs)
    dropped = {*RECIPE_ATTRIBUTES, "recipe_origin"} - {"domain"}
    dtype = np.promote_types(model.dtype, np.float32)
    return replace(
        model,
        token=token(model.token, shape),
        shape=shape,
        dtype=dtype,
        # Square blocks would each read the same bands of rows again.
        block=band_shape(width) if model.grid[1] == 1 else (BLOCK_SIDE, BLOCK_SIDE),
        reader=partial(_reader, model, shape, dtype),
        coords=coords,
        attrs={name: value for name, value in model.attrs.items() if name not in dropped},
        encoding={},
        details=None,
        working_bytes=model.block_bytes + 24 * min(width * height, BLOCK_SIDE**2),
    )


def _reader(model: Dem, shape: tuple[int, int], dtype: Any, rows: range, columns: range) -> Read:
    axes = zip((rows, columns), model.shape, shape, strict=True)
    down, across = (_Span(at.start, at.stop, old / new, old) for at, old, new in axes)
    return partial(_block, list(model.blocks((down.needs, across.needs))), down, across, dtype)


def _block(parts: Sequence[tuple[Window, Read]], down: _Span, across: _Span, dtype: Any) -> Array:
    sums = np.zeros((3, down.stop - down.start, across.stop - across.start))
    needed = down.needs
    for (rows, columns), read in parts:
        values = read()
        for row in range(max(rows.start, needed.start), min(rows.stop, needed.stop)):
            line = values[row - rows.start].astype(np.float64)
            _add_row(
                sums, line, row, columns.start, down.start, across.start, down.step, across.step
            )
    total, known, whole = sums
    known[known < LEAST_KNOWN_WEIGHT * whole] = np.nan
    total /= known
    return np.asarray(total, dtype)


@kernel
def _add_row(
    sums: Doubles,
    line: Doubles,
    row: int,
    column: int,
    top: int,
    left: int,
    down: float,
    across: float,
) -> None:
    """Add old samples, from this `row` and `column` on, to the new ones from `top` and `left` on.

    The planes of `sums` are weighted heights, their weights, and those with the voids' too.
    """
    _, rows, columns = sums.shape
    tall, wide = max(down, 1.0), max(across, 1.0)
    first = max(int((column - wide) / across) - 1 - left, 0)
    stop = min(int((column + line.size + wide) / across) + 2 - left, columns)
    narrow = np.zeros((3, max(stop - first, 0)))
    for j in range(first, stop):
        middle = (left + j + 0.5) * across - 0.5 - column
        for at in range(max(int(middle - wide), 0), min(int(middle + wide) + 1, line.size)):
            weight = max(1 - abs(at - middle) / wide, 0.0)
            narrow[2, j - first] += weight
            if weight and not np.isnan(line[at]):
                narrow[0, j - first] += weight * line[at]
                narrow[1, j - first] += weight
    start = max(int((row - tall) / down) - 1 - top, 0)
    for i in range(start, min(int((row + tall + 1) / down) + 2 - top, rows)):
        weight = 1 - abs(row - ((top + i + 0.5) * down - 0.5)) / tall
        if weight > 0:
            for plane in range(3):
                for j in range(first, stop):
                    sums[plane, i, j] += weight * narrow[plane, j - first]
