"""The edit flags of `convert`, and `info` and `preview`, as a user runs them."""

import json

import numpy as np
import pytest
from PIL import Image

import splatflow as sf
from splatflow.splats.datasets import from_dataset
from splatflow.splats.info import info_job
from tests.splats.edits.scenes import UTM, ball, cloud_at, georeferenced, sigmoid
from tests.splats.reference import random_cloud, save_ply


@pytest.fixture
def scan(tmp_path):
    cloud = random_cloud(3000, coeffs=8)
    cloud.position.values[:] = ball(3000)
    cloud.position.values[:3] = [[0, 0, 30], [0, 0, 300], [0, 0, -1]]
    cloud.opacity_logit.values[:3], cloud.rotation.values[2] = 5, 0
    return save_ply(cloud, tmp_path / "scan.ply")


def test_flags_apply_in_their_listed_order(cli, scan, tmp_path):
    flags = [
        ("--crop-box", "-0.9,-inf,-2,1,1,400"),
        ("--crop-sphere", "0,0,0,100"),
        ("--where", "opacity > 0.05", "--where", "x < 0.9"),
        ("--drop-invalid",),
        ("--drop-floaters",),
        ("--sh-degree", 1),
        ("--scale", 2),
        ("--rotate", "-90,0,10"),
        ("--translate", "-1,0,2"),
        ("--decimate", "50%"),
    ]
    outcome = cli("convert", scan, tmp_path / "out.ply", *(w for f in flags[::-1] for w in f))
    assert outcome.status == 0

    cloud = sf.crop(sf.open_cloud(scan), box=((-0.9, -np.inf, -2), (1, 1, 400)))
    cloud = sf.keep_where(sf.crop(cloud, sphere=((0, 0, 0), 100)), "opacity > 0.05 and x < 0.9")
    cloud = sf.limit_sh_degree(sf.drop_floaters(sf.drop_invalid(cloud)), 1)
    cloud = sf.transform(cloud, scale=2, rotate=(-90, 0, 10), translate=(-1, 0, 2))
    expected = sf.write_cloud(sf.decimate(cloud, fraction=0.5), tmp_path / "expected.ply")
    assert (tmp_path / "out.ply").read_bytes() == (tmp_path / "expected.ply").read_bytes()
    left = int((sf.open_cloud(scan).position[:, 0] < -0.9).sum())
    counts = f"{left} by crop-box, 1 by crop-sphere, {expected.dropped['where']} by where"
    assert f"dropped {counts}, 1 by invalid, 1 by floaters" in outcome.err.splitlines()[-1]

    listing = " ".join(cli("convert", "--help").out.split()).partition("whatever their order")[2]
    places = [listing.index(flag[0]) for flag in flags]
    assert places == sorted(places)


def test_outside_cuts_out_every_shape(cli, scan, tmp_path):
    holes = "--crop-sphere", "1,0,0,0.5", "--crop-sphere", "-1,0,0,0.5", "--crop-outside"
    assert cli("convert", scan, tmp_path / "out.ply", *holes).status == 0
    position = sf.open_cloud(scan).position.values
    kept = np.linalg.norm(abs(position) - [1, 0, 0], axis=1) > 0.5
    np.testing.assert_array_equal(sf.open_cloud(tmp_path / "out.ply").position, position[kept])


@pytest.mark.parametrize(
    ("flags", "status", "cause"),
    [
        (("--where", "opacity > 2"), 1, "keep nothing: where dropped 3,000"),
        (("--crop-sphere", "9,9,9,1", "--drop-floaters"), 1, "keep nothing: crop-sphere"),
        (("--where", "alpha > 0.5"), 1, "no name 'alpha'"),
        (("--crop-box", "1,1,1,0,0,0"), 1, "runs backwards"),
        (("--scale", "-1"), 1, "above 0"),
        (("--rotate", "0,nan,0"), 1, "The y of rotate"),
        (("--decimate", "half"), 1, "Cannot decimate to 'half'"),
        (("--drop-floaters", "--memory", "260MB", "--floater-strength", 0), 1, "above 0"),
        (("--crop-box", "0,0,1,1"), 2, "6 numbers"),
        (("--scale", "1,2,3"), 2, "one number"),
        (("--rotate", "1,2,3", "--rotate", "0,0,9"), 2, "only once"),
        (("--crop-outside",), 2, "needs --crop-box or --crop-sphere"),
        (("--sh-degree", 5), 2, "invalid choice"),
    ],
)
def test_bad_edits_are_refused_and_leave_nothing(flags, status, cause, cli, scan, tmp_path):
    outcome = cli("convert", scan, tmp_path / "out.compressed.ply", *flags)
    assert outcome.status == status
    assert cause in outcome.err
    assert list(tmp_path.iterdir()) == [scan]


def test_an_output_in_the_way_is_refused_before_the_search(cli, scan, tmp_path, no_compute):
    (tmp_path / "out.ply").write_bytes(b"earlier")
    assert "already exists" in cli("convert", scan, tmp_path / "out.ply", "--drop-floaters").err


