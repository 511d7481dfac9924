"""The best-looking file under a size limit.

For each degree of harmonics, trial files find the most splats that fit. Each winner is opened again
and drawn, so that its score includes what the format itself loses.
"""

import math
import warnings
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, repeat
from typing import NamedTuple

import numpy as np

from splatflow.core import progress
from splatflow.core.arguments import whole_number
from splatflow.core.errors import SplatflowError
from splatflow.core.resources import Resources
from splatflow.core.sizes import cut, format_size, parse_size
from splatflow.core.written import Written
from splatflow.engine.job import Job, finished
from splatflow.engine.nested import nested
from splatflow.engine.plan import Plan, PlanContext, surveyed
from splatflow.engine.workspace.workspace import Workspace
from splatflow.formats.splat_values import COEFFS_BY_DEGREE
from splatflow.splats.cloud import Cloud
from splatflow.splats.edits.transforms import with_coeffs
from splatflow.splats.frames import frame_of
from splatflow.splats.levels.decimation import decimation_job
from splatflow.splats.quality.metrics import Score
from splatflow.splats.quality.scoring import SIZE, Patches, Views
from splatflow.splats.render.framing import origin_of
from splatflow.splats.render.views import OwnCameras
from splatflow.splats.scene.sample import Sample, sampling
from splatflow.splats.scene.survey import Scene, known_up, surveying
from splatflow.splats.sources.open import opened
from splatflow.splats.validity import valid_mask
from splatflow.storage.address import PathLike
from splatflow.storage.location import Location

Writer = Callable[[Cloud, Location], Job[Written]]

# The share of the limit that is enough after each trial. A size may be no smooth function of the
# count, so later trials settle for less, and at last bisect.
_ENOUGH = 0.9997, 0.9997, 0.9995, 0.998, 0.995, 0.99, 0.98, 0.95, 0.9
_AIM = 0.9999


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
    cloud: Cloud,
    destination: Location,
    write: Writer,
    max_size: int | str,
    reopens: bool,
    cameras: PathLike | None,
) -> Job[Written]:
    """Return the job of `write`, on the best cloud that fits. `reopens`: the format can be read."""
    limit = parse_size(max_size) if isinstance(max_size, str) else max_size
    limit, whole = whole_number("max_size", limit, 1), write(cloud, destination)
    own = OwnCameras.of(cloud, cameras)

    def plan(context: PlanContext) -> Plan[Written]:
        valid = cloud.narrowed(valid_mask(cloud), "invalid")
        return surveyed(surveying(valid, context, known_up(cloud)), partial(searching, context))

    def searching(context: PlanContext, scene: Scene | None) -> Plan[Written]:
        sample, views = scene.sample if scene else None, Views.of(scene, SIZE, own)
        form = _Format(write, destination.name, reopens)
        picturing = views.drawing(cloud, sample, context)

        def finish(workspace: Workspace, reference: Patches) -> Written:
            assert sample
            (folder := workspace.folder("trials")).remove()
            trials = _Trials(cloud, sample.kept, views, reference, form, limit, folder, workspace)
            best = trials.best()
            progress.note(f"Chose {best}.")
            folder.remove()
            chosen = trials.reduced(best.degree, best.splats)
            if isinstance(chosen, Job):
                chosen = workspace.execute(chosen.plan(context))
            return workspace.execute(write(chosen, destination).plan(context))

        # One trial stands for all, since each follows from the last.
        merging, writing = decimation_job(cloud, fraction=1).plan(context), whole.plan(context)
        search = Plan([merging, picturing, views.scoring(), writing], finish, provisional=True)
        search = replace(search, output_bytes=min(0, limit - writing.total("output_bytes")))
        return Plan([picturing, search], lambda at: search.run(at, picturing.run(at)))

    def expected(scratch: Location) -> Cloud:
        written: Cloud = whole.expected(scratch)
        return replace(written, exact=False)

    job = replace(whole, identity=(whole.identity, limit, own.identity), sorts=False)
    return replace(job, plan=plan, expected=expected, inputs=[*whole.inputs, *own.files])


class _Format(NamedTuple):
    write: Writer
    name: str
    reopens: bool


