"""A generated world at every Nth sample, without what is too fine to show there."""

from dataclasses import dataclass

import xarray as xr
from dask.base import tokenize

from splatflow.core import arguments
from splatflow.core.arrays import Array
from splatflow.core.errors import SplatflowError
from splatflow.terrain.field import as_field
from splatflow.terrain.noise.recipe import Recipe
from splatflow.terrain.noise.world import MAX_SIDE, RECIPE_ATTRIBUTES, blocks_for, unedited_window
from splatflow.terrain.scratch_raster import Sliced


@dataclass(frozen=True)
class Overview:
    """The heights of a recipe, `step` samples apart from this row and column on."""

    recipe: Recipe
    top: int
    left: int
    step: int

    def read(self, rows: range, columns: range) -> Array:
        down, across = (
            range(first + at.start * self.step, first + at.stop * self.step, self.step)
            for first, at in ((self.top, rows), (self.left, columns))
        )
        return self.recipe.overview(down, across)


def overview(field: xr.DataArray, step: int) -> xr.DataArray:
    """Return a terrain at every `step`th sample, lazily, at about the cost of those alone.

    Of a generated world, or a window of one, it leaves out the detail that is too fine to show, so
    its heights are near those of ``field[::step, ::step]``. Of any other field it is that slice.

    Args:
        step: A power of two.

    >>> import splatflow as sf
    >>> overview(sf.heightfield(2**20, 2**20, seed=7), 4096).compute().shape
    (256, 256)
    """
    field, step = as_field(field), arguments.whole_number("step", step, 1, MAX_SIDE)
    if step & (step - 1):
        lower = 1 << step.bit_length() - 1
        raise SplatflowError(f"step must be a power of two, such as {lower} or {2 * lower}.")
    if step == 1:
        return field
    every = dict.fromkeys(field.dims, slice(None, None, step))
    # These heights are no window of the recipe's world.
    dropped = {*RECIPE_ATTRIBUTES, "recipe_origin"} - {"domain"}
    attrs = {name: value for name, value in field.attrs.items() if name not in dropped}
    if not (window := unedited_window(field)):
        sliced = field.isel(every).copy(deep=False)
        sliced.attrs = attrs
        return sliced
    (world, top, left), shape = window, tuple(len(range(0, side, step)) for side in field.shape)
    heights = Overview(world.recipe, top, left, step)
    name = f"overview-{tokenize(repr(heights), shape)}"
    data = Sliced(heights, shape, field.dtype).lazy(blocks_for(shape), name)
    # Not from the field itself: to slice it, dask would list every block of the world.
    coords = field.coords.to_dataset().isel(every).coords
    attrs["cell_size"] = world.cell_size * step
    return xr.DataArray(data, coords, field.dims, field.name, attrs)
