"""A user's lazy steps keep few blocks alive, whatever work the blocks share."""

import threading
import tracemalloc
import weakref

import dask
import dask.array as da
import numpy as np
import pytest
import xarray as xr

import splatflow as sf
from tests.support.outputs import contents, random_cloud

SIDE, BLOCKS = 16, 256
TWO_THREADS = sf.Resources(memory="512MB", workers=2)


class Census:
    """Counts the blocks that it has made, and the most that were alive at once."""

    def __init__(self):
        self.alive = self.most = self.made = 0
        self._lock = threading.RLock()

    def __dask_tokenize__(self):
        return id(self)

    def __call__(self, block):
        copy = block.copy()
        weakref.finalize(copy, self._count, -1)
        self._count(1)
        return copy

    def _count(self, change):
        with self._lock:
            self.alive += change
            self.made += change > 0
            self.most = max(self.most, self.alive)

    def watching(self, array):
        return array.map_blocks(self, meta=np.empty((0,) * array.ndim, array.dtype))


def blurred(block):
    return (np.roll(block, 1, 0) + np.roll(block, -2, 1) + np.roll(block, (2, 1), (0, 1))) / 3


def overlapped(x, times=1):
    for _ in range(times):
        x = x.copy(data=x.data.map_overlap(blurred, depth=2, boundary="reflect"))
    return x


