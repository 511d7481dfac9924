"""Terrarium tiles: a height in metres is 256 × red + green + blue / 256 − 32768."""

import io

import numpy as np
from PIL import Image

from splatflow.core.arrays import Array

FINEST_STEP, HIGHEST = 1 / 256, 32767


def encode(heights: Array, step: float) -> bytes:
    """Return a PNG of heights, rounded to a power of two that is `FINEST_STEP` or more."""
    codes = np.rint(heights / step).astype(np.int32) * round(step / FINEST_STEP) + 2**23
    size, file = heights.shape[::-1], io.BytesIO()
    image = Image.frombytes("RGB", size, codes.astype("<u4").tobytes(), "raw", "BGRX")
    image.save(file, "PNG", compress_level=3)
    return file.getvalue()
