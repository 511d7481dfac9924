"""Control points put a scan where pyproj says that it belongs, or are refused with the cause."""

import json

import numpy as np
import pytest

import splatflow as sf
from splatflow.place.similarity import Similarity
from tests.splats.control.surveys import (
    HEADER,
    HILLS,
    SCALE,
    TURN,
    UTM,
    in_scan,
    on_map,
    save,
    scan_of,
    world,
)
from tests.splats.geodesy import exactly
from tests.splats.reference import covariances, save_ply
from tests.splats.scene import places

SITE = np.random.default_rng(0).uniform(-1, 1, (200, 3)) * [2500, 2500, 100]
FIELD = HILLS * [100, 100, 0]
SWAP = [1, 0, 2]
IN_DEGREES = (*HEADER[:4], "Longitude", "Latitude", "height (m)")


@pytest.fixture
def gcp(tmp_path):
    return tmp_path / "gcp.csv"


@pytest.mark.parametrize(
    ("crs", "place"),
    [
        ("EPSG:32632", (11.99, 60.4)),
        ("EPSG:32632+5773", (11.57, 48.14)),
        ("EPSG:2263+6360", (-73.9, 40.7)),  # Feet.
        ("EPSG:2263+5703", (-73.9, 40.7)),  # Feet, with heights in metres.
        ("EPSG:31468", (11.57, 48.14)),  # Northing first, on Bessel's ellipsoid.
        ("EPSG:3857", (11.57, 48.14)),
        ("EPSG:3031", (166.7, -77.8)),
        ("EPSG:4978", (11.57, 48.14)),
    ],
)
def test_a_site_five_kilometres_wide_lands_within_a_millimetre(crs, place, gcp):
    save(gcp, in_scan(2500 * HILLS), on_map(2500 * HILLS, crs, place))
    placed = sf.georeference(scan_of(SITE), gcp, crs=crs)
    assert placed.attrs == {"crs": crs}
    metres = 0.3048 if "2263" in crs else 1
    assert abs(world(placed) - on_map(SITE, crs, place)).max() * metres < 0.001


@pytest.mark.parametrize(("crs", "place"), [(UTM, (11.57, 48.14)), ("EPSG:2263", (-73.9, 40.7))])
def test_degrees_stand_for_the_maps_two(crs, place, gcp):
    save(gcp, in_scan(2500 * HILLS), on_map(2500 * HILLS, "EPSG:4979", place), IN_DEGREES)
    placed = sf.georeference(scan_of(SITE), gcp, crs=crs)
    assert abs(world(placed) - on_map(SITE, crs, place)).max() < 0.003
    with pytest.raises(sf.SplatflowError, match=r"such as EPSG:326(32|18), their zone"):
        sf.georeference(scan_of(SITE), gcp)


def test_shapes_and_harmonics_turn_with_the_map(gcp):
    save(gcp, in_scan(2500 * HILLS), on_map(2500 * HILLS))
    scan = scan_of(SITE[:3], coeffs=3)
    placed = sf.georeference(scan, gcp, crs=UTM)
    steps = [on_map(SITE[:3] + step) - on_map(SITE[:3] - step) for step in np.eye(3)]
    linear = np.stack(steps, axis=2) / 2 @ TURN
    wanted = SCALE**2 * linear @ covariances(scan) @ linear.transpose(0, 2, 1)
    assert abs(covariances(placed) - wanted).max() < 1e-3 * abs(wanted).max()
    # The first band is a vector: -y, z and -x.
    before, after = (at.sh_rest.values[..., [2, 0, 1]] * [-1, -1, 1] for at in (scan, placed))
    np.testing.assert_allclose(after, before @ linear.transpose(0, 2, 1), atol=2e-3)


def test_a_placed_scan_is_fitted_anew_in_another_crs(gcp):
    def roughly(local):
        return on_map(1.001 * local + [3, -2, 40])

    origin = roughly(np.zeros((1, 3)))[0].round()
    scan = scan_of(SITE).assign_coords(origin=("axis", origin)).assign_attrs(crs=UTM)
    scan["position"] = ("splat", "axis"), (roughly(SITE) - origin).astype(np.float32)
    save(gcp, roughly(2500 * HILLS), on_map(2500 * HILLS, "EPSG:32633"))
    placed = sf.georeference(scan, gcp, crs="EPSG:32633")
    assert abs(world(placed) - on_map(SITE, "EPSG:32633")).max() < 0.001


