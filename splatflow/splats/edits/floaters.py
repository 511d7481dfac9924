"""`drop_floaters`: find isolated splats by an exact neighbour search, out of core.

Positions are sorted and saved as windows of the Morton order. Most splats find enough neighbours
in their own window. The rest search every window that could hold a closer one, so windows leave
no seams, and a task holds only two at a time.
"""

from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from splatflow.core.arguments import number
from splatflow.core.resources import Resources
from splatflow.core.sizes import batches, ceil_div
from splatflow.core.summary import LogHistogram
from splatflow.core.tokens import token
from splatflow.engine.budget import Budget
from splatflow.engine.calls import Call
from splatflow.engine.columns import Source, mapped, per_block
from splatflow.engine.job import Job
from splatflow.engine.plan import Plan, PlanContext, Stage
from splatflow.engine.workspace.workspace import Workspace
from splatflow.formats.splat_values import Array
from splatflow.formats.strided import gather
from splatflow.splats.cloud import WINDOW_ROWS, Cloud
from splatflow.splats.datasets import on_datasets
from splatflow.splats.edits import isolation
from splatflow.splats.edits.gate import gated
from splatflow.splats.edits.neighbours import (
    NEIGHBOURS,
    OUTLINE_BOXES,
    BoxTree,
    Neighbours,
    plainly_crowded,
)
from splatflow.splats.quantities import scale_in
from splatflow.splats.sort.arrange import Arrangement, Sink
from splatflow.splats.sort.records import Lossless, Rows
from splatflow.storage.location import Location
from splatflow.storage.requests import requests_to_read

_SAMPLED_GAPS, _SPARSEST_SAMPLE = 16_384, 256
_SEARCHES_PER_SLOT, _MOST_WINDOWS_PER_SEARCH = 8, 32
_ROWS_PER_BITMAP = 2**24
# Every point of a window may be a query, with its neighbours held twice while they are filtered.
_SEARCH_BYTES_PER_ROW = 2 * 24 * (NEIGHBOURS + 2) + 64
_INDEX_BYTES_PER_ROW = 48
# Its points and rows, and one other window: how many it searches depends on the floaters.
_REQUESTS_PER_WINDOW = 3


@on_datasets
def drop_floaters(
    cloud: Cloud,
    *,
    strength: float = 1.0,
    min_kept: float | None = None,
    resources: Resources | None = None,
) -> Cloud | Job[Cloud]:
    """Drop isolated splats: those far further from their neighbours than is usual in the scene.

    Sparse parts are kept if they form a sheet or a line, or if their splats are large enough to
    meet. Only kept splats count as neighbours. The search is done by this call, and its mask
    waits in scratch for as long as the returned cloud lives.

    Args:
        strength: Above 1 drops more and below 1 less: the distance at which a splat is isolated
            is divided by it.
        min_kept: Fail unless it keeps this share of the splats that it is given.
        resources: The memory, workers and scratch to use. They never change the result.

    >>> clean = splatflow.drop_floaters(splatflow.open_cloud("scan.ply"))
    >>> float(clean.keep.mean()) > 0.9
    True
    """
    strength = number("The strength of floater removal", strength, positive=True)
    points = _points(cloud)
    name = token("floaters", points.identity, strength, cloud.rows)

    def masked(folder: Location, **source: Any) -> Cloud:
        starts = accumulate(cloud.rows, initial=0)
        parts = [(b - a, partial(_read_mask, folder, a, b)) for a, b in pairwise(starts)]
        form = {"dtype": np.dtype(bool), "requests": requests_to_read(folder)}
        mask = Source.of(
            f"grounded-{name}", parts, inputs=[*cloud.inputs, folder], **form, **source
        )
        return cloud.narrowed(mask, "floaters")

    def plan(context: PlanContext) -> Plan[Cloud]:
        finding = points.plan(context, partial(_finding, points, cloud.count, strength))
        return Plan([finding], lambda space: masked(finding.run(space), keeps=space.folders))

    return gated(Job(plan, identity=name, inputs=cloud.inputs, expected=masked), min_kept)


