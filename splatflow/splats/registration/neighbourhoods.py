"""Weighted sums over the points within a radius of each of many places."""

from typing import NamedTuple

import numpy as np

from splatflow.core.jit import inline, kernel
from splatflow.formats.splat_values import Array

SHELLS, HARMONICS = 3, 16
FIELDS = 5
"""Surface, height over the local plane, lightness and two hues."""

_MOST_NEIGHBOURS = 4096
_FARTHEST_BUCKET = 2.0**30


class Moments(NamedTuple):
    """Of the points around each place, with lengths in radii."""

    weight: Array
    splats: Array
    """How many sampled splats they stand for. Those near the rim count less."""
    middle: Array
    """From the place."""
    covariance: Array
    colour: Array
    slope: Array
    """Of each channel of that colour, as the place moves."""

    def part(self, rows: Array) -> "Moments":
        return Moments(*(values[rows] for values in self))

    @property
    def normal(self) -> Array:
        return np.asarray(np.linalg.eigh(self.covariance)[1][:, :, 0])


class Neighbourhoods:
    """Points in a hash table of buckets. A row is x, y, z, weight, splats and three colours."""

    def __init__(self, points: Array, reach: float) -> None:
        size = max(1024, 1 << len(points).bit_length())
        # With these strides, no two of the 27 buckets around a place share a slot.
        strides = np.array([int(0.2871 * size) | 1, int(0.0731 * size) | 1, 1])
        x, y, z = np.floor(points[:, :3].T / np.float64(reach)).astype(np.int64)
        slots = (x * strides[0] + y * strides[1] + z) & size - 1
        starts = np.concatenate([[0], np.bincount(slots, minlength=size).cumsum()])
        order = np.sort(slots << 32 | np.arange(len(slots))) & 2**32 - 1  # Stable, and quick.
        self._table = points.take(order, axis=0), starts, strides, float(reach)

    def weights(self, places: Array, radius: float) -> Array:
        """Return only the first of the `moments`, which is much quicker."""
        found = np.zeros(len(places))
        _weights(*self._table, np.ascontiguousarray(places, float), float(radius), found)
        return found

    def moments(self, places: Array, radius: float) -> Moments:
        """`radius` is at most the reach."""
        found = np.zeros((len(places), 26))
        _moments(*self._table, np.ascontiguousarray(places, float), float(radius), found)
        covariance, slope = found[:, 5:14].reshape(-1, 3, 3), found[:, 17:].reshape(-1, 3, 3)
        return Moments(found[:, 0], found[:, 1], found[:, 2:5], covariance, found[:, 14:17], slope)

    def harmonics(self, places: Array, radius: float, around: Moments) -> Array:
        """Return the spherical harmonics up to degree 3 of each field, in each of three shells."""
        found = np.zeros((len(places), FIELDS * SHELLS, HARMONICS), np.float32)
        normal = around.normal
        height = (normal * around.middle).sum(axis=1)
        local = np.column_stack([places, normal, height, around.colour])
        _harmonics(*self._table, np.ascontiguousarray(local), float(radius), found)
        return found


