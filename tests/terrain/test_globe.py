"""Tilesets on the ellipsoid, plain and compact, against pyproj, a validator and CesiumJS."""

import sys
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from PIL import Image

import splatflow as sf
from splatflow.terrain.exports import mesh, tileset
from tests.support.node import run_node
from tests.support.outputs import contents
from tests.terrain.placed import FAULTS, Survey, cracks_in_cesium, tiles_of

US_FOOT = 1200 / 3937
# The CRS, the first sample, the steps, and the metres in a unit of height.
PLACES = {
    "one degree": ("EPSG:4326", (8, 47), (1 / 52, -1 / 40), 1),
    "UTM, south up": ("EPSG:32633", (700_000, 5e6), (30, 30), 1),
    "wide UTM": ("EPSG:32633", (400_000, 5e6), (4000, -4000), 1),
    "feet": ("EPSG:2227", (6e6, 2e6), (100, -100), US_FOOT),
    "feet and metres up": ("EPSG:2227+5703", (6e6, 2e6), (100, -100), 1),
    "around the pole": ("EPSG:3031", (-26_300, 20_100), (1000, -1000), 1),
}


def model(name, heights):
    crs, (east, north), (across, down), metres = PLACES[name]
    x, y = east + across * np.arange(heights.shape[1]), north + down * np.arange(heights.shape[0])
    field = xr.DataArray(heights, coords={"y": y, "x": x}, attrs={"crs": crs})
    return field, Survey(heights * metres, x, y, crs)


def hills():
    return sf.heightfield(53, 41, wavelength=50, octaves=2, domain=sf.Domain(-20, 40)).values


def assert_boxes_hold(tile):
    for entry in [tile.entry, *tile.ancestors]:
        middle, *axes = np.reshape(entry["boundingVolume"]["box"], (4, 3))
        assert np.abs((tile.local - middle) @ np.linalg.inv(axes)).max() <= 1


@pytest.mark.parametrize("compact", [False, True])
@pytest.mark.parametrize("name", PLACES)
def test_tiles_lie_within_their_error_of_the_true_places(name, compact, tmp_path, monkeypatch):
    monkeypatch.setattr(tileset, "REGION_CELLS", 32)
    field, survey = model(name, hills())
    options = {"tile_size": 17, "compact": compact, "height_offset": 0}
    sf.write_terrain(field, tmp_path / "tileset.json", **options)
    covered = np.zeros((3, *field.shape), bool)
    for tile in tiles_of(tmp_path / "tileset.json"):
        errors, stated = survey.surface_errors(tile), tile.entry["geometricError"]
        covered[len(tile.ancestors)] |= ~np.isnan(errors)
        assert np.nanmax(errors) <= (stated or 0.02)
        assert survey.vertex_error(tile) <= (stated if compact else 0.02)
        assert "children" in tile.entry or stated <= compact
        assert_boxes_hold(tile)
        a, b, c = tile.earth[tile.faces].transpose(1, 0, 2)
        assert np.sum(np.cross(b - a, c - a) * a) > 0
    assert covered.all()


def test_a_ramp_in_feet_keeps_its_slope(tmp_path):
    field, _ = model("feet", np.tile(100.0 * np.arange(9), (9, 1)))
    sf.write_terrain(field, tmp_path / "tileset.json")
    [tile] = tiles_of(tmp_path / "tileset.json")
    east, north, up = tile.local[8] - tile.local[0]
    assert np.degrees(np.arctan2(up, np.hypot(east, north))) == pytest.approx(45, abs=0.02)


@pytest.mark.parametrize("compact", [False, True])
def test_the_whole_earth_without_a_crs(compact, tmp_path):
    places = {"lat": np.linspace(90, -90, 37), "lon": np.linspace(-180, 180, 73)}
    field = xr.DataArray(np.zeros((37, 73)), coords=places)
    sf.write_terrain(field, tmp_path / "tileset.json", tile_size=17, compact=compact)
    for tile in tiles_of(tmp_path / "tileset.json"):
        assert_boxes_hold(tile)
        radii = np.linalg.norm(tile.earth / [6378137, 6378137, 6356752.314], axis=1)
        assert radii.max() == pytest.approx(1, abs=1e-6 + tile.entry["geometricError"] / 6e6)


