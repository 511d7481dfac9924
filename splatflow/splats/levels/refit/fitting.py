"""Fit one piece: draw its original splats, and step its merged ones towards those pictures.

Work is counted and not timed, so a piece takes the same steps on any machine, and costs about the
same for each splat in any scene.
"""

from collections import deque
from collections.abc import Sequence

import numpy as np

from splatflow.core.sizes import MB, ceil_div
from splatflow.formats.splat_values import Array, Block
from splatflow.splats.cloud import splat_bytes
from splatflow.splats.levels.refit import raster
from splatflow.splats.levels.refit.lanes import LANES, aligned
from splatflow.splats.levels.refit.nearness import distances, probes_of
from splatflow.splats.levels.refit.painter import Painter, Picture
from splatflow.splats.levels.refit.projection import STATE_LINES, Rates, descend
from splatflow.splats.levels.refit.table import Units, block_of
from splatflow.splats.levels.refit.viewing import Viewing, Views

SECONDS_PER_SPLAT = 170e-6
"""Of one processor, for each merged splat."""
FEWEST_SPLATS = 1024
"""A smaller piece gets the work of this many."""

# All were chosen by the PSNR of pictures of real captures.
_RATES = Rates(0.04, 0.02, 0.02, 0.035, 0.009, 0.001, 0.98, 0.001, 0.35, 0.5)
_SAMPLES_PER_SPLAT = 2.0
_WORK_PER_SPLAT = 130_000
_PICTURE_BYTES_PER_SPLAT = 400
_FIRST_SHARE = 0.12
_REPLAYS = 1
_JUDGING_VIEWS = 8


def fitting_bytes(original_rows: int, merged_rows: int, coeffs: int) -> int:
    """Return what fitting holds, with both blocks. Count any halo among the rows of both."""
    pictures, splat = (
        _PICTURE_BYTES_PER_SPLAT * max(merged_rows, FEWEST_SPLATS),
        splat_bytes(coeffs),
    )
    return 8 * MB + pictures + original_rows * (2 * splat + 180) + merged_rows * (5 * splat + 300)


def refit(
    original: Block, merged: Block, viewing: Viewing, halo: Block | None = None, effort: float = 1.0
) -> Block:
    """Return `merged`, row for row, with values that make it look more like `original`."""
    fitting = Fitting(original, len(merged["position"]), viewing, halo, effort)
    fitted = fitting.fitted(merged)
    return fitted if fitting.is_better(fitted, merged) else merged


class Fitting:
    """The original splats of a piece, and the latest pictures of them."""

    def __init__(
        self, original: Block, count: int, viewing: Viewing, halo: Block | None, effort: float
    ) -> None:
        """`count` is that of the merged splats. The `halo` is in every picture, and never moves."""
        self._units, self._halo = Units.of(original, viewing.mode), halo
        self._original, count = Painter(original, halo, self._units), max(count, FEWEST_SPLATS)
        viewing, points = viewing.in_units(*self._units[:2]), probes_of(original["position"])
        points, sizes = (points - self._units.centre) / self._units.length, self._original.sizes()
        lines = viewing.sightlines[distances(viewing.sightlines[:, 1], points) < viewing.cell]
        random, samples = np.random.default_rng(len(sizes)), _SAMPLES_PER_SPLAT * count
        self._views = Views(viewing, points, 1.5 * probes_of(sizes), lines, samples, random)
        self._usual_size = float(np.median(sizes))
        self._work, self._room = effort * _WORK_PER_SPLAT * count, _PICTURE_BYTES_PER_SPLAT * count
        self._pictures = deque[Picture]()
        while self._room > 0 and self._original.work < _FIRST_SHARE * self._work:
            self._add_picture()

    def blame(self, splats: Block) -> Array:
        """Return each splat's share of the squared error in the pictures at hand."""
        painter = Painter(splats, self._halo, self._units)
        for picture in self._pictures:
            painter.draw(picture, raster.BLAME)
        self._work -= min(painter.work, self._work / 4)
        return painter.sums[raster.BY_COLOUR :: LANES][: painter.rows].astype(np.float64)

    def fitted(self, start: Block) -> Block:
        """Spend the rest of the work. The rates fall to zero as it runs out."""
        painter, random = Painter(start, self._halo, self._units), self._views.random
        groups, work = ceil_div(painter.rows, LANES), self._work - self._original.work
        first, state = painter.table[:groups].copy(), aligned(groups, STATE_LINES, LANES)
        # The original costs more to draw than a step does, so each of its pictures serves again.
        waiting, longest = list(self._pictures), _RATES.longest * self._usual_size
        while (left := self._work - self._original.work - painter.work) > 0:
            if not waiting:
                earlier = (random.random(_REPLAYS) * len(self._pictures)).astype(int)
                waiting = [*(self._pictures[at] for at in earlier), self._add_picture()]
            painter.draw(picture := waiting.pop(), raster.DIFFERENTIATE)
            rates = Rates(*(rate * left / work for rate in _RATES[:6]), *_RATES[6:-1], longest)
            buffers = painter.footprints, painter.shown, painter.sums, painter.lines
            descend(painter.table, first, state, picture.lens, rates, *buffers)
        return block_of(painter.table, start, self._units)

    def is_better(self, fitted: Block, plain: Block) -> bool:
        """Judge in views that neither has been fitted to."""
        pictures = [self._original.record(self._views.next()) for _ in range(_JUDGING_VIEWS)]
        return self._error(fitted, pictures) < self._error(plain, pictures)

    def _add_picture(self) -> Picture:
        while self._room <= 0 and self._pictures:
            self._room += self._pictures.popleft().samples.nbytes
        self._pictures.append(picture := self._original.record(self._views.next()))
        self._room -= picture.samples.nbytes
        return picture

    def _error(self, splats: Block, pictures: Sequence[Picture]) -> float:
        painter = Painter(splats, self._halo, self._units)
        return sum(painter.draw(picture, raster.SCORE) for picture in pictures)
