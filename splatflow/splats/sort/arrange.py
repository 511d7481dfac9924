"""Filter and sort a cloud out of core, and give each of a writer's tasks a range of rows."""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, pairwise
from typing import Any

import numpy as np

from splatflow.core.arguments import choice
from splatflow.core.errors import SplatflowError
from splatflow.core.sizes import batches, ceil_div, packed, touched
from splatflow.core.tokens import token
from splatflow.core.written import Written
from splatflow.engine.blocks import reading_of
from splatflow.engine.budget import Budget
from splatflow.engine.calls import BlockStream, Call
from splatflow.engine.job import Job
from splatflow.engine.plan import Plan, PlanContext, Result, Stage
from splatflow.engine.workspace.workspace import Workspace
from splatflow.formats.splat_values import Array
from splatflow.splats.cloud import WINDOW_ROWS, Cloud, MortonCounts, RandomAccess
from splatflow.splats.sort.exchange import Buckets, SortedRange, SpillRun, new_records, spill
from splatflow.splats.sort.morton import FIRST_OUTLIER, NOT_FINITE
from splatflow.splats.sort.ranges import RangeTask
from splatflow.splats.sort.records import Layout
from splatflow.splats.sort.rereading import LEAST_RECORD_BYTES, Rereading, is_coherent
from splatflow.splats.sort.sizing import (
    SAMPLES_PER_BUCKET,
    SortShape,
    block_bytes,
    fit_sizes,
    range_bytes,
)
from splatflow.splats.sort.survey import CloudSurvey, Tallying, survey_blocks
from splatflow.storage.location import Location
from splatflow.storage.requests import requests_to_read, requests_to_write

ORDERS = ("tight", "morton", "keep")

_TASKS_PER_SLOT, _TALLIES_PER_SLOT, _MOST_TALLIES = 8, 2, 16
_MOST_BLOCKS_PER_SURVEY, _MOST_RUNS_PER_TASK = 256, 16
_TIGHTENING_BYTES = 40
# A record's index has 32 bits.
_MOST_ROWS_HELD = 2**32 - 1


@dataclass(frozen=True)
class Sink:
    """A writer's needs: its record layout, the alignment of its ranges and its memory."""

    layout: Layout
    granule: int = 1
    """Ranges start at multiples of this."""
    row_bytes: int = 0
    """What the writer's task adds for each row of its range."""
    fixed_bytes: int = 0
    """What it adds however long its range is."""
    new_tally: Callable[[], Tallying] | None = None
    """Has the survey read all the layout's variables, into a tally for each of its tasks."""
    tally_bytes: int = 0
    streams: bool = False
    """Whether its task can take `StreamedRows`, which spares unsorted rows a copy."""


def _shared_out(count: int, budget: Budget, most: int) -> list[range]:
    return batches(count, min(ceil_div(count, _TASKS_PER_SLOT * budget.slots), most) or 1)


