"""The one adapter between columns and dask arrays. Only Python callers and terrain import it."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import accumulate
from typing import Any

import dask.array as da
import numpy as np

from splatflow.engine import dask_internals
from splatflow.engine.columns import Column, Joined, Mapped, Source

_READERS = "readers-"


@dataclass(frozen=True, eq=False)
class DaskColumn(Column):
    """A dask array that is cut along its first dimension only, or whose blocks are just counted."""

    array: Any

    @classmethod
    def of(cls, array: Any, **more: Any) -> "DaskColumn":
        rows, shape = array.chunks[0], array.shape[1:]
        return cls(array.name, rows, array, dtype=array.dtype, shape=shape, **more)

    @cached_property
    def _sources(self) -> list[Source]:
        starts = dask_internals.first_blocks(self.array, _READERS)
        first = (at.flat[0] for at in starts if isinstance(at, np.ndarray) and at.size)
        return [reader.source for reader in first if isinstance(reader, _FirstReader)]

    def leaves(self) -> Iterable[Source]:
        return self._sources

    def source_of(self, variable: str) -> Source | None:
        # Told from the graph, since attributes outlive edits and a name outlives `persist`.
        return next((s for s in self._sources if s.exported.get(self.name) == variable), None)


@dataclass(frozen=True, eq=False, repr=False)
class _FirstReader:
    """Keeps its source in the graph. Every other block's task carries only its own reader."""

    source: Source

    def __call__(self) -> Any:
        return self.source.reader(0)()


def lazy_array(source: Source, chunks: Sequence[Sequence[int]] | None = None) -> Any:
    """Return a source as a dask array. With `chunks`, its blocks fill that grid in C order."""
    chunks = chunks or (source.rows, *((side,) for side in source.shape))
    readers = np.empty(len(source.rows), object)
    readers[:] = [_FirstReader(source), *map(source.reader, range(1, len(readers)))]
    boxed = da.from_array(readers.reshape([*map(len, chunks)]), 1, name=_READERS + source.name)
    axes = tuple(range(len(chunks)))
    return da.blockwise(
        *(_read, axes, boxed, axes),
        adjust_chunks={axis: tuple(sides) for axis, sides in enumerate(chunks)},
        name=source.name,
        meta=np.empty((0,) * len(axes), source.dtype),
        align_arrays=False,
    )


def to_dask(columns: Iterable[Column]) -> list[Any]:
    made: dict[str, Any] = {}

    def convert(column: Column) -> Any:
        if column.name not in made:
            made[column.name] = _converted(column, [convert(each) for each in column.operands])
        if column.variable and (source := column.source_of(column.variable)):
            source.exported[made[column.name].name] = column.variable
        return made[column.name]

    return [convert(column) for column in columns]


def _converted(column: Column, operands: list[Any]) -> Any:
    if isinstance(column, DaskColumn):
        return column.array
    if isinstance(column, Source):
        return lazy_array(column)
    if isinstance(column, Joined):
        return _joined(column, operands)
    assert isinstance(column, Mapped)
    sides = dict(enumerate(column.shape, 1))
    # Each operand's further dimensions have labels of their own, so none is matched with another.
    labels = iter(range(len(sides) + 1, 1000))
    indexed = [(array, (0, *(next(labels) for _ in array.shape[1:]))) for array in operands]
    return da.blockwise(
        partial(_apply, column.function),
        (0, *sides),
        *(item for pair in indexed for item in pair),
        new_axes=sides,
        adjust_chunks=None if column.rows == column.operands[0].rows else {0: column.rows},
        # Not `name`, which under query planning hides a change in the operands.
        token=column.name.partition("-")[0],
        meta=np.empty((0,) * (1 + len(sides)), column.dtype),
        align_arrays=False,
    )


def _joined(column: Joined, operands: list[Any]) -> Any:
    starts = [[0, *accumulate(operand.rows)] for operand in column.operands]
    runs: list[list[int]] = []
    for which, block in (piece for group in column.groups for piece in group):
        if runs and (runs[-1][0], runs[-1][2]) == (which, starts[which][block]):
            runs[-1][2] = starts[which][block + 1]
        else:
            runs.append([which, *starts[which][block : block + 2]])
    whole = da.concatenate([operands[which][start:stop] for which, start, stop in runs])
    return recut(whole, column.rows)


def recut(array: Any, rows: tuple[int, ...]) -> Any:
    """Return the array in blocks of these rows, each whole along the other dimensions."""
    chunks = (rows, *((side,) for side in array.shape[1:]))
    # Left to choose, dask would hand this to the cluster's shuffle.
    return array if array.chunks == chunks else array.rechunk(chunks, method="tasks")


def _read(readers: Any) -> Any:
    return readers.flat[0]()


def _apply(function: Callable[..., Any], *blocks: Any) -> Any:
    return function(*map(_unwrapped, blocks))


def _unwrapped(block: Any) -> Any:
    while isinstance(block, list):  # dask wraps a block once for each dimension that we drop.
        block = block[0]
    return block
