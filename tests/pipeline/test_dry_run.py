"""A dry run computes nothing and contacts nothing, and its figures are those of the real run."""

import gc
import re
import socket
import subprocess
import sys

import pytest
from distributed import Client

import splatflow as sf
from splatflow.core.sizes import parse_size
from splatflow.splats.catalog.outputs import OUTPUTS as CLOUD_OUTPUTS
from tests.pipeline.scans import contents, scan, tasks_planned, tasks_run
from tests.support.dask_cluster import Environment


def convert(source, destination):
    return (
        f'[open_cloud.scan]\npaths = "{source}"\n'
        f'[write_cloud.out]\ncloud = "scan"\ndestination = "{destination}"\n'
    )


def figure(plan, pattern):
    return re.search(rf"In all: .*?{pattern}", plan)[1].replace(",", "")


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    path = tmp_path_factory.mktemp("large") / "large.ply"
    sf.write_cloud(scan(300_000, coeffs=0), path)
    return path


@pytest.mark.parametrize(
    ("name", "tolerance"),
    [
        ("a.compressed.ply", 0.001),
        ("a.ply", 0.001),
        ("a.splat", 0.001),
        ("a.zarr", 0.25),
        ("a.spz", 0.25),
        ("a.sog", 0.25),
        ("lod-meta.json", 0.25),
    ],
)
def test_the_plan_has_the_runs_tasks_and_size(name, tolerance, large, run):
    text, flags = convert(large, f"out/{name}"), ("--memory", "400MB", "--workers", "2")
    plan, (status, _, log) = run(text, "--dry-run", *flags).out, run(text, *flags)
    assert status == 0, log
    assert "300,000 splats" in plan
    assert tasks_planned(plan) == tasks_run(log)
    size = sum(map(len, contents("out").values()))
    assert parse_size(figure(plan, r"output (\S+ \w+)")) == pytest.approx(
        size, rel=tolerance + 0.005
    )


def test_the_plan_follows_results_through_steps_and_files(large, run):
    text = f"""
        {convert(large, "a.compressed.ply")}
        [decimate.half]
        cloud = "scan"
        fraction = 0.5
        [write_cloud.half]
        cloud = "half"
        destination = "half.zarr"
        [open_cloud.again]
        paths = "half.zarr"
        [write_cloud.again]
        cloud = "again"
        destination = "half.compressed.ply"
        [heightfield.land]
        width = 2100
        height = 100
        [write_terrain.land]
        field = "land"
        destination = "land.zarr"
        [open_terrain.stored]
        path = "land.zarr"
        [write_terrain.image]
        field = "stored"
        destination = "land.r16"
    """
    plan, log = run(text, "--dry-run").out, run(text).err
    assert "[write_cloud.again] 150,000 splats" in plan
    assert tasks_planned(plan) == tasks_run(log)


def test_the_peak_counts_numba_though_planning_never_needs_it(folder):
    (folder / "job.toml").write_text(convert("scan.ply", "a.compressed.ply"))

    def peak(first):
        code = f"import {first}, runpy; runpy.run_module('splatflow', run_name='__main__')"
        command = [sys.executable, "-c", code, "run", "job.toml", "--dry-run"]
        return parse_size(figure(subprocess.check_output(command, text=True), r"memory (\S+ \w+)"))

    assert peak("sys") == pytest.approx(peak("numba"), rel=0.1)


def test_a_size_that_a_filter_may_cut_down_is_not_refused(large, run):
    whole, flags = convert(large, "a.sog") + "coarseness = 1\n", ("--memory", "320MB")
    assert "too small" in run(whole, "--dry-run", *flags).err
    part = (
        whole.replace('cloud = "scan"', 'cloud = "part"')
        + """
        [crop.part]
        cloud = "scan"
        sphere = [[20, 20, 1], 2]
        [write_cloud.second]
        cloud = "part"
        destination = "b.sog"
        coarseness = 1
    """
    )
    status, _, err = run(part, *flags)
    assert status == 0, err


def test_nothing_is_computed_or_written(run, folder, request):
    sf.write_cloud(scan(500), "packed.spz")
    sf.write_cloud(scan(500), "packed.sog")
    request.getfixturevalue("no_compute")
    steps = (
        '[drop_floaters.clean]\ncloud = "scan"\n[decimate.few]\ncloud = "clean"\nfraction = 0.1\n'
    )
    text = steps + convert("packed.*", "out/a.ply").replace('cloud = "scan"', 'cloud = "few"')
    status, plan, err = run(text, "--dry-run")
    assert status == 0, err
    assert "[write_cloud.out] at most 100 splats" in plan
    assert sorted(contents(folder)) == ["job.toml", "packed.sog", "packed.spz", "scan.ply"]


