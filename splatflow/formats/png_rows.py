"""Decode a grey PNG some rows at a time, from a cursor that can be kept and used again."""

import struct
import zlib
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from splatflow.core.arrays import Array
from splatflow.core.jit import kernel
from splatflow.formats.damage import DamagedError

HEADER_BYTES = 33
_STEP = 2**16
_MOST_LEADING_CHUNKS = 10_000
_MOST_DEFLATION = 1032


def read_header(start: bytes) -> tuple[tuple[int, int], int]:
    """Return the rows and columns, and the bits."""
    kind, check = start[12:16], start[29:HEADER_BYTES]
    if kind != b"IHDR" or check != zlib.crc32(start[12:29]).to_bytes(4):
        raise DamagedError("has a damaged header. Export or copy it again")
    width, height, bits, colours, _, _, interlaced = struct.unpack_from(">IIBBBBB", start, 16)
    if colours or interlaced or bits not in (8, 16) or not width * height:
        what = "has colours or alpha" if colours else "is interlaced" if interlaced else ""
        raise DamagedError(
            f"{what or f'has {width}x{height} pixels of {bits} bits'}. Save a heightmap as plain "
            "16-bit grey, without interlacing"
        )
    return (height, width), bits


def transparent_value(file: IO[bytes]) -> int | None:
    """Return the grey that a tRNS chunk makes transparent, which GDAL takes for no-data."""
    file.seek(HEADER_BYTES)
    for _ in range(_MOST_LEADING_CHUNKS):
        length, kind = struct.unpack(">I4s", _exactly(file, 8))
        if kind == b"tRNS" and length == 2:
            return int.from_bytes(_exactly(file, 2))
        if kind == b"IDAT":
            return None
        file.seek(length + 4, 1)
    raise DamagedError(f"has over {_MOST_LEADING_CHUNKS:,} chunks before its pixels")


def check_length(size: int, shape: tuple[int, int], bits: int) -> None:
    if shape[0] * shape[1] * bits // 8 > size * _MOST_DEFLATION:
        raise DamagedError(
            f"is cut short: its {size:,} bytes cannot hold the {shape[1]:,}x{shape[0]:,} pixels "
            "that its header promises. Export or copy it again"
        )


class Cursor(NamedTuple):
    offset: int
    """In the file."""
    left: int
    """Of the chunk's data. At 0, the next chunk starts at `offset`."""
    check: int
    inflater: Any
    above: NDArray[np.uint8]

    @classmethod
    def first(cls, width: int, bits: int) -> "Cursor":
        return cls(HEADER_BYTES, 0, 0, zlib.decompressobj(), np.zeros(1 + width * bits // 8, "u1"))


def read_rows(file: IO[bytes], cursor: Cursor, count: int, bits: int) -> tuple[Array, Cursor]:
    offset, left, check, inflater, above = cursor
    rows = np.empty((1 + count, above.size), np.uint8)
    rows[0], inflater, filled, flat = above, inflater.copy(), above.size, rows.reshape(-1)
    file.seek(offset)
    data = inflater.unconsumed_tail
    while True:
        try:
            piece = inflater.decompress(data, flat.size - filled)
        except zlib.error as error:
            raise DamagedError(f"has damaged pixels ({error})") from None
        flat[filled : filled + len(piece)] = np.frombuffer(piece, np.uint8)
        if (filled := filled + len(piece)) == flat.size:
            break
        while not left:
            length, kind = struct.unpack(">I4s", _exactly(file, 8))
            if kind == b"IDAT" and length:
                left, check = length, zlib.crc32(kind)
            else:
                file.seek(length + 4, 1)
        data = _exactly(file, min(left, _STEP))
        left, check = left - len(data), zlib.crc32(data, check)
        if not left and _exactly(file, 4) != check.to_bytes(4):
            raise DamagedError("has damaged pixels (a checksum is wrong)")
    if rows[1:, 0].max() > 4:
        raise DamagedError("has damaged pixels (a row has no known filter)")
    _unfilter(rows, bits // 8)
    values = np.ascontiguousarray(rows[1:, 1:]).view(f">u{bits // 8}")
    return values, Cursor(file.tell(), left, check, inflater, rows[-1].copy())


def _exactly(file: IO[bytes], size: int) -> bytes:
    if len(data := file.read(size)) < size:
        raise DamagedError("is cut short: its pixels end before its last row")
    return data


@kernel
def _unfilter(rows: NDArray[np.uint8], pixel: int) -> None:
    """The first row is the decoded one above, and the first column names each row's filter."""
    for i in range(1, rows.shape[0]):
        line, above, kind = rows[i], rows[i - 1], rows[i, 0]
        if kind == 2:
            for j in range(1, line.size):
                line[j] += above[j]
        elif kind:
            for j in range(1, line.size):
                a: Any = np.int64(line[j - pixel]) if j > pixel else 0
                b = np.int64(above[j])
                c: Any = np.int64(above[j - pixel]) if j > pixel else 0
                guess = a if kind == 1 else (a + b) >> 1
                if kind == 4:
                    to_a, to_b, to_c = abs(b - c), abs(a - c), abs(a + b - 2 * c)
                    guess = a if to_a <= min(to_b, to_c) else b if to_b <= to_c else c
                line[j] = (line[j] + guess) & 255
