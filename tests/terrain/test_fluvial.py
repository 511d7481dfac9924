"""Worlds that drain, by pyflwdir, and islands."""

import hashlib
import os
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image
from scipy import ndimage

import splatflow as sf
from splatflow.terrain import relief
from splatflow.terrain.water import landscape
from tests.terrain.drainage import closed_share, largest_rivers, share_near_peer

RECIPES = {
    "default": {},
    "no sea": {"domain": sf.Domain(10, 2000, step=0.01)},
    "island": {"island": True, "domain": sf.Domain(-100, 600, step=0.25)},
    "periodic": {"tileable": (256, 192), "land_fraction": 0.7},
    "warped": {"warp": 20, "wavelength": 300, "land_fraction": 0.8},
    "rough": {"wavelength": 12, "gain": 0.9, "land_fraction": 0.9},
}
# Stored recipes must give the same heights for ever.
DIGESTS = {
    "default": "1288d7a0c858939f",
    "no sea": "787a2263839b6312",
    "island": "cf3ce1f67492d3e5",
    "periodic": "1d99b8593d7893c2",
    "warped": "29e427fa92b4065f",
    "rough": "15f506143cdfe2b6",
    "wide": "1279cf4f7cc413ae",
}


def small(name, width=330, height=270, **options):
    options = {"seed": 7, "wavelength": 128, "kind": "fluvial", **RECIPES[name], **options}
    return sf.heightfield(width, height, **options)


def digest(name):
    wide = small("default", 2**20, 2**20, land_fraction=0.6)[7000:7200, -200:]
    return hashlib.sha256((wide if name == "wide" else small(name)).values).hexdigest()[:16]


@pytest.mark.parametrize("name", DIGESTS)
def test_the_heights_never_change(name):
    assert digest(name) == DIGESTS[name]


@pytest.mark.slow
def test_the_heights_are_the_same_on_the_plainest_processor(tmp_path):
    code = "from tests.terrain.test_fluvial import *; print(*map(digest, DIGESTS))"
    plain = {"NUMBA_CPU_NAME": "generic", "NUMBA_OPT": "1", "NUMBA_CACHE_DIR": str(tmp_path)}
    found = subprocess.check_output([sys.executable, "-c", code], env=os.environ | plain, text=True)
    assert found.split() == list(DIGESTS.values())


@pytest.mark.parametrize("name", RECIPES)
def test_any_blocks_give_the_same_heights_and_flow(name):
    world, cut = small(name), small(name, chunks=(97, 131))
    np.testing.assert_array_equal(cut, world)
    flow = sf.terrain_layer(world, "flow").values
    np.testing.assert_array_equal(sf.terrain_layer(cut[5:140, 77:], "flow"), flow[5:140, 77:])
    np.testing.assert_array_equal(flow > 0, world > 0)


def test_the_halo_is_wide_enough(monkeypatch):
    world = small("default", 2**20, 2**20, land_fraction=0.8)
    world = world[490:540, 490:540]
    heights = world.values
    monkeypatch.setattr(landscape, "HALO", 40)
    np.testing.assert_array_equal(world.values, heights)
    monkeypatch.setattr(landscape, "HALO", 4)
    assert (world.values != heights).any()


@pytest.mark.slow
@pytest.mark.parametrize("name", RECIPES)
def test_no_land_lies_in_a_closed_basin(name):
    assert closed_share(small(name).values) == 0
    assert closed_share(small(name, kind="eroded").values) > 0.005


@pytest.mark.parametrize("name", RECIPES)
def test_water_reaches_the_sea_or_the_edge_from_everywhere(name):
    from skimage.morphology import reconstruction

    heights = np.maximum(small(name).values.astype(float), 0)
    flooded = heights.copy()
    flooded[1:-1, 1:-1][heights[1:-1, 1:-1] > 0] = heights.max()
    np.testing.assert_array_equal(reconstruction(flooded, heights, "erosion"), heights)


