"""Where a terrain's samples lie in its tileset's coordinates: on a plane, or on the ellipsoid."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from splatflow.core import progress
from splatflow.core.arrays import Array, Doubles
from splatflow.core.errors import SplatflowError
from splatflow.core.jit import kernel
from splatflow.lod.tileset_json import box_between
from splatflow.place import globe
from splatflow.place.crs import EARTH_CENTRED, height_datum
from splatflow.place.globe import POLAR_RADIUS
from splatflow.place.route import Route
from splatflow.terrain.placement import Placement

# Projecting a point costs more than the rest of its mesh. So a polynomial through a few stands in,
# if it is this close at as many again between them.
NODES, MOST_MISFIT = 5, 1e-4
BOX_PROBES = 9
GEOID_TILT = 3e-4  # The geoid nowhere leans more than this, a minute of arc, to the ellipsoid.


@dataclass(frozen=True)
class Ground:
    """Flat ground: x is east, y north and z up. Arrays of points are (rows, columns, 3)."""

    place: Placement
    cell: float
    """The longer side of a cell, in the tileset's unit."""
    north_up: bool
    """Whether the next row is a right turn from the next column, seen from above."""

    @property
    def to_earth(self) -> Doubles | None:
        return None

    def sag(self, level: int) -> float:
        """Return how far a flat cell of a level lies under the ground."""
        return 0

    def points(self, rows: Array, columns: Array, heights: Any) -> tuple[Doubles, Doubles]:
        """Return the places of samples at these heights, and the way up at each."""
        points, (x, y) = np.empty((rows.size, columns.size, 3)), self._coordinates(rows, columns)
        points[..., 0], points[..., 1], points[..., 2] = x, y, heights
        return points, np.broadcast_to([0.0, 0.0, 1.0], points.shape)

    def box(self, corners: tuple[int, ...], low: float, high: float, margin: float) -> list[float]:
        """Return a box around the samples from top, bottom, left and right, at any such height."""
        ends = self.points(np.array(corners[:2]), np.array(corners[2:]), [low, high])[0]
        return box_between(ends.min((0, 1)) - margin, ends.max((0, 1)) + margin)

    def _coordinates(self, rows: Array, columns: Array) -> tuple[Doubles, Doubles]:
        return self.place.x.at(columns), self.place.y.at(rows[:, None])


@dataclass(frozen=True)
class Globe(Ground):
    """Metres east, north and up of the terrain's middle, on the WGS 84 ellipsoid."""

    route: Route
    """Leads from the terrain's height 0, which may be a geoid, to Earth-centred coordinates."""
    middle: tuple[float, ...] = (0, 0, 0)

    @property
    def _unevenness(self) -> float:
        """Return how far height 0 may stray from a smooth surface, for each metre along it."""
        return GEOID_TILT if self.route.height_offset is None else 0

    @property
    def to_earth(self) -> Doubles:
        axes = globe.east_north_up(np.array(self.middle))
        return np.vstack([np.column_stack([axes, self.middle]), [0, 0, 0, 1]])

    def sag(self, level: int) -> float:
        # The last cell of a row may be half as long again.
        side = 1.5 * self.cell * 2.0**level
        return min(side**2 / (4 * POLAR_RADIUS) + side * self._unevenness, 2 * globe.RADIUS)

    def points(self, rows: Array, columns: Array, heights: Any) -> tuple[Doubles, Doubles]:
        points = self._surface(rows, columns)
        ups, heights = np.empty_like(points), np.zeros(points.shape[:2]) + heights
        _raise(points, ups, heights, self.to_earth)
        return points, ups

    def box(self, corners: tuple[int, ...], low: float, high: float, margin: float) -> list[float]:
        rows, columns = (np.linspace(corners[at], corners[at + 1], BOX_PROBES) for at in (0, 2))
        (feet, ups), middle = self.points(rows, columns, 0), BOX_PROBES // 2
        up, along = ups[middle, middle], feet[middle, middle + 1] - feet[middle, middle - 1]
        side = np.cross(up, along)
        side /= np.linalg.norm(side)
        axes = np.array([np.cross(side, up), side, up])
        probes = np.einsum("hijk,ak->hija", [feet + low * ups, feet + high * ups], axes)
        # Between probes the ground bulges by an eighth of their second difference.
        bulge = sum(np.abs(np.diff(probes, 2, axis)).max((0, 1, 2)) for axis in (1, 2)) / 4
        bulge += self._unevenness * self.cell * max(rows[1] - rows[0], columns[1] - columns[0])
        least, most = probes.min((0, 1, 2)), probes.max((0, 1, 2))
        half = (most - least) / 2 + bulge + margin + 10 * MOST_MISFIT
        centre = np.einsum("a,ak->k", (least + most) / 2, axes)
        return [*centre.tolist(), *(half[:, None] * axes).ravel().tolist()]

    def _surface(self, rows: Array, columns: Array) -> Doubles:
        count = 2 * NODES - 1
        if rows.size * columns.size > count * count:
            down, across = (np.linspace(at[0], at[-1], count) for at in (rows, columns))
            known = self._projected(down, across)
            if np.abs(_fitted(known[::2, ::2], down, across) - known).max() <= MOST_MISFIT:
                return _fitted(known[::2, ::2], rows, columns)
        return self._projected(rows, columns)

    def _projected(self, rows: Array, columns: Array) -> Doubles:
        x, y = np.broadcast_arrays(*self._coordinates(rows, columns))
        points = self.route(np.column_stack([x.ravel(), y.ravel(), np.zeros(x.size)]))
        if not np.isfinite(points).all():
            raise SplatflowError(
                f"Part of the terrain, near ({x.mean():.10g}, {y.mean():.10g}), is no place on "
                f"Earth in {self.route.source:.80}, or lies outside the grid of its datum. Check "
                "the CRS and the origin."
            )
        return points.reshape(*x.shape, 3)


