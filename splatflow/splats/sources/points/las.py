"""Open LAS, LAZ and COPC. A LAZ is first unpacked into scratch, many chunks at a time."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from operator import itemgetter
from typing import Any

import numpy as np

from splatflow.core.errors import SplatflowError
from splatflow.core.sizes import MIB, batches, cut, packed
from splatflow.core.wording import listed
from splatflow.engine.calls import Call
from splatflow.engine.columns import Part, mapped
from splatflow.engine.job import Job, gathered
from splatflow.engine.plan import Stage
from splatflow.formats.damage import DamagedError
from splatflow.formats.las.decode import NOISE_CLASSES, WITHHELD, LasFile
from splatflow.formats.las.projection import projection_of
from splatflow.formats.ply.dialect import usable_extras
from splatflow.formats.splat_values import Array, Block
from splatflow.splats.cloud import WINDOW_ROWS, Cloud
from splatflow.splats.frames import HOLDS_A_MILLIMETRE, origin_for
from splatflow.splats.sources.points.sizing import sized
from splatflow.splats.sources.probed import ProbedFile
from splatflow.splats.sources.staging import unpacking
from splatflow.storage.location import Location
from splatflow.storage.ranged_file import as_file
from splatflow.storage.requests import requests_to_read, requests_to_write

_SAMPLE_ROWS, _NEARBY = 512, 4096
_BLOCK_BYTES, _BLOCKS_PER_TASK = 8 * MIB, 4


@dataclass(frozen=True)
class _Chunks:
    """Some neighbouring chunks of a LAZ, which one task unpacks."""

    start: int
    chunks: Sequence[tuple[int, int]]
    """The points and the bytes of each."""

    @property
    def count(self) -> int:
        return sum(points for points, _ in self.chunks)

    @property
    def size(self) -> int:
        return sum(size for _, size in self.chunks)


def open_las(found: ProbedFile, keep_noise: bool = False) -> Cloud | Job[Cloud]:
    location, size = found.location, found.stat.size
    with _naming(location):
        las = LasFile.read(file := as_file(location, size), size)
        if not las.count:
            raise found.empty()
        crs, factors, doubt = projection_of(las.projection, las.bounds)
        if doubt:
            found.note(doubt)
        scaled = {name: getattr(las, name) * factors for name in ("scales", "offsets", "bounds")}
        las, step = replace(las, **scaled), min(2 * WINDOW_ROWS, _BLOCK_BYTES // las.dtype.itemsize)
        tasks = _tasks(las, las.chunks(file, size), step) if las.compression else []
        sample = _sample(location, las, tasks)
    origin = _origin(found, las, sample)
    attrs = {"crs": crs} if crs else {}
    fields = las.fields(sample)
    extras = {name: fields[name].dtype for name in usable_extras(dict(enumerate(fields)), ())}
    if ignored := [name for name in fields if name not in extras]:
        found.note(f"ignored {listed(ignored)}")

    def points_in(spans: Sequence[tuple[Location, int, int]], **source: Any) -> Cloud:
        parts: list[Part] = [(n, partial(_read, las, origin, at, by, n)) for at, by, n in spans]
        source["requests"] = requests_to_read(spans[0][0])
        x, y, z = origin.tolist()
        cloud = Cloud.of(
            found.token, parts, 0, (x, y, z) if origin.any() else None, attrs, **source
        )
        read = cloud.columns["position"].operands
        cloud = cloud.with_columns(
            **{name: mapped(itemgetter(name), read, dtype) for name, dtype in extras.items()}
        )
        if keep_noise:
            return cloud
        cloud = cloud.narrowed(cloud.mapped(_is_released, ["flags"], bool), "withheld")
        return cloud.narrowed(cloud.mapped(_is_signal, ["classification"], bool), "noise")

    def splats_of(points: Sequence[Cloud]) -> Job[Cloud]:
        return sized(found, points[0], las.colour(sample) is not None, None, is_survey=True)

    if not las.compression:
        rows, length = batches(las.count, step), las.dtype.itemsize
        spans = [(location, las.start + at.start * length, len(at)) for at in rows]
        return splats_of([points_in(spans, inputs=found.inputs)])

    def unpacked_in(folder: Location, inputs: Sequence[Location], **source: Any) -> Cloud:
        spans = [
            (folder / f"{task.start}-{number}", 0, count)
            for task in tasks
            for number, count in enumerate(cut(task.count, step))
        ]
        return points_in(spans, inputs=[*found.inputs, *inputs], **source)

    def stage_in(scratch: Location) -> Stage:
        blocks = sum(len(cut(task.count, step)) for task in tasks)
        return Stage(
            "Unpacking",
            tasks,
            3 * max(task.size for task in tasks) + 4 * min(step, las.count) * las.dtype.itemsize,
            scratch_bytes=las.count * las.dtype.itemsize,
            requests=len(tasks) * requests_to_read(location) + blocks * requests_to_write(scratch),
            gil_bound=location.is_local and scratch.is_local,
            purpose=f"unpacking {location}",
        )

    def call_for(task: _Chunks, folder: Location, _: int) -> Call:
        return Call(_unpack, location, las, task, step, folder)

    job = unpacking(found.token, stage_in, call_for, unpacked_in)
    return gathered([job], splats_of, identity=(found.token, keep_noise))


@contextmanager
def _naming(location: Location) -> Iterator[None]:
    try:
        yield
    except DamagedError as error:
        raise SplatflowError(f"{location} {error}.") from None


def _tasks(las: LasFile, chunks: list[tuple[int, int]], step: int) -> list[_Chunks]:
    starts = list(accumulate((size for _, size in chunks), initial=las.start + 8))
    lengths = [points for points, _ in chunks]
    groups = packed(lengths, _BLOCKS_PER_TASK * step, list(range(len(chunks))), len(chunks))
    tasks = (_Chunks(starts[group[0]], [chunks[at] for at in group]) for group in groups)
    return [task for task in tasks if task.count]


def _sample(location: Location, las: LasFile, tasks: Sequence[_Chunks]) -> Array:
    """Return the first few records."""
    if not tasks:
        return _records(las, location, las.start, min(las.count, _SAMPLE_ROWS))
    start, chunks = tasks[0].start, tasks[0].chunks
    first = next(at for at, (points, _) in enumerate(chunks) if points)
    start += sum(size for _, size in chunks[:first])
    data = location.read(start, start + chunks[first][1])
    return next(las.unpacked(data, chunks[first][0], _SAMPLE_ROWS))


def _origin(found: ProbedFile, las: LasFile, sample: Array) -> Array:
    """Return the middle of the header's bounds, unless a stray point or a fault has moved it."""
    near = np.median(las.world(sample), axis=0)
    with np.errstate(all="ignore"):
        middle, reach = las.bounds.mean(axis=0), np.ptp(las.bounds, axis=0) / 2
        is_sound = (abs(middle - near) <= reach + _NEARBY) & (reach < 4 * HOLDS_A_MILLIMETRE)
    if (is_sound & (reach >= HOLDS_A_MILLIMETRE)).any():
        found.note(
            f"its points lie over {HOLDS_A_MILLIMETRE:,} from their middle, where float32 no "
            "longer holds a millimetre. To avoid that, export smaller tiles"
        )
    return np.array(origin_for(np.where(is_sound, las.bounds, near))[0])


