"""Polygon crops, against GEOS on each splat's own longitude and latitude."""

import json

import numpy as np
import pytest
import shapely
from shapely.geometry import mapping

import splatflow as sf
from splatflow.storage.location import Location
from tests.splats.geodesy import ORIGIN, UTM, exactly, site
from tests.splats.sources.plies import world

LON, LAT, _ = exactly([ORIGIN], UTM, 4326)[0]


def disc(east, north, radius):
    return shapely.Point(LON + east, LAT + north).buffer(radius, quad_segs=3)


AREA = (disc(-0.01, 0, 0.015) - disc(-0.01, 0.003, 0.005)) | disc(0.03, 0.01, 0.006)


def feature(geometry):
    return {"type": "Feature", "properties": {}, "geometry": geometry and mapping(geometry)}


def inside(cloud, area=AREA):
    return shapely.intersects_xy(area, *exactly(world(cloud), cloud.crs, 4326).T[:2])


@pytest.mark.parametrize("crs", [UTM, "EPSG:4978", "EPSG:3035"])
def test_holes_and_parts_in_any_crs(crs):
    cloud = sf.reproject(site(20_000), crs).compute()
    expected = inside(cloud)
    assert 3000 < expected.sum() < 10_000
    assert (sf.crop(cloud, polygon=AREA).keep.values != expected).sum() <= 1
    assert (sf.crop(cloud, polygon=mapping(AREA), outside=True).keep.values == expected).sum() <= 1


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_as_a_gis_saves_it(encoding, cli, tmp_path):
    cloud = site()
    sf.write_cloud(cloud, tmp_path / "in.ply")
    overlapping = disc(-0.02, 0, 0.003)
    shapes = [*shapely.force_3d(AREA).geoms, overlapping, shapely.Point(LON, LAT), None]
    document = {"type": "FeatureCollection", "name": "Tøyen", "features": [*map(feature, shapes)]}
    (tmp_path / "parcel.geojson").write_text(json.dumps(document, ensure_ascii=False), encoding)
    flags = ["--crop-polygon", tmp_path / "parcel.geojson"]
    assert "by crop-polygon" in cli("convert", tmp_path / "in.ply", tmp_path / "a.ply", *flags).err
    kept = sf.open_cloud(tmp_path / "a.ply").position
    np.testing.assert_array_equal(kept, cloud.position[inside(cloud)])
    (tmp_path / "job.toml").write_text(
        '[open_cloud.a]\npaths = "in.ply"\n[crop.b]\ncloud = "a"\npolygon = "parcel.geojson"\n'
        '[write_cloud.c]\ncloud = "b"\ndestination = "b.ply"'
    )
    assert cli("run", tmp_path / "job.toml").status == 0
    assert (tmp_path / "b.ply").read_bytes() == (tmp_path / "a.ply").read_bytes()


def test_a_file_that_names_its_own_crs():
    cloud, (x, y, _) = site(), ORIGIN
    named = {"type": "name", "properties": {"name": "urn:ogc:def:crs:EPSG::32632"}}
    cropped = sf.crop(cloud, polygon=mapping(shapely.box(x, y, x + 900, y + 9000)) | {"crs": named})
    x, y, _ = cloud.position.values.T
    np.testing.assert_array_equal(cropped.keep, (x >= 0) & (x <= 900) & (y >= 0))


@pytest.mark.parametrize("ending", [".zarr", ".compressed.ply", ".glb", ".sog"])
@pytest.mark.parametrize("to_crs", [None, "EPSG:32633"])
def test_inputs_that_lie_outside_are_not_read(ending, to_crs, tmp_path, monkeypatch):
    monkeypatch.setattr("splatflow.splats.merge.rows_per_block", lambda _: 1)
    for name, east in (("near", 0), ("far", 3000)):
        cloud = site(500, reach=300, origin=ORIGIN + np.array([east, 0, 0]))
        sf.write_cloud(cloud, tmp_path / f"{name}{ending}")
    both, area = sf.open_cloud(tmp_path / f"*{ending}", to_crs=to_crs), disc(0, 0, 0.002)
    expected, cropped, read = inside(both, area).sum(), sf.crop(both, polygon=area), []
    for method in ("read", "read_into"):
        plain = getattr(Location, method)
        noted = lambda at, *args, plain=plain: (read.append(at.url), plain(at, *args))[1]  # noqa: E731
        monkeypatch.setattr(Location, method, noted)
    written = sf.write_cloud(cropped, tmp_path / "out.ply")
    assert (written.count, written.dropped) == (expected, {"crop-polygon": 1000 - expected})
    assert [any(f"{name}{ending}" in url for url in read) for name in ("near", "far")] == [
        True,
        False,
    ]


def ring(*points):
    return {"type": "Polygon", "coordinates": [[(LON + x / 99, LAT + y / 99) for x, y in points]]}


@pytest.mark.parametrize(
    ("polygon", "cause"),
    [
        (shapely.Point(LAT, LON).buffer(0.01), "swapped"),
        (shapely.Point(-70, 40).buffer(0.01), "nowhere near"),
        (shapely.Point(*ORIGIN[:2]).buffer(100), "longitudes and latitudes"),
        (ring((0, 0), (1, 1), (1, 0), (0, 1), (0, 0)), "Self-intersection"),
        (ring((0, 0), (1, 1)), "malformed"),
        (ring((0, 0), (1, 1), (np.nan, 0), (0, 0)), "Invalid Coordinate"),
        (shapely.LineString([(LON, LAT), (LON, 0)]), "no Polygon"),
        ({"features": []}, "'type' is missing"),
        ("absent.geojson", "absent.geojson"),
    ],
)
def test_a_polygon_that_cannot_serve_is_refused(polygon, cause):
    with pytest.raises(sf.SplatflowError, match=cause):
        sf.crop(site(9), polygon=polygon)


def test_a_cloud_with_no_crs_is_refused():
    with pytest.raises(sf.SplatflowError, match="--crs"):
        sf.crop(site(9).drop_attrs(), polygon=AREA)
