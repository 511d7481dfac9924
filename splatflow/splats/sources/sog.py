"""Open SOG, zipped or as a folder, or one level of a streamed SOG.

A WebP image can only be decoded whole. So a file of a single block is read when asked for, and the
images of a larger one are staged now, as raw pixels that any range can be read from.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from numbers import Integral

import numpy as np
import xarray as xr
from dask.tokenize import tokenize

from splatflow.core.errors import SplatflowError
from splatflow.engine.calls import Call
from splatflow.formats.ply.comments import parse_comments
from splatflow.formats.sog import decode as sog
from splatflow.formats.sog.archive import ZIP_MAGIC, SogArchive
from splatflow.formats.sog.json_fields import Fields, check_json_size
from splatflow.formats.sog.streamed import LeafRows, LodMeta, parse_lod_meta
from splatflow.formats.sog.webp import DECODE_BYTES_PER_PIXEL
from splatflow.formats.splat_values import Array, Block
from splatflow.splats.blocks import cloud_from_parts
from splatflow.splats.sort.sizing import rows_per_block
from splatflow.splats.sources.opening import EmptyError, Opening
from splatflow.storage.location import Location, Stat
from splatflow.storage.ranged_file import as_file

_PALETTE = "shN_centroids"
_RENDER_MODES = {model: mode for mode, model in sog.MODELS.items()}
_MOST_UNSTAGED_PIXELS = 1 << 20


@dataclass(frozen=True)
class _File:
    """One SOG: an archive, or the `meta.json` that lies beside its images."""

    location: Location
    meta: sog.SogMeta
    archive_size: int | None
    version: str

    @classmethod
    def of(cls, location: Location, found: Stat, start: bytes) -> "_File":
        if start.startswith(ZIP_MAGIC):
            meta = SogArchive(as_file(location, found.size), str(location)).meta()
            return cls(location, meta, found.size, found.version)
        meta = sog.parse_meta(start, str(location))
        # Elsewhere each look costs a request, and a new export changes the codebooks anyway.
        images = [location.parent / name for name in meta.images.values() if location.is_local]
        return cls(location, meta, None, tokenize(start, [at.existing().version for at in images]))

    @property
    def inputs(self) -> list[Location]:
        beside = self.meta.images.values() if self.archive_size is None else ()
        return [self.location, *(self.location.parent / name for name in beside)]

    def pixels(self, image: str, room: int | None = None) -> Array:
        name = self.meta.images[image]
        most = self.meta.most_pixels(image)
        most = most if room is None else min(most, room // DECODE_BYTES_PER_PIXEL)
        # Noise in all four channels takes a little over four bytes a pixel.
        limit = 5 * most
        if self.archive_size is not None:
            archive = SogArchive(as_file(self.location, self.archive_size), str(self.location))
            data = archive.read(name, limit)
        else:
            data = (self.location.parent / name).read(0, limit)
        return sog.decode_image(self.meta, image, data, max_pixels=most)


def open_sog(location: Location, found: Stat, opening: Opening) -> xr.Dataset:
    """Open an archive or a `meta.json`, or else a `lod-meta.json` that goes by another name."""
    start = _json_or_start(location, found)
    if not start.startswith(ZIP_MAGIC) and Fields.parse(start, str(location)).has("lodLevels"):
        return open_streamed_sog(location, found, opening, None)
    file = _File.of(location, found, start)
    if not file.meta.count:
        raise EmptyError(f"{location} is empty: it holds no splats.")
    return _cloud(
        location, {0: file}, [LeafRows(0, 0, file.meta.count)], file.meta, file.inputs, opening
    )


def open_streamed_sog(
    location: Location, found: Stat, opening: Opening, level: int | None
) -> xr.Dataset:
    scene = parse_lod_meta(_json_or_start(location, found), str(location))
    files, runs = _level_of(scene, location, 0 if level is None else level)
    if scene.environment:
        opening.note(
            location, f"left out the environment, {scene.environment}, which is in no level"
        )
    first = files[runs[0].file].meta
    tags = replace(
        first, model=scene.model or first.model, comments=scene.comments or first.comments
    )
    # Every worker checks every input, which on a server would take a request for each image.
    inputs = [at for file in files.values() for at in file.inputs if location.is_local]
    return _cloud(location, files, runs, tags, [location, *inputs], opening)


def _cloud(
    location: Location,
    files: dict[int, _File],
    runs: Sequence[LeafRows],
    tags: sog.SogMeta,
    inputs: Sequence[Location],
    opening: Opening,
) -> xr.Dataset:
    metas = [file.meta for file in files.values()]
    coeffs = max(meta.coeffs for meta in metas)
    parts = _parts(location, files, runs, coeffs, opening)
    if any(meta.above_opaque for meta in metas):
        opening.note(location, "clamped opacities above 1")
    if fields := dict.fromkeys(name for meta in metas for name in meta.blind_fields):
        opening.note(location, f"ignored the blind data {str(list(fields))[1:-1]:.200}")
    origin, attrs = parse_comments(tags.comments)
    if tags.model:
        attrs["render_mode"] = _RENDER_MODES[tags.model]
    token = tokenize(location.url, runs, [file.version for file in files.values()])
    return cloud_from_parts(
        token, parts, coeffs, inputs=inputs, source=opening.scratch, origin=origin, attrs=attrs
    )


def _json_or_start(location: Location, found: Stat) -> bytes:
    """Return the first bytes of an archive, or all of anything else."""
    start = location.read(0, 1 << 16)
    if start.startswith(ZIP_MAGIC) or len(start) >= found.size:
        return start
    check_json_size(found.size, str(location))
    return location.read()


def _level_of(
    scene: LodMeta, location: Location, level: int
) -> tuple[dict[int, _File], list[LeafRows]]:
    if not isinstance(level, Integral) or not 0 <= level < scene.levels:
        raise SplatflowError(
            f"{location} has no level {level!r}. Choose from 0, the finest, to {scene.levels - 1}."
        )
    files: dict[int, _File] = {}
    if not (runs := scene.runs(level)):
        raise EmptyError(f"{location} holds no splats at level {level}. Choose another.")
    for run in runs:
        if run.file not in files:
            at = location.parent / scene.filenames[run.file]
            found = at.existing()
            files[run.file] = _File.of(at, found, _json_or_start(at, found))
        if run.offset + run.count > (meta := files[run.file].meta).count:
            raise SplatflowError(
                f"{location} wants {run.offset + run.count:,} splats of {meta.name}, which holds "
                f"{meta.count:,}. They may come from different exports: copy the scene again."
            )
    return files, runs


def _parts(
    location: Location,
    files: dict[int, _File],
    runs: Sequence[LeafRows],
    coeffs: int,
    opening: Opening,
) -> list[tuple[int, Callable[[], Block]]]:
    step = rows_per_block(56 + 12 * coeffs)
    large = {
        index: file
        for index, file in files.items()
        if file.meta.count > step or file.meta.pixels(_PALETTE) > _MOST_UNSTAGED_PIXELS
    }
    staged = _stage(location, large, opening) if large else {}
    parts: list[tuple[int, Callable[[], Block]]] = []
    for run in runs:
        file, folder = files[run.file], staged.get(run.file)
        for first in range(run.offset, run.offset + run.count, step):
            rows = min(step, run.offset + run.count - first)
            parts.append((rows, partial(_read, file, folder, first, rows, coeffs)))
    return parts


def _stage(location: Location, files: dict[int, _File], opening: Opening) -> dict[int, Location]:
    """Return the folder of each file's raw pixels."""
    images = [(index, file, image) for index, file in files.items() for image in file.meta.images]
    pixels = [file.meta.pixels(image) for _, file, image in images]
    peak = DECODE_BYTES_PER_PIXEL * (max(pixels) + sog.SPARE_PIXELS)
    room = opening.runner.budget.require(peak, f"unpacking the images of {location}")
    folder = opening.folder(location, 4 * sum(pixels))
    folders = {index: folder / str(index) for index in files}
    calls = [Call(_stage_image, file, image, room, folders[i] / image) for i, file, image in images]
    opening.run("Unpacking", calls, room)
    return folders


def _stage_image(file: _File, image: str, room: int, target: Location) -> None:
    target.write(file.pixels(image, room))


def _read(file: _File, staged: Location | None, first: int, rows: int, coeffs: int) -> Block:
    meta, tables = file.meta, {}
    for image in meta.images:
        start, count = (0, meta.pixels(image)) if image == _PALETTE else (first, rows)
        if staged is None:
            tables[image] = file.pixels(image)[start : start + count]
        else:
            tables[image] = np.empty((count, 4), np.uint8)
            (staged / image).read_into(tables[image], 4 * start)
    block = sog.decode_rows(meta, tables, meta.variables)
    if meta.coeffs < coeffs:
        rest = block.get("sh_rest", np.empty((rows, 3, 0), np.float32))
        block["sh_rest"] = np.pad(rest, [(0, 0), (0, 0), (0, coeffs - meta.coeffs)])
    return block
