"""`apply_keep`: remove the rows that the filters dropped."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from splatflow.core.resources import Resources
from splatflow.engine.columns import Column, joined, mapped
from splatflow.engine.job import Job
from splatflow.engine.plan import Plan, PlanContext
from splatflow.formats.splat_values import Array, Block
from splatflow.splats.cloud import Cloud
from splatflow.splats.datasets import from_dataset, to_dataset
from splatflow.splats.scan import Scan

if TYPE_CHECKING:
    import xarray as xr

_TASKS_PER_SLOT = 3


def apply_keep(cloud: "xr.Dataset", *, resources: Resources | None = None) -> "xr.Dataset":
    """Return only the kept splats, with no `keep`, so that xarray and numpy see no others.

    The result is lazy. xarray must know its length, so this call counts what each block keeps,
    within `resources`. That reads only what the filters need.

    >>> solid = splatflow.keep_where(splatflow.open_cloud("scan.ply"), "opacity > 0.5")
    >>> bool(splatflow.opacity(splatflow.apply_keep(solid)).min() > 0.5)
    True
    """
    splats = from_dataset(cloud)
    if not splats.filters:
        return cloud
    live, dropped = splats.live_blocks()
    counts = np.zeros((len(splats.rows), len(splats.filters)), np.int64)
    if live:
        counting = Job(partial(_counting, splats), inputs=splats.inputs)
        counts[live] = np.vstack(counting.run(resources))
    left = [sum(splats.rows[block] for block in live), *counts.sum(axis=0).tolist()]
    for each, before, after in zip(splats.filters, left, left[1:], strict=False):
        dropped[each.name] += before - after

    columns = {name: _kept(splats, name, counts[:, -1]) for name in splats.columns}
    dropped = Counter(splats.dropped) + dropped
    kept = to_dataset(replace(splats, columns=columns, filters=(), dropped=dropped, base=None))
    kept = kept.assign(cloud.drop_dims("splat").variables)
    return kept.set_coords(list(cloud.coords))


def _counting(cloud: Cloud, context: PlanContext) -> Plan[list[Array]]:
    masks = {f"filter {number}": each.kept for number, each in enumerate(cloud.filters)}
    scan = Scan(cloud.with_columns(**masks), list(masks))
    counting = scan.plan("Counting", _TASKS_PER_SLOT * context.budget.slots, context)
    return Plan([counting], lambda workspace: counting.run(workspace, _counts, list(masks)))


def _counts(blocks: Iterator[Block], _: Sequence[int], masks: Sequence[str]) -> Array:
    return np.array([[np.count_nonzero(block[mask]) for mask in masks] for block in blocks])


def _kept(cloud: Cloud, name: str, counts: Array) -> Column:
    """Return a variable's kept rows. Blocks that keep none are never read."""
    column, blocks = cloud.columns[name], np.flatnonzero(counts).tolist() or [0]
    operands = [column, cloud.filters[-1].kept]
    if len(blocks) < len(counts):
        operands = [joined([each], [[(0, block)] for block in blocks]) for each in operands]
    form = {"shape": column.shape, "dims": column.dims, "attrs": column.attrs}
    kept = mapped(_compressed, operands, column.dtype, **form)
    return replace(kept, rows=tuple(counts[blocks].tolist()))


def _compressed(values: Array, keep: Array) -> Array:
    return np.compress(keep, values, axis=0)
