"""Layers and masks, and what heightmaps tell an engine and its user."""

import json
import warnings

import numpy as np
import pytest
import rasterio
import xarray as xr
from PIL import Image

import splatflow as sf
from tests.support.outputs import contents

pytestmark = pytest.mark.filterwarnings("error::splatflow.SplatflowWarning")

DOMAIN = sf.Domain(-100, 600)
ALL = ["flow", "slope", "normal", "land"]


def world(seed=1, **options):
    return sf.heightfield(253, 127, seed=seed, domain=DOMAIN, wavelength=90, **options)


def pixels(path):
    with Image.open(path) as image:
        return np.array(image).astype(int)


@pytest.mark.parametrize("y_step", [5.0, -5.0])
def test_a_plane_has_its_slope_and_normal_up_to_its_edges(y_step):
    x, y = 2.0 * np.arange(30), y_step * np.arange(20)
    plane = xr.DataArray(3 * x + 4 * y[:, None], coords={"y": y, "x": x}).chunk({"y": 7, "x": 29})
    np.testing.assert_allclose(sf.terrain_layer(plane, "slope"), np.degrees(np.arctan(5)), 1e-6)
    normal = sf.terrain_layer(plane, "normal")
    assert np.allclose(normal, np.array([-3, -4, 1]) / 26**0.5)
    assert normal.component.values.tolist() == ["east", "north", "up"]


def test_slopes_in_degrees_of_latitude_use_the_metres_of_each_row():
    places = {"y": np.linspace(61, 59, 5), "x": np.arange(4) / 1000}
    ramp = xr.DataArray(np.tile(55.8 * np.arange(4), (5, 1)), places, attrs={"crs": "EPSG:4258"})
    slopes = sf.terrain_layer(ramp, "slope").values[:, 1]
    assert slopes[2] == pytest.approx(45, abs=0.001)
    assert slopes[0] > slopes[4] + 1


def test_layers_of_a_wide_world_are_lazy(no_compute):
    wide = sf.heightfield(2**20, 2**20, kind="fluvial")
    assert [sf.terrain_layer(wide, name)[:9, :7].shape[:2] for name in ALL] == [(9, 7)] * 4


def test_every_format_holds_the_layers(tmp_path):
    land = world(kind="fluvial")
    layers = {name: sf.terrain_layer(land.compute(), name).values for name in ALL}
    for name in ("a.zarr", "a.tif", "a.r16"):
        sf.write_terrain(land, tmp_path / name, layers=ALL)
    for name, expected in layers.items():
        np.testing.assert_array_equal(xr.open_zarr(tmp_path / "a.zarr")[name], expected)
        with rasterio.open(tmp_path / f"a_{name}.tif") as file:
            np.testing.assert_array_equal(np.moveaxis(file.read(), 0, -1).squeeze(), expected)
    flow, slope, normal, mask = (pixels(tmp_path / f"a_{name}.png") for name in ALL)
    np.testing.assert_allclose(2 ** (flow / 10), np.maximum(layers["flow"], 1), rtol=0.04)
    np.testing.assert_allclose(slope * 90 / 255, layers["slope"], atol=0.18)
    np.testing.assert_allclose(normal / 127.5 - 1, layers["normal"], atol=0.004)
    np.testing.assert_array_equal(mask, 255 * (land > 0))
    for name in ("a.tif", "a.r16"):
        sf.write_terrain(land, tmp_path / name, overwrite=True)
    assert not list(tmp_path.glob("a_*"))


def test_layers_of_windows_and_tiles_meet_on_any_scheduler(scheduler, tmp_path):
    land, cluster = world(kind="fluvial"), sf.Resources(scheduler=scheduler)
    for run, resources in ("here", None), ("cluster", cluster):
        options = {"layers": ALL, "tile_size": 127, "resources": resources}
        sf.write_terrain(land, tmp_path / run / "a.png", **options)
    assert contents(tmp_path / "here") == contents(tmp_path / "cluster")
    sf.write_terrain(land, tmp_path / "east.png", layers=ALL, window=(126, 0, 127, 127))
    for name in ALL:
        tile = pixels(tmp_path / "here" / f"a_{name}_x1_y0.png")
        np.testing.assert_array_equal(pixels(tmp_path / f"east_{name}.png"), tile)


