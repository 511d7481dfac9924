"""The edit flags, from the table of edits."""

import argparse
import inspect
from collections.abc import Iterator, Sequence
from typing import Any

from splatflow.cli import options
from splatflow.core.records import Option, Step, load
from splatflow.splats.catalog.edits import ANY_OF_ITS_STEPS, EDITS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(
        "edits", "Edits apply in the order of this list, whatever their order on the command line."
    )
    options.add_options(group, _flags())


def edits_from(
    arguments: argparse.Namespace, shared: Sequence[Option] = ()
) -> list[dict[str, Any]]:
    """Return the edits that were asked for, in order, as `convert_each` takes them.

    A `shared` flag is also an output's, so it needs no edit.
    """
    given = [flag for flag in _flags() if getattr(arguments, flag.spelling) is not None]
    for flag in given:
        needed = flag.modifies
        if needed == ANY_OF_ITS_STEPS:
            others = (other for step in EDITS if flag in step.flags for other in step.flags)
            needed = [other.spelling for other in others if not other.modifies]
        if needed and flag not in shared and not any(other.spelling in needed for other in given):
            arguments.parser.error(f"{flag.spelling} needs {' or '.join(needed)}")
    edits = [{"step": step.name, **call} for step in EDITS for call in _calls(step, arguments)]
    edits = _with_start(edits)
    if getattr(arguments, "--control-points"):
        # They describe the input, which has another frame once it is placed.
        edits[0] |= {name: getattr(arguments, f"--{name}", None) for name in ("up", "cameras")}
        return edits
    if (up := getattr(arguments, "--up", None)) is None:
        return edits
    # `--up` is that of the cloud as it reaches `--straighten`, and without that of the result.
    asked = {flag.spelling for flag in given}
    is_turned = bool({"--matrix", "--align-to"} & asked)
    is_turned |= "--rotate" in asked and "--straighten" not in asked

    def takes_up(edit: dict[str, Any]) -> bool:
        if "refit" in edit:
            return "--straighten" not in asked
        return edit["step"] == "straighten" or ("polygon" in edit and not is_turned)

    return [{"up": up, **edit} if takes_up(edit) else edit for edit in edits]


def _with_start(edits: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Give an alignment its start. It takes over `--matrix`, so that it prints the whole move."""
    by_step = {edit["step"]: edit for edit in edits}
    if not (align := by_step.get("align_to")):
        return edits
    if "georeference" in by_step:
        align["from_here"] = True
    if start := by_step.get("apply_matrix"):
        align["matrix"] = start["matrix"]
    return [edit for edit in edits if edit is not start]


def _flags() -> list[Option]:
    return list(dict.fromkeys(flag for step in EDITS for flag in step.flags))


def _calls(step: Step, arguments: argparse.Namespace) -> Iterator[dict[str, Any]]:
    """Yield the arguments of each call of a step that its flags ask for."""
    values = {
        flag: value
        for flag in step.flags
        if (value := getattr(arguments, flag.spelling)) is not None
    }
    if all(flag.modifies for flag in values):
        return

    def given(flag: Option, value: Any) -> dict[str, Any]:
        if flag.expand:
            return flag.expand(value)
        # A switch that names no argument only asks for the step.
        is_taken = flag.parse or flag.name in inspect.signature(load(step.function)).parameters
        return {flag.name: value} if is_taken else {}

    shared = {
        k: v for flag in values if not flag.repeats for k, v in given(flag, values[flag]).items()
    }
    repeated = [given(flag, value) for flag in values if flag.repeats for value in values[flag]]
    yield from ({**shared, **each} for each in repeated or [{}])
