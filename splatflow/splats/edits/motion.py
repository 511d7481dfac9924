"""A similarity transform of splats: their positions, sizes, orientations and harmonics."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial

import numpy as np

from splatflow.core.jit import kernel
from splatflow.core.tokens import token
from splatflow.formats.splat_values import COEFFS_BY_DEGREE, Array, Block, coeffs_of
from splatflow.formats.strided import flat_rows
from splatflow.splats.cloud import Cloud
from splatflow.splats.edits.harmonics import harmonics_matrix, rotated_harmonics
from splatflow.splats.limits import moved_limits, with_limits

# A map's scale differs from that of its heights by up to a thousandth.
_UNSEEN = 0.005


@dataclass(frozen=True)
class Motion:
    """Takes a position p to `scale * turn @ p + shift`. `turn` may be a reflection."""

    turn: Array = field(default_factory=lambda: np.eye(3))
    scale: float = 1.0
    shift: Array = field(default_factory=lambda: np.zeros(3))

    @classmethod
    def like(cls, matrix: Array) -> tuple["Motion", Array | None]:
        """Split three rows, with a shift in any fourth column, into a motion and a stretch.

        The stretch comes first, and is None if no shape would show it.
        """
        left, sizes, right = np.linalg.svd(linear := matrix[:3, :3])
        scale, shift = float(np.median(sizes)), matrix[:3, 3:].sum(axis=1)
        if np.ptp(sizes) <= 1e-12 * scale:
            scale = round(scale, 12) if abs(scale - 1) < 1e-12 else scale
            return cls(linear / scale, scale, shift), None
        stretch = right.T * (sizes / scale) @ right
        return cls(left @ right, scale, shift), stretch if np.ptp(sizes) > _UNSEEN * scale else None

    def of_cloud(self, cloud: Cloud, centres: Array | None = None) -> Cloud:
        """Return the cloud moved about its origin, lazily. Its attributes stay as they are.

        `centres` are three rows of four that move the positions, if not the motion's own.
        """
        matrix = self.matrix if centres is None else centres
        columns = {
            name: cloud.mapped(edit, [name], np.float32, cloud.columns[name].shape)
            for name, edit in self._edits(matrix, cloud.coeffs).items()
        }
        if "position" not in columns:
            return cloud.with_columns(**columns)
        limits = moved_limits(cloud.columns["position"], partial(_affine_map, matrix))
        cloud = replace(cloud, outlines=tuple(each.moved(matrix) for each in cloud.outlines))
        return with_limits(cloud.with_columns(**columns), limits)

    def of_block(self, block: Block, stretch: Array | None = None) -> Block:
        """Move whichever variables the block has. A `stretch` changes shapes alone."""
        block = block if stretch is None else block | _stretched(block, stretch)
        edits = self._edits(self.matrix, coeffs_of(block)).items()
        return block | {name: edit(block) for name, edit in edits if name in block}

    @property
    def matrix(self) -> Array:
        return np.column_stack([self.scale * self.turn, self.shift])

    def _edits(self, centres: Array, coeffs: int) -> dict[str, Callable[[Block], Array]]:
        edits: dict[str, Callable[[Block], Array]] = {}
        turns = (self.turn != np.eye(3)).any()
        if (centres != np.eye(3, 4)).any():
            edits["position"] = partial(_moved, centres)
        if self.scale != 1:
            edits["log_scale"] = partial(_resized, math.log(self.scale))
        if turns:
            # An ellipsoid is its own image through its centre, so a reflection acts as a rotation.
            proper = self.turn * np.sign(np.linalg.det(self.turn))
            edits["rotation"] = partial(_turned, quaternion_of(proper))
        if turns and coeffs:
            relighting = _relighting(tuple(self.turn.flat), coeffs)
            edits["sh_rest"] = partial(_relit, relighting)
        return edits


def read_through(cloud: Cloud, matrix: Array) -> Cloud:
    """Return a file's cloud under any affine map, still as one source, which merges cheaply."""
    if (matrix[:3] == np.eye(4)[:3]).all():
        return cloud
    limits = moved_limits(cloud.columns["position"], partial(_affine_map, matrix[:3]))
    return with_limits(read_edited(cloud, block_mover(matrix), matrix.tolist()), limits)


def read_edited(cloud: Cloud, edit: Callable[[Block], Block], name: object) -> Cloud:
    """Return a file's cloud with each block edited as it is read. `name` tells the edit."""
    source = cloud.source(cloud.variables)
    assert source is not None
    reads = (partial(_read_edited, edit, source.reader(at)) for at in range(len(source.rows)))
    parts = list(zip(source.rows, reads, strict=True))
    same = {name: getattr(source, name) for name in ("inputs", "requests", "keeps")}
    edited = Cloud.of(token(source.name, name), parts, cloud.coeffs, **same)
    return replace(cloud, columns={**cloud.columns, **edited.columns})


def block_mover(matrix: Array) -> Callable[[Block], Block]:
    """Return the function that takes a block through an affine map, whose last column shifts."""
    assert matrix.shape[1] == 4
    return partial(_through, matrix[:3], *Motion.like(matrix))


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


def _read_edited(edit: Callable[[Block], Block], read: Callable[[], Block]) -> Block:
    return edit(read())


def _through(matrix: Array, motion: Motion, stretch: Array | None, block: Block) -> Block:
    shapes = {name: values for name, values in block.items() if name != "position"}
    return motion.of_block(shapes, stretch) | {"position": _affine_map(matrix, block["position"])}


def _stretched(block: Block, stretch: Array) -> Block:
    with np.errstate(all="ignore"):
        sizes = np.exp(block["log_scale"].astype(np.float64))
        axes = stretch @ matrix_of(block["rotation"].astype(np.float64)) * sizes[:, None]
        is_valid = np.isfinite(axes).all(axis=(1, 2))[:, None]
        turns, new_sizes, _ = np.linalg.svd(np.where(is_valid[:, None], axes, 0))
        new_sizes[(sizes == 0).any(axis=1), 2] = 0
        rotation = quaternion_of(turns * np.linalg.det(turns)[:, None, None])
        found = {"log_scale": np.log(new_sizes), "rotation": rotation}
    return {n: np.where(is_valid, new, block[n]).astype(np.float32) for n, new in found.items()}


@lru_cache(maxsize=16)
def _relighting(turn: tuple[float, ...], coeffs: int) -> Array:
    return harmonics_matrix(np.reshape(turn, (3, 3)), COEFFS_BY_DEGREE.index(coeffs))


def _moved(matrix: Array, block: Block) -> Array:
    return _affine_map(matrix, block["position"])


def _affine_map(matrix: Array, position: Array) -> Array:
    moved = np.empty(position.shape, np.float32)
    _affine(*flat_rows(position), matrix.flatten(), moved.reshape(-1))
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