def test_a_missing_input_and_an_earlier_output_are_said_and_allowed(run):
    text = convert("later/*.ply", "a.ply") + convert("scan.ply", "old.ply").replace(
        '"scan"', '"b"'
    ).replace(".scan]", ".b]").replace(".out]", ".b]")
    sf.write_cloud(scan(10), "old.ply")
    status, plan, _ = run(text, "--dry-run")
    assert status == 0
    assert "later/*.ply does not exist yet" in plan
    assert "[write_cloud.b] 3,000 splats" in plan
    assert "old.ply already exists" in plan
    assert "with no figures: [write_cloud.out]" in plan


def test_nothing_remote_is_contacted_unless_asked(run, s3, folder):
    text = convert(s3.put("scan.ply", (folder / "scan.ply").read_bytes()), s3.url("a.ply"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"tcp://127.0.0.1:{listener.getsockname()[1]}"
        status, plan, _ = run(
            text, "--dry-run", "--scheduler", address, "--scratch", s3.url("temp")
        )
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
    assert (status, s3.server.proxy.requests) == (0, [])
    assert "scan.ply is remote, and was not contacted" in plan

    assert "3,000 splats" in run(text, "--dry-run", "--connect").out
    assert s3.names() == ["scan.ply"]


def terrain(destination, more="", *, stored=None):
    source = "heightfield.land]\nwidth = 4300\nheight = 2100"
    source = f'open_terrain.land]\npath = "{stored}"' if stored else source
    return f'[{source}\n[write_terrain.out]\nfield = "land"\ndestination = "{destination}"\n{more}'


CLOUDS = [format.name if format.name[0] != "." else f"a{format.name}" for format in CLOUD_OUTPUTS]
# The tasks that draw a map or a picture, or make collision data, depend on where its splats are.
DRAWN = ".tif", ".tiff", ".png", ".jpg", ".jpeg", ".webp", ".mp4"
CLOUDS = [name for name in CLOUDS if not name.endswith(DRAWN)]
CLOUDS = [name for name in CLOUDS if not name.endswith((".voxel.json", ".collision.glb"))]
TERRAINS = ["a.zarr", "a.tif", "a.png", "a.r16", "tileset.json"]
SMALL = "window = [0, 0, 1300, 700]\n"


@pytest.fixture(autouse=True)
def _no_refreshing(monkeypatch):
    """A claim's sign of life goes by the clock, which no plan can count."""
    monkeypatch.setattr("splatflow.engine.workspace.claim.REFRESH_SECONDS", 3600)


def assert_as_planned(text, run, s3, *flags):
    flags = "--scratch", s3.url("temp"), "--workers", "2", *flags
    status, plan, err = run(text, "--dry-run", "--connect", *flags)
    assert status == 0, err
    s3.server.proxy.reset()
    status, _, log = run(text, *flags)
    assert status == 0, log
    assert tasks_planned(plan) == tasks_run(log)
    gc.collect()  # A step's scratch goes with its result, or else as the command ends.
    seen = len(s3.server.proxy.requests)
    assert int(figure(plan, r"about (\S+) storage")) == pytest.approx(seen, rel=0.05)


@pytest.mark.parametrize(
    ("name", "more"),
    [
        *((name, "all_splats = true" * name.endswith((".las", ".laz"))) for name in CLOUDS),
        ("a.spz", "spz_version = 3"),
        ("a.rad", "split = true"),
        ("lod-meta.json", "statistics = true"),
    ],
)
@pytest.mark.slow
def test_a_cloud_on_s3_takes_the_planned_tasks_and_requests(name, more, run, s3, large):
    text = convert(s3.put("scan.ply", large.read_bytes()), s3.url(f"out/{name}")) + more
    # With little memory, the sort goes through scratch.
    assert_as_planned(
        text, run, s3, "--memory", "400MB" if "meta" in name or "sog" in name else "320MB"
    )


@pytest.mark.parametrize("name", ["a.tif", "a.png"])
def test_a_drawing_on_s3_takes_the_planned_stages_and_no_more_tasks(name, run, s3, large):
    text = convert(s3.put("scan.ply", large.read_bytes()), s3.url(f"out/{name}"))
    flags = "--scratch", s3.url("temp"), "--workers", "2"
    plan = run(text, "--dry-run", "--connect", *flags).out
    s3.server.proxy.reset()
    status, _, log = run(text, *flags)
    assert status == 0, log
    assert tasks_planned(plan).keys() == tasks_run(log).keys()
    assert tasks_run(log) <= tasks_planned(plan)
    assert 1 <= int(figure(plan, r"about (\S+) storage")) / len(s3.server.proxy.requests) < 3


@pytest.fixture(scope="module")
def land(tmp_path_factory):
    path = tmp_path_factory.mktemp("land") / "land.zarr"
    sf.write_terrain(sf.heightfield(4300, 2100), path)
    return path


@pytest.mark.parametrize(
    ("name", "more"),
    [
        *((name, SMALL * (name == "tileset.json")) for name in TERRAINS),
        ("a.png", "tile_size = 1025"),
        ("tileset.json", f"{SMALL}statistics = true"),
    ],
)
@pytest.mark.parametrize("stored", [False, True])
@pytest.mark.slow
def test_a_terrain_on_s3_takes_the_planned_tasks_and_requests(name, more, stored, run, s3, land):
    assert_as_planned(terrain(s3.url(f"out/{name}"), more, stored=stored and land), run, s3)


@pytest.mark.parametrize("name", ["layer.json", "a.pmtiles"])
@pytest.mark.slow
def test_a_web_map_on_s3_takes_the_planned_tasks_and_requests(name, run, s3, land):
    place = 'window = [0, 0, 300, 200]\ncrs = "EPSG:32633"\norigin = [400000, 5200000]\n'
    assert_as_planned(terrain(s3.url(f"out/{name}"), place, stored=land), run, s3)


@pytest.mark.slow
def test_rivers_on_s3_take_the_planned_tasks_and_requests(run, s3):
    world = '[heightfield.land]\nwidth = 1100\nheight = 600\nkind = "fluvial"\n'
    output = f'[write_terrain.it]\nfield = "land"\ndestination = "{s3.url("a.geojson")}"'
    assert_as_planned(world + output, run, s3)


def test_an_audit_on_s3_takes_the_planned_tasks_and_requests(run, s3):
    source = sf.write_terrain(sf.heightfield(700, 700), s3.url("land/tileset.json")).path
    assert_as_planned(
        f'[lod_stats.it]\nsource = "{source}"\ndestination = "{s3.url("out")}"', run, s3
    )


def test_a_pass_that_only_reads_takes_the_planned_requests(run, s3, large):
    store = sf.write_cloud(sf.open_cloud(large), s3.url("scan.zarr")).path
    text = f'[open_cloud.scan]\npaths = "{store}"\n[info.it]\ncloud = "scan"\n'
    plan = run(text, "--dry-run", "--connect").out
    s3.server.proxy.reset()
    assert run(text).status == 0
    shards = [path for _, path, _ in s3.server.proxy.requests if "/c." in path]
    assert f"no scratch, about {len(shards)} storage requests" in plan


@pytest.mark.parametrize(
    "step", ["[drop_floaters.it]", "[keep_connected.it]", "[decimate.it]\nfraction = 0.5"]
)
def test_a_staging_step_takes_the_planned_tasks_and_requests(step, run, s3, large):
    text = convert(s3.put("scan.ply", large.read_bytes()), s3.url("a.zarr")).replace(
        '"scan"', '"it"'
    )
    assert_as_planned(f'{text}{step}\ncloud = "scan"', run, s3)


def test_a_cluster_takes_the_planned_tasks_and_requests(run, s3, large, scheduler):
    text = convert(s3.put("scan.ply", large.read_bytes()), s3.url("a.compressed.ply"))
    with Client(scheduler, set_as_default=False) as client:
        client.register_plugin(Environment(s3.server.environment))
    assert_as_planned(text, run, s3, "--scheduler", scheduler)


def test_a_billion_splats_are_planned_for_a_cluster_that_is_not_there(run, folder):
    header, _, body = (folder / "scan.ply").read_bytes().partition(b"end_header\n")
    with open("city.ply", "wb") as sparse:
        sparse.write(header.replace(b"vertex 3000", b"vertex 1000000000") + b"end_header\n")
        sparse.truncate(sparse.tell() + len(body) // 3000 * 10**9)
    cluster = "--scheduler", "tcp://127.0.0.1:1", "--workers", "100", "--memory", "4GB"
    text = convert("city.ply", "s3://bucket/city.compressed.ply")
    status, plan, err = run(text, "--dry-run", *cluster)
    (folder / "city.ply").unlink()
    assert status == 0, err
    assert "100 workers" in plan
    assert int(figure(plan, r"(\S+) tasks")) < 200_000
    assert int(figure(plan, r"about (\S+) storage")) < 2_000_000
    assert parse_size(figure(plan, r"memory (\S+ \w+)")) <= 4e9
