"""`apply_keep`, against xarray's own selection on a cloud in memory."""

import numpy as np
import pytest
import xarray as xr

import splatflow as sf
from tests.splats.edits.scenes import georeferenced
from tests.splats.reference import random_cloud, save_ply


def labelled_cloud():
    cloud = georeferenced(random_cloud(500, coeffs=3)).assign(label=("splat", np.arange(500)))
    cloud = cloud.assign(note=("channel", [1, 2, 3]))
    return cloud.assign_coords(source=("splat", ["a", "bb"] * 250), channel=["r", "g", "b"])


@pytest.mark.parametrize("rows", [None, 100, 37])
@pytest.mark.parametrize("condition", ["opacity > 0.5", "90 < label < 120 or label > 420", "x < 0"])
def test_only_the_kept_rows_remain(condition, rows):
    cloud = labelled_cloud()
    filtered = sf.keep_where(cloud.chunk(splat=rows) if rows else cloud, condition)
    kept = sf.apply_keep(filtered)
    assert kept.position.chunks
    xr.testing.assert_identical(kept.compute(), cloud.isel(splat=filtered.keep.values))


def test_only_the_mask_is_computed_and_emptied_blocks_are_never_read():
    cloud, read = random_cloud(300).chunk(splat=100), []

    def noted(values, block_id=None):
        read.append(block_id[0])
        return values

    colours = cloud.sh_dc.data.map_blocks(noted, meta=np.empty((0, 0), np.float32))
    cloud = cloud.assign(sh_dc=(cloud.sh_dc.dims, colours))
    kept = sf.apply_keep(sf.keep_where(cloud, np.arange(300) % 200 < 50))
    assert (kept.sizes["splat"], read) == (100, [])
    kept.sh_dc.mean().compute()
    assert sorted(read) == [0, 2]


def test_the_result_is_written_as_the_filtered_cloud_is(tmp_path):
    cloud = sf.open_cloud(save_ply(random_cloud(500, coeffs=3), tmp_path / "scan.ply"))
    filtered = sf.keep_where(sf.crop(cloud, sphere=((0, 0, 0), 9)), "opacity > 0.3")
    a, b = tmp_path / "a.ply", tmp_path / "b.ply"
    assert sf.write_cloud(sf.apply_keep(filtered), a).dropped == sf.write_cloud(filtered, b).dropped
    assert a.read_bytes() == b.read_bytes()


def test_no_mask_and_a_crop_that_misses_a_store(tmp_path):
    sf.write_cloud(random_cloud(50), tmp_path / "scan.zarr")
    cloud = sf.open_cloud(tmp_path / "scan.zarr")
    assert sf.apply_keep(cloud) is cloud
    assert sf.apply_keep(sf.crop(cloud, sphere=((99, 0, 0), 1))).position.values.shape == (0, 3)
