"""Go between a cloud's separate dask arrays and blocks that hold the same rows of them all."""

import math
import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from operator import getitem
from typing import Any, TypeVar

import dask.array as da
import numpy as np
import xarray as xr
from dask.layers import ArrayChunkShapeDep

from splatflow.core.errors import SplatflowError
from splatflow.engine.dask_arrays import Index, lazy_array, sources_of
from splatflow.formats.ply.comments import Origin
from splatflow.formats.splat_values import Block
from splatflow.splats.schema import DIMS, SIZES, with_origin
from splatflow.splats.sort.sizing import rows_per_block
from splatflow.storage.location import Location

Kind = TypeVar("Kind")
Loader = Callable[[xr.Variable], Any]

_OTHER_AXES = "abcdefgh"


@dataclass
class Provenance:
    """Where a cloud's arrays came from. It rides in their graph, since attributes outlive edits."""

    source: object
    names: dict[str, str] = field(default_factory=dict)
    parts: Sequence[tuple[int, Callable[[], Block]]] = ()


def source_if_unedited(
    cloud: xr.Dataset, kind: type[Kind], variables: Sequence[str]
) -> Kind | None:
    """Return the source of this `kind` that `variables` still come straight from, row for row."""
    for found in sources_of(
        cloud.variables[variables[0]].data if cloud[variables[0]].chunks else None
    ):
        if isinstance(found, Provenance) and isinstance(found.source, kind):
            arrays = {name: cloud.variables[name] for name in variables}
            if all(
                array.chunks and array.data.name == found.names.get(name)
                for name, array in arrays.items()
            ):
                return found.source
    return None


def cloud_from_parts(
    token: str,
    parts: Sequence[tuple[int, Callable[[], Block]]],
    coeffs: int,
    *,
    inputs: Sequence[Location],
    source: object = None,
    origin: Origin | None = None,
    attrs: Mapping[str, Any] | None = None,
) -> xr.Dataset:
    """Return a lazy cloud. A part is its row count and a small picklable function that reads it.

    `token` must change whenever the values do. `source` lives as long as the cloud.
    """
    provenance = Provenance(source, parts=parts)
    rows = [[count for count, _ in parts]]
    reader = partial(_nth, [read for _, read in parts])
    blocks = lazy_array(f"read-{token}", reader, rows, object, inputs=inputs, source=provenance)
    variables = {}
    for name, dims in DIMS.items():
        if name != "sh_rest" or coeffs:
            sides = dict(
                zip(
                    _OTHER_AXES, ({**SIZES, "coeff": coeffs}[dim] for dim in dims[1:]), strict=False
                )
            )
            array = da.blockwise(
                *(getitem, "i" + "".join(sides), blocks, "i", name, None),
                new_axes=sides,
                name=f"{name}-{token}",
                meta=np.empty((0,) * len(dims), np.float32),
                align_arrays=False,
            )
            variables[name] = xr.Variable(dims, array)
            provenance.names[name] = array.name
    return with_origin(xr.Dataset(variables, attrs=attrs), origin)


def aligned(
    variables: Mapping[str, xr.Variable], load: Loader = xr.Variable.to_numpy
) -> dict[str, Any]:
    """Return dask arrays that are cut along `splat` only, and all at the same rows.

    `load` gives the values of a slice of any variable that is not in dask already.
    """
    count = next(iter(variables.values())).shape[0]
    step = rows_per_block(row_bytes(variables))
    cuts = {variable.chunks[0] for variable in variables.values() if variable.chunks}
    rows = cuts.pop() if len(cuts) == 1 else None
    if rows is None or max(rows) > 4 * step:
        rows = tuple(min(step, count - start) for start in range(0, max(count, 1), step))
    return {name: _chunked(variable, rows, load) for name, variable in variables.items()}


def zipped(arrays: Mapping[str, Any], names: Sequence[str]) -> Any:
    """Return a dask array whose blocks are dictionaries of the named aligned arrays' blocks."""
    letters = iter(range(1, 1000))
    operands = [
        item
        for name in names
        for item in (arrays[name], (0, *(next(letters) for _ in arrays[name].shape[1:])))
    ]
    join = partial(_zip_block, {name: arrays[name].shape[1:] for name in names})
    lengths = ArrayChunkShapeDep(arrays[names[0]].chunks[:1])
    meta = np.empty(0, object)
    return da.blockwise(
        join, (0,), lengths, (0,), *operands, meta=meta, token="block", align_arrays=False
    )


def row_bytes(variables: Mapping[str, Any]) -> int:
    return sum(math.prod(array.shape[1:]) * array.dtype.itemsize for array in variables.values())


def _chunked(variable: xr.Variable, rows: tuple[int, ...], load: Loader) -> Any:
    chunks = (rows, *((side,) for side in variable.shape[1:]))
    if variable.chunks:
        return variable.data if variable.chunks == chunks else variable.data.rechunk(chunks)
    # Not `from_array`, which copies the array and hashes every byte.
    starts = np.cumsum([0, *rows]).tolist()
    reader = partial(_slice_reader, load, variable.to_base_variable(), starts)
    return lazy_array(f"array-{uuid.uuid4().hex}", reader, chunks, variable.dtype)


def _nth(readers: Sequence[Callable[[], Block]], index: Index) -> Callable[[], Block]:
    return readers[index[0]]


def _slice_reader(
    load: Loader, variable: xr.Variable, starts: list[int], index: Index
) -> Callable[[], Any]:
    return partial(load, variable[starts[index[0]] : starts[index[0] + 1]])


def _zip_block(shapes: Mapping[str, Index], length: Index, *parts: Any) -> Block:
    block = {}
    for (name, shape), part in zip(shapes.items(), parts, strict=True):
        while isinstance(part, list):  # dask wraps a block once for each dimension that we drop.
            part = part[0]
        with np.errstate(over="ignore"):
            block[name] = np.asarray(part, np.float32 if name in DIMS else None)
        # Kernels do not check bounds, and dask does not check what a user's step returns.
        if block[name].shape != (*length, *shape):
            raise SplatflowError(
                f"A block of {name} has the shape {block[name].shape}, where its array promises "
                f"{(*length, *shape)}. A step must keep its blocks' shapes: "
                "to drop rows, set `keep`."
            )
    return block
