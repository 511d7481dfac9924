"""Write the splats' centres and colours as LAS 1.4, or as LAZ whose chunks are made in parallel."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import NamedTuple

import numpy as np

from splatflow.core import progress
from splatflow.core.written import Written
from splatflow.engine.job import Job
from splatflow.engine.plan import Plan, PlanContext, surveyed
from splatflow.engine.workspace.joining import joining
from splatflow.engine.workspace.workspace import Workspace
from splatflow.formats.las.encode import CHUNK_ROWS, ChunkTally, LasLayout, lazrs
from splatflow.formats.las.projection import wkt_of
from splatflow.formats.splat_values import Array, Block
from splatflow.splats.cloud import ENVIRONMENT, Cloud
from splatflow.splats.frames import frame_of
from splatflow.splats.quantities import colour_in
from splatflow.splats.scene.sample import Sample, sampled_names, sampling, trimmed
from splatflow.splats.sort.arrange import Arrangement, Sink
from splatflow.splats.sort.records import Lossless, Rows
from splatflow.splats.writers.conventions import with_z_up
from splatflow.splats.writers.points.extras import ExtraColumn, extra_columns
from splatflow.storage.location import Location
from splatflow.storage.pieces import Span, spilled
from splatflow.storage.requests import requests_to_write

_FAINT = 0.1
# A huge splat passes both: so many times the median size, and this share of the scene's width.
_HUGE, _HUGE_SHARE = 10.0, 0.005
_COARSEST_STEP, _STEPS_ACROSS, _MOST_STEPS = 0.001, 1e5, 2**31 - 2
_WORK_BYTES_PER_ROW = 160
# What LAZ makes of a record's own fields.
_USUAL_LAZ_BYTES = 10


class _Grid(NamedTuple):
    """What the file's whole numbers count from, among the positions, and in what steps."""

    middle: Array
    step: float
    largest: float
    """The size past which a splat is huge."""

    @classmethod
    def of(cls, sample: Sample | None, origin: Array) -> "_Grid":
        if sample is None:
            return cls(np.zeros(3), _COARSEST_STEP, math.inf)
        low, high = trimmed(sample.position, 0.05)
        width = float(np.linalg.norm(high - low)) or 100.0
        step = min(10.0 ** math.floor(math.log10(width / _STEPS_ACROSS)), _COARSEST_STEP)
        step = max(step, 10.0 ** math.ceil(math.log10(10 * width / _MOST_STEPS)))
        unit = max(1000 * step, 1.0) if step >= 1e-8 else 1000 * step
        middle = np.round(((low + high) / 2 + origin) / unit) * unit - origin
        return cls(middle, step, max(_HUGE * np.median(sample.longest), _HUGE_SHARE * width))

    def steps(self, position: Array) -> Array:
        return np.asarray((position - self.middle) / self.step)


def write(
    cloud: Cloud, destination: Location, order: str | None = None, all_splats: bool = False
) -> Job[Written]:
    is_laz, cloud = destination.name.lower().endswith(".laz"), with_z_up(cloud)
    extras, crs = extra_columns(cloud, "LAS"), frame_of(cloud).crs
    layout = LasLayout.of({name: column.dtype for name, column in extras.items()})
    wkt, origin = crs and wkt_of(crs), np.array(cloud.origin or (0.0, 0.0, 0.0))
    order, row_bytes = order or ("morton" if is_laz else "keep"), layout.dtype.itemsize
    sink = Sink(
        Lossless.of(cloud.columns, ["position", "sh_dc", *cloud.extras]),
        granule=CHUNK_ROWS if is_laz else 1,
        row_bytes=row_bytes,
        fixed_bytes=min(CHUNK_ROWS, cloud.count) * (_WORK_BYTES_PER_ROW + 3 * row_bytes),
    )
    if is_laz:
        lazrs()
        row_bytes -= 36 - _USUAL_LAZ_BYTES

    def writing(rows: Arrangement, grid: _Grid, context: PlanContext) -> Plan[Written]:
        size, spans = rows.count * row_bytes, rows.spans()
        encoding = rows.ranges(
            "Encoding",
            scratch_bytes=size,
            requests=sum(requests_to_write(context.scratch, len(at) * row_bytes) for at in spans),
            gil_bound=is_laz and all(at.is_local for at in (context.scratch, *cloud.inputs)),
        )
        file = joining(destination, size, len(spans), context)

        def run(workspace: Workspace) -> Written:
            folder = workspace.folder("encoded")
            done = encoding.run(workspace, _encode, layout, extras, grid, is_laz, folder)
            rows.discard_runs()
            pieces, *lists = zip(*done, strict=True)
            tallies, sizes = ([*chain(*each)] for each in lists)
            before, after = layout.around(
                rows.count, tallies, grid.step, origin + grid.middle, wkt, sizes if is_laz else ()
            )
            file.run(workspace, [before, *pieces, after])
            return _counted(rows.written(), cloud, grid)

        return Plan([encoding, file], run)

    def plan(context: PlanContext) -> Plan[Written]:
        def then(sample: Sample | None) -> Plan[Written]:
            grid = _Grid.of(sample, origin)
            rows = Arrangement(_as_points(cloud, grid, all_splats), order, sink)
            return rows.plan(context, partial(writing, rows, grid))

        return surveyed(sampling(cloud, context), then)

    rows = Arrangement(cloud, order, sink)
    identity = rows.identity, cloud.kept_blocks(sampled_names(cloud)).name
    return Job(plan, identity=identity, inputs=cloud.inputs, destination=destination)


