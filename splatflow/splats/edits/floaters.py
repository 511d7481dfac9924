"""`drop_floaters`: find isolated splats by an exact neighbour search, out of core.

Positions are sorted and saved as windows of the Morton order. Most splats find enough neighbours
in their own window. The rest search every window that could hold a closer one, so windows leave
no seams, and a task holds only two at a time.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import dask.array as da
import numpy as np
import xarray as xr
from dask.tokenize import tokenize

from splatflow.core.arguments import number
from splatflow.core.histogram import LogHistogram
from splatflow.core.sizes import ceil_div
from splatflow.engine.budget import Budget
from splatflow.engine.calls import Call
from splatflow.engine.dask_arrays import Index, inputs_of, lazy_array
from splatflow.engine.resources import Resources
from splatflow.engine.workspace.stash import Stash
from splatflow.formats.splat_values import Array
from splatflow.formats.strided import gather
from splatflow.splats import keep
from splatflow.splats.edits import isolation
from splatflow.splats.edits.neighbours import (
    NEIGHBOURS,
    OUTLINE_BOXES,
    Nearest,
    Tree,
    plainly_crowded,
)
from splatflow.splats.quantities import scale
from splatflow.splats.rowwise import arrays_of
from splatflow.splats.schema import checked
from splatflow.splats.sort.arrange import Arrangement, Sink
from splatflow.splats.sort.records import Lossless, Rows
from splatflow.splats.sort.sizing import WINDOW_ROWS
from splatflow.storage.location import Location

_SAMPLED_GAPS, _SPARSEST_SAMPLE = 16_384, 256
_SEARCHES_PER_SLOT, _MOST_WINDOWS_PER_SEARCH = 8, 32
_ROWS_PER_BITMAP = 2**24
# Every point of a window may be a query, with its neighbours held twice while they are filtered.
_SEARCH_BYTES_PER_ROW = 2 * 24 * (NEIGHBOURS + 2) + 64
_INDEX_BYTES_PER_ROW = 48


def drop_floaters(
    cloud: xr.Dataset, *, strength: float = 1.0, resources: Resources | None = None
) -> xr.Dataset:
    """Drop isolated splats: those far further from their neighbours than is usual in the scene.

    Sparse parts are kept if they form a sheet or a line, or if their splats are large enough to
    meet. Only kept splats count as neighbours. The search is done by this call, and its mask
    waits in scratch for as long as the returned cloud lives.

    Args:
        strength: Above 1 drops more and below 1 less: the distance at which a splat is isolated
            is divided by it.
        resources: The memory, workers and scratch to use. They never change the result.

    >>> clean = splatflow.drop_floaters(splatflow.open_cloud("scan.ply"))
    >>> float(clean.keep.mean()) > 0.9
    True
    """
    strength = check_strength(strength)
    cloud = checked(cloud)
    arrangement, blocks = arrangement_for(cloud), arrays_of(cloud)["position"].chunks[0]
    inputs, token = inputs_of(cloud), tokenize("floaters", arrangement.identity, strength, blocks)
    with Stash(resources, identity=token, inputs=inputs) as stash:
        _find_floaters(arrangement, cloud.sizes["splat"], strength, stash)
    reader = partial(_mask_reader, stash.folder, np.cumsum([0, *blocks]).tolist())
    mask = lazy_array(
        f"grounded-{token}", reader, [blocks], bool, inputs=[*inputs, stash.folder], source=stash
    )
    return keep.narrowed(cloud, xr.Variable("splat", mask), "floaters")


def check_strength(strength: object) -> float:
    return number("The strength of floater removal", strength, positive=True)


def arrangement_for(cloud: xr.Dataset) -> Arrangement:
    """Return the sort of a checked cloud's positions, sizes and row numbers. Computes nothing."""
    size = scale(cloud).data
    rows = da.arange(size.size, chunks=size.chunks, dtype=np.int64)
    others = [name for name in cloud.variables if name not in ("position", "keep")]
    points = cloud.drop_vars(others).assign(size=("splat", size), row=("splat", rows))
    layout = Lossless.of(points, ["position", "size", "row"])
    indexing = (
        _INDEX_BYTES_PER_ROW * min(WINDOW_ROWS, size.size)
        + _SEARCH_BYTES_PER_ROW * min(2 * _SAMPLED_GAPS, size.size) // 2
    )
    return Arrangement(points, "morton", Sink(layout, WINDOW_ROWS, fixed_bytes=indexing))


def outline(cloud: xr.Dataset, budget: Budget) -> tuple[dict[str, int], int, int]:
    """Return what follows the sort's "Indexing": tasks by stage, their peak bytes, and scratch."""
    count = cloud.sizes["splat"]
    stages = {
        "Searching": len(_searches(count, budget)),
        "Marking": ceil_div(count, _ROWS_PER_BITMAP),
    }
    return stages, _search_bytes(count), 24 * count + ceil_div(count, 8)


@dataclass(frozen=True)
class _Windows:
    """The sorted points in scratch. A window's file holds its points, then their source rows."""

    folder: Location
    count: int
    """Points with a finite position, which come first."""

    def rows_in(self, window: int) -> int:
        return min(WINDOW_ROWS, self.count - window * WINDOW_ROWS)

    def tree(self, window: int) -> Tree:
        points = np.empty((self.rows_in(window), 4), np.float32)
        (self.folder / str(window)).read_into(points)
        return Tree(points)

    def source_rows(self, window: int) -> Array:
        rows = np.empty(self.rows_in(window), np.int64)
        (self.folder / str(window)).read_into(rows, 16 * len(rows))
        return rows

    def outlines(self) -> Array:
        boxes = np.frombuffer((self.folder / "outlines").read(), np.float32)
        return boxes.reshape(-1, OUTLINE_BOXES, 6)


