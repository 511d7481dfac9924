"""Other programs read the zarr, GeoTIFF and 16-bit exports back."""

import json
import warnings
import zlib

import numpy as np
import pytest
import rasterio
import xarray as xr
from PIL import Image

import splatflow as sf
from splatflow.terrain.exports import images

pytestmark = pytest.mark.filterwarnings(
    "error::splatflow.SplatflowWarning", "ignore:.*does not take a heightmap"
)


@pytest.fixture(scope="module")
def land():
    """A window that crosses the edges of shards, parcels and GeoTIFF tiles."""
    return sf.heightfield(2**20, 2**20, seed=7, wavelength=300)[700:1301, 100:2403]


def dem(dtype="float32"):
    """An elevation model as a GIS gives it: a band, northings that fall, and a CRS."""
    values = np.random.default_rng(0).uniform(1, 120, (1, 70, 90)).astype(dtype)
    coords = {
        "y": 5_000_000 - 10.0 * np.arange(70),
        "x": 400_000 + 20.0 * np.arange(90),
        "spatial_ref": ((), 0, {"crs_wkt": rasterio.CRS.from_epsg(32633).to_wkt()}),
    }
    return xr.DataArray(values, dims=("band", "y", "x"), coords=coords)


def read_values(path, width):
    if path.suffix == ".png":
        with Image.open(path) as image:
            assert image.mode == "I;16"
            return np.array(image)
    return np.fromfile(path, "<u2").reshape(-1, width)


def read_heights(path):
    about = json.loads(path.with_name(path.name + ".json").read_text())
    return about["offset"] + about["scale"] * read_values(path, about["width"]), about


def test_plain_xarray_reads_a_store_and_its_recipe_rebuilds_it(land, tmp_path):
    written = sf.write_terrain(land, tmp_path / "land.zarr")
    assert written.count == land.size
    assert written.bytes == sum(f.stat().st_size for f in tmp_path.rglob("*") if f.is_file())
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        stored = xr.open_zarr(tmp_path / "land.zarr")["height"].compute()
    xr.testing.assert_identical(stored, land.compute())
    xr.testing.assert_identical(sf.open_terrain(tmp_path / "land.zarr"), stored)
    assert (stored.dtype, (stored == 0).any()) == (np.int16, True)
    recipe = dict(stored.attrs)
    del recipe["recipe_version"]
    low, high, step = recipe.pop("domain")
    rebuilt = sf.heightfield(
        *recipe.pop("world_size"), domain=sf.Domain(low, high, step=step), **recipe
    )
    corner = rebuilt.sel(x=slice(3000, 6000), y=slice(21000, 24000)).compute()
    assert corner.equals(stored[:101, :101])


def test_a_lost_or_damaged_shard_is_refused(land, tmp_path):
    sf.write_terrain(land, tmp_path / "land.zarr")
    shard = tmp_path / "land.zarr/height/c.0.1"
    shard.write_bytes(b"x" + shard.read_bytes()[1:])
    with pytest.raises(sf.SplatflowError, match=r"damaged shard, height/c\.0\.1"):
        sf.write_terrain(sf.open_terrain(tmp_path / "land.zarr"), tmp_path / "land.r16")
    shard.unlink()
    with pytest.raises(sf.SplatflowError, match=r"lost its shard height/c\.0\.1"):
        sf.open_terrain(tmp_path / "land.zarr")


def test_rasterio_reads_a_cloud_optimized_geotiff(land, tmp_path):
    sf.write_terrain(land, tmp_path / "land.tif", crs="EPSG:32633", origin=(500_000, 6_000_000))
    with rasterio.open(tmp_path / "land.tif") as file:
        np.testing.assert_array_equal(file.read(1), land.values, strict=True)
        assert file.tags(ns="IMAGE_STRUCTURE")["LAYOUT"] == "COG"
        assert (file.crs.to_epsg(), file.res, file.nodata) == (32633, (30, 30), None)
        assert file.xy(1, 2) == (500_000 + 102 * 30, 6_000_000 - 701 * 30)
        assert file.overviews(1) == [2, 4, 8]
        assert json.loads(file.tags()["splatflow_recipe"])["seed"] == 7
    with rasterio.open(tmp_path / "land.tif", overview_level=2) as file:
        assert file.read(1).mean() == pytest.approx(land.values.mean(), abs=10)
    assert [path.name for path in tmp_path.iterdir()] == ["land.tif"]


