"""Read a pipeline file: each table `[FUNCTION.NAME]` is one call of a public function."""

import glob
import graphlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from splatflow.core.errors import suggest
from splatflow.core.records import Output, Step, load
from splatflow.core.resources import Resources
from splatflow.pipeline import vocabulary
from splatflow.pipeline.batch import Batch
from splatflow.pipeline.document import Document, Place, read_text
from splatflow.pipeline.paths import covers
from splatflow.pipeline.vocabulary import functions
from splatflow.splats.catalog import EACH, EACH_NAME, MERGE, OPEN
from splatflow.storage.location import Location

MOST_STEPS = 1000

PATHS_READ = ("paths", "path", "source")


@dataclass(frozen=True)
class Table:
    """One call of a step."""

    place: Place
    """Its function and its name."""
    options: Mapping[str, Any]
    """The arguments that are not other steps' results. Paths are resolved."""
    inputs: tuple[Place, ...] = ()
    """The steps whose results it takes."""
    after: tuple[Place, ...] = ()
    """The outputs whose files it reads."""
    mistaken: bool = False
    stands_for: Place = ()
    """For a step that is added to share a sort, the file's step whose cloud it handles."""

    @property
    def is_added(self) -> bool:
        return bool(self.stands_for)

    @property
    def place_in_file(self) -> Place:
        return self.stands_for or self.place

    @property
    def function(self) -> str:
        return self.place[0]

    @property
    def step(self) -> Step:
        return functions()[self.function]

    @property
    def title(self) -> str:
        return f"one sort of {self.place[1]}, to share" if self.is_added else ".".join(self.place)

    @property
    def needs(self) -> tuple[Place, ...]:
        return self.inputs + self.after

    @property
    def is_output(self) -> bool:
        return self.step.gives is None

    @property
    def reads(self) -> list[str]:
        paths: Any = next((self.options[name] for name in PATHS_READ if name in self.options), [])
        return [paths] if isinstance(paths, str) else list(paths)

    @property
    def targets(self) -> list[Location]:
        """Files that it is known by its options to write. The first appears last."""
        destination = Location.of(self.options["destination"])
        # A name that no file has stands for the many outputs, in the folder that holds them all.
        while self.step is EACH and EACH_NAME in destination.parent.url:
            destination = destination.parent
        return [destination / name for name in self.step.writes] or [destination]

    @property
    def destination(self) -> Location:
        return self.targets[0]

    @property
    def format(self) -> Output | None:
        formats = (each for each in self.step.formats if isinstance(each, Output))
        name = Location.of(self.options["destination"]).name
        return next((each for each in formats if each.fits(name)), None)

    def can_read(self, format: Output | None) -> bool:
        reader = OPEN.name if self.step is EACH else self.function
        return format is not None and reader in format.readers

    def call(self, inputs: list[Any]) -> Any:
        """Return its lazy result, or its job."""
        first = [inputs] if self.step is MERGE else inputs
        return load(self.step.function)(*first, **self.options)


Steps = dict[Place, Table]


@dataclass(frozen=True)
class Pipeline:
    document: Document
    """Holds the mistakes so far. Planning adds its own, and raises them all."""
    resources: Resources
    steps: Steps
    """In the order in which they run."""


def read_pipeline(file: Location) -> Pipeline:
    document = Document(file, read_text(file))
    resources = None
    if isinstance(table := document.tables.get("resources", {}), dict):
        resources = vocabulary.instance_from(Resources, table, document, ("resources",))
    else:
        document.report(("resources",), "must be one table, headed [resources].")

    tables = _step_tables(document)
    if len(tables) > MOST_STEPS:
        document.report((), f"{len(tables):,} steps are past the limit of {MOST_STEPS:,}.")
        document.refuse_if_mistaken()
    results = _named_results(document, tables)
    steps = {
        place: _read_step(document, place, table, results)
        for place, table in tables.items()
        if place[0] in functions()
    }
    steps = _without_cycles(document, _linked_by_files(steps))
    if not document.mistakes:
        _check_use(document, steps)
    return Pipeline(document, resources or Resources(), in_order(steps, steps))


def pipeline_of_batch(file: Location, batch: Batch) -> Pipeline:
    """Return the one step that a batch file comes to."""
    options = {"source": batch.source, "destination": batch.destination, "rules": batch.rules}
    step = Table(("lod_stats", "AssetStats"), options)
    return Pipeline(Document(file, ""), Resources(), {step.place: step})


