"""Put a cloud's kept splats in an order, and hand exact ranges of it to tasks."""

import dataclasses
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import xarray as xr

from splatflow.core.errors import SplatflowError, suggest
from splatflow.core.sizes import ceil_div
from splatflow.engine.budget import Budget
from splatflow.engine.calls import Blocks, Call
from splatflow.engine.runner import Runner
from splatflow.formats.splat_values import Array, Block
from splatflow.formats.strided import counting
from splatflow.splats import keep
from splatflow.splats.blocks import aligned, row_bytes, zipped
from splatflow.splats.skipping import without_empty_blocks
from splatflow.splats.sort import sizing as plan
from splatflow.splats.sort.exchange import Buckets, SortedRange, SpillRun, check_repeated, spill
from splatflow.splats.sort.morton import FIRST_OUTLIER, NOT_FINITE
from splatflow.splats.sort.records import Layout, Order, Rows, kept_rows, positions_in
from splatflow.splats.sort.survey import CloudSurvey, survey_blocks
from splatflow.splats.sort.tight import tighten
from splatflow.splats.sources.store import MortonCounts, morton_counts
from splatflow.storage.location import Location

ORDERS = ("tight", "morton", "keep")

_TASKS_PER_SLOT = 8
_MOST_BLOCKS_PER_SURVEY, _MOST_RUNS_PER_TASK = 256, 16
_TIGHTENING_BYTES = 40
# A record's index has 32 bits.
_MOST_ROWS_HELD = 2**32 - 1


@dataclass(frozen=True)
class Sink:
    """What a writer asks of the ranges that it is handed."""

    layout: Layout
    granule: int = 1
    """Ranges start at multiples of this."""
    row_bytes: int = 0
    """What the writer's task adds for each row of its range."""
    fixed_bytes: int = 0
    """What it adds however long its range is."""
    least_range: int = 1
    """The longest range that it will ask for by itself, if it does not leave that to the plan."""


def sorting_tasks(runs: int, budget: Budget) -> list[range]:
    """Return the runs that each task writes. A short one costs a scheduler a third of its work."""
    return _shared_out(runs, budget, _MOST_RUNS_PER_TASK)


def _shared_out(count: int, budget: Budget, most: int) -> list[range]:
    step = min(ceil_div(count, _TASKS_PER_SLOT * budget.slots), most) or 1
    return [range(at, min(at + step, count)) for at in range(0, count, step)]


def check_order(order: str) -> None:
    if order not in ORDERS:
        raise SplatflowError(f"There is no order {order!r}. {suggest(str(order), ORDERS)}")


