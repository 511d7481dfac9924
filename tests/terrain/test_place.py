"""Units, depths, datums and side files of elevation models. The matrix of formats is in place/."""

import json

import numpy as np
import pyproj
import pytest
import rasterio
import xarray as xr
from PIL import Image
from rasterio.control import GroundControlPoint

import splatflow as sf
from tests.support.grids import EGM96, geoid_installed
from tests.support.proxy import LoopbackServer, QuietHandler
from tests.terrain.models import CORNER, UTM, ramp, raster
from tests.terrain.placed import tiles_of

pytestmark = pytest.mark.filterwarnings("ignore:.*does not take a heightmap")

US_FOOT = 1200 / 3937
WORLD_FILE = "10\n0\n0\n-10\n691005\n5334995\n"


def first_vertex(field, folder, **options):
    """Return its longitude, latitude and height above the ellipsoid."""
    sf.write_terrain(field, folder / "tileset.json", overwrite=True, **options)
    to_degrees = pyproj.Transformer.from_crs(4978, 4979, always_xy=True)
    return to_degrees.transform(*next(tiles_of(folder / "tileset.json")).earth[0])


def described(field, path, **options):
    sf.write_terrain(field, path, **options)
    return json.loads(path.with_name(f"{path.name}.json").read_text())


@pytest.mark.parametrize(
    ("crs", "corner", "unit", "across", "up"),
    [
        ("EPSG:26910", (550_000, 4_180_000), "Foot_US", 1, US_FOOT),
        ("EPSG:26910", (550_000, 4_180_000), "centimetres above sea level", 1, 0.01),
        ("EPSG:2227", (6e6, 2.1e6), "metre", US_FOOT, 1),
        ("EPSG:2227", (6e6, 2.1e6), "elevation", US_FOOT, US_FOOT),
        ("EPSG:26910+6360", (550_000, 4_180_000), "", 1, US_FOOT),
    ],
)
def test_heights_are_in_the_unit_of_their_band(crs, corner, unit, across, up, tmp_path):
    path = tmp_path / "a.tif"
    raster(path, ramp(), crs, corner, then={"units": [unit]}, GEOTIFF_VERSION="1.0")
    field = sf.open_terrain(path)
    assert field.attrs["crs"] == crs
    assert first_vertex(field, tmp_path, height_offset=2)[2] == pytest.approx(
        1000 * up + 2, abs=1e-3
    )
    slope = np.degrees(np.arctan(np.hypot(10, 1) * up / (10 * across)))
    np.testing.assert_allclose(sf.terrain_layer(field, "slope"), slope, rtol=1e-5)


@pytest.mark.parametrize(
    ("crs", "corner", "step"),
    [
        ("EPSG:3857", (1e6, 8_399_738), 900),
        ("EPSG:3413", (3e6, -2e6), 900),
        ("EPSG:4326", (8, 61), 0.01),
    ],
)
def test_slopes_and_engines_get_true_ground_lengths(crs, corner, step, tmp_path):
    field = sf.open_terrain(raster(tmp_path / "a.tif", 40 * ramp(side=33), crs, corner, step))
    to_degrees = pyproj.Transformer.from_crs(crs, 4326, always_xy=True).transform
    lon, lat = to_degrees(*np.meshgrid(field.x, field.y))
    across, down = (
        pyproj.Geod(ellps="WGS84").inv(lon[a], lat[a], lon[b], lat[b])[2] / 2
        for a, b in (
            np.s_[(np.s_[1:-1, :-2]), (np.s_[1:-1, 2:])],
            np.s_[(np.s_[:-2, 1:-1]), (np.s_[2:, 1:-1])],
        )
    )
    normals = sf.terrain_layer(field, "normal").values
    east, north, up = np.moveaxis(normals[1:-1, 1:-1], -1, 0)
    np.testing.assert_allclose([-east / up, north / up], [400 / across, 40 / down], rtol=1e-5)
    np.testing.assert_array_equal(sf.terrain_layer(field.chunk(7), "normal"), normals)
    scale = described(field, tmp_path / "a.png")["unreal"]["scale"]
    assert scale[:2] == pytest.approx([100 * across[15, 15], 100 * down[15, 15]], rel=1e-5)


