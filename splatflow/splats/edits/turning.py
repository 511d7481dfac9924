"""Change the axes of a cloud's positions, with every splat left where it is in the world."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from splatflow.place.axes import upright
from splatflow.splats.cloud import Cloud
from splatflow.splats.edits.motion import Motion
from splatflow.splats.frames import frame_of, labelled


def turned_up(cloud: Cloud, up: str) -> Cloud:
    """Return the cloud with this axis up. One that does not know its own stays as it is."""
    frame = frame_of(cloud)
    if frame.to_y_up is None:
        return cloud
    turn = upright(up).T @ frame.to_y_up
    turned = labelled(Motion(turn).of_cloud(cloud), up=up)
    if frame.origin and not frame.crs:
        return replace(turned, origin=tuple((turn @ frame.origin + 0.0).tolist()))
    return turned


def in_world_axes(cloud: Cloud) -> Cloud:
    """Return the cloud along the axes of its CRS, so that `position + origin` is in that."""
    frame = frame_of(cloud)
    if not (frame.crs and frame.up):
        return cloud
    heading = (frame.heading or 0.0) if frame.is_earth_centred else None
    return labelled(Motion(frame.to_world).of_cloud(cloud), up=None, heading=heading)


def in_common_axes(clouds: Sequence[Cloud], crs: str | None) -> list[Cloud]:
    """Give all this CRS and its axes, or with none the first up that is stated."""
    if crs:
        return [in_world_axes(labelled(cloud, crs=crs)) for cloud in clouds]
    up = next(filter(None, (frame_of(cloud).up for cloud in clouds)), None)
    return [turned_up(cloud, up) if up else cloud for cloud in clouds]


def without_origin(cloud: Cloud) -> Cloud:
    """Return the cloud with its origin added to its positions."""
    shift = np.array(cloud.origin or (0.0, 0.0, 0.0)) @ frame_of(cloud).to_world
    return labelled(replace(Motion(shift=shift).of_cloud(cloud), origin=None), position_step=None)
