"""What a page and the terminal say while a file is slow, and when one is missing or cut off."""

import threading

import pytest

import splatflow as sf
from splatflow.splats.viewer.packages import CESIUM
from tests.lod.assets import Model, grid_arrays, save, tile, tileset
from tests.splats.edits.scenes import ball
from tests.splats.render.scenes import globe, painted
from tests.support.outside import node_modules

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::splatflow.SplatflowWarning")]

AGAIN = "Export or copy the scene again"


def square():
    model = Model().mesh(*grid_arrays())
    model.json["accessors"][0] |= {"min": [0, 0, 0], "max": [1, 1, 0]}
    return model


def cut_off(file):
    file.write_bytes(file.read_bytes()[: file.stat().st_size * 3 // 4])


@pytest.fixture
def told(capsys):
    def check(note, *causes):
        terminal = capsys.readouterr().err
        for cause in causes:
            assert cause in note
            assert cause in terminal

    return check


def test_tiles_that_fail_on_zooming_in_are_all_named_in_a_note_that_closes(
    browser, viewing, told, tmp_path
):
    names = ["a.glb", "b b.glb", "c.glb", "cut.glb"]
    root = tile("root.glb", 0.04, *map(tile, names))
    save(
        tmp_path,
        {"tileset.json": tileset(root), "root.glb": square().glb(), "cut.glb": square().glb()},
    )
    cut_off(tmp_path / "cut.glb")
    with viewing(tmp_path, "--viewer", node_modules()) as url, browser.at(url, 390, 400) as page:
        page.wait_for("'shown' in document.body.dataset")
        assert page.text("#problem") == page.text("#status") == ""
        page.scroll((195, 200), 8)
        note = page.note(4)
        told(note, *(f"{name} is missing" for name in names[:3]), "cut.glb is cut short", AGAIN)
        assert "Part of the scene" in note
        page.call("tab.screenshot", {"path": str(tmp_path / "note.png")})
        colours = "(s => [s.color, s.backgroundColor])(getComputedStyle(problem))"
        assert page.call("tab.evaluate", colours) == ["rgb(238, 238, 238)", "rgb(64, 32, 32)"]
        page.call("tab.click", "#problem button")
        assert page.text("#problem") == ""


def test_a_tiles_missing_texture_is_named(browser, viewing, told, tmp_path):
    model = square()
    primitive = model.json["meshes"][0]["primitives"][0]
    primitive["attributes"]["TEXCOORD_0"] = model.accessor(grid_arrays()[0][:, :2])
    primitive["material"] = 0
    model.json |= {
        "materials": [{"pbrMetallicRoughness": {"baseColorTexture": {"index": 0}}}],
        "textures": [{"source": 0}],
        "images": [{"uri": "grass.png"}],
    }
    save(tmp_path, {"tileset.json": tileset(tile("tiles/a.glb")), "tiles/a.glb": model.glb()})
    with viewing(tmp_path, "--viewer", node_modules()) as url, browser.at(url) as page:
        told(page.note(), "tiles/grass.png is missing", AGAIN)


def test_each_bad_file_of_a_streamed_sog_is_named(browser, viewing, told, tmp_path):
    sf.write_cloud(globe(300), tmp_path / "lod-meta.json", levels=4)
    with viewing(tmp_path, "--viewer", node_modules()) as url:
        (tmp_path / "3_0" / "quats.webp").unlink()
        cut_off(tmp_path / "3_0" / "scales.webp")
        with browser.at(url) as page:
            told(page.note(2), "3_0/quats.webp is missing", "3_0/scales.webp is cut short", AGAIN)


def test_a_missing_chunk_of_a_rad_is_named_and_the_rest_is_drawn(browser, viewing, told, tmp_path):
    cloud = painted(ball(60_000), (1, 1, 1), 0.01)
    sf.write_cloud(cloud, path := tmp_path / "a.rad", split=True)
    (tmp_path / "a-chunks" / "1.radc").unlink()
    with viewing(path, "--viewer", node_modules()) as url, browser.at(url, 120, 90) as page:
        told(page.note(), "a-chunks/1.radc is missing", AGAIN)
        assert page.picture().max() > 0.5


@pytest.mark.parametrize("name", ["tileset.json", "lod-meta.json", "a.rad"])
def test_a_first_file_that_is_cut_off_while_it_is_served(name, browser, viewing, told, tmp_path):
    sf.write_cloud(globe(300), path := tmp_path / name)
    with viewing(path, "--viewer", node_modules()) as url:
        cut_off(path)
        with browser.at(url) as page:
            page.wait_for("problem.textContent.includes('The scene cannot be shown')")
            told(page.note(), f"{name} is cut short or damaged", AGAIN)


def test_a_page_that_is_cut_off_says_so(browser, cdn, tmp_path):
    sf.write_cloud(globe(), path := tmp_path / "my scan.html")
    cut_off(path)
    with browser.at(path.as_uri()) as page:
        assert "my scan.html is cut short or damaged.\nWrite or copy the page" in page.note()


@pytest.mark.parametrize("altered", ["index.js", "index.css", "Cesium.js", "draco_decoder.wasm"])
def test_a_file_that_the_cdn_has_altered_is_named_and_not_run(
    altered, browser, cdn, viewing, told, tmp_path
):
    cdn.change = lambda name, data: data + b'\n;document.title = "ran";' * name.endswith(altered)
    sf.write_cloud(globe(300), path := tmp_path / "scan.ply")
    if not altered.startswith("index"):
        path = save(tmp_path, {"tileset.json": tileset(tile())})
    with viewing(path) as url, browser.at(url) as page:
        told(page.note(), f"{altered} did not load, or is not as it was published", "by --viewer")
        assert page.call("tab.title") != "ran"


def test_a_cut_off_viewer_of_another_version_is_named(browser, viewing, told, tmp_path):
    files = {CESIUM.folder + name: b"var Cesium = (" for name in CESIUM.entries}
    save(tmp_path / "old", {"package.json": {"name": "cesium", "version": "1.0"}, **files})
    path = save(tmp_path, {"tileset.json": tileset(tile())})
    with viewing(path, "--viewer", tmp_path / "old") as url, browser.at(url) as page:
        told(page.note(), "Cesium.js is missing, cut short or damaged", "npm install")


@pytest.mark.parametrize("slow", ["Cesium.js", "index.js"])
def test_a_slow_viewer_shows_progress_and_then_the_cause(slow, browser, cdn, viewing, tmp_path):
    released = threading.Event()
    cdn.change = lambda name, data: (name.endswith(slow) and released.wait(100), data)[1]
    sf.write_cloud(globe(300), path := tmp_path / "scan.ply")
    if slow == "Cesium.js":
        path = save(tmp_path, {"tileset.json": tileset(tile("a.glb")), "a.glb": square().glb()})
    status = "document.getElementById('status').textContent"
    with viewing(path) as url, browser.at(url) as page:
        page.wait_for(f"/Loading the viewer: (1 of 2|6 of 7) files/.test({status})")
        page.wait_for(f"{status}.includes('has not arrived')")
        assert f"{slow} has not arrived after" in page.text("#status")
        released.set()
        page.wait_for("'shown' in document.body.dataset")
        assert page.text("#status") == page.text("#problem") == ""
