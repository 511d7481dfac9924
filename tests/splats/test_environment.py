"""The environment of a streamed SOG: splats that belong to no level, and are always drawn."""

import json
import shutil

import numpy as np
import pytest

import splatflow as sf
from tests.support.web_formats import random_block, save_ply

SCENE, SKY = 600, 90


@pytest.fixture(scope="module")
def theirs(tmp_path_factory, peer):
    """Two levels within 10 of zero, and a sky at a height of 500."""
    folder, sky = tmp_path_factory.mktemp("environment"), random_block(SKY, seed=1)
    sky["position"][:, 2] += 500
    blocks = {0: random_block(SCENE), 1: random_block(SCENE // 2), -1: sky}
    inputs = [(save_ply(at, folder / f"{level}.ply"), "-l", level) for level, at in blocks.items()]
    peer(*(word for each in inputs for word in each), folder / "scene/lod-meta.json")
    return folder / "scene/lod-meta.json"


def parts_of(manifest):
    """Return the count of the finest level, and the heights of the environment's own file."""
    scene = json.loads(manifest.read_text())
    if not scene.get("environment"):
        return scene["counts"][0], None
    sky = sf.open_cloud(manifest.parent / scene["environment"])
    return scene["counts"][0], sky.position.values[:, 2]


@pytest.mark.parametrize("level", [0, 1])
def test_it_comes_with_every_level(theirs, level):
    cloud = sf.open_cloud(theirs, level=level)
    assert cloud.sizes["splat"] == SCENE // (level + 1) + SKY
    np.testing.assert_array_equal(cloud.is_environment, cloud.position[:, 2] > 400)


def test_a_flag_leaves_it_out_and_other_formats_get_plain_splats(theirs, tmp_path, cli):
    for flags, count in ([], SCENE + SKY), (["--no-environment"], SCENE):
        outcome = cli("convert", theirs, tmp_path / "a.ply", "--overwrite", *flags)
        assert outcome.status == 0
        assert "warning" not in outcome.err
        assert sf.open_cloud(tmp_path / "a.ply").sizes["splat"] == count


def test_it_stays_an_environment_through_an_edit_a_merge_and_a_store(theirs, tmp_path):
    more = sf.open_cloud(save_ply(random_block(50, seed=2), tmp_path / "more.ply"))
    moved = sf.transform(sf.open_cloud(theirs), translate=(0, 0, 100))
    sf.write_cloud(sf.merge_clouds([more, moved]), tmp_path / "a.zarr")
    ours = tmp_path / "out/lod-meta.json"
    assert sf.write_cloud(sf.open_cloud(tmp_path / "a.zarr"), ours, levels=2).count == 740
    count, heights = parts_of(ours)
    assert (count, len(heights)) == (SCENE + 50, SKY)
    assert heights.min() > 590
    assert json.loads(ours.read_text())["tree"]["bound"]["max"][2] < 110


def test_it_stays_an_environment_through_decimation(theirs, tmp_path):
    sf.write_cloud(sf.decimate(sf.open_cloud(theirs), count=400), tmp_path / "lod-meta.json")
    count, heights = parts_of(tmp_path / "lod-meta.json")
    assert count + len(heights) == 400
    assert heights.min() > 490
    assert sf.open_cloud(tmp_path, no_environment=True).position[:, 2].max() < 10


def test_a_crop_may_remove_it_but_not_all_else(theirs, tmp_path):
    cloud, ours = sf.open_cloud(theirs), tmp_path / "lod-meta.json"
    sf.write_cloud(cloud, ours)
    sf.write_cloud(sf.keep_where(cloud, "z < 100"), ours, overwrite=True)
    assert parts_of(ours) == (SCENE, None)
    assert not (tmp_path / "environment").exists()
    with pytest.raises(sf.SplatflowError, match="All 90 splats belong to the environment"):
        sf.write_cloud(sf.keep_where(cloud, "z > 100"), ours, overwrite=True)
    assert parts_of(ours) == (SCENE, None)


def test_it_has_no_say_in_the_framing_of_a_picture(theirs):
    cloud = sf.open_cloud(theirs, level=1)
    scene = sf.open_cloud(theirs, level=1, no_environment=True)
    with_sky, without = (sf.render(each, size=64, up="z").alpha for each in (cloud, scene))
    np.testing.assert_array_equal(with_sky, without)
    assert sf.render(sf.keep_where(cloud, cloud.is_environment), size=64, up="z").alpha.any()


def test_a_missing_one_is_refused_with_the_way_out(theirs, tmp_path):
    shutil.copytree(theirs.parent, tmp_path / "scene", ignore=shutil.ignore_patterns("env"))
    with pytest.raises(sf.SplatflowError, match=r"does not exist.*--no-environment"):
        sf.open_cloud(tmp_path / "scene")
    assert sf.open_cloud(tmp_path / "scene", no_environment=True).sizes["splat"] == SCENE


@pytest.mark.slow
def test_the_engine_draws_ours(tmp_path, engine):
    sky = random_block(300)
    sky["position"][:, 2] += 30
    sky["log_scale"][:] = -0.5
    blocks = random_block(SCENE), sky
    parts = [sf.open_cloud(save_ply(at, tmp_path / f"{n}.ply")) for n, at in enumerate(blocks)]
    cloud = sf.merge_clouds(parts).assign(is_environment=("splat", np.arange(900) >= SCENE))
    sf.write_cloud(cloud, tmp_path / "out/lod-meta.json")
    assert engine.covered(engine.draw(tmp_path / "out/lod-meta.json", (1, 1, 15), (1, 1, 30))) > 0.2
