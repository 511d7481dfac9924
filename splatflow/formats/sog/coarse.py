"""Coarser values in an ordinary SOG: each band of an image uses only every so many codes.

A band has Huffman codes of its own, so the codes that it skips cost nothing.
"""

import numpy as np

from splatflow.formats.rounding.bands import Bands, rounded
from splatflow.formats.rounding.ellipsoids import FLAT_LOG_SCALE
from splatflow.formats.sog.codebook import ENTRIES
from splatflow.formats.splat_values import Array

# A codebook is even but for this many entries at each end, which serve this share of the values.
_TAIL_ENTRIES, _TAIL = 16, 0.0005
_WIDEST = 12
"""Values past this are in a tail however many they are, or they would coarsen all others."""
_MIDDLE = ENTRIES // 2
_SAMPLED = 1 << 16
# Below this share of the small splats' width, a pixel's blur hides how thin an axis is.
_THIN, _SMALL = 0.5, 0.1


def coarse_codebook(values: Array, steps: Array, bands: Bands) -> tuple[Array, Array, Array]:
    """Return 256 entries, the byte of each value in these rows, and the stride of each band."""
    flat = values.reshape(-1)
    ranked = np.sort(values[:: 1 + len(values) // _SAMPLED], axis=None).astype(np.float64)
    shares = _TAIL * (np.arange(1, _TAIL_ENTRIES + 1) / _TAIL_ENTRIES) ** 2
    tail = (shares * len(ranked)).astype(int)
    low, high = ranked[tail], ranked[-1 - tail][::-1]
    first, last = np.clip([low[-1], high[0]], -_WIDEST, _WIDEST)
    even = np.linspace(first, max(last, first + 1e-3), ENTRIES - 2 * _TAIL_ENTRIES)
    book = np.concatenate([[flat.min()], low[:-1], even, high[1:], [flat.max()]])
    book, unit = np.maximum.accumulate(book), even[1] - even[0]
    strides = bands.strides(steps / unit)
    stride = bands.spread(strides)[:, None]
    place = (values.clip(even[0], even[-1]) - np.float32(book[_MIDDLE])) / np.float32(unit)
    codes = rounded(place, stride, _TAIL_ENTRIES - _MIDDLE, _MIDDLE - _TAIL_ENTRIES - 1)
    codes = (codes + _MIDDLE).astype(np.uint8)
    far = np.nonzero(abs(values - book.astype(np.float32)[codes]) > stride * np.float32(unit))
    codes[far] = np.searchsorted((book[1:] + book[:-1]) / 2, values[far])
    return book, codes, strides


def coarse_scales(log_scale: Array, steps: Array, bands: Bands) -> tuple[Array, Array, Array]:
    """The same for log scales, with wider steps for thin axes. A flat third axis stays flat."""
    widths = np.sort(log_scale[:: 1 + len(log_scale) // _SAMPLED], axis=1)[:, 1]
    thin = np.float32(np.quantile(widths, _SMALL) + np.log(_THIN))
    blurred = np.logaddexp(0, 2 * (log_scale - thin), dtype=np.float64).astype(np.float32) / 2
    book, codes, strides = coarse_codebook(blurred, steps, bands)
    # A width of zero would hide the splat from an anti-aliased viewer.
    least = np.maximum(book, (book[_MIDDLE + 1] - book[_MIDDLE]) / 4)
    book = thin + least + np.log(-np.expm1(-2 * least)) / 2
    if (is_flat := log_scale[:, 2] <= FLAT_LOG_SCALE).any():
        book[:2] = FLAT_LOG_SCALE, book[0]
        codes = np.maximum(codes, 1)
        codes[is_flat, 2] = 0
    return book, codes, strides
