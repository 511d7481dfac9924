"""Blocks cut from one site, whose numbered splats tell what trimming doubles and loses."""

import itertools

import numpy as np
import pytest

import splatflow as sf
from tests.splats.edits.scenes import ball, cloud_at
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
    assert outcome.err.count("Trimming keeps") == 9
    assert sf.open_cloud(tmp_path / "a/out.ply").sizes["splat"] == pytest.approx(len(places), 0.002)
    (tmp_path / "job.toml").write_text(
        '[open_cloud.a]\npaths = ["0.spz", "?.ply"]\ntrim_overlap = true\n'
        '[write_cloud.b]\ncloud = "a"\ndestination = "b/out.ply"'
    )
    assert "Mapping" in cli("run", tmp_path / "job.toml", "--dry-run").out
    assert cli("run", tmp_path / "job.toml", "--scheduler", scheduler).status == 0
    assert contents(tmp_path / "a") == contents(tmp_path / "b")


def kept_of(*parts, degrees=(0, 0, 0)):
    """Return the mask of each of some arrays of positions, once trimmed."""
    blocks = [sf.transform(cloud_at(part), rotate=degrees) for part in parts]
    kept = sf.merge_clouds(blocks, trim_overlap=True).keep.values
    return np.split(kept, np.cumsum([len(part) for part in parts])[:-1])


def scattered(low, high, count, seed=0):
    return np.random.default_rng([count, seed]).uniform(low, high, (count, 3))


@pytest.mark.parametrize(("half", "count"), [(30, 21_600), (30, 8000), (8, 30_000)])
def test_a_denser_close_up_wins_its_ground_and_no_more(half, count):
    survey = scattered((-100, -100, 0), (100, 100, 1), 60_000)
    close = scattered((-half, -half, 0), (half, half, 1), count)
    of_survey, of_close = kept_of(survey, close, degrees=(25, 40, 0))
    aside = np.abs(survey[:, :2]).max(axis=1) - half
    assert of_close.mean() > 0.99
    assert of_survey[aside < -5].mean() < 0.08
    assert of_survey[aside > 0.8].all()  # The survey's splats lie that far apart.


def room(storey, ceiling):
    points = scattered((0, 0, 0), (20, 12, 2.8), 18_000 + ceiling, storey)
    points[:10_000, 2], points[18_000:, 2] = 0, 2.8
    points[10_000:14_000, 1], points[14_000:18_000, 0] = 0, 20
    points[:, 2] += 3 * storey
    return points


@pytest.mark.parametrize("ceiling", [200, 9000])
@pytest.mark.parametrize("degrees", [(0, 0, 0), (70, 20, 0)])
def test_storeys_all_stay(ceiling, degrees):
    kept = kept_of(*(room(storey, ceiling) for storey in range(3)), degrees=degrees)
    assert np.concatenate(kept).all()


def test_blocks_are_trimmed_within_each_storey():
    corners = itertools.product((0, 40), (0, 3))
    parts = [scattered((x, 0, z), (x + 60, 50, z + 0.1), 12_000, x + z) for x, z in corners]
    assert [kept.mean() for kept in kept_of(*parts)] == pytest.approx([5 / 6] * 4, abs=0.02)


def test_blocks_that_overlap_up_a_tower_become_the_tower():
    points = scattered((0, 0, 0), (30, 30, 200), 60_000)
    points[:, 0] = 30 * (points[:, 0] > 15)
    masks = [abs(points[:, 2] - middle) < 45 for middle in (30, 100, 170)]
    assert (copies(blocks_of(points, masks), len(points)) != 1).mean() < 0.001


@pytest.mark.parametrize("radius", [1500, 3e6])
@pytest.mark.parametrize("seeds", [(0, 0, 0), (0, 1, 2), (None, 0, None)])
def test_one_sky_stays(radius, seeds):
    skies = [np.empty((0, 3)) if seed is None else radius * ball(1500, seed) for seed in seeds]
    grounds = [scattered((x, 0, 0), (x + 120, 120, 6), 12_000, x) for x in (0, 100, 200)]
    kept = kept_of(*map(np.vstack, zip(skies, grounds, strict=True)))
    assert sum(own[:-12_000].sum() for own in kept) == pytest.approx(1500, rel=0.05)
    assert sum(own[-12_000:].sum() for own in kept) == pytest.approx(32_000, rel=0.01)


def test_a_hazy_fringe_over_a_neighbour_goes():
    west = [scattered((60, 0, -3), (85, 100, 6), 1000), scattered(0, (60, 100, 1), 20_000)]
    east = np.vstack(west) * (-1, 1, 1) + (100, 0, 0)
    for kept in kept_of(np.vstack(west), east):
        assert kept[:1000].mean() < 0.02
        assert kept[1000:].mean() == pytest.approx(5 / 6, abs=0.02)


def test_the_result_is_the_same_when_the_table_of_cells_must_coarsen(places, monkeypatch):
    monkeypatch.setattr("splatflow.splats.edits.overlap.trimming._MOST_CELLS", 30_000)
    blocks = blocks_of(places, squares(places, 0.25))
    found = copies(blocks, len(places))
    assert (found != 1).mean() < 0.002
    np.testing.assert_array_equal(copies([b.chunk(splat=5000) for b in blocks], len(places)), found)


def test_positions_that_are_lost_or_huge_stay_and_spoil_nothing():
    ground = scattered(0, (50, 50, 1), 3000)
    odd = [[np.nan] * 3, [3e38] * 3, [-np.inf, 0, 0]]
    first, second = kept_of(np.vstack([odd, ground]), ground)
    assert first[:3].all()
    assert (first[3:] != second).all()
