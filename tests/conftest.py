"""Fixtures for what the tests need from outside: real data, the peer, a cluster, an S3 server."""

import ctypes
import gc
import os
import platform
import shutil
import signal
import subprocess
from typing import NamedTuple

import dask
import pytest
from hypothesis import HealthCheck, settings

from splatflow.cli.main import main
from splatflow.core.sizes import MIB
from tests.support.outside import absent, data_folder, node_tool

pytest_plugins = ["tests.support.s3", "tests.support.signatures"]

DASK_SETTINGS = {
    # On Python 3.11, dask's profiler can deadlock with a thread that is being started.
    "distributed.worker.profile.enabled": False,
    # Idle clusters would keep a tenth of a core busy with watching themselves.
    "distributed.admin.tick.interval": "1s",
    "distributed.admin.system-monitor.interval": "5s",
}

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
gc.set_threshold(50_000, 10, 10)
# For the processes that start from here, xdist's too. Each would parse all that it imports again,
# and idle BLAS threads would spin on the cores of other tests.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Starting servers, workers and peers takes seconds, so these wait for `pytest -m slow`."""
    # Windows runs only the other tests, and its way of starting workers is worth the wait.
    costly = {"s3", "chromium", "peer"} | ({"scheduler"} if os.name != "nt" else set())
    for item in items:
        if costly.intersection(item.fixturenames) or item.path.parent.name == "cluster":
            item.add_marker(pytest.mark.slow)


def pytest_sessionstart():
    if platform.libc_ver()[0] == "glibc":  # Fresh pages for each array cost a tenth of the time.
        for trim_or_mmap_threshold, size in ((-1, 256 * MIB), (-3, 32 * MIB)):
            ctypes.CDLL(None).mallopt(trim_or_mmap_threshold, size)
    # A shell starts a background job deaf to Ctrl-C, which several tests send.
    if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_finish():
    """Spare the collector what was imported: a full collection would take half a second."""
    gc.collect()
    gc.freeze()


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture(scope="session", autouse=True)
def _private_environment(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("TMPDIR", str(tmp_path_factory.mktemp("tmp")))
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        for name, value in DASK_SETTINGS.items():
            patch.setenv(f"DASK_{name.upper().replace('.', '__').replace('-', '_')}", str(value))
        with dask.config.set(DASK_SETTINGS):
            yield


@pytest.fixture(scope="session")
def real_data():
    """The folder of real captures and tilesets, with `splats/` and `tilesets/`."""
    return data_folder()


@pytest.fixture(scope="session")
def peer():
    """Run splat-transform on the CPU with these arguments."""
    program = node_tool("splat-transform")

    def run(*arguments):
        command = [program, "-g", "cpu", "-w", *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stdout + done.stderr
        return done

    return run


@pytest.fixture(scope="session")
def chromium(tmp_path_factory):
    """Its headless shell, if there is one: the whole browser takes seconds to start."""
    with pytest.MonkeyPatch.context() as patch:
        if shell := shutil.which("chromium-headless-shell"):
            (folder := tmp_path_factory.mktemp("browser")).joinpath("chromium").symlink_to(shell)
            patch.setenv("PATH", str(folder), prepend=os.pathsep)
        yield shutil.which("chromium") or absent("chromium is not on PATH")


@pytest.fixture(scope="session")
def engine(chromium):
    """The module that draws pictures with the PlayCanvas engine."""
    from tests.support import engine

    if reason := engine.missing():
        absent(reason)
    return engine


@pytest.fixture
def cli(capsys):
    """Run the `splatflow` command in this process. A fault of ours fails the test."""

    def run(*arguments):
        capsys.readouterr()
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as stop:
            status = stop.code
        outcome = Outcome(status, *capsys.readouterr())
        assert "This is a fault in splatflow" not in outcome.err, outcome.err
        return outcome

    return run


@pytest.fixture(scope="session")
def scheduler():
    """The address of a cluster of two worker processes, for `Resources(scheduler=...)`."""
    from distributed import LocalCluster

    with LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        processes=True,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
        memory_limit="2GB",
    ) as cluster:
        yield cluster.scheduler_address


@pytest.fixture
def no_compute():
    """Fail if anything is computed, by dask's own schedulers or by ours."""
    import dask

    from splatflow.engine.runner import Runner

    def refuse(*_, **__):
        raise AssertionError("something was computed")

    with dask.config.set(scheduler=refuse), pytest.MonkeyPatch.context() as patch:
        patch.setattr(Runner, "_execute", refuse)
        yield
