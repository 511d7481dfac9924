"""Open SOG, zipped or as a folder, or one level of a streamed SOG with its environment.

A WebP image can only be decoded whole. So a file of a single block is read when asked for, and the
images of a larger one are staged now, as raw pixels that any range can be read from. A writer
that needs each splat once may instead take a scene's files as they are, a task for each.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from splatflow.core.errors import SplatflowError
from splatflow.core.sizes import batches
from splatflow.core.tokens import token
from splatflow.engine.calls import Call
from splatflow.engine.columns import Part, Source
from splatflow.engine.job import Job
from splatflow.engine.plan import Stage
from splatflow.formats.ply.comments import parse_comments
from splatflow.formats.sniff import ZIP_MAGIC
from splatflow.formats.sog.archive import SogArchive
from splatflow.formats.sog.decode import (
    MODELS,
    SPARE_PIXELS,
    SogMeta,
    decode_image,
    decode_into,
    decode_rows,
    from_log,
    parse_meta,
)
from splatflow.formats.sog.json_fields import Fields, check_json_size
from splatflow.formats.sog.streamed import LeafRows, LodMeta, parse_lod_meta
from splatflow.formats.sog.webp import DECODE_BYTES_PER_PIXEL, HEADER_BYTES
from splatflow.formats.splat_values import EXCESS, Array, Block, with_padded_harmonics
from splatflow.splats.cloud import (
    ENVIRONMENT,
    Cloud,
    PackedFile,
    PackedSource,
    rows_per_block,
    splat_bytes,
)
from splatflow.splats.limits import box_around, with_limits
from splatflow.splats.sources.far import centred
from splatflow.splats.sources.probed import EmptyError, ProbedFile
from splatflow.splats.sources.staging import unpacking
from splatflow.storage.address import Stat
from splatflow.storage.location import Location
from splatflow.storage.ranged_file import as_file
from splatflow.storage.requests import map_in_threads, requests_to_read, requests_to_write

_PALETTE = "shN_centroids"
_RENDER_MODES = {model: mode for mode, model in MODELS.items()}
_MOST_UNSTAGED_PIXELS = 1 << 20
# To decode a file in one task takes about the room that any task has, and needs files to share out.
_MOST_PACKED_SPLATS, _FEWEST_PACKED_FILES = 1 << 20, 3
_ENVIRONMENT_FILE = -1
"""Its index among a streamed scene's files."""


