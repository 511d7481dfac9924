"""Read Cogs.Core batch files. AssetStats is the one command of theirs that is run."""

import dataclasses
import re
from dataclasses import dataclass
from typing import Any

from splatflow.core.errors import SplatflowError, suggest
from splatflow.formats.damage import DamagedError
from splatflow.formats.lenient_json import parse_object
from splatflow.lod.rules import LodRules, property_name
from splatflow.pipeline.document import read_small
from splatflow.pipeline.paths import resolve
from splatflow.storage.address import PathLike
from splatflow.storage.location import Location

COMMANDS = ("AssetStats", "Exit")

# "extensions" lists plug-ins for the Cogs runtime to load, which an audit does not need.
_KEYS = ("source", "destination", "batch", "post", "extensions")
_FIELD_OF = {property_name(field.name): field.name for field in dataclasses.fields(LodRules)} | {
    # The command's own spelling.
    "splitPointScreenCoverFurthesSplitMax": "split_point_screen_cover_furthest_split_max"
}


@dataclass(frozen=True)
class BatchFile:
    source: str
    destination: str
    rules: LodRules | None
    """None if no AssetStats command comes before the first Exit."""


def read_batch(path: PathLike | Location) -> BatchFile:
    """Read and check a batch file. The paths in it are relative to it."""
    file = Location.of(path)
    data = read_small(file, "batch", "To audit an asset without one, use `splatflow lod-stats`.")
    try:
        batch = parse_object(data)
        if not batch.keys() & {"source", "post"} and batch.keys() & {"root", "entities", "tree"}:
            raise DamagedError("is an asset, not a batch file. Give it to `splatflow lod-stats`")
        _check_names(batch, _KEYS, "key")
        if batch.get("batch"):
            first = _commands(batch, "batch")[0]["type"]
            raise SplatflowError(f"{first} is in 'batch', which must be empty. Move it to 'post'.")
        source, destination = (_path(file, batch, key) for key in ("source", "destination"))
        return BatchFile(source, destination, _rules(_commands(batch, "post")))
    except DamagedError as error:
        raise SplatflowError(f"{file} {error}.") from None
    except SplatflowError as error:
        raise SplatflowError(f"{file}: {error}") from None


def _check_names(given: Any, known: Any, what: str) -> None:
    for name in given:
        if name not in known:
            raise SplatflowError(f"unknown {what} {name!r:.80}. {suggest(name[:80], known)}")


def _commands(batch: dict[str, Any], key: str) -> list[dict[str, Any]]:
    commands = batch.get(key, [])
    if not isinstance(commands, list) or not all(
        isinstance(command, dict) and isinstance(command.get("type"), str) for command in commands
    ):
        raise SplatflowError(f'{key!r} must be a list such as [{{"type": "AssetStats"}}].')
    for command in commands:
        _check_names([command["type"]], COMMANDS, "command")
        _check_names(command, ("type", "properties"), f"key of {command['type']}")
    return commands


def _rules(commands: list[dict[str, Any]]) -> LodRules | None:
    audits, exited = [], False
    for command in commands:
        properties = command.get("properties", {})
        if not isinstance(properties, dict):
            raise SplatflowError(f"the properties of {command['type']} must be a JSON object.")
        if command["type"] == "Exit":
            for name in properties:
                raise SplatflowError(f"Exit takes no properties, but has {name!r:.80}.")
            exited = True
        else:
            rules = _rules_from(properties)
            audits += [] if exited else [rules]
    if len(audits) > 1:
        raise SplatflowError(
            f"its {len(audits)} AssetStats commands would write the same stats.json. "
            "Give each a batch file and a destination of its own."
        )
    return audits[0] if audits else None


def _rules_from(properties: dict[str, Any]) -> LodRules:
    _check_names(properties, _FIELD_OF, "property")
    spelling: dict[str, str] = {}
    for name, value in properties.items():
        other = spelling.setdefault(_FIELD_OF[name], name)
        if other != name and properties[other] != value:
            raise SplatflowError(f"{other} and {name} are one property, and differ. Remove one.")
    try:
        return LodRules(**{_FIELD_OF[name]: value for name, value in properties.items()})
    except SplatflowError as error:
        message = re.sub(
            r"\b[a-z]+(_[a-z]+)+\b",
            lambda name: spelling.get(name[0], property_name(name[0])),
            str(error),
        )
        raise SplatflowError(message) from None


def _path(file: Location, batch: dict[str, Any], key: str) -> str:
    if not isinstance(batch.get(key), str):
        found = f"is {batch[key]!r:.60}" if key in batch else "is missing"
        raise SplatflowError(f"{key!r} {found}, and must be a path or a URL.")
    return resolve(file, batch[key])
