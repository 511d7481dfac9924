"""Lossless WebP images as tables of pixels."""

import io

import numpy as np
from PIL import Image, WebPImagePlugin

from splatflow.core.errors import SplatflowError
from splatflow.formats.sniff import describe_impostor
from splatflow.formats.splat_values import Array

MAX_SIDE = 16383
DECODE_BYTES_PER_PIXEL = 28
"""The file, libwebp's work area and two canvases, and Pillow's two copies."""
HEADER_BYTES = 30


def decode_webp(data: bytes, name: str, *, max_pixels: int) -> Array:
    """Return (height, width, 4) RGBA bytes, refusing a larger image before it is unpacked."""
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
    height, width = pixels.shape
    image = Image.frombuffer("RGBA", (width, height), pixels, "raw", "RGBA", 0, 1)
    out = io.BytesIO()
    # Without `exact`, libwebp discards the colour under an alpha of zero. Its default effort
    # takes five times as long as this, to save 1%.
    image.save(out, "WEBP", lossless=True, exact=True, method=1, quality=15)
    return out.getvalue()
