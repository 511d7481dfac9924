"""`decimate`: fewer splats that draw the same picture."""

import numbers
import re
from functools import partial
from typing import Any

import xarray as xr
from dask.tokenize import tokenize

from splatflow.core.errors import SplatflowError, warn
from splatflow.engine.dask_arrays import inputs_of
from splatflow.engine.resources import Resources
from splatflow.engine.workspace.stash import Stash
from splatflow.formats.splat_values import Block
from splatflow.splats import keep
from splatflow.splats.blocks import cloud_from_parts
from splatflow.splats.levels.moments import merge_groups, shapes_of
from splatflow.splats.levels.pairing import choose_groups
from splatflow.splats.levels.windows import RecordSpan, merging_sink, read_pieces, records_of
from splatflow.splats.schema import checked, coeffs_in, extra_variables, origin_of
from splatflow.splats.sort.arrange import Arrangement
from splatflow.splats.sort.records import Lossless, Rows
from splatflow.splats.sort.sizing import WINDOW_ROWS, rows_per_block
from splatflow.splats.validity import valid_mask
from splatflow.storage.location import Location

_TARGET = re.compile(r"([0-9]{1,18}|[0-9]{1,3}(?:[,_][0-9]{3}){1,5})|([0-9]+\.?[0-9]*|\.[0-9]+) ?%")
_UNMERGEABLE = "invalid splats"
# A target that would leave a window fewer splats is reached in passes, each over new windows.
_LEAST_PER_WINDOW = 256


def decimate(
    cloud: xr.Dataset,
    *,
    count: int | None = None,
    fraction: float | None = None,
    resources: Resources | None = None,
) -> xr.Dataset:
    """Merge similar neighbours until exactly `count` splats, or `fraction` of them, remain.

    A merged splat has the mean, covariance and colour of those that it replaces, and covers what
    they did. Invalid splats are dropped first. The work is done by this call, and the result
    waits in scratch for as long as the returned cloud lives.

    Args:
        cloud: Any Dataset of the cloud schema. Only its kept splats count.
        count: The number of splats to end with. Give this or `fraction`.
        fraction: The share to end with: above 0, and at most 1.
        resources: The memory, workers and scratch to use. They never change the result.

    >>> cloud = splatflow.open_cloud("scan.ply")
    >>> splatflow.decimate(cloud, count=500).sizes["splat"]
    500
    """
    check_target(count, fraction)
    cloud = checked(cloud)
    if count is not None:
        target_count(cloud.sizes["splat"], count, None)
    arrangement = arrangement_for(cloud)
    layout = arrangement.sink.layout
    assert isinstance(layout, Lossless)
    inputs = inputs_of(cloud)
    token = tokenize("decimate", arrangement.identity, count, fraction)
    with Stash(resources, identity=token, inputs=inputs) as stash:
        arrangement.survey(stash, stash.folder / "sort")
        total = arrangement.count
        reached = target = target_count(total, count, fraction)
        if total > WINDOW_ROWS and target * WINDOW_ROWS < total * _LEAST_PER_WINDOW:
            reached = 2 * total * _LEAST_PER_WINDOW // WINDOW_ROWS
        ranges = arrangement.run("Merging", _merge_windows, reached, total, stash.folder)
        (stash.folder / "sort").remove()

    dropped = dict(arrangement.dropped)
    if invalid := dropped.pop(_UNMERGEABLE):
        warn(f"Dropped {invalid:,} invalid splats, which cannot be merged.")
        dropped["invalid"] = dropped.get("invalid", 0) + invalid
    if extras := extra_variables(cloud):
        warn(f"Left out {', '.join(extras)}: extra variables cannot be merged.")
    dropped["decimate"] = dropped.get("decimate", 0) + total - reached
    merged = cloud_from_parts(
        token,
        _parts([piece for pieces in ranges for piece in pieces], layout),
        coeffs_in(cloud),
        inputs=[*inputs, stash.folder],
        source=stash,
        origin=origin_of(cloud),
        attrs=cloud.attrs,
    )
    merged = keep.with_dropped(merged, dropped)
    return merged if reached == target else decimate(merged, count=target, resources=resources)


def arrangement_for(cloud: xr.Dataset) -> Arrangement:
    """Return a checked cloud's valid splats in Morton order. It computes nothing."""
    valid = keep.narrowed(cloud, valid_mask(cloud), _UNMERGEABLE)
    return Arrangement(valid, "morton", merging_sink(cloud, copies=2))


def parse_target(text: str) -> dict[str, Any]:
    """Turn "50000" or "25%" into `decimate`'s `count` or `fraction`."""
    match = _TARGET.fullmatch(text.strip())
    if not match:
        raise SplatflowError(
            f"Cannot decimate to {text!r:.40}. Give a count above 0, such as 50000, or a "
            "percentage, such as 25%."
        )
    count = int(re.sub("[,_]", "", match[1])) if match[1] else None
    fraction = float(match[2]) / 100 if match[2] else None
    check_target(count, fraction)
    return {"fraction": fraction} if count is None else {"count": count}


def check_target(count: Any, fraction: Any) -> None:
    """Refuse a target that no cloud could meet."""
    if (count is None) == (fraction is None):
        raise SplatflowError("decimate needs either a count or a fraction, and not both.")
    if count is not None:
        if isinstance(count, bool) or not isinstance(count, numbers.Integral) or count < 1:
            raise SplatflowError(
                f"Cannot decimate to {count!r:.40} splats: the count must be a whole number, "
                "and at least 1."
            )
    elif isinstance(fraction, bool) or not isinstance(fraction, numbers.Real):
        raise SplatflowError(f"The fraction must be a number such as 0.25, not {fraction!r:.40}.")
    elif not 0 < float(fraction) <= 1:
        raise SplatflowError(
            f"Cannot decimate to {100 * float(fraction):g}% of a cloud: the share must be above 0 "
            "and at most 100% (a fraction of 1)."
        )


def target_count(total: int, count: int | None, fraction: float | None) -> int:
    """Return how many of `total` splats a checked target leaves, or refuse it."""
    target = round(total * float(fraction or 0)) if count is None else int(count)
    if not 1 <= target <= total:
        raise SplatflowError(
            f"Cannot decimate {total:,} splats to {target:,}: choose a target from 1 to {total:,}."
        )
    return target


def _merge_windows(rows: Rows, target: int, total: int, folder: Location) -> list[RecordSpan]:
    assert isinstance(rows.layout, Lossless)
    pieces = []
    for start in range(0, len(rows), WINDOW_ROWS):
        block = rows.block(start, start + WINDOW_ROWS)
        first, held = rows.start + start, len(block["position"])
        # Rounding the running total down meets the target, and leaves even a short last window one.
        count = (first + held) * target // total - first * target // total
        shapes = shapes_of(block)
        block = merge_groups(block, shapes, choose_groups(block, shapes, count), count)
        pieces.append(RecordSpan(folder / f"window-{first // WINDOW_ROWS}", 0, count))
        pieces[-1].file.write(records_of(block, rows.layout))
        del block, shapes
    return pieces


def _parts(pieces: list[RecordSpan], layout: Lossless) -> list[tuple[int, "partial[Block]"]]:
    """Gather the windows into blocks of about the usual length."""
    step = max(1, rows_per_block(4 * layout.words) // max(piece.rows for piece in pieces))
    groups = (pieces[start : start + step] for start in range(0, len(pieces), step))
    return [
        (sum(piece.rows for piece in group), partial(read_pieces, group, layout))
        for group in groups
    ]
