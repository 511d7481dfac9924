"""Serve what a command's last step gives, and open it in the browser."""

import argparse
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from splatflow.cli.execution import run_steps
from splatflow.core import progress
from splatflow.core.arguments import whole_number
from splatflow.core.records import Option, Step

if TYPE_CHECKING:
    from splatflow.pipeline.steps import Pipeline

FLYOVER = Step("view", ".terrain.flyover.site:flyover_job", takes="terrain", gives=None)
SERVING = [
    Option("port", "on 127.0.0.1 (default: any free one)", int, "N"),
    Option("no_browser", "only print the address"),
]


def serve(arguments: argparse.Namespace, steps: "Pipeline") -> int:
    import threading
    import webbrowser

    from splatflow.splats.viewer.server import Server, Site

    port, no_browser = (getattr(arguments, option.spelling) for option in SERVING)

    def show(_: object, site: Any) -> None:
        server.site = (
            site if isinstance(site, Site) else Site(site.page, None, None, site.keeps, site.make)
        )
        with suppress(KeyboardInterrupt):
            progress.note("Serving until Ctrl-C, at:")
            progress.result(server.url)
            if not no_browser:
                # A browser in the terminal returns only when it is closed.
                threading.Thread(target=webbrowser.open, args=[server.url], daemon=True).start()
            server.serve_forever()
        del server.site

    with Server(whole_number("The port", port or 0, 0, 65_535)) as server:
        return run_steps(arguments, steps, show)
