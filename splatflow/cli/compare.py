"""`splatflow compare`."""

import argparse
from dataclasses import replace

from splatflow.cli import edits, options
from splatflow.cli.execution import run_steps
from splatflow.core.arguments import number
from splatflow.core.records import Option
from splatflow.splats.catalog.inputs import CRS, LEVEL
from splatflow.splats.catalog.steps import COMPARE
from splatflow.splats.catalog.views import CAMERAS, SIZE, VIEW_UP
from splatflow.storage.location import Location

_LEVEL = replace(LEVEL, help="level to read from B, if it is streamed (default: 0)")
_OPTIONS = [
    Option("report", "write a page with the worst views side by side", str, "FILE.html"),
    Option(
        "min_psnr", "fail if the PSNR is lower than this", lambda at: number("it", float(at)), "DB"
    ),
    replace(SIZE, help="each picture's side, or its width and height (default: 512)"),
    VIEW_UP,
    CAMERAS,
    Option("change", "write B's surface minus A's, and print the volumes", str, "FILE.tif"),
    Option(
        "pixel_size",
        "side of a pixel of that map (default: at most about the splats' spacing)",
        float,
        "LENGTH",
    ),
    Option(
        "noise",
        "a smaller difference of height is no change (default: a third of that spacing)",
        float,
        "HEIGHT",
    ),
]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("a", metavar="A", help="the original: a file, store, URL or glob")
    parser.add_argument("b", metavar="B", help="the cloud to judge, after any edits")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    options.add_options(parser, [_LEVEL, CRS, *_OPTIONS])
    edits.add_arguments(parser)
    options.add_resource_flags(parser)


def run(arguments: argparse.Namespace) -> int:
    from splatflow.pipeline.commands import Command

    command, steps = Command(), edits.edits_from(arguments)
    a = command.open(arguments.a)
    b = command.open(arguments.b, steps, **options.options_from(arguments, [_LEVEL, CRS]))
    names = arguments.a, None if steps else arguments.b
    labels = None, f"{Location.of(arguments.b)}, edited"
    command.add(
        COMPARE, a, b, names=names, labels=labels, **options.options_from(arguments, _OPTIONS)
    )
    return run_steps(arguments, command)
