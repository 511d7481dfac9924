"""Pictures, scores, maps and gates as steps, and the dry run of every command."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import splatflow as sf
from splatflow.cli.main import COMMANDS
from splatflow.engine.job import Job
from splatflow.engine.plan import Plan, Stage
from tests.splats.reference import random_cloud, save_ply

pytestmark = pytest.mark.filterwarnings("ignore::splatflow.SplatflowWarning")

COUNT = 600


@pytest.fixture(autouse=True)
def scan(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_ply(cloud := random_cloud(COUNT), "scan.ply")
    return cloud


def shown():
    return sorted(path.name for path in Path().iterdir() if path.name[0] != ".")


GATED = """
    [write_cloud.out]
    cloud = "half"
    destination = "half.ply"
    [open_cloud.scan]
    paths = "scan.ply"
    [keep_where.half]
    cloud = "scan"
    condition = "x > 0"
    min_kept = {min_kept}
    [compare.look]
    a = "scan"
    b = "half"
    size = 32
    min_psnr = {min_psnr}
    report = "look.html"
    [render.picture]
    cloud = "half"
    destination = "half.png"
    size = [40, 30]
    [orthophoto.map]
    cloud = "half"
    destination = "half.tif"
    pixel_size = 1
    [info.facts]
    cloud = "half"
"""


def test_pictures_scores_and_maps_are_steps(cli, scan):
    Path("job.toml").write_text(GATED.format(min_kept=0.3, min_psnr=5))
    status, out, _ = cli("run", "job.toml")
    half = sf.keep_where(scan, "x > 0")
    assert status == 0
    assert f"PSNR  {float(sf.compare(scan, half, size=32).psnr):.2f} dB" in out
    assert f"Splats      {int(half.keep.sum())}" in out
    expected = sf.render(half, size=(40, 30)).colour.values * 255
    np.testing.assert_allclose(Image.open("half.png"), expected, 0, 0.51)
    assert shown() == ["half.ply", "half.png", "half.tif", "job.toml", "look.html", "scan.ply"]


@pytest.mark.parametrize(
    ("gates", "said", "left"),
    [
        ((0.9, 5), r"\[keep_where.half\] .* keeps 3\d\d of 600 splats .* asks for 90.00%", []),
        ((0.3, 60), r"\[compare.look\] The PSNR of \d\d.\d\d dB is below 60 dB", ["look.html"]),
    ],
)
def test_a_failed_gate_names_its_figures_and_commits_nothing(gates, said, left, cli):
    Path("job.toml").write_text(GATED.format(min_kept=gates[0], min_psnr=gates[1]))
    for _ in range(2):  # A second run must not take the gate for passed.
        status, _, err = cli("run", "job.toml")
        assert status == 1
        assert re.search(said, err)
        assert shown() == sorted(["job.toml", "scan.ply", *left])


@pytest.mark.parametrize(
    "flags", [["--crop-box", "0,-99,-99,99,99,99"], ["--where", "x > 0", "--drop-invalid"]]
)
def test_min_kept_holds_for_each_filter(flags, cli):
    assert cli("convert", "scan.ply", "out.ply", *flags, "--min-kept", 0.9).status == 1
    assert shown() == ["scan.ply"]
    assert cli("convert", "scan.ply", "out.ply", *flags, "--min-kept", 0.4).status == 0
    assert "--min-kept needs" in cli("convert", "scan.ply", "b.ply", "--min-kept", 0.4).err


def test_gates_in_python(scan):
    scan.position[:60] *= 1000
    scan.rotation[-60:] = 0
    for keep in (sf.drop_floaters, sf.drop_invalid):
        assert keep(scan, min_kept=0.8).keep.equals(keep(scan).keep)
        with pytest.raises(sf.SplatflowError, match="of 600 splats"):
            keep(scan, min_kept=0.99)
    with pytest.raises(sf.SplatflowError, match="below 90 dB"):
        sf.compare(scan, sf.keep_where(scan, "x > 0"), size=32, min_psnr=90)


def test_a_crop_can_be_tried_without_writing_it(cli):
    crop = "--crop-sphere", "0,0,0,8"
    cli("convert", "scan.ply", "cut.ply", *crop)
    tried = json.loads(cli("info", "scan.ply", "--json", *crop).out)
    assert tried == json.loads(cli("info", "cut.ply", "--json").out)
    assert 0 < tried["count"] < COUNT
    cli("preview", "scan.ply", "a.png", "--size", 32, *crop)
    cli("preview", "cut.ply", "b.png", "--size", 32)
    assert Path("a.png").read_bytes() == Path("b.png").read_bytes()
    scores = json.loads(cli("compare", "cut.ply", "scan.ply", "--size", 32, "--json", *crop).out)
    assert (scores["psnr"], scores["b"]["count"]) == (100, tried["count"])


WORK = [
    "convert scan.ply out.spz --drop-floaters --min-kept 0.5",
    "convert scan.ply out.html --decimate 50%",
    "convert scan.ply out.splat --max-size 10kB",
    "convert scan.ply out.tif",
    "convert scan.ply out/{name}.ply --each",
    "info scan.ply",
    "info land.png",
    "preview scan.ply out.png --size 32",
    "preview land.png out.png --size 32",
    "compare scan.ply scan.ply --size 32 --report out.html",
    "view scan.ply --no-browser --where x>0",
    "terrain out.zarr --size 33",
    "lod-stats tiles/tileset.json out",
    "run job.toml",
    pytest.param("demo out", marks=pytest.mark.slow),
]


@pytest.mark.parametrize("line", WORK)
def test_a_dry_run_does_nothing_and_names_every_stage(line, cli, monkeypatch):
    monkeypatch.setattr("splatflow.splats.viewer.server.Server.serve_forever", lambda _: None)
    Path("job.toml").write_text(GATED.format(min_kept=0.3, min_psnr=5))
    if line.count("land.png") + line.count("tiles/"):
        cli("terrain", "land.png" if "land" in line else "tiles/tileset.json", "--size", 33)
    before = sorted(Path().rglob("*"))
    dry = cli(*line.split(), "--dry-run")
    assert (dry.status, sorted(Path().rglob("*"))) == (0, before)
    planned = set(re.findall(r"([A-Z][a-z]+ing) \d", dry.out))
    real = cli(*line.split())
    assert real.status == 0
    assert set() < set(re.findall(r"^(\w+): \d+ task", real.err, re.MULTILINE)) <= planned


def test_every_command_has_its_dry_run_tested():
    tested = {getattr(line, "values", [line])[0].split()[0] for line in WORK}
    assert tested == set(COMMANDS) - {"compile"}  # It has no input, output or plan.


def test_a_stage_that_is_in_no_plan_cannot_run():
    stray = Stage("Straying", [])
    with pytest.raises(AssertionError, match="Straying is in no plan"):
        Job(lambda _: Plan([], lambda workspace: workspace.run(stray))).run()
