"""Check each step's arguments and estimate its result's size, before anything runs.

The step's own function is called, so it checks its own arguments. Where it has work to do, its job
gives a stand-in for the result, and later steps are called with that.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from glob import has_magic
from typing import Any

from splatflow.core import progress
from splatflow.core.errors import SplatflowError, collected_warnings
from splatflow.core.records import Kind
from splatflow.core.resources import Resources
from splatflow.engine.job import Job
from splatflow.engine.workspace.workspace import scratch_for
from splatflow.pipeline.steps import Key, Pipeline, StepCall, Steps, writes_to
from splatflow.splats.cloud import Cloud
from splatflow.storage.address import MissingError
from splatflow.storage.location import Location

_MADE_UP_SIDE = 257
# A stand-in counts its scratch among its inputs, where no output may lie.
_UNUSED_FOLDER = "splatflow-estimate"


@dataclass(frozen=True)
class StepEstimate:
    value: Any = None
    """The lazy result, or an output as it would open again."""
    job: Job[Any] | None = None
    known: bool = True
    """False if the value's size is made up, and serves only to check options."""
    note: str = ""
    is_real: bool = False
    """Whether the step was called with its true inputs, so that a run need not call it again."""

    @classmethod
    def unknown(cls, kind: Kind | None, note: str = "") -> "StepEstimate":
        value: Any = Cloud.made_up() if kind == "cloud" else None
        if kind == "terrain":
            import numpy as np
            import xarray as xr

            value = xr.DataArray(np.zeros((_MADE_UP_SIDE,) * 2, "i2"), dims=("y", "x"))
        return cls(value, known=False, note=note)

    @property
    def size(self) -> str:
        if self.known and isinstance(self.value, Cloud):
            return f"{'' if self.value.is_counted else 'at most '}{self.value.count:,} splats"
        if self.known and hasattr(self.value, "shape"):
            return f"{' x '.join(f'{side:,}' for side in reversed(self.value.shape))} samples"
        return ""


Estimates = Mapping[Key, StepEstimate]


