"""Between sRGB, in which a cloud holds its colours, and linear light."""

import numpy as np

from splatflow.formats.splat_values import SH_C0, Array, Block

_TOE, _TOE_SLOPE, _GAMMA, _OFFSET = 0.0031308, 12.92, 2.4, 0.055


def linear_of(srgb: Array) -> Array:
    curved = ((np.maximum(srgb, 0) + _OFFSET) / (1 + _OFFSET)) ** _GAMMA
    return np.where(srgb <= _TOE * _TOE_SLOPE, srgb / _TOE_SLOPE, curved)


def srgb_of(linear: Array) -> Array:
    curved = (1 + _OFFSET) * np.maximum(linear, 0) ** (1 / _GAMMA) - _OFFSET
    return np.where(linear <= _TOE, linear * _TOE_SLOPE, curved)


def from_linear(block: Block) -> Block:
    """Convert splats' colours. Higher harmonics take the curve's slope across their own swing."""
    colour = block["sh_dc"].astype(np.float64) * SH_C0 + 0.5
    with np.errstate(all="ignore"):
        converted = {"sh_dc": (srgb_of(colour.clip(min=0)) - 0.5) / SH_C0}
        if "sh_rest" in block:
            swing = SH_C0 * np.linalg.norm(block["sh_rest"], axis=2) + 1e-6
            low, high = (srgb_of((colour + end).clip(min=0)) for end in (-swing, swing))
            converted["sh_rest"] = block["sh_rest"] * ((high - low) / (2 * swing))[..., None]
    return block | {name: values.astype(np.float32) for name, values in converted.items()}
