"""Elevation models and heightmaps in, against GDAL and Pillow."""

import json
import os

import numpy as np
import pytest
import rasterio
import rasterio.warp
import xarray as xr
from PIL import Image

import splatflow as sf
from splatflow.terrain.sources import model, raster, resample
from tests.support.outputs import contents

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*does not take a heightmap", "ignore:.*16 bits cannot hold"
)

GRID = rasterio.Affine(1 / 3600, 0, 8, 0, -1 / 3600, 47)
VOID = np.s_[60:85, 100:140]


@pytest.fixture(autouse=True)
def _small_blocks(monkeypatch):
    monkeypatch.setattr(model, "BLOCK_SAMPLES", 9000)
    monkeypatch.setattr(raster, "BLOCK_SIDE", 64)
    monkeypatch.setattr(resample, "BLOCK_SIDE", 400)


def hills():
    return sf.heightfield(230, 170, wavelength=90, domain=sf.Domain(200, 900)).values.astype("i2")


def write_tiff(path, values, **profile):
    bands = values.reshape(-1, *values.shape[-2:])
    profile = {"crs": "EPSG:4326", "transform": GRID, "dtype": values.dtype, **profile}
    with rasterio.open(path, "w", "GTiff", *bands.shape[::-1], **profile) as file:
        file.write(bands)
    return path


@pytest.fixture
def holed(tmp_path):
    values = hills()
    values[VOID] = -32768
    tiling = {"tiled": True, "blockxsize": 32, "blockysize": 32, "compress": "deflate"}
    return write_tiff(tmp_path / "dem.tif", values, nodata=-32768, **tiling)


def by_gdal(path, width, height):
    with rasterio.open(path) as file:
        out = np.empty((height, width))
        grid = file.transform * rasterio.Affine.scale(file.width / width, file.height / height)
        rasterio.warp.reproject(
            file.read(1, masked=True).astype(float).filled(np.nan), out, file.transform,
            src_crs=file.crs, src_nodata=np.nan, dst_transform=grid, dst_crs=file.crs,
            dst_nodata=np.nan, resampling=rasterio.enums.Resampling.bilinear,
        )  # fmt: skip
    return out, grid


def test_a_geotiff_opens_lazily_with_its_place(holed, no_compute):
    field = sf.open_terrain(holed)
    assert (field.shape, field.attrs, field.data.npartitions) == (
        (170, 230),
        {"crs": "EPSG:4326"},
        12,
    )
    assert (field.x[3], field.y[5]) == pytest.approx(GRID * (3.5, 5.5), abs=1e-12)


def test_voids_are_kept_by_geotiff_and_zarr(holed, cli, tmp_path):
    for name in ("a.tif", "a.zarr"):
        assert cli("terrain", tmp_path / name, "--from", holed).status == 0
        about = json.loads(cli("info", tmp_path / name, "--json").out)
        assert (about["voids"], about["max"]) == (25 * 40, hills().max())
        assert cli("preview", tmp_path / name, tmp_path / f"{name}.png", "--size", 170).status == 0
        assert Image.open(tmp_path / f"{name}.png").getpixel((80, 72)) == (226, 226, 226)
    with rasterio.open(holed) as before, rasterio.open(tmp_path / "a.tif") as after:
        assert (after.nodata, after.dtypes, after.crs) == (-32768, ("int16",), before.crs)
        assert after.transform.almost_equals(GRID, 1e-12)
        np.testing.assert_array_equal(after.read(), before.read())
    assert np.isnan(xr.open_zarr(tmp_path / "a.zarr")["height"][VOID]).all()


@pytest.mark.parametrize("size", [(1009, 1009), (64, 51), (400, 60)])
def test_one_command_makes_a_heightmap_that_agrees_with_gdal(size, holed, cli, tmp_path):
    flags = "--from", holed, "--size", "{}x{}".format(*size), "--fill-voids"
    assert cli("terrain", tmp_path / "a.png", *flags).status == 0
    about, (expected, grid) = (
        json.loads((tmp_path / "a.png.json").read_text()),
        by_gdal(holed, *size),
    )
    heights = about["offset"] + about["scale"] * np.array(Image.open(tmp_path / "a.png"))
    ours = sf.open_terrain(holed, size=size).values
    known = ~np.isnan(ours + expected)
    assert np.abs(heights - expected)[known].max() <= 0.51 * about["scale"]
    assert np.mean(np.isnan(ours) != np.isnan(expected)) < 0.002
    assert about["first_sample"] == pytest.approx(grid * (0.5, 0.5), abs=1e-12)
    assert about["spacing"] == pytest.approx([grid.a, -grid.e])


