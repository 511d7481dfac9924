"""Splats as fixed-width records of 32-bit words, position first, as the sort holds them."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from splatflow.engine.columns import Column
from splatflow.formats.splat_values import Array, Block
from splatflow.formats.strided import counting, gather, scatter
from splatflow.splats.cloud import FLOATS, WINDOW_ROWS


class Layout(Protocol):
    @property
    def variables(self) -> Sequence[str]: ...

    @property
    def words(self) -> int: ...

    def pack(self, block: Block, rows: Array, records: Array, slots: Array) -> None:
        """Make `records[slots]` from the splats `rows` of a block."""


class RecordField(NamedTuple):
    offset: int
    shape: tuple[int, ...]
    dtype: str

    @property
    def size(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize

    @property
    def words(self) -> int:
        return -(-self.size // 4)


@dataclass(frozen=True)
class Lossless:
    """A record layout that holds each variable's exact bytes."""

    columns: dict[str, RecordField]
    words: int

    @classmethod
    def of(cls, variables: Mapping[str, Column], names: Sequence[str]) -> "Lossless":
        """Lay out the named variables in turn; "position" must come first."""
        columns, offset = {}, 0
        for name in names:
            dtype = "float32" if name in FLOATS else variables[name].dtype.name
            columns[name] = RecordField(offset, variables[name].shape, dtype)
            offset += columns[name].words
        return cls(columns, offset)

    @property
    def variables(self) -> list[str]:
        return list(self.columns)

    def pack(self, block: Block, rows: Array, records: Array, slots: Array) -> None:
        tables = []
        for name, column in self.columns.items():
            values = np.asarray(block[name], column.dtype)
            if values.itemsize != 4:
                padded = np.zeros((len(values), column.words), np.uint32)
                as_bytes = np.ascontiguousarray(values).view(np.uint8)
                padded.view(np.uint8)[:, : column.size] = as_bytes.reshape(len(values), column.size)
                values = padded
            tables.append((column.offset, values))
        scatter(tables, rows, records, slots)

    def unpack(self, records: Array, order: Array, names: Sequence[str]) -> Block:
        columns, block = [self.columns[name] for name in names], {}
        tables = gather(records, order, *((column.offset, column.words) for column in columns))
        for name, column, table in zip(names, columns, tables, strict=True):
            exact = np.ascontiguousarray(table.view(np.uint8)[:, : column.size])
            block[name] = exact.view(column.dtype).reshape(len(order), *column.shape)
        return block


class Order:
    """Indices of records, put in order only as far as a slice asks.

    So a writer that goes a window at a time finds in cache the records that the sort just read.
    """

    def __init__(self, indices: Array, steps: Iterator[int] | None = None) -> None:
        """Each of the `steps` works on `indices`, and yields how many of them are then final."""
        self._indices, self._steps, self._final = indices, steps, 0

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, rows: slice) -> Array:
        _, stop, _ = rows.indices(len(self))
        while self._steps and self._final < stop:
            self._final = next(self._steps)
        return self._indices[rows]

    def windows(self) -> Iterator[Array]:
        for start in range(0, len(self), WINDOW_ROWS):
            yield self[start : start + WINDOW_ROWS]

    def with_each_window(self, rearrange: Callable[[int, Array], None]) -> "Order":
        """Return the order after `rearrange(start, window)`, which works in place."""

        def steps() -> Iterator[int]:
            done = 0
            for window in self.windows():
                rearrange(done, window)
                done += len(window)
                yield done

        return Order(self._indices, steps())


@dataclass(frozen=True)
class Rows:
    """The output rows that one writer task gets: `records[order[:]]`."""

    start: int
    records: Array
    """May hold other rows too, and be shared with other tasks."""
    order: Order
    layout: Layout
    bulk: int = 0
    """In the tight order, the row of the output at which any outliers begin."""

    def __len__(self) -> int:
        return len(self.order)

    def block(self, start: int = 0, stop: int | None = None) -> Block:
        """Return some of these rows, counted from the range's start. For a `Lossless` layout."""
        layout, order = self.layout, self.order[start:stop]
        assert isinstance(layout, Lossless)
        return layout.unpack(self.records, order, layout.variables)

    def blocks(self, step: int) -> Iterator[Block]:
        """Yield `step` rows at a time. For a `Lossless` layout."""
        for start in range(0, len(self), step):
            yield self.block(start, start + step)

    def record_windows(self) -> Iterator[Array]:
        """Yield a copy of each window's records."""
        for window in self.order.windows():
            yield np.take(self.records, window, axis=0)


@dataclass(frozen=True)
class StreamedRows:
    """Unsorted rows for a task that passes over them once. They are never held all together."""

    start: int
    count: int
    parts: Iterator[tuple[Block, Array]]
    """The cloud's blocks, each with the rising indices of its rows in this range."""
    layout: Lossless

    def __len__(self) -> int:
        return self.count

    def blocks(self, step: int) -> Iterator[Block]:
        """Yield at most `step` rows at a time. They may be views, to be left as they are."""
        layout = self.layout
        for block, rows in self.parts:
            for start in range(0, len(rows), step):
                some = rows[start : start + step]
                if some[-1] - some[0] >= len(some):
                    records = np.empty((len(some), layout.words), np.uint32)
                    layout.pack(block, some, records, slots := counting(len(some)))
                    yield layout.unpack(records, slots, layout.variables)
                else:
                    yield {
                        name: np.asarray(block[name][some[0] : some[-1] + 1], field.dtype)
                        for name, field in layout.columns.items()
                    }
            del block  # Or it is held while the next is read.

    def record_windows(self) -> Iterator[Array]:
        """Yield a copy of each window's records."""
        filled, left = 0, self.count
        for block, rows in self.parts:
            while len(rows):
                if not filled:
                    window = np.empty((min(WINDOW_ROWS, left), self.layout.words), np.uint32)
                some, rows = rows[: len(window) - filled], rows[len(window) - filled :]
                self.layout.pack(block, some, window[filled:], counting(len(some)))
                filled, left = (filled + len(some)) % len(window), left - len(some)
                if not filled:
                    yield window
            del block


def positions_in(records: Array) -> Array:
    return records.view(np.float32)[:, :3]


def kept_rows(block: Block) -> Array:
    if "keep" in block:
        return np.flatnonzero(block["keep"]).astype(np.uint32)
    return np.arange(len(next(iter(block.values()))), dtype=np.uint32)
