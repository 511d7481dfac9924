"""Each page in a real browser: its first view, and its controls."""

from contextlib import nullcontext

import DracoPy
import numpy as np
import pytest

import splatflow as sf
from splatflow.splats.viewer import pieces
from splatflow.splats.viewer.packages import CESIUM, SPARK, SUPERSPLAT, THREE
from tests.lod.assets import Model, grid_arrays, save, tile, tileset
from tests.splats.edits.scenes import georeferenced
from tests.splats.reference import random_cloud
from tests.splats.render.scenes import globe, painted
from tests.splats.viewer.browser import HEIGHT, WIDTH
from tests.splats.viewer.client import files_inside
from tests.support.outside import node_modules

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::splatflow.SplatflowWarning")]

PACKAGES = {"a.html": [SUPERSPLAT], "a.rad": [SPARK, THREE]}


@pytest.fixture
def opening(viewing):
    def address_of(path, *flags):
        return nullcontext(path.as_uri()) if path.suffix == ".html" else viewing(path, *flags)

    return address_of


def drawn(picture):
    return abs(picture - np.array([0x18, 0x1A, 0x20]) / 255).max(axis=2) > 0.05


def assert_framed(picture, least=0.04):
    assert drawn(picture)[2:-2, 2:-2].sum() == drawn(picture).sum() > least * picture[..., 0].size


def marker(picture):
    """Return the middle of what is red, and its width."""
    rows, columns = np.nonzero(picture[..., 0] > picture[..., 1] + 0.25)
    return np.array([columns.mean(), rows.mean()]) + 0.5, len(rows) ** 0.5


def marked_splats(path):
    """Write grey ground, 2 cm wide, with a red spot near a corner."""
    x, y = np.indices((16, 16)).reshape(2, -1) / 750
    ground = painted(np.column_stack([x, y, 0 * x]), (0.6, 0.6, 0.6), 0.0006)
    spot = painted([(0.017, 0.003, 0.0016)] * 3, (1, 0, 0), 0.0005)
    sf.write_cloud(sf.merge_clouds([ground, spot]), path, up="z")


def marked_ground(path):
    """The same as a mesh of 2 km, with y up, and an error too small to be drawn from afar."""
    corners, faces = grid_arrays()
    level = corners[:, [0, 2, 1]] * (1, 1, -1)
    model = Model().mesh(2000 * level, faces).mesh(160 * level + (1600, 20, -240), faces)
    colours = [0.3, 0.3, 0.3, 1], [1, 0, 0, 1]
    model.json["materials"] = [
        {"pbrMetallicRoughness": {"baseColorFactor": each, "metallicFactor": 0}} for each in colours
    ]
    for index, mesh in enumerate(model.json["meshes"]):
        mesh["primitives"][0]["material"] = index
        model.json["accessors"][2 * index] |= {"min": [0, 0, -2000], "max": [2000, 20, 0]}
    box = {"box": [1000, 10, -1000, 1000, 0, 0, 0, 10, 0, 0, 0, 1000]}
    document = tileset(tile("a.glb", boundingVolume=box), geometricError=20)
    save(path.parent, {path.name: document, "a.glb": model.glb()})


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("a.html", marked_splats),
        ("a.rad", marked_splats),
        ("tileset.json", marked_splats),
        ("tileset.json", marked_ground),
    ],
)
def test_the_controls_reach_a_corner_at_any_scale_and_keep_the_scene_in_view(
    name, write, browser, cdn, opening, tmp_path
):
    write(path := tmp_path / "out" / name)
    with opening(path) as url, browser.showing(url, 390, 650) as page:
        assert_framed(page.picture())
        assert "right-drag to pan, scroll to zoom" in page.text("#help")
        page.call("tab.setViewportSize", {"width": 156, "height": 260})
        page.call("tab.addStyleTag", {"content": "#notes { bottom: 220px; overflow: hidden }"})
        spot, width = marker(first := page.picture())

        page.scroll(spot.tolist(), 8)
        near, wider = marker(page.picture())
        assert abs(near - spot).max() < 0.2 * wider
        assert wider > 3 * width

        page.drag(near.tolist(), (-30, 0), "right")
        moved, _ = marker(page.picture())
        np.testing.assert_allclose(moved, np.add(near, (-30, 0)), atol=4)

        page.drag((80, 180), (0, -2000))
        page.drag((80, 180), (3000, 3000), "right")
        page.scroll((20, 100), -40)
        assert drawn(page.picture()).sum() > 15

        page.call("tab.click", "#reset")
        assert abs(page.picture() - first).mean() < 0.002

        page.pinch(spot, (78, 130), 3)
        pinched, wider = marker(page.picture())
        np.testing.assert_allclose(pinched, (78, 130), atol=8)
        assert wider > 1.5 * width  # It is farther away there.

        # What a viewer might go on to load with no hash must not get as far as a request.
        page.call("tab.evaluate", f"import('{THREE.cdn}build/three.tsl.js').catch(() => 0)")
    packages = PACKAGES.get(name, [CESIUM])
    assert sorted(cdn.asked) == sorted(at.cdn + file for at in packages for file in at.hashes)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("it's &amp; more.html", {"viewer": True}),
        ("lod-meta.json", {}),
        ("tileset.json", {}),
        ("a.rad", {"split": True}),
    ],
)
def test_a_page_opens_at_the_eye_that_preview_has(
    name, options, browser, opening, tmp_path, monkeypatch
):
    monkeypatch.setattr(pieces, "PIECE_ROWS", 400)
    origin = np.array([500_000, 4_000_000, 100])
    cloud = sf.transform(globe(1000), translate=(5, 2, 7)).assign_attrs(up="-y")
    cloud, path = sf.transform(cloud, translate=origin), tmp_path / "out" / name
    view = {
        "eye": np.add(origin, (3, 0.5, 4.5)).tolist(),
        "target": np.add(origin, (5.4, 2, 7)).tolist(),
    }
    if options.get("viewer"):
        options = {"viewer": node_modules(), **view}
    sf.write_cloud(cloud, path, **options)
    flags = [f"--{key}={','.join(map(str, point))}" for key, point in view.items()]
    with opening(path, "--viewer", node_modules(), *flags) as url, browser.showing(url) as page:
        picture = page.picture()
        assert page.call("tab.title") == (path.stem if "viewer" in options else str(path))
    expected = sf.render(cloud, size=(WIDTH, HEIGHT), **view).colour.values
    assert abs(picture - expected).mean() < 0.012


