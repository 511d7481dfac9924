"""What our writers make has no finding, and has one again once its errors are made wrong."""

import json

import numpy as np
import pytest

import splatflow as sf
from tests.lod.assets import findings, grid, save
from tests.lod.test_hierarchies import group, model
from tests.splats.levels.scenes import cloud_of, floor

pytestmark = pytest.mark.filterwarnings("ignore::splatflow.SplatflowWarning")


def rules_with_errors_times(factor, path):
    def scaled(node):
        is_tile = "boundingVolume" in node and "geometricError" in node
        return node | {"geometricError": node["geometricError"] * factor} if is_tile else node

    wrong = save(path.parent, {"wrong.json": json.loads(path.read_text(), object_hook=scaled)})
    return {rule for rule, _ in findings(wrong)}


@pytest.mark.parametrize(
    "flags",
    [
        "--size 323x163 --tile-size 65",
        "--size 650x130 --cell-size 1 --min 0 --max 3000",
        "--size 370x190 --min 0 --max 5 --step 0.1 --compact",
        "--size 700x130 --min 0 --max 5 --step 0.1 --compact",
    ],
    ids=["narrow rim", "steep", "simplified", "simplified with a wide rim"],
)
def test_terrain(tmp_path, cli, flags):
    path = tmp_path / "tileset.json"
    assert cli("terrain", path, "--seed", 1, *flags.split()).status == 0
    assert findings(path) == {}
    assert "NearScreenCoverAtCoarsestLodTooBig" in rules_with_errors_times(1 / 50, path)
    assert "TriangleMeanMaxEdgeTooSmall" in rules_with_errors_times(100, path)


def test_a_splat_tileset_whose_floaters_are_far_away(tmp_path):
    block, path = floor(120_000), tmp_path / "tileset.json"
    block["position"][:24] = np.random.default_rng(0).uniform(100, 300, (24, 3))
    sf.write_cloud(cloud_of(block).assign_attrs(up="z"), path)
    assert findings(path) == {}
    assert json.loads(path.read_text())["root"]["geometricError"] < 10
    assert sf.open_cloud(path).sizes["splat"] == 120_000
    assert "NearScreenCoverAtCoarsestLodTooBig" in rules_with_errors_times(1 / 100, path)
    assert "FarScreenCoverOutOfRange" in rules_with_errors_times(100, path)


@pytest.mark.parametrize("name", ["tileset.json", "lod-meta.json"])
def test_a_real_capture(tmp_path, real_data, name):
    cloud = sf.open_cloud(real_data / "splats/angel.compressed.ply")
    sf.write_cloud(cloud, tmp_path / name, **{"levels": 4} if name == "lod-meta.json" else {})
    assert findings(tmp_path / name) == {}


def test_a_cogs_asset_has_no_exemption(tmp_path):
    asset = {"entities": [group([2, 50], model("fine.glb"), model("coarse.glb"))]}
    path = save(tmp_path, {"a.asset": asset, "fine.glb": grid(96), "coarse.glb": grid(48)})
    assert list(findings(path)) == [("NearScreenCoverAtCoarsestLodTooBig", 0)]
