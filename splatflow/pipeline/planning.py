"""Check a pipeline against its inputs, outputs and resources, and work out what it will take."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from splatflow.core.errors import SplatflowError
from splatflow.core.resources import Resources
from splatflow.core.sizes import MB
from splatflow.core.tokens import digest
from splatflow.engine.budget import Budget
from splatflow.engine.plan import Plan, Setting
from splatflow.engine.workspace.delivery import Delivery
from splatflow.engine.workspace.inputs import Inputs
from splatflow.engine.workspace.upkeep import REQUESTS_PER_CLAIM, requests_to_check
from splatflow.engine.workspace.workspace import Workspace, scratch_for
from splatflow.pipeline.document import Document, Place
from splatflow.pipeline.outlook import Lookout, Outlook
from splatflow.pipeline.paths import real_url
from splatflow.pipeline.record import Record, identities
from splatflow.pipeline.sharing import with_shared_sorts
from splatflow.pipeline.steps import PATHS_READ, Pipeline, Steps, Table, in_order, writes_to
from splatflow.pipeline.vocabulary import AUDIT, place_of
from splatflow.splats.catalog import EACH
from splatflow.splats.each import Batch
from splatflow.storage.address import redact
from splatflow.storage.location import Location

ASSUMED_WORKERS, ASSUMED_WORKER_BYTES = 10, 4000 * MB
_REQUESTS_PER_INPUT, _REQUESTS_PER_OUTPUT = 5, 11


@dataclass
class PipelinePlan:
    document: Document
    resources: Resources
    steps: Steps
    """The file's own, and those that share a sort, in the order in which they run."""
    outlooks: dict[Place, Outlook]
    setting: Setting
    record: Record
    stores: Location
    """The folder for shared sorts."""
    identities: dict[Place, str] = field(default_factory=dict)
    finished: dict[Place, Mapping[str, Any]] = field(default_factory=dict)
    """What a stopped run noted of each output that it had finished."""
    plans: dict[Place, Plan[Any]] = field(default_factory=dict)
    """Of each remaining step that has work to do, and whose inputs are known."""
    in_the_way: dict[Place, str] = field(default_factory=dict)
    """Why an output could not be written as things stand."""
    files_read: list[Location] = field(default_factory=list)
    """The inputs of all steps, which no output may touch."""

    @property
    def requests(self) -> int:
        """What the run asks of remote storage beyond its steps' plans: to check, and to record."""
        reads = [Location.of(path) for step in self.steps.values() for path in step.reads]
        outputs = [self.targets(step) for step in self.remaining().values() if step.is_output]
        return (
            REQUESTS_PER_CLAIM * (not self.record.folder.is_local)
            + _REQUESTS_PER_INPUT * sum(not at.is_local for at in reads)
            + sum(
                _REQUESTS_PER_OUTPUT + requests_to_check(len(at))
                for at in outputs
                if at and not at[0].is_local
            )
        )

    def targets(self, step: Table) -> list[Location]:
        return _targets(step, self.outlooks[step.place])

    def remaining(self) -> Steps:
        outputs = [p for p, step in self.steps.items() if step.is_output and not step.is_added]
        return in_order(self.steps, outputs, self.finished)


def plan_pipeline(
    pipeline: Pipeline,
    resources: Resources,
    *,
    overwrite: bool = False,
    dry_run: bool = False,
    connect: bool = False,
) -> PipelinePlan:
    """Return the plan, or raise every mistake at once. Nothing is computed or written.

    A dry run allows for missing inputs and earlier outputs, and stays on this machine unless
    `connect` is set.
    """
    document, steps = pipeline.document, pipeline.steps
    contact = (connect or not dry_run) and not document.mistakes
    scratch = scratch_for(resources, None, False)
    lookout = Lookout(contact, dry_run, scratch)
    outlooks = own_outlooks = _look_ahead(document, steps, lookout, {})
    _check_clashes(document, steps, outlooks)
    document.refuse_if_mistaken()
    if resources.scratch and not dry_run:
        _check_folder(scratch)
    setting = _setting(resources, scratch, contact)
    record = Record([step for step in steps.values() if step.is_output])
    stores = record.folder
    if resources.scratch or scratch_for(resources, stores, setting.on_cluster) != stores.parent:
        stores = scratch / f"splatflow-{digest(redact(stores.url))}"
    sorters = [place for place, ahead in outlooks.items() if ahead.job and ahead.job.sorts]
    stored = [place for place in sorters if getattr(outlooks[place].value, "morton", None)]
    shared = with_shared_sorts(steps, sorters, stored, stores)
    unchanged = {
        place: ahead for place, ahead in outlooks.items() if shared.get(place) == steps[place]
    }
    outlooks = _look_ahead(document, shared, lookout, unchanged)
    plan = PipelinePlan(document, resources, shared, outlooks, setting, record, stores)
    files = [Location.of(path) for step in steps.values() for path in step.reads]
    files += [stores, *(step.destination for step in shared.values() if step.is_output)]
    if contact or all(file.is_local for file in files):
        _recall(plan, steps)
    plan.files_read = _files_read(steps, own_outlooks, contact)
    for place, step in plan.remaining().items():
        # To plan an audit is to read its hierarchy, which a run is about to do anyway.
        is_due = dry_run or step.step is not AUDIT
        with _reporting(document, step):
            if (job := outlooks[place].job) and outlooks[place].known and is_due:
                plan.plans[place] = job.planned(setting)
                plan.plans[place].check(setting.budget)
        if step.is_output and not step.is_added and (contact or step.destination.is_local):
            _check_output(plan, step, overwrite, dry_run)
    document.refuse_if_mistaken()
    return plan


