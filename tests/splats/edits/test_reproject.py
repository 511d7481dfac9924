"""Reprojection, against pyproj's places and the derivatives of them."""

import numpy as np
import pyproj
import pytest

import splatflow as sf
from tests.splats.edits.test_transforms import bands
from tests.splats.geodesy import ORIGIN, UTM, degrees_between, derivatives, exactly, site, turns_of
from tests.splats.reference import covariances, rotation_matrices
from tests.splats.sources.plies import warnings_of, world
from tests.support.outputs import contents


@pytest.mark.parametrize("target", ["EPSG:4978", "EPSG:32633", "EPSG:3035"])
def test_centres_shapes_and_harmonics_follow(target):
    cloud = site(500, 15)
    moved, said = warnings_of(sf.reproject, cloud, target)
    assert (said, moved.attrs) == ([], {"crs": target})
    assert np.abs(world(moved) - exactly(world(cloud), UTM, target)).max() < 0.001
    slopes = derivatives(world(cloud), UTM, target)
    expected = slopes @ covariances(cloud) @ slopes.transpose(0, 2, 1)
    size = np.abs(expected).max(axis=(1, 2), keepdims=True)
    np.testing.assert_allclose(covariances(moved) / size, expected / size, atol=0.01)
    turns = turns_of(slopes)
    if target != "EPSG:3035":
        turned = turns @ rotation_matrices(cloud.rotation.values)
        assert degrees_between(moved.rotation.values, turned).max() < 0.001
    before = np.vstack(bands(np.tile([0.36, 0.48, 0.8], (500, 1)))[:3])
    after = np.vstack(bands(turns @ [0.36, 0.48, 0.8])[:3])
    np.testing.assert_allclose(
        np.einsum("nck,kn->nc", moved.sh_rest, after),
        np.einsum("nck,kn->nc", cloud.sh_rest, before),
        atol=1e-4,
    )


def test_a_map_that_stretches_the_ground_stretches_the_splats():
    cloud = site(300)
    cloud.log_scale[:9, 2] = -np.inf
    moved = sf.reproject(cloud, "EPSG:3857").compute()
    slopes = derivatives(world(cloud), UTM, "EPSG:3857")
    expected = slopes @ covariances(cloud) @ slopes.transpose(0, 2, 1)
    size = np.abs(expected).max(axis=(1, 2), keepdims=True)
    np.testing.assert_allclose(covariances(moved) / size, expected / size, atol=0.005)
    assert np.isneginf(moved.log_scale[:9, 2]).all()


def test_feet_become_metres_in_every_direction_and_back():
    cloud, foot = site(200, origin=(987_000, 210_000, 40), crs="EPSG:2263"), 1200 / 3937
    moved = sf.reproject(cloud, 32618).compute()
    expected = exactly(world(cloud) * [1, 1, 0], "EPSG:2263", "EPSG:32618")
    expected[:, 2] = world(cloud)[:, 2] * foot
    np.testing.assert_allclose(world(moved), expected, 0, 0.001)
    np.testing.assert_allclose(np.exp(moved.log_scale - cloud.log_scale), foot, 0.002)
    back = sf.reproject(sf.reproject(cloud, "epsg:4978"), pyproj.CRS(2263))
    np.testing.assert_allclose(world(back), world(cloud), 0, 0.003)