@pytest.mark.parametrize(
    "crs",
    ['LOCAL_CS["site",UNIT["metre",1]]', "+proj=eqc +R=3396190 +units=m"],
    ids=["site", "Mars"],
)
def test_a_model_that_is_not_on_earth_has_slopes(crs, tmp_path):
    field = sf.open_terrain(raster(tmp_path / "a.tif", ramp(), crs, (0, 0)))
    np.testing.assert_allclose(sf.terrain_layer(field, "slope"), 45.143, atol=1e-3)
    assert described(field, tmp_path / "a.png")["unreal"]["scale"][:2] == [1000, 1000]


def test_packed_values_are_unpacked(tmp_path):
    values = ramp("int16")
    values[3, 4] = -32768
    attrs = {"scale_factor": 0.25, "add_offset": 100.0, "_FillValue": -32768, "units": "ft"}
    packed = xr.DataArray(values, attrs=attrs)
    expected = np.where(values > 0, values / 4 + 100, np.nan)
    for name in ("a.tif", "a.zarr"):
        sf.write_terrain(packed, tmp_path / name)
        np.testing.assert_array_equal(sf.open_terrain(tmp_path / name), expected)
    domain = sf.Domain(0, 500, step=0.25)
    levels = sf.quantize(packed[4:], domain, method="nearest", input_range=(0, 500))
    np.testing.assert_array_equal(levels, expected[4:])
    assert levels.attrs["units"] == "ft"


def test_heights_above_a_geoid_need_its_grid_or_an_offset(cli, tmp_path):
    flags = (
        tmp_path / "out/tileset.json",
        "--from",
        raster(tmp_path / "a.tif", ramp(), f"{UTM}+5773"),
    )
    outcome = cli("terrain", *flags)
    assert (outcome.status, "--height-offset" in outcome.err) == (1, True), outcome.err
    assert not (tmp_path / "out").exists()
    assert cli("terrain", *flags, "--height-offset", 45).status == 0
    earth = next(tiles_of(flags[0])).earth[0]
    assert pyproj.Transformer.from_crs(4978, 4979).transform(*earth)[2] == pytest.approx(1045)
    assert "not on the globe" in cli("terrain", *flags[:1], "--size", 9, "--height-offset", 1).err


def test_a_wide_tileset_follows_the_geoid_and_stays_in_its_boxes(tmp_path):
    coords = {"y": 12 - 0.25 * np.arange(41), "x": 75.1 + 0.25 * np.arange(41)}
    field = xr.DataArray(np.zeros((41, 41)), coords, attrs={"crs": "EPSG:4326+5773"})
    with geoid_installed():
        sf.write_terrain(field, tmp_path / "tileset.json", tile_size=17)
    to_degrees = pyproj.Transformer.from_crs(4978, 4979, always_xy=True).transform
    to_geoid = pyproj.Transformer.from_pipeline(f"+proj=vgridshift +grids={EGM96}").transform
    for tile in tiles_of(tmp_path / "tileset.json"):
        above = to_geoid(*to_degrees(*tile.earth.T))[2]
        assert np.abs(above[above > -1000]).max() < 0.3
        middle, *axes = np.reshape(tile.entry["boundingVolume"]["box"], (4, 3))
        assert np.abs((tile.local - middle) @ np.linalg.inv(axes)).max() <= 1


