"""Stand a cloud on the globe: by its CRS, or at a place that the user gives."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from splatflow.core.arguments import number, number_between, parts
from splatflow.core.errors import SplatflowError
from splatflow.formats.splat_values import Array, Block
from splatflow.place.crs import height_datum, parsed
from splatflow.place.globe import east_north_up, to_ecef
from splatflow.place.route import checked_offset
from splatflow.splats.cloud import Cloud
from splatflow.splats.edits.motion import Motion
from splatflow.splats.edits.reprojection import Reprojection, crs_of
from splatflow.splats.frames import GEOCENTRIC, Y_UP_TO_Z_UP, extras_of, upright


@dataclass(frozen=True)
class Footing:
    to_gltf: Callable[[Block], Block]
    """Gives the splats in metres east, up and south of the anchor."""
    to_earth: Array | None
    """The 4x4 matrix from east, north and up of the anchor."""
    extras: dict[str, Any]
    note: str = ""

    @classmethod
    def of(
        cls, cloud: Cloud, up: str | None, location: Any, heading: Any, height_offset: Any
    ) -> "Footing":
        offset, turn = checked_offset(height_offset), upright(cloud, up)
        if heading is not None and location is None:
            raise SplatflowError("heading turns a cloud at its location. Give --location too.")
        if "crs" in cloud.attrs:
            if location is not None:
                raise SplatflowError(
                    f"The cloud is in {cloud.attrs['crs']!s:.60}, which gives it a place. Leave "
                    "out --location."
                )
            return cls._by_crs(cloud, up, offset)
        if location is None:
            if offset and not cloud.is_made_up:
                raise SplatflowError("height_offset needs a cloud with a CRS, or --location.")
            return cls(Motion(turn).of_block, None, extras_of(cloud, up))
        lon, lat, height = parts("location", location, 3, "a longitude, a latitude and a height")
        anchor = to_ecef(
            number_between("The longitude of location", lon, -180, 360),
            number_between("The latitude of location, which comes second,", lat, -90, 90),
            number_between("The height of location", height, -1e5, 1e5) + (offset or 0),
        )
        angle = math.radians(number("heading", 0 if heading is None else heading))
        cos, sin = math.cos(angle), math.sin(angle)
        axes = east_north_up(anchor) @ np.array([[cos, sin, 0], [-sin, cos, 0], [0, 0, 1]])
        return cls(Motion(turn).of_block, _frame(axes, anchor), _mode(cloud))

    @classmethod
    def _by_crs(cls, cloud: Cloud, up: str | None, offset: float | None) -> "Footing":
        steps: list[Callable[[Block], Block]] = []
        crs, note = crs_of(cloud), ""
        if up and parsed(crs).is_geocentric:
            raise SplatflowError(
                f"A cloud in {crs:.60} stands on the globe already. Leave out --up."
            )
        if up:
            steps.append(Motion(Y_UP_TO_Z_UP @ upright(cloud, up)).of_block)
        move = Reprojection.of(cloud, f"EPSG:{GEOCENTRIC}", offset)
        axes = east_north_up(move.arrival)
        steps += [move.of_block, Motion(Y_UP_TO_Z_UP.T @ axes.T).of_block]
        if offset is None and not height_datum(crs) and not parsed(crs).is_geocentric:
            note = (
                f"{crs:.60} says nothing of heights, so they were taken to be above the ellipsoid. "
                "If they are above sea level, give the geoid's height as --height-offset."
            )
        return cls(partial(_in_turn, steps), _frame(axes, move.arrival), _mode(cloud), note)


def _mode(cloud: Cloud) -> dict[str, Any]:
    """Return the extras that still hold once a cloud is on the globe."""
    mode = cloud.attrs.get("render_mode")
    return {"splatflow": {"render_mode": str(mode)}} if mode else {}


def _frame(axes: Array, anchor: Array) -> Array:
    return np.vstack([np.column_stack([axes, anchor]), [0, 0, 0, 1]])


def _in_turn(steps: list[Callable[[Block], Block]], block: Block) -> Block:
    for step in steps:
        block = step(block)
    return block
