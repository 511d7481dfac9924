"""The inputs of the commands that read clouds."""

import argparse
from contextlib import suppress
from typing import TYPE_CHECKING

from splatflow.core.errors import SplatflowError
from splatflow.engine.resources import Resources

if TYPE_CHECKING:
    import xarray as xr


def add_arguments(parser: argparse.ArgumentParser, metavar: str, description: str) -> None:
    parser.add_argument("inputs", nargs="+", metavar=metavar, help=description)
    parser.add_argument(
        "--level",
        type=int,
        metavar="N",
        help="level to read from a streamed SOG (default: 0, the finest)",
    )


def opened(arguments: argparse.Namespace, resources: Resources) -> "xr.Dataset":
    from splatflow.splats.sources.open import open_cloud

    return open_cloud(arguments.inputs, level=arguments.level, resources=resources)


def is_terrain(arguments: argparse.Namespace) -> bool:
    """Whether the one input says that it is a terrain store. Opening it checks the rest."""
    import json

    from splatflow.engine.workspace.overwrite import MANIFEST
    from splatflow.storage.location import Location

    location = Location.of(arguments.inputs[0])
    if len(arguments.inputs) > 1 or (location.is_http and location.name.lower().endswith(".ply")):
        return False
    with suppress(SplatflowError, ValueError, LookupError, TypeError, RecursionError):
        manifest = json.loads((location / MANIFEST).read(0, 2**24))
        return bool(manifest["attributes"]["splatflow"]["kind"] == "terrain")
    return False