def _points(cloud: Cloud) -> Arrangement:
    """Return the sort of a cloud's positions, sizes and row numbers."""
    starts = per_block(cloud.rows, [0, *accumulate(cloud.rows)])
    columns = {
        "position": cloud.columns["position"],
        "size": cloud.mapped(scale_in, ["log_scale"], np.float32),
        "row": mapped(_row_numbers, [starts, per_block(cloud.rows, cloud.rows)], np.int64),
    }
    indexing = (
        _INDEX_BYTES_PER_ROW * min(WINDOW_ROWS, cloud.count)
        + _SEARCH_BYTES_PER_ROW * min(2 * _SAMPLED_GAPS, cloud.count) // 2
    )
    sink = Sink(Lossless.of(columns, list(columns)), WINDOW_ROWS, fixed_bytes=indexing)
    return Arrangement(replace(cloud, columns=columns), "morton", sink)


def _row_numbers(start: int, length: int) -> Array:
    return np.arange(start, start + length, dtype=np.int64)


@dataclass(frozen=True)
class Windows:
    """The sorted points in scratch. A window's file holds its points, then their source rows."""

    folder: Location
    count: int
    """Points with a finite position, which come first."""

    def rows_in(self, window: int) -> int:
        return min(WINDOW_ROWS, self.count - window * WINDOW_ROWS)

    def tree(self, window: int) -> BoxTree:
        points = np.empty((self.rows_in(window), 4), np.float32)
        return BoxTree((self.folder / str(window)).read_into(points))

    def source_rows(self, window: int) -> Array:
        rows = np.empty(self.rows_in(window), np.int64)
        return (self.folder / str(window)).read_into(rows, 16 * len(rows))

    def outlines(self) -> Array:
        boxes = np.frombuffer((self.folder / "outlines").read(), np.float32)
        return boxes.reshape(-1, OUTLINE_BOXES, 6)


