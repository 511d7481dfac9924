"""Coarser values in an ordinary SPZ: bytes that skip codes compress better."""

import numpy as np

from splatflow.formats.rounding.bands import POWERS, Bands, rounded
from splatflow.formats.splat_values import Array, Block, logit_of, opacity_of
from splatflow.formats.spz.attributes import COLOUR_SCALE, ROTATION_STEPS

_BAND = 1024
_FINEST_HARMONIC = 32
"""The first stride that is coarser than those of every file."""


def round_to_steps(block: Block, steps: Block, version: int) -> Block:
    """Return splats from `least_turned` on coarser lattices. `steps` is as for `encode_sog`."""
    bands = Bands(len(block["position"]), _BAND)

    def strides(step: Array, choices: Array) -> Array:
        # Powers of two, since one Huffman code serves several bands.
        return bands.spread(bands.strides(step, choices))[:, None]

    def lattice(name: str, values: Array, per_unit: float, zero: float, most: int) -> Array:
        """Round values whose codes are `values * per_unit + zero`, from 0 to `most`."""
        stride = strides(steps[name] * per_unit, POWERS[: most.bit_length() - 1])
        middle, codes = (most + 1) // 2, values * np.float64(per_unit) + zero
        coarse = middle + rounded(codes - middle, stride, -middle, most - middle)
        # What the format would clamp, or no coarse code comes near, stays as it is.
        is_plain = (codes < 0) | (codes > most) | (abs(coarse - codes) > stride / 2)
        return np.where(is_plain, values, (coarse - zero) / per_unit).astype(np.float32)

    lengths = (127.5, 127.5, 255) if version == 2 else (ROTATION_STEPS, 512, 1023)
    axis = lattice("rotation", 2 * block["rotation"][:, 1:], lengths[0] / 2, *lengths[1:]) / 2
    real = np.sqrt((1 - np.square(axis).sum(axis=1)).clip(0))
    step = strides(steps["position"], 2.0 ** np.arange(-30, 24)).astype(np.float64)
    alpha = 255 * opacity_of(block["opacity_logit"])[:, None]
    alpha = 255 + rounded(alpha - 255, strides(255 * steps["opacity"], POWERS[:7]), -254, 0)
    result = {
        "position": (np.rint(block["position"] / step) * step).astype(np.float32),
        "rotation": np.column_stack([real, axis]),
        "log_scale": lattice("log_scale", block["log_scale"], 16, 160, 255),
        "sh_dc": lattice("sh_dc", block["sh_dc"], 255 * COLOUR_SCALE, 127.5, 255),
        "opacity_logit": logit_of(alpha[:, 0] / 255),
    }
    if (rest := block.get("sh_rest")) is not None:
        stride = strides(128 * steps["sh_dc"], POWERS[:8])[:, :, None]
        coarse = np.rint(rest * (128 / stride)) * (stride / 128)
        result["sh_rest"] = np.where(stride >= _FINEST_HARMONIC, coarse.clip(-1, 1), rest)
    return result
