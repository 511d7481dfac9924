"""Some splats amid a halo, with the buffers in which they are drawn."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from splatflow.core.lanes import LANES, aligned
from splatflow.formats.splat_values import Array, Block
from splatflow.splats.levels.refit import raster
from splatflow.splats.levels.refit.projection import WORK_LINES, project
from splatflow.splats.levels.refit.table import SCALE, Units, table_of
from splatflow.splats.levels.refit.viewing import TILE, Lens


class Picture(NamedTuple):
    lens: Lens
    samples: Array


class Painter:
    work: int
    """What its drawing has cost so far, counted in about nanoseconds."""

    def __init__(self, splats: Block, halo: Block | None, units: Units) -> None:
        self.table = table_of([splats, halo] if halo else [splats], units)
        self.rows, self.work, rows = len(splats["position"]), 0, len(self.table) * LANES
        assert rows <= raster.MOST_ROWS
        self.footprints, self._items = aligned(rows * LANES), np.empty((2, rows), np.int64)
        self.shown = np.empty(len(self.table), np.uint16)
        self.lines, self._canvas = aligned(WORK_LINES * LANES), aligned(raster.CANVAS_FLOATS)

    @cached_property
    def sums(self) -> Array:
        return aligned(len(self.footprints))

    def sizes(self) -> Array:
        """Return each splat's longest standard deviation."""
        return np.asarray(self.table[:, SCALE : SCALE + 3].max(axis=1).ravel()[: self.rows])

    def record(self, lens: Lens) -> Picture:
        size = lens.across * lens.down * TILE * TILE * raster.PLANES
        self.draw(picture := Picture(lens, np.empty(size, np.uint8)), raster.RECORD)
        return picture

    def draw(self, picture: Picture, task: int) -> float:
        """Do one of `raster`'s tasks, and return the squared error against the picture."""
        (lens, samples), items, goes_back = picture, self._items, task >= raster.BLAME
        groups = project(self.table, lens, self.footprints, self.shown, self.lines)
        count = raster.list_by_depth(self.footprints, self.shown, items[0], items[1])
        buffers = self.sums if goes_back else self.lines, self._canvas
        loss, used, patches = raster.draw(
            self.footprints, items[0, :count], lens.across, samples, task, self.rows, *buffers
        )
        projecting = (100 + 4 * self.table.shape[1]) * groups
        blending = 15 * used + 11 * patches + len(samples) // 4
        self.work += 100_000 + 20 * len(self.table) + projecting + 15 * count + blending
        self.work += (3 * projecting + 4 * blending // 3) * goes_back
        return loss
