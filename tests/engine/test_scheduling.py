"""Ctrl-C waits for the tasks that have begun."""

import threading
import time

import pytest

from splatflow.engine.scheduling import run_in_threads


def test_ctrl_c_while_a_thread_starts_still_waits_for_its_task(monkeypatch):
    begun, ended, start = threading.Event(), threading.Event(), threading.Thread.start

    class Slow:
        dependencies = ()

        def __call__(self, _):
            begun.set()
            time.sleep(0.2)
            ended.set()

    def interrupted(thread):
        start(thread)
        if thread.name.startswith("splatflow_"):
            begun.wait(60)
            raise KeyboardInterrupt

    monkeypatch.setattr(threading.Thread, "start", interrupted)
    with pytest.raises(KeyboardInterrupt):
        run_in_threads({"slow": Slow()}, ["slow"], lambda: None, 1)
    assert ended.is_set()
