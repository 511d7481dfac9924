"""Run a stage in forked processes, where its tasks would queue for the GIL."""

import ctypes
import os
import signal
import sys
import threading
from collections.abc import Callable, Collection, Hashable
from typing import Any, NamedTuple

import dask.local

from splatflow.core import heap
from splatflow.core.errors import SplatflowError
from splatflow.core.sizes import MB
from splatflow.engine import memory
from splatflow.engine.budget import Budget
from splatflow.engine.calls import Graph, Values
from splatflow.engine.scheduling import dask_graph

# The pages that one copies, and what its allocator keeps.
_FORK_BYTES = 60 * MB
_PR_SET_PDEATHSIG = 1

_graph: Graph = {}
"""That of the stage which is running."""


class _Inherited(NamedTuple):
    """Stands for a task, which a fork has already, so that none is pickled."""

    key: Hashable
    dependencies: Collection[Hashable]

    def __call__(self, values: Values) -> Any:
        return _graph[self.key](values)


def can_fork(budget: Budget, count: int) -> bool:
    """Only a command may: another program's threads could hold locks that the tasks need."""
    unplanned = budget.memory - budget.overhead - budget.most_bytes
    has_room = count > 1 and count * _FORK_BYTES <= unplanned
    is_able = sys.platform == "linux" and os.access("/dev/shm", os.W_OK)
    is_main = threading.current_thread() is threading.main_thread()
    return has_room and is_able and is_main and heap.owns_process()


def run_in_forks(
    graph: Graph, keys: list[Hashable], advance: Callable[[], object], count: int
) -> list[Any]:
    """The first task runs here, so that the forks share the modules and kernels that it loads."""
    import multiprocessing
    from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor

    tasks = dask_graph({key: _Inherited(key, [*at.dependencies]) for key, at in graph.items()})
    context = multiprocessing.get_context("fork")
    told: Any = {"callbacks": [(None, None, None, lambda *_: advance(), None)], "chunksize": 1}
    _graph.update(graph)
    try:
        first = dask.local.get_sync(tasks, keys[0], **told)
        with ProcessPoolExecutor(count, context, _begin, (context.Lock(), os.getpid())) as pool:
            _fork_without_interruption(pool)
            # Twice as many are queued, so that none waits for this process to hand it the next.
            return [first, *dask.local.get_async(pool.submit, 2 * count, tasks, keys[1:], **told)]
    except BrokenProcessPool:
        raise SplatflowError(
            "A process of this command was killed, perhaps for want of memory. Give a --memory "
            "that the machine can meet."
        ) from None
    finally:
        _graph.clear()


def _fork_without_interruption(pool: Any) -> None:
    """A pool that is half started never ends. The forks keep this handler, and so ignore Ctrl-C."""
    heard: list[int] = []
    before = signal.signal(signal.SIGINT, lambda number, _: heard.append(number))
    try:
        pool.submit(int)
    finally:
        signal.signal(signal.SIGINT, before)
    if heard:
        signal.raise_signal(signal.SIGINT)


def _begin(turn: Any, command: int) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != command:  # It has ended already.
        os._exit(1)
    memory.one_at_a_time = turn
