"""What a user asks of collision data, and the grid for it."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from splatflow.core.arguments import number_between, triple
from splatflow.core.errors import SplatflowError
from splatflow.formats.splat_values import Array
from splatflow.formats.voxel_octree import BLOCK, MOST_NODES
from splatflow.place.axes import Up, turned, upright
from splatflow.splats.cloud import Cloud
from splatflow.splats.collision.grid import EYE_HEIGHT, TILE, VoxelGrid
from splatflow.splats.collision.suitability import check_suitable
from splatflow.splats.frames import frame_of
from splatflow.splats.render.camera import orbit_axes
from splatflow.splats.render.framing import origin_of
from splatflow.splats.scene.grid import quantiles_by_square
from splatflow.splats.scene.sample import Sample
from splatflow.splats.scene.survey import Scene

VOXEL_SIZE, _FINEST, _COARSEST = 0.05, 0.01, 10
# The room that is left open over a floor. Some rooms are higher than the usual one.
_LEAST_AIR, _MOST_AIR, _OPEN_AIR, _HIGHER = 2.6, 6.0, 3.2, 1.2
_MARGIN, _MARGIN_SHARE, _GROUND_SQUARE, _OVER_THE_GROUND = 1.0, 0.05, 5.0, 6.0
# Real ground, with what stands on it, takes up to this many times the nodes of a flat sheet.
_ROUGHNESS = 8
_MOST_TILES = 2**19
_MOST_POINTS, _POINTS_IN_A_CUBE, _OPAQUE_SURFACE, _MOST_GROWTH = 32_768, 10, 1.3, 4


def viewer_turn(up: Up) -> Array:
    """Return the turn from a cloud's positions to the viewer's world, in which y is up."""
    return upright(up) if isinstance(up, str) else orbit_axes(up, 0, 0) * [[1], [-1], [-1]] + 0.0


@dataclass(frozen=True)
class WalkRequest:
    """Points are in the cloud's positions."""

    cloud: Cloud
    voxel_size: float
    eye: Array | None
    target: Array | None
    shift: Array
    """Takes the positions to those in the file that the viewer draws."""

    @classmethod
    def of(
        cls,
        cloud: Cloud,
        voxel_size: Any = None,
        eye: Any = None,
        target: Any = None,
        shift: Array | float = 0,
    ) -> "WalkRequest":
        size = VOXEL_SIZE if voxel_size is None else voxel_size
        eye, target = (
            None if point is None else triple(name, point) - origin_of(cloud)
            for name, point in (("eye", eye), ("target", target))
        )
        size = number_between("voxel_size", size, _FINEST, _COARSEST)
        return cls(cloud, size, eye, target, np.zeros(3) + shift)

    def in_the_viewer(self, scene: Scene) -> Array:
        """Return the 3 x 4 matrix to the viewer's world, in which the cloud's unit is metres."""
        frame = frame_of(self.cloud)
        if abs((metres := frame.metres_per_unit) - 1).max() > 0.1:
            raise SplatflowError(
                f"The viewer's walker takes lengths for metres, but a unit of {frame.crs:.60} is "
                f"{metres[abs(metres - 1).argmax()]:.3g} m here. Give --to-crs with a map in true "
                "metres, such as the UTM zone, to the splats and the voxels alike."
            )
        turn = viewer_turn(scene.up)
        return np.column_stack([turn, turn @ self.shift])

    def grid(self, scene: Scene, to_output: Array, pads: bool = False) -> VoxelGrid:
        """Return a grid around the subject, or refuse a scan that nobody could walk in."""
        metres, floor = float(np.linalg.norm(to_output[1, :3])), scene.as_place.floor
        check_suitable(scene, metres, bool(frame_of(self.cloud).crs), self.eye is not None)
        storey = metres * floor.storey if floor and floor.storey else 0
        points = moved(to_output, scene.sample.position)
        sample = replace(scene.sample, position=points)
        low, high = sample.bulk
        margin = _MARGIN + 2 * self.voxel_size + _MARGIN_SHARE * (high - low)
        low, high = low - margin, high + margin
        subject = points[sample.within(np.array([low, high]))]
        if not storey:  # Nobody walks among treetops and upper floors, which are much of the work.
            square, (ground,) = quantiles_by_square(subject[:, [0, 2, 1]], _GROUND_SQUARE, [0.05])
            top = np.quantile(ground[square], 0.97)
            if self.eye is not None:
                top = max(top, moved(to_output, self.eye[None])[0, 1])
            high[1] = min(high[1], top + _OVER_THE_GROUND)
        self._check_extent(subject, high - low)
        block = BLOCK * self.voxel_size
        low = np.floor(low / block) * block
        x, y, z = np.ceil((high - low) / self.voxel_size).astype(int).tolist()
        room = min(max(_HIGHER * storey, _LEAST_AIR), _MOST_AIR) if storey else _OPEN_AIR
        room = max(room, EYE_HEIGHT + 2 * self.voxel_size)
        growth, pads = _growth(scene.dense.subject), pads and storey > 0
        return VoxelGrid(low, self.voxel_size, (x, y, z), to_output, room, growth, pads)

    def too_fine(self, excess: float, cause: str) -> SplatflowError:
        """Return the refusal of a surface that has `excess` times too many voxels."""
        size = self.voxel_size * math.sqrt(excess)
        unit = 10.0 ** math.floor(math.log10(size) - 1)
        fitting = f"Give --voxel-size {math.ceil(size / unit) * unit:.2g}, or crop the scan"
        return SplatflowError(
            f"With voxels of {self.voxel_size:g} m, {cause}. "
            f"{fitting if size <= _COARSEST else 'Crop the scan'}. If it is not in metres, give "
            "--scale."
        )

    def _check_extent(self, subject: Array, sides: Array) -> None:
        """Refuse, before any voxel is made, what could not fit even if it were flat."""
        side = math.sqrt(sides[0] * sides[2] * 8 / len(subject))
        area = len(np.unique(subject[:, ::2] // side, axis=0)) * side**2
        nodes = area / (BLOCK * self.voxel_size) ** 2 * 4 / 3
        vast = math.prod(np.ceil(sides / self.voxel_size / TILE)) / _MOST_TILES
        excess = max(_ROUGHNESS * nodes / MOST_NODES, 1.5 * vast)
        if nodes > MOST_NODES:
            cause = f"its {area:,.0f} m2 need over {nodes:,.0f} nodes; the limit is {MOST_NODES:,}"
            raise self.too_fine(excess, cause)
        if vast > 1:
            cause = f"a box of {' by '.join(f'{at:,.0f}' for at in sides)} m has too many"
            raise self.too_fine(excess, cause)


def _growth(sample: Sample) -> float:
    """Return how much wider the splats must be for the usual surface to be opaque."""
    points = sample.position[:_MOST_POINTS]
    areas = (2 * math.pi * sample.opacity * sample.radius**2)[:_MOST_POINTS] * sample.kept
    side, depth = float(np.ptp(sample.body, axis=0).max()) / 4, math.inf
    for _ in range(10 if side else 0):
        x, y, z = (points - sample.body[0]).T // side
        _, cube, counts = np.unique((x * 2**16 + y) * 2**16 + z, False, True, True)
        if np.median(counts[cube]) < _POINTS_IN_A_CUBE:
            break
        depth = np.median(np.bincount(cube, areas)[cube]) / len(points) / side**2
        side /= 2
    return round(float(np.clip(math.sqrt(_OPAQUE_SURFACE / (depth or 1)), 1, _MOST_GROWTH)), 2)


def moved(matrix: Array, points: Array) -> Array:
    return np.asarray(turned(matrix[:, :3], points) + matrix[:, 3])
