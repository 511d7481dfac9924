"""Write trial files, open them again and draw them, so that a score includes the format's loss."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from splatflow.core import progress
from splatflow.core.errors import SplatflowError, collected_warnings
from splatflow.core.resources import Resources
from splatflow.core.sizes import cut, format_size
from splatflow.core.written import Chosen, Written
from splatflow.engine.job import Job, finished
from splatflow.engine.nested import nested
from splatflow.engine.plan import Plan, PlanContext, Result, surveyed
from splatflow.engine.workspace.workspace import Workspace
from splatflow.formats.splat_values import COEFFS_BY_DEGREE
from splatflow.splats.cloud import Cloud
from splatflow.splats.edits.transforms import with_coeffs
from splatflow.splats.frames import frame_of
from splatflow.splats.levels.decimation import decimation_job
from splatflow.splats.quality.alignment import aligned, stood_like
from splatflow.splats.quality.metrics import Score
from splatflow.splats.quality.scoring import Patches, Views
from splatflow.splats.quality.search.goal import Judged, Setting, psnr_of
from splatflow.splats.render.framing import origin_of
from splatflow.splats.scene.sample import Sample, sampling
from splatflow.splats.sources.open import opened
from splatflow.storage.location import Location

_KEPT = 2
"""The files and the merged clouds that stay at hand."""


class Format(NamedTuple):
    write: Callable[[Cloud, Location, float, bool], Job[Written]]
    """It takes the coarseness too, and whether to refit any levels."""
    name: str
    reopens: bool
    """Whether a file can be read back in the cloud's own place."""
    has_levels: bool


