"""`apply_matrix`, against the same product in float64, and a basis of harmonics written out."""

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

import splatflow as sf
from tests.splats.edits.scenes import UTM, ball, georeferenced
from tests.splats.edits.test_transforms import bands
from tests.splats.reference import covariances, random_cloud, save_ply

TURN = Rotation.from_rotvec([0.3, -1.1, 0.6]).as_matrix()
STAND_UP = np.array([[1, 0, 0], [0, 0, 1], [0, -1, 0]])  # From -y to z.
ROWS = [[0, -2.5, 0, 1250.25], [2.5, 0, 0, -3], [0, 0, 2.5, 0.5], [0, 0, 0, 1]]


def matrix_of(linear, shift=(0, 0, 0)):
    return np.vstack([np.column_stack([linear, shift]), [0, 0, 0, 1]])


def world(cloud):
    return cloud.position.values.astype(float) + (cloud.origin.values if "origin" in cloud else 0)


def assert_moved(moved, cloud, matrix, within=1e-5):
    expected = world(cloud) @ np.array(matrix)[:3, :3].T + np.array(matrix)[:3, 3]
    np.testing.assert_allclose(world(moved), expected, 0, within)


def text_of(rows, between=" ", form="{:.12f}"):
    return "".join(between.join(map(form.format, row)) + "\n" for row in rows)


@pytest.mark.parametrize("turn", [TURN, TURN * [1, -1, 1]], ids=["rotation", "mirror"])
def test_centres_shapes_and_harmonics_follow(turn):
    cloud, matrix = random_cloud(100, coeffs=15), matrix_of(1.5 * turn, (4, -5, 6))
    moved = sf.apply_matrix(cloud, matrix).compute()
    assert "origin" not in moved
    assert_moved(moved, cloud, matrix)
    np.testing.assert_allclose(
        covariances(moved), 2.25 * turn @ covariances(cloud) @ turn.T, 0, 1e-5
    )
    before, after = (np.vstack(bands(at)[:3]) for at in (ball(30), ball(30) @ turn.T))
    np.testing.assert_allclose(moved.sh_rest.values @ after, cloud.sh_rest.values @ before, 0, 1e-5)


@pytest.mark.parametrize("decimals", [12, 6, 3])
def test_a_rounded_turn_about_a_point_on_a_map_loses_nothing(decimals):
    cloud, turn = georeferenced(random_cloud(100)), TURN.round(decimals)
    matrix = matrix_of(turn, UTM - turn @ UTM + 0.3)
    moved = sf.apply_matrix(cloud, matrix)
    assert_moved(moved, cloud, matrix)
    assert moved.attrs == cloud.attrs


def test_onto_a_map_and_back():
    cloud, there = random_cloud(100).assign_attrs(up="-y"), matrix_of(2 * STAND_UP, UTM)
    with pytest.warns(sf.SplatflowWarning, match="became the cloud's origin"):
        far = sf.apply_matrix(cloud, there)
    assert_moved(far, cloud, there)
    assert far.up == "z"
    placed = sf.apply_matrix(cloud.assign_attrs(crs="EPSG:32651"), there)
    assert_moved(placed, cloud, there)
    assert placed.attrs == {"crs": "EPSG:32651"}
    with pytest.warns(sf.SplatflowWarning, match="no longer has the CRS EPSG:32651"):
        home = sf.apply_matrix(placed, np.linalg.inv(there))
    assert "origin" not in home
    assert home.attrs == {"up": "-y"}
    np.testing.assert_allclose(home.position, cloud.position, atol=1e-5)


def test_a_placed_cloud_with_an_up_of_its_own_moves_along_the_map():
    cloud = georeferenced(random_cloud(100)).assign_attrs(up="-y")
    on_map, turn = sf.reproject(cloud, cloud.crs), Rotation.from_rotvec([0, 0, 0.2]).as_matrix()
    matrix = matrix_of(turn, UTM - turn @ UTM + [0, 0, 7])
    assert_moved(sf.reproject(sf.apply_matrix(cloud, matrix), cloud.crs), on_map, matrix)


def test_a_small_model_of_a_far_cloud_keeps_its_detail():
    cloud, matrix = random_cloud(100).assign_coords(origin=("axis", UTM)), np.diag([1e-3] * 3 + [1])
    assert_moved(sf.apply_matrix(cloud, matrix), cloud, matrix, within=1e-8)


def test_keep_origin_moves_the_positions():
    cloud, matrix = random_cloud(100), matrix_of(TURN, (20_000, 0, 0))
    moved = sf.apply_matrix(cloud, matrix, keep_origin=True)
    assert "origin" not in moved
    assert_moved(moved, cloud, matrix, within=0.001)


