"""The audit of Spark's `.rad`."""

import json

import numpy as np
import pytest

import splatflow as sf
from tests.lod.test_remote import serving
from tests.splats.levels.scenes import cloud_of, floor
from tests.support.rad import drawn_from, foreign_rad, read_rad
from tests.support.web_formats import random_block

pytestmark = pytest.mark.filterwarnings("ignore:By default Spark rounds")


def test_a_file_is_audited_as_it_is_written(cli, tmp_path):
    sf.write_cloud(cloud_of(floor(300)), tmp_path / "a.ply")
    said = cli("convert", tmp_path / "a.ply", tmp_path / "out/a.rad", "--stats")
    assert "a.rad: No findings." in said.err
    stats = json.loads((tmp_path / "out/stats.json").read_text())
    header, _ = read_rad(tmp_path / "out/a.rad")
    assert (stats["format"], stats["children"][0]["splatCount"]) == ("Spark .rad", header["count"])
    whole = stats["views"][0]
    assert (whole["requests"], whole["splats"]) == (2, 300)
    assert whole["bytes"] == (tmp_path / "out/a.rad").stat().st_size


@pytest.mark.parametrize(
    ("children", "cause"),
    [
        (None, "cannot be streamed by Spark: it has no tree"),
        (([4, 0, 0, 0], [1, 0, 0, 0]), "names children outside the tree's 4 nodes"),
        (([2, 0, 0, 0], [1, 0, 0, 0]), "has 3 nodes under the root, but the tree names 2"),
    ],
)
def test_a_broken_tree_is_a_fault(children, cause, tmp_path):
    (tmp_path / "a.rad").write_bytes(foreign_rad(random_block(4, 3), children=children))
    (finding,) = sf.check_lod(sf.lod_stats(tmp_path / "a.rad"))
    assert finding.fault
    assert cause in finding.worst[0].detail


@pytest.mark.slow
def test_the_chunks_of_a_large_file_and_what_views_fetch(tmp_path):
    block = floor(300_000)
    block["position"] *= (10, 0.1, 0)
    sf.write_cloud(cloud_of(block), path := tmp_path / "a.rad", split=True)
    header, nodes = read_rad(path)
    stats = sf.lod_stats(path).compute()
    assert stats.tile_byte_count.values.tolist() == [each["bytes"] for each in header["chunks"]]
    assert stats.splat_count.sum() == header["count"]
    # From here all of the strip is ahead, where Spark's foveation leaves sizes as they are.
    eye, rules = (-70, 0, 1), sf.LodRules(cameras=[(-70, 0, 1, 0, 0, 0)])
    rows, chunks = drawn_from(nodes, eye, 10**7, least=2 * np.tan(np.pi / 8) / 1000)
    (view,) = sf.view_costs(stats, rules)
    assert set(np.flatnonzero(view.loaded)) == chunks != set(range(len(header["chunks"])))
    assert view.cost.splats == pytest.approx(len(rows), rel=0.1)

    (tmp_path / "a-chunks/2.radc").unlink()
    with serving(tmp_path) as server:
        (finding,) = sf.check_lod(sf.lod_stats(f"{server.url}/a.rad"))
    assert (finding.id, finding.tiles) == ("MissingContent", ("a-chunks/2.radc",))
