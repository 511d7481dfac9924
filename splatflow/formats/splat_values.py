"""What the web formats share: a block of splats, and its values in the units that they store."""

from collections import Counter

import numpy as np

from splatflow.core.arrays import Array as Array

Block = dict[str, Array]
"""Splats as float32 arrays, under the names of a cloud's variables."""

Clamped = Counter[str]
"""How many splats had a value moved into a format's range, by a phrase that names the range."""

SH_C0 = 0.28209479177387814
COEFFS_BY_DEGREE = (0, 3, 8, 15, 24)

EXCESS = "opacity_excess"
"""The optional variable that says by how much an opacity passes 1, which no logit can."""
MOST_EXCESS = 0.5625
"""The most that PlayCanvas draws, and that SOG holds."""


def coeffs_of(block: Block) -> int:
    """Return the number of higher harmonics that each colour channel has."""
    return int(block["sh_rest"].shape[2]) if "sh_rest" in block else 0


def opacity_of(logit: Array) -> Array:
    with np.errstate(over="ignore"):
        return np.asarray(1 / (1 + np.exp(-logit.astype(np.float64))))


def logit_of(opacity: Array) -> Array:
    """Return float32 logits; no opacity and full opacity are the two infinities."""
    opacity = np.minimum(opacity, 1.0)
    with np.errstate(divide="ignore"):
        return np.asarray(np.log(opacity / (1 - opacity)), np.float32)


def excess_in(block: Block) -> Array:
    """Return how far each opacity passes 1.

    The variable counts only beside a logit of +inf, so an edit of the logit alone has its effect.
    """
    logit = block["opacity_logit"]
    if EXCESS not in block:
        return np.zeros(len(logit), np.float32)
    return np.where((logit == np.inf) & (block[EXCESS] > 0), block[EXCESS], np.float32(0))


def whole_opacity(block: Block) -> Array:
    """Return opacities in float64, with any part above 1."""
    return np.asarray(opacity_of(block["opacity_logit"]) + excess_in(block))


def split_opacity(opacity: Array) -> Block:
    """Return the two variables that hold these opacities."""
    excess = np.clip(np.nan_to_num(opacity - 1), 0, np.finfo(np.float32).max)
    return {"opacity_logit": logit_of(np.maximum(opacity, 0)), EXCESS: excess.astype(np.float32)}


def unit_quaternions(rotation: Array) -> Array:
    # In float64, since the squares of a valid float32 quaternion may underflow or overflow.
    wide = rotation.astype(np.float64)
    w, x, y, z = wide.T
    wide /= np.sqrt(w * w + x * x + y * y + z * z)[:, None]
    return wide


def to_bytes(values: Array) -> Array:
    """Round to the nearest byte, saturating."""
    return np.asarray(np.clip(np.rint(values), 0, 255), np.uint8)


def rows_outside(values: Array, low: float, high: float) -> int:
    """Count the rows that hold a finite value outside a range."""
    flat = values.reshape(-1)
    outside = np.flatnonzero((flat < low) | (flat > high))
    rows = outside[np.isfinite(flat[outside])] // max(1, flat.size // max(1, len(values)))
    return int(np.count_nonzero(np.diff(rows, prepend=-1)))


def with_padded_harmonics(block: Block, coeffs: int) -> Block:
    """Return the block with this many higher harmonics per channel, where it has fewer."""
    if (own := coeffs_of(block)) == coeffs:
        return block
    wider = np.zeros((len(block["position"]), 3, coeffs), np.float32)
    wider[:, :, :own] = block.get("sh_rest", 0)
    return block | {"sh_rest": wider}
