"""16-bit PNG or RAW heightmaps, single or in tiles, with a JSON file that scales them."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from splatflow.core import arguments
from splatflow.core.errors import SplatflowError, warn
from splatflow.core.sizes import MB
from splatflow.core.written import Written
from splatflow.engine.calls import Call
from splatflow.engine.job import Job
from splatflow.engine.plan import Plan, Setting, Stage
from splatflow.engine.workspace.joining import filling, joining
from splatflow.engine.workspace.workspace import Workspace
from splatflow.formats import png16
from splatflow.storage.location import Location
from splatflow.storage.pieces import Assembler, Span, spilled
from splatflow.storage.requests import requests_to_write
from splatflow.terrain.exports.job import exporting
from splatflow.terrain.exports.sixteen_bits import TOP_VALUE, Coding, coding_for
from splatflow.terrain.field import describe_place
from splatflow.terrain.heights import Heights, Raster, Terrain
from splatflow.terrain.noise.world import recipe_of

BAND_SAMPLES = 2**21
BAND_BYTES_PER_SAMPLE = 20  # the heights, their float64 copy and the 16-bit values
SMALL_FILE_BYTES = 4096
PNG_SHARE = 0.6  # of the raw size, as usual for terrain
MAX_TILE_SIZE = 16385
MAX_TILES = 2**18
MAX_DESCRIPTION_BYTES = 64 * MB


def write(field: xr.DataArray, destination: Location, tile_size: int | None = None) -> Job[Written]:
    """With tiles, the JSON file is the job's destination: it lists them, and appears last."""
    raster, description = Raster(field), destination.parent / f"{destination.name}.json"
    tiles = {} if tile_size is None else _tiles(field, destination, tile_size)

    def plan(setting: Setting) -> Plan[None]:
        if tile_size is None:
            images = _single(raster, destination, setting)
        else:
            images = _tiled(raster, destination, tiles, int(tile_size), setting)

        def run(workspace: Workspace, terrain: Terrain) -> None:
            coding = coding_for(terrain, str(destination))
            images.run(workspace, terrain.heights, coding)
            described = _describe(field, destination, coding)
            if described["spacing"] is None:
                warn(f"{description} gives no spacing, since the coordinates are not even.")
            if tile_size is not None:
                described["tile_size"] = int(tile_size)
                described["tiles"] = [
                    {"file": name, "row": rows.start, "column": columns.start}
                    for name, (rows, columns) in tiles.items()
                ]
            workspace.staged(description).write((json.dumps(described, indent=1) + "\n").encode())

        return Plan(
            [images],
            run,
            output_bytes=SMALL_FILE_BYTES,
            files=1,
            requests=requests_to_write(destination),
        )

    last, companions = (description, list(tiles)) if tiles else (destination, [description.name])
    obsolete = partial(_earlier_images, destination, description)
    return exporting(raster, last, plan, companions=companions, obsolete=obsolete)


def _is_png(image: Location) -> bool:
    return image.name.lower().endswith(".png")


def _single(raster: Raster, image: Location, setting: Setting) -> Plan[None]:
    rows, columns = raster.field.shape
    bands, is_png = list(_bands(range(rows), columns)), _is_png(image)
    requests = raster.requests(setting, ((band, range(columns)) for band in bands))
    stage = Stage(
        "Writing",
        bands,
        len(bands[0]) * columns * BAND_BYTES_PER_SAMPLE,
        scratch_bytes=is_png * 2 * rows * columns,
        requests=requests + is_png * len(bands) * requests_to_write(setting.scratch),
    )
    if is_png:
        file: Plan[Any] = joining(image, int(PNG_SHARE * 2 * rows * columns), len(bands), setting)
    else:
        file = filling(
            image, 2 * rows * columns, [2 * len(band) * columns for band in bands], setting
        )

    def run_raw(workspace: Workspace, heights: Heights, coding: Coding) -> None:
        with file.run(workspace) as raw:
            workspace.run(stage, partial(Call, _write_raw_band, heights, coding, columns, raw))

    def run_png(workspace: Workspace, heights: Heights, coding: Coding) -> None:
        write = partial(Call, _write_png_band, heights, coding, columns, workspace.folder("bands"))
        spans, checksums = zip(*workspace.run(stage, write), strict=True)
        file.run(workspace, [png16.head(columns, rows), *spans, png16.tail(checksums)])

    # Room is asked for an image that does not compress at all.
    spare = 2 * rows * columns + rows - file.total("output_bytes")
    return Plan([stage, file], run_png if is_png else run_raw, output_bytes=spare)


