"""The three tasks that each square of a map of change goes through, by way of scratch."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from splatflow.formats.splat_values import Array
from splatflow.splats.maps.change.regions import HALO, Limits, Regions, find_regions, settled
from splatflow.splats.maps.change.surfaces import Evidence, evidence
from splatflow.splats.render.bins import Strip
from splatflow.splats.render.blend import LARGEST_SIDE
from splatflow.splats.render.drawing import Mosaic, Patch, Trim

SIDE = LARGEST_SIDE
EVIDENCE_BYTES, NAME_BYTES = 4 * len(Evidence._fields), 8
_ROW = 2**20
"""More pixels than a row of a map has, with its halo."""


class Totals(NamedTuple):
    """Volumes are in pixels times the unit of the heights, and areas in pixels."""

    added_volume: float
    removed_volume: float
    added_area: int
    removed_area: int
    compared_area: int
    uncertain_area: int


def subtract(scans: Sequence[Sequence[Strip]], trim: Trim, limits: Limits, to: Patch) -> None:
    to.file.write(np.stack(evidence(scans, trim, limits.spacing, limits.pixel_size), axis=-1))


def group(found: Sequence[Patch], limits: Limits, to: Patch) -> Regions:
    rows, columns = _with_halo(to)
    pixels = _ROW * np.array(rows, np.int64)[:, None] + np.array(columns)
    names, regions = find_regions(_evidence(found, to), pixels, limits)
    to.file.write(np.ascontiguousarray(names))
    return regions


def total(
    found: Sequence[Patch],
    named: Sequence[Patch],
    real: Array,
    limits: Limits,
    step: int,
    to: Patch,
) -> tuple[Totals, Array]:
    """Write the square's change. Also return a small copy, a pixel for each `step` of them."""
    own, seen, noise = np.s_[HALO:-HALO, HALO:-HALO], _evidence(found, to), limits.noise
    names = Mosaic(named, _no_name).read(*_with_halo(to))[..., 0]
    with np.errstate(divide="ignore"):
        change = np.ascontiguousarray(settled(seen, np.isin(names, real), limits)[own])
    to.file.write(change)
    added, removed = change[change > noise], -change[change < -noise]
    compared, known = (int(np.isfinite(values).sum()) for values in (seen.rise[own], change))
    volumes = float(added.sum(dtype=float)), float(removed.sum(dtype=float))
    totals = Totals(*volumes, len(added), len(removed), compared, compared - known)

    padded = np.pad(change, [(0, -side % step) for side in change.shape], constant_values=np.nan)
    blocks = padded.reshape(len(padded) // step, step, -1, step)
    counts = np.isfinite(blocks).sum(axis=(1, 3))
    small = np.nansum(blocks, axis=(1, 3)) / np.where(counts, counts, np.nan)
    return totals, small.astype(np.float32)


def no_change(_: Array) -> Array:
    return np.full((1, 1, 1), np.nan, np.float32)


def _no_evidence(_: Array) -> Array:
    return np.full((1, 1, len(Evidence._fields)), np.nan, np.float32)


def _no_name(_: Array) -> Array:
    return np.full((1, 1, 1), -1, np.int64)


def _evidence(patches: Sequence[Patch], square: Patch) -> Evidence:
    return Evidence(*np.moveaxis(Mosaic(patches, _no_evidence).read(*_with_halo(square)), -1, 0))


def _with_halo(square: Patch) -> tuple[range, range]:
    _, left, top, width, height = square
    return range(top - HALO, top + height + HALO), range(left - HALO, left + width + HALO)