@dataclass
class _Trials:
    """Each has workspaces of its own in `folder`, and the journal keeps only its figures."""

    cloud: Cloud
    total: int
    """Its valid, kept splats."""
    views: Views
    reference: Patches
    format: _Format
    limit: int
    folder: Location
    workspace: Workspace
    _smallest: float = math.inf
    """The size of the smallest file that was too large."""

    def best(self) -> Choice:
        choices: list[Choice] = []
        degree = COEFFS_BY_DEGREE.index(self.cloud.coeffs)
        while degree >= 0 and not (choices and choices[-1].splats == self.total):
            with progress.shown(False), warnings.catch_warnings(action="ignore"):
                splats, size = self._most_that_fit(degree)
                judge = partial(self._judged, degree, splats, size)
                choice = self.workspace.remembered("Judging", judge) if splats else None
            if choice:
                progress.note(f"Tried {choice}.")
                choices.append(choice)
            degree = (choice.degree if choice else degree) - 1
        if not choices:
            raise SplatflowError(
                f"No {self.format.name} can be as small as {self.limit:,} bytes: with one splat it "
                f"has {self._smallest:,} bytes. Raise --max-size."
            )
        return max(choices, key=lambda choice: choice.score.psnr)

    def reduced(self, degree: int, splats: int) -> Cloud | Job[Cloud]:
        cloud = with_coeffs(self.cloud, COEFFS_BY_DEGREE[degree])
        return cloud if splats == self.total else decimation_job(cloud, count=splats)

    def _judged(self, degree: int, splats: int, size: int) -> Choice:
        cloud, file = None, self._file(splats)
        if self.format.reopens:
            if not file.exists():  # Its trial was an earlier run's.
                self._written(degree, splats)
            cloud = self._done(opened(file.url))
        # A format that moves the splats to other axes has no views in common with them.
        if cloud is None or not _has_axes_of(cloud, self.cloud):
            cloud = self._done(self.reduced(degree, splats))
        # A format may hold no origin, or fewer harmonics.
        shift = origin_of(self.cloud) - origin_of(cloud) if cloud.origin else np.zeros(3)

        def scoring(context: PlanContext, sample: Sample | None) -> Plan[list[Score]]:
            drawing, last = self.views.drawing(cloud, sample, context, shift), self.views.scoring()
            return Plan([drawing, last], lambda at: last.run(at, self.reference, drawing.run(at)))

        job = Job(lambda context: surveyed(sampling(cloud, context), partial(scoring, context)))
        scores = job.run(self._resources)
        file.parent.remove()
        degree = min(degree, COEFFS_BY_DEGREE.index(cloud.coeffs))
        return Choice(degree, splats, size, Score.pooled(scores))

    def _most_that_fit(self, degree: int) -> tuple[int, int]:
        """Return a count and its size, by secants, and leave its file. 0 if not even one fits."""
        planned = partial(self._planned_size, degree)
        count = bisect_right(range(1, self.total + 1), self.limit, key=planned)
        fits, too_many, last = (0, 0), self.total + 1, (0, planned(1))
        for enough in chain(_ENOUGH, repeat(0.0)):
            count = min(max(count, fits[0] + 1), too_many - 1)
            size = self.workspace.remembered("Trying", partial(self._written, degree, count))
            if size <= self.limit:
                spare, fits = fits[0], (count, size)
            else:
                spare, too_many, self._smallest = count, count, min(self._smallest, size)
            self._file(spare).parent.remove()
            if fits[0] + 1 == too_many or fits[1] >= (enough or _ENOUGH[-1]) * self.limit:
                break
            guess, last = _count_for(_AIM * self.limit, last, (count, size)), (count, size)
            count = guess if enough else (fits[0] + too_many) // 2
        return fits

    def _planned_size(self, degree: int, count: int) -> int:
        """Exact for a format whose rows have one width, and otherwise a first guess."""
        cloud = with_coeffs(self.cloud, COEFFS_BY_DEGREE[degree])
        like = replace(cloud.stand_in(cut(count, max(cloud.rows))), exact=True)
        try:
            plan = self.format.write(like, self._file(count)).plan(self.workspace.context)
        except SplatflowError:  # More splats than the format holds, or too few for its options.
            return self.limit + 1
        return plan.total("output_bytes")

    def _written(self, degree: int, splats: int) -> int:
        cloud, space = self._done(self.reduced(degree, splats)), self.workspace
        writing = nested(lambda at: self.format.write(cloud, at / self.format.name), space.context)
        return writing.run(space, self._file(splats).parent).bytes

    def _file(self, splats: int) -> Location:
        return self.folder / str(splats) / self.format.name

    def _done(self, step: Cloud | Job[Cloud]) -> Cloud:
        return finished(step, self._resources)

    @property
    def _resources(self) -> Resources:
        return replace(self.workspace.resources, scratch=self.folder.url)


def _count_for(size: float, one: tuple[int, int], other: tuple[int, int]) -> int:
    """Return the count at which the line through two (count, size) reaches `size`."""
    slope = (other[1] - one[1]) / (other[0] - one[0]) if other[0] != one[0] else 0
    if slope <= 0:
        slope = other[1] / other[0] or 1
    return math.floor(other[0] + (size - other[1]) / slope)


def _has_axes_of(copy: Cloud, original: Cloud) -> bool:
    new, old = frame_of(copy), frame_of(original)
    if new.crs:
        return (new.crs, new.up) == (old.crs, old.up)
    return new.up is None or new.up == old.up
