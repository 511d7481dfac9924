"""Replace each group of splats by the one Gaussian that has its mean, covariance and colour.

Splats are weighed by how much they show: their opacity and their area as seen from all around.
"""

import math

import numpy as np
from numpy.typing import NDArray

from splatflow.core.jit import inline, kernel
from splatflow.formats.splat_values import Block

Table = NDArray[np.float64]

# The columns of a shape table. The first six hold the covariance: xx, yy, zz, xy, xz, yz.
OPACITY = 6
LOG_SIZE = 7

# Past this, a fourth power of a scale would leave float64.
_LOG_SCALE_LIMIT = 40.0
# Viewers blur a splat by a fraction of a pixel, so a needle shows more than its area suggests.
_NEEDLE_AREA = 0.006
_MOST_OPAQUE = 0.9999
_GROWTH_POWER = 0.4


def shapes_of(block: Block) -> Table:
    """Return each splat's covariance, its opacity and the log of its longest axis."""
    shapes = np.empty((len(block["position"]), 8))
    _fill_shapes(block["log_scale"], block["rotation"], block["opacity_logit"], shapes)
    return shapes


def merge_groups(block: Block, shapes: Table, group: NDArray[np.int32], count: int) -> Block:
    """Return `count` splats, of which splat i stands for the rows whose `group` is i.

    A splat that is alone in its group comes back bit for bit.
    """
    share = np.empty(len(group))
    sums = np.zeros((count, 11))
    _sum_groups(block["position"], shapes, group, share, sums)
    first = np.empty(count, np.int64)
    members = np.zeros(count, np.int64)
    _count_members(group, first, members)

    merged = {name: values.take(first, axis=0) for name, values in block.items()}
    _fit(
        sums,
        members,
        merged["position"],
        merged["log_scale"],
        merged["rotation"],
        merged["opacity_logit"],
    )
    for name in block.keys() & {"sh_dc", "sh_rest"}:
        colours = block[name].reshape(len(group), -1)
        mean = np.zeros((count, colours.shape[1]))
        _add_shares(colours, group, share, mean)
        merged[name] = mean.astype(np.float32).reshape(merged[name].shape)

    # A cloud of discs (2DGS) stays one: its viewers ignore the third scale.
    solid = block["log_scale"][:, 2] > -np.inf
    if not solid.all():
        merged["log_scale"][np.bincount(group[solid], minlength=count) == 0, 2] = -np.inf
    return merged


@inline
def _area(xx: float, yy: float, zz: float, xy: float, xz: float, yz: float) -> float:
    """Return a measure of the mean projected area: for a disc, about the product of its axes."""
    minors = xx * yy + xx * zz + yy * zz - xy * xy - xz * xz - yz * yz
    return math.sqrt(max(minors, 0.0) + _NEEDLE_AREA * (xx + yy + zz) ** 2)


@inline
def _limited(log_scale: float) -> float:
    return min(max(log_scale, -_LOG_SCALE_LIMIT), _LOG_SCALE_LIMIT)


@kernel
def _fill_shapes(
    log_scale: NDArray[np.float32],
    rotation: NDArray[np.float32],
    opacity_logit: NDArray[np.float32],
    shapes: Table,
) -> None:
    for row in range(len(shapes)):
        w, x = np.float64(rotation[row, 0]), np.float64(rotation[row, 1])
        y, z = np.float64(rotation[row, 2]), np.float64(rotation[row, 3])
        s = 2 / (w * w + x * x + y * y + z * z)
        ax, ay, az = 1 - s * (y * y + z * z), s * (x * y + w * z), s * (x * z - w * y)
        bx, by, bz = s * (x * y - w * z), 1 - s * (x * x + z * z), s * (y * z + w * x)
        cx, cy, cz = s * (x * z + w * y), s * (y * z - w * x), 1 - s * (x * x + y * y)
        log_a, log_b = _limited(log_scale[row, 0]), _limited(log_scale[row, 1])
        log_c = _limited(log_scale[row, 2])
        a, b, c = math.exp(2 * log_a), math.exp(2 * log_b), math.exp(2 * log_c)
        shapes[row, 0] = a * ax * ax + b * bx * bx + c * cx * cx
        shapes[row, 1] = a * ay * ay + b * by * by + c * cy * cy
        shapes[row, 2] = a * az * az + b * bz * bz + c * cz * cz
        shapes[row, 3] = a * ax * ay + b * bx * by + c * cx * cy
        shapes[row, 4] = a * ax * az + b * bx * bz + c * cx * cz
        shapes[row, 5] = a * ay * az + b * by * bz + c * cy * cz
        # Never quite zero, so that a group of invisible splats still has a mean.
        shapes[row, OPACITY] = 1 / (1 + math.exp(min(-np.float64(opacity_logit[row]), 40.0)))
        shapes[row, LOG_SIZE] = max(log_a, max(log_b, log_c))


