"""`convert_each`: convert many inputs, each by itself, as the tasks of one run."""

import os
import re
import uuid
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from splatflow.core import progress
from splatflow.core.arguments import switch
from splatflow.core.errors import BudgetError, SplatflowError, collected_warnings, warn
from splatflow.core.records import taking_options_of
from splatflow.core.resources import Resources, checked_resources
from splatflow.core.sizes import MB
from splatflow.core.wording import counted, listed_paths
from splatflow.core.written import Written
from splatflow.engine.calls import Call
from splatflow.engine.job import Job
from splatflow.engine.plan import Plan, PlanContext, Stage
from splatflow.engine.runner import Runner, inside_a_task
from splatflow.engine.workspace.inputs import Inputs
from splatflow.engine.workspace.overwrite import check_name
from splatflow.engine.workspace.staged_output import StagedOutput, note_removed
from splatflow.pipeline.commands import Command
from splatflow.pipeline.estimates import StepEstimate, StepEstimator
from splatflow.pipeline.execution import execute
from splatflow.pipeline.planning import plan_pipeline
from splatflow.splats.catalog.inputs import INPUTS, manifest_names
from splatflow.splats.catalog.outputs import OUTPUTS
from splatflow.splats.catalog.steps import EACH_NAME as NAME
from splatflow.splats.sources.open import as_list, checked_opening, expand
from splatflow.storage.address import PathLike
from splatflow.storage.location import Location
from splatflow.storage.requests import map_in_threads
from splatflow.storage.store_names import MANIFEST

Pair = tuple[Location, Location]
"""An input and its output."""

# A larger file keeps every thread busy by itself.
_LARGE_BYTES = 256 * MB


@taking_options_of([*INPUTS, *OUTPUTS])
def convert_each(
    paths: PathLike | Iterable[PathLike],
    destination: PathLike,
    *,
    edits: Sequence[Mapping[str, Any]] = (),
    crs: str | None = None,
    to_crs: str | None = None,
    resources: Resources | None = None,
    overwrite: bool = False,
    **options: Any,
) -> list[Written]:
    """Convert every input by itself, in parallel. Return what was written.

    An output that exists is left alone, so a second call does only what is missing. If some
    inputs fail, the rest are converted, and then one error names them.

    Args:
        paths: Paths, URLs or globs.
        destination: Where each goes. ``{name}`` stands for an input's name, less its ending.
        edits: Each has the name of an edit under "step", and that edit's arguments.
        overwrite: Convert all inputs, and replace the outputs that exist.
        options: Those of `open_cloud` and `write_cloud`.

    >>> edits = [{"step": "keep_where", "condition": "opacity > 0.05"}]
    >>> [each.path for each in splatflow.convert_each("scan.ply", "web/{name}.spz", edits=edits)]
    ['web/scan.spz']
    """
    job = converting_each(paths, destination, edits=edits, crs=crs, to_crs=to_crs, **options)
    return job.convert(resources, overwrite)


def converting_each(
    paths: PathLike | Iterable[PathLike],
    destination: PathLike,
    *,
    edits: Sequence[Mapping[str, Any]] = (),
    crs: str | None = None,
    to_crs: str | None = None,
    **options: Any,
) -> "EachJob":
    conversion = _Conversion(edits, {"crs": crs, "to_crs": to_crs, **options})
    template = os.fspath(destination)
    if NAME not in template:
        raise SplatflowError(
            f"Each input needs an output of its own. Put {NAME} in {Location.of(destination)}."
        )
    companions = _checked_companions(conversion.command(Location("any"), Location.of(destination)))
    listed = as_list(paths)
    sources, named = expand(listed), {Location.of(path) for path in listed}
    targets = {source: Location.of(template.replace(NAME, _name_of(source))) for source in sources}
    earlier = _earlier_outputs(targets, named)
    pairs: dict[str, Pair] = {}
    for source, target in targets.items():
        if source in earlier:
            continue
        # Folders ignore letter case on Windows and macOS.
        if (first := pairs.setdefault(target.url.lower(), (source, target))[0]) != source:
            raise SplatflowError(
                f"{first} and {source} have the same {NAME}, so both would be written to "
                f"{target}. Rename one, or convert them in separate runs."
            )
    return EachJob(
        partial(_plan, len(pairs)),
        conversion=conversion,
        pairs=list(pairs.values()),
        inputs=[source for source in targets if source not in earlier],
        earlier=list(earlier),
        companions=companions,
    )


