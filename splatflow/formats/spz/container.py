"""SPZ's header and compression: one gzip stream up to version 3, then a zstd stream an attribute.

Both directions work in pieces of a fixed size, so memory does not grow with the file.
"""

import gzip
import io
import struct
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import IO, Any, NamedTuple

import zstandard

from splatflow.core.errors import SplatflowError
from splatflow.core.sizes import most_unpacked
from splatflow.formats.damage import cut_short
from splatflow.formats.sniff import GZIP_MAGIC, SPZ_MAGIC
from splatflow.formats.splat_values import COEFFS_BY_DEGREE
from splatflow.formats.spz.attributes import row_widths
from splatflow.formats.spz.deflate import deflated, deflated_quickly
from splatflow.formats.spz.extensions import Extensions, parse_extensions

MAX_COUNT = 2**31 - 1
"""The field is unsigned, but Niantic's library keeps it in an int32."""
USUAL_WINDOW = 1 << 23
PACK_BYTES = 48_000_000
"""The most that compressing one stream holds."""

_Stream = IO[bytes] | gzip.GzipFile | zstandard.ZstdDecompressionReader
_HEADER = struct.Struct("<4sIIBBBB")
_TABLE_OFFSET = struct.Struct("<I12x")
_TABLE_ROW = struct.Struct("<QQ")
_ANTIALIASED, _EXTENDED = 1, 2
_MAX_WINDOW = 1 << 27
_MAX_EXTENSION_BYTES = 4_000_000


@dataclass(frozen=True)
class SpzHeader:
    version: int
    count: int
    coeffs: int
    fractional_bits: int
    antialiased: bool = False
    extensions: bytes = b""
    zipped: bool = False
    streams: tuple[tuple[int, int], ...] = ()
    """The offset and size of each zstd stream."""
    window: int = 0
    """The bytes that zstd keeps while it unpacks one."""

    @property
    def widths(self) -> list[int]:
        return row_widths(self.version, self.coeffs)

    @property
    def raw_bytes(self) -> int:
        return self.count * sum(self.widths)


class ZstdEffort(NamedTuple):
    level: int
    tuning: dict[str, int]
    block_bytes: int = 0
    """Where not 0, each so many bytes get their own Huffman code."""


def zstd_efforts(header: SpzHeader, is_coarse: bool) -> list[ZstdEffort]:
    """Return how to compress each table. Real scans are about as small as at Niantic's level 12."""
    # Plain tables have few repeats, so short blocks gain as much as a deep search does.
    positions = ZstdEffort(1, {"min_match": 5, "window_log": 18, "hash_log": 16}, 1 << 14)
    alphas = ZstdEffort(1, {"min_match": 7, "window_log": 18, "hash_log": 8}, 1 << 14)
    others = ZstdEffort(1, {"min_match": 4, "window_log": 18, "hash_log": 14}, 1 << 14)
    efforts = [ZstdEffort(7, {})] * 5 if is_coarse else [positions, alphas, *[others] * 3]
    harmonics = ZstdEffort(9, {"min_match": 6, "window_log": 23, "hash_log": 22})
    return efforts + [harmonics] * (header.coeffs > 0)


class Deflated(NamedTuple):
    """What the gzip trailer needs to know of a piece."""

    raw_bytes: int
    checksum: int


