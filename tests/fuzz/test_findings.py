"""What long runs of the fuzzer have found."""

import json
import shutil

import pytest

import splatflow as sf
from tests.fuzz.targets import STORED_CLOUD, TARGETS, check


@pytest.mark.parametrize(
    ("keys", "value", "message"),
    [
        (("chunk_grid", "configuration", "chunk_shape", 0), 2**31, "has too few chunks"),
        (("codecs", 0, "configuration", "chunk_shape", 0), 2**40, "has the wrong size"),
        (("dimension_names", 1), {}, "is damaged"),
    ],
)
def test_a_stores_layout_is_not_trusted(keys, value, message, tmp_path):
    store = shutil.copytree(STORED_CLOUD.with_name("terrain.zarr"), tmp_path / "terrain.zarr")
    manifest = json.loads((store / "zarr.json").read_text())
    holder = manifest["consolidated_metadata"]["metadata"]["height"]
    for key in keys[:-1]:
        holder = holder[key]
    holder[keys[-1]] = value
    (store / "zarr.json").write_text(json.dumps(manifest))
    with pytest.raises(sf.SplatflowError, match=message):
        sf.open_terrain(store).compute()


def test_a_damaged_chunk_of_another_tools_zarr(cli, tmp_path):
    cloud = sf.open_cloud(STORED_CLOUD).compute()
    cloud.to_zarr(tmp_path / "own.zarr", consolidated=False)
    assert sf.open_cloud(tmp_path / "own.zarr").compute().equals(cloud)
    (tmp_path / "own.zarr/rotation/c/0/0").write_bytes(b"not zstd")
    outcome = cli("convert", tmp_path / "own.zarr", tmp_path / "out.ply")
    assert outcome.status == 1
    assert "own.zarr has a chunk that cannot be read" in outcome.err


@pytest.mark.parametrize(
    ("name", "shown"),
    [("\x1b[2J.ply", r"\x1b[2J.ply"), ("not " * 2000, "…")],
    ids=["control characters", "endless"],
)
def test_a_name_in_a_message_is_short_text(name, shown, cli, tmp_path):
    outcome = cli("convert", tmp_path / name, tmp_path / "out.ply")
    assert outcome.status == 1
    assert shown in outcome.err
    assert len(outcome.err) < 1100


def test_the_fuzzer_sees_a_fault_inside_a_command(monkeypatch, tmp_path):
    monkeypatch.setattr("splatflow.pipeline.reading.read_pipeline", lambda _: [][0])
    with pytest.raises(IndexError):
        check(TARGETS["pipeline"][1], tmp_path / "job.toml")
