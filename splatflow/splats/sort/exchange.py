"""The out-of-core sort's two halves: spill runs grouped by bucket, then load a range in order."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from splatflow.core.errors import SplatflowError
from splatflow.core.intrinsics import copy_items
from splatflow.core.jit import kernel
from splatflow.formats.splat_values import Array, Block
from splatflow.formats.strided import counting
from splatflow.splats.sort.morton import FIRST_OUTLIER, NOT_FINITE, keying, morton_keys
from splatflow.splats.sort.radix import sort_by
from splatflow.splats.sort.records import Layout, Order, kept_rows, positions_in
from splatflow.splats.sort.rereading import Rereading
from splatflow.splats.sort.sizing import SAMPLES_PER_BUCKET
from splatflow.splats.sort.survey import CloudSurvey
from splatflow.storage.location import Location

_BATCH = 64


@dataclass(frozen=True)
class Buckets:
    """The first (key, source row) of each bucket. The row lets equal points span buckets."""

    grid: Array
    keys: Array
    rows: Array

    @classmethod
    def of(cls, survey: CloudSurvey) -> "Buckets":
        grid = survey.position_sample.grid()
        keys = morton_keys(survey.sample_positions, counting(len(survey.sample_rows)), grid)
        chosen = np.argsort(keys, kind="stable")[SAMPLES_PER_BUCKET::SAMPLES_PER_BUCKET]
        # Outliers and lost positions start buckets of their own, which is how they are counted.
        keys = np.concatenate([np.array([0, FIRST_OUTLIER, NOT_FINITE], np.uint64), keys[chosen]])
        rows = np.concatenate([[-1, -1, -1], survey.sample_rows[chosen]])
        order = np.lexsort((rows, keys))
        return cls(grid, keys[order], rows[order])

    def range_of(self, position: Array, ranges: int) -> Array:
        """Return about which of so many equal ranges each position is in."""
        keys = morton_keys(position, counting(len(position)), self.grid)
        return (np.searchsorted(self.keys, keys, "right") - 1) * ranges // len(self.keys)

    def first_with(self, key: int) -> int:
        return int(np.searchsorted(self.keys, np.uint64(key)))


class SpillRun(NamedTuple):
    """The blocks that are spilled to one scratch file."""

    starts: Sequence[int]
    """The source row of each."""
    kept: int
    """Their count, as surveyed."""
    home: Location | Array
    """Its file, or its place among the records that wait in memory."""


def spill(
    blocks: Iterator[Block], runs: Sequence[SpillRun], layout: Layout | None, buckets: Buckets
) -> list[Array]:
    """Write runs, one at a time. Return where each bucket starts in each.

    With no layout, a record is the number of its source row.
    """
    return [_spill_run(blocks, run, layout, buckets) for run in runs]


def _spill_run(
    blocks: Iterator[Block], run: SpillRun, layout: Layout | None, buckets: Buckets
) -> Array:
    home = run.home
    records = new_records(run.kept, layout) if isinstance(home, Location) else home
    if len(run.starts) == 1:
        offsets, _ = _grouped(next(blocks), run.starts[0], layout, buckets, records)
    else:
        parts = [_grouped(next(blocks), start, layout, buckets) for start in run.starts]
        offsets = _interleave(parts, records)
        del parts
    if isinstance(home, Location):
        home.write(records)
    return offsets


def new_records(count: int, layout: Layout | None) -> Array:
    return np.empty((count, layout.words if layout else 1), np.uint32)


def _grouped(
    block: Block, start: int, layout: Layout | None, buckets: Buckets, records: Array | None = None
) -> tuple[Array, Array]:
    rows = kept_rows(block)
    if records is None:
        records = new_records(len(rows), layout)
    check_repeated(len(records), len(rows))
    slots = np.empty(len(rows), np.uint32)
    offsets = np.zeros(len(buckets.keys) + 1, np.uint32)
    if len(rows):
        keys = morton_keys(block["position"], rows, buckets.grid)
        firsts = np.array(buckets.keys), np.array(buckets.rows)
        numbers = slots[:0] if layout else records.reshape(-1)
        _assign_slots(keys, rows, start, *firsts, offsets, slots, numbers)
        if layout:
            layout.pack(block, rows, records, slots)
    return offsets, records


def _interleave(parts: Sequence[tuple[Array, Array]], run: Array) -> Array:
    offsets: Array = np.stack([part[0] for part in parts]).sum(axis=0, dtype=np.uint32)
    check_repeated(len(run), int(offsets[-1]))
    cursors: Array = offsets.astype(np.int64)
    for part_offsets, records in parts:
        _append_buckets(records.reshape(-1), part_offsets, run.reshape(-1), cursors, run.shape[1])
    return offsets


def check_repeated(surveyed: int, found: int) -> None:
    if found != surveyed:
        raise SplatflowError(
            f"A part of the cloud gave {surveyed:,} splats when first read and {found:,} the next "
            "time. Its steps must give the same result every time."
        )


@dataclass(frozen=True)
class SortedRange:
    """Where the rows of one range lie in the runs."""

    runs: Location | Array | Rereading
    """Their folder, or all their records in turn."""
    offsets: Array
    """Per run: where each of the range's buckets starts in `runs`, and where the last ends."""
    skip: int
    count: int
    grid: Array

    def load(self, layout: Layout) -> tuple[Array, Order]:
        """Return records that include the range's rows, and the Morton order of those."""
        offsets = self.offsets.astype(np.int64)
        sizes = offsets[:, -1] - offsets[:, 0]
        ends = np.cumsum(sizes)
        if isinstance(self.runs, np.ndarray):
            records = self.runs
        else:
            if isinstance(self.runs, Rereading):
                records = self.runs.read(offsets[:, 0], sizes, layout)
            else:
                records = new_records(int(ends[-1]), layout)
                for run in np.flatnonzero(sizes).tolist():
                    part, first = records[ends[run] - sizes[run] : ends[run]], int(offsets[run, 0])
                    (self.runs / str(run)).read_into(part, first * 4 * layout.words)
            offsets += (ends - offsets[:, -1])[:, None]
        indices = np.empty(int(ends[-1]), np.uint32)
        steps = self._sort_buckets(records, np.ascontiguousarray(offsets.T), indices)
        return records, Order(indices[self.skip : self.skip + self.count], steps)

    def _sort_buckets(self, records: Array, bounds: Array, indices: Array) -> Iterator[int]:
        keys_of, done = keying(positions_in(records), self.grid), 0
        for bucket, size in enumerate(np.diff(bounds.sum(axis=1)).tolist()):
            if size:
                # Runs lie in source order, so a stable sort breaks ties by source row.
                _list_rows(bounds, bucket, rows := np.empty(size, np.uint32))
                sort_by(keys_of(rows), rows, indices[done : done + size])
                done += size
                yield done - self.skip


