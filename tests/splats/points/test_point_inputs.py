"""LAS, LAZ and plain PLY open as splats that lie in their surface and close it."""

import zipfile

import laspy
import numpy as np
import pyproj
import pytest
import rasterio
from scipy.spatial import KDTree

import splatflow as sf
from tests.splats.points.lidar import CORNER, geo_keys, ground, pdal, save_las, wkt_record, world
from tests.splats.reference import rotation_matrices
from tests.splats.sources.plies import save

pytestmark = pytest.mark.slow

POINTS, NUMBERS = ground(600) + CORNER, np.arange(600)
COLOUR = {"red": NUMBERS * 100, "green": 65535 - NUMBERS, "blue": NUMBERS % 7 * 9000}


def in_file_order(cloud, points=POINTS):
    distances, rows = KDTree(world(cloud)).query(points)
    assert cloud.sizes["splat"] == len(points)
    assert distances.max() < 0.001
    return cloud.compute().isel(splat=rows)


@pytest.mark.parametrize("ending", ["las", "laz"])
@pytest.mark.parametrize("format", range(11))
def test_every_point_format(format, ending, tmp_path):
    names, version = [*laspy.PointFormat(format).dimension_names], "11223344444"[format]
    fields = {"classification": NUMBERS % 6, "intensity": NUMBERS, "return_number": NUMBERS % 5}
    fields |= {"gps_time": NUMBERS / 4, "nir": NUMBERS, "point_source_id": NUMBERS, **COLOUR}
    fields = {name: values for name, values in fields.items() if name in names}
    fields["echo"] = NUMBERS.astype("f4") / 2
    path = save_las(tmp_path / f"a.{ending}", POINTS, format, f"1.{version}", **fields)
    cloud = in_file_order(sf.open_cloud(path))
    assert cloud.attrs == {"up": "z"}
    for name in fields.keys() - COLOUR.keys():
        np.testing.assert_array_equal(cloud[name], fields[name])
    if "red" in names:
        np.testing.assert_allclose(sf.colour(cloud).T * 65535, [*COLOUR.values()], atol=0.1)
    else:
        assert np.corrcoef(sf.colour(cloud)[:, 0], NUMBERS)[0, 1] > 0.99


def test_version_1_0_and_eight_bits_in_sixteen(tmp_path):
    colour = dict.fromkeys(COLOUR, NUMBERS % 256)
    data = bytearray(save_las(tmp_path / "a.las", POINTS, 2, "1.2", **colour).read_bytes())
    data[25] = 0
    (tmp_path / "a.las").write_bytes(data)
    cloud = in_file_order(sf.open_cloud(tmp_path / "a.las"))
    np.testing.assert_allclose(sf.colour(cloud)[:, 1] * 255, NUMBERS % 256, atol=0.001)


@pytest.mark.parametrize("format", [1, 6])
def test_noise_and_withheld_points_are_counted_and_can_be_kept(format, tmp_path):
    marks = {"classification": np.r_[7, 7, 18, [2] * 597], "withheld": NUMBERS >= 595}
    path = save_las(tmp_path / "a.laz", POINTS, format, **marks)
    in_file_order(cloud := sf.open_cloud(path), POINTS[3:595])
    assert sf.write_cloud(cloud, tmp_path / "a.zarr").dropped == {"withheld": 5, "noise": 3}
    sf.write_cloud(sf.open_cloud(path, keep_noise=True), tmp_path / "b.laz")
    copy = laspy.read(tmp_path / "b.laz")
    distances, rows = KDTree(copy.xyz).query(POINTS)
    assert distances.max() < 1e-6
    for name, values in marks.items():
        np.testing.assert_array_equal(np.array(copy[name])[rows], values)


_OWN_MAP = {1024: 1, 2048: 4326, 3072: 32767, 3074: 32767, 3075: 1, 3076: 9001}
_OWN_MAP |= {3080: 9.5, 3081: 0.0, 3082: 500_000.0, 3083: 0.0, 3092: 1.0}


@pytest.mark.parametrize(
    ("records", "crs", "factors"),
    [
        (geo_keys({1024: 1, 2048: 4258, 3072: 25832}), "EPSG:25832", 1),
        (geo_keys({3072: 25832, 4096: 7837}), "EPSG:25832+7837", 1),
        (geo_keys({3072: 26910, 4096: 5103, 4099: 9002}), "EPSG:26910+5703", (1, 1, 0.3048)),
        (geo_keys({3072: 2263, 3076: 9002, 4099: 9001}), "EPSG:2263", (1, 1, 3937 / 1200)),
        (geo_keys(_OWN_MAP), "+proj=tmerc +lon_0=9.5 +x_0=500000 +datum=WGS84", 1),
        ([wkt_record(pyproj.CRS("EPSG:31468+5783").to_wkt("WKT1_GDAL"))], "EPSG:31468+5783", 1),
        ([wkt_record(pyproj.CRS(32632).to_wkt("WKT1_ESRI"))], "EPSG:32632", 1),
    ],
)
def test_the_crs_and_its_units(records, crs, factors, tmp_path):
    cloud = sf.open_cloud(save_las(tmp_path / "a.las", POINTS, 3, "1.2", records))
    assert cloud.crs == crs or pyproj.CRS(cloud.crs).to_proj4() == pyproj.CRS(crs).to_proj4()
    assert crs[0] == "+" or cloud.crs == crs
    in_file_order(cloud, POINTS * factors)


