"""Bounding boxes of blocks, where a file gives them, so that a crop can skip blocks.

Boxes are (block, low or high, axis). NaN means no finite position, and infinite sides mean unknown.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product

import numpy as np

from splatflow.engine.columns import Column
from splatflow.formats.splat_values import Array
from splatflow.splats.cloud import Cloud

UNKNOWN = np.array([[-np.inf] * 3, [np.inf] * 3])

_CORNERS = np.array([*product((0, 1), repeat=3)])
# A map bends a box of this size by a fifth of the margin.
_WIDEST, _MARGIN = 100_000, 0.01


@dataclass(frozen=True)
class Limits:
    """Blocks' boxes in the encoding of `position`, valid for the dask array of this name."""

    array: str
    boxes: Callable[[], Array]

    def __deepcopy__(self, memo: object) -> "Limits":
        return self


def box_around(corners: Array) -> Array:
    """Return a box that also holds what a decoder's rounding puts just outside these points."""
    if not np.isfinite(corners).all():
        return UNKNOWN
    slack = 1e-5 * np.abs(corners).max(axis=0).astype(np.float64)
    return np.array([corners.min(axis=0) - slack, corners.max(axis=0) + slack])


def with_limits(cloud: Cloud, boxes: Array | Callable[[], Array] | None) -> Cloud:
    known = partial(np.asarray, boxes) if isinstance(boxes, np.ndarray) else boxes
    position = replace(cloud.columns["position"], limits=known)
    return replace(cloud, columns={**cloud.columns, "position": position})


def moved_limits(position: Column, move: Callable[[Array], Array]) -> Callable[[], Array] | None:
    """Return the limits after a smooth function of positions."""
    return position.limits and partial(_moved, position.limits, move)


def joined_limits(
    positions: Sequence[Column], shifts: Array, groups: Sequence[Sequence[tuple[int, int]]]
) -> Callable[[], Array] | None:
    if not any(column.limits for column in positions):
        return None
    unknown = [partial(np.tile, UNKNOWN, (len(column.rows), 1, 1)) for column in positions]
    sources = [column.limits or other for column, other in zip(positions, unknown, strict=True)]
    return partial(_joined, sources, shifts, groups)


def _moved(boxes: Callable[[], Array], move: Callable[[Array], Array]) -> Array:
    before = boxes()
    with np.errstate(all="ignore"):
        size = np.abs(before[:, 1] - before[:, 0]).max(axis=1)
        is_small = (size <= _WIDEST) & (np.abs(before).max(axis=(1, 2)) <= _WIDEST)
    corners = before[is_small][:, _CORNERS, np.arange(3)].reshape(-1, 3)
    corners = move(corners.astype(np.float32)).reshape(-1, 8, 3).astype(np.float64)
    low, high = corners.min(axis=1), corners.max(axis=1)
    margin = _MARGIN * (high - low).max(axis=1) + 1e-6 * np.abs(corners).max(axis=(1, 2))
    after = np.where(np.isnan(before), np.nan, UNKNOWN)
    after[is_small] = np.stack([low - margin[:, None], high + margin[:, None]], axis=1)
    return after


def _joined(
    sources: Sequence[Callable[[], Array]],
    shifts: Array,
    groups: Sequence[Sequence[tuple[int, int]]],
) -> Array:
    with np.errstate(over="ignore"):  # Rounded as the positions are.
        own = [(at() + by).astype(np.float32) for at, by in zip(sources, shifts, strict=True)]
    parts = (np.array([own[which][block] for which, block in group]) for group in groups)
    return np.array([(np.fmin.reduce(at[:, 0]), np.fmax.reduce(at[:, 1])) for at in parts], float)