def test_heights_above_a_geoid_are_converted_or_refused(tmp_path):
    cloud = site(50, crs="EPSG:32632+5773")
    for source, target in ((cloud, "EPSG:4978"), (site(50), "EPSG:32632+5773")):
        with pytest.raises(sf.SplatflowError, match=r"EGM96.*us_nga_egm96_15.*--height-offset"):
            sf.reproject(source, target)
    moved, said = warnings_of(sf.reproject, cloud, "EPSG:4978", height_offset=40)
    assert said == []
    assert (
        np.abs(world(moved) - exactly(world(cloud) + np.array([0, 0, 40]), UTM, 4978)).max() < 1e-3
    )
    assert warnings_of(sf.reproject, cloud, "EPSG:32633+5773")[1] == []

    grid = tmp_path / "geoid.gtx"
    corner_and_steps, shape = np.array([55, 5, 10, 10], ">f8"), np.array([2, 2], ">i4")
    grid.write_bytes(corner_and_steps.tobytes() + shape.tobytes() + np.full(4, 40, ">f4").tobytes())
    own = f"+proj=utm +zone=32 +datum=WGS84 +geoidgrids={grid} +vunits=m"
    converted, said = warnings_of(sf.reproject, cloud.assign_attrs(crs=own), "EPSG:4978")
    assert said == []
    np.testing.assert_allclose(world(converted), world(moved), 0, 0.001)


def test_lost_positions_and_a_sky_past_the_maps_edge_stay_what_they_are():
    cloud = site(10)
    cloud.position[:3] = [[np.nan, 0, 0], [np.inf, 0, 0], [1e9, 0, 0]]
    moved = sf.reproject(cloud, "EPSG:4978").position.values
    assert np.isfinite(moved).all(axis=1).tolist() == [False, False] + [True] * 8
    assert np.linalg.norm(moved[2]) == pytest.approx(1e9, rel=0.01)


def test_it_is_lazy(no_compute):
    cloud = site().chunk(500).assign_coords(origin=("axis", ORIGIN))
    assert sf.reproject(cloud, "EPSG:4978").position.chunks


def test_inputs_in_two_crss_and_in_none_merge_once_a_target_is_given(cli, scheduler, tmp_path):
    cloud, files = site(300), [tmp_path / f"{name}.ply" for name in "abc"]
    for file, version in zip(
        files, (cloud, sf.reproject(cloud, 32633), cloud.drop_attrs()), strict=True
    ):
        sf.write_cloud(version, file)
    assert "--to-crs" in cli("convert", *files, tmp_path / "out.ply").err
    assert (
        f"{files[2]} has no CRS"
        in cli("convert", *files, tmp_path / "out.ply", "--to-crs", 4978).err
    )
    flags = ["--crs", UTM, "--to-crs", "EPSG:25833"]
    assert cli("convert", *files, tmp_path / "here/out.ply", *flags).status == 0
    merged = sf.open_cloud(tmp_path / "here/out.ply")
    assert merged.crs == "EPSG:25833"
    expected = np.tile(exactly(world(cloud), UTM, "EPSG:25833"), (3, 1))
    np.testing.assert_allclose(world(merged), expected, 0, 0.002)
    (tmp_path / "job.toml").write_text(
        f'[open_cloud.a]\npaths = "?.ply"\ncrs = "{UTM}"\nto_crs = "EPSG:25833"\n'
        '[reproject.b]\ncloud = "a"\ncrs = "EPSG:25833"\n'
        '[write_cloud.c]\ncloud = "b"\ndestination = "there/out.ply"'
    )
    assert cli("run", tmp_path / "job.toml", "--scheduler", scheduler).status == 0
    assert contents(tmp_path / "there") == contents(tmp_path / "here")


@pytest.mark.parametrize(
    ("cloud", "target", "cause"),
    [
        (site(9), "EPSG:999999", "not a known CRS"),
        (site(9), "Munich", "not a known CRS"),
        (site(9), "EPSG:4326", "in degrees"),
        (site(9), "EPSG:32610", "outside the area of use of EPSG:32610"),
        (site(9, origin=ORIGIN[[1, 0, 2]]), "EPSG:4978", "outside the area of use of EPSG:32632"),
        (site(9).drop_vars("origin"), "EPSG:4978", "near zero"),
        (site(9, origin=(0, 0, 9), crs="EPSG:4978"), UTM, "no place on Earth"),
        (site(9).drop_attrs(), UTM, "--crs"),
    ],
)
def test_a_crs_that_cannot_serve_is_refused(cloud, target, cause):
    with pytest.raises(sf.SplatflowError, match=cause):
        sf.reproject(cloud, target)
