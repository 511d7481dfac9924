"""Many tiles as one terrain, against GDAL's merge and its warper."""

import json
import pickle

import numpy as np
import pytest
import rasterio
import rasterio.merge
from PIL import Image

import splatflow as sf
from splatflow.terrain.sources import mosaic, warp
from splatflow.terrain.sources.open import open_model
from tests.terrain.models import CORNER, UTM, assert_as_gdal, raster, rough, warped_by_gdal

EAST, NORTH = CORNER


def at(column, row):
    return EAST + 10 * column, NORTH - 10 * row


@pytest.fixture(autouse=True)
def _small_blocks(monkeypatch):
    monkeypatch.setattr(mosaic, "BLOCK_SIDE", 32)
    monkeypatch.setattr(warp, "BLOCK_SIDE", 32)


@pytest.fixture
def tiles(tmp_path):
    """They overlap and leave a gap, and each has its own format, type and no-data value."""
    (folder := tmp_path / "tiles [1]").mkdir()
    kinds = [
        ("a.tif", "GTiff", "f4", -1),
        ("b.bil", "EHdr", "i2", -5),
        ("c.ASC", "AAIGrid", "i4", 0),
    ]
    for number, (name, driver, dtype, mark) in enumerate(kinds):
        values, corner = rough((21, 25), dtype, number), [at(0, 0), at(19, -3), at(-2, 20)][number]
        values[4:9, 1:8] = mark
        raster(folder / name, values, corner=corner, driver=driver, nodata=mark)
    return [folder / name for name, *_ in kinds]


def merged_by_gdal(tiles, folder):
    """rasterio's merge wants one type and one no-data value."""
    copies = [folder / f"{number}.tif" for number in range(len(tiles))]
    for tile, copy in zip(tiles, copies, strict=True):
        with rasterio.open(tile) as file:
            values = file.read(1, masked=True).astype("f4").filled(np.nan)
            raster(copy, values, transform=file.transform, nodata=np.nan)
    values, grid = rasterio.merge.merge(copies, method="last")
    return raster(folder / "all.tif", values, transform=grid, nodata=np.nan)


def test_a_mosaic_is_lazy_and_agrees_with_gdal(tiles, tmp_path, request):
    for order in tiles, tiles[::-1]:
        assert_as_gdal(sf.open_terrain(order), merged_by_gdal(order, tmp_path))
    request.getfixturevalue("no_compute")
    field = sf.open_terrain(tiles[0].parent / "*")
    assert (field.shape, field.attrs["crs"]) == ((44, 46), UTM)


def test_commands_and_pipeline_files(tiles, cli, tmp_path):
    sf.write_terrain(sf.open_terrain(tiles), expected := tmp_path / "python.tif")
    (tmp_path / "job.toml").write_text(
        '[open_terrain.a]\npath = ["tiles [1]/a.tif", "tiles ?1?/[bc].*"]\n'
        '[write_terrain.out]\nfield = "a"\ndestination = "0.tif"\n'
    )
    for command in [
        ("run", tmp_path / "job.toml"),
        ("terrain", tmp_path / "1.tif", "--from", *tiles, "--workers", 1),
        ("terrain", "--from", tiles[0], "--from", *tiles[1:], tmp_path / "2.tif"),
    ]:
        outcome = cli(*command)
        assert outcome.status == 0, outcome.err
    assert {(tmp_path / f"{n}.tif").read_bytes() for n in range(3)} == {expected.read_bytes()}
    assert json.loads(cli("info", *tiles, "--json").out)["width"] == 46


def test_a_forgotten_output_replaces_no_tile(cli, tmp_path):
    paths = [raster(tmp_path / f"t{n}.tif", rough((4, 4)), corner=at(4 * n, 0)) for n in (0, 1)]
    assert "looks like an input" in cli("terrain", "--from", *paths, "--overwrite").err
    assert cli("terrain", "--from", paths[0]).status == 2


