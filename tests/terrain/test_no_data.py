"""Voids in all the ways that files mark them, and swapped bytes."""

import json

import numpy as np
import pytest
import rasterio
import rasterio.shutil
import xarray as xr
from PIL import Image

import splatflow as sf
from tests.terrain.models import ramp, raster

VOID = np.zeros((16, 16), bool)
VOID[2:5, 3:9] = True


def holed(mark, dtype):
    values = ramp(dtype)
    values[VOID] = mark
    return values


def assert_voids(path, **options):
    expected = np.where(VOID, np.nan, ramp())
    np.testing.assert_array_equal(sf.open_terrain(path, **options), expected)


@pytest.mark.parametrize("dtype", ["uint16", "int16", "float32"])
def test_an_alpha_band(dtype, tmp_path):
    bands = np.stack([holed(0, dtype), 255 * ~VOID]).astype(dtype)
    assert_voids(raster(tmp_path / "a.tif", bands, alpha="YES"))


@pytest.mark.parametrize("inside", [False, True])
def test_a_mask(inside, tmp_path):
    path = raster(tmp_path / "a.tif", holed(0, "int16"))
    with rasterio.Env(GDAL_TIFF_INTERNAL_MASK=inside), rasterio.open(path, "r+") as file:
        file.write_mask(~VOID)
    assert (tmp_path / "a.tif.msk").exists() != inside
    assert_voids(path)


def test_a_pngs_transparent_grey_or_mask(tmp_path):
    Image.fromarray(holed(65535, "uint16")).save(tmp_path / "a.png", transparency=65535)
    assert_voids(tmp_path / "a.png")
    path = raster(tmp_path / "b.tif", holed(0, "uint16"))
    with rasterio.open(path, "r+") as file:
        file.write_mask(~VOID)
    rasterio.shutil.copy(path, tmp_path / "b.png", driver="PNG")
    assert_voids(tmp_path / "b.png")


@pytest.mark.parametrize("mark", [-9999, -32768, np.finfo("f4").min, -3.4e38])
def test_a_usual_mark_among_floats_is_a_void(mark, tmp_path):
    assert_voids(raster(tmp_path / "a.tif", holed(mark, "float32")))


@pytest.mark.parametrize("mark", [-9999, -32768, 32767])
def test_one_among_integers_is_refused_until_it_is_settled(mark, cli, tmp_path):
    path = raster(tmp_path / "a.tif", holed(mark, "int16"))
    commands = [
        ["terrain", tmp_path / "b.tif", "--from", path],
        ["preview", path, tmp_path / "b.png", "--size", 16],
        ["info", path],
    ]
    for command in commands:
        outcome = cli(*command)
        assert (outcome.status, f"--no-data {mark}" in outcome.err) == (1, True), outcome.err
        assert cli(*command, "--no-data", mark).status == 0
    with rasterio.open(tmp_path / "b.tif") as file:
        assert (file.nodata, file.dtypes) == (mark, ("int16",))
    assert cli("terrain", tmp_path / "b.zarr", "--from", path, "--no-data", "nan").status == 0
    assert cli("terrain", tmp_path / "c.zarr", "--from", tmp_path / "b.zarr").status == 0
    np.testing.assert_array_equal(sf.open_terrain(tmp_path / "c.zarr"), holed(mark, "int16"))


@pytest.mark.parametrize("chunks", [2, 16])
def test_one_in_an_array_is_refused_until_its_attributes_name_it(chunks, tmp_path):
    field = xr.DataArray(holed(-9999, "int16")).chunk(chunks)
    with pytest.raises(sf.SplatflowError, match=r"holds -9999, far below .* begin at 1000"):
        sf.write_terrain(field, tmp_path / "a.zarr")
    sf.write_terrain(field.assign_attrs(nodata=-9999), tmp_path / "a.zarr")
    assert_voids(tmp_path / "a.zarr")


@pytest.mark.parametrize("dtype", ["int16", "float32"])
def test_a_trench_that_reaches_a_mark_is_kept(dtype, tmp_path):
    trench = ramp(dtype) - 10_999
    np.testing.assert_array_equal(sf.open_terrain(raster(tmp_path / "a.tif", trench)), trench)


def test_any_input_takes_a_named_value(tmp_path):
    values = holed(7, "uint16")
    raster(tmp_path / "a.tif", values)
    Image.fromarray(values).save(tmp_path / "a.png")
    values.astype("<u2").tofile(tmp_path / "a.raw")
    sf.write_terrain(values, tmp_path / "a.zarr")
    for name in ("a.tif", "a.png", "a.raw", "a.zarr"):
        assert_voids(tmp_path / name, no_data=7)


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize(("wavelength", "top"), [(200, 65535), (8, 65535), (60, 900), (60, 9000)])
def test_raw_bytes_are_read_in_the_order_that_makes_ground(order, wavelength, top, tmp_path):
    hills = sf.heightfield(65, 65, wavelength=wavelength, domain=sf.Domain(0, top)).values
    hills.astype(f"{order}u2").tofile(tmp_path / "a.raw")
    np.testing.assert_array_equal(sf.open_terrain(tmp_path / "a.raw"), hills)
    (tmp_path / "a.raw.json").write_text(json.dumps({"byte_order": "big"}))
    assert (sf.open_terrain(tmp_path / "a.raw") == hills).all() == (order == ">")


def test_eight_bits_in_the_high_byte_are_not_swapped(tmp_path):
    values = (ramp("uint16") - 1000) << 8
    values.astype("<u2").tofile(tmp_path / "a.raw")
    np.testing.assert_array_equal(sf.open_terrain(tmp_path / "a.raw"), values)
