"""Whether a scan is level and in metres, as a walker needs, and the flags that would make it so."""

import math

import numpy as np

from splatflow.core.errors import SplatflowError, warn
from splatflow.formats.splat_values import Array
from splatflow.place.axes import direction_of, turned
from splatflow.splats.edits.straighten import levelling_angles
from splatflow.splats.scene.grid import quantiles_by_square
from splatflow.splats.scene.sample import BODY_TAIL, trimmed
from splatflow.splats.scene.survey import Scene

_MOST_TILT = 3
# Ceilings, in metres: the lowest that a walker passes under, and what no room has.
_LOWEST_ROOM, _USUAL_ROOM, _TALL_ROOM, _NO_ROOM = 1.8, 2.6, 7, 50
# Walls with no roof may be a fence if they are this far apart, and houses if they are this high.
_NARROWEST_YARD, _LOWEST_HOUSE = 5, 13
_TALL_FURNITURE, _LEAST_FURNISHED = 1.9, 0.015
_UNITS, _LIKELY_ROOM = (0.3048, 0.0254, 0.01, 0.001), (2.3, 3.3)
_SECTORS, _WALLED, _SQUARES, _MOST_UNDER_WALLS = 24, 0.8, 48, 0.3


def check_suitable(scene: Scene, metres: float, is_mapped: bool, has_eye: bool) -> None:
    """Refuse what nobody could walk in. A given eye settles what is only doubtful."""
    place = scene.as_place
    if not (floor := place.floor):
        if scene.kind == "object" and not has_eye:
            raise SplatflowError(
                f"Cannot walk in this scan: it seems to be an object, with no floor under it when "
                f"{scene.up} is up. If it is a place, give a point over its floor as --eye, or "
                "another --up."
            )
        return
    if is_mapped:  # Its up and its unit are known, and its ground may slope.
        return
    faults, flags, ways_out = [], [], ""
    tilt = math.degrees(math.acos(min(1.0, float(floor.axes[2] @ direction_of(scene.up)))))
    if tilt > _MOST_TILT:
        faults.append(f"it is {tilt:.1f} degrees off level, and the limit is {_MOST_TILT}")
        flags.append(_levelling(scene))

    points = metres * (turned(floor.axes, scene.sample.subject.position) - (0, 0, floor.height))
    is_roofed = bool(floor.storey)
    height = metres * floor.storey if floor.storey else floor.has_walls * _wall_height(points)
    if height and not _LOWEST_ROOM <= height <= _TALL_ROOM:
        found = f"its {'rooms' if is_roofed else 'walls'} are {height:.3g} high"
        scale = f"--scale {(factor := _factor(height)):.4g}"
        is_certain = is_roofed and not _LOWEST_ROOM <= height <= _NO_ROOM
        if is_certain or (not has_eye and _is_out_of_scale(points, height, is_roofed)):
            faults.append(
                f"{found}, so it is not in metres, as the walker is (the scale below makes them "
                f"{height * factor:.1f} m)"
            )
            flags.append(scale)
            if not is_certain:
                ways_out = " If it is in metres after all, give a point over its floor as --eye."
        elif not faults:
            warn(f"Took this scan to be in metres, where {found}. If it is not, give {scale}.")
    if faults:
        if not scene.stated_up:
            ways_out += f" But if {scene.up} is not up, first give the right --up."
        raise SplatflowError(
            f"Cannot walk in this scan: {'; and '.join(faults)}. Give {' '.join(flags)}, to the "
            f"splats and the collision data alike.{ways_out}"
        )


def _levelling(scene: Scene) -> str:
    """`--straighten` guesses nothing, so a bare room needs more."""
    for known, flags in ((scene, ""), (Scene(scene.dense, scene.up), f"--up {scene.up} ")):
        if known.evident_floor and not known.evident_floor.doubt:
            return f"{flags}--straighten"
    assert scene.as_place.floor
    return f"--rotate {','.join(map(str, levelling_angles(scene.as_place.floor)))} --up -y"


def _factor(height: float) -> float:
    """Return a common unit in which rooms of this height are likely, or else a guess."""
    likely = (unit for unit in _UNITS if _LIKELY_ROOM[0] <= height * unit <= _LIKELY_ROOM[1])
    return next(likely, float(f"{_USUAL_ROOM / height:.3g}"))


def _is_out_of_scale(points: Array, height: float, is_roofed: bool) -> bool:
    if height < _LOWEST_ROOM:
        return bool(np.ptp(trimmed(points, BODY_TAIL), axis=0)[:2].min() < _NARROWEST_YARD)
    if height > _NO_ROOM:
        return True
    # A hall is as high as a room in feet, but its furniture is not.
    points = points[points[:, 2] < 0.75 * height]
    _, (tops,) = quantiles_by_square(points, height / 6, [0.9])
    furniture = tops[(tops > 0.04 * height) & (tops < 0.45 * height)]
    if len(furniture) <= _LEAST_FURNISHED * len(tops):
        return False
    is_tall = bool(np.quantile(furniture, 0.6) > _TALL_FURNITURE)
    return is_tall and (is_roofed or height < _LOWEST_HOUSE)


def _wall_height(points: Array) -> float:
    """Return the height of thin walls that stand around the whole floor, or 0."""
    (low, high), top = trimmed(points, BODY_TAIL), float(np.quantile(points[:, 2], 0.98))
    plan = (points - (low + high) / 2)[:, :2] / (high - low)[:2].clip(1e-30)
    sector = np.arctan2(*plan.T) / math.tau * _SECTORS // 1 % _SECTORS
    radius, squares = np.hypot(*plan.T), plan * _SQUARES // 1
    is_floor, is_wall = points[:, 2] < 0.1 * top, abs(points[:, 2] - 0.8 * top) < 0.15 * top
    if len(np.unique(squares[is_wall], axis=0)) > _MOST_UNDER_WALLS * _SQUARES**2:
        return 0.0
    walled = 0
    for each in range(_SECTORS):
        floor, wall = (radius[part & (sector == each)] for part in (is_floor, is_wall))
        if len(floor) and len(wall):
            walled += np.quantile(wall, 0.9) > 0.95 * np.quantile(floor, 0.9)
    return top if walled >= _WALLED * _SECTORS else 0.0
