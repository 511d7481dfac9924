"""Write one SOG with no palette and no coarseness, holding little more than its images.

The survey fits the codebooks, so that splats are rounded before the sort, to less than half their
size. Ranges of them become pixels in scratch, and a last task compresses one image at a time.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain

import numpy as np

from splatflow.core.sizes import batches
from splatflow.core.written import Written
from splatflow.engine.calls import Call
from splatflow.engine.job import Job
from splatflow.engine.plan import Plan, PlanContext, Stage
from splatflow.engine.workspace.workspace import Workspace
from splatflow.formats.sog.decode import META_NAME, MODELS
from splatflow.formats.sog.encode import IMAGES, check_count, dump_meta, encode_image, sides
from splatflow.formats.sog.noisy_webp import Encoded
from splatflow.formats.sog.ordering import reorder
from splatflow.formats.sog.positions import SAMPLED, displaced, fill_pixels
from splatflow.formats.sog.tally import RECORD_WORDS, TALLY_BYTES, Rounding, Tally
from splatflow.formats.splat_values import Array, Block
from splatflow.formats.strided import counting, gather
from splatflow.splats.cloud import WINDOW_ROWS, Cloud
from splatflow.splats.sort.arrange import Arrangement, Sink
from splatflow.splats.sort.exchange import check_repeated
from splatflow.splats.sort.records import Rows, positions_in
from splatflow.splats.validity import valid_mask
from splatflow.splats.writers import lossy
from splatflow.splats.writers.sog_file import SogFile
from splatflow.storage.location import Location
from splatflow.storage.pieces import Span, spilled
from splatflow.storage.requests import requests_to_read, requests_to_write

_PIXEL_BYTES = 4 * len(IMAGES)
# For each splat: what the finished images may come to, and what a thread holds of one more.
_FILE_BYTES, _IMAGE_BYTES = 16, 4
_ROUNDING_BYTES = 4_000_000


@dataclass(frozen=True)
class _Rounded:
    variables: Sequence[str]
    rounding: Rounding | None = None
    """It follows from the survey."""
    words: int = RECORD_WORDS

    def pack(self, block: Block, rows: Array, records: Array, slots: Array) -> None:
        assert self.rounding
        if not np.array_equal(rows, counting(len(block["position"]))):
            block = {name: block[name][rows] for name in self.variables}
        self.rounding.pack(block, records, slots)


def job(cloud: Cloud, file: SogFile, order: str, is_narrowed: bool = False) -> Job[Written]:
    layout, style = _Rounded(cloud.variables), file.style
    sink = Sink(layout, WINDOW_ROWS, _PIXEL_BYTES, _ROUNDING_BYTES, Tally, TALLY_BYTES)
    rows = Arrangement(cloud, "morton" if order == "tight" else order, sink)

    def plan(context: PlanContext) -> Plan[Written]:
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
            tally = Tally.joined(rows.tallies)
            rows.tallies.clear()
            if invalid := count - lossy.valid_count([lossy.WriteCounts(tally.splats)]):
                rows.discard_runs()
                return without_invalid(workspace, invalid)
            style.warn_of_losses(cloud)
            rounding = Rounding.of(tally, style.version, style.model == MODELS["2dgs"])
            rows.sink = replace(sink, layout=replace(layout, rounding=rounding))
            given = rounding, order == "tight", max(1, count // SAMPLED), workspace.folder("pixels")
            pixels, moved = zip(*ranges.run(workspace, _to_pixels, *given), strict=True)
            rows.discard_runs()
            books = rounding.scales, rounding.colours
            meta = dump_meta(tally, *books, style.version, style.model, style.comments)
            write = partial(file.write, workspace.staged(file.destination))
            workspace.run(last, lambda _: Call(_compress, pixels, meta, threads, write))
            file.warn_if_displaced(sum(moved) / len(range(0, count, given[2])))
            return rows.written()

        return Plan([ranges, last], run, output_bytes=file.size(count), files=file.files)

    def without_invalid(workspace: Workspace, count: int) -> Written:
        """Survey again, since a splat's pixel follows from the count of valid ones before it."""
        check_repeated(rows.count, rows.count - count * is_narrowed)
        lossy.warn_of_invalid(count, "SOG")
        valid = job(cloud.narrowed(valid_mask(cloud), "invalid"), file, order, is_narrowed=True)
        return workspace.execute(valid.plan(workspace.context))

    return rows.job(file.destination, plan, companions=file.companions)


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

    spare = [np.empty(sides(count), "<u4") for _ in range(threads)]

    def image(index: int) -> Encoded:
        flat, done = (pixels := spare.pop()).reshape(-1), 0
        try:
            for span in ranges:
                length = span.size // _PIXEL_BYTES
                span.location.read_into(flat[done : done + length], 4 * length * index)
                done += length
            flat[count:] = flat[count - 1]
            return encode_image(pixels)
        finally:
            spare.append(pixels)

    # Each file's checksum is taken while the next ones are compressed.
    with ThreadPoolExecutor(threads, "splatflow") as pool:
        images = zip(IMAGES, pool.map(image, range(len(IMAGES))), strict=True)
        write(chain(images, [(META_NAME, meta)]))
