"""SRTM tiles and Esri's grids, as they are downloaded and saved, against GDAL's own reading."""

import gzip
import zipfile

import numpy as np
import pyproj
import pytest
import rasterio

import splatflow as sf
from splatflow.terrain.sources import grids, model
from tests.terrain.models import UTM, assert_as_gdal, raster, rough

HEADER = "ncols 3\nnrows 2\nxllcorner 100.5\nyllcorner 200\ncellsize 2\nNODATA_value -9999\n"
GRID = f"{HEADER}1.5 2 3\n4 -9999 6.25\n"


@pytest.fixture(scope="module")
def tile(tmp_path_factory):
    values = np.tile(rough((1201, 1), "i2"), 1201) + np.arange(1201, dtype="i2") // 99
    values[1190:, 5] = -32768
    values.astype(">i2").tofile(path := tmp_path_factory.mktemp("srtm") / "S09W070.hgt")
    return path


def zipped(path, entries):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, data in entries.items():
            archive.writestr(name, data)
    return path


def test_an_srtm_tile_under_its_usual_names(tile, tmp_path):
    data = tile.read_bytes()
    (tmp_path / "s09w070.HGT").write_bytes(data)
    (tmp_path / "S09W070.hgt.gz").write_bytes(gzip.compress(data, 1))
    zipped(tmp_path / "S09W070.SRTMGL3.hgt.zip", {"S09W070.hgt": data})
    zipped(tmp_path / "a.hgt.zip", {"x/S09W070.HGT": data, "__MACOSX/x/._S09W070.hgt": b""})
    for path in tmp_path.iterdir():
        assert_as_gdal(field := sf.open_terrain(path), tile)
    assert (field.x[0], field.y[-1]) == pytest.approx((-70, -9))


def test_bad_srtm_tiles(tile, tmp_path):
    data = tile.read_bytes()
    flipped = bytearray(gzip.compress(data, 1))
    flipped[-6] ^= 1
    for name, content, cause in [
        ("alps.hgt", data, "Name it like N46E008.hgt"),
        ("N46E008.hgt", data[:-2], "no SRTM tile has 2,884,800 bytes"),
        ("N46E008.hgt.gz", flipped, "CRC"),
        ("N46E008.hgt.zip", b"<html>Log in</html>", "damaged"),
    ]:
        (tmp_path / name).write_bytes(content)
        with pytest.raises(sf.SplatflowError, match=cause):
            sf.open_terrain(tmp_path / name)[:2, :2].compute()
    with pytest.raises(sf.SplatflowError, match=r"holds 0 \.hgt files"):
        sf.open_terrain(zipped(tmp_path / "N01E001.hgt.zip", {"readme": b""}))


@pytest.mark.parametrize(
    ("name", "driver", "dtype"),
    [
        ("a.asc", "AAIGrid", "f4"),
        ("a.asc", "AAIGrid", "i4"),
        ("a.bil", "EHdr", "i2"),
        ("a.flt", "EHdr", "f4"),
        ("a.bsq", "ENVI", "f8"),
    ],
)
def test_a_grid_in_many_blocks(name, driver, dtype, tmp_path, monkeypatch):
    monkeypatch.setattr(model, "BLOCK_SAMPLES", 300)
    monkeypatch.setattr(grids, "_SCANNED_BYTES", 501)
    values = rough((23, 41), dtype)
    values[3:15, 7] = -9999
    path = raster(tmp_path / name, values, driver=driver, nodata=-9999)
    assert_as_gdal(field := sf.open_terrain(path), path)
    assert len(field.chunks[0]) == 4
    assert pyproj.CRS(field.attrs["crs"]).to_epsg() == 32632
    for file in [at for at in tmp_path.iterdir() if at.suffix != ".xml"]:
        file.rename(file.with_name(file.name.upper()))
    assert sf.open_terrain(tmp_path / name.upper()).equals(
        field.copy(data=np.where(values == -9999, np.nan, values))
    )


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + GRID.replace("\n", "\r\n"),
        GRID.replace(".", ","),
        GRID.upper().replace(" ", " \t "),
        GRID.replace("\n", "\n\n  "),
        GRID.replace("xllcorner 100.5", "xllcenter 101.5").replace("corner 200", "center 201"),
        GRID.replace("-9999", "nan"),
        f"{HEADER}1.5 2\n3 4 -9999\n6.25",
    ],
)
def test_an_ascii_grid_as_people_save_it(text, tmp_path):
    (tmp_path / "clean.asc").write_text(GRID)
    (tmp_path / "a.asc").write_bytes(text.encode())
    assert_as_gdal(sf.open_terrain(tmp_path / "a.asc"), tmp_path / "clean.asc")


def test_a_prj_that_is_missing_in_utf16_or_no_crs(cli, tmp_path):
    (path := tmp_path / "a.asc").write_text(GRID)
    assert "crs" not in sf.open_terrain(path).attrs
    assert cli("terrain", tmp_path / "a.tif", "--from", path, "--crs", UTM).status == 0
    with rasterio.open(tmp_path / "a.tif") as file:
        assert (file.crs, file.bounds.left) == (UTM, 100.5)
    (tmp_path / "a.prj").write_text(pyproj.CRS(UTM).to_wkt("WKT1_ESRI"), "utf-16")
    assert sf.open_terrain(path).attrs["crs"] == UTM
    (tmp_path / "a.prj").write_text("Projection UTM\nZone 32\nDatum WGS84\nUnits METERS")
    assert pyproj.CRS(sf.open_terrain(path).attrs["crs"]).equals(UTM)
    (tmp_path / "a.prj").write_text("UTM, I think")
    with pytest.raises(sf.SplatflowError, match=r"a\.prj holds no CRS"):
        sf.open_terrain(path)


def test_a_flt_with_the_header_that_arcgis_writes(tmp_path):
    rough((2, 3), "<f4").tofile(path := tmp_path / "a.flt")
    (tmp_path / "a.hdr").write_text(f"{HEADER}byteorder LSBFIRST")
    assert_as_gdal(sf.open_terrain(path), path)


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.asc", GRID[:-5], "promises 6 values, and it has 5"),
        ("a.asc", GRID + "7", "promises 6 values, and it has 7"),
        ("a.asc", GRID.replace(" 3\n4", " NA\n4"), "'NA' at byte 82 is not a number"),
        ("a.asc", "1 2 3\n4 5 6\n", "is not an ASCII grid"),
        ("b.bil", "123456", r"needs the \.hdr file"),
        ("a.bil", "12345", "its header promises 12 bytes"),
    ],
)
def test_bad_grids(name, text, cause, tmp_path):
    (tmp_path / name).write_bytes(text.encode())
    (tmp_path / "a.hdr").write_text(f"{HEADER}nbits 16")
    with pytest.raises(sf.SplatflowError, match=cause):
        sf.write_terrain(sf.open_terrain(tmp_path / name), tmp_path / "out.tif")
    assert not (tmp_path / "out.tif").exists()