@pytest.mark.parametrize("name", ["x.tif", "x.zarr", "x.png", "tileset.json"])
@pytest.mark.parametrize(
    "place", ["--crs EPSG:4326", "--crs EPSG:4258", "--crs EPSG:32633 --origin 9e7,0"]
)
def test_coordinates_outside_the_crs_are_refused(name, place, cli, tmp_path):
    outcome = cli("terrain", tmp_path / name, "--size", "128", *place.split())
    assert (outcome.status, "no place on Earth" in outcome.err) == (1, True)
    assert not list(tmp_path.iterdir())


def test_a_plane_needs_few_triangles_and_keeps_its_coast_and_colours(tmp_path):
    ramp = xr.DataArray(np.tile(np.arange(129) - 49.5, (129, 1)), attrs={"cell_size": 1000})
    sf.write_terrain(ramp, tmp_path / "tileset.json", compact=True)
    [tile] = tiles_of(tmp_path / "tileset.json")
    assert len(tile.faces) < 2 * 128**2 / 10
    columns, shares = np.rint(tile.local[:, 0] / 1000), tile.colours / 255
    assert set(shares[columns == 49].argmax(axis=1)) == {2}
    assert set(shares[columns == 50].argmax(axis=1)) == {1}
    assert np.allclose(255 * shares[columns == 0] ** (1 / 2.2), (24, 54, 110), atol=6)


@pytest.mark.slow
def test_compact_tiles_are_the_same_on_a_cluster_and_plain_ones_need_no_extra(
    scheduler, tmp_path, monkeypatch
):
    field, _ = model("wide UTM", hills())
    for run, resources in ("here", None), ("cluster", sf.Resources(scheduler=scheduler)):
        sf.write_terrain(field, tmp_path / run / "tileset.json", compact=True, resources=resources)
    assert contents(tmp_path / "here") == contents(tmp_path / "cluster")
    for module in ("DracoPy", "meshopt", "rasterio", "pyproj"):
        monkeypatch.setitem(sys.modules, module, None)
    assert sf.write_terrain(hills(), tmp_path / "tileset.json").count == 53 * 41
    with pytest.raises(sf.SplatflowError, match=r"splatflow\[meshes\]"):
        sf.write_terrain(hills(), tmp_path / "tileset.json", compact=True, overwrite=True)


def write_world(folder, side, **options):
    world = sf.heightfield(side, side, seed=7, wavelength=300)
    place = {"crs": "EPSG:32633", "origin": (400_000, 5_200_000)}
    return sf.write_terrain(world, folder / "tileset.json", compact=True, **place, **options)


@pytest.mark.slow
def test_compact_tiles_are_valid_small_and_pass_our_audit(tmp_path):
    write_world(tmp_path, 300, statistics=True)
    assert sum(path.stat().st_size for path in tmp_path.rglob("*.glb")) <= 8 * 300**2
    report = (tmp_path / "stats.json").read_text()
    assert not [fault for fault in FAULTS if fault in report]
    found = run_node(Path(__file__).with_name("check_compact.mjs"), "gltf-validator", tmp_path)
    triangles = sum(len(tile.faces) for tile in tiles_of(tmp_path / "tileset.json"))
    assert found == {"problems": [], "triangles": triangles}


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_cesium_draws_compact_tiles_without_cracks(chromium, tmp_path, monkeypatch):
    views = [[-1000, -6000, 1100, 10, -55], [5000, 5000, 1100, 225, -55]]
    write_world(tmp_path, 513, tile_size=65)
    cracks, levels = cracks_in_cesium(tmp_path, views)
    assert (cracks, min(levels) > 1) == (0, True)
    assert len(Image.open(tmp_path / "view0.png").getcolors(2**24)) > 500
    monkeypatch.setattr(mesh, "_skirt", lambda *_: np.empty((0, 3), int))
    write_world(tmp_path, 513, tile_size=65, overwrite=True)
    assert cracks_in_cesium(tmp_path, views)[0] > 0