def test_without_a_crs_the_grid_is_flat(gcp):
    save(gcp, in_scan(100 * HILLS), 100 * HILLS + [1000, 2000, 50])
    placed = sf.georeference(scan_of(SITE / 25), gcp)
    assert placed.attrs == {"up": "z"}
    np.testing.assert_allclose(world(placed), SITE / 25 + [1000, 2000, 50], atol=0.001)


def test_the_residuals_are_those_of_fitting_again_without_each(gcp):
    surveyed = 100 * HILLS + np.random.default_rng(1).normal(0, 0.02, HILLS.shape)
    scanned = in_scan(100 * HILLS)
    fit = sf.fit_control_points(scan_of(SITE), save(gcp, scanned, surveyed))
    for index in range(6):
        others = Similarity.fit(*(np.delete(at, index, 0) for at in (scanned, surveyed)))
        distance = np.linalg.norm(others(scanned[index]) - surveyed[index])
        assert fit.left_out.sel(point=f"P{index}") == pytest.approx(distance)
    errors = Similarity.fit(scanned, surveyed)(scanned) - surveyed
    np.testing.assert_allclose([fit.east, fit.north, fit.up], errors.T, atol=1e-9)
    assert fit.rms == pytest.approx(np.sqrt((errors**2).sum() / 6))
    assert fit.scale == pytest.approx(SCALE, rel=1e-3)
    few = sf.fit_control_points(scan_of(SITE), save(gcp, scanned[:4], surveyed[:4]))
    assert few.left_out.isnull().all()


def moved(points, **errors):
    points = points.copy()
    for name, error in errors.items():
        points[int(name[1:])] += error
    return points


_LINE = np.linspace(0, 1, 5)[:, None] * [100, 50, 2] + HILLS[:5] / 100
_MANY = SITE[:30] / 25


@pytest.mark.parametrize(
    ("local", "surveyed", "message"),
    [
        (FIELD[:2], FIELD[:2], "has 2 control points"),
        (_LINE, _LINE, "in a line"),
        (0 * FIELD, FIELD, "in a line"),
        (100 * HILLS, 100 * HILLS[:, SWAP], "mirror image.*columns are probably swapped"),
        (100 * HILLS[:, [0, 2, 1]], 100 * HILLS, "mirror image"),
        (FIELD, moved(FIELD, P2=(0, 0, 2)), "P2 is a blunder: it is 2.000 m"),
        (FIELD, moved(FIELD, P1=(90_000, 0, 0)), "P1 is a blunder"),
        (moved(FIELD, P3=(0, 900_000, 0)), FIELD, "P3 is a blunder"),
        (FIELD, moved(FIELD, P0=(0, 0, 0.5)), "P0 is a blunder"),  # The fit follows it.
        (FIELD[:4], moved(FIELD[:4], P2=(9, 0, 0)), "P2 is a blunder"),
        (FIELD[:4], moved(FIELD[:4], P2=(0, 0, 3)), "one of P0, P1, P2, P3 is a blunder"),
        (FIELD[:4], moved(FIELD[:4], P2=(0, 0, 0.7)), "one of P0, P1, P2, P3 is a blunder"),
        (FIELD, FIELD[[1, 0, 2, 3, 4, 5]], r"agree without P0 \(.*P1 \("),
        (_MANY, moved(_MANY, P3=9, P7=-50, P20=4), r"without P3 .*P7 .*P20 \(6.928 m\)\."),
        (FIELD[:3], moved(FIELD[:3], P2=(9, 0, 0)), "do not fit the scan"),
    ],
)
def test_bad_control_is_refused(local, surveyed, message, gcp):
    with pytest.raises(sf.SplatflowError, match=message):
        sf.georeference(scan_of(SITE), save(gcp, in_scan(local), surveyed))


