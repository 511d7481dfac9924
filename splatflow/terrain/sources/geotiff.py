"""Open a GeoTIFF of heights."""

import json
import math
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from splatflow.core.arrays import Array
from splatflow.core.errors import SplatflowError
from splatflow.core.sizes import round_up
from splatflow.core.tokens import token
from splatflow.formats.damage import describe_unknown
from splatflow.storage.location import Location
from splatflow.terrain.field import recipe_attributes
from splatflow.terrain.marks import HIGH_MARKS, LOW_MARKS, marked, stray_marks
from splatflow.terrain.placement import Axis
from splatflow.terrain.sources import gdal
from splatflow.terrain.sources.model import Dem, band_shape, check_size, coordinates

BLOCK_SIDE = 1024
MOST_BLOCK_SAMPLES = 2**26


@dataclass(frozen=True)
class _Band:
    files: gdal.RasterFiles
    number: int
    alphas: tuple[int, ...]
    """GDAL takes only those of 8 or 16 unsigned bits for a mask, though gdalwarp writes any."""
    dtype: np.dtype[Any]
    packing: tuple[float, float]
    no_data: tuple[float, ...]
    usual_marks: tuple[int, ...]
    """Those to look for, though the file does not name them."""

    def read(self, rows: range, columns: range) -> Array:
        window = (rows.start, rows.stop), (columns.start, columns.stop)
        with self.files.opened() as tiff:
            found = tiff.read(self.number, window=window, masked=True)
            stored, voids = found.data, np.ma.getmaskarray(found)
            for alpha in self.alphas:
                voids |= tiff.read(alpha, window=window) == 0
        voids |= self.files.masked(rows, columns)
        for mark in self.no_data:
            voids |= marked(stored, mark)
        strays = stray_marks(stored, voids, self.usual_marks) if self.usual_marks else None
        if strays is not None:
            if self.dtype.kind != "f":
                mark = stored[strays][0]
                raise SplatflowError(
                    f"{self.files.raster} holds {mark} far from its other heights, but does not "
                    f"name it as no-data. If it marks voids, give --no-data {mark} (no_data= in "
                    "Python). If it is a height, give --no-data nan."
                )
            voids |= strays
        values: Array = stored.astype(self.dtype, copy=False)
        if voids.any():
            values[voids] = np.nan
        if self.packing != (1, 0):
            values = (values * np.float64(self.packing[0]) + self.packing[1]).astype(self.dtype)
        return values


def open_model(location: Location, no_data: float | None) -> Dem:
    if (found := location.existing()).is_folder:
        raise SplatflowError(f"{location} is a folder, not a GeoTIFF.")
    file = location.pinned(found)
    if not (start := file.read(0, 1024)).startswith(gdal.TIFF_SIGNATURES):
        raise SplatflowError(f"{file} {describe_unknown(start, 'is not a TIFF')}.")
    files = gdal.RasterFiles.around(file, "GTiff")
    with files.opened() as tiff:
        return _model(tiff, files if gdal.is_placed(tiff) else files.with_world_file(), no_data)


def _model(tiff: Any, files: gdal.RasterFiles, no_data: float | None) -> Dem:
    file, stored = files.raster, tiff.dtypes[0]
    meanings = {number: meaning.name for number, meaning in enumerate(tiff.colorinterp, 1)}
    alphas = tuple(number for number, name in meanings.items() if name == "alpha")
    bands = tiff.count - len(alphas)
    if bands != 1 or "complex" in stored or "palette" in meanings.values():
        held = f"{bands} bands" if bands != 1 else stored if "complex" in stored else "a palette"
        raise SplatflowError(
            f"{file} holds {held}, where an elevation model has one band of heights. Take one with "
            "gdal_translate -b."
        )
    [number] = meanings.keys() - alphas
    axes = gdal.stated_axes(tiff, files) or (Axis(0, 1), Axis(0, -1))
    check_size(file, tiff.shape)
    files.check_mask(tiff.shape)
    native = tiff.block_shapes[0]
    wanted = band_shape(tiff.width) if native[1] >= tiff.width else (BLOCK_SIDE, BLOCK_SIDE)
    if native[0] * native[1] > MOST_BLOCK_SAMPLES:
        raise SplatflowError(
            f"{file} is stored in blocks of {native[1]:,}x{native[0]:,} samples, which are too "
            "large to read in parts. Copy it with gdal_translate -co TILED=YES."
        )
    attrs, tags = dict[str, Any](), tiff.tags()
    with suppress(ValueError, RecursionError):
        written = (tags.get(f"splatflow_{name}", "null") for name in ("recipe", "recipe_origin"))
        attrs = recipe_attributes(*map(json.loads, written))
    is_generated = bool(attrs)
    attrs |= gdal.stated_attributes(tiff, number)
    # A plain heightmap or a mask may well jump to its highest value.
    usual = LOW_MARKS + HIGH_MARKS * ("crs" in attrs)
    given = () if no_data is None or math.isnan(no_data) else (no_data,)
    marks = (*given, *(() if tiff.nodata is None else (tiff.nodata,)))
    packing, dtype = (tiff.scales[number - 1], tiff.offsets[number - 1]), np.dtype(stored)
    has_mask = alphas or files.mask or tiff.mask_flag_enums[number - 1][0].name != "all_valid"
    if packing != (1, 0) or marks or has_mask:
        dtype = np.promote_types(dtype, np.float32)
    looked_for = () if is_generated or (no_data is not None and not given) else usual
    band = _Band(files, number, alphas, dtype, packing, marks, looked_for)
    block = tuple(map(round_up, wanted, native))
    return Dem(
        "GeoTIFF",
        token(gdal.versions(files.all), repr(no_data)),
        *(tiff.shape, dtype, block),
        partial(partial, band.read),
        files.all,
        coords=coordinates(tiff.shape, *axes),
        attrs=attrs,
        encoding={"dtype": stored, "_FillValue": marks[0]} if marks and packing == (1, 0) else {},
        # GDAL keeps the stored blocks of every band until the file is closed.
        working_bytes=math.prod(map(min, block, tiff.shape)) * tiff.count * dtype.itemsize,
    )
