"""The size of a PNG, JPEG, WebP or KTX2 image, from its header. No pixel is decoded."""

import struct
import zlib
from collections.abc import Callable
from typing import NamedTuple

from splatflow.formats.damage import DamagedError, describe_unknown, require_bytes

Read = Callable[[int, int], bytes]
"""Returns the bytes at an offset, up to a length."""

_PNG, _JPEG, _KTX2 = b"\x89PNG\r\n\x1a\n", b"\xff\xd8\xff", b"\xabKTX 20\xbb\r\n\x1a\n"
_OTHER_FORMATS = {
    "AVIF": (4, b"ftypavi"), "GIF": (0, b"GIF8"), "BMP": (0, b"BM"), "DDS": (0, b"DDS "),
    "KTX 1": (0, b"\xabKTX 11"), "Basis": (0, b"sB"), "Crunch": (0, b"Hx"), "TIFF": (0, b"II*\0"),
}  # fmt: skip
_JPEG_FRAMES = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_MOST_JPEG_SEGMENTS = 10_000
_SEARCHED_AT_ONCE = 2**16
_LONGEST_SIDE = 2**20


class OtherImageError(DamagedError):
    """An image that may be sound, in a format whose header is not read."""


class ImageHeader(NamedTuple):
    width: int
    height: int
    texture_bytes: int | None = None
    """What it takes on a GPU with all its levels, if it is not unpacked to RGBA there."""

    def gpu_bytes(self, mipmapped: bool) -> int:
        rgba = 4 * self.width * self.height
        return self.texture_bytes or rgba + rgba // 3 * mipmapped


def image_header(read: Read, size: int) -> ImageHeader:
    """Raise `DamagedError` if the header is broken, or if the file lacks its end."""
    start = read(0, 48)
    try:
        if start.startswith(_PNG):
            header = _png(start, read, size)
        elif start.startswith(_JPEG):
            header = _jpeg(read, size)
        elif start.startswith(b"RIFF") and start[8:12] == b"WEBP":
            header = _webp(start, size)
        elif start.startswith(_KTX2):
            header = _ktx2(start, read, size)
        else:
            for name, (offset, magic) in _OTHER_FORMATS.items():
                if start.startswith(magic, offset):
                    raise OtherImageError(f"is in the {name} format")
            raise DamagedError(describe_unknown(read(0, 1024), "is not PNG, JPEG, WebP or KTX2"))
    except struct.error:
        raise DamagedError("is cut short inside its header") from None
    if not 0 < min(header[:2]) <= max(header[:2]) <= _LONGEST_SIDE:
        raise DamagedError(f"has a size of {header.width:,} × {header.height:,} in its header")
    return header


def _png(start: bytes, read: Read, size: int) -> ImageHeader:
    kind, width, height, checksum = struct.unpack_from(">4sII5xI", start, 12)
    if kind != b"IHDR" or checksum != zlib.crc32(start[12:29]):
        raise DamagedError("has a damaged PNG header")
    _require_end(b"IEND\xaeB`\x82", read, 33, size)
    return ImageHeader(width, height)


def _jpeg(read: Read, size: int) -> ImageHeader:
    offset = 2
    for _ in range(_MOST_JPEG_SEGMENTS):
        segment = read(offset, 9)
        mark, kind, length = struct.unpack_from(">BBH", segment)
        if mark != 0xFF or kind == 0xDA:
            break
        if kind in _JPEG_FRAMES:
            height, width = struct.unpack_from(">HH", segment, 5)
            _require_end(b"\xff\xd9", read, offset, size)
            return ImageHeader(width, height)
        offset += 1 if kind == 0xFF else 2 + length
    raise DamagedError("has a damaged JPEG header")


def webp_size(start: bytes) -> tuple[int, int]:
    """Return the width and height from the first 30 bytes, or zeros. Pillow wants the file."""
    if start[12:16] == b"VP8X":
        bits = int.from_bytes(start[24:30], "little")
        return (bits & 0xFFFFFF) + 1, (bits >> 24) + 1
    if start[12:16] == b"VP8L" and start[20:21] == b"\x2f":
        bits = int.from_bytes(start[21:25], "little")
        return (bits & 0x3FFF) + 1, (bits >> 14 & 0x3FFF) + 1
    if start[12:16] == b"VP8 " and start[23:26] == b"\x9d\x01\x2a":
        bits = int.from_bytes(start[26:30], "little")
        return bits & 0x3FFF, bits >> 16 & 0x3FFF
    return 0, 0


def _webp(start: bytes, size: int) -> ImageHeader:
    require_bytes(struct.unpack_from("<I", start, 4)[0] + 8, size)
    if size < (25 if start[12:16] == b"VP8L" else 30) or not any(sides := webp_size(start)):
        raise DamagedError("has a damaged WebP header")
    return ImageHeader(*sides)


def _ktx2(start: bytes, read: Read, size: int) -> ImageHeader:
    vulkan_format, width, height, count = struct.unpack_from("<I4xII12xI", start, 12)
    height, count = max(height, 1), max(count, 1)
    if count > max(width, height).bit_length():
        raise DamagedError(f"has {count:,} levels in its KTX2 header, more than its size allows")
    index = struct.unpack(f"<{3 * count}Q", read(80, 24 * count))
    require_bytes(max(map(sum, zip(index[::3], index[1::3], strict=True))), size)
    # Basis Universal has no format of its own. It becomes BC7, ASTC or ETC2: 16 bytes per 4 × 4.
    blocks = sum(
        -(-max(width >> level, 1) // 4) * -(-max(height >> level, 1) // 4) for level in range(count)
    )
    # No format takes more than 32 bytes per pixel, whatever a damaged index says.
    stated = min(sum(index[2::3]), 512 * blocks)
    return ImageHeader(width, height, stated if vulkan_format else 16 * blocks)


def _require_end(mark: bytes, read: Read, start: int, size: int) -> None:
    """Search backwards, since cameras and editors may append data of their own."""
    if mark in read(max(start, size - 16), 16):
        return
    for stop in range(size, start, -_SEARCHED_AT_ONCE):
        first = max(start, stop - _SEARCHED_AT_ONCE)
        if mark in read(first, stop - first + len(mark)):
            return
    raise DamagedError(f"is cut short: it breaks off after {size:,} bytes")
