"""`splatflow view`."""

import argparse
from contextlib import suppress

from splatflow.cli import inputs, options
from splatflow.core import progress
from splatflow.core.arguments import whole_number
from splatflow.core.errors import SplatflowError
from splatflow.core.records import options_of
from splatflow.splats.catalog import INPUTS, VIEW_UP, VIEWER


def add_arguments(parser: argparse.ArgumentParser) -> None:
    inputs.add_arguments(parser, "PATH", "splat files, stores, URLs or globs, or one tileset")
    options.add_options(parser, [VIEW_UP, VIEWER])
    parser.add_argument(
        "--port", type=int, default=0, metavar="N", help="on 127.0.0.1 (default: any free one)"
    )
    parser.add_argument("--no-browser", action="store_true", help="only print the address")
    options.add_resource_flags(parser, writes=False)


def run(arguments: argparse.Namespace) -> None:
    import threading
    import webbrowser

    from splatflow.engine.workspace.workspace import Workspace
    from splatflow.splats.viewer.server import Server
    from splatflow.splats.viewer.sites import site_of

    if inputs.is_terrain(arguments):
        raise SplatflowError(
            f"{arguments.inputs[0]} is a terrain store, which no viewer reads. Write it as "
            "FOLDER/tileset.json, and view that."
        )
    given = options.options_from(arguments, [VIEW_UP, VIEWER, *options_of(INPUTS)])
    port = whole_number("The port", arguments.port, 0, 65_535)
    with Server(port) as server, Workspace(options.resources_from(arguments)) as workspace:
        server.site = site_of(arguments.inputs, workspace, **given)
        with suppress(KeyboardInterrupt):
            progress.note("Serving until Ctrl-C, at:")
            progress.result(server.url)
            if not arguments.no_browser:
                # A browser in the terminal returns only when it is closed.
                threading.Thread(target=webbrowser.open, args=[server.url], daemon=True).start()
            server.serve_forever()
