"""After a failure the earlier output is intact, and nothing else is left."""

import errno
import itertools
import os
import shutil
import subprocess
import sys
import threading

import pytest

from splatflow import Resources, SplatflowError
from splatflow.engine.calls import Call
from splatflow.engine.plan import Plan
from splatflow.engine.workspace import replace
from splatflow.storage.location import Location
from tests.support.jobs import run_stage, staged, writing
from tests.support.outputs import contents


def write(destination, data=b"new", *, tiles=(), inputs=(), overwrite=False, resources=None):
    """Write a file, or a folder if the name ends in ".d", with `tiles/` beside it if asked."""
    settings = {"inputs": [*map(Location.of, inputs)], "companions": ["tiles"] * bool(tiles)}
    with writing(destination, resources, overwrite=overwrite, identity=data, **settings) as job:
        targets = [staged(job) / "inner" if destination.suffix == ".d" else staged(job)]
        targets += [job.output.staging / "tiles" / name for name in tiles]
        run_stage(
            job, "Writing", [Call(target.write, data) for target in [*targets, job.scratch / "x"]]
        )
        return job.commit()


def everything(folder):
    return sorted(path.relative_to(folder) for path in folder.rglob("*")), contents(folder)


@pytest.mark.parametrize("name", ["out.bin", "out.d"])
def test_an_output_that_exists_needs_overwrite(name, tmp_path):
    write(tmp_path / name, b"old")
    before = everything(tmp_path)
    with pytest.raises(SplatflowError, match=rf"{name} already exists\. Pass --overwrite"):
        write(tmp_path / name)
    assert everything(tmp_path) == before
    write(tmp_path / name, overwrite=True)
    assert os.listdir(tmp_path) == [name]
    assert (
        next(p for p in (tmp_path / name, tmp_path / name / "inner") if p.is_file()).read_bytes()
        == b"new"
    )


@pytest.mark.parametrize(("name", "mode"), [("out.bin", 0o600), ("out.d", 0o750)])
@pytest.mark.posix
def test_overwriting_keeps_the_mode(name, mode, tmp_path):
    write(tmp_path / name, b"old")
    (tmp_path / name).chmod(mode)
    write(tmp_path / name, overwrite=True)
    assert (tmp_path / name).stat().st_mode & 0o777 == mode


@pytest.mark.parametrize("name", ["land.zarr", "land.tif", "land.png", "tileset.json"])
def test_a_locked_output_is_named_and_the_work_is_kept(name, tmp_path, cli, monkeypatch):
    def generate(folder, seed):
        return cli(
            "terrain", tmp_path / folder / name, "--size", 200, "--seed", seed, "--overwrite"
        )

    def held(source, target):
        if str(tmp_path / "out" / name) in (source, target) and next(refusals, False):
            raise PermissionError(errno.EACCES, "Access is denied", source)
        rename(source, target)

    generate("out", 1), generate("wanted", 2)
    before, rename, refusals = contents(tmp_path / "out"), os.replace, itertools.repeat(True)
    monkeypatch.setattr(replace, "PAUSES_WHILE_LOCKED", (0, 0))
    monkeypatch.setattr(os, "replace", held)
    assert f"Cannot replace {tmp_path / 'out' / name}: Access is denied" in generate("out", 2).err
    assert before.items() < contents(tmp_path / "out").items()
    refusals = iter([True, True])
    assert "done by an earlier run" in generate("out", 2).err
    assert contents(tmp_path / "out") == contents(tmp_path / "wanted")


def test_an_output_that_appears_during_the_run_is_not_replaced(tmp_path):
    with writing(tmp_path / "out.bin", None, overwrite=False, identity=1) as job:
        staged(job).write(b"new")
        (tmp_path / "out.bin").write_bytes(b"someone's")
        with pytest.raises(SplatflowError, match="already exists"):
            job.commit()
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"someone's"]


@pytest.mark.parametrize("name", ["in/scan.ply", "link.ply", "hard.ply", "linked/scan.ply", "in"])
@pytest.mark.posix
def test_an_input_is_never_replaced_under_any_name(name, tmp_path):
    (tmp_path / "in").mkdir()
    (scan := tmp_path / "in/scan.ply").write_bytes(b"input")
    (tmp_path / "link.ply").symlink_to(scan)
    (tmp_path / "hard.ply").hardlink_to(scan)
    (tmp_path / "linked").symlink_to(scan.parent)
    with pytest.raises(SplatflowError, match="an input"):
        write(tmp_path / name, inputs=[scan], overwrite=True)
    assert scan.read_bytes() == b"input"


@pytest.mark.parametrize("folder", ["out.d", "tiles"])
def test_a_folder_that_we_did_not_write_is_never_replaced(folder, tmp_path):
    (tmp_path / folder).mkdir()
    (tmp_path / folder / "thesis.txt").write_text("years of work")
    before = everything(tmp_path)
    with pytest.raises(SplatflowError, match=f"{folder} is (a folder that|in the way)"):
        write(tmp_path / "out.d", tiles=["a"], overwrite=True)
    assert everything(tmp_path) == before


