"""What differs on Windows. `.ci/windows` runs these there; most also hold on any system."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import rasterio

import splatflow as sf
from tests.splats.reference import random_cloud, save_ply
from tests.support import platforms, traps
from tests.support.outputs import contents

on_windows = pytest.mark.skipif(os.name != "nt", reason="Windows alone")


@pytest.fixture
def scan(tmp_path):
    return save_ply(random_cloud(1000), tmp_path / "scan.ply")


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    if not (other := os.environ.get("SPLATFLOW_OTHER_PLATFORM")):
        pytest.skip("there are no outputs of another system to compare with")
    here = tmp_path_factory.mktemp("here")
    shutil.copy(Path(other, "scan.ply"), here)
    return here, Path(other).resolve()


@pytest.mark.parametrize("name", platforms.COMMANDS)
def test_outputs_have_the_bytes_of_another_system(name, both):
    here, other = both
    found, expected = contents(platforms.run(name, here)), contents(other / name)
    assert found.keys() == expected.keys()
    for file in (file for file in found if found[file] != expected[file]):
        assert meaning(here / name / file) == meaning(other / name / file)


def meaning(file):
    """Return what the manual says is the same in the files whose bytes may differ."""
    if file.name == "stats.json":
        return json.loads(file.read_text(), parse_float=lambda text: f"{float(text):.9g}")
    if file.name == ".stats.json.splatflow-files":  # It has the checksum of that file.
        return re.sub(r'"stats.json": ".*"', "", file.read_text())
    assert file.name in ("scan.png", "land.tif"), "its bytes differ"
    with rasterio.open(file) as image:
        return image.read().tobytes(), image.tags(), image.transform


@pytest.mark.parametrize("name", ["a.compressed.ply", "a.zarr", "a/meta.json", "a/lod-meta.json"])
def test_overwrite_replaces_files_and_folders_that_were_just_read(name, scan, cli, tmp_path):
    out = tmp_path / "out"
    assert cli("convert", scan, out / name).status == 0
    earlier = sf.open_cloud(out / name)
    earlier.compute()
    assert cli("convert", scan, out / name, "--decimate", "10", "--overwrite").status == 0
    assert sf.open_cloud(out / name).sizes["splat"] == 10
    assert not list(out.rglob("?*.splatflow"))


def test_a_killed_run_carries_on(cli, tmp_path):
    scan = save_ply(random_cloud(200_000), tmp_path / "scan.ply")
    command = ["convert", scan, tmp_path / "out/a.zarr", "--order", "keep", "--workers", 1]
    assert traps.attempt(command, tmp_path, traps.stop_in_stage, []).stopped_in == "writing"
    assert "Carrying on" in cli(*command).err
    assert os.listdir(tmp_path / "out") == ["a.zarr"]
    assert sf.open_cloud(tmp_path / "out/a.zarr").equals(sf.open_cloud(scan))


@on_windows
def test_spawned_workers_write_the_same_bytes(scan, scheduler, cli, tmp_path):
    for name, flags in (("here", []), ("there", ["--scheduler", scheduler])):
        assert cli("convert", scan, tmp_path / name / "a.zarr", *flags).status == 0
    assert contents(tmp_path / "here") == contents(tmp_path / "there")


@on_windows
@pytest.mark.parametrize(("name", "held"), [("a.ply", "a.ply"), ("a.zarr", "a.zarr/zarr.json")])
def test_an_output_that_a_viewer_holds(name, held, scan, cli, tmp_path):
    command = ["convert", scan, tmp_path / name, "--overwrite"]
    assert cli(*command, "--where", "x > 0").status == 0
    with open(tmp_path / held, "rb"):
        outcome = cli(*command)
    if outcome.status:  # Wine lets a folder be renamed while a file in it is open.
        assert f"Cannot replace {tmp_path / name}" in outcome.err
        assert sf.open_cloud(tmp_path / name).sizes["splat"] < 1000
        assert "Carrying on" in cli(*command).err
    assert outcome.status or name == "a.zarr"
    assert sf.open_cloud(tmp_path / name).sizes["splat"] == 1000


@on_windows
def test_an_input_is_known_in_any_letter_case(scan, cli):
    before = scan.read_bytes()
    outcome = cli("convert", scan, str(scan).upper(), "--overwrite")
    assert (outcome.status, "input" in outcome.err, scan.read_bytes()) == (1, True, before)


@on_windows
def test_every_spelling_of_a_path(scan):
    spellings = [scan.as_posix(), scan.as_uri(), rf"\\?\{scan}", str(scan).upper()]
    for path in (*spellings, str(scan.parent / "*.PLY")):
        assert sf.open_cloud(path).sizes["splat"] == 1000


def test_names_outside_the_code_page(scan, tmp_path):
    folder = tmp_path / "Zürich 東京"
    (tmp_path / "job.toml").write_bytes(
        '[open_cloud.a]\r\npaths = "scan.ply"\r\n[write_cloud.b]\r\ncloud = "a"\r\n'
        f"destination = '{folder / 'a.zarr'}'\r\n".encode()
    )
    legacy = {**os.environ, "PYTHONIOENCODING": "cp1252"}
    for arguments in (["run", tmp_path / "job.toml"], ["info", folder / "a.zarr", "--json"]):
        command = [sys.executable, "-m", "splatflow", *arguments]
        done = subprocess.run(command, capture_output=True, env=legacy, check=True)
    assert json.loads(done.stdout)["count"] == 1000
