"""A web server on 127.0.0.1 for one page, its output, and any local copy of the viewer."""

import os
import posixpath
import re
import socketserver
from collections.abc import Callable, Mapping
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any, NamedTuple
from urllib.parse import unquote

from splatflow.core import progress
from splatflow.core.errors import SplatflowError
from splatflow.core.sizes import MB, batches
from splatflow.splats.viewer.files import Files, stays_inside
from splatflow.storage.location import Location

SCENE_URL, VIEWER_URL = "/scene/", "/viewer/"

_HOST = "127.0.0.1"
_PIECE_BYTES = 4 * MB
_RANGE = re.compile(r"bytes=([0-9]{1,18})-([0-9]{0,18})")
_LONGEST_PROBLEM, _MOST_PROBLEMS = 2000, 1000
# Not `mimetypes`, which on Windows takes from the registry types that browsers refuse.
_TYPES = {
    ".css": "text/css",
    ".js": "text/javascript",
    ".json": "application/json",
    ".wasm": "application/wasm",
    ".webp": "image/webp",
    ".png": "image/png",
    ".jpg": "image/jpeg",
}


class Site(NamedTuple):
    page: bytes
    files: Files | None
    viewer: Location | None
    keeps: object = None
    """The scratch that holds its files."""
    make: Callable[[str], bytes | None] | None = None
    """Gives the parts of a scene that has no files, by name."""
    others: Mapping[str, Location] = {}
    """Single files, by the path of their URL."""


class Server(socketserver.ThreadingTCPServer):
    """It takes its port when it is made, so that a busy one is refused before any work."""

    site: Site
    daemon_threads = True
    request_queue_size = 64
    allow_reuse_address = os.name != "nt"  # There it would take a port that is in use.

    def __init__(self, port: int) -> None:
        self.problems: set[str] = set()
        try:
            super().__init__((_HOST, port), _Handler)
        except OSError as error:
            raise SplatflowError(
                f"Cannot serve on port {port} of {_HOST}: {error.strerror}. Give another --port, "
                "or none for any free one."
            ) from None

    @property
    def url(self) -> str:
        return f"http://{_HOST}:{self.server_address[1]}/"


class _Handler(BaseHTTPRequestHandler):
    server: Server

    def handle(self) -> None:
        with suppress(ConnectionError):  # A viewer drops the requests that it no longer needs.
            super().handle()

    def _is_for_us(self) -> bool:
        # A page elsewhere could point its own host name at this address, and read the scene.
        return self.headers.get("Host", "").partition(":")[0].lower() in (_HOST, "localhost")

    def do_POST(self) -> None:
        """Print what our page tells its user of a file. No other page may write to the terminal."""
        if not self._is_for_us():
            return self.send_error(HTTPStatus.MISDIRECTED_REQUEST)
        if self.path != "/problem" or self.headers["Origin"] != f"http://{self.headers['Host']}":
            return self.send_error(HTTPStatus.FORBIDDEN)
        size = self.headers.get("Content-Length", "")
        if not re.fullmatch("[0-9]{1,9}", size) or int(size) > _LONGEST_PROBLEM:
            return self.send_error(HTTPStatus.BAD_REQUEST)
        # A file's name may hold a terminal's control codes.
        sent = self.rfile.read(int(size)).decode(errors="replace")
        text, told = "".join(c if c.isprintable() else "?" for c in sent), self.server.problems
        if text not in told and len(told) < _MOST_PROBLEMS:
            told.add(text)
            progress.say(f"The page says: {text}")
        return self._send("text/plain", b"")

    def do_GET(self) -> None:
        if not self._is_for_us():
            return self.send_error(HTTPStatus.MISDIRECTED_REQUEST)
        path, site = unquote(self.path.partition("?")[0]), self.server.site
        if path == "/":
            return self._send("text/html; charset=utf-8", site.page)
        kind = _TYPES.get(posixpath.splitext(path)[1], "application/octet-stream")
        try:
            if site.make and (made := site.make(path.removeprefix(SCENE_URL))):
                return self._send(kind, made)
        except SplatflowError as error:
            text = str(error).encode(errors="replace")
            return self._send("text/plain; charset=utf-8", text, HTTPStatus.INTERNAL_SERVER_ERROR)
        file = stat = None
        with suppress(SplatflowError):
            if path in site.others:
                file = site.others[path]
            elif path.startswith(SCENE_URL):
                file = site.files.find(path.removeprefix(SCENE_URL)) if site.files else None
            elif site.viewer and stays_inside(name := path.removeprefix(VIEWER_URL)):
                file = site.viewer / name
            stat = file and file.stat()
        if not (file and stat) or stat.is_folder:
            return self.send_error(HTTPStatus.NOT_FOUND)
        return self._send_file(kind, file, stat.size)

    def _send_file(self, kind: str, file: Location, size: int) -> None:
        start, stop = 0, size
        if asked := _RANGE.fullmatch(self.headers.get("Range", "")):
            start, stop = int(asked[1]), min(int(asked[2] or size) + 1, size)
            if start >= stop:
                return self._begin(kind, 0, HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE, f"*/{size}")
            self._begin(
                kind, stop - start, HTTPStatus.PARTIAL_CONTENT, f"{start}-{stop - 1}/{size}"
            )
        else:
            self._begin(kind, size)
        with suppress(SplatflowError):  # The browser sees that it was cut short.
            for piece in batches(stop - start, _PIECE_BYTES):
                self.wfile.write(file.read(start + piece.start, start + piece.stop))
        return None

    def _send(self, kind: str, data: bytes, status: HTTPStatus = HTTPStatus.OK) -> None:
        self._begin(kind, len(data), status)
        self.wfile.write(data)

    def _begin(
        self, kind: str, size: int, status: HTTPStatus = HTTPStatus.OK, part: str = ""
    ) -> None:
        self.send_response(status)
        if part:
            self.send_header("Content-Range", f"bytes {part}")
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(size))
        self.send_header("Cache-Control", "no-store")  # The next scene may have the same URLs.
        self.send_header("X-Content-Type-Options", "nosniff")
        self.end_headers()

    def log_message(self, format: str, *args: Any) -> None:
        pass
