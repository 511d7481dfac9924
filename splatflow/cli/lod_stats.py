"""`splatflow lod-stats SOURCE DIR`."""

import argparse
import dataclasses
from typing import TYPE_CHECKING

from splatflow.cli import options
from splatflow.core import progress
from splatflow.core.errors import SplatflowError
from splatflow.lod.names import REPORT_NAME, STATS_NAME
from splatflow.lod.rules import LodRules

if TYPE_CHECKING:
    from splatflow.lod.report.result import Audit


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source",
        metavar="SOURCE",
        help="path or URL of a tileset.json, a glTF or GLB file, a Cogs .asset or a lod-meta.json",
    )
    parser.add_argument("folder", metavar="DIR", help="where stats.json and report.html go")
    parser.add_argument(
        "--strict", action="store_true", help="exit with status 1 if there is any finding"
    )
    parser.add_argument(
        "--allow-host",
        action="append",
        default=[],
        metavar="HOST",
        help="follow references to this host, or with '*' to any; may be repeated",
    )
    parser.add_argument(
        "--allow-local-files",
        action="store_true",
        help="let a remote asset refer to files on this machine",
    )
    limits = parser.add_argument_group("view and limits")
    for field in dataclasses.fields(LodRules):
        limits.add_argument(
            f"--{field.name.replace('_', '-')}",
            type=float,
            default=field.default,
            metavar="X",
            help=f"{field.metadata['meaning']} (default: {field.default:g})",
        )
    options.add_resource_flags(parser)


def run(arguments: argparse.Namespace) -> int:
    limits = {field.name: getattr(arguments, field.name) for field in dataclasses.fields(LodRules)}
    try:
        rules = LodRules(**limits)
    except SplatflowError as error:
        message = str(error)
        for name in limits:
            message = message.replace(name, f"--{name.replace('_', '-')}")
        arguments.parser.error(message)

    from splatflow.lod.audit import audit_job

    access = {"allow_hosts": arguments.allow_host, "allow_local_files": arguments.allow_local_files}
    job = audit_job(arguments.source, arguments.folder, rules=rules, **access)
    audit = job.run(options.resources_from(arguments), arguments.overwrite)
    report_audit(audit, arguments.folder)
    return int(arguments.strict and bool(audit.findings))


def report_audit(audit: "Audit", destination: str) -> None:
    from splatflow.storage.location import Location

    progress.result(audit.text())
    folder = Location.of(destination)
    progress.note(f"Wrote {folder / STATS_NAME} and {folder / REPORT_NAME}")