def read_header(file: IO[bytes], name: str) -> SpzHeader:
    """Parse the start of a seekable file, and check it against the file's size."""
    size = file.seek(0, io.SEEK_END)
    file.seek(0)
    head = file.read(_HEADER.size + _TABLE_OFFSET.size)
    zipped = head.startswith(GZIP_MAGIC)
    if zipped:
        file.seek(0)
        with _explained(name):
            head = gzip.GzipFile(fileobj=file).read(_HEADER.size)
    if not head.startswith(SPZ_MAGIC):
        cause = "is a gzip archive of something other than" if zipped else "is not"
        raise SplatflowError(f"{name} {cause} SPZ. Unpack it, or export the scene again.")
    if len(head) < _HEADER.size + _TABLE_OFFSET.size * (head[4:5] == b"\x04" and not zipped):
        raise cut_short(name, "it ends inside its header")
    _, version, count, degree, bits, flags, streams = _HEADER.unpack_from(head)
    if version not in (2, 3, 4):
        raise SplatflowError(
            f"{name} is SPZ version {version}, and only versions 2 to 4 can be read. "
            "Export the scene as one of those, or as PLY."
        )
    if zipped and version == 4:
        raise SplatflowError(f"{name} is gzipped, unlike SPZ version 4. Run gunzip on it.")
    if degree > 4 or bits > 30:
        raise cut_short(name, f"it claims harmonics of degree {degree} and {bits} fractional bits")
    coeffs = COEFFS_BY_DEGREE[degree]
    header = SpzHeader(version, count, coeffs, bits, bool(flags & _ANTIALIASED), zipped=zipped)
    if header.raw_bytes > (limit := most_unpacked(size)):
        raise SplatflowError(
            f"{name} would unpack to {header.raw_bytes:,} bytes ({count:,} splats), past the limit "
            f"of {limit:,} for a file of {size:,}. It may be cut short: export or copy it again."
        )
    if not count:
        return header
    start, length = _HEADER.size + header.raw_bytes, _MAX_EXTENSION_BYTES
    if version == 4:
        (offset,) = _TABLE_OFFSET.unpack_from(head, _HEADER.size)
        header = _with_streams(header, file, name, size, offset, streams)
        start, length = len(head), min(length, offset - len(head))
    if not flags & _EXTENDED:
        return header
    with _explained(name):
        stream = _plain(file, header)
        stream.seek(start)
        return replace(header, extensions=stream.read(length))


def extensions_of(header: SpzHeader, name: str) -> Extensions:
    try:
        return parse_extensions(header.extensions)
    except ValueError as error:
        raise cut_short(name, str(error)) from None


def unpack(file: IO[bytes], header: SpzHeader, name: str, rows: int) -> Iterator[bytes]:
    """Yield each table in turn, `rows` at a time. The last check comes after the last piece."""
    with _explained(name):
        if header.version < 4:
            stream = _plain(file, header)
            stream.read(_HEADER.size)
            for width in header.widths:
                yield from _table(stream, header.count * width, rows * width, name)
            _check_end(stream, header.raw_bytes, len(header.extensions), name)
        for (offset, size), width in zip(header.streams, header.widths, strict=False):
            unpacker = zstandard.ZstdDecompressor(max_window_size=header.window)
            section = _Section(file, offset, size)
            reader = unpacker.stream_reader(section, read_across_frames=True)  # type: ignore[arg-type]
            yield from _table(reader, header.count * width, rows * width, name)
            _check_end(reader, header.count * width, 0, name)


def header_bytes(header: SpzHeader, packed_sizes: Sequence[int] = ()) -> bytes:
    """Return what precedes the tables. Before version 4, the extensions follow those."""
    degree = COEFFS_BY_DEGREE.index(header.coeffs)
    flags = _ANTIALIASED * header.antialiased | _EXTENDED * bool(header.extensions)
    fields = header.version, header.count, degree, header.fractional_bits, flags
    head = _HEADER.pack(SPZ_MAGIC, *fields, len(packed_sizes))
    if header.version < 4:
        return head
    sizes = zip(packed_sizes, header.widths, strict=True)
    table = b"".join(_TABLE_ROW.pack(packed, header.count * width) for packed, width in sizes)
    offset = _TABLE_OFFSET.pack(_HEADER.size + _TABLE_OFFSET.size + len(header.extensions))
    return head + offset + header.extensions + table


def zstd_stream(pieces: Iterable[memoryview], size: int, effort: ZstdEffort) -> Iterator[bytes]:
    """Compress a table as one frame, since some readers stop after the first.

    The bytes do not depend on where the pieces end.
    """
    parameters = zstandard.ZstdCompressionParameters.from_level(
        effort.level, source_size=size, write_checksum=1, **effort.tuning
    )
    packer = zstandard.ZstdCompressor(compression_params=parameters).compressobj(size)
    step, done = effort.block_bytes or size + 1, 0
    for piece in pieces:
        packed = []
        while len(piece):
            some, piece = piece[: step - done % step], piece[step - done % step :]
            packed.append(packer.compress(some))
            done += len(some)
            if done % step == 0:
                packed.append(packer.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK))
        yield b"".join([*packed, packer.flush()] if done == size else packed)


def deflate_piece(raw: memoryview) -> tuple[bytes | memoryview, Deflated]:
    return deflated(raw), Deflated(len(raw), zlib.crc32(raw))


