"""Which splats are valid: no NaN, no zero quaternion, and no infinity that means nothing.

An infinite opacity logit is a fully opaque or clear splat, and a log scale of -inf is a flat one.
"""

import numpy as np

from splatflow.core.jit import kernel
from splatflow.engine.columns import Column
from splatflow.formats.splat_values import Array, Block
from splatflow.formats.strided import flat_rows
from splatflow.splats.cloud import Cloud

_MAGNITUDE, _INFINITY, _MINUS_INFINITY = 0x7FFFFFFF, 0x7F800000, 0xFF800000


def valid_rows(block: Block) -> Array:
    """Return a mask of a block's valid splats."""
    valid = np.empty(len(block["position"]), bool)
    _check(
        *_bits(block["position"]),
        *_bits(block["log_scale"]),
        *_bits(block["rotation"]),
        *_bits(block["sh_dc"]),
        *_bits(block["opacity_logit"]),
        valid,
    )
    if "sh_rest" in block:
        _check_finite(*_bits(block["sh_rest"]), 3 * block["sh_rest"].shape[2], valid)
    return valid


def only_valid(block: Block) -> Block:
    """Drop invalid splats in place, a variable at a time."""
    if not (valid := valid_rows(block)).all():
        for name, values in block.items():
            block[name] = values[valid]
    return block


def valid_mask(cloud: Cloud) -> Column:
    return cloud.mapped(valid_rows, cloud.variables, bool)


def _bits(values: Array) -> tuple[Array, int]:
    return flat_rows(np.asarray(values, np.float32), np.uint32)


@kernel
def _check(
    position: Array,
    position_stride: int,
    log_scale: Array,
    scale_stride: int,
    rotation: Array,
    rotation_stride: int,
    sh_dc: Array,
    colour_stride: int,
    logit: Array,
    logit_stride: int,
    valid: Array,
) -> None:
    """Without its sign, a float's bits order as it does, with NaN above infinity."""
    u = np.uint64
    for row in range(len(valid)):
        largest = turn = 0
        for k in range(3):
            size = log_scale[u(row * scale_stride + k)]
            largest = max(largest, position[u(row * position_stride + k)] & _MAGNITUDE)
            largest = max(largest, sh_dc[u(row * colour_stride + k)] & _MAGNITUDE)
            largest = max(largest, 0 if size == _MINUS_INFINITY else size & _MAGNITUDE)
        for k in range(4):
            turn = max(turn, rotation[u(row * rotation_stride + k)] & _MAGNITUDE)
        opacity = logit[u(row * logit_stride)] & _MAGNITUDE
        valid[row] = (max(largest, turn) < _INFINITY) & (turn > 0) & (opacity <= _INFINITY)


@kernel
def _check_finite(values: Array, stride: int, width: int, valid: Array) -> None:
    for row in range(len(valid)):
        infinite = False
        for k in range(width):
            infinite |= values[np.uint64(row * stride + k)] & _INFINITY == _INFINITY
        valid[row] &= not infinite
