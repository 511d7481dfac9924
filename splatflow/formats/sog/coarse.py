"""Coarser values in an ordinary SOG: each band of an image uses only every so many codes.

A band has Huffman codes of its own, so the codes that it skips cost nothing.
"""

import operator
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from splatflow.formats import splat_values
from splatflow.formats.rounding import ellipsoids
from splatflow.formats.rounding.bands import POWERS, Bands, rounded
from splatflow.formats.rounding.ellipsoids import FLAT_LOG_SCALE
from splatflow.formats.sog import rotation
from splatflow.formats.sog.codebook import ENTRIES
from splatflow.formats.sog.decode import V3_FULL_OPACITY
from splatflow.formats.sog.palette import Map
from splatflow.formats.sog.positions import OPAQUE, log_step, position_codes
from splatflow.formats.splat_values import Array, Block

# A codebook is even but for this many entries at each end, which serve this share of the values.
_TAIL_ENTRIES, _TAIL = 16, 0.0005
_WIDEST = 12
"""Values past this are in a tail however many they are, or they would coarsen all others."""
_MIDDLE = ENTRIES // 2
_SAMPLED = 1 << 16
# Below this share of the small splats' width, a pixel's blur hides how thin an axis is.
_THIN, _SMALL = 0.5, 0.1
_LARGEST = 1e37
"""Twice this log scale still fits float32."""
_SLICE_ROWS = 1 << 14
_LOW_BYTES, _HIGH_BYTES, _QUATS, _SCALES, _COLOURS = range(5)


@dataclass
class CoarseImages:
    """Fills in the pixels of position, rotation, scale and colour, each to its `steps`."""

    block: Block
    version: int
    steps: Block
    bands: Bands
    pixels: Array
    kinds: dict[int, Array] = field(default_factory=dict)
    """By image, a number for each band that is the same where the strides are."""

    def fill(self, bounds: Array, is_2dgs: bool, each: Map) -> tuple[Array, Array]:
        """Return the codebooks of scales and colours."""
        jobs = partial(self._means, bounds), partial(self._shapes, is_2dgs), self._colours
        _, scales, colours = each(operator.call, jobs)
        return scales, colours

    def _means(self, bounds: Array) -> None:
        position = self.block["position"]
        wanted = self.steps["position"] / ((1 + abs(position.T)) * log_step(bounds)[:, None])
        strides = np.array([self.bands.strides(at, POWERS) for at in wanted])
        self.kinds[_LOW_BYTES] = _kinds(*strides.clip(max=256))
        self.kinds[_HIGH_BYTES] = _kinds(*strides.clip(min=256))
        strides = np.array([self.bands.spread(at) for at in strides])
        for rows in self._slices():
            codes = rounded(position_codes(position[rows], bounds), strides[:, rows], 0, 65535)
            x, y, z = codes.astype(np.uint32)
            self.pixels[_LOW_BYTES, rows] = x & 255 | (y & 255) << 8 | (z & 255) << 16 | OPAQUE
            self.pixels[_HIGH_BYTES, rows] = x >> 8 | y & 0xFF00 | (z & 0xFF00) << 8 | OPAQUE

    def _shapes(self, is_2dgs: bool) -> Array:
        given, steps = self.block["rotation"], self.steps
        ways = ellipsoids.SAME_THIRD if is_2dgs else ellipsoids.ANY_WAY
        per_radian = (rotation.V3_STEPS if self.version == 3 else rotation.V2_STEPS) / 2
        self.kinds[_QUATS] = self.bands.strides(steps["rotation"] * per_radian)
        strides = self.bands.spread(self.kinds[_QUATS])
        log_scale = np.maximum(self.block["log_scale"], FLAT_LOG_SCALE, dtype=np.float32, order="C")
        for rows in self._slices():
            turned, log_scale[rows] = ellipsoids.least_turned(given[rows], log_scale[rows], ways)
            own = turned, log_scale[rows], self.version, strides[rows]
            self.pixels[_QUATS, rows] = rotation.encode_rotations(*own)
        book, codes, self.kinds[_SCALES] = coarse_scales(log_scale, steps["log_scale"], self.bands)
        fill_codes(self.pixels[_SCALES], codes)
        return book

    def _colours(self) -> Array:
        steps, bands, is_v3 = self.steps, self.bands, self.version == 3
        book, codes, strides = coarse_codebook(self.block["sh_dc"], steps["sh_dc"], bands)
        excess = np.minimum(splat_values.excess_in(self.block), splat_values.MOST_EXCESS * is_v3)
        opacity = splat_values.opacity_of(self.block["opacity_logit"]) + excess
        full = V3_FULL_OPACITY if is_v3 else 255
        alpha = splat_values.to_bytes((np.sqrt(opacity) if is_v3 else opacity) * full)
        per_unit = full * full / 2 / np.maximum(alpha, 1) if is_v3 else 255
        own = bands.strides(steps["opacity"] * per_unit)
        # Full opacity stays exact, and no splat vanishes.
        alpha = full + rounded(alpha - np.float32(full), bands.spread(own), 1 - full, 255 - full)
        self.kinds[_COLOURS] = _kinds(strides, own)
        fill_codes(self.pixels[_COLOURS], codes, alpha)
        return book

    def _slices(self) -> list[slice]:
        return [slice(at, at + _SLICE_ROWS) for at in range(0, self.bands.splats, _SLICE_ROWS)]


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
    blurred = 2 * (log_scale - thin).clip(-_LARGEST, _LARGEST)
    blurred = np.logaddexp(0, blurred, dtype=np.float64).astype(np.float32) / 2
    book, codes, strides = coarse_codebook(blurred, steps, bands)
    # A width of zero would hide the splat from an anti-aliased viewer.
    least = np.maximum(book, (book[_MIDDLE + 1] - book[_MIDDLE]) / 4)
    book = thin + least + np.log(-np.expm1(-2 * least)) / 2
    if (is_flat := log_scale[:, 2] <= FLAT_LOG_SCALE).any():
        book[:2] = FLAT_LOG_SCALE, book[0]
        codes = np.maximum(codes, 1)
        codes[is_flat, 2] = 0
    return book, codes, strides


def fill_codes(pixels: Array, codes: Array, alpha: Array | int = 255) -> None:
    # A word from the start of each row of three bytes is several times faster than three columns.
    pixels[:-1] = np.ndarray(len(codes) - 1, "<u4", np.ascontiguousarray(codes), strides=3)
    channels = pixels.view(np.uint8).reshape(-1, 4)
    channels[-1, :3], channels[:, 3] = codes[-1], alpha


def _kinds(*strides: Array) -> Array:
    kinds = np.unique(np.column_stack(strides), axis=0, return_inverse=True)[1]
    return kinds.reshape(-1) % 256
