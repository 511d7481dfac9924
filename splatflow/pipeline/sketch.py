"""What is known of a step before it runs.

Lazy functions are simply called, so they check their own arguments. Where a result does not exist
yet, or cannot be had without work, a stand-in of the same shape takes its place.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from splatflow.core.errors import SplatflowError
from splatflow.pipeline.costs import Cost, Reading, Setting
from splatflow.pipeline.steps import Step
from splatflow.storage.location import Location, MissingError


@dataclass(frozen=True)
class Sketch:
    value: Any = None
    """The lazy result, or for an output what it writes. It is never computed."""
    known: bool = True
    """False if the value's size is made up, and serves only to check options."""
    exact: bool = True
    """False if a filter may leave fewer splats."""
    size: str = ""
    """Its rows or samples, in words."""
    reading: Reading = field(default_factory=Reading)
    sorts: bool = False
    targets: Sequence[Location] = ()
    """What an output puts in place. The first appears last."""
    files_read: Sequence[Location] = ()
    """What an output must not replace or lie inside."""
    cost: Callable[[Setting], Cost] | None = None
    """None for a step that is computed inside a later one's tasks."""
    note: str = ""


@dataclass(frozen=True)
class Scene:
    """What a step's sketch may draw on."""

    inputs: list[Sketch]
    writers: list[tuple[Step, Sketch]]
    """The outputs whose files the step reads."""
    contact: bool
    """Whether remote storage may be asked."""
    inputs_must_exist: bool

    def why_unreadable(self, paths: Sequence[str]) -> str:
        """Return why the plan must do without these paths, or nothing if they can be opened."""
        locations = [Location.of(path) for path in paths]
        for location in locations:
            if not location.is_local and not self.contact:
                return f"{location} is remote, and was not contacted"
        for location in locations if not self.inputs_must_exist else ():
            try:
                # A web server has no answer for the name of a folder.
                if not location.is_http:
                    location.matches()[0].existing()
            except MissingError:
                return f"{location} does not exist yet"
        return ""

    def check_writers(self, fits: Callable[[Step], bool], wanted: str) -> None:
        for step, _ in self.writers:
            if not fits(step):
                raise SplatflowError(
                    f"{step.destination} is written by [{step.title}], and is not {wanted}."
                )
