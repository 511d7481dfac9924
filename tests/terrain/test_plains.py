"""Plains that still drain, and rivers as channels and as lines."""

import hashlib
import json
from itertools import pairwise

import numpy as np
import pytest
import xarray as xr
from PIL import Image
from scipy import ndimage

import splatflow as sf
from tests.terrain.drainage import closed_share, largest_rivers, share_near_peer
from tests.terrain.test_fluvial import RECIPES, small

# Stored recipes must give the same heights for ever.
DIGESTS = {
    "island": "921d35164884016c",
    "no sea": "75c19890cd17deec",
    "periodic": "1546117fd17a8a6e",
}


def island(seed=7, **options):
    options |= {"domain": sf.Domain(-30, 100, step=0.002), "cell_size": 2}
    return sf.heightfield(1009, 1009, seed=seed, kind="fluvial", island=True, **options)


def flat_share(heights):
    slopes = np.hypot(*np.gradient(heights, 2))
    return np.mean(slopes[heights > 0] < np.tan(np.radians(3)))


def lines_of(field, path, **options):
    sf.write_terrain(field, path, **options)
    return json.loads(path.read_text())["features"]


@pytest.mark.parametrize("name", DIGESTS)
def test_the_heights_never_change(name):
    assert hashlib.sha256(small(name, plains=0.5).values).hexdigest()[:16] == DIGESTS[name]


@pytest.mark.parametrize(
    ("options", "cause"), [({"plains": 1.5}, "plains"), ({"plains": 0.5, "kind": "fbm"}, "fluvial")]
)
def test_plains_need_a_share_and_rivers(options, cause):
    with pytest.raises(sf.SplatflowError, match=cause):
        small("default", **options)


@pytest.mark.slow
def test_an_island_gets_flat_land_and_keeps_its_coast_its_hills_and_its_drainage():
    world, before = island(plains=0.5), island().values
    heights, flow = world.values, sf.terrain_layer(world, "flow").values
    assert flat_share(before) < 0.03 < flat_share(island(plains=0.2).values) < 0.3
    assert flat_share(heights) > 0.3
    assert np.mean((heights > 0) != (before > 0)) < 0.005
    assert heights.max() > 0.7 * before.max()
    assert closed_share(heights) == closed_share(island(4, plains=0.5).values) == 0
    walls = heights - ndimage.grey_opening(np.maximum(heights, 0), 3)
    assert walls[(flow > 16) & (heights < 3)].max() < 0.7
    rivers, reach_their_mouths = largest_rivers(heights, flow)
    assert reach_their_mouths.all()
    assert share_near_peer(heights, flow, rivers) >= 0.8


@pytest.mark.slow
@pytest.mark.parametrize("share", [0.05, 0.5, 1])
@pytest.mark.parametrize("name", RECIPES)
def test_any_plains_drain_and_are_the_same_in_any_blocks(name, share):
    world = small(name, plains=share)
    heights, widths = world.values, sf.terrain_layer(world, "river")
    assert closed_share(heights) == 0
    np.testing.assert_array_equal(small(name, plains=share, chunks=(97, 131)), heights)
    np.testing.assert_array_equal(sf.terrain_layer(world[5:140, 77:], "river"), widths[5:140, 77:])


@pytest.mark.slow
def test_an_overview_shows_the_plains():
    world, hilly = island(plains=0.5), island().values
    exact = world.values
    for step in 2, 8, 64:
        found, every = sf.overview(world, step).values, np.s_[::step, ::step]
        assert np.abs(found - exact[every]).mean() < np.abs(found - hilly[every]).mean() / 2


