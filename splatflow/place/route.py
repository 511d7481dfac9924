"""Transform points from one CRS to another, by one published operation of known accuracy."""

import re
import warnings
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from splatflow.core import progress
from splatflow.core.arguments import number_between
from splatflow.core.arrays import Doubles
from splatflow.core.errors import SplatflowError
from splatflow.place import crs
from splatflow.place.crs import LON_LAT, is_geocentric, map_of, parsed, pyproj, units_of

Area = tuple[float, float, float, float]

# Earth-centred datums within about 2 m of WGS 84, for which no operation may be published. The
# last are those of PROJ text that names only such a datum's ellipsoid.
_LIKE_WGS84 = re.compile(
    r"China 2000|World Geodetic System 1984|IG[Sb]\d|(International|European) Terrestrial Reference"
    r"|Unknown based on (WGS ?84|GRS ?(19)?80) ellipsoid$"
)
_LIKE_WGS84_METRES = 2.0
# In degrees. PROJ 9.4 finds no operation for an area that is only a point or a line.
_MARGIN = 1e-6


class _Leg(NamedTuple):
    pipeline: str
    """PROJ text, so that every point and every worker takes the same operation."""
    metres: float
    """Its published accuracy: 0 within one datum, and negative if none is stated."""
    name: str
    lacking: str = ""
    """A grid that would allow a more exact operation."""


def checked_offset(offset: Any) -> float | None:
    return None if offset is None else number_between("height_offset", offset, -10_000, 10_000)


@dataclass(frozen=True)
class Route:
    source: str
    target: str
    legs: tuple[_Leg, ...]
    height_offset: float | None
    """In metres. With None, the one leg converts the heights."""

    @classmethod
    def of(cls, source: str, target: str, height_offset: float | None, near: Doubles) -> "Route":
        """Choose the best operation for the (n, 3) points `near`, and say how exact it is.

        It refuses to guess at a shift of datum, or at one of heights without `height_offset`.
        """
        near = np.atleast_2d(near)
        area, old, new = (
            _area_around(source, near),
            crs.height_datum(source),
            crs.height_datum(target),
        )
        by_way_of = [crs.LON_LAT_HEIGHT] * (is_geocentric(source) or is_geocentric(target))
        stops = [source, *by_way_of, target]
        legs = [leg for ends in pairwise(stops) for leg in _flat_legs(*ends, area)]
        route = cls(source, target, tuple(legs), height_offset or 0.0)
        if height_offset is None and old != new:
            leg, grid = _best(source, target, area, with_heights=True)
            route = cls(source, target, (leg,) if leg else (), None)
            if not leg or not np.isfinite(route(near)).all():
                sync = f"Install the grid with `pyproj sync --file {grid}`, or give" if grid else ""
                raise SplatflowError(
                    f"Heights above {old or 'the ellipsoid'} cannot be converted to heights above "
                    f"{new or 'the ellipsoid'}, which may differ by 100 m: PROJ has no grid for "
                    f"that here. {sync or 'Give'} the metres to add as --height-offset. To "
                    "compare or align a scan, first `convert` it with that flag and --to-crs."
                )
        for leg in route.legs:
            if leg.metres:
                exact = f"accurate to {leg.metres:g} m" if leg.metres > 0 else "of unknown accuracy"
                better = f" The grid {leg.lacking} would give a better one." * bool(leg.lacking)
                progress.note_once(f"Changing datum by {leg.name}, {exact}.{better}")
        return route

    def __call__(self, points: Doubles) -> Doubles:
        """Return (n, 3) float64 points, which are not finite where the target has no place."""
        x, y, z = np.array(points.T, np.float64, order="C")
        ends = self.source, self.target
        old, new = (units_of(end).up for end in ends)
        if self.height_offset is None:
            # A map with no heights of its own gets metres from PROJ.
            old, new = (units_of(end).up if len(parsed(end).axis_info) < 3 else 1 for end in ends)
            z *= old
            _transformer(self.legs[0].pipeline).transform(x, y, z, inplace=True)
            return np.column_stack([x, y, z / new])
        # Only the legs to and from the Earth's centre see heights, in metres.
        first, last = int(is_geocentric(ends[0])), len(self.legs) - is_geocentric(ends[1])
        for leg in self.legs[:first]:
            _transformer(leg.pipeline).transform(x, y, z, inplace=True)
        for leg in self.legs[first:last]:
            _transformer(leg.pipeline).transform(x, y, inplace=True)
        z = (z * old + self.height_offset) / new
        for leg in self.legs[last:]:
            _transformer(leg.pipeline).transform(x, y, z, inplace=True)
        return np.column_stack([x, y, z])

    def back(self, x: Doubles, y: Doubles) -> tuple[Doubles, Doubles]:
        """Return where places on the target's map lie on the source's, or NaN."""
        places = np.array([x, y], np.float64).reshape(2, -1)
        for leg in reversed(self.legs):
            _transformer(leg.pipeline).transform(*places, inplace=True, direction="INVERSE")
        places[:, ~np.isfinite(places).all(axis=0)] = np.nan
        return places[0].reshape(x.shape), places[1].reshape(x.shape)


