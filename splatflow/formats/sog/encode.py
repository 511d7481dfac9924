"""Write SOG versions 2 and 3."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np

from splatflow.core.errors import SplatflowError
from splatflow.core.sizes import batches, ceil_div
from splatflow.core.version import __version__
from splatflow.formats import splat_values
from splatflow.formats.rounding.bands import Bands
from splatflow.formats.rounding.ellipsoids import FLAT_LOG_SCALE
from splatflow.formats.sog import coarse
from splatflow.formats.sog.codebook import fit_codebook
from splatflow.formats.sog.decode import MAX_COUNT, META_NAME, MODELS, PALETTE_COLUMNS
from splatflow.formats.sog.json_fields import dump_json
from splatflow.formats.sog.noisy_webp import BAND_ROWS, Encoded, encode_noisy_webp
from splatflow.formats.sog.ordering import reorder
from splatflow.formats.sog.palette import Map, fit_palette
from splatflow.formats.sog.positions import OPAQUE, fill_pixels, log_bounds
from splatflow.formats.sog.tally import AREA_POWER, Rounding, Tally
from splatflow.formats.sog.webp import MAX_SIDE, encode_webp
from splatflow.formats.splat_values import Array, Block, opacity_of
from splatflow.formats.strided import counting

MAX_COEFFS = {2: 15, 3: 24}
MAX_PALETTE = 65536
IMAGES = "means_l.webp", "means_u.webp", "quats.webp", "scales.webp", "sh0.webp"
"""Those that every file has."""
_LABELS, _CENTROIDS = "shN_labels.webp", "shN_centroids.webp"
_MAX_HARMONIC = 1e15
"""Scores are sums of squares in float32."""
_SLICE_ROWS, _TASK_ROWS = 1 << 15, 1 << 17
_FEW_PIXELS = 1 << 13
"""libwebp is soon done with so few, and may find more in them."""
_FEW_USES = 8
"""With so few splats for each entry of a palette, many a label can be 1 more than the last."""
_BITS_OF_A_HARMONIC = 3
_ERROR_OF_A_BIT = math.log(2) / 6
"""The squared error, in squared steps, that rounding trades for one bit."""


class Labelled(NamedTuple):
    """Each splat's entry in a palette, and what `meta.json` says of that."""

    labels: Array
    entries: int
    bands: int
    codebook: Array
    file: str = _CENTROIDS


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
    check_count(count := len(block["position"]))
    tally, is_2dgs = _checked_tally(block), model == MODELS["2dgs"]
    coeffs = min(splat_values.coeffs_of(block), MAX_COEFFS[version])
    height, width = sides(count)
    pixels = np.empty((len(IMAGES) + bool(coeffs or labelled), height * width), "<u4")
    bands = Bands(count, BAND_ROWS * width)
    if steps:
        own = coarse.CoarseImages(block, version, steps, bands, pixels[:, :count])
        books, kinds = own.fill(log_bounds(tally.box), is_2dgs, each), own.kinds
    else:
        rounding = Rounding.of(tally, version, is_2dgs)
        list(each(partial(_round, block, rounding, pixels), batches(count, _SLICE_ROWS)))
        books, kinds = (rounding.scales, rounding.colours), {}
    codes = None
    if coeffs:
        labelled, codes = _palette(block, steps, coeffs, most_palette, each)
    if labelled:
        pixels[-1, :count] = labelled.labels.astype(np.uint32) | OPAQUE
    if len(runs):
        edges = np.union1d(runs, bands.edges if steps else np.arange(0, count, _TASK_ROWS))
        parts = np.array_split(np.arange(len(edges) - 1), ceil_div(count, _TASK_ROWS))
        list(each(partial(reorder, pixels), (edges[np.append(at, at[-1:] + 1)] for at in parts)))
    if codes is not None and count <= _FEW_USES * len(codes):
        codes = _by_first_use(pixels[-1, :count], codes)
    pixels[:, count:] = pixels[:, count - 1 : count]
    planes = pixels.reshape(-1, height, width)
    images: dict[str, Callable[[], Encoded]] = {
        name: partial(encode_image, planes[at], kinds.get(at)) for at, name in enumerate(IMAGES)
    }
    if codes is not None:  # These repeat themselves, and the pixel above tells of a centroid.
        images[_CENTROIDS] = partial(encode_webp, centroid_pixels(codes))
    if labelled:
        images[_LABELS] = partial(_smaller, planes[-1], None)
    files = dict(zip(images, map(bytes, each(operator.call, images.values())), strict=True))
    return files | {META_NAME: dump_meta(tally, *books, version, model, comments, labelled)}


def dump_meta(
    tally: Tally,
    scales: Array,
    colours: Array,
    version: int,
    model: str | None,
    comments: Sequence[str],
    labelled: Labelled | None = None,
) -> bytes:
    (low, high), most_opacity = log_bounds(tally.box).tolist(), tally.most_opacity(version)
    harmonics: dict[str, Any] | None = None
    if labelled:
        harmonics = {"count": labelled.entries, "bands": labelled.bands}
        harmonics |= {"codebook": _short(labelled.codebook), "files": [labelled.file, _LABELS]}
    return dump_json(
        {
            "version": int(version),
            "asset": {"generator": f"splatflow {__version__}"},
            "count": tally.splats,
            "model": model,
            "means": {"mins": low, "maxs": high, "files": [*IMAGES[:2]]},
            "scales": {"codebook": _short(scales), "files": [IMAGES[3]]},
            "quats": {"files": [IMAGES[2]]},
            "sh0": {"codebook": _short(colours), "files": [IMAGES[4]]},
            "opacity": {"max": most_opacity} if most_opacity > 1 else None,
            "shN": harmonics,
            "comments": list(comments) or None,
        }
    )