@dataclass(frozen=True)
class StepEstimator:
    pipeline: Pipeline
    resources: Resources
    contact: bool
    """Whether remote storage may be asked."""
    dry_run: bool
    """A dry run of a file allows for inputs that are missing."""

    def estimates(self, steps: Steps, earlier: Estimates) -> dict[Key, StepEstimate]:
        """Take from `earlier` the steps that it has, if all that they need is from there too."""
        found: dict[Key, StepEstimate] = {}
        for key, call in steps.items():
            if key in earlier and all(found[need] is earlier.get(need) for need in call.needs):
                found[key] = earlier[key]
                continue
            with reporting(self.pipeline, call):
                if not call.mistaken:
                    writers = [(steps[output], found[output]) for output in call.after]
                    found[key] = self._estimate(call, [found[at] for at in call.inputs], writers)
            # The steps after a mistake are still checked, against a stand-in.
            if key not in found:
                found[key] = StepEstimate.unknown(call.step.gives)
        return found

    def with_less_unpacking(self, steps: Steps, found: dict[Key, StepEstimate]) -> Estimates:
        """Leave an input packed where its only taker can decode it, which spares scratch."""
        for key, estimate in list(found.items()):
            if estimate.is_real and estimate.job and estimate.job.packed:
                taker, *others = [at for at, call in steps.items() if key in call.needs] or [key]
                if not others and (job := found[taker].job) and job.unpacks:
                    # A dry run has said all this of the stand-in.
                    with _silent() if self.dry_run else nullcontext():
                        found[key] = StepEstimate(estimate.job.packed(), is_real=True)
                        found[taker] = self._called(steps[taker], [found[key]])
        return found

    def _estimate(
        self,
        call: StepCall,
        inputs: Sequence[StepEstimate],
        writers: Sequence[tuple[StepCall, StepEstimate]],
    ) -> StepEstimate:
        """`writers` are the outputs whose files the step reads."""
        for writer, _ in writers:
            if not call.can_read(writer.format):
                raise SplatflowError(
                    f"{writer.destination} is written by [{writer.title}], and {call.step.name} "
                    "cannot read that format."
                )
        if call.is_final and writers:
            note = f"its inputs are known once [{writers[0][0].title}] has run"
            return StepEstimate.unknown(None, note)
        paths = self._paths_of_others(call, [writer for writer, _ in writers])
        if reason := self._why_unreadable(paths, call):
            return StepEstimate.unknown(call.step.gives, reason)
        if not writers:
            return self._called(call, inputs)
        parts, is_resized = [at for _, at in writers], call.options.get(call.step.resizes)
        if paths:
            others = replace(call, options={**call.options, call.step.reads: paths})
            parts.append(self._called(others, []))
        if not all(part.known and part.value is not None for part in parts):
            return StepEstimate.unknown(call.step.gives)
        if call.step.gives == "terrain":
            is_mosaic = len(call.reads) > 1 or has_magic(str(call.reads[0]))
            if is_resized or is_mosaic or call.options.keys() & {"crs", "to_crs"}:
                verb = "resamples" if is_resized else "places"
                return StepEstimate.unknown(
                    "terrain", f"it {verb} what [{writers[0][0].title}] writes"
                )
            return StepEstimate(parts[0].value)
        from splatflow.splats.merge import merged

        cloud = merged([part.value for part in parts])
        cloud = replace(cloud, exact=cloud.exact and not is_resized)
        return StepEstimate(cloud, parts[-1].job if paths else None)

    def _called(self, call: StepCall, inputs: Sequence[StepEstimate]) -> StepEstimate:
        is_real = all(source.is_real and not source.job for source in inputs)
        if not (known := all(source.known for source in inputs)):
            options = {k: v for k, v in call.options.items() if k != call.step.needs_size}
            call = replace(call, options=options)
        with _silent() if not (is_real or (known and self.dry_run)) else nullcontext():
            result = call.call([source.value for source in inputs], self.resources)
        if not isinstance(result, Job):
            return StepEstimate(result, known=known, is_real=is_real)
        with nullcontext() if known and self.dry_run else _silent():
            value = result.expected(scratch_for(self.resources, None, False) / _UNUSED_FOLDER)
        if value is None and call.step.gives:
            unknown = StepEstimate.unknown(call.step.gives, "its size is known once it has run")
            return replace(unknown, job=result, is_real=is_real)
        return StepEstimate(value, result, known, is_real=is_real)

    def _paths_of_others(self, call: StepCall, writers: Sequence[StepCall]) -> list[Any]:
        """Return what a step opens, less what this pipeline writes."""
        paths = []
        for path in call.reads:
            own, location = [w for w in writers if writes_to(path, call, w)], Location.of(path)
            if not own:
                paths.append(path)
            elif call.step.gives == "cloud" and (location.is_local or self.contact):
                try:
                    matches = [match.url for match in location.matches()]
                except MissingError:
                    continue
                paths += [m for m in matches if not any(writes_to(m, call, w) for w in own)]
        return paths

    def _why_unreadable(self, paths: Sequence[Any], call: StepCall) -> str:
        """Return why the plan must do without these paths, or nothing if they can be opened."""
        if call.options.get(call.step.contacts) and not self.contact:
            return "it may refer to other hosts, which were not contacted"
        locations = [Location.of(path) for path in paths]
        for location in locations:
            if not location.is_local and not self.contact:
                return f"{location} is remote, and was not contacted"
        for location in locations if self.dry_run and self.pipeline.is_file else ():
            try:
                # A web server has no answer for the name of a folder.
                if not location.is_http:
                    location.matches()[0].existing()
            except MissingError:
                return f"{location} does not exist yet"
        return ""


@contextmanager
def reporting(pipeline: Pipeline, call: StepCall) -> Iterator[None]:
    """Report an error in this block as a mistake in the step, at the option that it concerns."""
    try:
        yield
    except SplatflowError as error:
        options = {} if call.is_added else call.options
        key = key_of(error, call.key_in_file, options)
        if key == call.key and call.step.reads in options:
            key += (call.step.reads,)
        pipeline.report(key, error)


def key_of(error: Exception, table: Key, options: Mapping[str, Any]) -> Key:
    """Return the key of the first option that an error names, or else quotes, or of the table."""
    names = {option: option.replace("_", "[ _-]") for option in options}
    values = {
        option: re.escape(value) if isinstance(value, str) else f"{value}|{value:,}"
        for option, value in options.items()
        if type(value) in (str, int, float)
    }
    for patterns in (names, values):
        found = {o: re.search(rf"(?<!\w)({p})(?!\w)", str(error)) for o, p in patterns.items()}
        if hits := [(hit.start(), -hit.end(), option) for option, hit in found.items() if hit]:
            return (*table, min(hits)[2])
    return (*table, *options) if len(options) == 1 else table


@contextmanager
def _silent() -> Iterator[None]:
    """What is said of a stand-in would be said again of the real thing."""
    with collected_warnings(), progress.hushed():
        yield