@inline
def _gather(
    points: Array,
    starts: Array,
    strides: Array,
    reach: float,
    place: Array,
    radius: float,
    rows: Array,
) -> int:
    x, y, z = place[0], place[1], place[2]
    if not abs(x) + abs(y) + abs(z) < _FARTHEST_BUCKET * reach:
        return 0
    home = int(np.floor(x / reach)) * strides[0] + int(np.floor(y / reach)) * strides[1]
    home, count = home + int(np.floor(z / reach)), 0
    for near in range(27):
        step = (near // 9 - 1) * strides[0] + (near // 3 % 3 - 1) * strides[1] + near % 3 - 1
        slot = np.uint64((home + step) & (len(starts) - 2))
        for row in range(np.uint64(starts[slot]), np.uint64(starts[slot + np.uint64(1)])):
            a, b, c = points[row, 0] - x, points[row, 1] - y, points[row, 2] - z
            rows[np.uint64(count)] = row
            count += (a * a + b * b + c * c < radius * radius) & (count < _MOST_NEIGHBOURS)
    return count


@kernel
def _weights(
    points: Array,
    starts: Array,
    strides: Array,
    reach: float,
    places: Array,
    radius: float,
    found: Array,
) -> None:
    rows = np.empty(_MOST_NEIGHBOURS + 1, np.uint64)
    for at in range(len(places)):
        for near in range(_gather(points, starts, strides, reach, places[at], radius, rows)):
            taper = 1.0
            for i in range(3):
                taper -= ((points[rows[near], i] - places[at, i]) * (1 / radius)) ** 2
            found[at] += points[rows[near], 3] * taper * taper


@kernel
def _moments(
    points: Array,
    starts: Array,
    strides: Array,
    reach: float,
    places: Array,
    radius: float,
    found: Array,
) -> None:
    rows, offset, pull = np.empty(_MOST_NEIGHBOURS + 1, np.uint64), np.empty(3), np.empty(3)
    for at in range(len(places)):
        sums = found[at]
        pull[0] = pull[1] = pull[2] = 0.0
        for near in range(_gather(points, starts, strides, reach, places[at], radius, rows)):
            row, taper = rows[near], 1.0
            for i in range(3):
                offset[i] = (points[row, i] - places[at, i]) * (1 / radius)
                taper -= offset[i] * offset[i]
            weight, derivative = points[row, 3] * taper * taper, 4 * points[row, 3] * taper
            sums[0] += weight
            sums[1] += points[row, 4] * taper
            for i in range(3):
                sums[2 + i] += weight * offset[i]
                sums[14 + i] += weight * points[row, 5 + i]
                pull[i] += derivative * offset[i]
                for j in range(3):
                    sums[5 + 3 * i + j] += weight * offset[i] * offset[j]
                    sums[17 + 3 * i + j] += derivative * points[row, 5 + i] * offset[j]
        if sums[0] > 0:
            for i in range(2, 26):
                sums[i] /= sums[0]
            for i in range(3):
                for j in range(3):
                    sums[5 + 3 * i + j] -= sums[2 + i] * sums[2 + j]
                    sums[17 + 3 * i + j] -= sums[14 + i] * pull[j] / sums[0]


@kernel
def _harmonics(
    points: Array,
    starts: Array,
    strides: Array,
    reach: float,
    local: Array,
    radius: float,
    found: Array,
) -> None:
    rows = np.empty(_MOST_NEIGHBOURS + 1, np.uint64)
    basis, fields = np.empty(HARMONICS, np.float32), np.empty(FIELDS)
    shelled = np.empty(SHELLS * HARMONICS, np.float32)
    for at in range(len(local)):
        place, sums = local[at], np.zeros(FIELDS * SHELLS * HARMONICS, np.float32)
        for near in range(_gather(points, starts, strides, reach, place, radius, rows)):
            row = rows[near]
            x = (points[row, 0] - place[0]) * (1 / radius)
            y = (points[row, 1] - place[1]) * (1 / radius)
            z = (points[row, 2] - place[2]) * (1 / radius)
            fields[0], fields[1] = 1.0, x * place[3] + y * place[4] + z * place[5] - place[6]
            for i in range(3):
                fields[2 + i] = points[row, 5 + i] - place[7 + i]
            square = x * x + y * y + z * z
            # Directions shrink to nothing at the centre, where the least shift would turn them.
            shrink, far = 1 / np.sqrt(square + 0.02), np.sqrt(square)
            x, y, z = x * shrink, y * shrink, z * shrink
            xx, yy, zz = x * x, y * y, z * z
            basis[0], basis[1], basis[2], basis[3] = 1.0, x, y, z
            basis[4], basis[5], basis[6] = 1.732 * x * y, 1.732 * y * z, 1.732 * x * z
            basis[7], basis[8] = 0.866 * (xx - yy), zz - 0.5 * (xx + yy)
            basis[9], basis[10] = 0.7906 * y * (3 * xx - yy), 0.7906 * x * (xx - 3 * yy)
            basis[11], basis[12] = 3.873 * x * y * z, 1.9365 * z * (xx - yy)
            basis[13], basis[14] = 0.6124 * y * (4 * zz - xx - yy), 0.6124 * x * (4 * zz - xx - yy)
            basis[15] = z * (zz - 1.5 * (xx + yy))
            for shell in range(SHELLS):
                tent = max(1 - abs(far - 0.1 - 0.3 * shell) * (1 / 0.3), 0.0)
                weight = np.float32(points[row, 3] * tent)
                for k in range(HARMONICS):
                    shelled[shell * HARMONICS + k] = weight * basis[k]
            for field in range(FIELDS):
                value = np.float32(fields[field])
                for k in range(SHELLS * HARMONICS):
                    sums[field * SHELLS * HARMONICS + k] += value * shelled[k]
        for i in range(FIELDS * SHELLS):
            for k in range(HARMONICS):
                found[at, i, k] = sums[i * HARMONICS + k]
