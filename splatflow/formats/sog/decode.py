"""Read SOG versions 1 to 3: `meta.json`, and WebP images in which splat i is pixel i."""

import math
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from splatflow.core.errors import SplatflowError
from splatflow.formats.image_headers import webp_size
from splatflow.formats.sog.json_fields import Fields, is_number
from splatflow.formats.sog.pixels import (
    look_up,
    look_up_alpha,
    positions,
    rotations_v2,
    rotations_v3,
)
from splatflow.formats.sog.webp import MAX_SIDE, decode_webp
from splatflow.formats.splat_values import COEFFS_BY_DEGREE, EXCESS, Array, Block, split_opacity

META_NAME = "meta.json"
MAX_COUNT = (MAX_SIDE // 4 * 4) ** 2
PALETTE_COLUMNS = 64
V3_FULL_OPACITY = 204
MODELS = {"mip": "antialiased", "2dgs": "2dgs"}
"""What `meta.json` calls each render mode."""
SPARE_PIXELS = 65536
"""Padding: four rows of the widest image."""

_IMAGES_OF = {
    "position": ("means_l", "means_u"),
    "log_scale": ("scales",),
    "rotation": ("quats",),
    "sh_dc": ("sh0",),
    "opacity_logit": ("sh0",),
    EXCESS: ("sh0",),
    "sh_rest": ("shN_labels", "shN_centroids"),
}
USUAL_FILES = tuple({f"{image}.webp": None for images in _IMAGES_OF.values() for image in images})
_MAX_PALETTE = PALETTE_COLUMNS * 4096
"""WebGL2 promises no taller image."""
_LARGEST_LOG = 88.7
"""Its exponential is the largest float32."""


@dataclass(frozen=True)
class SogMeta:
    """A checked `meta.json`. `name` is what errors call it."""

    name: str
    version: int
    count: int
    coeffs: int
    palette_size: int
    log_low: tuple[float, float, float]
    log_high: tuple[float, float, float]
    images: Mapping[str, str]
    """The file of each image, under the stem that writers usually give it."""
    codebooks: Mapping[str, tuple[float, ...]]
    model: str | None
    comments: tuple[str, ...]
    above_opaque: bool
    blind_files: tuple[str, ...]
    blind_fields: tuple[str, ...]

    @property
    def files(self) -> tuple[str, ...]:
        return (*self.images.values(), *self.blind_files)

    @property
    def variables(self) -> tuple[str, ...]:
        held = {"sh_rest": self.coeffs > 0, EXCESS: self.above_opaque}
        return tuple(name for name in _IMAGES_OF if held.get(name, True))

    def pixels(self, image: str) -> int:
        """Return how many of an image's pixels hold data."""
        return self.palette_size * self.coeffs if image == "shN_centroids" else self.count

    def most_pixels(self, image: str) -> int:
        """Return how large an image may be, with room for sides padded to powers of two."""
        return 4 * self.pixels(image) + SPARE_PIXELS


def parse_meta(
    data: bytes, name: str, start_of: Callable[[str], bytes] = lambda file: b""
) -> SogMeta:
    """`start_of` gives an image's first bytes, which in version 1 alone tell the palette's size."""
    root = Fields.parse(data, name)
    version = _version(root)
    means = root.child("means")
    images = dict(zip(_IMAGES_OF["position"], means.file_names("files", 2), strict=True))
    for key in ("scales", "quats", "sh0"):
        (images[key],) = root.child(key).file_names("files", 1)
    coeffs = palette_size = 0
    if version == 1:
        codebooks = _ranges(root, "scales", 3) | _ranges(root, "sh0", 4)
        shape = means.raw.get("shape")
        root.raw["count"] = shape[0] if isinstance(shape, list) and shape else None
    else:
        codebooks = {key: _codebook(root.child(key)) for key in ("scales", "sh0")}
    if root.has("shN") and version == 1:
        images["shN_centroids"], images["shN_labels"] = root.child("shN").file_names("files", 2)
        width, height = webp_size(start_of(images["shN_centroids"]))
        coeffs, palette_size = width // PALETTE_COLUMNS, PALETTE_COLUMNS * height
        if coeffs not in COEFFS_BY_DEGREE[1:] or palette_size > _MAX_PALETTE:
            raise root.damaged(f"its palette has {width:,} × {height:,} pixels, as none can")
        codebooks["shN"] = _ranges(root, "shN", 1)["shN0"]
    elif root.has("shN"):
        harmonics = root.child("shN")
        coeffs = COEFFS_BY_DEGREE[harmonics.integer("bands", 0, 4)]
        if coeffs:
            palette_size = harmonics.integer("count", 1, _MAX_PALETTE)
            images["shN_centroids"], images["shN_labels"] = harmonics.file_names("files", 2)
            codebooks["shN"] = _codebook(harmonics)
    low, high = means.vector("mins"), means.vector("maxs")
    if max(map(abs, low + high)) > _LARGEST_LOG:
        raise root.damaged(f"its means run from {low} to {high}, too far for logs of positions")
    peak = root.child("opacity").raw.get("max", 1) if root.has("opacity") else 1
    return SogMeta(
        name,
        version,
        root.integer("count", 0, MAX_SIDE**2),
        coeffs,
        palette_size,
        low,
        high,
        images,
        codebooks,
        root.model(),
        root.comments(),
        version == 3 and is_number(peak) and peak > 1,
        *_blind_data(root),
    )


def decode_sog(
    meta: SogMeta, read: Callable[[str], bytes], variables: Iterable[str] | None = None
) -> Block:
    """Decode every splat. `read` gives a file's bytes, and is asked only for what is needed."""
    wanted = meta.variables if variables is None else tuple(variables)
    tables = {key: decode_image(meta, key, read(meta.images[key])) for key in images_for(wanted)}
    return decode_rows(meta, tables, wanted)


def images_for(variables: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(image for name in variables for image in _IMAGES_OF[name]))


def decode_image(meta: SogMeta, image: str, data: bytes, *, max_pixels: int | None = None) -> Array:
    """Return an image's pixels that hold data, as (pixels, 4) bytes."""
    name, needed = f"{meta.images[image]} of {meta.name}", meta.pixels(image)
    rgba = decode_webp(data, name, max_pixels=max_pixels or meta.most_pixels(image))
    height, width, _ = rgba.shape
    wrong_width = image == "shN_centroids" and width != PALETTE_COLUMNS * meta.coeffs
    if wrong_width or width * height < needed:
        rows = f" in rows of {PALETTE_COLUMNS * meta.coeffs}" * wrong_width
        raise SplatflowError(
            f"{name} has {width:,} × {height:,} pixels, where {needed:,} are promised{rows}. "
            "The files may come from different exports: export or copy the scene again."
        )
    return rgba.reshape(-1, 4)[:needed]


def decode_rows(meta: SogMeta, tables: Mapping[str, Array], variables: Iterable[str]) -> Block:
    """Decode the same rows of each image, given with the whole of the palette's image."""
    shapes = {"rotation": (4,), "sh_rest": (3, meta.coeffs), "opacity_logit": (), EXCESS: ()}
    block = {}
    for name in variables:
        shape, rows = shapes.get(name, (3,)), len(tables[_IMAGES_OF[name][0]])
        values = np.empty((rows, math.prod(shape)), np.float32)
        decode_into(meta, tables, name, values, 0, meta.coeffs)
        block[name] = values.reshape(rows, *shape)
    return block


def decode_into(
    meta: SogMeta, tables: Mapping[str, Array], name: str, out: Array, column: int, coeffs: int
) -> None:
    """Put one variable of those rows in a float32 table, from `column` on.

    The table has room for `coeffs` higher harmonics a channel. Those past the file's stay as is.
    """
    first, *others = (tables[image] for image in _IMAGES_OF[name])
    if name == "position":
        positions(first, others[0], _position_values(meta.log_low, meta.log_high), out, column)
    elif name == "rotation":
        (rotations_v3 if meta.version == 3 else rotations_v2)(first, out, column)
    elif name == "opacity_logit" and meta.version == 1:
        look_up_alpha(first, np.array(meta.codebooks["sh03"], np.float32), out, column)
    elif name in ("opacity_logit", EXCESS):
        look_up_alpha(first, _opacity_values(meta.version)[name], out, column)
    elif name == "sh_rest":
        channels = out[:, column : column + 3 * coeffs].reshape(-1, 3, coeffs)
        channels[:, :, : meta.coeffs] = _harmonics(meta, first, others[0])
    else:
        look_up(first, _books(meta, _IMAGES_OF[name][0], first), out, column)


def from_log(logs: Array) -> Array:
    """Undo the sign(x) × ln(1 + |x|) in which positions are quantized."""
    return np.asarray(np.copysign(np.expm1(np.abs(logs)), logs))


def _version(root: Fields) -> int:
    if not root.has("means"):
        raise SplatflowError(
            f"{root.name} is JSON, but not SOG: it has no 'means'. Give the meta.json that lies "
            "beside a scene's WebP images, or a streamed scene's lod-meta.json."
        )
    version = root.raw.get("version", 1)
    if version not in (1, 2, 3):
        raise SplatflowError(
            f"{root.name} is SOG version {version!r:.20}, and only versions 1 to 3 can be read. "
            "Export the scene as one of those, or as PLY."
        )
    return int(version)


def _codebook(section: Fields) -> tuple[float, ...]:
    entries = section.raw.get("codebook")
    if not isinstance(entries, list) or not 1 <= len(entries) <= 256:
        raise section.wrong("codebook", "a list of 1 to 256 numbers")
    if len(entries) == 256 and entries[0] is None and all(map(is_number, entries[1:])):
        # Older exporters wrote a lowest entry of -inf as null. Viewers take one step further down.
        entries = [entries[1] - (float(entries[255]) - entries[1]) / 255, *entries[1:]]
    if not all(is_number(entry) and abs(entry) < 3.4028235e38 for entry in entries):
        raise section.wrong("codebook", "a list of finite numbers")
    return tuple(map(float, entries))


def _ranges(root: Fields, key: str, channels: int) -> dict[str, tuple[float, ...]]:
    """Return version 1's even steps as a codebook per channel, under "sh00", "sh01" and so on."""
    section, ends = root.child(key), []
    for end in ("mins", "maxs"):
        values: Any = section.raw.get(end) if channels > 1 else [section.raw.get(end)]
        sound = isinstance(values, list) and len(values) == channels
        if not (sound and all(is_number(at) and abs(at) < 1e38 for at in values)):
            raise section.wrong(end, f"{channels} finite number{'s' * (channels > 1)}")
        ends.append(values)
    steps = np.linspace(ends[0], ends[1], 256).T.tolist()
    return {f"{key}{channel}": tuple(values) for channel, values in enumerate(steps)}


def _blind_data(root: Fields) -> tuple[tuple[str, ...], tuple[str, ...]]:
    textures = root.raw.get("blind")
    files: list[str] = []
    names: list[str] = []
    for entry in textures if isinstance(textures, list) else []:
        texture = Fields(entry, root.name, "blind.")
        files += texture.file_names("files")
        fields = texture.raw.get("fields")
        for field in fields if isinstance(fields, list) else []:
            names.append(str(Fields(field, root.name, "blind.fields.").raw.get("name")))
    return tuple(files), tuple(names)


@lru_cache(2 * (os.cpu_count() or 2))  # Each thread is at a file of its own.
def _position_values(log_low: tuple[float, ...], log_high: tuple[float, ...]) -> Array:
    shares, ends = np.arange(65536) / 65535, zip(log_low, log_high, strict=True)
    axes = [from_log(low + (high - low) * shares) for low, high in ends]
    return np.concatenate(axes, dtype=np.float32)


@lru_cache
def _opacity_values(version: int) -> Block:
    codes = np.arange(256)
    return split_opacity((codes / V3_FULL_OPACITY) ** 2 if version == 3 else codes / 255)


def _harmonics(meta: SogMeta, pixels: Array, centroids: Array) -> Array:
    labels = pixels[:, 0] | pixels[:, 1].astype(np.int32) << 8
    if meta.version == 3:
        labels |= pixels[:, 2].astype(np.int32) << 16
    _check_indices(meta, "palette", labels, meta.palette_size)
    entries = centroids.reshape(-1, meta.coeffs * 4).take(labels, axis=0).reshape(-1, 4)
    values = np.empty((len(entries), 3), np.float32)
    look_up(entries, _books(meta, "shN", entries), values, 0)
    return values.reshape(-1, meta.coeffs, 3).transpose(0, 2, 1)


def _books(meta: SogMeta, key: str, pixels: Array) -> Array:
    """Version 1 has a codebook for each channel, and later ones have one for all three."""
    books = np.zeros((3, 256), np.float32)
    for channel, book in enumerate(books):
        entries = meta.codebooks.get(key) or meta.codebooks[f"{key}{channel}"]
        if len(entries) < 256:
            _check_indices(meta, f"{key} codebook", pixels[:, :3], len(entries))
        book[: len(entries)] = entries
    return books


def _check_indices(meta: SogMeta, table: str, indices: Array, size: int) -> None:
    if (highest := int(indices.max(initial=0))) >= size:
        raise SplatflowError(
            f"{meta.name} is damaged: a splat uses entry {highest:,} of its {table}, which has "
            f"{size:,}. The files may come from different exports: export or copy the scene again."
        )
