"""A terrain's tiles hold its heights and meet, and its page says truly what is in view."""

import json
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import rasterio
from PIL import Image

import splatflow as sf
from splatflow.terrain.flyover import levels, site
from tests.splats.viewer.client import get
from tests.support.node import run_node

EAST, NORTH, SPACING = 500_000, 5_000_000, 10


def save_model(path, heights, southward=True):
    """Its first sample's middle is at EAST and NORTH."""
    down = -SPACING if southward else SPACING
    place = rasterio.Affine(SPACING, 0, EAST - SPACING / 2, 0, down, NORTH - down / 2)
    rows, columns = heights.shape
    with rasterio.open(
        path, "w", "GTiff", columns, rows, 1, "EPSG:32633", place, heights.dtype, -9999
    ) as file:
        file.write(heights, 1)
    return path


def tile(url, level, column, row):
    return np.frombuffer(get(url, f"/scene/{level}/{column}/{row}"), "<f4").reshape(259, 259)


@pytest.fixture
def model(tmp_path):
    return save_model(tmp_path / "land.tif", np.arange(2400, dtype="int16").reshape(2, 1200))


def test_every_tile_of_a_model_holds_its_samples_and_voids(viewing, tmp_path, monkeypatch):
    monkeypatch.setattr(levels, "FILE_SIDE", 100)
    heights = np.random.default_rng(0).integers(0, 900, (301, 515), "int16")
    scratch = tmp_path / "scratch"
    heights[250:260, 250:260] = -9999
    with viewing(save_model(tmp_path / "land.tif", heights), "--scratch", scratch) as url:
        for level, (rows, columns) in enumerate([(2, 3), (1, 2), (1, 1)]):
            expected = np.where(heights < 0, np.nan, heights)[:: 2**level, :: 2**level]
            expected = np.pad(expected, (1, 259), "edge")
            for row, column in np.ndindex(rows, columns):
                part = expected[256 * row :, 256 * column :][:259, :259]
                np.testing.assert_array_equal(tile(url, level, column, row), part)
            assert get(url, f"/scene/{level}/{columns}/0") == 404
            assert get(url, f"/scene/{level}/0/{rows}") == 404
        for path in ("3/0/0", "0/-1/0", "0/0", "site.py", "../land.tif", "land.tif", ""):
            assert get(url, f"/scene/{path}") == 404, path
        assert get(url, "/scene/0/0/0", Host="elsewhere.invalid") == 421
        assert b"//" not in get(url, "/")
        assert scratch.exists()
    assert not scratch.exists()


def test_few_tiles_are_kept_or_made_at_once_and_a_failure_is_told(viewing, model, monkeypatch):
    made, threads = [], set()

    def make(_, level, column, row):
        if level == 1:
            raise sf.SplatflowError("The disk is gone.")
        made.append(column)
        threads.add(threading.get_ident())
        time.sleep(0.01)  # so that requests overlap
        return b"tile"

    monkeypatch.setattr(site, "MOST_CACHE_BYTES", 2 * levels.TILE_BYTES)
    monkeypatch.setattr(levels.Levels, "tile", make)
    with viewing(model, "--workers", 1) as url:
        for column in (1, 1, 2, 1, 3, 4, 1):
            get(url, f"/scene/0/{column}/0")
        assert made == [0, 1, 2, 3, 4, 1]
        with ThreadPoolExecutor(5) as clients:
            answers = [*clients.map(lambda n: get(url, f"/scene/0/{n}/0"), range(5))]
        assert (answers, len(threads)) == ([b"tile"] * 5, 1)
        assert get(url, "/scene/1/0/0") == 500


def test_a_store_is_viewed_and_a_window_is_the_first_view(serving, model, tmp_path):
    sf.write_terrain(sf.open_terrain(model), store := tmp_path / "land.zarr")
    with serving("view", store) as url:
        assert tile(url, 0, 1, 0)[2, 1] == 1200 + 256
    with serving("terrain", "--view", "--from", store, "--window", "5,0,9,2") as url:
        assert json.loads(get(url, "/scene/terrain.json"))["home"] == [5, 0, 9, 2]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("terrain --view --size 9 out.tif", "--view exports nothing: leave out out.tif"),
        ("terrain --view --size 9 --compact", "--view exports nothing: leave out --compact"),
        ("terrain --view --size 9 --overview 2", "not allowed with"),
        ("terrain --view --size 9 --window 5,5,5,5", "passes the edge"),
        ("terrain --view --size 9 --memory 260MB", "making a tile needs at least"),
        ("terrain --size 9 out.tif --port 8000", "go with --view"),
        ("view land.tif --up z", "takes no --up"),
        ("view absent.tif", "does not exist"),
    ],
)
def test_bad_input_is_refused(words, cause, cli, model, monkeypatch):
    monkeypatch.chdir(model.parent)
    assert cause in cli(*words.split(), "--no-browser").err
    assert list(model.parent.iterdir()) == [model]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["eroded", "fluvial"])
