"""`splatflow preview`."""

import argparse
import re

from splatflow.cli import inputs, options
from splatflow.core.errors import SplatflowError
from splatflow.storage.location import Location

_VIEW = ("up", "azimuth", "elevation")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    inputs.add_arguments(parser, "PATH", "splat files, stores, URLs or globs, or one terrain store")
    parser.add_argument("output", metavar="OUT.png", help="the picture to write")
    view = parser.add_argument_group("view")
    view.add_argument(
        "--size",
        type=options.positive_integer,
        default=1024,
        metavar="PIXELS",
        help="the longer side, from 16 to 8192 (default: 1024)",
    )
    view.add_argument(
        "--up",
        type=lambda text: text.lower().removeprefix("+"),
        choices=("x", "y", "z", "-x", "-y", "-z"),
        metavar="AXIS",
        help="the axis of a cloud that points up: x, y, z, -x, -y or -z (default: z if it has a "
        "CRS or is flat along z, else -y unless it then stands on its head)",
    )
    view.add_argument(
        "--azimuth",
        type=float,
        metavar="DEGREES",
        help="move the eye to the right, around a cloud (default: 30)",
    )
    view.add_argument(
        "--elevation",
        type=float,
        metavar="DEGREES",
        help="raise the eye; 90 looks straight down (default: 25)",
    )
    options.add_resource_flags(parser)
    # So that `--up -y` is a value and not a flag.
    negative = parser._negative_number_matcher
    parser._negative_number_matcher = re.compile(rf"{negative.pattern}|-[xyzXYZ]$")


def run(arguments: argparse.Namespace) -> None:
    from splatflow.splats.render.preview import preview_cloud

    if not (target := Location.of(arguments.output)).name.lower().endswith(".png"):
        raise SplatflowError(f"A preview is a PNG, so {target} must end in .png.")
    resources = options.resources_from(arguments)
    shared = {"size": arguments.size, "resources": resources, "overwrite": arguments.overwrite}
    view = {name: value for name in _VIEW if (value := getattr(arguments, name)) is not None}
    if inputs.is_terrain(arguments):
        from splatflow.terrain.preview import preview_terrain

        if view:
            arguments.parser.error(f"--{next(iter(view))} is for clouds: terrain is drawn as a map")
        written = preview_terrain(arguments.inputs[0], arguments.output, **shared)
    else:
        cloud = inputs.opened(arguments, resources)
        written = preview_cloud(cloud, arguments.output, **view, **shared)
    options.report_written(written, "pixels")
