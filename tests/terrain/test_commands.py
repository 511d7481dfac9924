"""`splatflow terrain`, and what `info` and `preview` show of a store."""

import json

import numpy as np
import pytest
import rasterio
import xarray as xr
from PIL import Image

import splatflow as sf
from splatflow.terrain import relief
from splatflow.terrain.info import info_job
from splatflow.terrain.preview import preview_job


def test_every_flag_reaches_the_world(cli, tmp_path):
    flags = (
        "--size 900x700 --seed -7 --min -1e2 --max 50 --step 0.5 --kind ridged --octaves 3 "
        "--wavelength 90 --lacunarity 2.5 --gain 0.4 --warp 9 --land-fraction 0.4 --period 500x400 "
        "--cell-size 2 --window 450,20,100,50 --crs EPSG:32633 --origin -10,4000 --memory 512MB"
    )
    outcome = cli("terrain", tmp_path / "land.tif", *flags.split())
    assert (outcome.status, outcome.out) == (0, "")
    assert "5,000 samples" in outcome.err
    expected = sf.heightfield(
        900, 700, seed=-7, domain=sf.Domain(-100, 50, step=0.5), kind="ridged", octaves=3,
        wavelength=90, lacunarity=2.5, gain=0.4, warp=9, land_fraction=0.4, tileable=(500, 400),
    )  # fmt: skip
    with rasterio.open(tmp_path / "land.tif") as file:
        np.testing.assert_array_equal(file.read(1), expected[20:70, 450:550])
        assert (file.xy(0, 0), file.crs.to_epsg()) == ((890, 3960), 32633)


def test_the_defaults_are_those_of_python(cli, tmp_path):
    assert cli("terrain", tmp_path / "land.zarr", "--size", "60x40", "--quiet") == (0, "", "")
    stored = xr.open_zarr(tmp_path / "land.zarr")["height"]
    xr.testing.assert_identical(stored, sf.heightfield(60, 40))


def test_stats_are_written_beside_the_tileset_and_printed(cli, tmp_path):
    outcome = cli("terrain", tmp_path / "tileset.json", "--size", "257", "--stats")
    assert outcome.status == 0
    assert f"{4 * (2 * 128**2 + 8 * 128):,}" in outcome.out
    names = {path.name for path in tmp_path.glob("[!.]*")}
    assert names == {"tileset.json", "tiles", "stats.json", "report.html"}


def test_the_warning_of_sixteen_bits_gives_the_step(cli, tmp_path):
    outcome = cli("terrain", tmp_path / "land.png", "--size", "9x9", "--step", "0.01", "-q")
    assert outcome.status == 0
    assert f"step of {8500 / 65535:.6g}" in outcome.err


@pytest.mark.parametrize(
    ("flags", "status", "cause"),
    [
        ("--size 0x512", 1, "width must be from 1"),
        ("--size 9x9 --min 5 --max -5", 1, "above its max"),
        ("--size 9x9 --step 0", 1, "step must be above 0"),
        ("--size 9x9 --max nan", 1, "finite"),
        ("--size 9x9 --window 5,5,9,9", 1, "passes the edge"),
        ("--size 9x9 --stats", 1, "only to tileset.json"),
        ("--size 2097152x2097152", 1, "Not enough disk space"),
        ("--size big", 2, "not a size"),
        ("--size 9x9 --window 1,2", 2, "X,Y,W,H"),
        ("--size 9x9 --origin 1", 2, "EAST,NORTH"),
    ],
)
def test_bad_flags(cli, flags, status, cause, tmp_path):
    outcome = cli("terrain", tmp_path / "land.zarr", *flags.split())
    assert (outcome.status, cause in outcome.err) == (status, True), outcome.err
    assert not list(tmp_path.iterdir())


def test_info_tells_what_a_store_holds(tmp_path):
    land = sf.heightfield(2300, 90, seed=4, wavelength=100, cell_size=12.5)
    written = sf.write_terrain(land, tmp_path / "land.zarr")
    about, heights = json.loads(json.dumps(info_job(tmp_path / "land.zarr").run())), land.values
    assert (about["width"], about["height"], about["bytes"]) == (2300, 90, written.bytes)
    assert (about["min"], about["max"]) == (heights.min(), heights.max())
    assert about["mean"] == pytest.approx(heights.mean())
    assert about["land_fraction"] == pytest.approx(np.mean(heights > 0))
    assert (about["spacing"], about["recipe"]["seed"]) == ([12.5, 12.5], 4)


