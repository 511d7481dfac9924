"""Inputs, scratch and outputs on a real S3 server, reached through a proxy that injects faults."""

import gc
import itertools
import os
import subprocess
import sys

import pytest
import s3fs

import splatflow
from splatflow.core.sizes import MIB
from splatflow.engine.workspace.claim import BusyError, Claim
from splatflow.engine.workspace.folders import remove_if_dead
from splatflow.storage import connection
from splatflow.storage.location import Location
from splatflow.storage.upload import Upload
from tests.support import traps
from tests.support.jobs import staged, writing
from tests.support.outputs import contents, contents_on_s3
from tests.support.processes import HOST, free_ports
from tests.support.proxy import FAULTS
from tests.support.s3 import BUCKET, KEY, SECRET


@pytest.fixture(autouse=True)
def _no_pauses(monkeypatch):
    monkeypatch.setattr(
        connection, "PAUSES_BETWEEN_TRIES", [0] * len(connection.PAUSES_BETWEEN_TRIES)
    )


@pytest.fixture
def run(jobs, s3, cli):
    """Run a job with its input, scratch and output on S3."""

    def run_job(job, *flags):
        scan = s3.put("in/scan.ply", jobs.scan.read_bytes())
        for path in jobs.expected("tileset") if job == "audit" else ():
            s3.put(f"tileset/{path}", (jobs.folder / "tileset" / path).read_bytes())
        command = jobs.command(job, s3.url("out"), scan, s3.url("tileset"))
        return cli(*command, "--scratch", s3.url("scratch"), *flags)

    return run_job


def assert_done(outcome, expected, s3):
    assert outcome.status == 0, outcome.err
    assert contents_on_s3(s3, "out") == expected
    gc.collect()  # A step's scratch lives as long as its result.
    assert not s3.names("scratch/")
    assert not s3.open_uploads()


def every(nth):
    """Spoil every `nth` request, with each kind of fault in turn."""
    faults = itertools.cycle([each for fault in FAULTS for each in [*[None] * (nth - 1), fault]])
    return lambda request: next(faults)


@pytest.mark.parametrize("job", ["standard", "store", "decimated", "picture", "tileset", "audit"])
@pytest.mark.slow
def test_a_cluster_on_faulty_s3_writes_what_a_local_run_does(job, run, jobs, s3, cluster_on_s3):
    s3.server.proxy.fault = every(7)
    assert_done(run(job, "--scheduler", cluster_on_s3.address), jobs.expected(job), s3)
    assert set(s3.server.proxy.injected) == set(FAULTS)
    assert SECRET not in cluster_on_s3.logs()


@pytest.mark.parametrize("job", ["compressed", "spz", "heights", "geotiff"])
def test_one_machine_on_s3_writes_what_a_local_run_does(job, run, jobs, s3):
    assert_done(run(job), jobs.expected(job), s3)


@pytest.mark.parametrize("fault", ["error", "lose answer"])
def test_every_change_survives_a_fault_on_its_first_try(fault, run, jobs, s3):
    seen = set()

    def on_first_try(request):
        if request.method != "GET" and request not in seen:
            seen.add(request)
            return fault
        return None

    s3.server.proxy.fault = on_first_try
    assert_done(run("standard"), jobs.expected("standard"), s3)
    assert any("out/scan.ply?" in path and "partNumber=3" in path for _, path, _ in seen)


def test_a_worker_is_killed_while_uploading(run, jobs, s3, cluster_on_s3, tmp_path, monkeypatch):
    def plant(stage, graph, keys):
        if stage == "uploading":
            traps.wrap(graph, keys[1], traps.die_once, tmp_path / stage)

    expected = jobs.expected("standard")
    traps.before_each_stage(monkeypatch, plant)
    assert_done(run("standard", "--scheduler", cluster_on_s3.address), expected, s3)
    assert (tmp_path / "uploading").exists()


def test_a_store_on_s3_opens_again(run, jobs, s3, cli, tmp_path):
    assert run("store").status == 0
    assert cli(*jobs.command("compressed", tmp_path, s3.url("out/*.zarr"))).status == 0
    assert contents(tmp_path) == jobs.expected("compressed")


