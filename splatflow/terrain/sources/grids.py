"""The files of a GeoTIFF, an SRTM tile and Esri's grids, as each of GDAL's drivers wants them."""

import gzip
import io
import math
import re
import uuid
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import IO, Any, Self

import numpy as np

from splatflow.core.arrays import Integers
from splatflow.core.errors import SplatflowError, require
from splatflow.core.sizes import MB
from splatflow.core.text import decode_text
from splatflow.formats.damage import describe_unknown
from splatflow.formats.zips import Archive
from splatflow.storage.location import Location
from splatflow.terrain import catalog
from splatflow.terrain.sources import gdal
from splatflow.terrain.sources.gdal import Content, RasterFiles, content_of

_CORNER = re.compile(r"[NS]\d\d[EW]\d\d\d(?!\d)", re.IGNORECASE)
_SRTM_BYTES = {2 * 1201**2, 2 * 1801 * 3601, 2 * 3601**2, 2 * 7201**2}
_KEPT_TILES = 2


_ASCII_HEADER = re.compile(
    rb"(?:\xef\xbb\xbf)?\s*((?:(?!nan\s|null\s)[a-z_]+[ \t]+\S+\s+){5,})", re.IGNORECASE
)
_ONE_SAMPLE = b"ncols 1\nnrows 1\nxllcorner 0\nyllcorner 0\ncellsize 2\n0\n"
_NUMERALS = bytes(range(33)) + b"0123456789+-.,eE"
_NO_NUMBER = re.compile(rb"(?<!\S)(?!(?:[-+.,\de]+|-?nan|null|\x1a)(?!\S))\S+", re.IGNORECASE)
_SCANNED_BYTES, _MOST_HEADER_BYTES = MB, MB


def raster_files(location: Location) -> RasterFiles:
    """The name alone picks the driver: GDAL would take a file for whatever it looks like."""
    format = catalog.input_for(location.name)
    if not format or format.title not in _FINDERS:
        raise SplatflowError(f"{location} is not a GeoTIFF, an SRTM tile or an Esri grid.")
    return _FINDERS[format.title](gdal.pinned_file(location, f"a file of the type {format.title}"))


def _tiff(file: Location) -> RasterFiles:
    if not (start := file.read(0, 1024)).startswith(gdal.TIFF_SIGNATURES):
        raise SplatflowError(f"{file} {describe_unknown(start, 'is not a TIFF')}.")
    return RasterFiles.around(file, "GTiff")


@dataclass(frozen=True)
class _Srtm(RasterFiles):
    corner: str = ""
    """Such as N46E008. The name is all that places a tile."""
    member: str | None = None
    """Its name in a zip, or "" in a gzip file."""
    size: int = 0

    @property
    def working_bytes(self) -> int:
        return 0 if self.member is None else (_KEPT_TILES + 2) * self.size

    def served(self) -> dict[str, Content]:
        """An archive is not unpacked to be opened, since a tile has no header."""
        blank = partial(_Spliced, b"", io.BytesIO(), self.size)
        return self._named(content_of(self.raster) if self.member is None else blank)

    @contextmanager
    def showing(self, rows: range, columns: range) -> Iterator[tuple[Any, Any]]:
        served = self.served()
        if self.member is not None:
            data = _unpacked(self, *gdal.versions([self.raster]))
            served = self._named(partial(io.BytesIO, data))
        with self.opened_from(served) as dataset:
            yield dataset, gdal.window_of(rows, columns)

    def _named(self, content: Callable[[], Any]) -> dict[str, Content]:
        notes = {f"{self.corner}.hgt.aux.xml": content_of(self.notes)} if self.notes else {}
        return {f"{self.corner}.hgt": content, **notes}


