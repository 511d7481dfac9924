"""`decimate`: fewer splats that draw the same picture."""

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from splatflow.core.arguments import number, switch, whole_number
from splatflow.core.errors import SplatflowError, warn
from splatflow.core.resources import Resources
from splatflow.core.sizes import ceil_div, cut
from splatflow.core.tokens import token
from splatflow.engine.job import Job
from splatflow.engine.plan import Plan, PlanContext
from splatflow.engine.workspace.workspace import Workspace
from splatflow.place.axes import checked_axis
from splatflow.splats.cloud import WINDOW_ROWS, Cloud, rows_per_block, splat_bytes
from splatflow.splats.datasets import from_dataset, to_dataset
from splatflow.splats.levels.moments import merge_groups
from splatflow.splats.levels.pairing import choose_groups
from splatflow.splats.levels.shapes import shapes_of
from splatflow.splats.levels.table import SplatTable
from splatflow.splats.levels.windows import Cell, RecordSpan, merging_sink, read_pieces
from splatflow.splats.sort.arrange import Arrangement
from splatflow.splats.sort.records import Lossless, Rows
from splatflow.splats.validity import valid_mask
from splatflow.storage.location import Location
from splatflow.storage.requests import requests_to_read, requests_to_write

if TYPE_CHECKING:
    import xarray as xr

_UNMERGEABLE = "invalid splats"
# A target that would leave a window fewer splats is reached in passes, each over new windows.
_LEAST_PER_WINDOW = 256
# Refitting draws at most this many splats for each that it keeps. More would add time, and no gain.
_MOST_DRAWN = 16


def decimate(
    cloud: "xr.Dataset",
    *,
    count: int | None = None,
    fraction: float | None = None,
    refit: bool = False,
    up: str | None = None,
    resources: Resources | None = None,
) -> "xr.Dataset":
    """Merge similar neighbours until exactly `count` splats, or `fraction` of them, remain.

    A merged splat has the mean, covariance and colour of those that it replaces, and covers what
    they did. Invalid splats are dropped first. The work is done by this call, and the result
    waits in scratch for as long as the returned cloud lives.

    Args:
        cloud: Any Dataset of the cloud schema. Only its kept splats count.
        count: The number of splats to end with. Give this or `fraction`.
        fraction: The share to end with: above 0, and at most 1.
        refit: Then adjust the merged splats until they draw the original's pictures. That takes
            about three minutes of one processor for each million that remain.
        up: The axis that points up, for the views of refitting. By default it is the cloud's own,
            or else a guess.
        resources: The memory, workers and scratch to use. They never change the result.

    >>> cloud = splatflow.open_cloud("scan.ply")
    >>> splatflow.decimate(cloud, count=500).sizes["splat"]
    500
    """
    job = decimation_job(from_dataset(cloud), count=count, fraction=fraction, refit=refit, up=up)
    return to_dataset(job.run(resources))


def decimation_job(
    cloud: Cloud,
    *,
    count: int | None = None,
    fraction: float | None = None,
    refit: bool = False,
    up: str | None = None,
) -> Job[Cloud]:
    effort, axis = float(switch("refit", refit)), None if up is None else checked_axis(up)
    return reducing(cloud, count=count, fraction=fraction, effort=effort, up=axis)


