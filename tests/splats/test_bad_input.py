import json
import shutil

import numpy as np
import pytest
import xarray as xr

import splatflow as sf
from tests.splats.reference import random_cloud, save_ply


@pytest.fixture
def scan(tmp_path):
    return save_ply(random_cloud(1000), tmp_path / "scan.ply")


@pytest.fixture
def store(tmp_path):
    sf.write_cloud(random_cloud(1000), tmp_path / "scan.zarr")
    return tmp_path / "scan.zarr"


@pytest.fixture
def refused(cli, tmp_path):
    """Convert over an earlier output, and return the one message of the failure."""

    def run(source, *flags):
        output = tmp_path / "out.compressed.ply"
        output.write_bytes(b"earlier")
        before = sorted(tmp_path.rglob("*"))
        outcome = cli("convert", source, output, "--overwrite", "--quiet", *flags)
        assert outcome.status == 1
        assert len(outcome.err.splitlines()) == 1
        assert output.read_bytes() == b"earlier"
        assert sorted(tmp_path.rglob("*")) == before
        return outcome.err

    return run


def test_a_cut_off_file(scan, refused):
    scan.write_bytes(scan.read_bytes()[: -68 * 100 - 5])
    message = refused(scan)
    assert all(words in message for words in ("scan.ply is cut short", "1,000 splats", "899"))


def test_a_cut_off_compressed_file(refused, tmp_path):
    path = tmp_path / "cut.compressed.ply"
    sf.write_cloud(random_cloud(1000, 3), path)
    path.write_bytes(path.read_bytes()[:-1])
    assert "cut short" in refused(path)


def test_an_absurd_count(scan, refused):
    scan.write_bytes(scan.read_bytes().replace(b"vertex 1000", b"vertex 9" + b"9" * 18))
    assert "absurd count" in refused(scan)


def test_an_empty_cloud(scan, refused):
    scan.write_bytes(scan.read_bytes().replace(b"vertex 1000", b"vertex 0")[: -68 * 1000])
    assert "no splats" in refused(scan)
    with pytest.raises(sf.SplatflowError, match="empty"):
        sf.pack(random_cloud(0))


def test_a_missing_input(refused, tmp_path):
    assert "does not exist" in refused(tmp_path / "absent.ply")
    assert "No file matches" in refused(tmp_path / "tiles" / "*.ply")


def test_a_budget_too_small_names_one_that_works(scan, refused, cli, tmp_path):
    message = refused(scan, "--memory", "100MB")
    needed = message.partition("at least ")[2].partition(".")[0]
    assert cli("convert", scan, tmp_path / "a.compressed.ply", "--memory", needed).status == 0


def test_an_unfinished_store(store, refused):
    (store / "zarr.json").unlink()
    assert "unfinished" in refused(store)


def test_a_newer_store(store, refused):
    manifest = json.loads((store / "zarr.json").read_text())
    manifest["attributes"]["splatflow"]["format"] = 99
    (store / "zarr.json").write_text(json.dumps(manifest))
    assert "newer" in refused(store)


def test_a_lost_shard(store, refused):
    (store / "rotation/c.0.0").unlink()
    assert "lost its shard rotation/c.0.0" in refused(store)


@pytest.mark.parametrize("damage", ["flip", "cut", "swap"])
def test_a_damaged_shard(damage, store, refused):
    shard = store / "sh_dc/c.0.0"
    data = bytearray(shard.read_bytes())
    data[500] ^= 1
    shard.write_bytes(
        {"flip": data, "cut": data[:400], "swap": (store / "position/c.0.0").read_bytes()}[damage]
    )
    assert "damaged shard, sh_dc/c.0.0" in refused(store)


def test_a_damaged_manifest_or_index(store, refused):
    manifest = (store / "zarr.json").read_text()
    for text in (manifest[:200], manifest.replace("1000", "999")):
        (store / "zarr.json").write_text(text)
        assert "damaged" in refused(store)
    (store / "zarr.json").write_text(manifest)
    shutil.rmtree(store / "splatflow_index")
    assert "lost its index" in refused(store)


def test_an_output_name_or_option_that_does_not_fit(scan, cli, tmp_path):
    assert "does not tell a format" in cli("convert", scan, tmp_path / "a.obj").err
    assert "does not apply" in cli("convert", scan, tmp_path / "a.ply", "--levels", "3").err
    assert cli("convert", scan, tmp_path / "a.ply", "--order", "hilbert").status == 2
    with pytest.raises(sf.SplatflowError, match="Did you mean 'morton'"):
        sf.write_cloud(random_cloud(1), tmp_path / "a.ply", order="mortn")


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda cloud: cloud.position, "not a DataArray"),
        (lambda cloud: cloud.drop_vars("rotation"), "lacks the variable 'rotation'"),
        (lambda cloud: cloud.rename(quat="q"), "'rotation' is over"),
        (lambda cloud: cloud.isel(axis=slice(2)), "'axis' has 2 entries"),
        (lambda cloud: cloud.isel(coeff=slice(5)), "5 coefficients"),
        (lambda cloud: cloud.assign(keep=cloud.opacity_logit), "must hold booleans"),
        (lambda cloud: cloud.assign(keep=cloud.opacity_logit > 99), "keep nothing"),
        (lambda cloud: cloud.assign_coords(origin=cloud.position), "merge_clouds"),
        (lambda cloud: cloud.assign(label=("splat", np.full(10, "a"))), "booleans and numbers"),
        (lambda cloud: cloud.assign({"../up": cloud.opacity_logit}), "variable named"),
    ],
)
def test_a_dataset_outside_the_schema(spoil, cause, tmp_path):
    with pytest.raises(sf.SplatflowError, match=cause):
        sf.write_cloud(spoil(random_cloud(10, 8)), tmp_path / "a.zarr")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("order", ["keep", "morton"])
def test_a_step_that_changes_a_blocks_length(order, tmp_path):
    cloud = random_cloud(1000).chunk(splat=500)
    shorter = cloud.log_scale.data.map_blocks(lambda block: block[:100], dtype="f4")
    with pytest.raises(sf.SplatflowError, match=r"log_scale.*\(100, 3\)"):
        sf.write_cloud(
            cloud.assign(log_scale=xr.Variable(("splat", "axis"), shorter)),
            tmp_path / "a.ply",
            order=order,
        )
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("first", [0.2, 0.9], ids=["blocks share a run", "a run a block"])
@pytest.mark.parametrize("change", [-0.1, 0.1])
def test_a_filter_that_keeps_another_count_when_read_again(first, change, tmp_path):
    cloud = random_cloud(40_000).chunk(splat=10_000)
    seen = set()

    def fickle(block, block_id=None):
        share = first + change * (block_id in seen)
        seen.add(block_id)
        return np.arange(len(block)) < share * len(block)

    mask = cloud.opacity_logit.data.map_blocks(fickle, meta=np.empty(0, bool))
    with pytest.raises(sf.SplatflowError, match="same result every time"):
        sf.write_cloud(cloud.assign(keep=("splat", mask)), tmp_path / "a.compressed.ply")
    assert not list(tmp_path.iterdir())
