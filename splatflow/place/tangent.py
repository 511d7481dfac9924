"""A true Cartesian frame at a site: metres east, north and up of one point of a map.

A map is no such frame. Its scale and its north vary, and its heights follow the Earth's curve,
which drops by half a metre in 2.5 km.
"""

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np

from splatflow.core.arrays import Doubles
from splatflow.place.crs import is_geocentric, map_of, pyproj, to_own_ellipsoid, units_of


@dataclass(frozen=True)
class TangentRoute:
    """Takes points from a CRS to the frame, or back. It involves no datum, and so no grid.

    Heights above sea level are taken as they are. Over a site the geoid is a tilted plane, which
    a similarity takes up.
    """

    crs: str
    centre: tuple[float, ...]
    """In the CRS."""
    is_to_map: bool = False

    @property
    def source(self) -> str:
        return "the site's frame" if self.is_to_map else self.crs

    @property
    def target(self) -> str:
        return self.crs if self.is_to_map else "the site's frame"

    @property
    def inverse(self) -> "TangentRoute":
        return replace(self, is_to_map=not self.is_to_map)

    def __call__(self, points: Doubles) -> Doubles:
        x, y, z = np.array(points.T, np.float64, order="C")
        frame = _topocentric(self.crs, self.centre)
        if not self.is_to_map:
            return np.column_stack(frame.transform(*_geodetic(self.crs, x, y, z), inplace=True))
        frame.transform(x, y, z, inplace=True, direction="INVERSE")
        if is_geocentric(self.crs):
            return np.column_stack([x, y, z])
        x, y = (angle / _degrees_per_unit(self.crs) for angle in (x, y))
        to_own_ellipsoid(self.crs).transform(x, y, inplace=True, direction="INVERSE")
        return np.column_stack([x, y, z / units_of(self.crs).up])


def _geodetic(crs: str, x: Any, y: Any, z: Any) -> tuple[Any, Any, Any]:
    """Return degrees and metres on the CRS's own ellipsoid. Earth-centred points stay."""
    if is_geocentric(crs):
        return x, y, z
    lon, lat = (at * _degrees_per_unit(crs) for at in to_own_ellipsoid(crs).transform(x, y))
    return lon, lat, z * units_of(crs).up


@lru_cache(maxsize=64)
def _degrees_per_unit(crs: str) -> float:
    return units_of(map_of(crs).geodetic_crs.to_wkt()).across


@lru_cache(maxsize=64)
def _topocentric(crs: str, centre: tuple[float, ...]) -> Any:
    ellipsoid = map_of(crs).ellipsoid
    shape = f"+a={ellipsoid.semi_major_metre!r} +b={ellipsoid.semi_minor_metre!r}"
    x, y, z = _geodetic(crs, *centre)
    steps = [f"topocentric {shape} +X_0={x!r} +Y_0={y!r} +Z_0={z!r}"]
    if not is_geocentric(crs):
        place = f"topocentric {shape} +lon_0={x!r} +lat_0={y!r} +h_0={z!r}"
        steps = ["unitconvert +xy_in=deg +xy_out=rad", f"cart {shape}", place]
    return pyproj().Transformer.from_pipeline(" +step +proj=".join(["+proj=pipeline", *steps]))
