"""A map's extent and pixel size, and the orthographic camera that renders it."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from splatflow.core.arguments import number, parts
from splatflow.core.errors import SplatflowError
from splatflow.engine.plan import Plan, PlanContext
from splatflow.engine.workspace.workspace import Workspace
from splatflow.formats.splat_values import Array, Block
from splatflow.place.axes import Up, turned
from splatflow.splats.cloud import Cloud
from splatflow.splats.maps.stencil import Stencil, outlines_of
from splatflow.splats.render.camera import Camera, orbit_axes
from splatflow.splats.render.framing import enormous_for, origin_of
from splatflow.splats.scan import Scan
from splatflow.splats.scene.sample import Sample
from splatflow.splats.scene.survey import known_up, surveying

LARGEST_SIDE = 2**17
"""A footprint's centre is a float32, which here still has 1/128 of a pixel."""

_USUAL_SIDE = 2**14
_TASKS_PER_SLOT = 3


@dataclass(frozen=True)
class MapGrid:
    camera: Camera
    west: float
    north: float
    pixel_size: float
    datum: float
    """The height at a depth of 0."""
    stencil: Stencil | None = None

    @classmethod
    def over(cls, area: Array, size: float, axes: Array, cloud: Cloud, sample: Sample) -> "MapGrid":
        """`area` is the south-west corner and the north-east, along `map_axes` in the world."""
        origin = turned(axes, origin_of(cloud)[None])[0]
        (width, height), west, north = _sides(area[1] - area[0], size), area[0, 0], area[1, 1]
        middle = np.array([west + width * size / 2, north - height * size / 2]) - origin[:2]
        eye = turned(axes.T, np.array([[*middle, 0]]))[0]
        camera = Camera(width, height, axes * [[1], [-1], [-1]] + 0.0, eye, 1 / size)
        # Nothing is fenced off sideways, since the bounds may lie anywhere.
        fence = np.where(axes[2] != 0, sample.fence, camera.fence)
        camera = replace(camera, fence=fence, enormous=enormous_for(sample))
        stencil = Stencil.of(cloud, sample, camera)
        return cls(camera, float(west), float(north), size, float(origin[2]), stencil)

    def middles(self) -> tuple[Array, Array]:
        """Return the eastings and northings of the pixels."""
        x, y = (np.arange(side) + 0.5 for side in (self.camera.width, self.camera.height))
        return self.west + x * self.pixel_size, self.north - y * self.pixel_size


@dataclass(frozen=True)
class MapRequest:
    """What a user asks of a map."""

    pixel_size: float | None
    bounds: tuple[float, ...] | None
    up: str | None

    @classmethod
    def of(cls, cloud: Cloud, pixel_size: Any, bounds: Any) -> "MapRequest":
        """Take a cloud that is along the axes of any CRS that it has."""
        if pixel_size is not None:
            pixel_size = number("pixel_size", pixel_size, positive=True)
        if bounds is not None:
            sides = parts("bounds", bounds, 4, "four numbers: west, south, east and north")
            west, south, east, north = bounds = tuple(number("bounds", side) for side in sides)
            if west >= east or south >= north:
                raise SplatflowError(
                    f"The bounds go from ({west:.12g}, {south:.12g}) to ({east:.12g}, "
                    f"{north:.12g}), which is no area. Give west, south, east and north."
                )
            if pixel_size:
                _sides(np.array([east - west, north - south]), pixel_size)
        upward = known_up(cloud)
        if isinstance(upward, tuple):
            raise SplatflowError(
                f"The cloud is in Earth-centred coordinates ({cloud.attrs['crs']!s:.60}), which "
                "have no map plane. Give a projected CRS as --to-crs."
            )
        return cls(pixel_size, bounds, upward)

    def stand_in(self, cloud: Cloud) -> MapGrid:
        """Return a sheet for a dry run. Unless its size was asked for, a splat gets 16 pixels."""
        width = height = min(4 * math.isqrt(cloud.count) + 1, LARGEST_SIDE)
        if self.bounds and self.pixel_size:
            width, height = _sides(np.subtract(self.bounds[2:], self.bounds[:2]), self.pixel_size)
        return MapGrid(Camera(width, height, np.eye(3), np.zeros(3), 1.0), 0, 0, 1, 0)

    def plan(self, cloud: Cloud, context: PlanContext) -> Plan[tuple[MapGrid, Sample]]:
        survey, tasks = surveying(cloud, context, self.up), _TASKS_PER_SLOT * context.budget.slots
        measuring = Scan(cloud, ["position"]).plan("Measuring", tasks, context)

        def run(workspace: Workspace) -> tuple[MapGrid, Sample]:
            sample = (scene := survey.run(workspace)).sample
            axes = map_axes(scene.up)
            if self.bounds:
                area = np.reshape(self.bounds, (2, 2))
                size = self.pixel_size or usual_pixel(spacing_of(sample), area)
                return MapGrid.over(area, size, axes, cloud, sample), sample
            boxes = np.array(measuring.run(workspace, _boxes, sample.bulk))
            area = np.sort(turned(axes, _extent(sample, boxes) + origin_of(cloud)), axis=0)[:, :2]
            wider = area + sample.usual_reach * np.array([[-1], [1]])
            size = self.pixel_size or usual_pixel(spacing_of(sample), wider)
            if not outlines_of(cloud, sample):
                return MapGrid.over(snapped(wider, size), size, axes, cloud, sample), sample
            stencil = MapGrid.over(area := snapped(area, size), size, axes, cloud, sample).stencil
            assert stencil
            area += stencil.margins().reshape(2, 2) * [[-size], [size]]
            return MapGrid.over(snapped(area, size), size, axes, cloud, sample), sample

        return Plan([survey] if self.bounds else [survey, measuring], run)


