"""Floater removal: what it drops, what it spares, and that partitions leave no trace."""

import gc

import numpy as np
import pytest

import splatflow as sf
from splatflow.splats.edits import floaters, isolation
from splatflow.splats.edits.neighbours import NEIGHBOURS, BoxTree, Neighbours
from tests.splats.edits.scenes import ball, cloud_at, with_floaters


def dropped(cloud, **options):
    return ~sf.drop_floaters(cloud, **options).keep.values


@pytest.mark.parametrize("name", ["plant.splat", "angel.compressed.ply"])
def test_real_captures_lose_their_floaters_and_little_else(name, real_data):
    capture = sf.open_cloud(real_data / "splats" / name).compute()
    gone, count = dropped(with_floaters(capture)), capture.sizes["splat"]
    assert gone[count:].mean() >= 0.97
    assert gone[:count].mean() < 0.005


@pytest.mark.parametrize("part", ["sheet", "wire", "large splats"])
def test_sparse_but_real_parts_stay(part):
    random, along = np.random.default_rng(1), np.linspace(-10, 10, 100)
    sparse = {
        "sheet": random.uniform(-10, 10, (600, 3)) * [1, 1, 0.003] - [0, 0, 3],
        "wire": np.column_stack([along, along * 0 + 3, along**2 / 50]),
        "large splats": random.uniform(4, 12, (600, 3)),
    }[part]
    haze = random.uniform(-40, 40, (300, 3))
    sizes = np.full(20_300 + len(sparse), 0.01)
    sizes[20_300:] = 0.6 if part == "large splats" else 0.01
    gone = dropped(cloud_at(np.concatenate([ball(20_000), haze, sparse]), sizes))
    assert not gone[:20_000].any()
    assert gone[20_000:20_300].mean() > 0.95
    assert gone[20_300:].mean() < 0.05


def test_a_large_floater_among_small_splats_goes():
    gone = dropped(cloud_at([*ball(5000), (0, 0, 4)], [*[0.01] * 5000, 3]))
    assert np.flatnonzero(gone).tolist() == [5000]


def test_the_search_is_exact():
    random = np.random.default_rng(0)
    points = (random.normal(size=(1500, 4)) ** 3).astype(np.float32)
    nearest = Neighbours.within(BoxTree(points[:700]), np.arange(700))
    nearest.search(BoxTree(points[700:]))
    squares = ((points[:700, None, :3].astype(float) - points[:, :3]) ** 2).sum(axis=2)
    order = np.argsort(squares, axis=1)[:, : NEIGHBOURS + 1]
    np.testing.assert_array_equal(nearest.found, points[order])
    np.testing.assert_allclose(nearest.squares, np.take_along_axis(squares, order, axis=1))


@pytest.fixture(scope="module")
def three_windows():
    return with_floaters(cloud_at(ball(140_000)))


def test_windows_leave_no_seams(three_windows, monkeypatch):
    # A limit near the usual gap puts many splats on the edge, where a missed neighbour shows.
    monkeypatch.setattr(isolation, "widest_gap", lambda *_: 0.018)
    monkeypatch.setattr(
        isolation, "_lies_on_a_sheet", lambda batch: np.zeros(len(batch.queries), bool)
    )
    monkeypatch.setattr(floaters, "_ROWS_PER_BITMAP", 50_001)
    cloud = three_windows.assign(log_scale=three_windows.log_scale - 5)
    position = cloud.position.values
    order = np.lexsort((position[:, 2], *(position[:, :2] // 0.05).T))
    whole = BoxTree(np.pad(position[order], [(0, 0), (0, 1)]))
    gaps = Neighbours.within(whole, np.argsort(order)).squares[:, isolation.GAP_RANK] ** 0.5
    assert 0.05 < (gaps > 0.018).mean() < 0.5
    np.testing.assert_array_equal(dropped(cloud.chunk(splat=33_333)), gaps > 0.018)


def test_the_same_for_any_blocks_order_and_resources(three_windows, scheduler, tmp_path):
    expected = dropped(three_windows)
    assert 1300 < expected.sum() <= 1400
    for resources in (
        sf.Resources(memory="90MB", workers=1),
        sf.Resources(scheduler=scheduler, scratch=tmp_path),
    ):
        found = dropped(three_windows.chunk(splat=25_013), resources=resources)
        np.testing.assert_array_equal(found, expected)
    backwards = dropped(three_windows.isel(splat=slice(None, None, -1)))
    np.testing.assert_array_equal(backwards[::-1], expected)


def test_units_do_not_matter_and_strength_does():
    cloud = with_floaters(cloud_at(ball(20_000)))
    usual = dropped(cloud)
    np.testing.assert_array_equal(dropped(sf.transform(cloud, scale=1024)), usual)
    assert dropped(cloud, strength=0.5).sum() < usual.sum() < dropped(cloud, strength=3).sum()


def test_dropped_splats_are_no_neighbours():
    cloud = cloud_at([*ball(5000), *ball(100) / 100 + 5])
    assert not dropped(cloud).any()
    thinned = sf.keep_where(cloud, np.arange(5100) <= 5000)
    assert dropped(thinned).tolist() == [False] * 5000 + [True] * 100


@pytest.mark.parametrize(
    ("position", "rows"),
    [
        (ball(1), []),
        (ball(NEIGHBOURS), []),
        (np.random.default_rng(0).uniform(size=(20_000, 3)), []),
        (np.full((100, 3), np.nan), []),
        ([*np.ones((70_000, 3)), (9, 9, 9)], [70_000]),
        ([(np.nan, 0, 0), (3e38, -3e38, 3e38), (0, np.inf, 0), *ball(2000)], [1]),
    ],
    ids=["one", "few", "a volume", "all lost", "identical", "lost and vast"],
)
def test_odd_clouds(position, rows):
    assert np.flatnonzero(dropped(cloud_at(position))).tolist() == rows


def test_scratch_lives_as_long_as_the_result(tmp_path):
    resources = sf.Resources(scratch=tmp_path)
    clean = sf.drop_floaters(cloud_at([*ball(2000), (9, 9, 9)]), resources=resources)
    clean = sf.transform(clean, scale=2)
    gc.collect()
    assert clean.keep.sum() == 2000
    del clean
    gc.collect()
    assert not list(tmp_path.iterdir())
