"""`dask scheduler` and `dask worker` as separate processes on loopback, as a user starts them."""

import gc
import os
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import distributed
import psutil

from tests.support.processes import HOST, free_ports, start, stop, wait_for

_DASK = [sys.executable, "-m", "dask"]
_ON_LOOPBACK = ["--host", HOST, "--no-dashboard", "--dashboard-address", f"{HOST}:0"]
_ROOT = Path(__file__).resolve().parents[2]


class DaskCluster:
    """Each process has a working folder and a temporary folder of its own, under `folder`."""

    def __init__(self, folder, environment=None):
        self._folder, self._environment = folder, environment or {}
        self._processes = []
        # Collecting an earlier test's client closes it, which can block the thread that connects.
        gc.collect()
        (port,) = free_ports(1)
        self.address = f"tcp://{HOST}:{port}"
        self.scheduler = self._start("scheduler", "--port", port)
        try:
            self.client = distributed.Client(self.address, timeout=120, set_as_default=False)
        except BaseException:
            stop(self.scheduler)
            raise

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with suppress(OSError):
            self.client.close(timeout=1)
        for process in self._processes:
            stop(process)

    def workers(self):
        return sorted(self.client.nthreads())

    def add_workers(
        self, count=1, *, threads=1, memory="2GB", nanny=False, preload=None, resources=None
    ):
        """Start workers, wait until they have joined, and return their processes."""
        wanted = len(self.workers()) + count
        flags = ["--nthreads", threads, "--memory-limit", memory]
        flags += [
            "--nanny" if nanny else "--no-nanny",
            *(["--preload", preload] if preload else []),
            *(["--resources", resources] if resources else []),
        ]
        processes = [self._start("worker", self.address, *flags) for _ in range(count)]
        self.wait_for_workers(wanted)
        return processes

    def remove_workers(self, processes):
        left = len(self.workers()) - len(processes)
        for process in processes:
            stop(process)
        self.wait_for_workers(left)

    def wait_for_workers(self, count):
        wait_for(lambda: len(self.workers()) == count, f"{count} workers")

    def wait_until_idle(self):
        def is_busy(dask_worker):
            return bool(dask_worker.state.executing or dask_worker.state.ready)

        wait_for(lambda: not any(self.client.run(is_busy).values()), "idle workers")

    @contextmanager
    def paused(self):
        parents = [psutil.Process(process.pid) for process in self._processes]
        family = [one for parent in parents for one in (parent, *parent.children(recursive=True))]
        try:
            for process in family:
                process.suspend()
            yield
        finally:
            for process in family:
                process.resume()

    def logs(self):
        return "".join(log.read_text() for log in self._folder.glob("*/log"))

    def _start(self, role, *arguments):
        home = self._folder / f"{role}-{len(self._processes)}"
        (home / "tmp").mkdir(parents=True)
        places = {"TMPDIR": str(home / "tmp"), "PYTHONPATH": str(_ROOT)}
        command = [*_DASK, role, *arguments, *_ON_LOOPBACK]
        environment = {**os.environ, **self._environment, **places}
        self._processes.append(start(command, home / "log", cwd=home, env=environment))
        return self._processes[-1]


class Environment(distributed.WorkerPlugin):
    """Sets variables in every worker, those that start later included."""

    name = "environment"

    def __init__(self, variables):
        self.variables = variables

    def setup(self, worker):
        os.environ.update(self.variables)
