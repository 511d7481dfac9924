"""Assets by URL, and where an asset may and may not read. Both servers are on loopback."""

import functools
import http.server
import json
import threading
from contextlib import contextmanager

import fsspec
import pytest

import splatflow as sf
from tests.lod.assets import Model, grid, grid_arrays, image, pyramid, save, square, tile, tileset


class Handler(http.server.SimpleHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        self.server.authorizations.add(self.headers["Authorization"])
        if self.path in self.server.redirects:
            self.send_response(302)
            self.send_header("Location", self.server.redirects[self.path])
            self.end_headers()
        elif self.server.is_down:
            self.send_error(503)
        else:
            super().do_GET()

    def log_message(self, *_):
        pass


@contextmanager
def serving(folder):
    handler = functools.partial(Handler, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.requests, server.redirects, server.is_down = [], {}, False
        server.authorizations = set()
        server.host = f"127.0.0.1:{server.server_port}"
        server.url = f"http://{server.host}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def home(tmp_path):
    with serving(tmp_path) as server:
        yield server


@pytest.fixture
def other(tmp_path):
    with serving(tmp_path) as server:
        yield server


def problems(source, **options):
    return [problem for problem in sf.lod_stats(source, **options).tile_problem.values if problem]


def test_a_url_gives_the_same_files_and_its_token_goes_to_the_tiles_only(tmp_path, home, cli):
    pyramid(tmp_path / "a b")
    parts = [tile(uri) for uri in ("a%20b/tileset.json?v=1", "a b/tileset.json", "gone.glb")]
    path = save(
        tmp_path, {"top.json": tileset(tile("large.glb", 9, *parts)), "large.glb": grid(400)}
    )
    cli("lod-stats", path, tmp_path / "disk")
    outcome = cli("lod-stats", f"{home.url}/top.json?key=secret", tmp_path / "web")
    assert "/a%20b/tiles/r00.glb?v=1&key=secret" in home.requests
    assert "secret" not in outcome.out + outcome.err
    for name in ("stats.json", "report.html"):
        assert (tmp_path / "web" / name).read_bytes() == (tmp_path / "disk" / name).read_bytes()


def test_another_fsspec_store(tmp_path):
    store, folder = fsspec.filesystem("memory"), f"memory://{tmp_path.name}"
    root = tileset(tile("../tiles/a%20b.glb?v=1", 1, tile(f"{folder}/tiles/a b.glb")))
    store.pipe({f"{folder}/sets/tileset.json": json.dumps(root).encode()})
    store.pipe({f"{folder}/tiles/a b.glb": grid(2)})
    assert sf.lod_stats(f"{folder}/sets").triangle_count.values.tolist() == [8, 8]
    store.rm(folder, recursive=True)


def test_a_tileset_on_disk_makes_no_request_unless_allowed(tmp_path, other, cli):
    mesh = Model().mesh(*grid_arrays())
    uris = [f"{other.url}/a.glb", f"{other.url}/more.json", "far.gltf"]
    files = {
        "tileset.json": tileset(tile(None, 1, *map(tile, uris))),
        "more.json": tileset(tile("a.glb")),
        "a.glb": grid(),
        "far.gltf": mesh.gltf(f"{other.url}/body.bin"),
        "body.bin": mesh.body,
    }
    path = save(tmp_path, files)
    found = problems(path, allow_hosts=["127.0.0.1:1", "127.0.0.1", f"https://{other.host}"])
    assert [f"--allow-host {other.host}" in problem for problem in found] == [True] * 3
    assert other.requests == []
    assert (
        cli("lod-stats", path, tmp_path / "out", "--allow-host", other.host, "--strict").status == 0
    )
    assert problems(path, allow_hosts="*") == []


def test_a_remote_tileset_reads_no_local_file_and_no_other_host(tmp_path, home, other):
    local = save(tmp_path, {"a.glb": grid()})
    home.redirects = {"/away.glb": f"{other.url}/a.glb", "/moved.glb": "/a.glb"}
    barred = [
        local.as_uri(),
        str(local),
        f"local://{local}",
        f"simplecache::{local.as_uri()}",
        f"{other.url}/a.glb",
        f"//{other.host}/a.glb",
        f"\\\\{other.host}\\a.glb",
        f"http://{home.host}@{other.host}/a.glb",
        "away.glb",
    ]
    save(tmp_path, {"tileset.json": tileset(tile("moved.glb", 1, *map(tile, barred)))})
    url = f"{home.url}/tileset.json"
    stats = sf.lod_stats(url).compute()
    assert stats.tile_model_count.values.tolist() == [1] + [0] * len(barred)
    assert other.requests == []
    assert "--allow-local-files" in stats.tile_problem.values[1]
    assert "redirects to another origin" in stats.tile_problem.values[-1]

    def read(**options):
        return sf.lod_stats(url, **options).tile_model_count.values[1:].nonzero()[0].tolist()

    with pytest.raises(sf.SplatflowError, match="allow_local_files"):
        read(allow_local_files="no")
    assert read(allow_local_files=True) == [0]
    assert read(allow_hosts=["*"]) == read(allow_hosts=[other.url]) == [4, 5, 6, 7, 8]


def test_a_server_that_goes_down_stops_the_audit(tmp_path, home, monkeypatch):
    monkeypatch.setattr("splatflow.storage.connection.PAUSES_BETWEEN_TRIES", ())
    pyramid(tmp_path)
    stats = sf.lod_stats(f"{home.url}/tileset.json")
    home.is_down = True
    with pytest.raises(sf.SplatflowError, match="503"):
        stats.compute()
    with pytest.raises(sf.SplatflowError, match=r"tileset\.json cannot be read.*503"):
        sf.lod_stats(f"{home.url}/tileset.json")


def moved_tileset(folder):
    """Every kind of relative reference, each in a file that is served from another folder."""
    mesh = Model().mesh(*grid_arrays())
    files = {
        "v2/tileset.json": tileset(tile("a.glb", 2, tile("more.json", 1))),
        "v2/a.glb": square(0, 0, 1, 1, ["a.png"]),
        "v2/a.png": image(4),
        "parts/more.json": tileset(tile("b.gltf")),
        "models/b.gltf": mesh.gltf("b.bin"),
        "models/b.bin": mesh.body,
        "latest/a.glb": grid(3),
    }
    save(folder, files)
    return {"/v2/more.json": "/parts/more.json", "/parts/b.gltf": "/models/b.gltf"}


@pytest.mark.parametrize("query", ["", "?key=secret"])
def test_references_resolve_against_the_address_after_a_redirect(tmp_path, home, query):
    moves = moved_tileset(tmp_path) | {"/latest/tileset.json": "/v2/tileset.json"}
    home.redirects = {old + query: new for old, new in moves.items()}
    stats = sf.lod_stats(f"{home.url}/latest/tileset.json{query}").compute()
    assert stats.triangle_count.values.tolist() == [2, 2]
    assert stats.texture_pixel_count.values.tolist() == [16, 0]
    assert not any(stats.tile_problem.values)
    assert f"/models/b.bin{query}" in home.requests


def test_a_redirect_to_another_host_needs_leave_and_gets_no_secret(
    tmp_path, home, other, monkeypatch
):
    monkeypatch.setitem(fsspec.config.conf, "http", {"headers": {"Authorization": "secret"}})
    other.redirects = moved_tileset(tmp_path)
    home.redirects = {"/latest/tileset.json?key=secret": f"{other.url}/v2/tileset.json"}
    url = f"{home.url}/latest/tileset.json?key=secret"
    with pytest.raises(sf.SplatflowError, match=r"redirects to another origin.*--allow-host"):
        sf.lod_stats(url)
    assert other.requests == []
    assert sf.lod_stats(url, allow_hosts="*").triangle_count.values.tolist() == [2, 2]
    assert "/models/b.bin" in other.requests
    assert "secret" not in "".join(other.requests)
    assert (home.authorizations, other.authorizations) == ({"secret"}, {None})


def test_a_token_goes_in_the_clear_only_to_an_origin_that_is_named_so(tmp_path, other, monkeypatch):
    monkeypatch.setitem(fsspec.config.conf, "http", {"headers": {"Authorization": "secret"}})
    monkeypatch.setattr(fsspec.get_filesystem_class("http"), "cachable", False)
    path = save(tmp_path, {"tileset.json": tileset(tile(f"{other.url}/a.glb")), "a.glb": grid()})
    for allowed, sent in (("*", None), (other.host, None), (other.url, "secret")):
        other.authorizations.clear()
        assert (problems(path, allow_hosts=allowed), other.authorizations) == ([], {sent})


def test_a_server_that_redirects_each_file_to_a_link_of_its_own(tmp_path, home):
    save(tmp_path, {"blobs/1": tileset(tile("a.glb")), "blobs/2": grid()})
    home.redirects = {"/set/tileset.json": "/blobs/1", "/set/a.glb": "/blobs/2"}
    assert problems(f"{home.url}/set/tileset.json") == []
