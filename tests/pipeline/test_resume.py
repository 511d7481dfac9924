"""A pipeline that stops part of the way carries on with the same command."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

import splatflow as sf
from splatflow.engine.workspace.workspace import Workspace
from tests.pipeline.scans import contents, leftovers, scan

PIPELINE = """
[open_cloud.scan]
paths = "scan.ply"
[keep_where.solid]
cloud = "scan"
condition = "opacity > 0.3"
[write_cloud.first]
cloud = "solid"
destination = "out/first.compressed.ply"
[write_cloud.second]
cloud = "solid"
destination = "out/second.ply"
order = "morton"
"""

KILLER = """
import os, signal, sys
from splatflow.cli.main import main
from splatflow.engine.workspace.workspace import Workspace

method, name = sys.argv[1:]
original = getattr(Workspace, method)

def killing(job, *args, **options):
    if not job.output or job.output.destination.name != name:
        return original(job, *args, **options)
    if method == "__exit__":
        original(job, *args, **options)
    os.kill(os.getpid(), signal.SIGKILL)

setattr(Workspace, method, killing)
main(["run", "job.toml"])
"""


def kill_at(method, name):
    Path("job.toml").write_text(PIPELINE)
    done = subprocess.run([sys.executable, "-c", KILLER, method, name], check=False)
    assert done.returncode == -signal.SIGKILL


def expected():
    solid = sf.keep_where(sf.open_cloud("scan.ply"), "opacity > 0.3")
    sf.write_cloud(solid, "python/first.compressed.ply")
    sf.write_cloud(solid, "python/second.ply", order="morton")
    return contents("python")


@contextmanager
def interrupted_at(name):
    commit = Workspace.commit

    def interrupted(job, *obsolete):
        if job.output.destination.name == name:
            raise KeyboardInterrupt
        return commit(job, *obsolete)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Workspace, "commit", interrupted)
        yield


@pytest.fixture
def failed(run):
    """A run that wrote its first output, and was interrupted in the second."""
    with interrupted_at("second.ply"):
        assert run(PIPELINE).status == 130


def test_a_killed_run_repeats_no_output_sort_or_task(run, folder):
    kill_at("commit", "second.ply")
    written = os.stat("out/first.compressed.ply")
    assert not os.path.exists("out/second.ply")
    assert "[write_cloud.first] was finished" in run(PIPELINE, "--dry-run").out

    status, _, err = run(PIPELINE)
    assert status == 0, err
    assert "Sorting" not in err
    assert "Writing: 1 task, 1 done by an earlier run" in err
    assert "by where" in err
    assert os.stat("out/first.compressed.ply").st_mtime_ns == written.st_mtime_ns
    assert contents("out") == expected()
    assert not leftovers(folder)
    assert "already exists" in run(PIPELINE).err


def test_a_run_killed_just_as_an_output_appears_carries_on(run, folder):
    kill_at("__exit__", "first.compressed.ply")
    assert os.path.exists("out/first.compressed.ply")
    status, _, err = run(PIPELINE)
    assert status == 0, err
    assert contents("out") == expected()
    assert not leftovers(folder)


@pytest.mark.parametrize("flags", [(), ("--overwrite",)])
def test_an_interrupted_run_frees_its_scratch_and_keeps_its_outputs(flags, failed, run):
    hidden = {name: data for name, data in contents("out").items() if name.startswith(".")}
    assert sum(map(len, hidden.values())) < 1000
    status, _, err = run(PIPELINE, *flags)
    assert (status, "[write_cloud.first] was finished" in err) == (0, True)
    assert contents("out") == expected()


@pytest.mark.parametrize("changed", ["input", "option", "output"])
def test_an_output_is_not_taken_for_finished_after_a_change(changed, failed, run):
    text = PIPELINE.replace("0.3", "0.30001") if changed == "option" else PIPELINE
    if changed == "input":
        sf.write_cloud(scan(3000, seed=9), "scan.ply", overwrite=True)
    elif changed == "output":
        Path("out/first.compressed.ply").write_text("mine")
    before = Path("out/first.compressed.ply").read_bytes()
    status, _, err = run(text)
    assert (status, "already exists" in err) == (1, True)
    assert Path("out/first.compressed.ply").read_bytes() == before

    assert "Wrote out/first.compressed.ply" in run(text, "--overwrite").err
    assert contents("out") == expected()


VRT = """<VRTDataset rasterXSize="9" rasterYSize="9"><GeoTransform>0,1,0,9,0,-1</GeoTransform>
<VRTRasterBand dataType="Float32" band="1"><SimpleSource>
<SourceFilename relativeToVRT="1">a&amp;b.tif</SourceFilename>
</SimpleSource></VRTRasterBand></VRTDataset>"""
COPIES = """
[open_terrain.land]
path = "land.vrt"
[write_terrain.first]
field = "land"
destination = "first.zarr"
[write_terrain.second]
field = "land"
destination = "second.zarr"
"""


def test_an_output_is_not_taken_for_finished_after_a_listed_file_changes(run):
    Path("land.vrt").write_text(VRT)
    sf.write_terrain(sf.heightfield(9, 9, seed=1), "a&b.tif")
    with interrupted_at("second.zarr"):
        assert run(COPIES).status == 130
    assert "was finished" in run(COPIES, "--dry-run").out
    sf.write_terrain(changed := sf.heightfield(9, 9, seed=2), "a&b.tif", overwrite=True)
    assert run(COPIES, "--overwrite").status == 0
    assert (sf.open_terrain("first.zarr").values == changed.values).all()


def test_a_failure_names_its_step_and_leaves_nothing(run, folder):
    status, _, err = run(PIPELINE.replace("0.3", "2"))
    assert status == 1
    assert "job.toml:3: " in err
    assert "The filters keep nothing" in err
    assert sorted(path.name for path in folder.iterdir()) == ["job.toml", "scan.ply"]


def test_two_runs_never_share_a_pipeline(run, cli, monkeypatch):
    commit, outcomes = Workspace.commit, []

    def commit_after_a_second_run(job, *obsolete):
        if job.output.destination.name == "first.compressed.ply":
            outcomes.append(cli("run", "job.toml"))
        return commit(job, *obsolete)

    monkeypatch.setattr(Workspace, "commit", commit_after_a_second_run)
    assert run(PIPELINE).status == 0
    assert [(status, "Another run" in err) for status, _, err in outcomes] == [(1, True)]
    assert contents("out") == expected()