def _as_points(cloud: Cloud, grid: _Grid, all_splats: bool) -> Cloud:
    """Return the cloud without the splats that are no points of a surface."""
    masks = {"invalid": cloud.mapped(_is_valid, ["position", "sh_dc"], bool)}
    if not all_splats:
        if cloud.has(ENVIRONMENT):
            masks["environment"] = cloud.mapped(_is_in_scene, [ENVIRONMENT], bool)
        masks["faint"] = cloud.mapped(_is_solid, ["opacity_logit"], bool)
        masks["huge"] = cloud.mapped(partial(_is_small, grid.largest), ["log_scale"], bool)
    masks["far"] = cloud.mapped(partial(_is_in_range, grid), ["position"], bool)
    for name, mask in masks.items():
        cloud = cloud.narrowed(mask, name)
    return cloud


def _counted(written: Written, cloud: Cloud, grid: _Grid) -> Written:
    asked = {*cloud.dropped, *(each.name for each in cloud.filters)}
    dropped = {name: count for name, count in written.dropped.items() if count or name in asked}
    if dropped.keys() - asked & {"faint", "huge"}:
        progress.note_once(
            f"Left out splats with an opacity under {_FAINT} or a size over {grid.largest:.2g}. "
            "--all-splats keeps them."
        )
    return replace(written, dropped=dropped)


def _in_every_column(passes: Array) -> Array:
    # Several times as fast as `all` along so short an axis.
    return np.asarray(passes[:, 0] & passes[:, 1] & passes[:, 2])


def _is_valid(block: Block) -> Array:
    return _in_every_column(np.isfinite(block["position"]) & np.isfinite(block["sh_dc"]))


def _is_in_scene(block: Block) -> Array:
    return np.logical_not(block[ENVIRONMENT])


def _is_solid(block: Block) -> Array:
    return np.asarray(block["opacity_logit"] >= math.log(_FAINT / (1 - _FAINT)))


def _is_small(largest: float, block: Block) -> Array:
    return _in_every_column(block["log_scale"] <= math.log(largest))


def _is_in_range(grid: _Grid, block: Block) -> Array:
    x, y, z = (abs(block["position"][:, at] - grid.middle[at]) for at in range(3))
    return np.asarray(np.maximum(np.maximum(x, y), z) <= _MOST_STEPS * grid.step)


def _encode(
    rows: Rows,
    layout: LasLayout,
    extras: Mapping[str, ExtraColumn],
    grid: _Grid,
    is_laz: bool,
    folder: Location,
) -> tuple[Span, list[ChunkTally], list[int]]:
    """Return a range's bytes in scratch, and the tally and the size of each of its chunks."""
    chunks, tallies = [], []
    for start in range(0, len(rows), CHUNK_ROWS):
        block = rows.block(start, start + CHUNK_ROWS)
        values = {name: column.of(block) for name, column in extras.items()}
        records = layout.records(grid.steps(block["position"]), colour_in(block), values)
        tallies.append(ChunkTally.of(records))
        chunks.append(layout.chunk(records) if is_laz else records.view(np.uint8))
    return spilled(folder / str(rows.start), *chunks), tallies, [len(at) for at in chunks]
