"""What holds for every format: the same bytes, refusals, and nothing left behind."""

import shutil
import tracemalloc
from types import SimpleNamespace

import dask.array as da
import numpy as np
import pytest
import xarray as xr

import splatflow as sf
from splatflow.core.errors import ResumableError
from splatflow.terrain import heights
from splatflow.terrain.exports import images, regions, store
from splatflow.terrain.noise.recipe import Recipe

pytestmark = pytest.mark.filterwarnings("ignore:.*does not take a heightmap")

NAMES = ["land.zarr", "land.tif", "land.png", "land.r16", "tileset.json"]
every_format = pytest.mark.parametrize("name", NAMES)


def land():
    return sf.heightfield(4000, 4000, seed=7, wavelength=200)[490:540, 50:2300]


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


@every_format
def test_same_bytes_for_any_chunks_budget_and_scheduler(name, scheduler, tmp_path):
    runs = {
        "one thread": (land(), sf.Resources(workers=1, memory="200MB")),
        "in memory": (land().compute(), sf.Resources(workers=3)),
        "ragged": (land().chunk({"y": (1, 0, 49), "x": 411}), None),
        "rows": (land().compute().chunk({"y": 7, "x": -1}), sf.Resources(scratch=tmp_path / "s")),
        "cluster": (land(), sf.Resources(scheduler=scheduler)),
        "staged on a cluster": (land().chunk(600), sf.Resources(scheduler=scheduler)),
    }
    for run, (field, resources) in runs.items():
        sf.write_terrain(field, tmp_path / run / name, resources=resources)
        assert contents(tmp_path / run) == contents(tmp_path / "one thread") != {}, run


@every_format
@pytest.mark.slow
def test_same_bytes_with_output_and_scratch_on_s3(name, s3, tmp_path):
    resources = sf.Resources(scratch=s3.url("scratch"))
    sf.write_terrain(land()[:, :200].compute(), s3.url(f"out/{name}"), resources=resources)
    sf.write_terrain(land()[:, :200], tmp_path / "out" / name)
    assert {key: s3.get(key) for key in s3.names()} == contents(tmp_path)


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize("missing", [2, 3000, 600_000])
def test_a_geotiff_that_the_disk_cuts_short_is_not_committed(workers, missing, tmp_path):
    resource = pytest.importorskip("resource")
    field = xr.DataArray(np.random.default_rng(0).integers(0, 2**16, (1024, 1024), np.uint16))
    size = sf.write_terrain(field, tmp_path / "whole.tif").bytes
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size - missing, before[1]))
    try:
        with pytest.raises(sf.SplatflowError, match="disk"):
            sf.write_terrain(field, tmp_path / "cut.tif", resources=sf.Resources(workers=workers))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert [path.name for path in tmp_path.iterdir()] == ["whole.tif"]


@pytest.mark.parametrize(
    ("name", "module", "task"),
    [
        ("land.zarr", store, "_write"),
        ("land.tif", heights, "_stage"),
        ("land.png", images, "_write_png_band"),
        ("land.r16", images, "_write_raw_band"),
        ("tileset.json", regions, "write_leaves"),
    ],
)
def test_a_lost_run_carries_on_without_redoing_its_tasks(name, module, task, tmp_path, monkeypatch):
    monkeypatch.setattr(images, "BAND_SAMPLES", 60_000)
    real, finished, lost = getattr(module, task), [], [True]

    def fail_second(*arguments):
        if finished and lost:
            raise ResumableError("lost")
        finished.append(real(*arguments))
        return finished[-1]

    sf.write_terrain(land(), tmp_path / "clean" / name)
    monkeypatch.setattr(module, task, fail_second)
    with pytest.raises(ResumableError):
        sf.write_terrain(land(), tmp_path / "out" / name, resources=sf.Resources(workers=1))
    assert not (tmp_path / "out" / name).exists()
    lost.clear()
    sf.write_terrain(land(), tmp_path / "out" / name, resources=sf.Resources(workers=1))
    assert len(finished) == 2
    assert contents(tmp_path / "out") == contents(tmp_path / "clean")


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [(name, -np.inf, "-inf") for name in NAMES]
    + [(name, np.nan, "NaN.*--fill-voids") for name in NAMES[2:]]
    + [(name, -9999, r"no data \(-9999") for name in NAMES[2:]],
)
def test_a_hole_is_refused_and_the_earlier_output_kept(name, value, cause, tmp_path):
    values = np.zeros((40, 2100))
    field = xr.DataArray(values, attrs={"nodata": -9999})
    sf.write_terrain(field[:, :9], tmp_path / name)
    before = contents(tmp_path)
    values[31, 2077] = value
    with pytest.raises(sf.SplatflowError, match=f"row 31, column 2,077 is {cause}"):
        sf.write_terrain(field, tmp_path / name, overwrite=True)
    assert contents(tmp_path) == before