def in_order(steps: Steps, wanted: Iterable[Place], done: Iterable[Place] = ()) -> Steps:
    """Return the steps that `wanted` need short of those `done`, each just before its first use."""
    seen, ordered = set(done), {}
    pending = [(place, False) for place in sorted(wanted, key=lambda p: not steps[p].is_output)]
    pending.reverse()
    while pending:
        place, is_ready = pending.pop()
        if is_ready:
            ordered[place] = steps[place]
        elif place not in seen:
            seen.add(place)
            pending += [(place, True), *((need, False) for need in reversed(steps[place].needs))]
    return ordered


def writes_to(path: str, reader: Table, output: Table) -> bool:
    """Whether `path`, which `reader` opens, names what `output` writes."""
    destination, format = output.destination, output.format
    if output.step is EACH:
        destination = Location.of(output.options["destination"])
        if reader.place == output.place:  # It tells its own outputs from its inputs itself.
            return False
        if covers(glob.escape(destination.url).replace(EACH_NAME, "*"), Location.of(path)):
            return True
    opens_folder = format and format.name[0] != "." and reader.can_read(format)
    return covers(path, destination) or bool(opens_folder and covers(path, destination.parent))


def _step_tables(document: Document) -> dict[Place, dict[str, Any]]:
    tables: dict[Place, dict[str, Any]] = {}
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


def _named_results(document: Document, places: Iterable[Place]) -> dict[str, Place]:
    results: dict[str, Place] = {}
    for place in places:
        function, name = place
        if function not in functions():
            results.setdefault(name, place)
        elif functions()[function].gives:
            if name in results and results[name][0] in functions():
                line = document.line_of(results[name])
                document.report(place, f"the step on line {line} has this name too. Rename one.")
            else:
                results[name] = place
    return results


def _read_step(
    document: Document, place: Place, table: dict[str, Any], results: Mapping[str, Place]
) -> Table:
    earlier = len(document.mistakes)
    parameters = vocabulary.parameters_of(functions()[place[0]])
    options = vocabulary.arguments_for(parameters, table, document, place)
    inputs: list[Place] = []
    names: list[str] = []
    if takes := functions()[place[0]].takes:
        option = next(iter(parameters))
        given = options.pop(option, [])
        names = [given] if isinstance(given, str) else given
        if table.get(option) == []:
            document.report((*place, option), f"is empty. Name the {takes}s to merge.")
        for name in names:
            found = results.get(name)
            if found is None or (found[0] in functions() and functions()[found[0]].gives != takes):
                others = {other: at for other, at in results.items() if at != place}
                document.report((*place, option), _not_a_result(document, name, takes, others))
            elif found[0] in functions():
                inputs.append(found)
    mistaken = len(document.mistakes) > earlier or len(inputs) < len(names)
    return Table(place, options, tuple(inputs), mistaken=mistaken)


def _not_a_result(document: Document, name: str, kind: str, results: Mapping[str, Place]) -> str:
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


def _linked_by_files(steps: Steps) -> Steps:
    outputs = [step for step in steps.values() if "destination" in step.options]
    return {
        place: replace(
            step,
            after=tuple(
                output.place
                for output in outputs
                if any(writes_to(path, step, output) for path in step.reads)
            ),
        )
        for place, step in steps.items()
    }


def _without_cycles(document: Document, steps: Steps) -> Steps:
    while True:
        try:
            graphlib.TopologicalSorter({p: step.needs for p, step in steps.items()}).prepare()
            return steps
        except graphlib.CycleError as error:
            cycle = [steps[place] for place in error.args[1]]
        output = next((step for step in cycle if step.is_output), None)
        chain = " -> ".join(step.title for step in cycle)
        if output:
            message = f"{output.destination} is also an input of this output ({chain:.300})."
            document.report((*output.place, "destination"), f"{message} Choose another name.")
        else:
            document.report(cycle[0].place, f"needs its own result: {chain:.300}.")
        for step in cycle:
            steps[step.place] = replace(step, inputs=(), after=(), mistaken=True)


def _check_use(document: Document, steps: Steps) -> None:
    if not any(step.is_output for step in steps.values()):
        outputs = ", ".join(f"[{name}.NAME]" for name, f in functions().items() if f.gives is None)
        document.report((), f"the file has no output. Add one of: {outputs}.")
        return
    used = {need for step in steps.values() for need in step.inputs}
    for place, step in steps.items():
        if not step.is_output and place not in used:
            document.report(place, f"no step uses it. Give {place[1]!r:.80} to one, or remove it.")