def ground_of(place: Placement, height_offset: float | None) -> Ground:
    if not place.crs:
        if height_offset is not None:
            raise SplatflowError(
                "height_offset (--height-offset) lifts heights to the ellipsoid, and this terrain "
                "is not on the globe. Give it a crs (--crs), or leave the offset out."
            )
        cell = max(abs(place.x.step), abs(place.y.step))
        return Ground(place, cell, place.x.step * place.y.step < 0)
    rows, columns = (np.linspace(0, side - 1, BOX_PROBES) for side in place.shape)
    x, y = (at.ravel() for at in np.meshgrid(place.x.at(columns), place.y.at(rows)))
    route = Route.of(place.crs, EARTH_CENTRED, height_offset, np.column_stack([x, y, 0 * x]))
    note_ellipsoid(place.crs, height_offset)
    rows, columns = ((side - 1) / 2 + np.array([-0.5, 0, 0.5]) for side in place.shape)
    near = Globe(place, 0, True, route)._projected(rows, columns)
    down, across, middle = near[2, 1] - near[0, 1], near[1, 2] - near[1, 0], near[1, 1]
    cell = float(max(np.linalg.norm(down), np.linalg.norm(across)))
    north_up = bool(np.cross(down, across) @ middle > 0)
    return Globe(place, cell, north_up, route, tuple(middle.tolist()))


def note_ellipsoid(crs: str, height_offset: float | None) -> None:
    if height_offset is None and not height_datum(crs):
        progress.note(
            "The CRS names no height datum, so heights count from the ellipsoid. If they count "
            "from sea level, add their datum with --crs, or give --height-offset."
        )


def _fitted(known: Doubles, rows: Array, columns: Array) -> Doubles:
    """Interpolate points that lie evenly from the first row and column to the last."""
    # einsum, unlike a BLAS, sums in the same order on any number of threads.
    narrow = np.einsum("jb,abk->ajk", _lagrange(columns), known)
    return np.asarray(np.einsum("ia,ajk->ijk", _lagrange(rows), narrow, order="C"))


def _lagrange(places: Array) -> Doubles:
    nodes, share = np.arange(NODES), (places - places[0]) / (places[-1] - places[0])
    gaps, same = nodes[:, None] - nodes, np.eye(NODES, dtype=bool)
    factors = ((NODES - 1) * share[:, None, None] - nodes) / np.where(same, 1, gaps)
    return np.asarray(np.where(same, 1, factors).prod(axis=2))


@kernel
def _raise(points: Doubles, ups: Doubles, heights: Doubles, to_earth: Doubles) -> None:
    """Lift Earth-centred points off the ellipsoid, and move them to the frame of `to_earth`."""
    stretch = (globe.RADIUS / POLAR_RADIUS) ** 2
    for i in range(points.shape[0]):
        for j in range(points.shape[1]):
            x, y, z = points[i, j, 0], points[i, j, 1], points[i, j, 2]
            unit = 1 / np.sqrt(x * x + y * y + z * z * stretch * stretch)
            for k in range(3):
                a, b, c = to_earth[0, k], to_earth[1, k], to_earth[2, k]
                ups[i, j, k] = (a * x + b * y + c * z * stretch) * unit
                foot = (
                    a * (x - to_earth[0, 3]) + b * (y - to_earth[1, 3]) + c * (z - to_earth[2, 3])
                )
                points[i, j, k] = foot + heights[i, j] * ups[i, j, k]