@dataclass
class Trials:
    """Each has workspaces of its own in `folder`, and the journal keeps only its figures."""

    cloud: Cloud
    sample: Sample
    views: Views
    reference: Patches
    format: Format
    folder: Location
    workspace: Workspace
    sizes: dict[Setting, int] = field(default_factory=dict)
    scores: dict[Setting, Judged] = field(default_factory=dict)
    _errors: dict[Setting, float] = field(default_factory=dict)
    _files: list[Setting] = field(default_factory=list)
    _merged: dict[Setting, Cloud] = field(default_factory=dict)
    _refitted: dict[Setting, Cloud] = field(default_factory=dict)

    def planned_size(self, degree: int, splats: int) -> float:
        cloud = with_coeffs(self.cloud, COEFFS_BY_DEGREE[degree])
        like = replace(cloud.stand_in(cut(splats, max(cloud.rows))), exact=True)
        try:
            with collected_warnings():
                job = self.format.write(like, self.folder / self.format.name, 0, False)
                return job.plan(self.workspace.context).total("output_bytes")
        except SplatflowError:  # More splats than the format holds, or too few for its options.
            return 1e30

    def size(self, setting: Setting) -> int:
        return self._once(self.sizes, "Trying", setting, self._written)

    def judged(self, setting: Setting) -> Judged:
        is_new, size = setting not in self.scores, self.size(setting)
        judged = self._once(self.scores, "Judging", setting, self._judged)
        if is_new:
            progress.note(f"Tried {described(self.chosen(setting), size)}.")
        return judged

    def merging_error(self, setting: Setting) -> float:
        bare = setting._replace(coarseness=0)
        return self._once(
            self._errors, "Merging error", bare, lambda at: self._error(self._reduced(at))
        )

    def chosen(self, setting: Setting) -> Chosen:
        error, degree, _ = self.scores[setting]
        refit = setting.refit and (self.format.has_levels or setting.splats < self.sample.kept)
        return Chosen(setting.splats, degree, setting.coarseness, refit, float(psnr_of(error)))

    def final_cloud(self, setting: Setting) -> Cloud:
        """Return it in the job's own scratch, which outlasts the trials."""
        setting = setting._replace(coarseness=0)
        if setting not in self._refitted:
            if isinstance(step := self._step(setting), Job):
                step = self.workspace.execute(step.plan(self.workspace.context))
            self._refitted[setting] = step
        return self._refitted[setting]

    def close(self) -> None:
        self._merged.clear()
        self.folder.remove()

    def _once(
        self,
        known: dict[Setting, Any],
        name: str,
        setting: Setting,
        work: Callable[[Setting], Result],
    ) -> Result:
        if setting not in known:
            # Refitting is dear, so its tasks are in the journal. A resumed run must therefore ask
            # for them in the same order, even for a trial that it remembers.
            if setting.refit:
                self.final_cloud(setting)
            with _quietly():
                known[setting] = self.workspace.remembered(name, partial(work, setting))
            self.workspace.outlasts_interrupt = True
        found: Result = known[setting]
        return found

    def _step(self, setting: Setting) -> Cloud | Job[Cloud]:
        cloud = with_coeffs(self.cloud, COEFFS_BY_DEGREE[setting.degree])
        if setting.splats == self.sample.kept:
            return cloud
        return decimation_job(cloud, count=setting.splats, refit=setting.refit)

    def _reduced(self, setting: Setting) -> Cloud:
        if setting.refit:
            return self.final_cloud(setting)
        setting = setting._replace(coarseness=0)
        for known, cloud in self._merged.items():  # Merging takes no notice of the higher bands.
            if known.splats == setting.splats and known.degree >= setting.degree:
                return with_coeffs(cloud, COEFFS_BY_DEGREE[setting.degree])
        self._merged = dict([*self._merged.items()][1 - _KEPT :])
        return self._merged.setdefault(setting, finished(self._step(setting), self._resources))

    def _written(self, setting: Setting) -> int:
        cloud, name, space = self._reduced(setting), self.format.name, self.workspace
        self._files.append(setting)
        while len(self._files) > _KEPT:
            self._file(self._files.pop(0)).parent.remove()
        writing = nested(
            lambda at: self.format.write(cloud, at / name, *setting[2:]), space.context
        )
        return writing.run(space, self._file(setting).parent).bytes

    def _judged(self, setting: Setting) -> Judged:
        degree = setting.degree
        if self.format.reopens:
            if setting not in self._files:
                self._written(setting)
            copy = finished(opened(self._file(setting).url), self._resources)
            # A format may hold fewer harmonics.
            degree = min(degree, COEFFS_BY_DEGREE.index(copy.coeffs))
            if (moved := self._in_our_frame(copy)) is not None:
                return Judged(self._error(moved), degree, True)
        return Judged(
            self._error(with_coeffs(self._reduced(setting), COEFFS_BY_DEGREE[degree])),
            degree,
            False,
        )

    def _in_our_frame(self, copy: Cloud) -> Cloud | None:
        """None if it has no views in common with the cloud as that is."""
        with suppress(SplatflowError):
            ours, moved = aligned(self.cloud, copy)
            if frame_of(ours) == frame_of(self.cloud):
                return moved
        return None

    def _error(self, cloud: Cloud) -> float:
        def scoring(context: PlanContext, sample: Sample | None) -> Plan[list[Score]]:
            judged = cloud
            if sample:
                judged, sample = stood_like(self.cloud, cloud, self.sample, sample)
            # A format may hold no origin.
            shift = origin_of(self.cloud) - origin_of(judged) if judged.origin else np.zeros(3)
            drawing = self.views.drawing(judged, sample, context, shift)
            last = self.views.scoring(with_ssim=False)
            return Plan([drawing, last], lambda at: last.run(at, self.reference, drawing.run(at)))

        job = Job(lambda context: surveyed(sampling(cloud, context), partial(scoring, context)))
        total = Score.pooled(job.run(self._resources))
        return total.squared_error / total.pixels

    def _file(self, setting: Setting) -> Location:
        return self.folder / "-".join(map(str, setting)) / self.format.name

    @property
    def _resources(self) -> Resources:
        return replace(self.workspace.resources, scratch=self.folder.url)


def described(chosen: Chosen, size: int) -> str:
    return (
        f"{chosen.splats:,} {'refitted ' * chosen.refit}splats with harmonics of degree "
        f"{chosen.sh_degree}{f' at coarseness {chosen.coarseness:g}' * bool(chosen.coarseness)}, "
        f"{format_size(size)}, PSNR {math.floor(100 * chosen.psnr) / 100:.2f} dB"
    )


@contextmanager
def _quietly() -> Iterator[None]:
    with progress.hushed(), collected_warnings():
        yield