def gzipped(tables: Iterable[Any]) -> bytes:
    """Compress a small file whole. Each table gets its own codes, and only runs are looked for."""
    packed, size, checksum = [], 0, 0
    for table in tables:
        packed.append(deflated_quickly(raw := memoryview(table).cast("B")))
        size, checksum = size + len(raw), zlib.crc32(raw, checksum)
    head, tail = gzip_frame([Deflated(size, checksum)])
    return b"".join([head, *packed, tail])


def gzip_frame(pieces: Sequence[Deflated]) -> tuple[bytes, bytes]:
    """Return what goes before and after deflated pieces to make them one gzip member."""
    checksum = 0
    for piece in pieces:
        shifted = checksum and _crc_product(checksum, _crc_shift(piece.raw_bytes))
        checksum = shifted ^ piece.checksum
    size = sum(piece.raw_bytes for piece in pieces) % 2**32
    empty_last_block = b"\x03\x00"
    head = GZIP_MAGIC + struct.pack("<BBIBB", zlib.DEFLATED, 0, 0, 0, 255)
    return head, empty_last_block + struct.pack("<II", checksum, size)


@lru_cache(16)
def _crc_shift(size: int) -> int:
    """Return x^(8 size). Times that, a CRC-32 is its share in that of a message so much longer."""
    shift, power = 1 << 31, 1 << 23  # 1 and x^8, with the highest bit for x^0.
    while size:
        if size & 1:
            shift = _crc_product(shift, power)
        power, size = _crc_product(power, power), size >> 1
    return shift


def _crc_product(a: int, b: int) -> int:
    product = 0
    for bit in range(31, -1, -1):
        product ^= b * (a >> bit & 1)
        b = b >> 1 ^ 0xEDB88320 * (b & 1)
    return product


def _with_streams(
    header: SpzHeader, file: IO[bytes], name: str, size: int, offset: int, count: int
) -> SpzHeader:
    if count != len(header.widths):
        raise cut_short(name, f"it lists {count} streams, where {len(header.widths)} are needed")
    end = offset + count * _TABLE_ROW.size
    if offset < _HEADER.size + _TABLE_OFFSET.size or end > size:
        raise cut_short(name, f"its table of streams is at byte {offset:,} of {size:,}")
    file.seek(offset)
    rows = list(_TABLE_ROW.iter_unpack(file.read(end - offset)))
    if (promised := end + sum(packed for packed, _ in rows)) > size:
        raise SplatflowError(
            f"{name} is cut short: its header promises {header.count:,} splats in {promised:,} "
            f"bytes, but it holds {size:,}. Export or copy it again."
        )
    streams, window = [], USUAL_WINDOW
    for (packed, raw), width in zip(rows, header.widths, strict=True):
        if raw != header.count * width:
            raise cut_short(name, f"a stream holds {raw:,} bytes, not {header.count * width:,}")
        file.seek(end)
        with _explained(name):
            window = max(window, zstandard.get_frame_parameters(file.read(18)).window_size)
        streams.append((end, packed))
        end += packed
    if window > _MAX_WINDOW:
        raise cut_short(
            name, f"zstd would need {window:,} bytes, past the limit of {_MAX_WINDOW:,}"
        )
    return replace(header, streams=tuple(streams), window=window)


def _plain(file: IO[bytes], header: SpzHeader) -> IO[bytes] | gzip.GzipFile:
    file.seek(0)
    return gzip.GzipFile(fileobj=file) if header.zipped else file


def _table(stream: _Stream, size: int, step: int, name: str) -> Iterator[bytes]:
    for start in range(0, size, step):
        wanted = min(step, size - start)
        if len(piece := stream.read(wanted)) < wanted:
            raise cut_short(
                name, f"a table ends after {start + len(piece):,} of its {size:,} bytes"
            )
        yield piece


def _check_end(stream: _Stream, size: int, spare: int, name: str) -> None:
    # Reading on to the end also has the checksum verified.
    if len(stream.read(spare + 1)) > spare:
        raise cut_short(name, f"it unpacks past the limit of {size + spare:,} bytes in its header")


class _Section:
    def __init__(self, file: IO[bytes], offset: int, size: int) -> None:
        self.file, self.left = file, size
        file.seek(offset)

    def read(self, size: int) -> bytes:
        data = self.file.read(min(size, self.left))
        self.left -= len(data)
        return data


@contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except EOFError:
        raise cut_short(name, "its gzip stream ends early") from None
    except (gzip.BadGzipFile, zlib.error, zstandard.ZstdError) as error:
        raise cut_short(name, str(error)) from None
