"""Open a PNG or RAW heightmap, single or in tiles, with the JSON file that scales it."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from splatflow.core import arguments, progress
from splatflow.core.arrays import Array
from splatflow.core.errors import SplatflowError
from splatflow.core.sizes import MB, ceil_div, slices
from splatflow.core.tokens import token
from splatflow.formats.lenient_json import parse_object
from splatflow.storage.location import Location
from splatflow.terrain.attributes import UNIT_ATTRIBUTES
from splatflow.terrain.field import recipe_attributes
from splatflow.terrain.heights import level_numbers
from splatflow.terrain.placement import Axis, grid_entries
from splatflow.terrain.quantize import Domain, claimed_domain, levels_at
from splatflow.terrain.sources import gdal
from splatflow.terrain.sources.images import ImageFile, is_big_endian, open_image
from splatflow.terrain.sources.model import MAX_SIDE, Dem, Read, band_shape, check_size, coordinates

MAX_DESCRIPTION_BYTES = 64 * MB


@dataclass(frozen=True)
class _Decoding:
    offset: float
    scale: float
    domain: Domain | None
    """Its levels are the heights."""
    dtype: np.dtype[Any]


@dataclass(frozen=True)
class _Voids:
    marks: tuple[float, ...]
    files: gdal.RasterFiles


@dataclass(frozen=True)
class _Description:
    file: Location
    entries: dict[str, Any]

    def numbers(self, *names: str) -> list[float]:
        return [
            arguments.number(f"{name} in {self.file}", self.entries.get(name)) for name in names
        ]

    def side(self, name: str, least: int = 1) -> int:
        what = f"{name} in {self.file}"
        return arguments.whole_number(what, self.entries.get(name), least, MAX_SIDE)

    def pair(self, name: str, default: float, *, positive: bool = False) -> list[float]:
        given, what = self.entries.get(name), f"{name} in {self.file}"
        both = given if isinstance(given, list) else [default if given is None else given] * 2
        return [arguments.number(what, n, positive=positive) for n in arguments.pair(what, both)]

    def sign(self, name: str, usual: str, other: str) -> int:
        given = self.entries.get(name) or usual
        arguments.choice(f"{name} in {self.file}", given, (usual, other))
        return 1 if given == usual else -1

    def axes(self) -> tuple[Axis, Axis]:
        x, y = self.pair("spacing", 1, positive=True)
        east, north = self.pair("first_sample", 0)
        x *= self.sign("first_column", "west", "east")
        return Axis(east, x), Axis(north, -y * self.sign("first_row", "north", "south"))

    def is_big_endian(self, raw: ImageFile) -> bool:
        if self.entries.get("byte_order"):
            return self.sign("byte_order", "little", "big") < 0
        if "little-endian" in str(self.entries.get("format")):
            return False
        stem = raw.file.name.rpartition(".")[0]
        if not self.entries and (header := gdal.side_file(raw.file, stem, ".hdr")):
            raise SplatflowError(
                f"{raw.file} has its type and place in {header.name}, which splatflow does not "
                "read. Convert it to a GeoTIFF with gdal_translate."
            )
        if swapped := is_big_endian(raw):
            progress.note_once(
                f"{raw.file} is read with its high bytes first, since it is noise the other way. "
                f'"byte_order": "little" in {self.file.name} overrides that.'
            )
        return swapped

    def decoding(self, bits: int) -> _Decoding:
        given, top = self.entries.keys(), (1 << bits) - 1
        if given & {"offset", "scale"}:
            offset, scale = self.numbers("offset", "scale")
        elif given & {"min_height", "max_height"}:
            offset, high = self.numbers("min_height", "max_height")
            scale = (high - offset) / top
        else:
            return _Decoding(0, 1, None, np.dtype(f"u{bits // 8}"))
        domain = claimed_domain(self.entries)
        # A range that was edited no longer leads to the domain's levels.
        if domain and offset == domain.min and scale and math.frexp(domain.step / scale)[0] == 0.5:
            return _Decoding(offset, scale, domain, domain.dtype)
        is_coarse = abs(offset) + top * abs(scale) < min(2**20 * abs(scale), 1e30)
        return _Decoding(offset, scale, None, np.dtype("f4" if is_coarse else "f8"))


def open_model(location: Location, no_data: float | None, _: Sequence[str]) -> Dem:
    name = location.name[:-5] if location.name.lower().endswith(".json") else location.name
    image, described = location.parent / name, _description(location.parent / f"{name}.json")
    if not described.entries and (tile := re.fullmatch(r"(.*)_x(\d{1,9})_y(\d{1,9})(\.\w+)", name)):
        described = _description_of_tile(
            image, f"{tile[1]}{tile[4]}.json", *map(int, tile.group(2, 3))
        )
    entries, shape = described.entries, None
    if entries.keys() & {"width", "height"}:
        shape = described.side("height"), described.side("width")
        check_size(described.file, shape)
    if "tiles" in entries and shape:
        images, block = _tiles(described, shape)
    else:
        images = [[open_image(image, shape)]]
        shape = images[0][0].shape
        block = band_shape(shape[1])
    first, beside = images[0][0], gdal.RasterFiles(images[0][0].file)
    if not first.png:
        big_endian = described.is_big_endian(first)
        images = [[replace(each, big_endian=big_endian) for each in row] for row in images]
    elif "first_sample" not in entries and "tiles" not in entries:
        beside = gdal.RasterFiles.around(first.file, "PNG").with_world_file()
        described = replace(described, entries=_stated_to_gdal(beside, entries) | entries)
    files = [each.file for row in images for each in row] + beside.all[1:]
    files += [described.file] * bool(entries)
    entries, decoding = described.entries, described.decoding(first.bits)
    marks = (*described.numbers("no_data"), no_data) if "no_data" in entries else (no_data,)
    voids = _Voids(tuple(n for n in marks if n is not None and not math.isnan(n)), beside)
    if voids.marks or beside.mask or any(each.void is not None for row in images for each in row):
        decoding = replace(decoding, dtype=np.promote_types(decoding.dtype, np.float32))
    attrs = recipe_attributes(entries.get("recipe"), entries.get("recipe_origin"))
    attrs |= {
        name: entries[name] for name in ("crs", "domain", *UNIT_ATTRIBUTES) if entries.get(name)
    }
    return Dem(
        "PNG" if first.png else "RAW",
        token(gdal.versions(files), shape, voids.marks),
        *(shape, decoding.dtype, block),
        partial(_reader, images, decoding, voids),
        files,
        coords=coordinates(shape, *described.axes()),
        attrs=attrs,
        working_bytes=24 * min(block[0], shape[0]) * first.shape[1],
    )


def _stated_to_gdal(files: gdal.RasterFiles, entries: dict[str, Any]) -> dict[str, Any]:
    """Return what a PNG's side files say, under the keys of a JSON file."""
    if len(files.all) == 1:
        return {}
    with files.opened() as png:
        files.check_mask(png.shape)
        stated = gdal.stated_attributes(png, 1)
        if axes := gdal.stated_axes(png, files):
            stated |= grid_entries(*axes)
        if (png.scales[0], png.offsets[0]) != (1, 0) and "min_height" not in entries:
            stated |= {"scale": png.scales[0], "offset": png.offsets[0]}
        if png.nodata is not None and math.isfinite(png.nodata):
            stated["no_data"] = png.nodata
    return stated


