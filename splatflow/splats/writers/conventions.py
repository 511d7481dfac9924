"""The one conversion from a cloud's frame to the conventions of a format."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from splatflow.core import progress
from splatflow.core.records import Conventions
from splatflow.core.written import Written
from splatflow.engine.job import Job
from splatflow.engine.plan import Plan, PlanContext, surveyed
from splatflow.place.axes import direction_of
from splatflow.place.frame import Frame
from splatflow.splats.cloud import Cloud
from splatflow.splats.edits.motion import Motion
from splatflow.splats.edits.turning import in_world_axes, turned_up, without_origin
from splatflow.splats.excess import limit_opacity
from splatflow.splats.frames import frame_of, step_at, with_guessed_up

_MILLIMETRE, _CENTIMETRE = 0.001, 0.01


def converted(cloud: Cloud, conventions: Conventions) -> Cloud:
    """Return the cloud as the format must hold it for viewers to show it right. No guess counts."""
    if conventions.limits_opacity:
        cloud = limit_opacity(cloud)
    frame = frame_of(cloud)
    if conventions.axes in ("as given", "y up", "z up"):
        return cloud
    if frame.is_earth_centred:
        # Positions that were asked for along the Earth's axes stay so, where the format can say it.
        is_levelled = frame.heading is not None or conventions.axes != "level"
        if is_levelled and (not frame.up or conventions.axes in ("world", "-y up")):
            cloud = turned_up(cloud, "-y")
    elif conventions.axes in ("world", "-y up") and frame.crs:
        cloud = in_world_axes(cloud)
    elif conventions.axes == "-y up" and frame.up not in (None, "-y"):
        progress.note_once(f"Turned {frame.up} up to -y up, as this format cannot name its axes.")
        cloud = turned_up(cloud, "-y")
    if conventions.position_bits and joins_positions(frame_of(cloud), conventions):
        cloud = without_origin(cloud)
    return cloud


def with_z_up(cloud: Cloud) -> Cloud:
    """Return a cloud whose up is known along the axes of its CRS, or else of its orthophoto."""
    frame = frame_of(cloud)
    if frame.crs or not frame.up:
        return in_world_axes(cloud)
    upward, east = direction_of(frame.up), direction_of("y" if frame.up[-1] == "x" else "x")
    turn = np.array([east, np.cross(upward, east), upward]) + 0.0
    x, y, z = (turn @ (frame.origin or np.zeros(3)) + 0.0).tolist()
    return replace(Motion(turn).of_cloud(cloud), origin=frame.origin and (x, y, z))


def joins_positions(frame: Frame, conventions: Conventions) -> bool:
    """Whether the origin goes into the positions, where every viewer will see it.

    It does if it was taken from them and they lose nothing, or if it would be lost for little.
    """
    if not frame.origin or frame.is_earth_centred or (frame.crs and conventions.axes == "named"):
        return False
    step = step_at(frame.origin, conventions.position_bits or 24)
    if frame.position_step and step <= max(frame.position_step, _MILLIMETRE):
        return True
    return not (conventions.holds_origin or frame.crs) and step <= _CENTIMETRE


def with_known_up(
    cloud: Cloud, conventions: Conventions, write: Callable[[Cloud], Job[Written]]
) -> Job[Written]:
    """Return the job of `write`, after a guess at up if the format must have one."""
    if conventions.axes not in ("named", "y up", "z up") or frame_of(cloud).to_y_up is not None:
        return write(cloud)
    from splatflow.splats.scene.survey import Scene, surveying

    usual = write(with_guessed_up(cloud, "-y"))

    def plan(context: PlanContext) -> Plan[Written]:
        def writing(scene: Scene | None) -> Plan[Written]:
            job = write(with_guessed_up(cloud, str(scene.up))) if scene else usual
            return job.plan(context)

        return surveyed(surveying(cloud, context, None), writing)

    return replace(usual, plan=plan)
