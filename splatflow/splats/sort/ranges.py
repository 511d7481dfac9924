"""The task that owns a range of the output: it loads those rows, and hands them to a writer."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from splatflow.formats.splat_values import Array, Block
from splatflow.formats.strided import counting
from splatflow.splats.cloud import MortonCounts
from splatflow.splats.sort.exchange import SortedRange, check_repeated
from splatflow.splats.sort.records import (
    Layout,
    Lossless,
    Order,
    Rows,
    StreamedRows,
    kept_rows,
    positions_in,
)


@dataclass(frozen=True)
class RangeTask:
    rows: range
    layout: Layout
    tight: MortonCounts | None
    function: Callable[..., Any]
    args: tuple[Any, ...]
    streams: bool = False

    def from_runs(self, where: SortedRange) -> Any:
        return self._finish(*where.load(self.layout))

    def from_blocks(self, blocks: Iterator[Block], skip: int) -> Any:
        count, done, parts = len(self.rows), 0, self._parts(blocks, skip)
        if self.streams and not self.tight:
            assert isinstance(self.layout, Lossless)
            streamed = StreamedRows(self.rows.start, count, parts, self.layout)
            return self.function(streamed, *self.args)
        records, slots = np.empty((count, self.layout.words), np.uint32), counting(count)
        for block, rows in parts:
            self.layout.pack(block, rows, records, slots[done : done + len(rows)])
            done += len(rows)
            del block
        return self._finish(records, Order(slots))

    def _parts(self, blocks: Iterator[Block], skip: int) -> Iterator[tuple[Block, Array]]:
        count, done = len(self.rows), 0
        for block in blocks:
            yield block, (rows := kept_rows(block)[skip : skip + count - done])
            skip, done = 0, done + len(rows)
            del block
        check_repeated(count, done)

    def _finish(self, records: Array, order: Order) -> Any:
        if self.tight:
            from splatflow.splats.sort.tight import tighten

            bulk, finite = (count - self.rows.start for count in self.tight)
            order = order.with_each_window(
                lambda at, window: tighten(positions_in(records), window, bulk - at, finite - at)
            )
        seam = self.tight.bulk if self.tight and self.tight.bulk < self.tight.finite else 0
        return self.function(Rows(self.rows.start, records, order, self.layout, seam), *self.args)
