"""Dask arrays whose blocks come from storage, and that remember which files they read."""

from collections.abc import Callable, Sequence
from typing import Any

import dask.array as da
import numpy as np
from dask.blockwise import BlockwiseDep, blockwise
from dask.highlevelgraph import HighLevelGraph

from splatflow.storage.location import Location

Index = tuple[int, ...]


class _Readers(BlockwiseDep):  # type: ignore[misc]
    produces_tasks = False

    def __init__(
        self,
        name: str,
        reader: Callable[[Index], Callable[[], Any]],
        numblocks: Index,
        inputs: Sequence[Location],
        source: object,
    ) -> None:
        self.name, self.reader, self.numblocks = name, reader, numblocks
        self.inputs, self.source = inputs, source

    def __getitem__(self, index: Index) -> Callable[[], Any]:
        return self.reader(index)

    def __dask_tokenize__(self) -> str:
        return self.name


def lazy_array(
    name: str,
    reader: Callable[[Index], Callable[[], Any]],
    chunks: Sequence[Sequence[int]],
    dtype: Any,
    *,
    inputs: Sequence[Location] = (),
    source: object = None,
) -> Any:
    """Return an array whose block at an index is `reader(index)()`.

    `name` must change whenever the values do. Both callables must pickle, and the inner one should
    be small, since it travels with its task. `source` stays alive as long as any array made from
    this one, and `sources_of` finds it there.
    """
    axes = tuple(range(len(chunks)))
    readers = _Readers(name, reader, tuple(map(len, chunks)), inputs, source)
    layer = blockwise(_read, name, axes, readers, axes, numblocks={})
    graph = HighLevelGraph.from_collections(name, layer, dependencies=())
    return da.Array(graph, name, tuple(map(tuple, chunks)), meta=np.empty((0,) * len(axes), dtype))


def inputs_of(collection: Any) -> list[Location]:
    """Return the files and stores that a dask or xarray object reads through `lazy_array`."""
    found = [location for readers in _readers_of(collection) for location in readers.inputs]
    opened_by_xarray = getattr(collection, "encoding", {}).get("source")
    if isinstance(opened_by_xarray, str) and opened_by_xarray and not found:
        found.append(Location.of(opened_by_xarray))
    return list(dict.fromkeys(found))


def sources_of(collection: Any) -> list[object]:
    return [readers.source for readers in _readers_of(collection) if readers.source is not None]


def _readers_of(collection: Any) -> list[_Readers]:
    graph = collection.__dask_graph__() if hasattr(collection, "__dask_graph__") else None
    return [
        dependency
        for layer in getattr(graph, "layers", {}).values()
        for dependency in getattr(layer, "io_deps", {}).values()
        if isinstance(dependency, _Readers)
    ]


def _read(read: Callable[[], Any]) -> Any:
    return read()
