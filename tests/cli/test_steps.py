"""What a user meets where commands and pipeline files share their steps."""

import zipfile
from pathlib import Path

import numpy as np
import pytest
from plyfile import PlyData, PlyElement

from splatflow.core.records import Option, Step
from splatflow.splats.catalog.edits import EDITS, MIN_KEPT
from splatflow.splats.sources.ply import text

NAMES = ["opacity", *(f"{name}_{at}" for name in ("f_dc", "scale", "rot") for at in range(3))]
NAMES += ["rot_3"]
COUNT = 300


def save(name, at=(0, 0, 0), comments=(), is_text=False):
    random = np.random.default_rng(0)
    rows = np.zeros(COUNT, [*((axis, "f8") for axis in "xyz"), *((n, "f4") for n in NAMES)])
    for column in NAMES:
        rows[column] = random.normal(-2 * column.startswith("scale"), 0.3, COUNT)
    for axis, middle in zip("xyz", at, strict=True):
        rows[axis] = random.normal(middle, 1, COUNT)
    vertex = PlyElement.describe(rows, "vertex")
    PlyData([vertex], text=is_text, comments=list(comments), obj_info=["x"] * is_text).write(name)


@pytest.fixture(autouse=True)
def scan(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save("a.ply")


def test_a_merge_replaces_its_output_when_told_to(cli):
    save("b.ply"), save("out.ply")
    assert "--overwrite" in cli("convert", "a.ply", "b.ply", "out.ply").err
    assert cli("convert", "a.ply", "b.ply", "out.ply", "--overwrite").status == 0
    assert PlyData.read("out.ply")["vertex"].count == 2 * COUNT


def test_a_dry_run_refuses_what_no_flag_would_allow(cli):
    save("out.ply")
    assert cli("convert", "a.ply", "out.ply", "--dry-run").status == 0
    refused = cli("convert", "a.ply", "a.ply", "--dry-run")
    assert refused.status == 1
    assert "also an input" in refused.err


def test_a_plan_gives_the_size_of_what_is_drawn(cli):
    assert f"[render] {COUNT} splats" in cli("preview", "a.ply", "a.png", "--dry-run").out


def test_a_step_is_planned_even_if_the_size_of_its_result_is_unknown(cli):
    Path("job.toml").write_text(
        '[open_cloud.a]\npaths = "a.ply"\n[surface_model.top]\ncloud = "a"\n'
        '[write_terrain.out]\nfield = "top"\ndestination = "top.zarr"\n'
    )
    assert "Projecting" in cli("run", "job.toml", "--dry-run").out


@pytest.mark.parametrize("is_edited", [False, True])
def test_the_next_try_replaces_a_failed_gates_report_unless_it_was_edited(cli, is_edited):
    steps = """
        [open_cloud.a]
        paths = "a.ply"
        [keep_where.half]
        cloud = "a"
        condition = "x > 0"
        [write_cloud.out]
        cloud = "half"
        destination = "half.ply"
        [compare.check]
        a = "a"
        b = "half"
        size = 16
        report = "report.html"
        min_psnr = {}
    """
    Path("job.toml").write_text(steps.format(90))
    failed = cli("run", "job.toml")
    assert (failed.status, Path("half.ply").exists()) == (1, False)
    assert "is below 90 dB" in failed.err
    Path("job.toml").write_text(steps.format(1))
    if is_edited:
        Path("report.html").write_text("the user's own")
        assert "already exists" in cli("run", "job.toml").err
        assert Path("report.html").read_text() == "the user's own"
    else:
        assert (cli("run", "job.toml").status, Path("half.ply").exists()) == (0, True)


def test_no_up_is_guessed_for_a_file_that_cannot_name_it(cli):
    assert "Guessed" not in cli("convert", "a.ply", "two.spz", "--spz-version", "2").err
    assert "Guessed" in cli("convert", "a.ply", "four.spz").err


@pytest.mark.parametrize(
    "flags",
    [
        ["out.ply", "--to-crs", "EPSG:32633"],
        ["out/tileset.json"],
        ["out/tileset.json", "--to-crs", "EPSG:4978"],
        ["out.spz"],
    ],
)
def test_a_zipped_survey_is_not_judged_by_its_header(cli, flags):
    pytest.importorskip("pyproj")
    save("site.ply", (691_000, 5_335_000, 500))
    with zipfile.ZipFile("site.zip", "w") as archive:
        archive.write("site.ply")
    done = cli("convert", "site.zip", *flags, "--crs", "EPSG:32632")
    assert done.status == 0, done.err


def test_an_input_that_is_parsed_in_scratch_counts_once_in_a_warning(cli, monkeypatch):
    monkeypatch.setattr(text, "PIECE_BYTES", 20_000)
    save("text.ply", is_text=True)
    assert "text.ply: ignored its obj_info." in cli("convert", "text.ply", "out.ply").err


def test_a_manifests_size_is_not_given_as_the_scenes(cli):
    assert " from " in cli("convert", "a.ply", "tiles/tileset.json").err.splitlines()[-1]
    assert " from " not in cli("convert", "tiles/tileset.json", "back.ply").err.splitlines()[-1]


def test_a_new_filter_takes_min_kept_by_listing_it(cli):
    asked = Option("condition", "", str, flag="--only")
    step = Step("only", ".splats.edits.filters:keep_where", [asked, MIN_KEPT])
    EDITS.append(step)
    try:
        assert "min_kept asks" in cli("info", "a.ply", "--only", "x > 0", "--min-kept", "0.9").err
    finally:
        EDITS.remove(step)