def test_info_agrees_with_numpy(cli, tmp_path):
    cloud = random_cloud(20_000, coeffs=8)
    cloud.position.values[:2] = [[-5000, 0, 0], [0, np.nan, 0]]
    cloud.rotation.values[2], cloud.opacity_logit.values[3:5] = 0, (np.inf, -np.inf)
    sf.write_cloud(georeferenced(cloud), tmp_path / "scan.ply")
    facts = json.loads(cli("info", tmp_path / "scan.ply", "--json").out)
    assert [facts[name] for name in ("count", "sh_degree", "invalid")] == [20_000, 2, 2]
    assert (facts["origin"], facts["crs"]) == (UTM.tolist(), "EPSG:32651")
    world = np.delete(cloud.position.values, 1, axis=0) + UTM
    assert facts["bounds"] == {"min": world.min(axis=0).tolist(), "max": world.max(axis=0).tolist()}
    np.testing.assert_allclose(list(facts["bulk_bounds"].values()), [UTM - 10, UTM + 10], 0, 0.1)
    for name, values in (
        ("opacity", sigmoid(cloud.opacity_logit.values)),
        ("scale", np.exp(cloud.log_scale.values).max(axis=1)),
    ):
        valid = np.delete(values, [1, 2])
        ranked = np.quantile(valid, [0, 0.01, 0.1, 0.5, 0.9, 0.99, 1], method="inverted_cdf")
        np.testing.assert_allclose(list(facts[name].values()), [*ranked, valid.mean()], rtol=0.002)

    text = cli("info", tmp_path / "scan.ply").out
    for expected in ("20,000", "609424.34, 5678598.16, 264.02", "EPSG:32651", "x 604424.340 to"):
        assert expected in text


def test_info_gives_the_up_axis_when_it_is_known(cli, tmp_path):
    sf.write_cloud(random_cloud(10), tmp_path / "plain.ply")
    sf.write_cloud(random_cloud(10).assign_attrs(up="z"), tmp_path / "up.ply")
    assert "\nUp " not in cli("info", tmp_path / "plain.ply").out
    assert "\nUp          z\n" in cli("info", tmp_path / "up.ply").out


def test_info_is_the_same_for_any_blocks_and_on_a_cluster(scheduler):
    cloud = sf.keep_where(random_cloud(20_000), "x > -5")
    expected = info_job(from_dataset(cloud)).run()
    found = info_job(from_dataset(cloud.chunk(splat=1999))).run(sf.Resources(scheduler=scheduler))
    for name in ("opacity", "scale"):
        assert found.pop(name) == pytest.approx(expected.pop(name), rel=1e-12)
    assert found == expected


@pytest.mark.parametrize(("name", "value"), [("position", np.nan), ("log_scale", 200)])
def test_info_prints_strict_json_of_a_hopeless_cloud(name, value, cli, tmp_path):
    cloud = cloud_at(ball(10))
    cloud[name].values[:] = value
    path = save_ply(cloud, tmp_path / "scan.ply")
    facts = json.loads(cli("info", path, "--json").out, parse_constant=pytest.fail)
    assert facts["invalid"] == (10 if name == "position" else 0)
    assert cli("info", path).status == 0


@pytest.mark.parametrize(
    ("name", "flags", "count", "degree"),
    [
        ("train-1000.ply", (), 1000, 3),
        ("plant.splat", (), 113_648, 0),
        ("angel.compressed.ply", (), 71_377, 0),
        ("playbot", ("--level", 1), 250_000, 2),
    ],
)
def test_info_on_real_files(name, flags, count, degree, cli, real_data):
    facts = json.loads(cli("info", real_data / "splats" / name, "--json", *flags).out)
    assert (facts["count"], facts["sh_degree"], facts["invalid"]) == (count, degree, 0)


def test_preview_command(cli, scan, tmp_path):
    picture = tmp_path / "scan.png"
    view = "--size", 64, "--up", "-z", "--azimuth", -20
    assert cli("preview", scan, picture, *view).status == 0
    assert max(Image.open(picture).size) == 64
    assert "already exists" in cli("preview", scan, picture).err
    assert ".png, .jpg" in cli("preview", scan, tmp_path / "scan.bmp").err


def test_terrain_stores_have_info_and_previews_too(cli, tmp_path):
    store, picture = tmp_path / "land.zarr", tmp_path / "land.png"
    sf.write_terrain(sf.heightfield(40, 30, seed=1, domain=sf.Domain(-50, 50)), store)
    facts = json.loads(cli("info", store, "--json").out)
    assert (facts["kind"], facts["width"], facts["height"]) == ("terrain", 40, 30)
    assert "40 x 30 samples" in cli("info", store).out
    assert cli("preview", store, picture, "--up", "z").status == 2
    assert cli("preview", store, picture, "--size", 120).status == 0
    assert Image.open(picture).width >= 120


@pytest.mark.parametrize("command", [("info",), ("preview", "out.png")])
def test_a_file_that_is_no_cloud_is_named(command, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "page.ply").write_text("<!DOCTYPE html><html>Not found</html>")
    outcome = cli(command[0], "page.ply", *command[1:])
    assert (outcome.status, outcome.out) == (1, "")
    assert "HTML" in outcome.err
    assert [path.name for path in tmp_path.iterdir()] == ["page.ply"]
