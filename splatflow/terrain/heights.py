"""Any window of a terrain, read inside a task.

An unedited window of a generated world is computed where it is needed. Any other array is first
computed once into scratch, whatever its chunks, and checked on the way.
"""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise, product
from typing import Any, NamedTuple, Protocol

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from splatflow.core.errors import SplatflowError
from splatflow.engine.calls import Blocks, Call
from splatflow.engine.workspace.workspace import Job
from splatflow.storage.location import Location
from splatflow.terrain.field import height_type
from splatflow.terrain.graphs import lazy_heights
from splatflow.terrain.noise.recipe import Recipe
from splatflow.terrain.noise.world import unedited_window
from splatflow.terrain.quantize import Domain, claimed_domain, levels_at, no_data_values

PARCEL_SIDE = 2048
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
        for i, j in product(_touched(self.row_edges, rows), _touched(self.column_edges, columns)):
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


def _touched(edges: Sequence[int], span: range) -> range:
    return range(bisect_right(edges, span.start) - 1, bisect_left(edges, span.stop))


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


class Source:
    """The plan for reading a field. Making one computes nothing."""

    def __init__(self, field: xr.DataArray, *, always_staged: bool = False) -> None:
        self.field, self.dtype = field, height_type(field)
        self.array = lazy_heights(field)
        self.window = unedited_window(field)
        self.staged = always_staged or self.window is None
        row_chunks, column_chunks = self.array.chunks
        self.column_groups = _groups(column_chunks, PARCEL_SIDE)
        width = max(sum(column_chunks[at] for at in group) for group in self.column_groups)
        self.row_groups = _groups(row_chunks, min(PARCEL_SIDE**2 // width, 4 * PARCEL_SIDE))
        height = max(sum(row_chunks[at] for at in group) for group in self.row_groups)
        upstream = UPSTREAM_BYTES_PER_SAMPLE * math.prod(self.array.chunksize)
        self.task_bytes = self.staged * (2 * width * height * self.dtype.itemsize + upstream)
        self.scratch_bytes = self.staged * field.size * self.dtype.itemsize
        tasks = len(self.row_groups) * len(self.column_groups)
        self.stages = {"Computing": tasks} if self.staged else {}

    def open(self, job: Job) -> Terrain:
        claimed = claimed_domain(self.field.attrs)
        if self.window and not self.staged:
            world, top, left = self.window
            domain = world.recipe.domain
            survey = HeightSurvey(domain.min, domain.top, self.dtype.kind != "f", True)
            return Terrain(Generated(world.recipe, top, left), survey, domain)
        row_starts, column_starts = ([0, *accumulate(sizes)] for sizes in self.array.chunks)
        parcels = Parcels(
            job.scratch / "heights",
            (*(row_starts[group.start] for group in self.row_groups), row_starts[-1]),
            (*(column_starts[group.start] for group in self.column_groups), column_starts[-1]),
            self.dtype,
        )
        no_data = no_data_values(self.field.attrs)
        blocks, across = Blocks(self.array), self.array.numblocks[1]
        calls = [
            Call(
                _stage,
                parcels,
                (i, j),
                row_starts[down.start : down.stop + 1],
                column_starts[along.start : along.stop + 1],
                claimed,
                no_data,
                blocks=blocks[[row * across + column for row, column in product(down, along)]],
            )
            for (i, down), (j, along) in product(
                enumerate(self.row_groups), enumerate(self.column_groups)
            )
        ]
        found = job.run("Computing", calls, task_bytes=self.task_bytes)
        low, high, whole, in_domain = zip(*found, strict=True)
        survey = HeightSurvey(min(low), max(high), all(whole), all(in_domain))
        return Terrain(parcels, survey, claimed if survey.in_domain else None)


def _groups(sizes: Sequence[int], most: int) -> list[range]:
    """Gather neighbouring chunks into runs of at most `most` samples, or else of one chunk."""
    starts, held = [0], 0
    for index, size in enumerate(sizes):
        if held and size and held + size > most:
            starts.append(index)
            held = 0
        held += size
    return [range(start, stop) for start, stop in pairwise([*starts, len(sizes)])]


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
