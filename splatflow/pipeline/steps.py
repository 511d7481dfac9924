"""The list of steps that a command or a pipeline file is turned into."""

import glob
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from splatflow.core.errors import SplatflowError
from splatflow.core.records import Output, Step, load, output_for, takes_resources
from splatflow.core.resources import Resources
from splatflow.pipeline.paths import covers
from splatflow.splats.catalog.steps import EACH_NAME
from splatflow.storage.location import Location

Key = tuple[str, ...]
"""A step's function and its name. In a file, further parts lead to one of its values."""


@dataclass(frozen=True)
class StepCall:
    step: Step
    key: Key
    options: Mapping[str, Any]
    """The arguments that are not other steps' results. Paths are resolved."""
    inputs: tuple[Key, ...] = ()
    """The steps whose results it takes."""
    after: tuple[Key, ...] = ()
    """The outputs whose files it reads."""
    mistaken: bool = False
    stands_for: Key = ()
    """For a step that is added to share a sort, the file's step whose cloud it handles."""

    @property
    def is_added(self) -> bool:
        return bool(self.stands_for)

    @property
    def key_in_file(self) -> Key:
        return self.stands_for or self.key

    @property
    def title(self) -> str:
        return f"one sort of {self.key[1]}, to share" if self.is_added else ".".join(self.key)

    @property
    def needs(self) -> tuple[Key, ...]:
        return self.inputs + self.after

    @property
    def is_final(self) -> bool:
        """Whether it is run for its own sake: for its files or its figures."""
        return self.step.gives is None

    @property
    def is_output(self) -> bool:
        return bool(self.output_keys)

    @property
    def output_keys(self) -> list[str]:
        return [at for at in (self.step.destination, self.step.also_writes) if at in self.options]

    @property
    def is_gate(self) -> bool:
        return self.step.gate in self.options

    @property
    def reads(self) -> list[Any]:
        paths = self.options.get(self.step.reads, [])
        return list(paths) if isinstance(paths, list | tuple) else [paths]

    @property
    def given_destination(self) -> Location:
        return Location.of(self.options[self.output_keys[0]])

    @property
    def targets(self) -> list[Location]:
        """Files that it is known by its options to write. The first appears last."""
        destination = self.given_destination
        # A name that no file has stands for the many outputs, in the folder that holds them all.
        while self.step.writes_many and EACH_NAME in destination.parent.url:
            destination = destination.parent
        others = [Location.of(self.options[key]) for key in self.output_keys[1:]]
        return [destination / name for name in self.step.writes] or [destination, *others]

    @property
    def destination(self) -> Location:
        return self.targets[0]

    @property
    def format(self) -> Output | None:
        fitting = (at for at in self._outputs if at.fits(self.given_destination.name))
        return max(fitting, key=lambda at: len(at.name), default=None)

    @property
    def counts(self) -> str:
        """What the `count` of its result counts."""
        return self.format.counts if self.format else "pixels"

    @property
    def _outputs(self) -> list[Output]:
        return [format for format in self.step.formats if isinstance(format, Output)]

    def can_read(self, format: Output | None) -> bool:
        return format is not None and (self.step.reads_as or self.step.name) in format.readers

    def call(self, inputs: list[Any], resources: Resources) -> Any:
        """Return its lazy result, or its job."""
        if self._outputs:  # A step may write fewer formats than its function does.
            output_for(self._outputs, self.given_destination.name, self.given_destination, {})
        function = load(self.step.function)
        given = {"resources": resources} if takes_resources(function) else {}
        return function(*([inputs] if self.step.arity is None else inputs), **self.options, **given)


Steps = dict[Key, StepCall]


class Pipeline:
    """Steps, in the order in which they run, and where their mistakes are reported.

    A command has no lines to list, so its first mistake is raised at once. A file collects them.
    """

    name, is_file = "The command", False
    resources: Resources | None = None

    def __init__(self) -> None:
        self.steps: Steps = {}
        self.mistakes: list[tuple[int, str]] = []

    def line_of(self, key: Key) -> int:
        return 0

    def report(self, key: Key, problem: str | SplatflowError) -> None:
        raise SplatflowError(problem) if isinstance(problem, str) else problem

    def refuse_if_mistaken(self) -> None:
        """Raise all the mistakes that were collected."""


def in_order(steps: Steps, wanted: Iterable[Key], done: Iterable[Key] = ()) -> Steps:
    """Return the steps that `wanted` need short of those `done`, each just before its first use.

    Gates come first, so that one which fails stops all that it does not need itself.
    """
    seen, ordered = set(done), {}
    firsts = sorted(wanted, key=lambda key: (not steps[key].is_gate, not steps[key].is_final))
    pending = [(key, False) for key in reversed(firsts)]
    while pending:
        key, is_ready = pending.pop()
        if is_ready:
            ordered[key] = steps[key]
        elif key not in seen:
            seen.add(key)
            pending += [(key, True), *((need, False) for need in reversed(steps[key].needs))]
    return ordered


def linked_by_files(steps: Steps) -> Steps:
    """Have each step wait for the outputs whose files it opens."""
    outputs = [call for call in steps.values() if call.is_output]

    def writers(call: StepCall) -> tuple[Key, ...]:
        return tuple(at.key for at in outputs if any(writes_to(p, call, at) for p in call.reads))

    return {key: replace(call, after=writers(call)) for key, call in steps.items()}


def writes_to(path: str, reader: StepCall, output: StepCall) -> bool:
    """Whether `path`, which `reader` opens, names what `output` writes."""
    destination, format = output.destination, output.format
    if output.step.writes_many:
        destination = output.given_destination
        if reader.key == output.key:  # It tells its own outputs from its inputs itself.
            return False
        if covers(glob.escape(destination.url).replace(EACH_NAME, "*"), Location.of(path)):
            return True
    opens_folder = format and format.name[0] != "." and reader.can_read(format)
    return covers(path, destination) or bool(opens_folder and covers(path, destination.parent))
