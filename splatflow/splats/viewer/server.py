"""A web server on 127.0.0.1 for one page, its output, and any local copy of the viewer."""

import os
import posixpath
import socketserver
from collections.abc import Callable
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any, NamedTuple
from urllib.parse import unquote

from splatflow.core.errors import SplatflowError
from splatflow.core.sizes import MB, batches
from splatflow.splats.viewer.files import Files, stays_inside
from splatflow.storage.location import Location

SCENE_URL, VIEWER_URL = "/scene/", "/viewer/"

_HOST = "127.0.0.1"
_PIECE_BYTES = 4 * MB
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


class Server(socketserver.ThreadingTCPServer):
    """It takes its port when it is made, so that a busy one is refused before any work."""

    site: Site
    daemon_threads = True
    request_queue_size = 64
    allow_reuse_address = os.name != "nt"  # There it would take a port that is in use.

    def __init__(self, port: int) -> None:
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

    def do_GET(self) -> None:
        # A page elsewhere could point its own host name at this address, and read the scene.
        if self.headers.get("Host", "").partition(":")[0].lower() not in (_HOST, "localhost"):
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
            if path.startswith(SCENE_URL):
                file = site.files.find(path.removeprefix(SCENE_URL)) if site.files else None
            elif site.viewer and stays_inside(name := path.removeprefix(VIEWER_URL)):
                file = site.viewer / name
            stat = file and file.stat()
        if not (file and stat) or stat.is_folder:
            return self.send_error(HTTPStatus.NOT_FOUND)
        self._begin(kind, stat.size)
        with suppress(SplatflowError):  # The browser sees that it was cut short.
            for piece in batches(stat.size, _PIECE_BYTES):
                self.wfile.write(file.read(piece.start, piece.stop))
        return None

    def _send(self, kind: str, data: bytes, status: HTTPStatus = HTTPStatus.OK) -> None:
        self._begin(kind, len(data), status)
        self.wfile.write(data)

    def _begin(self, kind: str, size: int, status: HTTPStatus = HTTPStatus.OK) -> None:
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(size))
        self.send_header("Cache-Control", "no-store")  # The next scene may have the same URLs.
        self.send_header("X-Content-Type-Options", "nosniff")
        self.end_headers()

    def log_message(self, format: str, *args: Any) -> None:
        pass
