"""An HTTP proxy for one server on loopback, which logs requests and injects faults."""

import http.client
import re
import threading
from contextlib import closing, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import unquote

from tests.support.processes import HOST

FAULTS = ("error", "drop", "lose answer", "cut answer")
_ERROR = b"<Error><Code>InternalError</Code><Message>injected</Message></Error>"
_DENIED = b"<Error><Code>AccessDenied</Code><Message>injected</Message></Error>"


class Request(NamedTuple):
    method: str
    path: str
    """Decoded, with the query."""
    headers: tuple[str, ...] = ()
    """Their names, in lower case."""


class LoopbackServer(ThreadingHTTPServer):
    """Serves from a thread while it is used as a context manager."""

    request_queue_size = 128

    def __init__(self, handler):
        super().__init__((HOST, 0), handler)
        self.url = f"http://{HOST}:{self.server_port}"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """Clients hang up, and are killed, on purpose."""


class QuietHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def answer(self, status, headers, body, length=None):
        """Send `body`. A `length` that is longer cuts the answer short."""
        self.send_response_only(status)
        for name, value in headers:
            if name.lower() not in ("content-length", "transfer-encoding", "connection"):
                self.send_header(name, value)
        self.send_header("Content-Length", str(len(body) if length is None else length))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)
            self.close_connection |= length not in (None, len(body))


class Proxy(LoopbackServer):
    """Set `fault` to a function of a `Request` that returns None, "deny" or one of `FAULTS`.

    "error" answers 500, "deny" answers 403 and "drop" hangs up, all without asking the server.
    "unknown" answers 501, and "keep keys" answers a bulk delete with 200 and an error for each key.
    "lose answer" and "cut answer" let the server act first.
    """

    def __init__(self, port):
        super().__init__(_Forwarder)
        self.upstream_port = port
        self.reset()

    def reset(self):
        self.requests, self.injected, self.fault = [], [], lambda request: None


class _Forwarder(QuietHandler):
    def seen(self):
        return Request(self.command, unquote(self.path), tuple(map(str.lower, self.headers)))

    def forward(self):
        proxy, request = self.server, self.seen()
        length = int(self.headers.get("Content-Length", 0))
        if len(body := self.rfile.read(length)) < length:
            self.close_connection = True
            return
        proxy.requests.append(request)
        if fault := proxy.fault(request):
            proxy.injected.append(fault)
        self.close_connection |= fault in ("drop", "lose answer", "cut answer")
        if fault in ("error", "deny"):
            self.answer(*((500, [], _ERROR) if fault == "error" else (403, [], _DENIED)))
        elif fault == "unknown":
            self.answer(501, [], _ERROR.replace(b"InternalError", b"NotImplemented"))
        elif fault == "keep keys":
            keys = re.findall(rb"<Key>.*?</Key>", body)
            errors = b"".join(b"<Error>%b<Code>AccessDenied</Code></Error>" % key for key in keys)
            self.answer(200, [], b"<DeleteResult>%b</DeleteResult>" % errors)
        elif fault != "drop":
            # The Host header is signed, so it goes on as it came.
            with closing(http.client.HTTPConnection(HOST, proxy.upstream_port)) as upstream:
                upstream.request(self.command, self.path, body, dict(self.headers))
                response = upstream.getresponse()
                data = response.read()
            length = response.getheader("Content-Length") if self.command == "HEAD" else len(data)
            if fault != "lose answer":
                sent = data[: len(data) // 2] if fault else data
                with suppress(ConnectionError):
                    self.answer(response.status, response.getheaders(), sent, int(length or 0))

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward
