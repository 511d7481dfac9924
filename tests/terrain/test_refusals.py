"""What would pass the budget, be blank, or is in a format that is not read."""

import re
import struct
import tracemalloc
import zlib

import numpy as np
import pytest
import rasterio

import splatflow as sf
from splatflow.terrain.noise.world import unedited_window
from tests.terrain.models import raster


def refused(outcome, cause):
    assert outcome.status == 1, outcome.err
    assert cause in outcome.err


def commands(path):
    folder = path.parent
    return [
        ("terrain", folder / "b.zarr", "--from", path),
        ("info", path),
        ("preview", path, folder / "b.png"),
    ]


def test_a_tiny_png_with_a_huge_header(tmp_path):
    header = b"IHDR" + struct.pack(">IIBBBBB", 2**21, 2**19, 16, 0, 0, 0, 0)
    start = b"\x89PNG\r\n\x1a\n" + struct.pack(">I17sI", 13, header, zlib.crc32(header))
    (tmp_path / "a.png").write_bytes(start + bytes(100))
    with pytest.raises(sf.SplatflowError, match="cannot hold the 2,097,152x524,288 pixels"):
        sf.open_terrain(tmp_path / "a.png")


@pytest.mark.parametrize(
    ("side", "layout"),
    [
        (8000, {"blockysize": 8000}),
        (2**19, {"tiled": True, "blockxsize": 1024, "blockysize": 1024}),
    ],
    ids=["one strip", "many tiles"],
)
def test_a_tiff_whose_blocks_pass_the_budget(side, layout, cli, tmp_path):
    path, grid = tmp_path / "a.tif", rasterio.Affine.scale(2, -2)
    profile = {"compress": "deflate", "sparse_ok": True, **layout}
    rasterio.open(path, "w", "GTiff", side, side, 1, None, grid, "float32", **profile).close()
    for command in commands(path):
        refused(cli(*command, "--memory", "512MB"), "budget of 512 MB is too small")


@pytest.mark.slow
def test_a_window_of_the_widest_world_takes_little_memory():
    tracemalloc.start()
    try:
        assert unedited_window(sf.heightfield(2**30, 2**30 - 1)[-9:, -9:])
        assert tracemalloc.get_traced_memory()[1] < 120e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(("name", "title"), [("n46.DT1", "DTED"), ("a.dem", "USGS DEM")])
def test_other_formats_are_named(name, title, cli, tmp_path):
    (path := tmp_path / name).write_text("1 2")
    for command in commands(path):
        refused(cli(*command), title)
    with pytest.raises(sf.SplatflowError, match=f"{title}.*gdal_translate"):
        sf.open_terrain(path)
    with pytest.raises(sf.SplatflowError, match="does not tell a format"):
        sf.open_terrain(path.rename(tmp_path / "a.grd"))


def test_a_height_range_that_misses_the_heights(cli, tmp_path):
    path = raster(tmp_path / "a.tif", np.array([[200, 900]], "f4"))
    for span in ("1000,2000", "0,200"):
        outcome = cli("terrain", tmp_path / "b.png", "--from", path, "--height-range", span)
        refused(outcome, "from 200 to 900")
    top = int(sf.heightfield(9, 9).max())
    outcome = cli("terrain", tmp_path / "b.png", "--size", 9, "--height-range", f"{top + 1},1000")
    refused(outcome, f"to {top},")
    assert not list(tmp_path.glob("b.*"))


@pytest.mark.parametrize("kind", ["eroded", "fluvial"])
def test_a_world_too_small_for_its_land_fraction(kind):
    with pytest.raises(sf.SplatflowError, match="of this world is land") as refusal:
        sf.heightfield(256, 256, kind=kind, land_fraction=0.3)
    wavelength = int(re.search(r"--wavelength (\d+)", str(refusal.value))[1])
    world = sf.heightfield(256, 256, kind=kind, land_fraction=0.3, wavelength=wavelength)
    assert np.mean(world.values > 0) == pytest.approx(0.3, abs=0.06)