def _area_around(source: str, points: Doubles) -> Area | None:
    lon, lat = crs.to_degrees(source, *points.T)
    if not (known := ~np.isnan(lon + lat)).any():
        return None
    lon, lat = lon[known], lat[known].clip(-90, 90)
    # The short way round: west is then the greater, across the antimeridian.
    aside = (lon - lon[0] + 180) % 360 - 180
    ends = aside.min() - _MARGIN, aside.max() + _MARGIN
    west, east = ((lon[0] + end + 180) % 360 - 180 for end in ends)
    south, north = max(lat.min() - _MARGIN, -90), min(lat.max() + _MARGIN, 90)
    return float(west), float(south), float(east), float(north)


def _flat_legs(source: str, target: str, area: Area | None) -> list[_Leg]:
    if direct := _best(source, target, area)[0]:
        return [direct]
    is_round = is_geocentric(source) or is_geocentric(target)
    halves = [(source, target)] if is_round else [(source, LON_LAT), (LON_LAT, target)]
    return [_best(*ends, area)[0] or _unshifted(*ends) for ends in halves]


def _unshifted(source: str, target: str) -> _Leg:
    """Return the leg between two datums that agree, or refuse others."""
    names = [map_of(end).geodetic_crs.datum.name for end in (source, target)]
    for end, name in zip((source, target), names, strict=True):
        if not _LIKE_WGS84.match(name):
            raise SplatflowError(
                f"PROJ knows no shift from the datum of {end:.60} ({name:.60}) to WGS 84 at this "
                "place, and without one it may land hundreds of metres off. Name the CRS by its "
                "EPSG code, or as PROJ text with +towgs84."
            )
    way = pyproj().Transformer.from_crs(*_ends(source, target, False), always_xy=True)
    return _Leg(way.definition, _LIKE_WGS84_METRES, f"taking {names[0]} for {names[1]}")


def _ends(source: str, target: str, with_heights: bool) -> list[Any]:
    in_3d = with_heights or is_geocentric(source) or is_geocentric(target)
    ends = (parsed(end) if with_heights else map_of(end) for end in (source, target))
    return [end.to_3d() if in_3d else end for end in ends]


@lru_cache(maxsize=64)
def _best(
    source: str, target: str, area: Area | None, with_heights: bool = False
) -> tuple[_Leg | None, str]:
    """Return the best published operation that can run here, and the grid of a better one."""
    library = pyproj()
    within = library.aoi.AreaOfInterest(*area) if area else None
    with warnings.catch_warnings(action="ignore"):  # It would tell of the grid in its own words.
        try:
            group = library.transformer.TransformerGroup(
                *_ends(source, target, with_heights),
                always_xy=True,
                area_of_interest=within,
                allow_ballpark=False,
            )
        except library.exceptions.ProjError:
            return None, ""
    lacking = [] if group.best_available else group.unavailable_operations[0].grids
    grid = next((each.short_name for each in lacking if each.url and not each.available), "")
    if not group.transformers:
        return None, grid
    best = group.transformers[0]
    shifts = [at.name for at in best.operations or () if at.accuracy > 0]
    return _Leg(best.definition, best.accuracy, " + ".join(shifts) or best.description, grid), grid


@lru_cache(maxsize=64)
def _transformer(pipeline: str) -> Any:
    try:
        return pyproj().Transformer.from_pipeline(pipeline)
    except pyproj().exceptions.ProjError:
        grids = ", ".join(re.findall(r"grids=(\S+)", pipeline))
        raise SplatflowError(f"PROJ cannot read {grids}. Every worker needs that grid.") from None
