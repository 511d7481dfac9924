"""`splatflow preview`."""

import argparse

from splatflow.cli import inputs, options
from splatflow.cli.execution import run_steps
from splatflow.core.records import output_for
from splatflow.splats.catalog.outputs import PICTURES
from splatflow.splats.catalog.steps import RENDER
from splatflow.splats.catalog.views import CAMERA, SIZE, VIEW_UP
from splatflow.storage.location import Location
from splatflow.terrain import catalog as terrain


def add_arguments(parser: argparse.ArgumentParser) -> None:
    inputs.add_terrain_or_cloud(parser)
    parser.add_argument(
        "output", metavar="OUT.png", help="the picture to write: .png, .jpg or .webp, or a .mp4"
    )
    options.add_options(parser.add_argument_group("view"), [SIZE, VIEW_UP, *CAMERA])
    options.add_resource_flags(parser)


def run(arguments: argparse.Namespace) -> int:
    from splatflow.pipeline.commands import Command

    command, target = Command(), Location.of(arguments.output)
    size, view = (options.options_from(arguments, at) for at in ([SIZE], [VIEW_UP, *CAMERA]))
    inputs.check_last_name(arguments.inputs, target, arguments.overwrite)
    is_terrain = inputs.is_terrain(arguments)
    output_for(PICTURES[:1] if is_terrain else PICTURES, target.name, target, {})
    if is_terrain:
        if view:
            arguments.parser.error(f"--{next(iter(view))} is for clouds: terrain is drawn as a map")
        if isinstance(size.get("size"), tuple):
            arguments.parser.error("a terrain's map has its own shape: give --size one number")
        command.add(terrain.RENDER, destination=target, **inputs.terrain_options(arguments), **size)
    else:
        command.add(RENDER, inputs.opened(command, arguments), destination=target, **size, **view)
    return run_steps(arguments, command)
