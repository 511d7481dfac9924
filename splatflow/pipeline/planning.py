"""Check steps against their inputs, outputs and resources, and work out what they will take."""

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from splatflow.core.errors import SplatflowError
from splatflow.core.resources import Resources
from splatflow.core.sizes import MB
from splatflow.core.tokens import digest
from splatflow.engine.budget import Budget
from splatflow.engine.plan import Plan, PlanContext
from splatflow.engine.workspace.commit_costs import REQUESTS_PER_CLAIM, requests_to_check
from splatflow.engine.workspace.inputs import Inputs
from splatflow.engine.workspace.staged_output import StagedOutput
from splatflow.engine.workspace.workspace import Workspace, scratch_for
from splatflow.pipeline.estimates import Estimates, StepEstimate, StepEstimator, reporting
from splatflow.pipeline.paths import real_url
from splatflow.pipeline.record import RunRecord, identities
from splatflow.pipeline.sharing import with_shared_sorts
from splatflow.pipeline.steps import Key, Pipeline, StepCall, Steps, in_order, writes_to
from splatflow.storage.address import redact
from splatflow.storage.location import Location

ASSUMED_WORKERS, ASSUMED_WORKER_BYTES = 10, 4000 * MB
_REQUESTS_PER_INPUT, _REQUESTS_PER_OUTPUT = 5, 11


@dataclass
class PipelinePlan:
    pipeline: Pipeline
    resources: Resources
    overwrite: bool
    contact: bool
    """Whether the scheduler and remote storage may be asked."""
    steps: Steps
    """Those that were given, and those that share a sort, in the order in which they run."""
    estimates: Estimates
    record: RunRecord | None = None
    """Which of a file's outputs are finished."""
    stores: Location | None = None
    """The folder for shared sorts."""
    identities: dict[Key, str] = field(default_factory=dict)
    finished: dict[Key, Mapping[str, Any]] = field(default_factory=dict)
    """What is noted of each final step that this run, or a stopped one, has finished."""
    plans: dict[Key, Plan[Any]] = field(default_factory=dict)
    """Of each remaining step that has work to do, and whose inputs are known."""
    in_the_way: dict[Key, str] = field(default_factory=dict)
    """Why an output could not be written as things stand."""

    @cached_property
    def context(self) -> PlanContext:
        resources, scratch = self.resources, scratch_for(self.resources, None, False)
        if self.contact:
            with Workspace(resources) as workspace:
                return workspace.context
        if resources.scheduler is None:
            return PlanContext(resources, Budget.local(resources), scratch)
        worker = int(resources.memory or ASSUMED_WORKER_BYTES), 1
        budget = Budget.cluster([worker] * (resources.workers or ASSUMED_WORKERS))
        return PlanContext(resources, budget, scratch, on_cluster=True, on_one_machine=False)

    @property
    def requests(self) -> int:
        """What the run asks of remote storage beyond its steps' plans: to check, and to record."""
        reads = [Location.of(path) for call in self.steps.values() for path in call.reads]
        requests = _REQUESTS_PER_INPUT * sum(not at.is_local for at in reads)
        if not self.record:
            return requests
        outputs = [self.targets(call) for call in self.remaining().values() if call.is_output]
        remote = [targets for targets in outputs if targets and not targets[0].is_local]
        requests += sum(_REQUESTS_PER_OUTPUT + requests_to_check(len(at)) for at in remote)
        return requests + REQUESTS_PER_CLAIM * (not self.record.folder.is_local)

    @cached_property
    def staging(self) -> Resources:
        """For steps that know of no output, and would put their scratch in the system's folder."""
        folders = (call.destination.parent for call in self.steps.values() if call.is_output)
        usable = (at.url for at in folders if at.is_local and os.access(at.url, os.W_OK))
        return replace(self.resources, scratch=self.resources.scratch or next(usable, None))

    def targets(self, call: StepCall) -> list[Location]:
        return _targets(call, self.estimates[call.key])

    def remaining(self) -> Steps:
        finals = [key for key, call in self.steps.items() if call.is_final and not call.is_added]
        return in_order(self.steps, finals, self.finished)


def plan_pipeline(
    pipeline: Pipeline,
    resources: Resources,
    *,
    overwrite: bool = False,
    dry_run: bool = False,
    connect: bool = False,
) -> PipelinePlan:
    """Return the plan, or raise every mistake at once. Nothing is computed or written.

    A dry run allows for earlier outputs, and stays on this machine unless `connect` is set.
    """
    steps = pipeline.steps
    contact = (connect or not dry_run) and not pipeline.mistakes
    estimator = StepEstimator(pipeline, resources, contact, dry_run)
    estimates = estimator.with_less_unpacking(steps, estimator.estimates(steps, {}))
    plan = PipelinePlan(pipeline, resources, overwrite, contact, steps, estimates)
    if not (pipeline.is_file or dry_run) and sum(bool(at.job) for at in estimates.values()) < 2:
        # One job checks itself as it starts. It does not know of inputs that were skipped.
        written = [at for call in steps.values() if call.is_output for at in plan.targets(call)]
        Inputs(_files_read(steps, estimates, contact)).refuse(written[:1])
        return plan
    _check_clashes(pipeline, steps, estimates)
    pipeline.refuse_if_mistaken()
    if resources.scratch and not dry_run:
        _check_folder(plan.context.scratch)
    if pipeline.is_file and (outputs := [call for call in steps.values() if call.is_output]):
        plan.record = RunRecord(outputs)
        _share_sorts(plan, plan.record.folder, estimator)
        _recall(plan, plan.record, steps)
    read = _files_read(steps, estimates, contact)
    for key, call in plan.remaining().items():
        is_known = all(plan.estimates[source].known for source in call.inputs)
        is_due = is_known and (dry_run or not call.step.plans_slowly)
        with reporting(pipeline, call):
            if (job := plan.estimates[key].job) and is_due:
                plan.plans[key] = job.planned(plan.context)
                plan.plans[key].check(plan.context.budget)
        if call.is_output and not call.is_added and (contact or call.destination.is_local):
            _check_output(plan, call, read, dry_run)
    pipeline.refuse_if_mistaken()
    return plan


