"""`splatflow lod-stats SOURCE DIR`."""

import argparse
import dataclasses
import re
from typing import get_args

from splatflow.cli import options
from splatflow.cli.execution import run_steps
from splatflow.core.errors import SplatflowError
from splatflow.lod.rules import LOD_STATS, FailOn, LodRules, limit_fields


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source",
        metavar="SOURCE",
        help="path or URL of a tileset.json, a glTF or GLB file, a Cogs .asset or a lod-meta.json",
    )
    parser.add_argument("folder", metavar="DIR", help="where stats.json and report.html go")
    add_failure_flags(parser)
    parser.add_argument(
        "--ignore",
        action="extend",
        type=lambda text: [rule.strip() for rule in text.split(",") if rule.strip()],
        default=[],
        metavar="RULE",
        help="leave out this rule; may be repeated",
    )
    parser.add_argument(
        "--allow-host",
        action="append",
        default=[],
        metavar="HOST",
        help="also read from HOST, HOST:PORT or SCHEME://HOST, or with '*' any; may be repeated",
    )
    parser.add_argument(
        "--allow-local-files",
        action="store_true",
        help="let a remote asset refer to files on this machine",
    )
    limits = parser.add_argument_group("view and limits")
    for flag, point, meaning in (
        ("--camera", "X,Y,Z", "cost the view from this point of world space, towards a second one "
         "or the asset's centre; may be repeated"),
        ("--geographic-camera", "LON,LAT,HEIGHT", "the same in degrees and ellipsoidal metres"),
    ):  # fmt: skip
        limits.add_argument(
            flag,
            action="append",
            type=_numbers,
            default=[],
            metavar=f"{point}[,{point}]",
            help=meaning,
        )
    for field in limit_fields():
        limits.add_argument(
            f"--{field.name.replace('_', '-')}",
            type=float,
            default=field.default,
            metavar="X",
            help=f"{field.metadata['meaning']} (default: {field.default:g})",
        )
    options.add_resource_flags(parser)


def add_failure_flags(parser: argparse.ArgumentParser) -> None:
    failure = parser.add_mutually_exclusive_group()
    failure.add_argument(
        "--fail-on",
        choices=get_args(FailOn),
        default="never",
        help="the findings of an audit that make the exit status 1 (default: never)",
    )
    failure.add_argument(
        "--strict",
        action="store_const",
        const="strict",
        dest="fail_on",
        help="fail on every finding, like --fail-on any",
    )


def _numbers(text: str) -> list[float]:
    try:
        return [float(part) for part in text.replace(",", " ").split()]
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r:.60} is not numbers parted by commas") from None


def run(arguments: argparse.Namespace) -> int:
    flags = {
        field.name: field.name.removesuffix("s") if field.name.endswith("cameras") else field.name
        for field in dataclasses.fields(LodRules)
    }
    try:
        rules = LodRules(**{name: getattr(arguments, flag) for name, flag in flags.items()})
    except SplatflowError as error:
        message = str(error)
        for name, flag in flags.items():
            message = re.sub(rf"(?<![\w'-]){name}\b", f"--{flag.replace('_', '-')}", message)
        arguments.parser.error(message)

    from splatflow.pipeline.commands import Command

    access = {"allow_hosts": arguments.allow_host, "allow_local_files": arguments.allow_local_files}
    command, folder = Command(), arguments.folder
    command.add(LOD_STATS, source=arguments.source, destination=folder, rules=rules, **access)
    return run_steps(arguments, command.pipeline)
