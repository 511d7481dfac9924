import queue
import threading
import webbrowser
from contextlib import contextmanager
from functools import partial

import pytest

from splatflow.cli.main import main
from splatflow.splats.viewer.server import Server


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
