"""Check a pipeline against its inputs, outputs and resources, and work out what it will take."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from importlib import import_module
from types import ModuleType
from typing import Any

from splatflow.core.errors import SplatflowError
from splatflow.core.sizes import MB
from splatflow.engine.budget import Budget
from splatflow.engine.resources import Resources
from splatflow.engine.runner import Runner
from splatflow.engine.workspace import overwrite as commit
from splatflow.engine.workspace.claim import digest
from splatflow.engine.workspace.folders import scratch_root
from splatflow.engine.workspace.replace import is_half_done
from splatflow.pipeline.costs import Cost, Setting
from splatflow.pipeline.document import Document, Place
from splatflow.pipeline.paths import real_url
from splatflow.pipeline.record import Record, identities
from splatflow.pipeline.sharing import with_shared_sorts
from splatflow.pipeline.sketch import Scene, Sketch
from splatflow.pipeline.steps import PATHS_READ, Pipeline, Step, Steps, in_order
from splatflow.pipeline.vocabulary import FUNCTIONS, place_of
from splatflow.storage.location import Location, redact

ASSUMED_WORKERS, ASSUMED_WORKER_BYTES = 10, 4000 * MB


@dataclass
class Plan:
    document: Document
    resources: Resources
    steps: Steps
    """The file's own, and those that share a sort, in the order in which they run."""
    sketches: dict[Place, Sketch]
    setting: Setting
    record: Record
    stores: Location
    """The folder for shared sorts."""
    identities: dict[Place, str] = field(default_factory=dict)
    finished: dict[Place, Mapping[str, Any]] = field(default_factory=dict)
    """What a stopped run noted of each output that it had finished."""
    costs: dict[Place, Cost] = field(default_factory=dict)
    in_the_way: dict[Place, str] = field(default_factory=dict)
    """Why an output could not be written as things stand."""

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
) -> Plan:
    """Return the plan, or raise every mistake at once. Nothing is computed or written.

    A dry run allows for missing inputs and earlier outputs, and stays on this machine unless
    `connect` is set.
    """
    document, steps = pipeline.document, pipeline.steps
    contact = (connect or not dry_run) and not document.mistakes
    scene = Scene([], [], contact, inputs_must_exist=not dry_run)
    sketches = _sketch_all(document, steps, scene, {})
    _check_clashes(document, sketches)
    document.refuse_if_mistaken()

    if resources.scratch and not dry_run:
        _check_folder(scratch_root(resources))
    setting = _setting(resources, contact)
    record = Record([step for step in steps.values() if step.is_output])
    stores = record.folder
    if resources.scratch or not (stores.is_local or setting.on_cluster):
        stores = scratch_root(resources) / f"splatflow-{digest(redact(stores.url))}"
    shared = with_shared_sorts(steps, [p for p, found in sketches.items() if found.sorts], stores)
    sketches = _sketch_all(
        document, shared, scene, {p: s for p, s in sketches.items() if shared.get(p) == steps[p]}
    )
    plan = Plan(document, resources, shared, sketches, setting, record, stores)
    files = [Location.of(path) for step in steps.values() for path in step.reads]
    files += [stores, *(found.targets[0] for found in sketches.values() if found.targets)]
    if contact or all(file.is_local for file in files):
        _recall(plan, steps)
    for place, step in plan.remaining().items():
        with _reporting(document, step):
            if sketches[place].known and (cost := sketches[place].cost):
                plan.costs[place] = cost(setting)
        if step.is_output and not step.is_added and (contact or step.destination.is_local):
            _check_output(plan, step, overwrite, dry_run)
    document.refuse_if_mistaken()
    return plan


@contextmanager
def _reporting(document: Document, step: Step) -> Iterator[None]:
    try:
        yield
    except SplatflowError as error:
        options = {} if step.is_added else step.options
        place = place_of(error, step.place_in_file, options)
        if place == step.place:
            place += tuple(name for name in options if name in PATHS_READ)
        document.report(place, str(error))


def _sketch_all(
    document: Document, steps: Steps, scene: Scene, earlier: Mapping[Place, Sketch]
) -> dict[Place, Sketch]:
    sketches: dict[Place, Sketch] = {}
    for place, step in steps.items():
        if place in earlier and all(sketches[need] is earlier.get(need) for need in step.needs):
            sketches[place] = earlier[place]
            continue
        with _reporting(document, step):
            if not step.mistaken:
                inputs = [sketches[source] for source in step.inputs]
                writers = [(steps[output], sketches[output]) for output in step.after]
                sketches[place] = _sketcher(step).sketch(
                    step, replace(scene, inputs=inputs, writers=writers)
                )
        # The steps after a mistake are still checked, against a stand-in.
        if place not in sketches:
            sketches[place] = Sketch(known=False) if step.is_output else _sketcher(step).unknown()
    return sketches


def _sketcher(step: Step) -> ModuleType:
    """Imported late, so that a file pays only for the jobs that it uses."""
    takes, gives, _ = FUNCTIONS[step.function]
    job = {"cloud": "clouds", "terrain": "terrain", None: "audit"}[takes or gives]
    return import_module(f"splatflow.pipeline.sketch_{job}")


def _check_clashes(document: Document, sketches: Mapping[Place, Sketch]) -> None:
    """Report outputs that would replace each other, or lie one inside the other."""
    claimed = [
        (real_url(target).split("/"), document.line_of(place), place, target)
        for place, found in sketches.items()
        for target in found.targets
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


def _setting(resources: Resources, contact: bool) -> Setting:
    scratch = Location.of(resources.scratch) if resources.scratch else None
    if contact:
        with Runner(resources) as runner:
            cluster = runner.cluster
            is_spread = cluster is not None and not cluster.on_this_machine
            return Setting(runner.budget, cluster is not None, scratch, is_spread)
    if resources.scheduler is None:
        return Setting(Budget.local(resources), False, scratch)
    worker = int(resources.memory or ASSUMED_WORKER_BYTES), 1
    budget = Budget.cluster([worker] * (resources.workers or ASSUMED_WORKERS))
    return Setting(budget, True, scratch, is_spread=True)


def _recall(plan: Plan, own_steps: Steps) -> None:
    # From the file's own steps, so that adding an output changes nothing for the others.
    plan.identities = identities(own_steps)
    plan.record.read()
    for place, step in plan.steps.items():
        if step.is_output:
            identity = plan.identities[step.inputs[0] if step.is_added else place]
            plan.identities[place] = identity
            if facts := plan.record.finished(plan.sketches[place].targets[0], identity):
                plan.finished[place] = facts


def _check_output(plan: Plan, step: Step, overwrite: bool, dry_run: bool) -> None:
    sketch, identity = plan.sketches[step.place], plan.identities.get(step.place, "")
    targets = sketch.targets
    place = (*step.place, "destination")
    try:
        _check_folder(targets[0].parent)
        is_ours = plan.record.appeared_unrecorded(targets[0], identity)
        # A job that was stopped as it put its files in place knows best which of them are its own.
        if not is_half_done(targets[0].parent / f".{targets[0].name}.splatflow"):
            for name in commit.present(targets[0].parent, [target.name for target in targets]):
                commit.check_replaceable(
                    targets[0].parent / name, sketch.files_read, overwrite or is_ours
                )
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
