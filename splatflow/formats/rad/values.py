"""What a node's values mean to Spark: its opacity, which may pass 1, and the size that opens it."""

import math

import numpy as np

from splatflow.formats.splat_values import Array

CHILD_COUNT, CHILD_START = "child_count", "child_start"
"""The variables that make a block of splats a block of nodes."""

MOST_OPACITY = math.exp(24 / math.e)
"""What the greatest alpha, 2, stands for. An opacity of A is drawn as A opaque splats in a pile."""

MOST_HALF = 65_504
"""The largest float16."""

_MOST_LOG_SCALE = 40


def alpha_of(opacity: Array) -> Array:
    piled = np.clip(opacity, 1, MOST_OPACITY)
    return np.where(opacity > 1, (3 + np.sqrt(1 + math.e * np.log(piled))) / 4, opacity)


def opacity_from(alpha: Array) -> Array:
    reach = 4 * np.clip(alpha, 1, 2) - 3
    return np.where(alpha > 1, np.exp((reach * reach - 1) / math.e), alpha)


def lod_size(log_scale: Array, opacity: Array) -> Array:
    """Return the sizes by which Spark opens nodes: the largest over its distance comes first."""
    x, y, z = np.exp(np.minimum(log_scale, _MOST_LOG_SCALE)).T
    return np.asarray(2 / 3 * (x + y + z) * (1 + 2.8 * np.maximum(alpha_of(opacity) - 1, 0)))


def displaced_by_float16(position: Array, log_scale: Array) -> Array:
    """Return which splats Spark's default packing of centres may move by their own size."""
    (x, y, z), (a, b, c) = np.abs(position.T), log_scale.T
    farthest, longest = np.maximum(np.maximum(x, y), z), np.maximum(np.maximum(a, b), c)
    # Rounding moves a coordinate by up to half a step, and a step is 2^-11 to 2^-10 of it.
    most = np.exp(np.minimum(longest, _MOST_LOG_SCALE)) * 2**11
    return np.asarray(farthest > np.minimum(most, MOST_HALF))


def shift_to_zero(position: Array) -> Array:
    """Return a round point amid a bulk that lies twice its length from zero, and else zero.

    It is a multiple of a power of two, so subtracting it from the bulk is exact.
    """
    low, high = np.percentile(position.astype(np.float64), [10, 90], axis=0, method="nearest")
    middle = (low + high) / 2
    length = max((high - low).max(), np.abs(middle).max() / 2**20)
    if np.abs(middle).max() <= 2 * length:
        return np.zeros(3, np.float32)
    step = 2.0 ** math.floor(math.log2(length))
    return np.where(np.abs(middle) > length, np.rint(middle / step) * step, 0).astype(np.float32)
