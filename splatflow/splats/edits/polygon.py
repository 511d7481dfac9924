"""The polygon that `crop` cuts with: GeoJSON, drawn on a cloud's own map."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from splatflow.core.errors import SplatflowError, require
from splatflow.formats.damage import MALFORMED, explained
from splatflow.formats.lenient_json import parse_object
from splatflow.formats.splat_values import Array
from splatflow.place.crs import LON_LAT, degrees_of, parsed
from splatflow.place.globe import east_north_up, to_ecef
from splatflow.place.route import Route
from splatflow.splats.cloud import Cloud
from splatflow.splats.edits.reprojection import crs_of
from splatflow.storage.location import Location

MOST_BYTES = 32_000_000

# An edge is straight in degrees. Pieces this long are straight on a map, within a millimetre.
_PIECE_DEGREES, _PIECE_UNITS = 0.001, 100.0
_NEAR_DEGREES = 2.0
_CELLS = 128
_OUTSIDE, _INSIDE, _CROSSED = range(3)


@dataclass(frozen=True)
class Polygon:
    """A grid over it settles most points, and leaves to GEOS those near an edge."""

    outline: bytes
    """As WKB, since threads cannot share a prepared geometry."""
    plane: Array
    """The two directions of the map, among the cloud's axes."""
    low: Array
    cell: Array
    states: Array

    @classmethod
    def on(cls, cloud: Cloud, polygon: Any) -> "Polygon":
        shapely, (area, source, name) = _shapely(), read_polygon(polygon)
        crs, origin = crs_of(cloud), np.array(cloud.origin or (0.0, 0.0, 0.0))
        is_round = parsed(crs).is_geocentric
        plane = east_north_up(origin).T[:2] if is_round else np.eye(3)[:2]

        def on_map(points: Array) -> Array:
            points = np.column_stack([points, np.zeros(len(points))])
            moved = Route.of(source, crs, height * is_round, points)(points)
            return np.asarray((moved - origin) @ plane.T)

        lon, lat = degrees_of(crs, origin)
        height = float((origin - to_ecef(lon, lat, 0.0)) @ east_north_up(origin)[:, 2])
        area = _near(area, source, lon, lat, name)
        piece = _PIECE_DEGREES if parsed(source).is_geographic else _PIECE_UNITS
        area = shapely.transform(shapely.segmentize(area, piece), on_map)
        if not np.isfinite(shapely.get_coordinates(area)).all():
            raise SplatflowError(f"{name} reaches past the edge of {crs:.60}. Make it smaller.")
        low, high = np.reshape(area.bounds, (2, 2))
        cell = (high - low) / _CELLS
        # With a rim of cells that lie outside, and each a little wider than rounding needs.
        x, y = np.meshgrid(*(low + cell * np.arange(-1, _CELLS + 1)[:, None]).T, indexing="ij")
        (dx, dy), (wide, tall) = cell / 64, cell * 65 / 64
        boxes = shapely.box(x - dx, y - dy, x + wide, y + tall)
        shapely.prepare(area)
        states = np.where(shapely.contains(area, boxes), _INSIDE, _CROSSED)
        states = (states * shapely.intersects(area, boxes)).astype(np.uint8)
        return cls(area.wkb, plane, low - cell, cell, states)

    def holds(self, position: Array) -> Array:
        with np.errstate(all="ignore"):
            x, y = (
                sum(position[:, axis] * np.float64(way[axis]) for axis in np.flatnonzero(way))
                for way in self.plane
            )
            column, row = (
                np.fmin(np.fmax((along - low) / cell, 0), _CELLS + 1).astype(np.intp)
                for along, low, cell in zip((x, y), self.low, self.cell, strict=True)
            )
        states = self.states[column, row]
        inside, unsure = states == _INSIDE, np.flatnonzero(states == _CROSSED)
        if len(unsure):
            inside[unsure] = _shapely().intersects_xy(self._prepared(), x[unsure], y[unsure])  # type: ignore[index]
        return np.asarray(inside)

    def misses(self, low: Array, high: Array) -> Array:
        """Return which of these boxes have no point in common with the shape."""
        low, high, shapely = low.clip(-1e30, 1e30), high.clip(-1e30, 1e30), _shapely()
        rising, falling = np.maximum(self.plane.T, 0), np.minimum(self.plane.T, 0)
        least, most = low @ rising + high @ falling, high @ rising + low @ falling
        boxes = shapely.box(*(least - self.cell / 64).T, *(most + self.cell / 64).T)
        return np.asarray(~shapely.intersects(self._prepared(), boxes))

    def _prepared(self) -> Any:
        _shapely().prepare(area := _shapely().from_wkb(self.outline))
        return area


