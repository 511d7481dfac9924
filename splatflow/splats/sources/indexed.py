"""A cloud as lazily indexed arrays, which an xarray backend must return in place of dask."""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import xarray as xr
from xarray.backends import BackendArray
from xarray.core import indexing

from splatflow.engine.columns import Source
from splatflow.formats.splat_values import Array, Block
from splatflow.splats.cloud import Cloud
from splatflow.splats.datasets import to_dataset


def lazily_indexed(cloud: Cloud) -> xr.Dataset:
    """Return what `open_cloud` would, with its blocks as preferred chunks."""
    dataset, source = to_dataset(cloud), cloud.source(cloud.variables)
    reads = source and _Reads(source)
    for name, variable in list(dataset.variables.items()):
        if variable.chunks and variable.dims[0] == "splat":
            block = partial(_block, variable.data)
            if reads and name in cloud.variables:
                block = partial(reads.column, str(name))
            data = indexing.LazilyIndexedArray(_LazyVariable(variable, block))
            encoding = {"preferred_chunks": {"splat": variable.chunks[0]}}
            dataset[name] = xr.Variable(variable.dims, data, variable.attrs, encoding)
    return dataset


class _Reads:
    """xarray asks for each variable by itself, so a thread keeps the block that it read last."""

    def __init__(self, source: Source) -> None:
        self._source, self._last = source, threading.local()

    def __reduce__(self) -> tuple[type, tuple[Source]]:
        return _Reads, (self._source,)

    def column(self, name: str, index: int) -> Array:
        if getattr(self._last, "index", None) != index:
            self._last.index = self._last.block = None
            self._last.block, self._last.index = self._source.reader(index)(), index
        block: Block = self._last.block
        return block[name]


class _LazyVariable(BackendArray):
    def __init__(self, like: xr.Variable, block: Callable[[int], Array]) -> None:
        assert like.chunks is not None
        self.shape, self.dtype, self._block = like.shape, like.dtype, block
        self._starts = np.cumsum([0, *like.chunks[0]])

    def __deepcopy__(self, memo: Any) -> "_LazyVariable":
        return self  # A copy would not keep a staged input's scratch alive.

    def __getitem__(self, key: indexing.ExplicitIndexer) -> Any:
        support = indexing.IndexingSupport.OUTER_1VECTOR
        return indexing.explicit_indexing_adapter(key, self.shape, support, self._take)

    def _take(self, key: tuple[Any, ...]) -> Array:
        """xarray gives rows as an integer, a forward slice or an ascending array."""
        which = key[0]
        if isinstance(which, slice):
            which = range(self.shape[0])[which]
        elif np.ndim(which) == 0:
            return np.asarray(self._take((np.array([which]), *key[1:]))[0])
        taken = np.empty((len(which), *self.shape[1:]), self.dtype)
        done = 0
        while done < len(which):
            index = int(np.searchsorted(self._starts, which[done], "right")) - 1
            first, end = self._starts[index : index + 2].tolist()
            if isinstance(which, range):
                rows: Any = slice(which[done] - first, min(which.stop, end) - first, which.step)
            else:
                rows = which[done : np.searchsorted(which, end)] - first
            values = self._block(index)[rows]
            taken[done : done + len(values)] = values
            done += len(values)
        for axis in range(len(key) - 1, 0, -1):
            taken = taken[(*[slice(None)] * axis, key[axis])]
        return taken


def _block(array: Any, index: int) -> Array:
    return np.asarray(array.blocks[index].compute(scheduler="synchronous"))
