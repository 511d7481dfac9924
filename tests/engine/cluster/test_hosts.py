"""The three jobs on hosts that share a network and a bucket, and no folder."""

import uuid

import pytest

from tests.support import host_faults, hosts, traps
from tests.support.outputs import contents_on_s3
from tests.support.outside import absent
from tests.support.s3 import Folder, Server

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

# dask gives up on a silent host after 30 s by default.
SILENCE = 11


@pytest.fixture(scope="module")
def site(jobs, tmp_path_factory):
    if not hosts.can_be_made():
        absent("several hosts need root on Linux, with iproute2, nftables and SeaweedFS")
    impatient = {"DASK_DISTRIBUTED__COMM__TIMEOUTS__TCP": f"{SILENCE}s"}
    with hosts.network(tmp_path_factory.mktemp("hosts"), environment=impatient) as (made, storage):
        inputs = Folder(Server(None, storage, checks_keys=True), "inputs/")
        tiles = [path for path in (jobs.folder / "tileset").rglob("*") if path.is_file()]
        for path in (jobs.scan, *tiles):
            made.on_client(inputs.put, path.relative_to(jobs.folder).as_posix(), path.read_bytes())
        yield made, inputs


@pytest.fixture
def run(site, jobs, tmp_path, monkeypatch):
    """Run a job under a fault, check its bytes, and return the stages that the victim met."""
    made, inputs = site
    for name, value in hosts.ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    victim = made.folder / host_faults.VICTIM
    for mark in victim.glob("*.mark"):
        mark.unlink()

    def run(job, fault, *args):
        own = Folder(inputs.server, f"{uuid.uuid4().hex[:8]}/")
        command = jobs.command(job, own.url("out"), inputs.url("scan.ply"), inputs.url("tileset"))
        outcome = traps.attempt(
            [*command, "--scheduler", hosts.SCHEDULER], tmp_path, fault, made, *args
        )
        assert outcome.status == 0, outcome.err
        # A task that was given up on may write once its link is back.
        made.on_client(host_faults.staff, made)
        assert made.on_client(contents_on_s3, own, "out") == jobs.expected(job)
        assert not made.on_client(own.open_uploads)
        return {mark.stem for mark in victim.glob("*.mark")}, set(outcome.submitted)

    return run


@pytest.mark.parametrize("job", ["spz", "decimated", "streamed", "picture", "geotiff"])
def test_hosts_write_what_one_machine_does(job, run):
    _, stages = run(job, host_faults.none)
    assert stages


@pytest.mark.parametrize("job", ["compressed", "tileset", "audit"])
@pytest.mark.parametrize(
    "fault",
    [
        pytest.param([host_faults.power_cut_in_each_stage], id="power cut"),
        pytest.param([host_faults.link_cut_in_each_stage, 3], id="link cut briefly"),
        pytest.param([host_faults.link_cut_in_each_stage, 2 * SILENCE], id="link cut for long"),
        pytest.param([host_faults.late_host], id="late host"),
    ],
)
def test_a_fault_in_each_stage_changes_no_byte(job, fault, run):
    met, stages = run(job, *fault)
    assert met == stages


def test_a_local_path_is_refused_at_once(site, tmp_path, jobs):
    made, _ = site
    (scan := made.folder / "client/scan.ply").write_bytes(jobs.scan.read_bytes())
    command = ["convert", scan, tmp_path / "scan.zarr", "--scheduler", hosts.SCHEDULER]
    outcome = traps.attempt(command, tmp_path, host_faults.none, made)
    assert outcome.status == 1
    assert "The worker at tcp://10.77.0." in outcome.err
    assert str(scan) in outcome.err
