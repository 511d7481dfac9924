"""Small elevation models, as GDAL writes them."""

import warnings

import numpy as np
import rasterio
from rasterio.enums import Resampling
from rasterio.vrt import WarpedVRT

UTM, CORNER = "EPSG:32632", (691_000, 5_335_000)


def ramp(dtype="float32", side=16):
    """It rises 10 a sample to the east, and 1 to the south."""
    return np.add.outer(np.arange(side), 1000 + 10 * np.arange(side)).astype(dtype)


def raster(path, values, crs=UTM, corner=CORNER, step=10, *, driver="GTiff", then=(), **profile):
    """`then` has attributes to set on the open file."""
    bands = values.reshape(-1, *values.shape[-2:])
    if corner:
        profile = {"transform": rasterio.Affine(step, 0, corner[0], 0, -step, corner[1]), **profile}
    with (
        warnings.catch_warnings(action="ignore"),
        rasterio.open(
            path, "w", driver, *bands.shape[::-1], crs, dtype=values.dtype, **profile
        ) as file,
    ):
        for name, value in dict(then).items():
            setattr(file, name, value)
        file.write(bands)
    return path


def rough(shape, dtype="float32", seed=0):
    """No sample can be told from its neighbours."""
    return np.random.default_rng(seed).uniform(100, 900, shape).astype(dtype)


def assert_as_gdal(field, path, tolerance=0):
    """Compare heights, voids and the place of every sample with GDAL's reading of a file."""
    with rasterio.open(path) as file:
        values, grid = file.read(1, masked=True).astype("f8").filled(np.nan), file.transform
        values = values * file.scales[0] + file.offsets[0]
    np.testing.assert_allclose(field.values, values, rtol=0, atol=tolerance)
    for found, start, step in ((field.x, grid.c, grid.a), (field.y, grid.f, grid.e)):
        np.testing.assert_allclose((found - start) / step, np.arange(found.size) + 0.5, atol=1e-6)


def warped_by_gdal(path, field, **options):
    """Return what `gdalwarp -r bilinear -et 0` makes of a file on the grid of a field."""
    (x, across), (y, down) = (
        (at[0], (at[-1] - at[0]) / (at.size - 1)) for at in (field.x.values, field.y.values)
    )
    grid = rasterio.Affine(across, 0, x - across / 2, 0, down, y - down / 2)
    options |= {"transform": grid, "width": field.x.size, "height": field.y.size}
    options |= {"resampling": Resampling.bilinear, "tolerance": 1e-9, "dtype": "float32"}
    with (
        rasterio.open(path) as file,
        WarpedVRT(file, crs=field.attrs["crs"], nodata=np.nan, **options) as warped,
    ):
        return warped.read(1)
