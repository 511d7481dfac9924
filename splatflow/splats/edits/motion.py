"""A similarity transform of splats: their positions, sizes, orientations and harmonics."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from splatflow.core.jit import kernel
from splatflow.formats.splat_values import COEFFS_BY_DEGREE, Array, Block, coeffs_of
from splatflow.formats.strided import flat_rows
from splatflow.splats.cloud import Cloud
from splatflow.splats.edits.harmonics import harmonics_matrix, rotated_harmonics


@dataclass(frozen=True)
class Motion:
    """Takes a position p to `scale * turn @ p + shift`. `turn` may be a reflection."""

    turn: Array = field(default_factory=lambda: np.eye(3))
    scale: float = 1.0
    shift: Array = field(default_factory=lambda: np.zeros(3))

    def after(self, first: "Motion") -> "Motion":
        shift = self.scale * self.turn @ first.shift + self.shift
        return Motion(self.turn @ first.turn, self.scale * first.scale, shift)

    def of_cloud(self, cloud: Cloud) -> Cloud:
        """Return the cloud moved about its origin, lazily. Its attributes stay as they are."""
        return cloud.with_columns(
            **{
                name: cloud.mapped(edit, [name], np.float32, cloud.columns[name].shape)
                for name, edit in self._edits(cloud.coeffs).items()
            }
        )

    def of_block(self, block: Block) -> Block:
        return block | {name: edit(block) for name, edit in self._edits(coeffs_of(block)).items()}

    def _edits(self, coeffs: int) -> dict[str, Callable[[Block], Array]]:
        edits: dict[str, Callable[[Block], Array]] = {}
        turns = (self.turn != np.eye(3)).any()
        if turns or self.scale != 1 or self.shift.any():
            matrix = np.column_stack([self.scale * self.turn, self.shift])
            edits["position"] = partial(_moved, matrix)
        if self.scale != 1:
            edits["log_scale"] = partial(_resized, math.log(self.scale))
        if turns:
            # An ellipsoid is its own image through its centre, so a reflection acts as a rotation.
            proper = self.turn * np.sign(np.linalg.det(self.turn))
            edits["rotation"] = partial(_turned, quaternion_of(proper))
        if turns and coeffs:
            relighting = harmonics_matrix(self.turn, COEFFS_BY_DEGREE.index(coeffs))
            edits["sh_rest"] = partial(_relit, relighting)
        return edits


def quaternion_of(rotation: Array) -> Array:
    """Return w, x, y, z of a rotation matrix, or of each of a stack of them."""
    (xx, xy, xz), (yx, yy, yz), (zx, zy, zz) = np.moveaxis(rotation, (-2, -1), (0, 1))
    # Each row is the quaternion times four of one of its parts. The largest is the most exact.
    rows = np.array(
        [
            [1 + xx + yy + zz, zy - yz, xz - zx, yx - xy],
            [zy - yz, 1 + xx - yy - zz, xy + yx, xz + zx],
            [xz - zx, xy + yx, 1 - xx + yy - zz, yz + zy],
            [yx - xy, xz + zx, yz + zy, 1 - xx - yy + zz],
        ]
    )
    largest = np.einsum("ii...->i...", rows).argmax(axis=0)
    best = np.take_along_axis(rows, largest[None, None], axis=0)[0]
    return np.asarray(np.moveaxis(best / np.sqrt((best * best).sum(axis=0)), 0, -1))


def matrix_of(quaternion: Array) -> Array:
    """Return the matrix of w, x, y, z, which may have any length, or of each of a stack of them."""
    w, x, y, z = np.moveaxis(quaternion, -1, 0)
    rows = [
        [w * w + x * x - y * y - z * z, 2 * (x * y - w * z), 2 * (x * z + w * y)],
        [2 * (x * y + w * z), w * w - x * x + y * y - z * z, 2 * (y * z - w * x)],
        [2 * (x * z - w * y), 2 * (y * z + w * x), w * w - x * x - y * y + z * z],
    ]
    unit = np.array(rows) / (w * w + x * x + y * y + z * z)
    return np.asarray(np.moveaxis(unit, (0, 1), (-2, -1)))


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
