"""How far points are from a piece, which has no simple shape."""

import numpy as np

from splatflow.core.jit import kernel
from splatflow.formats.splat_values import Array

_PROBES, _BATCH = 2048, 1024


def probes_of(position: Array) -> Array:
    """Return a sample of splats that are in a spatial order."""
    return position[:: -(-len(position) // _PROBES)].astype(np.float64)


def distances(points: Array, probes: Array) -> Array:
    """Return the distance from each point to the nearest probe."""
    squares = np.full(len(points), np.inf)
    x, y, z = (np.array(points[:, axis], np.float64) for axis in range(3))
    _least_squares(x, y, z, np.array(probes, np.float64, order="C"), squares)
    return np.asarray(np.sqrt(squares))


@kernel
def _least_squares(xs: Array, ys: Array, zs: Array, probes: Array, squares: Array) -> None:
    for start in range(0, len(squares), _BATCH):
        x, y, z, found = xs[start:], ys[start:], zs[start:], squares[start : start + _BATCH]
        for probe in range(len(probes)):
            a, b, c = probes[probe, 0], probes[probe, 1], probes[probe, 2]
            for j in range(len(found)):
                square = (x[j] - a) * (x[j] - a) + (y[j] - b) * (y[j] - b) + (z[j] - c) * (z[j] - c)
                so_far = found[j]
                found[j] = square if square < so_far else so_far
