"""`view` serves an output and nothing else, and its pages and `.html` draw in a real browser."""

import base64
import hashlib
import json
import re
import socket
from pathlib import Path

import DracoPy
import numpy as np
import pytest
from PIL import Image

import splatflow as sf
from splatflow.splats.viewer import embedded, sites
from splatflow.splats.viewer.packages import CESIUM, SUPERSPLAT
from splatflow.splats.viewer.pages import page
from tests.lod.assets import Model, grid_arrays, save, tile, tileset
from tests.splats.edits.scenes import georeferenced
from tests.splats.reference import save_ply
from tests.splats.render.scenes import globe, painted
from tests.splats.viewer.client import get
from tests.support.node import run_node
from tests.support.outside import absent, node_modules


def files_in(folder):
    return {
        f.relative_to(folder).as_posix(): f.read_bytes()
        for f in folder.rglob("[!.]*.*")
        if f.is_file()
    }


def test_any_cloud_is_served_converted_and_leaves_no_scratch(viewing, tmp_path):
    scan, scratch = save_ply(globe(), tmp_path / "scan.ply"), tmp_path / "scratch"
    sf.write_cloud(globe(), expected := tmp_path / "expected.compressed.ply")
    with viewing(scan, "--scratch", scratch) as url:
        assert b'"https://cdn.jsdelivr.net/npm/@playcanvas/supersplat-viewer@1.44.0/' in get(
            url, "/"
        )
        assert get(url, "/scene/scene.compressed.ply") == expected.read_bytes()
        assert get(url, "/scene/scan.ply") == get(url, "/viewer/index.js") == 404
        assert scratch.exists()
        assert get(url, "/", Host="elsewhere.invalid") == 421
    assert not scratch.exists()


def test_a_large_cloud_gets_levels(viewing, tmp_path, monkeypatch):
    monkeypatch.setattr(sites, "MOST_UNSTREAMED", 2000)
    with viewing(save_ply(globe(), tmp_path / "scan.ply")) as url:
        assert json.loads(get(url, "/scene/lod-meta.json"))["counts"][0] == 3000


@pytest.mark.parametrize("name", ["lod-meta.json", "tileset.json"])
def test_a_streamed_output_is_served_without_its_neighbours(name, viewing, tmp_path):
    folder, viewer = tmp_path / "out", tmp_path / "viewer"
    if name == "tileset.json":
        sf.write_terrain(sf.heightfield(65, 65), folder / name, tile_size=33)
        package, script = "cesium", "Build/Cesium/Cesium.js"
    else:
        sf.write_cloud(globe(), folder / name, levels=2)
        package, script = "@playcanvas/supersplat-viewer", "public/index.js"
    own = files_in(folder)
    inner = next(path for path in own if "/" in path).rpartition("/")[0]
    for other in (
        folder / "notes.json",
        folder / inner / "notes.glb",
        tmp_path / "notes.json",
        viewer / script,
    ):
        other.parent.mkdir(parents=True, exist_ok=True)
        other.write_text("{}")
    (viewer / "package.json").write_text(json.dumps({"name": package, "version": "0.1"}))
    with viewing(folder, "--viewer", viewer) as url:
        assert {path: get(url, f"/scene/{path}") for path in sorted(own)} == own
        assert get(url, f"/viewer/{Path(script).name}") == b"{}"
        assert b"https:" not in get(url, "/")
        for path in (
            *("/scene/", "/scene/notes.json", f"/scene/{inner}/notes.glb", "/scene/../notes.json"),
            *("/viewer/../package.json", "/viewer/%2e%2e/%2e%2e/package.json", "/viewer/"),
            *(f"/viewer/{tmp_path.as_posix()}/notes.json", f"/{Path(script).name}"),
        ):
            assert get(url, path) == 404, path


