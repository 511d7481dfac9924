"""`min_kept`: fail a job whose filter keeps too little."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from splatflow.core.arguments import number_between
from splatflow.core.errors import SplatflowError
from splatflow.engine.job import Job, gathered
from splatflow.engine.plan import Plan, PlanContext
from splatflow.engine.workspace.workspace import Workspace
from splatflow.formats.splat_values import Block
from splatflow.splats.cloud import Cloud
from splatflow.splats.scan import Scan

_TASKS_PER_SLOT = 3


def gated(filtered: Cloud | Job[Cloud], min_kept: float | None) -> Cloud | Job[Cloud]:
    """Return a filter's result, or with `min_kept` a job that first counts what it keeps."""
    if min_kept is None:
        return filtered
    least = number_between("min_kept, a share,", min_kept, 0, 1)
    return gathered([filtered], lambda clouds: _counting(clouds[0], least), inputs=filtered.inputs)


def _counting(cloud: Cloud, least: float) -> Job[Cloud]:
    *earlier, last = cloud.filters
    before = replace(cloud, filters=tuple(earlier)).with_columns(passes=last.kept)

    def plan(context: PlanContext) -> Plan[Cloud]:
        tasks = _TASKS_PER_SLOT * context.budget.slots
        counting = Scan(before, ["passes"]).plan("Counting", tasks, context)

        def run(workspace: Workspace) -> Cloud:
            given, kept = np.sum(counting.run(workspace, _counts), axis=0).tolist()
            if kept < least * given:
                raise SplatflowError(
                    f"The filter {last.name} keeps {kept:,} of {given:,} splats "
                    f"({kept / given:.2%}), and min_kept asks for {least:.2%}."
                )
            return cloud

        return Plan([counting], run)

    return Job(plan, inputs=cloud.inputs, expected=lambda _: cloud)


def _counts(blocks: Iterator[Block], _: Sequence[int]) -> tuple[int, int]:
    given = kept = 0
    for block in blocks:
        given += int(block["keep"].sum()) if "keep" in block else len(block["passes"])
        kept += int(block["passes"].sum())
    return given, kept
