"""Check a pipeline file's tables against the signatures of the functions that they call."""

import dataclasses
import inspect
import json
import os
import types
import typing
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from typing import Any, Literal, Union

from pydantic import TypeAdapter, ValidationError

from splatflow.core.errors import SplatflowError, suggest
from splatflow.core.records import Step, load, signature_with
from splatflow.lod.rules import LOD_STATS, REPAIR_TILESET
from splatflow.pipeline.document import PipelineFile
from splatflow.pipeline.estimates import key_of
from splatflow.pipeline.paths import resolve
from splatflow.pipeline.steps import Key
from splatflow.splats.catalog.edits import EDITS
from splatflow.splats.catalog.steps import EACH, STEPS
from splatflow.storage.address import PathLike, redact
from splatflow.terrain import catalog as terrain

MOST_COORDINATES = 2**21
# The command's flags set these, for every step at once.
NOT_IN_FILES = {
    "resources": "Put memory, workers, scheduler and scratch in the [resources] table.",
    "overwrite": "Pass --overwrite to `splatflow run` instead.",
    "names": "The steps' own names serve.",
    "labels": "The steps' own names serve.",
}


@dataclass(frozen=True, kw_only=True)
class Linspace:
    """Stands for `numpy.linspace`, where a function takes an array."""

    start: float
    stop: float
    num: int

    def __post_init__(self) -> None:
        if not 1 <= self.num <= MOST_COORDINATES:
            raise SplatflowError(f"num must be from 1 to {MOST_COORDINATES:,}, not {self.num}.")

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return import_module("numpy").linspace(self.start, self.stop, self.num, dtype=dtype)


def functions() -> dict[str, Step]:
    steps = *EDITS, *STEPS, *terrain.STEPS, LOD_STATS, REPAIR_TILESET
    return {step.name: step for step in steps}


def parameters_of(step: Step) -> dict[str, inspect.Parameter]:
    """Return a step's keys, with the types that a file may hold. Other steps go by their names."""
    parameters = dict(signature_with(load(step.function), step.formats).parameters)
    for number, (name, parameter) in enumerate(parameters.items()):
        hint = parameter.annotation
        if step.takes and number < (step.arity or 1):
            hint = str if step.arity else list[str]
        elif isinstance(hint, str):  # It names a class of xarray's, so a file can give only text.
            hint = str
        elif step.name == "noise" and name in "xyz":
            hint = float | list[float] | Linspace
        parameters[name] = parameter.replace(annotation=hint)
    return parameters


def arguments_for(
    parameters: Mapping[str, inspect.Parameter],
    table: dict[str, Any],
    document: PipelineFile,
    key: Key,
) -> dict[str, Any]:
    """Return those of a table's values that fit the parameters, and report the rest."""
    known = [name for name in parameters if name not in NOT_IN_FILES]
    hints = {name: parameter.annotation for name, parameter in parameters.items()}
    arguments, misspelt = {}, ""
    for name, value in table.items():
        if name not in known:
            advice = NOT_IN_FILES.get(name) or suggest(name[:80].lower(), known)
            document.report((*key, name), f"no such option. {advice}")
            misspelt += advice if advice.startswith("Did you mean") else ""
        elif (converted := _convert(value, hints[name], document, (*key, name))) is not None:
            arguments[name] = converted
    for name in known:
        required = parameters[name].default is inspect.Parameter.empty
        if required and name not in table and repr(name) not in misspelt:
            document.report(key, f"{name} is missing. Give {_in_words(hints[name])}.")
    return arguments


def instance_from(kind: type, table: dict[str, Any], document: PipelineFile, key: Key) -> Any:
    """Return the dataclass that a table describes, or None once its mistakes are reported."""
    earlier = len(document.mistakes)
    arguments = arguments_for(inspect.signature(kind).parameters, table, document, key)
    try:
        return kind(**arguments) if len(document.mistakes) == earlier else None
    except SplatflowError as error:
        document.report(key_of(error, key, table), str(error))
        return None


