"""Convert a cloud to glTF's axes and metres: locally, or placed on the globe for 3D Tiles."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from splatflow.core.arguments import number, number_between, parts
from splatflow.core.errors import SplatflowError
from splatflow.core.records import Conventions
from splatflow.formats.gltf.extras import extras_of
from splatflow.formats.splat_values import Array, Block
from splatflow.place.axes import Y_UP_TO_Z_UP
from splatflow.place.crs import EARTH_CENTRED, height_datum
from splatflow.place.frame import Frame
from splatflow.place.globe import ground_axes, is_near_the_ground, to_ecef
from splatflow.place.route import checked_offset
from splatflow.splats.cloud import Cloud
from splatflow.splats.edits.motion import Motion, block_mover
from splatflow.splats.edits.reprojection import Reprojection, crs_of
from splatflow.splats.frames import frame_of
from splatflow.splats.writers.conventions import joins_positions

# Other programs ignore an origin in `extras`, so to them the format holds none.
_AS_OTHERS_SEE_IT = Conventions("y up", holds_origin=False)


@dataclass(frozen=True)
class GltfPlacement:
    to_gltf: Callable[[Block], Block]
    """Gives the splats in metres east, up and south of the anchor."""
    anchor: Array
    """Where that lies: in glTF's axes, or with `axes` in the Earth's."""
    extras: dict[str, Any]
    axes: Array | None = None
    """On the globe, the directions of its east, north and up."""
    note: str = ""

    @classmethod
    def local(cls, cloud: Cloud) -> "GltfPlacement":
        frame, anchor = frame_of(cloud), np.zeros(3)
        turn, metres = _turn(frame), frame.metres_per_unit
        is_seen = frame.position_step or joins_positions(frame, _AS_OTHERS_SEE_IT)
        # A tileset that lay so far out would be taken for one on the globe.
        if is_seen and frame.origin and not frame.crs and not is_near_the_ground(frame.origin):
            anchor, frame = turn @ frame.origin + 0.0, replace(frame, origin=None)
        extras = extras_of(frame, metres, cloud.attrs)
        if (metres == 1).all():
            return cls(Motion(turn).of_block, anchor, extras)
        return cls(block_mover(np.c_[metres[:, None] * turn, np.zeros(3)]), anchor, extras)

    @classmethod
    def on_globe(
        cls, cloud: Cloud, location: Any, heading: Any, height_offset: Any
    ) -> "GltfPlacement":
        """Place it by its CRS or at `location`. With neither it is local."""
        offset, frame = checked_offset(height_offset), frame_of(cloud)
        if heading is not None and location is None:
            raise SplatflowError("heading turns a cloud at its location. Give --location too.")
        if frame.crs:
            if location is not None:
                raise SplatflowError(
                    f"The cloud is in {frame.crs:.60}, which gives it a place. Leave out "
                    "--location."
                )
            return cls._by_crs(cloud, offset) if cloud.has_known_place else cls.local(cloud)
        if location is None:
            if offset and not cloud.is_made_up:
                raise SplatflowError("height_offset needs a cloud with a CRS, or --location.")
            return cls.local(cloud)
        lon, lat, height = parts("location", location, 3, "a longitude, a latitude and a height")
        anchor = to_ecef(
            number_between("The longitude of location", lon, -180, 360),
            number_between("The latitude of location, which comes second,", lat, -90, 90),
            number_between("The height of location", height, -1e5, 1e5) + (offset or 0),
        )
        axes = ground_axes(anchor, number("heading", 0 if heading is None else heading))
        return cls(Motion(_turn(frame)).of_block, anchor, _placeless_extras(cloud), axes)

    @classmethod
    def _by_crs(cls, cloud: Cloud, offset: float | None) -> "GltfPlacement":
        frame, crs, note = frame_of(cloud), crs_of(cloud), ""
        move = Reprojection.of(cloud, EARTH_CENTRED, offset)
        axes = ground_axes(move.arrival, frame.heading or 0)
        steps = [
            Motion(frame.to_world).of_block,
            move.of_block,
            Motion(Y_UP_TO_Z_UP.T @ axes.T).of_block,
        ]
        if offset is None and not height_datum(crs) and not frame.is_earth_centred:
            note = (
                f"{crs:.60} says nothing of heights, so they were taken to be above the ellipsoid. "
                "If they are above sea level, give the geoid's height as --height-offset."
            )
        return cls(partial(_in_turn, steps), move.arrival, _placeless_extras(cloud), axes, note)

    @property
    def root_transform(self) -> Array | None:
        """The 4x4 matrix of a tileset, whose tiles have z up."""
        if self.axes is None and not self.anchor.any():
            return None
        is_local = self.axes is None
        rows = [np.eye(3), Y_UP_TO_Z_UP @ self.anchor] if is_local else [self.axes, self.anchor]
        return np.vstack([np.column_stack(rows), [0, 0, 0, 1]])  # type: ignore[arg-type]


def _turn(frame: Frame) -> Array:
    assert frame.to_y_up is not None, "A format with y up is given a stated or a guessed up."
    return frame.to_y_up


def _placeless_extras(cloud: Cloud) -> dict[str, Any]:
    return extras_of(Frame(), np.ones(3), cloud.attrs)


def _in_turn(steps: Sequence[Callable[[Block], Block]], block: Block) -> Block:
    for step in steps:
        block = step(block)
    return block
