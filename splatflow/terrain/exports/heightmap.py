"""16-bit PNG or RAW heightmaps, single or in tiles, with a JSON file that scales them."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import product
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from splatflow.core import arguments
from splatflow.core.errors import SplatflowError, warn
from splatflow.core.sizes import MB, ceil_div
from splatflow.engine.calls import Call
from splatflow.engine.workspace.workspace import Job
from splatflow.formats import png16
from splatflow.storage.location import Location
from splatflow.storage.pieces import Assembler, Piece, Span
from splatflow.terrain.exports.export import Export
from splatflow.terrain.exports.sixteen_bits import TOP_VALUE, Coding, coding_for
from splatflow.terrain.field import describe_place
from splatflow.terrain.heights import Heights, Terrain
from splatflow.terrain.noise.world import recipe_of

BAND_SAMPLES = 2**21
BAND_BYTES_PER_SAMPLE = 20  # the heights, their float64 copy and the 16-bit values
SMALL_FILE_BYTES = 4096
MAX_TILE_SIZE = 16385
MAX_TILES = 2**18
MAX_DESCRIPTION_BYTES = 64 * MB


class HeightmapExport(Export):
    """With tiles, the JSON file is the job's destination: it lists them, and appears last."""

    def __init__(self, field: xr.DataArray, destination: Location, tile_size: int | None) -> None:
        self.field, self.image = field, destination
        self.description = destination.parent / f"{destination.name}.json"
        self.stem, self.suffix = os.path.splitext(destination.name)
        self.is_png = self.suffix.lower() == ".png"
        rows, columns = field.shape
        self.tile_size: int | None = None
        if tile_size is None:
            super().__init__(destination)
            self.companions = [self.description.name]
            self.stages = {"Writing": ceil_div(rows, _band_rows(columns))}
            self.task_bytes = min(_band_rows(columns), rows) * columns * BAND_BYTES_PER_SAMPLE
            self.output_bytes = 2 * field.size + rows + SMALL_FILE_BYTES
            self.scratch_bytes = self.output_bytes if self.is_png else 0
            return
        super().__init__(self.description)
        side = self.tile_size = arguments.whole_number("tile_size", tile_size, 2, MAX_TILE_SIZE)
        down, across = (max(ceil_div(count - 1, side - 1), 1) for count in field.shape)
        if down * across > MAX_TILES:
            raise SplatflowError(
                f"{destination} would take {down * across:,} tiles of {side:,} samples, and the "
                f"limit is {MAX_TILES:,}. Use a larger tile size, or write a window."
            )
        self.tiles = {
            f"{self.stem}_x{j}_y{i}{self.suffix}": (i * (side - 1), j * (side - 1))
            for i, j in product(range(down), range(across))
        }
        self.companions = list(self.tiles)
        self.files = len(self.tiles)
        self.stages = {"Writing": self.files}
        self.output_bytes = (2 * side**2 + side + SMALL_FILE_BYTES) * len(self.tiles)
        held = 2 * side**2 * (1 if destination.is_local else 2)
        self.task_bytes = held + min(side**2, BAND_SAMPLES) * BAND_BYTES_PER_SAMPLE

    def write(self, job: Job, terrain: Terrain) -> None:
        coding = coding_for(terrain, str(self.image))
        if self.tile_size:
            self._write_tiles(job, terrain.heights, coding, self.tile_size)
        else:
            self._write_single(job, terrain.heights, coding)
        text = json.dumps(self._describe(coding), indent=1) + "\n"
        (job.staging / self.description.name).write(text.encode())

    def _write_single(self, job: Job, heights: Heights, coding: Coding) -> None:
        rows, columns = self.field.shape
        bands = [(heights, coding, band, columns) for band in _bands(range(rows), columns)]
        if not self.is_png:
            file = job.file(2 * rows * columns)
            calls = [Call(_write_raw_band, *band, file) for band in bands]
            job.run("Writing", calls, task_bytes=self.task_bytes)
            return
        files = [job.scratch / "bands" / str(number) for number in range(len(bands))]
        calls = [
            Call(_write_png_band, *band, file) for band, file in zip(bands, files, strict=True)
        ]
        sizes, checksums = zip(*job.run("Writing", calls, task_bytes=self.task_bytes), strict=True)
        spans: list[Piece] = [Span(file, 0, size) for file, size in zip(files, sizes, strict=True)]
        job.concatenate([png16.head(columns, rows), *spans, png16.tail(checksums)])

    def _write_tiles(self, job: Job, heights: Heights, coding: Coding, side: int) -> None:
        rows, columns = self.field.shape
        top, left = list(self.tiles.values())[-1]
        if (top + side, left + side) != (rows, columns):
            warn(
                f"{self.image}: {columns:,}x{rows:,} samples do not fill whole tiles of {side:,}, "
                f"so the last ones repeat the terrain's edge. A size of {left + side}x{top + side} "
                "would fill them."
            )
        calls = []
        for name, (top, left) in self.tiles.items():
            window = range(top, min(top + side, rows)), range(left, min(left + side, columns))
            target = job.staging / name
            calls.append(Call(_write_tile, heights, coding, *window, side, self.is_png, target))
        job.run("Writing", calls, task_bytes=self.task_bytes)

    def _describe(self, coding: Coding) -> dict[str, Any]:
        rows, columns = self.field.shape
        described: dict[str, Any] = {
            "format": "png" if self.is_png else "raw uint16 little-endian",
            "width": columns,
            "height": rows,
            "offset": coding.offset,
            "scale": coding.scale,
            "exact": coding.exact,
            "min_height": coding.offset,
            "max_height": coding.offset + TOP_VALUE * coding.scale,
            **describe_place(self.field),
            "recipe": recipe_of(self.field.attrs),
        }
        if described["spacing"] is None:
            warn(f"{self.description} gives no spacing, since the coordinates are not even.")
        if self.tile_size:
            described["tile_size"] = self.tile_size
            described["tiles"] = [
                {"file": name, "row": top, "column": left}
                for name, (top, left) in self.tiles.items()
            ]
        return described

    def obsolete(self) -> list[str]:
        """Return the images that the earlier JSON file scaled, since the new one will not."""
        pattern = re.compile(rf"{re.escape(self.stem)}_x\d+_y\d+{re.escape(self.suffix)}")
        with suppress(ValueError, LookupError, TypeError, RecursionError):
            earlier = json.loads(self.description.read(0, MAX_DESCRIPTION_BYTES))
            if "tiles" in earlier:
                return [
                    tile["file"] for tile in earlier["tiles"] if pattern.fullmatch(tile["file"])
                ]
            return [self.image.name] if "min_height" in earlier else []
        return []


