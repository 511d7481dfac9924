"""Read control points, and put both of their ends in true Cartesian frames."""

import math
from collections import Counter
from dataclasses import dataclass
from itertools import compress
from pathlib import PurePosixPath

import numpy as np

from splatflow.core import progress
from splatflow.core.errors import SplatflowError, collected_warnings, warn
from splatflow.core.text import decode_text, with_slashes
from splatflow.core.wording import counted, listed
from splatflow.formats.cameras.photo import Photo
from splatflow.formats.control_points import ControlTable, parse_control_points
from splatflow.formats.damage import DamagedError
from splatflow.formats.sniff import ZIP_MAGIC, describe_impostor
from splatflow.formats.splat_values import Array
from splatflow.place.crs import LON_LAT, check_area, is_geocentric, to_degrees, units_of
from splatflow.place.route import Route
from splatflow.place.tangent import TangentRoute
from splatflow.splats.sources.cameras import read_cameras
from splatflow.storage.address import PathLike
from splatflow.storage.location import Location

_MOST_BYTES = 16_000_000
_WORKBOOKS = ZIP_MAGIC, b"\xd0\xcf\x11\xe0"
# A site's own grid seldom starts so far out.
_LIKE_A_MAP = 100_000
_HIGHEST = 20_000
_SWAPPED = "Two columns may be swapped, such as easting and northing, or longitude and latitude."


@dataclass(frozen=True)
class ControlPoints:
    file: Location
    names: list[str]
    scanned: Array
    """In the scan's world coordinates, or in their own tangent frame if those are a map's."""
    surveyed: Array
    """Metres east, north and up of `centre`."""
    centre: Array
    crs: str | None
    photo_count: int
    """How many of the points are photos."""
    cameras: list[Photo]

    @classmethod
    def read(
        cls, path: PathLike, crs: str | None, cameras: PathLike | None = None
    ) -> "ControlPoints":
        table = read_table(file := Location.of(path))
        known = [] if cameras is None else read_cameras(cameras)
        table, photos = _with_photos(file, table, known)
        if len(table.lines) < 3:
            raise SplatflowError(
                f"{file} has {counted(len(table.lines), 'control point')}. It takes three that are "
                "not in a line, and five to tell a blunder."
            )
        uses = Counter(["", *table.names])
        names = [
            name[:60] if uses[name] == 1 else f"{name[:60]} line {line}".strip()
            for name, line in zip(table.names, table.lines, strict=True)
        ]
        points = _on_the_map(file, table, crs)
        centre = np.median(points, axis=0)
        if crs is None:
            if abs(centre[:2]).min() > _LIKE_A_MAP:
                warn(
                    f"{file} seems to hold a map's coordinates. Without --crs they are taken for "
                    "a flat grid in metres, and the result has no place on Earth."
                )
            return cls(file, names, table.scanned, points - centre, centre, None, photos, known)
        if not is_geocentric(crs) and abs(centre[2] * units_of(crs)[2]) > _HIGHEST:
            raise SplatflowError(
                f"The site of {file} has a height of {centre[2]:,.0f}, which is far off the "
                "ground. Check the unit of that column, and that it is not swapped with another."
            )
        advice = _SWAPPED if _is_in_area(crs, centre[[1, 0, 2]]) else "Check --crs."
        _check_area(crs, centre, f"The site of {file}", advice)
        surveyed = TangentRoute(crs, tuple(centre.tolist()))(points)
        if lost := list(compress(names, ~np.isfinite(surveyed.sum(axis=1)))):
            raise SplatflowError(f"In {file}, {listed(lost)} has no place in {crs:.60}.")
        return cls(file, names, table.scanned, surveyed, centre, crs, photos, known)


def read_table(file: Location) -> ControlTable:
    data = file.read(0, _MOST_BYTES + 1)
    try:
        if impostor := describe_impostor(data):
            raise DamagedError(impostor)
        if data.startswith(_WORKBOOKS):
            raise DamagedError("is a workbook or an archive. Save the control points as CSV")
        if len(data) > _MOST_BYTES:
            raise DamagedError(f"is past the limit of {_MOST_BYTES:,} bytes for control points")
        return parse_control_points(decode_text(data))
    except DamagedError as error:
        raise SplatflowError(f"{file} {error}.") from None


