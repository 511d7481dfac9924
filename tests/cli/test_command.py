"""The command as a process: what it imports, prints and leaves behind."""

import os
import re
import subprocess
import sys

import pytest
from PIL import Image

import splatflow as sf
from splatflow.cli.main import COMMANDS
from tests.splats.reference import random_cloud, save_ply

COMMAND = [sys.executable, "-m", "splatflow"]


def imported_by(*arguments):
    command = [sys.executable, "-X", "importtime", *COMMAND[1:], *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    return set(re.findall(r"\| +([\w.]+)$", done.stderr, re.MULTILINE))


@pytest.mark.parametrize("command", [[], *([name] for name in COMMANDS)], ids=str)
def test_help_imports_nothing_heavy(command):
    modules = imported_by(*command, "--help")
    assert "argparse" in modules
    assert not modules & {"numpy", "dask", "xarray", "numba", "zarr", "pydantic"}


def test_a_plain_conversion_imports_no_optional_package(tmp_path):
    modules = imported_by(
        "convert", save_ply(random_cloud(10), tmp_path / "a.ply"), tmp_path / "b.compressed.ply"
    )
    assert "llvmlite" in modules
    assert not modules & {"distributed", "zarr", "s3fs", "aiohttp", "rasterio", "pydantic"}


def test_commands_on_clouds_import_neither_xarray_nor_dask_arrays(tmp_path):
    scan = save_ply(random_cloud(3000), tmp_path / "in.ply")
    edits = ["--where", "x>0", "--drop-floaters", "--rotate", "10,0,0", "--decimate", "50%"]
    for arguments in (
        ("convert", scan, scan, tmp_path / "out.zarr", *edits),
        ("convert", tmp_path / "out.zarr", tmp_path / "lod-meta.json", "--stats"),
        ("info", tmp_path / "lod-meta.json"),
        ("preview", scan, tmp_path / "out.png"),
    ):
        modules = imported_by(*arguments)
        assert "numpy" in modules
        assert not modules & {"xarray", "pandas", "dask.array"}


@pytest.mark.parametrize(
    "listener",
    ["pipe", *(pytest.param(at, marks=pytest.mark.posix) for at in ("terminal", "none"))],
)
def test_a_job_finishes_when_nobody_listens(tmp_path, listener):
    (tmp_path / "job.toml").write_text(
        '[heightfield.a]\nwidth = 99\nheight = 99\n[write_terrain.a]\nfield = "a"\n'
        'destination = "tileset.json"\nstatistics = true\n'
        '[lod_stats.a]\nsource = "tileset.json"\ndestination = "audit"\n'
        '[write_terrain.last]\nfield = "a"\ndestination = "last.png"'
    )
    theirs, ours = os.openpty() if listener == "terminal" else os.pipe()
    os.close(theirs)
    closing = ["sh", "-c", 'exec "$@" >&- 2>&-', "sh"] * (listener == "none")
    command = [*closing, *COMMAND, "run", tmp_path / "job.toml"]
    assert subprocess.run(command, stdout=ours, stderr=ours, check=False).returncode == 0
    os.close(ours)
    assert Image.open(tmp_path / "last.png").size == (99, 99)


def test_a_log_gets_plain_lines_and_a_closing_line(cli, tmp_path):
    scan = save_ply(random_cloud(1000), tmp_path / "a.ply")
    outcome = cli("convert", scan, tmp_path / "b.compressed.ply")
    assert "\r" not in outcome.err
    assert "Encoding: done" in outcome.err
    assert re.search(
        r"b\.compressed\.ply: 1,000 splats, 16\.9 kB from 68\.4 kB, in [\d.]+ s\n$", outcome.err
    )
    assert cli("convert", scan, tmp_path / "c.ply", "--quiet") == (0, "", "")


@pytest.mark.posix
def test_a_terminal_gets_a_bar_for_each_stage(tmp_path):
    scan = save_ply(random_cloud(1000), tmp_path / "a.ply")
    ours, theirs = os.openpty()
    subprocess.run([*COMMAND, "convert", scan, tmp_path / "b.zarr"], stderr=theirs, check=True)
    shown = os.read(ours, 2**16).decode()
    os.close(ours)
    os.close(theirs)
    for stage in ("Surveying", "Sorting", "Writing"):
        assert re.search(rf"\r{stage} +100% \|", shown)


def test_the_demo_runs_twice_and_spares_files_that_are_not_its_own(cli, tmp_path):
    for _ in range(2):
        outcome = cli("demo", tmp_path / "demo", "--quiet")
        assert outcome.status == 0
    errors = dict(re.findall(r"^(\w+) +([\d.]+) mm", outcome.out, re.MULTILINE))
    assert 0 < float(errors["tight"]) < float(errors["morton"]) < float(errors["keep"])
    assert sf.open_cloud(tmp_path / "demo/island.compressed.ply").sizes["splat"] > 100_000
    with Image.open(tmp_path / "demo/island.png") as picture:
        assert len(set(picture.resize((64, 64)).tobytes())) > 100

    store = tmp_path / "demo/island.zarr"
    sf.write_cloud(sf.open_cloud(store).isel(splat=slice(9)).compute(), store, overwrite=True)
    assert "island.zarr" in cli("demo", tmp_path / "demo").err
    assert sf.open_cloud(store).sizes["splat"] == 9

    (tmp_path / "island.png").write_text("mine")
    assert cli("demo", tmp_path, "--overwrite").status == 1
    assert (tmp_path / "island.png").read_text() == "mine"
