"""An opened terrain, whatever its format: blocks of heights, and where they lie."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import xarray as xr

from splatflow.core.arrays import Array
from splatflow.core.errors import SplatflowError
from splatflow.core.resources import Resources
from splatflow.core.sizes import MB, ceil_div, cut
from splatflow.core.summary import Summary
from splatflow.engine.budget import Budget
from splatflow.engine.columns import Source
from splatflow.engine.dask_arrays import lazy_array
from splatflow.storage.location import Location
from splatflow.storage.requests import requests_to_read
from splatflow.terrain.placement import Axis

Window = tuple[range, range]
Read = Callable[[], Array]

BLOCK_SAMPLES = 2**20
MAX_SIDE, MAX_BLOCKS = 2**21, 2**20
BYTES_PER_LISTED_BLOCK = 4000  # measured, with its part of dask's graph


@dataclass(frozen=True)
class HeightFacts:
    """Statistics of some heights. `a + b` describes both."""

    heights: Summary = field(default_factory=Summary)
    land: int = 0
    voids: int = 0

    @classmethod
    def of(cls, values: Array) -> "HeightFacts":
        known = values
        if values.dtype.kind == "f" and not np.isfinite(values).all():
            known = values[np.isfinite(values)]
        return cls(Summary.of(known), int(np.count_nonzero(known > 0)), values.size - known.size)

    def __add__(self, other: "HeightFacts") -> "HeightFacts":
        heights = self.heights + other.heights
        return HeightFacts(heights, self.land + other.land, self.voids + other.voids)

    def details(self) -> dict[str, Any]:
        heights, details = self.heights, dict[str, Any]()
        if heights.count:
            details = {"min": heights.min, "max": heights.max, "mean": heights.mean}
            details["land_fraction"] = self.land / heights.count
        return details | ({"voids": self.voids} if self.voids else {})


@dataclass(frozen=True)
class Dem:
    """A digital elevation model that has been opened: its grid, and how to read each block."""

    format: str
    token: str
    """Changes when the heights do."""
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    block: tuple[int, ...]
    reader: Callable[[range, range], Read]
    """Gives the small picklable function that reads a block. Voids are NaN."""
    inputs: Sequence[Location]
    _: KW_ONLY
    dims: tuple[str, ...] = ("y", "x")
    coords: Mapping[str, Any] = field(default_factory=dict)
    attrs: Mapping[str, Any] = field(default_factory=dict)
    encoding: Mapping[str, Any] = field(default_factory=dict)
    details: Mapping[str, Any] | None = None
    """Those of its `HeightFacts`, if it keeps them."""
    reads_any_window: bool = False
    """Whether `reader` also takes a part of a block."""
    working_bytes: int = 0
    """What reading a block holds, besides copies of the block."""

    @property
    def grid(self) -> tuple[int, ...]:
        return tuple(map(ceil_div, self.shape, self.block))

    @property
    def blank(self) -> xr.DataArray:
        """Has its place and attributes, at no cost."""
        zeros = np.broadcast_to(np.zeros((), self.dtype), self.shape)
        return xr.DataArray(zeros, self.coords, self.dims, attrs=self.attrs)

    @property
    def read_bytes(self) -> int:
        copies = 3 * math.prod(map(min, self.block, self.shape)) * self.dtype.itemsize
        return copies + self.working_bytes

    @property
    def block_bytes(self) -> int:
        """What a task takes that reads one block at a time."""
        return self.read_bytes + 16 * MB

    def check_fits(self, resources: Resources | None) -> None:
        """Refuse a model whose list of blocks alone passes the budget, before it is made."""
        purpose = f"listing the {math.prod(self.grid):,} blocks of {self.inputs[0]}"
        listing = math.prod(self.grid) * BYTES_PER_LISTED_BLOCK
        Budget.local(resources).require(listing, purpose, "Or cut it into parts.")

    def window(self, number: int) -> Window:
        places = zip(divmod(number, self.grid[1]), self.block, self.shape, strict=True)
        rows, columns = (range(at * step, min((at + 1) * step, side)) for at, step, side in places)
        return rows, columns

    def blocks(self, within: Window | None = None) -> Iterator[tuple[Window, Read]]:
        """Yield all the blocks, or those that a window touches."""
        return ((window, self.reader(*window)) for window in self._windows(within))

    def parts(self, wanted: Window) -> list[tuple[Window, Read]]:
        """Return what each block has of a window, which may pass the edges."""
        rows, columns = map(overlap, wanted, map(range, self.shape))
        parts: list[tuple[Window, Read]] = []
        for down, across in self._windows((rows, columns)) if rows and columns else ():
            i, j = overlap(down, rows), overlap(across, columns)
            if self.reads_any_window:
                parts.append(((i, j), self.reader(i, j)))
            else:
                corner = i.start - down.start, j.start - across.start
                parts.append(
                    ((i, j), partial(_cut, self.reader(down, across), *corner, len(i), len(j)))
                )
        return parts

    def _windows(self, within: Window | None) -> Iterator[Window]:
        spans = zip(within or map(range, self.shape), self.block, strict=True)
        for i, j in product(*(range(at.start // n, ceil_div(at.stop, n)) for at, n in spans)):
            yield self.window(i * self.grid[1] + j)

    def lazy(self) -> xr.DataArray:
        source = Source(
            f"height-{self.token}",
            (1,) * math.prod(self.grid),
            partial(_nth_reader, self),
            dtype=self.dtype,
            inputs=self.inputs,
            read_bytes=self.read_bytes,
            requests=requests_to_read(self.inputs[0]),
        )
        data = lazy_array(source, tuple(map(cut, self.shape, self.block)))
        heights = xr.DataArray(data, self.coords, self.dims, "height", dict(self.attrs))
        heights.encoding = dict(self.encoding)
        return heights


def _nth_reader(model: Dem, number: int) -> Read:
    return model.reader(*model.window(number))


def _cut(read: Read, top: int, left: int, height: int, width: int) -> Array:
    return read()[top : top + height, left : left + width]


def overlap(one: range, other: range) -> range:
    return range(max(one.start, other.start), min(one.stop, other.stop))


def check_size(file: Location | str, shape: tuple[int, ...]) -> None:
    if max(shape) > MAX_SIDE or math.prod(shape) > MAX_BLOCKS * BLOCK_SAMPLES:
        raise SplatflowError(
            f"{file} has {shape[1]:,}x{shape[0]:,} samples, and the limits are {MAX_SIDE:,} a side "
            f"and {MAX_BLOCKS * BLOCK_SAMPLES:,} in all. Cut it into parts."
        )


def band_shape(columns: int) -> tuple[int, int]:
    """Return the block of a file that holds whole rows in turn."""
    return max(BLOCK_SAMPLES // columns, 1), columns


def coordinates(shape: tuple[int, ...], x: Axis, y: Axis) -> dict[str, Any]:
    return {"y": y.at(np.arange(shape[0])), "x": x.at(np.arange(shape[1]))}
