"""The plan of drawing: project every splat into scratch, then sort and blend tile by tile."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, product
from typing import NamedTuple

import numpy as np

from splatflow.core.sizes import MB, batches, ceil_div, packed
from splatflow.engine.calls import Call
from splatflow.engine.plan import Plan, PlanContext, Stage
from splatflow.engine.workspace.workspace import Workspace
from splatflow.formats.splat_values import Array, Block
from splatflow.splats.cloud import Cloud
from splatflow.splats.render import bins
from splatflow.splats.render.bins import Run, Strip, Tiling
from splatflow.splats.render.blend import LARGEST_SIDE, PLANES
from splatflow.splats.render.camera import Camera
from splatflow.splats.render.project import REACH
from splatflow.splats.scan import Scan
from splatflow.splats.scene.sample import Sample
from splatflow.storage.location import Location
from splatflow.storage.requests import requests_to_read, requests_to_write

STRIP_PIXELS = LARGEST_SIDE**2
# A strip's planes, a tile's canvas with two copies, and what is made of the planes.
STRIP_BYTES = 6 * 4 * PLANES * STRIP_PIXELS

_TASKS_PER_SLOT = 8
_FEWEST_HELD, _MOST_HELD = 2**16, 2**20
_MOST_TILES = 4096
# A footprint is copied for each tile that it touches. Tiles grow until the copies are this few.
_MOST_COPIES, _FEW_FOOTPRINTS = 1.3, 10**6
_DENSE_SPLATS_PER_PIXEL = 16

Develop = Callable[[Array], Array]
"""Turns planes into (row, column, value)."""
Trim = Callable[[Array, int, int], None]
"""Blanks some pixels of planes, given their left and top in the picture."""


@dataclass(frozen=True)
class Footprints:
    """A cloud as some cameras see it, in scratch."""

    tiling: Tiling
    folder: Location
    runs: Sequence[Run]

    def strip(self, tiles: range, capacity: int) -> Strip:
        return Strip.of(self.runs, self.tiling, tiles, self.folder, capacity)

    def squares(self, side: int, capacity: int) -> Iterator[list[Strip]]:
        """Yield the strips of each square of the first picture, by rows. Tiles must fit in one."""
        tiling, step = self.tiling, side // self.tiling.side
        for rows, columns in product(batches(tiling.down, step), batches(tiling.across, step)):
            firsts = (row * tiling.across + columns.start for row in rows)
            yield [self.strip(range(at, at + len(columns)), capacity) for at in firsts]


class Patch(NamedTuple):
    """A developed strip, in scratch."""

    file: Location
    left: int
    top: int
    width: int
    height: int


def projecting(
    cloud: Cloud,
    cameras: Sequence[Camera],
    sample: Sample | None,
    context: PlanContext,
) -> Plan[Footprints]:
    """Plan the projection for cameras of one size. Without a sample, it is an outline."""
    scan, mode = Scan(cloud, cloud.variables), str(cloud.attrs.get("render_mode"))
    tiling, expected = tiling_for(cameras, sample, scan.rows)
    least = max(_FEWEST_HELD, tiling.across * tiling.down)
    block_bytes = scan.plan("", 1, context).stages()[-1].task_bytes
    room = (context.budget.task_bytes - block_bytes) // bins.SPILLING_BYTES
    capacity = max(least, min(room, _MOST_HELD, expected))
    tasks = min(_TASKS_PER_SLOT, ceil_div(scan.rows, 2 * _MOST_HELD)) * context.budget.slots
    spilling = scan.plan("Projecting", tasks, context, capacity * bins.SPILLING_BYTES, "drawing")
    size, runs = expected * bins.RECORD_BYTES, ceil_div(expected, capacity) + tasks

    def run(workspace: Workspace) -> Footprints:
        folder = workspace.folder("footprints")
        spilled = spilling.run(workspace, bins.spill, cameras, mode, tiling, capacity, folder)
        return Footprints(tiling, folder, list(chain.from_iterable(spilled)))

    writes = runs * requests_to_write(context.scratch, size // runs)
    return Plan([spilling], run, scratch_bytes=size, requests=writes)


def drawing(
    cloud: Cloud,
    cameras: Sequence[Camera],
    sample: Sample | None,
    develop: Develop,
    context: PlanContext,
    trim: Trim | None = None,
) -> Plan[list[list[Patch]]]:
    """Plan pictures of one size, in one pass over the cloud. Each comes back as its patches."""
    projection, budget = projecting(cloud, cameras, sample, context), context.budget
    expected = projection.scratch_bytes // bins.RECORD_BYTES
    pixels = cameras[0].width * cameras[0].height
    fixed = MB + STRIP_BYTES * min(pixels, STRIP_PIXELS) // STRIP_PIXELS
    capacity = footprints_held(budget.task_bytes - fixed, expected)
    strips = len(cameras) * strips_of(cameras[0])
    requests = requests_to_write(context.scratch) + requests_to_read(context.scratch) * (
        1 + ceil_div(expected, _MOST_HELD)
    )
    stage = Stage(
        "Drawing",
        range(strips),
        fixed + capacity * bins.SORTING_BYTES,
        scratch_bytes=len(cameras) * pixels * develop(blank_planes()).nbytes,
        requests=strips * requests,
        purpose="drawing",
    )

    def run(workspace: Workspace) -> list[list[Patch]]:
        footprints: Footprints = projection.run(workspace)
        tiling, folder = footprints.tiling, workspace.folder("patches")
        tasks = list(_strips(footprints, _TASKS_PER_SLOT * budget.slots))

        def call_for(tiles: range) -> Call:
            strip = footprints.strip(tiles, capacity)
            return Call(_draw, strip, develop, trim, folder / str(tiles.start))

        workspace.run(replace(stage, tasks=tasks), call_for)
        footprints.folder.remove()
        pictures: list[list[Patch]] = [[] for _ in cameras]
        for tiles in tasks:
            patch = Patch(folder / str(tiles.start), *tiling.box(tiles))
            pictures[tiles.start // (tiling.across * tiling.down)].append(patch)
        return pictures

    return Plan([projection, stage], run)


def drawn_alone(
    blocks: Iterator[Block],
    cameras: Sequence[Camera],
    mode: str,
    tiling: Tiling,
    capacity: int,
    develop: Develop,
    folder: Location,
) -> list[list[Patch]]:
    """Do within one task what `drawing` plans."""
    runs = bins.spill(blocks, [0], cameras, mode, tiling, min(capacity, _MOST_HELD), folder)
    footprints, pictures = Footprints(tiling, folder, runs), [list[Patch]() for _ in cameras]
    for tiles in _strips(footprints, 1):
        patch = Patch(folder / f"patch-{tiles.start}", *tiling.box(tiles))
        _draw(footprints.strip(tiles, capacity), develop, None, patch.file)
        pictures[tiles.start // (tiling.across * tiling.down)].append(patch)
    return pictures


def strips_of(camera: Camera) -> int:
    """Return about how many strips, and so patches, a picture has if splats show in all of it."""
    return max(ceil_div(camera.height, 64), camera.width * camera.height // STRIP_PIXELS)


def footprints_held(room: int, expected: int) -> int:
    """Return how many of the `expected` footprints a drawing task sorts at once in `room` bytes."""
    return max(_FEWEST_HELD, min(room // bins.SORTING_BYTES, 4 * _MOST_HELD, expected))


def blank_planes() -> Array:
    """Return the planes of one pixel in which nothing is drawn."""
    return np.array([0, 0, 0, 0, np.nan], np.float32).reshape(PLANES, 1, 1)


class Mosaic(NamedTuple):
    """A developed picture in scratch. It is blank where it has no patch."""

    patches: Sequence[Patch]
    develop: Develop

    def read(self, rows: range, columns: range) -> Array:
        blank = self.develop(blank_planes())
        window = np.empty((len(rows), len(columns), blank.shape[2]), blank.dtype)
        window[:] = blank
        for file, left, top, width, height in self.patches:
            y0, y1 = max(top, rows.start), min(top + height, rows.stop)
            x0, x1 = max(left, columns.start), min(left + width, columns.stop)
            if y0 < y1 and x0 < x1:
                values = np.empty((y1 - y0, width, blank.shape[2]), blank.dtype)
                file.read_into(values, (y0 - top) * values[0].nbytes)
                into = window[y0 - rows.start :, x0 - columns.start :]
                into[: y1 - y0, : x1 - x0] = values[:, x0 - left : x1 - left]
        return window


def assembled(patches: Sequence[Patch], camera: Camera, develop: Develop) -> Array:
    return Mosaic(patches, develop).read(range(camera.height), range(camera.width))


def drawn(strip: Strip, trim: Trim | None) -> Array:
    planes = strip.draw()
    if trim:
        trim(planes, *strip.tiling.box(strip.tiles)[:2])
    return planes


def _draw(strip: Strip, develop: Develop, trim: Trim | None, file: Location) -> None:
    file.write(np.ascontiguousarray(develop(drawn(strip, trim))))


def _strips(footprints: Footprints, tasks: int) -> Iterator[range]:
    """Cut each row of tiles into strips of like work, and leave out those that are empty."""
    tiling = footprints.tiling
    counts = np.zeros(tiling.tiles, np.int64)
    for run in footprints.runs:
        counts += np.diff(run.offsets)
    share, longest = max(int(counts.sum()) // tasks, _FEWEST_HELD), STRIP_PIXELS // tiling.side**2
    sizes = (counts + 1).tolist()
    for row in batches(tiling.tiles, tiling.across):
        for tiles in packed(sizes, share, row, longest):
            if counts[tiles].any():
                yield range(tiles[0], tiles[-1] + 1)


def tiling_for(cameras: Sequence[Camera], sample: Sample | None, rows: int) -> tuple[Tiling, int]:
    """Choose the tiles, which change the work and never a pixel. Also estimate the footprints."""
    width, height = cameras[0].width, cameras[0].height
    side = 64 if rows < _DENSE_SPLATS_PER_PIXEL * width * height else 32
    if sample is None:
        return Tiling(width, height, len(cameras), 256), rows * len(cameras)
    boxes = np.concatenate([_boxes(camera, sample) for camera in cameras])
    face = (width / 2, cameras[0].zoom) if cameras[0].is_face else None
    weight = sample.kept / len(sample.position)
    while True:
        tiling = Tiling(width, height, len(cameras), side, face)
        copies = float((boxes[:, 1] // side - boxes[:, 0] // side + 1).prod(axis=1).sum())
        are_few = copies <= max(_MOST_COPIES * len(boxes), _FEW_FOOTPRINTS / weight)
        if side == LARGEST_SIDE or (are_few and tiling.tiles <= _MOST_TILES):
            return tiling, int((copies + 1) * weight)
        side *= 2


def _boxes(camera: Camera, sample: Sample) -> Array:
    """Return about the pixels that each sampled splat spans: (splat, first or last, x or y)."""
    pixels, zoom = camera.seen(sample.position)
    size = np.array([camera.width, camera.height])
    radius = REACH * np.hypot(np.sqrt(sample.radius * sample.longest) * zoom, 0.5)[:, None]
    radius = radius.clip(max=size.min()) if camera.perspective else radius
    shows = (zoom > 0) & ((pixels + radius > 0) & (pixels - radius < size)).all(axis=1)
    return np.asarray(np.stack([pixels - radius, pixels + radius], 1)[shows].clip(0, size - 1))
