"""Give writers any window of a terrain, to read inside a task.

An unedited window of a generated world is computed where it is needed. Any other array is first
computed once into scratch, whatever its chunks, and checked on the way.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property, partial
from itertools import accumulate, pairwise, product, starmap
from typing import Any, NamedTuple

import numpy as np
import xarray as xr
from dask.base import tokenize

from splatflow.core import arguments
from splatflow.core.arrays import Array, Doubles, Flags
from splatflow.core.errors import SplatflowError
from splatflow.core.sizes import cut, packed
from splatflow.engine.blocks import reading_of
from splatflow.engine.calls import Call
from splatflow.engine.columns import Column, Source, sources_of
from splatflow.engine.dask_arrays import DaskColumn
from splatflow.engine.plan import Plan, PlanContext, Stage
from splatflow.engine.reading import Reading
from splatflow.engine.workspace.workspace import Workspace
from splatflow.storage.location import Location
from splatflow.storage.requests import requests_to_write
from splatflow.terrain.attributes import no_data_values
from splatflow.terrain.field import height_type
from splatflow.terrain.marks import check_no_pit, denies_marks, lowest_unmarked
from splatflow.terrain.noise.recipe import FLUVIAL_PATCH_BYTES, Generated
from splatflow.terrain.noise.world import unedited_window
from splatflow.terrain.quantize import Domain, claimed_domain, levels_at
from splatflow.terrain.scratch_raster import Cast, Heights, ScratchRaster

FILE_SIDE = 2048
EAGER_BLOCK_SIDE = 1024
# A guess at what the steps behind a user's block hold: two float64 arrays of its size.
UPSTREAM_BYTES_PER_SAMPLE = 16
LARGE_BLOCKS = "A TIFF needs less once it is copied with gdal_translate -co TILED=YES."


class HeightSurvey(NamedTuple):
    """The range and kind of all the heights of a terrain."""

    low: float
    high: float
    whole: bool
    in_domain: bool
    voids: int = 0
    """The samples that have no height, and of which the rest says nothing."""
    unmarked_low: float = math.inf
    """The lowest height that is not one of the usual marks of a void."""


class Terrain(NamedTuple):
    heights: Heights
    """Floats with NaN, if the survey has voids."""
    survey: HeightSurvey
    domain: Domain | None
    """The domain that the attributes name, if every height is one of its levels."""
    layers: Mapping[str, Heights] = {}


class Raster:
    """A field's heights, as a writer gets them. Making one computes nothing."""

    def __init__(
        self,
        field: xr.DataArray,
        *,
        always_staged: bool = False,
        keep_voids: bool = False,
        fill_voids: bool = False,
    ) -> None:
        self.field, self.dtype = field, height_type(field)
        self._window = unedited_window(field)
        self.fill_voids = bool(arguments.choice("value for fill_voids", fill_voids, (False, True)))
        self.fill_voids &= self._window is None
        self._takes_voids = keep_voids or self.fill_voids
        self.widest_dtype = self.dtype
        """The type of the heights if there are voids."""
        if self._takes_voids and no_data_values(field.attrs):
            self.widest_dtype = np.promote_types(self.dtype, np.float32)
        self._staged = always_staged or self._window is None
        self.name = field.data.name if field.chunks else tokenize(field.variable)
        self._chunks = field.chunks or tuple(cut(side, EAGER_BLOCK_SIDE) for side in field.shape)
        sources = [] if self._window else sources_of([self._blocks])
        opened = field.encoding.get("source")
        self.files = [Location.of(opened)] if isinstance(opened, str) and opened else []
        self.inputs = [*dict.fromkeys(at for each in sources for at in each.inputs)] or self.files
        self._source_bytes = max((each.read_bytes for each in sources), default=0)
        row_chunks, column_chunks = self._chunks
        self._across = packed(column_chunks, FILE_SIDE)
        width = max(sum(column_chunks[at] for at in group) for group in self._across)
        self._down = packed(row_chunks, min(FILE_SIDE**2 // width, 4 * FILE_SIDE))
        self._starts = [[0, *accumulate(sizes)] for sizes in self._chunks]

    @property
    def read_bytes(self) -> int:
        """What reading a window takes, besides the window."""
        if not self.fill_voids:
            return self._generating_bytes
        from splatflow.terrain.voids import FILLING_BYTES

        return max(self._generating_bytes, FILLING_BYTES)

    @property
    def _generating_bytes(self) -> int:
        return FLUVIAL_PATCH_BYTES if str(self.field.attrs.get("kind")) == "fluvial" else 0

    def requests(self, context: PlanContext, windows: Iterable[tuple[range, range]]) -> int:
        """Return what reading these windows asks of remote storage."""
        if not self._staged or context.scratch.is_local:
            return 0
        return sum(starmap(self._scratch(context.scratch).requests, windows))

    def plan(self, context: PlanContext) -> Plan[Terrain]:
        if self._window and not self._staged:
            world, top, left = self._window
            domain = world.recipe.domain
            survey = HeightSurvey(domain.min, domain.top, self.dtype.kind != "f", True)
            return Plan([], lambda _: Terrain(Generated(world.recipe, top, left), survey, domain))
        if self._source_bytes:  # Unlike a user's chunks, those of a file cannot be made smaller.
            purpose = f"reading a block of {self.inputs[0] if self.inputs else 'the terrain'}"
            context.budget.require(self._source_bytes, purpose, LARGE_BLOCKS)
        reading, layout = reading_of([self._blocks]), self._scratch(context.scratch)
        heights, widths = (np.diff(at).tolist() for at in (layout.row_edges, layout.column_edges))
        itemsize = layout.dtype.itemsize
        own = 2 * max(heights) * max(widths) * itemsize + self._generating_bytes
        upstream = UPSTREAM_BYTES_PER_SAMPLE * math.prod(map(max, self._chunks))
        sizes = (h * w * itemsize for h, w in product(heights, widths))
        writes = sum(requests_to_write(context.scratch, size) for size in sizes)
        stage = Stage(
            "Computing",
            range(len(heights) * len(widths)),
            # Chunks that are too large get a warning, and are computed one at a time.
            min(own + max(upstream, reading.block_bytes), context.budget.most_bytes),
            held_bytes=reading.held_bytes,
            scratch_bytes=self.field.size * itemsize,
            requests=reading.requests(0, len(self._blocks.rows)) + writes,
        )
        sharing = reading.plan(context, own)
        fills = []
        if self.fill_voids:  # A first run compiles ahead what is imported.
            from splatflow.terrain.voids import filling

            fills.append(filling(self.field.shape, context))

        def run(workspace: Workspace) -> Terrain:
            sharing.run(workspace)
            scratch = self._scratch(workspace.folder("heights"))
            claimed = claimed_domain(self.field.attrs)
            found = workspace.run(stage, partial(self._call, reading, scratch, claimed))
            low, high, whole, in_domain, voids, unmarked = zip(*found, strict=True)
            survey = HeightSurvey(min(low), max(high), all(whole), all(in_domain), sum(voids))
            values: Heights = scratch
            if survey.voids == self.field.size:
                raise SplatflowError("No sample of the terrain has a height. Check its window.")
            if not survey.in_domain and not denies_marks(self.field.attrs):
                check_no_pit(survey.low, min(unmarked), survey.high)
            if survey.voids and fills:
                values = fills[0].run(workspace, scratch)
                survey = HeightSurvey(survey.low, survey.high, False, False)
            elif not survey.voids and scratch.dtype != self.dtype:
                values = Cast(scratch, self.dtype)
            return Terrain(values, survey, claimed if survey.in_domain else None)

        return Plan([sharing, stage, *fills], run)

    @cached_property
    def _blocks(self) -> Column:
        """The chunks in C order."""
        count = (1,) * math.prod(map(len, self._chunks))
        if self.field.chunks and not self._window:
            return DaskColumn(self.name, count, self.field.data)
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

    def _scratch(self, folder: Location) -> ScratchRaster:
        rows, columns = (
            (*(starts[group[0]] for group in groups), starts[-1])
            for starts, groups in zip(self._starts, (self._down, self._across), strict=True)
        )
        return ScratchRaster(folder, rows, columns, self.widest_dtype)

    def _call(
        self, reading: Reading, scratch: ScratchRaster, domain: Domain | None, number: int
    ) -> Call:
        index = divmod(number, len(self._across))
        down, across = self._down[index[0]], self._across[index[1]]
        rows = self._starts[0][down[0] : down[-1] + 2]
        columns = self._starts[1][across[0] : across[-1] + 2]
        blocks = reading.stream(0, [i * len(self._chunks[1]) + j for i, j in product(down, across)])
        no_data = no_data_values(self.field.attrs)
        voids = no_data, self._takes_voids and scratch.dtype.kind == "f"
        return Call(_stage, scratch, index, rows, columns, domain, *voids, blocks=blocks)


def _stage(
    blocks: Iterator[Any],
    scratch: ScratchRaster,
    index: tuple[int, int],
    rows: list[int],
    columns: list[int],
    domain: Domain | None,
    no_data: list[float],
    takes_voids: bool,
) -> HeightSurvey:
    top, left, voids = rows[0], columns[0], 0
    values = np.empty((rows[-1] - top, columns[-1] - left), scratch.dtype)
    for ((y0, y1), (x0, x1)), block in zip(
        product(pairwise(rows), pairwise(columns)), blocks, strict=True
    ):
        promised = (y1 - y0, x1 - x0)
        if block.shape != promised or not np.can_cast(block.dtype, values.dtype, "same_kind"):
            raise SplatflowError(
                f"A block of the terrain is {block.dtype} of shape {block.shape}, where its array "
                f"promises {values.dtype} of shape {promised}. Check the step that makes it."
            )
        part = values[y0 - top : y1 - top, x0 - left : x1 - left]
        part[...] = block
        if (gaps := _voids_in(block, y0, x0, no_data, takes_voids)).any():
            part[gaps], voids = np.nan, voids + int(np.count_nonzero(gaps))
    scratch.write(*index, values)
    if voids == values.size:
        return HeightSurvey(math.inf, -math.inf, True, True, voids)
    if voids:
        values[np.isnan(values)] = np.nanmin(values)
    low, high = values.min().item(), values.max().item()
    pieces = np.array_split(values.reshape(-1), 1 + values.size // 2**16)
    whole = values.dtype.kind != "f" or all((np.floor(part) == part).all() for part in pieces)
    in_domain = domain is not None and domain.min <= low and high <= domain.top
    if domain and in_domain and not (whole and domain.step == 1 and isinstance(domain.min, int)):
        in_domain = all(
            (levels_at(level_numbers(part, domain), domain) == part).all() for part in pieces
        )
    return HeightSurvey(low, high, whole, in_domain, voids, lowest_unmarked(values, low))


def level_numbers(heights: Array, domain: Domain) -> Doubles:
    numbers = heights.astype(np.float64)
    numbers -= domain.min
    numbers /= domain.step
    return np.rint(numbers, out=numbers)


def _voids_in(block: Any, top: int, left: int, no_data: list[float], allowed: bool) -> Flags:
    values = np.ma.getdata(block)
    gaps = np.isnan(values) | np.ma.getmask(block)
    for value in no_data:
        gaps |= values == value
    refused = np.isinf(values) & ~gaps if allowed else np.isinf(values) | gaps
    if refused.any():
        row, column = np.unravel_index(refused.argmax(), refused.shape)
        found = values[row, column]
        what = "NaN" if np.isnan(found) else f"{found}" if np.isinf(found) else f"no data ({found})"
        advice = "Give it a height first, for example with .where."
        if gaps[row, column]:
            advice = "Fill such voids with fill_voids (--fill-voids), or write .tif or .zarr."
        raise SplatflowError(
            f"The height at row {top + row:,}, column {left + column:,} is {what}, which this "
            f"output cannot hold. {advice}"
        )
    return np.asarray(gaps)
