"""Rasters of which a task can read any window, such as one that is kept in scratch."""

from dataclasses import dataclass
from itertools import product
from typing import Any, Protocol

import dask.array as da
import numpy as np

from splatflow.core.arrays import Array
from splatflow.core.sizes import ceil_div, touched
from splatflow.storage.location import Location

STRIP_COLUMNS = 512


class Heights(Protocol):
    def read(self, rows: range, columns: range) -> Array: ...


@dataclass(frozen=True)
class ScratchRaster:
    """A raster in scratch: a file for each rectangle, holding its strips of columns in turn.

    So a window of any shape costs a few ranged reads, and little more than its own bytes.
    """

    folder: Location
    row_edges: tuple[int, ...]
    column_edges: tuple[int, ...]
    dtype: np.dtype[Any] = np.dtype(np.float64)  # noqa: RUF009

    def write(self, i: int, j: int, values: Array) -> None:
        starts = range(0, values.shape[1], STRIP_COLUMNS)
        strips = [
            np.ascontiguousarray(values[:, x : x + STRIP_COLUMNS], self.dtype) for x in starts
        ]
        (self.folder / f"{i}-{j}").write(*strips)

    def read(self, rows: range, columns: range) -> Array:
        out = np.empty((len(rows), len(columns)), self.dtype)
        for i, j in product(touched(self.row_edges, rows), touched(self.column_edges, columns)):
            top, bottom = self.row_edges[i : i + 2]
            left, right = self.column_edges[j : j + 2]
            y0, y1 = max(top, rows.start), min(bottom, rows.stop)
            skipped = max(columns.start - left, 0) // STRIP_COLUMNS * STRIP_COLUMNS
            for start in range(left + skipped, min(right, columns.stop), STRIP_COLUMNS):
                width = min(STRIP_COLUMNS, right - start)
                strip = np.empty((y1 - y0, width), self.dtype)
                before = (start - left) * (bottom - top) + (y0 - top) * width
                (self.folder / f"{i}-{j}").read_into(strip, before * strip.itemsize)
                x0, x1 = max(start, columns.start), min(start + width, columns.stop)
                out[y0 - rows.start : y1 - rows.start, x0 - columns.start : x1 - columns.start] = (
                    strip[:, x0 - start : x1 - start]
                )
        return out

    def requests(self, rows: range, columns: range) -> int:
        """Return the reads that a window takes."""
        edges, strips = self.column_edges, 0
        for left, right in (edges[j : j + 2] for j in touched(edges, columns)):
            first = max(columns.start - left, 0) // STRIP_COLUMNS
            strips += ceil_div(min(right, columns.stop) - left, STRIP_COLUMNS) - first
        return strips * len(touched(self.row_edges, rows))


@dataclass(frozen=True)
class Cast:
    """Heights in another type, with `void` in place of NaN."""

    heights: Heights
    dtype: np.dtype[Any]
    void: float = np.nan

    def read(self, rows: range, columns: range) -> Array:
        values = self.heights.read(rows, columns)
        if not np.isnan(self.void):
            values = np.where(np.isnan(values), self.void, values)
        return values.astype(self.dtype, copy=False)


@dataclass(frozen=True)
class Sliced:
    """A raster as `dask.array.from_array` takes it, which lists no block until it is asked for."""

    reader: Heights
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def lazy(self, chunks: tuple[int, ...], name: str) -> Any:
        meta = np.empty((0,) * self.ndim, self.dtype)
        return da.from_array(self, chunks, name, meta=meta, getitem=_block, inline_array=True)


def _block(raster: Sliced, at: tuple[slice, ...], *_: object, **__: object) -> Array:
    rows, columns = (range(side)[part] for side, part in zip(raster.shape[:2], at, strict=False))
    return raster.reader.read(rows, columns)[:, :, *at[2:]]