@pytest.mark.parametrize("name", ["implicit_quadtree", "tileset_of_tilesets", "i3dm_external_gltf"])
def test_every_file_of_other_peoples_tilesets_is_reached(name, viewing, real_data):
    own = files_in(folder := real_data / "tilesets" / name)
    own = {path: data for path, data in own.items() if not path.endswith((".md", ".txt"))}
    with viewing(folder / "tileset.json") as url:
        assert b'"https://cdn.jsdelivr.net/npm/cesium@1.148.1/' in get(url, "/")
        # A viewer asks for a tile before the model that it names.
        order = sorted(own, key=lambda path: path.endswith((".glb", ".gltf")))
        assert {path: get(url, f"/scene/{path}") for path in order} == own


def test_a_page_holds_the_compressed_ply(scheduler, tmp_path, monkeypatch):
    monkeypatch.setattr(embedded, "_PART_BYTES", 9000)
    sf.write_cloud(globe(), expected := tmp_path / "expected.compressed.ply")
    sf.write_cloud(globe(), first := tmp_path / "scene.html")
    parts = re.findall(r'class="scene">([^<]*)</script>', first.read_text(encoding="utf-8"))
    assert len(parts) == 6
    assert b"".join(map(base64.b64decode, parts)) == expected.read_bytes()
    cluster, second = sf.Resources(scheduler=scheduler), tmp_path / "other" / "scene.html"
    sf.write_cloud(globe().chunk(splat=701), second, resources=cluster)
    assert files_in(second.parent) == {"scene.html": first.read_bytes()}


@pytest.mark.parametrize("template", ["cloud", "tileset"])
def test_names_stay_text(template):
    name = "</title></script><b x='1' y=\"2\">"
    text = page(template, name, CESIUM.cdn_links(), url=name, name=name, view={}).decode()
    assert (text.count("</title>"), text.count("</script>"), text.count("<b x")) == (1, 1, 0)


def test_refusals(cli, tmp_path, monkeypatch):
    scan, out = save_ply(globe(), tmp_path / "scan.ply"), tmp_path / "out.html"
    with socket.create_server(("127.0.0.1", 0)) as busy:
        port = busy.getsockname()[1]
        assert f"Cannot serve on port {port} of 127.0.0.1" in cli("view", scan, "--port", port).err
    assert "from 0 to 65,535, not 70,000" in cli("view", scan, "--port", 70_000).err
    assert "does not exist" in cli("view", tmp_path / "absent.ply").err
    for command in (("view", scan), ("convert", scan, out)):
        assert (
            "npm install @playcanvas/supersplat-viewer@" in cli(*command, "--viewer", tmp_path).err
        )
    monkeypatch.setattr(embedded, "LARGEST_PAGE", 50_000)
    assert re.search(r"3,000 splats would have 6\d.* is 50 kB", cli("convert", scan, out).err)
    assert list(tmp_path.iterdir()) == [scan]


@pytest.mark.parametrize("package", [SUPERSPLAT, CESIUM], ids=lambda package: package.name)
def test_the_hashes_are_those_of_the_published_package(package):
    if not (root := node_modules() / package.name).exists():
        absent(f"{package.name} is not installed: set SPLATFLOW_NODE_MODULES")
    assert json.loads((root / "package.json").read_bytes())["version"] == package.version
    files = {name: (root / package.folder / name).read_bytes() for name in package.hashes}
    digests = {name: hashlib.sha256(data).digest() for name, data in files.items()}
    assert package.hashes == {name: base64.b64encode(d).decode() for name, d in digests.items()}
    decoders = re.findall(r'wasmBinaryFile:"(.*?)"', files[package.script].decode())
    assert {package.style, *decoders} <= set(files)


def report_on(chromium, package, url, folder, *altered):
    script = Path(__file__).with_name("visit.mjs")
    return run_node(script, package.name, chromium, url, folder, *altered)


