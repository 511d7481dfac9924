"""Origins, short ranges and `Retry-After`, against servers on loopback."""

import re
import shutil
import ssl
import subprocess
import time
from types import SimpleNamespace

import aiohttp
import fsspec
import pytest

from splatflow import SplatflowError
from splatflow.storage import connection
from splatflow.storage.location import Location
from splatflow.storage.origin import Origin
from tests.support.outside import absent
from tests.support.processes import HOST
from tests.support.proxy import LoopbackServer, QuietHandler

DATA = bytes(range(250))


class Scripted(QuietHandler):
    def do_GET(self):
        site = self.server
        site.requests.append(self.headers)
        if site.script and (answer := site.script.pop(0)):
            return self.answer(*answer)
        first, last = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["Range"]).groups()
        part = DATA[int(first) : int(last or len(DATA)) + 1][: site.longest]
        span = f"{first}-{int(first) + len(part) - 1}" if part else "*"
        headers = [("Content-Range", f"bytes {span}/{site.size if part else len(DATA)}")]
        return self.answer(206 if part else 416, headers, part)


class Site(LoopbackServer):
    """Gives the answers in `script`, and then ranges of `DATA`."""

    def __init__(self, *script, longest=None, size=250):
        super().__init__(Scripted)
        self.script, self.longest, self.size, self.requests = list(script), longest, size, []
        self.file = Location(f"{self.url}/a")


@pytest.fixture
def pauses(monkeypatch):
    """Sleeping moves the clock on, and takes no time."""
    slept = []
    clock = SimpleNamespace(sleep=slept.append, monotonic=lambda: 1 + sum(slept))
    monkeypatch.setattr(connection, "time", clock)
    return slept


@pytest.mark.parametrize(
    ("url", "gets_headers", "is_followed"),
    [
        ("http://Tiles.test:80/b", True, True),
        ("https://tiles.test/b", False, True),
        ("https://tiles.test:80/b", False, False),
        ("http://tiles.test:8080/b", False, False),
        ("http://tiles.test@other.test/b", False, False),
        ("http://tiles.test:port/b", False, False),
    ],
)
def test_an_origin_is_a_scheme_a_host_and_a_port(url, gets_headers, is_followed):
    start = Location("http://tiles.test/a", redirects_to=frozenset())
    assert start.redirected(url).gets_headers == gets_headers
    assert start.may_redirect(url) == is_followed


def test_a_host_with_no_port_names_only_the_usual_ones():
    urls = "https://a.test/", "http://a.test/", "s3://a.test/", "https://a.test:8443/"
    for name, named in (("a.test", [0, 1, 2]), ("a.test:8443", [3]), ("https://a.test", [0])):
        assert [n for n, url in enumerate(urls) if Origin.of(url).is_among([name])] == named
    secure = Location("https://a.test/", redirects_to=frozenset())
    assert not secure.may_redirect("http://a.test/")


def test_a_redirect_from_https_to_http_on_one_port_gets_no_token(tmp_path, monkeypatch):
    if not shutil.which("openssl"):
        absent("openssl is not installed")
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    command = f"openssl req -x509 -nodes -newkey ed25519 -subj /CN={HOST}".split()
    subprocess.run([*command, "-keyout", key, "-out", certificate], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)

    class SecureAtFirst(Site):
        def get_request(self):
            link, peer = super().get_request()
            return link if self.requests else context.wrap_socket(link, server_side=True), peer

    settings = {"headers": {"Authorization": "token"}, "ssl": False}
    monkeypatch.setitem(fsspec.config.conf, "https", settings)
    with SecureAtFirst() as site:
        site.script = [(302, [("Location", site.file.url)], b"")]
        assert Location(site.file.url.replace("http", "https")).read() == DATA
    assert [headers["Authorization"] for headers in site.requests] == ["token", None]


