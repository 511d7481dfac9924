"""Overviews against the world's own samples, and maps of worlds that were never written."""

import numpy as np
import pytest
from PIL import Image

import splatflow as sf
from splatflow.terrain.noise.recipe import Recipe

DOMAIN = sf.Domain(-1000, 1000)
RECIPES = [
    {},
    {"kind": "ridged", "island": True},
    {"kind": "billow", "warp": 20, "tileable": (256, 256)},
    {"kind": "fluvial", "island": True},
    {"kind": "fluvial", "tileable": (256, 256)},
]


@pytest.mark.parametrize("recipe", RECIPES, ids=str)
def test_an_overview_is_near_the_slice_and_the_same_in_any_window(recipe):
    world = sf.heightfield(401, 330, seed=3, domain=DOMAIN, wavelength=256, **recipe)
    exact = world.compute()
    for step, most in (2, 0.05), (8, 0.2), (32, 0.35):
        found, expected = sf.overview(world[3:, 5:], step).compute(), exact[3::step, 5::step]
        assert (found.dtype, found.coords.equals(expected.coords)) == (world.dtype, True)
        errors = found.values - expected.values.astype(float)
        assert errors.std() < most * exact.values.std()
        assert abs(errors.mean()) < most / 4 * exact.values.std()
        part = sf.overview(world[3 + 2 * step : 300, 5 + step : 350], step).values
        assert (part == found.values[2:, 1:][: part.shape[0], : part.shape[1]]).all()


@pytest.mark.parametrize("step", [4, 256, 1024])
def test_with_no_octave_to_leave_out_it_is_the_slice(step):
    world = sf.heightfield(2100, 9, octaves=2, wavelength=64)
    assert (
        np.abs(sf.overview(world[1:, 7:], step).values - world.values[1::step, 7::step]).max() <= 1
    )


def test_a_whole_world_keeps_its_land_and_computes_no_window(monkeypatch):
    monkeypatch.delattr(Recipe, "heights")
    small = sf.overview(sf.heightfield(2**20, 2**20, land_fraction=0.3), 8192)
    assert (small.shape, float(small.x[1])) == ((128, 128), 8192 * 30)
    assert np.mean(small.values > 0) == pytest.approx(0.3, abs=0.02)


def test_other_fields_are_sliced_and_other_steps_refused():
    edited = sf.heightfield(40, 30) + 1
    assert sf.overview(edited, 4).equals(edited[::4, ::4])
    with pytest.raises(sf.SplatflowError, match="such as 8 or 16"):
        sf.overview(edited, 12)


def test_the_command_writes_an_overview_and_draws_a_map(cli, tmp_path):
    flags = "--size", 512, "--wavelength", 256, "--kind", "fluvial", "--island"
    for command in [
        ("terrain", tmp_path / "small.tif", *flags, "--overview", 4),
        ("terrain", tmp_path / "map.png", *flags, "--preview", 128),
        ("terrain", tmp_path / "whole.zarr", *flags),
        ("preview", tmp_path / "whole.zarr", tmp_path / "whole.png", "--size", 128),
    ]:
        outcome = cli(*command)
        assert outcome.status == 0, outcome.err
    small = sf.overview(sf.heightfield(512, 512, wavelength=256, kind="fluvial", island=True), 4)
    written = sf.open_terrain(tmp_path / "small.tif")
    assert ((written.values == small.values).all(), written.x[1] - written.x[0]) == (True, 120)
    quick, slow = (
        np.array(Image.open(tmp_path / f"{at}.png"), float)[:128, :128] for at in ("map", "whole")
    )
    assert np.abs(quick - slow).mean() < np.abs(quick[::-1] - slow).mean() / 4
    outcome = cli("terrain", tmp_path / "b.png", *flags, "--preview", 64, "--bits", 8)
    assert "leave out --bits" in outcome.err