def _description(file: Location) -> _Description:
    if (found := file.stat()) is None:
        return _Description(file, {})
    file = file.pinned(found)
    text = file.read(0, MAX_DESCRIPTION_BYTES)
    try:
        return _Description(file, parse_object(text))
    except ValueError as error:
        raise SplatflowError(f"{file} {error}. It should describe the heightmap.") from None


def _description_of_tile(image: Location, name: str, column: int, row: int) -> _Description:
    whole = _description(image.parent / name)
    if image.name not in _tile_names(whole):
        return _Description(whole.file, {})
    side, (x, y) = whole.side("tile_size", 2), whole.axes()
    first = [x.start + x.step * column * (side - 1), y.start + y.step * row * (side - 1)]
    entries = {key: value for key, value in whole.entries.items() if key != "tiles"}
    return _Description(
        whole.file, entries | {"width": side, "height": side, "first_sample": first}
    )


def _tile_names(described: _Description) -> list[str]:
    tiles = described.entries.get("tiles")
    listed = tiles if isinstance(tiles, list) else []
    names = [tile.get("file") for tile in listed if isinstance(tile, dict)]
    return [name for name in names if isinstance(name, str) and re.fullmatch(r"[^/\\]+\.\w+", name)]


def _tiles(
    described: _Description, shape: tuple[int, int]
) -> tuple[list[list[ImageFile]], tuple[int, int]]:
    side, names = described.side("tile_size", 2), _tile_names(described)
    down, across = (ceil_div(max(count - 1, 1), side - 1) for count in shape)
    if len(names) != down * across:
        raise SplatflowError(
            f"{described.file} names {len(names):,} tiles beside it, where {shape[1]:,}x"
            f"{shape[0]:,} samples take {down * across:,}. Export it again."
        )
    images = [open_image(described.file.parent / name, (side, side)) for name in names]
    if len({image.bits for image in images}) > 1:
        raise SplatflowError(f"The tiles of {described.file} mix 8 bits and 16. Export them again.")
    # A block lies in one tile, so its rows must divide the tile's.
    most = band_shape(side)[0]
    rows = max(count for count in range(1, min(most, side - 1) + 1) if (side - 1) % count == 0)
    return slices(images, across), (rows, side - 1)


def _reader(
    images: Sequence[Sequence[ImageFile]],
    decoding: _Decoding,
    voids: _Voids,
    rows: range,
    columns: range,
) -> Read:
    """Tiles share their edges, so the last row and column are in the tile before them."""
    down, across = (max(side - 1, 1) for side in images[0][0].shape)
    i = min(rows.start // down, len(images) - 1)
    j = min(columns.start // across, len(images[0]) - 1)
    inside = range(rows.start - i * down, rows.stop - i * down)
    part = slice(columns.start - j * across, columns.stop - j * across)
    return partial(_read, images[i][j], inside, part, decoding, voids)


def _read(
    image: ImageFile, rows: range, columns: slice, decoding: _Decoding, voids: _Voids
) -> Array:
    stored = image.read(rows)[:, columns]
    gaps = np.isin(stored, [*voids.marks, -1 if image.void is None else image.void])
    gaps |= voids.files.masked(rows, range(image.shape[1])[columns])
    heights = np.where(gaps, 0, stored) * np.float64(decoding.scale) + decoding.offset
    if domain := decoding.domain:
        numbers = level_numbers(heights, domain)
        if numbers.max() >= domain.count:
            raise SplatflowError(
                f"{image.file} has heights above {domain.top}, where its JSON file's domain ends. "
                'If it was edited, set "domain" there to null.'
            )
        heights = levels_at(numbers, domain)
    heights = np.asarray(heights, decoding.dtype)
    if gaps.any():
        heights[gaps] = np.nan
    return heights
