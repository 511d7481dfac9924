"""Run one job inside another, with its output in scratch, as for a trial file."""

from collections.abc import Callable
from dataclasses import replace

from splatflow.engine.job import Job
from splatflow.engine.plan import Plan, PlanContext, Result
from splatflow.engine.workspace.workspace import Workspace
from splatflow.storage.location import Location


def nested(job_in: Callable[[Location], Job[Result]], context: PlanContext) -> Plan[Result]:
    """Plan a job with a workspace of its own: `run(workspace, folder)` has it write in `folder`."""

    def inner(folder: Location) -> Job[Result]:
        # The outer job checks the inputs. These may list its scratch, which the output is inside.
        return replace(job_in(folder), inputs=(), identity=None)

    def run(workspace: Workspace, folder: Location) -> Result:
        return inner(folder).run(replace(workspace.resources, scratch=folder.url), overwrite=True)

    resources = replace(context.resources, scratch=context.scratch.url)
    own = inner(context.scratch).planned(replace(context, resources=resources))
    stages = Plan(own.stages(), run)
    scratch, requests = (own.total(at) - stages.total(at) for at in ("scratch_bytes", "requests"))
    return replace(stages, scratch_bytes=scratch + own.total("output_bytes"), requests=requests)
