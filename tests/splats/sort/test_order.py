import os
import subprocess
import sys
from bisect import bisect_right

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import splatflow as sf
from splatflow.splats.sort.exchange import Buckets, SpillRun, spill
from splatflow.splats.sort.morton import FIRST_OUTLIER, NOT_FINITE, morton_keys
from splatflow.splats.sort.radix import stable_argsort
from splatflow.splats.sort.records import Lossless, RecordField
from tests.splats.reference import (
    numbered,
    position_errors,
    random_cloud,
    save_ply,
    source_rows,
    tables,
)


def mean_error(cloud, order):
    return position_errors(cloud, sf.pack(cloud, order=order)).mean()


@pytest.mark.parametrize("seed", range(25))
def test_ordering_cuts_the_error_of_uniform_splats(seed):
    cloud = numbered(random_cloud(8000, seed=seed))
    unsorted = mean_error(cloud, "keep")
    assert mean_error(cloud, "morton") <= 0.55 * unsorted
    assert mean_error(cloud, "tight") <= 0.35 * unsorted


def test_a_lattice_comes_out_in_z_order_with_x_highest():
    cells = np.random.default_rng(0).permutation(np.indices((16, 16, 16)).reshape(3, -1).T)
    cloud = numbered(random_cloud(len(cells)))
    cloud.position.values[:] = cells
    keys = [
        int("".join(map("".join, zip(*(f"{c:04b}" for c in cell), strict=True))), 2)
        for cell in cells
    ]
    np.testing.assert_array_equal(source_rows(sf.pack(cloud, order="morton")), np.argsort(keys))


def test_tight_cuts_along_the_axis_with_the_coarsest_step():
    cloud = numbered(random_cloud(512))
    cloud.position.values[:] *= (1, 0.7, 0.1)  # y is shorter than x, but has one bit less.
    y = cloud.position.values[source_rows(sf.pack(cloud)), 1]
    assert y[:256].max() <= y[256:].min() + 1e-3