@pytest.mark.parametrize("in_session", [False, True])
@pytest.mark.parametrize(
    ("option", "header"),
    [
        ({"headers": {"X-Key": "token"}}, "X-Key"),
        ({"cookies": {"key": "token"}}, "Cookie"),
        ({"auth": ("user", "password")}, "Authorization"),
    ],
)
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_no_credential_follows_a_redirect_to_another_port(option, header, in_session, monkeypatch):
    option = {"auth": aiohttp.BasicAuth(*option["auth"])} if "auth" in option else option
    monkeypatch.setitem(
        fsspec.config.conf, "http", {"client_kwargs": option} if in_session else option
    )
    # fsspec would reuse a file system that was made before this setting.
    monkeypatch.setattr(fsspec.get_filesystem_class("http"), "cachable", False)
    with Site() as other, Site((302, [("Location", other.file.url)], b"")) as home:
        assert home.file.read() == DATA
        assert home.file.redirected(other.file.url).read() == DATA
    assert home.requests[0][header]
    assert [headers[header] for headers in other.requests] == [None, None]


@pytest.mark.parametrize("size", [len(DATA), "*"])
def test_the_rest_of_a_short_range_is_asked_for(size, pauses):
    with Site(*[None, (500, [], b"")] * 12, longest=16, size=size) as site:
        for start, stop in ((0, None), (3, 100), (200, 999), (10, 26)):
            assert site.file.read(start, stop) == DATA[start:stop]


@pytest.mark.parametrize(
    ("second", "words"),
    [
        ([("Content-Range", "bytes 0-15/250")], "sent a wrong range"),
        ([("Content-Range", "bytes 16-31/250"), ("ETag", "new")], "has changed"),
    ],
)
def test_parts_that_do_not_join_are_refused(second, words):
    with (
        Site(None, (206, second, DATA[:16]), longest=16) as site,
        pytest.raises(SplatflowError, match=words),
    ):
        site.file.read()


@pytest.mark.parametrize(
    ("value", "seconds"),
    [
        ("40", 40),
        ("Sun, 06 Nov 1994 08:50:07 GMT", 30),
        ("Sunday, 06-Nov-94 08:50:07 GMT", 30),
        ("Sun Nov  6 08:50:07 1994", 30),
        ("Sun, 06 Nov 1994 08:00:00 GMT", 0),
        ("soon", 0),
        ("-5", 0),
    ],
)
def test_retry_after_is_waited_for(value, seconds, pauses):
    headers = [("Date", "Sun, 06 Nov 1994 08:49:37 GMT"), ("Retry-After", value)]
    with Site((429, headers, b""), (503, headers, b"")) as site:
        assert site.file.read() == DATA
    assert [int(pause) for pause in pauses] == [seconds, seconds]


def test_a_date_goes_by_our_clock_if_the_server_tells_none(pauses):
    with Site((503, [("Retry-After", time.asctime(time.gmtime(time.time() + 100)))], b"")) as site:
        assert site.file.read() == DATA
    assert 50 < sum(pauses) < 101


@pytest.mark.parametrize(
    ("status", "value", "requests"), [(503, "3600", 1), (429, "50", 3), (302, "121", 1)]
)
def test_a_wait_past_the_limit_is_refused(status, value, requests, pauses):
    with (
        Site(*[(status, [("Retry-After", value), ("Location", "/b")], b"")] * 9) as site,
        pytest.raises(SplatflowError, match=r"asks for a wait of [\d,]+ s, and the limit is 120 s"),
    ):
        site.file.read()
    assert (len(site.requests), len(pauses)) == (requests, requests - 1)


def test_a_bucket_is_waited_for_too(pauses, monkeypatch):
    slow_down = (503, [("Retry-After", "7")], b"<Error><Code>SlowDown</Code></Error>")
    with Site(slow_down) as site:
        settings = {"endpoint_url": site.url, "anon": True, "client_kwargs": {"region_name": "a"}}
        monkeypatch.setitem(fsspec.config.conf, "s3", settings)
        monkeypatch.setattr(fsspec.get_filesystem_class("s3"), "cachable", False)
        assert Location("s3://bucket/a").read(0, 9) == DATA[:9]
    assert [int(pause) for pause in pauses] == [7]
