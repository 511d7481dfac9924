"""Results depend on inputs and parameters alone."""

import dask
import numpy as np
import pytest
import xarray as xr

import splatflow as sf
from tests.splats.reference import random_cloud, save_ply, tables

COUNT = 330_000
OUTPUTS = {"a.compressed.ply": None, "b.compressed.ply": "keep", "c.zarr": None, "d.ply": "morton"}


@pytest.fixture(scope="module")
def cloud():
    """Clumps, repeated points and floaters: whatever could make a tie or a boundary matter."""
    cloud = random_cloud(COUNT, 3)
    position = cloud.position.values
    position[::3] = position[::3].round()
    position[1::7] = (1, 1, 1)
    position[5::9001] *= 1e4
    return cloud


def content(path):
    files = sorted(path.rglob("*")) if path.is_dir() else [path]
    return {str(file.relative_to(path)): file.read_bytes() for file in files if file.is_file()}


def write_all(cloud, folder, resources=None):
    for name, order in OUTPUTS.items():
        sf.write_cloud(cloud, folder / name, order=order, resources=resources)
    assert sorted(entry.name for entry in folder.iterdir()) == list(OUTPUTS)
    return {name: content(folder / name) for name in OUTPUTS}


@pytest.fixture(scope="module")
def expected(cloud, tmp_path_factory):
    return write_all(cloud, tmp_path_factory.mktemp("expected"))


@pytest.mark.parametrize(
    ("chunks", "resources"),
    [
        ({"splat": 9973}, sf.Resources(memory="40MB", workers=1)),
        ({"splat": 50_000, "axis": 1, "coeff": 2}, sf.Resources(memory="300MB", workers=3)),
        ({"splat": (1, 0, COUNT - 1)}, sf.Resources(workers=7)),
    ],
)
def test_any_blocks_budget_and_workers(cloud, expected, chunks, resources, tmp_path):
    assert write_all(cloud.chunk(chunks), tmp_path, resources) == expected


def test_a_cluster_of_processes(cloud, expected, scheduler, tmp_path):
    opened = sf.open_cloud(save_ply(cloud, tmp_path / "scan.ply"))
    assert write_all(opened, tmp_path / "out", sf.Resources(scheduler=scheduler)) == expected


def test_a_users_own_types_and_dimension_order(cloud, expected, tmp_path):
    own = cloud.astype(np.float64).transpose("coeff", "axis", "quat", "channel", "splat")
    own["position"] = own.position.chunk(splat=70_001)
    own["rotation"] = own.rotation.chunk(splat=41_000)
    assert write_all(own, tmp_path) == expected


@pytest.mark.parametrize("share", [0.5, 0.002])
def test_a_mask_equals_removing_the_rows(cloud, share, tmp_path):
    keep = np.random.default_rng(0).random(COUNT) < share
    keep[40_000:130_000] = False
    masked = cloud.assign(keep=("splat", keep)).chunk(splat=30_000)
    small = sf.Resources(memory="45MB")
    assert write_all(masked, tmp_path / "masked", small) == write_all(
        cloud.isel(splat=keep), tmp_path / "cut"
    )


def test_a_ply_compresses_the_same_directly_and_through_a_store(cloud, expected, cli, tmp_path):
    scan = save_ply(cloud, tmp_path / "scan.ply")
    assert cli("convert", scan, tmp_path / "scan.zarr").status == 0
    through = cli("convert", tmp_path / "scan.zarr", tmp_path / "a.compressed.ply")
    assert "Sorting" not in through.err
    assert content(tmp_path / "a.compressed.ply") == expected["a.compressed.ply"]
    # Without the shortcut, sorting again changes nothing.
    sf.write_cloud(xr.open_zarr(tmp_path / "scan.zarr"), tmp_path / "again.compressed.ply")
    assert content(tmp_path / "again.compressed.ply") == expected["a.compressed.ply"]


def test_an_edited_store_is_sorted_again(cloud, tmp_path):
    sf.write_cloud(cloud.isel(splat=slice(5000)), tmp_path / "a.zarr")
    stored = sf.open_cloud(tmp_path / "a.zarr")
    everything = xr.ones_like(stored.opacity_logit, bool)
    for edited in (
        stored.isel(splat=slice(None, None, -1)),
        stored.assign(position=-stored.position),
        stored.assign(keep=stored.position[:, 0] > 3),
        stored.assign(keep=everything),
    ):
        np.testing.assert_array_equal(sf.pack(edited).vertices, sf.pack(edited.compute()).vertices)


@pytest.mark.parametrize("order", [None, "morton", "keep"])
def test_pack_equals_the_tables_in_the_file(cloud, order, tmp_path):
    sf.write_cloud(cloud, tmp_path / "a.compressed.ply", order=order)
    found, packed = tables(tmp_path / "a.compressed.ply"), sf.pack(cloud, order=order)
    np.testing.assert_array_equal(packed.chunks, found["chunk"])
    np.testing.assert_array_equal(packed.vertices, found["vertex"])
    np.testing.assert_array_equal(packed.sh, found["sh"])


@pytest.mark.parametrize("order", [None, "keep"])
def test_ranges_of_several_windows(order, tmp_path):
    """One worker gets eight ranges, and a local file takes each a window at a time."""
    cloud, alone = random_cloud(1_000_001, 3), sf.Resources(workers=1)
    cloud.position.values[::10_000] = np.nan
    with pytest.warns(sf.SplatflowWarning, match="^101 of the splats"):
        sf.write_cloud(cloud, tmp_path / "a.compressed.ply", order=order, resources=alone)
    with pytest.warns(sf.SplatflowWarning, match="^101 of the splats"):
        packed = sf.pack(cloud, order=order, resources=alone)
    found = tables(tmp_path / "a.compressed.ply")
    np.testing.assert_array_equal(packed.chunks, found["chunk"])
    np.testing.assert_array_equal(packed.vertices, found["vertex"])
    np.testing.assert_array_equal(packed.sh, found["sh"])


def test_work_that_blocks_share_is_done_once_a_pass(cloud):
    calls = []

    def centre():
        calls.append(1)
        return np.float32(2)

    shift = dask.array.from_delayed(dask.delayed(centre)(), (), np.float32)
    lazy = cloud.chunk(splat=30_000)
    packed = sf.pack(lazy.assign(position=lazy.position - shift), order="keep")
    assert len(calls) == 1
    np.testing.assert_array_equal(
        packed.chunks[:, :6],
        sf.pack(cloud.assign(position=cloud.position - 2), order="keep").chunks[:, :6],
    )


@pytest.mark.filterwarnings("ignore:Splats were clamped")
@pytest.mark.parametrize("name", ["a.ply", "a.spz"])
def test_unsorted_rows_stream_across_masked_blocks_and_windows(name, tmp_path):
    """One worker gets eight ranges, each longer than a window."""
    cloud, keep = (
        random_cloud(2000, 0).isel(splat=np.arange(700_000) % 1999),
        np.ones(700_000, bool),
    )
    keep[100_000:200_000:3] = keep[300_000:420_000] = False
    masked = cloud.assign(keep=("splat", keep)).chunk(splat=100_003)
    sf.write_cloud(masked, tmp_path / name, up="z", resources=sf.Resources(workers=1))
    found = sf.open_cloud(tmp_path / name).position
    np.testing.assert_allclose(found, cloud.position[keep], rtol=0, atol=2**-13 * (name != "a.ply"))
