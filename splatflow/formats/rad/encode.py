"""Encode nodes as a chunk.

Spark repacks a streamed chunk to bytes over fixed ranges, so values are rounded on those same steps
and not twice. Where clipping to a range would lose more than that rounding, the column is float16:
a page with `pagedExtSplats` shows such values, and other readers get them back.
"""

import numpy as np

from splatflow.formats.rad.container import StoredColumn, chunk_bytes
from splatflow.formats.rad.values import CHILD_COUNT, CHILD_START, MOST_HALF, alpha_of
from splatflow.formats.splat_values import (
    COEFFS_BY_DEGREE,
    SH_C0,
    Array,
    Block,
    Clamped,
    coeffs_of,
    to_bytes,
    unit_quaternions,
    whole_opacity,
)

ENCODING_BYTES = 200
"""What a node takes meanwhile, beside two copies of its values."""

_LEAST_LOG, _MOST_LOG = -12, 9
_STEPS_BY_BAND = {1: 63, 2: 127, 3: 31}


def encode_chunk(nodes: Block, base: int) -> tuple[bytes, Clamped]:
    """Encode valid splats with their links. `base` is the index of the first in the whole tree."""
    count, degree = len(nodes["position"]), COEFFS_BY_DEGREE.index(coeffs_of(nodes))
    centres = np.ascontiguousarray(nodes["position"].T, "<f4").view(np.uint8).reshape(-1, 4)
    colours, bright = _colours(nodes["sh_dc"], degree)
    bands = [_band(nodes["sh_rest"], band) for band in range(1, degree + 1)]
    columns = [
        StoredColumn("center", "f32_lebytes", centres.T.tobytes()),
        StoredColumn("alpha", "f16", _halves(alpha_of(whole_opacity(nodes)))),
        colours,
        _scales(np.ascontiguousarray(nodes["log_scale"].T)),
        StoredColumn("orientation", "oct88r8", _octahedral(nodes["rotation"]).tobytes()),
        *(column for column, _ in bands),
        StoredColumn(CHILD_COUNT, "u16", nodes[CHILD_COUNT].astype("<u2").tobytes()),
        StoredColumn(CHILD_START, "u32", nodes[CHILD_START].astype("<u4").tobytes()),
    ]
    clipped = {
        "a colour outside 0 to 1": bright,
        "a large harmonic": np.any([rows for _, rows in bands], axis=0),
    }
    is_leaf = nodes[CHILD_COUNT] == 0
    clamped = Clamped({what: int(np.count_nonzero(at & is_leaf)) for what, at in clipped.items()})
    return chunk_bytes(base, count, degree, columns), +clamped


def _halves(planes: Array) -> bytes:
    return planes.clip(-MOST_HALF, MOST_HALF).astype("<f2").tobytes()


def _is_worth_halves(steps: Array, low: int, high: int) -> bool:
    """Whether clipping these to a byte's range would lose more than rounding them did."""
    lost = steps[(steps < low) | (steps > high)].astype(np.float64)
    return bool(np.square(lost - lost.clip(low, high)).sum() > steps.size / 12)


def _colours(sh_dc: Array, degree: int) -> tuple[StoredColumn, Array]:
    """Return the column, and which nodes it clips."""
    planes = np.ascontiguousarray(sh_dc.T).clip(-MOST_HALF, MOST_HALF)
    steps = np.rint(planes * np.float32(255 * SH_C0) + np.float32(127.5))
    # With no harmonics to lift it, every viewer draws a colour under 0 as black.
    steps = steps if degree else steps.clip(0)
    if _is_worth_halves(steps, 0, 255):
        return StoredColumn("rgb", "f16", _halves(steps / 255)), np.zeros(len(sh_dc), bool)
    deltas = np.diff(stored := to_bytes(steps), axis=1, prepend=np.uint8(0))
    return StoredColumn("rgb", "r8_delta", deltas.tobytes(), 0, 1), (stored != steps).any(axis=0)


def _scales(logs: Array) -> StoredColumn:
    # Only the thinnest axis may grow to the least size, since a flat splat looks the same.
    x, y, z = logs
    middle = np.maximum(np.minimum(x, y), np.minimum(np.maximum(x, y), z))
    if logs.max() > _MOST_LOG or np.count_nonzero(middle < _LEAST_LOG) > len(middle) // 100:
        return StoredColumn("scales", "ln_f16", logs.clip(-np.inf, 80).astype("<f2").tobytes())
    steps = (logs.clip(_LEAST_LOG) - _LEAST_LOG) * np.float32(254 / (_MOST_LOG - _LEAST_LOG))
    stored = (to_bytes(steps) + 1) * (logs > -np.inf)
    return StoredColumn("scales", "ln_0r8", stored.tobytes(), _LEAST_LOG, _MOST_LOG)


def _octahedral(rotation: Array) -> Array:
    """Return the axis as a point of an unfolded octahedron, and the angle."""
    w, x, y, z = unit_quaternions(rotation).T
    length = np.abs(x) + np.abs(y) + np.abs(z)
    each = np.where(w < 0, -1, 1) / np.maximum(length, 1e-30)
    x, y, is_under = np.where(length > 0, x * each, 1), y * each, z * each < 0
    u = np.where(is_under, np.where(x < 0, -1, 1) * (1 - np.abs(y)), x)
    v = np.where(is_under, np.where(y < 0, -1, 1) * (1 - np.abs(x)), y)
    angle = np.arccos(np.minimum(np.abs(w), 1)) * (510 / np.pi)
    return to_bytes(np.column_stack([(u + 1) * 127.5, (v + 1) * 127.5, angle]))


def _band(harmonics: Array, band: int) -> tuple[StoredColumn, Array]:
    """Return the column, and which nodes it clips."""
    name, per_unit = f"sh{band}", _STEPS_BY_BAND[band]
    planes = harmonics[:, :, band * band - 1 : band * (band + 2)].transpose(2, 1, 0)
    steps = np.ascontiguousarray(planes).reshape(-1, len(harmonics)).clip(-MOST_HALF, MOST_HALF)
    np.rint(np.multiply(steps, per_unit, out=steps), out=steps)
    if _is_worth_halves(steps, -127, 127):
        return StoredColumn(name, "f16", _halves(steps / per_unit)), np.zeros(len(harmonics), bool)
    stored, most = steps.clip(-127, 127).astype(np.int8), 127 / per_unit
    return StoredColumn(name, "s8", stored.tobytes(), -most, most), (stored != steps).any(axis=0)
