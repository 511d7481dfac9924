"""Content decides the format, on disk, over HTTP and on S3."""

import functools
import http.server
import shutil
import threading

import numpy as np
import pytest
import xarray as xr

import splatflow as sf
from splatflow.splats.sources.open import opened
from splatflow.storage.location import Location
from tests.splats.sources.plies import as_cloud, columns_of, element, ragged, save
from tests.support.jobs import planned
from tests.support.web_formats import random_block

FILES = ["a.ply", "a.compressed.ply", "a.spz", "a.sog", "a.splat", "text.ply"]
FOLDERS = ["a.zarr", "store", "folder", "streamed"]


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    folder, block = tmp_path_factory.mktemp("scenes"), random_block(600)
    for name in (*FILES[:-1], "a.zarr", "folder/meta.json"):
        sf.write_cloud(as_cloud(block), folder / name)
    sf.write_cloud(as_cloud(block), folder / "streamed/lod-meta.json", levels=2)
    save(folder / "text.ply", columns_of(block), text=True)
    shutil.copytree(folder / "a.zarr", folder / "store")
    shutil.copy(folder / "a.ply", folder / "download")
    return folder


class Handler(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def site(scenes):
    handler = functools.partial(Handler, directory=scenes)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def assert_same(found, expected, **options):
    xr.testing.assert_identical(sf.open_cloud(found, **options), sf.open_cloud(expected, **options))


@pytest.mark.parametrize("name", FILES[:4])
@pytest.mark.parametrize("alias", ["b.compressed.ply", "b.PLY", "b.splat", "b.spz", "b.zarr", "b"])
def test_a_name_that_lies(scenes, tmp_path, name, alias):
    assert_same(shutil.copy(scenes / name, tmp_path / alias), scenes / name)


@pytest.mark.parametrize("first", [b"{ \x10\x3f", b"<a \x3f", b"\x1f\x8b\x08\x3f", b"//\x10\x3f"])
def test_a_splat_file_whose_first_float_looks_like_a_signature(scenes, tmp_path, first):
    (tmp_path / "b.SPLAT").write_bytes(first + (scenes / "a.splat").read_bytes()[4:])
    assert sf.open_cloud(tmp_path / "b.SPLAT").position[0, 0] == np.frombuffer(first, "<f4")[0]


def test_a_folder_stands_for_its_manifest(scenes):
    assert_same(scenes / "folder", scenes / "folder/meta.json")
    assert_same(scenes / "streamed", scenes / "streamed/lod-meta.json", level=1)
    assert sf.open_cloud(scenes / "streamed", level=1).sizes["splat"] == 300
    assert_same(scenes / "store", scenes / "a.zarr")


def test_every_format_merges_in_the_order_given(scenes):
    paths = [scenes / name for name in FILES + FOLDERS]
    for some in (paths, paths[:6]):
        each = xr.concat([sf.open_cloud(path) for path in some], "splat")
        xr.testing.assert_identical(sf.open_cloud(some), each)


def test_over_http(scenes, site):
    names = [*FILES, *FOLDERS, "download", "folder/", "folder/meta.json"]
    assert_same([f"{site}/{name}" for name in names], [scenes / name for name in names])
    assert_same(f"{site}/a.ply?token=1", scenes / "a.ply")


def test_refusals_over_http(site):
    with pytest.raises(sf.SplatflowError, match="HTML page"):
        sf.open_cloud(site)
    for name in ("absent", "absent.ply"):
        with pytest.raises(sf.SplatflowError, match=f"{name} does not exist"):
            sf.open_cloud([f"{site}/a.ply", f"{site}/{name}"])


def test_on_s3(scenes, s3):
    for path in filter(lambda path: path.is_file(), scenes.rglob("*")):
        s3.put(path.relative_to(scenes).as_posix(), path.read_bytes())
    assert_same([*map(s3.url, FILES + FOLDERS)], [scenes / name for name in FILES + FOLDERS])
    assert_same(s3.url("*.ply"), scenes / "*.ply")
    with pytest.raises(sf.SplatflowError, match="is empty"):
        sf.open_cloud(s3.put("empty.ply", b""))


@pytest.mark.usefixtures("small_pieces", "no_compute")
def test_a_dry_run_stages_nothing(tmp_path, block):
    columns = columns_of(block) | {"x": block["position"][:, 0].astype(float) + 6e5}
    text = save(tmp_path / "a.ply", columns, text=True)
    listed = save(tmp_path / "b.ply", columns_of(block), before=[element("a", {"b": ragged(9)})])
    cloud, stages = opened(text).expected(Location.of(tmp_path)), planned(opened(text)).stages()
    assert (cloud.count, cloud.coeffs) == (200, 3)
    assert abs(cloud.origin[0] - 6e5) < 5
    pieces = -(-len(text.read_bytes().partition(b"end_header\n")[2]) // 3001)
    assert [(len(stage.tasks), stage.scratch_bytes) for stage in stages] == [
        (pieces, 0),
        (pieces, 200 * (3 * 8 + 20 * 4)),
    ]
    with pytest.warns(sf.SplatflowWarning, match="ignored the element a"):
        opened(listed).expected(Location.of(tmp_path))
    assert [len(stage.tasks) for stage in planned(opened(listed)).stages()] == [1]