class Arrangement:
    """A checked cloud in an order. Making one computes nothing: call `survey`, then `run`."""

    count: int
    """Kept splats, once surveyed."""
    dropped: dict[str, int]
    morton: MortonCounts | None
    """Where outliers and lost positions begin, once sorted."""

    def __init__(self, cloud: xr.Dataset, order: str, sink: Sink) -> None:
        check_order(order)
        cloud = without_empty_blocks(cloud)
        self.order, self.sink = order, sink
        self.count, self.dropped = cloud.sizes["splat"], keep.already_dropped(cloud)
        if not self.count:
            raise self._nothing_to_write()
        steps = keep.steps_of(cloud)
        # A stored order serves unless a filter drops something, which would change the grid.
        self.morton = None if order == "keep" else morton_counts(cloud)
        self.sorts = order != "keep" and (self.morton is None or bool(steps))
        self._filters = [step.name for step in steps]
        self._masks = [*(f"keep {index}" for index in range(len(steps) - 1)), "keep"][: len(steps)]
        variables = {name: cloud.variables[name] for name in sink.layout.variables}
        masks = {mask: step.kept for mask, step in zip(self._masks, steps, strict=True)}
        self._arrays = aligned({**variables, **masks})
        self._contents = zipped(self._arrays, [*variables, *self._masks[-1:]])
        self._starts = np.cumsum([0, *self._contents.chunks[0]])
        self._kept_before = self._starts
        self._runs: Location | Array | None = None

    @property
    def identity(self) -> tuple[str, str, list[str]]:
        """What decides the rows and their order, for `Job`."""
        return self._contents.name, self.order, self._filters

    @property
    def block_count(self) -> int:
        return len(self._starts) - 1

    def work(self, remote: bool) -> plan.SortShape:
        tight = self.order == "tight"
        tightening = tight * _TIGHTENING_BYTES * min(plan.WINDOW_ROWS, self.count)
        return plan.SortShape(
            rows=self.count,
            block_rows=max(self._contents.chunks[0]),
            source_bytes=row_bytes(self._arrays),
            record_bytes=4 * self.sink.layout.words,
            granule=math.lcm(self.sink.granule, plan.WINDOW_ROWS if tight else 1),
            output_bytes=self.sink.row_bytes,
            fixed_bytes=self.sink.fixed_bytes + tightening,
            sorts=self.sorts,
            remote=remote,
        )

    def survey_groups(self, budget: Budget) -> list[range]:
        if not (self.sorts or self._masks):
            return []
        return _shared_out(self.block_count, budget, _MOST_BLOCKS_PER_SURVEY)

    def run_groups(self, task_plan: plan.SortSizes) -> list[list[int]]:
        """Return the blocks of each run."""
        return list(_groups(np.diff(self._kept_before).tolist(), task_plan.run_rows))

    def survey(self, runner: Runner, scratch: Location) -> None:
        """Count the kept splats and plan the rest. No other arrangement may share `scratch`."""
        self._runner, self._scratch = runner, scratch
        self._work = self.work(not scratch.is_local)
        self.plan = plan.plan(self._work, runner.budget, self.sink.least_range)
        if not (groups := self.survey_groups(runner.budget)):
            return
        blocks = Blocks(zipped(self._arrays, ["position"] * self.sorts + self._masks))
        rate = plan.SAMPLES_PER_BUCKET / self.plan.bucket_rows
        calls = [
            Call(
                survey_blocks, self._starts[group].tolist(), self._masks, rate, blocks=blocks[group]
            )
            for group in groups
        ]
        survey = CloudSurvey.joined(
            runner.run("Surveying", calls, task_bytes=plan.block_bytes(self._work))
        )
        if self._masks:
            self._count_kept(survey.kept)
        if self.sorts:
            self._buckets = Buckets.of(survey)

    def _count_kept(self, kept: Array) -> None:
        left = [self.count, *kept.sum(axis=0).tolist()]
        dropped = Counter(self.dropped)
        for name, (before, after) in zip(self._filters, pairwise(left), strict=True):
            dropped[name] += before - after
        self.count, self.dropped = left[-1], dict(dropped)
        if not self.count:
            raise self._nothing_to_write()
        self._kept_before = np.cumsum([0, *kept[:, -1]])
        budget, least_range = self._runner.budget, self.sink.least_range
        if self.morton and self.count == left[0]:
            self.sorts = False
            self._work = dataclasses.replace(self._work, sorts=False)
            self.plan = plan.plan(self._work, budget, least_range)
        else:
            # Fewer rows make for shorter ranges, which keeps every slot busy.
            fewer = plan.plan(dataclasses.replace(self._work, rows=self.count), budget, least_range)
            range_rows = min(self.plan.range_rows, fewer.range_rows)
            self.plan = dataclasses.replace(self.plan, range_rows=range_rows)

    def spills(self, budget: Budget, on_cluster: bool, task_plan: plan.SortSizes) -> bool:
        """Whether the records go through scratch, where they could not wait in this process."""
        tasks = budget.slots * max(task_plan.read_bytes, task_plan.write_bytes)
        held = self.count * 4 * self.sink.layout.words + task_plan.index_bytes
        fits = held + tasks <= budget.most_bytes and self.count <= _MOST_ROWS_HELD
        return self.sorts and (on_cluster or not fits)

    @property
    def scratch_bytes(self) -> int:
        spills = self.spills(self._runner.budget, self._runner.cluster is not None, self.plan)
        return self.count * 4 * self.sink.layout.words * spills

    def run(
        self,
        stage: str,
        function: Callable[..., Any],
        *args: Any,
        ranges: Sequence[tuple[int, int]] | None = None,
    ) -> list[Any]:
        """Return `function(rows, *args)` for each range, by default the plan's."""
        step = self.plan.range_rows
        if ranges is None:
            ranges = [
                (start, min(start + step, self.count)) for start in range(0, self.count, step)
            ]
        if self.sorts and self._runs is None:
            self._spill()
        blocks = None if self.sorts else Blocks(self._contents)
        cuts = self.morton if self.order == "tight" else None
        calls = []
        for start, stop in ranges:
            task = _RangeTask(start, stop - start, self.sink.layout, cuts, function, args)
            if blocks is None:
                calls.append(Call(task.from_runs, self._sorted_range(start, stop)))
            else:
                first, last = _span(self._kept_before, start, stop)
                filled = [
                    i for i in range(first, last) if self._kept_before[i] < self._kept_before[i + 1]
                ]
                skip = start - int(self._kept_before[first])
                calls.append(Call(task.from_blocks, skip, blocks=blocks[filled]))
        longest = max(stop - start for start, stop in ranges)
        peak = plan.range_bytes(self._work, longest, self.plan.bucket_rows)
        return self._runner.run(stage, calls, task_bytes=peak)

    def _spill(self) -> None:
        layout, groups = self.sink.layout, self.run_groups(self.plan)
        edges = [*self._kept_before[[group[0] for group in groups]].tolist(), self.count]
        folder = self._scratch / "runs"
        held = None if self.scratch_bytes else np.empty((self.count, layout.words), np.uint32)
        runs = [
            SpillRun(
                self._starts[group].tolist(),
                stop - start,
                folder / str(number) if held is None else held[start:stop],
            )
            for number, (group, (start, stop)) in enumerate(
                zip(groups, pairwise(edges), strict=True)
            )
        ]
        blocks, calls = Blocks(self._contents), []
        for task in sorting_tasks(len(runs), self._runner.budget):
            read = blocks[[block for run in task for block in groups[run]]]
            some = runs[task.start : task.stop]
            calls.append(Call(spill, some, layout, self._buckets, blocks=read))
        spilled = self._runner.run(
            "Sorting", calls, task_bytes=self.plan.read_bytes, resumable=held is None
        )
        self._runs = folder if held is None else held
        self._offsets = np.stack([offsets for some in spilled for offsets in some])
        self._bucket_starts = self._offsets.sum(axis=0, dtype=np.int64)
        if held is not None:
            self._offsets += np.array(edges[:-1], np.uint32)[:, None]
        marks = (self._buckets.first_with(key) for key in (FIRST_OUTLIER, NOT_FINITE))
        self.morton = MortonCounts(*(int(self._bucket_starts[bucket]) for bucket in marks))

    def _sorted_range(self, start: int, stop: int) -> SortedRange:
        assert self._runs is not None
        first, last = _span(self._bucket_starts, start, stop)
        skip = start - int(self._bucket_starts[first])
        offsets = self._offsets[:, first : last + 1]
        return SortedRange(self._runs, offsets, skip, stop - start, self._buckets.grid)

    def _nothing_to_write(self) -> SplatflowError:
        if not any(self.dropped.values()):
            return SplatflowError("The cloud is empty: there are no splats to write.")
        causes = ", ".join(f"{name} dropped {count:,}" for name, count in self.dropped.items())
        return SplatflowError(
            f"The filters keep nothing: {causes}. Loosen them; `splatflow info` gives the bounds."
        )


