"""Every use of dask and distributed that their documentation does not promise.

`tests/engine/test_dask_internals.py` fails if a release changes one of them.
"""

import math
import re
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import dask.core
from dask._task_spec import convert_legacy_graph

from splatflow.engine.calls import Graph

# The stages of a tree reduction, whose inputs are as small as their results.
_REDUCING = re.compile(r"-(partial|aggregate)-")
_WINDOWS = re.compile(r"sliding[_-]window[_-]view-")
_COPIES_NOTHING = re.compile(r"(sum|prod|min|max|any|all|mean_chunk|transpose|getitem)-")
_SHUFFLING = re.compile(r"(shuffle-barrier|rechunk-p2p)-")


def tasks_of(graph: Mapping[Hashable, Any]) -> Graph:
    """Return a graph whose every value is a task object, and none a tuple."""
    tasks: Graph = convert_legacy_graph(dict(graph))
    return tasks


def graph_of(array: Any) -> tuple[Graph, list[Hashable]]:
    """Return the tasks that an array needs, unfused, and the keys of its blocks in C order."""
    graph, keys = array.__dask_graph__(), list(dask.core.flatten(array.__dask_keys__()))
    if hasattr(graph, "layers"):
        # To cull a layer of tuples, dask lists every key of every layer. For a window of a world
        # a million samples wide, that takes seconds and most of a gigabyte.
        known = _Keys(graph)
        layers = {
            name: convert_legacy_graph(layer, known) if layer.has_legacy_tasks else layer
            for name, layer in graph.layers.items()
        }
        graph = type(graph)(layers, graph.dependencies).cull(set(keys))
    return tasks_of(graph), keys


def block_sizes(array: Any) -> dict[str, int]:
    """Return the bytes of the largest block of each array that this one is made from."""
    if hasattr(array, "expr"):
        steps = array.expr.lower_completely().walk()
        described = {step._name: (tuple(map(max, step.chunks)), step.dtype) for step in steps}
    else:
        notes = {name: layer.collection_annotations for name, layer in array.dask.layers.items()}
        described = {
            name: (note["chunksize"], note["dtype"])
            for name, note in notes.items()
            if note and "chunksize" in note
        }
    sizes = {name: math.prod(shape) * dtype.itemsize for name, (shape, dtype) in described.items()}
    return {name: int(size) for name, size in sizes.items() if not math.isnan(size)}


def annotations_of(array: Any) -> Iterator[tuple[Hashable, Mapping[str, Any]]]:
    """Yield the name of each step that was made under `dask.annotate`, and what that asked."""
    for name, layer in () if hasattr(array, "expr") else array.dask.layers.items():
        if layer.annotations:
            yield name, layer.annotations


def first_blocks(array: Any, prefix: str) -> Iterator[Any]:
    """Yield the start of what `from_array` was given, under names that begin with `prefix`."""
    if hasattr(array, "expr"):  # Query planning ignores names.
        yield from (getattr(step, "array", None) for step in array.expr.walk())
    else:
        for name, layer in array.dask.layers.items():
            if str(name).startswith(prefix) and layer.is_materialized():
                yield next(iter(layer.values()), None)


def name_of(key: Hashable) -> str:
    return str(key[0] if isinstance(key, tuple) and key else key)


def is_reducing(key: Hashable) -> bool:
    return bool(_REDUCING.search(name_of(key)))


def is_windows(key: Hashable) -> bool:
    """Whether a block is a view of overlapping windows, which holds far less than its size."""
    return bool(_WINDOWS.match(name_of(key)))


def copies_nothing(key: Hashable) -> bool:
    return bool(_COPIES_NOTHING.match(name_of(key)))


def is_shuffling(key: Hashable) -> bool:
    """Whether a task belongs to a peer-to-peer rechunk, which only the scheduler can run."""
    return bool(_SHUFFLING.match(name_of(key)))


def is_slicing(task: Any) -> bool:
    function = getattr(task, "func", None)
    return len(task.dependencies) == 1 and getattr(function, "__name__", "") == "getitem"


def worker_limits(dask_worker: Any) -> tuple[int | None, int]:
    """Return a worker's memory limit and threads."""
    return dask_worker.memory_manager.memory_limit, dask_worker.state.nthreads


def busy_keys(dask_worker: Any) -> set[Hashable]:
    return {task.key for task in (*dask_worker.state.executing, *dask_worker.state.ready)}


class _Keys:
    """A graph's keys, where those of a blockwise layer are known by their first part."""

    def __init__(self, graph: Any) -> None:
        self._names = set(graph.layers)
        listed = (layer for layer in graph.layers.values() if not hasattr(layer, "output_indices"))
        self._listed = {key for layer in listed for key in layer.get_output_keys()}

    def __contains__(self, key: object) -> bool:
        return key in self._listed or (
            isinstance(key, tuple) and bool(key) and key[0] in self._names
        )