def reducing(
    cloud: Cloud,
    *,
    count: int | None = None,
    fraction: float | None = None,
    effort: float = 0.0,
    up: str | None = None,
) -> Job[Cloud]:
    """`effort` is the share of the usual work of refitting to do."""
    if (count is None) == (fraction is None):
        raise SplatflowError("decimate needs either a count or a fraction, and not both.")
    if count is None and not 0 < (share := number("The fraction", fraction, positive=True)) <= 1:
        raise SplatflowError(
            f"Cannot decimate to {100 * share:g}% of a cloud: the most is 100%, a fraction of 1."
        )
    if count is not None and whole_number("The count to decimate to", count, 1) and cloud.exact:
        target_count(cloud.count, count, None)
    valid = cloud.narrowed(valid_mask(cloud), _UNMERGEABLE)
    sink = merging_sink(cloud, copies=2, with_environment=True)
    rows = Arrangement(valid, "morton", sink, expects_drops=bool(cloud.filters))
    name = token("decimate", rows.identity, count, fraction, *[effort, up] * bool(effort))

    def expected_count() -> int:
        return max(1, round(rows.count * float(fraction or 0))) if count is None else int(count)

    def passes() -> tuple[int, int]:
        """Return the count that this pass reaches, and the last."""
        target = target_count(rows.count, count, fraction) if rows.is_counted else expected_count()
        if rows.count > WINDOW_ROWS and target * WINDOW_ROWS < rows.count * _LEAST_PER_WINDOW:
            return 2 * rows.count * _LEAST_PER_WINDOW // WINDOW_ROWS, target
        return target, target

    def stand_in(splats: int, scratch: Location) -> Cloud:
        windows = ceil_div(rows.count, WINDOW_ROWS)
        blocks = ceil_div(windows, _windows_per_block(cloud, ceil_div(splats, windows)))
        reads = requests_to_read(scratch) * windows / blocks
        return cloud.stand_in(cut(splats, ceil_div(splats, blocks)), requests=reads)

    def plan(context: PlanContext) -> Plan[Cloud]:
        reached, target = passes()
        refits = bool(effort) and reached == target and (target < rows.count or not rows.is_counted)
        drawn, windows = min(rows.count, _MOST_DRAWN * target), ceil_div(rows.count, WINDOW_ROWS)
        merging = rows.ranges(
            "Merging",
            scratch_bytes=(reached + drawn * refits) * 4 * sink.layout.words,
            requests=windows * requests_to_write(context.scratch),
        )
        fitting = Plan([], lambda _, cells: cells)
        if refits:
            from splatflow.splats.levels.refit.pieces import Refitter

            assert isinstance(sink.layout, Lossless)
            refitter = Refitter(sink.layout, effort, shares_counts=True)
            fitting = refitter.plan(valid, (drawn, target), windows, context, up)

        def again(merged: Cloud) -> Plan[Cloud]:
            if reached == target:
                return Plan([], lambda _: merged)
            return reducing(merged, count=target, effort=effort, up=up).plan(context)

        def run(workspace: Workspace) -> Cloud:
            folder = workspace.folder("merged")
            ranges = merging.run(workspace, _merge_windows, reached, rows.count, refits, folder)
            rows.discard_runs()
            cells = fitting.run(workspace, [cell for cells in ranges for cell in cells])
            spans = [cell.merged for cell in cells]
            return workspace.execute(again(_merged(cloud, rows, spans, name, workspace)))

        return Plan([merging, fitting, again(stand_in(reached, context.scratch))], run)

    def expected(scratch: Location) -> Cloud:
        return replace(stand_in(expected_count(), scratch), exact=cloud.is_counted or bool(count))

    return Job(
        partial(rows.plan, then=plan),
        identity=name,
        inputs=cloud.inputs,
        expected=expected,
        sorts=rows.sorts,
    )


def _merged(
    cloud: Cloud, rows: Arrangement, spans: list[RecordSpan], name: str, workspace: Workspace
) -> Cloud:
    """Return the merged windows as a cloud, with blocks of about the usual length."""
    dropped = dict(rows.dropped)
    if invalid := dropped.pop(_UNMERGEABLE):
        warn(f"Dropped {invalid:,} invalid splats, which cannot be merged.")
        dropped["invalid"] = dropped.get("invalid", 0) + invalid
    if cloud.extras:
        warn(f"Left out {', '.join(cloud.extras)}: extra variables cannot be merged.")
    dropped["decimate"] = dropped.get("decimate", 0) + rows.count - sum(s.rows for s in spans)
    step, layout = _windows_per_block(cloud, max(span.rows for span in spans)), rows.sink.layout
    assert isinstance(layout, Lossless)
    groups = (spans[start : start + step] for start in range(0, len(spans), step))
    parts = [(sum(s.rows for s in group), partial(read_pieces, group, layout)) for group in groups]
    source = {"inputs": [*cloud.inputs, workspace.scratch], "keeps": workspace.folders}
    merged = Cloud.of(name, parts, cloud.coeffs, cloud.origin, cloud.attrs, **source)
    return replace(merged.also_reading(*cloud.optional), dropped=dropped, outlines=cloud.outlines)


def _windows_per_block(cloud: Cloud, window_rows: int) -> int:
    return max(1, rows_per_block(splat_bytes(cloud.coeffs)) // window_rows)


def target_count(total: int, count: int | None, fraction: float | None) -> int:
    """Return how many of `total` splats a checked target leaves, or refuse it."""
    target = round(total * float(fraction or 0)) if count is None else int(count)
    if not 1 <= target <= total:
        raise SplatflowError(
            f"Cannot decimate {total:,} splats to {target:,}: choose a target from 1 to {total:,}."
        )
    return target


def _merge_windows(
    rows: Rows, target: int, total: int, refits: bool, folder: Location
) -> list[Cell]:
    cells = []
    for start in range(0, len(rows), WINDOW_ROWS):
        splats = SplatTable.from_rows(rows, start, start + WINDOW_ROWS)
        first, held = rows.start + start, len(splats)
        # Rounding the running total down meets the target, and leaves even a short last window one.
        count = (first + held) * target // total - first * target // total
        drawn, file = (
            min(held, _MOST_DRAWN * count) * refits,
            folder / f"window-{first // WINDOW_ROWS}",
        )
        parts, box = [_fewer(splats, count)], np.zeros((2, 3))
        if refits:
            box = shapes_of(parts[0]).box
            parts.append(_fewer(splats, drawn) if drawn < held else splats)
        file.write(*[part.records for part in parts])
        cells.append(Cell(RecordSpan(file, count, drawn), RecordSpan(file, 0, count), box))
        del splats, parts
    return cells


def _fewer(splats: SplatTable, count: int) -> SplatTable:
    shapes = shapes_of(splats).table
    return merge_groups(splats, shapes, choose_groups(shapes, count), count)
