"""The inputs of the commands that read clouds."""

import argparse
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from splatflow.cli import edits, options
from splatflow.core.errors import SplatflowError
from splatflow.core.records import options_of
from splatflow.splats.catalog.inputs import CRS, INPUTS
from splatflow.terrain.catalog import READING, input_for

if TYPE_CHECKING:
    from splatflow.pipeline.commands import Command
    from splatflow.pipeline.steps import Key
    from splatflow.storage.location import Location


def add_arguments(parser: argparse.ArgumentParser, metavar: str, description: str) -> None:
    parser.add_argument("inputs", nargs="+", metavar=metavar, help=description)
    options.add_options(parser, options_of(INPUTS))


def add_terrain_or_cloud(parser: argparse.ArgumentParser) -> None:
    add_arguments(parser, "PATH", "splat files, stores, URLs or globs, or a terrain's tiles")
    options.add_options(parser, [*READING, CRS])
    edits.add_arguments(parser)


def opened(command: "Command", arguments: argparse.Namespace) -> "Key":
    """Append the steps that open and edit the inputs."""
    for option in READING:
        if getattr(arguments, option.spelling, None) is not None:
            arguments.parser.error(f"{option.spelling} is for terrain")
    opening = options.options_from(arguments, [*options_of(INPUTS), CRS])
    return command.open(arguments.inputs, edits.edits_from(arguments), **opening)


def terrain_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """Return the arguments by which a step opens the terrain."""
    if options.options_from(arguments, [CRS]):
        arguments.parser.error(f"{arguments.inputs[0]} is a terrain, and --crs is for clouds")
    if edits.edits_from(arguments):
        arguments.parser.error(f"{arguments.inputs[0]} is a terrain, and edits are for clouds")
    return {"path": arguments.inputs, **options.options_from(arguments, READING)}


def check_last_name(paths: Sequence[str], output: "Location", overwrite: bool) -> None:
    """Refuse the last file of a shell's pattern, which is the output if that was forgotten."""
    from splatflow.storage.location import Location

    def without_digits(location: Location) -> str:
        return re.sub(r"\d", "", location.url)

    def kind(location: Location) -> tuple[Location, str]:
        return location.parent, os.path.splitext(location.name)[1]

    sources = [Location.of(path) for path in paths]
    alike = [source for source in sources if without_digits(source) == without_digits(output)]
    is_next = len(sources) > 1 and not overwrite and kind(sources[-1]) == kind(output)
    if not (alike or is_next) or output in sources or output.is_http or not output.exists():
        return
    if alike:
        raise SplatflowError(
            f"{output} looks like an input: it exists, and its name differs from {alike[-1]} only "
            "in digits. Add the output's name at the end. If this is the output, delete it first."
        )
    raise SplatflowError(
        f"{output} already exists. If it is an input, add the output's name at the end. If it is "
        "the output, pass --overwrite to replace it."
    )


def is_terrain(arguments: argparse.Namespace) -> bool:
    """Whether an input is named like a terrain, or the first is such a store."""
    import json

    from splatflow.storage.location import Location
    from splatflow.storage.store_names import MANIFEST

    location = Location.of(arguments.inputs[0])
    if any(input_for(Location.of(path).name) for path in arguments.inputs):
        return True
    if location.is_http and location.name.lower().endswith(".ply"):
        return False
    with suppress(SplatflowError, ValueError, LookupError, TypeError, RecursionError):
        manifest = json.loads((location / MANIFEST).read(0, 2**24))
        return bool(manifest["attributes"]["splatflow"]["kind"] == "terrain")
    return False
