"""How a page stands a tileset, and where its camera starts, from the tileset's first file."""

import math
from typing import Any

import numpy as np

from splatflow.core.arguments import Triple, number_between, triple
from splatflow.core.errors import SplatflowError
from splatflow.formats.damage import MALFORMED, DamagedError, explained, inflated
from splatflow.formats.gltf.extras import restored
from splatflow.formats.gltf.geometry import IDENTITY, column_major
from splatflow.formats.lenient_json import parse_object
from splatflow.formats.splat_values import Array
from splatflow.lod.judge.cameras import COMPASSES, flat_axis
from splatflow.lod.sources.boxes import asset_axes, oriented_boxes
from splatflow.lod.sources.volumes import BOX, SPHERE, finite_numbers, in_world, parse_volume
from splatflow.place.axes import Y_UP_TO_Z_UP, checked_axis, upright
from splatflow.place.globe import east_north_up, is_near_the_ground
from splatflow.splats.render.framing import FOV, point_text
from splatflow.splats.viewer.first_view import slope_of
from splatflow.storage.location import Location


def tileset_view(
    manifest: Location, up: str | None, eye: Triple | None, target: Triple | None
) -> dict[str, Any]:
    """Return the page's `view`. Axes and points are those of the cloud that it opens as."""
    try:
        document = parse_object(inflated(manifest.read(), lambda _: None))
        root, frame = document["root"], restored(document, "z")
        matrix = root.get("transform")
        matrix = column_major(finite_numbers(matrix, 16, "a transform")) if matrix else IDENTITY
        volume = in_world(np.array([parse_volume(root.get("boundingVolume"))], float), matrix[None])
        is_ours = "splatflow" in (document.get("asset", {}).get("extras") or ())
    except MALFORMED as error:
        if not isinstance(cause := explained(error), DamagedError):
            raise
        raise SplatflowError(f"{manifest} {cause}. Export or copy it again.") from None
    box = oriented_boxes(volume)[0]
    is_placed = volume[0, 0] not in (BOX, SPHERE) or is_near_the_ground(box[0])
    if is_placed and up:
        raise SplatflowError(
            f"{manifest} lies on the Earth, which says what is up. Leave out --up."
        )
    from_world, origin = np.eye(3), np.zeros(3)
    if is_placed:
        turn = Y_UP_TO_Z_UP.T @ east_north_up(box[0]).T if is_near_the_ground(box[0]) else None
    else:
        from_world = Y_UP_TO_Z_UP @ np.linalg.inv(frame.from_gltf)
        origin += frame.origin or 0
        if up:
            turn = upright(checked_axis(up)) @ (from_world / np.linalg.norm(from_world, axis=0)).T
        else:
            turn = Y_UP_TO_Z_UP.T @ (np.eye(3) if is_ours else _compass(box))
    half = None if turn is None else np.abs(box[1:] @ turn.T).sum(axis=0)
    given = {"eye": eye, "target": target}
    points = {name: triple(name, point) for name, point in given.items() if point is not None}
    if "eye" in points and points["eye"] == points.get("target"):
        raise SplatflowError(f"The eye and the target are both at {point_text(eye)}. Move one.")
    for name, point in points.items():
        number_between(f"The {name}'s distance", math.hypot(*point), 0, 1e30)
    return {
        "turn": None if is_placed or turn is None else turn.tolist(),
        "half": None if half is None else half.tolist(),
        "ground": half is not None and flat_axis(half) == 1,
        "slope": slope_of(FOV),
        **{name: (from_world @ np.subtract(at, origin)).tolist() for name, at in points.items()},
    }


def _compass(box: Array) -> Array:
    """Return east, north and up as the audit has them, going by the root's volume alone."""
    axes = asset_axes(box)
    across = flat_axis(np.abs(box[1:] @ axes.T).sum(axis=0))
    return np.asarray(COMPASSES[2 if across is None else across] @ axes)
