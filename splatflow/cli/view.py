"""`splatflow view`."""

import argparse
from typing import TYPE_CHECKING

from splatflow.cli import edits, inputs, options
from splatflow.cli.serving import FLYOVER, SERVING, serve
from splatflow.core.errors import SplatflowError
from splatflow.core.records import Step, options_of
from splatflow.splats.catalog.inputs import CRS, INPUTS
from splatflow.splats.catalog.views import CAMERAS, PAGE, VIEW_UP
from splatflow.terrain.catalog import OPEN, READING

if TYPE_CHECKING:
    from splatflow.pipeline.steps import Pipeline

_CLOUD = Step("view", ".splats.viewer.sites:site_job", gives=None)
_TILESET = Step("view", ".splats.viewer.sites:tileset_job", takes=None, gives=None)
_RAD = Step("view", ".splats.viewer.sites:rad_job", takes=None, gives=None)
_PAGE = [VIEW_UP, CAMERAS, *PAGE]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    inputs.add_arguments(
        parser, "PATH", "splat files, stores, URLs or globs, one tileset, or a terrain's tiles"
    )
    options.add_options(parser, [*READING, CRS, *_PAGE, *SERVING])
    edits.add_arguments(parser)
    options.add_resource_flags(parser, writes=False)


def run(arguments: argparse.Namespace) -> int:
    return serve(arguments, (_terrain_steps if inputs.is_terrain(arguments) else _steps)(arguments))


def _terrain_steps(arguments: argparse.Namespace) -> "Pipeline":
    from splatflow.pipeline.commands import Command
    from splatflow.storage.location import Location

    command, title = Command(), str(Location.of(arguments.inputs[0]))
    for option in (*_PAGE, *options_of(INPUTS)):
        if getattr(arguments, option.spelling) is not None:
            arguments.parser.error(f"{title} is a terrain, which takes no {option.spelling}")
    command.add(FLYOVER, command.add(OPEN, **inputs.terrain_options(arguments)), title=title)
    return command


def _steps(arguments: argparse.Namespace) -> "Pipeline":
    """A streamed output is served as it is, unless it is edited."""
    from splatflow.pipeline.commands import Command
    from splatflow.splats.viewer import sites
    from splatflow.storage.location import Location

    command, manifest = Command(), sites.streamed_output(arguments.inputs)
    given = options.options_from(arguments, _PAGE)
    given["title"] = str(Location.of(arguments.inputs[0]))
    is_changed = edits.edits_from(arguments) or options.options_from(
        arguments, [*options_of(INPUTS), *READING, CRS]
    )
    # Only the viewer of streamed SOG has a walker.
    if not manifest or is_changed or ("walk" in given and not sites.is_streamed_sog(manifest)):
        command.add(_CLOUD, inputs.opened(command, arguments), **given)
    elif sites.is_streamed_sog(manifest):
        counts = sites.streamed_scene(manifest).counts
        levels = [level for level, count in enumerate(counts) if count] or [0]
        # The coarsest level will do for a first view, but its splats would narrow a door.
        level = levels[0 if "walk" in given else -1]
        command.add(_CLOUD, command.open(manifest, level=level), manifest=manifest, **given)
    elif sites.is_rad(manifest):
        command.add(_RAD, manifest=manifest, **given)
    elif unusable := given.keys() & {"cameras", "voxel_size"}:
        flag = min(unusable).replace("_", "-")
        raise SplatflowError(f"{manifest} is a tileset, which takes no --{flag}.")
    else:
        command.add(_TILESET, manifest=manifest, **given)
    return command
