"""The vertices of a PLY as fixed-size binary rows, from which any range can be read."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from splatflow.core.sizes import MIB, touched
from splatflow.formats.ply.comments import Origin
from splatflow.formats.ply.rows import RowFormat
from splatflow.formats.splat_values import Array, Block
from splatflow.storage.location import Location

PIECE_BYTES = 4 * MIB
"""What is held of a file at once, where its rows must be converted."""

NO_SHIFT = (0.0, 0.0, 0.0)


class Extent(NamedTuple):
    rows: int
    read: Callable[[int, int], Array]
    """Return these of its rows, as uint8 with a row each."""


class ExtentRows(NamedTuple):
    extent: Extent
    start: int
    stop: int


def plain_extent(location: Location, offset: int, rows: int, row_bytes: int) -> Extent:
    return Extent(rows, partial(_read_plain, location, offset, row_bytes))


def unread_body(
    format: RowFormat, count: int, place: Location, first_rows: Array | None = None
) -> "Body":
    """Return what stands for the vertices in a plan, where finding them would be work."""
    at_hand = np.empty((0, format.size), np.uint8) if first_rows is None else first_rows
    return Body(format, [plain_extent(place, 0, count, format.size)], place, at_hand=at_hand)


@dataclass(frozen=True)
class Body:
    format: RowFormat
    extents: Sequence[Extent]
    place: Location
    """The file, or the scratch into which it was parsed."""
    unread: int = 0
    """Bytes or lines that follow all that the header declares."""
    offset: int | None = None
    """Where the rows start, if they lie in `place` just as they are."""
    at_hand: Array | None = None
    """The rows to take samples from, if opening has made some anyway. They are not kept."""

    @cached_property
    def _starts(self) -> list[int]:
        return [0, *accumulate(extent.rows for extent in self.extents)]

    @property
    def count(self) -> int:
        return self._starts[-1]

    def spans(self, start: int, stop: int) -> list[ExtentRows]:
        indices = touched(self._starts, range(start, stop))
        found = ((self.extents[at], self._starts[at]) for at in indices)
        return [ExtentRows(of, max(0, start - at), min(of.rows, stop - at)) for of, at in found]

    def sample(self, rows: int, places: int) -> Block:
        """Return about `rows` rows in float64, from places spread evenly from first to last."""
        if (at_hand := self.at_hand) is not None:
            extent = Extent(len(at_hand), lambda start, stop: at_hand[start:stop])
            return Body(self.format, [extent], self.place).sample(rows, places)
        length = max(1, rows // places)
        if self.count <= rows:
            spans = self.spans(0, self.count)
        else:
            firsts = np.linspace(0, self.count - length, min(places, rows)).astype(int).tolist()
            spans = [span for first in firsts for span in self.spans(first, first + length)]
        return _converted(self.format, spans, NO_SHIFT, np.float64)


def read_columns(format: RowFormat, spans: Sequence[ExtentRows], origin: Origin) -> Block:
    """Return each variable's float32 columns. In the standard layout they are views of one read."""
    if format.is_native and len(spans) == 1:
        extent, start, stop = spans[0]
        return format.views(extent.read(start, stop))
    return _converted(format, spans, origin, np.float32)


def read_spans(format: RowFormat, place: Location, offset: int, spans: Sequence[range]) -> Block:
    """Return the columns of these rows in turn, for a native format."""
    size = format.size
    stretches = [range(offset + at.start * size, offset + at.stop * size) for at in spans]
    rows = np.empty((sum(map(len, spans)), size), np.uint8)
    return format.views(place.read_spans(rows, stretches))


def read_extras(format: RowFormat, dtypes: Mapping[str, str], spans: Sequence[ExtentRows]) -> Block:
    count, done = sum(span.stop - span.start for span in spans), 0
    columns = {name: np.empty(count, dtype) for name, dtype in dtypes.items()}
    for rows in _pieces(spans, max(1, PIECE_BYTES // format.size)):
        with np.errstate(over="ignore", invalid="ignore"):
            for name, run in format.extras.items():
                columns[name][done : done + len(rows)] = run.view(rows)[:, 0]
        done += len(rows)
    return columns


def _converted(
    format: RowFormat, spans: Sequence[ExtentRows], origin: Origin, dtype: type
) -> Block:
    columns, done = format.empty(sum(span.stop - span.start for span in spans), dtype), 0
    for rows in _pieces(spans, max(1, PIECE_BYTES // format.size)):
        format.convert(rows, columns, done, origin)
        done += len(rows)
    return columns


def _pieces(spans: Sequence[ExtentRows], step: int) -> Iterator[Array]:
    for extent, start, stop in spans:
        for first in range(start, stop, step):
            yield extent.read(first, min(first + step, stop))


def _read_plain(location: Location, offset: int, row_bytes: int, start: int, stop: int) -> Array:
    rows = np.empty((stop - start, row_bytes), np.uint8)
    return location.read_into(rows, offset + start * row_bytes)
