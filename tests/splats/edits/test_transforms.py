"""Transforms, against matrices and a basis of harmonics that are written out here."""

import numpy as np
import pytest
import xarray as xr

import splatflow as sf
from tests.splats.edits.scenes import UTM, ball, georeferenced
from tests.splats.reference import random_cloud, save_ply

ANGLES = [(30, 0, 0), (0, -50, 0), (0, 0, 200), (10, 20, 30), (90, 180, 270), (-123.4, 400, 77)]


def matrix_of(degrees):
    (a, b, c), (d, e, f) = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    about_x = np.array([[1, 0, 0], [0, a, -d], [0, d, a]])
    about_y = np.array([[b, 0, e], [0, 1, 0], [-e, 0, b]])
    about_z = np.array([[c, -f, 0], [f, c, 0], [0, 0, 1]])
    return about_z @ about_y @ about_x


def covariances(cloud):
    unit = cloud.rotation.values / np.linalg.norm(cloud.rotation.values, axis=1, keepdims=True)
    w, v = unit[:, None, :1], unit[:, None, 1:]
    axes = np.eye(3) + 2 * np.cross(v, np.cross(v, np.eye(3)) + w * np.eye(3))
    return np.einsum("nk,nki,nkj->nij", np.exp(2 * cloud.log_scale.values), axes, axes)


def bands(directions):
    """Return bands 1 to 4 of the basis of 3D Gaussian splatting."""
    x, y, z = directions.T
    xx, yy, zz = x * x, y * y, z * z
    return [
        [-0.4886025 * y, 0.4886025 * z, -0.4886025 * x],
        [
            *(1.0925484 * x * y, -1.0925484 * y * z, 0.3153916 * (3 * zz - 1)),
            *(-1.0925484 * x * z, 0.5462742 * (xx - yy)),
        ],
        [
            *(-0.5900436 * y * (3 * xx - yy), 2.8906114 * x * y * z),
            *(-0.4570458 * y * (5 * zz - 1), 0.3731763 * z * (5 * zz - 3)),
            *(-0.4570458 * x * (5 * zz - 1), 1.4453057 * z * (xx - yy)),
            -0.5900436 * x * (xx - 3 * yy),
        ],
        [
            *(2.5033429 * x * y * (xx - yy), -1.7701308 * y * z * (3 * xx - yy)),
            *(0.9461747 * x * y * (7 * zz - 1), -0.6690465 * y * z * (7 * zz - 3)),
            *(0.1057855 * (zz * (35 * zz - 30) + 3), -0.6690465 * x * z * (7 * zz - 3)),
            *(0.4730873 * (xx - yy) * (7 * zz - 1), -1.7701308 * x * z * (xx - 3 * yy)),
            0.6258357 * (xx * (xx - 3 * yy) - yy * (3 * xx - yy)),
        ],
    ]


@pytest.mark.parametrize("degrees", ANGLES)
def test_positions_and_shapes_follow(degrees):
    cloud, matrix = random_cloud(300), 2.5 * matrix_of(degrees)
    moved = sf.transform(cloud, scale=2.5, rotate=degrees, translate=(-1, 0, 2)).compute()
    expected = cloud.position.values @ matrix.T + [-1, 0, 2]
    np.testing.assert_allclose(moved.position, expected, atol=1e-5)
    shapes = matrix @ covariances(cloud) @ matrix.T
    size = abs(shapes).max(axis=(1, 2), keepdims=True)
    np.testing.assert_allclose(covariances(moved) / size, shapes / size, atol=1e-5)
    xr.testing.assert_identical(
        moved[["sh_dc", "opacity_logit"]], cloud[["sh_dc", "opacity_logit"]]
    )


@pytest.mark.parametrize("degree", [1, 2, 3, 4])
@pytest.mark.parametrize("degrees", ANGLES)
def test_seen_along_the_rotated_direction_each_band_has_its_old_colour(degrees, degree):
    cloud, directions = random_cloud(300, coeffs=(degree + 1) ** 2 - 1), ball(40)
    old, new = cloud.sh_rest.values, sf.transform(cloud, rotate=degrees).sh_rest.values
    before, after = bands(directions), bands(directions @ matrix_of(degrees).T)
    for band in range(degree):
        own = slice((band + 1) ** 2 - 1, (band + 2) ** 2 - 1)
        np.testing.assert_allclose(
            new[..., own] @ after[band], old[..., own] @ before[band], atol=1e-5
        )


@pytest.mark.parametrize("placed", [False, True])
def test_a_transform_and_its_inverse_give_the_cloud_back(placed):
    cloud = random_cloud(300, coeffs=24)
    cloud = georeferenced(cloud) if placed else cloud
    back = sf.transform(cloud, scale=3, rotate=(10, 20, 30), translate=(7, -8, 9))
    back = sf.transform(back, translate=(-7, 8, -9))
    for undone in ((0, 0, -30), (0, -20, 0), (-10, 0, 0)):
        back = sf.transform(back, rotate=undone)
    xr.testing.assert_allclose(sf.transform(back, scale=1 / 3).compute(), cloud, atol=1e-5)


def test_right_angles_are_exact_and_no_transform_is_no_edit(tmp_path):
    cloud = sf.open_cloud(save_ply(random_cloud(300, coeffs=3), tmp_path / "scan.ply"))
    x, y, z = cloud.position.values.T
    np.testing.assert_array_equal(sf.transform(cloud, rotate=(90, 0, 0)).position.T, [x, -z, y])
    same = sf.limit_sh_degree(sf.transform(cloud, rotate=(360, 0, 0)), 3)
    assert all(same[name].data.name == cloud[name].data.name for name in cloud)


def test_meaningful_infinities_survive():
    cloud = random_cloud(10)
    cloud.log_scale.values[:, 2], cloud.opacity_logit.values[:] = -np.inf, np.inf
    assert sf.drop_invalid(sf.transform(cloud, scale=2, rotate=(1, 2, 3))).keep.all()


def test_a_long_shift_moves_the_origin_and_loses_nothing():
    cloud = random_cloud(300)
    with pytest.warns(sf.SplatflowWarning, match="became the cloud's origin"):
        moved = sf.transform(cloud, translate=UTM)
    np.testing.assert_allclose(moved.position + moved.origin, cloud.position + UTM, 0, 1e-4)
    home = sf.transform(moved, translate=-UTM)
    assert home.origin.values.tolist() == [0, 0, 0]
    np.testing.assert_allclose(home.position, cloud.position, atol=1e-4)
    kept = sf.transform(cloud, translate=(20_000, 0, 0), keep_origin=True)
    assert "origin" not in kept.coords
    np.testing.assert_allclose(kept.position[:, 0], cloud.position[:, 0] + 20_000)


@pytest.mark.parametrize(("degree", "coeffs"), [(0, 0), (1, 3), (2, 8), (3, 15), (4, 15)])
def test_limiting_the_degree_keeps_each_channels_lower_bands(degree, coeffs, tmp_path):
    cloud = random_cloud(300, coeffs=15)
    limited = sf.limit_sh_degree(sf.keep_where(cloud, "x > 0"), degree)
    written = sf.write_cloud(limited, tmp_path / "out.ply")
    kept, read = cloud.position.values[:, 0] > 0, sf.open_cloud(tmp_path / "out.ply")
    assert written.dropped == {"where": (~kept).sum()}
    assert read.sizes.get("coeff", 0) == coeffs
    if coeffs:
        np.testing.assert_array_equal(read.sh_rest, cloud.sh_rest[kept, :, :coeffs])
