"""The layers that are written with a terrain."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from splatflow.core import arguments
from splatflow.core.errors import SplatflowError
from splatflow.terrain.catalog import LAYER_NAMES
from splatflow.terrain.field import cut_window
from splatflow.terrain.heights import Raster
from splatflow.terrain.layers import OF_WATER, Derived, Layer, checked_rivers, layer_of
from splatflow.terrain.noise.world import unedited_window
from splatflow.terrain.scratch_raster import Heights

GREYS_PER_DOUBLING = 10
_GREYS_PER_UNIT = {
    "flow": GREYS_PER_DOUBLING,
    "slope": 255 / 90,
    "normal": 127.5,
    "land": 255,
    "river": 10,
}
MEANINGS = {
    "flow": f"the drainage area in samples is 2 ** (value / {GREYS_PER_DOUBLING}), and 0 is sea",
    "slope": "degrees are 90 * value / 255",
    "normal": "red, green and blue are east, north and up, each value / 127.5 - 1",
    "land": "255 is above height 0",
    "river": "the channel's width in samples is value / 10, and 0 is no river",
}


@dataclass(frozen=True)
class Layers:
    """The layers of a window. `around` has one more sample on each side, where the terrain does.

    So the slopes of windows that are written apart agree along their edges.
    """

    names: Sequence[str] = ()
    around: xr.DataArray | None = None
    top: int = 0
    left: int = 0

    @classmethod
    def of(cls, names: Any, whole: xr.DataArray, window: Any) -> "Layers":
        names = names.split(",") if isinstance(names, str) else names
        if not isinstance(names, tuple | list):
            raise SplatflowError(f"layers must be a list of names, not {names!r:.80}.")
        names = [*dict.fromkeys(arguments.choice("layer", name, LAYER_NAMES) for name in names)]
        if window is None or not {"slope", "normal"} & set(names):
            return cls(names)
        left, top, width, height = map(int, window)
        x, y = max(left - 1, 0), max(top - 1, 0)
        bottom, right = min(top + height + 1, whole.shape[0]), min(left + width + 1, whole.shape[1])
        return cls(names, cut_window(whole, (x, y, right - x, bottom - y)), top - y, left - x)

    def of_field(self, field: xr.DataArray) -> list[Layer]:
        return [layer_of(field, name) for name in self.names]

    def readers(self, raster: Raster, heights: Heights, wider: Heights) -> dict[str, Heights]:
        """Return the layers of a raster, given its heights and those of `around`."""
        field, readers = raster.field, dict[str, Heights]()
        for layer in self.of_field(field):
            readers[layer.name] = Derived(layer, heights, field.shape)
            if layer.margin and self.around is not None:
                layer, shape = layer_of(self.around, layer.name), self.around.shape
                readers[layer.name] = Derived(layer, wider, shape, self.top, self.left)
            elif layer.name in OF_WATER and unedited_window(field):
                readers[layer.name] = checked_rivers(field, layer.name)
        return readers


NO_LAYERS = Layers()


def layer_file(name: str, layer: str, suffix: str = "") -> str:
    stem, own = os.path.splitext(name)
    return f"{stem}_{layer}{suffix or own}"


@dataclass(frozen=True)
class EightBits:
    """A layer as an image. The scales are fixed, so that any two windows match."""

    name: str
    layer: Heights

    def read(self, rows: range, columns: range) -> NDArray[np.uint8]:
        values = self.layer.read(rows, columns).astype(np.float32, copy=False)
        if self.name == "flow":
            np.log2(np.maximum(values, 1, out=values), out=values)
        elif self.name == "normal":
            values += 1
        values *= _GREYS_PER_UNIT[self.name]
        return np.asarray(np.minimum(np.rint(values, out=values), 255, out=values), np.uint8)
