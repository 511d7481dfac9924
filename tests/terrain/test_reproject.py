"""A terrain in another CRS, against GDAL's warper and pyproj."""

from types import SimpleNamespace

import numpy as np
import pyproj
import pytest
import rasterio
import rasterio.warp

import splatflow as sf
from splatflow.place import route
from splatflow.terrain.sources import model, mosaic, warp
from tests.support.grids import EGM96, geoid_installed
from tests.terrain.models import UTM, raster, rough, warped_by_gdal
from tests.terrain.placed import tiles_of

DEGREES = {"crs": "EPSG:4326", "corner": (11.5, 48.2), "step": 1 / 1200}


@pytest.fixture
def holed(tmp_path):
    values = rough((70, 90), "i2")
    values[20:31, 40:47] = -32768
    return raster(tmp_path / "a.tif", values, **DEGREES, nodata=-32768)


def places(field, crs):
    way = pyproj.Transformer.from_crs(field.attrs["crs"], crs, always_xy=True)
    return way.transform(*np.meshgrid(field.x, field.y))


@pytest.mark.parametrize(
    ("crs", "size"), [(UTM, None), ("EPSG:3857", None), ("EPSG:3035", (200, 150)), (UTM, (21, 17))]
)
def test_it_agrees_with_gdal(crs, size, holed):
    field = sf.open_terrain(holed, to_crs=crs, size=size)
    with rasterio.open(holed) as file:
        grid, *sides = rasterio.warp.calculate_default_transform(
            file.crs, crs, 90, 70, *file.bounds
        )
    across, down = (float(at[1] - at[0]) for at in (field.x, field.y))
    assert (field.x[0] - across / 2, field.y[0] - down / 2) == pytest.approx(
        (grid.c, grid.f), abs=0.01
    )
    if size:
        assert field.shape[::-1] == size
    else:
        assert (across, -down) == pytest.approx((grid.a, grid.a))
        assert field.shape[::-1] == pytest.approx(sides, abs=1)
    # GDAL sets its kernel's width anew for each of its own blocks, unless it is given one.
    scales = np.divide(field.shape, (70, 90))
    expected = warped_by_gdal(holed, field, YSCALE=scales[0], XSCALE=scales[1])
    # Neighbours differ by up to 800, so this is a two-thousandth of a sample.
    np.testing.assert_allclose(field, expected, atol=0.4)


def test_no_blocks_or_resources_change_a_byte(holed, cli, tmp_path, monkeypatch):
    with rasterio.open(holed) as file:
        values = file.read(1)
    for left in (0, 44):
        place = DEGREES | {"corner": (11.5 + left / 1200, 48.2)}
        raster(tmp_path / f"t{left}.tif", values[:, left : left + 46], **place, nodata=-32768)
    whole = sf.open_terrain(holed, to_crs=UTM)
    np.testing.assert_allclose(sf.open_terrain(tmp_path / "t*.tif", to_crs=UTM), whole, atol=1e-4)
    sf.write_terrain(whole, tmp_path / "one.tif")
    monkeypatch.setattr(mosaic, "BLOCK_SIDE", 37)
    monkeypatch.setattr(warp, "BLOCK_SIDE", 50)
    monkeypatch.setattr(model, "BLOCK_SAMPLES", 3000)
    flags = "--from", holed, "--to-crs", UTM, "--workers", 3, "--memory", "2GB"
    assert cli("terrain", tmp_path / "many.tif", *flags).status == 0
    assert (tmp_path / "many.tif").read_bytes() == (tmp_path / "one.tif").read_bytes()


def test_tiles_in_two_zones_and_units_become_one(tmp_path):
    """Each holds its latitude, as a height."""
    paths = []
    for crs, metres in (UTM, 1), ("EPSG:32633", 0.3048):
        x, y = pyproj.Transformer.from_crs(4326, crs, always_xy=True).transform(12, 48)
        path = raster(
            tmp_path / f"{crs[5:]}.tif", rough((30, 30)), crs, (x - 2500 * (metres == 1), y), 100
        )
        heights = 1000 * (places(sf.open_terrain(path), 4326)[1] - 47) / metres
        unit = {"units": ["m" if metres == 1 else "ft"]}
        paths.append(raster(path, heights, crs, (x - 2500 * (metres == 1), y), 100, then=unit))
    field = sf.open_terrain(paths, to_crs="EPSG:3035").compute()
    errors = np.abs(field - 1000 * (places(field, 4326)[1] - 47))
    assert field.count() > 1600
    assert errors.median() < 1e-3
    assert errors.max() < 0.5


def test_a_datum_shift_is_the_published_one_and_none_is_guessed(cli, tmp_path):
    ramp = np.tile(10.0 * np.arange(40), (40, 1))
    path = raster(tmp_path / "a.tif", ramp, "EPSG:23032")
    outcome = cli("terrain", tmp_path / "b.tif", "--from", path, "--to-crs", UTM)
    assert "Changing datum by ED50 to WGS 84" in outcome.err
    field = sf.open_terrain(tmp_path / "b.tif")[2:-2, 2:-2]
    assert abs(field.x[0] - 691_025) > 50
    np.testing.assert_allclose(field, places(field, 23032)[0] - 691_005, atol=0.01)
    raster(path, ramp, "+proj=utm +zone=32 +ellps=bessel")
    with pytest.raises(sf.SplatflowError, match="knows no shift"):
        sf.open_terrain(path, to_crs=UTM)