def _checked_companions(command: Command) -> Sequence[str]:
    """Check all that can be with no input. Return the names that are written beside an output."""
    opening, *_, writing = command.steps.values()
    checked_opening(**{name: value for name, value in opening.options.items() if name != "paths"})
    estimator = StepEstimator(command, Resources(), contact=False, dry_run=False)
    estimates = estimator.estimates(command.steps, {opening.key: StepEstimate.unknown("cloud")})
    return job.companions if (job := estimates[writing.key].job) else ()


def _earlier_outputs(
    targets: Mapping[Location, Location], named: Collection[Location]
) -> dict[Location, Location]:
    """Return the sources that are other sources' outputs, which a pattern finds in a second run."""
    found = {}
    for source, target in targets.items():
        # A scene's folder stands for the file that readers open.
        for output in [target, *[target.parent] * (target.name.lower() in manifest_names())]:
            if output in targets and output != source:
                found[output] = source
    for output, source in found.items():
        # One that would be written onto itself, as a.compressed.ply is, can be meant as no input.
        if output in named and targets[output] != targets[source]:
            raise SplatflowError(
                f"{output} is the output of {source}, and is also an input. Choose another name "
                "for the outputs. To leave out those of an earlier run, put the pattern in quotes."
            )
    return found


class _Outcome(NamedTuple):
    written: Written | None = None
    warnings: Sequence[str] = ()
    error: str = ""


@dataclass(frozen=True)
class _Conversion:
    """What is done to every input."""

    edits: Sequence[Mapping[str, Any]]
    options: Mapping[str, Any]

    def command(self, source: Location, target: Location) -> Command:
        return Command().convert([source], target, self.edits, **self.options)

    def outcome(
        self, pair: Pair, resources: Resources, overwrite: bool, room: int = 0
    ) -> _Outcome | None:
        """Convert one. As a task with `room` bytes, return None if it needs the whole budget."""
        if room and pair[0].total_bytes() > _LARGE_BYTES:
            return None
        with inside_a_task(room) if room else nullcontext(), collected_warnings() as said:
            try:
                plan = plan_pipeline(self.command(*pair), resources, overwrite=overwrite)
                return _Outcome(execute(plan), said)
            except SplatflowError as error:
                is_deferred = room and isinstance(error, BudgetError)
                return None if is_deferred else _Outcome(error=str(error))


