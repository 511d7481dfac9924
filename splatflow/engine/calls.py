"""The tasks of a stage, and the dask graph that runs them.

A task may stream blocks of a dask array. Whatever only one block needs is computed inside the
task, a block at a time. That keeps memory at what the planner counted, keeps block data off the
network, and keeps the scheduler's task count near the number of calls. Work that several blocks
share stays in the outer graph, where dask does it once.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

import dask.core
import dask.threaded
from dask._task_spec import convert_legacy_graph
from dask.task_spec import List, Task, TaskRef

Graph = dict[Hashable, Any]

REQUESTS_AT_ONCE = 8


@dataclass(frozen=True)
class BlockRecipe:
    key: Hashable
    private: Graph
    shared_keys: tuple[Hashable, ...]


class Blocks:
    """The blocks of a dask array in C order. Index or slice it for the `blocks` of a `Call`."""

    def __init__(self, array: Any) -> None:
        self._array = array  # Keeps alive any futures and scratch that the graph refers to.
        keys = list(dask.core.flatten(array.__dask_keys__()))
        optimized = array.__dask_optimize__(array.__dask_graph__(), keys)
        self.graph: Graph = convert_legacy_graph(dict(optimized))
        self._keys = keys
        self._shared = self._find_shared()

    def __len__(self) -> int:
        return len(self._keys)

    def __getitem__(self, which: int | slice | Iterable[int]) -> "BlockStream":
        if isinstance(which, slice):
            which = range(len(self))[which]
        indices = which if isinstance(which, Iterable) else [which]
        return BlockStream(self, [self._recipe(self._keys[index]) for index in indices])

    def _find_shared(self) -> set[Hashable]:
        """Return the nodes that more than one block leads to."""
        first_user: dict[Hashable, Hashable] = {}
        shared: set[Hashable] = set()
        for block in self._keys:
            pending = [block]
            while pending:
                key = pending.pop()
                if key in shared or key not in self.graph or first_user.get(key) == block:
                    continue
                if first_user.setdefault(key, block) != block:
                    shared.add(key)
                pending.extend(self.graph[key].dependencies)
        return shared

    def _recipe(self, block: Hashable) -> BlockRecipe:
        private: Graph = {}
        outside: dict[Hashable, None] = {}
        pending = [block]
        while pending:
            key = pending.pop()
            if key in self._shared or key not in self.graph:
                outside[key] = None
            elif key not in private:
                private[key] = self.graph[key]
                pending.extend(private[key].dependencies)
        return BlockRecipe(block, private, tuple(outside))


@dataclass(frozen=True)
class BlockStream:
    owner: Blocks
    recipes: list[BlockRecipe]


class Call:
    """`function(*args)`, to be run as one task. It must be safe to repeat.

    With `blocks`, the function's first argument is an iterator that computes each block on demand.
    """

    def __init__(
        self, function: Callable[..., Any], *args: Any, blocks: BlockStream | None = None
    ) -> None:
        self.function, self.args, self.blocks = function, args, blocks


def build_graph(
    keys: Sequence[Hashable],
    calls: Sequence[Call],
    afterwards: Sequence[Callable[[Any], None] | None],
) -> Graph:
    """Return a graph with each call under its key. `afterwards` gets the result, in the task."""
    graph: Graph = {}
    for key, call, after in zip(keys, calls, afterwards, strict=True):
        recipes = call.blocks.recipes if call.blocks else None
        shared = list(dict.fromkeys(key for recipe in recipes or () for key in recipe.shared_keys))
        # Bound ahead, so that dask does not search the arguments for keys and collections.
        run = partial(_run, call.function, call.args, recipes, shared, after)
        graph[key] = Task(key, run, List(*map(TaskRef, shared)))
        if call.blocks:
            _copy_ancestry(shared, call.blocks.owner.graph, graph)
    return graph


def map_in_threads(function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
    """Overlap small requests to storage, which hold no memory and spend their time waiting."""
    if len(items) < 2:
        return [function(item) for item in items]
    graph = {key: Task(key, partial(function, item)) for key, item in enumerate(items)}
    with ThreadPoolExecutor(REQUESTS_AT_ONCE, "splatflow-requests") as threads:
        return list(dask.threaded.get(graph, list(graph), pool=threads, callbacks=[]))


def _copy_ancestry(keys: Iterable[Hashable], source: Graph, target: Graph) -> None:
    pending = list(keys)
    while pending:
        key = pending.pop()
        if key not in target and key in source:
            target[key] = source[key]
            pending.extend(source[key].dependencies)


def _run(
    function: Callable[..., Any],
    args: tuple[Any, ...],
    recipes: list[BlockRecipe] | None,
    shared_keys: list[Hashable],
    afterwards: Callable[[Any], None] | None,
    shared_values: list[Any],
) -> Any:
    if recipes is not None:
        args = (_stream(recipes, dict(zip(shared_keys, shared_values, strict=True))), *args)
    result = function(*args)
    if afterwards is not None:
        afterwards(result)
    return result


def _stream(recipes: list[BlockRecipe], shared: dict[Hashable, Any]) -> Iterator[Any]:
    for recipe in recipes:
        if recipe.private:
            yield dask.core.get(recipe.private, [recipe.key], cache=dict(shared))[0]
        else:
            yield shared[recipe.key]
