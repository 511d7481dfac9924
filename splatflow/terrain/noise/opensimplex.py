"""The 2014 OpenSimplex algorithm in two and three dimensions, as one kernel."""

from dataclasses import dataclass
from functools import cache
from itertools import product

import numpy as np
from numpy import uint64
from numpy.typing import NDArray

from splatflow.core.jit import kernel

Doubles = NDArray[np.float64]
Integers = NDArray[np.int64]

RADIUS_SQUARED = 2.0


@dataclass(frozen=True)
class Lattice:
    stretch: float
    squish: float
    divisor: float
    gradients: Doubles  # (256, 3): by the last entry of the permutation that a vertex looks up
    neighbours: Integers  # (n, 3): from a cell's corner to every vertex that can reach into it


@cache
def lattice(dims: int) -> Lattice:
    if dims == 2:
        stretch, squish, divisor = -0.211324865405187, 0.366025403784439, 47
        eight = [(x * a, y * b, 0) for y in (1, -1) for x in (1, -1) for a, b in ((5, 2), (2, 5))]
        gradients = np.array(eight, np.float64)[np.arange(256) // 2 % 8]
    else:
        stretch, squish, divisor = -1 / 6, 1 / 3, 103
        signs = [(x, y, z) for z in (1, -1) for y in (1, -1) for x in (-1, 1)]
        sizes = 4 + 7 * np.eye(3)
        gradients = (np.array(signs)[:, None] * sizes).reshape(24, 3)[np.arange(256) % 24]
    return Lattice(stretch, squish, divisor, gradients, _neighbours(dims, squish))


def _neighbours(dims: int, squish: float) -> Integers:
    # The nearest point of a cell to a vertex has lattice coordinates in sixths.
    inside = np.array(list(product(np.arange(7) / 6, repeat=dims)))
    offsets = np.array(list(product(range(-1, 3), repeat=dims)))
    apart = offsets[:, None] - inside
    apart += squish * apart.sum(axis=2, keepdims=True)
    near = (apart * apart).sum(axis=2).min(axis=1) < RADIUS_SQUARED - 1e-9
    return np.ascontiguousarray(np.pad(offsets[near], ((0, 0), (0, 3 - dims))), np.int64)


def permutation(seed: int) -> Integers:
    def stepped(state: int) -> int:
        return (6364136223846793005 * state + 1442695040888963407 + 2**63) % 2**64 - 2**63

    state = stepped(stepped(stepped(seed)))
    pool, table = list(range(256)), np.empty(256, np.int64)
    for index in range(255, -1, -1):
        state = stepped(state)
        pick = (state + 31) % (index + 1)
        table[index], pool[pick] = pool[pick], pool[index]
    return table


def sample(table: Integers, x: Doubles, y: Doubles, z: Doubles | None = None) -> Doubles:
    """Return the noise on the grid of these coordinates, as (y, x) or (z, y, x)."""
    grid = lattice(2 if z is None else 3)
    planes = np.zeros(1) if z is None else np.array(z)
    order = np.argsort(x, kind="stable")  # so that neighbours in memory share a cell
    out = np.zeros((planes.size, y.size, x.size))
    shape = grid.stretch, grid.squish, 0.0 if z is None else 1.0
    _add_bumps(out, x[order], np.array(y), planes, table, grid.gradients, grid.neighbours, *shape)
    out /= grid.divisor
    if np.any(np.diff(order) != 1):
        out = np.take(out, np.argsort(order), axis=2)
    return out[0] if z is None else out


@kernel
def _add_bumps(
    out: Doubles,
    x: Doubles,
    y: Doubles,
    z: Doubles,
    table: Integers,
    gradients: Doubles,
    neighbours: Integers,
    stretch: float,
    squish: float,
    solid: float,
) -> None:
    """Add each vertex's bump to the run of samples of a row that share a cell.

    A sample meets its vertices in the same order however long its run is, so its bits do not depend
    on the other samples. `solid` is 0 in two dimensions and 1 in three.
    """
    cell_x, cell_y, cell_z = np.empty(x.size), np.empty(x.size), np.empty(x.size)
    for plane in range(z.size):
        for row in range(y.size):
            line, at_y, at_z = out[plane, row], y[row], z[plane]
            for at in range(x.size):
                skew = (x[at] + at_y + at_z) * stretch
                cell_x[at], cell_y[at] = np.floor(x[at] + skew), np.floor(at_y + skew)
                cell_z[at] = np.floor(at_z + skew) * solid
            start = 0
            while start < x.size:
                i, j, k, stop = cell_x[start], cell_y[start], cell_z[start], start + 1
                while (
                    stop < x.size and cell_x[stop] == i and cell_y[stop] == j and cell_z[stop] == k
                ):
                    stop += 1
                skew = (i + j + k) * squish
                corner_x, corner_dy, corner_dz = i + skew, at_y - (j + skew), at_z - (k + skew)
                for n in range(neighbours.shape[0]):
                    di, dj, dk = neighbours[n, 0], neighbours[n, 1], neighbours[n, 2]
                    skew = (di + dj + dk) * squish
                    dy, dz = corner_dy - dj - skew, (corner_dz - dk - skew) * solid
                    room, shift = RADIUS_SQUARED - dy * dy - dz * dz, di + skew
                    gap = max(x[start] - corner_x - shift, -(x[stop - 1] - corner_x - shift), 0.0)
                    if room - gap * gap <= 0:
                        continue
                    entry = table[(table[(int(i) + di) & 255] + int(j) + dj) & 255]
                    if solid:
                        entry = table[(entry + int(k) + dk) & 255]
                    slope = gradients[entry, 0]
                    lift = gradients[entry, 1] * dy + gradients[entry, 2] * dz
                    for at in range(uint64(start), uint64(stop)):
                        dx = x[at] - corner_x - shift
                        fade = room - dx * dx
                        fade = fade * fade if fade > 0 else 0.0
                        line[at] += fade * fade * (slope * dx + lift)
                start = stop
