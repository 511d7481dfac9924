"""A whole conversion, as `splatflow convert` does it: open, edit and write."""

import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from splatflow.core.arguments import choice
from splatflow.core.errors import (
    SplatflowError,
    collected_warnings,
)
from splatflow.core.records import load, options_of, output_for
from splatflow.core.resources import Resources
from splatflow.core.written import Written
from splatflow.engine.job import Job, finished
from splatflow.splats.catalog import EDITS, INPUTS, OUTPUTS
from splatflow.splats.cloud import Cloud
from splatflow.splats.sources.open import opened
from splatflow.splats.writers.write import cloud_job
from splatflow.storage.location import Location

_OPENING = ("crs", "to_crs", "trim_overlap")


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
            options |= {"height_offset": 0.0} if output.name.lower() == "tileset.json" else {}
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

    def run(self, paths: Any, output: Location, resources: Resources, overwrite: bool) -> Written:
        staging = resources
        # Steps that come before the write know of no output, and would use the system's folder.
        if not resources.scratch and output.is_local and os.access(output.parent.url, os.W_OK):
            staging = replace(resources, scratch=output.parent.url)
        cloud = finished(opened(paths, **self.opening), staging)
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
