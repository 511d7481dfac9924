"""The job that unpacks an input into scratch, for formats with no random access."""

from collections.abc import Callable
from typing import Any

from splatflow.engine.calls import Call
from splatflow.engine.job import Job
from splatflow.engine.plan import Plan, PlanContext, Stage
from splatflow.engine.workspace.workspace import Workspace
from splatflow.splats.cloud import Cloud
from splatflow.storage.location import Location


def unpacking(
    token: str,
    stage_in: Callable[[Location], Stage],
    call_for: Callable[[Any, Location, int], Call],
    cloud_in: Callable[..., Cloud],
) -> Job[Cloud]:
    """Return a job of one stage, whose tasks are `call_for(task, folder, their_room)`.

    `cloud_in(folder, inputs, **source)` reads what they leave, and hands the rest to `Cloud.of`.
    """

    def plan(context: PlanContext) -> Plan[Cloud]:
        stage = stage_in(context.scratch)
        room = max(stage.task_bytes, context.budget.task_bytes)

        def run(workspace: Workspace) -> Cloud:
            folder = workspace.folder("unpacked")
            workspace.run(stage, lambda task: call_for(task, folder, room))
            return cloud_in(folder, [workspace.scratch], keeps=workspace.folders)

        return Plan([stage], run)

    return Job(plan, identity=token, expected=lambda scratch: cloud_in(scratch, []))