@pytest.mark.parametrize("dtype", ["int8", "uint16", "int64", "float32", ">f8"])
def test_an_elevation_model_keeps_its_heights_and_place(dtype, tmp_path):
    model = dem(dtype)
    sf.write_terrain(model, tmp_path / "dem.zarr")
    sf.write_terrain(sf.open_terrain(tmp_path / "dem.zarr"), tmp_path / "dem.tif")
    with rasterio.open(tmp_path / "dem.tif") as file:
        np.testing.assert_array_equal(file.read(), model.values)
        assert file.dtypes[0] == model.dtype.name
        assert (file.crs.to_epsg(), file.xy(3, 5)) == (32633, (400_100, 4_999_970))


def test_dims_in_either_order_and_northings_that_rise_keep_their_place(tmp_path):
    model = dem()[0, ::-1]
    sf.write_terrain(model.transpose("x", "y"), tmp_path / "dem.tif")
    with rasterio.open(tmp_path / "dem.tif") as file:
        np.testing.assert_array_equal(file.read(1), model.values)
        assert file.xy(3, 5) == (model.x[5], model.y[3])


@pytest.mark.parametrize("name", ["land.png", "land.r16", "land.raw"])
def test_sixteen_bits_hold_the_heights_exactly(land, name, tmp_path, monkeypatch):
    monkeypatch.setattr(images, "BAND_SAMPLES", 200_000)
    sf.write_terrain(land, tmp_path / name)
    heights, about = read_heights(tmp_path / name)
    np.testing.assert_array_equal(heights, land.values)
    assert (about["exact"], about["spacing"], about["first_row"]) == (True, [30, 30], "north")
    assert (about["min_height"], about["max_height"]) == (-7500, -7500 + 65535 / 4)


def test_a_png_of_many_bands_is_one_sound_zlib_stream(land, tmp_path, monkeypatch):
    monkeypatch.setattr(images, "BAND_SAMPLES", 200_000)
    sf.write_terrain(land, tmp_path / "land.png")
    with Image.open(tmp_path / "land.png") as image:
        image.verify()
    data, stream = (tmp_path / "land.png").read_bytes()[8:], b""
    while data:
        size = int.from_bytes(data[:4])
        stream += data[8 : 8 + size] if data[4:8] == b"IDAT" else b""
        data = data[12 + size :]
    assert len(zlib.decompress(stream)) == 601 * (1 + 2 * 2303)


@pytest.mark.parametrize("suffix", [".png", ".r16"])
def test_tiles_share_their_edges_and_one_range(land, suffix, tmp_path):
    sf.write_terrain(land, tmp_path / f"land{suffix}", window=(5, 9, 385, 257), tile_size=129)
    about = json.loads((tmp_path / f"land{suffix}.json").read_text())
    assert [tile["file"] for tile in about["tiles"]][-2:] == [
        f"land_x{j}_y1{suffix}" for j in (1, 2)
    ]
    expected = land.values[9:, 5:]
    for tile in about["tiles"]:
        heights = about["offset"] + about["scale"] * read_values(tmp_path / tile["file"], 129)
        np.testing.assert_array_equal(
            heights, expected[tile["row"] :, tile["column"] :][:129, :129]
        )


def test_windows_exported_apart_agree_along_their_edge(land, tmp_path):
    sf.write_terrain(land[:33, :33], tmp_path / "west.r16")
    sf.write_terrain(land[:33, 32:65].compute(), tmp_path / "east.r16")
    west, east = (read_values(tmp_path / name, 33) for name in ("west.r16", "east.r16"))
    np.testing.assert_array_equal(west[:, -1], east[:, 0])


def test_last_tiles_are_filled_out_with_the_edge(land, tmp_path, monkeypatch):
    monkeypatch.setattr(images, "BAND_SAMPLES", 200)
    with pytest.warns(sf.SplatflowWarning, match="A size of 65x65 would fill them"):
        sf.write_terrain(land[:40, :50], tmp_path / "land.png", tile_size=33)
    expected = np.pad(land[32:40, 32:50].values, ((0, 25), (0, 15)), "edge")
    np.testing.assert_array_equal(read_values(tmp_path / "land_x1_y1.png", 33) / 4 - 7500, expected)