def test_pieces_are_drawn_with_the_palette_that_they_share(browser, tmp_path, monkeypatch):
    monkeypatch.setattr(pieces, "PIECE_ROWS", 200)
    plain, view = globe(1000).compute(), {"eye": (0, -4, 1), "target": (0, 0, 0)}
    plain.sh_dc.values[:] = 0  # So that no colour passes white.
    entries = np.random.default_rng(0).uniform(-0.5, 0.5, (8, 3, 3)).astype(np.float32)
    octants = (plain.position.values > 0) @ [1, 2, 4]
    cloud = plain.assign(sh_rest=(random_cloud(1, 3).sh_rest.dims, entries[octants]))
    sf.write_cloud(cloud, path := tmp_path / "a.html", viewer=node_modules(), **view)
    assert {"palette.webp", "4.sog"} < set(files_inside(path))
    with browser.showing(path.as_uri()) as page:
        picture = page.picture()
    drawings = [sf.render(each, size=(WIDTH, HEIGHT), **view).colour for each in (cloud, plain)]
    error, without = (abs(picture - each.values).mean() for each in drawings)
    assert error < min(0.012, without / 3)


def test_a_converted_cloud_is_framed_on_its_bulk_and_dragging_turns_it(browser, viewing, tmp_path):
    # A floater far enough to put the camera inside the scene's box.
    cloud = georeferenced(sf.merge_clouds([globe(1000), painted([(90, -90, 90)], (1, 1, 1))]))
    sf.write_cloud(cloud, path := tmp_path / "scan.zarr")
    with viewing(path, "--viewer", node_modules()) as url, browser.showing(url) as page:
        before = page.picture()
        page.drag((120, 100), (-45, 0))
        after = page.picture()
    for picture, azimuth in ((before, 30), (after, 60)):
        expected = sf.render(cloud, size=HEIGHT, fov=45, azimuth=azimuth).colour.values
        assert abs(picture[:, 30:-30] - expected).mean() < 0.025


def test_splats_on_the_earth_are_framed_on_their_bulk(browser, viewing, tmp_path):
    ball = sf.transform(globe(), translate=(5, 2, 7))
    cloud = sf.merge_clouds([ball, painted([(90, -90, 90)], (1, 1, 1))])
    sf.write_cloud(cloud, tmp_path / "tileset.json", location=(11, 48, 500), up="z")
    with viewing(tmp_path, "--viewer", node_modules()) as url, browser.showing(url) as page:
        picture = page.picture()
    expected = sf.render(ball, size=(WIDTH, HEIGHT), fov=45, up="z", elevation=30).colour.values
    assert abs(picture - expected).mean() < 0.04


def test_a_terrain_on_the_earth_is_drawn_whole_and_keys_pan_it(browser, viewing, tmp_path):
    place = {"crs": "EPSG:32633", "origin": (500_000, 5_000_000)}
    sf.write_terrain(sf.heightfield(33, 33, seed=7), tmp_path / "tileset.json", **place)
    with viewing(tmp_path, "--viewer", node_modules()) as url, browser.showing(url) as page:
        assert_framed(before := page.picture(), 0.02)
        page.call("tab.keyboard.press", "ArrowLeft")
        after = page.picture()
    middles = [np.nonzero(drawn(picture))[1].mean() for picture in (before, after)]
    assert middles[1] - middles[0] > 3


@pytest.mark.parametrize(("flags", "is_level"), [((), True), (("--up", "z"), False)])
def test_a_tileset_stands_as_the_audit_maps_it_or_as_told(
    flags, is_level, browser, viewing, real_data
):
    folder = real_data / "tilesets" / "nasa_terrain"
    with viewing(folder, "--viewer", node_modules(), *flags) as url, browser.showing(url) as page:
        assert_framed(picture := page.picture())
    height, width = np.ptp(np.nonzero(drawn(picture)), axis=1)
    assert (height < 0.55 * width) == is_level


def test_cesium_decodes_draco_with_the_checked_decoder(browser, cdn, viewing, tmp_path):
    positions, faces = grid_arrays(4)
    model = Model().mesh(positions, faces)
    packing = {
        "bufferView": model.view(DracoPy.encode(positions, faces)),
        "attributes": {"POSITION": 0},
    }
    model.json["meshes"][0]["primitives"][0]["extensions"] = {"KHR_draco_mesh_compression": packing}
    model.json["extensionsUsed"] = ["KHR_draco_mesh_compression"]
    model.json["accessors"][0] |= {"min": [0, 0, 0], "max": [1, 1, 0]}
    for accessor in model.json["accessors"]:
        del accessor["bufferView"]
    path = save(tmp_path, {"tileset.json": tileset(tile("a.glb")), "a.glb": model.glb()})
    with viewing(path) as url, browser.showing(url) as page:
        assert_framed(page.picture())
    assert len(cdn.asked) == len(CESIUM.hashes)