def test_a_void_in_a_plane_is_filled_with_the_plane_whatever_the_chunks(tmp_path):
    plane = np.add.outer(0.5 * np.arange(300), 0.25 * np.arange(1100))
    field = xr.DataArray(plane.copy())
    field[100:190, 470:590] = field[20, 7] = np.nan
    for run, chunks in ("a", 77), ("b", 2000):
        sf.write_terrain(field.chunk(chunks), tmp_path / run / "f.zarr", fill_voids=True)
    assert contents(tmp_path / "a") == contents(tmp_path / "b")
    filled = sf.open_terrain(tmp_path / "a" / "f.zarr").values
    np.testing.assert_array_equal(filled[field.notnull()], plane[field.notnull()])
    assert np.abs(filled - plane).max() < 1


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.tif", {}),
        ("a.png", {}),
        ("a.raw", {}),
        ("a.png", {"tile_size": 65}),
        ("a.r16", {"tile_size": 129}),
    ],
)
def test_our_own_exports_open_as_they_were(name, options, tmp_path):
    world = sf.heightfield(900, 900, wavelength=90, domain=sf.Domain(-50, 600, step=0.1))[
        7:136, 9:266
    ]
    sf.write_terrain(world, tmp_path / name, crs="EPSG:32633", origin=(4e5, 5e6), **options)
    field = sf.open_terrain(tmp_path / name)
    np.testing.assert_array_equal(field, world)
    assert (field.x[1], field.y[1], field.attrs["crs"]) == (400_300, 4_999_760, "EPSG:32633")
    assert field.attrs["domain"] == [-50, 600, 0.1]
    if options == {"tile_size": 65}:
        xr.testing.assert_equal(sf.open_terrain(tmp_path / "a_x2_y1.png"), field[64:, 128:193])


def test_files_of_other_programs(tmp_path):
    values = (hills().astype("u2") - 200) * 90
    Image.fromarray(values).save(tmp_path / "pillow.PNG", optimize=True)
    Image.fromarray(values).save(tmp_path / "pillow.tif")
    with rasterio.open(
        tmp_path / "gdal.png", "w", "PNG", 230, 170, 1, None, GRID, "uint16"
    ) as file:
        file.write(values, 1)
    for name in ("pillow.PNG", "pillow.tif", "gdal.png"):
        field = sf.open_terrain(tmp_path / name)
        np.testing.assert_array_equal(field[150:], values[150:])
        np.testing.assert_array_equal(field, values)
        assert (field.x[2], field.y[2]) == pytest.approx(
            GRID * (2.5, 2.5) if "gdal" in name else (2, -2)
        )
    values[:, :170].astype("<u2").tofile(tmp_path / "unity.raw")
    np.testing.assert_array_equal(sf.open_terrain(tmp_path / "unity.raw"), values[:, :170])
    typed = '{"min_height": -10, "max_height": 500, "spacing": 2,}'
    (tmp_path / "unity.raw.json").write_text(typed, "utf-16")
    field = sf.open_terrain(tmp_path / "unity.raw")
    np.testing.assert_allclose(field, values[:, :170] / 65535 * 510 - 10, atol=1e-4)
    assert field.x[2] == 4
    (tmp_path / "pillow.tfw").write_text("5\n0\n0\n-5\n100\n900\n")
    assert sf.open_terrain(tmp_path / "pillow.tif").y[2] == 890
    notes = "<PAMDataset><SRS>EPSG:32633</SRS></PAMDataset>"
    (tmp_path / "pillow.tif.aux.xml").write_text(notes)
    assert sf.open_terrain(tmp_path / "pillow.tif").attrs == {"crs": "EPSG:32633"}


def test_a_geotiffs_scale_and_offset_apply(tmp_path):
    with rasterio.open(write_tiff(tmp_path / "a.tif", hills()), "r+") as file:
        file.scales, file.offsets = [0.25], [-100]
    np.testing.assert_array_equal(sf.open_terrain(tmp_path / "a.tif"), hills() / 4 - 100)


