"""A tile can be found in the report."""

import json
import math
import re
from pathlib import Path

import jinja2
import numpy as np
import pytest

import splatflow as sf
from splatflow.lod.report.html import _BytecodeCache
from tests.lod import test_causes as spoil
from tests.lod.assets import Quadtree, findings, levels_of, save, square, tile, tileset
from tests.lod.test_causes import ON_EARTH
from tests.support.node import run_node

OUTSIDE = [f"r{parent}{child}.glb" for parent in "01" for child in range(4)]


def audited(cli, source, folder):
    assert cli("lod-stats", source, folder).status == 0
    return json.loads((folder / "stats.json").read_text()), (folder / "report.html").read_text()


def six_causes(folder):
    tree = Quadtree(cells=2)
    for name in OUTSIDE:
        tree.tiles[name[:3]]["boundingVolume"]["box"][2] = 50
    tree.files["r33.glb"] = square(600, 600, 200, primitives=51)
    tree.tiles["r"]["geometricError"] = 20
    del tree.files["r32.glb"]
    spoil.no_error(tree)
    spoil.empty_parent(tree)
    return tree.save(folder)


def with_a_stray(folder, transform=ON_EARTH):
    tree = Quadtree(cells=2)
    tree.tiles["r"]["transform"] = transform
    tree.files["r33.glb"] = square(4e6, 600, 200)
    return tree.save(folder)


def test_every_tile_with_a_fault_is_listed(tmp_path, cli):
    stats, page = audited(cli, path := six_causes(tmp_path), tmp_path)
    assert sorted(stats["causes"][0]["tiles"]) == OUTSIDE
    assert sorted(findings(path)["ContentOutsideBoundingVolume", 2].tiles) == OUTSIDE
    assert sorted(re.findall(r'id="cause-1-\d+"><a href="#tile-\d+">(\S+)', page)) == OUTSIDE


def test_faults_beyond_those_on_the_map_are_listed_too_and_every_link_leads_somewhere(
    tmp_path, cli
):
    names = [f"gone/{index}.glb" for index in range(300)]
    path = save(tmp_path, {"tileset.json": tileset(tile(None, 9, *map(tile, names)))})
    stats, page = audited(cli, path, tmp_path)
    assert stats["causes"][0]["tiles"] == names
    assert re.findall(r"gone/\d+.glb", page[: page.index("What to change")]) == names
    assert set(re.findall(r'href="#(.*?)"', page)) <= set(re.findall(r' id="(.*?)"', page))


def test_a_stray_moves_neither_the_map_nor_the_cameras(tmp_path, cli):
    stats, page = audited(cli, with_a_stray(tmp_path), tmp_path)
    assert "r33.glb</a> lies 4,000 km E." in page
    whole = stats["views"][0]
    assert 800 < math.dist(whole["eye"], whole["target"]) < 2000


def test_north_is_true_north_where_the_tiles_are_turned(tmp_path, cli):
    cos, sin = math.cos(math.radians(30)), math.sin(math.radians(30))
    anticlockwise = [[cos, sin, 0, 0], [-sin, cos, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]]
    transform = (anticlockwise @ np.reshape(ON_EARTH, (4, 4))).ravel().tolist()
    _, page = audited(cli, with_a_stray(tmp_path, transform), tmp_path)
    assert set(re.findall(r'"rotate\((.*?)\)"', page)) == {"30.0"}
    assert "lies 4,000 km NE." in page


def test_it_says_which_files_a_level_is(tmp_path, cli):
    sf.write_terrain(sf.heightfield(65, 65), tmp_path / "tileset.json", tile_size=17)
    _, page = audited(cli, tmp_path, tmp_path)
    patterns = [node["files"] for node, _ in levels_of(tmp_path / "stats.json")]
    assert patterns == ["tiles/2/0/0.glb", "tiles/1/?/?.glb", "tiles/0/?/?.glb"]
    assert re.findall(r"Level \d: <code>(.*?)<", page) == patterns


@pytest.mark.slow
def test_with_a_mouse_and_on_a_phone(tmp_path, cli, real_data, chromium):
    stats, _ = audited(cli, real_data / "tilesets/nasa_terrain", tmp_path / "nasa")
    audited(cli, six_causes(tmp_path / "faults"), tmp_path / "faults")
    audited(cli, with_a_stray(tmp_path / "stray"), tmp_path / "stray")
    script, tiles = Path(__file__).with_name("report_in_browser.mjs"), stats["causes"][0]["tiles"]
    devices = run_node(script, "playwright-core", chromium, tmp_path)
    for seen in (devices["desktop"], devices["phone"]):
        assert seen["worst"] == [{"name": at, "ringed": at, "shown": True} for at in tiles[:5]]
        assert seen["tapped"] == seen["entry"].split()[0] == tiles[99]
        assert seen["maps"] == [len(levels_of(tmp_path / "nasa/stats.json"))] * 3
        assert sorted(entry.split()[0] for entry in seen["listed"]) == OUTSIDE
        assert (seen["later"], seen["illegible"]) == (True, [])
        stray = seen["stray"]
        assert (stray["tile"] > 0.2, stray["arrow"] > 0.85, stray["bar"]) == (True, True, "200 m")
        assert stray["barInTiles"] == pytest.approx(1, abs=0.05)
        assert "r33.glb lies 4,000 km E." in stray["text"]


def test_a_compiled_template_is_used_again_unless_it_is_damaged(tmp_path):
    def loaded(folder=tmp_path):
        environment = jinja2.Environment(bytecode_cache=_BytecodeCache(folder))
        return environment.bytecode_cache.get_bucket(environment, "it", None, "source")

    def keep(folder):
        (bucket := loaded(folder)).code = compile("6 * 7", "it", "eval")
        bucket.environment.bytecode_cache.set_bucket(bucket)

    keep(tmp_path)
    assert eval(loaded().code) == 42
    (file,) = tmp_path.iterdir()
    whole = file.read_bytes()
    for damaged in (b"", whole[:30], whole[:-1], whole[:-9] + b"\xaa" + whole[-8:]):
        file.write_bytes(damaged)
        assert loaded().code is None
    keep(file)  # No folder, so nothing can be written.
    assert loaded(file).code is None
