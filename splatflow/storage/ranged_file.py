"""A `Location` as a seekable file, for the libraries that want one."""

import io
from typing import IO, Any

from splatflow.storage.location import Location


def as_file(location: Location, size: int, start: int = 0, *, buffer: int = 1 << 16) -> IO[bytes]:
    """Return `size` bytes from `start`. The file holds nothing open, so it need not be closed."""
    return io.BufferedReader(_Ranges(location, size, start), buffer)


class _Ranges(io.RawIOBase):
    def __init__(self, location: Location, size: int, start: int) -> None:
        self._location, self._size, self._start, self._at = location, size, start, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        target = offset + (0, self._at, self._size)[whence]
        if target < 0:
            raise OSError("an offset lies before the start of the file")
        self._at = target
        return target

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer)[: max(0, self._size - self._at)]
        if view:
            self._location.read_into(view, self._start + self._at)
        self._at += len(view)
        return len(view)