def read_polygon(polygon: Any) -> tuple[Any, str, str]:
    """Return the area that all its parts cover, its CRS, and what to call it."""
    shapely, name = _shapely(), "The polygon"
    document = getattr(polygon, "__geo_interface__", polygon)
    if not isinstance(document, Mapping):
        name, document = str(file := Location.of(polygon)), file.read(0, MOST_BYTES + 1)
        if len(document) > MOST_BYTES:
            raise SplatflowError(f"{name} is past the limit of {MOST_BYTES:,} bytes. Simplify it.")
    try:
        document = document if isinstance(document, Mapping) else parse_object(document)
        with np.errstate(all="ignore"):
            parts = [shapely.force_2d(shapely.geometry.shape(at)) for at in _polygons(document)]
        # GIS programs still write the member that the standard dropped.
        named = (document.get("crs") or {}).get("properties", {}).get("name")
    except (*MALFORMED, shapely.errors.ShapelyError) as error:
        raise SplatflowError(f"{name} {explained(error)}. Save it as GeoJSON.") from None
    if not (parts := [part for part in parts if not part.is_empty]):
        raise SplatflowError(f"{name} holds no Polygon or MultiPolygon, so it encloses nothing.")
    for part in parts:
        if not part.is_valid:
            raise SplatflowError(
                f"{name} is not valid: {shapely.is_valid_reason(part)}. Repair it in a GIS, so "
                "that its rings are closed and do not cross."
            )
    source = str(getattr(polygon, "crs", None) or named or LON_LAT)
    parsed(source, "polygon's CRS")
    return shapely.union_all(parts), source, name


def _polygons(item: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    if item["type"] == "Polygon":
        yield item
    elif item["type"] == "MultiPolygon":
        yield from ({"type": "Polygon", "coordinates": rings} for rings in item["coordinates"])
    for inner in (item.get("geometry"), *item.get("features", ()), *item.get("geometries", ())):
        yield from _polygons(inner) if inner else ()


def _near(area: Any, crs: str, lon: float, lat: float, name: str) -> Any:
    """Return the part of an area that lies near a place, which a map of that place can hold."""
    shapely, is_geographic = _shapely(), parsed(crs).is_geographic
    west, south, east, north = area.bounds
    if is_geographic and max(-west, east, -south, north) > 360:
        raise SplatflowError(
            f"{name} reaches ({east:,.0f}, {north:,.0f}), but GeoJSON holds longitudes and "
            "latitudes. Save it in EPSG:4326."
        )
    place = np.array([[lon, lat, 0.0]])
    x, y, _ = Route.of(LON_LAT, crs, 0.0, place)(place)[0]
    tall = _NEAR_DEGREES * (1 if is_geographic else _PIECE_UNITS / _PIECE_DEGREES)
    wide = tall / max(np.cos(np.radians(lat)), 0.01) if is_geographic else tall
    turns = (-360, 0, 360) if is_geographic else (0,)
    around = [shapely.box(x + at - wide, y - tall, x + at + wide, y + tall) for at in turns]
    if np.isfinite([x, y]).all() and (near := area & shapely.union_all(around)).area:
        return near
    swapped = is_geographic and area.distance(shapely.Point(lat, lon)) < _NEAR_DEGREES
    raise SplatflowError(
        f"{name}, around ({area.centroid.x:.4f}, {area.centroid.y:.4f}), is nowhere near the "
        f"cloud, at longitude {lon:.4f} and latitude {lat:.4f}. "
        + ("Its coordinates look swapped: put longitude first." if swapped else "Check both CRSs.")
    )


def _shapely() -> Any:
    return require("shapely", "crs", "A polygon")
