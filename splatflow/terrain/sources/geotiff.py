"""Open a GeoTIFF of heights, through rasterio."""

import io
import json
import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from threading import Lock
from typing import Any

import numpy as np
from numpy.typing import NDArray

from splatflow.core.errors import SplatflowError, require
from splatflow.core.sizes import round_up
from splatflow.core.tokens import token
from splatflow.formats.damage import describe_unknown
from splatflow.formats.lenient_json import decode_text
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
SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")

_filtering = Lock()  # The filters of warnings belong to the whole process.


def open_model(location: Location) -> Model:
    if (found := location.existing()).is_folder:
        raise SplatflowError(f"{location} is a folder, not a GeoTIFF.")
    file = location.pinned(found)
    if not (start := file.read(0, 1024)).startswith(SIGNATURES):
        raise SplatflowError(f"{file} {describe_unknown(start, 'is not a TIFF')}.")
    # GDAL's own notes may hold the CRS or the no-data value.
    notes = file.parent / f"{file.name}.aux.xml"
    files = [file, *([notes.pinned()] if file.is_local and notes.exists() else [])]
    with open_geotiff(*files) as tiff:
        return _model(tiff, files)


def _model(tiff: Any, files: Sequence[Location]) -> Model:
    file, stored = files[0], tiff.dtypes[0]
    bands = sum(meaning.name != "alpha" for meaning in tiff.colorinterp)
    if bands != 1 or "complex" in stored or tiff.colorinterp[0].name == "palette":
        held = f"{bands} bands" if bands != 1 else stored if "complex" in stored else "a palette"
        raise SplatflowError(
            f"{file} holds {held}, where an elevation model has one band of heights. Take one with "
            "gdal_translate -b."
        )
    x, y = _axes(file, tiff.transform)
    check_size(file, tiff.shape)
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


def _axes(file: Location, grid: Any) -> tuple[Axis, Axis]:
    """A sample is the middle of its pixel. A plain TIFF may have a world file beside it."""
    numbers = [grid.a, grid.d, grid.b, grid.e, grid.c + grid.a / 2, grid.f + grid.e / 2]
    if grid.is_identity:
        numbers, world = [1, 0, 0, -1, 0, 0], file.parent / f"{os.path.splitext(file.name)[0]}.tfw"
        if file.is_local and world.exists():
            words = decode_text(world.read(0, 4096)).replace(",", ".").split()
            try:
                numbers = np.array(words, float).reshape(6).tolist()
            except ValueError:
                raise SplatflowError(f"{world} must hold the six numbers of a place.") from None
    across, *turn, down, east, north = numbers
    if any(turn) or not (across and down and np.isfinite(numbers).all()):
        raise SplatflowError(
            f"The rows of {file} do not run along the axes of its CRS. Straighten it with gdalwarp."
        )
    return Axis(east, across), Axis(north, down)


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
def open_geotiff(*files: Location) -> Iterator[Any]:
    """Open a pinned file, with any notes. GDAL sees no other, so it follows no name in them."""
    rasterio = require("rasterio", "geotiff", "Reading a GeoTIFF")
    failures: list[SplatflowError] = []
    served = dict(zip(("model.tif", "model.tif.aux.xml"), files, strict=False))

    def opener(name: str, mode: str = "rb") -> _Served:
        if name not in served or "r" not in mode:
            raise FileNotFoundError(name)
        return _Served(served[name], failures)

    try:
        with rasterio.Env(GDAL_DISABLE_READDIR_ON_OPEN="TRUE"):
            with _filtering, warnings.catch_warnings(action="ignore"):  # of a TIFF with no place
                tiff = rasterio.open("model.tif", driver="GTiff", opener=opener)
            with tiff:
                yield tiff
    except SplatflowError:
        raise
    except Exception as error:  # GDAL's errors have no public base class.
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        said = str(cause).rpartition("model.tif")[2].strip(" :.,'")
        failures.append(
            SplatflowError(f"{files[0]} is damaged or cut short ({said}). Export or copy it again.")
        )
    if failures:
        raise failures[0]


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
