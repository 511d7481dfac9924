"""A killed run leaves no output, and the same command carries on from its finished tasks."""

import os
import re
import shutil
import signal
from collections import Counter

import pytest

from tests.support import traps
from tests.support.outputs import contents, contents_on_s3, visible


@pytest.fixture
def tight(jobs, cli, tmp_path):
    """Flags for the least memory that will do, with which the sort goes through scratch."""
    refusal = cli(*jobs.command("standard", tmp_path / "out"), "--memory", "1MB").err
    return "--memory", re.search(r"at least (\d+MB)", refusal)[1]


def kill_in_each_stage(command, folder, after_kill):
    """Kill a command in a later stage each time. Return the stages, and those with redone tasks."""
    stages, planned, finished, redone = [], {}, Counter(), Counter()
    while True:
        run = traps.attempt(command, folder, traps.stop_in_stage, stages)
        for stage, tasks in run.submitted.items():
            redone[stage] += tasks - (planned.setdefault(stage, tasks) - finished[stage])
        finished += run.finished
        if run.stopped_in is None:
            assert run.status == 0, run.err
            return stages, set(+redone)
        assert run.status == -signal.SIGKILL
        stages.append(run.stopped_in)
        after_kill(run.stopped_in)


@pytest.mark.parametrize(
    ("job", "stages"),
    [
        ("compressed", ["surveying", "sorting", "encoding"]),
        ("decimated", ["surveying", "sorting", "merging", "writing"]),
        ("tileset", ["meshing", "joining"]),
    ],
)
@pytest.mark.slow
def test_killed_in_each_stage_on_a_cluster(job, stages, jobs, cluster, tmp_path):
    out, scratch = tmp_path / "out", tmp_path / "scratch"

    def after_kill(_):
        cluster.wait_until_idle()
        assert not visible(contents(out))

    command = [*jobs.command(job, out), "--scheduler", cluster.address, "--scratch", scratch]
    assert kill_in_each_stage(command, tmp_path, after_kill) == (stages, set())
    assert contents(out) == jobs.expected(job)
    assert not contents(scratch)


@pytest.mark.parametrize(
    ("job", "is_tight", "redone"),
    [
        ("standard", True, set()),
        ("spz", True, set()),
        ("picture", False, set()),
        # What was held in memory, and tiles that may have changed since.
        ("spz", False, {"encoding", "compressing"}),
        ("store", False, {"sorting"}),
        ("audit", False, {"measuring"}),
    ],
)
def test_killed_in_each_stage_on_one_machine(job, is_tight, redone, tight, jobs, tmp_path):
    out, flags = tmp_path / "out", tight if is_tight else ()
    if is_tight and job == "spz":  # Compressing it needs more than that.
        flags = "--memory", "310MB"

    def after_kill(_):
        assert not visible(contents(out))

    stages, again = kill_in_each_stage([*jobs.command(job, out), *flags], tmp_path, after_kill)
    assert stages
    assert again == redone
    assert contents(out) == jobs.expected(job)


@pytest.mark.parametrize(("job", "last"), [("standard", "uploading"), ("store", "publishing")])
@pytest.mark.slow
def test_killed_in_each_stage_on_s3(job, last, jobs, s3, cluster_on_s3, tmp_path):
    def after_kill(stage):
        cluster_on_s3.wait_until_idle()
        names = visible(dict.fromkeys(name.removeprefix("out/") for name in s3.names("out/")))
        # Objects appear one at a time, but no store opens without its manifest.
        assert "scan.zarr/zarr.json" not in names if stage == "publishing" else not names

    command = [*jobs.command(job, s3.url("out")), "--scheduler", cluster_on_s3.address]
    stages, redone = kill_in_each_stage(command, tmp_path, after_kill)
    assert (stages, redone) == (["surveying", "sorting", "writing", last], set())
    assert contents_on_s3(s3, "out") == jobs.expected(job)
    assert not s3.open_uploads()


@pytest.fixture
def killed(jobs, tmp_path):
    """Kill a command in its last stage, when it has sorted its own copy of the scan."""

    def kill(*flags, how=signal.SIGKILL):
        scan = shutil.copy(jobs.scan, tmp_path)
        command = jobs.command("standard", tmp_path / "out", scan)
        passing = ["surveying", "sorting"]
        run = traps.attempt([*command, *flags], tmp_path, traps.stop_in_stage, passing, how)
        assert run.stopped_in == "writing", run.err
        return command, run

    return kill


