"""The best-looking file under a size limit.

For each degree of harmonics, trial files find the most splats that fit. Each winner is opened again
and drawn, so that its score includes what the format itself loses.
"""

import math
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from splatflow.core import progress
from splatflow.core.arguments import whole_number
from splatflow.core.errors import SplatflowError, SplatflowWarning
from splatflow.core.resources import Resources
from splatflow.core.sizes import format_size, parse_size
from splatflow.core.written import Written
from splatflow.engine.job import Job, finished
from splatflow.engine.plan import Plan, Setting
from splatflow.engine.workspace.workspace import Workspace
from splatflow.formats.splat_values import COEFFS_BY_DEGREE
from splatflow.splats.cloud import Cloud
from splatflow.splats.edits.transforms import with_coeffs
from splatflow.splats.levels.decimation import decimation_job
from splatflow.splats.quality.metrics import Score
from splatflow.splats.quality.scoring import SIZE, Pictures, outline, reference_pictures, scored
from splatflow.splats.render.framing import known_up, origin_of
from splatflow.splats.render.sample import Sample, sampling
from splatflow.splats.sources.open import opened
from splatflow.splats.validity import valid_mask
from splatflow.storage.location import Location

Writer = Callable[[Cloud, Location], Job[Written]]

_FULL, _MOST_TRIALS = 0.99, 12
# Where the size is no smooth function of the count, a few trials settle for this share.
_FULL_ENOUGH, _USUAL_TRIALS = 0.9, 4


class Choice(NamedTuple):
    degree: int
    splats: int
    size: int
    score: Score

    def __str__(self) -> str:
        return (
            f"{self.splats:,} splats with harmonics of degree {self.degree}, "
            f"{format_size(self.size)}, PSNR {self.score.psnr:.2f} dB, SSIM {self.score.ssim:.4f}"
        )


def limited_job(
    cloud: Cloud, destination: Location, write: Writer, max_size: int | str, reopens: bool
) -> Job[Written]:
    """Return the job of `write`, on the best cloud that fits. `reopens`: the format can be read."""
    limit = parse_size(max_size) if isinstance(max_size, str) else max_size
    limit, whole = whole_number("max_size", limit, 1), write(cloud, destination)

    def plan(setting: Setting) -> Plan[Written]:
        surveying = sampling(cloud.narrowed(valid_mask(cloud), "invalid"), setting)

        def run(workspace: Workspace) -> Written:
            sample, folder = surveying.run(workspace), workspace.folder("trials")
            resources = replace(workspace.resources, scratch=folder.url)
            file = folder / "file" / destination.name
            trials = _Trials(cloud, sample, write, limit, file, resources, workspace, reopens)
            best = trials.best()
            progress.note(f"Chose {best}.")
            with progress.shown(False):
                chosen = trials.reduced(best.degree, best.splats)
            return workspace.execute(write(chosen, destination).plan(setting))

        writing = replace(whole.plan(setting), provisional=True)
        return Plan([surveying, outline(cloud, setting), writing], run)

    def expected(scratch: Location) -> Cloud:
        written: Cloud = whole.expected(scratch)
        return replace(written, exact=False)

    # What a killed run finished may belong to any trial, so nothing resumes.
    return replace(whole, plan=plan, identity=None, expected=expected, sorts=False)


