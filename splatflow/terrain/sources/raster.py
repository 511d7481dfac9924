"""Open the band of heights of a raster that GDAL reads."""

import json
import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from splatflow.core.arrays import Array
from splatflow.core.errors import SplatflowError
from splatflow.core.sizes import round_up
from splatflow.core.tokens import token
from splatflow.storage.location import Location
from splatflow.terrain.catalog import VRT, input_for
from splatflow.terrain.field import recipe_attributes
from splatflow.terrain.marks import HIGH_MARKS, LOW_MARKS, marked, stray_marks
from splatflow.terrain.placement import Axis
from splatflow.terrain.sources import gdal
from splatflow.terrain.sources.grids import raster_files
from splatflow.terrain.sources.model import Dem, Read, band_shape, check_size, coordinates
from splatflow.terrain.sources.vrt import VirtualFiles, virtual_files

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

    def reader(self, rows: range, columns: range) -> Read:
        return partial(replace(self, files=self.files.within(rows, columns)).read, rows, columns)

    def read(self, rows: range, columns: range) -> Array:
        with self.files.showing(rows, columns) as (dataset, window):
            found = dataset.read(self.number, window=window, masked=True)
            stored, voids = found.data, np.ma.getmaskarray(found)
            for alpha in self.alphas:
                voids |= dataset.read(alpha, window=window) == 0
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


def open_model(location: Location, no_data: float | None, allow_hosts: Sequence[str]) -> Dem:
    format = input_for(location.name)
    assert format
    files = virtual_files(location, allow_hosts) if format.title == VRT else raster_files(location)
    with files.opened() as dataset:
        if files.driver == "GTiff" and not gdal.is_placed(dataset):
            files = files.with_world_file()
        return _model(format.title, dataset, files, no_data)


def _model(title: str, dataset: Any, files: gdal.RasterFiles, no_data: float | None) -> Dem:
    file, stored = files.raster, dataset.dtypes[0]
    meanings = {number: meaning.name for number, meaning in enumerate(dataset.colorinterp, 1)}
    alphas = tuple(number for number, name in meanings.items() if name == "alpha")
    bands = dataset.count - len(alphas)
    if bands != 1 or "complex" in stored or "palette" in meanings.values():
        held = f"{bands} bands" if bands != 1 else stored if "complex" in stored else "a palette"
        raise SplatflowError(
            f"{file} holds {held}, where an elevation model has one band of heights. Take one with "
            "gdal_translate -b."
        )
    [number] = meanings.keys() - alphas
    axes = gdal.stated_axes(dataset, files) or (Axis(0, 1), Axis(0, -1))
    check_size(file, dataset.shape)
    files.check_mask(dataset.shape)
    native = dataset.block_shapes[0]
    wanted = band_shape(dataset.width) if native[1] >= dataset.width else (BLOCK_SIDE, BLOCK_SIDE)
    if native[0] * native[1] > MOST_BLOCK_SAMPLES:
        raise SplatflowError(
            f"{file} is stored in blocks of {native[1]:,}x{native[0]:,} samples, which are too "
            "large to read in parts. Copy it with gdal_translate -co TILED=YES."
        )
    attrs, tags = dict[str, Any](), dataset.tags()
    with suppress(ValueError, RecursionError):
        written = (tags.get(f"splatflow_{name}", "null") for name in ("recipe", "recipe_origin"))
        attrs = recipe_attributes(*map(json.loads, written))
    is_generated = bool(attrs)
    attrs |= ({"crs": files.crs} if files.crs else {}) | gdal.stated_attributes(dataset, number)
    # A plain heightmap or a mask may well jump to its highest value.
    usual = LOW_MARKS + HIGH_MARKS * ("crs" in attrs)
    given = () if no_data is None or math.isnan(no_data) else (no_data,)
    marks = (*given, *(() if dataset.nodata is None else (dataset.nodata,)))
    packing, dtype = (dataset.scales[number - 1], dataset.offsets[number - 1]), np.dtype(stored)
    has_mask = alphas or files.mask or dataset.mask_flag_enums[number - 1][0].name != "all_valid"
    if packing != (1, 0) or marks or has_mask:
        dtype = np.promote_types(dtype, np.float32)
    looked_for = () if is_generated or (no_data is not None and not given) else usual
    band = _Band(files, number, alphas, dtype, packing, marks, looked_for)
    block = tuple(map(round_up, wanted, native))
    if isinstance(files, VirtualFiles):
        block = (files.block_side,) * 2
    # GDAL keeps the stored blocks of every band until the file is closed.
    held = math.prod(map(min, block, dataset.shape)) * dataset.count * dtype.itemsize
    return Dem(
        title,
        token(gdal.versions(files.all), repr(no_data)),
        *(dataset.shape, dtype, block),
        band.reader,
        files.all,
        coords=coordinates(dataset.shape, *axes),
        attrs=attrs,
        encoding={"dtype": stored, "_FillValue": marks[0]} if marks and packing == (1, 0) else {},
        reads_any_window=True,
        working_bytes=held + files.working_bytes,
    )