def picture_of(field, folder, size):
    sf.write_terrain(field, folder / "land.zarr", overwrite=True)
    preview_job(folder / "land.zarr", folder / "land.png", size=size).run(overwrite=True)
    with Image.open(folder / "land.png") as picture:
        return np.array(picture).astype(int)


def cone(side=201):
    y, x = np.mgrid[-100 : 100 : side * 1j, -100 : 100 : side * 1j]
    return xr.DataArray(40 - 0.5 * np.hypot(x, y), coords={"y": -y[:, 0], "x": x[0]})


def test_a_preview_has_sea_land_shade_contours_and_a_legend(tmp_path):
    picture = picture_of(cone(), tmp_path, 201)
    sea, shore = picture[5, 5], picture[100, 24]
    assert (sea.argmax(), shore.argmax()) == (2, 1)
    brightness = picture.sum(axis=2)
    assert brightness[65, 65] > 1.5 * brightness[135, 135]
    ray = brightness[100, 101:178]
    assert np.count_nonzero((ray[1:-1] < 0.93 * ray[:-2]) & (ray[1:-1] < 0.93 * ray[2:])) == 3
    assert len(np.unique(picture[:, 201:].reshape(-1, 3), axis=0)) > 100


def test_north_is_up_whichever_way_the_rows_run(tmp_path):
    half = cone()[:120, 30:]
    upright = picture_of(half, tmp_path, 171)
    np.testing.assert_allclose(picture_of(half[::-1, ::-1], tmp_path, 171), upright, atol=1)


def test_a_preview_of_many_shards_has_no_seams(tmp_path):
    ramp = np.broadcast_to(np.arange(4500, dtype="int16"), (2100, 4500))
    field = xr.DataArray(ramp, coords={"y": np.arange(2100) * -4, "x": np.arange(4500) * 4})
    picture = picture_of(field, tmp_path, 333)[:155, :333]
    assert np.ptp(picture, axis=0).max() <= 1
    assert np.abs(np.diff(picture[0, 149:160], axis=0)).max() <= 3


@pytest.mark.parametrize("values", [[[0]], [[-5, -5]], [[1e-9], [3e-9]], [[-1e15, 1e15]]])
def test_a_preview_of_odd_terrain(values, tmp_path):
    picture = picture_of(xr.DataArray(values), tmp_path, 64)
    assert picture.shape[1] == relief.LEGEND_WIDTH + (32 if len(values) == 2 else 64)
    assert picture[8, 8].tolist() != list(relief.PAPER)


def test_a_terrace_on_a_contour_is_not_speckled(tmp_path):
    terraces = np.repeat([[0.0], [0.6], [1.0]], 333, axis=0) * np.ones(700)
    middle = picture_of(xr.DataArray(terraces), tmp_path, 300)[110:190, :200]
    assert np.ptp(middle, axis=(0, 1)).max() <= 1


def test_a_preview_refuses_what_it_cannot_draw(tmp_path, cli):
    with pytest.raises(sf.SplatflowError, match="missing data"):
        picture_of(xr.DataArray([[0, -3e38]]), tmp_path, 64)
    sf.write_terrain(sf.heightfield(9, 9), tmp_path / "land.zarr")
    assert "must end in .png" in cli("preview", tmp_path / "land.zarr", tmp_path / "land.jpg").err


def test_hillshade_uses_the_real_cell_size():
    ramp = np.tile(np.arange(5, dtype=np.float32) * 30, (5, 1))
    east, south = relief.horn_gradient(ramp, 30)
    assert (east == 1).all()
    assert (south == 0).all()
    # The slope's normal is (-1, 0, 1) / √2, and the sun is at (-1, 1, √2) / 2.
    np.testing.assert_allclose(relief.hillshade(east, south), (1 + 2**0.5) / 8**0.5, rtol=1e-6)