def _finding(
    points: Arrangement, total: int, strength: float, context: PlanContext
) -> Plan[Location]:
    """Plan bitmaps in scratch, with a set bit for each of the `total` source rows that stays."""
    window_count, request = ceil_div(points.count, WINDOW_ROWS), requests_to_read(context.scratch)
    indexing = points.ranges(
        "Indexing", scratch_bytes=24 * points.count, requests=window_count * request
    )
    searching = Stage(
        "Searching",
        searches(points.count, context.budget),
        _search_bytes(points.count),
        requests=_REQUESTS_PER_WINDOW * window_count * request,
        purpose="finding floaters",
    )
    edges = np.arange(ceil_div(total, _ROWS_PER_BITMAP) + 1) * _ROWS_PER_BITMAP
    marking = Stage(
        "Marking",
        range(len(edges) - 1),
        _search_bytes(total),
        scratch_bytes=ceil_div(total, 8),
        requests=(len(edges) - 1) * (1 + len(searching.tasks)) * request,
        purpose="finding floaters",
    )

    def run(workspace: Workspace) -> Location:
        folder, work = workspace.scratch, workspace.folder("windows")
        step = min(max(1, points.count // _SAMPLED_GAPS), _SPARSEST_SAMPLE)
        indexed = indexing.run(workspace, _index, work, step)
        points.discard_runs()
        assert points.morton is not None
        windows, cuts = Windows(work, points.morton.finite), np.empty((0, len(edges)), np.int64)
        if windows.count > NEIGHBOURS:
            (work / "outlines").write(np.array([box for boxes, _ in indexed for box in boxes]))
            gaps = sum((gaps for _, gaps in indexed), LogHistogram())
            widest = isolation.widest_gap(gaps, strength)
            calls = [
                Call(_search, windows, group, widest, edges, work / f"floaters-{task}")
                for task, group in enumerate(searches(windows.count, context.budget))
            ]
            cuts = np.array(workspace.run(replace(searching, tasks=calls)))

        def mark(at: int) -> Call:
            count = min(_ROWS_PER_BITMAP, total - int(edges[at]))
            return Call(_mark, work, cuts[:, at : at + 2], count, folder / str(at))

        workspace.run(marking, mark)
        work.remove()
        return folder

    return Plan([indexing, searching, marking], run)


def _search_bytes(count: int) -> int:
    return _SEARCH_BYTES_PER_ROW * min(WINDOW_ROWS, count) + 1000 * ceil_div(count, WINDOW_ROWS)


def searches(count: int, budget: Budget) -> list[range]:
    windows = ceil_div(count, WINDOW_ROWS)
    step = min(ceil_div(windows, _SEARCHES_PER_SLOT * budget.slots), _MOST_WINDOWS_PER_SEARCH)
    return batches(windows, step)


def _index(rows: Rows, folder: Location, step: int) -> tuple[list[Array], LogHistogram]:
    """Save a range's windows. Return their outlines, and the gap of each `step`th point."""
    outlines, gaps = [], LogHistogram()
    for start in range(0, len(rows), WINDOW_ROWS):
        order = rows.order[start : start + WINDOW_ROWS]
        points = gather(rows.records, order, (0, 4))[0].view(np.float32)
        if not np.isfinite(points[-1, :3]).all():
            finite = np.isfinite(points[:, :3]).all(axis=1)
            points, order = points[finite], order[finite]
        if len(points):
            window = (rows.start + start) // WINDOW_ROWS
            (folder / str(window)).write(points, *gather(rows.records, order, (4, 2)))
            tree = BoxTree(points)
            sample = Neighbours.within(tree, np.arange(0, len(points), step))
            found = np.sqrt(sample.squares[:, isolation.GAP_RANK])
            gaps += LogHistogram.of(found[(found > 0) & (found < np.finfo(np.float32).max)])
            outlines.append(tree.outline)
    return outlines, gaps


def _search(
    windows: Windows, group: range, widest: float, edges: Array, file: Location
) -> list[int]:
    """Write the source rows of these windows' floaters, and return where each bitmap's begin."""
    outlines = windows.outlines()
    rows = np.concatenate([_floaters_in(windows, outlines, window, widest) for window in group])
    rows.sort()
    if len(rows):
        file.write((rows % _ROWS_PER_BITMAP).astype(np.uint32))
    return list(np.searchsorted(rows, edges).tolist())


def _floaters_in(windows: Windows, outlines: Array, window: int, widest: float) -> Array:
    tree = windows.tree(window)
    rows = np.flatnonzero(~plainly_crowded(tree.points, isolation.GAP_RANK, widest))
    nearest = Neighbours.within(tree, rows)
    isolated = isolation.is_isolated(nearest, widest)
    rows, nearest = rows[isolated], nearest[isolated]
    if not len(rows):
        return np.empty(0, np.int64)

    places = nearest.queries[:, :3].astype(np.float64)
    apart = np.maximum(
        outlines[..., :3] - places.max(axis=0), places.min(axis=0) - outlines[..., 3:]
    )
    squares = (np.maximum(apart, 0) ** 2).sum(axis=2).min(axis=1)
    # The nearest first, since each search can rule out later ones.
    steps = abs(np.arange(len(squares)) - window)
    for other in np.lexsort((steps, squares)).tolist():
        if squares[other] > nearest.squares[:, NEIGHBOURS].max():
            break
        if other != window and nearest.may_gain_from(outlines[other]):
            nearest.search(windows.tree(other))
    return np.asarray(windows.source_rows(window)[rows[isolation.is_floater(nearest, widest)]])


def _mark(work: Location, cuts: Array, count: int, file: Location) -> None:
    stays = np.ones(count, bool)
    for task, (start, stop) in enumerate(cuts.tolist()):
        if start < stop:
            rows = np.empty(stop - start, np.uint32)
            stays[(work / f"floaters-{task}").read_into(rows, 4 * start)] = False
    file.write(np.packbits(stays))


def _read_mask(folder: Location, start: int, stop: int) -> Array:
    pieces = [np.empty(0, np.uint8)]
    while start < stop:
        bitmap, first = divmod(start, _ROWS_PER_BITMAP)
        count = min(stop - start, _ROWS_PER_BITMAP - first)
        data = (folder / str(bitmap)).read(first // 8, ceil_div(first + count, 8))
        pieces.append(np.unpackbits(np.frombuffer(data, np.uint8))[first % 8 :][:count])
        start += count
    return np.concatenate(pieces).view(bool)
