"""Zip archives, as SOG and as a download of one file, with errors that name the archive."""

import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

from splatflow.core.errors import SplatflowError
from splatflow.formats.damage import MALFORMED

_UNREADABLE = zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError


class Archive:
    def __init__(self, file: IO[bytes], name: str) -> None:
        self.name = name
        with self._explained():
            self._zip = zipfile.ZipFile(file)
        self.entries = {entry.filename.replace("\\", "/"): entry for entry in self._zip.infolist()}

    def pieces(self, path: str, limit: int, step: int) -> Iterator[bytes]:
        """Yield a file of at most `limit` bytes, `step` at a time."""
        entry = self.entries[path]
        if entry.file_size > limit:
            raise SplatflowError(
                f"{path!r:.80} in {self.name} unpacks to {entry.file_size:,} bytes, past its limit "
                f"of {limit:,}. Export the scene again."
            )
        if entry.flag_bits & 1:
            raise SplatflowError(
                f"{self.name} needs a password. Unpack it, and give what it holds."
            )
        # The other methods unpack all that they are fed, however large that turns out.
        if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise SplatflowError(
                f"{self.name} uses zip method {entry.compress_type}, and only stored and deflated "
                "files are read. Unpack it, and give what it holds."
            )
        with self._explained(), self._zip.open(entry) as file:
            while piece := file.read(step):
                yield piece
            if file.tell() < entry.file_size:
                raise EOFError

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except SplatflowError:
            raise
        except (*_UNREADABLE, *MALFORMED) as error:
            raise SplatflowError(
                f"{self.name} is a zip archive that is cut short or damaged "
                f"({str(error) or 'it ends early':.100}). Export or copy it again."
            ) from None
