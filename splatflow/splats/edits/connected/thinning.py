"""Thin a cloud to one splat a cell, in a table of bounded size.

Cells come in levels, each twice as wide as the one before. A splat goes in a cell about as wide as
itself, so near and far parts of a scan are each held at their own scale. The most opaque splat of
a cell stands for it, and a mask says which of its 4 x 4 x 4 voxels hold any. When the table is
full its finest level is merged into the next, so the result depends on the set of splats alone.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from splatflow.core.jit import kernel
from splatflow.formats.splat_values import Array, Block
from splatflow.formats.strided import flat_rows

COLUMNS: dict[str, int | slice] = {
    "opacity_logit": 0,
    "position": slice(1, 4),
    "log_scale": slice(4, 7),
    "rotation": slice(7, 11),
}
"""A splat as a row of float32. The row that sorts last stands for its cell."""
CELL_BYTES = 3 * 8 + 11 * 4
TABLE_BYTES_PER_CELL = CELL_BYTES + 4 * 4
KEY_BITS = 19
"""For each of x, y and z, below the level."""
NO_CELL = -1

_LEVELS, _MIDDLE = 64, 1 << KEY_BITS - 1
# A splat is haze if it is all but invisible, or if it is faint and larger than a cell of level 0.
_INVISIBLE_LOGIT, _FAINT_LOGIT = -3.9, -1.4


@dataclass(frozen=True)
class Lattice:
    centre: tuple[float, float, float]
    unit: float
    """The side of a cell of level 0."""
    finest: int = 0
    """The lowest level in use."""

    @property
    def cell(self) -> float:
        return self.unit * 2.0**self.finest

    def locate(self, block: Block) -> tuple[Array, Array]:
        """Return each splat's key, which is `NO_CELL` if it is not finite, and its voxel's bit."""
        keys, masks = np.empty((2, len(block["position"])), np.int64)
        frame = np.array([*self.centre, self.unit, math.log(self.unit)])
        columns = (*flat_rows(block["position"]), *flat_rows(block["log_scale"]))
        _locate(*columns, frame, self.finest, keys, masks)
        return keys, masks


class Thinned(NamedTuple):
    """Cells, in no order."""

    keys: Array
    masks: Array
    """Bit 16 x + 4 y + z is set if that voxel holds a splat that is not haze."""
    counts: Array
    rows: Array

    @classmethod
    def empty(cls, cells: int) -> "Thinned":
        keys, masks, counts = (np.empty(cells, np.int64) for _ in range(3))
        return cls(keys, masks, counts, np.empty((cells, 11), np.float32))

    @property
    def block(self) -> Block:
        return {name: self.rows[:, at] for name, at in COLUMNS.items()}


class CellTable:
    """A hash table of at most `most` cells, which must be 8 or more."""

    def __init__(self, lattice: Lattice, most: int) -> None:
        self.lattice, self._cells, self._used = lattice, Thinned.empty(most), 0
        self._slots = np.full(2 << (most - 1).bit_length(), -1, np.int32)

    @property
    def thinned(self) -> Thinned:
        return Thinned(*(column[: self._used] for column in self._cells))

    def add(self, block: Block, wanted: Array) -> None:
        keys, masks = self.lattice.locate(block)
        logit = block["opacity_logit"]
        faint = np.flatnonzero(logit < _FAINT_LOGIT)
        x, y, z = (block["log_scale"][faint] > math.log(self.lattice.unit)).T
        masks[faint[x | y | z | (logit[faint] < _INVISIBLE_LOGIT)]] = 0
        self._insert(keys, masks, wanted.astype(np.int64), block)

    def merge(self, other: Thinned) -> None:
        """Add the cells of a table whose finest level is no higher."""
        self._insert(other.keys, other.masks, other.counts, other.block)

    def _insert(self, keys: Array, masks: Array, counts: Array, block: Block) -> None:
        flats, strides = zip(*(flat_rows(block[name]) for name in COLUMNS), strict=True)
        done = 0
        while True:
            table = self.lattice.finest, self._slots, *self._cells, self._used
            done, self._used = _insert(keys, masks, counts, flats, strides, done, *table)
            if done == len(keys):
                return
            # In place, since no cell is written before it has been read.
            held, self._used, self._slots[:] = self.thinned, 0, -1
            self.lattice = replace(self.lattice, finest=self.lattice.finest + 1)
            self.merge(held)


@kernel
def _locate(
    position: Array,
    step: int,
    scale: Array,
    stride: int,
    frame: Array,
    finest: int,
    keys: Array,
    masks: Array,
) -> None:
    per_unit, one, two = 1 / frame[3], np.uint64(1), np.uint64(2)
    for row in range(len(keys)):
        at, sizes = np.uint64(row * step), np.uint64(row * stride)
        x, y = (position[at] - frame[0]) * per_unit, (position[at + one] - frame[1]) * per_unit
        z = (position[at + two] - frame[2]) * per_unit
        longest = max(scale[sizes], scale[sizes + one], scale[sizes + two])
        doublings = (longest - frame[4]) * (1 / math.log(2))
        keys[row], masks[row] = NO_CELL, 0
        if doublings < _LEVELS - 5 and abs(x) + abs(y) + abs(z) < 2.0 ** (_LEVELS - 5):
            level = max(finest, int(max(doublings + 1, 0.0)))
            i, j, k = math.floor(4 * x), math.floor(4 * y), math.floor(4 * z)
            # Judged on integers, so that all the splats of a cell agree.
            while (i ^ i >> 63 | j ^ j >> 63 | k ^ k >> 63) >> level >= 4 * (_MIDDLE >> 1):
                level += 1
            i, j, k = i >> level, j >> level, k >> level
            key = ((level << KEY_BITS) + _MIDDLE + (i >> 2) << KEY_BITS) + _MIDDLE + (j >> 2)
            keys[row] = (key << KEY_BITS) + _MIDDLE + (k >> 2)
            masks[row] = 1 << 16 * (i & 3) + 4 * (j & 3) + (k & 3)


@kernel
def _insert(
    keys: Array,
    masks: Array,
    counts: Array,
    columns: tuple[Array, ...],
    strides: tuple[int, ...],
    start: int,
    finest: int,
    slots: Array,
    held_keys: Array,
    held_masks: Array,
    held_counts: Array,
    held_rows: Array,
    used: int,
) -> tuple[int, int]:
    """Add rows from `start` until the table is full. Return the next row, and the cells in use."""
    u, last = np.uint64, len(slots) - 1
    for row in range(start, len(keys)):
        key, mask, count = keys[row], masks[row], counts[row]
        if key == NO_CELL or not count:
            continue
        for level in range(key >> 3 * KEY_BITS, finest):
            parent, corner, voxels = level + 1, 0, 0
            for axis in range(3):
                place = key >> (2 - axis) * KEY_BITS & 2 * _MIDDLE - 1
                parent = (parent << KEY_BITS) + (place + _MIDDLE >> 1)
                corner = 4 * corner + 2 * (place & 1)
            for eighth in range(8):
                near = 16 * (eighth >> 2) + 4 * (eighth >> 1 & 1) + (eighth & 1)
                voxels |= (mask >> 2 * near & 0x330033 != 0) << corner + near
            key, mask = parent, voxels
        slot = np.int64((u(key) ^ u(key) >> u(29)) * u(0x9E3779B97F4A7C15) >> u(33)) & last
        while slots[slot] >= 0 and held_keys[slots[slot]] != key:
            slot = slot + 1 & last
        cell = np.int64(slots[slot])
        wins = cell < 0
        if wins:
            if used == len(held_keys):
                return row, used
            cell, used = np.int64(used), used + 1
            slots[slot], held_keys[cell], held_masks[cell], held_counts[cell] = cell, key, 0, 0
        held_masks[cell] |= mask
        held_counts[cell] += count
        for at in range(11):
            column = min((at + 2) // 3, 3)
            value = columns[column][row * strides[column] + at - max(3 * column - 2, 0)]
            value = value if value == value else np.float32(-np.inf)  # NaN sorts first.
            if not wins and value < held_rows[cell, at]:
                break
            wins |= value > held_rows[cell, at]
            held_rows[cell, at] = value
    return len(keys), used
