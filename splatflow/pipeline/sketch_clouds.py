"""Sketches of the steps that take or give a splat cloud."""

import uuid
import warnings
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

import xarray as xr

from splatflow.core.errors import SplatflowWarning
from splatflow.engine.dask_arrays import inputs_of
from splatflow.lod.names import REPORT_NAME, STATS_NAME
from splatflow.pipeline.costs import Cost, Reading, Setting, cost_of_arranging, cost_of_writing
from splatflow.pipeline.sharing import writes_morton_store
from splatflow.pipeline.sketch import Scene, Sketch
from splatflow.pipeline.steps import Step, writes_to
from splatflow.splats.blocks import cloud_from_parts, source_if_unedited
from splatflow.splats.edits.filters import drop_invalid
from splatflow.splats.merge import merge_clouds
from splatflow.splats.schema import coeffs_in, origin_of, splat_variables
from splatflow.splats.sort.records import Lossless
from splatflow.splats.sort.sizing import WINDOW_ROWS, rows_per_block
from splatflow.splats.sources.store import StoredCloud, morton_counts
from splatflow.splats.writers.common import Options
from splatflow.splats.writers.write import writer_for
from splatflow.storage.location import Location, MissingError


def unknown(note: str = "") -> Sketch:
    # One full window: no option is refused for this size that a larger cloud would allow.
    parts = [(WINDOW_ROWS, _never_read)]
    cloud = cloud_from_parts(uuid.uuid4().hex, parts, 15, inputs=())
    return Sketch(cloud, known=False, note=note)


def sketch(step: Step, scene: Scene) -> Sketch:
    special = {
        "open_cloud": _open,
        "decimate": _decimate,
        "drop_floaters": _drop_floaters,
        "write_cloud": _write,
    }
    known = all(source.known for source in scene.inputs)
    with warnings.catch_warnings():
        if not known:
            warnings.simplefilter("ignore", SplatflowWarning)
        found = special.get(step.function, _edit)(step, scene)
    if not (known and found.known):
        return replace(found, known=False)
    rows = found.value.sizes["splat"]
    return replace(found, size=f"{'' if found.exact else 'at most '}{rows:,} splats")


def _never_read() -> NoReturn:
    raise AssertionError("A stand-in was computed.")


def _stand_in(like: xr.Dataset, rows: int) -> xr.Dataset:
    step = rows_per_block(4 * Lossless.of(like, splat_variables(like)).words)
    parts = [(min(step, rows - start), _never_read) for start in range(0, rows, step)]
    return cloud_from_parts(
        uuid.uuid4().hex,
        parts,
        coeffs_in(like),
        inputs=(),
        origin=origin_of(like),
        attrs=like.attrs,
    )


def _open(step: Step, scene: Scene) -> Sketch:
    from splatflow.splats.sources.open import sketch_cloud

    scene.check_writers(lambda writer: writer.function == "write_cloud", "a splat cloud")
    paths = _paths_of_others(step, scene)
    if reason := scene.why_unreadable(paths):
        return unknown(reason)
    parts = [_reopened(writer, written, step) for writer, written in scene.writers]
    cost = None
    if paths or not parts:
        cloud, staging = sketch_cloud(paths, level=step.options.get("level"))
        is_remote = not all(location.is_local for location in inputs_of(cloud))
        is_store = source_if_unedited(cloud, StoredCloud, ["position"]) is not None
        requests = is_remote * (len(splat_variables(cloud)) if is_store else 1)
        parts.append(Sketch(cloud, reading=Reading(morton_counts(cloud) is not None, requests)))
        cost = partial(_cost_of_staging, staging) if staging else None
    return replace(parts[0] if len(parts) == 1 else _merged(parts), cost=cost)


def _paths_of_others(step: Step, scene: Scene) -> list[str]:
    """Return what a step opens, less what this pipeline writes."""
    paths = []
    for path in step.reads:
        writers = [writer for writer, _ in scene.writers if writes_to(path, step, writer)]
        location = Location.of(path)
        if not writers:
            paths.append(path)
        elif location.is_local or scene.contact:
            try:
                matches = [match.url for match in location.matches()]
            except MissingError:
                continue
            paths += [m for m in matches if not any(writes_to(m, step, w) for w in writers)]
    return paths


