"""Run a command's steps, or print their plan, and report each result."""

import argparse
import json
from typing import TYPE_CHECKING, Any

from splatflow.cli import options
from splatflow.core import progress
from splatflow.core.records import load
from splatflow.core.resources import Resources
from splatflow.core.written import Written

if TYPE_CHECKING:
    from splatflow.pipeline.execution import Reporter
    from splatflow.pipeline.steps import Pipeline, StepCall


def run_steps(
    arguments: argparse.Namespace,
    pipeline: "Pipeline",
    report: "Reporter | None" = None,
    resources: Resources | None = None,
) -> int:
    """Return the exit status: 1 if an audit has the findings that `--fail-on` names."""
    from splatflow.pipeline.execution import execute
    from splatflow.pipeline.planning import plan_pipeline

    if arguments.connect and not arguments.dry_run:
        arguments.parser.error("--connect goes with --dry-run")
    flags = {name: getattr(arguments, name) for name in ("overwrite", "dry_run", "connect")}
    plan = plan_pipeline(pipeline, options.resources_from(arguments, resources), **flags)
    if arguments.dry_run:
        from splatflow.pipeline.describe import describe

        print(describe(plan), flush=True)
        return 0
    as_json, fail_on = getattr(arguments, "json", False), getattr(arguments, "fail_on", None)
    execute(plan, report or (lambda call, result: report_result(call, result, as_json)))
    outcomes = plan.finished.values()
    return int(any(at.get("fails") or fail_on in at.get("would_fail_on", ()) for at in outcomes))


def report_result(call: "StepCall", result: Any, as_json: bool = False) -> None:
    if isinstance(result, Written):
        options.report_written(result, call.counts)
    else:
        progress.result(json.dumps(result, indent=2) if as_json else load(call.step.text)(result))
        if call.is_output:
            progress.note(f"Wrote {' and '.join(map(str, call.targets))}")
    options.start_clock()