class Arrangement:
    """A cloud's kept splats in a chosen order. Making one computes nothing."""

    count: int
    """Kept splats. Until the survey has run, filters are taken to keep all that they may."""
    dropped: dict[str, int]
    morton: MortonCounts | None
    """Where outliers and lost positions begin, once sorted."""
    tallies: list[Any]
    """The sink's, once surveyed."""

    def __init__(self, cloud: Cloud, order: str, sink: Sink, *, expects_drops: bool = True) -> None:
        """Without `expects_drops`, the filters are a precaution, and no reason to plan a sort."""
        choice("order", order, ORDERS)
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
        self._runs: Location | Array | Rereading | None = None
        self._are_ranges_resumable = True

    @property
    def identity(self) -> tuple[str, str, list[str]]:
        """What decides the rows and their order."""
        return self._contents.name, self.order, [each.name for each in self.cloud.filters]

    def job(
        self, destination: Location, then: Callable[[PlanContext], Plan[Written]], **more: Any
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

    def plan(
        self, context: PlanContext, then: Callable[[PlanContext], Plan[Result]]
    ) -> Plan[Result]:
        """Plan the survey, and what follows it.

        `then` plans that from `count` and `ranges`: now, and again once the survey has counted.
        """
        names = self.sink.layout.variables if self.sink.new_tally else ["position"] * self._may_sort
        surveyed, is_needed = self.cloud.blocks(names, self._masks), bool(names or self._masks)
        self._reading = reading = reading_of([self._contents, *[surveyed] * is_needed])
        self._context, budget = context, context.budget
        self._shape = self._sort_shape()
        self._surveyed_sizes = fit_sizes(self._shape, budget)
        self._resize()
        groups = _shared_out(len(self._live), budget, _MOST_BLOCKS_PER_SURVEY) if is_needed else []
        if self.sink.new_tally:
            tasks = min(_TALLIES_PER_SLOT * budget.slots, _MOST_TALLIES)
            groups = batches(len(self._live), ceil_div(len(self._live), tasks))
        requests = reading.requests(1, len(self._live)) if is_needed else 0
        peak = block_bytes(self._shape)
        held = len(groups) * self.sink.tally_bytes
        stage = self._reading_stage("Surveying", groups, peak, held, requests=requests)
        sharing = reading.plan(context, self._sizes.read_bytes - peak)

        def run(workspace: Workspace) -> Result:
            sharing.run(workspace)
            if is_needed:
                survey = CloudSurvey.joined(workspace.run(stage, self._survey_call))
                self.tallies = survey.tallies
                if self._masks:
                    self._count_kept(survey.kept)
                if self.sorts:
                    self._buckets = Buckets.of(survey)
            return workspace.execute(then(context))

        return Plan([sharing, stage, replace(then(context), provisional=not self.is_counted)], run)

    def ranges(
        self, name: str, whole_bytes: int = 0, requests: int = 0, held_bytes: int = 0, **more: Any
    ) -> Plan[list[Any]]:
        """Plan any sort, and a stage with `more` figures and a task for each range of rows.

        `run(workspace, function, *args)` returns `function(rows, *args)` for each. With
        `whole_bytes` there is one range, whose task holds that much more. `held_bytes` is what the
        results come to.
        """
        context, sizes, scratch = self._context, self._sizes, self._context.scratch
        ranges = self.spans(whole=whole_bytes > 0)
        shape = replace(self._shape, rows=self.count) if whole_bytes else self._shape
        peak = range_bytes(shape, len(ranges[0]), sizes.bucket_rows) + whole_bytes
        if not self.sorts:
            requests += self._reading.requests(0, sum(len(self._blocks_of(at)) for at in ranges))
            stage = self._reading_stage(name, ranges, peak, held_bytes, requests=requests, **more)
            return Plan([stage], partial(self._run, None, stage))
        held = held_bytes + sizes.index_bytes + self._reading.held_bytes
        records, slots = self.count * self._shape.record_bytes, context.budget.slots
        tasks = max(slots * sizes.read_bytes, min(slots, len(ranges)) * peak)
        fits = records + held + tasks <= context.budget.most_bytes and self.count <= _MOST_ROWS_HELD
        spills = context.on_cluster or not fits
        # The cap on blocks keeps a sparse filter from putting all the reading in one task.
        lengths, cap = np.diff(self._kept_before).tolist(), max(16, sizes.run_rows // WINDOW_ROWS)
        runs = packed(lengths, sizes.run_rows, np.flatnonzero(lengths).tolist(), cap)
        files = [self._shape.record_bytes * len(self._rows_of(run)) for run in runs if spills]
        writes = sum(requests_to_write(scratch, size) for size in files)
        requests += len(ranges) * sum(requests_to_read(scratch, n // len(ranges)) for n in files)
        # A task writes several runs, since a short one costs a scheduler a third of its work.
        groups = _shared_out(len(runs), context.budget, _MOST_RUNS_PER_TASK)
        sorting = Stage(
            "Sorting",
            [runs[at.start : at.stop] for at in groups],
            self._with_upstream(sizes.read_bytes),
            held_bytes=held + (0 if spills else records),
            scratch_bytes=sum(files),
            requests=self._reading.requests(0, sum(map(len, runs))) + writes,
            resumable=spills,
        )
        stage = Stage(name, ranges, peak, held_bytes=sorting.held_bytes, requests=requests, **more)
        return Plan([sorting, stage], partial(self._run, sorting, stage))

    def spans(self, *, whole: bool = False) -> list[range]:
        """Return the rows of each range."""
        return batches(self.count, self.count if whole else self._sizes.range_rows)

    def discard_runs(self) -> None:
        """Free the sort's memory before the job ends, and its scratch unless a rerun needs that."""
        if isinstance(self._runs, Location) and self._are_ranges_resumable:
            self._runs.remove()
        self._runs = None

    def _sort_shape(self) -> SortShape:
        tight, budget = self.order == "tight", self._context.budget
        if tight:  # A first run compiles ahead what is imported, and this kernel is a large one.
            import splatflow.splats.sort.tight  # noqa: F401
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
            remote=not self._context.scratch.is_local,
            # An estimate for a user's steps makes tasks fewer and smaller, but refuses nothing.
            upstream_bytes=min(self._reading.block_bytes, budget.most_bytes // 2),
        )

    def _with_upstream(self, peak: int) -> int:
        """A task that makes blocks also holds what the user's steps do."""
        extra = self._reading.block_bytes - self._shape.upstream_bytes
        return max(peak, min(peak + extra, self._context.budget.most_bytes))

    def _reading_stage(
        self, name: str, tasks: Sequence[Any], peak: int, held: int = 0, **more: Any
    ) -> Stage:
        held += self._reading.held_bytes
        return Stage(name, tasks, self._with_upstream(peak), held_bytes=held, **more)

    def _stream(self, which: int, blocks: Iterable[int]) -> BlockStream:
        return self._reading.stream(which, [self._live[block] for block in blocks])

    def _survey_call(self, group: range) -> Call:
        rate = SAMPLES_PER_BUCKET / self._surveyed_sizes.bucket_rows
        starts = self._starts[group].tolist()
        given = starts, list(self._masks), rate, self.sink.new_tally
        return Call(survey_blocks, *given, blocks=self._stream(1, group))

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
        self._sizes = fit_sizes(replace(self._shape, rows=self.count), self._context.budget)
        if self.sorts:
            # The sample has fixed the buckets. Fewer rows still make for shorter ranges.
            range_rows = min(self._sizes.range_rows, self._surveyed_sizes.range_rows)
            self._sizes = replace(self._surveyed_sizes, range_rows=range_rows)

    def _blocks_of(self, rows: range) -> list[int]:
        kept = self._kept_before
        return [at for at in touched(kept, rows) if kept[at] < kept[at + 1]]

    def _rows_of(self, blocks: list[int]) -> range:
        return range(self._kept_before[blocks[0]], self._kept_before[blocks[-1] + 1])

    def _run(
        self,
        sorting: Stage | None,
        stage: Stage,
        workspace: Workspace,
        function: Callable[..., Any],
        *args: Any,
    ) -> list[Any]:
        if sorting and self._runs is None:
            self._sort(workspace, sorting, len(stage.tasks))
        self._are_ranges_resumable &= stage.resumable
        cuts = self.morton if self.order == "tight" else None

        def call_for(rows: range) -> Call:
            task = RangeTask(rows, self.sink.layout, cuts, function, args, self.sink.streams)
            if self._runs is None:
                blocks = self._blocks_of(rows)
                skip = rows.start - int(self._kept_before[blocks[0]])
                return Call(task.from_blocks, skip, blocks=self._stream(0, blocks))
            buckets = touched(self._bucket_starts, rows)
            skip = rows.start - int(self._bucket_starts[buckets.start])
            offsets = self._offsets[:, buckets.start : buckets.stop + 1]
            where = SortedRange(self._runs, offsets, skip, len(rows), self._buckets.grid)
            return Call(task.from_runs, where)

        return workspace.run(stage, call_for)

    def _to_reread(self, ranges: int) -> RandomAccess | None:
        """Return the file to read again, if that is cheaper than holding its records."""
        file = self.cloud.details(RandomAccess, self.cloud.with_excess(self.sink.layout.variables))
        is_large = self.count * self._shape.record_bytes >= LEAST_RECORD_BYTES and ranges > 1
        is_dense = self._starts[-1] == self.cloud.count <= min(2 * self.count, _MOST_ROWS_HELD)
        if not (file and is_large and is_dense):
            return None
        range_of = partial(self._buckets.range_of, ranges=ranges)
        return file if is_coherent(file, self.cloud.count, range_of) else None

    def _sort(self, workspace: Workspace, stage: Stage, ranges: int) -> None:
        layout, all_runs = self.sink.layout, list(chain.from_iterable(stage.tasks))
        firsts, file = [run[0] for run in all_runs], None
        home: Location | Array
        if stage.scratch_bytes:
            home = workspace.folder(f"runs-{token(self.identity)[:8]}")
        else:
            file = self._to_reread(ranges)
            home = new_records(self.count, None if file else layout)

        def run_of(blocks: list[int]) -> SpillRun:
            rows, name = self._rows_of(blocks), str(bisect_left(firsts, blocks[0]))
            place = home / name if isinstance(home, Location) else home[rows.start : rows.stop]
            return SpillRun(self._starts[blocks].tolist(), len(rows), place)

        def call_for(runs: list[list[int]]) -> Call:
            blocks = self._stream(0, chain.from_iterable(runs))
            given = [*map(run_of, runs)], None if file else layout, self._buckets
            return Call(spill, *given, blocks=blocks)

        spilled = workspace.run(stage, call_for)
        self._runs, self._offsets = home, np.stack(list(chain.from_iterable(spilled)))
        self._bucket_starts = self._offsets.sum(axis=0, dtype=np.int64)
        if not isinstance(home, Location):
            self._offsets += self._kept_before[firsts].astype(np.uint32)[:, None]
            if file:
                edges = self._starts[[*firsts, -1]]
                names = self.cloud.with_excess(layout.variables)
                self._runs = Rereading(file, names, home[:, 0], edges)
        marks = (self._buckets.first_with(key) for key in (FIRST_OUTLIER, NOT_FINITE))
        self.morton = MortonCounts(*(int(self._bucket_starts[bucket]) for bucket in marks))

    def _nothing_to_write(self) -> SplatflowError:
        if not any(self.dropped.values()):
            return SplatflowError("The cloud is empty: there are no splats to write.")
        causes = ", ".join(f"{name} dropped {count:,}" for name, count in self.dropped.items())
        return SplatflowError(
            f"The filters keep nothing: {causes}. Loosen them; `splatflow info` gives the bounds."
        )
