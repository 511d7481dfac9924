"""Polygon crops, against GEOS on each splat's own longitude and latitude."""

import json

import numpy as np
import pytest
import shapely
from shapely.geometry import mapping

import splatflow as sf
from splatflow.storage.location import Location
from tests.splats.edits.scenes import cloud_at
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
        ({"type": "Polygon", "coordinates": [[1, 2, 3]]}, "malformed"),
        (ring((0, 0), (1, 1), (np.nan, 0), (0, 0)), "no finite number"),
        (shapely.box(-100, 0, 100, 60), "either way"),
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


def spread(crs, lon, lat, reach, count=4000):
    """Return a cloud around a place, with so many metres of reach along x and y."""
    position = np.random.default_rng(0).uniform(-1, 1, (count, 3)) * (*reach, 50)
    origin = exactly([(lon, lat, 0)], 4326, crs)[0]
    return cloud_at(position).assign_coords(origin=("axis", origin)).assign_attrs(crs=crs)


def collection(*rings):
    return {"type": "MultiPolygon", "coordinates": [[ring] for ring in rings]}


def bow_tie(lon, lat):
    return [(lon, lat), (lon + 1, lat + 1), (lon + 1, lat), (lon, lat + 1), (lon, lat)]


@pytest.mark.parametrize("crs", [UTM, "EPSG:4978"])
@pytest.mark.parametrize("reach", [150_000, 900_000])
@pytest.mark.parametrize("share", [(-2, 2), (0.8, 2)])
def test_areas_hold_over_all_of_a_long_cloud(crs, reach, share):
    cloud = sf.reproject(spread(UTM, 9, 48, (20_000, reach)), crs).compute()
    south, north = 48 + np.array(share) * reach / 111_000
    area = shapely.Polygon([(8, south), (9.1, south), (9.05, north), (8, north)])
    expected = inside(cloud, area)
    assert expected.sum() > 200
    np.testing.assert_array_equal(sf.crop(cloud, polygon=area).keep, expected)


def test_a_faulty_ring_matters_only_where_splats_lie(cli, tmp_path):
    cloud, sound = spread(UTM, 9, 48, (9000, 400_000)), shapely.box(8, 47, 10, 49)
    rings = [sound.exterior.coords[:], bow_tie(-170, -85), bow_tie(9.5, 50), [(0, 0), (1, 1)]]
    kept = sf.crop(cloud, polygon=collection(*rings)).keep
    np.testing.assert_array_equal(kept, inside(cloud, sound))
    sf.write_cloud(cloud, tmp_path / "in.zarr")
    (file := tmp_path / "a.geojson").write_text(json.dumps(collection(*rings, bow_tie(8.5, 50))))
    outcome = cli("convert", tmp_path / "in.zarr", tmp_path / "out.ply", "--crop-polygon", file)
    assert "a.geojson is not valid: Self-intersection[9 50.5]" in outcome.err
    assert outcome.status
    assert not (tmp_path / "out.ply").exists()


@pytest.mark.parametrize(
    "along", [(179.9, -179.9), (179.9, 180.1), (-180.1, -179.9), (179.9, 180, -180, -179.9)]
)
def test_a_ring_across_the_antimeridian_takes_the_short_way(along):
    cloud = spread("EPSG:32760", 179.99, -16.8, (30_000, 30_000))
    shell = [*((lon, -16.9) for lon in along), *((lon, -16.7) for lon in along[::-1])]
    hole = shapely.box(-179.98, -16.85, -179.95, -16.75).exterior.coords[:]
    lon, lat, _ = exactly(world(cloud), cloud.crs, 4326).T
    in_hole = (abs(lon + 179.965) < 0.015) & (abs(lat + 16.8) < 0.05)
    holes = [hole] if along[-1] < 0 else [[(x + 360, y) for x, y in hole]]
    kept = sf.crop(cloud, polygon={"type": "Polygon", "coordinates": [shell, *holes]}).keep
    np.testing.assert_array_equal(kept, (abs(lon) > 179.9) & (abs(lat + 16.8) < 0.1) & ~in_hole)


def test_a_cap_from_one_side_of_the_map_to_the_other_holds_the_pole():
    cloud, cap = spread("EPSG:3031", 0, -89.9, (99_000, 99_000)), shapely.box(-180, -90, 180, -89.5)
    np.testing.assert_array_equal(sf.crop(cloud, polygon=cap).keep, inside(cloud, cap))


def test_one_change_of_datum_is_made_and_named(cli, tmp_path):
    cloud, area = spread("EPSG:23032", 9, 48, (900, 900)), shapely.box(8.995, 47.995, 9.005, 48.005)
    sf.write_cloud(cloud, tmp_path / "in.ply")
    x, y, _ = cloud.origin.values
    named = {"crs": {"type": "name", "properties": {"name": cloud.crs}}}
    for document, lines in ((mapping(shapely.box(x, y, x + 99, y + 99)) | named, 0), (area, 1)):
        (file := tmp_path / "a.json").write_text(json.dumps(mapping(area) if lines else document))
        outcome = cli(
            "convert", tmp_path / "in.ply", tmp_path / f"{lines}.ply", "--crop-polygon", file
        )
        assert outcome.err.count("Changing datum") == lines
    # Without the shift of over 100 m, hundreds would differ.
    assert (sf.crop(cloud, polygon=area).keep != inside(cloud, area)).sum() < 20


def test_a_cloud_with_an_up_of_its_own_is_cut_on_the_map():
    cloud = site()
    east, north, up = cloud.position.values.T
    turned = cloud.assign(position=(cloud.position.dims, np.column_stack([east, up, -north])))
    kept = sf.crop(turned.assign_attrs(up="y"), polygon=AREA).keep
    np.testing.assert_array_equal(kept, inside(cloud))
