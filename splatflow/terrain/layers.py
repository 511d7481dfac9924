"""Grids that are derived from heights: flow, rivers, slope, normals and land."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import dask.array as da
import numpy as np
import xarray as xr
from dask.base import tokenize

from splatflow.core import arguments
from splatflow.core.arrays import Array, Flags, Floats
from splatflow.core.errors import SplatflowError
from splatflow.terrain.attributes import no_data_values
from splatflow.terrain.catalog import LAYER_NAMES
from splatflow.terrain.field import as_field
from splatflow.terrain.heights import EAGER_BLOCK_SIDE
from splatflow.terrain.noise.recipe import Generated
from splatflow.terrain.noise.world import blocks_for, unedited_window
from splatflow.terrain.placement import Placement, placement_of, upward_of
from splatflow.terrain.quantize import PLACE_ATTRIBUTES
from splatflow.terrain.relief import horn_gradient
from splatflow.terrain.rivers import NOT_FLUVIAL, Rivers, rivers_of
from splatflow.terrain.scratch_raster import Heights, Sliced

COMPONENTS = ("east", "north", "up")
UNITS = {"flow": "samples", "river": "samples", "slope": "degrees"}
OF_WATER = ("flow", "river")
STRIP_SAMPLES = 2**16

Derive = Callable[[Array, int, int], Array]
"""Takes heights, and the row and column of the first."""


@dataclass(frozen=True)
class Layer:
    name: str
    derive: Derive

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(bool if self.name == "land" else np.float32)

    @property
    def bands(self) -> tuple[str, ...]:
        return COMPONENTS if self.name == "normal" else (self.name,)

    @property
    def margin(self) -> int:
        """The samples around each one that decide it."""
        return int(self.name in ("slope", "normal"))


@dataclass(frozen=True)
class Derived:
    """A layer of heights that have this `shape`, from this row and column on."""

    layer: Layer
    heights: Heights
    shape: tuple[int, ...]
    top: int = 0
    left: int = 0

    def read(self, rows: range, columns: range) -> Array:
        top, left, margin = self.top + rows.start, self.left + columns.start, self.layer.margin
        down = range(max(top - margin, 0), min(top + len(rows) + margin, self.shape[0]))
        across = range(max(left - margin, 0), min(left + len(columns) + margin, self.shape[1]))
        values = self.layer.derive(self.heights.read(down, across), down.start, across.start)
        return values[top - down.start :, left - across.start :][: len(rows), : len(columns)]


def layer_of(field: xr.DataArray, name: str) -> Layer:
    arguments.choice("layer", name, LAYER_NAMES)
    no_data = no_data_values(field.attrs)
    if name == "land":
        return Layer(name, partial(_land, upward_of(field), no_data))
    if name in OF_WATER:
        return Layer(name, checked_rivers(field, name).under)
    place = placement_of(field)
    return Layer(name, partial(_tilt, name, place, place.upward, no_data))


def checked_rivers(field: xr.DataArray, layer: str) -> Rivers:
    rivers = rivers_of(field)
    if rivers is None:
        raise SplatflowError(f"{NOT_FLUVIAL} Give the kind fluvial, or leave that layer out.")
    return replace(rivers, as_widths=layer == "river")


def terrain_layer(
    field: xr.DataArray, name: Literal["flow", "slope", "normal", "land", "river"]
) -> xr.DataArray:
    """Return a lazy layer of a terrain, on the same grid.

    Args:
        field: Heights, as `write_terrain` takes them.
        name: ``"flow"`` is the number of samples that drain through each one, and needs a fluvial
            world. ``"slope"`` is in degrees. ``"normal"`` is a unit vector, along a third dim of
            east, north and up. ``"land"`` is True above height 0. ``"river"`` is the width in
            samples of the channel that covers each one, or 0, and needs a fluvial world too.

    >>> import splatflow as sf
    >>> world = sf.heightfield(2**20, 2**20, seed=7, kind="fluvial")
    >>> rivers = terrain_layer(world, "flow")[:513, :513] > 2000
    >>> rivers.shape, rivers.dtype
    ((513, 513), dtype('bool'))
    """
    field = as_field(field)
    layer, window = layer_of(field, name), unedited_window(field)
    if window:
        world, top, left = window
        derived = Derived(layer, Generated(world.recipe, top, left), field.shape)
        reader = checked_rivers(field, name) if name in OF_WATER else derived
        shape = field.shape + (3,) * (name == "normal")
        key = f"{name}-{tokenize(field.data.name, repr(layer))}"
        data = Sliced(reader, shape, layer.dtype).lazy(blocks_for(shape), key)
    else:
        data = _mapped(layer, field.data if field.chunks else field.chunk(EAGER_BLOCK_SIDE).data)
    attrs = {key: field.attrs[key] for key in PLACE_ATTRIBUTES if key in field.attrs}
    attrs |= {"units": UNITS[name]} if name in UNITS else {}
    dims = (*field.dims, "component")[: data.ndim]
    result = xr.DataArray(data, dims=dims, coords=field.coords, name=name, attrs=attrs)
    return result.assign_coords(component=list(COMPONENTS)) if name == "normal" else result


def _mapped(layer: Layer, heights: Any) -> Any:
    heights = heights.rechunk([tuple(filter(None, sizes)) for sizes in heights.chunks])
    edges = [np.cumsum([0, *sizes]).tolist() for sizes in heights.chunks]
    extra = ((3,),) * (layer.name == "normal")
    return da.map_blocks(
        partial(_of_block, layer, edges),
        da.overlap.overlap(heights, layer.margin, "none") if layer.margin else heights,
        chunks=heights.chunks + extra,
        new_axis=2 if extra else None,
        meta=np.empty((0,) * (2 + len(extra)), layer.dtype),
        token=layer.name,
    )


def _of_block(
    layer: Layer, edges: list[list[int]], heights: Array, block_id: tuple[int, ...] = ()
) -> Array:
    (top, bottom), (left, right) = (at[n : n + 2] for at, n in zip(edges, block_id, strict=False))
    above, before = min(top, layer.margin), min(left, layer.margin)
    values = layer.derive(heights, top - above, left - before)
    return values[above : above + bottom - top, before : before + right - left]


def _land(upward: int, no_data: list[float], heights: Array, top: int, left: int) -> Flags:
    return np.asarray((heights > 0 if upward > 0 else heights < 0) & ~np.isin(heights, no_data))


def _tilt(
    name: str,
    place: Placement,
    upward: int,
    no_data: list[float],
    heights: Array,
    top: int,
    left: int,
) -> Floats:
    """Return slopes or normals. At an edge the ground is taken to go on as it was going."""
    rows, columns = heights.shape
    out = np.empty(heights.shape + (3,) * (name == "normal"), np.float32)
    step = max(STRIP_SAMPLES // columns, 4)
    for start in range(0, rows, step):
        stop = min(start + step, rows)
        given = heights[max(start - 1, 0) : stop + 1]
        strip = np.where(np.isin(given, no_data), np.nan, upward * given.astype(np.float64))
        beyond = (int(start == 0), int(stop == rows)), (1, 1)
        strip = np.pad(strip, beyond, "reflect", reflect_type="odd")
        across, down = horn_gradient(strip, 1)
        step_x, step_y = place.ground_steps(top + np.arange(start, stop), left + np.arange(columns))
        # Horn's gradient leaves out the sample itself, which may be a void.
        east, north = across / step_x + 0 * strip[1:-1, 1:-1], down / step_y
        steepness = east * east + north * north
        if name == "slope":
            out[start:stop] = np.degrees(np.arctan(np.sqrt(steepness)))
        else:
            up = 1 / np.sqrt(1 + steepness)
            out[start:stop] = np.stack([-east * up, -north * up, up], axis=-1)
    return out
