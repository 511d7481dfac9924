"""An input that is replaced after it was opened is never mixed with what it was."""

import gc
import os
import pickle
import shutil
import socket
import threading

import pytest

import splatflow as sf
from tests.engine.cluster.test_http import Site
from tests.support import traps
from tests.support.outputs import random_cloud

NAMES = ["a.ply", "a.compressed.ply", "a.splat", "a.spz", "a.sog", "meta.json", "lod-meta.json"]
pytestmark = pytest.mark.filterwarnings("ignore::splatflow.SplatflowWarning")


def export(folder, name, seed):
    shutil.rmtree(folder, ignore_errors=True)
    sf.write_cloud(random_cloud(500, seed), folder / name)


@pytest.mark.parametrize("place", ["disk", "http", "s3"])
@pytest.mark.parametrize("name", NAMES)
def test_a_replaced_input_is_named(name, place, tmp_path, request):
    folder = tmp_path / "in"
    with Site(folder) as site:
        s3 = request.getfixturevalue("s3") if place == "s3" else None

        def publish(seed):
            export(folder, name, seed)
            for file in (file for file in folder.rglob("*") if s3 and file.is_file()):
                s3.put(file.relative_to(folder).as_posix(), file.read_bytes())

        publish(1)
        cloud = sf.open_cloud(
            f"{s3.url() if s3 else site.url if place == 'http' else folder}/{name}"
        )
        assert cloud.position.values.shape == (500, 3)
        publish(2)
        changed = rf"({name}|\.webp) has changed since it was opened"
        with pytest.raises(sf.SplatflowError, match=changed):
            cloud.position.compute()
        with pytest.raises(sf.SplatflowError, match=changed):
            sf.write_cloud(cloud, tmp_path / "out.ply")
    assert os.listdir(tmp_path) == ["in"]


def test_an_input_that_is_replaced_between_stages_leaves_no_output(tmp_path, cli, monkeypatch):
    scan = tmp_path / "in/a.ply"
    export(scan.parent, scan.name, 1)
    sf.write_cloud(random_cloud(500, 2), tmp_path / "in/next.ply")

    def checkpoint(stage, *_):
        if stage.lower() == "sorting":
            os.replace(tmp_path / "in/next.ply", scan)

    traps.before_each_stage(monkeypatch, checkpoint)
    outcome = cli("convert", scan, tmp_path / "out.compressed.ply")
    assert outcome.status == 1
    assert "a.ply has changed" in outcome.err
    assert os.listdir(tmp_path) == ["in"]


def test_the_client_tells_what_another_host_cannot(tmp_path, monkeypatch):
    """A worker may read its own copy, so it compares only the size."""
    export(tmp_path / "in", "a.ply", 1)
    cloud, here = sf.open_cloud(tmp_path / "in/a.ply"), socket.gethostname()
    export(tmp_path / "in", "a.ply", 2)

    def host():
        return here if threading.current_thread() is threading.main_thread() else "worker"

    monkeypatch.setattr(socket, "gethostname", host)
    with pytest.raises(sf.SplatflowError, match="has changed"):
        sf.write_cloud(cloud, tmp_path / "out.ply")
    assert os.listdir(tmp_path) == ["in"]


def test_new_permissions_are_no_change(tmp_path):
    export(tmp_path / "in", "a.ply", 1)
    cloud = sf.open_cloud(tmp_path / "in/a.ply")
    (tmp_path / "in/a.ply").chmod(0o400)
    assert sf.write_cloud(cloud, tmp_path / "out.ply").count == 500


def test_a_zarr_group_of_another_tool_that_is_replaced(tmp_path):
    random_cloud(100).to_zarr(tmp_path / "own.zarr", consolidated=False)
    cloud = sf.open_cloud(tmp_path / "own.zarr")
    random_cloud(100).isel(splat=slice(None, None, -1)).to_zarr(
        tmp_path / "own.zarr", mode="w", consolidated=False
    )
    with pytest.raises(sf.SplatflowError, match=r"own\.zarr.* has changed"):
        sf.write_cloud(cloud, tmp_path / "out.ply")


def test_a_cloud_whose_scratch_is_gone(tmp_path):
    saved = pickle.dumps(sf.decimate(random_cloud(1000), count=100))
    gc.collect()
    with pytest.raises(sf.SplatflowError, match="It was scratch"):
        pickle.loads(saved).compute()
    with pytest.raises(sf.SplatflowError, match="It was scratch"):
        sf.write_cloud(pickle.loads(saved), tmp_path / "out.ply")