def test_a_crs_after_the_points_an_unknown_one_and_degrees(tmp_path):
    path, record = tmp_path / "a.laz", wkt_record(pyproj.CRS(25832).to_wkt())
    assert sf.open_cloud(save_las(path, POINTS, extended=[record])).crs == "EPSG:25832"
    with pytest.warns(sf.SplatflowWarning, match="CRS is not a known one"):
        assert "crs" not in sf.open_cloud(save_las(path, POINTS, records=[wkt_record("x")])).attrs
    with pytest.raises(sf.SplatflowError, match="is in degrees"):
        sf.open_cloud(save_las(path, ground(9), records=geo_keys({1024: 2, 2048: 4326})))


def test_what_pdal_writes_as_copc(tmp_path):
    points = np.unique(ground(120_000, 500), axis=0) + CORNER
    records = [wkt_record(pyproj.CRS(25832).to_wkt("WKT1_GDAL"))]
    source, copc = save_las(tmp_path / "a.las", points, records=records), tmp_path / "a.copc.laz"
    pdal(
        "translate",
        source,
        copc,
        "--writers.copc.forward=scale,offset",
        "--writers.copc.a_srs=EPSG:25832",
    )
    assert in_file_order(sf.open_cloud(copc), points).crs == "EPSG:25832"


@pytest.mark.parametrize("name", ["a.las", "a.laz"])
def test_a_file_that_is_cut_short_is_refused(name, tmp_path):
    path = save_las(tmp_path / name, POINTS)
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(sf.SplatflowError, match=f"{name} is cut short"):
        sf.open_cloud(path)


@pytest.mark.parametrize(
    ("kind", "white", "text"), [("u1", 255, False), ("u2", 65535, False), ("f4", 1, True)]
)
def test_a_plain_ply_zipped_or_not_and_as_csv(kind, white, text, tmp_path):
    levels = (NUMBERS / 599 * white).astype(kind)
    columns = dict(zip("xyz", POINTS.T, strict=True)) | dict.fromkeys(COLOUR, levels)
    paths = [save(tmp_path / "a.ply", columns | {"label": NUMBERS.astype("i4")}, text=text)]
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.write(paths[0], "a.ply")
    table = np.column_stack([*columns.values(), NUMBERS])
    np.savetxt(tmp_path / "a.csv", table, "%.12g", ",", header="X,Y,Z,R,G,B,label", comments="//")
    for path in (*paths, tmp_path / "a.zip", tmp_path / "a.csv"):
        cloud = in_file_order(sf.open_cloud(path))
        np.testing.assert_allclose(sf.colour(cloud)[:, 0], levels / white, atol=1e-6)
        np.testing.assert_array_equal(cloud.label, NUMBERS)


def test_a_chunk_that_asks_for_gigabytes_is_refused(tmp_path):
    data = bytearray(save_las(path := tmp_path / "a.laz", POINTS).read_bytes())
    first_layer = int.from_bytes(data[96:100], "little") + 8 + 36 + 4
    data[first_layer + 3] = 255
    path.write_bytes(data)
    with pytest.raises(sf.SplatflowError, match="its chunk promises 4,27"):
        sf.open_cloud(path)


def save_points(path, points):
    return save(path, dict(zip("xyz", np.float32(points).T, strict=True)))


def test_sizes_are_those_of_an_exact_search_on_any_resources(tmp_path, scheduler):
    points = np.random.default_rng(0).uniform(0, 100, (150_000, 3)).astype("f4") * [1, 1, 0]
    path = save_points(tmp_path / "a.ply", points)
    cloud = sf.open_cloud(path, resources=sf.Resources(memory="130MB", workers=1)).compute()
    assert cloud.identical(sf.open_cloud(path, resources=sf.Resources(scheduler=scheduler)))
    position = cloud.position.values.astype(float)
    others = position[KDTree(position).query(position, 15)[1][:, 1:]]
    spacing = np.sqrt(2 * np.pi * others.var(axis=1).sum(axis=1) / 14)
    # Rounding may tie a point's last two neighbours.
    assert np.mean(abs(sf.scale(cloud) / (0.9 * spacing) - 1) > 1e-4) < 1e-4


def test_discs_lie_in_the_surface_and_close_it_and_a_stray_point_stays_small(tmp_path):
    cloud = sf.open_cloud(
        save_points(tmp_path / "a.ply", [*ground(5000), (25, 25, 15), (0, 0, 900)])
    )
    is_ground = abs(cloud.position[:, 2] - cloud.position[:, 0] / 2).values < 0.1
    normals = rotation_matrices(cloud.rotation.values)[is_ground, :, 2]
    assert np.quantile(normals @ [-1, 0, 2] / 5**0.5, 0.01) > 0.999
    assert sf.scale(cloud)[~is_ground].max() < 2 * np.median(sf.scale(cloud))
    sf.write_cloud(cloud, tmp_path / "a.tif", up="z", bounds=(2, 2, 48, 48), pixel_size=0.2)
    with rasterio.open(tmp_path / "a.tif") as raster:
        assert np.mean(raster.read(4) > 127) > 0.995


@pytest.mark.parametrize("points", [[(1, 2, 3)], [(1, 2, 3)] * 70_000, [(0, 0, 0), (np.nan, 0, 0)]])
def test_points_with_no_neighbours_to_speak_of(points, tmp_path):
    cloud = sf.open_cloud(save_points(tmp_path / "a.ply", points))
    assert cloud.sizes["splat"] == np.isfinite(points).all(axis=1).sum()
    assert sf.drop_invalid(cloud).keep.all()


def test_tiles_merge_and_a_plan_knows_their_variables(tmp_path, cli):
    for number in range(2):
        points = POINTS + np.array([50 * number, 0, 0])
        save_las(tmp_path / f"{number}.laz", points, classification=NUMBERS % 3)
    command = (
        "convert",
        tmp_path / "?.laz",
        tmp_path / "ground.zarr",
        "--where",
        "classification == 2",
    )
    assert "Sizing" in cli(*command, "--dry-run").out
    assert "400 splats" in cli(*command).err