def test_a_crop_of_a_moved_store_still_finds_its_splats(tmp_path):
    sf.write_cloud(random_cloud(100), tmp_path / "scan.zarr")
    moved = sf.apply_matrix(sf.open_cloud(tmp_path / "scan.zarr"), ROWS)
    cropped = sf.crop(moved, sphere=((1250, 0, 0), 100))
    assert sf.write_cloud(cropped, tmp_path / "out.ply").count == 100


@pytest.mark.parametrize(
    "saved",
    [
        text_of(ROWS).encode(),
        text_of(ROWS[:3], "\t", "{:.6e}").encode("utf-16"),
        ("\ufeffScan 2 → site\n\n" + text_of(ROWS, ", ")).replace("\n", "\r\n").encode(),
        text_of(ROWS, ",", "{:g}").replace("\n", " # Zeile für Zeile\r").encode("cp1252"),
        text_of(ROWS, ";", "{:g}").replace(".", ",").encode(),
        text_of(ROWS).replace(".", ",").replace("-", "−").encode(),
        str(ROWS).encode(),
        str(np.array(ROWS)).encode(),
    ],
)
def test_a_file_as_people_save_it(saved, tmp_path):
    (tmp_path / "matrix.txt").write_bytes(saved)
    cloud = random_cloud(5)
    assert_moved(sf.apply_matrix(cloud, tmp_path / "matrix.txt"), cloud, ROWS, within=1e-4)


def test_flags_and_pipeline_files_take_numbers_or_a_file(cli, tmp_path):
    cloud, matrix = random_cloud(50), matrix_of(np.diag([-2, -2, 2]), (1, 2, 3))
    scan, out = save_ply(cloud, tmp_path / "scan.ply"), tmp_path / "out.ply"
    (tmp_path / "my matrix.txt").write_text(text_of(matrix))
    for given in (",".join(map(str, matrix.flat)), text_of(matrix), tmp_path / "my matrix.txt"):
        assert cli("convert", scan, out, "--matrix", given, "--overwrite").status == 0
        assert_moved(sf.open_cloud(out), cloud, matrix)
    for given in (matrix.tolist(), matrix.ravel().tolist(), '"my matrix.txt"'):
        out.unlink()
        (tmp_path / "job.toml").write_text(
            f'[open_cloud.a]\npaths = "scan.ply"\n[apply_matrix.b]\ncloud = "a"\nmatrix = {given}\n'
            '[write_cloud.c]\ncloud = "b"\ndestination = "out.ply"'
        )
        assert cli("run", tmp_path / "job.toml").status == 0
        assert_moved(sf.open_cloud(out), cloud, matrix)
    assert "has 3 numbers" in cli("info", scan, "--matrix", "1,2,3").err


@pytest.mark.parametrize(
    ("matrix", "cause"),
    [
        (np.diag([1, 1, 1.02, 1]), "1.02 in one direction and 1 in another"),
        (matrix_of([[1, 0.1, 0], [0, 1, 0], [0, 0, 1]]), "no shear"),
        (np.diag([0, 0, 0, 1]), "above 0"),
        (np.transpose(ROWS), "looks transposed"),
        ([*ROWS[:3], [0, 0, 0.1, 1]], "projective"),
        (np.diag([1, 1, 1, 2]), "put the scale in the rows above"),
        (np.full((4, 4), np.nan), "finite"),
        (np.eye(3), "four rows of four"),
        ([[1, 0, 0, 0], [1]], "four rows of four"),
        (b"", "is empty"),
        (b"nan 0 0 0\n0 1 0 0\n0 0 1 0\n0 0 0 1", "'nan' in line 1"),
        (b"1 0 0 (5)\n0 1 0 0\n0 0 1 0\n0 0 0 1", "which is no number"),
        (b"1 0 0 0\n0 1 O 0\n0 0 1 0\n0 0 0 1", "'O' in line 2"),
        (b"1 0 0\n0 1 0\n0 0 1\n5 6 7", "a row of 3"),
        (b"1 0 0 691,000\n0 1 0 0\n0 0 1 0\n0 0 0 1", "thousands or decimals"),
        (b"1.0 0 0 691,000\n0 1 0 0\n0 0 1 0\n0 0 0 1", "17 numbers"),
        (bytes(range(256)), "A matrix is text"),
    ],
)
def test_what_is_no_similarity_is_refused(matrix, cause, tmp_path):
    if isinstance(matrix, bytes):
        (tmp_path / "matrix.txt").write_bytes(matrix)
        matrix = tmp_path / "matrix.txt"
    with pytest.raises(sf.SplatflowError, match=cause):
        sf.apply_matrix(random_cloud(5), matrix)
