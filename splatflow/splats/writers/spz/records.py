"""The SPZ extensions that give a file's axes and its place on the globe."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from splatflow.core.errors import SplatflowError, collected_warnings
from splatflow.formats.spz.extensions import (
    SYSTEM_WITH_UP,
    Place,
    change_of_axes,
    format_extensions,
)
from splatflow.place.crs import EARTH_CENTRED, epsg_code, pyproj
from splatflow.place.globe import heading_of
from splatflow.place.route import checked_offset
from splatflow.splats.cloud import Cloud
from splatflow.splats.edits.motion import quaternion_of
from splatflow.splats.edits.reprojection import Reprojection, place_on_earth
from splatflow.splats.edits.turning import in_world_axes, turned_up
from splatflow.splats.frames import frame_of, labelled


def named_and_placed(
    cloud: Cloud, version: int, height_offset: float | None
) -> tuple[Cloud, bytes]:
    """Return the cloud in axes that SPZ can name, and the records that say where it stands."""
    frame, offset = frame_of(cloud), checked_offset(height_offset)
    up = (frame.up if frame.up in SYSTEM_WITH_UP else "-y") if frame.up else "z"
    if offset and not frame.crs and not cloud.is_made_up:
        raise SplatflowError("height_offset needs a cloud with a CRS.")
    if version == 2:  # Its readers refuse a file with records, so it has SPZ's own y up.
        is_stated = frame.to_y_up is not None and not frame.is_up_guessed
        keeps_map = frame.crs and not frame.is_earth_centred
        return in_world_axes(cloud) if keeps_map or not is_stated else turned_up(cloud, "y"), b""
    if frame.crs and (offset or not (frame.is_earth_centred and epsg_code(frame.crs))):
        cloud = _earth_centred(in_world_axes(cloud), offset) if _has_place(cloud) else cloud
    if frame_of(cloud).up != up:
        cloud = turned_up(cloud, up)
    frame, place = frame_of(cloud), None
    if frame.crs and frame.origin and frame.is_earth_centred:
        to_earth = frame.to_world @ change_of_axes("RUB", SYSTEM_WITH_UP[up])
        place = Place(frame.origin, tuple(quaternion_of(to_earth).tolist()), 1.0, frame.crs)
    return cloud, format_extensions(up, frame.is_up_guessed, place)


def _has_place(cloud: Cloud) -> bool:
    """A CRS that cannot be the cloud's is left out, with the warning of any other loss."""
    pyproj()
    with suppress(SplatflowError), collected_warnings():
        return bool(place_on_earth(cloud))
    return False


def _earth_centred(cloud: Cloud, height_offset: float | None) -> Cloud:
    """The record has no place for a map. The level frame follows the map's grid at the origin."""
    move, frame = Reprojection.of(cloud, EARTH_CENTRED, height_offset), frame_of(cloud)
    move = replace(move, arrival=move.route(move.departure[None])[0])
    east = move.derivative @ np.asarray(frame.to_y_up)[0]
    return labelled(move.of_cloud(cloud), heading=heading_of(move.arrival, east))
