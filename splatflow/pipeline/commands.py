"""Build the steps that a command's flags ask for."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

from splatflow.core.arguments import choice
from splatflow.core.errors import SplatflowError
from splatflow.core.records import Step, load, options_of, output_for
from splatflow.pipeline.steps import Key, Pipeline, StepCall
from splatflow.splats.catalog.edits import EDITS, GEOREFERENCE, REPROJECT
from splatflow.splats.catalog.inputs import INPUTS, PLACING
from splatflow.splats.catalog.outputs import HEIGHT_OFFSET, OUTPUTS
from splatflow.splats.catalog.steps import OPEN, WRITE
from splatflow.storage.location import Location

Edits = Sequence[Mapping[str, Any]]
"""Each has an edit's name under "step", and that edit's arguments."""


class Command(Pipeline):
    """A pipeline that is built a step at a time."""

    def add(self, step: Step, /, *inputs: Key, after: Sequence[Key] = (), **options: Any) -> Key:
        """Append a call, without the options that are None, and return its key."""
        earlier = sum(call.step is step for call in self.steps.values())
        key = (step.name, str(earlier + 1)) if earlier else (step.name,)
        given = {name: value for name, value in options.items() if value is not None}
        self.steps[key] = StepCall(step, key, given, inputs, tuple(after))
        return key

    def open(self, paths: Any, edits: Edits = (), **opening: Any) -> Key:
        """Append the opening and the editing of a cloud."""
        moving: dict[str, Any] = {name: opening.get(name) for name in ("to_crs", "height_offset")}
        edits, opening = _placed_first(edits, opening)
        cloud, by_name = self.add(OPEN, paths=paths, **opening), {at.name: at for at in EDITS}
        for edit in edits:
            if not isinstance(edit, Mapping) or "step" not in edit:
                raise SplatflowError(
                    f'An edit needs a "step", as in {{"step": "drop_invalid"}}, not {edit!r:.60}.'
                )
            step = by_name[choice("edit", edit["step"], by_name)]
            arguments = {name: value for name, value in edit.items() if name != "step"}
            signature = inspect.signature(load(step.function))
            try:
                signature.bind(None, **arguments)
            except TypeError as error:
                raise SplatflowError(f"The edit {step.name} cannot be called: {error}.") from None
            # Any further cloud that an edit takes is given by its path. The result may take its
            # frame, so it goes to the same CRS.
            others = list(signature.parameters)[1 : step.arity]
            opened = [self.add(OPEN, paths=arguments.pop(name), **moving) for name in others]
            cloud = self.add(step, cloud, *opened, **arguments)
        return cloud

    def convert(self, paths: Any, output: Location, edits: Edits, **options: Any) -> "Command":
        """Append a whole conversion. `options` are those of opening and of writing."""
        options = {name: value for name, value in options.items() if value is not None}
        for_opening = (option.name for option in (*PLACING, *options_of(INPUTS)))
        opening = {name: options.pop(name) for name in for_opening if name in options}
        if "to_crs" in opening and "height_offset" in options:
            opening["height_offset"] = options.pop("height_offset")
            format, _ = output_for(OUTPUTS, output.name, output, {})
            options |= {"height_offset": 0.0} if HEIGHT_OFFSET in format.options else {}
        output_for(OUTPUTS, output.name, output, options)
        self.add(WRITE, self.open(paths, edits, **opening), destination=output, **options)
        return self


def _placed_first(edits: Edits, opening: dict[str, Any]) -> tuple[Edits, dict[str, Any]]:
    """Beside control points, `crs` is that of the points, and `to_crs` follows their fit."""
    first = next(iter(edits), None)
    if not isinstance(first, Mapping) or first.get("step") != GEOREFERENCE.name:
        return edits, opening
    placing = [{"crs": opening.pop("crs", None), **first}]
    if target := opening.pop("to_crs", None):
        offset = opening.pop("height_offset", None)
        placing.append({"step": REPROJECT.name, "crs": target, "height_offset": offset})
    return [*placing, *edits[1:]], opening