def _band_rows(columns: int) -> int:
    return max(BAND_SAMPLES // columns, 1)


def _bands(rows: range, columns: int) -> Iterator[range]:
    step = _band_rows(columns)
    return (rows[start : start + step] for start in range(0, len(rows), step))


def _write_raw_band(
    heights: Heights, coding: Coding, rows: range, columns: int, file: Assembler
) -> None:
    file.write(2 * rows.start * columns, coding.values(heights.read(rows, range(columns))))


def _write_png_band(
    heights: Heights, coding: Coding, rows: range, columns: int, file: Location
) -> tuple[int, tuple[int, int]]:
    chunk, checksum = png16.band(coding.values(heights.read(rows, range(columns))))
    return file.write(chunk), checksum


def _write_tile(
    heights: Heights,
    coding: Coding,
    rows: range,
    columns: range,
    side: int,
    is_png: bool,
    target: Location,
) -> None:
    def padded(band: range) -> NDArray[np.uint16]:
        inside = range(min(band.start, rows.stop - 1), min(band.stop, rows.stop))
        values = coding.values(heights.read(inside, columns))
        return np.pad(values, ((0, len(band) - len(inside)), (0, side - len(columns))), "edge")

    bands = map(padded, _bands(range(rows.start, rows.start + side), side))
    if is_png:
        chunks, checksums = zip(*map(png16.band, bands), strict=True)
        target.write(png16.head(side, side), *chunks, png16.tail(checksums))
    else:
        target.write(*bands)
