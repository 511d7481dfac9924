import pickle
import subprocess
import sys

import numpy as np
import pytest
import xarray as xr

import splatflow as sf
from tests.splats.sources.plies import as_cloud, columns_of, save


@pytest.fixture
def path(tmp_path, block, small_pieces):
    comments = ["Offset: 1 2 3", "epsg 2056"]
    return save(tmp_path / "a.ply", columns_of(block), comments=comments)


@pytest.fixture
def expected(block):
    return as_cloud(block, (1, 2, 3), crs="EPSG:2056")


@pytest.mark.parametrize("chunks", [None, {}, "auto", {"splat": 128}])
@pytest.mark.parametrize("engine", ["splatflow", None])
def test_open_dataset(path, expected, chunks, engine):
    cloud = xr.open_dataset(path, engine=engine, chunks=chunks)
    if chunks == {}:
        assert cloud.position.chunks == ((64, 64, 64, 8), (3,))
    xr.testing.assert_identical(pickle.loads(pickle.dumps(cloud)), expected)


@pytest.mark.parametrize("stored", [False, True])
def test_indexing(path, expected, stored):
    if stored:
        path = sf.write_cloud(expected, path.with_suffix(".zarr"), order="keep").path
    cloud = xr.open_dataset(path, engine="splatflow", cache=False)
    mask = np.arange(200) % 7 == 0
    for rows in (70, -1, slice(60, 130), slice(3, None, 50), slice(None, None, -3), slice(0), mask):
        for others in ({}, {"axis": 1, "channel": [2, 0]}, {"coeff": 2, "channel": slice(1, 3)}):
            xr.testing.assert_identical(
                cloud.isel(splat=rows, **others), expected.isel(splat=rows, **others)
            )
    points = {"splat": xr.Variable("p", [199, 0, 0]), "axis": xr.Variable("p", [0, 2, 1])}
    xr.testing.assert_identical(cloud.isel(points), expected.isel(points))


def test_only_the_block_that_is_asked_for_is_read_and_only_once(path, reads):
    cloud = xr.open_dataset(path, engine="splatflow", drop_variables="sh_rest")
    assert len(reads) == 1
    assert "sh_rest" not in cloud
    cloud.isel(splat=slice(70, 80)).load()
    assert reads[1:] == [64 * 26 * 4]


@pytest.mark.parametrize("chunks", [None, {}])
def test_writers_take_it_and_spare_its_file(path, chunks):
    cloud = xr.open_dataset(path, engine="splatflow", chunks=chunks)
    sf.write_cloud(cloud, path.with_name("b.compressed.ply"))
    sf.write_cloud(sf.open_cloud(path), path.with_name("c.compressed.ply"))
    ours, direct = (path.with_name(f"{name}.compressed.ply").read_bytes() for name in "bc")
    assert ours == direct
    with pytest.raises(sf.SplatflowError, match="input"):
        sf.write_cloud(cloud, path, overwrite=True)


@pytest.mark.parametrize("name", ["weather.csv", "weather.tsv"])
def test_a_table_is_left_to_other_engines_unless_asked_for(tmp_path, name):
    (path := tmp_path / name).write_text("x,y,z\n1,2,3\n4,6,5\n")
    with pytest.raises(ValueError, match="did not find a match"):
        xr.open_dataset(path)
    cloud = xr.open_dataset(path, engine="splatflow")
    assert cloud.position.values.tolist() == [[1, 2, 3], [4, 6, 5]]


def test_listing_the_engines_imports_nothing_heavy():
    code = (
        "import sys, xarray; engine = xarray.backends.list_engines()['splatflow']; "
        "assert not engine.guess_can_open('a.nc') and not engine.guess_can_open(b'ply'); "
        "print(*sorted(name for name in sys.modules if name.startswith(('splatflow.', 'numba'))))"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    heavy = ("numba", "splatflow.engine", "splatflow.storage", "splatflow.splats.cloud")
    assert "splatflow.splats.sources.backend" in done.stdout.split()
    assert not [name for name in done.stdout.split() if name.startswith(heavy)]
