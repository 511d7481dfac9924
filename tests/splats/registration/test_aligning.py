"""Aligning scans whose true poses are known, and which share no splat."""

import re
import weakref
from pathlib import Path

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

import splatflow as sf
from splatflow.splats.registration.pyramid import Level, Pyramid
from tests.splats.edits.scenes import ground
from tests.splats.reference import random_cloud
from tests.splats.registration import scenes
from tests.splats.render.scenes import painted

slow = pytest.mark.slow
UTM = np.array([691_000.0, 5_335_000.0, 500.0])


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def similarity(turn=(0, 0, 0), scale=1.0, shift=(0, 0, 0)):
    matrix = np.eye(4)
    matrix[:3, :3], matrix[:3, 3] = scale * Rotation.from_rotvec(turn).as_matrix(), shift
    return matrix


ASKEW = similarity((1.9, -0.8, 1.3), 0.6, (30, -70, 12))


def world(cloud):
    return cloud.position.values + (cloud.origin.values if "origin" in cloud else 0)


def error(found, true):
    return np.linalg.norm(world(found) - true, axis=1).max()


def on_the_map(cloud, shift=(0, 0, 0), crs="EPSG:32632"):
    return cloud.assign_coords(origin=("axis", UTM + shift)).assign_attrs(crs=crs)


def text(matrix):
    return ",".join(map(str, matrix.flat))


@slow
def test_a_flight_takes_the_frame_of_another_despite_new_light_and_a_heap():
    flight = scenes.site(1, 0, 62, heap=True)
    shape = flight.sizes["splat"], 3, 15
    harmonics = np.random.default_rng(0).normal(0, 0.1, shape).astype(np.float32)
    flight["sh_rest"] = ("splat", "channel", "coeff"), harmonics
    moved = sf.apply_matrix(flight, ASKEW).assign_attrs(up="-y")
    aligned = sf.align_to(moved, on_the_map(scenes.site(2, 38, 100)))
    assert error(aligned, world(flight) + UTM) < 0.05
    assert (aligned.attrs["crs"], aligned.attrs.get("up")) == ("EPSG:32632", None)
    np.testing.assert_array_equal(aligned.origin, UTM)
    np.testing.assert_allclose(aligned.sh_rest, harmonics, atol=0.003)
    np.testing.assert_allclose(aligned.log_scale, flight.log_scale, atol=0.001)
    found = aligned.encoding["alignment"]
    assert found.scale == pytest.approx(1 / 0.6, rel=0.001)
    assert found.overlap == pytest.approx(24 / 62, abs=0.1)
    assert 0 < found.residual < 0.05
    assert error(aligned, world(moved) @ found.matrix[:3, :3].T + found.matrix[:3, 3]) < 0.001


@slow
def test_the_command_prints_a_matrix_that_repeats_it_and_resources_change_nothing(cli, scheduler):
    room = scenes.room(1)
    sf.write_cloud(sf.apply_matrix(room, ASKEW), "scan.ply")
    sf.write_cloud(scenes.room(2), "room.ply")
    done = cli("convert", "scan.ply", "a.ply", "--align-to", "room.ply")
    assert re.search(r"Overlap 100% of the scan and 100% of the reference; residual 0\.0", done.err)
    assert error(sf.open_cloud("a.ply"), world(room)) < 0.003
    matrix = re.search(r"Aligned by --matrix (\S+)", done.err)[1]
    assert cli("convert", "scan.ply", "b.ply", "--matrix", matrix).status == 0
    assert error(sf.open_cloud("b.ply"), world(sf.open_cloud("a.ply"))) < 1e-5

    shuffled = sf.open_cloud("scan.ply").load().isel(splat=slice(None, None, -1)).chunk(splat=3000)
    cluster = sf.Resources(scheduler=scheduler)
    again = sf.align_to(shuffled, sf.open_cloud("room.ply"), resources=cluster)
    assert matrix in str(again.encoding["alignment"])


@slow
def test_an_object_needs_no_floor_and_a_pipeline_takes_another_steps_cloud(cli):
    boulder = scenes.boulder(1, [1, 0, 0])
    sf.write_cloud(sf.apply_matrix(boulder, ASKEW), "scan.ply")
    sf.write_cloud(scenes.boulder(2, [-0.5, 0.8, 0]), "other.ply")
    Path("job.toml").write_text(
        '[open_cloud.scan]\npaths = "scan.ply"\n[open_cloud.other]\npaths = "other.ply"\n'
        '[transform.larger]\ncloud = "other"\nscale = 30\n'
        '[align_to.laid]\ncloud = "scan"\nreference = "larger"\n'
        '[write_cloud.out]\ncloud = "laid"\ndestination = "out.ply"\n'
    )
    assert cli("run", "job.toml").status == 0
    assert error(sf.open_cloud("out.ply"), 30 * world(boulder)) < 0.03


@slow
def test_bare_hills_align_to_lidar_without_colour_at_a_held_scale():
    hills = scenes.site(1, 0, 70, houses=0)
    moved = sf.apply_matrix(hills, similarity((0.3, 2, 1), 1, (5, 6, 7)))
    aligned = sf.align_to(moved, scenes.site(2, 30, 100, houses=0, grey=True), keep_scale=True)
    assert error(aligned, world(hills)) < 0.1
    np.testing.assert_allclose(aligned.log_scale, hills.log_scale, atol=1e-6)