@pytest.mark.slow
@pytest.mark.parametrize("seed", [1, 2, 3])
def test_the_rivers_are_those_that_pyflwdir_finds(seed):
    world = sf.heightfield(2049, 2049, seed=seed, kind="fluvial")
    heights, flow = world.values, sf.terrain_layer(world, "flow").values
    rivers, reach_their_mouths = largest_rivers(heights, flow)
    assert closed_share(heights) == 0
    assert reach_their_mouths.all()
    assert share_near_peer(heights, flow, rivers) >= 0.9


def test_a_periodic_world_repeats_and_one_that_cannot_is_refused():
    heights = small("periodic").values
    np.testing.assert_array_equal(heights[192:, 256:], heights[:78, :74])
    with pytest.raises(sf.SplatflowError, match="such as 1024x1024"):
        sf.heightfield(1025, 1025, kind="fluvial", tileable=True)
    with pytest.raises(sf.SplatflowError, match="need a sea"):
        small("no sea", tileable=(256, 256)).compute()


@pytest.mark.parametrize("kind", ["eroded", "fbm", "ridged", "billow", "fluvial"])
def test_an_island_of_any_kind_has_sea_all_around(kind):
    heights = sf.heightfield(200, 130, seed=3, kind=kind, island=True, land_fraction=0.5).values
    assert max(heights[[0, -1]].max(), heights[:, [0, -1]].max()) < 0
    assert np.mean(heights > 0) == pytest.approx(0.5, abs=0.04)


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"tileable": True}, "cannot also be tileable"), ({"domain": sf.Domain(0, 9)}, "below 0")],
)
def test_an_island_needs_a_sea(options, cause):
    with pytest.raises(sf.SplatflowError, match=cause):
        sf.heightfield(64, 64, island=True, **options)


@pytest.mark.filterwarnings("ignore:.*does not take a heightmap")
@pytest.mark.parametrize(("name", "size"), [("a.zarr", 300), ("a.tif", 150), ("a.png", 300)])
def test_a_preview_draws_the_rivers_of_unedited_heights(name, size, cli, tmp_path):
    def rivers_in(field):
        place = {"window": (20, 10, 300, 260), "origin": (500, -70)}
        sf.write_terrain(field, tmp_path / name, overwrite=True, **place)
        flags = "--size", size, "--overwrite"
        assert cli("preview", tmp_path / name, tmp_path / "map.png", *flags).status == 0
        picture = np.array(Image.open(tmp_path / "map.png"))[: 260 * size // 300, :size]
        return (picture == relief.RIVER).all(axis=2)

    world, step = small("no sea", domain=sf.Domain(10, 2000)), 300 // size
    flow = sf.terrain_layer(world, "flow").values[10:, 20:320]
    large = flow.reshape(-1, step, size, step).max(axis=(1, 3)) > 2000 * step**2
    drawn = rivers_in(world)
    assert drawn[large].mean() > 0.75
    assert drawn.mean() < 0.06
    assert not rivers_in((2010 - world).assign_attrs(world.attrs)).any()


def test_no_river_crosses_a_bay_on_a_dam_and_no_stream_stands_on_a_wall():
    options = {"seed": 3, "land_fraction": 0.8, "domain": sf.Domain(-500, 1000, step=0.05)}
    world = sf.heightfield(1024, 1024, kind="fluvial", **options)
    heights, flow = np.maximum(world.values, 0), sf.terrain_layer(world, "flow").values
    narrow = ~ndimage.binary_opening(heights > 0, np.ones((5, 5)), border_value=1)
    dams = ndimage.label(narrow & (flow > 400), np.ones((3, 3)))[0]
    assert np.bincount(dams.ravel())[1:].max(initial=0) < 8
    bulge = -ndimage.gaussian_laplace(heights, 1)
    inland = ndimage.minimum_filter(heights, 15) > 0
    assert (bulge < 6 * ndimage.uniform_filter(np.abs(bulge), 31))[inland].all()
