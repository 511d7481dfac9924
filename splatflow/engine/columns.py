"""Lazy arrays without dask: n blocks, and a function that makes block i.

A column is read from a source, mapped from other columns, or joined from their blocks. Sources and
built-in edits make these, and `dask_arrays` turns them into dask arrays and back.
"""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from typing import Any

import numpy as np

from splatflow.core.tokens import token
from splatflow.engine.calls import Apply, Graph, Steps
from splatflow.storage.location import Location

Part = tuple[int, Callable[[], Any]]
"""A block's rows, and a small picklable function that makes it."""


@dataclass(frozen=True, eq=False)
class Column:
    name: str
    """Changes whenever the values do."""
    rows: tuple[int, ...]
    """The length of each block."""
    _: KW_ONLY
    dtype: np.dtype[Any] = field(default=np.dtype(object))
    """`object` where a block is not an array, but a dictionary of them."""
    shape: tuple[int, ...] = ()
    """Of one row."""
    operands: tuple["Column", ...] = ()
    dims: tuple[Hashable, ...] = ()
    attrs: Mapping[Any, Any] = field(default_factory=dict)
    variable: str = ""
    """What its source calls it, if it is unedited."""
    limits: Callable[[], Any] | None = None
    """Gives a box around each block's values, without making the blocks."""

    @property
    def row_bytes(self) -> int:
        return int(np.prod(self.shape)) * self.dtype.itemsize

    def source_of(self, variable: str) -> "Source | None":
        """Return the source whose `variable` this is, row for row."""
        found = self.operands[0] if self.operands else self
        return found if self.variable == variable and isinstance(found, Source) else None

    def leaves(self) -> Iterable["Source"]:
        """Return the sources that it reads, other than through its operands."""
        return ()

    def step(self, index: int) -> tuple[Callable[..., Any], Sequence[tuple["Column", int]]]:
        """Return the function that makes a block, and the blocks that it takes."""
        raise TypeError(f"{self.name} is made by dask")


@dataclass(frozen=True, eq=False)
class Source(Column):
    reader: Callable[[int], Callable[[], Any]]
    """Gives the small picklable function that makes a block."""
    _: KW_ONLY
    inputs: Sequence[Location] = ()
    requests: float = 0
    """To remote storage, per block."""
    read_bytes: int = 0
    """What reading holds for each row, where a block has more variables than a job may want."""
    details: object = None
    """What a writer can use of an unedited source."""
    keeps: object = None
    """Scratch that must live as long as the source."""
    exported: dict[str, str] = field(default_factory=dict)
    """Its variables, by the names of the dask arrays that were made of them."""

    @classmethod
    def of(cls, name: str, parts: Sequence[Part], **more: Any) -> "Source":
        reader = [read for _, read in parts].__getitem__
        return cls(name, tuple(rows for rows, _ in parts), reader, **more)

    def leaves(self) -> Iterable["Source"]:
        return [self]

    def step(self, index: int) -> tuple[Callable[..., Any], Sequence[tuple[Column, int]]]:
        return self.reader(index), ()


@dataclass(frozen=True, eq=False)
class Mapped(Column):
    function: Callable[..., Any]

    def step(self, index: int) -> tuple[Callable[..., Any], Sequence[tuple[Column, int]]]:
        return self.function, [(operand, index) for operand in self.operands]


@dataclass(frozen=True, eq=False)
class Joined(Column):
    groups: Sequence[Sequence[tuple[int, int]]]
    """For each block, the operands and their blocks that it is made of."""

    def step(self, index: int) -> tuple[Callable[..., Any], Sequence[tuple[Column, int]]]:
        pieces = [(self.operands[which], block) for which, block in self.groups[index]]
        return partial(_concatenated, self.dtype), pieces


def mapped(
    function: Callable[..., Any], operands: Sequence[Column], dtype: Any, **more: Any
) -> Column:
    """Return `function(*blocks)` for each block. It must pickle, which is how it is named."""
    title = more.get("variable") or getattr(getattr(function, "func", function), "__name__", "edit")
    name = f"{title.strip('_')}-{token(function, [operand.name for operand in operands])}"
    kind = np.dtype(dtype)
    return Mapped(name, operands[0].rows, function, dtype=kind, operands=tuple(operands), **more)


def joined(operands: Sequence[Column], groups: Sequence[Sequence[tuple[int, int]]]) -> Column:
    rows = tuple(sum(operands[which].rows[block] for which, block in group) for group in groups)
    name = f"joined-{token([operand.name for operand in operands], groups)}"
    dtype, shape = np.result_type(*{each.dtype for each in operands}), operands[0].shape
    return Joined(name, rows, groups, dtype=dtype, shape=shape, operands=tuple(operands))


def filled(rows: tuple[int, ...], value: Any, dtype: Any, shape: tuple[int, ...] = ()) -> Column:
    name, kind = f"filled-{token(rows, value, str(dtype), shape)}", np.dtype(dtype)
    parts = [(count, partial(np.full, (count, *shape), value, kind)) for count in rows]
    return Source.of(name, parts, dtype=kind, shape=shape)


def per_block(rows: tuple[int, ...], values: Sequence[int]) -> Column:
    """Return a number for each block, such as its length or its first row."""
    readers = [partial(int, value) for value in values]
    return Source(f"numbers-{token(rows, values)}", rows, readers.__getitem__)


def ancestry(columns: Iterable[Column]) -> list[Column]:
    found: dict[str, Column] = {}
    pending = list(columns)[::-1]
    while pending:
        if (column := pending.pop()).name not in found:
            found[column.name] = column
            pending += column.operands[::-1]
    return list(found.values())


def sources_of(columns: Iterable[Column]) -> list[Source]:
    return list({s.name: s for column in ancestry(columns) for s in column.leaves()}.values())


def recipe(column: Column, index: int) -> Steps:
    steps: Graph = {}

    def add(column: Column, index: int) -> Hashable:
        if (key := (column.name, index)) not in steps:
            function, needs = column.step(index)
            steps[key] = Apply(function, tuple(add(*need) for need in needs))
        return key

    add(column, index)
    return list(steps.items())


def _concatenated(dtype: np.dtype[Any], *blocks: Any) -> Any:
    return np.concatenate(blocks, dtype=dtype) if blocks[1:] else np.asarray(blocks[0], dtype)
