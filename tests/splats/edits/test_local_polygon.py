"""Polygons in the coordinates of a cloud with no CRS, against scikit-image's point test."""

import json

import numpy as np
import pytest
from skimage.measure import points_in_poly

import splatflow as sf
from tests.splats.edits.scenes import UTM
from tests.splats.reference import random_cloud, save_ply

ROOM = [[-8, -3], [6, -7], [7, 0], [0, 1], [1, 9], [-6, 8]]
HOLE = [[-5, 0], [-2, 0], [-3, 4]]


def geojson(*rings, **members):
    return {"type": "Polygon", "coordinates": [np.array(r).tolist() for r in rings], **members}


def within(cloud, axes, ring=ROOM):
    return points_in_poly(cloud.position.values[:, axes], ring)


@pytest.mark.parametrize(
    ("up", "axes"), [("z", [0, 1]), ("-y", [0, 2]), ("y", [0, 2]), ("-x", [1, 2])]
)
def test_it_lies_along_the_two_axes_that_are_not_up(up, axes):
    cloud = random_cloud(3000)
    cloud.position.values[0] = np.nan
    expected = within(cloud, axes) & ~within(cloud, axes, HOLE)
    own = sf.crop(cloud.assign_attrs(up=up), polygon=geojson(ROOM, HOLE))
    np.testing.assert_array_equal(own.keep, expected)
    told = sf.crop(cloud.assign_attrs(up="x"), polygon=geojson(ROOM, HOLE), up=up, outside=True)
    np.testing.assert_array_equal(told.keep, ~expected)
    assert told.up == "x"


def test_world_coordinates_of_a_far_store(tmp_path):
    cloud = random_cloud(1000).assign_coords(origin=("axis", UTM)).assign_attrs(up="z")
    sf.write_cloud(cloud, tmp_path / "scan.zarr")
    stored = sf.open_cloud(tmp_path / "scan.zarr")
    cropped = sf.crop(stored, polygon=ROOM + UTM[:2])
    assert sf.write_cloud(cropped, tmp_path / "out.ply").count == within(cloud, [0, 1]).sum()


def test_flags_and_pipeline_files(cli, tmp_path):
    cloud = random_cloud(300)
    scan, out = save_ply(cloud, tmp_path / "scan.ply"), tmp_path / "out.ply"
    (tmp_path / "room.geojson").write_text(json.dumps(geojson(100 * np.array(ROOM), ROOM)))
    crop = "--crop-polygon", tmp_path / "room.geojson", "--crop-outside"
    expected = cloud.opacity_logit[within(cloud, [0, 2])]
    # After a turn, --up is that of the result.
    for flags in ((), ("--rotate", "-90,0,0", "--up", "z")):
        assert "which axis" in cli("convert", scan, out, *crop, *flags).err
    for flags in (("--up", "-y"), ("--crop-up", "y", "--rotate", "-90,0,0", "--up", "z")):
        assert cli("convert", scan, out, *crop, *flags).status == 0
        np.testing.assert_array_equal(sf.open_cloud(out).opacity_logit, expected)
        out.unlink()
    each = cli("convert", "--each", scan, tmp_path / "{name}2.ply", *crop, "--up", "y")
    assert f"{len(expected)} splats" in each.err
    (tmp_path / "job.toml").write_text(
        f'[open_cloud.a]\npaths = "scan.ply"\n[crop.b]\ncloud = "a"\npolygon = {ROOM}\nup = "y"\n'
        '[write_cloud.c]\ncloud = "b"\ndestination = "out.ply"'
    )
    assert cli("run", tmp_path / "job.toml").status == 0
    np.testing.assert_array_equal(sf.open_cloud(out).opacity_logit, expected)


@pytest.mark.parametrize(
    ("polygon", "origin", "cause"),
    [
        (geojson(ROOM, crs={"properties": {"name": "EPSG:32632"}}), 0, "is in EPSG:32632, but"),
        (np.array(ROOM) / 5000 + [11.57, 48.13], 0, "looks like longitudes"),
        (np.array(ROOM) / 50 + [11.57, 48.13], UTM, "looks like longitudes"),
        ([[0, 0], [5, 5], [5, 0], [0, 5]], 0, "is not valid"),
        ([[0, 0], [5, 5]], 0, "encloses nothing"),
        ([1, 2, 3], 0, "malformed"),
    ],
)
def test_what_cannot_be_meant_for_it_is_refused(polygon, origin, cause):
    cloud = random_cloud(5).assign_coords(origin=("axis", np.zeros(3) + origin))
    with pytest.raises(sf.SplatflowError, match=cause):
        sf.crop(cloud, polygon=polygon, up="z", outside=True)
