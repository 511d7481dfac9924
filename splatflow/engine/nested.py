"""A job whose output is scratch to another, as a trial file is."""

from dataclasses import replace

from splatflow.engine.job import Job
from splatflow.engine.plan import Result
from splatflow.engine.workspace.workspace import Workspace
from splatflow.storage.location import Location


def run_inside(workspace: Workspace, job: Job[Result], scratch: Location) -> Result:
    """Run a job that writes into the workspace's scratch, with its own scratch there too."""
    # The outer job checks the inputs. These may list its scratch, which the output is inside.
    inner = replace(job, inputs=(), identity=None)
    return inner.run(replace(workspace.resources, scratch=scratch.url))
