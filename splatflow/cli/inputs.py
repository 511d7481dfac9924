"""The inputs of the commands that read clouds."""

import argparse
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from splatflow.cli import options
from splatflow.core.errors import SplatflowError
from splatflow.core.records import options_of
from splatflow.core.resources import Resources
from splatflow.splats.catalog import INPUTS

if TYPE_CHECKING:
    from splatflow.splats.cloud import Cloud
    from splatflow.storage.location import Location


def add_arguments(parser: argparse.ArgumentParser, metavar: str, description: str) -> None:
    parser.add_argument("inputs", nargs="+", metavar=metavar, help=description)
    options.add_options(parser, options_of(INPUTS))


def opened(arguments: argparse.Namespace, resources: Resources) -> "Cloud":
    from splatflow.engine.job import finished
    from splatflow.splats.sources.open import opened

    given = options.options_from(arguments, options_of(INPUTS))
    return finished(opened(arguments.inputs, **given), resources)


def check_last_name(paths: Sequence[str], output: "Location", overwrite: bool = False) -> None:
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


def check_output(paths: Sequence[str], output: "Location", overwrite: bool) -> None:
    """Refuse an output before the inputs are opened, which can be work in itself."""
    from splatflow.engine.workspace.delivery import Delivery
    from splatflow.engine.workspace.inputs import Inputs
    from splatflow.splats.sources.open import expand

    Delivery(output, overwrite).check_early(Inputs(expand(paths)))


def is_terrain(arguments: argparse.Namespace) -> bool:
    """Whether the one input is named like a terrain, or is such a store. Opening checks more."""
    import json

    from splatflow.storage.location import Location
    from splatflow.storage.store_names import MANIFEST
    from splatflow.terrain.catalog import input_for

    location = Location.of(arguments.inputs[0])
    if len(arguments.inputs) == 1 and input_for(location.name):
        return True
    if len(arguments.inputs) > 1 or (location.is_http and location.name.lower().endswith(".ply")):
        return False
    with suppress(SplatflowError, ValueError, LookupError, TypeError, RecursionError):
        manifest = json.loads((location / MANIFEST).read(0, 2**24))
        return bool(manifest["attributes"]["splatflow"]["kind"] == "terrain")
    return False