@slow
@pytest.mark.parametrize(
    ("pair", "reason"),
    [
        (lambda: (scenes.site(1, 0, 40), scenes.site(2, 0, 40, place=1)), "no pose was found"),
        (lambda: (scenes.site(1, 0, 48), scenes.site(2, 52, 100, grey=True)), "no pose was found"),
        (lambda: (scenes.plane(1), scenes.plane(2)), "too plain"),
        (lambda: (scenes.corridor(1), scenes.corridor(2, 4)), "too plain"),
        (lambda: (scenes.room(1, []), scenes.room(2, [])), "ambiguous"),
        (lambda: (scenes.terrace(1, range(2)), scenes.terrace(2, range(1, 5))), "ambiguous"),
    ],
    ids=["unrelated", "apart", "plane", "corridor", "symmetric", "repeated"],
)
def test_a_pose_in_doubt_is_refused(pair, reason):
    scan, reference = pair()
    with pytest.raises(sf.SplatflowError, match=reason):
        sf.align_to(sf.apply_matrix(scan, ASKEW), reference)


@slow
def test_the_two_ends_of_a_room_are_not_laid_on_each_other():
    ends = (sf.keep_where(scenes.room(at), side) for at, side in enumerate(["x < 2.9", "x > 3.1"]))
    with pytest.raises(sf.SplatflowError, match="Cannot align"):
        sf.align_to(*ends)


@slow
def test_a_mirrored_scan_is_refused_with_a_way_out_that_works():
    site, reference = scenes.site(1, 0, 40), scenes.site(2, 10, 50)
    mirrored = sf.apply_matrix(site, ASKEW @ np.diag([1, -1, 1, 1]))
    with pytest.raises(sf.SplatflowError, match="mirror image") as refusal:
        sf.align_to(mirrored, reference)
    flip = re.search(r"--matrix ([-\d,]+)", str(refusal.value))[1].split(",")
    assert error(sf.align_to(mirrored, reference, matrix=[*map(int, flip)]), world(site)) < 0.05


@slow
def test_a_start_settles_an_ambiguity_and_the_printed_matrix_includes_it(cli):
    houses = scenes.terrace(1, range(2, 4))
    sf.write_cloud(sf.apply_matrix(houses, ASKEW), "scan.ply")
    sf.write_cloud(scenes.terrace(2), "terrace.ply")
    rough = similarity((0.01, 0, 0.02), 1.02, (0.4, -0.5, 0.3)) @ np.linalg.inv(ASKEW)
    done = cli("convert", "scan.ply", "a.ply", "--matrix", text(rough), "--align-to", "terrace.ply")
    assert error(sf.open_cloud("a.ply"), world(houses)) < 0.02
    printed = re.search(r"Aligned by --matrix (\S+)", done.err)[1].split(",")
    np.testing.assert_allclose(np.array(printed, float)[:3], np.linalg.inv(ASKEW)[0, :3], atol=0.01)


@slow
def test_control_points_give_the_start(cli):
    room = scenes.room(1, [])
    sf.write_cloud(sf.apply_matrix(room, ASKEW), "scan.ply")
    sf.write_cloud(on_the_map(scenes.room(2, [])), "room.ply")
    corners = np.array([[0, 0, 0], [6, 0, 0], [0, 4, 0], [6, 4, 2.6]])
    rows = np.hstack([corners @ ASKEW[:3, :3].T + ASKEW[:3, 3], corners * 1.01 + UTM + 0.05])
    np.savetxt("gcp.csv", rows, "%.4f", ",", header="x,y,z,easting,northing,height", comments="")
    placing = "--control-points", "gcp.csv", "--crs", "EPSG:32632"
    assert cli("convert", "scan.ply", "a.ply", *placing, "--align-to", "room.ply").status == 0
    assert error(sf.open_cloud("a.ply"), world(room) + UTM) < 0.003


@slow
def test_a_held_scale_that_does_not_fit_is_told():
    larger = sf.transform(scenes.room(1), scale=1.006)
    with pytest.warns(sf.SplatflowWarning, match=r"fit better 0\.6% smaller"):
        sf.align_to(larger, scenes.room(2), from_here=True, keep_scale=True)


@slow
def test_a_start_does_not_excuse_a_corridor():
    with pytest.raises(sf.SplatflowError, match="too plain"):
        sf.align_to(scenes.corridor(1), scenes.corridor(2, 4), from_here=True)


@slow
def test_scans_on_a_map_start_where_they_are_in_any_crs():
    houses = scenes.terrace(1, range(1, 3))
    scan = sf.reproject(on_the_map(houses, (0.5, -0.3, 0.6)), "EPSG:32633")
    aligned = sf.align_to(scan, on_the_map(scenes.terrace(2)), keep_scale=True)
    assert aligned.attrs["crs"] == "EPSG:32632"
    assert error(aligned, world(houses) + UTM) < 0.02