def test_the_noise_of_gnss_is_no_blunder_on_a_small_site(gcp):
    points = SITE[:12] / 500
    noisy = points + np.random.default_rng(2).normal(0, (0.02, 0.02, 0.04), points.shape)
    save(gcp, points, on_map(noisy))
    assert sf.georeference(scan_of(SITE), gcp, crs=UTM, up="z").crs == UTM


def test_three_points_are_said_to_check_no_height(gcp, tmp_path, cli):
    scan = save_ply(scan_of(SITE), tmp_path / "scan.ply")
    flags = "--control-points", save(gcp, FIELD[:3], FIELD[:3]), "--up", "z"
    assert "cannot show a wrong height" in cli("convert", scan, tmp_path / "a.ply", *flags).err


def test_a_northing_is_no_height(gcp):
    with pytest.raises(sf.SplatflowError, match="has a height of 5,3"):
        sf.georeference(scan_of(SITE), save(gcp, FIELD, on_map(FIELD)[:, [0, 2, 1]]), crs=UTM)


def test_the_limit_can_be_set(gcp):
    save(gcp, in_scan(100 * HILLS), moved(100 * HILLS, P2=(0, 2, 0)))
    assert sf.georeference(scan_of(SITE), gcp, max_residual=3).up == "z"


@pytest.mark.parametrize("header", [HEADER, IN_DEGREES])
def test_swapped_coordinates_leave_the_maps_area(header, gcp):
    surveyed = on_map(FIELD, UTM if header is HEADER else "EPSG:4979")
    with pytest.raises(sf.SplatflowError, match="Two columns may be swapped"):
        sf.georeference(scan_of(SITE), save(gcp, FIELD, surveyed[:, SWAP], header), crs=UTM)


@pytest.mark.parametrize("count", [3, 6])
def test_up_shows_the_mirror_that_points_in_a_plane_hide(count, gcp):
    scan, points = scan_of(SITE), FIELD[:count]
    assert sf.georeference(scan, save(gcp, points, points), up="z").up == "z"
    with pytest.raises(sf.SplatflowError, match=r"upside down\. Two columns"):
        sf.georeference(scan.assign_attrs(up="z"), save(gcp, points, points[:, SWAP]))


def test_points_on_a_wall_cannot_rule_out_a_mirror(gcp):
    wall = FIELD[:, [0, 2, 1]]
    with pytest.warns(sf.SplatflowWarning, match="add a point well off that plane"):
        sf.georeference(scan_of(SITE), save(gcp, wall, wall), up="z")


@pytest.mark.slow
def test_a_fit_that_may_be_upside_down_is_refused(gcp):
    bare, points = scan_of(SITE * [0.04, 0.04, 0]), in_scan(FIELD)
    for surveyed in FIELD[:, SWAP], FIELD[:, [0, 2, 1]]:
        with pytest.raises(sf.SplatflowError, match="nearest to up as --up"):
            sf.georeference(bare, save(gcp, points, surveyed))


@pytest.mark.slow
def test_the_floor_shows_that_mirror_too(gcp, recwarn):
    street, points = places.street(), FIELD[:3] / 10
    placed = sf.georeference(street, save(gcp, points, points + 5))
    np.testing.assert_allclose(world(placed), street.position + 5, atol=1e-4)
    assert not [each for each in recwarn if "one plane" in str(each.message)]
    with pytest.raises(sf.SplatflowError, match="By its floor, this fit puts the scan upside down"):
        sf.georeference(street, save(gcp, points, points[:, SWAP]))
    with pytest.raises(sf.SplatflowError, match="By its floor, this fit puts the scan on its side"):
        sf.georeference(street, save(gcp, points, points[:, [0, 2, 1]]))


def save_flight(folder, surveyed, flown=FIELD):
    """Photos that look straight down from one height, and the file of their positions."""
    pose = (TURN.T @ np.diag([1, -1, -1])).tolist()
    lens = {"width": 40, "height": 30, "fx": 40, "fy": 40, "rotation": pose}
    eyes = enumerate(in_scan(flown).tolist())
    cameras = [{"img_name": f"DJI_{number}", "position": eye, **lens} for number, eye in eyes]
    (folder / "cameras.json").write_text(json.dumps(cameras))
    rows = [f"images/dji_{number}.JPG,{e},{n},{h}" for number, (e, n, h) in enumerate(surveyed)]
    (folder / "photos.csv").write_text("\n".join(["Photo,E,N,H", "lost.jpg,1,2,3", *rows]))
    return folder / "photos.csv", folder / "cameras.json"


