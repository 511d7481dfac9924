"""Open a CSV whose columns are a PLY's properties. A large one is first parsed into scratch."""

import codecs
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain

import numpy as np

from splatflow.core.errors import SplatflowError
from splatflow.core.sizes import MIB
from splatflow.core.wording import listed
from splatflow.engine.calls import Call
from splatflow.engine.job import Job
from splatflow.engine.plan import Plan, PlanContext, Stage
from splatflow.engine.workspace.workspace import Workspace
from splatflow.formats.csv_rows import parse_rows
from splatflow.formats.damage import DamagedError
from splatflow.formats.ply.dialect import dialect_of
from splatflow.formats.ply.header import Element, Header, Property
from splatflow.formats.ply.rows import RowFormat
from splatflow.formats.splat_values import Array
from splatflow.formats.spreadsheet import Cell, decimal_mark, find_header, number_of, read_table
from splatflow.splats.cloud import Cloud
from splatflow.splats.sources.ply.body import Body, Extent, plain_extent, unread_body
from splatflow.splats.sources.ply.open import cloud_of_rows
from splatflow.splats.sources.probed import ProbedFile
from splatflow.storage.location import Location
from splatflow.storage.requests import requests_to_read, requests_to_write

_PIECE_BYTES, _LONGEST_LINE, _SAMPLE_BYTES = 2 * MIB, 65_536, 2**18
# pandas itself, and at two bytes a value its tokens, its columns and our table of them.
_TASK_BYTES = 60 * MIB + 24 * _PIECE_BYTES
_WIDE = {codecs.BOM_UTF16_LE: "<u2", codecs.BOM_UTF16_BE: ">u2"}
_CODECS = {"<u2": "utf-16-le", ">u2": "utf-16-be"}
_RGB = re.compile(r"(?:diffuse_)?(?:red|green|blue)|[rgb]", re.IGNORECASE)


