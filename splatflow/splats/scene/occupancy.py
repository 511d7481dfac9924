"""How much light each cell of a coarse grid stops, and where a person could stand in it."""

import math
from functools import reduce
from typing import NamedTuple

import numpy as np

from splatflow.formats.splat_values import Array
from splatflow.place.axes import turned
from splatflow.splats.scene.floor import Floor
from splatflow.splats.scene.grid import Grid
from splatflow.splats.scene.sample import Sample, trimmed

# Cells from the floor to the eye: the most, and the fewest that a sparse sample is given.
_FINEST, _COARSEST = 6, 3
_MOST_CELLS, _LEAST_POINTS_IN_A_CELL, _TAIL = 2**21, 2.5, 0.005
# Optical depths: of a cell that is in a walker's way, and of one that stops a ray.
_SOLID, _OPAQUE = 0.15, 0.7
_STEP = 0.5


class Occupancy(NamedTuple):
    grid: Grid
    eye: int
    """The cells from the floor to the eye."""
    depth: Array
    """The optical depth across each cell. It is infinite in a rim around the grid."""
    points: Array
    """How many of the sample each cell holds."""
    size: Array
    """The usual standard deviation of each cell's splats, in cells."""

    @classmethod
    def of(cls, sample: Sample, floor: Floor, eye_height: float) -> "Occupancy":
        """The grid lies along the floor's axes."""
        points, some = (turned(floor.axes, each.position) for each in (sample, sample.sparse))
        low, high = trimmed(some, _TAIL)
        if floor.storey:  # Nobody stands in a reflection.
            low[2] = max(low[2], floor.height - eye_height / 2)
        high[2] = min(high[2], np.quantile(some[:, 2], 0.85) + 2 * eye_height)
        for eye in range(_FINEST, _COARSEST - 1, -1):
            side = eye_height / eye
            box = low - 3 * side, high + side * np.array([3, 3, eye + 3])
            if eye > _COARSEST and math.prod((box[1] - box[0]) / side) > _MOST_CELLS:
                continue
            box = _within_limit(*box, np.median(some, axis=0), side)
            grid = Grid.spanning(*box, np.full(3, side))
            count = grid.sums(points, np.ones(len(points)))
            if count.sum() >= _LEAST_POINTS_IN_A_CELL * np.count_nonzero(count):
                break
        size = np.sqrt(sample.radius * sample.longest) / side
        area = 2 * math.pi * sample.opacity * (sample.radius / side) ** 2
        depth = grid.sums(points, area * sample.kept / len(points))
        # Most cells that hold anything are surfaces, even in a scan too thin to be opaque.
        usual = np.median(depth[count > 0]) if count.any() else 1
        depth = depth / (min(usual, 1) or 1)
        depth = np.pad(depth[1:-1, 1:-1, 1:-1], 1, constant_values=np.inf).astype(np.float32)
        sizes = np.exp(grid.sums(points, np.log(size.clip(1e-6))) / count.clip(1))
        return cls(grid, eye, depth, count, sizes)

    def standing_room(self, is_roofed: bool) -> Array:
        """Return how clear the surroundings are of each cell that an eye can be in, or else 0."""
        filled = self.depth >= _SOLID
        solid = filled & (self.depth < np.inf)
        floor = (
            solid & (_around(_raised(solid, 0, 1), 1) >= 6) & ~_raised(filled, -self.eye - 1, -1)
        )
        # The top of a bed or a hedge has floor a little lower nearby.
        reach = self.eye if is_roofed else 2 * self.eye
        floor &= ~_raised(_around(floor, reach) > reach, 2, reach)
        eyes = _raised(floor, self.eye, self.eye)
        if is_roofed:
            over = np.logical_or.accumulate(solid[..., ::-1], axis=2)[..., ::-1]
            eyes &= _around(over, 2) >= 8
        blocked = _raised(filled, -1, 1)
        clear = [_around(blocked, reach) == 0 for reach in (1, 2, 3)]
        return np.asarray(eyes * np.sum(clear, axis=0, dtype=np.uint8))

    def hits(self, eyes: Array, directions: Array, reach: float) -> tuple[Array, Array]:
        """Return the flat index of the cell that each eye sees each way, and its distance in cells.

        `eyes` are flat indices too. Where a ray leaves the grid, its cell is -1.
        """
        _, across, high = self.grid.shape
        depth, rays = self.depth.reshape(-1), np.arange(len(eyes) * len(directions))
        cells, distances = np.full(len(rays), -1), np.zeros(len(rays))
        start, way = eyes.repeat(len(directions)), rays % len(directions)
        passed = np.zeros(len(rays), np.float32)
        for distance in np.arange(1, reach, _STEP):
            offsets = (np.rint(distance * directions).astype(int) * (across * high, high, 1)).sum(1)
            passed += depth.take(at := start + offsets.take(way))
            if (ends := passed >= _OPAQUE / _STEP).any():
                hit = ends & (passed < np.inf)
                cells[rays[hit]], distances[rays[hit]] = at[hit], distance
                on = np.flatnonzero(~ends)
                rays, start, way, passed = rays[on], start[on], way[on], passed[on]
        return cells.reshape(len(eyes), -1), distances.reshape(len(eyes), -1)


def _within_limit(low: Array, high: Array, middle: Array, side: float) -> tuple[Array, Array]:
    """Cut the longest sides of a box down around its middle, until its cells are few enough."""
    reach = float((high - low).max())
    while math.prod((high - low) / side) > _MOST_CELLS:
        reach *= 0.9
        low, high = np.maximum(low, middle - reach), np.minimum(high, middle + reach)
    return low, high


def _shifts(values: Array, axis: int, first: int, last: int) -> list[Array]:
    """Return `values` moved along an axis by each count of cells from `first` to `last`."""
    margin = max(abs(first), abs(last))
    padded = np.pad(values, [(margin, margin) if at == axis else (0, 0) for at in range(3)])
    ends = ((margin - by, margin - by + values.shape[axis]) for by in range(first, last + 1))
    return [padded[(slice(None),) * axis + (slice(*each),)] for each in ends]


def _raised(mask: Array, first: int, last: int) -> Array:
    """Mark the cells that are from `first` to `last` cells over a marked one."""
    return reduce(np.logical_or, _shifts(mask, 2, first, last))


def _around(mask: Array, reach: int) -> Array:
    """Count the marked cells in the level square around each."""
    counts = mask.astype(np.uint16)
    for axis in (0, 1):
        counts = np.asarray(sum(_shifts(counts, axis, -reach, reach)))
    return counts
