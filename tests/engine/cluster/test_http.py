"""Inputs over HTTP, from servers with and without ranges."""

import functools
import gzip
import itertools
import re
import shutil
from urllib.parse import unquote, urlsplit

import fsspec
import pytest

import splatflow
from splatflow.storage import connection
from splatflow.storage.address import redact
from splatflow.storage.location import Location
from tests.support import traps
from tests.support.outputs import contents, random_cloud
from tests.support.processes import HOST, free_ports
from tests.support.proxy import LoopbackServer, QuietHandler

SIGNATURE = "Signature=s3cr%2Fet%7E&Expires=1"


@functools.lru_cache(1)
def zipped(data):
    return gzip.compress(data, 1, mtime=0)


class Files(QuietHandler):
    def do_GET(self):
        site, path = self.server, unquote(urlsplit(self.path).path)
        site.requests.append((self.path, self.headers))
        file, fault = site.folder / path[1:], site.fault()
        if path in site.redirects:
            return self.answer(302, [("Location", site.redirects[path])], b"")
        if isinstance(fault, int) or not file.is_file():
            return self.answer(fault or 404, [], b"")
        data, status, headers = file.read_bytes(), 200, [("ETag", str(file.stat().st_mtime_ns))]
        if site.gzips:
            data = zipped(data)
            headers.append(("Content-Encoding", "gzip"))
        if site.ranges and "Range" in self.headers:
            first, last = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["Range"]).groups()
            first = int(first) + (fault == "wrong range")
            size, data = len(data), data[first : int(last) + 1 if last else None]
            span = f"{first}-{first + len(data) - 1}" if data else "*"
            status = 206 if data else 416
            headers = headers if data else []
            headers.append(("Content-Range", f"bytes {span}/{size}"))
        return self.answer(status, headers, data[: len(data) // (1 + (fault == "cut"))], len(data))


class Site(LoopbackServer):
    def __init__(self, folder):
        super().__init__(Files)
        self.folder, self.ranges, self.fault = folder, True, lambda: None
        self.requests, self.redirects = [], {}
        self.gzips = False


@pytest.fixture
def site(jobs, monkeypatch):
    monkeypatch.setattr(
        connection, "PAUSES_BETWEEN_TRIES", [0] * len(connection.PAUSES_BETWEEN_TRIES)
    )
    with Site(jobs.folder) as server:
        yield server


@pytest.mark.parametrize("ranges", [True, False])
@pytest.mark.parametrize("source", ["scan.ply", "store/scan.zarr", "tileset"])
def test_a_faulty_server_gives_what_the_disk_does(source, ranges, site, jobs, cli, tmp_path):
    jobs.expected("store")
    job, url = "audit" if source == "tileset" else "compressed", f"{site.url}/{source}"
    site.ranges, site.fault = ranges, itertools.cycle([503, None, None, "cut", None]).__next__
    outcome = cli(*jobs.command(job, tmp_path, url, url))
    assert outcome.status == 0, outcome.err
    assert contents(tmp_path) == jobs.expected(job)


def test_workers_read_a_signed_url(site, jobs, cluster, cli, tmp_path):
    command = jobs.command("compressed", tmp_path, f"{site.url}/scan.ply?{SIGNATURE}")
    assert cli(*command, "--scheduler", cluster.address).status == 0
    assert contents(tmp_path) == jobs.expected("compressed")
    assert {path.partition("?")[2] for path, _ in site.requests} == {SIGNATURE}


@pytest.mark.parametrize("source", ["scan.ply", "store/scan.zarr", "tileset"])
def test_files_that_are_stored_gzipped(source, site, jobs, cli, tmp_path):
    jobs.expected("store")
    job, url = "audit" if source == "tileset" else "compressed", f"{site.url}/{source}"
    site.gzips = True
    outcome = cli(*jobs.command(job, tmp_path, url, url))
    assert outcome.status == 0, outcome.err
    assert contents(tmp_path) == jobs.expected(job)


def test_a_gzipped_file_is_read_past_its_stored_size_but_not_without_end(site, tmp_path):
    site.folder, site.gzips = tmp_path, True
    (tmp_path / "a").write_bytes(bytes(5000) + b"end")
    assert Location(f"{site.url}/a").read(5000, 5010) == b"end"
    (tmp_path / "a").write_bytes(bytes(260_000_000))
    with pytest.raises(splatflow.SplatflowError, match="unpacks to over 200 times"):
        Location(f"{site.url}/a").existing()


def test_a_proxy_is_used_unless_the_host_is_exempt(site, jobs, monkeypatch):
    with Site(jobs.folder) as proxy:
        monkeypatch.setenv("http_proxy", proxy.url.removeprefix("http://"))
        for exempt in ("", HOST):
            monkeypatch.setenv("no_proxy", exempt)
            assert Location(f"{site.url}/scan.ply").read(0, 3) == b"ply"
    assert [path for path, _ in proxy.requests] == [f"{site.url}/scan.ply"]
    assert [path for path, _ in site.requests] == ["/scan.ply"]


@pytest.mark.parametrize(
    ("name", "manifest"),
    [
        ("meta.json", "meta.json"),
        ("lod-meta.json", "lod-meta.json"),
        ("a.zarr", "a.zarr/zarr.json"),
    ],
)
def test_references_follow_a_redirect(name, manifest, site, tmp_path, monkeypatch):
    monkeypatch.setitem(fsspec.config.conf, "http", {"headers": {"Authorization": "token"}})
    splatflow.write_cloud(random_cloud(100), tmp_path / "v2" / name)
    with Site(tmp_path) as other:
        site.redirects = {f"/latest/{manifest}": f"{other.url}/v2/{manifest}"}
        cloud = splatflow.open_cloud(f"{site.url}/latest/{name}")
        assert cloud.equals(splatflow.open_cloud(tmp_path / "v2" / name))
    assert {headers["Authorization"] for _, headers in other.requests} == {None}


def test_references_stay_where_each_file_has_a_link_of_its_own(site, tmp_path):
    splatflow.write_cloud(random_cloud(100), tmp_path / "scene/meta.json")
    shutil.copy(tmp_path / "scene/meta.json", tmp_path / "4f2a")
    site.folder, site.redirects = tmp_path, {"/scene/meta.json": "/4f2a"}
    cloud = splatflow.open_cloud(f"{site.url}/scene/meta.json")
    assert cloud.equals(splatflow.open_cloud(tmp_path / "scene"))


@pytest.mark.parametrize("gzips", [False, True])
@pytest.mark.parametrize("ranges", [True, False])
def test_ranges_at_the_edges(ranges, gzips, site, tmp_path):
    site.folder, site.ranges, site.gzips = tmp_path, ranges, gzips
    (tmp_path / "é 1.bin").write_bytes(b"0123456789")
    (tmp_path / "empty").touch()
    file, empty = Location.of(site.url) / "é 1.bin", Location.of(site.url) / "empty"
    spans = [(0, None), (3, 5), (8, 99), (10, 12), (4, 4)]
    assert [file.read(*span) for span in spans] == [b"0123456789", b"34", b"89", b"", b""]
    assert (file.existing().size, empty.existing().size, empty.read()) == (10, 0, b"")


def test_without_ranges_a_large_file_is_downloaded_once(site, jobs):
    site.ranges, scan, data = False, Location.of(f"{site.url}/scan.ply"), jobs.scan.read_bytes()
    for start in range(5_000_000, len(data), 3_000_000):
        assert scan.read(start, start + 9) == data[start : start + 9]
    assert [headers["Range"] for _, headers in site.requests].count(None) == 1


@pytest.mark.parametrize(
    ("fault", "words", "most_requests"),
    [
        (404, "does not exist", 4),
        (403, "access was denied (HTTP 403 Forbidden). Check that the link is public", 1),
        (405, "HTTP 405", 1),
        (500, "HTTP 500", 10),
        ("wrong range", "wrong range", 3),
        ("cut", "Cannot read", 10),
    ],
)
def test_a_failure_is_named_without_the_secrets(fault, words, most_requests, site, cli, tmp_path):
    site.fault = lambda: fault
    url = f"{site.url}/scan.ply?{SIGNATURE}".replace("://", "://user:passw0rd@")
    outcome = cli("convert", url, tmp_path / "scan.zarr")
    assert outcome.status == 1
    assert words in outcome.err
    assert f"{site.url}/scan.ply" in outcome.err
    assert not re.search("passw0rd|s3cr", outcome.err)
    assert len(site.requests) <= most_requests


def test_a_server_that_is_down(site, cli, tmp_path):
    url = f"http://{HOST}:{free_ports(1)[0]}/scan.ply"
    assert f"Cannot read {url}: Connect call failed" in cli("convert", url, tmp_path / "a.ply").err


def test_a_signed_url_reaches_no_scratch(site, jobs, tmp_path):
    command = jobs.command("store", tmp_path / "out", f"{site.url}/scan.ply?{SIGNATURE}")
    run = traps.attempt(command, tmp_path, traps.stop_in_stage, ["surveying", "sorting"])
    assert run.stopped_in == "writing"
    assert not any(b"s3cr" in file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())


def test_redirects_keep_a_token_from_other_hosts(site, jobs, monkeypatch):
    monkeypatch.setitem(fsspec.config.conf, "http", {"headers": {"Authorization": "token"}})
    with Site(jobs.folder) as other:
        site.redirects = {"/a.ply": "/b.ply", "/b.ply": f"{other.url}/scan.ply", "/loop": "/loop"}
        assert Location(f"{site.url}/a.ply").read(0, 3) == b"ply"
        with pytest.raises(splatflow.SplatflowError, match="another origin"):
            Location(f"{site.url}/a.ply", redirects_to=frozenset()).read(0, 3)
    assert {headers["Authorization"] for _, headers in site.requests} == {"token"}
    assert [headers["Authorization"] for _, headers in other.requests] == [None]
    with pytest.raises(splatflow.SplatflowError, match="redirects more than"):
        Location(f"{site.url}/loop").read()


def test_http_is_for_inputs_only(site, jobs, cli, tmp_path):
    assert "inputs only" in cli(*jobs.command("store", site.url)).err
    assert "inputs only" in cli(*jobs.command("store", tmp_path), "--scratch", site.url).err
    assert not site.requests


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("see https://u:p@host/a.ply?sig=1&b=2 now", "see https://host/a.ply now"),
        ("url='http://host/dir/?token'", "url='http://host/dir/'"),
        ("s3://bucket/tile_?.ply", "s3://bucket/tile_?.ply"),
    ],
)
def test_redact(text, shown):
    assert redact(text) == shown
