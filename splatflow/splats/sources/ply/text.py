"""Read the vertices of an ASCII PLY. A large one is first parsed into scratch.

The text is cut into pieces of a fixed size, and a line belongs to the piece in which it begins.
One pass counts each piece's lines, which tells the next which of them are vertices.
"""

from dataclasses import dataclass, replace
from functools import partial
from itertools import chain

import numpy as np

from splatflow.core.errors import SplatflowError
from splatflow.engine.calls import Call
from splatflow.engine.job import Job
from splatflow.engine.plan import Plan, PlanContext, Stage
from splatflow.engine.workspace.workspace import Workspace
from splatflow.formats.ply.dialect import Dialect
from splatflow.formats.ply.header import Element, Header
from splatflow.formats.ply.rows import RowFormat
from splatflow.formats.ply.text import count_lines, line_start, parse_rows
from splatflow.formats.splat_values import Array
from splatflow.splats.sources.ply.binary import cut_short
from splatflow.splats.sources.ply.body import PIECE_BYTES, Body, Extent, plain_extent, unread_body
from splatflow.splats.sources.probed import ProbedFile
from splatflow.storage.location import Location
from splatflow.storage.requests import requests_to_read, requests_to_write

LONGEST_LINE = 65_536

# At two bytes per value, the float64 table is four times the text; so is its copy of kept columns.
_TASK_BYTES = 14 * PIECE_BYTES
_DRY_RUN_ROWS = 512


@dataclass(frozen=True)
class _Text:
    location: Location
    body_at: int
    size: int
    vertex: Element
    kept: tuple[int, ...]
    """The properties that are staged, those that stay float64 first."""
    wide: int

    @property
    def pieces(self) -> range:
        return range(self.body_at, self.size, PIECE_BYTES)

    @property
    def dtypes(self) -> list[str]:
        return ["<f8"] * self.wide + ["<f4"] * (len(self.kept) - self.wide)

    def lines(self, piece: int) -> int:
        return count_lines(self._text(piece))

    def rows(self, piece: int, skip: int, first: int, start: int, stop: int) -> Array:
        """Parse some of a piece's vertices, which begin at its line `skip` and splat `first`."""
        properties, name = self.vertex.properties, str(self.location)
        table = parse_rows(
            self._text(piece), skip + start, stop - start, properties, name, first + start
        )
        rows = np.empty((len(table), len(self.kept) + self.wide), "<f4")
        rows[:, : 2 * self.wide].view("<f8")[:] = table[:, self.kept[: self.wide]]
        with np.errstate(over="ignore"):
            rows[:, 2 * self.wide :] = table[:, self.kept[self.wide :]]
        return rows.view(np.uint8)

    def first_rows(self, skip: int) -> Array | None:
        count = min(self.lines(self.body_at) - skip, self.vertex.count, _DRY_RUN_ROWS)
        return self.rows(self.body_at, skip, 0, 0, count) if count > 0 else None

    def _text(self, piece: int) -> bytes:
        # From the byte before, which tells whether a line begins with the piece.
        data = self.location.read(piece - 1, piece + PIECE_BYTES + LONGEST_LINE)
        start, stop = line_start(data, 0), line_start(data, PIECE_BYTES)
        if stop is None and piece - 1 + len(data) < self.size:
            raise SplatflowError(
                f"{self.location} is damaged: its header says ASCII, but a line near byte "
                f"{piece + PIECE_BYTES:,} is over {LONGEST_LINE:,} bytes long. Export it again."
            )
        return b"" if start is None else data[start:stop]


def text_body(
    found: ProbedFile, header: Header, vertex: Element, dialect: Dialect
) -> Body | Job[Body]:
    location, size = found.location, found.stat.size
    kept = [*dialect.extras.values(), *chain(*dialect.properties.values())]
    text = _Text(location, header.size, size, vertex, tuple(kept), len(dialect.extras) + 3)
    extras = {name: at for at, name in enumerate(dialect.extras)}
    places = {name: [*map(kept.index, indices)] for name, indices in dialect.properties.items()}
    format, before = RowFormat.of(text.dtypes, places, extras), _lines_of(header.before(vertex))

    def body_of(counts: list[int]) -> Body:
        """Return the vertices, given the lines in each piece."""
        if (unread := sum(counts) - _lines_of(header.elements)) < 0:
            held = max(0, sum(counts) - before)
            holds = f"{held:,}" if held < vertex.count else "too few other lines"
            raise cut_short(location, vertex.count, holds)
        extents, line = [], -before
        for piece, count in zip(text.pieces, counts, strict=True):
            first, last = max(line, 0), min(line + count, vertex.count)
            if first < last:
                extents.append(Extent(last - first, partial(text.rows, piece, first - line, first)))
            line += count
        return Body(format, extents, location, unread)

    if len(text.pieces) <= 1:
        body = body_of([text.lines(piece) for piece in text.pieces])
        # Parsed now too, so that damage is found when the file is opened, as in a large one.
        return replace(body, at_hand=body.extents[0].read(0, vertex.count))
    # Or blocks would be planned for any count that the header likes.
    if vertex.count * len(vertex.properties) > size:
        raise cut_short(location, vertex.count, f"only {size:,} bytes")

    def plan(context: PlanContext) -> Plan[Body]:
        reads, writes = requests_to_read(location), requests_to_write(context.scratch)
        indexing = Stage("Indexing", text.pieces, _TASK_BYTES, requests=reads * len(text.pieces))
        parsing = replace(
            indexing,
            name="Parsing",
            scratch_bytes=vertex.count * format.size,
            requests=(reads + writes) * len(text.pieces),
        )

        def run(workspace: Workspace) -> Body:
            body = body_of(workspace.run(indexing, partial(Call, text.lines)))
            folder = workspace.folder("parsed")
            staged = [(extent, folder / str(number)) for number, extent in enumerate(body.extents)]
            workspace.run(replace(parsing, tasks=staged), lambda task: Call(_stage, *task))
            extents = [plain_extent(file, 0, extent.rows, format.size) for extent, file in staged]
            return replace(body, extents=extents, place=workspace.scratch)

        return Plan([indexing, parsing], run)

    return Job(
        plan,
        identity=found.token,
        expected=lambda scratch: unread_body(
            format, vertex.count, scratch, text.first_rows(before)
        ),
    )


def _lines_of(elements: list[Element]) -> int:
    return sum(element.count for element in elements if element.properties)


def _stage(extent: Extent, file: Location) -> None:
    file.write(extent.read(0, extent.rows))
