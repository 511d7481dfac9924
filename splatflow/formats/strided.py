"""Move rows between strided arrays and fixed-width records, with one compiled form for all."""

import math
from collections.abc import Sequence

import numpy as np

from splatflow.core.intrinsics import copy_items, prefetch
from splatflow.core.jit import kernel
from splatflow.formats.splat_values import Array

_TILE = 32


def flat_rows(values: Array, dtype: type = np.float32) -> tuple[Array, int]:
    """Return 4-byte values as (flat, stride), with row i starting at `flat[i * stride]`.

    Columns of a wider table are not copied. numba compiles a kernel again for each memory layout
    and for read-only input, so every kernel takes this one form.
    """
    if values.flags.c_contiguous and values.flags.aligned:
        flat: Array = values.reshape(-1).view(dtype)
        flat.flags.writeable = False
        return flat, math.prod(values.shape[1:])
    count, width, stride = len(values), math.prod(values.shape[1:]), values.strides[0] // 4
    usable = count > 1 and values.flags.aligned and stride >= width
    if not (usable and values[:1].flags.c_contiguous):
        values, stride = np.require(values, requirements=["C", "A"]), width
    length = (count - 1) * stride + width if count else 0
    return np.asarray(_Flat(values, length, dtype)), stride


class _Flat:
    """A third of the work of `as_strided`, which counts because it holds Python's lock."""

    def __init__(self, values: Array, length: int, dtype: type) -> None:
        self._keeps_alive, kind = values, np.dtype(dtype).str
        data = values.ctypes.data, True
        self.__array_interface__ = {"version": 3, "shape": (length,), "typestr": kind, "data": data}


def scatter(tables: Sequence[tuple[int, Array]], rows: Array, records: Array, slots: Array) -> None:
    """Copy `values[rows]` into `records[slots]` from word `first` on, for each (first, values)."""
    flats = [flat_rows(values, np.uint32) for _, values in tables]
    moves = [
        (_place(flat, records), stride, first, records.shape[1], math.prod(values.shape[1:]))
        for (first, values), (flat, stride) in zip(tables, flats, strict=True)
    ]
    _copy_rows(records.reshape(-1), np.array(moves), rows, slots)


def gather(records: Array, rows: Array, *spans: tuple[int, int]) -> list[Array]:
    """Return `records[rows, first : first + width]` for each (first, width)."""
    flat, stride = np.require(records, np.uint32, ["C", "A", "W"]).reshape(-1), records.shape[1]
    taken = [np.empty((len(rows), width), np.uint32) for _, width in spans]
    moves = [
        (first, stride, _place(table, flat), width, width)
        for (first, width), table in zip(spans, taken, strict=True)
    ]
    _copy_rows(flat, np.array(moves), rows, counting(len(rows)))
    return taken


def _place(array: Array, origin: Array) -> int:
    return int(array.ctypes.data - origin.ctypes.data) // 4


def counting(stop: int) -> Array:
    return np.arange(stop, dtype=np.uint32)


@kernel
def _copy_rows(origin: Array, moves: Array, rows: Array, slots: Array) -> None:
    """A move is the start and stride of a source, the same of a target, and a width.

    Starts count words from `origin` and may lie in any array, so that one call does every variable
    of a tile of rows while they are in cache.
    """
    for start in range(0, len(rows), _TILE):
        stop = min(start + _TILE, len(rows))
        for move in range(len(moves)):
            source, source_stride = moves[move, 0], moves[move, 1]
            target, target_stride, width = moves[move, 2], moves[move, 3], moves[move, 4]
            if move in (0, len(moves) - 1):
                for j in range(np.uint64(stop), np.uint64(min(stop + _TILE, len(rows)))):
                    prefetch(origin, source + rows[j] * source_stride)
                    prefetch(origin, target + slots[j] * target_stride)
            for j in range(np.uint64(start), np.uint64(stop)):
                read, write = source + rows[j] * source_stride, target + slots[j] * target_stride
                # A copy of a known length is a move or two, and any other is a call.
                if width == 3:
                    copy_items(origin, write, origin, read, 3)
                elif width == 4:
                    copy_items(origin, write, origin, read, 4)
                elif width == 1:
                    copy_items(origin, write, origin, read, 1)
                else:
                    copy_items(origin, write, origin, read, width)
