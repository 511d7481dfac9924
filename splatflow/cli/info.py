"""`splatflow info`."""

import argparse
from dataclasses import replace

from splatflow.cli import inputs, options
from splatflow.cli.execution import run_steps
from splatflow.splats.catalog.steps import INFO
from splatflow.splats.catalog.views import CAMERAS, VIEW_UP
from splatflow.terrain import catalog as terrain

_CAMERAS = replace(CAMERAS, help="the cameras of the photos that --control-points names")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    inputs.add_terrain_or_cloud(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    options.add_options(parser, [VIEW_UP, _CAMERAS])
    options.add_resource_flags(parser, writes=False)


def run(arguments: argparse.Namespace) -> int:
    from splatflow.pipeline.commands import Command

    command = Command()
    if options.options_from(arguments, [_CAMERAS]):
        arguments.parser.error("--cameras needs --control-points")
    if inputs.is_terrain(arguments):
        if options.options_from(arguments, [VIEW_UP]):
            arguments.parser.error("--up is for clouds")
        command.add(terrain.INFO, **inputs.terrain_options(arguments))
    else:
        command.add(
            INFO, inputs.opened(command, arguments), **options.options_from(arguments, [VIEW_UP])
        )
    return run_steps(arguments, command)