@dataclass(frozen=True)
class _RangeTask:
    start: int
    count: int
    layout: Layout
    tight: MortonCounts | None
    function: Callable[..., Any]
    args: tuple[Any, ...]

    def from_runs(self, where: SortedRange) -> Any:
        return self._finish(*where.load(self.layout.words))

    def from_blocks(self, blocks: Iterator[Block], skip: int) -> Any:
        records, slots, done = (
            np.empty((self.count, self.layout.words), np.uint32),
            counting(self.count),
            0,
        )
        for block in blocks:
            rows = kept_rows(block)[skip : skip + self.count - done]
            self.layout.pack(block, rows, records, slots[done : done + len(rows)])
            skip, done = 0, done + len(rows)
            del block
        check_repeated(self.count, done)
        return self._finish(records, Order(slots))

    def _finish(self, records: Array, order: Order) -> Any:
        if self.tight:
            bulk, finite = (count - self.start for count in self.tight)
            order = order.with_each_window(
                lambda at, window: tighten(positions_in(records), window, bulk - at, finite - at)
            )
        return self.function(Rows(self.start, records, order, self.layout), *self.args)


def _span(starts: Array, start: int, stop: int) -> tuple[int, int]:
    """Return the slice of intervals, given by their `starts`, that rows `start` to `stop` touch."""
    return int(np.searchsorted(starts, start, "right")) - 1, int(np.searchsorted(starts, stop))


def _groups(sizes: Sequence[int], most: int) -> Iterator[list[int]]:
    """Group the indices of the sizes that are not zero, in order, with totals up to `most`."""
    group: list[int] = []
    total = 0
    for index, size in enumerate(sizes):
        # The cap on blocks keeps a sparse filter from putting all the reading in one task.
        if (
            size
            and group
            and (total + size > most or len(group) >= max(16, most // plan.WINDOW_ROWS))
        ):
            yield group
            group, total = [], 0
        if size:
            group.append(index)
            total += size
    yield group
