"""Where the search for floors begins, and where the walker does. Points are in voxels."""

import math
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from splatflow.formats.splat_values import Array
from splatflow.splats.collision.grid import EYE_HEIGHT, VoxelGrid
from splatflow.splats.collision.reach import BASE, CELL, FLOOR, REGION, TOP, Runs
from splatflow.splats.collision.request import WalkRequest, moved
from splatflow.splats.scene.survey import Scene

# In metres: how far a place may move to find a floor, and a start to find room.
_NEAR, _FARTHEST, _ELBOW_ROOM = 1.0, 3.0, 0.4
_LEAST_AREA, _LARGE_REGION, _SPARE_PLACES = 1.0, 0.25, 64
# The shares of a room's floor that are under a ceiling, and at one height.
_ROOFED, _LEVEL = 0.9, 0.5
_AHEAD, _DOWNWARD = 3.0, 0.3


class Place(NamedTuple):
    foot: Array
    """Where the floor should be."""
    leeway: float
    """By how much it may be higher."""
    ahead: Array
    is_given: bool = False
    is_doubtful: bool = False
    """It may as well be on the roof, or on the clutter outside a window."""


class Start(NamedTuple):
    """In the output's metres."""

    eye: list[float]
    target: list[float]
    area: float
    """Of all floors that can be walked on."""


def places_to_try(request: WalkRequest, scene: Scene, grid: VoxelGrid) -> list[Place]:
    """Return the user's place and then the survey's, best first."""
    matrix, places, down = grid.to_voxels, [], np.array([0.0, -1, 0])
    points = moved(matrix, scene.sample.subject.position)
    middle = np.median(points, axis=0)
    if (scene := scene.as_place).floor:
        height = scene.eye_height * float(np.linalg.norm(matrix[1, :3]))
        views = [moved(matrix, np.array(standpoint)) for standpoint in scene.standpoints]
        leeway = max(height / 3, grid.body.step)
        places = [Place(eye + height * down, leeway, target - eye) for eye, target in views]
        if places and scene.floor.storey:  # The views leave out small rooms, which may be shut.
            feet = moved(matrix, scene.free_places) + height * down
            places += [Place(foot, leeway, middle - foot, is_doubtful=True) for foot in feet]
    if not places:  # The lower splats are the likeliest to be of the ground.
        low = points[points[:, 1] <= np.quantile(points[:, 1], 0.3)][:_SPARE_PLACES]
        low = low[np.argsort(np.linalg.norm(low - middle, axis=1), kind="stable")]
        places = [Place(point, grid.body.step, middle - point) for point in low]
    if request.eye is not None:
        eye, height = moved(matrix, request.eye[None])[0], EYE_HEIGHT / grid.size
        places.insert(0, Place(eye + height * down, height + grid.body.step, middle - eye, True))
    return places


def seed_of(place: Place, runs: Runs, grid: VoxelGrid) -> tuple[int, int] | None:
    """Return the cell and the height of the floor that is most likely meant, if there is one."""
    (across, deep), reach, found = grid.cells, math.ceil(_NEAR / grid.cell_size), []
    x, z = (int(np.clip(at // grid.cell, -(2**30), 2**30)) for at in place.foot[::2])
    for k in range(max(z - reach, 0), min(z + reach + 1, deep)):
        for i in range(max(x - reach, 0), min(x + reach + 1, across)):
            for run in range(*runs.starts[i + k * across :][:2]):
                rise = runs.top[run] - place.foot[1]
                is_near = rise <= place.leeway and (place.is_given or -rise <= place.leeway)
                if runs.has_headroom[run] and is_near:
                    miss = 3 * abs(rise) + grid.cell * math.hypot(i - x, k - z)
                    found.append((miss, i + k * across, int(runs.top[run])))
    return min(found)[1:] if found else None


def rooms_among(floors: Array, grid: VoxelGrid) -> set[int]:
    """Return the regions that are level and under a ceiling."""
    rooms = set()
    for region in np.flatnonzero(np.bincount(floors[:, REGION]) * grid.cell_size**2 >= _LEAST_AREA):
        heights, tops = floors[floors[:, REGION] == region][:, [FLOOR, TOP]].T
        is_level, is_roofed = abs(heights - np.median(heights)) <= 1, tops - heights < grid.body.lid
        if is_level.mean() >= _LEVEL and is_roofed.mean() >= _ROOFED:
            rooms.add(int(region))
    return rooms


def start_in(
    floors: Array, tried: list[tuple[Place, int]], grid: VoxelGrid, target: Array | None
) -> Start | None:
    """Return the first of the places, each with its floor, that has room and leads somewhere."""
    areas = np.bincount(floors[:, REGION]) * grid.cell_size**2
    for place, height in tried:
        least = max(_LEAST_AREA, _LARGE_REGION * areas.max() * (not place.is_given))
        foot = np.array([place.foot[0], height, place.foot[2]])
        if (clear := _clear_spot(floors, areas >= least, foot, grid, place.is_given)) is not None:
            eye = grid.low + clear * grid.size + (0, EYE_HEIGHT, 0)
            ahead = place.ahead * (1, 0, 1) if place.ahead[::2].any() else np.array([0, 0, -1.0])
            aim = eye + _AHEAD * ahead / np.linalg.norm(ahead) - (0, _DOWNWARD, 0)
            if target is not None and np.abs(target - eye).max() > grid.size:
                aim = target
            return Start(eye.round(4).tolist(), aim.round(4).tolist(), float(areas.sum()))
        if place.is_given:
            break
    return None


def _clear_spot(
    floors: Array, is_large: Array, foot: Array, grid: VoxelGrid, is_given: bool
) -> Array | None:
    """Return the nearest point with level floor all around it."""
    across, reach = grid.cells[0], math.ceil((_NEAR if is_given else _FARTHEST) / grid.cell_size)
    room = max(round(_ELBOW_ROOM / grid.cell_size), 1)
    side, corner = 2 * (reach + room) + 1, (foot[::2] // grid.cell).astype(int) - reach - room
    first = corner[1] * across
    near = floors[(floors[:, CELL] >= first) & (floors[:, CELL] < first + side * across)]
    x, z = near[:, CELL] % across - corner[0], near[:, CELL] // across - corner[1]
    is_near = (x >= 0) & (x < side) & is_large[near[:, REGION]]
    is_near &= near[:, BASE] == near[:, FLOOR]
    is_near &= abs(near[:, FLOOR] - foot[1]) <= grid.body.head / 2
    heights = np.full((side, side), np.nan)
    heights[x[is_near], z[is_near]] = near[is_near, FLOOR]
    # A user's own place stays if the walker fits there at all. Ours is not on a bed, or on a step.
    step, usual = grid.body.step, np.median(near[is_near, FLOOR]) if is_near.any() else 0
    tries = [(1, step, np.inf)] if is_given else [(room, step / 4, step / 2), (1, step, np.inf)]
    for around, unevenness, rise in tries:
        windows = sliding_window_view(heights, (2 * around + 1,) * 2)
        is_clear = np.ptp(windows, axis=(2, 3)) <= unevenness
        is_clear &= windows[..., around, around] <= usual + rise
        if len(cells := np.argwhere(is_clear) + around):
            best = cells[((cells - side // 2) ** 2).sum(axis=1).argmin()]
            is_there = is_given and (best == side // 2).all()
            at = foot[::2] if is_there else (corner + best + 0.5) * grid.cell
            return np.array([at[0], heights[tuple(best)], at[1]])
    return None
