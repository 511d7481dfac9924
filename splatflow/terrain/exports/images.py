"""Plans that write a raster of 8-bit or 16-bit values as a PNG or RAW file, or in tiles."""

import os
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import product
from typing import Any

import numpy as np

from splatflow.core.arrays import Array
from splatflow.core.errors import SplatflowError
from splatflow.core.sizes import slices
from splatflow.engine.calls import Call
from splatflow.engine.plan import Plan, PlanContext, Stage
from splatflow.engine.workspace.joining import filling, joining
from splatflow.engine.workspace.workspace import Workspace
from splatflow.formats import png16
from splatflow.storage.location import Location
from splatflow.storage.pieces import Assembler, Span, spilled
from splatflow.storage.requests import requests_to_write
from splatflow.terrain.heights import Raster
from splatflow.terrain.scratch_raster import Heights

BAND_SAMPLES = 2**21
BAND_BYTES_PER_SAMPLE = 20  # the heights, their float64 copy and the 16-bit values
SMALL_FILE_BYTES = 4096
PNG_SHARE = 0.6  # of the raw size, as usual for terrain
MAX_TILES = 2**18


@dataclass(frozen=True)
class Image:
    location: Location
    shape: tuple[int, ...]
    tile_side: int | None
    bits: int
    bands: int = 1

    @property
    def is_png(self) -> bool:
        return self.location.name.lower().endswith(".png")

    @property
    def sample_bytes(self) -> int:
        return self.bits // 8 * self.bands

    @cached_property
    def files(self) -> dict[str, tuple[range, range]]:
        """Each file's name, and the samples of the field that it holds."""
        side, name, (rows, columns) = self.tile_side, self.location.name, map(range, self.shape)
        if side is None:
            return {name: (rows, columns)}
        down, across = (range(0, max(count - 1, 1), side - 1) for count in self.shape)
        if len(down) * len(across) > MAX_TILES:
            raise SplatflowError(
                f"{self.location} would take {len(down) * len(across):,} tiles of {side:,} "
                f"samples, and the limit is {MAX_TILES:,}. Use a larger tile size, or write a "
                "window."
            )
        stem, suffix = os.path.splitext(name)
        return {
            f"{stem}_x{j}_y{i}{suffix}": (rows[top : top + side], columns[left : left + side])
            for (i, top), (j, left) in product(enumerate(down), enumerate(across))
        }

    def plan(self, raster: Raster, context: PlanContext) -> Plan[None]:
        """Its `run` takes the values, of the right type."""
        if self.tile_side is None:
            return self._single(raster, context)
        return self._tiled(raster, self.tile_side, context)

    def _single(self, raster: Raster, context: PlanContext) -> Plan[None]:
        (rows, columns), image = self.shape, self.location
        bands, size = _bands(range(rows), columns), self.sample_bytes * rows * columns
        requests = raster.requests(context, ((band, range(columns)) for band in bands))
        stage = Stage(
            "Writing",
            bands,
            len(bands[0]) * columns * BAND_BYTES_PER_SAMPLE + raster.read_bytes,
            scratch_bytes=self.is_png * size,
            requests=requests + self.is_png * len(bands) * requests_to_write(context.scratch),
        )
        if self.is_png:
            file: Plan[Any] = joining(image, int(PNG_SHARE * size), len(bands), context)
        else:
            file = filling(image, size, [size // rows * len(band) for band in bands], context)

        def run_raw(workspace: Workspace, values: Heights) -> None:
            with file.run(workspace) as raw:
                workspace.run(stage, partial(Call, _write_raw_band, values, columns, raw))

        def run_png(workspace: Workspace, values: Heights) -> None:
            write = partial(Call, _write_png_band, values, columns, workspace.folder("bands"))
            spans, checksums = zip(*workspace.run(stage, write), strict=True)
            head = png16.head(columns, rows, self.bits, self.bands)
            file.run(workspace, [head, *spans, png16.tail(checksums)])

        # Room is asked for an image that does not compress at all.
        spare = size + rows - file.total("output_bytes")
        return Plan([stage, file], run_png if self.is_png else run_raw, output_bytes=spare)

    def _tiled(self, raster: Raster, side: int, context: PlanContext) -> Plan[None]:
        size, image, tiles = self.sample_bytes * side**2, self.location, self.files
        windows = ((band, across) for down, across in tiles.values() for band in _bands(down, side))
        writes = requests_to_write(image, int(size * (PNG_SHARE if self.is_png else 1)))
        band_bytes = min(side**2, BAND_SAMPLES) * BAND_BYTES_PER_SAMPLE + raster.read_bytes
        stage = Stage(
            "Writing",
            list(tiles),
            size * (1 if image.is_local else 2) + band_bytes,
            requests=raster.requests(context, windows) + len(tiles) * writes,
        )
        head = png16.head(side, side, self.bits, self.bands) if self.is_png else b""

        def run(workspace: Workspace, values: Heights) -> None:
            def call_for(name: str) -> Call:
                target = workspace.staged(image.parent / name)
                return Call(_write_tile, values, *tiles[name], side, head, target)

            workspace.run(stage, call_for)

        output_bytes = (size + side + SMALL_FILE_BYTES) * len(tiles)
        return Plan([stage], run, output_bytes=output_bytes, files=len(tiles))


def _bands(rows: range, columns: int) -> list[range]:
    return slices(rows, max(BAND_SAMPLES // columns, 1))


def _write_raw_band(values: Heights, columns: int, file: Assembler, rows: range) -> None:
    band = values.read(rows, range(columns))
    file.write(rows.start * band[0].nbytes, band)


def _write_png_band(
    values: Heights, columns: int, folder: Location, rows: range
) -> tuple[Span, tuple[int, int]]:
    chunk, checksum = png16.band(values.read(rows, range(columns)))
    return spilled(folder / str(rows.start), chunk), checksum


def _write_tile(
    values: Heights, rows: range, columns: range, side: int, png_head: bytes, target: Location
) -> None:
    def padded(band: range) -> Array:
        inside = range(min(band.start, rows.stop - 1), min(band.stop, rows.stop))
        known = values.read(inside, columns)
        beyond = [(0, len(band) - len(inside)), (0, side - len(columns)), (0, 0)]
        return np.pad(known, beyond[: known.ndim], "edge")

    bands = map(padded, _bands(range(rows.start, rows.start + side), side))
    if png_head:
        chunks, checksums = zip(*map(png16.band, bands), strict=True)
        target.write(png_head, *chunks, png16.tail(checksums))
    else:
        target.write(*bands)