@dataclass
class _Trials:
    cloud: Cloud
    sample: Sample
    write: Writer
    limit: int
    file: Location
    resources: Resources
    workspace: Workspace
    reopens: bool
    _reference: Pictures | None = None
    _latest: tuple[tuple[int, int], Cloud] | None = None
    _smallest: float = math.inf
    """The size of the smallest file that was too large."""

    def best(self) -> Choice:
        choices: list[Choice] = []
        degree = COEFFS_BY_DEGREE.index(self.cloud.coeffs)
        while degree >= 0:
            with progress.shown(False), warnings.catch_warnings():
                warnings.simplefilter("ignore", SplatflowWarning)
                choice = self._choice(degree)
            if choice:
                progress.note(f"Tried {choice}.")
                choices.append(choice)
                if choice.splats == self.sample.kept:
                    break
            degree = (choice.degree if choice else degree) - 1
        if not choices:
            raise SplatflowError(
                f"No {self.file.name} can be as small as {self.limit:,} bytes: with one splat it "
                f"has {self._smallest:,} bytes. Raise --max-size."
            )
        return max(choices, key=lambda choice: choice.score.psnr)

    def reduced(self, degree: int, splats: int) -> Cloud:
        cloud = with_coeffs(self.cloud, COEFFS_BY_DEGREE[degree])
        if splats == self.sample.kept:
            return cloud
        return decimation_job(cloud, count=splats).run(self.resources)

    def _choice(self, degree: int) -> Choice | None:
        if not (fitting := self._most_that_fit(degree)):
            return None
        splats, size = fitting
        if not self._latest or self._latest[0] != (degree, splats):
            self._size_of(degree, splats)
        assert self._latest
        cloud = finished(opened(self.file.url), self.resources) if self.reopens else self._latest[1]
        # A format may hold no origin, or fewer harmonics.
        shift = origin_of(self.cloud) - origin_of(cloud) if cloud.origin else np.zeros(3)
        degree = min(degree, COEFFS_BY_DEGREE.index(cloud.coeffs))
        space, up = self.workspace, known_up(self.cloud)
        self._reference = self._reference or reference_pictures(
            space, self.cloud, self.sample, SIZE, up
        )
        sample = space.execute(sampling(cloud, space.setting))
        _, scores = scored(space, self._reference, cloud, sample, shift)
        return Choice(degree, splats, size, Score.pooled(scores))

    def _most_that_fit(self, degree: int) -> tuple[int, int] | None:
        """Return a count and its file's size, by secants between what fits and what does not."""
        total = self.sample.kept
        tried = [(count, self._planned_size(degree, count)) for count in (1, total)]
        fits, too_many, aim = (0, 0), total + 1, float(self.limit)
        for trial in range(_MOST_TRIALS + total.bit_length()):
            count = min(max(_count_for(aim, *tried[-2:]), fits[0] + 1), too_many - 1)
            count = count if trial < _MOST_TRIALS else (fits[0] + too_many) // 2
            size = self._size_of(degree, count)
            tried = [tried[-1] if trial else (0, tried[0][1]), (count, size)]
            if size <= self.limit:
                fits = count, size
            else:
                too_many, self._smallest = count, min(self._smallest, size)
            enough = _FULL if trial + 1 < _USUAL_TRIALS else _FULL_ENOUGH
            if fits[0] + 1 == too_many or fits[1] >= enough * self.limit:
                break
            aim = self.limit * (1 + _FULL) / 2
        return fits if fits[0] else None

    def _planned_size(self, degree: int, count: int) -> int:
        """Exact for a format whose rows have one width, and otherwise a first guess."""
        cloud = with_coeffs(self.cloud, COEFFS_BY_DEGREE[degree])
        block = min(count, max(cloud.rows))
        rows = [block] * (count // block) + [count % block] * (count % block > 0)
        with suppress(SplatflowError):  # More splats than the format holds.
            job = self.write(replace(cloud.stand_in(rows), exact=True), self.file)
            return job.plan(self.workspace.setting).total("output_bytes")
        return 16 * count

    def _size_of(self, degree: int, splats: int) -> int:
        self._latest = None  # Its scratch goes before the next is made.
        self._latest = (degree, splats), self.reduced(degree, splats)
        self.file.parent.remove()
        return self.write(self._latest[1], self.file).run(self.resources).bytes


def _count_for(size: float, one: tuple[int, int], other: tuple[int, int]) -> int:
    """Return the count at which the line through two (count, size) reaches `size`."""
    slope = (other[1] - one[1]) / (other[0] - one[0]) if other[0] != one[0] else 0
    if slope <= 0:
        slope = other[1] / other[0] or 1
    return math.floor(other[0] + (size - other[1]) / slope)
