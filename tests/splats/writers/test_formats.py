"""What each of the three main outputs holds."""

import json
import warnings

import numpy as np
import pytest
import xarray as xr

import splatflow as sf
from tests.splats.reference import random_cloud, save_ply, tables


def bits(array):
    return np.ascontiguousarray(array).view(np.uint8)


@pytest.mark.parametrize("coeffs", [0, 3, 8, 15])
def test_a_standard_ply_is_written_as_trainers_write_it(coeffs, tmp_path):
    theirs = save_ply(random_cloud(700, coeffs), tmp_path / "theirs.ply")
    written = sf.write_cloud(sf.open_cloud(theirs), tmp_path / "ours.ply")
    assert (tmp_path / "ours.ply").read_bytes() == theirs.read_bytes()
    assert (written.count, written.bytes) == (700, theirs.stat().st_size)


def test_opening_computes_nothing_and_gives_blocks(tmp_path, request):
    cloud = random_cloud(140_000)
    for name in ("a.ply", "b.compressed.ply", "c.zarr"):
        sf.write_cloud(cloud, tmp_path / name)
    request.getfixturevalue("no_compute")
    for path in tmp_path.iterdir():
        opened = sf.open_cloud(path)
        assert opened.chunksizes["splat"] == (131_072, 8928)
        assert not opened.indexes
    assert sf.open_cloud(tmp_path / "*.ply").sizes["splat"] == 280_000


@pytest.mark.parametrize("reader", [sf.open_cloud, xr.open_zarr])
def test_a_store_keeps_every_bit_and_the_users_variables(reader, tmp_path):
    cloud = random_cloud(150_000, 24)
    cloud.position.values[:4] = [(np.nan, 0, 0), (np.inf, 0, 0), (-0.0, 0, 0), (1e-42, 0, 0)]
    cloud.sh_dc.values[:] = 0
    cloud["row"] = ("splat", np.arange(150_000), {"units": "1"})
    cloud["flags"] = (("splat", "flag"), np.random.default_rng(0).random((150_000, 3)) < 0.5)
    cloud["half"] = ("splat", np.arange(150_000).astype(np.int16))
    cloud = cloud.assign_coords(origin=("axis", [6e5, 5e6, 1.25])).assign_attrs(crs="EPSG:32651")
    sf.write_cloud(cloud, tmp_path / "a.zarr")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        back = reader(tmp_path / "a.zarr").compute()
    original = cloud.isel(splat=back.row.values)
    np.testing.assert_array_equal(np.sort(back.row), cloud.row)
    assert back.row.values[-2:].tolist() == [0, 1]
    assert set(back.data_vars) == set(cloud.data_vars)
    for name in cloud.variables:
        assert back[name].dims == cloud[name].dims
        np.testing.assert_array_equal(bits(back[name]), bits(original[name]))
    assert (back.attrs["crs"], back.row.attrs) == ("EPSG:32651", {"units": "1"})


def test_a_store_records_its_format_and_each_shards_bounds(tmp_path):
    sf.write_cloud(random_cloud(300_000), tmp_path / "a.zarr")
    stored = xr.open_zarr(tmp_path / "a.zarr")
    assert stored.attrs["splatflow"]["format"] == 1
    index = json.loads((tmp_path / "a.zarr/splatflow_index/zarr.json").read_text())
    shards = np.split(stored.position.values, [131_072, 262_144])
    assert index["attributes"]["details"]["bounds"] == [
        [*shard.min(0), *shard.max(0)] for shard in shards
    ]
    assert stored.position.encoding["shards"] == (131_072, 3)


def test_a_group_that_xarray_saved_opens_too(tmp_path):
    cloud = random_cloud(500, 3)
    cloud.to_zarr(tmp_path / "theirs.zarr", consolidated=False)
    np.testing.assert_array_equal(
        sf.pack(sf.open_cloud(tmp_path / "theirs.zarr")).sh, sf.pack(cloud).sh
    )


def test_an_unedited_compressed_ply_passes_through(cli, tmp_path):
    first, second = tmp_path / "a.compressed.ply", tmp_path / "b.compressed.ply"
    sf.write_cloud(random_cloud(140_000, 3), first, order="keep")
    assert cli("convert", first, second).status == 0
    assert second.read_bytes() == first.read_bytes()
    opened, vertices = sf.open_cloud(first), tables(first)["vertex"]
    np.testing.assert_array_equal(sf.pack(opened).vertices, vertices)
    assert (sf.pack(opened, order="tight").vertices != vertices).any()
    assert sf.pack(opened.drop_vars("sh_rest")).sh is None
    moved = sf.pack(opened.assign(position=opened.position + 100))
    assert moved.chunks[:, :3].min() == pytest.approx(90, abs=0.01)


def test_the_older_chunks_pass_through_too(cli, real_data, tmp_path):
    angel = real_data / "splats/angel.compressed.ply"
    assert cli("convert", angel, tmp_path / "a.compressed.ply").status == 0
    before, after = tables(angel), tables(tmp_path / "a.compressed.ply")
    assert after["chunk"].shape == (279, 12)
    for name in ("chunk", "vertex"):
        np.testing.assert_array_equal(after[name], before[name])


def test_counts_past_2_to_the_24_and_offsets_past_2_to_the_31(tmp_path):
    count = 2**25 + 3  # 2.3 GB, nearly all of it a hole.
    tail = random_cloud(3)
    header, _, body = save_ply(tail, tmp_path / "tail.ply").read_bytes().partition(b"end_header\n")
    with open(tmp_path / "huge.ply", "wb") as file:
        file.write(header.replace(b"vertex 3", b"vertex %d" % count) + b"end_header\n")
        file.seek(68 * (count - 3), 1)
        file.write(body)
    huge = sf.open_cloud(tmp_path / "huge.ply")
    assert huge.sizes["splat"] == count
    ends = huge.isel(splat=slice(count - 2**24 - 259, None))
    packed = sf.pack(ends, order="keep")
    assert len(packed.vertices) == 2**24 + 259
    np.testing.assert_array_equal(packed.vertices[-3:], sf.pack(tail, order="keep").vertices)


def test_a_manifest_is_json_whatever_the_attributes(tmp_path):
    cloud = random_cloud(10).assign_attrs(loss=float("nan"), span=np.array([-np.inf, 2]))
    sf.write_cloud(cloud, tmp_path / "a.zarr")
    text = (tmp_path / "a.zarr/zarr.json").read_text()
    attributes = json.loads(text, parse_constant=pytest.fail)["attributes"]
    assert (attributes["loss"], attributes["span"]) == ("NaN", ["-Infinity", 2])


@pytest.mark.parametrize("edit", [{"scale": 1e40}, {"scale": 1e-40}, {"translate": (0, 1e39, 0)}])
def test_a_transform_past_float32_is_refused(edit):
    with pytest.raises(sf.SplatflowError, match="float32 positions cannot take"):
        sf.transform(random_cloud(10), **edit)
