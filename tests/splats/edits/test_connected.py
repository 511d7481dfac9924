"""`keep_connected`: what it drops, what it spares, and that blocks and resources leave no trace."""

import numpy as np
import pytest
from scipy.sparse.csgraph import connected_components
from scipy.spatial.distance import cdist
from scipy.spatial.transform import Rotation

import splatflow as sf
from splatflow.core.errors import ResumableError
from splatflow.splats.edits.connected import keeping
from splatflow.splats.edits.connected.contact import Balls
from splatflow.splats.edits.connected.thinning import CellTable, Lattice
from tests.splats.edits.scenes import ball, cloud_at

FLOOR = 40_000


def part(position, size=0.02, opacity=0.9):
    count = len(position)
    return np.asarray(position), np.broadcast_to(size, count), np.full(count, opacity)


def sheet(count, side, height=0.0, seed=0):
    return np.random.default_rng(seed).uniform(-0.5, 0.5, (count, 3)) * [side, side, 0] + [
        0,
        0,
        height,
    ]


def clump(centre=(0, 0, 1), count=1000, radius=0.15, **look):
    return part(ball(count) * radius + centre, **look)


def line(start, stop, count, **look):
    return part(np.linspace(start, stop, count), **look)


def scene(*parts):
    """Return a floor of 8 by 8, followed by these parts."""
    parts = part(sheet(FLOOR, 8)), *parts
    position, size, opacity = (np.concatenate(each) for each in zip(*parts, strict=True))
    cloud = cloud_at(position, size)
    cloud.opacity_logit.values[:] = np.log(opacity / (1 - opacity))
    return cloud


def kept(cloud, **options):
    return sf.keep_connected(cloud, **options).keep.values


def shares(*parts, **options):
    """Return the share that stays of each part, once it is clear that the floor does."""
    keep = kept(scene(*parts), **options)
    assert keep[:FLOOR].all()
    ends = np.cumsum([len(position) for position, _, _ in parts])
    return [each.mean() for each in np.split(keep[FLOOR:], ends[:-1])]


def test_a_clump_goes_and_a_lamp_on_a_pole_stays():
    pole = line((2, 0, 0), (2, 0, 0.85), 20)
    assert shares(clump(), clump((2, 0, 1)), pole) == [0, 1, 1]


def test_large_faint_splats_are_no_bridge_and_solid_ones_are():
    column = (0, 0, 0), (0, 0, 0.85), 30
    assert shares(clump(), line(*column, size=0.3, opacity=0.05))[0] == 0
    assert shares(clump(), line(*column, size=0.3, opacity=0.9))[0] == 1


def test_a_clump_is_not_held_by_its_own_few_large_splats():
    assert shares(clump(size=np.where(np.arange(1000) % 100, 0.02, 0.6))) == [0]


def test_a_clump_of_haze_goes():
    assert shares(clump((0, 0, 2), size=0.1, opacity=0.05)) == [0]


def test_a_coarse_ceiling_bears_what_touches_it_by_its_shape():
    grid = np.argwhere(np.ones((9, 9, 1))) + np.array([-4.0, -4, 3])
    cloud = scene(part(grid), clump((0.5, 0, 2.8)), clump((2, 2, 2.3)))
    cloud.log_scale.values[FLOOR : FLOOR + 81] = np.log([0.5, 0.5, 0.01])
    cloud.rotation.values[FLOOR : FLOOR + 81] = 1, 0, 0, 0
    for turned in (cloud, sf.transform(cloud, rotate=(50, 20, 70))):
        assert np.flatnonzero(~kept(turned)).tolist() == list(range(FLOOR + 1081, FLOOR + 2081))


def test_leaves_stay_near_the_scene_and_strays_go():
    assert shares(clump((0, 0, 0.3), 10, 0.02), clump((2, 0, 2), 10, 0.02)) == [1, 0]


def test_large_parts_stay_unless_the_limit_is_raised():
    parts = clump((0, 0, 2), 4000, 0.3), part(sheet(900, 3, 4), 0.05), clump((3, 0, 1))
    assert shares(*parts) == [1, 1, 0]
    assert shares(*parts, largest_clump=999) == [1, 0, 1]
    assert shares(*parts, largest_clump=10**9) == [0, 0, 0]


def test_the_background_stays_unless_asked():
    parts = part(ball(1000) * 1e4, 500), clump((40, 0, 0)), clump()
    assert shares(*parts) == [1, 1, 0]
    assert shares(*parts, drop_background=True) == [0, 0, 0]


def test_the_environment_stays_and_neither_it_nor_dropped_splats_are_a_bridge():
    cloud, row = scene(clump(), line((0, 0, 0), (0, 0, 0.85), 20)), np.arange(FLOOR + 1020)
    is_floor, is_pole = row < FLOOR, row >= FLOOR + 1000
    np.testing.assert_array_equal(kept(sf.keep_where(cloud, ~is_pole)), is_floor)
    cloud = cloud.assign(is_environment=("splat", is_pole))
    np.testing.assert_array_equal(kept(cloud), is_floor | is_pole)
    np.testing.assert_array_equal(kept(cloud, drop_background=True), is_floor)


@pytest.mark.parametrize("scale", [1e-6, 3e5])
def test_scale_and_rotation_do_not_matter(scale):
    cloud = sf.transform(scene(clump()), scale=scale, rotate=(33, 71, 190))
    np.testing.assert_array_equal(kept(cloud), np.arange(FLOOR + 1000) < FLOOR)


