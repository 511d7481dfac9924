"""Write SOG versions 2 and 3."""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np

from splatflow.core.errors import SplatflowError
from splatflow.core.sizes import ceil_div
from splatflow.core.version import __version__
from splatflow.formats import splat_values
from splatflow.formats.rounding import ellipsoids
from splatflow.formats.rounding.bands import POWERS, Bands, rounded
from splatflow.formats.rounding.ellipsoids import FLAT_LOG_SCALE
from splatflow.formats.sog import coarse, decode, rotation
from splatflow.formats.sog.codebook import fit_codebook
from splatflow.formats.sog.decode import MAX_COUNT, META_NAME, PALETTE_COLUMNS, from_log
from splatflow.formats.sog.json_fields import dump_json
from splatflow.formats.sog.noisy_webp import BAND_ROWS, encode_noisy_webp
from splatflow.formats.sog.ordering import reorder
from splatflow.formats.sog.palette import Map, fit_palette
from splatflow.formats.sog.webp import MAX_SIDE, encode_webp
from splatflow.formats.splat_values import EXCESS, Array, Block, opacity_of

MAX_COEFFS = {2: 15, 3: 24}
MAX_PALETTE = 65536
_MAX_HARMONIC = 1e15
"""Scores are sums of squares in float32."""
_SLICE_ROWS = 1 << 14
_FEW_PIXELS = 1 << 13
"""libwebp is soon done with so few, and may find more in them."""
_AREA_POWER = 0.25
"""Large splats cover more pixels, but far less than their area says: most are far away."""
_IMAGES = "means_l", "means_u", "quats", "scales", "sh0", "shN_labels"
_OPAQUE = np.uint32(0xFF000000)
_SCALE_THRIFT, _COLOUR_THRIFT = 4, 3
"""With these, their errors stay well below those of positions or rotations in real captures."""
_BITS_OF_A_HARMONIC = 3
_ERROR_OF_A_BIT = math.log(2) / 6
"""The squared error, in squared steps, that rounding trades for one bit."""


class Labelled(NamedTuple):
    """Each splat's entry in a palette, and what `meta.json` says of that."""

    labels: Array
    entries: int
    bands: int
    codebook: Array
    file: str = "shN_centroids.webp"


def encode_sog(
    block: Block,
    *,
    version: int = 2,
    model: str | None = None,
    comments: Sequence[str] = (),
    runs: Sequence[int] | Array = (),
    steps: Block | None = None,
    most_palette: int = MAX_PALETTE,
    labelled: Labelled | None = None,
    each: Map = map,
) -> dict[str, bytes]:
    """Return the files of a SOG folder by name, with `meta.json` last.

    The splats must be valid, and neighbours in space should be neighbours in the block, which
    makes the images smaller. They keep their order, but between any two rows that follow one
    another in `runs`. Version 2 has no place for a fourth band, nor for opacity above 1.

    `steps` says how coarse each splat's position, log_scale, rotation, sh_dc and opacity may be.
    That saves most where long runs of splats have like steps. `labelled` stands for the
    block's harmonics, in a palette that is kept elsewhere.
    """
    count = len(block["position"])
    check_count(count)
    checked = [name for name in block if name != EXCESS]
    list(each(_check_values, checked, map(block.get, checked)))
    coeffs = min(splat_values.coeffs_of(block), MAX_COEFFS[version])
    height, width = _sides(count)
    pixels = np.empty((len(_IMAGES) - (not (coeffs or labelled)), height * width), "<u4")
    if steps:
        weights = _plain(1 / np.square(steps["sh_dc"]))
    else:
        weights = _normalized(_by_slices(_visibility, block["log_scale"], block["opacity_logit"]))
    bands = Bands(count, BAND_ROWS * width)
    tables = _Tables(block, version, weights, steps, bands, pixels[:, :count])
    jobs = tables.means, partial(tables.shapes, model == decode.MODELS["2dgs"]), tables.colours
    means, scales, (sh0, most_opacity) = each(operator.call, jobs)
    labelled, centroids = tables.palette(coeffs, most_palette, each) if coeffs else (labelled, None)
    harmonics = tables.labels(labelled) if labelled else None
    if len(runs):
        edges = np.union1d(runs, bands.edges if steps else np.arange(0, count, 8 * _SLICE_ROWS))
        parts = np.array_split(np.arange(len(edges) - 1), ceil_div(count, 8 * _SLICE_ROWS))
        list(each(partial(reorder, pixels), (edges[np.append(at, at[-1:] + 1)] for at in parts)))
    pixels[:, count:] = pixels[:, count - 1 : count]
    images = {
        name: partial(_image, image, tables.kinds.get(name))
        for name, image in zip(_IMAGES, pixels.reshape(-1, height, width), strict=False)
    }
    if centroids is not None:  # These repeat themselves, and the pixel above tells of a centroid.
        images["shN_centroids"] = partial(encode_webp, centroids)
    if harmonics:
        images["shN_labels"] = partial(_smaller, *images.pop("shN_labels").args)
    encoded = each(operator.call, images.values())
    files = {f"{name}.webp": image for name, image in zip(images, encoded, strict=True)}
    files[META_NAME] = dump_json(
        {
            "version": int(version),
            "asset": {"generator": f"splatflow {__version__}"},
            "count": count,
            "model": model,
            "means": {**means, "files": [*files][:2]},
            "scales": {"codebook": scales, "files": ["scales.webp"]},
            "quats": {"files": ["quats.webp"]},
            "sh0": {"codebook": sh0, "files": ["sh0.webp"]},
            "opacity": {"max": most_opacity} if most_opacity > 1 else None,
            "shN": harmonics,
            "comments": list(comments) or None,
        }
    )
    return files


