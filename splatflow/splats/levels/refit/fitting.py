"""Fit one piece: draw its original splats, and step its merged ones towards those pictures.

Work is counted and not timed, so a piece takes the same steps on any machine, and costs about the
same for each splat in any scene.
"""

from collections import deque
from collections.abc import Sequence

import numpy as np

from splatflow.core.lanes import LANES, aligned
from splatflow.core.sizes import MB, ceil_div
from splatflow.formats.splat_values import Array, Block
from splatflow.splats.cloud import splat_bytes
from splatflow.splats.levels.refit import raster
from splatflow.splats.levels.refit.nearness import distances, probes_of
from splatflow.splats.levels.refit.painter import Painter, Picture
from splatflow.splats.levels.refit.projection import STATE_LINES, THINNEST, Rates, descend
from splatflow.splats.levels.refit.table import Units, block_of
from splatflow.splats.levels.refit.viewing import Viewing, Views

SECONDS_PER_SPLAT = 180e-6
"""Of one processor, for each merged splat."""
FEWEST_SPLATS = 1024
"""A smaller piece gets the work of this many."""

# All were chosen by the PSNR of pictures of real captures.
_RATES = Rates(
    move=0.035,
    grow=0.017,
    turn=0.017,
    fade=0.03,
    tint=0.008,
    harmonics=0.001,
    memory=0.98,
    least_slope=0.001,
    thickness=0.3,
    longest=0.5,
)
# In a place much of a picture is taken by a few near splats.
_SAMPLES_PER_SPLAT, _SAMPLES_IN_A_PLACE = 3.5, 4.5
_WORK_PER_SPLAT = 130_000
_PICTURE_BYTES_PER_SPLAT = 500
_FIRST_SHARE = 0.12
# Where drawing the original would take more than this times the steps' work, pictures serve again.
_MOST_DRAWING = 1.2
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
        random, self.is_walked = np.random.default_rng(len(sizes)), viewing.is_walked
        samples = (_SAMPLES_IN_A_PLACE if self.is_walked else _SAMPLES_PER_SPLAT) * count
        self._views = Views(
            viewing, points[::2], 1.5 * probes_of(sizes)[::2], lines, samples, random
        )
        self._usual_size = float(np.median(sizes))
        self._work, self._room = effort * _WORK_PER_SPLAT * count, _PICTURE_BYTES_PER_SPLAT * count
        self._pictures = deque[Picture]()
        while self._room > 0 and self._original.work < _FIRST_SHARE * self._work:
            self._add_picture()

    def blame(self, splats: Block) -> Array:
        """Return each splat's share of the squared error, in half the pictures by turns."""
        painter = Painter(splats, self._halo, self._units)
        self._pictures.rotate(len(self._pictures) // 2)
        for picture in list(self._pictures)[: ceil_div(len(self._pictures), 2)]:
            painter.draw(picture, raster.BLAME)
        self._work -= min(painter.work, self._work / 4)
        return painter.sums[raster.BY_COLOUR :: LANES][: painter.rows].astype(np.float64)

    def fitted(self, start: Block, thinnest: Array | None = None) -> Block:
        """Spend the rest of the work. No standard deviation gets under its splat's `thinnest`."""
        painter, drawn = Painter(start, self._halo, self._units), self._original.work
        groups, work = ceil_div(painter.rows, LANES), self._work - drawn
        first, state = painter.table[:groups].copy(), aligned(groups, STATE_LINES, LANES)
        if thinnest is not None:
            state[:, THINNEST].flat[: painter.rows] = thinnest / self._units.length
        waiting, longest = list(self._pictures), _RATES.longest * self._usual_size
        while (left := self._work - self._original.work - painter.work) > 0:
            if waiting:
                picture = waiting.pop()
            elif self._original.work < _MOST_DRAWING * painter.work:
                picture = self._add_picture()
            else:
                picture = self._pictures[int(self._views.random.random() * len(self._pictures))]
            painter.draw(picture, raster.DIFFERENTIATE)
            # The rates fall to zero as the work runs out.
            falling = (rate * left / work for rate in _RATES[:6])
            rates = Rates._make([*falling, *_RATES[6:]])._replace(longest=longest)
            buffers = painter.footprints, painter.shown, painter.sums, painter.lines
            descend(painter.table, first, state, picture.lens, rates, *buffers)
        return block_of(painter.table, start, self._units)

    def is_better(self, fitted: Block, plain: Block) -> bool:
        """Judge in views that neither has been fitted to. No one view can outvote the rest."""
        pictures = [self._original.record(self._views.next()) for _ in range(_JUDGING_VIEWS)]
        ours, theirs = self._errors(fitted, pictures), self._errors(plain, pictures)
        return bool(((ours - theirs) / (ours + theirs + 1e-9)).sum() < 0)

    def _add_picture(self) -> Picture:
        while self._room <= 0 and self._pictures:
            self._room += self._pictures.popleft().samples.nbytes
        self._pictures.append(picture := self._original.record(self._views.next()))
        self._room -= picture.samples.nbytes
        return picture

    def _errors(self, splats: Block, pictures: Sequence[Picture]) -> Array:
        painter = Painter(splats, self._halo, self._units)
        return np.array([painter.draw(picture, raster.SCORE) for picture in pictures])
