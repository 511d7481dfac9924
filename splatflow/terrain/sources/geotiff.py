"""Open a GeoTIFF of heights, through rasterio."""

import io
import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from splatflow.core.errors import SplatflowError, require
from splatflow.core.sizes import round_up
from splatflow.core.tokens import token
from splatflow.formats.damage import describe_unknown
from splatflow.storage.location import Location
from splatflow.storage.ranged_file import as_file
from splatflow.terrain.field import Axis
from splatflow.terrain.sources.model import (
    Model,
    band_shape,
    check_size,
    coordinates,
    recipe_attributes,
)

BLOCK_SIDE = 1024
MOST_BLOCK_SAMPLES = 2**26
UNIT_WORLD_FILE = b"1\n0\n0\n-1\n0\n0\n"  # places a TIFF that says nothing of its place
SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")


def open_model(location: Location) -> Model:
    if (found := location.existing()).is_folder:
        raise SplatflowError(f"{location} is a folder, not a GeoTIFF.")
    file = location.pinned(found)
    if not (start := file.read(0, 1024)).startswith(SIGNATURES):
        raise SplatflowError(f"{file} {describe_unknown(start, 'is not a TIFF')}.")
    # A world file or GDAL's own notes may say where a plain TIFF lies.
    names = f"{os.path.splitext(file.name)[0]}.tfw", f"{file.name}.aux.xml"
    beside = [file.parent / name for name in names if file.is_local]
    files = [file, *(each.pinned() for each in beside if each.exists())]
    with open_geotiff(*files) as tiff:
        return _model(tiff, files)


def _model(tiff: Any, files: Sequence[Location]) -> Model:
    file, grid, stored = files[0], tiff.transform, tiff.dtypes[0]
    bands = sum(meaning.name != "alpha" for meaning in tiff.colorinterp)
    if bands != 1 or "complex" in stored or tiff.colorinterp[0].name == "palette":
        held = f"{bands} bands" if bands != 1 else stored if "complex" in stored else "a palette"
        raise SplatflowError(
            f"{file} holds {held}, where an elevation model has one band of heights. Take one with "
            "gdal_translate -b."
        )
    if grid.b or grid.d or not (grid.a and grid.e and np.isfinite(grid[:6]).all()):
        raise SplatflowError(
            f"The rows of {file} do not run along the axes of its CRS. Straighten it with gdalwarp."
        )
    check_size(file, tiff.shape)
    native = tiff.block_shapes[0]
    wanted = band_shape(tiff.width) if native[1] >= tiff.width else (BLOCK_SIDE, BLOCK_SIDE)
    if native[0] * native[1] > MOST_BLOCK_SAMPLES:
        raise SplatflowError(
            f"{file} is stored in blocks of {native[1]:,}x{native[0]:,} samples, which are too "
            "large to read in parts. Copy it with gdal_translate -co TILED=YES."
        )
    # A sample is the middle of its pixel.
    x, y = Axis(grid.c + grid.a / 2, grid.a), Axis(grid.f + grid.e / 2, grid.e)
    attrs, tags = dict[str, Any](), tiff.tags()
    with suppress(ValueError, RecursionError):
        written = (tags.get(f"splatflow_{name}", "null") for name in ("recipe", "recipe_origin"))
        attrs = recipe_attributes(*map(json.loads, written))
    if tiff.crs:
        code = tiff.crs.to_authority(confidence_threshold=100)
        attrs["crs"] = ":".join(code) if code else tiff.crs.to_wkt()
    packing, dtype, encoding = (tiff.scales[0], tiff.offsets[0]), np.dtype(stored), {}
    if packing != (1, 0) or tiff.mask_flag_enums[0][0].name != "all_valid":
        dtype = np.promote_types(dtype, np.float32)
    if packing == (1, 0) and tiff.nodata is not None:
        encoding = {"dtype": stored, "_FillValue": tiff.nodata}
    return Model(
        "GeoTIFF",
        token([(each.url, each.pin and each.pin.stat.version) for each in files]),
        *(tiff.shape, dtype, tuple(map(round_up, wanted, native))),
        partial(partial, _read, files, dtype, packing),
        files,
        coords=coordinates(tiff.shape, x, y),
        attrs=attrs,
        encoding=encoding,
    )


def _read(
    files: Sequence[Location],
    dtype: np.dtype[Any],
    packing: tuple[float, float],
    rows: range,
    columns: range,
) -> NDArray[Any]:
    window = (rows.start, rows.stop), (columns.start, columns.stop)
    with open_geotiff(*files) as tiff:
        found = tiff.read(1, window=window, masked=True)
    values: NDArray[Any] = found.data.astype(dtype, copy=False)
    if packing != (1, 0):
        values = (values * np.float64(packing[0]) + packing[1]).astype(dtype)
    if found.mask.any():
        values[found.mask] = np.nan
    return values


@contextmanager
def open_geotiff(file: Location, *beside: Location) -> Iterator[Any]:
    """Open a pinned file. GDAL sees only these files, so it can follow no name that one holds."""
    rasterio = require("rasterio", "geotiff", "Reading a GeoTIFF")
    failures: list[SplatflowError] = []
    served = dict(zip(map(_served_name, (file, *beside)), (file, *beside), strict=True))

    def opener(name: str, mode: str = "rb") -> io.IOBase:
        if name == "model.tfw" and name not in served:
            return io.BytesIO(UNIT_WORLD_FILE)
        if name not in served or "r" not in mode:
            raise FileNotFoundError(name)
        return _Served(served[name], failures)

    try:
        with (
            rasterio.Env(GDAL_DISABLE_READDIR_ON_OPEN="TRUE"),
            rasterio.open("model.tif", driver="GTiff", opener=opener) as tiff,
        ):
            yield tiff
    except SplatflowError:
        raise
    except Exception as error:  # GDAL's errors have no public base class.
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        said = str(cause).rpartition("model.tif")[2].strip(" :.,'")
        failures.append(
            SplatflowError(f"{file} is damaged or cut short ({said}). Export or copy it again.")
        )
    if failures:
        raise failures[0]


def _served_name(file: Location) -> str:
    ending = file.name.lower().rpartition(".")[2]
    return {"tfw": "model.tfw", "xml": "model.tif.aux.xml"}.get(ending, "model.tif")


class _Served(io.RawIOBase):
    """A file that keeps its errors for later, since none can pass through GDAL."""

    def __init__(self, file: Location, failures: list[SplatflowError]) -> None:
        assert file.pin
        self._file, self._failures = as_file(file, file.pin.stat.size), failures

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self._file.seek(min(offset, 2**62), whence)

    def read(self, size: int = -1) -> bytes:
        try:
            return self._file.read(size)
        except SplatflowError as error:
            self._failures.append(error)
            return b""
