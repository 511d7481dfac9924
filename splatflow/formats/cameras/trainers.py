"""The cameras that trainers keep as JSON: 3DGS's cameras.json, and nerfstudio's transforms.json."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from splatflow.core.text import with_slashes
from splatflow.formats.cameras.photo import Lens, Photo
from splatflow.formats.damage import DamagedError
from splatflow.formats.splat_values import Array

# nerfstudio's cameras look along -z, with y up.
_FROM_OPENGL = np.diag([1.0, -1.0, -1.0, 1.0])


def photos_of_3dgs(entries: Sequence[Mapping[str, Any]]) -> list[Photo]:
    photos = []
    for entry in entries:
        rotation = np.array(entry["rotation"], float).reshape(3, 3)
        pose = np.column_stack([rotation, np.array(entry["position"], float)])
        lens = Lens(*(float(entry[key]) for key in Lens._fields))
        photos.append(Photo.of(str(entry["img_name"]), pose, lens))
    return photos


def photos_of_nerfstudio(document: Mapping[str, Any], training: Array | None = None) -> list[Photo]:
    """Return the frames in the coordinates of the data that they were made from, such as COLMAP's.

    With the `training_transform` of a run, they are in those of the splats that it exports.
    """
    applied = _affine(document.get("applied_transform") or np.eye(4), "applied_transform")
    unscaled = np.diag([*[1 / float(document.get("applied_scale") or 1)] * 3, 1])
    undone = np.linalg.inv(applied)
    # A run's scale includes `applied_scale`, but its turn and shift act on the poses as saved.
    to_world = undone @ unscaled if training is None else unscaled @ training @ undone
    photos = []
    for frame in document["frames"]:
        name = with_slashes(str(frame["file_path"])).removeprefix("./").removeprefix("images/")
        pose = _affine(frame["transform_matrix"], f"the transform_matrix of {name!r:.80}")
        photos.append(Photo.of(name, to_world @ pose @ _FROM_OPENGL, _lens(name, document, frame)))
    return photos


def training_transform(document: Mapping[str, Any]) -> Array:
    """Return the matrix of a dataparser_transforms.json."""
    scaling = np.diag([*[float(document["scale"])] * 3, 1])
    return np.asarray(scaling @ _affine(document["transform"], "transform"))


def _lens(name: str, *levels: Mapping[str, Any]) -> Lens:
    """A frame's own values outrank those of the file."""
    known = {key: value for level in levels for key, value in level.items() if value is not None}
    if not {"w", "h"} <= known.keys():
        raise DamagedError(f"does not give the size of {name!r:.80} in pixels, as w and h")
    width, height = float(known["w"]), float(known["h"])
    if known.get("camera_model") == "EQUIRECTANGULAR":
        return Lens.of_panorama(width)
    focals = []
    for axis, side in (("x", width), ("y", height)):
        if f"fl_{axis}" in known:
            focals.append(float(known[f"fl_{axis}"]))
        elif f"camera_angle_{axis}" in known:
            focals.append(side / 2 / math.tan(float(known[f"camera_angle_{axis}"]) / 2))
    if not focals:
        raise DamagedError(f"does not give the focal length of {name!r:.80}, as fl_x")
    return Lens(width, height, focals[0], focals[-1])


def _affine(rows: Any, what: str) -> Array:
    matrix = np.array(rows, float)
    if matrix.shape not in ((3, 4), (4, 4)) or not np.allclose(matrix[3:, :3], 0, atol=1e-4):
        raise DamagedError(f"has no 4 x 4 matrix, with a shift in its last column, as {what}")
    return np.vstack([matrix[:3], [0, 0, 0, 1]])
