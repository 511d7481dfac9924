"""Join pieces made by many tasks into one file."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import TYPE_CHECKING, Any, NamedTuple

from splatflow.core.errors import SplatflowError
from splatflow.core.sizes import batches, touched
from splatflow.storage.location import Location
from splatflow.storage.requests import part_bytes

if TYPE_CHECKING:
    from splatflow.storage.upload import Upload


class Span(NamedTuple):
    """`size` bytes of a file, from `start`."""

    location: Location
    start: int
    size: int


Piece = Span | bytes | memoryview
"""A view is of bytes, and stays in its process."""


@dataclass(frozen=True)
class Assembler:
    """A file of known size that tasks fill in any order. It pickles, and writes can be repeated."""

    name: str
    size: int
    location: Location
    """The file itself, or the folder of its pieces where tasks cannot share a file."""
    in_place: bool

    def write(self, offset: int, *buffers: Any) -> None:
        if self.in_place:
            self.location.write_at(offset, *buffers)
        elif any(memoryview(buffer).nbytes for buffer in buffers):
            (self.location / f"{offset:020d}").write(*buffers)

    def pieces(self) -> list[Span]:
        spans, end = [], 0
        for name, size in sorted(self.location.files().items()):
            if int(name) != end:
                break
            spans.append(Span(self.location / name, 0, size))
            end += size
        if end != self.size:
            raise SplatflowError(
                f"The piece of {self.name} at byte {end:,} has gone from scratch. Run it again."
            )
        return spans


def spilled(file: Location, *buffers: Any) -> Span:
    """Write a file, and return all of it."""
    return Span(file, 0, file.write(*buffers))


def size_of(piece: Piece) -> int:
    return piece.size if isinstance(piece, Span) else len(piece)


def recut(pieces: Sequence[Piece], step: int) -> list[list[Piece]]:
    """Cut a run of pieces into parts of `step` bytes, but for the last."""
    starts = [0, *accumulate(map(size_of, pieces))]

    def within(index: int, span: range) -> Piece:
        piece, first = pieces[index], starts[index]
        low, high = max(span.start - first, 0), min(span.stop, starts[index + 1]) - first
        if not isinstance(piece, Span):
            return piece[low:high]
        return Span(piece.location, piece.start + low, high - low)

    return [
        [within(at, span) for at in touched(starts, span)] for span in batches(starts[-1], step)
    ]


def joined(pieces: Sequence[Piece]) -> bytearray:
    data = bytearray(sum(map(size_of, pieces)))
    rest = memoryview(data)
    for piece in pieces:
        if isinstance(piece, Span):
            piece.location.read_into(rest[: piece.size], piece.start)
        else:
            rest[: len(piece)] = piece
        rest = rest[size_of(piece) :]
    return data


def viewed(pieces: Sequence[Piece]) -> memoryview:
    """Return the pieces as one buffer, with no copy if they are one already."""
    only = pieces[0] if len(pieces) == 1 else None
    return memoryview(only if isinstance(only, bytes | memoryview) else joined(pieces))


def send_part(upload: "Upload", number: int, pieces: Sequence[Piece]) -> str:
    return upload.send(number, joined(pieces))


def concatenate(pieces: Sequence[Piece], target: Location) -> None:
    """Write the pieces in turn, from one task: hosts cannot safely share a file."""
    size = sum(map(size_of, pieces))
    parts = recut(pieces, part_bytes(size))
    if target.is_local:  # Only object storage needs equal parts.
        target.write_parts((viewed([piece]) for part in parts for piece in part), size)
    else:
        target.write_parts(map(joined, parts), size)