@dataclass(frozen=True)
class _SogFile:
    """One SOG: an archive, or the `meta.json` that lies beside its images."""

    location: Location
    meta: SogMeta
    archive_size: int | None
    version: str
    images: Mapping[str, Location]
    """Those that are not in an archive, by name."""

    @classmethod
    def of(cls, location: Location, found: Stat, start: bytes) -> "_SogFile":
        if start.startswith(ZIP_MAGIC):
            meta = SogArchive(as_file(location, found.size), str(location)).meta()
            return cls(location, meta, found.size, found.version, {})
        beside = partial(location.beside, found)
        meta = parse_meta(start, str(location), lambda name: beside(name).read(0, HEADER_BYTES))
        names = list(meta.images.values())
        each = map if location.is_local else map_in_threads
        images = dict(zip(names, each(lambda name: beside(name).pinned(), names), strict=True))
        versions = [image.pin and image.pin.stat.version for image in images.values()]
        return cls(location, meta, None, token(start, versions), images)

    @classmethod
    def beside(cls, manifest: Location, stat: Stat, name: str) -> "_SogFile":
        at = manifest.beside(stat, name)
        at = at.pinned(found := at.existing())
        return cls.of(at, found, _json_or_start(at, found))

    @property
    def inputs(self) -> list[Location]:
        return [self.location, *self.images.values()]

    def pixels(self, image: str, room: int | None = None) -> Array:
        name = self.meta.images[image]
        most = self.meta.most_pixels(image)
        most = most if room is None else min(most, room // DECODE_BYTES_PER_PIXEL)
        # Noise in all four channels takes a little over four bytes per pixel.
        limit = 5 * most
        if self.archive_size is not None:
            archive = SogArchive(as_file(self.location, self.archive_size), str(self.location))
            data = archive.read(name, limit)
        else:
            data = self.images[name].read(0, limit)
        return decode_image(self.meta, image, data, max_pixels=most)


def open_sog(found: ProbedFile) -> Cloud | Job[Cloud]:
    """Open an archive or a `meta.json`, or else a `lod-meta.json` that goes by another name."""
    start = _json_or_start(found.location, found.stat)
    if not start.startswith(ZIP_MAGIC) and Fields.parse(start, str(found.location)).has(
        "lodLevels"
    ):
        return open_streamed(found)
    file = _SogFile.of(found.location, found.stat, start)
    if not file.meta.count:
        raise found.empty()
    return _cloud(found, {0: file}, [LeafRows(0, 0, file.meta.count)], file.meta, file.inputs)


def open_streamed(
    found: ProbedFile, level: int = 0, no_environment: bool = False
) -> Cloud | Job[Cloud]:
    location = found.location
    scene = parse_lod_meta(_json_or_start(location, found.stat), str(location))
    files, runs = _level_of(scene, location, found.stat, level)
    if scene.environment and not no_environment:
        try:
            sky = _SogFile.beside(location, found.stat, scene.environment)
        except SplatflowError as error:
            raise SplatflowError(
                f"{error} That is the environment of {location}; --no-environment leaves it out."
            ) from None
        if sky.meta.count:
            files[_ENVIRONMENT_FILE] = sky
            runs.append(LeafRows(_ENVIRONMENT_FILE, 0, sky.meta.count))
    first = files[runs[0].file].meta
    tags = replace(
        first, model=scene.model or first.model, comments=scene.comments or first.comments
    )
    # Every worker checks every input, which on a server would take a request for each image.
    inputs = [at for file in files.values() for at in file.inputs if location.is_local]
    return _cloud(found, files, runs, tags, [location, *inputs])


def _cloud(
    found: ProbedFile,
    files: dict[int, _SogFile],
    runs: Sequence[LeafRows],
    tags: SogMeta,
    inputs: Sequence[Location],
) -> Cloud | Job[Cloud]:
    location, metas = found.location, [file.meta for file in files.values()]
    coeffs = max(meta.coeffs for meta in metas)
    above_one = any(meta.above_opaque for meta in metas)
    if fields := dict.fromkeys(name for meta in metas for name in meta.blind_fields):
        found.note(f"ignored the blind data {str(list(fields))[1:-1]:.200}")
    origin, attrs = parse_comments(tags.comments, location)
    if tags.model:
        attrs["render_mode"] = _RENDER_MODES[tags.model]
    name = token(location.url, runs, [file.version for file in files.values()])
    corners = from_log(np.array([end for meta in metas for end in (meta.log_low, meta.log_high)]))
    limits = dict(zip(files, map(box_around, corners.reshape(-1, 2, 3)), strict=True))
    # The sky is far wider than the scene, and comes last.
    corners = corners[: 2 * len(files.keys() - {_ENVIRONMENT_FILE})]
    step = rows_per_block(splat_bytes(coeffs))
    large = {
        index: file
        for index, file in files.items()
        if file.meta.count > step or file.meta.pixels(_PALETTE) > _MOST_UNSTAGED_PIXELS
    }

    def cloud_in(folder: Location | None, staged: list[Location], **source: Any) -> Cloud:
        parts: list[Part] = []
        marks: list[Part] = []
        boxes = []
        for run in runs:
            unpacked = folder / str(run.file) if folder and run.file in large else None
            for rows in batches(run.count, step):
                first = run.offset + rows.start
                boxes.append(limits[run.file])
                read = partial(
                    _read, files[run.file], unpacked, first, len(rows), coeffs, above_one
                )
                parts.append((len(rows), read))
                marks.append(
                    (len(rows), partial(np.full, len(rows), run.file == _ENVIRONMENT_FILE))
                )
        requests = len(metas[0].images) * requests_to_read(folder or location)
        source |= {"inputs": [*inputs, *staged], "requests": requests}
        cloud = Cloud.of(name, parts, coeffs, origin, attrs, **source)
        cloud = centred(found, with_limits(cloud, np.array(boxes)), corners, 20)
        if above_one:
            cloud = cloud.also_reading(EXCESS)
        if _ENVIRONMENT_FILE in files:
            mark = Source.of(f"environment-{name}", marks, dtype=np.dtype(bool), dims=("splat",))
            cloud = cloud.with_columns(**{ENVIRONMENT: mark})
        return cloud

    def stage_in(scratch: Location) -> Stage:
        images = [(index, image) for index, file in large.items() for image in file.meta.images]
        pixels = [large[index].meta.pixels(image) for index, image in images]
        return Stage(
            "Unpacking",
            images,
            DECODE_BYTES_PER_PIXEL * (max(pixels) + SPARE_PIXELS),
            scratch_bytes=4 * sum(pixels),
            requests=sum(
                requests_to_read(location) + requests_to_write(scratch, 4 * n) for n in pixels
            ),
            purpose=f"unpacking the images of {location}",
        )

    def call_for(task: tuple[int, str], folder: Location, room: int) -> Call:
        index, image = task
        return Call(_stage_image, large[index], image, room, folder / str(index) / image)

    if not large:
        return cloud_in(None, [])
    job = unpacking(name, stage_in, call_for, partial(cloud_in, details=PackedSource()))
    longest, count = max(meta.count for meta in metas), sum(run.count for run in runs)
    if above_one or longest > min(_MOST_PACKED_SPLATS, count // _FEWEST_PACKED_FILES):
        return job
    return replace(job, packed=lambda: cloud_in(None, [], details=_packed(files, runs, coeffs)))


def _packed(files: Mapping[int, _SogFile], runs: Sequence[LeafRows], coeffs: int) -> PackedSource:
    spans: dict[int, list[tuple[int, range]]] = {index: [] for index in files}
    end, found, requests = 0, [], 0
    for run in runs:
        spans[run.file].append((run.offset, range(end, end := end + run.count)))
    for index, file in files.items():
        pixels = [file.meta.pixels(image) + SPARE_PIXELS for image in file.meta.images]
        held = 4 * sum(pixels) + (DECODE_BYTES_PER_PIXEL - 4) * max(pixels)
        windows = partial(_windows, file, spans[index], coeffs)
        found.append(PackedFile([rows for _, rows in spans[index]], held, windows))
        requests += len(pixels) * requests_to_read(file.location)
    return PackedSource(found, requests)


def _windows(
    file: _SogFile,
    spans: Sequence[tuple[int, range]],
    coeffs: int,
    columns: Mapping[str, int],
    table: Array,
    room: int,
) -> Iterator[tuple[int, Array]]:
    """Each span is a first row in the file, and the rows that it has in the cloud."""
    meta, images = file.meta, {}
    for image in meta.images:
        images[image] = file.pixels(image, room)
        room -= np.asarray(images[image].base).nbytes  # With its padding.
    for offset, rows in spans:
        for some in batches(len(rows), len(table)):
            part, window = slice(offset + some.start, offset + some.stop), table[: len(some)]
            tables = {name: at if name == _PALETTE else at[part] for name, at in images.items()}
            for name in meta.variables:
                decode_into(meta, tables, name, window, columns[name], coeffs)
            yield rows.start + some.start, window


def _json_or_start(location: Location, found: Stat) -> bytes:
    """Return the first bytes of an archive, or all of anything else."""
    start = location.read(0, 1 << 16)
    if start.startswith(ZIP_MAGIC) or len(start) >= found.size:
        return start
    check_json_size(found.size, str(location))
    return location.read()


def _level_of(
    scene: LodMeta, location: Location, stat: Stat, level: int
) -> tuple[dict[int, _SogFile], list[LeafRows]]:
    if not 0 <= level < scene.levels:
        raise SplatflowError(
            f"{location} has no level {level!r}. Choose from 0, the finest, to {scene.levels - 1}."
        )
    files: dict[int, _SogFile] = {}
    if not (runs := scene.runs(level)):
        raise EmptyError(f"{location} holds no splats at level {level}. Choose another.")
    for run in runs:
        if run.file not in files:
            files[run.file] = _SogFile.beside(location, stat, scene.filenames[run.file])
        if run.offset + run.count > (meta := files[run.file].meta).count:
            raise SplatflowError(
                f"{location} wants {run.offset + run.count:,} splats of {meta.name}, which holds "
                f"{meta.count:,}. They may come from different exports: copy the scene again."
            )
    return files, runs


def _stage_image(file: _SogFile, image: str, room: int, target: Location) -> None:
    target.write(file.pixels(image, room))


def _read(
    file: _SogFile, staged: Location | None, first: int, rows: int, coeffs: int, above_one: bool
) -> Block:
    meta, tables = file.meta, {}
    for image in meta.images:
        start, count = (0, meta.pixels(image)) if image == _PALETTE else (first, rows)
        if staged is None:
            tables[image] = file.pixels(image)[start : start + count]
        else:
            tables[image] = (staged / image).read_into(np.empty((count, 4), np.uint8), 4 * start)
    block = with_padded_harmonics(decode_rows(meta, tables, meta.variables), coeffs)
    return {EXCESS: np.zeros(rows, np.float32), **block} if above_one else block
