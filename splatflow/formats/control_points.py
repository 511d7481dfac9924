"""The CSV of control points: where each lies in a scan, and where on the map."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from splatflow.core.wording import listed
from splatflow.formats.damage import DamagedError
from splatflow.formats.splat_values import Array
from splatflow.formats.spreadsheet import Cell, Table, numbers_of, read_table

MOST_POINTS = 50_000
_LARGEST = 1e12
# Those of GNSS receivers, OpenDroneMap and exiftool too.
_NAMES = {
    "name": "name label photo image filename sourcefile point pointname pointid gcp id",
    "x": "x",
    "y": "y",
    "z": "z",
    "easting": "easting eastings east e",
    "northing": "northing northings north n",
    "longitude": "longitude lon long lng gpslongitude",
    "latitude": "latitude lat gpslatitude",
    "height": "height elevation elev altitude alt h gpsaltitude",
}
_COLUMNS = {alias: name for name, aliases in _NAMES.items() for alias in aliases.split()}
_METRES = {
    **dict.fromkeys(("m", "metre", "metres", "meter", "meters"), 1.0),
    **dict.fromkeys(("ft", "foot", "feet", "ftus", "usft", "sft", "ift"), 0.3048),
    "mm": 0.001,
    "cm": 0.01,
    "km": 1000.0,
}
_HEADING = re.compile(r"(.*?)(?:\s*[(\[](.*)[)\]]|[\s_/]+(deg|degrees|" + "|".join(_METRES) + "))?")
_PART = r"(\d+(?:[.,]\d+)?)"
_ANGLE = re.compile(
    rf"([-+NSEW]?)\s*{_PART}\s*(?:(?:°|º|deg|d|:)\s*(?:{_PART}\s*['′’:]\s*(?:{_PART}[\s\"″”']*)?)?)?"
    r"([NSEW]?)"
)
_SEA_LEVEL = re.compile(r"(.*?) ?m(?: (Above|Below) Sea Level)?")


class ControlTable(NamedTuple):
    names: list[str]
    lines: list[int]
    scanned: Array
    """x, y and z, which are NaN in a row that has none."""
    surveyed: Array
    """Easting, northing and height, or longitude, latitude and height."""
    in_degrees: bool
    metres: dict[str, float]
    """In the unit that a column's heading names, if it names one."""


def parse_control_points(text: str) -> ControlTable:
    table = read_table(text, lambda cells: len({_heading(cell)[0] for cell in cells} - {None}))
    indices = _indices(table)
    in_degrees = not {"easting", "northing"} <= indices.keys() and "longitude" in indices
    mapped = [*(("longitude", "latitude") if in_degrees else ("easting", "northing")), "height"]
    wanted = [*"xyz" * (bool(indices.keys() & {*"xyz"}) or "name" not in indices), *mapped]
    if missing := [name for name in wanted if name not in indices]:
        raise DamagedError(
            f"has no column {listed(missing)} among {listed(table.header, 12, 20) or 'none'}. Name "
            "the columns x, y, z, easting, northing and height. Longitude and latitude may stand "
            "for the map's two, and a photo's name for x, y and z"
        )
    if len(table.rows) > MOST_POINTS:
        raise DamagedError(f"has {len(table.rows):,} rows, past the limit of {MOST_POINTS:,}")
    # Notes and totals under the table are no points, nor are photos that have no position.
    rows = {
        line: row
        for line, row in table.rows.items()
        if sum(bool(row[indices[name]]) for name in wanted) > 1
        and row[indices.get("name", 0)].lower() not in ("total", "sum")
    }
    table = table._replace(rows=rows)
    cells = {name: table.column(indices[name]) for name in wanted}
    metres = {
        name: _METRES[unit]
        for name in mapped
        if (unit := _heading(table.header[indices[name]])[1]) in _METRES
    }
    if rows and all(_SEA_LEVEL.fullmatch(cell.text) for cell in cells["height"]):
        cells["height"], metres["height"] = list(map(_without_metres, cells["height"])), 1.0
    angles = {name: _degrees(name, cells.pop(name)) for name in mapped[: 2 * in_degrees]}
    values = numbers_of(cells, table.delimiter) | angles
    columns = [values.get(name, [np.nan] * len(rows)) for name in (*"xyz", *mapped)]
    numbers = np.array(columns, np.float64).T
    for line, row in zip(rows, numbers, strict=True):
        is_photo = np.isnan(row[:3]).all()
        for name, value in list(zip((*"xyz", *mapped), row, strict=True))[3 * is_photo :]:
            if not abs(value) < _LARGEST:
                fault = "no" if np.isnan(value) else f"{value:g} as"
                raise DamagedError(f"has {fault} {name} in line {line:,}")
    names = [row[indices["name"]] if "name" in indices else "" for row in rows.values()]
    return ControlTable(names, list(rows), numbers[:, :3], numbers[:, 3:], in_degrees, metres)


def _heading(cell: str) -> tuple[str | None, str]:
    """Return the column that a heading such as "Height (m)" names, and its unit."""
    parts = _HEADING.fullmatch(" ".join(cell[:80].lower().rstrip(":*").split()))
    assert parts
    name, unit = (re.sub(r"[\s_.-]", "", at) for at in (parts[1], parts[2] or parts[3] or ""))
    return _COLUMNS.get(name), unit


def _indices(table: Table) -> dict[str, int]:
    """Return where each column is. Its own name outranks the others that it goes by."""
    found: dict[str, list[int]] = {}
    for index, cell in enumerate(table.header):
        if name := _heading(cell)[0]:
            found.setdefault(name, []).append(index)
    chosen = {}
    for name, indices in found.items():
        indices = [at for at in indices if name in table.header[at].lower()] or indices
        if len(indices) > 1 and name != "name":
            rivals = listed([table.header[at] for at in indices], 4, 30)
            raise DamagedError(f"has several columns for {name}: {rivals}. Keep one")
        chosen[name] = indices[0]
    return chosen


def _without_metres(cell: Cell) -> Cell:
    parts = _SEA_LEVEL.fullmatch(cell.text)
    assert parts
    return Cell(cell.line, "-" * (parts[2] == "Below") + parts[1])


def _degrees(name: str, cells: Sequence[Cell]) -> list[float]:
    """Take decimal degrees, or degrees, minutes and seconds. No angle has thousands."""
    sides, most = ("EW", 360) if name == "longitude" else ("NS", 90)
    found = []
    for line, text in cells:
        angle = np.nan
        if parts := _ANGLE.fullmatch(text[:80].replace("−", "-").removeprefix("'")):
            sign = parts[1] + parts[5]
            whole, *rest = (float((at or "0").replace(",", ".")) for at in parts.group(2, 3, 4))
            if sign in ("", "+", "-", *sides) and max(rest) <= 60:
                angle = (whole + rest[0] / 60 + rest[1] / 3600) * (-1 if sign in (*"-SW",) else 1)
        if text and not abs(angle) <= most:
            raise DamagedError(
                f"has {text!r:.40} in line {line:,}, which is no {name} in degrees. Check that "
                "no two columns are swapped"
            )
        found.append(angle)
    return found
