"""`.splat`: no header, and 32 bytes per splat."""

from collections import Counter

import numpy as np

from splatflow.formats import splat_values
from splatflow.formats.splat_values import SH_C0, Array, Block, Clamped, rows_outside, to_bytes

RECORD = np.dtype(
    [
        ("position", "<f4", 3),
        ("scale", "<f4", 3),
        ("colour", "u1", 3),
        ("alpha", "u1"),
        ("rotation", "u1", 4),
    ]
)
_LARGEST_LOG_SCALE = 88.0


def decode_splat(data: bytes | Array) -> Block:
    records = np.frombuffer(data, RECORD)
    levels = np.arange(256) / 255
    # A scale of zero is a flat splat, and a negative one becomes the NaN that marks it invalid.
    with np.errstate(divide="ignore", invalid="ignore"):
        log_scale = np.log(np.ascontiguousarray(records["scale"]))
    rotation = records["rotation"].astype(np.float32) - np.float32(127.5)
    w, x, y, z = rotation.T
    rotation /= np.sqrt(w * w + x * x + y * y + z * z)[:, None]
    return {
        "position": records["position"].copy(),
        "log_scale": log_scale,
        "rotation": rotation,
        "sh_dc": ((levels - 0.5) / SH_C0).astype(np.float32)[records["colour"]],
        "opacity_logit": splat_values.logit_of(levels)[records["alpha"]],
    }


def encode_splat(block: Block) -> tuple[Array, Clamped]:
    """Return the records of valid splats. Higher harmonics have no place in them."""
    records = np.empty(len(block["position"]), RECORD)
    with np.errstate(over="ignore"):
        colour = block["sh_dc"] * np.float32(255 * SH_C0) + np.float32(127.5)
    records["position"] = block["position"]
    records["scale"] = np.exp(np.minimum(block["log_scale"], _LARGEST_LOG_SCALE))
    records["colour"] = to_bytes(colour)
    records["alpha"] = to_bytes(splat_values.opacity_of(block["opacity_logit"]) * 255)
    records["rotation"] = to_bytes((splat_values.unit_quaternions(block["rotation"]) + 1) * 127.5)
    limit = 128 / (255 * SH_C0)
    clamped = {
        "a colour outside 0 to 1": rows_outside(block["sh_dc"], -limit, limit),
        "a log scale above 88": rows_outside(block["log_scale"], -np.inf, _LARGEST_LOG_SCALE),
    }
    return records, +Counter(clamped)


def is_plausible(data: bytes) -> bool:
    """Whether most records are ones that an exporter could write: the format has no other sign."""
    records = np.frombuffer(data, RECORD, len(data) // RECORD.itemsize)
    with np.errstate(invalid="ignore"):
        sized = ((records["scale"] >= 0) & (records["scale"] < 1e9)).all(axis=1)
        placed = (np.abs(records["position"]) < 1e12).all(axis=1)
    # A few invalid splats do not make a short file the wrong file.
    return bool(np.count_nonzero(~(sized & placed)) <= max(2, len(records) // 2))
