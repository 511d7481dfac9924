"""Lazy edits that change values: a similarity transform, and fewer bands of harmonics."""

import math
from collections.abc import Sequence
from dataclasses import replace
from operator import itemgetter

import numpy as np

from splatflow.core.arguments import Triple, number, switch, triple, whole_number
from splatflow.core.errors import SplatflowError, warn
from splatflow.engine.columns import mapped
from splatflow.formats.splat_values import COEFFS_BY_DEGREE, Array
from splatflow.place.axes import direction_of, nearest_axis
from splatflow.splats.cloud import Cloud
from splatflow.splats.datasets import on_datasets
from splatflow.splats.edits.motion import Motion
from splatflow.splats.frames import frame_of, labelled

# Past this, float32 rounds a position by half a millimetre or more.
LONGEST_SHIFT = 8192.0
# It leaves room in float32 for any coordinate on Earth.
LARGEST = 1e30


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

    Positions, sizes, orientations and every band of harmonics follow, and so does `up`.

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
    keep_origin = switch("keep_origin", keep_origin)
    matrix, shift = _matrix(angles), np.array(triple("translate", translate))
    if not 1 / LARGEST <= scale <= LARGEST or abs(shift).max() > LARGEST:
        raise SplatflowError(
            f"float32 positions cannot take a scale of {scale:g} and a shift of "
            f"{abs(shift).max():g}. Keep both within {LARGEST:g}, and the scale above its inverse."
        )
    origin = np.array(cloud.origin or (0.0, 0.0, 0.0))
    far = shift * (abs(shift) > LONGEST_SHIFT)
    if keep_origin:
        # A shift that brings a georeferenced cloud to zero uses up its origin.
        far = -origin * ((far != 0) & (abs(origin + shift) <= LONGEST_SHIFT))
    elif far.any() and cloud.origin is None:
        warn_of_new_origin(abs(far).max())
    frame, near = frame_of(cloud), shift - far
    if frame.crs and not frame.is_earth_centred:
        near = near @ frame.to_world
    moved = Motion(matrix, scale, near).of_cloud(cloud)
    if frame.up and not frame.is_earth_centred:
        turned = nearest_axis(matrix @ direction_of(frame.up))
        # A map's own up stays as it is, whatever happens to the scene.
        moved = labelled(moved, up="z" if frame.crs and frame.up == "z" else turned)
    if frame.position_step:
        moved = labelled(moved, position_step=None if far.any() else frame.position_step * scale)
    if not far.any():
        return moved
    x, y, z = origin = origin + far
    has_origin = origin.any() or not keep_origin
    return replace(moved, origin=(float(x), float(y), float(z)) if has_origin else None)


def warn_of_new_origin(shift: float) -> None:
    warn(
        f"A shift of {shift:,.0f} would cost float32 positions their detail, so it became the "
        "cloud's origin, which most viewers ignore. --keep-origin moves the positions instead."
    )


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


def _cos_and_sin(degrees: float) -> tuple[float, float]:
    """Exact at right angles, so that swapping axes loses nothing."""
    angle = math.radians(math.remainder(degrees, 360))
    if degrees % 90:
        return math.cos(angle), math.sin(angle)
    return round(math.cos(angle)), round(math.sin(angle))