@pytest.mark.slow
def test_a_model_on_s3_gives_the_same_bytes_as_one_on_a_cluster(holed, s3, scheduler, tmp_path):
    sf.write_terrain(sf.open_terrain(holed), s3.url("dem.tif"))
    runs = {"s3": (s3.url("dem.tif"), None), "cluster": (holed, sf.Resources(scheduler=scheduler))}
    for run, (path, resources) in runs.items():
        field = sf.open_terrain(path, size=(127, 127))
        sf.write_terrain(field, tmp_path / run / "a.png", fill_voids=True, resources=resources)
    ours, theirs = (np.array(Image.open(tmp_path / run / "a.png")) for run in runs)
    np.testing.assert_array_equal(ours, theirs)


def test_a_pipeline_reads_a_model_and_its_own_outputs(holed, cli, tmp_path):
    (tmp_path / "job.toml").write_text("""
        [open_terrain.model]
        path = "dem.tif"
        size = [127, 127]
        [write_terrain.map]
        field = "model"
        destination = "map.png"
        fill_voids = true
        layers = ["normal"]
        [open_terrain.again]
        path = "map.png"
        size = [64, 64]
        [terrain_layer.steep]
        field = "again"
        name = "slope"
        [write_terrain.rock]
        field = "steep"
        destination = "rock.png"
        bits = 8
        height_range = [0, 90]
    """)
    for flags in ["--dry-run"], []:
        outcome = cli("run", tmp_path / "job.toml", *flags)
        assert outcome.status == 0, outcome.err
    slopes = sf.terrain_layer(sf.open_terrain(tmp_path / "map.png", size=(64, 64)), "slope")
    np.testing.assert_allclose(Image.open(tmp_path / "rock.png"), slopes / 90 * 255, atol=0.501)
    assert Image.open(tmp_path / "map_normal.png").size == (127, 127)


def cut_short(path):
    os.truncate(path, path.stat().st_size // 2)


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def described(text):
    return lambda path: path.with_name(f"{path.name}.json").write_text(text)


@pytest.mark.parametrize(
    ("name", "spoil", "cause"),
    [
        ("a.tif", cut_short, "damaged or cut short"),
        ("a.tif", lambda path: path.write_text("<VRTDataset/>"), "a.tif is"),
        ("a.tif", lambda path: write_tiff(path, np.zeros((3, 5, 5), "u1")), "3 bands"),
        ("a.tif", lambda p: write_tiff(p, hills(), transform=GRID * GRID.rotation(9)), "gdalwarp"),
        ("a.tif", os.remove, "does not exist"),
        ("a.png", cut_short, "cut short"),
        ("a.png", flip_a_bit, "damaged pixels"),
        ("a.png", lambda path: Image.new("RGB", (5, 5)).save(path), "has colours"),
        ("a.png", described('{"width": 5, "height": 5}'), "not the size"),
        ("a.png", described('{"min_height": "low", "max_height": 1}'), "min_height in"),
        ("a.png", described("{"), "not valid JSON"),
        ("a.raw", cut_short, "not 230x170 samples"),
        ("a.raw", described("{}"), "not a square"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(name, spoil, cause, cli, tmp_path):
    sf.write_terrain(hills(), tmp_path / name)
    spoil(tmp_path / name)
    outcome = cli("terrain", tmp_path / "out" / "b.zarr", "--from", tmp_path / name)
    assert (outcome.status, cause in outcome.err) == (1, True), outcome.err
    assert not (tmp_path / "out").exists()


def test_a_file_that_changes_once_it_is_open_is_refused(holed):
    field = sf.open_terrain(holed)
    write_tiff(holed, hills())
    with pytest.raises(sf.SplatflowError, match="changed"):
        field.compute()


@pytest.mark.parametrize(
    "flags", ["--seed 0", "--min 0", "--tileable", "--cell-size 2", "--island"]
)
def test_the_generators_flags_are_refused_with_a_file(flags, holed, cli, tmp_path):
    outcome = cli("terrain", tmp_path / "a.zarr", "--from", holed, *flags.split())
    assert (outcome.status, f"leave out {flags.split()[0]}" in outcome.err) == (2, True)
