"""`splatflow view`."""

import argparse
from contextlib import suppress
from typing import TYPE_CHECKING

from splatflow.cli import edits, inputs, options
from splatflow.cli.execution import run_steps
from splatflow.core import progress
from splatflow.core.arguments import whole_number
from splatflow.core.errors import SplatflowError
from splatflow.core.records import Step, options_of
from splatflow.splats.catalog import CAMERAS, INPUTS, VIEW_UP, VIEWER

if TYPE_CHECKING:
    from splatflow.pipeline.steps import Pipeline

_CLOUD = Step("view", ".splats.viewer.sites:site_job", gives=None)
_TILESET = Step("view", ".splats.viewer.sites:tileset_site", takes=None, gives=None)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    inputs.add_arguments(parser, "PATH", "splat files, stores, URLs or globs, or one tileset")
    options.add_options(parser, [VIEW_UP, CAMERAS, VIEWER])
    parser.add_argument(
        "--port", type=int, default=0, metavar="N", help="on 127.0.0.1 (default: any free one)"
    )
    parser.add_argument("--no-browser", action="store_true", help="only print the address")
    edits.add_arguments(parser)
    options.add_resource_flags(parser, writes=False)


def run(arguments: argparse.Namespace) -> int:
    import threading
    import webbrowser

    from splatflow.splats.viewer.server import Server, Site

    if inputs.is_terrain(arguments):
        raise SplatflowError(
            f"{arguments.inputs[0]} is a terrain store, which no viewer reads. Write it as "
            "FOLDER/tileset.json, and view that."
        )

    def serve(_: object, site: Site) -> None:
        server.site = site
        with suppress(KeyboardInterrupt):
            progress.note("Serving until Ctrl-C, at:")
            progress.result(server.url)
            if not arguments.no_browser:
                # A browser in the terminal returns only when it is closed.
                threading.Thread(target=webbrowser.open, args=[server.url], daemon=True).start()
            server.serve_forever()
        del server.site

    with Server(whole_number("The port", arguments.port, 0, 65_535)) as server:
        return run_steps(arguments, _steps(arguments), serve)


def _steps(arguments: argparse.Namespace) -> "Pipeline":
    """A streamed output is served as it is, unless it is edited."""
    from splatflow.pipeline.commands import Command
    from splatflow.splats.viewer import sites
    from splatflow.storage.location import Location

    command, manifest = Command(), sites.streamed_output(arguments.inputs)
    given = options.options_from(arguments, [VIEW_UP, CAMERAS, VIEWER])
    given["title"] = str(Location.of(arguments.inputs[0]))
    is_changed = edits.edits_from(arguments) or options.options_from(arguments, options_of(INPUTS))
    if not manifest or is_changed:
        command.add(_CLOUD, inputs.opened(command, arguments), **given)
    elif not sites.is_tileset(manifest):
        counts = sites.streamed_scene(manifest).counts
        coarsest = max((level for level, count in enumerate(counts) if count), default=0)
        command.add(_CLOUD, command.open(manifest, level=coarsest), manifest=manifest, **given)
    elif unusable := given.keys() & {"up", "cameras"}:
        raise SplatflowError(f"{manifest} is a tileset, which takes no --{min(unusable)}.")
    else:
        command.add(_TILESET, manifest=manifest, **given)
    return command
