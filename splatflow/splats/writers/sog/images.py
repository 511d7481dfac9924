"""Write one SOG with no palette and no coarseness, holding little more than its images.

The survey fits the codebooks, so that splats are rounded before the sort, to less than half their
size. Ranges of them become pixels, in memory or in scratch, and a last task compresses the images.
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
from splatflow.splats.sort.records import Lossless, Rows, positions_in
from splatflow.splats.validity import valid_mask
from splatflow.splats.writers import lossy
from splatflow.splats.writers.sog.file import SogFile
from splatflow.storage.location import Location
from splatflow.storage.pieces import Span, spilled
from splatflow.storage.requests import requests_to_read, requests_to_write

_PIXEL_BYTES = 4 * len(IMAGES)
_FILE_BYTES = 16
"""What the finished images may come to, for each splat."""
_ROUNDING_BYTES, _GATHERED_ROWS = 4_000_000, 1 << 14


@dataclass(frozen=True)
class _Rounded:
    exact: Lossless
    rounding: Rounding | None = None
    """It follows from the survey."""
    words: int = RECORD_WORDS

    @property
    def variables(self) -> Sequence[str]:
        return self.exact.variables

    def pack(self, block: Block, rows: Array, records: Array, slots: Array) -> None:
        assert self.rounding
        if np.array_equal(rows, counting(len(block["position"]))):
            self.rounding.pack(block, records, slots)
            return
        # A slice at a time, which stays in cache until it is rounded.
        table = np.empty((min(len(rows), _GATHERED_ROWS), self.exact.words), np.uint32)
        block = {name: np.asarray(block[name], np.float32) for name in self.variables}
        for start in range(0, len(rows), _GATHERED_ROWS):
            some, own = (at[start : start + _GATHERED_ROWS] for at in (rows, slots))
            self.exact.pack(block, some, table, counting(len(some)))
            floats = table[: len(some)].view(np.float32)
            found = {
                name: floats[:, at.offset : at.offset + at.words].reshape(-1, *at.shape)
                for name, at in self.exact.columns.items()
            }
            self.rounding.pack(found, records, own)


def job(cloud: Cloud, file: SogFile, order: str, is_narrowed: bool = False) -> Job[Written]:
    layout, style = _Rounded(Lossless.of(cloud.columns, cloud.variables)), file.style
    sink = Sink(layout, WINDOW_ROWS, _PIXEL_BYTES, _ROUNDING_BYTES, Tally, TALLY_BYTES)
    rows = Arrangement(cloud, "morton" if order == "tight" else order, sink)

    def plan(context: PlanContext) -> Plan[Written]:
        count, scratch, spans = rows.count, context.scratch, rows.spans()
        if rows.is_counted:
            check_count(count)
        size, budget = _PIXEL_BYTES * count, context.budget
        stages, file_bytes = rows.ranges("Encoding").stages(), _ROUNDING_BYTES + count * _FILE_BYTES
        sorting = max(stage.held_bytes + budget.slots * stage.task_bytes for stage in stages)
        is_held = not context.on_cluster and size + max(sorting, file_bytes) <= budget.most_bytes

        def task_bytes(threads: int) -> int:
            return file_bytes + (size if is_held else 4 * count * threads)

        if is_held:
            ranges, reads = rows.ranges("Encoding", held_bytes=size, resumable=False), 0
        else:
            writes = sum(requests_to_write(scratch, _PIXEL_BYTES * len(span)) for span in spans)
            ranges = rows.ranges("Encoding", scratch_bytes=size, requests=writes)
            reads = len(IMAGES) * sum(requests_to_read(scratch, 4 * len(span)) for span in spans)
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
            held = {at: np.empty(sides(count), "<u4") for at in range(len(IMAGES) * is_held)}
            sampled, home = max(1, count // SAMPLED), held or workspace.folder("pixels")
            done = ranges.run(workspace, _to_pixels, rounding, order == "tight", sampled, home)
            rows.discard_runs()
            books = rounding.scales, rounding.colours
            meta = dump_meta(tally, *books, style.version, style.model, style.comments)
            write = partial(file.write, workspace.staged(file.destination))
            pixels = held.pop if held else partial(_read, [span for span, _ in done], count)
            workspace.run(last, lambda _: Call(_compress, pixels, count, meta, threads, write))
            file.warn_if_displaced(sum(moved for _, moved in done) / len(range(0, count, sampled)))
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
    rows: Rows, rounding: Rounding, is_tight: bool, sampled: int, home: dict[int, Array] | Location
) -> tuple[Span | None, int]:
    """Also count the displaced among those rows of the output that are multiples of `sampled`."""
    if isinstance(home, Location):
        images = [*np.empty((len(IMAGES), len(rows)), "<u4")]
    else:
        images = [image.reshape(-1)[rows.start :] for image in home.values()]
    for window in batches(len(rows), WINDOW_ROWS):
        (records,) = gather(rows.records, rows.order[window.start : window.stop], (0, RECORD_WORDS))
        fill_pixels(records, rounding.bounds, pixels := np.empty((len(IMAGES), len(window)), "<u4"))
        if is_tight:
            reorder(pixels, np.array([0, len(window)]))
        for image, part in zip(images, pixels, strict=True):
            image[window.start : window.stop] = part
    sample = rows.records[rows.order[:][-rows.start % sampled :: sampled]]
    moved = displaced(positions_in(sample), rounding.log_scales_in(sample), rounding.bounds)
    span = spilled(home / str(rows.start), *images) if isinstance(home, Location) else None
    return span, int(moved.sum())


def _read(ranges: Sequence[Span], count: int, index: int) -> Array:
    pixels, done = np.empty(sides(count), "<u4"), 0
    for span in ranges:
        length = span.size // _PIXEL_BYTES
        span.location.read_into(pixels.reshape(-1)[done : done + length], 4 * length * index)
        done += length
    return pixels


def _compress(
    take: Callable[[int], Array], count: int, meta: bytes, threads: int, write: Callable[..., None]
) -> None:
    """Each image is let go once it is compressed, so that the next file reuses its pages."""

    def image(index: int) -> Encoded:
        flat = (pixels := take(index)).reshape(-1)
        flat[count:] = flat[count - 1]
        return encode_image(pixels)

    # Each file's checksum is taken while the next ones are compressed.
    with ThreadPoolExecutor(threads, "splatflow") as pool:
        images = zip(IMAGES, pool.map(image, range(len(IMAGES))), strict=True)
        write(chain(images, [(META_NAME, meta)]))
