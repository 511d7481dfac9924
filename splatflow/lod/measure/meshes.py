"""Measure a batch of tiles that hold triangles or points, a few megabytes at a time."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np

from splatflow.core.errors import SplatflowError, printable
from splatflow.formats.damage import DamagedError
from splatflow.formats.gltf.buffers import Array
from splatflow.formats.tiles.content import read_content
from splatflow.lod.measure import kernels
from splatflow.lod.measure.figures import PARTS, blank_rows
from splatflow.lod.sources.files import Access, File, name_of, refusal_naming
from splatflow.lod.sources.hierarchy import Content
from splatflow.lod.sources.memory import Allowance, Ledger
from splatflow.lod.sources.volumes import fences, in_world

MAX_DRAWN = 2_000_000_000
"""Triangles or vertices in one file, instances included. A small file can ask for trillions."""

_COUNTED = ("model_count", "missing_count", "byte_count", "triangle_count", "point_count")
_UNREAD = (0, 1, 0, 0, 0)
# Small files are measured together. Threads then overlap, one in the kernel and one parsing, where
# a call for each would have them spend their time handing the GIL back and forth.
_QUEUED_BYTES = 6_000_000
# Two threads that parse at once trade the GIL at every system call, which costs more than it gains.
# So they take turns, unless one is so slow that it must be waiting for storage or memory.
_parsing, _LONGEST_TURN_SECONDS = threading.Lock(), 0.05


def measure_meshes(tiles: Array, access: Access, allowance: Allowance) -> Array:
    """Return a row of figures for each row of a hierarchy."""
    tile_fences = fences(tiles["volume"])
    owners = np.repeat(np.arange(len(tiles)), [len(contents) for contents in tiles["contents"]])
    meter = _Meter(access, allowance, len(owners))
    rows = blank_rows(len(tiles))
    columns = zip(
        *(tiles[key] for key in ("name", "contents", "transform", "up_axis")), strict=True
    )
    # Damaged numbers may overflow on the way; the kernel then reports them.
    with np.errstate(all="ignore"), meter.turn:
        meter.turn.enter_context(_turn_to_parse())
        for row, (name, contents, transform, up_axis) in enumerate(columns):
            for index, content in enumerate(contents):
                label = f"{name_of('', content.uri)}, beside {name}," if index else name
                limits = tile_fences[row : row + 1]
                if content.volume is not None:
                    own = fences(in_world(np.array([content.volume], float), transform[None]))
                    limits = np.concatenate([limits, own])
                meter.add(label, content, transform, up_axis, limits)
        meter.flush()
        for file, cause in sorted(meter.problems.items()):
            meter.totals[file], meter.counts[file] = kernels.NO_TOTALS, _UNREAD
            earlier, problem = (
                rows["problem"][owners[file]],
                printable(f"{meter.labels[file]} {cause}"),
            )
            rows["problem"][owners[file]] = f"{earlier}; {problem}" if earlier else problem
        if len(owners):
            _fill(rows, owners, meter.totals, np.array(meter.counts))
    return rows


@contextmanager
def _turn_to_parse() -> Iterator[None]:
    has_turn = _parsing.acquire(timeout=_LONGEST_TURN_SECONDS)
    try:
        yield
    finally:
        if has_turn:
            _parsing.release()


class _Meter:
    """The totals of each file, in the order they are added."""

    def __init__(self, access: Access, allowance: Allowance, files: int) -> None:
        self._access, self._allowance = access, allowance
        self.totals = np.tile(kernels.NO_TOTALS, (files, 1))
        self.counts: list[tuple[int, ...]] = [_UNREAD] * files
        self.labels: list[str] = []
        self.problems: dict[int, str] = {}
        self._queue: list[kernels.Work] = []
        self._queued_bytes = 0
        self.turn = ExitStack()

    def add(
        self, label: str, content: Content, transform: Array, up_axis: str, limits: Array
    ) -> None:
        index = len(self.labels)
        self.labels.append(label)
        with Ledger(self._allowance) as ledger:
            try:
                self._read(
                    File(self._access, content.base, ledger), content, transform, up_axis, limits
                )
            except DamagedError as error:
                self.flush()  # So that a file's first fault is the one reported, in any batch.
                self.problems.setdefault(index, str(error))
            except SplatflowError as error:
                raise refusal_naming(label, error) from None
            self._hold(ledger.kept)

    def flush(self) -> None:
        queue, self._queue, self._queued_bytes = self._queue, [], 0
        if not queue:
            return
        self.turn.close()
        outcomes = kernels.measure(queue, self.totals).tolist()
        self.turn.enter_context(_turn_to_parse())
        for (primitive, _, file), outcome in zip(queue, outcomes, strict=True):
            if outcome == kernels.NOT_FINITE:
                self.problems.setdefault(file, "has positions or transforms that are not finite")
            elif outcome != kernels.FINE:
                vertices = f"in a primitive of {len(primitive.positions):,} vertices"
                self.problems.setdefault(
                    file, f"has an index out of range: {outcome:,}, {vertices}"
                )

    def _read(
        self, referrer: File, content: Content, transform: Array, up_axis: str, limits: Array
    ) -> None:
        data, file = referrer.open(content.uri)
        index, triangles, points, drawn = len(self.labels) - 1, 0, 0, 0
        for primitive in read_content(data, file, transform, up_axis, content.part):
            instances, vertices = len(primitive.placements), len(primitive.positions)
            triangles += primitive.triangles * instances
            points += primitive.points * instances
            drawn += max(primitive.triangles, vertices) * instances
            if max(drawn, points) > MAX_DRAWN:
                raise SplatflowError(
                    f"it draws {max(drawn, points):,} triangles or vertices, past the limit of "
                    f"{MAX_DRAWN:,} for one file. Split it into tiles."
                )
            self._queue.append(kernels.Work(primitive, limits, index))
            self._hold(12 * vertices + 4 * len(primitive.corners) + 128 * instances + 1000)
        self.counts[index] = (1, 0, file.ledger.bytes_read, triangles, points)

    def _hold(self, size: int) -> None:
        self._queued_bytes += size
        if self._queued_bytes > _QUEUED_BYTES:
            self.flush()


def _fill(rows: Array, owners: Array, totals: Array, counts: Array) -> None:
    """Merge the files of each tile. `owners` holds the row of each file, in ascending order."""
    filled, starts = np.unique(owners, return_index=True)
    sums, lows, highs = (
        merge.reduceat(totals, starts) for merge in (np.add, np.minimum, np.maximum)
    )
    for name, column in zip(_COUNTED, np.add.reduceat(counts, starts).T, strict=True):
        rows[name][filled] = column
    rows["degenerate_triangle_count"][filled] = sums[:, kernels.DEGENERATE]

    def store(name: str, values: Array) -> None:
        rows[name][filled] = np.where(np.isfinite(values), values, np.nan)

    places = {"area": kernels.AREA, "min_edge": kernels.MIN_EDGE, "max_edge": kernels.MAX_EDGE}
    for name, place in places.items():
        store(f"triangle_{name}_mean", sums[:, place] / rows["triangle_count"][filled])
        store(f"triangle_{name}_min", lows[:, place + 1])
        store(f"triangle_{name}_max", highs[:, place + 2])
    low, high = slice(kernels.LOW, kernels.LOW + 3), slice(kernels.HIGH, kernels.HIGH + 3)
    store("low", lows[:, low])
    store("high", highs[:, high])
    store("outside", highs[:, kernels.OUTSIDE])
    # A model that draws nothing has no size; a file that is missing is no model.
    sizes = np.where(counts[:, 0], (totals[:, high] - totals[:, low]).max(axis=1).clip(0), np.nan)
    mean = np.add.reduceat(np.nan_to_num(sizes), starts) / rows["model_count"][filled]
    extremes = np.fmin.reduceat(sizes, starts), np.fmax.reduceat(sizes, starts)
    for part, values in zip(PARTS, (mean, *extremes), strict=True):
        store(f"model_size_{part}", values)