def test_heights_follow_their_datum(cli, tmp_path, monkeypatch):
    path = raster(tmp_path / "a.tif", np.full((40, 40), 500.0), **DEGREES)
    options = {"crs": "EPSG:4326+5773", "to_crs": UTM}
    with pytest.raises(sf.SplatflowError, match="--height-offset"):
        sf.open_terrain(path, **options)
    assert sf.open_terrain(path, **options, height_offset=45)[9, 9] == pytest.approx(545)
    same = sf.open_terrain(path, **options | {"to_crs": "EPSG:32632+5773"})
    assert (same[9, 9], same.attrs["crs"]) == (pytest.approx(500), "EPSG:32632+5773")
    with geoid_installed():
        lazy = sf.open_terrain(path, **options)[3:-3, 3:-3]
        field = lazy.compute(scheduler="synchronous")  # Older threads do not see the grid.
        lift = pyproj.Transformer.from_pipeline(f"+proj=vgridshift +grids={EGM96} +multiplier=1")
        expected = lift.transform(*places(field, 4326), np.full(field.shape, 500.0))[2]
    np.testing.assert_allclose(field, expected, atol=0.005)
    # Such a thread, or a worker with no grid, gets infinities from PROJ and no error.
    lost = SimpleNamespace(transform=lambda x, *_, **__: x.fill(np.inf))
    with monkeypatch.context() as patch:
        patch.setattr(route, "_transformer", lambda _: lost)
        with pytest.raises(sf.SplatflowError, match="Every worker needs"):
            lazy.compute()
    assert 540 < field.min() < 550
    flags = "--crs", options["crs"], "--to-crs", UTM, "--height-offset", 45, "--window", "5,5,9,9"
    assert cli("terrain", tmp_path / "tileset.json", "--from", path, *flags).status == 0
    [tile] = tiles_of(tmp_path / "tileset.json")
    assert pyproj.Transformer.from_crs(4978, 4979).transform(*tile.earth.T)[
        2
    ].max() == pytest.approx(545, abs=0.01)


@pytest.mark.parametrize(
    ("crs", "to_crs", "height", "unit"),
    [
        ("EPSG:2263", "EPSG:26918", 100, "US survey foot"),
        ("EPSG:2263+6360", "EPSG:26918+5703", 100 * 1200 / 3937, None),
    ],
)
def test_feet_stay_unless_the_new_crs_names_a_unit(crs, to_crs, height, unit, tmp_path):
    path = raster(tmp_path / "a.tif", np.full((9, 9), 100.0), crs, (990_000, 200_000))
    field = sf.open_terrain(path, to_crs=to_crs)
    assert (field[4, 4], field.attrs.get("units")) == (pytest.approx(height), unit)


def test_across_the_antimeridian_and_around_a_pole(tmp_path):
    ramp = np.tile(np.arange(40.0), (40, 1))
    path = raster(tmp_path / "a.tif", ramp, "EPSG:32760", (800_000, 8_120_000), 1000)
    field = sf.open_terrain(path, to_crs="EPSG:4326")
    assert 179 < field.x[0] < 180 < field.x[-1] < 181
    sf.write_terrain(field, tmp_path / "b.tif")
    field = sf.open_terrain(tmp_path / "b.tif", to_crs="EPSG:32760")[5:-5, 5:-5]
    np.testing.assert_allclose(field, (field.x - 800_500).broadcast_like(field) / 1000, atol=0.05)
    path = raster(path, ramp, "EPSG:3031", (-20_000, 20_000), 1000)
    field = sf.open_terrain(path, to_crs="EPSG:4326", size=(72, 40))[-20:]
    np.testing.assert_allclose(field, (places(field, 3031)[0] + 19_500) / 1000, atol=0.05)


def test_what_is_refused(holed, cli, tmp_path):
    plain = raster(tmp_path / "plain.tif", rough((4, 4)), None)
    world = raster(tmp_path / "world.tif", rough((18, 36)), "EPSG:4326", (-180, 90), 10)
    for flags, cause in [
        ([plain, "--to-crs", UTM], "has no CRS to change from"),
        ([holed, "--to-crs", "EPSG:4978"], "is no map"),
        ([holed, "--to-crs", "EPSG:32610"], "The terrain lies at longitude 11.5"),
        ([world, "--to-crs", "EPSG:32631"], "off the map"),
        ([holed, "--to-crs", UTM, "--origin", "1,2"], "leave out --origin"),
    ]:
        assert cause in cli("terrain", tmp_path / "b.tif", "--from", *flags).err
    assert "is for a file" in cli("terrain", tmp_path / "b.tif", "--size", 9, "--to-crs", UTM).err
    with pytest.raises(sf.SplatflowError, match="Give to_crs too"):
        sf.open_terrain(holed, height_offset=3)
