"""A picture of a terrain of any size."""

import io
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import product

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from splatflow.core import arguments
from splatflow.core.arrays import Floats
from splatflow.core.errors import SplatflowError
from splatflow.core.resources import Resources
from splatflow.core.sizes import MB, batches, slices
from splatflow.core.written import Written
from splatflow.engine.calls import Call
from splatflow.engine.job import Job
from splatflow.engine.plan import Plan, Stage
from splatflow.engine.workspace.workspace import Workspace
from splatflow.storage.address import PathLike
from splatflow.storage.location import Location
from splatflow.terrain.field import as_field, cut_window
from splatflow.terrain.noise.recipe import FLUVIAL_PATCH_BYTES, Generated
from splatflow.terrain.noise.world import blocks_for, unedited_window
from splatflow.terrain.overview import Overview, overview
from splatflow.terrain.placement import placement_of
from splatflow.terrain.relief import draw_relief
from splatflow.terrain.rivers import Rivers, rivers_of
from splatflow.terrain.sources.model import Dem, HeightFacts, Read, Window
from splatflow.terrain.sources.open import open_model

HIGHEST = 1e15  # so that squared slopes fit in float32
BLOCKS_PER_TASK = 4
RIVER_PATCH_SIDE, CHECKED_SIDE = 256, 32
ROWS_PER_STEP = 128
DRAWING_BYTES_PER_PIXEL = 32


def preview_job(
    path: PathLike | Iterable[PathLike],
    destination: PathLike,
    *,
    size: int = 1024,
    no_data: float | None = None,
    allow_hosts: Iterable[str] = (),
    resources: Resources | None = None,
) -> Job[Written]:
    """Draw a shaded map, `size` pixels along its longer side, with a legend to its right."""
    size, target = _checked(size, destination)
    return _drawing(open_model(path, no_data, resources, allow_hosts), target, size)


def render_world(
    field: xr.DataArray,
    destination: PathLike,
    *,
    size: int = 1024,
    window: tuple[int, int, int, int] | None = None,
    resources: Resources | None = None,
    overwrite: bool = False,
) -> Written:
    """Draw a shaded map of a generated world, or of a window of one, from its `overview`.

    Args:
        destination: A ``.png``. It has a legend to the right of the map.
        size: The pixels along the map's longer side.
        window: The part to draw, as (x, y, width, height) in samples.

    >>> import splatflow as sf, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     _ = render_world(sf.heightfield(2**20, 2**20), f"{folder}/map.png", size=64)
    """
    return world_preview_job(field, destination, size=size, window=window).run(resources, overwrite)


