"""A crop of a store reads only the shards that it overlaps, and gives what any crop gives."""

import numpy as np
import pytest

import splatflow as sf
from splatflow.splats.datasets import from_dataset
from splatflow.splats.info import info_job
from splatflow.splats.writers import store as store_writer
from splatflow.storage.store import Shard
from tests.splats.edits.scenes import UTM, cloud_at, georeferenced, ground

SHARD_ROWS, SHARDS = 16_384, 16
BOX = np.array([[100, 100, -9], [200, 200, 9]]) + UTM


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    path = tmp_path_factory.mktemp("store") / "ground.zarr"
    cloud = georeferenced(cloud_at(ground(SHARDS * SHARD_ROWS)))
    cloud.position.values[:5] = np.nan
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(store_writer, "rows_per_block", lambda _: SHARD_ROWS)
        sf.write_cloud(cloud.assign(label=("splat", np.arange(SHARDS * SHARD_ROWS))), path)
    return path


@pytest.fixture(scope="module")
def loaded(store):
    return sf.open_cloud(store).compute()


@pytest.fixture
def shards_read(monkeypatch):
    read, original = set(), Shard.__call__

    def noted(shard):
        if shard.spec.name != "origin":
            read.add((shard.root.name, shard.index[0]))
        return original(shard)

    monkeypatch.setattr(Shard, "__call__", noted)
    return read


@pytest.mark.filterwarnings("ignore:Left out label")
@pytest.mark.parametrize("name", ["out.zarr", "out.ply"])
@pytest.mark.parametrize("shape", [{"box": BOX}, {"sphere": (BOX.mean(axis=0), 50)}])
def test_only_overlapping_shards_are_read(shape, name, store, loaded, shards_read, tmp_path):
    def edited(cloud):
        cloud = sf.drop_invalid(sf.keep_where(sf.crop(cloud, **shape), "opacity > 0.1"))
        return sf.transform(cloud, rotate=(0, 0, 45))

    written = sf.write_cloud(edited(sf.open_cloud(store)), tmp_path / name)
    assert 1 <= len(shards_read) <= SHARDS // 4
    expected = sf.write_cloud(edited(loaded), tmp_path / f"expected-{name}")
    assert list(written.dropped.items()) == list(expected.dropped.items())
    assert sf.open_cloud(written.path).identical(sf.open_cloud(expected.path))


def test_everything_that_streams_skips_them(store, loaded, shards_read, tmp_path):
    cropped, expected = (sf.crop(cloud, box=BOX) for cloud in (sf.open_cloud(store), loaded))
    np.testing.assert_array_equal(cropped.keep, expected.keep)
    assert info_job(from_dataset(cropped)).run()["count"] == expected.keep.sum()
    sf.write_cloud(cropped, tmp_path / "out.png", size=64)
    np.testing.assert_array_equal(sf.drop_floaters(cropped).keep, sf.drop_floaters(expected).keep)
    assert len(shards_read) <= SHARDS // 4


@pytest.mark.parametrize(
    "edit",
    [
        lambda c: sf.crop(c, box=BOX, outside=True),
        lambda c: sf.crop(sf.transform(c, rotate=(0, 0, 180)), box=BOX),
        lambda c: sf.crop(c.assign_coords(origin=c.origin - 300), box=BOX - 300),
        lambda c: sf.crop(c.isel(splat=slice(None, None, -1)), box=BOX),
        lambda c: (cropped := sf.crop(c, box=BOX)).assign(keep=~cropped.keep),
        lambda c: sf.crop(c, box=BOX).drop_vars("keep"),
        lambda c: sf.crop(c, box=BOX).chunk(splat=50_000),
        lambda c: sf.crop(c.assign(keep=("splat", np.arange(c.sizes["splat"]) % 2 > 0)), box=BOX),
    ],
)
def test_bounds_are_never_trusted_past_an_edit(edit, store, loaded):
    found, expected = (
        sf.pack(edit(cloud), order="keep") for cloud in (sf.open_cloud(store), loaded)
    )
    np.testing.assert_array_equal(found.vertices, expected.vertices)


def test_a_crop_that_misses_every_shard_reads_none(store, shards_read, tmp_path):
    with pytest.raises(sf.SplatflowError, match="keep nothing: crop-box dropped 262,144"):
        sf.write_cloud(sf.crop(sf.open_cloud(store), box=BOX - UTM), tmp_path / "out.ply")
    assert not shards_read
    assert not list(tmp_path.iterdir())


def test_a_small_crop_is_encoded_as_those_splats_alone(store, loaded):
    cropped = sf.crop(sf.open_cloud(store), box=(BOX[0], BOX[0] + [32, 32, 18]))
    kept = cropped.keep.values
    assert 0.0005 < kept.mean() < 0.002
    packed, alone = sf.pack(cropped), sf.pack(loaded.isel(splat=kept))
    np.testing.assert_array_equal(packed.chunks, alone.chunks)
    np.testing.assert_array_equal(packed.vertices, alone.vertices)
