"""`splatflow lod-stats SOURCE DIR`."""

import argparse
import re
from dataclasses import replace
from typing import Any, get_args

from splatflow.cli import options
from splatflow.cli.execution import report_result, run_steps
from splatflow.core.errors import SplatflowError
from splatflow.core.records import Option
from splatflow.lod.rules import LOD_STATS, REPAIR_TILESET, FailOn, LodRules, limit_fields


def _numbers(text: str) -> list[float]:
    try:
        return [float(part) for part in text.replace(",", " ").split()]
    except ValueError:
        raise SplatflowError(f"{text!r:.60} is not numbers separated by commas") from None


def _camera(name: str, point: str, help: str) -> Option:
    flag = f"--{name.replace('_', '-')}"
    return Option(f"{name}s", help, _numbers, f"{point}[,{point}]", flag=flag, repeats=True)


_IGNORE = Option("ignore", "leave out this rule; may be repeated", str, "RULE", repeats=True)
_ACCESS = [
    Option(
        "allow_hosts",
        "also read from HOST, HOST:PORT or SCHEME://HOST, or with '*' any; may be repeated",
        str,
        "HOST",
        flag="--allow-host",
        repeats=True,
    ),
    Option("allow_local_files", "let a remote asset refer to files on this machine"),
]
_LIMITS = [
    _camera(
        "camera",
        "X,Y,Z",
        "cost the view from this point of world space, towards a second one or the asset's centre; "
        "may be repeated",
    ),
    _camera("geographic_camera", "LON,LAT,HEIGHT", "the same in degrees and ellipsoidal metres"),
    *(
        Option(at.name, f"{at.metadata['meaning']} (default: {at.default:g})", float, "X")
        for at in limit_fields()
    ),
]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source",
        metavar="SOURCE",
        help="path or URL of a tileset.json, a glTF or GLB file, a Cogs .asset, a lod-meta.json or "
        "a .rad",
    )
    parser.add_argument(
        "folder",
        metavar="DIR",
        nargs="?",
        help="where stats.json and report.html go; --repair needs none",
    )
    parser.add_argument(
        "--repair",
        metavar="OUT.json",
        help="also write a tileset of the same content, with its volumes and errors mended",
    )
    add_failure_flags(parser)
    options.add_options(parser, [_IGNORE, *_ACCESS])
    options.add_options(parser.add_argument_group("view and limits"), _LIMITS)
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


def run(arguments: argparse.Namespace) -> int:
    if arguments.folder is None and (arguments.repair is None or arguments.fail_on != "never"):
        arguments.parser.error("the following arguments are required: DIR")
    lists = getattr(arguments, _IGNORE.spelling) or ()
    ignored = [rule.strip() for text in lists for rule in text.split(",") if rule.strip()]
    try:
        rules = LodRules(ignore=ignored, **options.options_from(arguments, _LIMITS))
    except SplatflowError as error:
        message = str(error)
        for option in (_IGNORE, *_LIMITS):
            message = re.sub(rf"(?<![\w'-]){option.name}\b", option.spelling, message)
        arguments.parser.error(message)

    from splatflow.pipeline.commands import Command

    asset = {"source": arguments.source, "rules": rules, **options.options_from(arguments, _ACCESS)}
    command, results = Command(), list[Any]()
    if arguments.folder is None:
        command.add(REPAIR_TILESET, destination=arguments.repair, **asset)
    else:
        command.add(LOD_STATS, destination=arguments.folder, **asset)
        if arguments.repair is not None:
            step = replace(REPAIR_TILESET, function=".lod.repair.job:repair_after_audit")
            command.add(step, audits=results, destination=arguments.repair, **asset)

    def report(call: Any, result: Any) -> None:
        results.append(result)
        report_result(call, result)

    return run_steps(arguments, command, report)