@dataclass(frozen=True)
class _Text:
    """Pieces have a fixed size, and a line belongs to the one in which it begins."""

    location: Location
    size: int
    unit: str
    """The type of a character's code, as far as line breaks go."""
    names: tuple[str, ...] = ()
    skipped: int = 0
    """The lines up to the first row."""
    delimiter: str = ","
    decimal: str = "."
    kept: tuple[int, ...] = ()
    """The columns that are staged, those that stay float64 first."""
    wide: int = 0

    @property
    def pieces(self) -> range:
        return range(0, self.size, _PIECE_BYTES)

    def lines(self, start: int, length: int) -> bytes:
        """Return the lines that begin after this byte and in `length` more, but not in UTF-16."""
        data, step = self.location.read(start, start + length + _LONGEST_LINE), int(self.unit[-1])
        codes = np.frombuffer(data, self.unit, len(data) // step)

        def next_line(at: int) -> int:
            ahead = codes[at // step : (at + _LONGEST_LINE) // step]
            if len(breaks := np.flatnonzero((ahead == 10) | (ahead == 13))):
                return at + step * (int(breaks[0]) + 1)
            if start + at + _LONGEST_LINE < self.size:
                raise DamagedError(f"has a line of over {_LONGEST_LINE:,} bytes")
            return len(data)

        data = data[next_line(0) if start else 0 : next_line(length)]
        return data.decode(_CODECS[self.unit], "replace").encode() if step > 1 else data

    def rows(self, piece: int, length: int = 0) -> Array:
        with _naming(self.location):
            text = self.lines(piece, length or _PIECE_BYTES)
            if not piece:
                text = b"".join(text.splitlines(keepends=True)[self.skipped :])
            table = parse_rows(text, self.names, self.kept, self.delimiter, self.decimal)
        rows = np.empty((len(table), len(self.kept) + self.wide), "<f4")
        rows[:, : 2 * self.wide].view("<f8")[:] = table[:, : self.wide]
        with np.errstate(over="ignore"):
            rows[:, 2 * self.wide :] = table[:, self.wide :]
        return rows.view(np.uint8)


def open_csv(found: ProbedFile, linear: str | None = None) -> Cloud | Job[Cloud]:
    location = found.location
    text = _Text(location, found.stat.size, _WIDE.get(found.start[:2], "u1"))
    with _naming(location):
        start = text.lines(0, _SAMPLE_BYTES).decode(errors="replace").lstrip("\ufeff")
        text, columns, properties = _described(text, start)
    header = Header("=", [vertex := Element("vertex", 1, properties)], [], 0)
    dialect = dialect_of(header, vertex, str(location))
    texts = [name for at, name in enumerate(text.names) if name and at not in columns]
    dialect = replace(dialect, ignored=(*dialect.ignored, *texts))
    kept = [*dialect.extras.values(), *chain(*dialect.properties.values())]
    text = replace(text, kept=tuple(columns[at] for at in kept), wide=len(dialect.extras) + 3)
    format = RowFormat.of(
        ["<f8"] * text.wide + ["<f4"] * (len(kept) - text.wide),
        {name: [*map(kept.index, indices)] for name, indices in dialect.properties.items()},
        {name: at for at, name in enumerate(dialect.extras)},
    )
    cloud_of = partial(
        cloud_of_rows, replace(found, start=b""), header, dialect, linear, is_survey=True
    )
    if len(text.pieces) == 1:
        if not len(rows := text.rows(0)):
            raise found.empty()
        # A worker parses it again, which costs less than sending the rows.
        extent = Extent(len(rows), partial(_some_rows, text))
        return cloud_of(Body(format, [extent], location, at_hand=rows))
    first = text.rows(0, _SAMPLE_BYTES)
    likely = max(1, len(first) * text.size // _SAMPLE_BYTES)

    def plan(context: PlanContext) -> Plan[Body]:
        requests = requests_to_read(location) + requests_to_write(context.scratch)
        parsing = Stage(
            "Parsing",
            text.pieces,
            _TASK_BYTES,
            scratch_bytes=likely * format.size,
            requests=requests * len(text.pieces),
        )

        def run(workspace: Workspace) -> Body:
            folder = workspace.folder("parsed")
            counts = workspace.run(parsing, lambda at: Call(_stage, text, at, folder / str(at)))
            files = zip((folder / str(at) for at in text.pieces), counts, strict=True)
            if not (extents := [plain_extent(at, 0, n, format.size) for at, n in files if n]):
                raise SplatflowError(str(found.empty()))
            return Body(format, extents, workspace.scratch)

        return Plan([parsing], run)

    expected = partial(unread_body, format, likely, first_rows=first)
    return cloud_of(Job(plan, identity=found.token, expected=expected), is_counted=False)


@contextmanager
def _naming(location: Location) -> Iterator[None]:
    try:
        yield
    except DamagedError as error:
        raise SplatflowError(f"{location} {error}.") from None


def _axes_among(cells: list[str]) -> int:
    return 3 * ({*"xyz"} <= {cell.lower() for cell in cells})


def _described(text: _Text, start: str) -> tuple[_Text, list[int], list[Property]]:
    """Return the text with the form that its first lines show, and its columns of numbers."""
    line, delimiter, names = find_header(list(io.StringIO(start, newline=None)), _axes_among)
    if not _axes_among(names):
        raise DamagedError(
            f"has no columns named x, y and z: it begins with {listed(names, 6, 20) or 'nothing'}. "
            "Add a line with the columns' names"
        )
    table, numbers = read_table(start, _axes_among), {}
    for index, name in enumerate(names):
        cells = table.column(index)
        if name and (name.lower() in ("x", "y", "z") or _has_numbers(cells)):
            numbers[index] = cells
    decimal = decimal_mark({names[at]: cells for at, cells in numbers.items()}, delimiter)
    properties = []
    for index, cells in numbers.items():
        values = (number_of(cell.text, decimal) or 0 for cell in cells)
        is_level = _RGB.fullmatch(names[index]) and "scale_0" in names
        is_byte = is_level and any(value > 1.5 for value in values)
        properties.append(Property("_".join(names[index].split()), "u1" if is_byte else "f8"))
    text = replace(text, names=tuple(names), skipped=line + 1, delimiter=delimiter, decimal=decimal)
    return text, list(numbers), properties


def _has_numbers(cells: list[Cell]) -> bool:
    filled = [cell.text for cell in cells[:100] if cell.text]
    numbers = [at for at in filled if any(number_of(at, mark) is not None for mark in ".,")]
    return 2 * len(numbers) >= len(filled)


def _some_rows(text: _Text, start: int, stop: int) -> Array:
    return text.rows(0)[start:stop]


def _stage(text: _Text, piece: int, file: Location) -> int:
    if len(rows := text.rows(piece)):
        file.write(rows)
    return len(rows)
