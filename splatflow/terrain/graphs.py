"""A field's heights as a dask array whose blocks are cheap to plan and to compute."""

from collections.abc import Callable
from functools import partial
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr
from dask._task_spec import convert_legacy_graph
from dask.base import tokenize
from dask.highlevelgraph import HighLevelGraph
from numpy.typing import NDArray

from splatflow.engine.dask_arrays import lazy_array

EAGER_BLOCK_SIDE = 1024
ENDLESS_LAYERS = ("heightfield-", "noise-")


def lazy_heights(field: xr.DataArray) -> Any:
    if field.chunks is not None:
        return _quick_to_cull(field.data)
    # Not `field.chunk`, which begins by copying the whole array.
    chunks = da.core.normalize_chunks(EAGER_BLOCK_SIDE, field.shape)
    name = f"heights-{tokenize(field.variable)}"
    return lazy_array(name, partial(_block_reader, field.variable), chunks, field.dtype)


def _block_reader(variable: xr.Variable, index: tuple[int, ...]) -> Callable[[], NDArray[Any]]:
    side = EAGER_BLOCK_SIDE
    return partial(np.asarray, variable[tuple(slice(at * side, (at + 1) * side) for at in index)])


def _quick_to_cull(array: Any) -> Any:
    """Rewrite the tasks that dask still spells as tuples, as in reductions and padding.

    To find what one of those depends on, dask lists every key of every layer. For an edited window
    of a world a million samples wide, that takes seconds and most of a gigabyte.
    """
    graph = array.__dask_graph__()
    if not any(str(name).startswith(ENDLESS_LAYERS) for name in graph.layers):
        return array
    keys = _Keys(graph)
    layers = {
        name: convert_legacy_graph(layer, keys) if layer.has_legacy_tasks else layer
        for name, layer in graph.layers.items()
    }
    return da.Array(
        HighLevelGraph(layers, graph.dependencies), array.name, array.chunks, meta=array
    )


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