def test_photos_serve_as_control_and_show_a_mirror(tmp_path, cli):
    photos, cameras = save_flight(tmp_path, on_map(FIELD))
    scan, out = save_ply(scan_of(SITE / 10), tmp_path / "scan.ply"), tmp_path / "out.ply"
    flags = "--control-points", photos, "--crs", UTM
    assert "give --cameras" in cli("convert", scan, out, *flags).err
    status, _, log = cli("convert", scan, out, *flags, "--cameras", cameras)
    assert (status, "no camera: lost.jpg" in log) == (0, True), log
    assert abs(world(sf.open_cloud(out)) - on_map(SITE / 10)).max() < 0.001
    save_flight(tmp_path, FIELD[:, SWAP])
    with pytest.raises(sf.SplatflowError, match="cameras look, this fit puts the scan upside"):
        sf.georeference(scan_of(SITE), photos, cameras=cameras)


def test_cameras_show_a_mirror_of_points_on_the_ground(gcp, tmp_path):
    scan, (_, cameras) = scan_of(SITE / 25), save_flight(tmp_path, FIELD)
    placed = sf.georeference(scan, save(gcp, in_scan(FIELD), FIELD), cameras=cameras)
    assert abs(world(placed) - SITE / 25).max() < 0.001
    with pytest.raises(sf.SplatflowError, match="cameras look, this fit puts the scan upside"):
        sf.georeference(scan, save(gcp, in_scan(FIELD), FIELD[:, SWAP]), cameras=cameras)


def test_photos_without_corrections_set_their_own_limit(tmp_path):
    flown = SITE * [0.04, 0.04, 0]
    noisy = flown + np.random.default_rng(0).normal(0, (2, 2, 4), flown.shape)
    photos, cameras = save_flight(tmp_path, noisy, flown)
    placed = sf.georeference(scan_of(flown), photos, cameras=cameras)
    assert abs(world(placed) - flown).max() < 2
    save_flight(tmp_path, moved(noisy, P7=(60, 0, 0)), flown)
    with pytest.raises(sf.SplatflowError, match=r"dji_7\.JPG is a blunder"):
        sf.georeference(scan_of(flown), photos, cameras=cameras)


@pytest.mark.slow
def test_other_flags_see_the_map_and_a_pipeline_gives_the_same(gcp, tmp_path, cli):
    save(gcp, in_scan(2500 * HILLS), on_map(2500 * HILLS))
    scan, out = save_ply(scan_of(SITE), tmp_path / "scan.ply"), tmp_path / "out.ply"
    wanted = exactly(on_map(SITE), UTM, "EPSG:32633")
    west = round(np.median(wanted[:, 0]))
    flags = "--control-points", gcp, "--crs", UTM, "--to-crs", "EPSG:32633", "--up", "-y"
    status, _, log = cli("convert", scan, out, "--crop-box", f"{west},0,0,inf,inf,inf", *flags)
    assert status == 0, log
    assert "P5                0.000     0.000     0.000     0.000     0.000" in log
    assert "RMS 0.000 m over 6 points, with a limit of 1.5 m for each. Scale 310 m" in log
    assert "up" not in (placed := sf.open_cloud(out)).attrs
    assert abs(world(placed) - wanted[wanted[:, 0] >= west]).max() < 0.001
    (tmp_path / "job.toml").write_text(
        f'[open_cloud.a]\npaths = "scan.ply"\n[georeference.b]\ncloud = "a"\ncrs = "{UTM}"\n'
        'control_points = "gcp.csv"\n[write_cloud.c]\ncloud = "b"\ndestination = "job.ply"\n'
    )
    assert cli("run", tmp_path / "job.toml", "--dry-run").status == 0
    assert cli("run", tmp_path / "job.toml").status == 0
    assert cli("convert", scan, tmp_path / "{name}.each.ply", "--each", *flags[:4]).status == 0
    assert (tmp_path / "job.ply").read_bytes() == (tmp_path / "scan.each.ply").read_bytes()
