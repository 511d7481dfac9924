"""A picture of a terrain store of any size."""

import io
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from splatflow.core import arguments
from splatflow.core.errors import SplatflowError
from splatflow.core.resources import Resources
from splatflow.core.sizes import MB
from splatflow.core.written import Written
from splatflow.engine.calls import Call
from splatflow.engine.job import Job
from splatflow.engine.plan import Plan, Stage
from splatflow.engine.workspace.workspace import Workspace
from splatflow.storage.address import PathLike
from splatflow.storage.location import Location
from splatflow.storage.store import Shard
from splatflow.terrain.field import placement_of
from splatflow.terrain.relief import draw_relief
from splatflow.terrain.store import field_of, open_terrain_store, shard_window

Floats = NDArray[np.float32]

HIGHEST = 1e15  # so that squared slopes fit in float32
SHARDS_PER_TASK = 4
ROWS_PER_STEP = 128
DRAWING_BYTES_PER_PIXEL = 24


def preview_terrain(
    path: PathLike,
    destination: PathLike,
    *,
    size: int = 1024,
    resources: Resources | None = None,
    overwrite: bool = False,
) -> Written:
    """Draw a shaded map, `size` pixels along its longer side, with a legend to its right."""
    size = arguments.whole_number("size", size, 16, 8192)
    target = Location.of(destination)
    store = open_terrain_store(path)
    field, spec = field_of(store), store.specs["height"]
    low, high = store.details["min"], store.details["max"]
    if max(-low, high) > HIGHEST:
        raise SplatflowError(
            f"{store.root} holds heights from {low:g} to {high:g}, and a preview can draw up to "
            f"{HIGHEST:g}. If those mark missing data, give the samples a height first."
        )
    step_x, step_y = placement_of(field).ground_steps(spec.shape[0])
    extent = abs(step_y) * spec.shape[0], abs(step_x) * spec.shape[1]
    rows, columns = (max(round(size * side / max(extent)), 1) for side in extent)
    shape = min(rows, spec.shape[0]), min(columns, spec.shape[1])
    shards = [store.shard("height", index) for index in np.ndindex(spec.grid)]
    batches = [shards[at : at + SHARDS_PER_TASK] for at in range(0, len(shards), SHARDS_PER_TASK)]
    shard_bytes = 2 * spec.shard[0] * spec.shard[1] * field.dtype.itemsize + 16 * MB
    drawing_bytes = DRAWING_BYTES_PER_PIXEL * rows * columns + 16 * MB
    stage = Stage("Reading", batches, shard_bytes, purpose=f"a preview of {size:,} pixels")

    def run(workspace: Workspace) -> Written:
        workspace.budget.require(drawing_bytes, stage.purpose)
        heights = np.zeros(shape, np.float32)
        for pieces in workspace.run(stage, lambda batch: Call(_shrink, batch, shape)):
            for top, left, piece in pieces:
                heights[top : top + piece.shape[0], left : left + piece.shape[1]] += piece
        north_up = heights[:: -1 if step_y > 0 else 1, :: -1 if step_x < 0 else 1]
        picture = draw_relief(north_up, (rows, columns), extent[1] / columns, low, high)
        encoded = io.BytesIO()
        picture.save(encoded, "PNG", compress_level=4)
        workspace.staged(target).write(encoded.getbuffer())
        return Written(path="", count=picture.width * picture.height, bytes=0)

    job = Job(
        lambda _: Plan([stage], run),
        identity=(store.token, size),
        inputs=[store.root],
        destination=target,
    )
    return job.run(resources, overwrite)


def _shrink(shards: Sequence[Shard], shape: tuple[int, int]) -> list[tuple[int, int, Floats]]:
    """Return each shard's share of the mean height of the pixels under it, and their corner."""
    pieces = []
    for shard in shards:
        values, (rows, columns) = shard(), shard_window(shard.spec, shard.index)
        down, across = (samples / n for samples, n in zip(shard.spec.shape, shape, strict=True))
        narrow = np.concatenate(
            [
                _shares(values[at : at + ROWS_PER_STEP], columns.start, across, shape[1])
                for at in range(0, len(rows), ROWS_PER_STEP)
            ]
        )
        small = np.concatenate(
            [
                _shares(narrow.T[at : at + ROWS_PER_STEP], rows.start, down, shape[0])
                for at in range(0, narrow.shape[1], ROWS_PER_STEP)
            ]
        )
        pieces.append((int(rows.start / down), int(columns.start / across), small.T))
    return pieces


def _shares(values: NDArray[np.generic], start: int, pixel: float, pixels: int) -> Floats:
    """Average along the rows by area, where a pixel is `pixel` samples wide: not a whole number."""
    count = values.shape[1]
    numbers = np.arange(int(start / pixel), min(int((start + count) / pixel) + 1, pixels) + 1)
    edges = np.clip(numbers * pixel - start, 0, count)
    inside = np.minimum(edges.astype(np.intp), count - 1)
    totals = np.cumsum(values, axis=1, dtype=np.float64)
    at_edges = totals[:, inside] - values[:, inside] * (inside + 1 - edges)
    return np.asarray(np.diff(at_edges, axis=1) / pixel, np.float32)
