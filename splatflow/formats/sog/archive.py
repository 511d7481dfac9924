"""`.sog`: the files of a SOG folder in a zip archive."""

import io
import struct
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import IO

from splatflow.core.errors import SplatflowError
from splatflow.formats.sog.decode import META_NAME, SogMeta, parse_meta
from splatflow.formats.sog.json_fields import MAX_JSON_BYTES


class SogArchive:
    """An open archive. A zipped folder, as a file manager makes one, is read like the folder."""

    def __init__(self, file: IO[bytes], name: str) -> None:
        self.name = name
        with self._explained():
            self._zip = zipfile.ZipFile(file)
        self._entries = {entry.filename.replace("\\", "/"): entry for entry in self._zip.infolist()}
        metas = [path for path in self._entries if path.rpartition("/")[2] == META_NAME]
        if len(metas) != 1 and META_NAME not in metas:
            raise SplatflowError(
                f"{name} is a zip archive with {len(metas) or 'no'} {META_NAME} files, where SOG "
                "has one. Unpack it, and give the file inside that holds the splats."
            )
        self._folder = min(metas, key=len).removesuffix(META_NAME)

    def meta(self) -> SogMeta:
        meta = parse_meta(self.read(META_NAME, MAX_JSON_BYTES), self.name)
        for name in meta.images.values():
            self._entry(name)
        return meta

    def read(self, name: str, limit: int) -> bytes:
        """Return a file of at most `limit` bytes."""
        entry = self._entry(name)
        if entry.file_size > limit:
            raise SplatflowError(
                f"{name} in {self.name} unpacks to {entry.file_size:,} bytes, past its limit of "
                f"{limit:,}. Export the scene again."
            )
        # The other methods unpack all that they are fed, however large that turns out.
        if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise SplatflowError(
                f"{self.name} uses zip method {entry.compress_type}, and SOG is stored or "
                f"deflated. Unpack it, and give its {META_NAME}."
            )
        with self._explained(), self._zip.open(entry) as file:
            return file.read(entry.file_size + 1)

    def _entry(self, name: str) -> zipfile.ZipInfo:
        if self._folder + name not in self._entries:
            raise SplatflowError(
                f"{self.name} lacks {name}, which its {META_NAME} names. Export the scene again."
            )
        return self._entries[self._folder + name]

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except SplatflowError:
            raise
        except (
            zipfile.BadZipFile,
            zlib.error,
            struct.error,
            EOFError,
            OSError,
            OverflowError,
            RuntimeError,
            ValueError,
        ) as error:
            raise SplatflowError(
                f"{self.name} is a zip archive that is cut short or damaged "
                f"({str(error) or 'it ends early':.100}). Export or copy it again."
            ) from None


def zip_files(files: Mapping[str, bytes]) -> memoryview:
    """Store the files as they are, with no time or system that could differ between runs."""
    out = io.BytesIO()
    with zipfile.ZipFile(out, "w") as archive:
        for name, data in files.items():
            entry = zipfile.ZipInfo(name)
            entry.create_system, entry.external_attr = 3, 0o100644 << 16
            archive.writestr(entry, data)
    return out.getbuffer()
