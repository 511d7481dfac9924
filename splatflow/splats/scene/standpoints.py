"""Choose the places and headings from which a walker sees most of a scan, and sees it sharply.

Rays from every free place find what each view would show. Views are then taken one by one, each for
how much it adds to what the earlier ones show.
"""

import math
from typing import NamedTuple

import numpy as np

from splatflow.formats.splat_values import Array
from splatflow.place.axes import turned
from splatflow.splats.scene.occupancy import Occupancy

FOV, _PITCH = 75.0, -10.0
MOST_STANDPOINTS, _FEWEST = 32, 8
# Past the fewest, a view must add this share of what the first shows.
_LEAST_GAIN = 0.2
_MOST_EYES, _AZIMUTHS, _HEADINGS = 300, 48, 16
_ELEVATIONS = np.radians(_PITCH + np.linspace(-0.45, 0.45, 9) * FOV)
# In eye heights: how far a walker looks, and nearer than what a thing is only in the way.
_REACH, _TOO_NEAR = 12, 0.7
_CELLS_IN_A_REGION = 3
# In eye heights: what a direction that shows nothing counts as, and the most that any does.
_BLANK, _ROOM_ENOUGH = 0.1, 3


class Standpoint(NamedTuple):
    eye: Array
    target: Array


def choose_standpoints(space: Occupancy, axes: Array, is_roofed: bool) -> list[Standpoint]:
    """Return them best first. `axes` are those of the grid, as rows."""
    if not (sights := _sights(space, is_roofed)):
        return []
    eyes, cells, distances, worth = sights
    regions, detail = _regions(space)

    half = int(FOV / 2 / 360 * _AZIMUTHS)
    headings = np.arange(0, _AZIMUTHS, _AZIMUTHS // _HEADINGS)
    in_view = (headings[:, None] + np.arange(-half, half + 1)) % _AZIMUTHS
    seen, worth, distances = (
        each.reshape(len(eyes), _AZIMUTHS, -1)[:, in_view].reshape(len(eyes) * _HEADINGS, -1)
        for each in (regions[cells], worth, distances)
    )
    found = []
    for view in _greedily(seen, worth, detail):
        cell = np.array(np.unravel_index(eyes[view // _HEADINGS], space.grid.shape))
        eye = space.grid.low + (cell + 0.5) * space.grid.cell
        ahead = _direction(headings[view % _HEADINGS] * math.tau / _AZIMUTHS, np.radians(_PITCH))
        far = max(float(np.median(distances[view])), space.eye) * space.grid.cell[0]
        found.append(Standpoint(*turned(axes.T, np.array([eye, eye + far * ahead]))))
    return found


def choose_centre(space: Occupancy, axes: Array, is_roofed: bool) -> Standpoint | None:
    """Return the place with the most to see all around. The best single view is from a corner."""
    if not (sights := _sights(space, is_roofed)):
        return None
    eyes, _, distances, worth = sights
    # Or it would favour the top of a hedge, which sees furthest.
    room = (distances / space.eye).clip(max=_ROOM_ENOUGH)
    by_azimuth = (worth * room).reshape(len(eyes), _AZIMUTHS, -1).mean(axis=2)
    best = int(np.log(by_azimuth + _BLANK).round(9).sum(axis=1).argmax())
    cell = np.array(np.unravel_index(eyes[best], space.grid.shape))
    eye = space.grid.low + (cell + 0.5) * space.grid.cell
    ahead = _direction(by_azimuth[best].argmax() * math.tau / _AZIMUTHS, np.radians(_PITCH))
    return Standpoint(
        *turned(axes.T, np.array([eye, eye + space.eye * space.grid.cell[0] * ahead]))
    )


def free_places(space: Occupancy, axes: Array, is_roofed: bool) -> Array:
    cells = np.unravel_index(_spread_out(space.standing_room(is_roofed)), space.grid.shape)
    return turned(axes.T, space.grid.low + (np.column_stack(cells) + 0.5) * space.grid.cell)


def _sights(space: Occupancy, is_roofed: bool) -> tuple[Array, Array, Array, Array] | None:
    """Return the free places, and for each one's rays the cell, the distance and the worth."""
    if not len(eyes := _spread_out(space.standing_room(is_roofed))):
        return None
    azimuths = np.arange(_AZIMUTHS) * math.tau / _AZIMUTHS
    rays = _direction(azimuths[:, None], _ELEVATIONS).reshape(-1, 3)
    cells, distances = space.hits(eyes, rays, _REACH * space.eye)
    if not (is_hit := cells >= 0).any():
        return None
    # A trainer makes splats small near its cameras, so good places see small ones.
    fineness = distances / space.size.reshape(-1)[cells]
    worth = (fineness / np.median(fineness[is_hit])).clip(0, 1) * is_hit
    worth *= distances >= _TOO_NEAR * space.eye
    return eyes, cells, distances, worth


def _direction(azimuth: Array, elevation: Array) -> Array:
    level = np.cos(elevation)
    parts = level * np.cos(azimuth), level * np.sin(azimuth), np.sin(elevation)
    # Rounding hides what differs between maths libraries.
    return np.stack(np.broadcast_arrays(*parts), axis=-1).round(9)


def _spread_out(clearance: Array) -> Array:
    """Return the flat index of the clearest cell in each square of a lattice."""
    cells = np.flatnonzero(clearance)
    cells = cells[np.argsort(-clearance.reshape(-1)[cells].astype(int), kind="stable")]
    places = np.array(np.unravel_index(cells, clearance.shape))
    for side in range(1, max(clearance.shape)):
        squares = np.ravel_multi_index(tuple(places // side), clearance.shape)
        if len(firsts := np.unique(squares, return_index=True)[1]) <= _MOST_EYES:
            break
    return np.asarray(cells[firsts])


def _regions(space: Occupancy) -> tuple[Array, Array]:
    """Return each cell's region of a few cells, and how much each region has to show."""
    x, y, z = (np.arange(side) // _CELLS_IN_A_REGION for side in space.grid.shape)
    regions = ((x[:, None] * (y[-1] + 1) + y)[..., None] * (z[-1] + 1) + z).reshape(-1)
    return regions, np.cbrt(np.bincount(regions, space.points.reshape(-1))).round(6)


def _greedily(seen: Array, worth: Array, detail: Array) -> list[int]:
    """Return rows of rays. A region counts by the cube root of its rays, so new ones count most."""
    keys = np.arange(len(seen))[:, None] * len(detail) + seen
    pairs, pair = np.unique(keys[worth > 0], return_inverse=True)
    (view, region), amount = np.divmod(pairs, len(detail)), np.bincount(pair, worth[worth > 0])
    shown, weight, chosen, gains = np.zeros(len(detail)), detail[region], list[int](), list[float]()
    while len(chosen) < MOST_STANDPOINTS:
        before = shown[region]
        added = np.bincount(
            view, weight * ((np.cbrt(before + amount) - np.cbrt(shown)[region]).round(9)), len(seen)
        )
        added[chosen] = 0
        gains.append(added.max())
        if gains[-1] <= _LEAST_GAIN * gains[0] * (len(chosen) >= _FEWEST):
            break
        chosen.append(int(added.argmax()))
        shown[region[view == chosen[-1]]] += amount[view == chosen[-1]]
    return chosen
