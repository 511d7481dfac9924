"""Sketches of the steps that take or give a terrain."""

from dataclasses import replace
from functools import partial

import dask.array as da
import xarray as xr

from splatflow.engine.dask_arrays import inputs_of
from splatflow.pipeline.costs import Reading, cost_of_terrain
from splatflow.pipeline.sketch import Scene, Sketch
from splatflow.pipeline.steps import Step
from splatflow.storage.location import Location
from splatflow.terrain.exports.write import plan_terrain
from splatflow.terrain.store import SHARD_SIDE

_MADE_UP_SIDE = 257


def unknown(note: str = "") -> Sketch:
    heights = xr.DataArray(da.zeros((_MADE_UP_SIDE, _MADE_UP_SIDE), dtype="i2"), dims=("y", "x"))
    return Sketch(heights, known=False, note=note)


def sketch(step: Step, scene: Scene) -> Sketch:
    if step.function == "open_terrain":
        found = _open(step, scene)
    elif step.function == "write_terrain":
        found = _write(step, scene.inputs[0])
    else:
        source = scene.inputs[0] if scene.inputs else Sketch()
        value = step.call([each.value for each in scene.inputs])
        found = Sketch(value, known=source.known, reading=source.reading)
    sides = " x ".join(f"{side:,}" for side in reversed(found.value.shape))
    return replace(found, size=f"{sides} samples") if found.known else found


def _writes_a_store(step: Step) -> bool:
    return step.function == "write_terrain" and step.destination.name.lower().endswith(".zarr")


def _open(step: Step, scene: Scene) -> Sketch:
    scene.check_writers(_writes_a_store, "a terrain store")
    reading = Reading(requests_per_block=int(not Location.of(step.reads[0]).is_local))
    if not scene.writers:
        reason = scene.why_unreadable(step.reads)
        return unknown(reason) if reason else Sketch(step.call([]), reading=reading)
    if not (written := scene.writers[0][1]).known:
        return unknown()
    heights = da.zeros(written.value.shape, dtype=written.value.dtype, chunks=SHARD_SIDE)
    return Sketch(written.value.copy(data=heights), reading=reading)


def _write(step: Step, source: Sketch) -> Sketch:
    # A window cannot be checked against a size that is made up.
    options = {k: v for k, v in step.options.items() if source.known or k != "window"}
    plan = plan_terrain(source.value, **options)
    last = plan.export.destination
    return Sketch(
        plan.source.field,
        known=source.known,
        targets=[last, *(last.parent / name for name in plan.export.companions)],
        files_read=inputs_of(source.value),
        cost=partial(cost_of_terrain, plan, reading=source.reading),
    )