def stages_of_rerun(command, folder):
    run = traps.attempt(command, folder)
    assert run.status == 0, run.err
    return list(run.submitted)


def test_sigterm_keeps_scratch(killed, tight, jobs, tmp_path):
    command, run = killed(*tight, how=signal.SIGTERM)
    assert run.status == -signal.SIGTERM
    assert stages_of_rerun([*command, *tight], tmp_path) == ["writing"]
    assert contents(tmp_path / "out") == jobs.expected("standard")


@pytest.mark.parametrize("on_cluster", [False, True])
def test_ctrl_c_leaves_nothing(on_cluster, killed, tight, tmp_path, request):
    cluster = request.getfixturevalue("cluster") if on_cluster else None
    flags = ("--scheduler", cluster.address) if cluster else tight
    _, run = killed(*flags, "--scratch", tmp_path / "scratch", how=signal.SIGINT)
    if cluster:
        cluster.wait_until_idle()
    assert (run.status, run.err.splitlines()[-1]) == (130, "splatflow: interrupted")
    assert not (tmp_path / "out").exists()
    assert not (tmp_path / "scratch").exists()


@pytest.mark.parametrize(
    ("before", "after", "stages"),
    [
        (None, ("--memory", "2GB"), ["writing"]),
        (("--memory", "2GB"), None, ["surveying", "sorting", "writing"]),
        # The plan's tasks still fit, but the runs no longer fit beside them in memory.
        (("--memory", "450MB", "--workers", 2), ("--memory", "351MB"), ["sorting", "writing"]),
    ],
)
def test_a_rerun_with_another_budget(before, after, stages, killed, tight, jobs, tmp_path):
    command, _ = killed(*(before or tight))
    assert stages_of_rerun([*command, *(after or tight)], tmp_path) == stages
    assert contents(tmp_path / "out") == jobs.expected("standard")


@pytest.mark.parametrize("change", ["input", "option", "scratch"])
def test_a_change_starts_afresh_and_clears_the_old_work(change, killed, tight, jobs, cli, tmp_path):
    command, _ = killed(*tight, "--scratch", tmp_path / "scratch")
    scan = tmp_path / "scan.ply"
    if change == "input":
        # The same size and modification time, as a careless copy would leave.
        before = scan.stat()
        scan.write_bytes(scan.read_bytes()[:-68] + bytes(68))
        os.utime(scan, ns=(before.st_atime_ns, before.st_mtime_ns))
    command += ["--order", "tight"] if change == "option" else []
    scratch = tmp_path / ("other" if change == "scratch" else "scratch")
    assert stages_of_rerun([*command, *tight, "--scratch", scratch], tmp_path)[0] == "surveying"
    assert cli(*command[:2], tmp_path / "fresh/scan.ply", *command[3:]).status == 0
    assert contents(tmp_path / "out") == contents(tmp_path / "fresh")
    assert not contents(tmp_path / "scratch")


def test_forgetting_overwrite_does_not_cost_the_finished_work(killed, tight, jobs, cli, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/scan.ply").write_text("earlier")
    command, _ = killed(*tight, "--overwrite")
    assert "already exists" in cli(*command, *tight).err
    assert (tmp_path / "out/scan.ply").read_text() == "earlier"
    assert stages_of_rerun([*command, *tight, "--overwrite"], tmp_path) == ["writing"]
    assert contents(tmp_path / "out") == jobs.expected("standard")


@pytest.mark.parametrize("name", ["land.r16", "land.zarr", "tileset.json"])
@pytest.mark.parametrize("replacing", [False, True])
@pytest.mark.slow
def test_killed_at_each_step_of_a_commit(name, replacing, cli, tmp_path):
    def command(folder, seed):
        return ["terrain", tmp_path / folder / name, "--size", "33x33", "--seed", seed]

    assert cli(*command("old", 1)).status == cli(*command("new", 2)).status == 0
    old, new = contents(tmp_path / "old"), contents(tmp_path / "new")
    # Up to four renames, then the first deletions of the clean-up.
    for step in range(1, 7 if replacing else 4):
        out = tmp_path / str(step)
        if replacing:
            shutil.copytree(tmp_path / "old", out)
        arguments = [*command(out, 2), *(["--overwrite"] if replacing else [])]
        assert traps.attempt(arguments, tmp_path, traps.stop_in_commit, step).stopped_in
        if whole := (out / name).exists():
            assert visible(contents(out)) in (visible(old), visible(new))
        assert cli(*arguments, *(["--overwrite"] if whole else [])).status == 0
        assert contents(out) == new
