"""What a `.html` holds, and that `view` serves an output and nothing else."""

import base64
import filecmp
import hashlib
import json
import re
import socket
from pathlib import Path

import numpy as np
import pytest
from scipy.spatial import KDTree

import splatflow as sf
from splatflow.splats.viewer import embedded, inlining, pieces, sites
from splatflow.splats.viewer.packages import CESIUM, SPARK, SUPERSPLAT, THREE
from splatflow.splats.viewer.pages import page
from tests.lod.assets import save, tile, tileset
from tests.splats.reference import random_cloud, save_ply
from tests.splats.render.scenes import globe
from tests.splats.viewer.client import files_inside, get, post, unpacked_pieces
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


@pytest.mark.slow
def test_a_page_holds_every_splat_as_sog_does(tmp_path, monkeypatch):
    monkeypatch.setattr(pieces, "PIECE_ROWS", 1024)
    monkeypatch.setattr(inlining, "PART_BYTES", 9000)
    cloud = random_cloud(2500, 3)
    sf.write_cloud(cloud, first := tmp_path / "scene.html")
    assert list(files_inside(first)) == ["0.sog", "1.sog", "2.sog", "lod-meta.json"]
    held = sf.open_cloud(unpacked_pieces(first, tmp_path / "inside")).compute()
    nearest = KDTree(cloud.position.values).query(held.position.values)[1]
    assert sorted(nearest) == list(range(2500))
    for name in ("sh_dc", "sh_rest"):
        given = cloud[name].values[nearest]
        assert abs(held[name].values - given).mean() < 0.1 * abs(given).mean()


@pytest.mark.slow
def test_pieces_share_a_palette_that_holds_every_harmonic(tmp_path, monkeypatch):
    monkeypatch.setattr(pieces, "PIECE_ROWS", 1024)
    cloud = random_cloud(2500, 8).compute()
    # Too many for the last piece's own palette. The splat with a NaN is dropped.
    cloud.sh_rest.values[:] = cloud.sh_rest.values[np.arange(2500) % 2000].clip(-1, 1)
    cloud.sh_rest.values[7] = np.nan
    sf.write_cloud(cloud, first := tmp_path / "a.html")
    sf.write_cloud(cloud.chunk(splat=333), second := tmp_path / "other" / "a.html")
    assert filecmp.cmp(first, second, shallow=False)
    assert "palette.webp" in files_inside(first)
    held = sf.open_cloud(unpacked_pieces(first, tmp_path / "inside")).compute()
    nearest = KDTree(cloud.position.values).query(held.position.values)[1]
    assert len(set(nearest)) == 2499
    np.testing.assert_allclose(held.sh_rest.values, cloud.sh_rest.values[nearest], atol=0.016)


@pytest.mark.slow
@pytest.mark.parametrize("coeffs", [0, 15])
def test_a_page_is_little_larger_than_a_sog_and_needs_less_memory(coeffs, scheduler, tmp_path):
    cloud = sf.open_cloud(save_ply(random_cloud(140_000, coeffs), tmp_path / "scan.ply"))
    small = sf.Resources(memory="90MB" if coeffs else "41MB")
    if coeffs:  # Without harmonics, a SOG of this size fits in the least that any job needs.
        with pytest.raises(sf.SplatflowError, match="is too small"):
            sf.write_cloud(cloud, tmp_path / "a.sog", resources=small)
    written = sf.write_cloud(cloud, tmp_path / "a.html", resources=small)
    assert written.bytes < 1.4 * sf.write_cloud(cloud, tmp_path / "a.sog").bytes
    if not coeffs:
        cluster, second = sf.Resources(scheduler=scheduler), tmp_path / "other" / "a.html"
        sf.write_cloud(cloud.chunk(splat=30_001), second, resources=cluster)
        assert filecmp.cmp(tmp_path / "a.html", second, shallow=False)


