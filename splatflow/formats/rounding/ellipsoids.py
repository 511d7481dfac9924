"""Choose among the 24 ways to write one ellipsoid, by naming and pointing its axes differently.

The way that turns least keeps every rotation near the identity, and gives neighbours on one surface
the same thin axis. Both make a file smaller, and the splat is the same.
"""

import itertools
import math
from typing import Any, NamedTuple

import numpy as np
from numpy import float32 as f32

from splatflow.core.intrinsics import copy_items, prefetch
from splatflow.core.jit import kernel
from splatflow.formats.splat_values import Array
from splatflow.formats.strided import flat_rows

# How many of the ways may be taken. Each set holds those before it.
AS_GIVEN, SAME_SCALES, SAME_THIRD, ANY_WAY = 1, 4, 8, 24
FLAT_LOG_SCALE = -30.0
"""Stands for -inf, which JSON cannot hold, and for anything smaller: 1e-13 is flat at any scale."""

_TILE = 256
_W, _X, _Y, _Z, _WAYS, _MOST, _BEST, _CHOSEN = range(0, 8 * _TILE, _TILE)
"""Where each column starts in a tile. The chosen turns are rows of four instead."""


def _turns_of_a_cube() -> tuple[Array, Array]:
    """Return them as quaternions, and for each the old axes that become x, y and z."""
    turns = []
    for signs in itertools.product((1, 0, -1), repeat=4):
        if (used := np.count_nonzero(signs)) in (1, 2, 4) and next(filter(None, signs)) > 0:
            w, x, y, z = turn = np.divide(signs, math.sqrt(used))
            cross = np.array([[0, -z, y], [z, 0, -x], [-y, x, 0]])
            axes = abs(np.eye(3) + 2 * w * cross + 2 * cross @ cross).argmax(axis=0).tolist()
            turns.append((axes[2] != 2, axes, -signs[0], turn.tolist()))
    turns.sort()
    return np.array([at[3] for at in turns], f32), np.array([at[1] for at in turns], np.uint8)


_TURNS, _AXES = _turns_of_a_cube()


class Lattice(NamedTuple):
    """A format's quaternions. Three of their parts have whole codes, `abs(part) * steps + zero`."""

    steps: float
    zero: float
    may_store_w: bool
    ways: int
    """Those that keep such a quaternion on the lattice."""


_NO_LATTICE = Lattice(0.0, 0.5, False, AS_GIVEN)


def least_turned(
    rotation: Array, log_scale: Array, ways: int, lattice: Lattice = _NO_LATTICE
) -> tuple[Array, Array]:
    """Return the same splats as unit quaternions with the largest w, and log scales.

    `ways` is one of the sets. A flat third axis stays third, where viewers of 2DGS expect it, and
    what is on the `lattice` stays on it. An invalid quaternion comes back with a NaN.
    """
    count = len(rotation)
    turned, scales = np.empty((count, 4), f32), np.empty((count, 3), f32)
    given: list[Any] = [
        *flat_rows(np.asarray(rotation, f32)),
        *flat_rows(np.asarray(log_scale, f32)),
    ]
    given += [ways, *lattice, turned.reshape(-1), scales.reshape(-1)]
    _turn(*given)
    return turned, scales


@kernel
def _turn(
    rotation: Array,
    stride: int,
    log_scale: Array,
    scale_stride: int,
    ways: int,
    steps: float,
    zero: float,
    may_store_w: bool,
    lattice_ways: int,
    turned: Array,
    scales: Array,
) -> None:
    u, tile, count = np.uint64, np.zeros(_CHOSEN + 4 * _TILE, np.float32), len(turned) // 4
    for start in range(0, count, _TILE):
        rows = min(_TILE, count - start)
        for at in range(rows):
            row = start + at
            for part in range(4):
                tile[_W + part * _TILE + at] = rotation[u(row * stride + part)]
            tile[_WAYS + at] = log_scale[u(row * scale_stride + 2)]
        for at in range(_TILE):
            whole = 0
            for part in range(4):
                code = abs(tile[_W + part * _TILE + at]) * f32(steps) + f32(zero)
                whole += (abs(code - np.rint(code)) < f32(0.002)) & (may_store_w | (part > 0))
            limit = f32(ANY_WAY if tile[_WAYS + at] > FLAT_LOG_SCALE else SAME_THIRD)
            tile[_WAYS + at] = min(limit, f32(lattice_ways) if whole >= 3 else f32(ways))
            # In float64, since the squares of a valid float32 quaternion may underflow or overflow.
            w, x = np.float64(tile[_W + at]), np.float64(tile[_X + at])
            y, z = np.float64(tile[_Y + at]), np.float64(tile[_Z + at])
            unit = 1 / math.sqrt(w * w + x * x + y * y + z * z)
            tile[_W + at], tile[_X + at], tile[_Y + at] = w * unit, x * unit, y * unit
            tile[_Z + at], tile[_MOST + at] = z * unit, -1
        for way in range(min(max(ways, lattice_ways), ANY_WAY)):
            s, a, b, c = _TURNS[way, 0], _TURNS[way, 1], _TURNS[way, 2], _TURNS[way, 3]
            for at in range(_TILE):
                own = tile[_W + at] * s - tile[_X + at] * a - tile[_Y + at] * b - tile[_Z + at] * c
                own = abs(own) if f32(way) < tile[_WAYS + at] else f32(-1)
                most, best = tile[_MOST + at], tile[_BEST + at]
                tile[_MOST + at], tile[_BEST + at] = (
                    max(own, most),
                    f32(way) if own > most else best,
                )
        for at in range(rows):
            best, row = u(np.int32(tile[_BEST + at])), start + at
            prefetch(rotation, (row + _TILE) * stride)
            copy_items(tile, _CHOSEN + 4 * at, _TURNS, u(4) * best, 4)
            for axis in range(3):
                scales[u(3 * row + axis)] = log_scale[u(row * scale_stride + _AXES[best, axis])]
        for at in range(_TILE):
            s, a = tile[_CHOSEN + 4 * at], tile[_CHOSEN + 4 * at + 1]
            b, c = tile[_CHOSEN + 4 * at + 2], tile[_CHOSEN + 4 * at + 3]
            p, i, j, k = tile[_W + at], tile[_X + at], tile[_Y + at], tile[_Z + at]
            real = p * s - i * a - j * b - k * c
            sign = np.copysign(f32(1), real)
            tile[_CHOSEN + 4 * at] = sign * real
            tile[_CHOSEN + 4 * at + 1] = sign * (p * a + i * s + j * c - k * b)
            tile[_CHOSEN + 4 * at + 2] = sign * (p * b + j * s + k * a - i * c)
            tile[_CHOSEN + 4 * at + 3] = sign * (p * c + k * s + i * b - j * a)
        copy_items(turned, 4 * start, tile, _CHOSEN, 4 * rows)