@pytest.mark.parametrize("attrs", [{"crs": f"{UTM}+5715"}, {"crs": UTM, "positive": "down"}])
def test_depths_lie_below_the_sea(attrs, cli, tmp_path):
    heights = -sf.open_terrain(raster(tmp_path / "a.tif", ramp("uint16"))).astype("f4")
    depths = sf.open_terrain(tmp_path / "a.tif").assign_attrs(attrs)
    sf.write_terrain(depths, tmp_path / "copy.tif")
    depths = sf.open_terrain(tmp_path / "copy.tif")
    np.testing.assert_array_equal(depths, ramp())
    sf.write_terrain(depths, tmp_path / "b.png")
    assert np.array(Image.open(tmp_path / "b.png")).argmax() == 0
    for field in depths, sf.open_terrain(tmp_path / "b.png"):
        assert first_vertex(field, tmp_path, height_offset=40)[2] == pytest.approx(-960, abs=1e-3)
        assert not sf.terrain_layer(field, "land").any()
        normals = (sf.terrain_layer(each, "normal") for each in (field, heights))
        np.testing.assert_allclose(*normals)
    assert cli("preview", tmp_path / "copy.tif", tmp_path / "map.png", "--size", 32).status == 0
    assert np.argmax(Image.open(tmp_path / "map.png").getpixel((9, 9))) == 2


def test_a_datum_is_shifted_or_refused(tmp_path):
    path = raster(tmp_path / "a.tif", ramp(), "EPSG:31468", (4_468_495, 5_333_305))
    field = sf.open_terrain(path)
    expected = pyproj.Transformer.from_crs(31468, 4326, always_xy=True).transform(4468500, 5333300)
    assert first_vertex(field, tmp_path)[:2] == pytest.approx(expected, abs=2e-5)
    bare = "+proj=tmerc +lon_0=12 +x_0=4500000 +ellps=bessel +units=m"
    with pytest.raises(sf.SplatflowError, match="no shift"):
        first_vertex(field.assign_attrs(crs=bare), tmp_path)


@pytest.mark.parametrize(
    ("crs", "has_notes"),
    [
        ("+proj=eqearth +lon_0=150 +datum=WGS84", True),
        ("+proj=utm +zone=32 +datum=WGS84 +vunits=ft", True),
        ("+proj=laea +lat_0=50 +lon_0=10 +datum=WGS84", False),
        ("+proj=utm +zone=32 +datum=WGS84", False),
        ("EPSG:7415", False),
    ],
)
def test_a_geotiff_keeps_any_crs(crs, has_notes, tmp_path):
    sf.write_terrain(ramp(), tmp_path / "a.tif", crs=crs)
    crs = pyproj.CRS(crs).to_wkt()
    with rasterio.open(tmp_path / "a.tif") as file:
        assert pyproj.CRS(file.crs.to_wkt(version="WKT2_2019")).equals(crs)
    assert pyproj.CRS(sf.open_terrain(tmp_path / "a.tif").attrs["crs"]).equals(crs)
    assert (tmp_path / "a.tif.aux.xml").exists() == has_notes
    sf.write_terrain(ramp(), tmp_path / "a.tif", crs=UTM, overwrite=True)
    assert sf.open_terrain(tmp_path / "a.tif").crs == UTM


@pytest.mark.parametrize(
    "names",
    ["a.tif a.tfw", "A.TIF A.TFW", "a.tif a.TFW", "a.tif a.tifw", "a.tiff a.tiffw", "a.tif a.wld"],
)
def test_a_world_file_places_a_model_as_gdal_does(names, cli, tmp_path):
    path, world = (tmp_path / name for name in names.split())
    raster(path, ramp(), None, None)
    world.write_text(WORLD_FILE)
    field = sf.open_terrain(path)
    with rasterio.open(path) as file:
        assert (field.x[3], field.y[5]) == file.xy(5, 3) == (691_035, 5_334_945)
    outcome = cli("terrain", tmp_path / "b.zarr", "--from", path, "--origin", "691005,5334995")
    assert "already has its place" in outcome.err


