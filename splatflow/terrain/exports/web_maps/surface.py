"""A terrain's heights at the nodes of a web map's finest level."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from splatflow.core.arrays import Array, Doubles
from splatflow.core.errors import SplatflowError
from splatflow.core.jit import inline, kernel
from splatflow.place.globe import RADIUS
from splatflow.place.route import Route
from splatflow.terrain.placement import Placement
from splatflow.terrain.scratch_raster import Heights

PROBES = 33
RIM = 2  # For this many samples the edge's heights go on, so that no cell at the edge sinks.
MOST_PITCH, MOST_DRIFT_IN_CELLS = 32, 1e-3
MERCATOR_LIMIT = 85.0511287798066
FINEST_LEVEL = 24
# A mesh's vertex is rounded to 1/32767 of its tile's side, along either axis.
VERTEX_DRIFT_IN_CELLS = 1 / 256


@dataclass(frozen=True)
class Tiling:
    """Rows count from the north, and columns from 180° west."""

    cells: int
    """Along a tile."""
    is_mesh: bool
    """A mesh has nodes at the corners of cells, on a plain grid of degrees with two root tiles.
    An image has them in the middle, in Web Mercator."""

    def shape(self, level: int) -> tuple[int, int]:
        return 1 << level, 1 << level + self.is_mesh

    def degrees(self, level: int, rows: Array, columns: Array) -> tuple[Doubles, Doubles]:
        down, across = (count * self.cells for count in self.shape(level))
        if self.is_mesh:
            return 360 * columns / across - 180, (90 - 180 * rows / down).clip(-90, 90)
        north = np.arctan(np.sinh(np.pi * (1 - (2 * rows + 1) / down)))
        return 360 * (columns + 0.5) / across - 180, np.degrees(north)

    def in_root_cells(self, lon: Doubles, lat: Doubles) -> Doubles:
        """Return how far places are from the north edge and the west edge."""
        if self.is_mesh:
            return np.array([90 - lat, lon + 180]) / 180 * self.cells
        north = np.arcsinh(np.tan(np.radians(lat))) / np.pi
        return np.array([1 - north, lon / 180 + 1]) / 2 * self.cells


@dataclass(frozen=True)
class Surface:
    """The terrain, interpolated bilinearly. Away from it the height is 0."""

    place: Placement
    route: Route
    """Leads to longitude, latitude and the output's heights."""
    tiling: Tiling
    level: int
    """The first whose nodes are as close as the samples."""
    rows: range
    columns: range
    """The nodes around the terrain."""
    bounds: tuple[float, ...]
    """West, south, east and north."""
    spacing: float
    """Metres between samples in the middle, along the shorter side of a cell."""
    lift: float
    """What the route adds to heights in the middle."""

    @classmethod
    def of(cls, place: Placement, route: Route, tiling: Tiling) -> "Surface":
        def mapped(rows: Any, columns: Any) -> Doubles:
            return _on_earth(route, route(probes(place, rows, columns))).T

        down, across = (np.linspace(0, side - 1, PROBES) for side in place.shape)
        lon, lat, lifts = mapped(down, across)
        middle = lon.size // 2
        centre = (lon[middle] + 180) % 360 - 180

        def unwrapped(lon: Doubles) -> Doubles:
            grid = np.unwrap(lon.reshape(PROBES, PROBES), period=360).ravel()
            return np.asarray(grid + 360 * np.round((centre - grid[middle]) / 360))

        lon, limit = unwrapped(lon), 90 if tiling.is_mesh else MERCATOR_LIMIT
        jumps = np.abs(np.diff(lon.reshape(PROBES, PROBES), axis=0)).max() > 180
        if jumps or np.abs(lon).max() > 180 + 1e-6:
            raise SplatflowError(
                "The terrain crosses longitude 180° or surrounds a pole, where a web map's tiles "
                "end. Write a window (--window) on one side."
            )
        if np.abs(lat).min() >= limit:
            raise SplatflowError(f"The terrain lies beyond latitude {limit:.2f}°, off a web map.")
        at, steps = tiling.in_root_cells(lon, lat.clip(-limit, limit)), []
        # Half a sample inwards, since the outside may be no place.
        inward = np.where(np.arange(PROBES) < PROBES // 2, 0.5, -0.5)
        for moved in (mapped(down + inward, across), mapped(down, across + inward)):
            gaps = tiling.in_root_cells(unwrapped(moved[0]), moved[1].clip(-89.9999, 89.9999)) - at
            steps.append(2 * np.hypot(*gaps)[np.abs(lat) < limit].min())
        level = max(math.ceil(-math.log2(max(min(steps), 1e-30)) - 1e-6), 0)
        spacing = min(map(abs, place.middle_steps())) * abs(place.frame.units.up)
        if level > FINEST_LEVEL:
            raise SplatflowError(
                f"The terrain's samples are {spacing:.2g} m apart, which is finer than a web map's "
                f"level {FINEST_LEVEL}. Check its CRS, or resample it with --size."
            )
        spans = []
        for nodes, tiles in zip(at * 2**level, tiling.shape(level), strict=True):
            grid = nodes.reshape(PROBES, PROBES)
            # An edge bulges between probes by an eighth of their second difference.
            margin = RIM + max(np.abs(np.diff(grid, 2, axis)).max() for axis in (0, 1)) / 4
            first, stop = math.floor(nodes.min() - margin), math.ceil(nodes.max() + margin) + 1
            spans.append(range(max(first, 0), min(stop, tiles * tiling.cells + tiling.is_mesh)))
        west, east = np.clip([lon.min(), lon.max()], -180, 180).tolist()
        south, north = np.clip([lat.min(), lat.max()], -limit, limit).tolist()
        bounds, lift = (west, south, east, north), float(lifts[middle])
        return cls(place, route, tiling, level, spans[0], spans[1], bounds, spacing, lift)

    def under(self, rows: range, columns: range) -> tuple[list[range], Doubles, int]:
        """Return the samples that these nodes need, the places of every nth node, and that n."""
        # Projecting a node costs more than all else. So only some are, the same in every window.
        longest = math.sqrt(8 * RADIUS * MOST_DRIFT_IN_CELLS / self.spacing)
        pitch = min(1 << max(int(longest).bit_length() - 1, 0), MOST_PITCH)
        down, across = (
            pitch * np.arange(at.start // pitch, at[-1] // pitch + 2) for at in (rows, columns)
        )
        known = self._projected(down, across)
        window = [
            range(int(np.clip(at.min() - 1, 0, n - 2)), int(np.clip(at.max() + 2, 1, n - 1)) + 1)
            for at, n in zip(known[:2], self.place.shape, strict=True)
        ]
        return window, known, pitch

    def sample(self, heights: Heights, rows: range, columns: range) -> tuple[Array, float]:
        """Return the nodes' heights, and the most by which their cells miss a sample."""
        window, known, pitch = self.under(rows, columns)
        source = (heights.read(*window) * self.place.frame.units.up).astype(np.float32)
        values = np.empty((len(rows), len(columns)), np.float32)
        starts = rows.start % pitch, columns.start % pitch, window[0].start, window[1].start
        error = _resample(values, source, known, pitch, *starts, self.tiling.is_mesh)
        return values, error

    def _projected(self, rows: Array, columns: Array) -> Doubles:
        """Return the terrain's row and column at these nodes, and what to add to its heights."""
        place, (west, _, east, _) = self.place, self.bounds
        lon, lat = np.meshgrid(*self.tiling.degrees(self.level, rows, columns))
        x, y = self.route.back(lon, lat)
        is_geographic, degrees, _ = place.frame.units
        if is_geographic:
            near = place.x.at((place.shape[1] - 1) / 2) * degrees + lon - (west + east) / 2
            x += np.round((near - x * degrees) / 360) * 360 / degrees
        if self.route.height_offset is None:
            points = self.route(np.column_stack([x.ravel(), y.ravel(), np.zeros(x.size)]))
            lifts = points[:, 2].reshape(x.shape)
        else:
            lifts = np.full(x.shape, self.lift)
        found = [(y - place.y.start) / place.y.step, (x - place.x.start) / place.x.step, lifts]
        return _on_earth(self.route, np.array(found))


def probes(place: Placement, rows: Any = None, columns: Any = None) -> Doubles:
    """Return (n, 3) points at height 0 on a grid of samples, by default over the whole terrain."""
    if rows is None:
        rows, columns = (np.linspace(0, side - 1, PROBES) for side in place.shape)
    x, y = np.meshgrid(place.x.at(columns), place.y.at(rows))
    return np.column_stack([x.ravel(), y.ravel(), np.zeros(x.size)])


def _on_earth(route: Route, values: Doubles) -> Doubles:
    if not np.isfinite(values).all():
        raise SplatflowError(
            f"Part of the terrain or of its surroundings is no place on Earth in "
            f"{route.source:.80}, or lies outside the grid of its datum. Check the CRS and the "
            "origin, or write a smaller window."
        )
    return values


@inline
def _bilinear(a: float, b: float, c: float, d: float, down: float, across: float) -> float:
    upper = a + across * (b - a)
    return upper + down * (c + across * (d - c) - upper)


@kernel
def _resample(
    values: Array,
    source: Array,
    known: Doubles,
    pitch: int,
    first_row: int,
    first_column: int,
    top: int,
    left: int,
    is_mesh: bool,
) -> float:
    """`known` has every `pitch`th node's place in the terrain. `source` begins at (top, left)."""
    bottom, right = top + source.shape[0] - 1, left + source.shape[1] - 1
    width, shift, error = values.shape[1], int(math.log2(pitch) + 0.5), 0.0
    here, above = np.empty((3, width)), np.empty((3, width))
    for i in range(values.shape[0]):
        here, above = above, here
        p, lower = (first_row + i) >> shift, ((first_row + i) & (pitch - 1)) / pitch
        for k in range(3):
            for q in range(known.shape[2] - 1):
                a = known[k, p, q] + lower * (known[k, p + 1, q] - known[k, p, q])
                b = known[k, p, q + 1] + lower * (known[k, p + 1, q + 1] - known[k, p, q + 1])
                start, slope = q * pitch - first_column, (b - a) / pitch
                for j in range(max(start, 0), min(start + pitch, width)):
                    here[k, j] = a + slope * (j - start)
        for j in range(width):
            y, x = min(max(here[0, j], top), bottom), min(max(here[1, j], left), right)
            if abs(y - here[0, j]) > RIM or abs(x - here[1, j]) > RIM:
                values[i, j] = 0
                continue
            row, column = min(int(y), bottom - 1), min(int(x), right - 1)
            r, c = row - top, column - left
            a, b, e, f = source[r, c], source[r, c + 1], source[r + 1, c], source[r + 1, c + 1]
            values[i, j] = _bilinear(a, b, e, f, y - row, x - column) + here[2, j]
        # Each sample is compared with the cell of nodes that it falls in.
        for j in range(width - 1 if i else 0):
            y, x = above[0, j], above[1, j]
            y_across, y_down = above[0, j + 1] - y, here[0, j] - y
            x_across, x_down = above[1, j + 1] - x, here[1, j] - x
            r0 = max(math.ceil(y + min(y_across, 0.0) + min(y_down, 0.0)), top)
            r1 = min(math.floor(y + max(y_across, 0.0) + max(y_down, 0.0)), bottom)
            if r0 > r1:
                continue
            c0 = max(math.ceil(x + min(x_across, 0.0) + min(x_down, 0.0)), left)
            c1 = min(math.floor(x + max(x_across, 0.0) + max(x_down, 0.0)), right)
            for row in range(r0, r1 + 1):
                for column in range(c0, c1 + 1):
                    unit = 1 / (y_down * x_across - x_down * y_across)
                    down = ((row - y) * x_across - (column - x) * y_across) * unit
                    across = ((column - x) * y_down - (row - y) * x_down) * unit
                    if not (abs(down - 0.5) < 0.501 and abs(across - 0.5) < 0.501):
                        continue
                    a, b = values[i - 1, j], values[i - 1, j + 1]
                    e, f = values[i, j], values[i, j + 1]
                    miss = _bilinear(a, b, e, f, down, across) - above[2, j]
                    miss = abs(miss - source[row - top, column - left])
                    if is_mesh:  # Either diagonal may cut the cell.
                        y_near, x_near = min(down, 1 - down), min(across, 1 - across)
                        twist = min(y_near, x_near) * (1 - max(y_near, x_near))
                        miss += abs(a - b - e + f) * twist
                        miss += (max(a, b, e, f) - min(a, b, e, f)) * VERTEX_DRIFT_IN_CELLS
                    error = max(error, miss)
    return error
