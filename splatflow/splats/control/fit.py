"""The fit of control points, its residuals, and what they say against it."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations

import numpy as np

from splatflow.core.errors import SplatflowError, printable
from splatflow.core.wording import listed
from splatflow.formats.splat_values import Array
from splatflow.place.similarity import Similarity
from splatflow.splats.control.points import ControlPoints

SWAPPED = "Two columns are probably swapped: easting and northing, or two of x, y and z."
# Metres for the root of each metre of the site's width. Photos' positions may lack corrections.
_LIMIT, _LIMIT_OF_PHOTOS = 0.02, 0.4
# GNSS is no better on a small site. With corrections it errs by some 4 cm in height.
_LEAST_ON_A_MAP = 0.15
# Without them it errs by metres. So many photos show how far, as a multiple of their median.
_MANY_PHOTOS, _TIMES_THE_MEDIAN, _MOST_NOISE = 10, 5.0, 30.0
# Four points share a wrong height among them, and each shows only a quarter of it.
_LEFT_OUT_OF_FOUR = 1.5
# The points' spread across their line: as a share of that along it, and in RMS residuals.
_THIN, _NOISY = 0.005, 3.0
_FEWEST_TO_LEAVE_OUT, _MOST_TRIPLES, _ROWS_IN_AN_ERROR = 5, 300, 10
# An F statistic. Among five good points, chance passes it in about one survey of 500.
_OUTSTANDING = 50.0


@dataclass(frozen=True)
class ControlFit:
    """All lengths are true metres, along east, north and up."""

    points: ControlPoints
    max_residual: float | None = None

    @cached_property
    def similarity(self) -> Similarity:
        return Similarity.fit(self.points.scanned, self.points.surveyed)

    @cached_property
    def residuals(self) -> Array:
        """Where the scan's points land, less where they were surveyed."""
        return np.asarray(self.similarity(self.points.scanned) - self.points.surveyed)

    @cached_property
    def distances(self) -> Array:
        return np.asarray(np.linalg.norm(self.residuals, axis=1))

    @property
    def rms(self) -> float:
        return float(np.sqrt(np.mean(self.distances**2)))

    @cached_property
    def limit(self) -> float:
        if self.max_residual is not None:
            return self.max_residual
        # By the median, so that a blunder does not widen the site.
        width = 2 * float(np.median(np.linalg.norm(self.points.surveyed, axis=1)))
        limit = (_LIMIT_OF_PHOTOS if self.points.photo_count else _LIMIT) * width**0.5
        if self.points.crs:
            limit = max(limit, _LEAST_ON_A_MAP)
        if self.points.photo_count >= _MANY_PHOTOS:
            noise = _TIMES_THE_MEDIAN * float(np.median(self.distances))
            limit = max(limit, min(noise, _MOST_NOISE))
        return float(f"{limit:.2g}")

    @property
    def left_out(self) -> Array:
        """How far each point is from the fit of the others, or NaN if they are too few."""
        distances = self._without_each[0]
        return distances if len(distances) >= _FEWEST_TO_LEAVE_OUT else distances * np.nan

    @property
    def shows_no_mirror(self) -> bool:
        """Whether a mirror image fits clearly worse. It never does for points in one plane."""
        return self._is_clearly_better(self.distances, self._mirrored_distances)

    def check(self) -> None:
        """Refuse points in a line, a mirror image and a blunder."""
        file, mirrored = self.points.file, self._mirrored_distances
        is_within = self.distances.max() <= self.limit
        length, width, _ = _spreads(self.points.scanned)
        # One far blunder makes a line of any points.
        if width <= _THIN * length and (is_within or np.isnan(self._without_each[0]).all()):
            raise SplatflowError(
                f"The points of {file} lie in a line, or too nearly so to fix the scan's turn "
                "about it. Add a point well off to one side."
            )
        if mirrored.max() <= self.limit and self._is_clearly_better(mirrored, self.distances):
            raise SplatflowError(
                f"The points of {file} fit a mirror image of the scan: that leaves an RMS of "
                f"{np.sqrt(np.mean(mirrored**2)):.3f} m, and the scan itself {self.rms:.3f} m. "
                f"{SWAPPED}"
            )
        if not is_within or self._outstanding:
            rows = np.sort(np.argsort(-self.distances, kind="stable")[:_ROWS_IN_AN_ERROR])
            raise SplatflowError(
                f"In {file}, {self._blunder()}. The limit is {self.limit:g} m; --max-residual "
                f"sets another.\n{self._table(rows)}"
            )
        if (across := _spreads(self.points.surveyed)[1]) <= _NOISY * self.rms:
            raise SplatflowError(
                f"The points of {file} lie too nearly in a line, or too close together, to fix the "
                f"scan's turn: they spread {across:.3f} m across, with an RMS of {self.rms:.3f} m. "
                "Add points further out, or more exact ones."
            )

    def text(self) -> str:
        count = len(self.distances)
        unchecked = "\nThree points cannot show a wrong height, which tilts the scan. Five can."
        return (
            f"{self._table(range(count))}\nRMS {self.rms:.3f} m over {count:,} points, with a "
            f"limit of {self.limit:g} m for each. Scale {self.similarity.scale:.8g} m to a unit."
            f"{unchecked * (count == 3)}"
        )

    def _table(self, rows: Iterable[int]) -> str:
        names = [printable(name) for name in self.points.names]
        width, titles = max(13, *map(len, names)), ["East", "North", "Up", "Residual", "Left out"]
        figures = np.column_stack([self.residuals, self.distances, self.left_out]).round(3) + 0.0
        shown = 4 + (len(names) >= _FEWEST_TO_LEAVE_OUT)
        lines = ["Control point".ljust(width) + "".join(f" {at:>9}" for at in titles[:shown])]
        for row in rows:
            cells = (f" {at:9.3f}".replace("nan", "  -") for at in figures[row, :shown])
            lines.append(names[row].ljust(width) + "".join(cells))
        return "\n".join(lines)

    @cached_property
    def _mirrored_distances(self) -> Array:
        source, target = self.points.scanned, self.points.surveyed
        mirror = Similarity.fit(source, target, mirrored=True)
        return np.asarray(np.linalg.norm(mirror(source) - target, axis=1))

    @cached_property
    def _rounding(self) -> float:
        """The sum of squares that exact points may still have."""
        return len(self.distances) * float(1e-6 * _spreads(self.points.surveyed)[0]) ** 2

    def _is_clearly_better(self, one: Array, other: Array) -> bool:
        """Whether one fit is 100,000 times as likely as another, and has half its squares."""
        ratio = max(2.0, 1e5 ** (2 / (3 * len(one) - 7)))
        return bool(other @ other > ratio * (one @ one + self._rounding))

    @cached_property
    def _without_each(self) -> tuple[Array, Array]:
        """Return each point's distance from the others' fit, and their sum of squares in that.

        This is `Similarity.fit` with one point taken out of its sums, as photos are thousands.
        """
        ends = self.points.scanned, self.points.surveyed
        source, target = (at - at.mean(axis=0) for at in ends)
        share = len(source) / (len(source) - 1)

        def products(one: Array, other: Array) -> Array:
            return np.asarray(one.T @ other - share * one[:, :, None] * other[:, None])

        left, sizes, right = np.linalg.svd(products(target, source))
        signs = np.ones_like(sizes)
        signs[:, 2] = np.sign(np.linalg.det(left @ right))
        spreads, agreement = np.linalg.eigvalsh(products(source, source)), (sizes * signs).sum(1)
        is_line = spreads[:, 1] <= _THIN**2 * spreads[:, 2]
        scales = agreement / np.where(is_line, np.nan, spreads.sum(axis=1))
        moved = scales[:, None] * np.einsum("nij,nj->ni", left * signs[:, None] @ right, source)
        squares = np.einsum("nii->n", products(target, target)) - scales * agreement
        return share * np.linalg.norm(moved - target, axis=1), squares.clip(0) + self._rounding

    @cached_property
    def _outstanding(self) -> bool:
        """Whether a point is past the limit when left out, and has drawn the fit to itself."""
        if (count := len(self.distances)) == 3:
            return False
        distances, squares = self._without_each
        if count == 4:
            return bool(np.fmin.reduce(distances) > _LEFT_OUT_OF_FOUR * self.limit)
        gain = (self.distances @ self.distances - squares) / 3
        is_odd = gain > _OUTSTANDING * squares / (3 * count - 10)
        return bool((is_odd & (distances > self.limit)).any())

    def _blunder(self) -> str:
        """Return a clause that names the points without which the others agree."""
        names, count = self.points.names, len(self.distances)
        if count > 3 and not np.isnan((alone := self._without_each)[1]).all():
            distances, squares = alone
            best = int(np.nanargmin(squares))
            if self._distances_by(others := np.arange(count) != best)[others].max() <= self.limit:
                # Three points leave so little to check that any which agree may be the right ones.
                is_few = count < _FEWEST_TO_LEAVE_OUT
                rivals = np.flatnonzero(squares <= max(2 * squares[best], is_few * self.limit**2))
                if is_few and len(rivals) > 1:
                    suspects = listed([names[at] for at in rivals])
                    return f"one of {suspects} is a blunder. A fifth point would tell which"
                if len(rivals) == 1 or distances[best] > 2 * self.limit:
                    return (
                        f"{listed([names[best]])} is a blunder: it is {distances[best]:,.3f} m "
                        "from where the others put it. Correct it or take it out"
                    )
        if count > 3 and max(3, count / 2) < (agreeing := self._consensus()).sum() < count:
            distances = self._distances_by(agreeing)
            odd = [f"{names[at]} ({distances[at]:,.3f} m)" for at in np.flatnonzero(~agreeing)]
            return (
                f"the other points agree without {listed(odd, 8, 80)}. Correct each such blunder, "
                "or take it out"
            )
        worst = int(self.distances.argmax())
        return (
            f"the points do not fit the scan: {listed([names[worst]])} is "
            f"{self.distances[worst]:,.3f} m off, and no one blunder explains that. Check the "
            "columns, the units and the CRS"
        )

    def _distances_by(self, chosen: Array) -> Array:
        """Return every point's distance from the fit of some."""
        source, target = self.points.scanned, self.points.surveyed
        fit = Similarity.fit(source[chosen], target[chosen])
        return np.asarray(np.linalg.norm(fit(source) - target, axis=1))

    def _consensus(self) -> Array:
        """Return the most points that the fit of some three puts within the limit."""
        count, random = len(self.distances), np.random.default_rng(0)
        triples: Iterable[object] = combinations(range(count), 3)
        if math.comb(count, 3) > _MOST_TRIPLES:
            triples = (random.choice(count, 3, replace=False) for _ in range(_MOST_TRIPLES))
        sets = (self._distances_by(np.array(triple)) <= self.limit for triple in triples)
        most = max(sets, key=np.count_nonzero)
        return self._distances_by(most) <= self.limit if most.sum() >= 3 else most


def _spreads(points: Array) -> Array:
    """Return the points' standard deviations along their principal axes, the largest first."""
    centred = points - points.mean(axis=0)
    return np.asarray(np.linalg.svd(centred, compute_uv=False) / math.sqrt(len(points)))
