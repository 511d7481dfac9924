"""The header of a `.rad`, and the frame of each chunk: JSON that says where the columns lie."""

import json
import re
import struct
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

from splatflow.core.errors import UNPRINTABLE
from splatflow.core.sizes import MB, MIB, ceil_div, round_up
from splatflow.formats.damage import (
    MALFORMED,
    DamagedError,
    describe_unknown,
    explained,
    natural,
    require_bytes,
)
from splatflow.formats.lenient_json import parse_object
from splatflow.formats.sniff import RAD_CHUNK_MAGIC, RAD_MAGIC
from splatflow.formats.splat_values import COEFFS_BY_DEGREE

CHUNK_ROWS = 65_536
MOST_DEGREE = 3
MOST_STREAMED_HEADER = MIB
"""Spark gives up on a longer one."""

_MOST_HEADER, _MOST_CHUNK_JSON, _MOST_CHUNK = 16 * MB, 64_000, 64 * MB
_MOST_CODES = 1 << 18
_FIRST_READ = 4096
# Spark takes a chunk's file name for a URL.
_NOT_IN_URLS = re.compile(r"[%#?:\\\x00-\x20]")
# What Spark repacks a streamed chunk to, whatever a file says.
_RANGES = {"rgbMin": 0, "rgbMax": 1, "lnScaleMin": -12, "lnScaleMax": 9}
_RANGES |= {"sh1Max": 1, "sh2Max": 1, "sh3Max": 1, "lodOpacity": True}

Read = Callable[[int, int], bytes]
"""Returns the bytes from a start to a stop."""


class ChunkPlace(NamedTuple):
    file: str | None
    """Its path from the header's folder, or None if it is in the header's file."""
    start: int
    size: int


@dataclass(frozen=True)
class RadHeader:
    count: int
    """All nodes, merged ones too."""
    degree: int
    has_tree: bool
    chunk_rows: int
    chunks: tuple[ChunkPlace, ...]
    codes: int
    """The length of the palette of harmonics in chunk 0, or 0."""
    comments: tuple[str, ...]
    size: int

    @property
    def coeffs(self) -> int:
        return COEFFS_BY_DEGREE[self.degree]

    @property
    def files(self) -> list[str]:
        return [chunk.file for chunk in self.chunks if chunk.file]

    def rows_of(self, chunk: int) -> range:
        return range(chunk * self.chunk_rows, min((chunk + 1) * self.chunk_rows, self.count))


class StoredColumn(NamedTuple):
    """A column's bytes, and how to read them."""

    name: str
    encoding: str
    data: bytes
    low: float | None = None
    high: float | None = None


@contextmanager
def _checked() -> Iterator[None]:
    try:
        yield
    except MALFORMED as error:
        raise explained(error) from None


def _framed(read: Read, size: int, magic: bytes, most: int) -> tuple[dict[str, Any], int]:
    """Return the JSON at the start of a file or a chunk, and where its padding ends."""
    start = read(0, min(size, _FIRST_READ))
    if magic == RAD_MAGIC and start.startswith(RAD_CHUNK_MAGIC):
        raise DamagedError("is one chunk of a split .rad. Give the .rad itself")
    if not start.startswith(magic):
        raise DamagedError(describe_unknown(start, f"does not begin with {magic.decode()}"))
    (length,) = struct.unpack_from("<I", start, 4)
    require_bytes(8 + length, size)
    if length > most:
        raise DamagedError(f"has {length:,} bytes of JSON, past the limit of {most:,}")
    text = start[8 : 8 + length] if 8 + length <= len(start) else read(8, 8 + length)
    fields = parse_object(text)
    if fields["version"] != 1:
        raise DamagedError(f"is of version {fields['version']!r:.20}, and only 1 is known")
    return fields, 8 + round_up(length, 8)


def read_header(read: Read, size: int) -> RadHeader:
    """Parse the start of a file of this size. It may end before its chunks do."""
    with _checked():
        fields, end = _framed(read, size, RAD_MAGIC, _MOST_HEADER)
        if fields["type"] != "gsplat":
            raise DamagedError(f"holds {fields['type']!r:.40}, and not Gaussian splats")
        count = natural(fields["count"], "its count")
        degree = _at_most(fields.get("maxSh") or 0, MOST_DEGREE, "the degree of harmonics")
        rows = _at_most(fields.get("chunkSize") or count, CHUNK_ROWS, "the nodes in a chunk") or 1
        if (listed := len(fields["chunks"])) != ceil_div(count, rows):
            raise DamagedError(f"lists {listed:,} chunks of {rows:,} for {count:,} nodes")
        chunks = tuple(_place(entry, end) for entry in fields["chunks"])
        codes = _at_most(fields.get("shCodeCount") or 0, _MOST_CODES, "the length of its palette")
        comments = tuple(str(fields.get("comment") or "").splitlines())
        has_tree = bool(fields.get("lodTree"))
        return RadHeader(count, degree, has_tree, rows, chunks, codes, comments, end)


def _at_most(value: Any, most: int, what: str) -> int:
    if (number := natural(value, what)) > most:
        raise DamagedError(f"has {number!s:.40} as {what}, past the limit of {most:,}")
    return number


