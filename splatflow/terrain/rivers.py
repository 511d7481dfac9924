"""The rivers of a field that came from a fluvial world."""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import xarray as xr

from splatflow.core import arguments
from splatflow.core.arrays import Array, Floats
from splatflow.core.errors import SplatflowError
from splatflow.terrain.noise.heightfield import heightfield
from splatflow.terrain.noise.recipe import Recipe
from splatflow.terrain.noise.world import PLAIN_FIELDS, unedited_window
from splatflow.terrain.placement import placement_of
from splatflow.terrain.quantize import claimed_domain
from splatflow.terrain.water import channels
from splatflow.terrain.water.network import Links

NOT_FLUVIAL = (
    "Flow and rivers need the heights of a fluvial world, or of a window of one, as they were "
    "generated."
)


@dataclass(frozen=True)
class Rivers:
    """A window of a fluvial world, in the rows and columns of the field."""

    recipe: Recipe
    top: int
    left: int
    as_widths: bool = False
    """Whether it reads the rivers' widths, and not the flow."""

    def read(self, rows: range, columns: range) -> Floats:
        layer = self.recipe.river_widths if self.as_widths else self.recipe.flow
        return layer(self.top + rows.start, self.left + columns.start, len(rows), len(columns))

    def courses(self, rows: range, columns: range) -> tuple[Floats, Links]:
        landscape = self.recipe.landscape
        assert landscape
        down = range(self.top + rows.start, self.top + rows.stop)
        return landscape.courses(down, range(self.left + columns.start, self.left + columns.stop))

    def made(self, heights: Array, top: int, left: int) -> bool:
        """Whether these are the world's own heights, at this row and column of the field."""
        own = self.recipe.heights(self.top + top, self.left + left, *heights.shape)
        return bool((own == heights).all())

    def check(self, heights: Array, top: int, left: int) -> None:
        if not self.made(heights, top, left):
            raise SplatflowError(
                f"{NOT_FLUVIAL} These differ from their recipe near row {top:,}, column {left:,}."
            )

    def under(self, heights: Array, top: int, left: int) -> Floats:
        """Return the layer for heights that may have been edited, or refuse them."""
        self.check(heights, top, left)
        return self.read(range(top, top + heights.shape[0]), range(left, left + heights.shape[1]))

    def shrunk(
        self, samples: tuple[int, ...], pixels: tuple[int, int], rows: range, columns: range
    ) -> Floats:
        """Return the largest drainage area, in pixels, in each of these pixels of a picture.

        It comes from a coarse level of the network, which is cheap and leaves rivers unbroken.
        """
        landscape = self.recipe.landscape
        assert landscape
        down, across = (count / n for count, n in zip(samples, pixels, strict=True))
        level = int(min(down, across)).bit_length() - 1
        if level > landscape.base_level:
            return np.zeros((len(rows), len(columns)), np.float32)
        i, j = (
            (first + (np.arange(at.start, at.stop + 1) * side).astype(np.int64)) >> level
            for first, at, side in ((self.top, rows, down), (self.left, columns, across))
        )
        cells = [range(int(at[0]), int(at[-1])) for at in (i, j)]
        if level:
            areas = landscape.streams(level, cells[0], cells[1])
        else:  # Close up, a river is as wide as its channel.
            areas = landscape.around(cells[0], cells[1])[1]
            areas = channels.spread(areas, areas, areas, np.maximum)
        areas = np.maximum.reduceat(np.maximum.reduceat(areas, i[:-1] - i[0]), j[:-1] - j[0], 1)
        return np.asarray(areas / np.float32(down * across))


def rivers_of(field: xr.DataArray) -> Rivers | None:
    """Return the rivers that a field's attributes and place suggest. Its heights may be edited."""
    attributes = field.attrs
    if str(attributes.get("kind")) != "fluvial":
        return None
    with suppress(ArithmeticError, LookupError, TypeError, ValueError):
        # Through the public function, since a file may hold any numbers.
        options: dict[str, Any] = {name: attributes[name] for name in (*PLAIN_FIELDS, "cell_size")}
        options |= {"domain": claimed_domain(attributes), "island": bool(attributes.get("island"))}
        options["plains"] = attributes.get("plains", 0)
        options["tileable"] = attributes.get("period", False)
        window = unedited_window(heightfield(*attributes["world_size"], **options))
        assert window
        world, cell = window[0], window[0].cell_size
        # Apart from the rest, since a stored world may be one that is too small for its share.
        if (share := attributes.get("land_fraction")) is not None:
            share = arguments.number_between("land_fraction", share, 0, 1)
        east, north = attributes.get("recipe_origin", (0, 0))
        place = placement_of(field.assign_attrs(world_origin=(-east, -north)))
        top, left = round(-place.y.start / cell), round(place.x.start / cell)
        rows, columns = field.shape
        inside = 0 <= top <= world.height - rows and 0 <= left <= world.width - columns
        if inside and np.allclose([place.x.step, -place.y.step], cell):
            return Rivers(replace(world.recipe, land_fraction=share), top, left)
    return None
