"""`splatflow run FILE`."""

import argparse
import dataclasses
from typing import TYPE_CHECKING

from splatflow.cli import options
from splatflow.cli.lod_stats import report_audit
from splatflow.core import progress
from splatflow.core.written import Written
from splatflow.engine.resources import Resources

if TYPE_CHECKING:
    from splatflow.pipeline.steps import Pipeline
    from splatflow.storage.location import Location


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
    parser.add_argument(
        "--strict",
        action="store_true",
        help="exit with status 1 if a lod_stats step or a batch file has any finding",
    )
    options.add_resource_flags(parser)
    parser.epilog = (
        "Resource flags override the file's [resources]. To run on this machine a file that names "
        "a scheduler, give --scheduler ''."
    )


def run(arguments: argparse.Namespace) -> int:
    if arguments.connect and not arguments.dry_run:
        arguments.parser.error("--connect goes with --dry-run")

    from splatflow.storage.location import Location

    file = Location.of(arguments.file)
    findings = _run_batch(file, arguments) if _is_batch(file) else _run_pipeline(file, arguments)
    return int(arguments.strict and findings > 0)


def _is_batch(file: "Location") -> bool:
    from splatflow.formats.sniff import looks_like_object

    if file.name.lower().endswith(".toml") or file.existing().is_folder:
        return False
    return file.name.lower().endswith(".json") or looks_like_object(file.read(0, 4096))


def _resources(arguments: argparse.Namespace, base: Resources) -> Resources:
    if arguments.scheduler == "":
        arguments.scheduler, base = None, dataclasses.replace(base, scheduler=None)
    return options.resources_from(arguments, base)


def _run_batch(file: "Location", arguments: argparse.Namespace) -> int:
    from splatflow.pipeline.batch import read_batch

    batch = read_batch(file)
    if batch.rules is None:
        progress.say(f"{file} has no AssetStats command, so there is nothing to do.")
        return 0
    if arguments.dry_run:
        from splatflow.pipeline.steps import pipeline_of_batch

        return _print_plan(pipeline_of_batch(file, batch), arguments)
    from splatflow.lod.audit import audit_job

    job = audit_job(batch.source, batch.destination, rules=batch.rules)
    audit = job.run(_resources(arguments, Resources()), arguments.overwrite)
    report_audit(audit, batch.destination)
    return len(audit.findings)


def _print_plan(pipeline: "Pipeline", arguments: argparse.Namespace) -> int:
    from splatflow.pipeline.describe import describe
    from splatflow.pipeline.planning import plan_pipeline

    plan = plan_pipeline(
        pipeline,
        _resources(arguments, pipeline.resources),
        overwrite=arguments.overwrite,
        dry_run=True,
        connect=arguments.connect,
    )
    print(describe(plan, connected=arguments.connect), flush=True)
    return 0


def _run_pipeline(file: "Location", arguments: argparse.Namespace) -> int:
    from splatflow.pipeline.execution import running
    from splatflow.pipeline.planning import plan_pipeline
    from splatflow.pipeline.steps import read_pipeline

    pipeline = read_pipeline(file)
    if arguments.dry_run:
        return _print_plan(pipeline, arguments)
    resources = _resources(arguments, pipeline.resources)
    plan = plan_pipeline(pipeline, resources, overwrite=arguments.overwrite)
    with running(plan, overwrite=arguments.overwrite) as outputs:
        for step in (plan.steps[place] for place in plan.finished):
            if not step.is_added:
                progress.note(f"[{step.title}] was finished by an earlier run.")
        for step, result in outputs:
            if isinstance(result, Written):
                noun = "splats" if step.function == "write_cloud" else "samples"
                options.report_written(result, noun)
            else:
                report_audit(result, step.options["destination"])
            options.start_clock()
    return sum(facts.get("findings", 0) for facts in plan.finished.values())