def test_an_empty_folder_and_a_long_name_are_no_obstacle(tmp_path):
    (tmp_path / "out.d").mkdir()
    write(tmp_path / "out.d")
    write(tmp_path / ("ü" * 125))
    assert sorted(os.listdir(tmp_path)) == ["out.d", "ü" * 125]


def test_an_output_below_a_file(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(SplatflowError, match=r"Cannot .*file"):
        write(tmp_path / "file/out.bin")
    assert os.listdir(tmp_path) == ["file"]


def test_too_little_space_is_refused_before_the_work(tmp_path):
    free = shutil.disk_usage(tmp_path).free
    with writing(tmp_path / "out.bin", None, overwrite=False, identity=1) as job:
        job.execute(Plan([], id, output_bytes=free * 2 // 3))
        with pytest.raises(SplatflowError, match=r"Not enough disk space .* is free"):
            job.execute(Plan([], id, output_bytes=free * 2 // 3, scratch_bytes=free * 2 // 3))


def test_a_disk_that_fills_up_at_any_write(tmp_path, monkeypatch):
    write(out := tmp_path / "out.d", b"old", tiles=["a"])
    before, opened, room = everything(tmp_path), Location._opened, [0]

    def filling(location, flags):
        is_new = not os.path.exists(location.url) and location.url.startswith(str(tmp_path))
        file = opened(location, flags)
        room[0] -= is_new
        if is_new and room[0] < 0:
            file.close()
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return file

    monkeypatch.setattr(Location, "_opened", filling)
    resources, messages = Resources(workers=1, scratch=tmp_path / "scratch"), []
    while True:
        room[0] = len(messages)
        try:
            write(out, tiles=["b"], overwrite=True, resources=resources)
            break
        except SplatflowError as error:
            messages.append(str(error))
        assert everything(tmp_path) == before, messages[-1]
    assert len(messages) >= 10
    assert all("the disk is full" in message for message in messages)


@pytest.mark.skipif(os.name != "posix", reason="needs a limit on file sizes")
def test_a_write_that_the_system_refuses_gets_one_message(tmp_path):
    limited = (
        "import resource, sys; resource.setrlimit(resource.RLIMIT_FSIZE, (10**6, 10**6));"
        "from splatflow.cli.main import console; console()"
    )
    (tmp_path / "land.r16").write_text("earlier")
    arguments = ["terrain", tmp_path / "land.r16", "--size", "1024x1024", "--overwrite", "-q"]
    command = [sys.executable, "-c", limited, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1), done.stderr
    assert "the file is too large" in done.stderr
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]


@pytest.mark.parametrize("kind", [KeyboardInterrupt, ZeroDivisionError])
def test_running_tasks_end_before_the_clean_up(kind, tmp_path):
    started, failed = threading.Event(), threading.Event()

    def fail():
        started.wait(60)
        failed.set()
        raise kind

    def straggle(file):
        started.set()
        failed.wait(60)
        for number in range(200):
            (file / str(number)).write(b"late")

    def work():
        resources = Resources(workers=2, memory="1GB", scratch=tmp_path / "a/b")
        with writing(tmp_path / "c/d/out.bin", resources, overwrite=False, identity=1) as job:
            run_stage(job, "Writing", [Call(fail), Call(straggle, job.scratch)])

    with pytest.raises(kind):
        work()
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("step", range(4))
def test_ctrl_c_between_the_renames_of_a_commit(step, tmp_path, monkeypatch):
    write(tmp_path / "out.d", b"old", tiles=["a"])
    before, rename, steps = everything(tmp_path), os.rename, iter(range(99))

    def interrupted(source, target):
        if next(steps) == step:
            raise KeyboardInterrupt
        rename(source, target)

    monkeypatch.setattr(os, "replace", interrupted)
    with pytest.raises(KeyboardInterrupt):
        write(tmp_path / "out.d", tiles=["b"], overwrite=True)
    assert everything(tmp_path) == before


def test_two_runs_on_one_output(tmp_path):
    with writing(tmp_path / "out.bin", None, overwrite=False, identity=b"new") as first:
        staged(first).write(b"first")
        with pytest.raises(SplatflowError, match=rf"Another run \(process {os.getpid()} on .*out"):
            write(tmp_path / "out.bin")
        write(tmp_path / "other.bin")
        first.commit()
    assert sorted(os.listdir(tmp_path)) == ["other.bin", "out.bin"]
    assert (tmp_path / "out.bin").read_bytes() == b"first"


def test_a_run_whose_scratch_was_deleted_commits_nothing(tmp_path):
    with writing(tmp_path / "out.bin", None, overwrite=False, identity=1) as job:
        shutil.rmtree(tmp_path / ".out.bin.splatflow")
        staged(job).write(b"the second half")
        with pytest.raises(SplatflowError, match="lost its scratch"):
            job.commit()
    assert not os.listdir(tmp_path)
