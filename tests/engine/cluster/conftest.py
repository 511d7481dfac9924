"""A cluster of separate processes, and the three jobs with what a local run makes of them."""

import functools
from dataclasses import dataclass
from pathlib import Path

import pytest

import splatflow
from splatflow.cli.main import main
from tests.support.dask_cluster import DaskCluster, Environment
from tests.support.outputs import contents, random_cloud

# Three blocks, and a standard PLY of three upload parts.
SPLATS = 270_000
_TERRAIN = ("--seed", 7, "--min", 0, "--max", 900, "--step", 1, "--kind", "fbm", "--octaves", 3)


@dataclass(frozen=True)
class Jobs:
    folder: Path

    @property
    def scan(self):
        return self.folder / "scan.ply"

    def command(self, job, out, scan=None, tiles=None):
        """Return the arguments of a job that writes into the folder or URL `out`."""
        scan, tiles = scan or self.scan, tiles or self.folder / "tileset"
        return {
            "compressed": ["convert", scan, f"{out}/scan.compressed.ply"],
            "standard": ["convert", scan, f"{out}/scan.ply", "--order", "morton"],
            "store": ["convert", scan, f"{out}/scan.zarr"],
            "spz": ["convert", scan, f"{out}/scan.spz"],
            "decimated": ["convert", scan, f"{out}/few.ply", "--decimate", "50%"],
            "streamed": ["convert", scan, f"{out}/lod-meta.json", "--levels", 2],
            "heights": ["terrain", f"{out}/land.zarr", "--size", "4200x150", *_TERRAIN],
            "picture": ["terrain", f"{out}/land.png", "--size", "600x300", *_TERRAIN],
            "geotiff": ["terrain", f"{out}/land.tif", "--size", "600x300", *_TERRAIN],
            "tileset": [
                *("terrain", f"{out}/tileset.json", "--size", "257x129", "--tile-size", 65),
                *_TERRAIN,
            ],
            "audit": ["lod-stats", f"{tiles}/tileset.json", out],
        }[job]

    @functools.cache  # noqa: B019
    def expected(self, job):
        """Return the files that a run on this machine's threads writes."""
        out = self.folder / job
        assert main([*map(str, self.command(job, out)), "--quiet"]) == 0
        return contents(out)


@pytest.fixture(scope="session")
def jobs(tmp_path_factory):
    made = Jobs(tmp_path_factory.mktemp("jobs"))
    splatflow.write_cloud(random_cloud(SPLATS), made.scan)
    made.expected("tileset")
    return made


@pytest.fixture(scope="session")
def shared_cluster(tmp_path_factory):
    with DaskCluster(tmp_path_factory.mktemp("cluster")) as running:
        running.add_workers(2, nanny=True)
        yield running


@pytest.fixture
def cluster(shared_cluster):
    """Two one-thread workers, which a nanny replaces when they are killed."""
    shared_cluster.wait_for_workers(2)
    return shared_cluster


@pytest.fixture
def cluster_on_s3(cluster, s3):
    cluster.client.register_plugin(Environment(s3.server.environment))
    return cluster