def test_tiles_of_a_wide_world_meet_and_end_in_its_samples(kind, serving):
    world = sf.heightfield(2**20, 2**20, kind=kind, seed=7, land_fraction=0.9)
    recipe = "--size", 2**20, "--kind", kind, "--seed", 7, "--land-fraction", 0.9
    with serving("terrain", "--view", *recipe) as url:
        np.testing.assert_array_equal(tile(url, 0, 4000, 2), world[511:770, 1023999:1024258])
        np.testing.assert_array_equal(tile(url, 12, 0, 0)[1:-2, 1:-2], sf.overview(world, 4096))
        for level in (1, 3, 6, 11):
            first, east, south = (tile(url, level, *at) for at in ((0, 0), (1, 0), (0, 1)))
            assert np.ptp(first[:, -3:]) > 0
            np.testing.assert_array_equal(first[:, -3:], east[:, :3])
            np.testing.assert_array_equal(first[-3:], south[:3])


@pytest.mark.slow
@pytest.mark.parametrize("southward", [True, False])
def test_the_page_follows_mouse_and_touch(southward, chromium, viewing, tmp_path):
    # Hills, with a sea in the north-east corner.
    y, x = np.mgrid[:1200, :1200]
    heights = (600 + 300 * np.sin(x / 25) * np.cos(y / 20)).astype("int16")
    heights[:200, 1000:] = -50
    heights = heights if southward else heights[::-1]
    name = "it's &amp; more.tif"
    with viewing(save_model(tmp_path / name, heights, southward)) as url:
        script = Path(__file__).with_name("fly.mjs")
        report = run_node(script, "playwright-core", chromium, url, tmp_path, 720)
    assert report["title"].endswith(name)
    assert report["errors"] == []
    seen, places, windows, pictures = report["seen"], {}, {}, {}
    for move, said in seen.items():
        assert said["problem"] == ""
        places[move] = [*map(float, re.findall(r"-?[\d.]+", said["place"]))]
        windows[move] = np.array(said["window"].removeprefix("--window ").split(","), int)
        pictures[move] = np.asarray(Image.open(tmp_path / f"{move}.png").convert("RGB"), int)
        pictures[move] = pictures[move][: said["rows"]]

    assert [*windows["first"]] == [*windows["reset"]] == [0, 0, 1200, 1200]
    assert (pictures["first"] == pictures["reset"]).all()
    blue_rows, blue_columns = np.nonzero(pictures["first"] @ [-1, 0, 1] > 40)
    rows = seen["first"]["rows"]
    assert (blue_rows.mean(), blue_columns.mean()) == pytest.approx(
        (rows / 12, 280 + rows * 5 / 12), abs=3
    )
    # The place under the pointer stays there, as the view closes in on it and as it is dragged.
    assert (seen["first"]["level"], seen["zoomed"]["level"]) == (2, 0)
    assert places["first"][:2] == places["zoomed"][:2] == places["dragged"][:2]
    samples_a_pixel = 1200 / rows / 8
    assert windows["zoomed"][2:] == pytest.approx(np.array([560, rows]) * samples_a_pixel, abs=2)
    assert places["zoomed"][0] == pytest.approx(windows["zoomed"][0] + 330 * samples_a_pixel, abs=1)
    moved = windows["swiped"] - windows["dragged"]
    assert moved == pytest.approx([-100 * samples_a_pixel, 0, 0, 0], abs=1.5)
    assert windows["pinched"][2:] == pytest.approx(windows["swiped"][2:] / 2, abs=2)
    assert windows["tilted"][3] > 1.3 * windows["pinched"][3]
    # Two taps 240 pixels apart, on ground that is seen from 55 degrees off the upright.
    *_, north, up = np.subtract(places["tilted"], places["nearer"]) / SPACING
    apart = north * np.cos(np.radians(55)) + up * np.sin(np.radians(55))
    assert apart == pytest.approx(240 * samples_a_pixel / 2, abs=1.5)
    background = pictures["first"][0, 0]
    for move in ("zoomed", "pinched", "tilted"):
        column, row, east, north, height = places[move]
        assert height == heights[int(row), int(column)]
        assert east == EAST + SPACING * column
        assert north == NORTH + SPACING * (-row if southward else row)
        assert (pictures[move] != background).any(axis=2).all(), "There is a crack."
