"""A job whose output is scratch to another, as a trial file is."""

from dataclasses import replace

from splatflow.engine.job import Job
from splatflow.engine.plan import Plan, Result, Setting
from splatflow.engine.workspace.workspace import Workspace
from splatflow.storage.location import Location


def run_inside(workspace: Workspace, job: Job[Result], scratch: Location) -> Result:
    """Run a job that writes into the workspace's scratch, with its own scratch there too."""
    return _inner(job).run(replace(workspace.resources, scratch=scratch.url))


def planned_inside(job: Job[Result], setting: Setting) -> Plan[None]:
    """Return what `run_inside` takes, as figures for the outer plan. It cannot be run."""
    resources = replace(setting.resources, scratch=setting.scratch.url)
    inner = _inner(job).planned(replace(setting, resources=resources))
    stages = Plan(inner.stages(), print)
    scratch, requests = (inner.total(at) - stages.total(at) for at in ("scratch_bytes", "requests"))
    return replace(stages, scratch_bytes=scratch + inner.total("output_bytes"), requests=requests)


def _inner(job: Job[Result]) -> Job[Result]:
    # The outer job checks the inputs. These may list its scratch, which the output is inside.
    return replace(job, inputs=(), identity=None)