def median_splits(position, rows):
    if len(rows) <= 256:
        return rows
    axis = np.argmax(np.ptp(position[rows], axis=0) * (1, 2, 1))
    halves = np.split(rows[np.argsort(position[rows, axis])], [-(-len(rows) // 256) // 2 * 256])
    return np.concatenate([median_splits(position, half) for half in halves])


def test_tight_beats_median_splits_on_an_object_above_a_floor():
    cloud = numbered(random_cloud(6000))
    position = cloud.position.values
    position[:1500, 1] = 0
    position[1500:] = position[1500:] * 0.1 + (0, 3, 0)
    by_medians = numbered(cloud.isel(splat=median_splits(position, np.arange(6000))))
    assert mean_error(cloud, "tight") < 0.85 * mean_error(by_medians, "keep")


def test_tight_regroups_only_within_windows():
    cloud = numbered(random_cloud(140_000))
    morton, tight = (source_rows(sf.pack(cloud, order=order)) for order in ("morton", "tight"))
    for start in range(0, 140_000, 65_536):
        window = slice(start, start + 65_536)
        np.testing.assert_array_equal(np.sort(tight[window]), np.sort(morton[window]))
    assert (morton != tight).mean() > 0.9


@pytest.mark.parametrize("levels", [2, 3, 40, 1000])
@pytest.mark.parametrize("count", [257, 513, 5000, 65_536])
def test_tight_cuts_exactly_among_equal_coordinates(count, levels):
    cloud = numbered(random_cloud(count))
    x = np.random.default_rng(count).integers(levels, size=count)
    cloud.position.values[:] = x[:, None] * (1, 0, 0)
    rows = source_rows(sf.pack(cloud))
    # On a line every cut is along it, so each chunk holds what it would after a full sort.
    for start in range(0, count, 256):
        chunk = slice(start, start + 256)
        np.testing.assert_array_equal(np.sort(x[rows[chunk]]), np.sort(x)[chunk])
    np.testing.assert_array_equal(np.sort(rows), np.arange(count))


def test_keys_interleave_all_21_bits_of_each_axis():
    cells = np.random.default_rng(0).integers(2**21, size=(1000, 3))
    grid = np.array([0, 0, 0, *[2.0**21] * 4])
    keys = morton_keys(cells.astype(np.float32), np.arange(1000, dtype=np.uint32), grid)
    assert keys.tolist() == [
        int("".join(map("".join, zip(*(f"{c:021b}" for c in cell), strict=True))), 2)
        for cell in cells
    ]


def test_cells_are_cubes_so_a_flat_scene_is_cut_along_the_ground():
    cloud = numbered(random_cloud(65_536))
    cloud.position.values[:] *= (1, 1, 0.001)
    chunks = sf.pack(cloud, order="morton").chunks
    # 256 chunks tile a 20 m square with 1.25 m cells, and a chunk seldom spans over two.
    assert np.median(chunks[:, 3:5] - chunks[:, 0:2]) < 2.6


@pytest.mark.parametrize("order", ["morton", "tight"])
@pytest.mark.parametrize("distance", [1e3, 1e9, 3e38])
def test_far_floaters_sort_last_and_spoil_one_chunk(order, distance):
    cloud = numbered(random_cloud(20_020))
    clean = mean_error(cloud, order)
    floaters = np.arange(0, 20_020, 1001)
    directions = np.random.default_rng(0).uniform(-1, 1, (20, 3))
    cloud.position.values[floaters] = (
        distance * directions / np.linalg.norm(directions, axis=1)[:, None]
    )
    packed = sf.pack(cloud, order=order)
    rows = source_rows(packed)
    assert set(rows[-20:]) == set(floaters)
    assert position_errors(cloud, packed)[rows[:19_968]].mean() < 1.1 * clean


def test_a_dense_speck_in_a_wide_scene_is_still_tightened():
    cloud = numbered(random_cloud(16_384))
    cloud.position.values[256:] *= 1e-5
    cloud.position.values[256:] += 1e-3
    speck = numbered(cloud.isel(splat=slice(256, None)))
    alone = np.median(position_errors(speck, sf.pack(speck)))
    assert np.median(position_errors(cloud, sf.pack(cloud))) < 1.2 * alone


def test_a_million_identical_points_keep_their_order_within_a_small_budget():
    cloud = numbered(random_cloud(1_000_000))
    cloud.position.values[:] = (1, 2, 3)
    packed = sf.pack(cloud, order="morton", resources=sf.Resources(memory="60MB"))
    np.testing.assert_array_equal(source_rows(packed), np.arange(1_000_000))
    assert (packed.chunks[:, :6] == (1, 2, 3, 1, 2, 3)).all()
    np.testing.assert_array_equal(np.sort(source_rows(sf.pack(cloud))), np.arange(1_000_000))


@given(
    arrays(
        np.uint64,
        st.integers(1, 200),
        elements=st.integers(0, 2**64 - 1) | st.integers(2**63, 2**63 + 300),
    )
)
def test_the_radix_sort_is_a_stable_argsort(keys):
    np.testing.assert_array_equal(stable_argsort(keys), np.argsort(keys, kind="stable"))


@pytest.mark.parametrize("shifts", [(0,), (0, 60), (0, 30, 60), (0, 3, 6, 40, 60)])
def test_long_runs_of_nearly_equal_keys_are_sorted_stably(shifts):
    digits = np.random.default_rng(0).integers(8, size=(len(shifts), 50_000), dtype=np.uint64)
    keys = (digits << np.uint64(shifts)[:, None]).sum(axis=0)
    np.testing.assert_array_equal(stable_argsort(keys), np.argsort(keys, kind="stable"))


@pytest.mark.parametrize("cuts", [0, 1, 2, 5, 6, 61, 1021, 1022])
def test_splats_go_to_the_bucket_that_a_search_of_tuples_finds(cuts):
    random = np.random.default_rng(cuts)
    position = random.integers(8, size=(3000, 3)).astype(np.float32)
    position[::97], position[::101] = np.nan, 1e6
    grid = np.array([0, 0, 0, 7, 7, 7, 7.0])
    keys = morton_keys(position, np.arange(3000, dtype=np.uint32), grid).tolist()
    firsts = [(key, -1) for key in (0, FIRST_OUTLIER, NOT_FINITE)]
    firsts += [(keys[row], row) for row in random.choice(3000, cuts, replace=False).tolist()]
    firsts.sort()
    first_keys, first_rows = zip(*firsts, strict=True)
    buckets = Buckets(grid, np.array(first_keys, np.uint64), np.array(first_rows))
    block = {"position": position, "row": np.arange(3000, dtype=np.uint32)}
    records = np.empty((3000, 4), np.uint32)

    (offsets,) = spill(
        iter([block]),
        [SpillRun([0], 3000, records)],
        Lossless(
            {"position": RecordField(0, (3,), "float32"), "row": RecordField(3, (), "uint32")}, 4
        ),
        buckets,
    )

    owners = [bisect_right(firsts, (key, row)) - 1 for row, key in enumerate(keys)]
    assert records[:, 3].tolist() == np.argsort(owners, kind="stable").tolist()
    assert np.diff(offsets).tolist() == np.bincount(owners, minlength=len(firsts)).tolist()


def under_a_sky(radius, count=100_000):
    """Return a 10 m subject, and which rows are its own."""
    cloud, random = numbered(random_cloud(count)), np.random.default_rng(1)
    cloud.position.values[:] *= (0.5, 0.5, 0.03)
    sky = random.random(count) < 0.05
    way = random.normal(size=(sky.sum(), 3))
    cloud.position.values[sky] = radius * way / np.linalg.norm(way, axis=1, keepdims=True)
    return cloud, ~sky


@pytest.mark.parametrize("radius", [30, 1e3, 1e6, 1e9])
def test_a_far_sky_leaves_the_subject_about_as_exact(radius):
    cloud, subject = under_a_sky(radius)
    errors = position_errors(cloud, sf.pack(cloud))[subject]
    alone = numbered(cloud.isel(splat=subject))
    assert np.median(errors) <= 1.1 * np.median(position_errors(alone, sf.pack(alone)))
    # Only those that share a chunk with the sky move far, and only within a small clump.
    assert np.count_nonzero(errors > 0.01) < 256
    assert errors.max() < 0.2


def test_a_far_sky_moves_the_subject_less_than_in_the_peer(peer, tmp_path):
    cloud, subject = under_a_sky(1e6)
    peer(save_ply(cloud, tmp_path / "in.ply"), tmp_path / "peer.compressed.ply")
    theirs = tables(tmp_path / "peer.compressed.ply")
    theirs = position_errors(cloud, sf.Packed(theirs["chunk"], theirs["vertex"], theirs["sh"]))
    ours = position_errors(cloud, sf.pack(cloud))
    assert ours[subject].max() < theirs[subject].max()
    assert (ours[subject] > 0.01).sum() < (theirs[subject] > 0.01).sum()


def with_outliers(cloud, count, radii):
    """Return a cloud whose first so many splats lie on spheres."""
    random, position = np.random.default_rng(count), cloud.position.values.copy()
    way = random.normal(size=(count, 3))
    position[:count] = random.choice(radii, (count, 1)) * way / np.linalg.norm(way, axis=1)[:, None]
    return numbered(cloud.assign(position=(cloud.position.dims, position)))


@pytest.mark.parametrize(
    ("count", "radii"),
    [(5682, [5]), (5682, [300]), (5682, [3e6]), (5682, [10, 1e3, 3e6]), (48_016, [3e6])],
)
def test_a_sky_moves_nothing_of_the_plant_by_a_hundredth_of_its_size(count, radii, real_data):
    cloud = with_outliers(sf.open_cloud(real_data / "splats/plant.splat").compute(), count, radii)
    assert position_errors(cloud, sf.pack(cloud))[count:].max() < 0.01


@pytest.mark.parametrize("count", [1, 20, 3000])
@pytest.mark.parametrize("radius", [1e3, 3e6])
def test_outliers_share_their_chunks_with_a_dense_clump_and_not_with_strays(count, radius):
    cloud = random_cloud(12_000)
    position = cloud.position.values
    position[-1500:] = position[-1500:] * 1e-4 + (3, -2, 1)
    position[5000:5020] *= 3
    cloud = with_outliers(cloud, count, [radius])
    errors = position_errors(cloud, sf.pack(cloud))
    assert errors[count:].max() < 0.05
    assert errors[:count].max() < radius / 700


@pytest.mark.slow
def test_the_tight_order_is_the_same_on_the_plainest_processor(tmp_path):
    cloud = random_cloud(70_001)
    cloud["position"].values[::3] = cloud["position"].values[::3].round(1)  # Ties at the cuts.
    sf.write_cloud(cloud, scan := tmp_path / "scan.ply")
    sf.write_cloud(cloud, here := tmp_path / "here.compressed.ply")
    plain = {"NUMBA_CPU_NAME": "generic", "NUMBA_CACHE_DIR": str(tmp_path)}
    command = ["-m", "splatflow", "convert", scan, there := tmp_path / "there.compressed.ply"]
    subprocess.run([sys.executable, *command], env=os.environ | plain, check=True)
    assert there.read_bytes() == here.read_bytes()
