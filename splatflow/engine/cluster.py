"""The client's side of a run on `dask.distributed`."""

import asyncio
import queue
import threading
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from concurrent.futures import CancelledError, Future
from contextlib import suppress
from functools import partial
from typing import Any
from urllib.parse import urlsplit

import dask

from splatflow.core import progress
from splatflow.core.errors import RESUME, ResumableError, SplatflowError, require
from splatflow.core.resources import Resources
from splatflow.core.version import __version__
from splatflow.engine import on_worker
from splatflow.engine.budget import Budget
from splatflow.engine.calls import Graph
from splatflow.engine.dask_internals import busy_keys, worker_limits
from splatflow.engine.on_worker import SharedPath, StageNeeds
from splatflow.engine.scheduling import dask_graph
from splatflow.storage.address import redact
from splatflow.storage.location import Location

CONNECT_SECONDS = 10
FIRST_WORKER_SECONDS = 30
REPLACEMENT_WORKER_SECONDS = 60
SILENCE_SECONDS = 60
DRAIN_SECONDS = 60
RETRIES = 3
_SCHEDULING = ("resources", "workers", "allow_other_workers", "priority", "retries")
# Every task carries what its worker must see, so a file stands for its folder.
MOST_FOLDERS_CHECKED = 16

_INPUT_ADVICE = "Put inputs on storage that every worker reaches by the same name."
_STAGED_ADVICE = (
    "An earlier step left its result there. Give that step resources with a scratch that every "
    "worker reaches by the same name."
)


