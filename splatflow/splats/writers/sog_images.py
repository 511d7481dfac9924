"""Write one SOG with no palette and no coarseness, holding little more than its images.

A first pass fits the codebooks, so that splats are rounded before the sort, to less than half their
size. Ranges of them become pixels in scratch, and a last task compresses one image at a time.
"""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from splatflow.core.sizes import batches
from splatflow.core.written import Written
from splatflow.engine.calls import Call
from splatflow.engine.job import Job
from splatflow.engine.plan import Plan, PlanContext, Stage
from splatflow.engine.workspace.workspace import Workspace
from splatflow.formats.sog.decode import META_NAME, MODELS
from splatflow.formats.sog.encode import IMAGES, check_count, dump_meta, encode_image, sides
from splatflow.formats.sog.ordering import reorder
from splatflow.formats.sog.positions import SAMPLED, displaced, fill_pixels
from splatflow.formats.sog.tally import RECORD_WORDS, TALLY_BYTES, Rounding, Tally
from splatflow.formats.splat_values import Array, Block
from splatflow.formats.strided import counting, gather
from splatflow.splats.cloud import WINDOW_ROWS, Cloud
from splatflow.splats.scan import Scan
from splatflow.splats.sort.arrange import Arrangement, Sink
from splatflow.splats.sort.records import Rows, kept_rows, positions_in
from splatflow.splats.validity import valid_mask
from splatflow.splats.writers import lossy
from splatflow.splats.writers.sog_file import SogFile
from splatflow.storage.location import Location
from splatflow.storage.pieces import Span, spilled
from splatflow.storage.requests import requests_to_read, requests_to_write

_PIXEL_BYTES = 4 * len(IMAGES)
_TALLIES_PER_SLOT, _MOST_TALLIES = 2, 32
# For each splat: what the finished images may come to, and what a thread holds of one more.
_FILE_BYTES, _IMAGE_BYTES = 16, 8
_ROUNDING_BYTES = 4_000_000


@dataclass(frozen=True)
class _Rounded:
    variables: Sequence[str]
    rounding: Rounding | None
    """An outline of the plan has none."""
    words: int = RECORD_WORDS

    def pack(self, block: Block, rows: Array, records: Array, slots: Array) -> None:
        assert self.rounding
        if not np.array_equal(rows, counting(len(block["position"]))):
            block = {name: block[name][rows] for name in self.variables}
        self.rounding.pack(block, records, slots)