def _place(entry: dict[str, Any], first: int) -> ChunkPlace:
    size = _at_most(entry["bytes"], _MOST_CHUNK, "the size of a chunk")
    if not entry.get("filename"):
        return ChunkPlace(None, first + natural(entry["offset"], "an offset"), size)
    # A download must not name any file outside its own folder.
    name = unquote(entry["filename"])
    parts = [part for part in name.replace("\\", "/").split("/") if part != "."]
    if UNPRINTABLE.search(name) or not (parts and all(parts)) or ".." in parts or ":" in name[:2]:
        raise DamagedError(f"names the chunk {name!r:.60}, which is no file in its folder")
    return ChunkPlace("/".join(parts), 0, size)


class Chunk:
    """One chunk, of which only the columns that are asked for are read."""

    def __init__(self, read: Read, size: int, rows: range) -> None:
        self._read, self.count = read, len(rows)
        with _checked():
            fields, end = _framed(read, size, RAD_CHUNK_MAGIC, _MOST_CHUNK_JSON)
            if (fields["base"], fields["count"]) != (rows.start, len(rows)):
                raise DamagedError(
                    f"holds {fields['count']!r:.20} nodes from {fields['base']!r:.20}, where the "
                    f"header has {len(rows):,} from {rows.start:,}"
                )
            self._payload = end + 8
            self._columns = {each["property"]: each for each in fields["properties"]}
            for each in self._columns.values():
                stop = natural(each["offset"], "an offset") + natural(each["bytes"], "a length")
                require_bytes(self._payload + stop, size)

    def column(self, name: str, most: int) -> StoredColumn:
        """Read a column, which may unpack to `most` bytes."""
        if name not in self._columns:
            raise DamagedError(f"has no column {name}")
        with _checked():
            fields = self._columns[name]
            start = self._payload + int(fields["offset"])
            data = self._read(start, start + int(fields["bytes"]))
            if (compression := fields.get("compression")) not in (None, "gz"):
                raise DamagedError(f"has {name} in the unknown compression {compression!r:.20}")
            if compression:
                try:
                    data = zlib.decompressobj(-zlib.MAX_WBITS).decompress(data, most + 1)
                except zlib.error as error:
                    raise DamagedError(f"has damaged data in {name} ({error})") from None
            low, high = (at if at is None else float(at) for at in map(fields.get, ("min", "max")))
            return StoredColumn(name, str(fields["encoding"]), data, low, high)


def chunk_bytes(base: int, count: int, degree: int, columns: Sequence[StoredColumn]) -> bytes:
    listed, payload = [], bytearray()
    for name, encoding, data, low, high in columns:
        packed = _deflated(data, count)
        fields = {"offset": len(payload), "bytes": len(packed), "property": name}
        fields |= {"encoding": encoding, "compression": "gz"}
        listed.append(fields if high is None else fields | {"min": low, "max": high})
        payload += _padded(packed)
    fields = {"version": 1, "base": base, "count": count, "payloadBytes": len(payload)}
    fields |= {"maxSh": degree, "lodTree": True, "splatEncoding": _RANGES, "properties": listed}
    return _frame(RAD_CHUNK_MAGIC, fields) + struct.pack("<Q", len(payload)) + payload


def _deflated(data: bytes, count: int) -> bytes:
    """Each plane gets its own codes, and only runs are looked for: splats hardly repeat."""
    packer = zlib.compressobj(1, zlib.DEFLATED, -zlib.MAX_WBITS, 9, zlib.Z_RLE)
    pieces, step = [], max(count, _FIRST_READ)
    for start in range(0, len(data), step):
        pieces += [packer.compress(data[start : start + step]), packer.flush(zlib.Z_BLOCK)]
    return b"".join([*pieces, packer.flush()])


def header_bytes(
    count: int, degree: int, sizes: Sequence[int], files: Sequence[str], comments: Sequence[str]
) -> bytes:
    """Return the header of chunks of these sizes: in `files`, or with none right after it."""
    chunks: list[dict[str, Any]] = [
        {"offset": 0 if files else end - size, "bytes": size}
        for size, end in zip(sizes, accumulate(sizes), strict=True)
    ]
    for chunk, file in zip(chunks, files, strict=False):
        chunk["filename"] = _NOT_IN_URLS.sub(lambda found: quote(found[0]), file)
    fields = {"version": 1, "type": "gsplat", "count": count, "maxSh": degree, "lodTree": True}
    fields |= {"chunkSize": CHUNK_ROWS, "allChunkBytes": sum(sizes), "splatEncoding": _RANGES}
    fields |= {"comment": "\n".join(comments)} if comments else {}
    return _frame(RAD_MAGIC, fields | {"chunks": chunks})


def _frame(magic: bytes, fields: dict[str, Any]) -> bytes:
    text = json.dumps(fields, separators=(",", ":"), allow_nan=False).encode()
    return magic + struct.pack("<I", len(text)) + _padded(text)


def _padded(data: bytes) -> bytes:
    return data + bytes(-len(data) % 8)
