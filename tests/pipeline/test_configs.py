"""Every file in configs/ and examples/ runs, on small data. The manual runs sample_inputs.py."""

import json
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from plyfile import PlyData

import splatflow as sf
from tests.pipeline.scans import contents, leftovers, scan, tasks_planned, tasks_run

ROOT = Path(__file__).parents[2]
TESTED = {
    "configs": "asset-stats.json cluster-s3.toml large-scan.toml streamed-levels.toml terrain.toml",
    "examples": "cluster.py lod_statistics.py own_step.py sample_inputs.py splats.py terrain.py",
}


@pytest.fixture
def configs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in TESTED["configs"].split():
        shutil.copy(ROOT / "configs" / name, name)
    return tmp_path


@pytest.fixture
def visible(configs):
    """Write two tiles that lie side by side, and return how many splats are over 2% opaque."""
    tiles = [
        scan(2000, seed).assign_coords(origin=("axis", [40.0 * seed, 0, 0])) for seed in (0, 1)
    ]
    for number, tile in enumerate(tiles):
        sf.write_cloud(tile, f"tiles/{number}.ply")
    return sum(int((tile.opacity_logit > np.log(0.02 / 0.98)).sum()) for tile in tiles)


def example(name, *arguments):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", [name, *arguments])
        runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")


@pytest.mark.parametrize("folder", TESTED)
def test_none_is_left_out(folder):
    names = sorted(path.name for path in (ROOT / folder).iterdir() if path.is_file())
    assert names == TESTED[folder].split()


@pytest.mark.parametrize("name", TESTED["configs"].split())
def test_a_config_is_valid_without_its_inputs(name, configs, cli, s3):
    status, plan, err = cli("run", name, "--dry-run")
    assert (status, plan.splitlines()[:1]) == (0, [f"{name} is valid."]), err
    assert not s3.server.proxy.requests


def test_large_scan(visible, cli):
    status, _, err = cli("run", "large-scan.toml")
    assert (status, err.count("Sorting: done")) == (0, 1), err
    full, matte = (PlyData.read(f"out/{name}.compressed.ply") for name in ("scan", "scan-matte"))
    assert full["vertex"].count == matte["vertex"].count == visible
    assert ("sh" in full, "sh" in matte) == (True, False)
    assert 79 < float(sf.open_cloud("out/scan.zarr").position[:, 0].max()) < 81


def test_streamed_levels(visible, cli):
    status, _, err = cli("run", "streamed-levels.toml")
    assert status == 0, err
    counts = [sf.open_cloud("out/web", level=level).sizes["splat"] for level in range(4)]
    assert counts == pytest.approx([4000, 2000, 1000, 500], rel=0.02)
    assert sf.open_cloud("out/glance.sog").sizes["splat"] == round(counts[0] / 20)
    assert {"stats.json", "report.html"} < contents("out/web").keys()


def test_terrain_and_its_two_audits(configs, cli):
    status, table, err = cli("run", "terrain.toml")
    assert (status, "triangles" in table) == (0, True), err
    assert sf.open_terrain("out/land.zarr").shape == (1025, 1025)
    plan, log = cli("run", "asset-stats.json", "--dry-run").out, cli("run", "asset-stats.json").err
    assert "85 tiles" in plan
    assert tasks_planned(plan) == tasks_run(log)
    assert cli("lod-stats", "out/land", "defaults").status == 0
    assert contents("out/asset-stats") == contents("defaults")
    assert json.loads(Path("out/land-audit/stats.json").read_text()) != json.loads(
        Path("defaults/stats.json").read_text()
    )
    assert not leftovers(configs)


def test_cluster_on_s3(visible, cli, s3):
    from distributed import LocalCluster

    for name, data in contents("tiles").items():
        s3.put(f"tiles/{name}", data)
    text = Path("cluster-s3.toml").read_text()
    Path("local.toml").write_text(text.replace("s3://my-bucket", "."))
    assert cli("run", "local.toml").status == 0

    # The file itself is on S3, and its paths are relative to it there.
    url = s3.put("job.toml", text.replace("s3://my-bucket/", "").encode())
    with LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        processes=False,
        protocol="tcp",
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
        memory_limit=None,
    ) as cluster:
        status, _, err = cli("run", url, "--scheduler", cluster.scheduler_address)
    assert (status, err.count("Sorting: done")) == (0, 1), err
    local = {
        name: data for name, data in contents(".").items() if name.startswith(("city", "tiles"))
    }
    assert {name: s3.get(name) for name in s3.names() if name != "job.toml"} == local


def test_a_missing_bucket_stops_the_outputs_before_it(run, s3, folder):
    status, _, err = run("""
        [open_cloud.scan]
        paths = "scan.ply"
        [write_cloud.here]
        cloud = "scan"
        destination = "a.ply"
        [write_cloud.there]
        cloud = "scan"
        destination = "s3://absent/a.ply"
    """)
    assert (status, "job.toml:8:" in err, "'absent' does not exist" in err) == (1, True, True), err
    assert not (folder / "a.ply").exists()


def test_splats_example(visible):
    example("splats.py", "tiles/*.ply", "out")
    assert PlyData.read("out/scan.compressed.ply")["vertex"].count == visible
    assert sf.open_cloud("out/web").sizes["splat"] == visible


def test_own_step_example(folder):
    example("own_step.py", "scan.ply", "out")
    before, after = (PlyData.read(name)["vertex"] for name in ("scan.ply", "out/grey.ply"))
    for names in (("f_dc_0", "f_dc_1", "f_dc_2"), ("f_rest_1", "f_rest_4", "f_rest_7")):
        luminance = np.dot([0.2126, 0.7152, 0.0722], [before[name] for name in names])
        np.testing.assert_allclose([after[name] for name in names], [luminance] * 3, atol=1e-6)
    np.testing.assert_array_equal(after["x"], before["x"])


@pytest.mark.slow
def test_cluster_example(folder):
    subprocess.run([sys.executable, ROOT / "examples/cluster.py", "scan.ply", "out"], check=True)
    sf.write_cloud(sf.open_cloud("scan.ply"), "local/scan.compressed.ply")
    assert contents("out") == contents("local")


def test_terrain_and_statistics_examples(folder, capsys):
    example("terrain.py", "out")
    assert sf.open_terrain("out/land.zarr").shape == (1025, 1025)
    capsys.readouterr()
    example("lod_statistics.py", "out/web/tileset.json")
    assert "level" in capsys.readouterr().out.lower()