@pytest.fixture
def overflowing(monkeypatch):
    """A cloud that overfills its table, with many splats on the edge of going."""
    monkeypatch.setattr(keeping, "_MOST_CELLS", 3000)
    strays = np.random.default_rng(1).uniform(-4, 4, (700, 3))
    return scene(clump(), part(strays, np.geomspace(0.01, 0.3, 700)))


def test_the_same_for_any_blocks_order_and_resources(overflowing):
    expected, chunked = kept(overflowing), overflowing.chunk(splat=5013)
    assert expected[:FLOOR].all()
    assert 0.1 < expected[-700:].mean() < 0.9
    for resources in (sf.Resources(memory="40MB", workers=1), sf.Resources(workers=3)):
        np.testing.assert_array_equal(kept(chunked, resources=resources), expected)
    backwards = kept(overflowing.isel(splat=slice(None, None, -1)))
    np.testing.assert_array_equal(backwards[::-1], expected)


def test_the_same_on_a_cluster(overflowing, scheduler, tmp_path):
    resources = sf.Resources(scheduler=scheduler, scratch=tmp_path)
    found = kept(overflowing.chunk(splat=5013), resources=resources)
    np.testing.assert_array_equal(found, kept(overflowing))


def test_cells_wider_than_the_gap_still_see_it(monkeypatch):
    monkeypatch.setattr(keeping, "_MOST_CELLS", 700)  # Cells of at least 0.3.
    assert shares(clump((0, 0, 0.75))) == [0]


def test_a_table_that_overflows_equals_one_that_began_coarse():
    random = np.random.default_rng(0)
    cloud = cloud_at(random.normal(size=(5000, 3)), np.exp(random.uniform(-5, 1, 5000)))
    block, tables = {name: cloud[name].values for name in keeping.COLUMNS}, []
    for _ in range(2):
        finest = tables[0].lattice.finest if tables else 0
        tables.append(CellTable(Lattice((0, 0, 0), 0.01, finest), 600))
        tables[-1].add(block, np.ones(5000, bool))
    assert tables[0].lattice.finest == tables[1].lattice.finest > 3
    grown, direct = (table.thinned for table in tables)
    assert grown.counts.sum() == 5000
    for one, other in zip(grown, direct, strict=True):
        np.testing.assert_array_equal(one[grown.keys.argsort()], other[direct.keys.argsort()])


def test_the_searches_match_brute_force():
    random = np.random.default_rng(0)
    position, radius = random.uniform(size=(600, 3)), random.uniform(0.02, 0.15, 600)
    balls, forest = Balls(position, np.arange(600), radius), np.arange(600)
    balls.join(forest)
    count, labels = connected_components(
        cdist(position, position) <= np.minimum.outer(radius, radius)
    )
    assert 20 < count < 500
    np.testing.assert_array_equal(np.unique(forest, return_inverse=True)[1], labels)

    places = random.uniform(size=(20, 3))
    distances = cdist(places, position)
    nearest = np.where(distances.min(axis=1) < 0.07, distances.argmin(axis=1), -1)
    np.testing.assert_array_equal(balls.nearest(places, 0.07), nearest)

    turns, semiaxes = Rotation.random(20, 1), random.uniform(0, 0.5, (20, 3)) ** 2
    own = np.einsum("qji,qpj->qpi", turns.as_matrix(), position - places[:, None])
    inside = ((own / (semiaxes[:, None] + radius[:, None])) ** 2).sum(axis=2) <= 1
    touched = balls.touched(places, semiaxes, np.roll(turns.as_quat(), 1, axis=1))
    np.testing.assert_array_equal(touched, np.flatnonzero(inside.any(axis=0)))


@pytest.mark.parametrize(
    ("position", "size"),
    [
        (ball(1), 0.01),
        (np.ones((100, 3)), 0.01),
        (ball(5000), 1e-30),
        (np.random.default_rng(0).uniform(size=(20_000, 3)), 1e-4),
        ([(np.nan, 0, 0), (3e38, -3e38, 3e38), (0, np.inf, 0), *ball(2000)], 0.03),
        (ball(2000), [np.nan, np.inf, 1e30, *[0.03] * 1997]),
    ],
    ids=["one", "identical", "points", "a volume", "lost and vast", "odd sizes"],
)
def test_odd_clouds_stay_whole(position, size):
    assert kept(cloud_at(position, size)).all()


def test_a_run_that_lost_its_cluster_does_not_read_the_cloud_again(tmp_path, monkeypatch):
    sf.write_cloud(scene(clump()), tmp_path / "scan.ply")
    cloud, resources = sf.open_cloud(tmp_path / "scan.ply"), sf.Resources(scratch=tmp_path)

    def lost(*_):
        raise ResumableError("The cluster is gone.")

    with monkeypatch.context() as patch:
        patch.setattr(keeping, "_connect", lost)
        with pytest.raises(ResumableError):
            kept(cloud, resources=resources)
    monkeypatch.setattr(keeping, "_thin", lost)
    assert kept(cloud, resources=resources).sum() == FLOOR


def test_the_command_and_its_gate(cli, tmp_path):
    scan, out = tmp_path / "scan.ply", tmp_path / "out.ply"
    sf.write_cloud(scene(clump(), clump((40, 0, 0), 500)), scan)
    convert = "convert", scan, out
    assert "keeps 40,500 of 41,500" in cli(*convert, "--keep-connected", "--min-kept", 0.99).err
    assert "at least 1" in cli(*convert, "--keep-connected", "--largest-clump", 0).err
    assert "--keep-connected" in cli(*convert, "--drop-background").err
    assert not out.exists()
    assert "1,500 by clumps" in cli(*convert, "--keep-connected", "--drop-background").err
    assert sf.open_cloud(out).sizes["splat"] == FLOOR
