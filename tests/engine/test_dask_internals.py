"""What we use of dask and distributed beyond their documentation."""

import re
import subprocess
import sys
from pathlib import Path

import dask
import dask.array as da
import distributed
import numpy as np
import pytest

import splatflow as sf
from splatflow.engine import dask_internals as internals
from tests.support.outputs import contents, random_cloud

X = da.ones((40, 40), chunks=10, dtype="f4")


def names_in(array):
    return {internals.name_of(key) for key in internals.graph_of(array)[0]}


def test_no_other_module_uses_their_private_names():
    private = re.compile(
        r"\b(dask|distributed|fsspec)[\w.]*\._[a-z]|_strip_protocol|io_deps|memory_manager"
        r"|\.state\.(nthreads|executing|ready)|(graph\w*(\(\))?|\.dask)\.layers\b|\.expr\b"
    )
    files = Path(sf.__file__).parent.rglob("*.py")
    assert [file.name for file in files if private.search(file.read_text())] == [
        "dask_internals.py"
    ]


def test_a_graph_is_culled_and_all_its_tasks_can_be_called():
    graph, keys = internals.graph_of((X[:10] - X[:10].mean())[:, :20])
    assert len(keys) == 2
    assert sum(internals.name_of(key) == X.name for key in graph) == 4

    def value(key):
        return graph[key]({need: value(need) for need in graph[key].dependencies})

    np.testing.assert_array_equal(value(keys[1]), np.zeros((10, 10)))


def test_block_sizes_are_known_by_name():
    wide = X.astype("f8")
    assert internals.block_sizes(wide) == {X.name: 400, wide.name: 800}


def test_annotations_are_found():
    with dask.annotate(resources={"GPU": 1}):
        asking = X + 1
    assert list(internals.annotations_of(asking * 2)) == [(asking.name, {"resources": {"GPU": 1}})]


def test_what_from_array_was_given_is_found():
    array = da.from_array(np.arange(7, 10), 1, name="ours-1") + da.from_array(np.arange(3), 1)
    assert [block.tolist() for block in internals.first_blocks(array, "ours-")] == [[7]]


def test_kinds_of_step_are_told_by_name():
    stages = names_in(X.mean(split_every=2)) - {X.name}
    assert sorted(map(internals.is_reducing, stages)) == [False, True, True]
    windows = da.lib.stride_tricks.sliding_window_view(X, 3, 0, automatic_rechunk=False)
    assert internals.is_windows(windows.name)
    assert any(map(internals.copies_nothing, names_in(X.sum()) - {X.name}))
    assert not any(map(internals.copies_nothing, names_in(X.std())))
    assert any(map(internals.is_shuffling, names_in(X.rechunk((40, 1), method="p2p"))))


@pytest.mark.parametrize(
    "array", [X.rechunk(15), da.overlap.overlap(X, 1, "none")], ids=["rechunk", "overlap"]
)
def test_the_slices_of_a_block_are_recognised(array):
    assert sum(map(internals.is_slicing, internals.graph_of(array)[0].values())) >= 16


def test_a_workers_limits_and_tasks_are_read(scheduler):
    with distributed.Client(scheduler, set_as_default=False) as client:
        assert set(client.run(internals.worker_limits).values()) == {(2 * 10**9, 1)}
        own = client.submit(lambda: internals.busy_keys(distributed.get_worker()), key="probe")
        assert own.result() == {"probe"}


JOBS = """
import dask.array, numpy, splatflow as sf
from splatflow.cli.main import main

for command in (
    "convert ../scan.ply a.compressed.ply --rotate 1,2,3 --drop-floaters",
    "terrain land/tileset.json --size 1048576 --window 5,5,300,200 --stats",
    "terrain a.tif --size 1048576 --window 5,5,700,600",
    "terrain a.zarr --size 700",
):
    assert main([*command.split(), "-q"]) == 0
cloud = sf.open_cloud("a.compressed.ply")
sf.write_cloud(cloud, "same.compressed.ply")
cloud = sf.crop(sf.merge_clouds([cloud, sf.drop_invalid(cloud)]), sphere=((0, 0, 0), 30))
sf.write_cloud(sf.keep_where(cloud, sf.opacity(cloud) > 0.3), "b.zarr")
land = sf.open_terrain("a.zarr")
sf.write_terrain(land - land.data.max(), "b.r16")
sf.write_terrain(sf.quantize(sf.noise(numpy.arange(90) / 9, [1, 2]), sf.Domain(0, 9)), "b.png")
print(sf.check_lod(sf.lod_stats("land")), dask.array.array_expr_enabled())
"""


@pytest.mark.slow
@pytest.mark.timeout(600)  # With the lowest versions it compiles the kernels of every job.
def test_query_planning_changes_no_result(tmp_path, monkeypatch):
    sf.write_cloud(random_cloud(3000), tmp_path / "scan.ply")
    printed = {}
    for planning in ("False", "True"):
        (tmp_path / planning).mkdir()
        monkeypatch.setenv("DASK_ARRAY__QUERY_PLANNING", planning)
        command = [sys.executable, "-c", JOBS]
        done = subprocess.run(
            command, cwd=tmp_path / planning, capture_output=True, text=True, check=False
        )
        assert done.returncode == 0, done.stderr
        printed[planning], enabled = done.stdout.rsplit(maxsplit=1)
        assert enabled == planning
    assert printed["True"] == printed["False"]
    assert contents(tmp_path / "True") == contents(tmp_path / "False")