@dataclass
class _Tables:
    """Each method fills in the pixels of some images, and returns what `meta.json` says of them."""

    block: Block
    version: int
    weights: Array
    steps: Block | None
    bands: Bands
    pixels: Array
    kinds: dict[str, Array] = field(default_factory=dict)
    """By image, a number for each band that is the same where the strides are."""

    def means(self) -> dict[str, list[float]]:
        position, strides = self.block["position"], None
        low, high = _log_bounds(position)
        if self.steps:
            units = (1 + abs(position.T)) * _log_step(low, high)[:, None]
            wanted = self.steps["position"] / units
            strides = np.array([self.bands.strides(at, POWERS) for at in wanted])
            self.kinds["means_l"] = _kinds(*strides.clip(max=256))
            self.kinds["means_u"] = _kinds(*strides.clip(min=256))
            strides = np.array([self.bands.spread(at) for at in strides])
        for rows in self._slices():
            codes = _position_codes(position[rows], low, high)
            if strides is not None:
                codes = rounded(codes, strides[:, rows], 0, 65535)
            x, y, z = np.rint(codes).astype(np.uint32)
            self.pixels[0, rows] = x & 255 | (y & 255) << 8 | (z & 255) << 16 | _OPAQUE
            self.pixels[1, rows] = x >> 8 | y & 0xFF00 | (z & 0xFF00) << 8 | _OPAQUE
        return {"mins": low.tolist(), "maxs": high.tolist()}

    def shapes(self, is_2dgs: bool) -> list[float]:
        given, steps = self.block["rotation"], self.steps
        ways = ellipsoids.SAME_THIRD if is_2dgs else ellipsoids.ANY_WAY
        strides = np.ones(len(given), np.float32)
        if steps:
            per_radian = (rotation.V3_STEPS if self.version == 3 else rotation.V2_STEPS) / 2
            self.kinds["quats"] = self.bands.strides(steps["rotation"] * per_radian)
            strides = self.bands.spread(self.kinds["quats"])
        elif self.version == 3:  # Its steps are widest near the identity.
            ways = ellipsoids.AS_GIVEN
        elif rotation.is_held_exactly(given[:: 1 + len(given) // 512]):
            ways = ellipsoids.SAME_SCALES  # Any other would round them a second time.
        log_scale = np.maximum(self.block["log_scale"], FLAT_LOG_SCALE, dtype=np.float32, order="C")
        for rows in self._slices():
            turned, log_scale[rows] = ellipsoids.least_turned(given[rows], log_scale[rows], ways)
            own = turned, log_scale[rows], self.version, strides[rows]
            self.pixels[2, rows] = rotation.encode_rotations(*own)
        if steps:
            found = coarse.coarse_scales(log_scale, steps["log_scale"], self.bands)
            book, codes, self.kinds["scales"] = found
        else:
            book, codes = fit_codebook(log_scale, np.square(self.weights), True, _SCALE_THRIFT)
        _fill(self.pixels[3], codes)
        return _short(book)

    def colours(self) -> tuple[list[float], float]:
        """Also return the greatest opacity, if that passes 1."""
        block, is_v3 = self.block, self.version == 3
        excess = np.minimum(splat_values.excess_in(block), splat_values.MOST_EXCESS * is_v3)
        alpha = _by_slices(partial(_alpha, self.version), block["opacity_logit"], excess)
        if steps := self.steps:
            book, codes, strides = coarse.coarse_codebook(
                block["sh_dc"], steps["sh_dc"], self.bands
            )
            full = decode.V3_FULL_OPACITY if is_v3 else 255
            per_unit = full * full / 2 / np.maximum(alpha, 1) if is_v3 else 255
            # Full opacity stays exact, and no splat vanishes.
            own = self.bands.strides(steps["opacity"] * per_unit)
            alpha = full + rounded(
                alpha - np.float32(full), self.bands.spread(own), 1 - full, 255 - full
            )
            self.kinds["sh0"] = _kinds(strides, own)
        else:
            book, codes = fit_codebook(_plain(block["sh_dc"]), self.weights, thrift=_COLOUR_THRIFT)
        _fill(self.pixels[4], codes, alpha)
        return _short(book), 1 + float(excess.max())

    def palette(self, coeffs: int, most: int, each: Map) -> tuple[Labelled, Array]:
        """Also return the image of the centroids."""
        count, weights = len(self.weights), self.weights
        points = _plain(self.block["sh_rest"][:, :, :coeffs]).reshape(count, -1)
        size = min(most, palette_size(count))
        prices = (
            _ERROR_OF_A_BIT * bool(self.steps) * np.array([1, 3 * coeffs * _BITS_OF_A_HARMONIC])
        )
        entries, labels = fit_palette(points, weights, size, each, *prices)
        use = (np.bincount(labels, weights, len(entries)) + weights.min()).astype(np.float32)
        if self.steps:
            whole = Bands(len(entries), len(entries))
            book, codes, _ = coarse.coarse_codebook(entries, use**-0.5, whole)
        else:
            book, codes = fit_codebook(entries, use)
        bands = splat_values.COEFFS_BY_DEGREE.index(coeffs)
        return Labelled(labels, len(entries), bands, book), centroid_pixels(codes)

    def labels(self, labelled: Labelled) -> dict[str, Any]:
        self.pixels[5] = labelled.labels.astype(np.uint32) | _OPAQUE
        return {
            "count": labelled.entries,
            "bands": labelled.bands,
            "codebook": _short(labelled.codebook),
            "files": [labelled.file, "shN_labels.webp"],
        }

    def _slices(self) -> list[slice]:
        return [slice(at, at + _SLICE_ROWS) for at in range(0, len(self.weights), _SLICE_ROWS)]


def palette_size(count: int) -> int:
    return min(MAX_PALETTE, 1 << (count.bit_length() - 1))


def centroid_pixels(codes: Array) -> Array:
    coeffs = codes.shape[1] // 3
    shape = ceil_div(len(codes), PALETTE_COLUMNS), PALETTE_COLUMNS * coeffs
    pixels = np.full(shape, _OPAQUE, "<u4")
    by_channel = codes.reshape(-1, 3, coeffs).transpose(0, 2, 1).reshape(-1, 3)
    _fill(pixels.reshape(-1)[: len(by_channel)], by_channel)
    return pixels


def encode_bytes(count: int, coeffs: int, threads: int = 1) -> int:
    """Return a bound on the memory that `encode_sog` adds to its input, its result included."""
    palette = min(count, MAX_PALETTE) * coeffs * 60
    three_bands = 12 * MAX_COEFFS[2] * (coeffs > MAX_COEFFS[2])
    rest = 12_000_000 + min(60 * count, 4_000_000) * (threads - 1)
    return rest + count * ((100 if coeffs or threads > 1 else 75) + three_bands) + palette


def position_error(position: Array) -> Array:
    """Return, for each axis, the farthest that encoding these splats together moves one."""
    low, high = _log_bounds(position)
    farthest = np.maximum(np.abs(low), np.abs(high))
    half_step = from_log(farthest + (high - low) / 65535 / 2) - from_log(farthest)
    return np.asarray(half_step + from_log(farthest) * 2.0**-23)


def displaced_share(block: Block) -> float:
    """Return the share of splats that encoding moves by more than their largest deviation."""
    low, high = _log_bounds(block["position"])
    sample = slice(None, None, max(1, len(block["position"]) // _SLICE_ROWS))
    position = block["position"][sample]
    found = from_log(low + (high - low) / 65535 * np.rint(_position_codes(position, low, high).T))
    moved = np.linalg.norm(found - position, axis=1)
    return float(np.mean(np.log(moved + 1e-30) > block["log_scale"][sample].max(axis=1)))


def check_count(count: int) -> None:
    if not 0 < count <= MAX_COUNT:
        raise SplatflowError(
            f"One SOG file holds 1 to {MAX_COUNT:,} splats, not {count:,}. "
            "Write streamed SOG (lod-meta.json) or .compressed.ply for more."
        )


def _check_values(name: str, values: Array) -> None:
    low, high = values.min(), values.max()
    # A NaN fails every comparison.
    valid = (low > -np.inf or name in ("log_scale", "opacity_logit")) and (
        high <= np.inf if name == "opacity_logit" else high < np.inf
    )
    if not valid or (name == "rotation" and not reduce(np.logical_or, values.T).all()):
        raise SplatflowError(f"SOG cannot hold an invalid {name}. Drop invalid splats first.")
    if name == "sh_rest" and max(-low, high) > _MAX_HARMONIC:
        raise SplatflowError(
            f"A harmonic has magnitude {max(-low, high):.3g}, past the limit of "
            f"{_MAX_HARMONIC:g} for a SOG palette. Use --sh-degree 0, or write .ply."
        )


def _plain(values: Array) -> Array:
    """Give kernels the one array type that they are compiled for."""
    return np.require(values, np.float32, ["C", "A", "W"])


def _short(codebook: Array) -> list[float]:
    """Return the shortest decimals that read back as these float32 values."""
    return [float(str(entry)) for entry in codebook.astype(np.float32)]


def _by_slices(function: Callable[..., Array], *arrays: Array) -> Array:
    """Apply a row-wise function in pieces, so that its temporaries stay in the cache."""
    starts = range(0, len(arrays[0]), _SLICE_ROWS)
    return np.concatenate([function(*(a[i : i + _SLICE_ROWS] for a in arrays)) for i in starts])


def _sides(count: int) -> tuple[int, int]:
    """Return a height and a width with few pixels to spare. Viewers expect multiples of four."""
    side = math.ceil(math.sqrt(count) / 4)
    shapes = [(ceil_div(count, 16 * across), across) for across in range(side, side * 7 // 8, -1)]
    # A phone's textures end at a power of two, which a square image would not pass.
    most = min(1 << (side - 1).bit_length(), MAX_SIDE // 4)
    down, across = min(shapes, key=lambda at: (at[0] > most, at[0] * at[1]))
    return 4 * down, 4 * across


def _fill(pixels: Array, codes: Array, alpha: Array | int = 255) -> None:
    # A word from the start of each row of three bytes is several times faster than three columns.
    pixels[:-1] = np.ndarray(len(codes) - 1, "<u4", np.ascontiguousarray(codes), strides=3)
    channels = pixels.view(np.uint8).reshape(-1, 4)
    channels[-1, :3], channels[:, 3] = codes[-1], alpha


def _kinds(*strides: Array) -> Array:
    kinds = np.unique(np.column_stack(strides), axis=0, return_inverse=True)[1]
    return kinds.reshape(-1) % 256


def _image(pixels: Array, kinds: Array | None) -> bytes:
    return (_smaller if pixels.size <= _FEW_PIXELS else encode_noisy_webp)(pixels, kinds)


def _smaller(pixels: Array, kinds: Array | None) -> bytes:
    return min(encode_noisy_webp(pixels, kinds), encode_webp(pixels), key=len)


def _visibility(log_scale: Array, logit: Array) -> Array:
    """Return the log of how much a splat shows: its opacity, times a damped power of its area."""
    x, y, z = np.maximum(log_scale, FLAT_LOG_SCALE).astype(np.float64).T
    log_area = np.maximum(x, y) + np.maximum(np.minimum(x, y), z)
    return np.asarray(np.log(opacity_of(logit) + 1e-3) + _AREA_POWER * log_area, np.float32)


def _normalized(log_weights: Array) -> Array:
    """Return weights near 1 for the typical splat, bounded so that none is ignored or rules."""
    typical = np.median(log_weights[:: max(1, len(log_weights) // 65536)])
    return _by_slices(
        lambda logs: np.exp(np.clip(logs - typical, -4, 6), dtype=np.float64).astype(np.float32),
        log_weights,
    )


def _to_log(position: Array) -> Array:
    wide = position.astype(np.float64)
    return np.asarray(np.copysign(np.log1p(np.abs(wide)), wide))


def _log_bounds(position: Array) -> tuple[Array, Array]:
    # numpy is several times faster over long rows than along a column.
    whole = len(position) // 256 * 256
    rows = position[:whole].reshape(-1, 3 * 256)
    ends = [end.reduce(rows).reshape(-1, 3) for end in (np.minimum, np.maximum) if whole]
    some = np.vstack([*ends, position[whole:]])
    low, high = _to_log(np.array([some.min(axis=0), some.max(axis=0)]))
    return low, high


def _log_step(low: Array, high: Array) -> Array:
    return np.where(high > low, high - low, 1) / 65535


def _position_codes(position: Array, low: Array, high: Array) -> Array:
    """Return them unrounded and by axis, since numpy is slow to broadcast over rows of three."""
    logs = _to_log(np.ascontiguousarray(position.T))
    return np.asarray((logs - low[:, None]) * (1 / _log_step(low, high))[:, None])


def _alpha(version: int, logit: Array, excess: Array) -> Array:
    opacity = opacity_of(logit) + excess
    scaled = np.sqrt(opacity) * decode.V3_FULL_OPACITY if version == 3 else opacity * 255
    return splat_values.to_bytes(scaled)
