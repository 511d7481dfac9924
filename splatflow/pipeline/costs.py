"""What a step will take, gathered from the planners that the step itself will use."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from splatflow.core.errors import SplatflowError
from splatflow.core.sizes import ceil_div
from splatflow.engine.budget import Budget
from splatflow.engine.workspace.replace import FILES_PER_COPY_TASK
from splatflow.storage import pieces as assemble
from splatflow.storage.location import Location

if TYPE_CHECKING:
    import xarray as xr

    from splatflow.splats.sort.arrange import Arrangement
    from splatflow.splats.writers.common import Options
    from splatflow.terrain.exports.write import Plan

# Claims, checks and listings, whatever the job's size.
REQUESTS_PER_JOB = 60


@dataclass(frozen=True)
class Setting:
    budget: Budget
    on_cluster: bool = False
    scratch: Location | None = None
    is_spread: bool = False
    """Whether workers may be on other machines, and so cannot share a file."""

    def scratch_is_remote(self, destination: Location | None) -> bool:
        if self.scratch:
            return not self.scratch.is_local
        return self.on_cluster and destination is not None and not destination.is_local


@dataclass(frozen=True)
class Reading:
    """How a cloud reaches a step, where its stand-in cannot tell."""

    in_morton_order: bool = False
    requests_per_block: int = 0


@dataclass(frozen=True)
class Cost:
    stages: Mapping[str, int] = field(default_factory=dict)
    """Tasks, by stage."""
    task_bytes: int = 0
    held_bytes: int = 0
    """What a local run keeps in memory between stages."""
    scratch_bytes: int = 0
    output_bytes: int = 0
    requests: int = 0
    """To object storage and web servers."""

    @property
    def tasks(self) -> int:
        return sum(self.stages.values())

    def followed_by(self, stages: Mapping[str, int], task_bytes: int, scratch_bytes: int) -> "Cost":
        return replace(
            self,
            stages={**self.stages, **stages},
            task_bytes=max(self.task_bytes, task_bytes),
            scratch_bytes=self.scratch_bytes + scratch_bytes,
        )

    def peak_bytes(self, setting: Setting) -> int:
        """Return the most that the process holds, or each worker of a cluster."""
        budget = setting.budget
        fitting = budget.most_bytes // max(self.task_bytes, budget.task_bytes, 1)
        at_once = budget.sharers if setting.on_cluster else max(1, min(budget.slots, fitting))
        at_once = min(at_once, max(self.stages.values(), default=0))
        return budget.overhead + at_once * self.task_bytes + self.held_bytes


def cost_of_arranging(
    arrangement: "Arrangement",
    stage: str,
    setting: Setting,
    reading: Reading,
    *,
    remote: bool,
    tasks: int | None = None,
) -> Cost:
    """Return the cost of the sort, if there is one, and of a `stage` over its ranges."""
    from splatflow.splats.sort import sizing as plan
    from splatflow.splats.sort.arrange import sorting_tasks

    arrangement.sorts &= not reading.in_morton_order
    budget, rows, work = setting.budget, arrangement.count, arrangement.work(remote)
    sizes = plan.plan(work, budget, arrangement.sink.least_range)
    surveys = len(arrangement.survey_groups(budget))
    runs = len(arrangement.run_groups(sizes)) if work.sorts else 0
    ranges = tasks or ceil_div(rows, sizes.range_rows)
    spills = arrangement.spills(budget, setting.on_cluster, sizes)
    records = rows * work.record_bytes * work.sorts
    blocks_read = arrangement.block_count * (1 + bool(surveys)) + (0 if work.sorts else ranges)
    exchange = runs + sizes.scratch_reads(rows) if spills and remote else 0
    stages = {"Surveying": surveys, "Sorting": len(sorting_tasks(runs, budget)), stage: ranges}
    return Cost(
        {name: count for name, count in stages.items() if count},
        task_bytes=max(sizes.read_bytes, sizes.write_bytes),
        held_bytes=0 if setting.on_cluster else sizes.index_bytes + (0 if spills else records),
        scratch_bytes=records if spills else 0,
        requests=blocks_read * reading.requests_per_block + exchange,
    )


def cost_of_writing(
    cloud: "xr.Dataset",
    destination: Location,
    options: "Options",
    setting: Setting,
    reading: Reading | None = None,
    *,
    exact: bool = True,
) -> Cost:
    """Return the cost of `write_cloud` if every splat is kept. Unless `exact`, fewer may be."""
    from splatflow.splats.edits.filters import drop_invalid
    from splatflow.splats.writers.write import writer_for

    writer = writer_for(destination, options)
    arrangement, row_bytes = writer.estimate(cloud, options)
    try:
        outline = writer.outline(cloud.drop_vars("keep", errors="ignore"), options)
        setting.budget.require(outline.task_bytes, f"writing {destination}")
    except SplatflowError:
        if exact:
            raise
        # Few enough may be left, which a writer allows for in a cloud with a mask.
        outline = writer.outline(drop_invalid(cloud), options)
        outline = outline._replace(task_bytes=setting.budget.most_bytes)
    remote = setting.scratch_is_remote(destination)
    cost = cost_of_arranging(
        arrangement,
        outline.stage,
        setting,
        reading or Reading(),
        remote=remote,
        tasks=outline.tasks,
    )
    cost = cost.followed_by(outline.later, outline.task_bytes, outline.scratch_bytes)
    cost = replace(cost, output_bytes=round(arrangement.count * row_bytes))
    return _delivered(cost, destination, outline.files, setting, cost.stages[outline.stage])


def cost_of_terrain(plan: "Plan", setting: Setting, reading: Reading) -> Cost:
    destination = plan.export.destination
    setting.budget.require(plan.task_bytes, f"writing {destination}")
    requests = plan.source.array.npartitions * reading.requests_per_block
    cost = Cost(plan.stages, plan.task_bytes, 0, plan.scratch_bytes, plan.output_bytes, requests)
    return _delivered(cost, destination, plan.export.files, setting, cost.tasks)


def _delivered(
    cost: Cost, destination: Location, files: int, setting: Setting, makers: int
) -> Cost:
    """Add what `Job` does to put `files` files, made by `makers` tasks, in their place."""
    stages, scratch, task_bytes = dict(cost.stages), cost.scratch_bytes, cost.task_bytes
    to_output = to_scratch = 0
    if files > 1:
        # Each file is staged, and then copied on the server.
        to_output = 2 * files
        if not destination.is_local:
            stages["Publishing"] = ceil_div(files - 1, FILES_PER_COPY_TASK)
    elif "Joining" in stages or setting.is_spread or not destination.is_local:
        # A writer that joins its pieces anyway has counted their scratch.
        scratch += 0 if stages.pop("Joining", 0) else cost.output_bytes
        step = assemble.part_bytes(cost.output_bytes)
        to_output = ceil_div(cost.output_bytes, step)
        # A task leaves up to three pieces, each written once and read once or twice.
        to_scratch = 6 * makers + to_output
        if destination.is_s3 and to_output > 1:
            stages["Uploading"], task_bytes = to_output, max(task_bytes, 4 * step)
        else:
            stages["Joining"] = 1
    requests = cost.requests
    if not destination.is_local:
        requests += REQUESTS_PER_JOB + to_output
    if setting.scratch_is_remote(destination):
        # Every task records that it has finished.
        requests += REQUESTS_PER_JOB + to_scratch + sum(stages.values())
    return replace(
        cost, stages=stages, task_bytes=task_bytes, scratch_bytes=scratch, requests=requests
    )