def test_tie_points_place_a_model_if_they_make_an_upright_grid(tmp_path):
    def tied(turn):
        points = [
            GroundControlPoint(
                row, column, CORNER[0] + 10 * column + turn * row, CORNER[1] - 20 * row
            )
            for row, column in ((0, 0), (0, 16), (16, 3))
        ]
        return raster(tmp_path / "a.tif", ramp(), None, None, then={"gcps": (points, UTM)})

    field = sf.open_terrain(tied(0))
    assert (field.x[1], field.y[1], field.crs) == (
        pytest.approx(691_015),
        pytest.approx(5_334_970),
        UTM,
    )
    with pytest.raises(sf.SplatflowError, match="gdalwarp"):
        sf.open_terrain(tied(2))
    with pytest.raises(sf.SplatflowError, match="does not say where"):
        sf.open_terrain(raster(tmp_path / "b.tif", ramp(), UTM, None))
    (tmp_path / "c.tab").write_text("!table")
    with pytest.raises(sf.SplatflowError, match=r"its place in c\.tab"):
        sf.open_terrain(raster(tmp_path / "c.tif", ramp(), None, None))


def test_a_window_and_layers_of_a_model_that_runs_backward_have_north_up(tmp_path):
    upright = sf.open_terrain(raster(tmp_path / "a.tif", ramp() ** 2 // 100))
    runs = {"a": (upright, (2, 3, 5, 7)), "b": (upright[::-1, ::-1], (9, 6, 5, 7))}
    for run, (field, window) in runs.items():
        sf.write_terrain(
            field, tmp_path / run / "h.png", window=window, layers=["normal"], height_range=(0, 2e4)
        )
    for name in ("h.png", "h_normal.png", "h.png.json"):
        assert (tmp_path / "a" / name).read_bytes() == (tmp_path / "b" / name).read_bytes()


class Folder(QuietHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        if not (file := self.server.folder / self.path[1:]).is_file():
            return self.answer(self.server.missing, [], b"<!DOCTYPE html><p>Not here")
        return self.answer(200, [], file.read_bytes())

    do_HEAD = do_GET


@pytest.fixture
def site(tmp_path):
    with LoopbackServer(Folder) as server:
        server.folder, server.asked, server.missing = tmp_path, [], 404
        yield server


@pytest.mark.parametrize("missing", [404, 403, 200])
def test_side_files_count_on_a_server_too(missing, site, tmp_path):
    site.missing = missing
    raster(tmp_path / "a.tif", ramp(), None, None)
    (tmp_path / "a.wld").write_text(WORLD_FILE)
    assert sf.open_terrain(f"{site.url}/a.tif").x[0] == 691_005


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.tif.aux.xml", "<PAMDataset><SRS>{url}</SRS></PAMDataset>"),
        (
            "a.tif.aux.xml",
            '<PAMDataset><Metadata domain="OVERVIEWS"><MDI key="OVERVIEW_FILE">/vsicurl/{url}</MDI>'
            "</Metadata></PAMDataset>",
        ),
        (
            "a.tif.msk",
            '<VRTDataset rasterXSize="16" rasterYSize="16"><Metadata><MDI '
            'key="INTERNAL_MASK_FLAGS_1">2</MDI></Metadata><VRTRasterBand dataType="Byte" band="1">'
            "<SimpleSource><SourceFilename>/vsicurl/{url}</SourceFilename></SimpleSource>"
            "</VRTRasterBand></VRTDataset>",
        ),
    ],
    ids=["CRS", "overviews", "mask"],
)
def test_no_side_file_makes_gdal_follow_a_url(name, text, site, cli, tmp_path):
    (tmp_path / name).write_text(text.format(url=f"{site.url}/other.tif"))
    raster(tmp_path / "plain.tif", ramp()).rename(tmp_path / "a.tif")
    cli("terrain", tmp_path / "b.zarr", "--from", tmp_path / "a.tif")
    assert (
        "not a known CRS" in cli("terrain", tmp_path / "c.tif", "--size", 9, "--crs", site.url).err
    )
    assert not site.asked
