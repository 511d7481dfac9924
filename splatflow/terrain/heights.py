"""Any window of a terrain, read inside a task.

An unedited window of a generated world is computed where it is needed. Any other array is first
computed once into scratch, whatever its chunks, and checked on the way.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import accumulate, pairwise, product, starmap
from typing import Any, NamedTuple, Protocol

import numpy as np
import xarray as xr
from dask.base import tokenize
from numpy.typing import NDArray

from splatflow.core.errors import SplatflowError
from splatflow.core.sizes import ceil_div, cut, packed, touched
from splatflow.engine.blocks import reading_of
from splatflow.engine.calls import Call
from splatflow.engine.columns import Column, Source, sources_of
from splatflow.engine.dask_arrays import Foreign
from splatflow.engine.plan import Plan, Setting, Stage
from splatflow.engine.reading import Reading
from splatflow.engine.workspace.workspace import Workspace
from splatflow.storage.location import Location
from splatflow.storage.requests import requests_to_write
from splatflow.terrain.field import height_type
from splatflow.terrain.noise.recipe import Recipe
from splatflow.terrain.noise.world import unedited_window
from splatflow.terrain.quantize import Domain, claimed_domain, levels_at, no_data_values

PARCEL_SIDE = 2048
EAGER_BLOCK_SIDE = 1024
STRIP_COLUMNS = 512
# A guess at what the steps behind a user's block hold: two float64 arrays of its size.
UPSTREAM_BYTES_PER_SAMPLE = 16


class Heights(Protocol):
    def read(self, rows: range, columns: range) -> NDArray[Any]: ...


@dataclass(frozen=True)
class Generated:
    recipe: Recipe
    top: int
    left: int

    def read(self, rows: range, columns: range) -> NDArray[Any]:
        top, left = self.top + rows.start, self.left + columns.start
        return self.recipe.heights(top, left, len(rows), len(columns))


@dataclass(frozen=True)
class Parcels:
    """A raster in scratch: a file for each parcel, holding its strips of columns one after another.

    So a window of any shape costs a few ranged reads, and little more than its own bytes.
    """

    folder: Location
    row_edges: tuple[int, ...]
    column_edges: tuple[int, ...]
    dtype: np.dtype[Any]

    def write(self, i: int, j: int, values: NDArray[Any]) -> None:
        starts = range(0, values.shape[1], STRIP_COLUMNS)
        strips = [
            np.ascontiguousarray(values[:, x : x + STRIP_COLUMNS], self.dtype) for x in starts
        ]
        (self.folder / f"{i}-{j}").write(*strips)

    def read(self, rows: range, columns: range) -> NDArray[Any]:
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


class HeightSurvey(NamedTuple):
    """What holds for every height."""

    low: float
    high: float
    whole: bool
    in_domain: bool


class Terrain(NamedTuple):
    heights: Heights
    survey: HeightSurvey
    domain: Domain | None
    """The domain that the attributes name, if every height is one of its levels."""


class Raster:
    """A field's heights, as a writer gets them. Making one computes nothing."""

    def __init__(self, field: xr.DataArray, *, always_staged: bool = False) -> None:
        self.field, self.dtype = field, height_type(field)
        self._window = unedited_window(field)
        self._staged = always_staged or self._window is None
        self.name = field.data.name if field.chunks else tokenize(field.variable)
        self._chunks = field.chunks or tuple(cut(side, EAGER_BLOCK_SIDE) for side in field.shape)
        sources = [] if self._window else sources_of([self._blocks])
        opened = field.encoding.get("source")
        self.files = [Location.of(opened)] if isinstance(opened, str) and opened else []
        self.inputs = [*dict.fromkeys(at for each in sources for at in each.inputs)] or self.files
        row_chunks, column_chunks = self._chunks
        self._across = packed(column_chunks, PARCEL_SIDE)
        width = max(sum(column_chunks[at] for at in group) for group in self._across)
        self._down = packed(row_chunks, min(PARCEL_SIDE**2 // width, 4 * PARCEL_SIDE))
        self._starts = [[0, *accumulate(sizes)] for sizes in self._chunks]

    def requests(self, setting: Setting, windows: Iterable[tuple[range, range]]) -> int:
        """Return what reading these windows asks of remote storage."""
        if not self._staged or setting.scratch.is_local:
            return 0
        return sum(starmap(self._parcels(setting.scratch).requests, windows))

    def plan(self, setting: Setting) -> Plan[Terrain]:
        if self._window and not self._staged:
            world, top, left = self._window
            domain = world.recipe.domain
            survey = HeightSurvey(domain.min, domain.top, self.dtype.kind != "f", True)
            return Plan([], lambda _: Terrain(Generated(world.recipe, top, left), survey, domain))
        reading, layout = reading_of([self._blocks]), self._parcels(setting.scratch)
        heights, widths = (np.diff(at).tolist() for at in (layout.row_edges, layout.column_edges))
        own = 2 * max(heights) * max(widths) * self.dtype.itemsize
        upstream = UPSTREAM_BYTES_PER_SAMPLE * math.prod(map(max, self._chunks))
        sizes = (h * w * self.dtype.itemsize for h, w in product(heights, widths))
        writes = sum(requests_to_write(setting.scratch, size) for size in sizes)
        stage = Stage(
            "Computing",
            range(len(heights) * len(widths)),
            # Chunks that are too large get a warning, and are computed one at a time.
            min(own + max(upstream, reading.block_bytes), setting.budget.most_bytes),
            held_bytes=reading.held_bytes,
            scratch_bytes=self.field.size * self.dtype.itemsize,
            requests=reading.requests(0, len(self._blocks.rows)) + writes,
        )
        sharing = reading.plan(setting, own)

        def run(workspace: Workspace) -> Terrain:
            sharing.run(workspace)
            parcels = self._parcels(workspace.folder("heights"))
            claimed = claimed_domain(self.field.attrs)
            found = workspace.run(stage, partial(self._call, reading, parcels, claimed))
            low, high, whole, in_domain = zip(*found, strict=True)
            survey = HeightSurvey(min(low), max(high), all(whole), all(in_domain))
            return Terrain(parcels, survey, claimed if survey.in_domain else None)

        return Plan([sharing, stage], run)

    @cached_property
    def _blocks(self) -> Column:
        """The chunks in C order."""
        count = (1,) * math.prod(map(len, self._chunks))
        if self.field.chunks and not self._window:
            return Foreign(self.name, count, self.field.data)
        # Not `field.chunk`, which begins by copying the whole array.
        return Source(self.name, count, self._reader)

    def _reader(self, number: int) -> Callable[[], Any]:
        index = divmod(number, len(self._chunks[1]))
        rows, columns = (range(*at[i : i + 2]) for at, i in zip(self._starts, index, strict=True))
        if self._window:
            world, top, left = self._window
            return partial(Generated(world.recipe, top, left).read, rows, columns)
        block = self.field.variable[rows.start : rows.stop, columns.start : columns.stop]
        return partial(np.asarray, block)

    def _parcels(self, folder: Location) -> Parcels:
        rows, columns = (
            (*(starts[group[0]] for group in groups), starts[-1])
            for starts, groups in zip(self._starts, (self._down, self._across), strict=True)
        )
        return Parcels(folder, rows, columns, self.dtype)

    def _call(self, reading: Reading, parcels: Parcels, domain: Domain | None, number: int) -> Call:
        index = divmod(number, len(self._across))
        down, across = self._down[index[0]], self._across[index[1]]
        rows = self._starts[0][down[0] : down[-1] + 2]
        columns = self._starts[1][across[0] : across[-1] + 2]
        blocks = reading.stream(0, [i * len(self._chunks[1]) + j for i, j in product(down, across)])
        no_data = no_data_values(self.field.attrs)
        return Call(_stage, parcels, index, rows, columns, domain, no_data, blocks=blocks)


def _stage(
    blocks: Iterator[Any],
    parcels: Parcels,
    index: tuple[int, int],
    rows: list[int],
    columns: list[int],
    domain: Domain | None,
    no_data: list[float],
) -> HeightSurvey:
    top, left = rows[0], columns[0]
    values = np.empty((rows[-1] - top, columns[-1] - left), parcels.dtype)
    for ((y0, y1), (x0, x1)), block in zip(
        product(pairwise(rows), pairwise(columns)), blocks, strict=True
    ):
        promised = (y1 - y0, x1 - x0)
        if block.shape != promised or not np.can_cast(block.dtype, values.dtype, "same_kind"):
            raise SplatflowError(
                f"A block of the terrain is {block.dtype} of shape {block.shape}, where its array "
                f"promises {values.dtype} of shape {promised}. Check the step that makes it."
            )
        _refuse_gaps(block, y0, x0, no_data)
        values[y0 - top : y1 - top, x0 - left : x1 - left] = block
    parcels.write(*index, values)
    low, high = values.min().item(), values.max().item()
    pieces = np.array_split(values.reshape(-1), 1 + values.size // 2**16)
    whole = values.dtype.kind != "f" or all((np.floor(part) == part).all() for part in pieces)
    in_domain = domain is not None and domain.min <= low and high <= domain.top
    if domain and in_domain and not (whole and domain.step == 1 and isinstance(domain.min, int)):
        in_domain = all(
            (levels_at(level_numbers(part, domain), domain) == part).all() for part in pieces
        )
    return HeightSurvey(low, high, whole, in_domain)


def level_numbers(heights: NDArray[Any], domain: Domain) -> NDArray[np.float64]:
    numbers = heights.astype(np.float64)
    numbers -= domain.min
    numbers /= domain.step
    return np.rint(numbers, out=numbers)


def _refuse_gaps(block: Any, top: int, left: int, no_data: list[float]) -> None:
    values = np.ma.getdata(block)
    gaps = ~np.isfinite(values) | np.ma.getmask(block)
    for value in no_data:
        gaps |= values == value
    if gaps.any():
        row, column = np.unravel_index(gaps.argmax(), gaps.shape)
        found = values[row, column]
        what = "NaN" if np.isnan(found) else f"{found}" if np.isinf(found) else f"no data ({found})"
        raise SplatflowError(
            f"The height at row {top + row:,}, column {left + column:,} is {what}, and terrain "
            "has no holes. Give every sample a height first, for example with .fillna(0) or .where."
        )