def _find_floaters(arrangement: Arrangement, total: int, strength: float, stash: Stash) -> None:
    """Leave bitmaps in the stash, with a set bit for each of the `total` source rows that stays."""
    folder, work = stash.folder, stash.folder / "work"
    stash.budget.require(_search_bytes(arrangement.count), "finding floaters")
    arrangement.survey(stash, work / "sort")
    step = min(max(1, arrangement.count // _SAMPLED_GAPS), _SPARSEST_SAMPLE)
    indexed = arrangement.run("Indexing", _index, work, step)
    (work / "sort").remove()
    assert arrangement.morton is not None
    windows = _Windows(work, arrangement.morton.finite)

    edges = np.arange(ceil_div(total, _ROWS_PER_BITMAP) + 1) * _ROWS_PER_BITMAP
    cuts = np.empty((0, len(edges)), np.int64)
    if windows.count > NEIGHBOURS:
        (work / "outlines").write(np.array([box for boxes, _ in indexed for box in boxes]))
        widest = isolation.widest_gap(sum((gaps for _, gaps in indexed), LogHistogram()), strength)
        calls = [
            Call(_search, windows, group, widest, edges, work / f"floaters-{task}")
            for task, group in enumerate(_searches(windows.count, stash.budget))
        ]
        cuts = np.array(stash.run("Searching", calls, task_bytes=_search_bytes(windows.count)))
    calls = [
        Call(
            _mark,
            work,
            cuts[:, at : at + 2],
            min(_ROWS_PER_BITMAP, total - start),
            folder / str(at),
        )
        for at, start in enumerate(edges[:-1].tolist())
    ]
    stash.run("Marking", calls, task_bytes=_search_bytes(total))
    work.remove()


def _search_bytes(count: int) -> int:
    return _SEARCH_BYTES_PER_ROW * min(WINDOW_ROWS, count) + 1000 * ceil_div(count, WINDOW_ROWS)


def _searches(count: int, budget: Budget) -> list[range]:
    windows = ceil_div(count, WINDOW_ROWS)
    step = min(ceil_div(windows, _SEARCHES_PER_SLOT * budget.slots), _MOST_WINDOWS_PER_SEARCH)
    return [range(at, min(at + step, windows)) for at in range(0, windows, step)]


def _index(rows: Rows, folder: Location, step: int) -> tuple[list[Array], LogHistogram]:
    """Save a range's windows. Return their outlines, and the gap of each `step`th point."""
    outlines, gaps = [], LogHistogram()
    for start in range(0, len(rows), WINDOW_ROWS):
        order = rows.order[start : start + WINDOW_ROWS]
        points = gather(rows.records, order, 0, 4).view(np.float32)
        if not np.isfinite(points[-1, :3]).all():
            finite = np.isfinite(points[:, :3]).all(axis=1)
            points, order = points[finite], order[finite]
        if len(points):
            window = (rows.start + start) // WINDOW_ROWS
            (folder / str(window)).write(points, gather(rows.records, order, 4, 2))
            tree = Tree(points)
            sample = Nearest.within(tree, np.arange(0, len(points), step))
            found = np.sqrt(sample.squares[:, isolation.GAP_RANK])
            gaps += LogHistogram.of(found[(found > 0) & (found < np.finfo(np.float32).max)])
            outlines.append(tree.outline)
    return outlines, gaps


def _search(
    windows: _Windows, group: range, widest: float, edges: Array, file: Location
) -> list[int]:
    """Write the source rows of these windows' floaters, and return where each bitmap's begin."""
    outlines = windows.outlines()
    rows = np.concatenate([_floaters_in(windows, outlines, window, widest) for window in group])
    rows.sort()
    if len(rows):
        file.write((rows % _ROWS_PER_BITMAP).astype(np.uint32))
    return list(np.searchsorted(rows, edges).tolist())


def _floaters_in(windows: _Windows, outlines: Array, window: int, widest: float) -> Array:
    tree = windows.tree(window)
    rows = np.flatnonzero(~plainly_crowded(tree.points, isolation.GAP_RANK, widest))
    nearest = Nearest.within(tree, rows)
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
            (work / f"floaters-{task}").read_into(rows, 4 * start)
            stays[rows] = False
    file.write(np.packbits(stays))


def _mask_reader(folder: Location, starts: Sequence[int], index: Index) -> Callable[[], Array]:
    return partial(_read_mask, folder, starts[index[0]], starts[index[0] + 1])


def _read_mask(folder: Location, start: int, stop: int) -> Array:
    pieces = [np.empty(0, np.uint8)]
    while start < stop:
        bitmap, first = divmod(start, _ROWS_PER_BITMAP)
        count = min(stop - start, _ROWS_PER_BITMAP - first)
        data = (folder / str(bitmap)).read(first // 8, ceil_div(first + count, 8))
        pieces.append(np.unpackbits(np.frombuffer(data, np.uint8))[first % 8 :][:count])
        start += count
    return np.concatenate(pieces).view(bool)