class Cluster:
    def __init__(self, resources: Resources) -> None:
        self._distributed = require("distributed", "cluster", "Running on a cluster")
        self._memory = int(resources.memory) if resources.memory else None
        self._owns_client = resources.scheduler is not None
        self._client = self._connect(resources.scheduler)
        self._address = redact(self._client.scheduler.address)
        self._paths: list[SharedPath] = []
        # The scheduler's own view: to the client, one behind a tunnel is on loopback too.
        own = urlsplit(self._client.scheduler_info().get("address", ""))
        self.on_this_machine = own.scheme == "inproc" or own.hostname in ("127.0.0.1", "::1")
        """Whether every worker, even one yet to join, must share one machine's disks."""

    def close(self) -> None:
        if self._owns_client:
            with suppress(OSError):
                self._client.close(timeout=CONNECT_SECONDS)

    def budget(self) -> Budget:
        """Wait for a worker, check every version, and size tasks for the workers that are there."""
        # It unpickles the graph, and so imports every function that a task names.
        version = self._ask(self._client.run_on_scheduler, _version_question())
        self._check_version(f"The scheduler at {self._address}", str(version))
        deadline = time.monotonic() + FIRST_WORKER_SECONDS
        while not (workers := self._checked_workers()):
            progress.note_once(f"Waiting up to {FIRST_WORKER_SECONDS} s for a worker to join.")
            if time.monotonic() > deadline:
                raise SplatflowError(
                    f"The cluster at {self._address} has no workers after {FIRST_WORKER_SECONDS} "
                    f"s. Start one with `dask worker {self._address}`."
                )
            time.sleep(0.2)
        return Budget.cluster(
            [
                (on_worker.usable_bytes(limit, threads, self._memory), threads)
                for limit, threads in workers
            ]
        )

    def check_shared(
        self, locations: Sequence[Location], advice: str = "", names: Sequence[Location] = ()
    ) -> None:
        """Refuse to start unless every worker sees the locations. Later workers check themselves.

        A message calls each by its entry in `names`, if that is given.
        """
        named = dict(zip(locations, names or locations, strict=True))
        samples = list({at.parent: at for at in locations}.values())[:MOST_FOLDERS_CHECKED]
        # A web server, or a bucket that denies listing, shows a store's files and not its folder.
        samples = [at for at in samples if at.is_local or _is_served(at)]
        paths = {
            at: _shared_path(at, name, advice)
            for at, name in named.items()
            if at.is_local or at in samples
        }
        # In a thread, since the worker's event loop must keep answering the scheduler.
        question = asyncio.to_thread, on_worker.path_problem, list(paths.values())
        for address, problem in self._ask_workers(*question).items() if paths else ():
            if problem:
                raise SplatflowError(f"The worker at {address} {problem}")
        self._paths += [paths[at] for at in samples]

    def execute(
        self,
        graph: Graph,
        keys: list[Hashable],
        advance: Callable[[], object],
        annotations: Mapping[str, Any],
        least_bytes: int,
        task_bytes: int,
    ) -> list[Any]:
        needs = StageNeeds(__version__, tuple(self._paths), self._memory, least_bytes, task_bytes)
        futures = {}
        ended: queue.SimpleQueue[Any] = queue.SimpleQueue()
        results: dict[Hashable, Any] = {}
        try:
            self._worker_count()
            tasks = dask_graph(graph, partial(on_worker.run_when_ready, needs))
            asked = {"retries": RETRIES, **dask.get_annotations(), **annotations}
            options = {name: asked[name] for name in _SCHEDULING if name in asked}
            for future in self._client.get(tasks, keys, sync=False, **options):
                futures[future.key] = future
                future.add_done_callback(ended.put)
            while futures:
                future = self._next(ended)
                if self._fetch(future, results):
                    # Released as they come, so a lost worker costs only its running tasks.
                    futures.pop(future.key).release()
                    advance()
                else:
                    future.add_done_callback(ended.put)
        except BaseException:
            self._stop(list(futures.values()), set(graph))
            raise
        return [results[key] for key in keys]

    def _connect(self, address: str | None) -> Any:
        if address is None:
            return self._distributed.Client.current()
        client: Future[Any] = Future()

        def connect() -> None:
            try:
                settings = {"timeout": CONNECT_SECONDS, "set_as_default": False}
                client.set_result(self._distributed.Client(address, **settings))
            except BaseException as error:
                client.set_exception(error)

        # The Client's own timeout leaves out the handshake, so it would wait for ever at the
        # port of another kind of server, such as the dashboard's.
        threading.Thread(target=connect, name="splatflow-connect", daemon=True).start()
        try:
            return client.result(timeout=CONNECT_SECONDS)
        except (OSError, ValueError, TypeError, RuntimeError) as error:
            cause = f"no answer in {CONNECT_SECONDS} s" if isinstance(error, OSError) else error
            raise SplatflowError(
                redact(
                    f"Cannot reach the scheduler at {address}: {str(cause).rstrip('.')}. "
                    "Start one with `dask scheduler`, or check the address."
                )
            ) from None

    def _next(self, ended: "queue.SimpleQueue[Any]") -> Any:
        last_staffed = time.monotonic()
        while True:
            with suppress(queue.Empty):
                return ended.get(timeout=1)
            if self._worker_count():
                last_staffed = time.monotonic()
            elif time.monotonic() - last_staffed > REPLACEMENT_WORKER_SECONDS:
                raise ResumableError(
                    f"The cluster at {self._address} has had no workers for "
                    f"{REPLACEMENT_WORKER_SECONDS} s. {RESUME}"
                )

    def _fetch(self, future: Any, results: dict[Hashable, Any]) -> bool:
        """Add an ended task's result, unless it died with its worker and is being made again."""
        failed = future.status == "error"
        try:
            results[future.key] = future.result(timeout=None if failed else CONNECT_SECONDS)
        except SplatflowError:
            raise
        except self._distributed.KilledWorker as error:
            self._blame_a_version()
            raise ResumableError(
                f"{error.allowed_failures + 1} workers died while running the same task, perhaps "
                f"for want of memory. {RESUME}"
            ) from None
        except (CancelledError, self._distributed.comm.CommClosedError) as error:
            if self._worker_count() >= 0 and getattr(error, "reason", "") == "lost dependencies":
                raise SplatflowError(
                    f"The data was persisted on a cluster, but the one at {self._address} does "
                    "not hold it. Persist it again there, or write it without persisting."
                ) from None
            raise ResumableError(
                f"The scheduler at {self._address} cancelled the run's tasks. {RESUME}"
            ) from None
        except Exception as error:
            if isinstance(error, TimeoutError) and not failed:
                return False
            # A worker of another version may fail to read a task before the task can say so.
            self._blame_a_version()
            raise
        return True

    def _blame_a_version(self) -> None:
        try:
            self._checked_workers()
        except ResumableError:
            raise
        except SplatflowError as error:
            raise ResumableError(f"{error} {RESUME}") from None

    def _checked_workers(self) -> list[tuple[int | None, int]]:
        """Return each worker's memory limit and threads."""
        versions = self._ask_workers(_version_question())
        for address, version in versions.items():
            self._check_version(f"The worker at {address}", version)
        # One that has joined since may be unfit, which its first task will find.
        limits = self._ask_workers(worker_limits, strict=False)
        return [limits[address] for address in versions if address in limits]

    def _check_version(self, who: str, version: str) -> None:
        if version != __version__:
            has = f"has splatflow {version}" if version else "does not have splatflow"
            raise SplatflowError(f"{who} {has}. Install {__version__} there, as it is here.")

    def _worker_count(self) -> int:
        """Raises `ResumableError` if the scheduler does not answer."""
        with suppress(OSError, RuntimeError, AttributeError, CancelledError):
            if self._client.status == "running":
                return len(self._client.nthreads(callback_timeout=SILENCE_SECONDS))
        raise self._lost()

    def _lost(self) -> ResumableError:
        return ResumableError(f"Lost the scheduler at {self._address}. {RESUME}")

    def _stop(self, futures: list[Any], keys: set[Hashable]) -> None:
        """Cancel what has not begun and wait for what has, so that none writes after a clean-up."""
        deadline = time.monotonic() + DRAIN_SECONDS
        with suppress(Exception):  # The first error is the one to report.
            self._worker_count()
            self._client.cancel(futures)
            while time.monotonic() < deadline:
                time.sleep(0.1)
                busy = self._ask_workers(busy_keys, strict=False).values()
                if not any(keys & some for some in busy):
                    break

    def _ask(self, run: Callable[..., Any], *args: Any, **options: Any) -> Any:
        try:
            return run(*args, **options)
        except OSError:
            raise self._lost() from None

    def _ask_workers(
        self, question: Callable[..., Any], *args: Any, strict: bool = True
    ) -> dict[str, Any]:
        """Ask every worker. One that leaves meanwhile gives no answer."""
        self._worker_count()
        answers = self._ask(self._client.run, question, *args, on_error="return")
        for answer in answers.values():
            if strict and isinstance(answer, Exception) and not isinstance(answer, OSError):
                raise answer
        return {at: answer for at, answer in answers.items() if not isinstance(answer, Exception)}


def _shared_path(location: Location, name: Location, advice: str) -> SharedPath:
    found = location.stat() if location.is_local else None
    size = found.size if found and not found.is_folder else None
    is_staged = "splatflow-" in location.url and size is None
    advice = advice or (_STAGED_ADVICE if is_staged else _INPUT_ADVICE)
    return SharedPath(location, size, name.url if name.is_local else str(name), advice)


def _is_served(location: Location) -> bool:
    with suppress(SplatflowError):
        return location.exists()
    return False


def _version_question() -> Callable[[], str]:
    # A local function is pickled whole, so it runs even where splatflow is not installed.
    def version() -> str:
        try:
            from splatflow.core.version import __version__ as installed
        except ImportError:
            return ""
        return installed

    return version