@kernel
def _assign_slots(
    keys: Array,
    rows: Array,
    start: int,
    first_keys: Array,
    first_rows: Array,
    offsets: Array,
    slots: Array,
    numbers: Array,
) -> None:
    """Give each row the next free slot of its bucket. Any `numbers` get its source row there."""
    u = np.uint64
    depth, last = 0, len(first_keys) - 1
    while 1 << depth <= last:
        depth += 1
    # Node n has the children 2n and 2n + 1, so a step is an addition. For some processors the
    # conditional step of a plain bisection is compiled to a branch, which mispredicts.
    tree = np.empty(1 << depth, np.uint64)
    for level in range(depth):
        for j in range(1 << level):
            tree[(1 << level) + j] = first_keys[min((2 * j + 1) << (depth - 1 - level), last)]
    # In a scan with a spatial order, most batches lie in the bucket of the row before them.
    is_whole, bucket = np.empty(len(keys) // _BATCH + 1, np.uint32), u(0)
    for begin in range(0, len(keys), _BATCH):
        batch, found = keys[begin : begin + _BATCH], slots[begin : begin + _BATCH]
        least, limit, inside = first_keys[bucket], first_keys[min(bucket + u(1), u(last))], 0
        for j in range(len(batch)):
            inside += (batch[j] > least) & (batch[j] < limit)
        is_whole[begin // _BATCH] = inside == len(batch)
        if inside == len(batch):
            found[0] = bucket
            offsets[bucket + u(1)] += inside
            continue
        # The searches of a batch advance in step, so that their loads overlap.
        for j in range(len(batch)):
            found[j] = 1
        for _ in range(depth):
            for j in range(len(batch)):
                node = u(found[j])
                found[j] = node + node + u(tree[node] <= batch[j])
        for j in range(len(batch)):
            bucket = min(u(found[j]) - u(len(tree)), u(last))
            low = u(0) if first_keys[bucket] == batch[j] else bucket
            while low < bucket:
                middle = (low + bucket + u(1)) >> u(1)
                if first_keys[middle] < batch[j] or first_rows[middle] <= start + rows[begin + j]:
                    low = middle
                else:
                    bucket = middle - u(1)
            found[j] = bucket
            offsets[bucket + u(1)] += 1
    cursors = np.empty(len(first_keys), np.uint32)
    for owner in range(len(cursors)):
        cursors[owner] = offsets[owner]
        offsets[owner + 1] += offsets[owner]
    for begin in range(0, len(keys), _BATCH):
        found = slots[begin : begin + _BATCH]
        if is_whole[begin // _BATCH]:
            first = cursors[found[0]]
            cursors[found[0]] += len(found)
            for j in range(len(found)):
                found[j] = first + u(j)
        else:
            for j in range(len(found)):
                bucket = u(found[j])
                found[j] = cursors[bucket]
                cursors[bucket] += 1
    for j in range(len(numbers)):
        numbers[slots[j]] = start + rows[j]


@kernel
def _append_buckets(records: Array, offsets: Array, run: Array, cursors: Array, words: int) -> None:
    for bucket in range(len(offsets) - 1):
        first, rows = np.int64(offsets[bucket]), np.int64(offsets[bucket + 1] - offsets[bucket])
        copy_items(run, cursors[bucket] * words, records, first * words, rows * words)
        cursors[bucket] += rows


@kernel
def _list_rows(bounds: Array, bucket: int, rows: Array) -> None:
    filled = np.uint64(0)
    for run in range(bounds.shape[1]):
        for row in range(bounds[bucket, run], bounds[bucket + 1, run]):
            rows[filled] = row
            filled += np.uint64(1)
