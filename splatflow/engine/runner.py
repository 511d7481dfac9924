"""Run stages of tasks within a budget, on dask's threads or on a cluster."""

import sys
import uuid
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self

import dask.threaded
from dask._task_spec import convert_legacy_graph

from splatflow.core import progress
from splatflow.core.errors import ClusterLostError, SplatflowError
from splatflow.engine.budget import Budget
from splatflow.engine.calls import Call, Graph, build_graph
from splatflow.engine.resources import Resources
from splatflow.engine.workspace.claim import spare
from splatflow.engine.workspace.journal import Journal
from splatflow.storage.location import Location, explain

if TYPE_CHECKING:
    from splatflow.engine.cluster import Cluster


class Runner:
    """Use as a context manager. For work with an output, use `Job`."""

    budget: Budget
    """What to plan for."""

    def __init__(self, resources: Resources | None, *, inputs: Sequence[Location] = ()) -> None:
        if resources is not None and not isinstance(resources, Resources):
            raise SplatflowError(f"resources must be a splatflow.Resources, not {resources!r:.80}.")
        self.resources = resources or Resources()
        self.inputs = inputs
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

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        spare(self.inputs, isinstance(error, ClusterLostError))
        self._exits.__exit__(kind, error, traceback)
        if isinstance(error, OSError):
            action = f"use {error.filename}" if error.filename else "go on"
            raise explain(error, action) from error

    def _open(self) -> None:
        if self.resources.scheduler or _client_is_active():
            from splatflow.engine.cluster import Cluster

            self.cluster = Cluster(self.resources)
            self._exits.callback(self.cluster.close)
            self.budget = self.cluster.budget()
            self.cluster.check_shared(self.inputs)
        else:
            self.budget = Budget.local(self.resources)
        self._actual_budget = self.budget

    def run(
        self,
        stage: str,
        calls: Sequence[Call],
        *,
        task_bytes: int = 0,
        resumable: bool = True,
        version: str = "",
    ) -> list[Any]:
        """Run the calls in parallel and return their results, which should be small.

        `task_bytes` is the most that one holds, where that may pass `budget.task_bytes`: fewer then
        run at once. In a `Job` or `Stash`, a resumable stage skips the calls that an earlier run
        finished; their results may hold builtins, numpy arrays, and our own dataclasses and named
        tuples. Results kept under another `version` are not reused.
        """
        self._actual_budget.require(task_bytes, stage.lower())
        # Stages are numbered whether resumable or not, since that can change between two runs.
        ledger = self._journal.stage(stage + version, len(calls)) if self._journal else None
        ledger = ledger if resumable else None
        results = ledger.finished() if ledger else {}
        token = uuid.uuid4().hex
        name = stage.lower().replace(" ", "_")
        waiting = {(f"{name}-{token}", i): i for i in range(len(calls)) if i not in results}
        graph = build_graph(
            list(waiting),
            [calls[index] for index in waiting.values()],
            [ledger.recorder(index) if ledger else None for index in waiting.values()],
        )
        with progress.stage(stage, len(calls), len(results)) as advance:
            values = self._execute(graph, list(waiting), advance, task_bytes) if waiting else []
        results.update(zip(waiting.values(), values, strict=True))
        return [results[index] for index in range(len(calls))]

    def compute(self, stage: str, collection: Any, *, task_bytes: int = 0) -> Any:
        """Compute a dask or xarray object, or a tuple of them, whose result is small."""
        self._actual_budget.require(task_bytes, stage.lower())

        def get(expression: Any, keys: Any, **_: Any) -> Any:
            graph = expression if isinstance(expression, dict) else expression.__dask_graph__()
            graph = convert_legacy_graph(dict(graph))
            wanted = list(dict.fromkeys(dask.core.flatten(keys)))
            with progress.stage(stage, len(graph)) as advance:
                values = self._execute(graph, wanted, advance, task_bytes, count_all=True)
            return dask.local.nested_get(keys, dict(zip(wanted, values, strict=True)))

        return dask.compute(collection, scheduler=get)[0]

    def _execute(
        self,
        graph: Graph,
        keys: list[Hashable],
        advance: Callable[[], object],
        task_bytes: int,
        count_all: bool = False,
    ) -> list[Any]:
        if self.cluster:
            sizes = task_bytes, max(task_bytes, self.budget.task_bytes)
            return self.cluster.execute(graph, keys, advance, count_all, *sizes)
        counted = graph if count_all else set(keys)

        def after_task(key: Hashable, *_: Any) -> None:
            if key in counted:
                advance()

        actual = self._actual_budget
        fitting = actual.most_bytes // max(task_bytes, self.budget.task_bytes, 1)
        # Leaving the block waits for running tasks, so that none writes after a clean-up.
        with ThreadPoolExecutor(max(1, min(actual.slots, fitting)), "splatflow") as threads:
            callbacks = [(None, None, None, after_task, None)]
            return list(dask.threaded.get(graph, keys, pool=threads, callbacks=callbacks))


def _client_is_active() -> bool:
    distributed = sys.modules.get("distributed")
    try:
        return distributed is not None and distributed.Client.current().status == "running"
    except ValueError:
        return False
