"""The inputs of the commands that read clouds."""

import argparse
from contextlib import suppress
from typing import TYPE_CHECKING

from splatflow.cli import options
from splatflow.core.errors import SplatflowError
from splatflow.core.records import options_of
from splatflow.core.resources import Resources
from splatflow.splats.catalog import INPUTS

if TYPE_CHECKING:
    from splatflow.splats.cloud import Cloud


def add_arguments(parser: argparse.ArgumentParser, metavar: str, description: str) -> None:
    parser.add_argument("inputs", nargs="+", metavar=metavar, help=description)
    options.add_options(parser, options_of(INPUTS))


def opened(arguments: argparse.Namespace, resources: Resources) -> "Cloud":
    from splatflow.engine.job import finished
    from splatflow.splats.sources.open import opened

    given = options.options_from(arguments, options_of(INPUTS))
    return finished(opened(arguments.inputs, **given), resources)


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
