"""Find the vertices of a binary PLY. Only lists before or among them make that take any reading."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from splatflow.core.errors import SplatflowError
from splatflow.core.sizes import ceil_div
from splatflow.engine.calls import Call
from splatflow.engine.job import Job
from splatflow.engine.plan import Plan, Stage
from splatflow.formats.ply.dialect import Dialect
from splatflow.formats.ply.header import Element, Header
from splatflow.formats.ply.rows import RowFormat
from splatflow.formats.splat_values import Array
from splatflow.splats.sources.ply.body import PIECE_BYTES, Body, Extent, plain_extent, unread_body
from splatflow.splats.sources.probed import ProbedFile
from splatflow.storage.location import Location
from splatflow.storage.requests import requests_to_read

# No scan comes near this, so such a count is damage and not a download that broke off.
_ABSURD_COUNT = 10**12


class _RowSpan(NamedTuple):
    offset: int
    size: int
    rows: int


def check_size(location: Location, header: Header, vertex: Element, size: int) -> int:
    """Refuse a file that cannot hold what its header declares. Return the bytes left over."""
    needed = header.size + sum(element.count * element.row_bytes for element in header.elements)
    if needed > size:
        held = max(0, size - header.offset_of(vertex)) // max(1, vertex.row_bytes)
        holds = f"{held:,}" if held < vertex.count else f"only {size:,} bytes"
        raise cut_short(location, vertex.count, holds, f" ({needed:,} bytes)")
    return 0 if any(each.has_lists and each.count for each in header.elements) else size - needed


def cut_short(location: Location, count: int, holds: str, aside: str = "") -> SplatflowError:
    absurd = ", or its count is absurd" if count >= _ABSURD_COUNT else ""
    return SplatflowError(
        f"{location} is cut short{absurd}: its header promises {count:,} splats{aside} but it "
        f"holds {holds}. Export or copy it again."
    )


def binary_body(
    found: ProbedFile, header: Header, vertex: Element, dialect: Dialect
) -> Body | Job[Body]:
    location, size = found.location, found.stat.size
    unread = check_size(location, header, vertex, size)
    dtypes = [header.byte_order + prop.type for prop in vertex.properties if not prop.length_type]
    format = RowFormat.of(dtypes, dialect.properties, dialect.extras)

    def body_at(pieces: Sequence[_RowSpan]) -> Body:
        if not vertex.has_lists:
            extent = plain_extent(location, pieces[0].offset, vertex.count, format.size)
            return Body(format, [extent], location, unread, pieces[0].offset)
        from splatflow.formats.ply.lists import steps_of

        steps = steps_of(vertex, header.byte_order)
        reads = [Extent(at.rows, partial(_read_listed, location, steps, at)) for at in pieces]
        return Body(format, reads, location)

    if not any(each.has_lists and each.count for each in (*header.before(vertex), vertex)):
        return body_at([_RowSpan(header.offset_of(vertex), size, vertex.count)])
    if size <= PIECE_BYTES:
        return body_at(_locate(location, header, vertex, size))
    reads = ceil_div(size, PIECE_BYTES) * requests_to_read(location)
    call = Call(_locate, location, header, vertex, size)
    stage = Stage("Indexing", [call], 2 * PIECE_BYTES, requests=reads)
    return Job(
        lambda _: Plan([stage], lambda workspace: body_at(workspace.run(stage)[0])),
        identity=found.token,
        expected=lambda _: unread_body(format, vertex.count, location),
    )


def _locate(location: Location, header: Header, vertex: Element, size: int) -> Sequence[_RowSpan]:
    """Walk the elements up to the end of the vertices, and return the pieces that hold those."""
    from splatflow.formats.ply.lists import measure, steps_of

    offset = header.size
    for element in (*header.before(vertex), vertex):
        pieces, left = [], element.count
        steps = steps_of(element, header.byte_order)
        while left:
            if element.has_lists:
                data = location.read_into(np.empty(min(PIECE_BYTES, size - offset), "u1"), offset)
                rows, used = measure(data, steps, left)
            else:
                rows = (
                    min(left, (size - offset) // element.row_bytes) if element.row_bytes else left
                )
                used = rows * element.row_bytes
            if not rows and element.has_lists and size - offset > PIECE_BYTES:
                raise SplatflowError(
                    f"{location} is damaged: a list makes row {element.count - left + 1:,} of "
                    f"{element.name!r:.40} pass the limit of {PIECE_BYTES:,} bytes. "
                    "Export it again."
                )
            if not rows:
                held = element.count - left if element is vertex else 0
                raise cut_short(location, vertex.count, f"{held:,}")
            pieces.append(_RowSpan(offset, used, rows))
            offset, left = offset + used, left - rows
    return pieces


def _read_listed(location: Location, steps: Array, piece: _RowSpan, start: int, stop: int) -> Array:
    from splatflow.formats.ply.lists import without_lists

    data = location.read_into(np.empty(piece.size, np.uint8), piece.offset)
    rows = without_lists(data, steps, stop)
    if len(rows) < stop:
        raise SplatflowError(f"{location} has lost rows since it was opened. Was it changed?")
    return rows[start:]