@pytest.mark.parametrize(
    ("job", "method", "part"),
    [
        ("standard", "PUT", "partNumber=2"),
        ("standard", "POST", "out/scan.ply?uploadId"),
        ("heights", "PUT", "out/land.zarr/zarr.json"),
        ("tileset", "PUT", "out/tiles/1"),
    ],
)
def test_a_failed_run_leaves_no_object_and_no_open_upload(job, method, part, run, s3):
    s3.server.proxy.fault = lambda seen: seen.method == method and part in seen.path and "error"
    outcome = run(job)
    assert outcome.status == 1
    assert outcome.err.splitlines()[-1].startswith("splatflow: error: Cannot ")
    assert s3.names() == ["in/scan.ply"]
    assert not s3.open_uploads()


def write_folder(s3, files, overwrite=True):
    """Write `out/root.json`, and `out/tiles/` with these files."""
    with writing(s3.url("out/root.json"), None, overwrite=overwrite, identity=files) as job:
        for name, data in files.items():
            (job.output.staging / "tiles" / name).write(data)
        staged(job).write(repr(files).encode())
        job.commit()
    return contents_on_s3(s3, "out")


def test_replacing_a_folder_removes_its_old_files_and_no_others(s3):
    s3.put("out/notes.txt", b"mine")
    write_folder(s3, {"a": b"1", "b[0]": b"2"})
    with pytest.raises(splatflow.SplatflowError, match="already exists"):
        write_folder(s3, {"a": b"3"}, overwrite=False)
    assert set(write_folder(s3, {"a": b"3"})) == {
        "notes.txt",
        "root.json",
        "tiles/a",
        ".root.json.splatflow-files",
    }
    assert s3.get("out/tiles/a") == b"3"


def test_a_folder_that_we_did_not_write_is_not_replaced(s3):
    s3.put("out/tiles/mine", b"mine")
    with pytest.raises(splatflow.SplatflowError, match="tiles is in the way"):
        write_folder(s3, {"a": b"1"})
    assert s3.names() == ["out/tiles/mine"]


def test_a_failed_replacement_brings_the_earlier_output_back(s3):
    earlier = write_folder(s3, {"a": b"1", "b": b"2"})
    s3.server.proxy.fault = lambda seen: seen.path.endswith("/out/tiles/c") and "deny"
    with pytest.raises(splatflow.SplatflowError, match="denied"):
        write_folder(s3, {"a": b"3", "c": b"4"})
    assert contents_on_s3(s3, "out") == earlier


@pytest.mark.parametrize("then", ["rerun", "sweep"])
def test_an_outage_in_a_replacement_loses_neither_output(then, s3):
    earlier, proxy = write_folder(s3, {"a": b"1", "b": b"2"}), s3.server.proxy
    proxy.fault = lambda seen: (proxy.injected or seen.path.endswith("/out/tiles/c")) and "drop"
    with (
        pytest.warns(splatflow.SplatflowWarning, match="Run the same command again"),
        pytest.raises(splatflow.SplatflowError),
    ):
        write_folder(s3, {"a": b"3", "c": b"4"})
    assert "out/root.json" not in s3.names()
    proxy.reset()
    if then == "sweep":
        remove_if_dead(Location(s3.url("out/.root.json.splatflow")), -60)
        assert contents_on_s3(s3, "out") == earlier
    else:
        assert len(write_folder(s3, {"a": b"3", "c": b"4"})) == 4
        assert (s3.get("out/tiles/a"), s3.get("out/tiles/c")) == (b"3", b"4")


def test_a_killed_runs_uploads_go_when_it_is_not_resumed(jobs, s3, cli, tmp_path):
    command = jobs.command("standard", s3.url("out"))
    passing = ["surveying", "sorting", "writing"]
    assert traps.attempt(command, tmp_path, traps.stop_in_stage, passing).stopped_in == "uploading"
    Upload.begin(Location(s3.url("out/.scan.ply.splatflow/left-by-a-task")))
    assert len(s3.open_uploads()) == 2
    splatflow.write_cloud(splatflow.open_cloud(jobs.scan).isel(splat=slice(9)), command[2])
    assert (s3.names(), s3.open_uploads()) == (["out/scan.ply"], [])