def test_srtm_tiles_share_their_edges_across_the_antimeridian(tmp_path):
    whole = rough((1201, 2401), "i2")
    for name, left in ("S17E179.hgt", 0), ("S17W180.hgt", 1200):
        whole[:, left : left + 1201].astype(">i2").tofile(tmp_path / name)
    field = sf.open_terrain(tmp_path / "*.hgt")
    assert (field.shape, *field.x.values[[0, -1]]) == (
        whole.shape,
        pytest.approx(179),
        pytest.approx(181),
    )
    assert (field[:32, 1190:1210] == whole[:32, 1190:1210]).all()


def test_rounded_headers_stay_on_one_grid(tmp_path):
    for n in range(2):
        header = (
            f"ncols 4\nnrows 1\nxllcorner {8 + n / 900:.9f}\nyllcorner 46\ncellsize 0.000277778"
        )
        (tmp_path / f"{n}.asc").write_text(f"{header}\n1 20 300 4000\n")
    assert sf.open_terrain(tmp_path / "*.asc").values.tolist() == [[1, 20, 300, 4000] * 2]


def test_coarse_tiles_are_resampled_with_no_seam(tmp_path):
    coarse, fine = rough((12, 24)), rough((9, 9), seed=1)
    halves = [
        raster(tmp_path / f"{n}.tif", coarse[:, n : n + 12], corner=at(3 * n, 0), step=30)
        for n in (0, 12)
    ]
    field = sf.open_terrain([*halves, raster(tmp_path / "fine.tif", fine, corner=at(5, 7))])
    expected = warped_by_gdal(raster(tmp_path / "whole.tif", coarse, step=30), field)
    expected[7:16, 5:14] = fine
    assert field.shape == (36, 72)
    np.testing.assert_allclose(field, expected, atol=1e-3)


def test_units_depths_heightmaps_and_rows_that_run_north(tmp_path):
    values = rough((6, 6), "u2")
    raster(tmp_path / "0.tif", values)
    raster(tmp_path / "1.tif", values / 0.3048, corner=at(6, 0), then={"units": ["ft"]})
    third = sf.open_terrain(raster(tmp_path / "x.tif", -values.astype("f4"), corner=at(12, 0)))
    sf.write_terrain(third[::-1].assign_attrs(positive="down"), tmp_path / "2.zarr")
    Image.fromarray(values).save(tmp_path / "3.png")
    (tmp_path / "3.pgw").write_text(f"10 0 0 -10 {EAST + 185} {NORTH - 5}")
    with pytest.raises(sf.SplatflowError, match=r"3\.png has no CRS.*give --crs"):
        sf.open_terrain(tmp_path / "[0-9].*")
    field = sf.open_terrain(tmp_path / "[0-9].*", crs=UTM)
    np.testing.assert_allclose(field, np.tile(values, 4), atol=1e-6)


def test_tiles_that_cannot_be_joined(tmp_path):
    first = raster(tmp_path / "a.tif", rough((4, 4)))
    for crs, corner, cause in [
        ("EPSG:32633", CORNER, r"a\.tif is in EPSG:32632, and .*b\.tif is in EPSG:32633"),
        (UTM, at(3_000_000, 0), "limits are"),
    ]:
        with pytest.raises(sf.SplatflowError, match=cause):
            sf.open_terrain([first, raster(tmp_path / "b.tif", rough((4, 4)), crs, corner)])
    plain = [raster(tmp_path / name, rough((4, 4)), None, None) for name in ("c.tif", "d.tif")]
    with pytest.raises(sf.SplatflowError, match="do not say where they lie"):
        sf.open_terrain(plain, crs=UTM)


@pytest.mark.posix
def test_more_tiles_than_open_files(tmp_path):
    import resource

    import psutil

    for n in range(60):
        header = f"ncols 8\nnrows 1\nxllcorner {8 * n + 1}\nyllcorner 0\ncellsize 1\n"
        (tmp_path / f"{n}.asc").write_text(header + f"{n} " * 8)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (psutil.Process().num_fds() + 30, limits[1]))
    try:
        field = sf.open_terrain(tmp_path / "*.asc")
        assert (field.values[0] == np.arange(480) // 8).all()
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    # A task carries only the tiles under its block.
    task = open_model(tmp_path / "*.asc", None, None, ()).reader(range(1), range(32))
    assert (b"3.asc" in pickle.dumps(task), b"59.asc" in pickle.dumps(task)) == (True, False)
