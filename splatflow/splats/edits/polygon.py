"""The polygon that `crop` cuts with. Each splat is judged in the polygon's own coordinates."""

from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np

from splatflow.core.errors import SplatflowError
from splatflow.formats.splat_values import Array
from splatflow.place.crs import LON_LAT, degrees_of, same_crs, to_degrees, units_of
from splatflow.place.route import Route
from splatflow.splats.cloud import Cloud
from splatflow.splats.edits.areas import Areas, read_areas, shapely
from splatflow.splats.edits.reprojection import crs_of
from splatflow.splats.edits.shapes import Box
from splatflow.splats.frames import frame_of

# No cloud reaches the first so far from its origin, and few the second.
_FARTHEST_DEGREES, _NEAR_DEGREES, _METRES_PER_DEGREE = 30.0, 2.0, 111_000
# A few points of a box tell where all of it lands, if it is no wider than this in its own units.
_LATTICE, _WIDEST = np.array([*product((0, 0.5, 1), repeat=3)]), 500_000
# Degrees mistaken for lengths give an area this small for its distance from zero, or this far off.
_SPECK, _ELSEWHERE = 0.001, 100_000
_CELLS, _SAMPLED = 48, 1024
_OUTSIDE, _INSIDE, _UNSURE = range(3)


@dataclass(frozen=True)
class Polygon:
    """Point-in-polygon tests: by a coarse grid, and by PROJ and GEOS near an edge."""

    areas: Areas
    route: Route | None
    """None for areas in the cloud's own coordinates. The two below then leave out the up axis."""
    origin: Array
    to_world: Array

    @classmethod
    def on(cls, cloud: Cloud, polygon: Any) -> "Polygon":
        frame, origin = frame_of(cloud), np.array(cloud.origin or [0.0] * 3)
        if not frame.crs:
            areas = read_areas(polygon, None)
            axes = _level_axes(cloud, areas, origin)
            return cls(areas, None, origin[axes], np.eye(3)[axes])
        areas, crs = read_areas(polygon, LON_LAT), crs_of(cloud)
        lon, lat = degrees_of(crs, origin)
        route = Route.of(crs, areas.crs or LON_LAT, 0.0, origin)
        shape = cls(areas, route, origin, frame.to_world)
        shape._check_reach(lon, lat)
        return shape

    def holds(self, position: Array) -> Array:
        states = self._states(position)
        inside, unsure = states == _INSIDE, np.flatnonzero(states == _UNSURE)
        places, geos = self._places(position[unsure]), shapely()
        inside[unsure] = geos.intersects_xy(self.areas.around(places), places)
        for outline, message in self.areas.doubts:
            if geos.intersects_xy(geos.from_wkb(outline), places[~inside[unsure]]).any():
                raise SplatflowError(message)
        return np.asarray(inside)

    def misses(self, low: Array, high: Array) -> Array:
        """Return which of these boxes have no point in common with the shape."""
        _, places, is_known = self._lattices(low, high)
        least, most = places[is_known].min(axis=1), places[is_known].max(axis=1)
        least, most = least - (most - least) / 10 - 1e-9, most + (most - least) / 10 + 1e-9
        boxes, missed = shapely().box(*least.T, *most.T), np.isnan(low[:, 0])
        area = self.areas.around(np.vstack([least, most]))
        missed[is_known] = ~shapely().intersects(area, boxes) & ~self._in_doubt(boxes)
        return np.asarray(missed)

    def _places(self, position: Array) -> Array:
        """Return (n, 2) coordinates in the polygon's CRS, which are NaN where it has none."""
        with np.errstate(all="ignore"):
            world = np.einsum("ij,nj->ni", self.to_world, position) + self.origin
            places = self.route(world)[:, :2] if self.route else world
        lost = ~np.isfinite(places).all(axis=1)
        places[lost] = np.nan
        # As past the edge of a datum's grid.
        if self.route and lost.any() and same_crs(self.areas.crs, LON_LAT):
            places[lost] = np.column_stack(to_degrees(self.route.source, *world[lost].T))
        return places

    def _lattices(self, low: Array, high: Array) -> tuple[Array, Array, Array]:
        """Return points all over each box, their places, and whether those bound all its places."""
        with np.errstate(all="ignore"):
            sides = high.astype(np.float64) - low
            points = low[:, None] + sides[:, None] * _LATTICE
        places = self._places(points.reshape(-1, 3)).reshape(-1, len(_LATTICE), 2)
        # Longitudes jump at the antimeridian, and race near a pole.
        is_even = np.ptp(places[..., 0], axis=1) < (self.areas.turn / 36 or np.inf)
        return points, places, is_even & (sides.max(axis=1) <= _WIDEST)

    def _states(self, position: Array) -> Array:
        """Tell what can be told from a linear fit of the route, with a wide margin for its bend."""
        unsure, geos = np.full(len(position), _UNSURE, np.uint8), shapely()
        sample = position[:: max(1, len(position) // _SAMPLED)]
        if len(sample := sample[np.isfinite(sample).all(axis=1)]) < _SAMPLED // 2:
            return unsure
        low, high = np.percentile(sample.astype(np.float64), [5, 95], axis=0)
        box = Box(tuple(low - (high - low) / 8), tuple(high + (high - low) / 8))
        box = box.relative_to((0, 0, 0))
        (points,), (places,), (is_known,) = self._lattices(*np.array(box)[:, None])
        if not is_known or not (cell := np.ptp(places, axis=0) / _CELLS).all():
            return unsure
        corner, middle = places.min(axis=0), points.mean(axis=0)
        cells = (places - corner) / cell
        slopes = np.linalg.lstsq(points - middle, cells - cells.mean(axis=0), rcond=None)[0]
        start = cells.mean(axis=0) - middle @ slopes
        margin = 1 / 16 + 4 * np.abs(points @ slopes + start - cells).max(axis=0)
        each = np.indices((_CELLS, _CELLS)).reshape(2, -1).T
        least, most = corner + (each - margin) * cell, corner + (each + 1 + margin) * cell
        boxes, area = geos.box(*least.T, *most.T), self.areas.around(np.vstack([least, most]))
        states = np.where(met := geos.intersects(area, boxes), _UNSURE, _OUTSIDE).astype(np.uint8)
        states[self._in_doubt(boxes)] = _UNSURE
        states[np.flatnonzero(met)[geos.contains_properly(area, boxes[met])]] = _INSIDE
        with np.errstate(all="ignore"):
            x, y, z = np.array(position.T, np.float64, order="C")
            column, row = (
                (x * a + y * b + z * c + first).astype(np.intp).clip(0, _CELLS - 1)
                for (a, b, c), first in zip(slopes.T, start, strict=True)
            )
        return np.where(box.holds(position), states[column * _CELLS + row], unsure)

    def _in_doubt(self, boxes: Array) -> Array:
        doubts = shapely().from_wkb([doubt.outline for doubt in self.areas.doubts])
        return np.isin(np.arange(len(boxes)), shapely().STRtree(doubts).query(boxes)[0])

    def _check_reach(self, lon: float, lat: float) -> None:
        """Refuse areas that cannot be meant for a cloud whose origin is at this rough place."""
        areas, (place,) = self.areas, self._places(np.zeros((1, 3)))
        degree = areas.turn / 360 or _METRES_PER_DEGREE / units_of(areas.crs or LON_LAT).across

        def degrees_from(point: Array) -> float:
            copies = point + np.array([[-areas.turn, 0], [0, 0], [areas.turn, 0]])[:, None]
            gaps = np.maximum(areas.bounds[:, :2] - copies, copies - areas.bounds[:, 2:]).clip(0)
            gaps[..., 0] *= np.cos(np.radians(lat)) if areas.turn else 1
            return float(np.hypot(*gaps.T).min()) / degree

        distance = degrees_from(place)
        is_swapped = bool(areas.turn) and degrees_from(place[::-1]) < _NEAR_DEGREES / 10
        if distance < (_NEAR_DEGREES if is_swapped else _FARTHEST_DEGREES):
            return
        for outline, message in areas.doubts:
            if (
                shapely().from_wkb(outline).distance(shapely().Point(place))
                < _NEAR_DEGREES * degree
            ):
                raise SplatflowError(message)
        x, y = areas.bounds[0].reshape(2, 2).mean(axis=0)
        advice = "Its coordinates look swapped: put longitude first." * is_swapped
        raise SplatflowError(
            f"{areas.name}, around ({x:.4f}, {y:.4f}), is nowhere near the cloud, at longitude "
            f"{lon:.4f} and latitude {lat:.4f}. {advice or 'Check both CRSs.'}"
        )


def _level_axes(cloud: Cloud, areas: Areas, origin: Array) -> list[int]:
    """Return the two axes of a cloud with no CRS that the areas are along. It never guesses."""
    which, up = cloud.inputs[0] if cloud.inputs else "the cloud", frame_of(cloud).up
    placing = f"{which} has no CRS. Name the one that it is in with --crs"
    if areas.crs:
        raise SplatflowError(
            f"{areas.name} is in {areas.crs:.60}, but {placing}. If the polygon is in the cloud's "
            "own coordinates, remove its crs."
        )
    if up is None:
        raise SplatflowError(
            f"{areas.name} needs to know which axis of {which} points up, to lie along the other "
            "two. Give --crop-up (up= of crop), or --up if no edit turns the cloud. For a polygon "
            "in longitude and latitude, give the cloud's CRS with --crs."
        )
    axes = [axis for axis, name in enumerate("xyz") if name != up[-1]]
    corners = areas.bounds.reshape(-1, 2)
    is_speck = np.ptp(corners, axis=0).max() < _SPECK * abs(corners).max()
    if (abs(corners) <= (180, 90)).all() and (is_speck or abs(origin[axes]).max() > _ELSEWHERE):
        raise SplatflowError(f"{areas.name} looks like longitudes and latitudes, but {placing}.")
    return axes
