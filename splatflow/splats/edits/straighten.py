"""`straighten`: turn a scan so that its floor is level, and its walls lie along the axes."""

import inspect
import math

import numpy as np

from splatflow.core import progress
from splatflow.core.errors import SplatflowError
from splatflow.core.resources import Resources
from splatflow.core.tokens import token
from splatflow.engine.job import Job
from splatflow.engine.plan import Plan, PlanContext
from splatflow.formats.splat_values import Array
from splatflow.splats.cloud import Cloud
from splatflow.splats.datasets import on_datasets
from splatflow.splats.edits.transforms import transform
from splatflow.splats.frames import frame_of, labelled
from splatflow.splats.scene.floor import Floor
from splatflow.splats.scene.sample import sampled_names
from splatflow.splats.scene.survey import Scene, known_up, surveying

_ANY_TURN = 10.0, 20.0, 30.0


@on_datasets
def straighten(
    cloud: Cloud, *, up: str | None = None, resources: Resources | None = None
) -> Job[Cloud]:
    """Turn a scan about its origin so that its floor is level, with -y up and walls along the axes.

    The floor is found by this call, and the turn is lazy. A scan with no floor is refused.

    Args:
        up: The axis that is nearest to up now, if the scan does not show which that is. By default
            the cloud's own.
        resources: The memory, workers and scratch to use. They never change the result.

    >>> floor = splatflow.open_cloud("scan.ply")
    >>> floor["position"] = floor.position * [1, 1, 0]
    >>> splatflow.straighten(floor, up="z").attrs["up"]
    '-y'
    """
    if crs := frame_of(cloud).crs:
        raise SplatflowError(
            f"A cloud in {crs:.60} is level already, and turning it would take it off its place. "
            "Leave out --straighten."
        )
    stated = known_up(cloud, up)

    def plan(context: PlanContext) -> Plan[Cloud]:
        survey = surveying(cloud, context, stated)
        return Plan([survey], lambda at: _turned(cloud, _told_angles(_floor_of(survey.run(at)))))

    name = token("straighten", cloud.kept_blocks(sampled_names(cloud)).name)
    return Job(
        plan, identity=name, inputs=cloud.inputs, expected=lambda _: _turned(cloud, _ANY_TURN)
    )


def _floor_of(scene: Scene) -> Floor:
    if not (floor := scene.evident_floor):
        under = f" with {scene.stated_up} up" if scene.stated_up else ""
        raise SplatflowError(
            f"Cannot straighten this scan: it has no floor{under}, as no level surface lies under "
            "most of it. Turn it with --rotate or --matrix."
        )
    if floor.doubt:
        way = "Turn it with --rotate" if scene.stated_up else "Give the axis nearest to up as --up"
        raise SplatflowError(f"Cannot straighten this scan: {floor.doubt}. {way}.")
    return floor


def levelling_angles(floor: Floor) -> tuple[float, ...]:
    """Return the least turn that will do, as degrees about x, y and z."""
    one, other, up = floor.axes
    if floor.has_walls:
        rights = [one, other, -one, -other]
    else:  # The heading at which the matrix has its largest trace.
        angle = math.atan2(other[0] - one[2], one[0] + other[2])
        rights = [math.cos(angle) * one + math.sin(angle) * other]
    turn: Array = max((np.array([at, -up, np.cross(up, at)]) for at in rights), key=np.trace)
    x = math.atan2(turn[2, 1], turn[2, 2])
    y = math.atan2(-turn[2, 0], math.hypot(turn[2, 1], turn[2, 2]))
    # From x, so that the three still give the turn where y is a right angle.
    z = math.atan2(*(math.sin(x) * turn[:2, 2] - math.cos(x) * turn[:2, 1]) * (1, -1))
    return tuple(round(math.degrees(at), 3) + 0.0 for at in (x, y, z))


def _told_angles(floor: Floor) -> tuple[float, ...]:
    angles = levelling_angles(floor)
    walls = ", with walls along x and z" if floor.has_walls else ""
    progress.note_once(f"Straightened by --rotate {','.join(map(str, angles))}. Up is -y{walls}.")
    return angles


def _turned(cloud: Cloud, angles: tuple[float, ...]) -> Cloud:
    return labelled(inspect.unwrap(transform)(cloud, rotate=angles), up="-y")
