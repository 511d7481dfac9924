"""A PNG of 16-bit or 8-bit values, compressed in bands of rows that can be made apart and joined.

Each band is an IDAT chunk of deflate blocks that ends on a byte and refers to nothing before it.
The file is `head`, the bands in order, then `tail`.
"""

import struct
import zlib
from collections.abc import Iterable

import numpy as np

from splatflow.core.arrays import Array

SIGNATURE = b"\x89PNG\r\n\x1a\n"
_ZLIB_HEADER = b"\x78\x01"
_LAST_BLOCK = b"\x03\x00"
_ADLER_MODULUS = 65521
_SUB, _UP = 1, 2
_COLOUR_TYPES = {1: 0, 3: 2}


def head(width: int, height: int, bits: int = 16, bands: int = 1) -> bytes:
    description = struct.pack(">IIBBBBB", width, height, bits, _COLOUR_TYPES[bands], 0, 0, 0)
    return SIGNATURE + _chunk(b"IHDR", description) + _chunk(b"IDAT", _ZLIB_HEADER)


def band(values: Array) -> tuple[bytes, tuple[int, int]]:
    """Return the chunk for these rows, and the (checksum, length) that `tail` needs of it."""
    big_endian = np.ascontiguousarray(values, values.dtype.newbyteorder(">"))
    plain, pixel = big_endian.reshape(len(values), -1).view(np.uint8), values[0, :1].nbytes
    rows = np.empty((plain.shape[0], 1 + plain.shape[1]), np.uint8)
    # The first row is told from its own left neighbours, since the row above is another band's.
    rows[0, 0], rows[1:, 0] = _SUB, _UP
    rows[0, 1 : 1 + pixel] = plain[0, :pixel]
    np.subtract(plain[0, pixel:], plain[0, :-pixel], out=rows[0, 1 + pixel :])
    np.subtract(plain[1:], plain[:-1], out=rows[1:, 1:])
    # Differences of heights hold runs but few longer repeats, so searching for those only costs.
    packer = zlib.compressobj(1, wbits=-15, memLevel=9, strategy=zlib.Z_RLE)
    packed = packer.compress(rows.data) + packer.flush(zlib.Z_SYNC_FLUSH)
    return _chunk(b"IDAT", packed), (zlib.adler32(rows.data), rows.size)


def tail(bands: Iterable[tuple[int, int]]) -> bytes:
    low, high = 1, 0
    for checksum, length in bands:
        high = (high + (checksum >> 16) + length * (low - 1)) % _ADLER_MODULUS
        low = (low + (checksum & 0xFFFF) - 1) % _ADLER_MODULUS
    return _chunk(b"IDAT", _LAST_BLOCK + struct.pack(">HH", high, low)) + _chunk(b"IEND", b"")


def _chunk(kind: bytes, body: bytes) -> bytes:
    check = zlib.crc32(body, zlib.crc32(kind))
    return b"".join([struct.pack(">I", len(body)), kind, body, struct.pack(">I", check)])
