"""Turn a stage's graph into dask tasks, and run them on threads."""

from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from dataclasses import dataclass
from threading import Event, Thread, current_thread
from typing import Any

import dask.threaded
from dask.task_spec import DataNode, List, Task, TaskRef

from splatflow.engine.calls import Graph, GraphNode

# Ctrl-C reaches only the main thread, and a task may hold a whole run, as under `--each`.
_interrupted: ContextVar[Event | None] = ContextVar("interrupted", default=None)


def dask_graph(graph: Graph, around: Callable[[Callable[[], Any]], Any] | None = None) -> Graph:
    """Return the graph as dask's tasks. Each runs as `around(run_the_task)`, if that is given."""

    def task(key: Hashable, node: GraphNode) -> Any:
        needs = list(node.dependencies)
        # Bound ahead, so that dask does not search the arguments for keys and collections.
        return Task(key, _Bound(key, node, needs, around), List(*map(TaskRef, needs)))

    return {key: n if isinstance(n, DataNode) else task(key, n) for key, n in graph.items()}


def run_in_threads(
    graph: Graph, keys: list[Hashable], advance: Callable[[], object], threads: int
) -> list[Any]:
    wanted, interrupted = set(keys), _interrupted.get() or Event()

    def unless_interrupted(task: Callable[[], Any]) -> Any:
        if interrupted.is_set():
            raise KeyboardInterrupt
        _interrupted.set(interrupted)
        return task()

    callbacks = [(None, None, None, lambda key, *_: key in wanted and advance(), None)]
    started: list[Thread] = []
    pool = ThreadPoolExecutor(threads, "splatflow", lambda: started.append(current_thread()))
    try:
        with pool:
            try:
                tasks = dask_graph(graph, unless_interrupted)
                return list(dask.threaded.get(tasks, keys, pool=pool, callbacks=callbacks))
            except KeyboardInterrupt:
                interrupted.set()
                raise
    finally:
        # No task may write after a clean-up, and a pool forgets a thread whose start Ctrl-C cut.
        for thread in started:
            thread.join()


@dataclass(frozen=True, repr=False, eq=False)  # A worker logs the repr of a task that fails.
class _Bound:
    key: Hashable
    node: GraphNode
    needs: list[Hashable]
    around: Callable[[Callable[[], Any]], Any] | None

    def __dask_tokenize__(self) -> Hashable:
        # A key already names its work. Left to itself, dask would hash every block's recipe
        # while the workers stand idle.
        return "splatflow", self.key

    def __call__(self, values: list[Any]) -> Any:
        def run() -> Any:
            return self.node(dict(zip(self.needs, values, strict=True)))

        return self.around(run) if self.around else run()
