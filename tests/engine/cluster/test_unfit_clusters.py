"""Clusters that cannot do the work say why, early, and cost no finished work."""

import time

import pytest

import splatflow
from splatflow.engine import cluster as cluster_module
from splatflow.engine import on_worker
from splatflow.engine.calls import Call
from splatflow.engine.runner import Runner
from splatflow.engine.workspace.workspace import Workspace
from splatflow.storage.location import Location
from tests.support import traps
from tests.support.dask_cluster import DaskCluster
from tests.support.jobs import run_stage
from tests.support.outputs import contents, visible
from tests.support.processes import HOST, free_ports, stop
from tests.support.proxy import LoopbackServer, QuietHandler

OTHER_VERSION = "import splatflow.core.version as module; module.__version__ = '0.0.1'"
NOT_INSTALLED = "import sys; sys.modules['splatflow'] = None"


def refused(outcome, *words):
    assert outcome.status == 1, outcome.err
    message = outcome.err.splitlines()[-1]
    assert message.startswith("splatflow: error: ")
    assert all(word in message for word in words), message
    return message


def test_an_unreachable_scheduler(jobs, cli, tmp_path, monkeypatch):
    monkeypatch.setattr(cluster_module, "CONNECT_SECONDS", 0.3)
    command = jobs.command("compressed", tmp_path / "out")
    with LoopbackServer(QuietHandler) as not_a_scheduler:
        ports = [*free_ports(1), not_a_scheduler.server_port]
        for address in [*(f"tcp://{HOST}:{port}" for port in ports), f"tpc://{HOST}:{ports[0]}"]:
            refused(cli(*command, "--scheduler", address), "Cannot reach the scheduler", address)
    assert not list(tmp_path.iterdir())


def test_no_workers_then_a_lost_cluster_then_a_new_one(jobs, cluster, cli, tmp_path, monkeypatch):
    out, expected = tmp_path / "out", jobs.expected("compressed")
    command = jobs.command("compressed", out)
    for limit in ("FIRST_WORKER", "REPLACEMENT_WORKER"):
        monkeypatch.setattr(cluster_module, f"{limit}_SECONDS", 0.3)
    with DaskCluster(tmp_path) as doomed, monkeypatch.context() as patch:
        flags = "--scheduler", doomed.address
        refused(cli(*command, *flags), "has no workers", f"dask worker {doomed.address}")
        assert not out.exists()

        victims = {"sorting": doomed.add_workers()[0], "encoding": doomed.scheduler}
        traps.before_each_stage(
            patch, lambda stage, *_: stage in victims and stop(victims.pop(stage))
        )
        refused(cli(*command, *flags), "has had no workers", "run the same command again")
        doomed.add_workers()
        refused(cli(*command, *flags), "Lost the scheduler", "run the same command again")
    assert not visible(contents(out))

    stages = []
    traps.before_each_stage(monkeypatch, lambda stage, *_: stages.append(stage))
    assert cli(*command, "--scheduler", cluster.address).status == 0
    assert stages == ["encoding"]
    assert contents(out) == expected


def test_a_worker_of_another_version(jobs, cluster, cli, tmp_path, monkeypatch):
    words = "has splatflow 0.0.1"
    expected, fit, late = jobs.expected("compressed"), cluster.workers(), []
    command = [*jobs.command("compressed", tmp_path), "--scheduler", cluster.address]
    stages = []

    def join(stage, *_):
        stages.append(stage)
        if stage == "sorting" and not late:
            late.extend(traps.join_for_next_stage(monkeypatch, cluster, preload=OTHER_VERSION))

    traps.before_each_stage(monkeypatch, join)
    try:
        joined_late = cli(*command)
        (address,) = set(cluster.workers()) - set(fit)
        refused(joined_late, address, words, "run the same command again")
        stages.clear()
        refused(cli(*command), address, words)
        assert not stages
    finally:
        cluster.remove_workers(late)
    assert cli(*command).status == 0
    assert "surveying" not in stages
    assert contents(tmp_path) == expected


def test_a_worker_without_splatflow(jobs, cluster, cli, tmp_path):
    fit, unfit = cluster.workers(), cluster.add_workers(preload=NOT_INSTALLED)
    try:
        (address,) = set(cluster.workers()) - set(fit)
        outcome = cli(*jobs.command("compressed", tmp_path), "--scheduler", cluster.address)
    finally:
        cluster.remove_workers(unfit)
    refused(outcome, address, "does not have splatflow")
    assert not list(tmp_path.iterdir())


# Every process has a `memory://` of its own, as every host has its own disk.
def test_an_input_that_workers_cannot_see(jobs, cluster, cli, tmp_path):
    scan = Location.of("memory://private/scan.ply")
    scan.write(jobs.scan.read_bytes())
    outcome = cli(*jobs.command("store", tmp_path, scan.url), "--scheduler", cluster.address)
    scan.remove()
    refused(outcome, cluster.workers()[0][:15], "cannot see memory://private/scan.ply")
    assert len(outcome.err.splitlines()) == 1
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("job", ["store", "decimated"])
def test_scratch_that_workers_cannot_see(job, jobs, cluster, cli, tmp_path):
    flags = "--scheduler", cluster.address, "--scratch", "memory://private"
    outcome = cli(*jobs.command(job, tmp_path), *flags)
    refused(outcome, "The worker at", "cannot see memory://private.", "--scratch")
    assert len(outcome.err.splitlines()) == 1
    assert not list(tmp_path.iterdir())
    assert not Location.of("memory://private").files()


def test_a_staged_input_that_workers_cannot_see(jobs, cluster, tmp_path):
    here = splatflow.Resources(scratch="memory://private")
    few = splatflow.open_cloud(jobs.scan).isel(splat=slice(999))
    few = splatflow.decimate(few, count=99, resources=here)
    there = splatflow.Resources(scheduler=cluster.address)
    with pytest.raises(splatflow.SplatflowError, match=r"cannot see memory.*An earlier step"):
        splatflow.write_cloud(few, tmp_path / "few.ply", resources=there)


def test_a_task_checks_that_its_own_worker_sees_scratch(cluster, tmp_path):
    resources = splatflow.Resources(scheduler=cluster.address, scratch=tmp_path)

    def work():
        with Workspace(resources, identity=1) as stash:
            next(tmp_path.rglob("shared")).unlink()
            run_stage(stash, "Writing", [Call(abs, -1)])

    with pytest.raises(splatflow.SplatflowError, match=f"The worker at .* cannot see {tmp_path}"):
        work()


def test_another_file_of_the_same_name_is_noticed(jobs):
    sight = on_worker.SharedPath(Location.of(jobs.scan), 12, "scan.ply", "")
    assert "sees another scan.ply" in on_worker.path_problem([sight])


def test_threads_take_turns_where_memory_is_short(cluster, tmp_path):
    def hold(number):
        mark = tmp_path / str(number)
        mark.touch()
        time.sleep(0.05)
        together = len(list(tmp_path.iterdir()))
        mark.unlink()
        return together

    def most_at_once(task_bytes):
        resources = splatflow.Resources(scheduler=cluster.address, memory="600MB")
        with Runner(resources) as runner:
            calls = [Call(hold, number) for number in range(24)]
            return max(run_stage(runner, "Holding", calls, task_bytes=task_bytes))

    wide = cluster.add_workers(threads=12)
    try:
        # One on each of the three workers.
        assert most_at_once(200 * 10**6) <= 3
        with pytest.raises(splatflow.SplatflowError, match="600 MB is too small"):
            most_at_once(400 * 10**6)
    finally:
        cluster.remove_workers(wide)
