"""Measure a batch of tiles that hold triangles or points, a few megabytes at a time."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import numpy as np

from splatflow.core.arrays import Array
from splatflow.core.errors import SplatflowError, printable
from splatflow.formats.damage import DamagedError
from splatflow.formats.gltf.primitives import Primitive
from splatflow.formats.gltf.resources import vertex_bytes
from splatflow.formats.tiles.content import ContentReader
from splatflow.lod.measure import kernels
from splatflow.lod.measure.figures import PARTS, blank_rows
from splatflow.lod.measure.textures import TEXTURE_COUNTS, Probed, TileTextures, causes_in_words
from splatflow.lod.sources.files import Access, File, name_of, refusal_naming
from splatflow.lod.sources.hierarchy import Content
from splatflow.lod.sources.memory import Allowance, Ledger
from splatflow.lod.sources.volumes import BOX, FENCE_ANCESTOR, REGION, SPHERE, fences, in_world

MAX_DRAWN = 2_000_000_000
"""Triangles or vertices in one file, instances included. A small file can ask for trillions."""

_COUNTED = (
    "model_count", "missing_count", "byte_count", "triangle_count", "point_count", "splat_count",
    "primitive_count", "geometry_gpu_bytes", "file_count",
)  # fmt: skip
_UNREAD = (0, 1, 0, 0, 0, 0, 0, 0, 1)
# Small files are measured together. Threads then overlap, one in the kernel and one parsing, where
# a call for each would have them spend their time handing the GIL back and forth.
_QUEUED_BYTES = 4_000_000
# Two threads that parse at once trade the GIL at every system call, which costs more than it gains.
# So they take turns, unless one is so slow that it must be waiting for storage or memory.
_parsing, _LONGEST_TURN_SECONDS = threading.Lock(), 0.05


class BatchContext(NamedTuple):
    """What a batch of tiles needs to know of the rest of the asset."""

    axes: Array
    tiles: Array
    """Rows of the batch, ascending, each once for every ancestor that its content might leave."""
    which: Array
    """For each of those, the place of that ancestor in the next two."""
    ancestors: Array
    volumes: Array


def measure_meshes(
    tiles: Array, access: Access, allowance: Allowance, around: BatchContext
) -> Array:
    """Return a row of figures for each row of a hierarchy."""
    tile_fences = fences(tiles["volume"])
    owners = np.repeat(np.arange(len(tiles)), [len(contents) for contents in tiles["contents"]])
    ancestor_fences = fences(around.volumes)
    ancestor_fences[:, FENCE_ANCESTOR] = around.ancestors
    starts = np.searchsorted(around.tiles, np.arange(len(tiles) + 1)).tolist()
    meter = _Meter(access, allowance, len(owners), around.axes)
    rows = blank_rows(len(tiles))
    columns = zip(
        *(tiles[key].tolist() for key in ("name", "contents", "transform", "up_axis")), strict=True
    )
    # Damaged numbers may overflow on the way; the kernel then reports them.
    with np.errstate(all="ignore"), meter.turn:
        meter.turn.enter_context(_turn_to_parse())
        for row, (name, contents, transform, up_axis) in enumerate(columns):
            meter.textures = None
            for index, content in enumerate(contents):
                label = f"{name_of('', content.uri)}, beside {name}," if index else name
                limits = tile_fences[row : row + 1]
                if content.volume is not None:
                    own = fences(in_world(np.array([content.volume], float), transform[None]))
                    limits = np.concatenate([limits, own])
                if starts[row] < starts[row + 1]:
                    above = ancestor_fences[around.which[starts[row] : starts[row + 1]]]
                    limits = np.concatenate([limits, above])
                meter.add(label, content, transform, up_axis, limits)
            if meter.textures:
                _store_textures(rows[row], meter.textures)
        meter.flush()
        for file, cause in sorted(meter.problems.items()):
            meter.totals[file], meter.counts[file] = kernels.NO_TOTALS, _UNREAD
            earlier = rows["problem"][owners[file]]
            problem = printable(f"{meter.labels[file]} {cause}")
            rows["problem"][owners[file]] = f"{earlier}; {problem}" if earlier else problem
        if len(owners):
            _fill(rows, owners, meter.totals, np.array(meter.counts))
    if not len(meter.axes):
        rows["aligned_low"], rows["aligned_high"] = rows["low"], rows["high"]
    return rows


def _store_textures(row: np.void, textures: TileTextures) -> None:
    for name, total in zip(TEXTURE_COUNTS, textures.totals, strict=True):
        row[name] = total
    row["texture_width"], row["texture_height"] = textures.largest
    row["shared_textures"], row["missing_texture_count"] = textures.shared, len(textures.missing)
    row["problem"] = causes_in_words(textures.missing)
    row["damaged_texture"] = causes_in_words(textures.damaged)
    row["unknown_texture"] = causes_in_words(textures.unknown)


def _widened(limits: Array, primitive: Primitive) -> Array:
    """Allow for where on the faces of a declared box its outermost points may lie."""
    limits, middles = limits.copy(), primitive.positions.astype(np.float64)
    halves = (middles[3:] - middles[:3]) / 2 @ primitive.placements[:, :3, :3].transpose(0, 2, 1)
    for fence in limits:
        if fence[0] == BOX:
            along = np.abs(halves @ fence[4:13].reshape(3, 3).T)
            fence[13:16] += (along.sum(axis=1) - along.max(axis=1)).max(axis=0, initial=0)
        elif fence[0] == SPHERE:
            centres = primitive.placements[:, :3] @ [*middles.mean(axis=0), 1]
            apart = np.linalg.norm(centres - fence[1:4], axis=1).max(initial=0)
            fence[4] += min(apart, np.linalg.norm(halves, axis=(1, 2)).max(initial=0))
        elif fence[0] == REGION:
            up = primitive.placements[:, :3, 3, None]
            along = np.abs(halves @ (up / np.linalg.norm(up, axis=1, keepdims=True)))
            lean = np.nan_to_num(along.sum(axis=1) - along.max(axis=1)).max(initial=0)
            fence[9:11] += -lean, lean
    return limits


@contextmanager
def _turn_to_parse() -> Iterator[None]:
    has_turn = _parsing.acquire(timeout=_LONGEST_TURN_SECONDS)
    try:
        yield
    finally:
        if has_turn:
            _parsing.release()


class _Meter:
    """Reads and measures files, and keeps the totals of each in the order they are added."""

    def __init__(self, access: Access, allowance: Allowance, files: int, axes: Array) -> None:
        self._access, self._allowance = access, allowance
        self.axes = axes[:0] if np.array_equal(axes, np.eye(3)) else axes
        self.textures: TileTextures | None = None
        """Those of the present tile, once it has any."""
        self._probed: Probed = {}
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
        outcomes = kernels.measure(queue, self.totals, self.axes).tolist()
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
        reader = ContentReader(up_axis)
        for primitive in reader.read(data, file, transform, content.part):
            instances, vertices = len(primitive.placements), len(primitive.positions)
            triangles += primitive.triangles * instances
            points += primitive.points * instances
            drawn += max(primitive.triangles, vertices) * instances
            if max(drawn, points) > MAX_DRAWN:
                raise SplatflowError(
                    f"it draws {max(drawn, points):,} triangles or vertices, past the limit of "
                    f"{MAX_DRAWN:,} for one file. Split it into tiles."
                )
            held = _widened(limits, primitive) if primitive.declared else limits
            self._queue.append(kernels.Work(primitive, held, index))
            self._hold(12 * vertices + 4 * len(primitive.corners) + 128 * instances + 1000)
        splats, calls, gpu = 0, len(reader.point_clouds), sum(reader.point_clouds)
        size, files = file.ledger.bytes_read, file.ledger.files_read
        for gltf in reader.models:
            splats, calls = splats + gltf.splats, calls + gltf.draw_calls
            gpu += vertex_bytes(gltf)
            if "textures" in gltf.json or "images" in gltf.json:
                self.textures = self.textures or TileTextures(self._probed)
                self.textures.add(gltf, self.labels[index], file)
        self.counts[index] = (1, 0, size, triangles, points, splats, calls, gpu, files)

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
    store("aligned_low", lows[:, kernels.ALIGNED_LOW : kernels.ALIGNED_LOW + 3])
    store("aligned_high", highs[:, kernels.ALIGNED_HIGH : kernels.ALIGNED_HIGH + 3])
    store("outside", highs[:, kernels.OUTSIDE])
    store("outside_ancestor", highs[:, kernels.BEYOND])
    farthest = np.lexsort([-totals[:, kernels.BEYOND], owners])[starts]
    rows["ancestor"][filled] = totals[farthest, kernels.ANCESTOR]
    # A model that draws nothing has no size; a file that is missing is no model.
    sizes = np.where(counts[:, 0], (totals[:, high] - totals[:, low]).max(axis=1).clip(0), np.nan)
    mean = np.add.reduceat(np.nan_to_num(sizes), starts) / rows["model_count"][filled]
    extremes = np.fmin.reduceat(sizes, starts), np.fmax.reduceat(sizes, starts)
    for part, values in zip(PARTS, (mean, *extremes), strict=True):
        store(f"model_size_{part}", values)
