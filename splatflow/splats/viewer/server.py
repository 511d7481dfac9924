"""A web server on 127.0.0.1 for one page, its output, and any local copy of the viewer."""

import os
import posixpath
import socketserver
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
    files: Files
    viewer: Location | None
    keeps: object = None
    """The scratch that holds its files."""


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
            self._begin("text/html; charset=utf-8", len(site.page))
            self.wfile.write(site.page)
            return None
        file = stat = None
        with suppress(SplatflowError):
            if path.startswith(SCENE_URL):
                file = site.files.find(path.removeprefix(SCENE_URL))
            elif site.viewer and stays_inside(name := path.removeprefix(VIEWER_URL)):
                file = site.viewer / name
            stat = file and file.stat()
        if not (file and stat) or stat.is_folder:
            return self.send_error(HTTPStatus.NOT_FOUND)
        self._begin(_TYPES.get(posixpath.splitext(path)[1], "application/octet-stream"), stat.size)
        with suppress(SplatflowError):  # The browser sees that it was cut short.
            for piece in batches(stat.size, _PIECE_BYTES):
                self.wfile.write(file.read(piece.start, piece.stop))
        return None

    def _begin(self, kind: str, size: int) -> None:
        self.send_response(HTTPStatus.OK)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(size))
        self.send_header("Cache-Control", "no-store")  # The next scene may have the same URLs.
        self.send_header("X-Content-Type-Options", "nosniff")
        self.end_headers()

    def log_message(self, format: str, *args: Any) -> None:
        pass