@pytest.mark.slow
def test_a_channel_is_as_wide_as_its_layer_says_and_lies_below_its_banks():
    world = island(plains=0.5)
    heights, flow = world.values, sf.terrain_layer(world, "flow").values
    widths = sf.terrain_layer(world, "river").values
    assert (widths[flow >= 1600] > 0).all()
    assert not widths[heights <= 0].any()
    middle = (flow > 30_000) & (ndimage.minimum_filter(heights, 15) > 0)
    across = 2 * ndimage.distance_transform_edt(widths > 0)[middle]
    assert np.abs(across - widths[middle]).mean() < 1
    banks = ndimage.binary_dilation(widths > 4) & (widths == 0) & (heights > 0)
    assert np.median((heights - ndimage.minimum_filter(heights, 3))[banks]) > 0.1


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*(does not take a heightmap|16 bits)")
def test_stored_plains_keep_their_rivers(cli, tmp_path):
    flags = "--size", 300, "--kind", "fluvial", "--min", 1, "--plains", 0.5, "--layers", "river"
    for name in "a.zarr", "a.png", "a.tif":
        assert cli("terrain", tmp_path / name, *flags).status == 0
    world = sf.heightfield(300, 300, kind="fluvial", domain=sf.Domain(1, 1000), plains=0.5)
    widths, lines = sf.terrain_layer(world, "river").values, lines_of(world, tmp_path / "a.geojson")
    assert widths.max() > 2
    np.testing.assert_array_equal(xr.open_zarr(tmp_path / "a.zarr")["river"], widths)
    np.testing.assert_allclose(
        np.array(Image.open(tmp_path / "a_river.png")) / 10, widths, atol=0.051
    )
    for name in "a.zarr", "a.png", "a.tif":
        stored = sf.open_terrain(tmp_path / name)
        np.testing.assert_array_equal(sf.terrain_layer(stored, "river"), widths)
        assert lines_of(stored, tmp_path / f"{name}.geojson") == lines


@pytest.mark.slow
@pytest.mark.parametrize("plains", [0, 0.5])
def test_lines_cover_the_rivers_and_run_down_to_the_sea(plains, tmp_path):
    world = island(plains=plains)
    heights, flow = np.maximum(world.values, 0), sf.terrain_layer(world, "flow").values
    following, links = {}, 0
    for line in lines_of(world, tmp_path / "a.geojson"):
        path = [(round(-y / 2), round(x / 2)) for x, y in line["geometry"]["coordinates"]]
        about, links = line["properties"], links + len(path) - 1
        following |= pairwise(path)
        assert np.abs(np.diff(path, axis=0)).max() == 1
        assert about["heights"] == pytest.approx([heights[at] for at in path])
        assert about["width"] == pytest.approx(2 * flow[path[-2]] ** 0.5 / 32)
        assert about["heights"][-1] <= about["heights"][0]
    assert following.keys() == set(map(tuple, np.argwhere(flow >= 1600).tolist()))
    assert links == len(following)
    assert {heights[at] for at in following.values() if at not in following} == {0}


@pytest.mark.slow
def test_lines_on_a_map_are_in_degrees_and_the_same_on_any_scheduler(scheduler, tmp_path):
    import pyproj

    world, place = (
        small("no sea", 600),
        {"origin": (500_000, 5_200_000), "window": (9, 5, 590, 200)},
    )
    plain = lines_of(world, tmp_path / "plain.geojson", **place)
    resources = sf.Resources(scheduler=scheduler)
    placed = lines_of(world, tmp_path / "a.geojson", crs="EPSG:32633", resources=resources, **place)
    east, degrees = (
        np.concatenate([line["geometry"]["coordinates"] for line in each]).T
        for each in (plain, placed)
    )
    to_map = pyproj.Transformer.from_crs(4326, 32633, always_xy=True)
    np.testing.assert_allclose(to_map.transform(*degrees), east, rtol=0, atol=0.001)
    flow = sf.terrain_layer(world, "flow").values[5:205, 9:599]
    rows, columns = (5_200_000 - east[1]) // 30 - 5, (east[0] - 500_000) // 30 - 9
    assert flow[rows.astype(int), columns.astype(int)].min() >= 1600


def test_lines_are_refused_for_other_heights_and_a_sea_has_none(cli, tmp_path):
    outcome = cli("terrain", tmp_path / "a.geojson", "--size", 64)
    assert (outcome.status, "fluvial" in outcome.err) == (1, True)
    world = small("island", 90, 80)
    with pytest.raises(sf.SplatflowError, match="differ from their recipe"):
        sf.write_terrain((world + 1).assign_attrs(world.attrs), tmp_path / "a.geojson")
    assert not list(tmp_path.iterdir())
    assert lines_of(world[:2], tmp_path / "a.geojson") == []
