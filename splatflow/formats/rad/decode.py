"""Decode a chunk's columns, in every encoding that Spark knows."""

import numpy as np

from splatflow.formats.damage import DamagedError
from splatflow.formats.rad.container import Chunk, RadHeader, StoredColumn
from splatflow.formats.rad.values import opacity_from
from splatflow.formats.splat_values import SH_C0, Array, Block, split_opacity

DECODING_BYTES = 120
"""What a node takes meanwhile, beside two copies of its values."""

_FLOATS = {"f32": "<f4", "f16": "<f2", "f32_lebytes": "<f4", "f16_lebytes": "<f2", "ln_f16": "<f2"}
_BYTES = dict.fromkeys(("r8", "r8_delta", "ln_0r8", "oct88r8"), "u1")
_TYPES = _FLOATS | _BYTES | {"s8": "i1", "s8_delta": "i1", "u16": "<u2", "u32": "<u4"}
_NUMBERS = _TYPES.keys() - {"ln_f16", "ln_0r8", "oct88r8", "u16", "u32"}
_FITTING = {
    "scales": {"f32", "f16", "ln_f16", "ln_0r8"},
    "orientation": {"f32", "f16", "oct88r8"},
    "child_count": {"u16"},
    "child_start": {"u32"},
    "sh_label": {"u16", "u32"},
}


@np.errstate(all="ignore")
def decode_nodes(chunk: Chunk, header: RadHeader, palette: Array | None) -> Block:
    """Return every node as a splat, with its excess of opacity."""
    block = {
        "position": positions(chunk),
        "log_scale": log_scales(chunk),
        "rotation": _rotations(chunk),
        "sh_dc": (_values(chunk, "rgb", 3) - 0.5) / SH_C0,
        **split_opacity(opacities(chunk, header)),
    }
    if palette is not None:
        if (labels := _values(chunk, "sh_label", 1)[:, 0]).max() >= len(palette):
            raise DamagedError(f"refers to entry {labels.max():,} of a palette of {len(palette):,}")
        block["sh_rest"] = palette[labels]
    elif header.degree:
        block["sh_rest"] = _harmonics(chunk, header.degree, "", chunk.count)
    return {name: np.ascontiguousarray(values, np.float32) for name, values in block.items()}


def check_looks(chunk: Chunk, header: RadHeader) -> None:
    """Refuse a chunk whose colours, opacities or rotations cannot be read."""
    _values(chunk, "rgb", 3), _values(chunk, "alpha", 1), _rotations(chunk)
    if header.degree and header.codes:
        _values(chunk, "sh_label", 1)
    elif header.degree:
        _harmonics(chunk, header.degree, "", chunk.count)


def decode_palette(first: Chunk, header: RadHeader) -> Array:
    return _harmonics(first, header.degree, "_code", header.codes)


def positions(chunk: Chunk) -> Array:
    return _values(chunk, "center", 3)


@np.errstate(all="ignore")
def log_scales(chunk: Chunk) -> Array:
    column = chunk.column("scales", 12 * chunk.count)
    values = _decoded(column, 3, chunk.count)
    return values if column.encoding.startswith("ln_") else np.log(np.abs(values))


@np.errstate(all="ignore")
def opacities(chunk: Chunk, header: RadHeader) -> Array:
    alpha = _values(chunk, "alpha", 1)[:, 0].astype(np.float64)
    return opacity_from(alpha) if header.has_tree else np.minimum(alpha, 1)


def child_counts(chunk: Chunk, header: RadHeader) -> Array:
    if not header.has_tree:
        return np.zeros(chunk.count, np.int64)
    return _values(chunk, "child_count", 1)[:, 0].astype(np.int64)


def child_starts(chunk: Chunk, header: RadHeader) -> Array:
    if not header.has_tree:
        return np.zeros(chunk.count, np.int64)
    return _values(chunk, "child_start", 1)[:, 0].astype(np.int64)


def _harmonics(chunk: Chunk, degree: int, suffix: str, count: int) -> Array:
    bands = [_values(chunk, f"sh{n}{suffix}", 6 * n + 3, count) for n in range(1, degree + 1)]
    return np.hstack(bands).reshape(count, -1, 3).transpose(0, 2, 1)


def _rotations(chunk: Chunk) -> Array:
    column = chunk.column("orientation", 12 * chunk.count)
    values = _decoded(column, 3, chunk.count)
    if column.encoding != "oct88r8":
        return np.column_stack([np.sqrt(np.maximum(1 - (values**2).sum(axis=1), 0)), values])
    x, y = values.T[:2] / np.float32(127.5) - 1
    z = 1 - np.abs(x) - np.abs(y)
    x, y = (at - np.copysign(np.maximum(-z, 0), at) for at in (x, y))
    half = values[:, 2] * np.float32(np.pi / 510)
    length = np.sin(half) / np.sqrt(x * x + y * y + z * z)
    return np.column_stack([np.cos(half), x * length, y * length, z * length])


def _values(chunk: Chunk, name: str, width: int, count: int = 0) -> Array:
    count = count or chunk.count
    return _decoded(chunk.column(name, 4 * width * count), width, count)


@np.errstate(all="ignore")
def _decoded(column: StoredColumn, width: int, count: int) -> Array:
    """Return a row for each node: floats, but for indices and the bytes of rotations."""
    name, encoding, data, low, high = column
    if encoding not in _FITTING.get(name, _NUMBERS):
        raise DamagedError(f"has {name} in the unknown encoding {encoding!r:.20}")
    kind = np.dtype(_TYPES[encoding])
    if len(data) != (size := width * count * kind.itemsize):
        raise DamagedError(f"has {'too few' if len(data) < size else 'too many'} values of {name}")
    raw = np.frombuffer(data, np.uint8)
    if encoding == "oct88r8":
        return raw.reshape(count, width)
    if encoding.endswith("_lebytes"):
        raw = np.column_stack(list(raw.reshape(kind.itemsize, -1)))
    planes = raw.view(kind).reshape(width, count)
    if encoding.endswith("_delta"):
        planes = planes.cumsum(axis=1, dtype=kind)
    if kind.itemsize > 1:
        return (planes.astype(np.float32) if kind.kind == "f" else planes).T
    if high is None or (low is None and kind.kind == "u"):
        raise DamagedError(f"gives no range for {name}")
    steps = np.arange(256, dtype=np.uint8).view(kind).astype(np.float64)
    if low is None or kind.kind == "i":
        table = steps / 127 * high
    elif encoding == "ln_0r8":
        table = np.where(steps > 0, low + (steps - 1) / 254 * (high - low), -np.inf)
    else:
        table = low + steps / 255 * (high - low)
    return np.asarray(table.astype(np.float32)[planes.view(np.uint8)].T)
