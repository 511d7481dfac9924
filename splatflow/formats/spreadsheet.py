"""Small tables as spreadsheets save them in any locale: the header, the rows and the numbers."""

import csv
import io
import re
from collections.abc import Callable, Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

from splatflow.formats.damage import DamagedError

DELIMITERS = ",;\t| "
_MOST_TITLE_LINES, _MOST_JUDGED = 50, 500
_NOT_FINITE = re.compile(r"(?:[-+]?(?:nan|inf|infinity))?", re.IGNORECASE | re.ASCII)
_SEPARATOR_LINE = re.compile(r'"?sep=(.)"?[,;\t]*', re.IGNORECASE)
_SPACES = str.maketrans({"−": "-", "–": "-", "’": "'", "\xa0": " ", "\u202f": " ", "\u2009": " "})


def _number_with(decimal: str, thousands: str) -> re.Pattern[str]:
    # In India the groups before the last have two digits.
    grouped = rf"[1-9]\d{{0,2}}(?P<mark>[{thousands}' ])(?:\d{{2,3}}(?P=mark))*\d{{3}}"
    digits = rf"(?:{grouped}|\d+)(?:[{decimal}]\d*)?|[{decimal}]\d+"
    return re.compile(rf"[-+]?(?:{digits})(?:[eE][-+]?\d+)?", re.ASCII)


_NUMBERS = {".": _number_with(".", ","), ",": _number_with(",", ".")}


class Cell(NamedTuple):
    line: int
    text: str


class Table(NamedTuple):
    header: list[str]
    rows: dict[int, list[str]]
    """By their lines, without the blank ones, and each as long as the header."""
    delimiter: str

    def column(self, index: int) -> list[Cell]:
        return [Cell(line, row[index]) for line, row in self.rows.items()]


def find_header(
    lines: Sequence[str], known_names: Callable[[list[str]], int]
) -> tuple[int, str, list[str]]:
    """Return the index, the delimiter and the cells of the early line with most known names."""
    stated = _SEPARATOR_LINE.fullmatch(lines[0].strip("\r\n ")) if lines else None
    found = [
        (index, delimiter, _cells(next(_reader(line.lstrip("#/ "), delimiter), [])))
        for index, line in enumerate(lines[:_MOST_TITLE_LINES])
        for delimiter in (stated[1] if stated else DELIMITERS)
    ]
    # Spaces also split the names that have one, so they count for less.
    return max(
        found, key=lambda at: known_names(at[2]) - 1.5 * (at[1] == " "), default=(0, ",", [])
    )


def read_table(text: str, known_names: Callable[[list[str]], int]) -> Table:
    """Return the rows under the header. Titles above it and `#` comments are skipped."""
    lines = list(io.StringIO(text, newline=None))
    try:
        first, delimiter, header = find_header(lines, known_names)
        reader, rows = _reader("".join(lines[first + 1 :]), delimiter), {}
        for row in map(_cells, reader):
            line = first + 1 + reader.line_num
            is_comment = row and row[0].startswith("#") and not any(row[1:])
            if not any(row) or row == header or is_comment:
                continue
            if any(row[len(header) :]):
                raise DamagedError(
                    f"has {len(row):,} values in line {line:,}, under {len(header):,} column "
                    "names. If a value holds the separator, put it in quotes"
                )
            rows[line] = (row + [""] * len(header))[: len(header)]
    except csv.Error as error:
        raise DamagedError(f"is no table of text ({error})") from None
    return Table(header, rows, delimiter)


def numbers_of(columns: Mapping[str, Sequence[Cell]], delimiter: str) -> dict[str, list[float]]:
    """Return each column's numbers, with NaN for an empty cell, or refuse ambiguous ones.

    A column's own values tell its decimal mark. If they do not, the other columns' do.
    """
    readings = {name: _readings(name, cells) for name, cells in columns.items()}
    marks = {mark for each in readings.values() if len(each) == 1 for mark in each}
    has_commas = any("," in cell.text for cells in columns.values() for cell in cells)
    if delimiter == "," and not has_commas:
        marks = {"."}
    found = {}
    for name, by_mark in readings.items():
        first, *others = by_mark.values()
        for cell, *values in zip(columns[name], first, *others, strict=True):
            if max(map(abs, values)) > min(map(abs, values)) and len(marks) != 1:
                raise DamagedError(
                    f"has {cell.text!r:.40} as {name} in line {cell.line:,}, which may be "
                    f"{min(values, key=abs):g} or {max(values, key=abs):.0f}. Save the numbers "
                    "with no mark for thousands, and with more or fewer than three decimals"
                )
        found[name] = by_mark[min(marks)] if others and len(marks) == 1 else first
    return found


def decimal_mark(columns: Mapping[str, Sequence[Cell]], delimiter: str) -> str:
    """Return the one mark of a table that may have NaN too, or refuse an ambiguous one."""
    marked = {
        name: [cell for cell in cells if "," in cell.text or "." in cell.text][:_MOST_JUDGED]
        for name, cells in columns.items()
    }
    if not any("," in cell.text for cells in marked.values() for cell in cells):
        return "."
    values = numbers_of(marked, delimiter)
    readings = (zip(marked[name], values[name], strict=True) for name in marked)
    return "." if all(number_of(at.text, ".") == it for at, it in chain(*readings)) else ","


def number_of(text: str, mark: str) -> float | None:
    """Return a cell's value, which may be NaN or infinite, or None if it has none by this mark."""
    text = text.strip().translate(_SPACES).removeprefix("'")
    if _NOT_FINITE.fullmatch(text):
        return float(text or "nan")
    if not _NUMBERS[mark].fullmatch(text):
        return None
    return float(re.sub(rf"[^-+eE0-9{mark}]", "", text).replace(",", "."))


def as_text(name: str) -> str:
    """Return a CSV cell that a spreadsheet shows, and never runs as a formula."""
    cell = "'" + name if name.lstrip().startswith(("=", "+", "-", "@")) else name
    return '"' + cell.replace('"', '""') + '"' if re.search(r'[,;"\s]', cell) else cell


def _reader(text: str, delimiter: str) -> Any:
    source = io.StringIO(text)
    return csv.reader(source, delimiter=delimiter, skipinitialspace=delimiter != "\t")


def _cells(row: list[str]) -> list[str]:
    return [cell.strip().strip("\ufeff\u200b") for cell in row]


def _readings(name: str, cells: Sequence[Cell]) -> dict[str, list[float]]:
    """Return a column's values under each decimal mark that all of them allow."""
    found: dict[str, list[float]] = {mark: [] for mark in _NUMBERS}
    for line, given in cells:
        fitting = {mark: at for mark in _NUMBERS if (at := number_of(given, mark)) is not None}
        if not (found := {mark: found[mark] for mark in found if mark in fitting}):
            fault = "whose decimal mark is not that of the lines above" if fitting else ""
            raise DamagedError(
                f"has {given!r:.40} as {name} in line {line:,}, {fault or 'which is no number'}"
            )
        for mark, values in found.items():
            values.append(fitting[mark])
    return found
