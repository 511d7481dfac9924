"""Write opacities above 1: detect them, or approximate them for formats that stop at 1."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from splatflow.core import progress
from splatflow.core.written import Written
from splatflow.engine.job import Job
from splatflow.engine.plan import Plan, PlanContext
from splatflow.engine.workspace.workspace import Workspace
from splatflow.formats.splat_values import EXCESS, MOST_EXCESS, Array, Block, excess_in
from splatflow.splats.cloud import Cloud
from splatflow.splats.scan import Scan

# Sizes grow by this power of the opacity. A half would keep what a splat covers, but its rim would
# reach too far. Chosen by the PSNR of pictures of a real capture.
_GROWTH_POWER = 1 / 3
_TASKS_PER_SLOT = 8


def limit_opacity(cloud: Cloud) -> Cloud:
    """Return a cloud with no opacity above 1, in which each splat that had more is wider."""
    if not cloud.has(EXCESS):
        return cloud
    grown = cloud.mapped(_grown, ["log_scale", "opacity_logit"], np.float32, (3,))
    return cloud.with_columns(log_scale=grown).without(EXCESS)


def by_opacity(
    cloud: Cloud, above_one: Job[Written], otherwise: Job[Written], note: str
) -> Job[Written]:
    """Return a job that reads the kept splats' opacities, and then runs the job that suits them.

    `note` tells the user what `above_one` writes.
    """

    def plan(context: PlanContext) -> Plan[Written]:
        tasks = _TASKS_PER_SLOT * context.budget.slots
        looking = Scan(cloud, ["opacity_logit"]).plan("Checking opacity", tasks, context)

        def run(workspace: Workspace) -> Written:
            if not any(looking.run(workspace, _any_above_one)):
                return workspace.execute(otherwise.plan(context))
            progress.note_once(f"Some opacities pass 1, so writing {note}.")
            return workspace.execute(above_one.plan(context))

        return Plan([looking, above_one.plan(context)], run)

    return replace(above_one, plan=plan)


def _grown(block: Block) -> Array:
    growth = _GROWTH_POWER * np.log1p(np.minimum(excess_in(block), MOST_EXCESS))[:, None]
    return np.where(growth > 0, block["log_scale"] + growth, block["log_scale"])


def _any_above_one(blocks: Iterator[Block], _: Sequence[int]) -> bool:
    return any(((excess_in(block) > 0) & block.get("keep", True)).any() for block in blocks)
