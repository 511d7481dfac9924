"""`splatflow preview`."""

import argparse

from splatflow.cli import inputs, options, viewpoint
from splatflow.core.errors import SplatflowError
from splatflow.core.records import Option, numbers
from splatflow.splats.catalog import VIEW_UP
from splatflow.storage.location import Location
from splatflow.terrain.catalog import NO_DATA

_ORBIT = ("azimuth", "elevation")
_CAMERA = [
    numbers("eye", "X,Y,Z", "look from here in perspective, in the cloud's world coordinates"),
    numbers("target", "X,Y,Z", "look at this point (default: the middle of the bulk)"),
    numbers("fov", "DEGREES", "vertical field of view, for perspective (default with --eye: 45)"),
    Option("background", "colour behind the splats (default: '#181a20')", str, "'#RRGGBB'"),
]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    inputs.add_arguments(parser, "PATH", "splat files, stores, URLs or globs, or one terrain")
    parser.add_argument("output", metavar="OUT.png", help="the picture to write")
    options.add_options(parser, [NO_DATA])
    view = parser.add_argument_group("view")
    viewpoint.add_size(
        view, 1024, "the longer side, or the width and height, from 16 to 8192 (default: 1024)"
    )
    options.add_options(view, [VIEW_UP])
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
    options.add_options(view, _CAMERA)
    options.add_resource_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    from splatflow.splats.render.picture import preview_cloud

    if not (target := Location.of(arguments.output)).name.lower().endswith(".png"):
        raise SplatflowError(f"A preview is a PNG, so {target} must end in .png.")
    resources = options.resources_from(arguments)
    shared = {"size": arguments.size, "resources": resources, "overwrite": arguments.overwrite}
    view = {name: value for name in _ORBIT if (value := getattr(arguments, name)) is not None}
    view |= options.options_from(arguments, [VIEW_UP, *_CAMERA])
    inputs.check_last_name(arguments.inputs, target)
    inputs.check_output(arguments.inputs, target, arguments.overwrite)
    voids = options.options_from(arguments, [NO_DATA])
    if inputs.is_terrain(arguments):
        from splatflow.terrain.preview import preview_terrain

        if view:
            arguments.parser.error(f"--{next(iter(view))} is for clouds: terrain is drawn as a map")
        if not isinstance(arguments.size, int):
            arguments.parser.error("a terrain's map has its own shape: give --size one number")
        written = preview_terrain(arguments.inputs[0], arguments.output, **voids, **shared)
    elif voids:
        arguments.parser.error("--no-data is for terrain")
    else:
        cloud = inputs.opened(arguments, resources)
        written = preview_cloud(cloud, arguments.output, **view, **shared)
    options.report_written(written, "pixels")
