"""Cut a map off at the edges of the cloud's crops, which the splats inside them reach over."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from splatflow.core.sizes import slices
from splatflow.formats.splat_values import Array
from splatflow.place.axes import turned
from splatflow.splats.cloud import Cloud
from splatflow.splats.outline import Outline
from splatflow.splats.render.camera import Camera
from splatflow.splats.render.drawing import blank_planes
from splatflow.splats.scene.sample import Sample

# Rounding and merging take a few splats over an edge.
_LEAST_KEPT = 0.999
_DEPTHS, _PIXELS_AT_ONCE = 9, 2**15


def outlines_of(cloud: Cloud, sample: Sample) -> list[Outline]:
    """Return those that its splats still lie in."""
    return [at for at in cloud.outlines if at.keeps(sample.position).mean() >= _LEAST_KEPT]


@dataclass(frozen=True)
class Stencil:
    """A pixel is blank if a crop has removed its whole column of the scene.

    So a box that takes off a roof leaves the floor, and one that takes the ground leaves a hole.
    """

    outlines: Sequence[Outline]
    camera: Camera
    depths: Array
    """Through the whole height of the scene."""
    reach: float

    @classmethod
    def of(cls, cloud: Cloud, sample: Sample, camera: Camera) -> "Stencil":
        one, other = turned(camera.axes, sample.bulk - camera.eye)[:, 2]
        depths = np.linspace(one, other, _DEPTHS)
        return cls(outlines_of(cloud, sample), camera, depths, sample.usual_reach)

    def __call__(self, planes: Array, left: int, top: int) -> None:
        """Blank what lies outside, in the planes of a part of the map."""
        for drawn in slices(np.flatnonzero(planes[3]), _PIXELS_AT_ONCE) if self.outlines else ():
            rows, columns = np.divmod(drawn, planes.shape[2])
            hidden = ~self.shows(columns + left, rows + top, planes[4, rows, columns])
            planes[:, rows[hidden], columns[hidden]] = blank_planes()[:, 0]

    def shows(self, columns: Array, rows: Array, surface: Array) -> Array:
        camera, shown = self.camera, np.ones(len(rows), bool)
        across = (columns + (1 - camera.width) / 2) / camera.zoom
        down = (rows + (1 - camera.height) / 2) / camera.zoom
        for outline in self.outlines:
            doubted = np.flatnonzero(shown)
            for depth in (surface, surface + self.reach, *self.depths):
                if len(doubted):
                    depths = np.broadcast_to(depth, rows.shape)[doubted]
                    seen = np.column_stack([across[doubted], down[doubted], depths])
                    doubted = doubted[~outline.keeps(turned(camera.axes.T, seen) + camera.eye)]
            shown[doubted] = False
        return shown

    def margins(self) -> Array:
        """Return the pixels from the west, south, east and north sides to any edge within reach."""
        width, height = self.camera.width, self.camera.height
        steps = np.arange(1, self.reach * self.camera.zoom + 2).astype(int)
        steps = steps[:: 1 + len(steps) // 64]
        columns, rows = (np.arange(0, side, 1 + side // 256) for side in (width, height))
        found = []
        for x, y in (
            (-steps[:, None], rows),
            (columns, height - 1 + steps[:, None]),
            (width - 1 + steps[:, None], rows),
            (columns, -steps[:, None]),
        ):
            x, y = np.broadcast_arrays(x, y)
            shown = self.shows(x.ravel(), y.ravel(), np.full(x.size, self.depths.mean()))
            inside = steps[shown.reshape(x.shape).any(axis=1)]
            found.append(inside.max(initial=0) if len(inside) < len(steps) else 0)
        return np.array(found)