def _targets(step: Table, ahead: Outlook) -> list[Location]:
    """Return what an output puts in place. The first appears last."""
    if ahead.job and (last := ahead.job.destination):
        names = dict.fromkeys([last.name, ahead.job.named or last.name, *ahead.job.companions])
        return [last, *(last.parent / name for name in list(names)[1:])]
    is_known = step.step.writes or step.step is EACH
    return step.targets if is_known and not step.mistaken else []


@contextmanager
def _reporting(document: Document, step: Table) -> Iterator[None]:
    try:
        yield
    except SplatflowError as error:
        options = {} if step.is_added else step.options
        place = place_of(error, step.place_in_file, options)
        if place == step.place:
            place += tuple(name for name in options if name in PATHS_READ)
        document.report(place, str(error))


def _look_ahead(
    document: Document, steps: Steps, lookout: Lookout, earlier: Mapping[Place, Outlook]
) -> dict[Place, Outlook]:
    found: dict[Place, Outlook] = {}
    for place, step in steps.items():
        if place in earlier and all(found[need] is earlier.get(need) for need in step.needs):
            found[place] = earlier[place]
            continue
        with _reporting(document, step):
            if not step.mistaken:
                writers = [(steps[output], found[output]) for output in step.after]
                found[place] = lookout.outlook(step, [found[at] for at in step.inputs], writers)
        # The steps after a mistake are still checked, against a stand-in.
        if place not in found:
            found[place] = Outlook.unknown(step.step.gives)
    return found


def _check_clashes(document: Document, steps: Steps, outlooks: Mapping[Place, Outlook]) -> None:
    """Report outputs that would replace each other, or lie one inside the other."""
    claimed = [
        (real_url(target).split("/"), document.line_of(place), place, target)
        for place, ahead in outlooks.items()
        for target in (
            ahead.job.targets(False)
            if isinstance(ahead.job, Batch)
            else _targets(steps[place], ahead)
        )
    ]
    outer: tuple[list[str], Place] | None = None
    for parts, _, place, target in sorted(claimed, key=lambda claim: claim[:2]):
        if target.is_http:
            document.report((*place, "destination"), "HTTP is for inputs only.")
        elif outer and parts[: len(outer[0])] == outer[0]:
            relation = "is also written by" if parts == outer[0] else "lies inside an output of"
            other = f"[{'.'.join(outer[1])}], on line {document.line_of(outer[1])}"
            document.report(
                (*place, "destination"), f"{target} {relation} {other}. Choose another name."
            )
        else:
            outer = parts, place


def _setting(resources: Resources, scratch: Location, contact: bool) -> Setting:
    if contact:
        with Workspace(resources) as workspace:
            return workspace.setting
    if resources.scheduler is None:
        return Setting(resources, Budget.local(resources), scratch)
    worker = int(resources.memory or ASSUMED_WORKER_BYTES), 1
    budget = Budget.cluster([worker] * (resources.workers or ASSUMED_WORKERS))
    return Setting(resources, budget, scratch, on_cluster=True, on_one_machine=False)


def _recall(plan: PipelinePlan, own_steps: Steps) -> None:
    # From the file's own steps, so that adding an output changes nothing for the others.
    plan.identities = identities(own_steps)
    plan.record.read()
    for place, step in plan.steps.items():
        if step.is_output:
            identity = plan.identities[step.inputs[0] if step.is_added else place]
            plan.identities[place] = identity
            if facts := plan.record.finished(plan.targets(step)[0], identity):
                plan.finished[place] = facts


def _files_read(steps: Steps, outlooks: Mapping[Place, Outlook], contact: bool) -> list[Location]:
    """Return the inputs of all steps, but for what one reads of another's output."""
    files: list[Location] = []
    for place, step in steps.items():
        job = outlooks[place].job
        if step.is_output and job and not step.inputs:  # It has looked for its inputs itself.
            files += job.inputs
            continue
        writers = [steps[output] for output in step.after]
        for location in map(Location.of, step.reads):
            with suppress(SplatflowError):
                files += [
                    match
                    for match in (
                        location.matches() if contact or location.is_local else [location]
                    )
                    if not any(writes_to(match.url, step, writer) for writer in writers)
                ]
    return files


def _check_output(plan: PipelinePlan, step: Table, overwrite: bool, dry_run: bool) -> None:
    read = plan.files_read
    job, identity = plan.outlooks[step.place].job, plan.identities.get(step.place, "")
    (last, *others), place = plan.targets(step), (*step.place, "destination")
    try:
        _check_folder(last.parent)
        replaces = overwrite or plan.record.appeared_unrecorded(last, identity)
        if isinstance(job, Batch):
            job.check(overwrite, read)
        elif job:
            job.delivery(replaces).check_early(Inputs([*read, *job.inputs]))
        elif step.step is not EACH:
            named = "" if step.step.writes else None
            Delivery(last, replaces, [at.name for at in others], named).check_early(Inputs(read))
    except SplatflowError as error:
        if dry_run:
            plan.in_the_way[step.place] = str(error)
        else:
            plan.document.report(place, str(error))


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