def visit(chromium, package, url, folder, *, from_cdn=False):
    """Return the page's title, and its picture, which a drag must change."""
    report = report_on(chromium, package, url, folder)
    assert (report["problem"], report["outside"], report["errors"]) == ("", [], [])
    # Once each, since a second request would be one with no hash.
    hashed = sorted(package.cdn + name for name in package.hashes)
    assert sorted(report["fromCdn"]) == (hashed if from_cdn else [])
    before, after = (
        np.asarray(Image.open(folder / f"{name}.png").convert("RGB"), float) / 255
        for name in ("before", "after")
    )
    assert (abs(before - after).max(axis=2) > 0.05).mean() > 0.03
    return report["title"], before


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "from_cdn"),
    [
        ("it's &amp; more.html", False),
        ("a.html", True),
        ("scan.zarr", False),
        ("lod-meta.json", True),
    ],
)
def test_a_cloud_is_drawn_framed_and_upright_and_dragging_turns_it(
    name, from_cdn, chromium, viewing, tmp_path
):
    # A floater far enough to put the camera inside the scene's box.
    cloud = georeferenced(sf.merge_clouds([globe(), painted([(90, -90, 90)], (1, 1, 1))]))
    path, viewer = tmp_path / "out" / name, None if from_cdn else node_modules()
    if name.endswith(".html"):
        sf.write_cloud(cloud, path, viewer=viewer)
        title, picture = visit(chromium, SUPERSPLAT, path.as_uri(), tmp_path, from_cdn=from_cdn)
        assert title == path.stem
    else:
        sf.write_cloud(cloud, path)
        with viewing(path, *(["--viewer", viewer] if viewer else [])) as url:
            title, picture = visit(chromium, SUPERSPLAT, url, tmp_path, from_cdn=from_cdn)
        assert title == str(path)
    expected = sf.render(cloud, size=(360, 360), fov=45).colour.values
    assert abs(picture[:, 60:-60] - expected).mean() < 0.02


@pytest.mark.slow
@pytest.mark.parametrize("place", [{}, {"crs": "EPSG:32633", "origin": (500_000, 5_000_000)}])
def test_a_terrain_is_drawn_whole_in_cesium(place, chromium, viewing, tmp_path):
    sf.write_terrain(sf.heightfield(257, 257, seed=7), tmp_path / "out" / "tileset.json", **place)
    with viewing(tmp_path / "out", "--viewer", node_modules()) as url:
        _, picture = visit(chromium, CESIUM, url, tmp_path)
    ground = abs(picture - picture[0, 0]).max(axis=2) > 0.05
    assert ground.mean() == pytest.approx(ground[5:-5, 5:-5].sum() / ground.size)
    assert ground.mean() > 0.08


@pytest.mark.slow
def test_a_tileset_of_splats_is_framed_on_its_bulk_in_cesium(chromium, viewing, tmp_path):
    ball = sf.transform(globe(), translate=(5, 2, 7))
    cloud = sf.merge_clouds([ball, painted([(90, -90, 90)], (1, 1, 1))])
    sf.write_cloud(cloud, tmp_path / "out" / "tileset.json", location=(11, 48, 500), up="z")
    with viewing(tmp_path / "out") as url:
        _, picture = visit(chromium, CESIUM, url, tmp_path, from_cdn=True)
    expected = sf.render(ball, size=(480, 360), fov=46, up="z", elevation=30).colour.values
    assert abs(picture - expected).mean() < 0.04


def draco_tileset(folder):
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
    return save(folder, {"tileset.json": tileset(tile("a.glb")), "a.glb": model.glb()})


@pytest.mark.slow
def test_cesium_decodes_draco_with_the_checked_decoder(chromium, viewing, tmp_path):
    with viewing(draco_tileset(tmp_path)) as url:
        visit(chromium, CESIUM, url, tmp_path, from_cdn=True)


@pytest.mark.slow
@pytest.mark.parametrize("altered", ["index.js", "index.css", "Cesium.js", "draco_decoder.wasm"])
def test_a_file_that_the_cdn_has_altered_is_not_run(altered, chromium, viewing, tmp_path):
    if altered in SUPERSPLAT.hashes:
        sf.write_cloud(globe(), path := tmp_path / "scene.html")
        report = report_on(chromium, SUPERSPLAT, path.as_uri(), tmp_path, altered)
    else:
        with viewing(draco_tileset(tmp_path)) as url:
            report = report_on(chromium, CESIUM, url, tmp_path, altered)
    assert any(url.endswith(altered) for url in report["fromCdn"])
    assert report["title"] != "ran"
    assert "is not as it was published" in report["problem"]
