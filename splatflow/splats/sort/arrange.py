"""Put a cloud's kept splats in an order, and hand exact ranges of it to tasks."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, pairwise
from typing import Any

import numpy as np

from splatflow.core.errors import SplatflowError, suggest
from splatflow.core.sizes import batches, ceil_div
from splatflow.core.tokens import token
from splatflow.core.written import Written
from splatflow.engine.blocks import reading_of
from splatflow.engine.budget import Budget
from splatflow.engine.calls import BlockStream, Call
from splatflow.engine.job import Job
from splatflow.engine.plan import Plan, Result, Setting, Stage
from splatflow.engine.workspace.workspace import Workspace
from splatflow.formats.splat_values import Array, Block
from splatflow.formats.strided import counting
from splatflow.splats.cloud import WINDOW_ROWS, Cloud, MortonCounts
from splatflow.splats.sort.exchange import Buckets, SortedRange, SpillRun, check_repeated, spill
from splatflow.splats.sort.morton import FIRST_OUTLIER, NOT_FINITE
from splatflow.splats.sort.records import Layout, Order, Rows, kept_rows, positions_in
from splatflow.splats.sort.sizing import (
    SAMPLES_PER_BUCKET,
    SortShape,
    block_bytes,
    fit_sizes,
    range_bytes,
)
from splatflow.splats.sort.survey import CloudSurvey, survey_blocks
from splatflow.splats.sort.tight import tighten
from splatflow.storage.location import Location
from splatflow.storage.requests import requests_to_read, requests_to_write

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


def check_order(order: str) -> None:
    if order not in ORDERS:
        raise SplatflowError(f"There is no order {order!r}. {suggest(str(order), ORDERS)}")


def _shared_out(count: int, budget: Budget, most: int) -> list[range]:
    return batches(count, min(ceil_div(count, _TASKS_PER_SLOT * budget.slots), most) or 1)


class Arrangement:
    """A cloud in an order. Making one computes nothing."""

    count: int
    """Kept splats. Until the survey has run, filters are taken to keep all that they may."""
    dropped: dict[str, int]
    morton: MortonCounts | None
    """Where outliers and lost positions begin, once sorted."""

    def __init__(self, cloud: Cloud, order: str, sink: Sink, *, expects_drops: bool = True) -> None:
        """Without `expects_drops`, the filters are a precaution, and no reason to plan a sort."""
        check_order(order)
        self.cloud, self.order, self.sink = cloud, order, sink
        self._live, skipped = cloud.live_blocks()
        self._starts = np.cumsum([0, *(cloud.rows[block] for block in self._live)])
        self.count, self.dropped = int(self._starts[-1]), dict(cloud.dropped)
        for each in cloud.filters if skipped else ():
            self.dropped[each.name] = cloud.dropped.get(each.name, 0) + skipped[each.name]
        self.is_counted = cloud.is_counted
        if not self.count:
            raise self._nothing_to_write()
        # A stored order serves unless a filter drops something, which would change the grid.
        self.morton = cloud.morton if order != "keep" and not skipped else None
        self._may_sort = order != "keep" and (self.morton is None or bool(cloud.filters))
        self.sorts = self._may_sort and (self.morton is None or expects_drops)
        names = [*(f"keep {index}" for index in range(len(cloud.filters) - 1)), "keep"]
        self._masks = {name: each.kept for name, each in zip(names, cloud.filters, strict=False)}
        self._contents = cloud.kept_blocks(sink.layout.variables)
        self._kept_before = self._starts
        self._runs: Location | Array | None = None

    @property
    def identity(self) -> tuple[str, str, list[str]]:
        """What decides the rows and their order."""
        return self._contents.name, self.order, [each.name for each in self.cloud.filters]

    def job(
        self, destination: Location, then: Callable[[Setting], Plan[Written]], **more: Any
    ) -> Job[Written]:
        """Return the job of a writer, which `then` plans as `plan` says."""
        more = {"identity": self.identity, "inputs": self.cloud.inputs, "sorts": self.sorts, **more}
        more.setdefault(
            "expected", lambda _: self.cloud.stand_in(requests=requests_to_read(destination))
        )
        return Job(partial(self.plan, then=then), destination=destination, **more)

    def written(self, count: int | None = None) -> Written:
        """Return a writer's result, short of what its job adds. Any fewer splats were invalid."""
        count, dropped = self.count if count is None else count, dict(self.dropped)
        if count < self.count:
            dropped["invalid"] = dropped.get("invalid", 0) + self.count - count
        return Written(path="", count=count, bytes=0, dropped=dropped)

    def plan(self, setting: Setting, then: Callable[[Setting], Plan[Result]]) -> Plan[Result]:
        """Plan the survey, and what follows it.

        `then` plans that from `count` and `ranges`: now, and again once the survey has counted.
        """
        surveyed = self.cloud.blocks(["position"] * self._may_sort, self._masks)
        is_needed = self._may_sort or bool(self._masks)
        self._reading = reading = reading_of([self._contents, *[surveyed] * is_needed])
        self._setting, budget = setting, setting.budget
        self._shape = self._sort_shape()
        self._surveyed_sizes = fit_sizes(self._shape, budget)
        self._resize()
        groups = _shared_out(len(self._live), budget, _MOST_BLOCKS_PER_SURVEY) if is_needed else []
        requests = reading.requests(1, len(self._live)) if is_needed else 0
        stage = self._reading_stage(
            "Surveying", groups, block_bytes(self._shape), requests=requests
        )
        sharing = reading.plan(setting, self._sizes.read_bytes - block_bytes(self._shape))

        def run(workspace: Workspace) -> Result:
            sharing.run(workspace)
            if is_needed:
                self._take(CloudSurvey.joined(workspace.run(stage, self._survey_call)))
            return workspace.execute(then(setting))

        return Plan([sharing, stage, replace(then(setting), provisional=not self.is_counted)], run)

    def ranges(self, name: str, whole_bytes: int = 0, **figures: Any) -> Plan[list[Any]]:
        """Plan any sort, and a stage with these `figures` and a task for each range of rows.

        `run(workspace, function, *args)` returns `function(rows, *args)` for each. With
        `whole_bytes` there is one range, whose task holds that much more.
        """
        setting, sizes, scratch = self._setting, self._sizes, self._setting.scratch
        ranges = self.spans(whole=whole_bytes > 0)
        shape = replace(self._shape, rows=self.count) if whole_bytes else self._shape
        peak = range_bytes(shape, len(ranges[0]), sizes.bucket_rows) + whole_bytes
        requests = figures.pop("requests", 0)
        if not self.sorts:
            requests += self._reading.requests(0, sum(len(self._blocks_of(at)) for at in ranges))
            stage = self._reading_stage(name, ranges, peak, requests=requests, **figures)
            return Plan([stage], partial(self._run, None, stage))
        runs = list(_groups(np.diff(self._kept_before).tolist(), sizes.run_rows))
        row_bytes, held = 4 * self.sink.layout.words, sizes.index_bytes
        tasks = max(
            setting.budget.slots * sizes.read_bytes, min(setting.budget.slots, len(ranges)) * peak
        )
        spills = (
            setting.on_cluster
            or self.count > _MOST_ROWS_HELD
            or self.count * row_bytes + held + self._reading.held_bytes + tasks
            > setting.budget.most_bytes
        )
        held += 0 if spills else self.count * row_bytes
        sizes_of_runs = [
            row_bytes * int(self._kept_before[run[-1] + 1] - self._kept_before[run[0]])
            for run in runs
        ]
        sorting = self._reading_stage(
            "Sorting",
            # A task writes several runs, since a short one costs a scheduler a third of its work.
            [
                runs[at.start : at.stop]
                for at in _shared_out(len(runs), setting.budget, _MOST_RUNS_PER_TASK)
            ],
            sizes.read_bytes,
            held,
            scratch_bytes=spills * sum(sizes_of_runs),
            requests=self._reading.requests(0, sum(map(len, runs)))
            + spills * sum(requests_to_write(scratch, size) for size in sizes_of_runs),
            resumable=spills,
        )
        requests += (
            spills
            * len(ranges)
            * sum(requests_to_read(scratch, size // len(ranges)) for size in sizes_of_runs)
        )
        stage = Stage(
            name,
            ranges,
            peak,
            held_bytes=held + self._reading.held_bytes,
            requests=requests,
            **figures,
        )
        return Plan([sorting, stage], partial(self._run, sorting, stage))

    def spans(self, *, whole: bool = False) -> list[range]:
        """Return the rows of each range."""
        return batches(self.count, self.count if whole else self._sizes.range_rows)

    def discard_runs(self) -> None:
        """Free the sort's scratch or memory, before the job ends."""
        if isinstance(self._runs, Location):
            self._runs.remove()
        self._runs = None

    def _sort_shape(self) -> SortShape:
        tight, budget = self.order == "tight", self._setting.budget
        tightening = tight * _TIGHTENING_BYTES * min(WINDOW_ROWS, self.count)
        read = [self.cloud.columns[name] for name in self.sink.layout.variables]
        return SortShape(
            rows=self.count,
            block_rows=max(self.cloud.rows),
            source_bytes=sum(column.row_bytes for column in read) + len(self._masks),
            record_bytes=4 * self.sink.layout.words,
            granule=math.lcm(self.sink.granule, WINDOW_ROWS if tight else 1),
            output_bytes=self.sink.row_bytes,
            fixed_bytes=self.sink.fixed_bytes + tightening,
            sorts=self._may_sort,
            remote=not self._setting.scratch.is_local,
            # An estimate for a user's steps makes tasks fewer and smaller, but refuses nothing.
            upstream_bytes=min(self._reading.block_bytes, budget.most_bytes // 2),
        )

    def _reading_stage(
        self, name: str, tasks: Sequence[Any], peak: int, held: int = 0, **figures: Any
    ) -> Stage:
        """Return a stage whose tasks make blocks, and so also hold what the user's steps do."""
        reading, most = self._reading, self._setting.budget.most_bytes
        peak = max(peak, min(peak + reading.block_bytes - self._shape.upstream_bytes, most))
        return Stage(name, tasks, peak, held_bytes=held + reading.held_bytes, **figures)

    def _stream(self, which: int, blocks: Iterable[int]) -> BlockStream:
        return self._reading.stream(which, [self._live[block] for block in blocks])

    def _survey_call(self, group: range) -> Call:
        rate, starts = (
            SAMPLES_PER_BUCKET / self._surveyed_sizes.bucket_rows,
            self._starts[group].tolist(),
        )
        return Call(survey_blocks, starts, list(self._masks), rate, blocks=self._stream(1, group))

    def _take(self, survey: CloudSurvey) -> None:
        if self._masks:
            self._count_kept(survey.kept)
        if self.sorts:
            self._buckets = Buckets.of(survey)

    def _count_kept(self, kept: Array) -> None:
        left = [self.count, *kept.sum(axis=0).tolist()]
        for each, (before, after) in zip(self.cloud.filters, pairwise(left), strict=True):
            self.dropped[each.name] = self.dropped.get(each.name, 0) + before - after
        self.count, self.is_counted = left[-1], True
        if not self.count:
            raise self._nothing_to_write()
        self._kept_before = np.cumsum([0, *kept[:, -1]])
        self.sorts = self._may_sort and not (self.morton and self.count == left[0])
        self._resize()

    def _resize(self) -> None:
        self._shape = replace(self._shape, sorts=self.sorts)
        self._sizes = fit_sizes(replace(self._shape, rows=self.count), self._setting.budget)
        if self.sorts:
            # The sample has fixed the buckets. Fewer rows still make for shorter ranges.
            range_rows = min(self._sizes.range_rows, self._surveyed_sizes.range_rows)
            self._sizes = replace(self._surveyed_sizes, range_rows=range_rows)

    def _blocks_of(self, rows: range) -> list[int]:
        kept = self._kept_before
        return [at for at in range(*_span(kept, rows)) if kept[at] < kept[at + 1]]

    def _run(
        self,
        sorting: Stage | None,
        stage: Stage,
        workspace: Workspace,
        function: Callable[..., Any],
        *args: Any,
    ) -> list[Any]:
        if sorting and self._runs is None:
            self._sort(workspace, sorting)
        cuts = self.morton if self.order == "tight" else None

        def call_for(rows: range) -> Call:
            task = _RangeTask(rows.start, len(rows), self.sink.layout, cuts, function, args)
            if self._runs is None:
                blocks = self._blocks_of(rows)
                skip = rows.start - int(self._kept_before[blocks[0]])
                return Call(task.from_blocks, skip, blocks=self._stream(0, blocks))
            first, last = _span(self._bucket_starts, rows)
            skip, offsets = (
                rows.start - int(self._bucket_starts[first]),
                self._offsets[:, first : last + 1],
            )
            return Call(
                task.from_runs,
                SortedRange(self._runs, offsets, skip, len(rows), self._buckets.grid),
            )

        return workspace.run(stage, call_for)

    def _sort(self, workspace: Workspace, stage: Stage) -> None:
        layout, firsts = self.sink.layout, [run[0] for runs in stage.tasks for run in runs]
        home: Location | Array
        if stage.scratch_bytes:
            home = workspace.folder(f"runs-{token(self.identity)[:8]}")
        else:
            home = np.empty((self.count, layout.words), np.uint32)
        numbers = {first: number for number, first in enumerate(firsts)}

        def run_of(blocks: list[int]) -> SpillRun:
            start, stop = self._kept_before[[blocks[0], blocks[-1] + 1]].tolist()
            place = (
                home / str(numbers[blocks[0]]) if isinstance(home, Location) else home[start:stop]
            )
            return SpillRun(self._starts[blocks].tolist(), stop - start, place)

        def call_for(runs: list[list[int]]) -> Call:
            blocks = self._stream(0, chain.from_iterable(runs))
            return Call(spill, [*map(run_of, runs)], layout, self._buckets, blocks=blocks)

        spilled = workspace.run(stage, call_for)
        self._runs, self._offsets = home, np.stack(list(chain.from_iterable(spilled)))
        self._bucket_starts = self._offsets.sum(axis=0, dtype=np.int64)
        if not isinstance(home, Location):
            self._offsets += self._kept_before[firsts].astype(np.uint32)[:, None]
        marks = (self._buckets.first_with(key) for key in (FIRST_OUTLIER, NOT_FINITE))
        self.morton = MortonCounts(*(int(self._bucket_starts[bucket]) for bucket in marks))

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


def _span(starts: Array, rows: range) -> tuple[int, int]:
    """Return the slice of intervals, given by their `starts`, that the rows touch."""
    return int(np.searchsorted(starts, rows.start, "right")) - 1, int(
        np.searchsorted(starts, rows.stop)
    )


def _groups(sizes: Sequence[int], most: int) -> Iterator[list[int]]:
    """Group the indices of the sizes that are not zero, in order, with totals up to `most`."""
    group: list[int] = []
    total = 0
    for index, size in enumerate(sizes):
        # The cap on blocks keeps a sparse filter from putting all the reading in one task.
        if size and group and (total + size > most or len(group) >= max(16, most // WINDOW_ROWS)):
            yield group
            group, total = [], 0
        if size:
            group.append(index)
            total += size
    yield group
