"""The `Frame`: all that is known of where a cloud, a terrain or a tileset lies."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from splatflow.core.arguments import Triple
from splatflow.place.crs import Units, ground_scale, units_of
from splatflow.place.globe import Doubles

# Survey grids such as UTM stay this close to true scale, and their users expect round spacings.
_TRUE_TO_SCALE = 0.0025


@dataclass(frozen=True)
class Frame:
    """Readers state these facts, and leave None for what a file does not say."""

    origin: Triple | None = None
    """What to add to positions to get world coordinates."""
    up: str | None = None
    """The axis that is stated to point up."""
    crs: str | None = None
    height_unit: float | None = None
    """Metres upward in one unit of the heights, if the data says so apart from its CRS."""

    @property
    def units(self) -> Units:
        """Without a CRS, lengths are metres."""
        units = units_of(self.crs) if self.crs else Units()
        return units if self.height_unit is None else units._replace(up=self.height_unit)

    def ground_scale(self, x: ArrayLike, y: ArrayLike) -> tuple[Doubles, Doubles]:
        """Return the true metres in one unit of x, and in one of y, at these world coordinates."""
        is_geographic, across, _ = self.units
        nominal = np.full(np.broadcast(x, y).shape, across)
        scales = ground_scale(self.crs, x, y) if self.crs else (nominal, nominal)
        if is_geographic:
            return scales
        along_x, along_y = (
            np.where(np.abs(scale / across - 1) > _TRUE_TO_SCALE, scale, across) for scale in scales
        )
        return along_x, along_y
