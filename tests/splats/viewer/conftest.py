import queue
import threading
import webbrowser
from contextlib import closing, contextmanager
from functools import partial

import pytest

from splatflow.cli.main import main
from splatflow.splats.viewer import packages
from splatflow.splats.viewer.server import Server
from tests.splats.viewer.browser import Browser, Cdn


@pytest.fixture
def serving(monkeypatch):
    """Run a command in a thread, and give the address that it would open in the browser."""

    @contextmanager
    def running(*arguments):
        opened, servers = queue.Queue(), []
        monkeypatch.setattr(webbrowser, "open", opened.put)
        monkeypatch.setattr(
            Server, "server_activate", lambda s: (servers.append(s), s.socket.listen())
        )
        monkeypatch.setattr(Server.serve_forever, "__defaults__", (0.01,))
        command = [*map(str, arguments), "-q"]
        thread = threading.Thread(target=lambda: opened.put(main(command)), daemon=True)
        thread.start()
        url = opened.get(timeout=200)
        assert str(url).startswith("http://127.0.0.1:")
        try:
            yield url
        finally:
            servers[0].shutdown()
            thread.join()

    return running


@pytest.fixture
def viewing(serving):
    return partial(serving, "view")


@pytest.fixture(scope="session")
def browser(chromium):
    with closing(Browser(chromium)) as shared:
        yield shared


@pytest.fixture
def cdn(monkeypatch):
    with Cdn() as server:
        monkeypatch.setattr(packages, "CDN", server.url)
        yield server
        server.shutdown()
