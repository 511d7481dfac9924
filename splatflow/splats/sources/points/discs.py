"""The disc that stands for a point: as wide as its neighbours are apart, and in their plane."""

import math

import numpy as np

from splatflow.core.jit import inline, kernel
from splatflow.formats.splat_values import Array

WIDTH = 5
"""A disc is the logs of its radius and thickness, and w, x and y of its quaternion. z is 0."""

# A standard deviation, in mean spacings. Points at random then let about 1% of the light through.
_COVER = 0.9
_THINNEST, _SHRUNK = 0.1, 0.6


def radius_within(distance: float, count: int) -> float:
    """Return the radius of the discs on a surface that has `count` points within a distance."""
    return _COVER * distance * math.sqrt(math.pi / count)


def discs_of(moments: Array, least: float, usual: float) -> Array:
    """Take those of each point's neighbours. One with next to none gets the usual radius."""
    discs = np.empty((len(moments), WIDTH), np.float32)
    _fit(moments, least, usual, discs)
    return discs


@inline
def _cross(
    a: float, b: float, c: float, d: float, e: float, f: float
) -> tuple[float, float, float, float]:
    """Return the squared length of a cross product, and that product."""
    x, y, z = b * f - c * e, c * d - a * f, a * e - b * d
    return x * x + y * y + z * z, x, y, z


@kernel
def _fit(moments: Array, least: float, usual: float, discs: Array) -> None:
    for row in range(len(moments)):
        # About their own mean, so that a stray point is as small as those that it is near.
        count, sx, sy, sz, xx, yy, zz, xy, xz, yz = moments[row]
        share = 1 / max(count, 1.0)
        xx, yy, zz = xx - sx * sx * share, yy - sy * sy * share, zz - sz * sz * share
        xy, xz, yz = xy - sx * sy * share, xz - sx * sz * share, yz - sy * sz * share
        trace, thickness, nx, ny, nz = max(xx + yy + zz, 0.0), 1.0, 0.0, 0.0, 1.0
        # Points that fill a circle have half its squared radius as their variance.
        radius = (
            max(_COVER * math.sqrt(2 * math.pi * trace) * share, least) if count >= 3 else usual
        )
        if trace > 0 and count >= 3:
            xx, yy, zz = xx / trace, yy / trace, zz / trace
            xy, xz, yz = xy / trace, xz / trace, yz / trace
            minors = xx * yy + yy * zz + zz * xx - xy * xy - xz * xz - yz * yz
            volume = xx * (yy * zz - yz * yz) - xy * (xy * zz - yz * xz) + xz * (xy * yz - yy * xz)
            thin = 0.0
            for _ in range(5):  # Newton's steps from 0 rise to the least eigenvalue.
                slope = max((3 * thin - 2) * thin + minors, 1e-9)
                thin = thin + (volume - ((thin - 1) * thin + minors) * thin) / slope
            thin = min(max(thin, 0.0), 1 / 3)
            # Points that fill a volume, as in foliage, hide one another in depth too.
            radius = max(radius * (1 - _SHRUNK * (3 * thin) ** 2), least)
            gap = math.sqrt(max((1 - thin) ** 2 - 4 * (minors - thin * (1 - thin)), 0.0))
            # Along a wire no direction is the normal, so its points are round.
            ratio = (thin + 1e-3) / (max(1 - thin - gap, 0.0) / 2 + 1e-3)
            thickness = min(max(math.sqrt(ratio), _THINNEST), 1.0)
            xx, yy, zz = xx - thin, yy - thin, zz - thin
            best = _cross(xx, xy, xz, xy, yy, yz)
            second, third = _cross(xx, xy, xz, xz, yz, zz), _cross(xy, yy, yz, xz, yz, zz)
            if max(second[0], third[0]) > best[0]:
                best = second if second[0] > third[0] else third
            if best[0] > 1e-24:
                length = math.copysign(math.sqrt(best[0]), best[3])
                nx, ny, nz = best[1] / length, best[2] / length, best[3] / length
        length = math.sqrt(2 + 2 * nz)
        discs[row, 0], discs[row, 1] = math.log(radius), math.log(radius * thickness)
        discs[row, 2], discs[row, 3], discs[row, 4] = (1 + nz) / length, -ny / length, nx / length
