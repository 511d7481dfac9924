"""Read a glTF's buffer views and accessors by byte range."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import IO, Any

import numpy as np

from splatflow.core.errors import SplatflowError
from splatflow.formats.damage import MALFORMED, DamagedError, explained, inflated, natural
from splatflow.formats.splat_values import Array
from splatflow.splats.cloud import WINDOW_ROWS
from splatflow.storage.location import Location
from splatflow.storage.ranged_file import as_file

_SAMPLE_ROWS = 1024


@dataclass(frozen=True)
class ByteRange:
    """Bytes of a file, or of a data URI in the JSON."""

    home: Location | bytes
    start: int
    size: int
    is_gzipped: bool = False

    def part(self, offset: Any, length: Any, what: str) -> "ByteRange":
        offset, length = natural(offset, "an offset"), natural(length, "a length")
        if offset + length > self.size:
            raise DamagedError(
                f"is cut short or has an offset out of range: {what} needs bytes {offset:,} to "
                f"{offset + length:,} of {self.size:,}"
            )
        if isinstance(self.home, bytes):
            return ByteRange(self.home[offset : offset + length], 0, length)
        return replace(self, start=self.start + offset, size=length)

    def read(self) -> bytes:
        if isinstance(self.home, bytes):
            return self.home
        if self.is_gzipped:
            return unzipped(self.home)[self.start : self.start + self.size]
        return self.home.read(self.start, self.start + self.size)

    def open(self, **options: int) -> IO[bytes]:
        if isinstance(self.home, bytes) or self.is_gzipped:
            return io.BytesIO(self.read())
        return as_file(self.home, self.size, self.start, **options)


@dataclass(frozen=True)
class Accessor:
    data: ByteRange
    dtype: np.dtype[Any]
    width: int
    stride: int
    is_normalized: bool

    def rows(self, rows: range) -> "Accessor":
        size = (len(rows) - 1) * self.stride + self.width * self.dtype.itemsize
        return replace(self, data=self.data.part(rows.start * self.stride, size, "an accessor"))

    @property
    def count(self) -> int:
        return (self.data.size - 1) // self.stride + 1

    def stored(self) -> Array:
        shape, strides = (self.count, self.width), (self.stride, self.dtype.itemsize)
        return np.ndarray(shape, self.dtype, self.data.read(), strides=strides)

    def sample(self) -> Array:
        """Return the first rows and the last, since a file may be sorted by any value."""
        rows = range(self.count)
        ends = [rows[:_SAMPLE_ROWS], rows[_SAMPLE_ROWS:][-_SAMPLE_ROWS:]]
        return np.vstack([self.rows(end).read() for end in ends if end])

    def taken(self, indices: Array) -> Array:
        """Return these rows, and hold no more than a window of the others."""
        if (highest := int(indices.max())) >= self.count:
            raise DamagedError(f"has an index out of range: {highest:,} of {self.count:,} splats")
        found, windows = np.empty((len(indices), self.width), np.float32), indices // WINDOW_ROWS
        for window in np.unique(windows):
            wanted = indices[chosen := windows == window]
            rows = range(int(wanted.min()), int(wanted.max()) + 1)
            found[chosen] = self.rows(rows).read()[wanted - rows.start]
        return found

    def read(self) -> Array:
        values = self.stored()
        if self.is_normalized and self.dtype.kind != "f":
            return np.maximum(values / np.float32(np.iinfo(self.dtype).max), -1, dtype=np.float32)
        return values.astype(np.float32)


@contextmanager
def naming(file: Location) -> Iterator[None]:
    """Put a file's name before what is wrong with it."""
    try:
        with np.errstate(all="ignore"):
            yield
    except MALFORMED as error:
        if isinstance(ours := explained(error), DamagedError):
            raise SplatflowError(f"{file} {ours}.") from None
        raise


def unzipped(file: Location) -> bytes:
    with naming(file):
        return inflated(file.read(), lambda _: None)