def test_flow_is_refused_for_other_heights(cli, tmp_path):
    outcome = cli("terrain", tmp_path / "a.png", "--size", "64", "--layers", "flow, slope")
    assert (outcome.status, "fluvial" in outcome.err) == (1, True)
    assert "'slope'?" in cli("terrain", tmp_path / "a.png", "--size", "9", "--layers", "slop").err
    land = world(kind="fluvial")
    with pytest.raises(sf.SplatflowError, match="differ from their recipe"):
        sf.write_terrain((land + 1).assign_attrs(land.attrs), tmp_path / "a.zarr", layers=["flow"])
    assert not list(tmp_path.iterdir())


def test_masks_and_weights_are_eight_bit_images(tmp_path):
    sf.write_terrain(world() > 0, tmp_path / "mask.png")
    np.testing.assert_array_equal(pixels(tmp_path / "mask.png"), 255 * (world() > 0))
    weights = (world() / 1000).clip(0, 1)
    sf.write_terrain(weights, tmp_path / "rock.png", bits=8)
    np.testing.assert_array_equal(pixels(tmp_path / "rock.png"), np.rint(255 * weights))


def test_windows_of_a_blend_match_or_warn(tmp_path):
    def gap(field, **options):
        warnings.filterwarnings("ignore", ".*16 bits cannot hold")
        for at in (0, 126):
            window = at, 0, 127, 127
            sf.write_terrain(
                field, tmp_path / f"{at}.png", window=window, overwrite=True, **options
            )
        return np.abs(pixels(tmp_path / "0.png")[:, -1] - pixels(tmp_path / "126.png")[:, 0]).max()

    blend = 0.5 * world(1) + 0.5 * world(2)
    assert gap(blend.assign_attrs(domain=[-100, 600, 1])) == 0
    assert gap(3 * blend, height_range=(-300, 1800)) == 0
    with pytest.warns(sf.SplatflowWarning, match="will not match.*--height-range"):
        assert gap(3 * blend) > 0


def test_the_numbers_for_engines_and_the_step_against_terraces(cli, tmp_path):
    flags = ["--size", "127", "--cell-size", "2", "--min", "-100", "--max", "600", "--overwrite"]
    said = cli("terrain", tmp_path / "h.raw", *flags).err
    assert "Unreal: scale X 200, Y 200, Z 200; location Z 41200" in said
    assert "Unity: size X 252, Y 1024, Z 252; position Y -100" in said
    assert "nearest size that works is 129x129" in said
    assert "A step of 0.0107 (--step) would use all 16 bits" in said
    about = json.loads((tmp_path / "h.raw.json").read_text())
    assert about["unreal"] == {"scale": [200, 200, 200], "location_z": 41200}
    assert (about["unity"]["byte_order"], about["unity"]["flip_vertically"]) == ("Windows", True)
    assert "warning" not in cli("terrain", tmp_path / "h.png", *flags, "--step", "0.0107").err


@pytest.mark.parametrize(
    ("name", "side", "nearest"),
    [
        ("a.png", 505, 0),
        ("a.r16", 1009, 0),
        ("a.raw", 513, 0),
        ("a.png", 512, 511),
        ("a.raw", 505, 513),
    ],
)
def test_a_size_that_the_engine_refuses_gets_the_nearest(name, side, nearest, tmp_path):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        sf.write_terrain(np.zeros((side, side), "i2"), tmp_path / name)
    endings = [str(warning.message).rpartition(" ")[2] for warning in caught]
    assert endings == [f"{nearest}x{nearest}."] * bool(nearest)


def test_quantizing_heights_without_their_range_warns():
    heights = xr.DataArray(np.linspace(200, 900, 12).reshape(3, 4))
    with pytest.warns(sf.SplatflowWarning, match="outside quantize's input_range"):
        sf.quantize(heights, sf.Domain(0, 2000)).compute()
    assert sf.quantize(heights, sf.Domain(0, 2000), input_range=(0, 2000)).max() == 900