@slow
def test_to_crs_is_that_of_the_result(cli):
    room = on_the_map(scenes.room(1))
    sf.write_cloud(sf.transform(room, translate=(0.1, 0, 0.05)), "scan.ply")
    sf.write_cloud(on_the_map(scenes.room(2)), "room.ply")
    cli("convert", "scan.ply", "a.ply", "--align-to", "room.ply", "--to-crs", "EPSG:32633")
    assert (aligned := sf.open_cloud("a.ply")).attrs["crs"] == "EPSG:32633"
    assert error(aligned, world(sf.reproject(room, "EPSG:32633"))) < 0.003


@slow
def test_a_matrix_means_the_same_for_a_scan_that_has_a_crs_but_no_place_yet():
    room, start = scenes.room(1), similarity(shift=UTM) @ np.linalg.inv(ASKEW)
    scan = sf.apply_matrix(room, ASKEW).assign_attrs(up="-y", crs="EPSG:32632")
    found = sf.align_to(scan, on_the_map(scenes.room(2)), matrix=start).encoding["alignment"]
    assert error(sf.apply_matrix(scan, found.matrix), world(room) + UTM) < 0.003


@slow
def test_a_scan_is_not_carried_far_from_its_place_on_the_map():
    scan, reference = on_the_map(scenes.site(1, 0, 30), (300, 0, 0)), scenes.site(2, 0, 30)
    with pytest.raises(sf.SplatflowError, match=r"does not fit where it starts.*--matrix"):
        sf.align_to(scan, on_the_map(reference))


@slow
def test_a_small_scan_with_a_start_gets_a_sample_of_its_part_of_a_large_reference(monkeypatch):
    for module in "sample", "aligning":
        monkeypatch.setattr(f"splatflow.splats.registration.{module}.SAMPLED", 30_000)
    district = painted(ground(900_000) * (0.2, 0.2, 1) + (120, 0, 0), 0.5, 0.06)
    reference = sf.merge_clouds([scenes.room(2), district])
    aligned = sf.align_to(room := scenes.room(1), reference, from_here=True)
    assert error(aligned, world(room)) < 0.01
    assert 0.02 < aligned.encoding["alignment"].reference_overlap < 0.04


@slow
def test_a_reference_with_its_own_up_and_unit_gives_both():
    room, feet = scenes.room(1), 1200 / 3937
    origin = np.array([1_000_000.0, 200_000, 50])
    to_y_up = similarity((-np.pi / 2, 0, 0), 1 / feet)
    reference = sf.apply_matrix(scenes.room(2), to_y_up).assign_coords(origin=("axis", origin))
    reference.attrs = {"crs": "EPSG:2263", "up": "y"}
    start = similarity((0, 0, 0.02), 1 / feet, origin)
    aligned = sf.align_to(room, reference, matrix=start, keep_scale=True)
    assert aligned.attrs["up"] == "y"
    assert error(aligned, world(sf.apply_matrix(room, to_y_up)) + origin) < 0.01
    np.testing.assert_allclose(aligned.encoding["alignment"].matrix[:3, 3], origin, 0, 0.01)


@slow
@pytest.mark.parametrize("position", [np.nan, 0, [1, 0, 0]], ids=["lost", "a point", "a line"])
def test_a_cloud_with_no_surface_is_refused(position):
    cloud = random_cloud(3000)
    cloud["position"] = cloud.position * position
    with pytest.raises(sf.SplatflowError, match="Cannot align"):
        sf.align_to(cloud, cloud)


def test_a_map_that_stretches_the_ground_is_refused(no_compute):
    cloud = random_cloud(10)
    with pytest.raises(sf.SplatflowError, match=r"EPSG:3857.*--to-crs"):
        sf.align_to(cloud, on_the_map(cloud, crs="EPSG:3857"))


def test_a_crs_is_not_lost_in_silence(cli):
    for name in "ab":
        sf.write_cloud(random_cloud(100), f"{name}.ply")
    done = cli(
        "convert", "a.ply", "c.ply", "--crs", "EPSG:32632", "--align-to", "b.ply", "--dry-run"
    )
    assert "no longer has EPSG:32632" in done.out + done.err


def test_a_pyramid_lets_go_of_large_levels():
    pyramid = Pyramid(np.random.default_rng(0).random((70_000, 7), np.float32), Level)
    large, small = weakref.ref(pyramid[2]), weakref.ref(pyramid[14])
    assert large() is None
    pyramid[0]
    assert small() is not None


def test_a_dry_run_plans_it_and_the_reference_is_an_input(cli):
    for name in "ab":
        sf.write_cloud(random_cloud(100), f"{name}.ply")
    assert "Aligning" in cli("convert", "a.ply", "c.ply", "--align-to", "b.ply", "--dry-run").out
    before = Path("b.ply").read_bytes()
    refused = cli("convert", "a.ply", "b.ply", "--align-to", "b.ply", "--overwrite")
    assert "input" in refused.err
    assert Path("b.ply").read_bytes() == before
    assert "--keep-scale needs --align-to" in cli("convert", "a.ply", "c.ply", "--keep-scale").err