def test_a_scripts_scratch_goes_when_it_ends(s3):
    script = f"""
import fsspec.asyn, splatflow
from splatflow.engine.workspace.workspace import Workspace

held = []
for _ in range(2):
    with Workspace(splatflow.Resources(scratch="{s3.url()}"), identity=1) as stash:
        (stash.scratch / "staged").write(bytes(10**5))
    held.append(stash)

async def drop():
    del held[0]

# The garbage collector may run on any thread, even the one that serves requests.
fsspec.asyn.sync(fsspec.asyn.get_loop(), drop)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True)
    assert any(path.endswith("/staged") for _, path, _ in s3.server.proxy.requests)
    assert (s3.names(), done.stderr) == ([], b"")


def test_only_one_run_wins_a_claim(s3):
    folder = Location(s3.url("splatflow-0123456789abcdef"))
    claim = Claim(folder, "working", resumable=True)
    with pytest.raises(BusyError):
        Claim(folder, "working", resumable=True)
    with pytest.raises(FileExistsError):
        (folder / "claim-1.json").write(b"a rival that looked at the same moment", exclusive=True)
    claim.remove()
    assert not s3.names()


@pytest.mark.parametrize("size", [0, 1, 8 * MIB, 16 * MIB + 1])
def test_objects_of_any_size_go_there_and_back(size, s3, tmp_path):
    data, there = os.urandom(size), Location(s3.url("a b+ü#%.bin"))
    there.write(data[: size // 3], b"", data[size // 3 :])
    assert s3.get("a b+ü#%.bin") == there.read() == data
    assert (there.read(size, size + 9), there.read(size // 2)) == (b"", data[size // 2 :])
    there.copy_to(here := Location.of(tmp_path / "copy"))
    here.copy_to(Location(s3.url("again")))
    assert s3.get("again") == data


def assert_refused(outcome, words):
    assert outcome.status == 1
    assert len(outcome.err.splitlines()) == 1, outcome.err
    assert words in outcome.err
    assert SECRET not in outcome.err
    assert KEY not in outcome.err


def test_a_missing_bucket(jobs, s3, cli, tmp_path):
    missing = "s3://no-such-bucket"
    for command in (
        jobs.command("store", missing),
        jobs.command("store", tmp_path, f"{missing}/scan.ply"),
        [*jobs.command("store", tmp_path), "--scratch", missing],
    ):
        assert_refused(cli(*command), "The bucket 'no-such-bucket' does not exist")
    assert len(s3.server.client.list_buckets()["Buckets"]) == 1
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        ({"AWS_SECRET_ACCESS_KEY": f"{SECRET}-mistyped"}, "Check the keys"),
        ({"AWS_ACCESS_KEY_ID": f"{KEY}-mistyped"}, "Check the keys"),
        ({"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""}, "no keys were found"),
    ],
)
def test_bad_keys(variables, words, jobs, s3, cli, tmp_path, monkeypatch):
    if not s3.server.checks_keys:
        s3.server.proxy.fault = lambda request: "deny"
    scan = s3.put("scan.ply", b"ply")
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert_refused(cli(*jobs.command("store", s3.url("out"))), words)
    assert_refused(cli(*jobs.command("store", tmp_path, scan)), words)
    assert len(s3.server.proxy.requests) <= 4, "a refusal is not worth repeating"


def test_an_endpoint_that_does_not_answer(jobs, s3, cli, monkeypatch):
    endpoint = f"http://{HOST}:{free_ports(1)[0]}"
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", endpoint)
    s3fs.S3FileSystem.clear_instance_cache()
    assert_refused(cli(*jobs.command("store", s3.url("out"))), endpoint)


@pytest.mark.parametrize("url", [f"{KEY}:{SECRET}@scans", f"{KEY}:a/{SECRET}@scans"])
def test_keys_in_a_url_are_refused_unprinted(url, jobs, s3, cli, tmp_path):
    assert_refused(cli(*jobs.command("store", f"s3://{url}")), "cannot hold keys")
    assert_refused(cli(*jobs.command("store", tmp_path, f"s3://{url}/a.ply")), "cannot hold keys")


def test_keys_reach_no_claim_journal_or_log(jobs, s3, tmp_path):
    command = [*jobs.command("heights", s3.url("out")), "--scratch", s3.url("scratch")]
    run = traps.attempt(command, tmp_path, traps.stop_in_stage, ["writing"])
    assert any("claim-" in name for name in s3.names())
    stored = b"".join([*map(s3.get, s3.names()), run.err.encode()])
    assert SECRET.encode() not in stored
    assert KEY.encode() not in stored


@pytest.mark.parametrize("refusals", [2, 10**6])
def test_keys_that_a_bulk_delete_leaves_are_retried_then_reported(refusals, s3, cli):
    command = ["terrain", s3.url("tileset.json"), "--tile-size", 17, "--overwrite", "--size"]
    assert cli(*command, 65).status == 0
    left = iter(range(refusals, 0, -1))
    s3.server.proxy.fault = lambda at: "?delete" in at.path and next(left, 0) and "keep keys"
    outcome = cli(*command, 17)
    if refusals == 2:
        assert s3.names() == [".tileset.json.splatflow-files", "tiles/0/0/0.glb", "tileset.json"]
    else:
        assert outcome.status == 1
        assert "the server kept" in outcome.err


@pytest.mark.parametrize("is_spoiled", [False, True])
@pytest.mark.parametrize("most_by_md5", [0, MIB])
def test_an_output_is_known_after_a_copy_between_a_disk_and_a_bucket(
    is_spoiled, most_by_md5, s3, cli, tmp_path, monkeypatch
):
    monkeypatch.setattr("splatflow.engine.workspace.staged_output.MOST_BYTES_BY_MD5", most_by_md5)

    def spoiled(name, data):
        return data[:-1] + b"?" if is_spoiled and name.endswith(".glb") else data

    for folder in (tmp_path / "disk", s3.url("bucket")):
        assert cli("terrain", f"{folder}/tileset.json", "--size", 17).status == 0
    for name in contents(tmp_path):
        s3.put(name, spoiled(name, (tmp_path / name).read_bytes()))
    for name in s3.names("bucket/"):
        Location.of(tmp_path / name).write(spoiled(name, s3.get(name)))
    assert cli("terrain", tmp_path / "disk/tileset.json", "--size", 17, "--overwrite").status == 0
    for copy in (s3.url("disk"), tmp_path / "bucket"):
        outcome = cli("terrain", f"{copy}/tileset.json", "--size", 17, "--overwrite")
        assert (outcome.status, "has changed" in outcome.err) == (is_spoiled, is_spoiled)


def test_scratch_that_cannot_be_removed_is_reported(s3, cli):
    s3.server.proxy.fault = lambda at: "?delete" in at.path and "keep keys"
    outcome = cli("terrain", s3.url("land.tif"), "--size", 65)
    assert outcome.status == 0
    assert f"Scratch is left in {s3.url('.land.tif.splatflow')}" in outcome.err


def test_a_bucket_can_serve_what_was_written(s3, cli):
    assert cli("terrain", s3.url("tileset.json"), "--size", 65, "--stats").status == 0
    Location.of(s3.url("large.png")).write(bytes(9 * MIB))
    expected = {
        "tileset.json": "application/json",
        "tiles/0/0/0.glb": "model/gltf-binary",
        "report.html": "text/html; charset=utf-8",
        "large.png": "image/png",
    }
    for name, kind in expected.items():
        assert (
            s3.server.client.head_object(Bucket=BUCKET, Key=s3.prefix + name)["ContentType"] == kind
        )


@pytest.mark.parametrize("name", ["scan.zarr", "scan"])
def test_a_store_opens_where_listing_is_denied(name, jobs, s3, cluster_on_s3, cli, tmp_path):
    files = {f"{name}/{at.partition('/')[2]}": at for at in jobs.expected("store")}
    for key, at in files.items():
        s3.put(key, (jobs.folder / "store" / at).read_bytes())
    # Such a bucket also denies a key that it lacks.
    s3.server.proxy.fault = lambda seen: seen.path.partition(s3.prefix)[2] not in files and "deny"
    command = jobs.command("compressed", tmp_path, s3.url(name))
    outcome = cli(*command, "--scheduler", cluster_on_s3.address)
    assert outcome.status == 0, outcome.err
    assert contents(tmp_path) == jobs.expected("compressed")


def test_a_server_that_knows_no_checksum_headers(jobs, s3, cli):
    s3.server.proxy.fault = lambda seen: "checksum" in " ".join(seen.headers) and "unknown"
    for job in ("standard", "store", "store"):
        outcome = cli(*jobs.command(job, s3.url(job)), "--overwrite")
        assert outcome.status == 0, outcome.err
        assert contents_on_s3(s3, job) == jobs.expected(job)