@kernel
def _sum_groups(
    position: NDArray[np.float32],
    shapes: Table,
    group: NDArray[np.int32],
    share: Table,
    sums: Table,
) -> None:
    """Fill `sums` with each group's covariance (0 to 5), mean (6 to 8), coverage and weight."""
    for row in range(len(group)):
        s = shapes[row]
        coverage = s[OPACITY] * _area(s[0], s[1], s[2], s[3], s[4], s[5])
        # An opaque splat also hides what it overlaps, so it counts for more than its coverage.
        share[row] = coverage * math.sqrt(s[OPACITY])
        sums[group[row], 9] += coverage
        sums[group[row], 10] += share[row]
    for row in range(len(group)):
        share[row] /= sums[group[row], 10]
        for axis in range(3):
            sums[group[row], 6 + axis] += share[row] * position[row, axis]
    for row in range(len(group)):
        to, part = group[row], share[row]
        x = position[row, 0] - sums[to, 6]
        y = position[row, 1] - sums[to, 7]
        z = position[row, 2] - sums[to, 8]
        sums[to, 0] += part * (shapes[row, 0] + x * x)
        sums[to, 1] += part * (shapes[row, 1] + y * y)
        sums[to, 2] += part * (shapes[row, 2] + z * z)
        sums[to, 3] += part * (shapes[row, 3] + x * y)
        sums[to, 4] += part * (shapes[row, 4] + x * z)
        sums[to, 5] += part * (shapes[row, 5] + y * z)


@kernel
def _count_members(
    group: NDArray[np.int32], first: NDArray[np.int64], members: NDArray[np.int64]
) -> None:
    for row in range(len(group) - 1, -1, -1):
        first[group[row]] = row
        members[group[row]] += 1


@kernel
def _add_shares(
    values: NDArray[np.float32], group: NDArray[np.int32], share: Table, mean: Table
) -> None:
    for row in range(len(group)):
        to, part = group[row], share[row]
        for column in range(values.shape[1]):
            mean[to, column] += part * values[row, column]


@inline
def _turn(
    pp: float, qq: float, pq: float, pr: float, qr: float
) -> tuple[float, float, float, float, float, float]:
    """Make one Jacobi rotation, which clears `pq` and leaves the larger variance in `pp`.

    Return the new pp, qq, pr and qr, and the cosine and sine of half the angle.
    """
    gap = (pp - qq) / 2
    radius = math.sqrt(gap * gap + pq * pq)
    if radius == 0:
        return pp, qq, pr, qr, 1.0, 0.0
    # Two forms of the leading eigenvector: each is free of cancellation on its own side.
    cos, sin = (radius + gap, pq) if gap >= 0 else (abs(pq), math.copysign(radius - gap, pq))
    length = math.sqrt(cos * cos + sin * sin)
    cos, sin = cos / length, sin / length
    half_cos = math.sqrt((1 + cos) / 2)
    middle = (pp + qq) / 2
    pr, qr = cos * pr + sin * qr, cos * qr - sin * pr
    return middle + radius, middle - radius, pr, qr, half_cos, sin / (2 * half_cos)


@kernel
def _fit(
    sums: Table,
    members: NDArray[np.int64],
    position: NDArray[np.float32],
    log_scale: NDArray[np.float32],
    rotation: NDArray[np.float32],
    opacity_logit: NDArray[np.float32],
) -> None:
    for row in range(len(sums)):
        if members[row] == 1:
            continue
        s = sums[row]
        xx, yy, zz, xy, xz, yz = s[0], s[1], s[2], s[3], s[4], s[5]
        opacity = s[9] / _area(xx, yy, zz, xy, xz, yz)
        # No file holds an opacity above 1, so the splat grows instead. It grows by less than the
        # excess, part of which lay hidden behind the rest.
        growth = min(opacity**_GROWTH_POWER, 4.0) if opacity > 1 else 1.0
        opacity = min(opacity, _MOST_OPAQUE)

        w, x, y, z = 1.0, 0.0, 0.0, 0.0
        for _ in range(8):
            xx, yy, xz, yz, c, t = _turn(xx, yy, xy, xz, yz)
            w, x, y, z = w * c - z * t, x * c + y * t, y * c - x * t, z * c + w * t
            xx, zz, xy, yz, c, t = _turn(xx, zz, xz, 0.0, yz)
            w, x, y, z = w * c + y * t, x * c + z * t, y * c - w * t, z * c - x * t
            yy, zz, xy, xz, c, t = _turn(yy, zz, yz, xy, 0.0)
            w, x, y, z = w * c - x * t, x * c + w * t, y * c + z * t, z * c - y * t
            yz = 0.0
            if xy * xy + xz * xz <= 1e-8 * xx * max(zz, 1e-12 * xx):
                break

        thinnest = 1e-12 * xx
        log_scale[row, 0] = math.log(growth * xx) / 2
        log_scale[row, 1] = math.log(growth * max(yy, thinnest)) / 2
        log_scale[row, 2] = math.log(growth * max(zz, thinnest)) / 2
        rotation[row, 0], rotation[row, 1], rotation[row, 2], rotation[row, 3] = w, x, y, z
        position[row, 0], position[row, 1], position[row, 2] = s[6], s[7], s[8]
        opacity_logit[row] = math.log(opacity / (1 - opacity))
