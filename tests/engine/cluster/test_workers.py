"""The three jobs on a real cluster, whose workers die and join."""

import socket
import socketserver
import threading
from contextlib import nullcontext, suppress

import dask
import distributed
import numpy as np
import pytest

import splatflow
from splatflow.engine.cluster import Cluster
from tests.support import traps
from tests.support.outputs import contents
from tests.support.processes import HOST


@pytest.mark.parametrize(
    "job", ["compressed", "store", "spz", "decimated", "heights", "geotiff", "tileset", "audit"]
)
def test_a_cluster_writes_what_a_local_run_does(job, jobs, cluster, cli, tmp_path):
    outcome = cli(*jobs.command(job, tmp_path), "--scheduler", cluster.address)
    assert outcome.status == 0, outcome.err
    assert contents(tmp_path) == jobs.expected(job)


@pytest.mark.parametrize(
    ("job", "stages"),
    [
        ("compressed", {"surveying", "sorting", "encoding"}),
        ("tileset", {"meshing", "joining"}),
        ("audit", {"measuring"}),
    ],
)
@pytest.mark.slow
def test_a_worker_is_killed_in_each_stage(job, stages, jobs, cluster, cli, tmp_path, monkeypatch):
    expected, marks = jobs.expected(job), tmp_path / "marks"
    marks.mkdir()

    def plant(stage, graph, keys):
        traps.wrap(graph, keys[len(keys) // 2], traps.die_once, marks / stage)

    traps.before_each_stage(monkeypatch, plant)
    outcome = cli(*jobs.command(job, tmp_path / "out"), "--scheduler", cluster.address)
    assert outcome.status == 0, outcome.err
    assert {mark.name for mark in marks.iterdir()} >= stages
    assert contents(tmp_path / "out") == expected


@pytest.mark.parametrize("job", ["store", "heights", "audit"])
@pytest.mark.slow
def test_a_worker_joins_late(job, jobs, cluster, cli, tmp_path, monkeypatch):
    expected, late = jobs.expected(job), []
    (seen := tmp_path / "processes").mkdir()

    def join(stage, graph, keys):
        if not late:
            # Its many threads and small limit are not what the plan was made for.
            late.extend(traps.join_for_next_stage(monkeypatch, cluster, threads=16, memory="700MB"))
        for key in list(graph):
            traps.wrap(graph, key, traps.note_process, seen)

    traps.before_each_stage(monkeypatch, join)
    try:
        outcome = cli(*jobs.command(job, tmp_path / "out"), "--scheduler", cluster.address)
    finally:
        cluster.remove_workers(late)
    assert outcome.status == 0, outcome.err
    assert (seen / str(late[0].pid)).exists()
    assert contents(tmp_path / "out") == expected


def test_hosts_that_share_a_disk_do_not_share_a_file(jobs, cluster, cli, tmp_path, monkeypatch):
    connect = Cluster.__init__

    def on_many_hosts(self, resources):
        connect(self, resources)
        self.on_this_machine = False

    monkeypatch.setattr(Cluster, "__init__", on_many_hosts)
    outcome = cli(*jobs.command("standard", tmp_path), "--scheduler", cluster.address)
    assert "Joining: done" in outcome.err
    assert contents(tmp_path) == jobs.expected("standard")


def test_an_active_client_is_used_and_left_open(jobs, cluster, tmp_path):
    def on_a_worker(block):
        distributed.get_worker()
        return block

    cloud = splatflow.open_cloud(jobs.scan)
    cloud["sh_dc"].data = cloud["sh_dc"].data.map_blocks(
        on_a_worker, meta=cloud["sh_dc"].data._meta
    )
    with distributed.Client(cluster.address) as client:
        splatflow.write_cloud(cloud, tmp_path / "scan.compressed.ply")
        assert client.submit(sum, [1, 2]).result() == 3
    assert contents(tmp_path) == jobs.expected("compressed")


def test_persisted_inputs(jobs, cluster, tmp_path):
    land = splatflow.heightfield(300, 200, seed=1, domain=splatflow.Domain(0, 99), chunks=128) + 1
    splatflow.write_terrain(land, tmp_path / "local/land.zarr")
    with distributed.Client(cluster.address):
        cloud = splatflow.open_cloud(jobs.scan).persist()
        splatflow.write_cloud(cloud, tmp_path / "cloud/scan.compressed.ply")
        splatflow.write_terrain(land.persist(), tmp_path / "cluster/land.zarr")
    assert contents(tmp_path / "cloud") == jobs.expected("compressed")
    assert contents(tmp_path / "cluster") == contents(tmp_path / "local")


def test_a_task_that_fails_once_is_retried(jobs, cluster, cli, tmp_path, monkeypatch):
    def fail_once(run, mark):
        if not mark.exists():
            mark.touch()
            raise ConnectionResetError
        return run()

    expected = jobs.expected("compressed")
    traps.before_each_stage(
        monkeypatch,
        lambda stage, graph, keys: traps.wrap(graph, keys[0], fail_once, tmp_path / stage),
    )
    assert (
        cli(*jobs.command("compressed", tmp_path / "out"), "--scheduler", cluster.address)[0] == 0
    )
    assert (tmp_path / "sorting").exists()
    assert contents(tmp_path / "out") == expected


@pytest.mark.parametrize("kind", [ZeroDivisionError, TimeoutError])
def test_a_users_error_comes_back_and_nothing_is_left(kind, jobs, cluster, tmp_path):
    def broken(block):
        raise kind("the user's own step")

    cloud = splatflow.open_cloud(jobs.scan)
    cloud["sh_dc"].data = cloud["sh_dc"].data.map_blocks(broken, meta=cloud["sh_dc"].data._meta)
    resources = splatflow.Resources(scheduler=cluster.address)
    with pytest.raises((kind, splatflow.SplatflowError), match="the user's own step"):
        splatflow.write_cloud(cloud, tmp_path / "scan.zarr", resources=resources)
    assert not list(tmp_path.iterdir())


def test_no_splat_data_passes_through_the_client(jobs, cluster, cli, tmp_path):
    carried = []

    def pump(source, target):
        with suppress(OSError):
            while data := source.recv(65536):
                carried.append(len(data))
                target.sendall(data)
            target.shutdown(socket.SHUT_WR)

    class Tunnel(socketserver.BaseRequestHandler):
        def handle(self):
            with socket.create_connection((HOST, int(cluster.address.split(":")[-1]))) as scheduler:
                threading.Thread(target=pump, args=(scheduler, self.request), daemon=True).start()
                pump(self.request, scheduler)

    with socketserver.ThreadingTCPServer((HOST, 0), Tunnel) as tunnel:
        tunnel.daemon_threads = True
        threading.Thread(target=tunnel.serve_forever, args=(0.02,), daemon=True).start()
        address = f"tcp://{HOST}:{tunnel.server_address[1]}"
        outcome = cli(*jobs.command("standard", tmp_path), "--scheduler", address)
        tunnel.shutdown()
    assert outcome.status == 0, outcome.err
    # The grid's sample of positions comes back, and its size does not grow with the cloud.
    assert 0 < sum(carried) < jobs.scan.stat().st_size / 10


@pytest.mark.parametrize("annotated", ["a step", "a shared step", "the call"])
@pytest.mark.slow
def test_annotations_choose_the_worker(annotated, jobs, cluster, tmp_path):
    def only_with_a_gpu(block):
        assert distributed.get_worker().state.total_resources == {"GPU": 1}
        return block

    def asking(here):
        return dask.annotate(resources={"GPU": 1}) if here else nullcontext()

    cloud = splatflow.open_cloud(jobs.scan).chunk(splat=10_000)
    with asking(annotated != "the call"):
        colour = cloud.sh_dc.data.map_blocks(only_with_a_gpu, meta=np.empty((0, 0), "f4"))
    if annotated == "a shared step":
        colour = cloud.sh_dc.data + 0 * colour.max()
    cloud["sh_dc"].data = colour
    resources = splatflow.Resources(scheduler=cluster.address)
    with_a_gpu = cluster.add_workers(resources="GPU=1")
    try:
        with asking(annotated == "the call"):
            splatflow.write_cloud(cloud, tmp_path / "scan.compressed.ply", resources=resources)
    finally:
        cluster.remove_workers(with_a_gpu)
    assert contents(tmp_path) == jobs.expected("compressed")