def test_a_file_is_served_by_ranges(viewing, tmp_path):
    data = save(tmp_path, {"tileset.json": tileset(tile())}).read_bytes()
    with viewing(tmp_path) as url:
        ranges = "3-9", "20-", "20-9999", f"{len(data)}-", "9-3", "-"
        found = [get(url, "/scene/tileset.json", Range=f"bytes={each}") for each in ranges]
    assert found == [data[3:10], data[20:], data[20:], 416, 416, data]


def test_only_our_page_is_heard_in_the_terminal(viewing, tmp_path, capsys):
    with viewing(save(tmp_path, {"tileset.json": tileset(tile())})) as url:
        own = url.rstrip("/")
        assert post(url, "/problem", "a\x1b[2J\n.glb", Origin=own) == b""
        assert post(url, "/problem", "a\x1b[2J\n.glb", Origin=own) == b""
        assert post(url, "/problem", "", Origin="http://elsewhere.invalid") == 403
        assert post(url, "/problem", "") == post(url, "/other", "", Origin=own) == 403
        assert post(url, "/problem", "", Origin="http://a.invalid", Host="a.invalid") == 421
        assert post(url, "/problem", "", Origin=own, **{"Content-Length": "9999"}) == 400
    assert capsys.readouterr().err == "The page says: a?[2J?.glb\n"


def test_a_tileset_is_checked_before_it_is_served(cli, tmp_path):
    def answer(document, *flags):
        done = cli("view", save(tmp_path, {"tileset.json": document}), "--dry-run", *flags)
        return done.out + done.err

    whole, on_earth = tileset(tile()), {"sphere": [6_378_137, 0, 0, 10]}
    assert "[view] a tileset, served as it is" in answer(whole, "--up", "y")
    assert re.search(
        r"tileset.json is not valid JSON.* Export", answer(json.dumps(whole).encode()[:70])
    )
    assert "tileset.json is malformed: 'root' is missing" in answer({"asset": {}})
    assert "lies on the Earth" in answer(tileset(tile(boundingVolume=on_earth)), "--up", "y")
    assert "both at (1, 2, 3)" in answer(whole, "--eye", "1,2,3", "--target", "1,2,3")


@pytest.mark.parametrize("template", ["cloud", "tileset", "rad"])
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
        assert "both at (1, 2, 3)" in cli(*command, "--eye", "1,2,3", "--target", "1,2,3").err
        assert "either cameras or eye" in cli(*command, "--eye", "1,2,3", "--cameras", scan).err
        assert "Add --walk" in cli(*command, "--voxel-size", 0.1).err

    monkeypatch.setattr(embedded, "LARGEST_PAGE", 40_000)
    assert re.search(r"3,000 splats would have [45]\d.* is 40 kB", cli("convert", scan, out).err)
    assert list(tmp_path.iterdir()) == [scan]


def test_a_cut_off_copy_of_the_viewer_is_refused(cli, tmp_path):
    described = {"name": SUPERSPLAT.name, "version": SUPERSPLAT.version}
    save(tmp_path, {"package.json": described, "public/index.js": b"const"})
    scan = save_ply(globe(), tmp_path / "scan.ply")
    for command in (("view", scan), ("convert", scan, tmp_path / "a.html")):
        said = cli(*command, "--viewer", tmp_path).err
        assert re.search(r"index.js is missing, cut short or altered.* run `npm install", said)


@pytest.mark.parametrize(
    "package", [SUPERSPLAT, CESIUM, SPARK, THREE], ids=lambda package: package.name
)
def test_the_hashes_are_those_of_the_published_package(package):
    if not (root := node_modules() / package.name).exists():
        absent(f"{package.name} is not installed: set SPLATFLOW_NODE_MODULES")
    assert json.loads((root / "package.json").read_bytes())["version"] == package.version
    files = {name: (root / package.folder / name).read_bytes() for name in package.hashes}
    digests = {name: hashlib.sha256(data).digest() for name, data in files.items()}
    assert package.hashes == {name: base64.b64encode(d).decode() for name, d in digests.items()}
    decoders = re.findall(r'wasmBinaryFile:"(.*?)"', files[package.entries[0]].decode())
    assert {*package.entries, *decoders} <= set(files)