def job(cloud: Cloud, file: SogFile, order: str) -> Job[Written]:
    scan, style = Scan(cloud, cloud.variables), file.style

    def arranged(held: Cloud, rounding: Rounding | None) -> Arrangement:
        layout = _Rounded(cloud.variables, rounding)
        sink = Sink(layout, WINDOW_ROWS, _PIXEL_BYTES, _ROUNDING_BYTES)
        return Arrangement(held, "morton" if order == "tight" else order, sink)

    def plan(context: PlanContext) -> Plan[Written]:
        tasks = min(_TALLIES_PER_SLOT * context.budget.slots, _MOST_TALLIES)
        tallying = scan.plan("Tallying", tasks, context, TALLY_BYTES)

        def then(tally: Tally | None, kept: int) -> Plan[Written]:
            held, rounding = cloud, None
            if tally and kept:  # Otherwise the sort says what the filters dropped.
                check_count(lossy.valid_count([lossy.WriteCounts(tally.splats)]))
                rounding = Rounding.of(tally, style.version, style.model == MODELS["2dgs"])
                if tally.splats < kept:
                    held = cloud.narrowed(valid_mask(cloud), "invalid")
            rows = arranged(held, rounding)
            return rows.plan(context, partial(writing, rows, tally, rounding, kept))

        def run(workspace: Workspace) -> Written:
            tallies, kept = zip(*tallying.run(workspace, _tally), strict=True)
            return workspace.execute(then(Tally.joined(tallies), sum(kept)))

        # With no filter the outline is exact, so too large a cloud is refused before any work.
        return Plan([tallying, replace(then(None, 0), provisional=not cloud.is_counted)], run)

    def writing(
        rows: Arrangement,
        tally: Tally | None,
        rounding: Rounding | None,
        kept: int,
        context: PlanContext,
    ) -> Plan[Written]:
        count, scratch, spans = rows.count, context.scratch, rows.spans()
        if rows.is_counted:
            check_count(count)
        writes = sum(requests_to_write(scratch, _PIXEL_BYTES * len(span)) for span in spans)
        ranges = rows.ranges("Encoding", scratch_bytes=_PIXEL_BYTES * count, requests=writes)
        reads = len(IMAGES) * sum(requests_to_read(scratch, 4 * len(span)) for span in spans)

        def task_bytes(threads: int) -> int:
            return _ROUNDING_BYTES + count * (_FILE_BYTES + _IMAGE_BYTES * threads)

        threads = file.threads(task_bytes, context, len(IMAGES))
        last = Stage("Compressing", [None], task_bytes(threads), **file.figures(count, reads))

        def run(workspace: Workspace) -> Written:
            assert tally
            assert rounding
            style.warn_of_losses(cloud)
            given = rounding, order == "tight", max(1, count // SAMPLED), workspace.folder("pixels")
            pixels, moved = zip(*ranges.run(workspace, _to_pixels, *given), strict=True)
            rows.discard_runs()
            books = rounding.scales, rounding.colours
            meta = dump_meta(tally, *books, style.version, style.model, style.comments)
            write = partial(file.write, workspace.staged(file.destination))
            workspace.run(last, lambda _: Call(_compress, pixels, meta, threads, write))
            file.warn_if_displaced(sum(moved) / len(range(0, count, given[2])))
            lossy.warn_of_invalid(kept - count, "SOG")
            return rows.written()

        return Plan([ranges, last], run, output_bytes=file.size(count), files=file.files)

    described = arranged(cloud, None).job(file.destination, plan, companions=file.companions)
    return replace(described, plan=plan)


def _tally(blocks: Iterator[Block], _: Sequence[int]) -> tuple[Tally, int]:
    """Also count the kept splats, valid or not."""
    counts = []

    def with_rows(block: Block) -> tuple[Block, Array]:
        counts.append(len(rows := kept_rows(block)))
        return block, rows

    return Tally.of(map(with_rows, blocks)), sum(counts)


def _to_pixels(
    rows: Rows, rounding: Rounding, is_tight: bool, sampled: int, folder: Location
) -> tuple[Span, int]:
    """Also count the displaced among those rows of the output that are multiples of `sampled`."""
    pixels = np.empty((len(IMAGES), len(rows)), "<u4")
    for window in batches(len(rows), WINDOW_ROWS):
        (records,) = gather(rows.records, rows.order[window.start : window.stop], (0, RECORD_WORDS))
        fill_pixels(records, rounding.bounds, pixels, window.start)
        if is_tight:
            reorder(pixels, np.array([window.start, window.stop]))
    sample = rows.records[rows.order[:][-rows.start % sampled :: sampled]]
    moved = displaced(positions_in(sample), rounding.log_scales_in(sample), rounding.bounds)
    return spilled(folder / str(rows.start), pixels), int(moved.sum())


def _compress(
    ranges: Sequence[Span], meta: bytes, threads: int, write: Callable[..., None]
) -> None:
    count = sum(span.size for span in ranges) // _PIXEL_BYTES

    def image(index: int) -> bytes:
        pixels, done = np.empty(sides(count), "<u4"), 0
        flat = pixels.reshape(-1)
        for span in ranges:
            length = span.size // _PIXEL_BYTES
            span.location.read_into(flat[done : done + length], 4 * length * index)
            done += length
        flat[count:] = flat[count - 1]
        return encode_image(pixels)

    with ThreadPoolExecutor(threads, "splatflow") as pool:
        files = dict(zip(IMAGES, pool.map(image, range(len(IMAGES))), strict=True))
    write(files | {META_NAME: meta})