def map_axes(up: Up) -> Array:
    """Return rows that point east, north and up."""
    return np.asarray(orbit_axes(up, 0, 90) * [[1], [-1], [-1]])


def snapped(area: Array, size: float) -> Array:
    """Widen an area to multiples of the pixel size, so that the pixels of all maps line up."""
    _sides(area[1] - area[0], size)
    low, high = np.round(area / size, 4)
    return np.array([np.floor(low) * size, np.ceil(high) * size])


def _sides(extent: Array, size: float) -> tuple[int, int]:
    across, down = extent.tolist()
    width, height = round(across / size, 4), round(down / size, 4)
    if max(width, height) > LARGEST_SIDE:
        raise SplatflowError(
            f"An area of {across:,.6g} by {down:,.6g} in pixels of {size:g} would be "
            f"{width:,.7g}x{height:,.7g} pixels, and the limit is {LARGEST_SIDE:,} a side. Give a "
            f"--pixel-size of at least {1.01 * max(across, down) / LARGEST_SIDE:.3g}, or smaller "
            "--bounds."
        )
    return max(math.ceil(width), 1), max(math.ceil(height), 1)


def spacing_of(sample: Sample) -> float:
    """Return how far apart the splats lie as seen from above, or their size if that is more."""
    subject = sample.subject
    spacing = math.sqrt(np.sort(np.ptp(sample.body, axis=0))[1:].prod() / subject.kept)
    return max(float(np.median(subject.radius)), spacing)


def usual_pixel(spacing: float, area: Array) -> float:
    """Return 1, 2 or 5 times a power of ten, no finer than the splats' spacing."""
    wanted = max(spacing, np.ptp(area, axis=0).max() / _USUAL_SIDE)
    power = math.floor(math.log10(wanted or 1))
    return next(size for step in (1, 2, 5, 10) if (size := float(f"{step}e{power}")) >= wanted)


def _boxes(blocks: Iterator[Block], _: Sequence[int], bulk: Array) -> Array:
    """Return (all or the bulk, low or high, axis) of the kept, finite positions."""
    found = np.array([[[np.inf] * 3, [-np.inf] * 3]] * 2)
    for block in blocks:
        lines = np.ascontiguousarray(block["position"].T)
        finite = np.isfinite(lines).all(axis=0) & block.get("keep", True)
        inside = ((lines >= bulk[0, :, None]) & (lines <= bulk[1, :, None])).all(axis=0)
        for (low, high), chosen in zip(found, (finite, finite & inside), strict=True):
            own = lines.compress(chosen, axis=1)
            np.minimum(low, own.min(axis=1, initial=np.inf), out=low)
            np.maximum(high, own.max(axis=1, initial=-np.inf), out=high)
    return found


def _extent(sample: Sample, boxes: Array) -> Array:
    """Cover every splat, but only the bulk along an axis that has far floaters."""
    whole, bulk = np.stack([boxes[:, :, 0].min(axis=0), boxes[:, :, 1].max(axis=0)], axis=1)
    is_near = (whole[0] >= sample.fence[0]) & (whole[1] <= sample.fence[1])
    return np.asarray(np.where(is_near, whole, bulk))