def _cost_of_staging(staging: list[Any], setting: Setting) -> Cost:
    tasks, peaks, sizes = zip(*staging, strict=True)
    setting.budget.require(max(peaks), "unpacking")
    return Cost({"Unpacking": sum(tasks)}, max(peaks), scratch_bytes=sum(sizes))


def _reopened(writer: Step, written: Sketch, reader: Step) -> Sketch:
    if not written.known:
        return unknown()
    cloud = _stand_in(written.value, written.value.sizes["splat"])
    is_store = writer.destination.name.lower().endswith(".zarr")
    requests = (not writer.destination.is_local) * (len(splat_variables(cloud)) if is_store else 1)
    exact = written.exact and not reader.options.get("level")
    return Sketch(cloud, exact=exact, reading=Reading(writes_morton_store(writer), requests))


def _merged(parts: list[Sketch]) -> Sketch:
    if not all(part.known for part in parts):
        return unknown()
    return Sketch(
        merge_clouds([part.value for part in parts]),
        exact=all(part.exact for part in parts),
        reading=Reading(False, max(part.reading.requests_per_block for part in parts)),
    )


def _edit(step: Step, scene: Scene) -> Sketch:
    if step.function == "merge_clouds":
        return _merged(scene.inputs)
    source = scene.inputs[0]
    cloud = step.call([source.value])
    return Sketch(
        cloud,
        exact=source.exact and "keep" not in cloud.variables,
        reading=replace(source.reading, in_morton_order=_keeps_order(source, cloud)),
    )


def _keeps_order(source: Sketch, cloud: xr.Dataset) -> bool:
    unmoved = cloud.position.data is source.value.position.data
    return source.reading.in_morton_order and unmoved and "keep" not in cloud.variables


def _decimate(step: Step, scene: Scene) -> Sketch:
    from splatflow.splats.levels.decimation import arrangement_for, check_target, target_count

    source, count, fraction = (
        scene.inputs[0],
        step.options.get("count"),
        step.options.get("fraction"),
    )
    check_target(count, fraction)
    if not source.known:
        return replace(unknown(), sorts=True, cost=lambda _: Cost())
    rows = target_count(source.value.sizes["splat"], count, fraction)

    def cost(setting: Setting) -> Cost:
        arrangement, remote = arrangement_for(source.value), setting.scratch_is_remote(None)
        found = cost_of_arranging(arrangement, "Merging", setting, source.reading, remote=remote)
        return found.followed_by({}, 0, rows * 4 * arrangement.sink.layout.words)

    return Sketch(
        _stand_in(source.value, rows),
        exact=source.exact or count is not None,
        sorts=not source.reading.in_morton_order,
        cost=cost,
    )


def _drop_floaters(step: Step, scene: Scene) -> Sketch:
    from splatflow.splats.edits.floaters import arrangement_for, check_strength, outline

    source = scene.inputs[0]
    if "strength" in step.options:
        check_strength(step.options["strength"])

    def cost(setting: Setting) -> Cost:
        arrangement, remote = arrangement_for(source.value), setting.scratch_is_remote(None)
        found = cost_of_arranging(arrangement, "Indexing", setting, source.reading, remote=remote)
        later, task_bytes, scratch_bytes = outline(source.value, setting.budget)
        setting.budget.require(task_bytes, "finding floaters")
        return found.followed_by(later, task_bytes, scratch_bytes)

    # Any mask will do as a stand-in. Its own sort holds only positions, so it shares with none.
    reading = replace(source.reading, in_morton_order=False)
    return Sketch(drop_invalid(source.value), exact=False, reading=reading, cost=cost)


def _write(step: Step, scene: Scene) -> Sketch:
    source, destination = scene.inputs[0], step.destination
    given = {name: value for name, value in step.options.items() if value is not False}
    del given["destination"]
    options = Options(**given)
    arrangement, _ = writer_for(destination, options).estimate(source.value, options)
    audit = [destination.parent / name for name in (STATS_NAME, REPORT_NAME) if options.statistics]
    return Sketch(
        source.value,
        exact=source.exact,
        sorts=arrangement.sorts and not source.reading.in_morton_order,
        targets=[destination, *audit],
        files_read=inputs_of(source.value),
        cost=partial(
            cost_of_writing,
            source.value,
            destination,
            options,
            reading=source.reading,
            exact=source.exact,
        ),
    )
