"""`splatflow compile`."""

import argparse

from splatflow.cli import options
from splatflow.core import progress
from splatflow.core.resources import Resources
from splatflow.core.sizes import parse_size


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--memory",
        type=options.usage_checked(parse_size),
        metavar="SIZE",
        help="most memory for all its processes, such as 2GB (default: half of what is free)",
    )
    parser.add_argument(
        "--workers",
        type=options.positive_integer,
        metavar="N",
        help="processes (default: one per core)",
    )
    parser.add_argument("-q", "--quiet", action="store_true", help="print only errors")


def run(arguments: argparse.Namespace) -> int:
    from splatflow.core.kernels import signatures
    from splatflow.engine.compiling.everything import compile_kernels

    count = compile_kernels(resources=Resources(memory=arguments.memory, workers=arguments.workers))
    kept = len(signatures.listed()) - count
    progress.show(f"Kernels: {count} compiled, {kept} already in the cache.")
    return 0