def test_overwriting_removes_the_images_of_the_earlier_export_only(land, tmp_path):
    (tmp_path / "land_x9_y9.png").write_text("not ours")
    sf.write_terrain(land[:65, :65], tmp_path / "land.png", tile_size=33)
    with pytest.raises(sf.SplatflowError, match="already exists"):
        sf.write_terrain(land[:65, :65], tmp_path / "land.png")
    sf.write_terrain(land[:65, :65], tmp_path / "land.png", overwrite=True)
    assert {path.name for path in tmp_path.glob("[!.]*")} == {
        "land.png",
        "land.png.json",
        "land_x9_y9.png",
    }
    sf.write_terrain(land[:65, :65], tmp_path / "land.png", tile_size=65, overwrite=True)
    assert not (tmp_path / "land.png").exists()


@pytest.mark.parametrize(("step", "exact"), [(1, True), (0.5, False)])
def test_too_many_levels_for_sixteen_bits_warn_with_the_step(step, exact, tmp_path):
    land = sf.heightfield(127, 127, wavelength=30, domain=sf.Domain(-5535, 60000, step=step))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        sf.write_terrain(land, tmp_path / "land.r16")
    heights, about = read_heights(tmp_path / "land.r16")
    assert about["exact"] == exact == (not caught)
    assert exact or "131,071 levels from -5535 to 60000" in str(caught[0].message)
    assert exact or "a step of 1." in str(caught[0].message)
    assert np.abs(heights - land.values).max() == (0 if exact else 0.5)


def test_a_model_is_exact_in_sixteen_bits_once_it_is_quantized(tmp_path):
    with pytest.warns(sf.SplatflowWarning, match=r"unquantized .* a step of 0\.00181"):
        sf.write_terrain(dem(), tmp_path / "rough.png")
    heights, about = read_heights(tmp_path / "rough.png")
    assert np.abs(heights - dem().values).max() <= about["scale"] * 0.5001
    levels = sf.quantize(dem(), sf.Domain(0, 200, step=0.1), method="nearest", input_range=(0, 200))
    sf.write_terrain(levels, tmp_path / "exact.png")
    heights, about = read_heights(tmp_path / "exact.png")
    np.testing.assert_allclose(heights, levels[0], rtol=1e-15)
    assert (about["offset"], about["exact"]) == (0, True)


@pytest.mark.parametrize(
    "edit", [lambda land: land * 3, lambda land: land.roll(y=9), lambda land: land * 0]
)
def test_an_edit_is_written_and_not_the_recipe_that_its_attributes_name(edit, tmp_path):
    # To edit a window of a wider world, dask would list all of that world's blocks.
    land = sf.heightfield(4000, 4000, seed=7, wavelength=300)[700:, 100:]
    edited = edit(land[:300, :300]).assign_attrs(land.attrs)
    warnings.filterwarnings("ignore", ".*will not match")
    sf.write_terrain(edited, tmp_path / "land.r16")
    np.testing.assert_array_equal(read_heights(tmp_path / "land.r16")[0], edited.values)


def test_a_store_drops_a_domain_that_its_heights_have_left(land, tmp_path):
    sf.write_terrain((land[:9, :9] + 0.5).assign_attrs(land.attrs), tmp_path / "land.zarr")
    assert "domain" not in sf.open_terrain(tmp_path / "land.zarr").attrs


@pytest.mark.parametrize("shape", [(1, 1), (1, 700), (700, 1)])
def test_the_smallest_terrain(shape, tmp_path):
    values = np.arange(np.prod(shape), dtype="int16").reshape(shape)
    for name in ("a.zarr", "a.tif", "a.png"):
        sf.write_terrain(xr.DataArray(values), tmp_path / name)
    np.testing.assert_array_equal(xr.open_zarr(tmp_path / "a.zarr")["height"], values)
    np.testing.assert_array_equal(read_heights(tmp_path / "a.png")[0], values)
    with rasterio.open(tmp_path / "a.tif") as file:
        np.testing.assert_array_equal(file.read(1), values)


def test_uneven_coordinates_leave_a_heightmap_without_a_spacing(land, tmp_path):
    padded = land[:32, :32].compute().pad(x=(0, 1), y=(0, 1), mode="edge")
    with pytest.warns(sf.SplatflowWarning, match="gives no spacing"):
        sf.write_terrain(padded, tmp_path / "land.raw")
    heights, about = read_heights(tmp_path / "land.raw")
    np.testing.assert_array_equal(heights, padded)
    assert about["spacing"] is None
