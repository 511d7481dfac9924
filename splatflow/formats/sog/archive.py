"""`.sog`: the files of a SOG folder in a zip archive."""

import sys
import zipfile
from collections.abc import Iterable
from typing import IO, cast

from splatflow.core.errors import SplatflowError
from splatflow.formats.sog.decode import META_NAME, SogMeta, parse_meta
from splatflow.formats.sog.json_fields import MAX_JSON_BYTES
from splatflow.formats.sog.webp import HEADER_BYTES
from splatflow.formats.zips import Archive


class SogArchive(Archive):
    """An open archive. A zipped folder, as a file manager makes one, is read like the folder."""

    def __init__(self, file: IO[bytes], name: str) -> None:
        super().__init__(file, name)
        metas = [path for path in self.entries if path.rpartition("/")[2] == META_NAME]
        if len(metas) != 1 and META_NAME not in metas:
            raise SplatflowError(
                f"{name} is a zip archive with {len(metas) or 'no'} {META_NAME} files, where SOG "
                "has one. Unpack it, and give the file inside that holds the splats."
            )
        self._folder = min(metas, key=len).removesuffix(META_NAME)

    def meta(self) -> SogMeta:
        meta = parse_meta(self.read(META_NAME, MAX_JSON_BYTES), self.name, self._start)
        for name in meta.images.values():
            self._path(name)
        return meta

    def read(self, name: str, limit: int) -> bytes:
        """Return a file of at most `limit` bytes."""
        return b"".join(self.pieces(self._path(name), limit, limit + 1))

    def _start(self, name: str) -> bytes:
        return next(self.pieces(self._path(name), sys.maxsize, HEADER_BYTES), b"")

    def _path(self, name: str) -> str:
        if self._folder + name not in self.entries:
            raise SplatflowError(
                f"{self.name} lacks {name}, which its {META_NAME} names. Export the scene again."
            )
        return self._folder + name


def zip_pieces(files: Iterable[tuple[str, bytes | memoryview]]) -> list[bytes]:
    """Store the images as they are, with no time or system that could differ between runs."""
    out = _Pieces()
    with zipfile.ZipFile(cast(IO[bytes], out), "w") as archive:
        for name, data in files:
            entry = zipfile.ZipInfo(name)
            entry.create_system, entry.external_attr = 3, 0o100644 << 16
            method = zipfile.ZIP_DEFLATED if name == META_NAME else zipfile.ZIP_STORED
            archive.writestr(entry, data, method)
    return [*out.by_start.values()]


class _Pieces:
    """A file that keeps each write uncopied. zipfile goes back only to replace a whole header."""

    def __init__(self) -> None:
        self.by_start: dict[int, bytes] = {}
        self._at = 0

    def write(self, data: bytes) -> int:
        self.by_start[self._at] = data
        self._at += len(data)
        return len(data)

    def seek(self, at: int) -> None:
        self._at = at

    def tell(self) -> int:
        return self._at

    def flush(self) -> None:
        pass
