"""Fit the sizes of the sort's tasks to a memory budget. These are its units:

chunk   256 splats that share bounds in a compressed PLY
window  65,536 splats that the tight order regroups
block   the rows that one read yields; a store's shard is as long
run     the blocks that are spilled to one scratch file, grouped by bucket
bucket  an interval of the Morton order, small enough to sort in cache
range   the output rows that one task owns
"""

import math
from dataclasses import dataclass

from splatflow.core.sizes import MIB, ceil_div, round_up
from splatflow.engine.budget import Budget
from splatflow.splats.cloud import WINDOW_ROWS

ZARR_CHUNK_ROWS = 16_384
SAMPLES_PER_BUCKET = 32

# Keys, row numbers and slots of a block or bucket; ties can treble them.
_INDEX_BYTES_PER_ROW = 48
_SMALLEST_BUCKET, _USUAL_BUCKET = 8_192, 65_536
# Below these, the cost of a read is its request and not its bytes.
_WORTHWHILE_READ = {False: 128 * 1024, True: 4 * MIB}
_RANGES_PER_SLOT = 8
_LONGEST_UNSORTED_RANGE = 2**20


@dataclass(frozen=True)
class SortShape:
    """The counts and row sizes from which a sort is planned."""

    rows: int
    block_rows: int
    source_bytes: int
    """A row's size in the cloud."""
    record_bytes: int
    """A row's size in the sort."""
    granule: int
    """Ranges start at multiples of this."""
    output_bytes: int
    """What the writer adds for each row of its range."""
    fixed_bytes: int
    """What the writer adds however long its range is."""
    sorts: bool
    remote: bool
    """Whether scratch is object storage, where requests are dear."""
    upstream_bytes: int = 0
    """What a user's own steps hold to make one block."""


@dataclass(frozen=True)
class SortSizes:
    range_rows: int
    bucket_rows: int
    run_rows: int
    read_bytes: int
    """Peak of a task that reads blocks."""
    index_bytes: int
    """What the client holds to find each bucket in each run."""


def block_bytes(work: SortShape) -> int:
    """Return the peak of reading a block: the file's bytes, and edits' results and temporaries."""
    rows = min(work.block_rows, work.rows)
    return max(3 * rows * work.source_bytes, work.upstream_bytes) + rows * _INDEX_BYTES_PER_ROW


def range_bytes(work: SortShape, rows: int, bucket_rows: int) -> int:
    """Return the peak of a task that writes `rows` rows."""
    own = rows * (work.record_bytes + 4 + work.output_bytes) + work.fixed_bytes
    if not work.sorts:
        return own + block_bytes(work)
    # A range also loads the buckets that its ends cut, and a bucket can be twice its usual size.
    overhang = min(4 * bucket_rows, max(0, work.rows - rows)) * (work.record_bytes + 4)
    return own + overhang + min(2 * bucket_rows, work.rows) * _INDEX_BYTES_PER_ROW


def fit_sizes(work: SortShape, budget: Budget) -> SortSizes:
    """Return sizes that fit the budget, or refuse."""
    smallest = min(work.granule, work.rows)
    one_run = block_bytes(work) + min(work.block_rows, work.rows) * work.record_bytes
    least = max(range_bytes(work, smallest, _SMALLEST_BUCKET), one_run if work.sorts else 0)
    room = budget.require(least, f"a cloud of {work.source_bytes} bytes per splat")
    first = _fit(work, room, budget.slots, smallest)
    # The index shares the budget of a local run, and only grows large for billions of splats.
    share = ceil_div(first.index_bytes, budget.slots)
    return _fit(work, max(least, room - min(share, room // 2)), budget.slots, smallest)


def _fit(work: SortShape, room: int, slots: int, smallest: int) -> SortSizes:
    row_bytes = work.record_bytes + 4 + work.output_bytes
    spare = max(0, room - range_bytes(work, smallest, _SMALLEST_BUCKET))
    roomiest = (smallest + spare // row_bytes) // 16
    # Buckets grow with the cloud only to keep the index small.
    wanted = max(_USUAL_BUCKET // 2, work.rows // 4096)
    affordable = _SMALLEST_BUCKET + spare // (
        4 * (work.record_bytes + 4) + 2 * _INDEX_BYTES_PER_ROW
    )
    bucket_rows = max(_SMALLEST_BUCKET, min(roomiest, wanted, affordable))

    longest = smallest + max(0, room - range_bytes(work, smallest, bucket_rows)) // row_bytes
    if not work.sorts:
        longest = min(longest, _LONGEST_UNSORTED_RANGE)
    ranges = slots * (_RANGES_PER_SLOT // 2 if work.remote else _RANGES_PER_SLOT)
    balanced = max(ceil_div(work.rows, ranges), smallest, min(WINDOW_ROWS, work.block_rows))
    # An unsorted range that ends where a block does spares that block a second reading.
    step = work.granule
    if not work.sorts and math.lcm(step, work.block_rows) <= min(longest, balanced):
        step = math.lcm(step, work.block_rows)
    range_rows = max(
        round_up(smallest, work.granule), min(longest // step * step, round_up(balanced, step))
    )

    # A run of several blocks is held twice while they are interleaved.
    most_blocks = (room - block_bytes(work)) // (2 * work.block_rows * work.record_bytes)
    worthwhile = (
        _WORTHWHILE_READ[work.remote] * ceil_div(work.rows, range_rows) // work.record_bytes
    )
    shared_out = ceil_div(work.rows, 2 * slots)
    blocks = max(1, min(most_blocks, min(worthwhile, shared_out) // work.block_rows))
    run_rows = blocks * work.block_rows
    held = min(run_rows, work.rows) * work.record_bytes * (2 if blocks > 1 else 1)
    cells = ceil_div(work.rows, run_rows) * (ceil_div(work.rows, bucket_rows) + 3)
    return SortSizes(
        range_rows=range_rows,
        bucket_rows=bucket_rows,
        run_rows=run_rows,
        read_bytes=block_bytes(work) + (held if work.sorts else 0),
        index_bytes=8 * cells if work.sorts else 0,
    )