def _round(block: Block, rounding: Rounding, pixels: Array, rows: range) -> None:
    records = rounding.records({name: at[rows.start : rows.stop] for name, at in block.items()})
    fill_pixels(records, rounding.bounds, pixels, rows.start)


def _palette(
    block: Block, steps: Block | None, coeffs: int, most: int, each: Map
) -> tuple[Labelled, Array]:
    """Also return the bytes of the entries."""
    if steps:
        weights = _plain(1 / np.square(steps["sh_dc"]))
    else:
        weights = _normalized(_by_slices(_visibility, block["log_scale"], block["opacity_logit"]))
    points = _plain(block["sh_rest"][:, :, :coeffs]).reshape(len(weights), -1)
    size = min(most, palette_size(len(weights)))
    prices = _ERROR_OF_A_BIT * bool(steps) * np.array([1, 3 * coeffs * _BITS_OF_A_HARMONIC])
    entries, labels = fit_palette(points, weights, size, each, *prices)
    use = (np.bincount(labels, weights, len(entries)) + weights.min()).astype(np.float32)
    if steps:
        whole = Bands(len(entries), len(entries))
        book, codes, _ = coarse.coarse_codebook(entries, use**-0.5, whole)
    else:
        book, codes = fit_codebook(entries, use)
    bands = splat_values.COEFFS_BY_DEGREE.index(coeffs)
    return Labelled(labels, len(entries), bands, book), codes


def _by_first_use(labels: Array, codes: Array) -> Array:
    """Number the entries anew in the pixels of `labels`, and return them in that order."""
    old, first = labels & 0xFFFF, np.full(len(codes), len(labels))
    np.minimum.at(first, old, np.arange(len(labels)))
    order = np.argsort(first, kind="stable")
    labels[:] = np.argsort(order)[old] | OPAQUE
    return np.asarray(codes[order])


def palette_size(count: int) -> int:
    return min(MAX_PALETTE, 1 << (count.bit_length() - 1))


def centroid_pixels(codes: Array) -> Array:
    coeffs = codes.shape[1] // 3
    shape = ceil_div(len(codes), PALETTE_COLUMNS), PALETTE_COLUMNS * coeffs
    pixels = np.full(shape, OPAQUE, "<u4")
    by_channel = codes.reshape(-1, 3, coeffs).transpose(0, 2, 1).reshape(-1, 3)
    coarse.fill_codes(pixels.reshape(-1)[: len(by_channel)], by_channel)
    return pixels


def encode_bytes(count: int, coeffs: int, threads: int = 1) -> int:
    """Return a bound on the memory that `encode_sog` adds to its input, its result included."""
    palette = min(count, MAX_PALETTE) * coeffs * 60
    three_bands = 12 * MAX_COEFFS[2] * (coeffs > MAX_COEFFS[2])
    rest = 12_000_000 + min(60 * count, 4_000_000) * (threads - 1)
    return rest + count * ((100 if coeffs or threads > 1 else 75) + three_bands) + palette


def check_count(count: int) -> None:
    if not 0 < count <= MAX_COUNT:
        raise SplatflowError(
            f"One SOG file holds 1 to {MAX_COUNT:,} splats, not {count:,}. "
            "Write streamed SOG (lod-meta.json) or .compressed.ply for more."
        )


def _checked_tally(block: Block) -> Tally:
    tally = Tally()
    tally.add(block, counting(len(block["position"])))
    is_flawed = tally.splats < len(block["position"])
    for name, values in block.items():
        if name == "sh_rest" or (is_flawed and name != splat_values.EXCESS):
            _check_values(name, values)
    return tally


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


def sides(count: int) -> tuple[int, int]:
    """Return a height and a width with few pixels to spare. Viewers expect multiples of four."""
    side = math.ceil(math.sqrt(count) / 4)
    shapes = [(ceil_div(count, 16 * across), across) for across in range(side, side * 7 // 8, -1)]
    # A phone's textures end at a power of two, which a square image would not pass.
    most = min(1 << (side - 1).bit_length(), MAX_SIDE // 4)
    down, across = min(shapes, key=lambda at: (at[0] > most, at[0] * at[1]))
    return 4 * down, 4 * across


def encode_image(pixels: Array, kinds: Array | None = None) -> Encoded:
    return (_smaller if pixels.size <= _FEW_PIXELS else encode_noisy_webp)(pixels, kinds)


def _smaller(pixels: Array, kinds: Array | None) -> Encoded:
    ours, libwebps = encode_noisy_webp(pixels, kinds), encode_webp(pixels)
    return ours if len(ours) <= len(libwebps) else libwebps


def _visibility(log_scale: Array, logit: Array) -> Array:
    """Return the log of how much a splat shows: its opacity, times a damped power of its area."""
    x, y, z = np.maximum(log_scale, FLAT_LOG_SCALE).astype(np.float64).T
    log_area = np.maximum(x, y) + np.maximum(np.minimum(x, y), z)
    return np.asarray(np.log(opacity_of(logit) + 1e-3) + AREA_POWER * log_area, np.float32)


def _normalized(log_weights: Array) -> Array:
    """Return weights near 1 for the typical splat, bounded so that none is ignored or rules."""
    typical = np.median(log_weights[:: max(1, len(log_weights) // 65536)])
    return _by_slices(
        lambda logs: np.exp(np.clip(logs - typical, -4, 6), dtype=np.float64).astype(np.float32),
        log_weights,
    )