@dataclass(frozen=True, kw_only=True)
class EachJob(Job[Written]):
    """Its outputs commit one by one, so it has no workspace."""

    conversion: _Conversion
    pairs: Sequence[Pair]
    earlier: Sequence[Location]
    """What a pattern of inputs matched, but is among the outputs."""

    def run(self, resources: Resources | None = None, overwrite: bool = False) -> Written:
        written = self.convert(resources, overwrite)
        return Written(
            path=counted(len(written), "output"),
            count=sum(each.count for each in written),
            bytes=sum(each.bytes for each in written),
            dropped=sum((Counter(each.dropped) for each in written), Counter()),
        )

    def targets(self, overwrite: bool) -> list[Location]:
        """Return all that it would write or remove."""
        outputs = [target for _, target in self.pairs]
        found = map_in_threads(
            lambda at: StagedOutput(at, overwrite, self.companions).targets(), outputs
        )
        return [target for targets in found for target in targets]

    def check(self, overwrite: bool, others: Sequence[Location] = ()) -> None:
        """Refuse outputs that would touch any input, or one of `others` that the run reads."""
        if overwrite and self.earlier:
            raise SplatflowError(
                f"The output {self.earlier[0]} is also an input, by the pattern, and --overwrite "
                "would replace it. If an earlier run wrote such files, delete them or give a "
                "pattern that leaves them out. Otherwise choose another name."
            )
        for _, target in self.pairs:
            check_name(target)
        Inputs([*self.inputs, *others]).refuse(self.targets(overwrite))

    def convert(self, resources: Resources | None, overwrite: bool) -> list[Written]:
        resources, pairs = checked_resources(resources), self.pairs
        self.check(overwrite := switch("overwrite", overwrite))
        if self.earlier:
            progress.note(f"Left out, as outputs of other inputs: {listed_paths(self.earlier)}")
        if not overwrite:
            present = map_in_threads(lambda pair: _exists(pair[1]), pairs)
            pairs = [pair for pair, is_there in zip(pairs, present, strict=True) if not is_there]
        if kept := len(self.pairs) - len(pairs):
            progress.note(f"Kept {counted(kept, 'earlier output')}; --overwrite replaces them.")
        outcomes = self._side_by_side(pairs, resources, overwrite) if pairs else []
        note_removed([path for at in outcomes if at and at.written for path in at.written.removed])
        for number, outcome in enumerate(outcomes):
            if outcome is None:
                outcomes[number] = self.conversion.outcome(pairs[number], resources, overwrite)
        return _reported(dict(zip((source for source, _ in pairs), outcomes, strict=True)))

    def _side_by_side(
        self, pairs: Sequence[Pair], resources: Resources, overwrite: bool
    ) -> list[Any]:
        inputs = [source for source, _ in pairs[:1] if source.is_local and source.exists()]
        with Runner(resources, inputs=inputs) as runner, _shared(runner, pairs[0][1].parent):
            room, own = runner.budget.task_bytes, Resources(scratch=resources.scratch)
            calls = [Call(self.conversion.outcome, pair, own, overwrite, room) for pair in pairs]
            context = PlanContext(resources, runner.budget, pairs[0][1].parent)
            outcomes: list[Any] = _plan(len(pairs), context).run(runner, calls)
            return outcomes


@contextmanager
def _shared(runner: Runner, folder: Location) -> Iterator[None]:
    """Refuse workers that would write to a folder of this name on their own disks."""
    with ExitStack() as exits:
        if runner.cluster and folder.is_local:
            while not folder.exists():
                folder = folder.parent
            (sign := folder / f".splatflow-{uuid.uuid4().hex}").write(b"shared")
            exits.callback(sign.remove)
            advice = "Give an output that every worker reaches by the same name."
            runner.cluster.check_shared([sign], advice, [folder])
        yield


def _plan(inputs: int, context: PlanContext) -> Plan[Any]:
    """`run(runner, calls)` gives each input's outcome."""
    stage = Stage("Converting", range(inputs), context.budget.task_bytes)

    def run(runner: Runner, calls: Sequence[Call]) -> list[Any]:
        return runner.run(stage, calls.__getitem__)

    return Plan([stage], run, subject=counted(inputs, "input"))


def _name_of(source: Location) -> str:
    if source.name.lower() in manifest_names():
        return source.parent.name
    name = source.name
    endings = [format.name for format in OUTPUTS if format.name[0] == "." and format.fits(name)]
    return name[: -max(map(len, endings))] if endings else os.path.splitext(name)[0]


def _exists(target: Location) -> bool:
    found = target.stat()
    return bool(found and (not found.is_folder or (target / MANIFEST).exists()))


def _reported(outcomes: Mapping[Location, _Outcome]) -> list[Written]:
    said = defaultdict(list)
    for source, outcome in outcomes.items():
        for message in dict.fromkeys(outcome.warnings):
            # Warnings that differ only in their counts and their file are of one kind.
            said[re.sub("[0-9,]+", "", message.replace(str(source), ""))].append((source, message))
    for (source, message), *others in said.values():
        named = message if str(source) in message else f"{source}: {message}"
        warn(named + f" {len(others):,} more input(s) gave such a warning." * bool(others))
    written = [outcome.written for outcome in outcomes.values() if outcome.written]
    failures = [
        outcome.error if str(source) in outcome.error else f"{source}: {outcome.error}"
        for source, outcome in outcomes.items()
        if outcome.error
    ]
    if failures:
        raise SplatflowError(
            f"{len(failures):,} of {len(outcomes):,} inputs failed, and {len(written):,} were "
            "converted. The same command tries only the missing ones again.\n" + "\n".join(failures)
        )
    return written
