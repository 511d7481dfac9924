"""A whole conversion, as `splatflow convert` does it: open, edit and write."""

import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from splatflow.core import progress
from splatflow.core.arguments import choice, switch
from splatflow.core.errors import (
    SplatflowError,
    collected_warnings,
)
from splatflow.core.records import given, load, options_of, output_for
from splatflow.core.resources import Resources
from splatflow.core.written import Written
from splatflow.engine.job import Job, finished
from splatflow.engine.workspace.delivery import Delivery
from splatflow.engine.workspace.inputs import Inputs
from splatflow.splats.catalog import EDITS, HEIGHT_OFFSET, INPUTS, OUTPUTS
from splatflow.splats.cloud import Cloud
from splatflow.splats.sources.open import expand, opened
from splatflow.splats.writers.write import cloud_job
from splatflow.storage.location import Location

_OPENING = ("crs", "to_crs", "trim_overlap")
_PLACING = {*_OPENING, "height_offset"}


@dataclass(frozen=True)
class Conversion:
    """What is done to an input, from opening it to writing it."""

    opening: Mapping[str, Any]
    edits: Sequence[Callable[[Cloud], Any]]
    writing: Mapping[str, Any]
    has_passes: bool
    """Whether an edit does work before the output is checked."""

    @classmethod
    def of(
        cls, output: Location, edits: Sequence[Mapping[str, Any]], **options: Any
    ) -> "Conversion":
        """Check all that can be checked with no input."""
        options = {name: value for name, value in options.items() if value is not None}
        for_opening = *_OPENING, *(option.name for option in options_of(INPUTS))
        opening = {name: options.pop(name) for name in for_opening if name in options}
        if "to_crs" in opening and "height_offset" in options:
            opening["height_offset"] = options.pop("height_offset")
            format, _ = output_for(OUTPUTS, output.name, output, {})
            options |= {"height_offset": 0.0} if HEIGHT_OFFSET in format.options else {}
        switch("trim_overlap", opening.get("trim_overlap", False))
        given({name: opening[name] for name in opening.keys() - _PLACING}, options_of(INPUTS))
        output_for(OUTPUTS, output.name, output, options)
        steps = [_edit(each) for each in edits]
        with collected_warnings():
            tried = [step(Cloud.made_up()) for step in steps]
        return cls(
            opening,
            steps,
            options,
            "trim_overlap" in opening or any(isinstance(at, Job) for at in tried),
        )

    def companions(self, output: Location) -> Sequence[str]:
        """Return the names that are written beside an output, whatever the cloud."""
        with collected_warnings(), progress.hushed(), suppress(SplatflowError):
            return cloud_job(Cloud.made_up(), output, **self.writing).companions
        return ()

    def run(self, paths: Any, output: Location, resources: Resources, overwrite: bool) -> Written:
        inputs, staging = Inputs(expand(paths)), resources
        inputs.refuse([output])
        source = opened(paths, **self.opening)
        if self.has_passes or isinstance(source, Job):
            Delivery(output, overwrite, self.companions(output)).check_early(inputs)
        # Steps that come before the write know of no output, and would use the system's folder.
        if not resources.scratch and output.is_local and os.access(output.parent.url, os.W_OK):
            staging = replace(resources, scratch=output.parent.url)
        cloud = finished(source, staging)
        for step in self.edits:
            cloud = finished(step(cloud), staging)
        return cloud_job(cloud, output, **self.writing).run(resources, overwrite)


def _edit(edit: Mapping[str, Any]) -> Callable[[Cloud], Any]:
    if not isinstance(edit, Mapping) or "step" not in edit:
        raise SplatflowError(
            f'An edit needs a "step", as in {{"step": "drop_invalid"}}, not {edit!r:.60}.'
        )
    steps = {step.name: step for step in EDITS}
    function = load(steps[choice("edit", edit["step"], steps)].function)
    arguments = {name: value for name, value in edit.items() if name != "step"}
    try:
        inspect.signature(function).bind(None, **arguments)
    except TypeError as error:
        raise SplatflowError(f"The edit {edit['step']} cannot be called: {error}.") from None
    return partial(function, **arguments)