def _with_photos(
    file: Location, table: ControlTable, known: list[Photo]
) -> tuple[ControlTable, int]:
    """Give each row with no x, y and z those of its photo, or leave it out. Count the photos."""
    if not (blank := np.flatnonzero(np.isnan(table.scanned[:, 0])).tolist()):
        return table, 0
    if not known:
        raise SplatflowError(
            f"{file} has no x, y and z in line {table.lines[blank[0]]:,}. Add them, or give "
            "--cameras if its names are those of photos."
        )
    scanned = table.scanned.copy()
    by_name: dict[str, list[Photo]] = {}
    for photo in known:
        for key in set(_spellings(photo.name)):
            by_name.setdefault(key, []).append(photo)
    for row in blank:
        name = table.names[row]
        matches = next((by_name[key] for key in _spellings(name) if key in by_name), [])
        if len(matches) > 1:
            raise SplatflowError(
                f"{name!r:.60} in {file} may be {listed([at.name for at in matches], 3)}. Give "
                "its folder too."
            )
        if matches:
            scanned[row] = matches[0].eye
    kept = ~np.isnan(scanned[:, 0])
    unknown = list(compress(table.names, ~kept))
    if not (photos := len(blank) - len(unknown)):
        raise SplatflowError(
            f"{file} names {listed(unknown, 3)}, but --cameras has none of them: its "
            f"photos are {listed([photo.name for photo in known], 3)}."
        )
    if unknown:
        progress.note_once(f"Left out, for having no camera: {listed(unknown)}.")
    names, lines = list(compress(table.names, kept)), list(compress(table.lines, kept))
    table = table._replace(scanned=scanned[kept], surveyed=table.surveyed[kept])
    return table._replace(names=names, lines=lines), photos


def _spellings(name: str) -> list[str]:
    """Return a photo's path with fewer and fewer folders, and last its bare name."""
    path = PurePosixPath(with_slashes(name).casefold())
    return ["/".join(path.parts[at:]) for at in range(len(path.parts))] + [path.stem] * bool(name)


def _on_the_map(file: Location, table: ControlTable, crs: str | None) -> Array:
    """Return the surveyed points in the CRS and its units."""
    points, stated = table.surveyed.copy(), table.metres
    if crs is None and table.in_degrees:
        lon, lat = np.median(points[:, :2], axis=0)
        zone = (32_601 if lat >= 0 else 32_701) + int((lon + 180) % 360 // 6)
        raise SplatflowError(
            f"{file} has longitudes and latitudes. Name the map to put them on with --crs, such "
            f"as EPSG:{zone}, their zone of UTM."
        )
    if crs is None:
        across = stated.get("easting", stated.get("northing", stated.get("height", 1.0)))
        return np.asarray(points * [across, across, stated.get("height", across)])
    _, across, up = units_of(crs)
    for name in stated.keys() & {"easting", "northing"}:
        if not math.isclose(stated[name], across, rel_tol=1e-4):
            raise SplatflowError(
                f"The heading of {name} in {file} names a unit of {stated[name]:g} m, but that of "
                f"{crs:.60} is {across:.4g} m. Give the CRS that the points are in."
            )
    if "height" in stated and not math.isclose(stated["height"], abs(up), rel_tol=1e-4):
        points[:, 2] *= stated["height"] / abs(up)
    if not table.in_degrees:
        return points
    if abs(up) != 1 and "height" not in stated:
        raise SplatflowError(
            f"{file} has degrees, which often come with metres, but heights in {crs:.60} are not "
            'in metres. Name the column "height (m)" or "height (ft)".'
        )
    lon, lat = np.median(points[:, :2], axis=0)
    check_area(crs, lon, lat, f"Check --crs. {_SWAPPED}", what=f"site of {file}")
    if is_geocentric(crs):
        return Route.of(LON_LAT, crs, 0.0, points)(points)
    points[:, :2] = Route.of(LON_LAT, crs, 0.0, points)(points)[:, :2]
    return points


def _check_area(crs: str, point: Array, what: str, advice: str) -> None:
    lon, lat = to_degrees(crs, *point)
    if np.isnan(lon + lat) or (is_geocentric(crs) and not 6.2e6 < np.linalg.norm(point) < 6.5e6):
        raise SplatflowError(f"{what} has no place on Earth in {crs:.60}. {advice}")
    check_area(crs, float(lon), float(lat), advice, what=what.removeprefix("The "))


def _is_in_area(crs: str, point: Array) -> bool:
    try:
        with collected_warnings():
            _check_area(crs, point, "", "")
    except SplatflowError:
        return False
    return True
