"""A file or folder, on this machine or behind fsspec. All reading and writing goes through here.

Failures come out as `SplatflowError`.
"""

import os
import re
import shutil
import socket
import stat
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from errno import ENOENT
from functools import partial
from glob import escape, glob
from io import FileIO
from pathlib import Path
from typing import IO, Any, TypeVar

from splatflow.core.errors import SplatflowError
from splatflow.storage.address import Address, MissingError, Pin, Stat, explain
from splatflow.storage.page_cache import make_room, release_if_huge
from splatflow.storage.requests import part_bytes

# Of a folder, in which a short name must still fit.
_LONGEST_ON_WINDOWS = 248

Buffer = TypeVar("Buffer")


class Location(Address):
    def stat(self) -> Stat | None:
        """Return None if nothing is there."""
        with self._explained("read"), suppress(FileNotFoundError, NotADirectoryError):
            if not self.is_local:
                return Stat(*_remote().stat(self))
            if os.name == "nt" and re.search(r"[*?]", os.path.splitdrive(self.url)[1]):
                return None  # No file can have such a name there, and to ask is an error.
            found = os.stat(self.url)
            is_folder = stat.S_ISDIR(found.st_mode)
            if not is_folder and not stat.S_ISREG(found.st_mode):
                raise SplatflowError(f"{self} is a pipe or a device. Give a regular file.")
            version = f"{found.st_size}-{found.st_mtime_ns}-{found.st_ctime_ns}"
            return Stat(found.st_size, found.st_mtime, is_folder, version)
        return None

    def exists(self) -> bool:
        return self.stat() is not None

    def existing(self) -> Stat:
        found = self.stat()
        if found is None:
            self.check_bucket()
            raise MissingError(f"{self} does not exist. {self.if_missing}".strip())
        return found

    def pinned(self, found: Stat | None = None) -> "Location":
        """Return this file, to be read only while it stays as it was found."""
        return replace(self, pin=Pin(found or self.existing(), socket.gethostname()))

    def beside(self, found: Stat, name: str) -> "Location":
        """Return the file that this one refers to by a relative name.

        After a redirect that is beside the new address, unless the server signs each file's link.
        """
        with suppress(SplatflowError):
            if found.moved_to and (moved := self.redirected(found.moved_to).parent / name).exists():
                return moved
        return self.parent / name

    def check_unchanged(self, descriptor: int | None = None) -> None:
        """Refuse a pinned local file that is no longer the same. Remote ones tell at each read."""
        if self.pin and self.is_local:
            with suppress(FileNotFoundError):
                now, (then, host) = os.stat(descriptor or self.url), self.pin
                is_newer = now.st_mtime != then.modified and host == socket.gethostname()
                if is_newer or now.st_size != then.size:
                    raise self.changed()

    def check_bucket(self) -> None:
        """Refuse a bucket that does not exist, which some servers would create unasked."""
        with self._explained("reach"):
            if self.is_s3 and not _remote().has_bucket(self):
                bucket = self.url.split("/")[2]
                raise MissingError(
                    f"The bucket {bucket!r} does not exist. Check its name and the endpoint, or "
                    "create it."
                )

    def read(self, start: int = 0, stop: int | None = None) -> bytes:
        """Return the bytes from `start` to `stop`, or fewer where the file ends first."""
        with self._explained("read"):
            if not self.is_local:
                return bytes(_remote().read(self, start, stop))
            with open(self.url, "rb") as file:
                size = os.fstat(file.fileno()).st_size
                file.seek(min(start, size))
                data = file.read(max(0, min(size if stop is None else stop, size) - start))
                self.check_unchanged(file.fileno())
                return data

    def read_into(self, buffer: Buffer, offset: int = 0) -> Buffer:
        """Fill a contiguous buffer from `offset`, and return it."""
        return self.read_spans(buffer, [range(offset, offset + len(_as_bytes(buffer)))])

    def read_spans(self, buffer: Buffer, spans: Sequence[range]) -> Buffer:
        """Fill a contiguous buffer with these bytes in turn, and return it."""
        view, missing = _as_bytes(buffer), 0
        with self._explained("read"), ExitStack() as stack:
            if self.is_local:
                file = stack.enter_context(FileIO(self.url))
            fill = partial(_fill, file) if self.is_local else partial(_remote().read_into, self)
            for span in spans:
                if fill(view[: len(span)], span.start) < len(span):
                    missing = span.stop
                view = view[len(span) :]
            if self.is_local:
                self.check_unchanged(file.fileno())
        if missing:
            if self.pin and missing <= self.pin.stat.size:
                raise self.changed()
            raise SplatflowError(
                f"{self} is cut short: it ends before byte {missing:,}. "
                "Was it changed during the run?"
            )
        return buffer

    def write(self, *buffers: Any, exclusive: bool = False) -> int:
        """Make this file of the buffers, with its folders, and return its size.

        With `exclusive`, raise `FileExistsError` if it is there already.
        """
        views = [_as_bytes(buffer) for buffer in buffers]
        with self._explained("write", passing=FileExistsError if exclusive else ()):
            if self.is_local:
                # Not emptied first: a repeated task must not undo what a reader already relies on.
                with self._opened(os.O_CREAT | (os.O_EXCL if exclusive else 0)) as file:
                    file.writelines(views)
                    file.truncate()
            else:
                _remote().write(self, views, exclusive)
        return sum(map(len, views))

    def write_parts(self, parts: Iterable[Any], size: int) -> None:
        """Make a file of `size` bytes, holding one part at a time. S3 wants equal parts."""
        with self._explained("write"):
            if self.is_local:
                with self._opened(os.O_CREAT) as file:
                    file.writelines(parts)
                    file.truncate()
            else:
                _remote().write_parts(self, parts, size)

    def write_at(self, offset: int, *buffers: Any) -> None:
        """Write inside a local file that exists."""
        views = [_as_bytes(buffer) for buffer in buffers]
        make_room(self.url, offset, sum(map(len, views)))
        with self._explained("write"), self._opened(0) as file:
            file.seek(offset)
            file.writelines(views)

    def allocate(self, size: int) -> None:
        """Make a local file of `size` bytes, keeping what it holds already."""
        with self._explained("write"), self._opened(os.O_CREAT) as file:
            file.truncate(size)

    def copy_to(self, target: "Location") -> None:
        """Copy a file in bounded memory, on the server where both ends are in one store."""
        with target._explained("write"):
            if target.is_local:
                target.parent.make_folder()
            if self.is_local and target.is_local:
                shutil.copyfile(self.url, target.url)
            elif self.protocol == target.protocol:
                _remote().copy(self, target)
            else:
                step = part_bytes(size := self.existing().size)
                target.write_parts((self.read(at, at + step) for at in range(0, size, step)), size)

    def make_folder(self) -> None:
        if self.is_local:
            with self._explained("make the folder"):
                os.makedirs(self.url, exist_ok=True)

    def names(self) -> list[str]:
        """Return the sorted entries of a folder, or none if it is absent."""
        with self._explained("list"), suppress(FileNotFoundError, NotADirectoryError):
            return sorted(os.listdir(self.url) if self.is_local else _remote().names(self))
        return []

    def files(self) -> dict[str, int]:
        """Return the size of every file under a folder, by its path from there."""
        with self._explained("list"):
            if not self.is_local:
                return dict(_remote().files(self))
            sizes = {}
            for folder, _, names in os.walk(self.url):
                at = os.path.relpath(folder, self.url).replace(os.sep, "/")
                for name in names:
                    path = name if at == "." else f"{at}/{name}"
                    sizes[path] = os.path.getsize(os.path.join(folder, name))
            return sizes

    def total_bytes(self) -> int:
        """Return the size of a file or of all in a folder, or 0 where that cannot be told."""
        with suppress(SplatflowError):
            if (found := self.stat()) and not (found.is_folder and self.is_http):
                return sum(self.files().values()) if found.is_folder else found.size
        return 0

    def matches(self) -> list["Location"]:
        """Expand a glob, in sorted order. A name that exists is never taken for a pattern."""
        if self.is_http or not re.search(r"[*?\[]", self.label or self.url) or self.exists():
            return [self]
        with self._explained("list"):
            if self.is_local:
                found = glob(_pattern(os.path.expanduser(self.label or self.url)), recursive=True)
            else:
                found = _remote().glob(self)
        if not found:
            raise MissingError(f"No file matches {self}.")
        return [Location.of(path) for path in sorted(found)]

    def remove(self) -> None:
        """Delete a file or a whole folder, if it is there."""
        with self._explained("remove"), suppress(FileNotFoundError):
            if not self.is_local:
                _remote().remove(self)
            elif os.path.isdir(self.url) and not os.path.islink(self.url):
                shutil.rmtree(self.url)
            else:
                os.unlink(self.url)

    def remove_files(self, paths: Sequence[str]) -> None:
        """Delete these files of a remote folder, in few requests."""
        with self._explained("remove files of"):
            _remote().remove_files(self, [(self / path).url for path in paths])

    def abort_uploads(self) -> None:
        """Abort the multipart uploads that killed tasks left open in this folder."""
        if self.is_s3:
            from splatflow.storage.upload import Upload

            Upload.abort_under(self)

    def _opened(self, flags: int) -> IO[bytes]:
        flags |= os.O_WRONLY | getattr(os, "O_BINARY", 0)
        try:
            descriptor = os.open(self.url, flags, 0o666)
        except FileNotFoundError:
            if not flags & os.O_CREAT:
                raise
            self.parent.make_folder()
            descriptor = os.open(self.url, flags, 0o666)
        return open(descriptor, "wb")

    @contextmanager
    def _explained(self, verb: str, passing: type[OSError] | tuple[()] = ()) -> Iterator[None]:
        try:
            yield
        except passing:
            raise
        except OSError as error:
            is_long = os.name == "nt" and self.is_local and len(self.url) >= _LONGEST_ON_WINDOWS
            if is_long and verb != "read" and error.errno == ENOENT:
                raise SplatflowError(
                    f"Cannot {verb} {self}: Windows may refuse a path of {len(self.url)} "
                    "characters. Use a shorter folder, or turn on its long paths."
                ) from None
            if self.if_missing and verb == "read" and isinstance(error, FileNotFoundError):
                raise MissingError(f"{self} is gone. {self.if_missing}") from None
            raise explain(error, f"{verb} {self}") from None


def _pattern(path: str) -> str:
    """Take the folders that exist as they are spelt, brackets and all."""
    folder = next((at for at in Path(path).parents if at.is_dir()), Path())
    return os.path.join(escape(str(folder)), Path(path).relative_to(folder))


def _fill(file: FileIO, view: memoryview, offset: int) -> int:
    filled = 0
    file.seek(offset)
    while filled < len(view) and (count := file.readinto(view[filled:])):
        filled += count
    release_if_huge(file.fileno(), offset, filled)
    return filled


def _as_bytes(buffer: Any) -> memoryview:
    view = memoryview(buffer)
    return view.cast("B") if view.nbytes else memoryview(bytearray())


def _remote() -> Any:
    from splatflow.storage import remote

    return remote
