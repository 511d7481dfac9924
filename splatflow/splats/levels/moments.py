"""Replace each group of splats by the one Gaussian that has its mean, covariance and colour.

Splats are weighed by how much they show: their opacity and their area as seen from all around.
"""

import math

import numpy as np
from numpy.typing import NDArray

from splatflow.core.jit import inline, kernel
from splatflow.formats.splat_values import EXCESS, MOST_EXCESS, Block, excess_in
from splatflow.splats.levels.exponential import exp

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
_TILE = 16


def shapes_of(block: Block) -> Table:
    """Return each splat's covariance, its opacity and the log of its longest axis."""
    shapes = np.empty((len(block["position"]), 8))
    _fill_shapes(np.ravel(block["log_scale"]), block["rotation"], block["opacity_logit"], shapes)
    if EXCESS in block:
        shapes[:, OPACITY] += np.minimum(excess_in(block), MOST_EXCESS)
    return shapes


def merge_groups(block: Block, shapes: Table, group: NDArray[np.int32], count: int) -> Block:
    """Return `count` splats, of which splat i stands for the rows whose `group` is i.

    A splat that is alone in its group comes back bit for bit. Any mark, such as that of the
    environment, is the group's first.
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
    if EXCESS in block:
        merged[EXCESS][members > 1] = 0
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
def _area(table: Table, row: int) -> float:
    """Return a measure of the mean projected area: for a disc, about the product of its axes."""
    xx, yy, zz = table[row, 0], table[row, 1], table[row, 2]
    xy, xz, yz = table[row, 3], table[row, 4], table[row, 5]
    minors = xx * yy + xx * zz + yy * zz - xy * xy - xz * xz - yz * yz
    return math.sqrt(max(minors, 0.0) + _NEEDLE_AREA * (xx + yy + zz) ** 2)


@inline
def _limited(log_scale: float) -> float:
    return min(max(log_scale, -_LOG_SCALE_LIMIT), _LOG_SCALE_LIMIT)


@kernel
def _fill_shapes(
    logs: NDArray[np.float32],
    rotation: NDArray[np.float32],
    opacity_logit: NDArray[np.float32],
    shapes: Table,
) -> None:
    variances, opacities = np.empty(len(logs)), np.empty(len(shapes))
    for at in range(len(logs)):
        variances[at] = exp(2 * _limited(logs[at]))
    for row in range(len(shapes)):
        # Never quite zero, so that a group of invisible splats still has a mean.
        opacities[row] = 1 / (1 + exp(_limited(-opacity_logit[row])))
    for row in range(len(shapes)):
        w, x = np.float64(rotation[row, 0]), np.float64(rotation[row, 1])
        y, z = np.float64(rotation[row, 2]), np.float64(rotation[row, 3])
        s = 2 / (w * w + x * x + y * y + z * z)
        ax, ay, az = 1 - s * (y * y + z * z), s * (x * y + w * z), s * (x * z - w * y)
        bx, by, bz = s * (x * y - w * z), 1 - s * (x * x + z * z), s * (y * z + w * x)
        cx, cy, cz = s * (x * z + w * y), s * (y * z - w * x), 1 - s * (x * x + y * y)
        a, b, c = variances[3 * row], variances[3 * row + 1], variances[3 * row + 2]
        shapes[row, 0] = a * ax * ax + b * bx * bx + c * cx * cx
        shapes[row, 1] = a * ay * ay + b * by * by + c * cy * cy
        shapes[row, 2] = a * az * az + b * bz * bz + c * cz * cz
        shapes[row, 3] = a * ax * ay + b * bx * by + c * cx * cy
        shapes[row, 4] = a * ax * az + b * bx * bz + c * cx * cz
        shapes[row, 5] = a * ay * az + b * by * bz + c * cy * cz
        longest = max(logs[3 * row], max(logs[3 * row + 1], logs[3 * row + 2]))
        shapes[row, OPACITY], shapes[row, LOG_SIZE] = opacities[row], _limited(longest)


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
        opacity = shapes[row, OPACITY]
        coverage = opacity * _area(shapes, row)
        # An opaque splat also hides what it overlaps, so it counts for more than its coverage.
        share[row] = coverage * math.sqrt(opacity)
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
    # Two forms of the leading eigenvector: each is free of cancellation on its own side.
    cos = radius + gap if gap >= 0 else abs(pq)
    sin = pq if gap >= 0 else math.copysign(radius - gap, pq)
    length = math.sqrt(cos * cos + sin * sin)
    cos, sin = cos / length if radius else 1.0, sin / length if radius else 0.0
    half_cos = math.sqrt((1 + cos) / 2)
    middle = (pp + qq) / 2
    pr, qr = cos * pr + sin * qr, cos * qr - sin * pr
    return middle + radius, middle - radius, pr, qr, half_cos, sin / (2 * half_cos)


@inline
def _sweep(tile: Table, count: int) -> int:
    """Turn each unfinished covariance about all three axes. Return how many are still unfinished.

    The tile's columns are xx, yy, zz, xy, xz, yz, the quaternion, and whether it is unfinished.
    """
    left = 0
    for j in range(count):
        xx, yy, zz = tile[j], tile[_TILE + j], tile[2 * _TILE + j]
        xy, xz, yz = tile[3 * _TILE + j], tile[4 * _TILE + j], tile[5 * _TILE + j]
        w, x = tile[6 * _TILE + j], tile[7 * _TILE + j]
        y, z = tile[8 * _TILE + j], tile[9 * _TILE + j]
        xx, yy, xz, yz, c, t = _turn(xx, yy, xy, xz, yz)
        w, x, y, z = w * c - z * t, x * c + y * t, y * c - x * t, z * c + w * t
        xx, zz, xy, yz, c, t = _turn(xx, zz, xz, 0.0, yz)
        w, x, y, z = w * c + y * t, x * c + z * t, y * c - w * t, z * c - x * t
        yy, zz, xy, xz, c, t = _turn(yy, zz, yz, xy, 0.0)
        w, x, y, z = w * c - x * t, x * c + w * t, y * c + z * t, z * c - y * t
        if tile[10 * _TILE + j]:
            tile[j], tile[_TILE + j], tile[2 * _TILE + j] = xx, yy, zz
            tile[3 * _TILE + j], tile[4 * _TILE + j], tile[5 * _TILE + j] = xy, xz, 0.0
            tile[6 * _TILE + j], tile[7 * _TILE + j] = w, x
            tile[8 * _TILE + j], tile[9 * _TILE + j] = y, z
            is_left = xy * xy + xz * xz > 1e-8 * xx * max(zz, 1e-12 * xx)
            tile[10 * _TILE + j] = is_left
            left += is_left
    return left


@kernel
def _fit(
    sums: Table,
    members: NDArray[np.int64],
    position: NDArray[np.float32],
    log_scale: NDArray[np.float32],
    rotation: NDArray[np.float32],
    opacity_logit: NDArray[np.float32],
) -> None:
    # A tile holds columns at offsets known when compiling, so that the sweeps vectorize.
    tile, rows, done = np.empty(11 * _TILE), np.empty(_TILE, np.int64), 0
    while done < len(sums):
        count = 0
        while done < len(sums) and count < _TILE:
            rows[count] = done
            count, done = count + (members[done] > 1), done + 1
        for j in range(count):
            for column in range(11):
                fresh = 1.0 if column in (6, 10) else 0.0
                tile[column * _TILE + j] = sums[rows[j], column] if column < 6 else fresh
        for _ in range(8):
            if not _sweep(tile, count):
                break
        for j in range(count):
            row, thinnest = rows[j], 1e-12 * tile[j]
            opacity = sums[row, 9] / _area(sums, row)
            # Few formats hold an opacity above 1, so the splat grows instead. It grows by less
            # than the excess, part of which lay hidden behind the rest.
            growth = min(opacity**_GROWTH_POWER, 4.0) if opacity > 1 else 1.0
            opacity = min(opacity, _MOST_OPAQUE)
            opacity_logit[row] = math.log(opacity / (1 - opacity))
            for k in range(3):
                log_scale[row, k] = math.log(growth * max(tile[k * _TILE + j], thinnest)) / 2
                position[row, k] = sums[row, 6 + k]
            for k in range(4):
                rotation[row, k] = tile[(6 + k) * _TILE + j]
