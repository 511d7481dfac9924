"""Read a pipeline file: each table `[FUNCTION.NAME]` is one call of a public function."""

import graphlib
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from splatflow.core.errors import suggest
from splatflow.core.resources import Resources
from splatflow.lod.rules import LOD_STATS
from splatflow.pipeline import vocabulary
from splatflow.pipeline.batch import BatchFile
from splatflow.pipeline.document import PipelineFile, read_text
from splatflow.pipeline.steps import Key, Pipeline, StepCall, Steps, in_order, linked_by_files
from splatflow.pipeline.vocabulary import functions
from splatflow.splats.catalog.steps import COMPARE
from splatflow.storage.location import Location

MOST_STEPS = 1000


def read_pipeline(file: Location) -> Pipeline:
    document = PipelineFile(file, read_text(file))
    if isinstance(table := document.tables.get("resources", {}), dict):
        document.resources = vocabulary.instance_from(Resources, table, document, ("resources",))
    else:
        document.report(("resources",), "must be one table, headed [resources].")

    tables = _step_tables(document)
    if len(tables) > MOST_STEPS:
        document.report((), f"{len(tables):,} steps are past the limit of {MOST_STEPS:,}.")
        document.refuse_if_mistaken()
    results = _named_results(document, tables)
    steps = {
        key: _read_step(document, key, table, results)
        for key, table in tables.items()
        if key[0] in functions()
    }
    steps = _without_cycles(document, linked_by_files(steps))
    if not document.mistakes:
        _check_use(document, steps)
        steps = {key: _naming_inputs(call, steps) for key, call in steps.items()}
    document.steps = in_order(steps, steps)
    return document


def pipeline_of_batch(file: Location, batch: BatchFile) -> Pipeline:
    """Return the one step that a batch file comes to."""
    options = {"source": batch.source, "destination": batch.destination, "rules": batch.rules}
    pipeline, key = PipelineFile(file, ""), (LOD_STATS.name, "AssetStats")
    pipeline.steps[key] = StepCall(LOD_STATS, key, options)
    return pipeline


def _step_tables(document: PipelineFile) -> dict[Key, dict[str, Any]]:
    tables: dict[Key, dict[str, Any]] = {}
    for function, named in document.tables.items():
        if function == "resources":
            continue
        is_table = isinstance(named, dict)
        steps = {k: v for k, v in named.items() if isinstance(v, dict)} if is_table else {}
        if function in Resources.__dataclass_fields__:
            document.report((function,), f"{function} belongs in the table [resources].")
        elif function not in functions():
            advice = suggest(function[:80].lower(), [*functions(), "resources"])
            document.report((function,), f"there is no function {function!r:.80}. {advice}")
        elif not steps or len(steps) < len(named):
            document.report((function,), f"a step needs a name: head it [{function}.NAME].")
            continue
        tables |= {(function, name): table for name, table in steps.items()}
    return dict(sorted(tables.items(), key=lambda item: document.line_of(item[0])))


def _named_results(document: PipelineFile, keys: Iterable[Key]) -> dict[str, Key]:
    results: dict[str, Key] = {}
    for key in keys:
        function, name = key
        if function not in functions():
            results.setdefault(name, key)
        elif functions()[function].gives:
            if name in results and results[name][0] in functions():
                line = document.line_of(results[name])
                document.report(key, f"the step on line {line} has this name too. Rename one.")
            else:
                results[name] = key
    return results


def _read_step(
    document: PipelineFile, key: Key, table: dict[str, Any], results: Mapping[str, Key]
) -> StepCall:
    earlier, step = len(document.mistakes), functions()[key[0]]
    parameters = vocabulary.parameters_of(step)
    options = vocabulary.arguments_for(parameters, table, document, key)
    inputs: list[Key] = []
    wanted = 0
    for option in list(parameters)[: step.arity or 1] if (takes := step.takes) else ():
        given = options.pop(option, [])
        if table.get(option) == []:
            document.report((*key, option), f"is empty. Name the {takes}s to merge.")
        for name in [given] if isinstance(given, str) else given:
            found, wanted = results.get(name), wanted + 1
            if found is None or (found[0] in functions() and functions()[found[0]].gives != takes):
                others = {other: at for other, at in results.items() if at != key}
                document.report((*key, option), _not_a_result(document, name, str(takes), others))
            elif found[0] in functions():
                inputs.append(found)
    mistaken = len(document.mistakes) > earlier or len(inputs) < wanted
    return StepCall(step, key, options, tuple(inputs), mistaken=mistaken)


def _naming_inputs(call: StepCall, steps: Steps) -> StepCall:
    """Tell a comparison what its clouds are: a file as it stands, or else a step's result."""
    if call.step is not COMPARE:
        return call
    sources = [steps[key] for key in call.inputs]
    names = [at.reads[0] if len(at.reads) == len(at.options) == 1 else None for at in sources]
    labels = [f"[{at.title}]" for at in sources]
    return replace(call, options={**call.options, "names": names, "labels": labels})


def _not_a_result(document: PipelineFile, name: str, kind: str, results: Mapping[str, Key]) -> str:
    if name in results:
        return f"{name!r:.80} is a {functions()[results[name][0]].gives}, and this takes a {kind}."
    writers = document.tables.get(f"write_{kind}")
    opening = f"an [open_{kind}.NAME] step, and give that name here."
    if "." in name or "/" in name:
        return f"takes the name of a step, not a path. Open the file in {opening}"
    names = [
        n
        for n, at in results.items()
        if at[0] not in functions() or functions()[at[0]].gives == kind
    ]
    if isinstance(writers, dict) and name in writers:
        return f"{name!r:.80} is an output. Open its destination in {opening}"
    advice = suggest(name[:80], names) if names else f"Add {opening}"
    return f"no step is named {name!r:.80}. {advice}"


def _without_cycles(document: PipelineFile, steps: Steps) -> Steps:
    while True:
        try:
            graphlib.TopologicalSorter({p: step.needs for p, step in steps.items()}).prepare()
            return steps
        except graphlib.CycleError as error:
            cycle = [steps[key] for key in error.args[1]]
        output = next((step for step in cycle if step.is_output), None)
        chain = " -> ".join(step.title for step in cycle)
        if output:
            message = f"{output.destination} is also an input of this output ({chain:.300})."
            document.report(
                (*output.key, output.step.destination), f"{message} Choose another name."
            )
        else:
            document.report(cycle[0].key, f"needs its own result: {chain:.300}.")
        for step in cycle:
            steps[step.key] = replace(step, inputs=(), after=(), mistaken=True)


def _check_use(document: PipelineFile, steps: Steps) -> None:
    if not any(step.is_final for step in steps.values()):
        outputs = ", ".join(f"[{name}.NAME]" for name, f in functions().items() if f.gives is None)
        document.report((), f"the file has no output. Add one of: {outputs}.")
        return
    used = {need for step in steps.values() for need in step.inputs}
    for key, step in steps.items():
        if not step.is_final and key not in used:
            document.report(key, f"no step uses it. Give {key[1]!r:.80} to one, or remove it.")
