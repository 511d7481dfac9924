"""Workspaces and stages, as a test of the engine needs them."""

from splatflow.engine.plan import Plan, Stage
from splatflow.engine.workspace.staged_output import StagedOutput
from splatflow.engine.workspace.workspace import Workspace


def writing(destination, resources=None, *, overwrite=False, identity=1, inputs=(), companions=()):
    output = StagedOutput(destination, overwrite, companions)
    return Workspace(resources, identity=identity, inputs=inputs, output=output)


def staged(workspace):
    return workspace.staged(workspace.output.destination)


def run_stage(runner, name, calls, task_bytes=0):
    stage = Stage(name, calls, task_bytes)
    if isinstance(runner, Workspace):  # It runs only what is in a plan.
        return runner.execute(Plan([stage], lambda workspace: workspace.run(stage)))
    return runner.run(stage)


def planned(job, resources=None):
    with Workspace(resources) as workspace:
        return job.planned(workspace.context)
