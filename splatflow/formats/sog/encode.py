"""Write SOG versions 2 and 3."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np

from splatflow.core.errors import SplatflowError
from splatflow.core.version import __version__
from splatflow.formats import splat_values
from splatflow.formats.sog import decode
from splatflow.formats.sog.codebook import fit_codebook
from splatflow.formats.sog.decode import MAX_COUNT, META_NAME, PALETTE_COLUMNS, from_log
from splatflow.formats.sog.json_fields import dump_json
from splatflow.formats.sog.noisy_webp import encode_noisy_webp
from splatflow.formats.sog.palette import Map, fit_palette
from splatflow.formats.sog.rotation import encode_rotations
from splatflow.formats.sog.webp import encode_webp
from splatflow.formats.splat_values import EXCESS, Array, Block, opacity_of, to_bytes

MAX_COEFFS = {2: 15, 3: 24}
MAX_PALETTE = 65536
FLAT_LOG_SCALE = -30.0
"""Stands for -inf, which JSON cannot hold, and for anything smaller: 1e-13 is flat at any scale."""
_MAX_HARMONIC = 1e15
"""Scores are sums of squares in float32."""
_SLICE_ROWS = 1 << 14
_FEW_PIXELS = 1 << 13
"""libwebp is soon done with so few, and writes its tables more briefly."""
_AREA_POWER = 0.25
"""Large splats cover more pixels, but far less than their area says: most are far away."""


def encode_sog(
    block: Block,
    *,
    version: int = 2,
    model: str | None = None,
    comments: Sequence[str] = (),
    most_palette: int = MAX_PALETTE,
    each: Map = map,
) -> dict[str, bytes]:
    """Return the files of a SOG folder by name, with `meta.json` last.

    The splats must be valid. They keep their order, and neighbours in space should be neighbours
    in it, which makes the images smaller. Version 2 has no place for a fourth band, nor for
    opacity above 1.
    """
    count = len(block["position"])
    check_count(count)
    checked = [name for name in block if name != EXCESS]
    list(each(_check_values, checked, map(block.get, checked)))
    excess = np.minimum(splat_values.excess_in(block), splat_values.MOST_EXCESS * (version == 3))
    coeffs = min(splat_values.coeffs_of(block), MAX_COEFFS[version])
    weights = _normalized(_by_slices(_visibility, block["log_scale"], block["opacity_logit"]))
    low, high = _log_bounds(block["position"])
    books: dict[str, list[float]] = {}

    def means() -> dict[str, bytes]:
        steps = _by_slices(lambda rows: _position_steps(rows, low, high), block["position"])
        return {"means_l": _image(steps), "means_u": _image(steps >> 8)}

    def shapes() -> dict[str, bytes]:
        log_scale = _plain(np.maximum(block["log_scale"], FLAT_LOG_SCALE))
        quats = _image(encode_rotations(_plain(block["rotation"]), log_scale, version))
        book, codes = fit_codebook(log_scale, np.square(weights))
        books["scales"] = _short(book)
        return {"quats": quats, "scales": _image(codes)}

    def colours() -> dict[str, bytes]:
        book, codes = fit_codebook(_plain(block["sh_dc"]), weights)
        books["sh0"] = _short(book)
        alpha = _by_slices(partial(_alpha, version), block["opacity_logit"], excess)
        return {"sh0": _image(codes, alpha)}

    parts = each(operator.call, (means, shapes, colours))
    images = {name: image for part in parts for name, image in part.items()}
    harmonics: dict[str, Any] | None = None
    if coeffs:
        rest = block["sh_rest"][:, :, :coeffs]
        book, centroids, labels = _palette(rest, weights, most_palette, each)
        # These repeat themselves, and the pixel above tells of a centroid.
        tables = _rgba(centroids, width=PALETTE_COLUMNS * coeffs), _rgba(labels)
        images["shN_centroids"], images["shN_labels"] = each(encode_webp, tables)
        harmonics = {
            "count": len(centroids) // coeffs,
            "bands": splat_values.COEFFS_BY_DEGREE.index(coeffs),
            "codebook": _short(book),
            "files": ["shN_centroids.webp", "shN_labels.webp"],
        }
    files = {f"{name}.webp": image for name, image in images.items()}
    files[META_NAME] = dump_json(
        {
            "version": int(version),
            "asset": {"generator": f"splatflow {__version__}"},
            "count": count,
            "model": model,
            "means": {"mins": low.tolist(), "maxs": high.tolist(), "files": [*files][:2]},
            "scales": {"codebook": books["scales"], "files": ["scales.webp"]},
            "quats": {"files": ["quats.webp"]},
            "sh0": {"codebook": books["sh0"], "files": ["sh0.webp"]},
            "opacity": {"max": 1 + float(excess.max())} if excess.any() else None,
            "shN": harmonics,
            "comments": list(comments) or None,
        }
    )
    return files


def encode_bytes(count: int, coeffs: int, threads: int = 1, most_palette: int = MAX_PALETTE) -> int:
    """Return a bound on the memory that `encode_sog` adds to its input, its result included."""
    palette = min(count, most_palette) * coeffs * 60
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
    found = from_log(low + (high - low) / 65535 * _position_steps(position, low, high))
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
    return [float(str(entry)) for entry in codebook]


def _by_slices(function: Callable[..., Array], *arrays: Array) -> Array:
    """Apply a row-wise function in pieces, so that its temporaries stay in the cache."""
    starts = range(0, len(arrays[0]), _SLICE_ROWS)
    return np.concatenate([function(*(a[i : i + _SLICE_ROWS] for a in arrays)) for i in starts])


def _image(*tables: Array) -> bytes:
    rgba = _rgba(*tables)
    return (encode_noisy_webp if len(tables[0]) > _FEW_PIXELS else encode_webp)(rgba)


def _rgba(*tables: Array, width: int | None = None) -> Array:
    """Return an image whose channels are the low bytes of these tables' columns."""
    count = len(tables[0])
    height = -(-count // width) if width else 0
    if not width:
        # Viewers expect sides that are multiples of four.
        width = 4 * math.ceil(math.sqrt(count) / 4)
        height = 4 * math.ceil(count / width / 4)
    rgba = np.full(height * width, 0xFF000000, "<u4").view(np.uint8).reshape(-1, 4)
    for channel, column in enumerate(at for table in tables for at in table.reshape(count, -1).T):
        rgba[:count, channel] = column
    return rgba.reshape(height, width, 4)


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
    low, high = _to_log(np.array([(column.min(), column.max()) for column in position.T])).T
    return low, high


def _position_steps(position: Array, low: Array, high: Array) -> Array:
    scale = 65535 / np.where(high > low, high - low, 1)
    # By columns, since numpy is slow to broadcast over rows of three.
    steps = (_to_log(np.ascontiguousarray(position.T)) - low[:, None]) * scale[:, None]
    return np.asarray(np.rint(steps), np.uint16).T


def _alpha(version: int, logit: Array, excess: Array) -> Array:
    opacity = opacity_of(logit) + excess
    return to_bytes(np.sqrt(opacity) * decode.V3_FULL_OPACITY if version == 3 else opacity * 255)


def _palette(sh_rest: Array, weights: Array, most: int, each: Map) -> tuple[Array, Array, Array]:
    """Return the codebook, and the pixels of the centroids and of the labels."""
    count, _, coeffs = sh_rest.shape
    size = min(most, 1 << (count.bit_length() - 1))
    entries, labels = fit_palette(_plain(sh_rest).reshape(count, -1), weights, size, each)
    use = np.bincount(labels, weights, len(entries)) + weights.min()
    codebook, codes = fit_codebook(entries, use.astype(np.float32))
    centroids = codes.reshape(-1, 3, coeffs).transpose(0, 2, 1).reshape(-1, 3)
    return codebook, centroids, labels.astype("<u2").view(np.uint8).reshape(count, 2)