def _targets(call: StepCall, estimate: StepEstimate) -> list[Location]:
    """Return what an output puts in place. The first appears last."""
    if (job := estimate.job) and (last := job.destination):
        names = dict.fromkeys([last.name, job.named or last.name, *job.companions])
        return [last, *(last.parent / name for name in list(names)[1:]), *job.others]
    is_known = call.is_output and (call.step.writes or call.step.writes_many or call.after)
    return call.targets if is_known and not call.mistaken else []


def _check_clashes(pipeline: Pipeline, steps: Steps, estimates: Estimates) -> None:
    """Report outputs that would replace each other, or lie one inside the other."""
    claimed = [
        (real_url(target).split("/"), pipeline.line_of(key), key, target)
        for key, estimate in estimates.items()
        for target in (
            estimate.job.targets(False)
            if estimate.job and steps[key].step.writes_many
            else _targets(steps[key], estimate)
        )
    ]
    outer: tuple[list[str], Key] | None = None
    for parts, _, key, target in sorted(claimed, key=lambda claim: claim[:2]):
        option = (*key, *steps[key].output_keys[:1])
        if target.is_http:
            pipeline.report(option, f"{target} cannot be written: HTTP is for inputs only.")
        elif outer and parts[: len(outer[0])] == outer[0]:
            relation = "is also written by" if parts == outer[0] else "lies inside an output of"
            other = f"[{'.'.join(outer[1])}], on line {pipeline.line_of(outer[1])}"
            pipeline.report(option, f"{target} {relation} {other}. Choose another name.")
        else:
            outer = parts, key


def _share_sorts(plan: PipelinePlan, folder: Location, estimator: StepEstimator) -> None:
    resources, steps, estimates = plan.resources, plan.steps, plan.estimates
    beside = scratch_for(resources, folder, plan.context.on_cluster)
    is_apart = resources.scratch or beside != folder.parent
    plan.stores = beside / f"splatflow-{digest(redact(folder.url))}" if is_apart else folder
    sorters = [key for key, estimate in estimates.items() if estimate.job and estimate.job.sorts]
    stored = [key for key in sorters if getattr(estimates[key].value, "morton", None)]
    plan.steps = with_shared_sorts(steps, sorters, stored, plan.stores)
    unchanged = {key: at for key, at in estimates.items() if plan.steps.get(key) == steps[key]}
    plan.estimates = estimator.estimates(plan.steps, unchanged)


def _recall(plan: PipelinePlan, record: RunRecord, own_steps: Steps) -> None:
    outputs = {key: call for key, call in plan.steps.items() if call.is_output}
    files = [Location.of(path) for call in own_steps.values() for path in call.reads]
    files += [plan.stores or record.folder, *(call.destination for call in outputs.values())]
    if not (plan.contact or all(file.is_local for file in files)):
        return
    # From the file's own steps, so that adding an output changes nothing for the others.
    plan.identities = identities(own_steps)
    record.read()
    for key, call in outputs.items():
        plan.identities[key] = plan.identities[call.inputs[0] if call.is_added else key]
        if facts := record.finished(plan.targets(call)[0], plan.identities[key]):
            plan.finished[key] = facts


def _files_read(steps: Steps, estimates: Estimates, contact: bool) -> list[Location]:
    """Return the inputs of all steps, but for what one reads of another's output."""
    files: list[Location] = []
    for key, call in steps.items():
        job = estimates[key].job
        if call.is_final and job and not call.inputs:  # It has looked for its inputs itself.
            files += job.inputs
            continue
        writers = [steps[output] for output in call.after]
        for location in map(Location.of, call.reads):
            with suppress(SplatflowError):
                matches = location.matches() if contact or location.is_local else [location]
                files += [m for m in matches if not any(writes_to(m.url, call, w) for w in writers)]
    return files


def _check_output(plan: PipelinePlan, call: StepCall, read: list[Location], dry_run: bool) -> None:
    job, identity = plan.estimates[call.key].job, plan.identities.get(call.key, "")
    (last, *others), key = plan.targets(call), (*call.key, call.output_keys[0])

    def check(replaces: bool) -> None:
        if job:
            job.check(replaces, read)
        elif not call.step.writes_many:
            names, named = [at.name for at in others], "" if call.step.writes else None
            StagedOutput(last, replaces, names, named).check_early(Inputs(read))

    try:
        _check_folder(last.parent)
        is_ours = plan.record and plan.record.may_replace(last, identity)
        is_ours = is_ours and len(call.output_keys) == 1
        check(plan.overwrite or (bool(is_ours) and not call.step.writes_many))
    except SplatflowError as error:
        if not dry_run:
            return plan.pipeline.report(key, error)
        plan.in_the_way[call.key] = str(error)
        # A dry run allows for what is in the way now, but no flag lets an output touch an input.
        with reporting(plan.pipeline, call):
            Inputs([*read, *(job.inputs if job else ())]).refuse([last, *others])


def _check_folder(folder: Location) -> None:
    folder.check_bucket()
    if not folder.is_local:
        return
    while (found := folder.stat()) is None:
        folder = folder.parent
    if not found.is_folder:
        raise SplatflowError(f"{folder} is a file, so nothing can be written inside it.")
    if not os.access(folder.url, os.W_OK | os.X_OK):
        raise SplatflowError(f"There is no permission to write in {folder}.")
