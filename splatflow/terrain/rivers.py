"""The rivers of a field that came from a fluvial world."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from splatflow.core.errors import SplatflowError
from splatflow.terrain.field import placement_of
from splatflow.terrain.noise.heightfield import heightfield
from splatflow.terrain.noise.recipe import Recipe
from splatflow.terrain.noise.world import PLAIN_FIELDS, unedited_window
from splatflow.terrain.parcels import Generated
from splatflow.terrain.quantize import claimed_domain

Floats = NDArray[np.float32]

NOT_FLUVIAL = (
    "The flow layer needs the heights of a fluvial world, or of a window of one, as they were "
    "generated."
)


@dataclass(frozen=True)
class Rivers:
    """A window of a fluvial world, in the rows and columns of the field."""

    recipe: Recipe
    top: int
    left: int

    def read(self, rows: range, columns: range) -> Floats:
        top, left = self.top + rows.start, self.left + columns.start
        return self.recipe.flow(top, left, len(rows), len(columns))

    def made(self, heights: NDArray[Any], top: int, left: int) -> bool:
        """Whether these are the world's own heights, at this row and column of the field."""
        rows, columns = range(top, top + heights.shape[0]), range(left, left + heights.shape[1])
        own = Generated(self.recipe, self.top, self.left).read(rows, columns)
        return bool((own == heights).all())

    def under(self, heights: NDArray[Any], top: int, left: int) -> Floats:
        """Return the flow for heights that may have been edited, or refuse them."""
        if not self.made(heights, top, left):
            raise SplatflowError(
                f"{NOT_FLUVIAL} These differ from their recipe near row {top:,}, column {left:,}."
            )
        return self.read(range(top, top + heights.shape[0]), range(left, left + heights.shape[1]))

    def coarse(self, level: int, rows: NDArray[np.int64], columns: NDArray[np.int64]) -> Floats:
        """Return the stream in the cell of 2 ** `level` samples around each of these, ascending.

        That is cheap, and unlike a choice of samples it leaves the rivers unbroken.
        """
        landscape = self.recipe.landscape
        assert landscape
        level = min(level, landscape.base_level)
        i, j = (rows + self.top) >> level, (columns + self.left) >> level
        cells = (range(int(at[0]), int(at[-1]) + 1) for at in (i, j))
        return np.asarray(landscape.streams(level, *cells)[i - i[0]][:, j - j[0]])


def rivers_of(field: xr.DataArray) -> Rivers | None:
    """Return the rivers that a field's attributes and place suggest. Its heights may be edited."""
    attributes = field.attrs
    if str(attributes.get("kind")) != "fluvial":
        return None
    with suppress(ArithmeticError, LookupError, TypeError, ValueError):
        # Through the public function, since a file may hold any numbers.
        options: dict[str, Any] = {name: attributes[name] for name in (*PLAIN_FIELDS, "cell_size")}
        options |= {"domain": claimed_domain(attributes), "island": bool(attributes.get("island"))}
        options["tileable"] = attributes.get("period", False)
        options["land_fraction"] = attributes.get("land_fraction")
        window = unedited_window(heightfield(*attributes["world_size"], **options))
        assert window
        world, cell = window[0], window[0].cell_size
        east, north = attributes.get("recipe_origin", (0, 0))
        place = placement_of(field.assign_attrs(world_origin=(-east, -north)))
        top, left = round(-place.y.start / cell), round(place.x.start / cell)
        rows, columns = field.shape
        inside = 0 <= top <= world.height - rows and 0 <= left <= world.width - columns
        if inside and np.allclose([place.x.step, -place.y.step], cell):
            return Rivers(world.recipe, top, left)
    return None