def _srtm(file: Location) -> RasterFiles:
    assert file.pin
    files, name, size = _Srtm.around(file, "SRTMHGT"), file.name, file.pin.stat.size
    if name.lower().endswith(".gz"):
        files = replace(files, member="")
        size = int.from_bytes(file.read(max(size - 4, 0), size), "little")
    elif name.lower().endswith(".zip"):
        entries = Archive(content_of(file)(), str(file)).entries
        # macOS adds a hidden file for each.
        tiles = [at for at in entries if re.search(r"(^|/)[^./][^/]*\.hgt$", at.lower())]
        if len(tiles) != 1:
            raise SplatflowError(f"{file} holds {len(tiles)} .hgt files, not one. Unpack it.")
        files, size = replace(files, member=tiles[0]), entries[tiles[0]].file_size
        name = f"{tiles[0].rpartition('/')[2]} {name}"
    if size not in _SRTM_BYTES:
        raise files.damaged(f"no SRTM tile has {size:,} bytes")
    if not (corner := _CORNER.search(name)):
        raise SplatflowError(
            f"An SRTM tile is placed by its name, and {file} does not tell its south-west corner. "
            "Name it like N46E008.hgt."
        )
    return replace(files, corner=corner[0].upper(), size=size)


@lru_cache(maxsize=_KEPT_TILES)
def _unpacked(files: _Srtm, version: object) -> bytes:
    """Each block would else unpack all that lies before it, and none would reach the checksum."""
    packed = content_of(files.raster)()
    if files.member:
        pieces = Archive(packed, str(files.raster)).pieces(files.member, files.size, files.size)
        return b"".join(pieces)
    try:
        with gzip.open(packed) as tile:
            data = tile.read(files.size + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise files.damaged(str(error)) from None
    if len(data) != files.size:
        raise files.damaged(f"it does not unpack to {files.size:,} bytes")
    return data


@dataclass(frozen=True)
class _Esri(RasterFiles):
    sides: tuple[Location, ...] = ()
    header: bytes = b""

    @property
    def all(self) -> list[Location]:
        return [*super().all, *self.sides]

    def served(self) -> dict[str, Content]:
        # ENVI's driver wants the raster to have an ending.
        own = {at.replace("raster", "raster.grid"): it for at, it in super().served().items()}
        return own | {"raster.hdr": partial(io.BytesIO, self.header)}

    def with_prj(self) -> Self:
        if not (side := _beside(self.raster, ".prj")):
            return self
        if (text := _text_of(side)) and not _crs_in(text):
            raise SplatflowError(
                f"{side} holds no CRS that can be read. Remove it, and give the CRS as --crs."
            )
        return replace(self, sides=(*self.sides, side), crs=_crs_in(text))


def _beside(file: Location, ending: str) -> Location | None:
    stems = file.name.rpartition(".")[0], file.name
    return next(filter(None, (gdal.side_file(file, stem, ending) for stem in stems)), None)


def _text_of(side: Location) -> str:
    return decode_text(side.read(0, _MOST_HEADER_BYTES)).strip("\ufeff \t\r\n")


@lru_cache(maxsize=64)
def _crs_in(prj: str) -> str | None:
    """GDAL reads no .prj through rasterio's opener, so it gets this one in its own memory."""
    rasterio = require("rasterio", "geotiff", "Reading a .prj file")
    with rasterio.Env(), suppress(rasterio.errors.CRSError):
        return gdal.stated_crs(rasterio.CRS.from_wkt(prj))
    in_memory = partial(rasterio.MemoryFile, dirname=uuid.uuid4().hex)
    with (
        in_memory(f"{prj}\n".encode(), filename="a.prj"),
        in_memory(_ONE_SAMPLE, filename="a.asc") as sample,
        sample.open("AAIGrid") as grid,
    ):
        # ArcInfo's own form may also say that the grid's numbers are seconds of arc.
        return gdal.stated_crs(grid.crs) if grid.res == (2, 2) else None


def _binary_grid(file: Location) -> RasterFiles:
    assert file.pin
    if not (side := _beside(file, ".hdr")):
        raise SplatflowError(
            f"{file} is a binary grid, and needs the .hdr file that gives its size and type. Put "
            "that beside it."
        )
    header = f"{_text_of(side)}\n"
    if file.name.lower().endswith(".flt") and not re.search("(?i)nbits|pixeltype", header):
        header += "NBITS 32\nPIXELTYPE FLOAT\n"  # GDAL tells this from a name that it does not see.
    files = _Esri.around(file, "ENVI" if header.startswith("ENVI") else "EHdr")
    files = replace(files, sides=(side,), header=header.encode()).with_prj()
    with files.opened() as grid:
        size = math.prod(grid.shape) * grid.count * np.dtype(grid.dtypes[0]).itemsize
    skipped = re.search(r"(?i)(?:skipbytes|header offset\s*=)\s*(\d{1,18})", header)
    if (size := size + int(skipped[1] if skipped else 0)) > file.pin.stat.size:
        raise files.damaged(f"its header promises {size:,} bytes")
    return files


@dataclass(frozen=True)
class _AsciiGrid(_Esri):
    start: int = 0
    """Of the first value."""
    shape: tuple[int, ...] = ()

    @property
    def working_bytes(self) -> int:
        return 12 * _SCANNED_BYTES

    def served(self) -> dict[str, Content]:
        assert self.raster.pin
        size = len(self.header) + self.raster.pin.stat.size

        def content() -> Any:
            return _Spliced(self.header, content_of(self.raster)(), size, self.start)

        return super().served() | {"raster.grid": content}

    @contextmanager
    def showing(self, rows: range, columns: range) -> Iterator[tuple[Any, Any]]:
        """GDAL would parse all the rows before a window, so it gets a grid that begins there."""
        start = int(_row_starts(self, *gdal.versions([self.raster]))[rows.start])
        with replace(self, start=start).opened() as dataset:
            yield dataset, gdal.window_of(range(len(rows)), columns)


def _ascii_grid(file: Location) -> RasterFiles:
    if not (header := _ASCII_HEADER.match(start := file.read(0, 1024))):
        verdict = "is not an ASCII grid, which begins with ncols and nrows in plain text"
        raise SplatflowError(f"{file} {describe_unknown(start, verdict)}.")
    lines = b"".join(line.strip() + b"\n" for line in header[1].splitlines() if line.strip())
    files = replace(_AsciiGrid.around(file, "AAIGrid"), header=lines, start=header.end())
    with files.opened() as grid:
        return replace(files.with_prj(), shape=grid.shape)


@lru_cache(maxsize=16)
def _row_starts(grid: _AsciiGrid, version: object) -> Integers:
    """A row need not be a line, so values are counted. GDAL would read any other word as 0."""
    starts, count, at, (rows, columns) = [], 0, grid.start, grid.shape
    while piece := grid.raster.read(at, at + _SCANNED_BYTES):
        is_word = np.frombuffer(b" " + piece, np.uint8) > ord(" ")
        words = np.flatnonzero(is_word[1:] & ~is_word[:-1])
        if len(piece) == _SCANNED_BYTES and words.size and words[-1]:  # The last may be cut.
            piece, words = piece[: words[-1]], words[:-1]
        if piece.translate(None, _NUMERALS) and (word := _NO_NUMBER.search(piece)):
            shown = word[0][:20].decode(errors="replace")
            raise grid.damaged(f"{shown!r} at byte {at + word.start():,} is not a number")
        starts.append(at + words[-count % columns :: columns])
        at, count = at + len(piece), count + words.size
    if count != rows * columns:
        raise grid.damaged(f"its header promises {rows * columns:,} values, and it has {count:,}")
    return np.concatenate(starts)


class _Spliced(io.RawIOBase):
    """`head`, then `file` from `start` on, and then spaces up to `size`."""

    def __init__(self, head: bytes, file: IO[bytes], size: int, start: int = 0) -> None:
        self._head, self._file, self._size, self._start, self._at = head, file, size, start, 0

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = offset + (0, self._at, self._size)[whence]
        return self._at

    def read(self, size: int = -1) -> bytes:
        size = max(min(self._size - self._at, self._size if size < 0 else size), 0)
        data = self._head[self._at : self._at + size]
        self._file.seek(self._start + max(self._at - len(self._head), 0))
        self._at += size
        return (data + self._file.read(size - len(data))).ljust(size)


_FINDERS = {
    catalog.GEOTIFF: _tiff,
    catalog.SRTM: _srtm,
    catalog.ASCII_GRID: _ascii_grid,
    catalog.BINARY_GRID: _binary_grid,
}
