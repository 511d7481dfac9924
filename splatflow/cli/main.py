"""The `splatflow` command. Each subcommand is a module with `add_arguments` and `run`."""

import argparse
import os
import re
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module
from typing import Any, NoReturn

from splatflow.cli import options
from splatflow.core import progress
from splatflow.core.errors import SplatflowError, SplatflowWarning
from splatflow.core.version import __version__

COMMANDS = {
    "demo": "build a small splat scene, compress it and draw it",
    "convert": "read, edit, merge and write splat clouds",
    "info": "tell what a file or store holds",
    "preview": "draw a picture of a cloud or a terrain",
    "compare": "score how alike two clouds look",
    "view": "open a cloud, a tileset or a terrain in the browser",
    "terrain": "generate terrain or read an elevation model, and export it",
    "lod-stats": "audit a tiled asset level by level",
    "run": "run a pipeline file or an AssetStats batch file",
    "compile": "compile every kernel now, so that no later job has to",
}
INTERRUPTED = 130


class _Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        # An abbreviation that works today could become ambiguous when a flag is added.
        super().__init__(allow_abbrev=False, **settings)
        # So that `--translate -1,0,2`, `--min -1e3` and `--up -y` are values and not flags.
        self._negative_number_matcher = re.compile(r"-(\.?\d|inf|[xyzXYZ]$)")


def build_parser(only: Sequence[str] = tuple(COMMANDS)) -> argparse.ArgumentParser:
    """Return the parser, with the arguments of the commands in `only`."""
    parser = _Parser(
        prog="splatflow",
        description="Splat clouds, terrain and LOD statistics for data that is bigger than memory.",
    )
    parser.add_argument("--version", action="version", version=f"splatflow {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        command = commands.add_parser(
            name, help=summary, description=f"{summary[0].upper()}{summary[1:]}."
        )
        if name in only:
            module = import_module(f"splatflow.cli.{name.replace('-', '_')}")
            module.add_arguments(command)
            command.set_defaults(run=module.run, parser=command)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status: 0 done, 1 failed, 2 wrong usage."""
    argv = sys.argv[1:] if argv is None else argv
    options.start_clock()
    try:
        arguments = _parsed(argv)
        from splatflow.engine.budget import bounding_whole_process

        with (
            warnings.catch_warnings(),
            progress.shown(not arguments.quiet),
            bounding_whole_process(),
        ):
            _show_our_warnings_once()
            return int(arguments.run(arguments) or 0)
    except KeyboardInterrupt:
        progress.say("splatflow: interrupted")
        return INTERRUPTED
    except BrokenPipeError:
        return 1
    except Exception as error:
        if os.environ.get("SPLATFLOW_TRACEBACK"):
            raise
        progress.say(f"splatflow: error: {_describe(error)}")
        return 1


def _parsed(argv: Sequence[str]) -> argparse.Namespace:
    parser = build_parser(argv[:1])
    if argv and argv[0] not in COMMANDS:
        return parser.parse_args(argv)
    arguments, unknown = parser.parse_known_args(argv)
    if not unknown:
        return arguments
    # argparse takes the names before the first flag for all that there are.
    command: argparse.ArgumentParser = arguments.parser
    return command.parse_intermixed_args(argv[1:], argparse.Namespace(command=arguments.command))


def console() -> NoReturn:
    from splatflow.cli import process

    process.prepare()
    process.leave(main())


def _describe(error: Exception) -> str:
    from splatflow.storage.address import explain, redact

    if isinstance(error, SplatflowError):
        return str(error)
    if isinstance(error, OSError):
        return str(explain(error, f"use {error.filename}" if error.filename else "go on"))
    if isinstance(error, MemoryError):
        return "The machine ran out of memory. Give a --memory that it can meet."
    return redact(
        f"Unexpected {type(error).__name__}: {error}. This is a fault in splatflow; "
        "set SPLATFLOW_TRACEBACK=1 to see where."
    )


def _show_our_warnings_once() -> None:
    said = set()

    def show(message: Warning | str, category: type[Warning], *_: Any, **__: Any) -> None:
        if issubclass(category, SplatflowWarning) and str(message) not in said:
            said.add(str(message))
            progress.say(f"splatflow: warning: {message}")

    warnings.simplefilter("always", SplatflowWarning)
    warnings.showwarning = show
