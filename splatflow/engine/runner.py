"""Run stages of tasks within a budget, on dask's threads or on a cluster."""

import sys
import uuid
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Self

from splatflow.core import progress
from splatflow.core.heap import release_freed_memory
from splatflow.core.resources import Resources, checked_resources
from splatflow.engine.budget import Budget
from splatflow.engine.calls import Call, Graph, add_task
from splatflow.engine.forks import can_fork, run_in_forks
from splatflow.engine.plan import Stage
from splatflow.engine.scheduling import run_in_threads
from splatflow.storage.address import explain
from splatflow.storage.location import Location

if TYPE_CHECKING:
    from splatflow.engine.cluster import Cluster
    from splatflow.engine.workspace.journal import Journal


_share: ContextVar[Budget | None] = ContextVar("share", default=None)


@contextmanager
def inside_a_task(task_bytes: int) -> Iterator[None]:
    """Keep the runs that this thread starts to one thread of this process, and to these bytes."""
    token = _share.set(Budget(1, task_bytes, task_bytes, task_bytes))
    try:
        with progress.hushed():
            yield
    finally:
        _share.reset(token)


class Runner:
    """Use as a context manager. A `Workspace` adds scratch, resuming and an output."""

    budget: Budget
    """What to plan for."""

    def __init__(self, resources: Resources | None, *, inputs: Sequence[Location] = ()) -> None:
        self.resources, self.inputs = checked_resources(resources), inputs
        self.cluster: Cluster | None = None
        self._journal: Journal | None = None
        self._exits = ExitStack()

    def __enter__(self) -> Self:
        try:
            self._open()
        except BaseException as error:
            self.__exit__(type(error), error, error.__traceback__)
            raise
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        self._exits.__exit__(kind, error, traceback)
        if isinstance(error, OSError):
            action = f"use {error.filename}" if error.filename else "go on"
            raise explain(error, action) from error

    @property
    def on_one_machine(self) -> bool:
        return not self.cluster or self.cluster.on_this_machine

    def run(
        self, stage: Stage, call_for: Callable[[Any], Call] | None = None, *, version: str = ""
    ) -> list[Any]:
        """Run `call_for(task)` for each of a stage's tasks, which may also be calls themselves.

        Results should be small. A resumable stage skips the tasks that an earlier run finished
        under the same `version`; their results may hold builtins, numpy arrays, and our own
        dataclasses and named tuples.
        """
        stage.check(self._actual_budget)
        # Stages are numbered whether resumable or not, since that can change between two runs.
        journal = self._journal and self._journal.stage(stage.name + version, len(stage.tasks))
        journal = journal if stage.resumable else None
        results = journal.finished() if journal else {}
        name = f"{stage.name.lower().replace(' ', '_')}-{uuid.uuid4().hex}"
        waiting = [number for number in range(len(stage.tasks)) if number not in results]
        graph: Graph = {}
        asked: dict[str, Any] = {}
        for number in waiting:
            call = call_for(stage.tasks[number]) if call_for else stage.tasks[number]
            add_task(graph, (name, number), call, journal.recorder(number) if journal else None)
            asked |= call.blocks.annotations if call.blocks else {}
        with progress.stage(stage.name, len(stage.tasks), len(results)) as advance:
            keys: list[Hashable] = [(name, number) for number in waiting]
            values = self._execute(graph, keys, advance, stage, asked) if keys else []
        results.update(zip(waiting, values, strict=True))
        return [results[number] for number in range(len(stage.tasks))]

    def compute(self, name: str, collection: Any) -> Any:
        """Compute a dask or xarray object of our own making, whose every result is small."""
        import dask

        from splatflow.engine.dask_internals import tasks_of

        def get(work: Any, keys: Any, **_: Any) -> Any:
            graph = tasks_of(work if isinstance(work, dict) else work.__dask_graph__())
            wanted = list(dict.fromkeys(dask.core.flatten(keys)))
            values = self._execute(graph, wanted, lambda: None, Stage(name, wanted), {})
            return dask.local.nested_get(keys, dict(zip(wanted, values, strict=True)))

        return dask.compute(collection, scheduler=get)[0]

    def _open(self) -> None:
        if share := _share.get():
            self.budget = share
        elif self.resources.scheduler or _client_is_active():
            from splatflow.engine.cluster import Cluster

            self.cluster = Cluster(self.resources)
            self._exits.callback(self.cluster.close)
            self.budget = self.cluster.budget()
            self.cluster.check_shared(self.inputs)
        else:
            self.budget = Budget.local(self.resources)
        self._actual_budget = self.budget

    def _execute(
        self,
        graph: Graph,
        keys: list[Hashable],
        advance: Callable[[], object],
        stage: Stage,
        annotations: Mapping[str, Any],
    ) -> list[Any]:
        task_bytes = max(stage.task_bytes, self.budget.task_bytes)
        if self.cluster:
            sizes = stage.task_bytes, task_bytes
            return self.cluster.execute(graph, keys, advance, annotations, *sizes)
        budget = self._actual_budget
        if stage.task_bytes > budget.task_bytes:
            release_freed_memory()
        threads = budget.at_once(task_bytes), budget.at_once(stage.task_bytes, stage.held_bytes)
        forks = stage.gil_bound and can_fork(budget, min(threads))
        return (run_in_forks if forks else run_in_threads)(graph, keys, advance, min(threads))


def _client_is_active() -> bool:
    distributed = sys.modules.get("distributed")
    try:
        return distributed is not None and distributed.Client.current().status == "running"
    except ValueError:
        return False
