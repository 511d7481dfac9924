"""Send a table of rows to another process."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from splatflow.core.arrays import Array


@dataclass(frozen=True, eq=False)
class Parcel:
    """Pickles by columns. numpy takes rows that hold any object one by one, ten times as slowly."""

    rows: Array

    def __reduce__(self) -> tuple[Any, ...]:
        columns = (self.rows[name] for name in self.rows.dtype.names or ())
        packed = [column if column.dtype.hasobject else column.tobytes() for column in columns]
        return _unpacked, (len(self.rows), self.rows.dtype, packed)


def _unpacked(count: int, dtype: np.dtype[np.void], columns: list[Any]) -> Parcel:
    rows = np.zeros(count, dtype)
    for name, column in zip(dtype.names or (), columns, strict=True):
        rows[name] = column if dtype[name].hasobject else np.frombuffer(column, dtype[name])
    return Parcel(rows)
