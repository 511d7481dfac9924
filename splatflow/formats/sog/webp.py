"""Lossless WebP images as tables of pixels."""

import io
import struct
from contextlib import suppress

import numpy as np

from splatflow.core.errors import SplatflowError
from splatflow.formats.image_headers import webp_size
from splatflow.formats.sniff import describe_impostor
from splatflow.formats.splat_values import Array

MAX_SIDE = 16383
DECODE_BYTES_PER_PIXEL = 28
"""The file, libwebp's work area and two canvases, and Pillow's two copies. `vp8l` takes less."""
HEADER_BYTES = 30
# A smaller image would not repay a first run for compiling the decoder.
_LEAST_FOR_KERNELS = 1 << 16


def decode_webp(data: bytes, name: str, *, max_pixels: int) -> Array:
    """Return (height, width, 4) RGBA bytes, refusing a larger image before it is unpacked."""
    width, height = webp_size(data[:HEADER_BYTES])
    if _LEAST_FOR_KERNELS <= width * height <= max_pixels and (chunk := _lossless_chunk(data)):
        from splatflow.formats.sog.vp8l import decode_vp8l
        from splatflow.formats.sog.vp8l_entropy import UnreadableError

        with suppress(UnreadableError):  # libwebp has the last word on what is damaged.
            return decode_vp8l(chunk).view(np.uint8).reshape(height, width, 4)
    return _decode_any(data, name, max_pixels)


def _lossless_chunk(data: bytes) -> memoryview | None:
    """Return the stream of a whole file that holds a lossless image and nothing else."""
    riff, whole, kind, size = struct.unpack_from("<4sI8sI", data)
    is_plain = (riff, kind) == (b"RIFF", b"WEBPVP8L") and whole == 12 + size + size % 2
    return memoryview(data)[20 : 20 + size] if is_plain and 8 + whole <= len(data) else None


def _decode_any(data: bytes, name: str, max_pixels: int) -> Array:
    from PIL import Image, WebPImagePlugin

    try:
        # Not Image.open, whose own limit on pixels is a setting of the whole process.
        with WebPImagePlugin.WebPImageFile(io.BytesIO(data)) as image:
            width, height = image.size
            if width * height <= max_pixels:
                rgba = image if image.mode == "RGBA" else image.convert("RGBA")
                return np.frombuffer(rgba.tobytes(), np.uint8).reshape(height, width, 4)
    except (OSError, SyntaxError, EOFError, ValueError, Image.DecompressionBombError):
        if impostor := describe_impostor(data):
            raise SplatflowError(f"{name} {impostor}.") from None
        raise SplatflowError(
            f"{name} is cut short, damaged or not a WebP image ({len(data):,} bytes). "
            "Export or copy it again."
        ) from None
    raise SplatflowError(
        f"{name} unpacks to {width:,} × {height:,} pixels, past the limit of {max_pixels:,} for "
        "its count of splats and the memory budget. Export the scene again, or raise --memory."
    )


def encode_webp(pixels: Array) -> bytes:
    """Encode (height, width) RGBA words."""
    from PIL import Image

    height, width = pixels.shape
    image = Image.frombuffer("RGBA", (width, height), pixels, "raw", "RGBA", 0, 1)
    out = io.BytesIO()
    # Without `exact`, libwebp discards the colour under an alpha of zero. Its default effort
    # takes five times as long as this, to save 1%.
    image.save(out, "WEBP", lossless=True, exact=True, method=1, quality=15)
    return out.getvalue()
