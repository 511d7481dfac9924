"""LAS and LAZ hold the splats' centres, colours and variables, as laspy and PDAL read them."""

import laspy
import numpy as np
import pyproj
import pytest

import splatflow as sf
from tests.splats.geodesy import site
from tests.splats.points.lidar import pdal, world


def survey(count, crs="EPSG:32632+5773"):
    cloud = site(count, crs=crs)
    cloud["opacity_logit"] = abs(cloud.opacity_logit)
    return cloud.assign(log_scale=0 * cloud.log_scale - 2)


@pytest.mark.parametrize("name", ["a.las", "a.LAZ"])
def test_every_value_arrives(name, tmp_path):
    cloud, numbers = survey(200), np.arange(200)
    cloud = cloud.assign(
        Classification=("splat", (numbers % 10).astype("f4")),
        intensity=("splat", numbers / 200),
        nir=("splat", 300 * numbers),
        gps_time=("splat", 3e8 + numbers / 8),
        checked=("splat", numbers % 2 == 0),
        flow=(("splat", "axis"), cloud.position.values / 2),
    )
    written = sf.write_cloud(cloud, tmp_path / name, order="keep")
    found = laspy.read(tmp_path / name)
    header = found.header
    assert (written.count, written.dropped, str(header.version)) == (200, {}, "1.4")
    assert (header.creation_date, header.global_encoding.value) == (None, 17)
    assert header.parse_crs() == pyproj.CRS(cloud.crs)
    assert header.number_of_points_by_return[0] == 200
    np.testing.assert_allclose(found.xyz, world(cloud), 0, 0.000501)
    np.testing.assert_array_equal([header.mins, header.maxs], [found.xyz.min(0), found.xyz.max(0)])
    colour = np.column_stack([found.red, found.green, found.blue]) / 65535
    np.testing.assert_allclose(colour, sf.colour(cloud).clip(0, 1), 0, 1e-5)
    fields = {"classification": "Classification", "extra_intensity": "intensity"}
    for field in (*fields, "nir", "gps_time", "checked"):
        np.testing.assert_array_equal(found[field], cloud[fields.get(field, field)])
    np.testing.assert_array_equal(found["flow_2"], cloud.flow[:, 2])


def test_what_is_no_point_of_a_surface_is_counted_and_can_be_kept(tmp_path):
    cloud = survey(200)
    cloud.opacity_logit[:3], cloud.log_scale[3:5, 1] = -3, 5
    cloud.position[5], cloud.position[6] = np.nan, 1e9
    written = sf.write_cloud(cloud, tmp_path / "a.las")
    assert written.dropped == {"invalid": 1, "faint": 3, "huge": 2, "far": 1}
    np.testing.assert_allclose(laspy.read(tmp_path / "a.las").xyz, world(cloud)[7:], 0, 0.001)
    assert sf.write_cloud(cloud, tmp_path / "b.las", all_splats=True).count == 198


def test_a_small_object_gets_finer_steps(tmp_path):
    cloud = sf.transform(survey(200).drop_vars("origin").drop_attrs(), scale=1e-5)
    sf.write_cloud(cloud, tmp_path / "a.las", up="z")
    np.testing.assert_allclose(laspy.read(tmp_path / "a.las").xyz, cloud.position, 0, 1e-7)


@pytest.mark.parametrize(
    ("name", "values", "cause"),
    [
        ("classification", 300, "classification as whole numbers from 0 to 255, but .* 300"),
        ("n" * 33, 1, "at most 32 bytes"),
        ("label", "tree", "holds booleans and numbers"),
    ],
)
def test_a_variable_that_does_not_fit_is_refused(name, values, cause, tmp_path):
    with pytest.raises(sf.SplatflowError, match=cause):
        sf.write_cloud(survey(9).assign({name: ("splat", [values] * 9)}), tmp_path / "a.las")
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize(("count", "crs"), [(100_000, "EPSG:32632+5773"), (130_001, "EPSG:25832")])
def test_pdal_reads_the_same_count_bounds_and_crs(count, crs, tmp_path):
    cloud = survey(count, crs).assign(label=("splat", np.arange(count, dtype="i4")))
    sf.write_cloud(cloud, tmp_path / "a.laz", resources=sf.Resources(workers=2))
    found = pdal("info", "--stats", "--metadata", tmp_path / "a.laz")
    figures, header = {at["name"]: at for at in found["stats"]["statistic"]}, found["metadata"]
    assert figures["X"]["count"] == header["count"] == count
    assert figures["label"]["average"] == pytest.approx((count - 1) / 2)
    assert pyproj.CRS(header["comp_spatialreference"]) == pyproj.CRS(crs)
    for axis, values in zip("xyz", world(cloud).T, strict=True):
        read = figures[axis.upper()]
        ends = [read["minimum"], read["maximum"]], [header[f"min{axis}"], header[f"max{axis}"]]
        np.testing.assert_allclose(ends, [[values.min(), values.max()]] * 2, 0, 0.0011)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["a.laz", "a.las", "a.csv"])
def test_the_bytes_are_the_same_on_any_resources(name, scheduler, tmp_path):
    cloud = site(160_000)
    runs = [
        (cloud, sf.Resources(workers=1)),
        (cloud.chunk(splat=33_333), sf.Resources(memory="120MB", workers=2)),
        (cloud.chunk(splat=70_000), sf.Resources(scheduler=scheduler)),
    ]
    for index, (each, resources) in enumerate(runs):
        sf.write_cloud(each.drop_attrs(), tmp_path / str(index) / name, resources=resources, up="z")
    assert len({path.read_bytes() for path in tmp_path.glob(f"*/{name}")}) == 1