def _convert(value: Any, hint: Any, document: PipelineFile, key: Key) -> Any:
    """Return a TOML value as the function takes it, or None once its mistake is reported."""
    if key[0] == EACH.name and key[2:] == ("edits",):
        return _edits(value, document, key)
    choices = _choices(hint)
    tables = [choice for choice in choices if dataclasses.is_dataclass(choice)]
    if isinstance(value, dict) and tables:
        return instance_from(typing.cast(type, tables[0]), value, document, key)
    for choice in (choice for choice in choices if choice not in tables):
        try:
            # As JSON, where strictness lets a list be a tuple. A date fails to become JSON.
            converted = _adapter(choice).validate_json(json.dumps(value), strict=True)
        except (ValidationError, TypeError):
            continue
        try:
            return _resolved(converted, document, key) if _is_path(hint) else converted
        except SplatflowError as error:
            document.report(key, str(error))
            return None
    words = [
        word for c in choices if typing.get_origin(c) is Literal for word in typing.get_args(c)
    ]
    if words and isinstance(value, str):
        document.report(key, f"there is no {_shown(value)}. {suggest(value[:80], words)}")
    else:
        document.report(key, f"must be {_in_words(hint)}, not {_shown(value)}.")
    return None


def _edits(value: Any, document: PipelineFile, key: Key) -> list[dict[str, Any]] | None:
    """Check each edit of a list as if it had a table of its own."""
    if not (isinstance(value, list) and all(isinstance(each, dict) for each in value)):
        document.report(key, 'must be a list like [{ step = "drop_invalid" }, ...].')
        return None
    steps, edits = {step.name: step for step in EDITS}, []
    for table in map(dict, value):
        if (name := str(table.pop("step", ""))) in steps:
            _, *keys = parameters_of(steps[name]).items()
            for at in range((steps[name].arity or 1) - 1):  # A further cloud goes by its path.
                keys[at] = keys[at][0], keys[at][1].replace(annotation=PathLike)
            edits.append({"step": name, **arguments_for(dict(keys), table, document, key)})
        else:
            document.report(key, f"has no step {name!r:.80}. {suggest(name[:80], steps)}")
    return edits


def _resolved(value: Any, document: PipelineFile, key: Key) -> Any:
    """Resolve a path or a list of them. Numbers that are given in place of a file stay."""
    if isinstance(value, str):
        return resolve(document.file, value, pattern=key[-1] in ("path", "paths"))
    if isinstance(value, list) and all(isinstance(each, str) for each in value):
        return [_resolved(each, document, key) for each in value]
    return value


@cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


def _members(hint: Any) -> tuple[Any, ...]:
    return typing.get_args(hint) if typing.get_origin(hint) in (Union, types.UnionType) else (hint,)


def _is_path(hint: Any) -> bool:
    return any(typing.get_origin(member) is os.PathLike for member in _members(hint))


def _choices(hint: Any) -> list[Any]:
    """Return the members of a union that TOML can express."""
    choices = []
    for member in _members(hint):
        origin = typing.get_origin(member)
        if origin in (tuple, Literal) or member in (bool, int, float, str, Any):
            choices.append(member)
        elif isinstance(origin, type) and issubclass(list, origin):
            if items := _choices(typing.get_args(member)[0]):
                choices.append(types.GenericAlias(list, items[0]))
        elif dataclasses.is_dataclass(member) and not _is_path(hint):
            choices.append(member)
    return choices


def _in_words(hint: Any) -> str:
    text = "a path in quotes" if _is_path(hint) else "text in quotes"
    simple = {bool: "true or false", int: "a whole number", float: "a number", str: text}
    words = []
    for choice in _choices(hint):
        if dataclasses.is_dataclass(choice):
            keys = [f"{field.name} = ..." for field in dataclasses.fields(choice)]
            words.append(f"a table such as {{ {', '.join(keys[: 3 if len(keys) < 4 else 1])} }}")
        elif typing.get_origin(choice) is Literal:
            words.append(f"one of {', '.join(map(repr, typing.get_args(choice)))}")
        else:
            words.append(simple.get(choice) or f"a list like {_shape(choice)}")
    return ", or ".join(words)


def _shape(kind: Any) -> str:
    items = [_shape(item) for item in typing.get_args(kind)]
    if items:
        return f"[{', '.join(items)}{', ...' if typing.get_origin(kind) is list else ''}]"
    return {int: "integer", float: "number", str: '"text"'}.get(kind, "...")


def _shown(value: Any) -> str:
    if isinstance(value, dict):
        return "a table"
    text = redact(json.dumps(value, default=str, ensure_ascii=False))
    if not isinstance(value, str | list | int | float):
        return f"the date or time {text[1:-1]}"
    return text if len(text) <= 60 else f"{text[:57]}..."