def world_preview_job(
    field: xr.DataArray,
    destination: PathLike,
    *,
    size: int = 1024,
    window: tuple[int, int, int, int] | None = None,
) -> Job[Written]:
    size, target = _checked(size, destination)
    field = as_field(field) if window is None else cut_window(as_field(field), window)
    if not (found := unedited_window(field)):
        raise SplatflowError(
            "Only a world as it was generated can be drawn before it is written. Write this "
            "terrain, and draw that with `splatflow preview` (render_terrain)."
        )
    (world, top, left), step = found, 1 << max(max(field.shape) // size, 1).bit_length() - 1
    recipe, small = world.recipe, overview(field, step)
    heights = Overview(recipe, top, left, step) if step > 1 else Generated(recipe, top, left)
    model = Dem(
        *("world", small.data.name, small.shape, small.dtype, blocks_for(small.shape)),
        partial(partial, heights.read),
        [],
        coords={str(dim): small[dim].variable for dim in small.dims},
        attrs=small.attrs,
        working_bytes=FLUVIAL_PATCH_BYTES,
    )
    rivers = (Rivers(recipe, top, left), field.shape) if recipe.landscape else None
    return _drawing(model, target, size, rivers)


def _checked(size: int, destination: PathLike) -> tuple[int, Location]:
    size = arguments.whole_number("size", size, 16, 8192)
    if not (target := Location.of(destination)).name.lower().endswith(".png"):
        raise SplatflowError(f"A preview is a PNG, so {target} must end in .png.")
    return size, target


def _drawing(
    model: Dem, target: Location, size: int, known: tuple[Rivers, tuple[int, ...]] | None = None
) -> Job[Written]:
    """`known` has rivers that need no check against the heights, and the samples under them."""
    field = model.blank
    place = placement_of(field)
    step_x, step_y = place.middle_steps()
    extent = abs(step_y) * model.shape[0], abs(step_x) * model.shape[1]
    rows, columns = (max(round(size * side / max(extent)), 1) for side in extent)
    shape = min(rows, model.shape[0]), min(columns, model.shape[1])
    blocks, (rivers, samples) = list(model.blocks()), known or (rivers_of(field), model.shape)
    unsure = None if known else rivers
    shrinking = [
        Call(_shrink, some, model.shape, shape, unsure) for some in slices(blocks, BLOCKS_PER_TASK)
    ]
    patches = list(product(*(batches(side, RIVER_PATCH_SIDE) for side in shape))) if rivers else []
    drawing_bytes = DRAWING_BYTES_PER_PIXEL * rows * columns + 16 * MB
    reading = Stage(
        "Reading", shrinking, model.block_bytes, purpose=f"a preview of {size:,} pixels"
    )
    tracing = Stage("Tracing", patches, 2 * FLUVIAL_PATCH_BYTES)

    def run(workspace: Workspace) -> Written:
        workspace.budget.require(drawing_bytes, reading.purpose)
        (heights, missing), facts, unedited = np.zeros((2, *shape), np.float32), HeightFacts(), True
        for pieces, found, as_generated in workspace.run(reading):
            facts, unedited = facts + found, unedited and as_generated
            for top, left, planes in pieces:
                for total, piece in zip((heights, missing), planes, strict=False):
                    total[top : top + piece.shape[0], left : left + piece.shape[1]] += piece
        low, high = _checked_range(facts, model.inputs[0] if model.inputs else "The world")
        if facts.voids:
            heights /= np.where(missing < 0.5, 1 - missing, np.float32(np.nan))
        if place.upward < 0:
            heights, low, high = -heights, -high, -low
        upright, flow = np.s_[:: -1 if step_y > 0 else 1, :: -1 if step_x < 0 else 1], None
        if rivers and unedited:
            flow = np.zeros(shape, np.float32)
            traced = workspace.run(tracing, lambda at: Call(rivers.shrunk, samples, shape, *at))
            for (down, across), areas in zip(patches, traced, strict=True):
                flow[down.start : down.stop, across.start : across.stop] = areas
            flow = flow[upright]
        pixel_size = extent[1] / columns
        picture = draw_relief(heights[upright], (rows, columns), pixel_size, low, high, flow)
        encoded = io.BytesIO()
        picture.save(encoded, "PNG", compress_level=4)
        workspace.staged(target).write(encoded.getbuffer())
        return Written(path="", count=picture.width * picture.height, bytes=0)

    return Job(
        lambda _: Plan([reading, tracing], run),
        identity=(model.token, size),
        inputs=model.inputs,
        destination=target,
    )


def _checked_range(facts: HeightFacts, file: Location | str) -> tuple[float, float]:
    low, high = facts.heights.min, facts.heights.max
    if not facts.heights.count:
        raise SplatflowError(f"{file} holds nothing to draw: every sample is no-data.")
    if max(-low, high) > HIGHEST:
        raise SplatflowError(
            f"{file} holds heights from {low:g} to {high:g}, and a preview can draw up to "
            f"{HIGHEST:g}. If those mark missing data, give the samples a height first."
        )
    return low, high


def _shrink(
    blocks: Sequence[tuple[Window, Read]],
    samples: tuple[int, ...],
    pixels: tuple[int, int],
    rivers: Rivers | None,
) -> tuple[list[tuple[int, int, list[Floats]]], HeightFacts, bool]:
    """Return each block's corner, and its share of the pixels' mean height and of their voids.

    Then the facts of the heights, and whether a patch of each block is as the rivers cut it.
    """
    pieces, facts, unedited = [], HeightFacts(), True
    down, across = (count / n for count, n in zip(samples, pixels, strict=True))
    for (rows, columns), read in blocks:
        planes = [values := read()]
        facts += (found := HeightFacts.of(values))
        if max(-found.heights.min, found.heights.max) > HIGHEST:
            break
        if rivers and unedited:
            i, j = len(rows) // 2, len(columns) // 2
            patch = values[i : i + CHECKED_SIDE, j : j + CHECKED_SIDE]
            unedited = rivers.made(patch, rows[i], columns[j])
        if found.voids:
            planes.append(~np.isfinite(values))
            values[planes[1]] = 0
        narrow = [_narrowed(plane, columns.start, across, pixels[1]) for plane in planes]
        small = [_narrowed(plane.T, rows.start, down, pixels[0]).T for plane in narrow]
        pieces.append((int(rows.start / down), int(columns.start / across), small))
    return pieces, facts, unedited


def _narrowed(values: NDArray[np.generic], start: int, pixel: float, pixels: int) -> Floats:
    strips = slices(values, ROWS_PER_STEP)
    return np.concatenate([_shares(strip, start, pixel, pixels) for strip in strips])


def _shares(values: NDArray[np.generic], start: int, pixel: float, pixels: int) -> Floats:
    """Average along the rows by area, where a pixel is `pixel` samples wide: not a whole number."""
    count = values.shape[1]
    numbers = np.arange(int(start / pixel), min(int((start + count) / pixel) + 1, pixels) + 1)
    edges = np.clip(numbers * pixel - start, 0, count)
    inside = np.minimum(edges.astype(np.intp), count - 1)
    totals = np.cumsum(values, axis=1, dtype=np.float64)
    at_edges = totals[:, inside] - values[:, inside] * (inside + 1 - edges)
    return np.asarray(np.diff(at_edges, axis=1) / pixel, np.float32)
