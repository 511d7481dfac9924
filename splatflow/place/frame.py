"""The `Frame`: all that is known of where a cloud, a terrain or a tileset lies."""

from dataclasses import KW_ONLY, dataclass

import numpy as np
from numpy.typing import ArrayLike

from splatflow.core.arguments import Triple
from splatflow.core.arrays import Doubles
from splatflow.place.axes import Y_UP_TO_Z_UP, upright
from splatflow.place.crs import EARTH_CENTRED, Units, crs_text, ground_scale, units_of
from splatflow.place.globe import ground_axes

# Survey grids such as UTM stay this close to true scale, and their users expect round spacings.
_TRUE_TO_SCALE = 0.0025


@dataclass(frozen=True)
class Frame:
    """Readers state these facts, and leave None for what a file does not say.

    World coordinates are `origin + to_world @ position`.
    """

    origin: Triple | None = None
    up: str | None = None
    """The axis of the positions that points up."""
    crs: str | None = None
    height_unit: float | None = None
    """Metres upward in one unit of the heights, if the data says so apart from its CRS."""
    _: KW_ONLY
    is_up_guessed: bool = False
    heading: float | None = None
    """In an Earth-centred CRS: the data has a level frame of its own, turned by these degrees."""
    position_step: float | None = None
    """The file had no origin, and held world coordinates in steps of this size."""

    @property
    def is_earth_centred(self) -> bool:
        """It needs no pyproj: no map has an origin so far from its plane."""
        if not (self.crs and self.origin):
            return False
        return crs_text(self.crs) == EARTH_CENTRED or abs(self.origin[2]) > 100_000

    @property
    def to_y_up(self) -> Doubles | None:
        """The turn from the positions' axes to east, up and south, if up is known."""
        if self.up:
            return upright(self.up)
        return Y_UP_TO_Z_UP.T @ self._ground_axes.T if self.crs else None

    @property
    def to_world(self) -> Doubles:
        """The turn from the positions' axes to the CRS's, where a stated up is not the CRS's."""
        if self.crs and self.up:
            return np.asarray(self._ground_axes @ Y_UP_TO_Z_UP @ upright(self.up))
        return np.eye(3)

    @property
    def _ground_axes(self) -> Doubles:
        if self.origin and self.is_earth_centred:
            return ground_axes(self.origin, self.heading or 0)
        return np.eye(3)

    @property
    def metres_per_unit(self) -> Doubles:
        """True metres in one unit of a cloud's positions: east, up and south of the origin."""
        if not self.crs or self.is_earth_centred or self.units.is_geographic:
            return np.ones(3)
        along_x, along_y = (
            self.ground_scale(*self.origin[:2]) if self.origin else [self.units.across] * 2
        )
        return np.array([along_x, abs(self.units.up), along_y])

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
