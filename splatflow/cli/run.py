"""`splatflow run FILE`."""

import argparse
import dataclasses
from typing import TYPE_CHECKING

from splatflow.cli import options
from splatflow.cli.lod_stats import add_failure_flags, report_audit
from splatflow.core import progress
from splatflow.core.written import Written
from splatflow.splats.catalog import counted_in
from splatflow.storage.location import Location

if TYPE_CHECKING:
    from splatflow.pipeline.planning import PipelinePlan


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file", metavar="FILE", help="path or URL of a pipeline (TOML) or a batch file (JSON)"
    )
    parser.add_argument(
        "--dry-run", action="store_true", help="check the file, print the plan, and write nothing"
    )
    parser.add_argument(
        "--connect",
        action="store_true",
        help="let --dry-run ask the scheduler and remote storage, for a fuller plan",
    )
    add_failure_flags(parser)
    options.add_resource_flags(parser)
    parser.epilog = (
        "Resource flags override the file's [resources]. To run on this machine a file that names "
        "a scheduler, give --scheduler ''."
    )


def run(arguments: argparse.Namespace) -> int:
    if arguments.connect and not arguments.dry_run:
        arguments.parser.error("--connect goes with --dry-run")

    from splatflow.pipeline.batch import read_batch
    from splatflow.pipeline.describe import describe
    from splatflow.pipeline.planning import plan_pipeline
    from splatflow.pipeline.steps import pipeline_of_batch, read_pipeline

    file = Location.of(arguments.file)
    if not _is_batch(file):
        pipeline = read_pipeline(file)
    elif (batch := read_batch(file)).rules:
        pipeline = pipeline_of_batch(file, batch)
    else:
        progress.say(f"{file} has no AssetStats command, so there is nothing to do.")
        return 0
    resources = pipeline.resources
    if arguments.scheduler == "":
        arguments.scheduler, resources = None, dataclasses.replace(resources, scheduler=None)
    flags = {name: getattr(arguments, name) for name in ("overwrite", "dry_run", "connect")}
    plan = plan_pipeline(pipeline, options.resources_from(arguments, resources), **flags)
    if arguments.dry_run:
        print(describe(plan, connected=arguments.connect), flush=True)
        return 0
    _execute(plan, arguments.overwrite)
    return int(
        any(
            facts.get("fails") or arguments.fail_on in facts.get("would_fail_on", ())
            for facts in plan.finished.values()
        )
    )


def _is_batch(file: Location) -> bool:
    from splatflow.formats.sniff import looks_like_object

    if file.name.lower().endswith(".toml") or file.existing().is_folder:
        return False
    return file.name.lower().endswith(".json") or looks_like_object(file.read(0, 4096))


def _execute(plan: "PipelinePlan", overwrite: bool) -> None:
    from splatflow.pipeline.execution import running

    with running(plan, overwrite=overwrite) as outputs:
        for step in (plan.steps[place] for place in plan.finished):
            if not step.is_added:
                progress.note(f"[{step.title}] was finished by an earlier run.")
        for step, result in outputs:
            if isinstance(result, Written):
                is_cloud = step.function != "write_terrain"
                noun = counted_in(step.destination.name) if is_cloud else "samples"
                options.report_written(result, noun)
            else:
                report_audit(result, step.options["destination"])
            options.start_clock()
