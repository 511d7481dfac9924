"""Move rows between strided arrays and fixed-width records, with one compiled form for all."""

import math

import numpy as np
from numpy.lib.stride_tricks import as_strided

from splatflow.core.intrinsics import copy_items, prefetch
from splatflow.core.jit import kernel
from splatflow.formats.splat_values import Array

_AHEAD = 32


def flat_rows(values: Array, dtype: type = np.float32) -> tuple[Array, int]:
    """Return 4-byte values as (flat, stride), with row i starting at `flat[i * stride]`.

    Columns of a wider table are not copied. numba compiles a kernel again for each memory layout
    and for read-only input, so every kernel takes this one form.
    """
    width = math.prod(values.shape[1:])
    stride = values.strides[0] // 4
    usable = len(values) > 1 and values.flags.aligned and stride >= width
    if not (usable and values[:1].flags.c_contiguous):
        values, stride = np.require(values, requirements=["C", "A"]), width
    length = max(0, (len(values) - 1) * stride + width) if len(values) else 0
    return as_strided(values, (length,), (4,), writeable=False).view(dtype), stride


def scatter(values: Array, rows: Array, records: Array, slots: Array, column: int) -> None:
    """Copy `values[rows]` into `records[slots]`, from word `column` on."""
    flat, stride = flat_rows(values, np.uint32)
    width = math.prod(values.shape[1:])
    _copy_rows(flat, stride, rows, records.reshape(-1)[column:], records.shape[1], slots, width)


def gather(records: Array, rows: Array, column: int, width: int) -> Array:
    """Return `records[rows, column : column + width]`."""
    taken = np.empty((len(rows), width), np.uint32)
    scatter(records[:, column : column + width], rows, taken, counting(len(rows)), 0)
    return taken


def counting(stop: int) -> Array:
    return np.arange(stop, dtype=np.uint32)


@kernel
def _copy_rows(
    source: Array,
    source_stride: int,
    rows: Array,
    target: Array,
    target_stride: int,
    slots: Array,
    width: int,
) -> None:
    for j in range(len(rows)):
        read = np.uint64(rows[j]) * np.uint64(source_stride)
        write = np.uint64(slots[j]) * np.uint64(target_stride)
        later = np.uint64(rows[min(j + _AHEAD, len(rows) - 1)]) * np.uint64(source_stride)
        prefetch(source, later)
        # A copy of a known length is a move or two, and any other is a call.
        if width == 3:
            copy_items(target, write, source, read, 3)
        elif width == 4:
            copy_items(target, write, source, read, 4)
        elif width == 1:
            target[write] = source[read]
        else:
            copy_items(target, write, source, read, width)
