"""Read and validate the polygons of a GeoJSON file, in its own CRS."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from splatflow.core.errors import SplatflowError, require
from splatflow.formats.damage import MALFORMED, explained
from splatflow.formats.lenient_json import parse_object
from splatflow.formats.splat_values import Array
from splatflow.place.crs import parsed, units_of
from splatflow.storage.location import Location

MOST_BYTES = 32_000_000


class InvalidRing(NamedTuple):
    """The area that an invalid ring might enclose. It is an error only if a splat lies there."""

    outline: bytes
    message: str


class Areas(NamedTuple):
    name: str
    crs: str | None
    """None for a cloud's own coordinates."""
    turn: float
    """The span of longitudes, or 0 on a map."""
    outlines: Array
    """Polygons that do not overlap. As WKB, since threads cannot share a prepared geometry."""
    bounds: Array
    doubts: tuple[InvalidRing, ...]

    def around(self, points: Array) -> Any:
        """Return, prepared, the polygons that may meet the box of some (n, 2) points."""
        low = np.fmin.reduce(points, axis=0, initial=np.inf)
        high = np.fmax.reduce(points, axis=0, initial=-np.inf)
        near = ((self.bounds[:, :2] <= high) & (self.bounds[:, 2:] >= low)).all(axis=1)
        area = shapely().MultiPolygon([*shapely().from_wkb(self.outlines[near])])
        shapely().prepare(area)
        return area


def shapely() -> Any:
    return require("shapely", "crs", "A polygon")


def read_polygons(polygon: Any) -> tuple[str, list[Any], str | None]:
    """Return a name for messages, the polygons as they are written, and any CRS that they name."""
    geos, name = shapely(), "The polygon"
    document = getattr(polygon, "__geo_interface__", polygon)
    if isinstance(document, list | tuple | np.ndarray):
        document = {"type": "Polygon", "coordinates": [document]}
    if not isinstance(document, Mapping):
        name, document = str(file := Location.of(polygon)), file.read(0, MOST_BYTES + 1)
        if len(document) > MOST_BYTES:
            raise SplatflowError(f"{name} is past the limit of {MOST_BYTES:,} bytes. Simplify it.")
    try:
        document = document if isinstance(document, Mapping) else parse_object(document)
        with np.errstate(all="ignore"):
            parts = [geos.force_2d(geos.Polygon(at[0], at[1:])) for at in _polygons(document)]
        # GIS programs still write the member that the standard dropped.
        named = (document.get("crs") or {}).get("properties", {}).get("name")
    except (*MALFORMED, geos.errors.ShapelyError) as error:
        raise SplatflowError(f"{name} {explained(error)}. Save it as GeoJSON.") from None
    if not parts:
        raise SplatflowError(f"{name} holds no Polygon or MultiPolygon, so it encloses nothing.")
    if not (np.abs(geos.get_coordinates(parts)) < 1e30).all():
        raise SplatflowError(f"{name} has a coordinate that is no finite number. Export it again.")
    crs = getattr(polygon, "crs", None) or named
    return name, parts, str(crs) if crs else None


def read_areas(polygon: Any, default_crs: str | None) -> Areas:
    geos, (name, parts, named) = shapely(), read_polygons(polygon)
    crs = named or default_crs
    turn = 360 / units_of(crs).across if crs and parsed(crs, "polygon's CRS").is_geographic else 0
    if turn and (np.abs(corners := geos.get_coordinates(parts)) > turn).any():
        x, y = np.abs(corners).max(axis=0)
        raise SplatflowError(
            f"{name} reaches ({x:,.0f}, {y:,.0f}), but GeoJSON holds longitudes and latitudes. "
            "Save it in EPSG:4326."
        )
    sound, doubts = [], []
    for part in parts:
        area, fault = _settled(part, turn)
        copies = _wrapped(area, turn)
        if fault:
            doubts.append(InvalidRing(geos.union_all(copies).wkb, f"{name} {fault}"))
        else:
            sound += copies
    if not sound:
        raise SplatflowError(doubts[0].message)
    pieces = geos.get_parts(geos.union_all(sound))
    return Areas(name, crs, turn, geos.to_wkb(pieces), geos.bounds(pieces), tuple(doubts))


def _polygons(item: Mapping[str, Any]) -> Iterator[list[Any]]:
    """Yield the rings of each polygon, without those that are too short to enclose anything."""
    if item["type"] in ("Polygon", "MultiPolygon"):
        for rings in [item["coordinates"]] if item["type"] == "Polygon" else item["coordinates"]:
            if len(rings) and len(rings[0]) > 2:
                yield [ring for ring in rings if len(ring) > 2]
    for inner in (item.get("geometry"), *item.get("features", ()), *item.get("geometries", ())):
        yield from _polygons(inner) if inner else ()


def _settled(part: Any, turn: float) -> tuple[Any, str]:
    """Return the area that a polygon means, or all that it might mean and what is wrong."""
    geos, (west, south, east, north) = shapely(), part.bounds
    if turn and east - west > turn / 2:
        rings = [_unwrapped(np.array(ring.coords), turn) for ring in geos.get_rings(part)]
        if len(known := [ring for ring in rings if ring is not None]) < len(rings):
            # It may also be a ring around a pole.
            south, north = (south, turn / 4) if south + north > 0 else (-turn / 4, north)
            return geos.box(-turn / 2, south, turn / 2, north), (
                f"has a ring from longitude {west:g} to {east:g} that could run either way round "
                "the Earth. Cut it at the antimeridian, and add corners to edges of over 180°."
            )
        for hole in known[1:]:
            hole[:, 0] -= (hole[:, 0].mean() - known[0][:, 0].min()) // turn * turn
        part = geos.Polygon(known[0], known[1:])
    if part.is_valid:
        return part, ""
    faces = geos.polygonize(geos.get_parts(geos.union_all(geos.get_rings(part))))
    return geos.union_all(geos.get_parts(faces)), (
        f"is not valid: {geos.is_valid_reason(part)}. Repair it in a GIS, so that its rings are "
        "closed and do not cross."
    )


def _unwrapped(ring: Array, turn: float) -> Array | None:
    """Return a ring whose edges take the short way across the antimeridian, if that is clear."""
    steps = np.diff(ring[:, 0], prepend=ring[0, 0]) / turn
    if ((abs(steps) > 1 / 2) & (abs(steps) < 3 / 4)).any():
        return None
    crossings = np.round(steps)
    # From -180 to 180 is no step in a ring that passes there, but is the edge of a band or a cap.
    for taken in (crossings, crossings * (abs(abs(steps) - 1) > 1e-9)):
        along = ring[:, 0] - turn * np.cumsum(taken)
        if not taken.sum() and np.ptp(along) > 1e-9 * turn:
            return np.column_stack([along, ring[:, 1]])
    return None if crossings.any() else ring


def _wrapped(area: Any, turn: float) -> list[Any]:
    """Return an area, and copies of it that bring what lies past 180° back within."""
    west, _, east, _ = area.bounds
    shifts = [turn] * (west <= -turn / 2) + [-turn] * (east >= turn / 2) if turn else []
    return [area, *(shapely().transform(area, partial(np.add, [shift, 0])) for shift in shifts)]