def _unpack(location: Location, las: LasFile, task: _Chunks, step: int, folder: Location) -> None:
    data, start = location.read(task.start, task.start + task.size), 0
    waiting, number = np.empty(0, np.uint8), 0
    block_bytes = step * las.dtype.itemsize
    with _naming(location):
        for points, size in task.chunks:
            for records in las.unpacked(data[start : start + size], points, step) if points else ():
                waiting = np.concatenate([waiting, records.view(np.uint8)])
                if len(waiting) >= block_bytes:
                    (folder / f"{task.start}-{number}").write(waiting[:block_bytes])
                    waiting, number = waiting[block_bytes:], number + 1
            start += size
    if len(waiting):
        (folder / f"{task.start}-{number}").write(waiting)


def _records(las: LasFile, file: Location, offset: int, count: int) -> Array:
    data = file.read_into(np.empty(count * las.dtype.itemsize, np.uint8), offset)
    return data.view(las.dtype)


def _read(las: LasFile, origin: Array, file: Location, offset: int, count: int) -> Block:
    records = _records(las, file, offset, count)
    with np.errstate(all="ignore"):
        block = las.fields(records) | {"position": (las.world(records) - origin).astype(np.float32)}
    return block if (colour := las.colour(records)) is None else block | {"sh_dc": colour}


def _is_released(block: Block) -> Array:
    return np.asarray(block["flags"] & WITHHELD == 0)


def _is_signal(block: Block) -> Array:
    low, high = NOISE_CLASSES
    return np.asarray((block["classification"] != low) & (block["classification"] != high))