def _tiles(field: xr.DataArray, image: Location, tile_size: int) -> dict[str, tuple[range, range]]:
    """Return each tile's name, and the samples of the field that it holds."""
    side = arguments.whole_number("tile_size", tile_size, 2, MAX_TILE_SIZE)
    down, across = (range(0, max(count - 1, 1), side - 1) for count in field.shape)
    if len(down) * len(across) > MAX_TILES:
        raise SplatflowError(
            f"{image} would take {len(down) * len(across):,} tiles of {side:,} samples, and the "
            f"limit is {MAX_TILES:,}. Use a larger tile size, or write a window."
        )
    (stem, suffix), (rows, columns) = os.path.splitext(image.name), map(range, field.shape)
    return {
        f"{stem}_x{j}_y{i}{suffix}": (rows[top : top + side], columns[left : left + side])
        for (i, top), (j, left) in product(enumerate(down), enumerate(across))
    }


def _tiled(
    raster: Raster,
    image: Location,
    tiles: dict[str, tuple[range, range]],
    side: int,
    setting: Setting,
) -> Plan[None]:
    size, (rows, columns) = 2 * side**2, raster.field.shape
    windows = ((band, across) for down, across in tiles.values() for band in _bands(down, side))
    written = int(size * (PNG_SHARE if _is_png(image) else 1))
    stage = Stage(
        "Writing",
        list(tiles),
        size * (1 if image.is_local else 2) + min(side**2, BAND_SAMPLES) * BAND_BYTES_PER_SAMPLE,
        requests=raster.requests(setting, windows) + len(tiles) * requests_to_write(image, written),
    )

    def run(workspace: Workspace, heights: Heights, coding: Coding) -> None:
        bottom, right = (at.start + side for at in list(tiles.values())[-1])
        if (bottom, right) != (rows, columns):
            warn(
                f"{image}: {columns:,}x{rows:,} samples do not fill whole tiles of {side:,}, so "
                f"the last ones repeat the terrain's edge. A size of {right}x{bottom} would fill "
                "them."
            )

        def call_for(name: str) -> Call:
            target = workspace.staged(image.parent / name)
            return Call(_write_tile, heights, coding, *tiles[name], side, _is_png(image), target)

        workspace.run(stage, call_for)

    return Plan(
        [stage], run, output_bytes=(size + side + SMALL_FILE_BYTES) * len(tiles), files=len(tiles)
    )


def _describe(field: xr.DataArray, image: Location, coding: Coding) -> dict[str, Any]:
    return {
        "format": "png" if _is_png(image) else "raw uint16 little-endian",
        "width": field.shape[1],
        "height": field.shape[0],
        "offset": coding.offset,
        "scale": coding.scale,
        "exact": coding.exact,
        "min_height": coding.offset,
        "max_height": coding.offset + TOP_VALUE * coding.scale,
        **describe_place(field),
        "recipe": recipe_of(field.attrs),
    }


def _earlier_images(image: Location, description: Location) -> list[str]:
    """Return the images that the earlier JSON file scaled, since the new one will not."""
    stem, suffix = map(re.escape, os.path.splitext(image.name))
    with suppress(ValueError, LookupError, TypeError, RecursionError):
        earlier = json.loads(description.read(0, MAX_DESCRIPTION_BYTES))
        if "tiles" in earlier:
            names = (tile["file"] for tile in earlier["tiles"])
            return [name for name in names if re.fullmatch(rf"{stem}_x\d+_y\d+{suffix}", name)]
        return [image.name] if "min_height" in earlier else []
    return []


def _bands(rows: range, columns: int) -> Iterator[range]:
    step = max(BAND_SAMPLES // columns, 1)
    return (rows[start : start + step] for start in range(0, len(rows), step))


def _write_raw_band(
    heights: Heights, coding: Coding, columns: int, file: Assembler, rows: range
) -> None:
    file.write(2 * rows.start * columns, coding.values(heights.read(rows, range(columns))))


def _write_png_band(
    heights: Heights, coding: Coding, columns: int, folder: Location, rows: range
) -> tuple[Span, tuple[int, int]]:
    chunk, checksum = png16.band(coding.values(heights.read(rows, range(columns))))
    return spilled(folder / str(rows.start), chunk), checksum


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
