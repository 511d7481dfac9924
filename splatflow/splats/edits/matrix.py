"""`apply_matrix`: move a cloud by a 4 x 4 similarity on its world coordinates."""

from collections.abc import Sequence
from dataclasses import replace
from os import PathLike as Path
from typing import Any

import numpy as np

from splatflow.core.arguments import switch
from splatflow.core.errors import SplatflowError, warn
from splatflow.core.text import decode_text
from splatflow.formats.damage import DamagedError
from splatflow.formats.matrix_text import parse_matrix
from splatflow.formats.sniff import describe_impostor
from splatflow.formats.splat_values import Array
from splatflow.place.axes import nearest_axis
from splatflow.splats.cloud import Cloud
from splatflow.splats.datasets import on_datasets
from splatflow.splats.edits.motion import Motion
from splatflow.splats.edits.transforms import LARGEST, LONGEST_SHIFT, warn_of_new_origin
from splatflow.splats.edits.turning import in_world_axes
from splatflow.splats.frames import frame_of, labelled, up_direction
from splatflow.storage.address import PathLike
from splatflow.storage.location import Location

_MOST_BYTES = 65_536
# What inverting a matrix in float32 leaves in its last row.
_ROUNDING = 1e-6
# No correction within one CRS takes a site so far.
_OFF_THE_MAP = 100_000


@on_datasets
def apply_matrix(
    cloud: Cloud,
    matrix: PathLike | Sequence[Sequence[float]] | Sequence[float],
    *,
    keep_origin: bool = False,
) -> Cloud:
    """Take each world point p, which is position plus origin, to `matrix @ [*p, 1]`. Lazy.

    Sizes, orientations and every band of harmonics follow, and so does `up`. A result that lies
    far from zero gets an origin there, so that no detail is lost.

    Args:
        matrix: Four rows of four with the shift in the last column, their 16 numbers, or a text
            file of them. The last row may be left out. It may turn, mirror, shift and scale, but
            all axes alike.
        keep_origin: Add even a long shift to the positions, as for `transform`.

    >>> rows = [[0, -2, 0, 10], [2, 0, 0, 0], [0, 0, 2, 0], [0, 0, 0, 1]]
    >>> aligned = splatflow.apply_matrix(splatflow.open_cloud("scan.ply"), rows)
    """
    keep_origin, (rows, motion) = switch("keep_origin", keep_origin), similarity_in(matrix)
    origin, crs = np.array(cloud.origin or (0.0, 0.0, 0.0)), frame_of(cloud).crs
    # A cloud near zero is not yet on its map: the matrix is what puts it there.
    is_placed = bool(crs) and abs(origin).max() > LONGEST_SHIFT
    cloud = in_world_axes(cloud) if is_placed else cloud
    # Centres follow the numbers as they were printed. Out at a map's coordinates, the nearest true
    # rotation would put them metres from there.
    arrival = rows @ [*origin, 1]
    travel = abs(arrival - origin).max()
    is_near = abs(arrival).max() <= LONGEST_SHIFT * (min(motion.scale, 1) if origin.any() else 1)
    after = np.zeros(3) if is_near else origin if keep_origin else arrival
    if after.any() and cloud.origin is None and not crs and cloud.has_known_place:
        warn_of_new_origin(travel)
    moved = motion.of_cloud(cloud, np.column_stack([rows[:, :3], arrival - after]))
    x, y, z = after.tolist()
    moved = replace(moved, origin=(x, y, z) if after.any() else None)

    if (step := frame_of(cloud).position_step) is not None:
        stays = after.any() and travel <= LONGEST_SHIFT
        moved = labelled(moved, position_step=step * motion.scale if stays else None)
    if is_placed and (is_near or travel > _OFF_THE_MAP):
        warn(
            f"The matrix moves the cloud by {travel:,.0f}, so it no longer has the CRS {crs:.60}. "
            "If it is now in another, name that with --crs when you open it."
        )
        moved, crs = labelled(moved, crs=None, heading=None), None
    if (up := up_direction(cloud)) is None or (crs and np.allclose(motion.turn @ up, up)):
        return moved
    # With a CRS the results are that system's coordinates, and it says where up is.
    return labelled(moved, up=None if crs else nearest_axis(motion.turn @ up))


def similarity_in(matrix: Any) -> tuple[Array, Motion]:
    """Return the first three rows and the motion nearest to them, or say why there is none."""
    is_file = isinstance(matrix, str | Path | Location)
    name = f"The matrix in {Location.of(matrix)}" if is_file else "The matrix"
    rows = _rows(_read(Location.of(matrix)) if is_file else matrix)
    if not (abs(rows) <= LARGEST).all():
        raise SplatflowError(f"{name} must hold finite numbers within {LARGEST:g}.")
    if not np.allclose(rows[3:], [0, 0, 0, 1], 0, _ROUNDING):
        last = " ".join(f"{value:g}" for value in rows[3])
        advice = "Splats cannot take a projective transform."
        if np.allclose(rows[:, 3], [0, 0, 0, 1], 0, _ROUNDING):
            advice = "It looks transposed: give it row by row, with the shift in the last column."
        elif np.allclose(rows[3, :3], 0, 0, _ROUNDING):
            advice = "Programs differ on what that means: put the scale in the rows above."
        raise SplatflowError(f"{name} ends in the row {last}, and not 0 0 0 1. {advice}")
    sizes = np.linalg.svd(rows[:3, :3], compute_uv=False)
    if sizes.min() >= 1 / LARGEST:
        motion, stretch = Motion.like(rows[:3])
        if stretch is None:
            return rows[:3], motion
    raise SplatflowError(
        f"{name} scales by {sizes.max():.4g} in one direction and {sizes.min():.4g} in another. "
        "Splats take one scale above 0, and no shear. If its numbers are rounded, give more digits."
    )


def _rows(numbers: Any) -> Array:
    try:
        rows = np.asarray(numbers)
    except ValueError:  # Its rows differ in length.
        rows = np.empty(0)
    if rows.dtype.kind not in "fiu" or rows.shape not in ((4, 4), (3, 4), (16,), (12,)):
        raise SplatflowError(
            f"matrix must be four rows of four numbers, or a file of them, not {numbers!r:.80}."
        )
    return rows.astype(np.float64).reshape(-1, 4)


def _read(file: Location) -> list[list[float]]:
    data = file.read(0, _MOST_BYTES + 1)
    if impostor := describe_impostor(data):
        raise SplatflowError(f"{file} {impostor}.")
    try:
        if len(data) > _MOST_BYTES:
            raise DamagedError(f"has over {_MOST_BYTES:,} bytes")
        return parse_matrix(decode_text(data))
    except DamagedError as error:
        raise SplatflowError(
            f"{file} {error}. A matrix is text, with four lines of four numbers."
        ) from None