@every_format
def test_an_export_larger_than_the_disk_is_refused_before_any_work(name, tmp_path, no_compute):
    with pytest.raises(sf.SplatflowError, match=r"Not enough disk space .* needs [\d.,]+ TB"):
        sf.write_terrain(sf.heightfield(2**21, 2**21), tmp_path / "new" / name)
    assert not list(tmp_path.iterdir())


@every_format
def test_the_space_asked_for_is_enough(name, tmp_path, monkeypatch):
    size = sf.write_terrain(land(), tmp_path / "first" / name).bytes
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=size - 1))
    with pytest.raises(sf.SplatflowError, match="Not enough disk space"):
        sf.write_terrain(land(), tmp_path / "second" / name)


@every_format
def test_a_budget_too_small_is_refused_before_any_work(name, tmp_path, no_compute):
    with pytest.raises(sf.SplatflowError, match="needs at least"):
        sf.write_terrain(land(), tmp_path / name, resources=sf.Resources(memory="100kB"))


def test_an_unedited_window_is_generated_once_and_no_wider(tmp_path, monkeypatch):
    asked, real = [], Recipe.heights
    monkeypatch.setattr(Recipe, "heights", lambda *given: asked.append(given[1:]) or real(*given))
    sf.write_terrain(sf.heightfield(2**20, 2**20), tmp_path / "a.r16", window=(900, 500, 200, 100))
    assert asked == [(500, 900, 100, 200)]


def test_an_edited_window_of_a_wide_world_does_not_list_the_whole_world(tmp_path):
    def edited(side):
        window = sf.heightfield(side, side)[:64, :64].drop_vars("x")
        return (window + np.ones((64, 64), "int16")).pad(x=1, mode="edge").coarsen(y=2).max()

    sf.write_terrain(edited(64), tmp_path / "narrow.r16")
    tracemalloc.start()
    sf.write_terrain(edited(2**20), tmp_path / "wide.r16")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 50e6
    assert (tmp_path / "wide.r16").read_bytes() == (tmp_path / "narrow.r16").read_bytes()


def test_a_store_is_not_overwritten_by_its_own_edit(tmp_path):
    sf.write_terrain(land(), tmp_path / "land.zarr")
    edited = sf.open_terrain(tmp_path / "land.zarr") + 1
    with pytest.raises(sf.SplatflowError, match="also an input"):
        sf.write_terrain(edited, tmp_path / "land.zarr", overwrite=True)


FLAT = xr.DataArray(np.zeros((4, 4)), dims=("y", "x"))
LYING = da.zeros((4, 4), dtype="int16").map_blocks(lambda block: block + 0.5, dtype="int16")


@pytest.mark.parametrize(
    ("field", "name", "options", "cause"),
    [
        (FLAT, "land.jpg", {}, "does not tell a format"),
        (FLAT[:0], "a.zarr", {}, "size of zero"),
        (FLAT[0], "a.zarr", {}, "two dims"),
        (FLAT.astype(str), "a.zarr", {}, "real numbers"),
        ("land.zarr", "a.png", {}, "must be a 2D"),
        (xr.DataArray(LYING), "a.png", {}, "promises int16"),
        (FLAT.assign_coords(x=[0, 1, 2, 9]), "a.tif", {}, "'x' is not evenly spaced"),
        (FLAT.assign_coords(y=[1, 1, 1, 1]), "tileset.json", {}, "'y' is not evenly spaced"),
        (FLAT, "a.png", {"window": (2, 0, 3, 3)}, "passes the edge"),
        (FLAT, "a.png", {"window": (0, 0, 0, 3)}, "width must be from 1"),
        (FLAT, "a.png", {"window": (0, 0)}, r"\(x, y, width, height\)"),
        (FLAT, "a.png", {"tile_size": 1}, "tile_size"),
        (FLAT, "a.tif", {"tile_size": 33}, "tile_size does not apply"),
        (FLAT, "a.tif", {"crs": "EPSG:1"}, "not a known CRS"),
        (FLAT, "a.tif", {"crs": "zone.prj"}, "not a known CRS"),
        (FLAT, "a.tif", {"origin": (0, np.nan)}, "origin"),
        (FLAT, "a.zarr", {"statistics": True}, "only to tileset.json"),
        (FLAT, "tileset.json", {"statistics": "yes"}, "True, False or a LodRules"),
        (FLAT, "tileset.json", {"tile_size": 4097}, "from 17 to 257"),
        (FLAT, "tileset.json", {"crs": "EPSG:4326", "origin": (0, 5e6)}, "no place on Earth"),
        (FLAT[:1], "tileset.json", {}, "at least 2x2"),
        (FLAT - 3e38, "tileset.json", {}, "too large for a mesh"),
        (sf.heightfield(2**22, 1), "a.zarr", {}, "Write a window"),
        (sf.heightfield(2**16, 2**16), "a.png", {"tile_size": 33}, "larger tile size"),
    ],
)
def test_bad_input_leaves_nothing(field, name, options, cause, tmp_path):
    with pytest.raises(sf.SplatflowError, match=cause):
        sf.write_terrain(field, tmp_path / "new" / name, **options)
    assert not list(tmp_path.iterdir())
