"""Blocks cut from one site, whose numbered splats tell what trimming doubles and loses."""

import itertools

import numpy as np
import pytest

import splatflow as sf
from tests.splats.edits.scenes import cloud_at
from tests.support.outputs import contents

COUNT = 150_000


@pytest.fixture(scope="module")
def places():
    """A square of 900 m with a lake, and a town that is ten times as dense as the fields."""
    random = np.random.default_rng(0)
    points = random.uniform((0, 0, 0), (900, 900, 9), (COUNT, 3))
    points[::3] = random.uniform((200, 200, 0), (420, 420, 60), (COUNT // 3, 3))
    return points[np.hypot(points[:, 0] - 600, points[:, 1] - 600) > 70]


def squares(points, overlap):
    for corner in itertools.product(range(3), repeat=2):
        offsets = np.abs(points[:, :2] - 300 * np.array(corner) - 150)
        yield (offsets <= 150 * (1 + overlap)).all(axis=1)


def blocks_of(points, masks):
    whole = cloud_at(points).assign(number=("splat", np.arange(len(points))))
    return [whole.isel(splat=mask) for mask in masks]


def copies(blocks, count):
    merged = sf.merge_clouds(blocks, trim_overlap=True).compute()
    numbers = merged.number.values[merged.keep.values]
    return np.bincount(numbers[numbers >= 0], minlength=count)


@pytest.mark.parametrize("degrees", [(0, 0, 0), (0, 0, 30), (90, 0, 0)])
def test_nine_overlapping_blocks_become_the_site(degrees, places):
    blocks = [sf.transform(b, rotate=degrees) for b in blocks_of(places, squares(places, 0.15))]
    found = copies(blocks, len(places))
    assert (found == 0).mean() < 0.0005
    assert (found > 1).mean() < 0.002


def test_blocks_that_only_meet_lose_nothing(places):
    assert copies(blocks_of(places, squares(places, 0)), len(places)).min() == 1


def test_ground_in_the_bend_or_the_hole_of_another_block_is_kept(places):
    x, y, _ = places.T
    bent = ((x < 340) | (y < 340)) & (np.hypot(x - 150, y - 700) > 60)
    masks = [bent, (x > 280) & (y > 280), np.hypot(x - 150, y - 700) < 110]
    found = copies(blocks_of(places, masks), len(places))
    assert (found == 0).mean() < 0.0005
    assert (found > 1).mean() < 0.005


def test_floaters_claim_no_ground_and_go_where_a_neighbour_has_it(places):
    blocks, random = blocks_of(places, squares(places, 0.15)), np.random.default_rng(1)
    floaters = cloud_at(random.uniform((-2000, -2000, 0), (3000, 3000, 300), (300, 3)))
    floaters.position[:100] = random.uniform((400, 0, 0), (900, 450, 300), (100, 3))
    blocks[0] = sf.merge_clouds([floaters.assign(number=("splat", np.full(300, -1))), blocks[0]])
    assert (copies(blocks, len(places)) != 1).mean() < 0.003
    assert sf.merge_clouds(blocks, trim_overlap=True).keep[:100].sum() < 10


def test_the_seam_runs_down_the_middle_of_an_overlap(places):
    x = places[:, 0]
    west, east = blocks_of(places, [x < 600, x > 400])
    merged = sf.merge_clouds([west, east], trim_overlap=True).compute()
    kept, x, split = merged.keep.values, merged.position.values[:, 0], west.sizes["splat"]
    assert np.quantile(x[:split][kept[:split]], 0.999) == pytest.approx(500, abs=20)
    assert np.quantile(x[split:][kept[split:]], 0.001) == pytest.approx(500, abs=20)


def test_commands_and_pipelines_agree_on_any_resources(places, cli, scheduler, tmp_path):
    for number, block in enumerate(blocks_of(places, squares(places, 0.15))):
        sf.write_cloud(
            block.drop_vars("number"), tmp_path / f"{number}{'.ply' if number else '.spz'}"
        )
    inputs = [tmp_path / "0.spz", tmp_path / "?.ply"]
    outcome = cli("convert", *inputs, tmp_path / "a/out.ply", "--trim-overlap", "--workers", 1)
    assert "by overlap" in outcome.err
    assert sf.open_cloud(tmp_path / "a/out.ply").sizes["splat"] == pytest.approx(len(places), 0.002)
    (tmp_path / "job.toml").write_text(
        '[open_cloud.a]\npaths = ["0.spz", "?.ply"]\ntrim_overlap = true\n'
        '[write_cloud.b]\ncloud = "a"\ndestination = "b/out.ply"'
    )
    assert "Mapping" in cli("run", tmp_path / "job.toml", "--dry-run").out
    assert cli("run", tmp_path / "job.toml", "--scheduler", scheduler).status == 0
    assert contents(tmp_path / "a") == contents(tmp_path / "b")
