"""Lazy edits that change values: a similarity transform, and fewer bands of harmonics."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from operator import itemgetter

import numpy as np

from splatflow.core.arguments import Triple, number, triple, whole_number
from splatflow.core.errors import SplatflowError, warn
from splatflow.core.jit import kernel
from splatflow.engine.columns import mapped
from splatflow.formats.splat_values import COEFFS_BY_DEGREE, Array, Block
from splatflow.formats.strided import flat_rows
from splatflow.splats.cloud import Cloud
from splatflow.splats.datasets import on_datasets
from splatflow.splats.edits.harmonics import harmonics_matrix, rotated_harmonics

# Past this, float32 rounds a position by half a millimetre or more.
LONGEST_SHIFT = 8192.0
# It leaves room in float32 for any coordinate on Earth.
_LARGEST = 1e30


@on_datasets
def transform(
    cloud: Cloud,
    *,
    scale: float = 1.0,
    rotate: Sequence[float] = (0, 0, 0),
    translate: Sequence[float] = (0, 0, 0),
    keep_origin: bool = False,
) -> Cloud:
    """Scale, then rotate, both about the cloud's origin, then shift. Lazy.

    Positions, sizes, orientations and every band of harmonics follow.

    Args:
        scale: One factor, above 0.
        rotate: Degrees about the fixed x, y and z axes in turn, by the right-hand rule.
        translate: The shift, in world units. Along an axis where it passes 8,192 it is added to
            the origin, since float32 positions would lose detail.
        keep_origin: Add even such a shift to the positions, as when they are far from zero
            and the shift brings them back.

    >>> cloud = splatflow.open_cloud("scan.ply")
    >>> upright = splatflow.transform(cloud, scale=2, rotate=(180, 0, 0), translate=(0, 1.5, 0))
    """
    scale, angles = number("scale", scale, positive=True), triple("rotate", rotate)
    matrix, shift = _matrix(angles), np.array(triple("translate", translate))
    if not 1 / _LARGEST <= scale <= _LARGEST or abs(shift).max() > _LARGEST:
        raise SplatflowError(
            f"float32 positions cannot take a scale of {scale:g} and a shift of "
            f"{abs(shift).max():g}. Keep both within {_LARGEST:g}, and the scale above its inverse."
        )
    far = shift * (abs(shift) > LONGEST_SHIFT) * (not keep_origin)
    turns = any(degrees % 360 for degrees in angles)

    edits: dict[str, Callable[[Block], Array]] = {}
    if turns or scale != 1 or (shift != far).any():
        edits["position"] = partial(_moved, np.column_stack([scale * matrix, shift - far]))
    if scale != 1:
        edits["log_scale"] = partial(_resized, math.log(scale))
    if turns:
        edits["rotation"] = partial(_turned, _quaternion(angles))
    if turns and cloud.coeffs:
        degree = COEFFS_BY_DEGREE.index(cloud.coeffs)
        edits["sh_rest"] = partial(_relit, harmonics_matrix(matrix, degree))
    edited = {
        name: cloud.mapped(edit, [name], np.float32, cloud.columns[name].shape)
        for name, edit in edits.items()
    }
    origin = cloud.origin
    if far.any() and origin is None:
        warn(
            f"A shift of {abs(far).max():,.0f} would cost float32 positions their detail, so it "
            "became the cloud's origin, which most viewers ignore. --keep-origin moves the "
            "positions instead."
        )
    if far.any():
        origin = tuple((far + (origin or 0.0)).tolist())
    return replace(cloud.with_columns(**edited), origin=origin)


@on_datasets
def limit_sh_degree(cloud: Cloud, degree: int) -> Cloud:
    """Drop the bands of harmonics above `degree`, from 0 to 4. A cloud with fewer stays as it is.

    >>> "sh_rest" in splatflow.limit_sh_degree(splatflow.open_cloud("scan.ply"), 0)
    False
    """
    return with_coeffs(cloud, COEFFS_BY_DEGREE[whole_number("The degree", degree, 0, 4)])


def with_coeffs(cloud: Cloud, most: int) -> Cloud:
    """Return the cloud with at most this many higher harmonics per channel."""
    if most >= cloud.coeffs:
        return cloud
    columns = {name: c for name, c in cloud.columns.items() if most or "coeff" not in c.dims}
    for name, column in columns.items():
        if "coeff" in column.dims:
            kept = tuple(slice(most if dim == "coeff" else None) for dim in column.dims)
            form = {"shape": np.empty((0, *column.shape))[kept].shape[1:], "dims": column.dims}
            columns[name] = mapped(
                itemgetter(kept), [column], column.dtype, attrs=column.attrs, **form
            )
    return replace(cloud, columns=columns)


def _matrix(angles: Triple) -> Array:
    matrix = np.eye(3)
    for axis, degrees in enumerate(angles):
        cos, sin = _cos_and_sin(degrees)
        a, b = (axis + 1) % 3, (axis + 2) % 3
        matrix[[a, b]] = cos * matrix[a] - sin * matrix[b], sin * matrix[a] + cos * matrix[b]
    return matrix


def _quaternion(angles: Triple) -> Array:
    """Return the rotation as w, x, y, z."""
    (cx, sx), (cy, sy), (cz, sz) = (_cos_and_sin(degrees / 2) for degrees in angles)
    w, x = cx * cy * cz + sx * sy * sz, sx * cy * cz - cx * sy * sz
    y, z = cx * sy * cz + sx * cy * sz, cx * cy * sz - sx * sy * cz
    return np.array([w, x, y, z], np.float64)


def _cos_and_sin(degrees: float) -> tuple[float, float]:
    """Exact at right angles, so that swapping axes loses nothing."""
    angle = math.radians(math.remainder(degrees, 360))
    if degrees % 90:
        return math.cos(angle), math.sin(angle)
    return round(math.cos(angle)), round(math.sin(angle))


def _moved(matrix: Array, block: Block) -> Array:
    moved = np.empty(block["position"].shape, np.float32)
    _affine(*flat_rows(block["position"]), matrix.flatten(), moved.reshape(-1))
    return moved


def _resized(log_factor: float, block: Block) -> Array:
    resized = np.empty(block["log_scale"].shape, np.float32)
    _add(*flat_rows(block["log_scale"]), log_factor, resized.reshape(-1))
    return resized


def _turned(turn: Array, block: Block) -> Array:
    turned = np.empty(block["rotation"].shape, np.float32)
    _multiply(*flat_rows(block["rotation"]), turn.flatten(), turned.reshape(-1))
    return turned


def _relit(matrix: Array, block: Block) -> Array:
    return rotated_harmonics(block["sh_rest"], matrix)


@kernel
def _affine(position: Array, stride: int, m: Array, moved: Array) -> None:
    u = np.uint64
    for row in range(len(moved) // 3):
        at, to = u(row) * u(stride), u(3 * row)
        x, y, z = position[at], position[at + u(1)], position[at + u(2)]
        moved[to] = m[0] * x + m[1] * y + m[2] * z + m[3]
        moved[to + u(1)] = m[4] * x + m[5] * y + m[6] * z + m[7]
        moved[to + u(2)] = m[8] * x + m[9] * y + m[10] * z + m[11]


@kernel
def _add(log_scale: Array, stride: int, amount: float, resized: Array) -> None:
    u = np.uint64
    for row in range(len(resized) // 3):
        for axis in range(3):
            resized[u(3 * row + axis)] = log_scale[u(row) * u(stride) + u(axis)] + amount


@kernel
def _multiply(rotation: Array, stride: int, turn: Array, turned: Array) -> None:
    u, a, b, c, d = np.uint64, turn[0], turn[1], turn[2], turn[3]
    for row in range(len(turned) // 4):
        at, to = u(row) * u(stride), u(4 * row)
        w, x, y, z = rotation[at], rotation[at + u(1)], rotation[at + u(2)], rotation[at + u(3)]
        turned[to] = a * w - b * x - c * y - d * z
        turned[to + u(1)] = a * x + b * w + c * z - d * y
        turned[to + u(2)] = a * y - b * z + c * w + d * x
        turned[to + u(3)] = a * z + b * y - c * x + d * w
