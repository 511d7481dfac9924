"""Make splats of points, each sized from its nearest neighbours, out of core.

As for `drop_floaters`, the points are sorted and saved as windows of the Morton order, and each
searches every window that could hold a closer neighbour. So no size depends on blocks or windows.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from splatflow.core import progress
from splatflow.core.errors import SplatflowError
from splatflow.core.sizes import ceil_div, cut
from splatflow.core.summary import LogHistogram
from splatflow.core.tokens import token
from splatflow.engine.calls import Call
from splatflow.engine.columns import mapped
from splatflow.engine.job import Job
from splatflow.engine.plan import Plan, PlanContext, Stage
from splatflow.engine.workspace.workspace import Workspace
from splatflow.formats.splat_values import SH_C0, Array, Block
from splatflow.formats.strided import counting
from splatflow.splats.cloud import WINDOW_ROWS, Cloud
from splatflow.splats.edits.floaters import Windows, searches
from splatflow.splats.edits.neighbours import BoxTree
from splatflow.splats.frames import labelled
from splatflow.splats.limits import with_limits
from splatflow.splats.sort.arrange import Arrangement, Sink
from splatflow.splats.sort.records import Lossless, Rows
from splatflow.splats.sources.points import discs
from splatflow.splats.sources.points.kd_order import kd_order
from splatflow.splats.sources.points.neighbourhoods import RANKS, Neighbourhoods
from splatflow.splats.sources.probed import ProbedFile
from splatflow.storage.location import Location
from splatflow.storage.requests import requests_to_read, requests_to_write

# An opacity of 0.998, which every format holds and every edit can work with.
_OPAQUE = 6.0
_SAMPLED, _SPARSEST_SAMPLE = 16_384, 256
# No disc is so many times smaller or larger than all but this share of them.
_BEYOND, _TAIL = 5.0, 0.02
_FARTHEST, _SEARCH_BYTES_PER_ROW = 1e18, 128
_LONE_REACH = 0.025
_NEARBY_WINDOWS, _LEAVES_IN_A_GROUP = 8, 32
_LIGHT = -0.5, 0.5, 0.7
# No height is so large, even in feet.
_NO_HEIGHT = 50_000


class _Survey(NamedTuple):
    boxes: list[Array]
    """The outline of each window."""
    reach: LogHistogram
    """Of a sample: how far its last neighbour is."""
    levels: LogHistogram
    """Of the intensities."""
    brightest: float


class _Colouring(NamedTuple):
    """How points get their colour: from their own, from an intensity, or else from a light."""

    white: float = 0
    intensity: str | None = None
    black: float = 0

    def of(self, block: Block, turns: Array) -> Array:
        if self.intensity:
            share = (block[self.intensity] - np.float32(self.black)) / (self.white - self.black)
            grey = 0.1 + 0.85 * np.nan_to_num(share).clip(0, 1)
        elif self.white:
            return np.asarray(np.nan_to_num(block["sh_dc"]) / np.float32(self.white))
        else:
            (w, x, y), (east, north, up) = turns.T, _LIGHT
            grey = 0.25 + 0.65 * abs(2 * w * (y * east - x * north) + (2 * w * w - 1) * up)
        return np.repeat(grey[:, None], 3, axis=1).astype(np.float32)


def sized(
    found: ProbedFile, points: Cloud, has_colour: bool, white: float | None, is_survey: bool
) -> Job[Cloud]:
    """Return the job that makes splats of a cloud's positions, colours and extra variables.

    Its `sh_dc` holds the file's own red, green and blue. With no `white` their range tells that.
    z is up in a format of surveys, and wherever y must be a northing.
    """
    _, y, z = map(abs, points.origin or (0, 0, 0))
    if (is_survey or y > _NO_HEIGHT) and z < _NO_HEIGHT and not {"crs", "up"} & {*points.attrs}:
        points = labelled(points, up="z")
    layout = Lossless.of(points.columns, ["position", *["sh_dc"] * has_colour, *points.extras])
    window, row_bytes = min(WINDOW_ROWS, points.count), 16 + 4 * layout.words
    indexing = window * (_SEARCH_BYTES_PER_ROW + 2 * row_bytes)
    rows = Arrangement(points, "morton", Sink(layout, WINDOW_ROWS, fixed_bytes=indexing))
    name = token("points", rows.identity, white)
    intensity = next((at for at in points.extras if at.lower() == "intensity"), None)

    def cloud_in(windows: Windows, colouring: _Colouring, **source: Any) -> Cloud:
        lengths = enumerate(cut(windows.count, WINDOW_ROWS))
        parts = [(n, partial(_read, windows, layout, colouring, at)) for at, n in lengths]
        source |= {"requests": 2 * requests_to_read(windows.folder)}
        source |= {"inputs": [*found.inputs, windows.folder]}
        cloud = Cloud.of(name, parts, 0, points.origin, points.attrs, **source)
        read = cloud.columns["position"].operands
        return cloud.with_columns(
            **{
                at: mapped(itemgetter(at), read, points.columns[at].dtype, dims=("splat",))
                for at in points.extras
            }
        )

    def sizing(context: PlanContext) -> Plan[Cloud]:
        count, scratch = ceil_div(rows.count, WINDOW_ROWS), context.scratch
        writes = count * requests_to_write(scratch, window * row_bytes)
        saving = rows.ranges("Indexing", scratch_bytes=row_bytes * rows.count, requests=writes)
        searching = Stage(
            "Sizing",
            searches(rows.count, context.budget),
            2 * _SEARCH_BYTES_PER_ROW * window + 2000 * count,
            scratch_bytes=4 * discs.WIDTH * rows.count,
            requests=count * (2 + 2 * min(count - 1, _NEARBY_WINDOWS)) * requests_to_read(scratch),
            purpose=f"sizing the points of {found.location}",
        )

        def run(workspace: Workspace) -> Cloud:
            folder = workspace.folder("points")
            step = min(max(1, rows.count // _SAMPLED), _SPARSEST_SAMPLE)
            survey = _joined(saving.run(workspace, _save, folder, step, intensity))
            rows.discard_runs()
            assert rows.morton
            if not (windows := Windows(folder, rows.morton.finite)).count:
                raise SplatflowError(f"{found.location} has no point with a finite position.")
            (folder / "outlines").write(np.array(survey.boxes))
            groups = searches(windows.count, context.budget)
            calls = [Call(_size, windows, group, survey.reach) for group in groups]
            workspace.run(replace(searching, tasks=calls))
            cloud = cloud_in(windows, _colouring(survey, white, intensity), keeps=workspace.folders)
            boxes = np.array([(at[:, :3].min(0), at[:, 3:].max(0)) for at in survey.boxes], float)
            dropped = {at: n for at, n in rows.written(windows.count).dropped.items() if n}
            progress.note_once("Opened points as splats, each sized from its neighbours.")
            return replace(with_limits(cloud, boxes), dropped=dropped)

        return Plan([saving, searching], run)

    def expected(scratch: Location) -> Cloud:
        return replace(cloud_in(Windows(scratch, points.count), _Colouring()), exact=False)

    return Job(partial(rows.plan, then=sizing), identity=name, expected=expected)


def _save(rows: Rows, folder: Location, step: int, intensity: str | None) -> _Survey:
    """Save a range's windows: each has its points, and then its whole records."""
    layout, found = rows.layout, []
    assert isinstance(layout, Lossless)
    for start in range(0, len(rows), WINDOW_ROWS):
        records = rows.records.take(rows.order[start : start + WINDOW_ROWS], axis=0)
        points = np.pad(records[:, :3].view(np.float32), ((0, 0), (0, 1)))
        if not np.isfinite(points[-1]).all():
            finite = np.isfinite(points).all(axis=1)
            points, records = points[finite], records[finite]
        if not len(points):
            continue
        order = kd_order(points)
        points, records = points.take(order, axis=0), records.take(order, axis=0)
        (folder / str((rows.start + start) // WINDOW_ROWS)).write(points, records)
        tree, sampled = BoxTree(points), np.arange(0, len(points), step)
        reach = Neighbourhoods(tree, step=step).reach
        if len(points) < RANKS:
            reach[:] = min(np.linalg.norm(np.ptp(points.astype(float), axis=0)), _FARTHEST)
        block = layout.unpack(records, counting(len(records)), layout.variables)
        levels = np.nan_to_num(block[intensity][sampled]) if intensity else np.zeros(0)
        brightest = float(np.nan_to_num(block.get("sh_dc", 0), posinf=0).max())
        histograms = (
            LogHistogram.of(reach[(reach > 0) & (reach < _FARTHEST)]),
            LogHistogram.of(levels[levels > 0]),
        )
        found.append(_Survey([tree.outline], *histograms, brightest))
    return _joined(found)


def _joined(surveys: Sequence[_Survey]) -> _Survey:
    return _Survey(
        [box for survey in surveys for box in survey.boxes],
        sum((survey.reach for survey in surveys), LogHistogram()),
        sum((survey.levels for survey in surveys), LogHistogram()),
        max((survey.brightest for survey in surveys), default=0),
    )


def _colouring(survey: _Survey, white: float | None, intensity: str | None) -> _Colouring:
    if white or survey.brightest > 0:
        # Many programs put 8 bits of colour in a field of 16, or in a float.
        fitting = (at for at in (1, 255) if survey.brightest < at + 0.5)
        return _Colouring(white or next(fitting, 65_535))
    low, high = (survey.levels.quantile(share) for share in (_TAIL, 1 - _TAIL))
    return _Colouring(high, intensity, low) if high > low else _Colouring()


def _size(windows: Windows, group: range, reach: LogHistogram) -> None:
    low, usual, high = (
        reach.quantile(share) if reach.summary.count else _LONE_REACH
        for share in (_TAIL, 0.5, 1 - _TAIL)
    )
    radii = [discs.radius_within(at, RANKS) for at in (low / _BEYOND, usual)]
    outlines = windows.outlines()
    for window in group:
        around = Neighbourhoods(windows.tree(window), _BEYOND * high)
        _take_in_others(around, windows, window, outlines)
        around.begin_sums()
        _take_in_others(around, windows, window, outlines)
        (windows.folder / f"discs-{window}").write(discs.discs_of(around.moments, *radii))
        del around


def _take_in_others(around: Neighbourhoods, windows: Windows, own: int, outlines: Array) -> None:
    def meet(ones: Array, others: Array) -> Array:
        along = (ones[..., :3] <= others[..., 3:]) & (others[..., :3] <= ones[..., 3:])
        return np.asarray(along.all(axis=-1))

    boxes = around.boxes()
    firsts = np.arange(0, len(boxes), _LEAVES_IN_A_GROUP)
    ends = np.minimum.reduceat(boxes[:, :3], firsts), np.maximum.reduceat(boxes[:, 3:], firsts)
    groups, whole = np.hstack(ends), np.hstack([ends[0].min(axis=0), ends[1].max(axis=0)])
    for other in np.flatnonzero(meet(outlines, whole).any(axis=1)).tolist():
        if other != own and meet(outlines[other, :, None], groups).any():
            around.take_in(windows.tree(other), boxes)


def _read(windows: Windows, layout: Lossless, colouring: _Colouring, window: int) -> Block:
    count, folder = windows.rows_in(window), windows.folder
    records = (folder / str(window)).read_into(np.empty((count, layout.words), "u4"), 16 * count)
    shapes = (folder / f"discs-{window}").read_into(np.empty((count, discs.WIDTH), np.float32))
    block = layout.unpack(records, counting(count), layout.variables)
    return block | {
        "sh_dc": (colouring.of(block, shapes[:, 2:]) - 0.5) / np.float32(SH_C0),
        "log_scale": shapes.take([0, 0, 1], axis=1),
        "rotation": np.pad(shapes[:, 2:], ((0, 0), (0, 1))),
        "opacity_logit": np.full(count, _OPAQUE, np.float32),
    }
