"""Binary PLY rows of a fixed size, in any types and byte order, as float32 columns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from splatflow.formats.splat_values import Array, Block

_CACHED_BYTES = 1 << 18


class ColumnRun(NamedTuple):
    """Properties of one type that are neighbours both in the file and in a variable."""

    column: int
    offset: int
    length: int
    dtype: str

    def view(self, rows: Array) -> Array:
        """`rows` is uint8, a row per splat."""
        dtype = np.dtype(self.dtype)
        return rows[:, self.offset : self.offset + self.length * dtype.itemsize].view(dtype)


@dataclass(frozen=True)
class RowFormat:
    size: int
    runs: dict[str, list[ColumnRun]]
    extras: dict[str, ColumnRun]

    @classmethod
    def of(
        cls,
        dtypes: Sequence[str],
        properties: Mapping[str, Sequence[int]],
        extras: Mapping[str, int],
    ) -> "RowFormat":
        """`dtypes` are the row's, such as "<f4", and `properties` index them for each variable."""
        offsets = [0, *accumulate(int(dtype[2:]) for dtype in dtypes)]
        runs: dict[str, list[ColumnRun]] = {}
        for name, indices in properties.items():
            own = runs[name] = []
            for column, index in enumerate(indices):
                if own and index == indices[column - 1] + 1 and dtypes[index] == own[-1].dtype:
                    own[-1] = own[-1]._replace(length=own[-1].length + 1)
                else:
                    own.append(ColumnRun(column, offsets[index], 1, dtypes[index]))
        return cls(
            offsets[-1],
            runs,
            {name: ColumnRun(0, offsets[at], 1, dtypes[at]) for name, at in extras.items()},
        )

    @property
    def widths(self) -> dict[str, int]:
        return {name: runs[-1].column + runs[-1].length for name, runs in self.runs.items()}

    @cached_property
    def is_native(self) -> bool:
        """Whether `views` applies, and keeps little alive beyond the variables themselves."""
        lean = self.size % 4 == 0 and self.size <= 6 * sum(self.widths.values())
        return lean and all(
            len(runs) == 1 and np.dtype(runs[0].dtype) == np.float32 and runs[0].offset % 4 == 0
            for runs in self.runs.values()
        )

    @property
    def has_wide_positions(self) -> bool:
        return any(run.dtype[1:] not in ("f2", "f4") for run in self.runs["position"])

    def views(self, rows: Array) -> Block:
        return {name: run.view(rows) for name, (run,) in self.runs.items()}

    def empty(self, count: int, dtype: type = np.float32) -> Block:
        return {name: np.empty((count, width), dtype) for name, width in self.widths.items()}

    def convert(self, rows: Array, into: Block, at: int, origin: Sequence[float]) -> None:
        """Fill `into` from row `at` on. The origin is subtracted before positions are rounded."""
        step = max(256, _CACHED_BYTES // self.size)
        with np.errstate(over="ignore", invalid="ignore"):
            # A few rows at a time, so that the passes for later columns find them in cache.
            for first in range(0, len(rows), step):
                some = rows[first : first + step]
                for name, runs in self.runs.items():
                    target = into[name][at + first : at + first + len(some)]
                    for run in runs:
                        columns, values = slice(run.column, run.column + run.length), run.view(some)
                        if name == "position" and any(origin):
                            values = values - np.array(origin[columns], np.float64)
                        target[:, columns] = values