GRID_STEPS = {
    "doubled": lambda x: x * 2,
    "centred": lambda x: x - x.mean(),
    "standardized": lambda x: (x - x.mean()) / (x - x.mean()).std(),
    "rescaled": lambda x: (x - x.min()) / (x.max() - x.min()),
    "centred by row": lambda x: x - x.mean("x"),
    "window of rescaled": lambda x: (x[:9, :9] - x.min()) / (x.max() - x.min()),
    "overlap": overlapped,
    "overlap twice": lambda x: overlapped(x, 2),
    "overlap of centred": lambda x: overlapped(x - x.mean()),
    "rolling": lambda x: x.rolling(x=5, y=5, center=True, min_periods=1).mean(),
    "shifted": lambda x: x - x.shift(x=3, y=3, fill_value=0),
    "transposed": lambda x: x + x.data.T,
    "rechunked": lambda x: x.chunk(y=-1, x=len(x) // 64).chunk(y=len(x) // 64, x=-1),
    "cumulative": lambda x: x.cumsum("y"),
    "masked": lambda x: x.copy(data=da.ma.filled(da.ma.masked_less(x.data, 0).rechunk(20), 0)),
}


def grid(side):
    values = da.random.default_rng(1).normal(size=(SIDE * side,) * 2, chunks=side)
    return xr.DataArray(values, dims=("y", "x"))


@pytest.fixture
def spilling(monkeypatch):
    """Make these small blocks count as large results, and a mean still as a small one."""
    monkeypatch.setattr("splatflow.engine.sharing._LARGEST_KEPT_BYTES", 2000)


@pytest.mark.usefixtures("spilling")
@pytest.mark.parametrize("step", GRID_STEPS.values(), ids=GRID_STEPS)
@pytest.mark.slow
def test_a_terrain_step_keeps_few_blocks_alive(step, tmp_path):
    census, heights = Census(), grid(32)
    watched = heights.copy(data=census.watching(heights.data))
    sf.write_terrain(step(watched), tmp_path / "a.zarr", resources=TWO_THREADS)
    assert census.most <= 8
    assert BLOCKS <= census.made <= 4 * BLOCKS
    np.testing.assert_array_equal(sf.open_terrain(tmp_path / "a.zarr"), step(heights).values)
    assert [path.name for path in tmp_path.iterdir()] == ["a.zarr"]


@pytest.mark.parametrize("name", ["centred", "overlap", "rechunked"])
@pytest.mark.slow
def test_what_is_shared_does_not_gather_in_memory(name, tmp_path):
    with dask.config.set({"array.chunk-size": "4MiB"}):  # The most that a rechunk joins on its way.
        heights = GRID_STEPS[name](grid(320))
    tracemalloc.start()
    try:
        sf.write_terrain(heights, tmp_path / "a.r16", resources=sf.Resources(workers=1))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < heights.nbytes / 2


CLOUD_STEPS = {
    "centred": lambda p: p - p.mean("splat"),
    "fitted to a box": lambda p: (p - p.min("splat")) / (p.max() - p.min()),
    "smoothed": lambda p: p.rolling(splat=3, center=True, min_periods=1).mean(),
    "reversed": lambda p: p + p.isel(splat=slice(None, None, -1)),
    "cut elsewhere": lambda p: p.chunk(splat=777),
}


@pytest.mark.usefixtures("spilling")
@pytest.mark.parametrize("name", ["a.compressed.ply", "a.ply"])
@pytest.mark.parametrize("step", CLOUD_STEPS.values(), ids=CLOUD_STEPS)
@pytest.mark.slow
def test_a_cloud_step_keeps_few_blocks_alive(step, name, tmp_path):
    census, cloud = Census(), random_cloud(BLOCKS * 1000).chunk(splat=1000)
    position = cloud.position.copy(data=census.watching(cloud.position.data))
    sf.write_cloud(
        cloud.assign(position=step(position)), tmp_path / "lazy" / name, resources=TWO_THREADS
    )
    sf.write_cloud(cloud.assign(position=step(cloud.position)).compute(), tmp_path / "eager" / name)
    assert contents(tmp_path / "lazy") == contents(tmp_path / "eager")
    # Blocks that are cut elsewhere are joined into the usual 131,072 rows, on each thread.
    assert census.most <= (8 if step(cloud.position).chunks == cloud.position.chunks else 2 * 132)


def test_a_neighbourhood_reads_only_its_halo_from_scratch(tmp_path, spilling, monkeypatch):
    from splatflow.storage.location import Location

    read, sizes, heights = Location.read_into, [], grid(64)

    def counted(location, buffer, offset=0):
        sizes.extend([memoryview(buffer).nbytes] * ("shared" in location.url))
        read(location, buffer, offset)

    monkeypatch.setattr(Location, "read_into", counted)
    sf.write_terrain(overlapped(heights), tmp_path / "a.zarr")
    assert heights.nbytes / 2 < sum(sizes) < 1.5 * heights.nbytes


@pytest.mark.parametrize(
    "step",
    [sf.pack, sf.drop_floaters, lambda cloud, **more: sf.decimate(cloud, fraction=0.5, **more)],
)
def test_steps_without_an_output_share_too(step, tmp_path):
    census, cloud = Census(), random_cloud(BLOCKS * 100).chunk(splat=100)
    position = cloud.position.copy(data=census.watching(cloud.position.data))
    step(
        cloud.assign(position=position - position.mean("splat")),
        resources=sf.Resources(workers=2, scratch=tmp_path),
    )
    assert 0 < census.most <= 8


@pytest.mark.usefixtures("spilling")
@pytest.mark.parametrize("name", ["standardized", "overlap twice", "cumulative"])
def test_a_cluster_gives_the_same_bytes(name, scheduler, tmp_path):
    heights = GRID_STEPS[name](grid(32)[:200, :200])
    sf.write_terrain(heights, tmp_path / "here/a.zarr")
    sf.write_terrain(
        heights, tmp_path / "there/a.zarr", resources=sf.Resources(scheduler=scheduler)
    )
    assert contents(tmp_path / "here") == contents(tmp_path / "there")


def test_an_object_that_every_block_needs_is_made_once(tmp_path):
    made = []
    model = dask.delayed(lambda: made.append(1) or threading.Lock())()
    heights = grid(8)
    lifted = heights.data.map_blocks(lambda block, lock: block + lock.locked(), model, dtype="f8")
    sf.write_terrain(heights.copy(data=lifted), tmp_path / "a.zarr")
    assert made == [1]


@pytest.mark.parametrize("kind", ["cloud", "terrain"])
def test_a_block_past_the_budget_is_said_before_any_work(kind, tmp_path):
    def never(block):
        raise AssertionError("The work began.")

    whole = da.zeros(12_000_000, chunks=-1).map_blocks(never, dtype="f8")
    resources = sf.Resources(memory="100MB")
    cloud = (
        random_cloud(1).isel(splat=0, drop=True).expand_dims(splat=len(whole)).chunk(splat=2**17)
    )
    write, value, name = {
        "cloud": (sf.write_cloud, cloud.assign(opacity_logit=("splat", whole)), "a.splat"),
        "terrain": (
            sf.write_terrain,
            xr.DataArray(whole.reshape(6000, -1), dims=("y", "x")),
            "a.r16",
        ),
    }[kind]
    words = r"need about \d+ MB of memory, which passes the budget of 100 MB.* block is 96 MB"
    with (
        pytest.warns(sf.SplatflowWarning, match=words),
        pytest.raises(AssertionError, match="began"),
    ):
        write(value, tmp_path / name, resources=resources)
    assert not list(tmp_path.iterdir())


@pytest.mark.filterwarnings("error::splatflow.SplatflowWarning")
@pytest.mark.parametrize("name", ["centred", "rolling", "overlap"])
def test_large_blocks_that_fit_get_no_warning(name, tmp_path, monkeypatch):
    monkeypatch.setattr("splatflow.engine.runner.Runner._execute", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        sf.write_terrain(GRID_STEPS[name](grid(1024)), tmp_path / "a.zarr", resources=TWO_THREADS)


def test_a_peer_to_peer_rechunk_is_refused_with_the_way_out(tmp_path):
    heights = grid(8)
    with pytest.raises(sf.SplatflowError, match='method="tasks"'):
        sf.write_terrain(
            heights.copy(data=heights.data.rechunk((-1, 4), method="p2p")), tmp_path / "a.zarr"
        )
