"""The plan of many frames: read the cloud into scratch once, and draw each frame from there.

A task draws its frames one at a time, so memory and scratch do not grow with their number.
"""

import math
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np

from splatflow.core.sizes import MB, ceil_div
from splatflow.engine.calls import Call
from splatflow.engine.plan import Plan, PlanContext, Stage
from splatflow.engine.workspace.workspace import Workspace
from splatflow.formats.splat_values import Array, Block
from splatflow.splats.cloud import WINDOW_ROWS, Cloud
from splatflow.splats.render import bins, panorama
from splatflow.splats.render.drawing import (
    STRIP_BYTES,
    Develop,
    drawn_alone,
    footprints_held,
    tiling_for,
)
from splatflow.splats.render.shot import Still
from splatflow.splats.render.views import evenly
from splatflow.splats.scan import Scan
from splatflow.splats.scene.sample import Sample
from splatflow.splats.sort.records import kept_rows
from splatflow.storage.location import Location
from splatflow.storage.requests import requests_to_read, requests_to_write

_TASKS_PER_SLOT = 4

Keep = Callable[[Iterator[Array], range, Location], Any]
"""Takes some frames' pictures, their numbers and a place in scratch, and stores them."""


@dataclass(frozen=True)
class _StagedCloud:
    files: Sequence[tuple[Location, int]]
    """Each with its rows."""
    shapes: Mapping[str, tuple[int, ...]]
    mode: str

    def blocks(self) -> Iterator[Block]:
        for file, rows in self.files:
            ends = rows * np.cumsum([math.prod(shape) for shape in self.shapes.values()])
            parts = np.split(file.read_into(np.empty(ends[-1], np.float32)), ends[:-1])
            yield {
                name: part.reshape(rows, *shape)
                for (name, shape), part in zip(self.shapes.items(), parts, strict=True)
            }


def filming(
    cloud: Cloud,
    stills: Sequence[Still],
    sample: Sample | None,
    develop: Develop,
    takes: Sequence[range],
    keep_bytes: int,
    context: PlanContext,
) -> Plan[tuple[list[Any], bool]]:
    """Plan frames of one size, with a task for each of `takes`. `run` also takes a `Keep`.

    It returns what that gave for each task, and whether any splat showed.
    """
    scan, first, budget = Scan(cloud, cloud.variables), stills[0], context.budget
    shapes = {name: cloud.columns[name].shape for name in cloud.variables}
    row_bytes = 4 * sum(map(math.prod, shapes.values()))
    staging = scan.plan("Staging", _TASKS_PER_SLOT * budget.slots, context, WINDOW_ROWS * row_bytes)
    expected = max(tiling_for(at.cameras, sample, scan.rows)[1] for at in evenly(stills, 4))
    fixed = MB + keep_bytes + STRIP_BYTES + 2 * WINDOW_ROWS * row_bytes
    fixed += panorama.BAND_BYTES * (first.kind == "panorama")
    capacity = footprints_held(budget.task_bytes - fixed, 2 * expected)
    reads = ceil_div(scan.rows, WINDOW_ROWS)
    stage = Stage(
        "Drawing",
        takes,
        fixed + capacity * bins.SORTING_BYTES,
        scratch_bytes=min(len(takes), budget.slots) * expected * bins.RECORD_BYTES,
        requests=len(stills)
        * (reads + 3 * first.whole.height // 64)
        * requests_to_read(context.scratch),
        purpose=f"drawing frames of {first.whole.width:,}x{first.whole.height:,} pixels",
    )

    def run(workspace: Workspace, keep: Keep) -> tuple[list[Any], bool]:
        staged, folder = workspace.folder("splats"), workspace.folder("frames")
        files = chain.from_iterable(staging.run(workspace, _stage, [*shapes], staged))
        mode = str(cloud.attrs.get("render_mode"))
        splats = _StagedCloud([(staged / name, rows) for name, rows in files], shapes, mode)

        def call_for(take: range) -> Call:
            tiling, _ = tiling_for(stills[take[len(take) // 2]].cameras, sample, scan.rows)
            drawing = splats, stills[take.start : take.stop], tiling, capacity, develop
            return Call(_film, *drawing, keep, take, folder)

        results = workspace.run(stage, call_for)
        return [kept for kept, _ in results], any(shows for _, shows in results)

    writes = reads * requests_to_write(context.scratch)
    return Plan([staging, stage], run, scratch_bytes=scan.rows * row_bytes, requests=writes)


def takes_for(frames: int, tasks: int) -> list[range]:
    """Cut the frames into at most so many runs, of about one length."""
    tasks = min(tasks, frames)
    return [range(at * frames // tasks, (at + 1) * frames // tasks) for at in range(tasks)]


def _stage(
    blocks: Iterator[Block], starts: Sequence[int], names: Sequence[str], folder: Location
) -> list[tuple[str, int]]:
    files: list[tuple[str, int]] = []
    for block in blocks:
        kept = kept_rows(block)
        for rows in (kept[at : at + WINDOW_ROWS] for at in range(0, len(kept), WINDOW_ROWS)):
            files.append((f"{starts[0]}-{len(files)}", len(rows)))
            (folder / files[-1][0]).write(*(np.ascontiguousarray(block[n][rows]) for n in names))
        del block  # Or it is held while the next is read.
    return files


def _film(
    splats: _StagedCloud,
    stills: Sequence[Still],
    tiling: bins.Tiling,
    capacity: int,
    develop: Develop,
    keep: Keep,
    take: range,
    folder: Location,
) -> tuple[Any, bool]:
    shown, own = [], folder / uuid.uuid4().hex

    def pictures() -> Iterator[Array]:
        for still in stills:
            view = still.cameras, splats.mode, tiling
            patches = drawn_alone(splats.blocks(), *view, capacity, develop, own)
            shown.append(any(patches))
            yield still.picture(patches, develop)

    try:
        return keep(pictures(), take, folder / str(take.start)), any(shown)
    finally:
        own.remove()
