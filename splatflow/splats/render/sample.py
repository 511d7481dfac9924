"""The first pass of a picture: a sample of the kept splats, which no order or blocks can change."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from splatflow.core.errors import SplatflowError
from splatflow.core.jit import kernel
from splatflow.engine.plan import Plan, PlanContext
from splatflow.engine.workspace.workspace import Workspace
from splatflow.formats.splat_values import Array, Block, opacity_of
from splatflow.formats.strided import flat_rows
from splatflow.splats.cloud import ENVIRONMENT, Cloud
from splatflow.splats.scan import Scan, nothing_kept
from splatflow.splats.sort.records import kept_rows

_NAMES = "position", "log_scale", "opacity_logit"
_SAMPLED, _TASKS_PER_SLOT = 16_384, 3
_UNUSABLE = 2**64 - 1
_OF_ENVIRONMENT = np.uint64(2**63)
"""No hash has this bit, so with it the environment ranks last."""
# The subject lies within three quarters of a side of the box that holds all but these tails.
_TAIL, _FENCE = 0.1, 0.75


@dataclass(frozen=True)
class Sample:
    kept: int
    """The splats that it stands for."""
    position: Array
    radius: Array
    """The usual standard deviation, as seen from any side."""
    longest: Array
    opacity: Array

    @cached_property
    def usual_reach(self) -> float:
        return float(np.quantile(self.reach, 0.75))

    @property
    def reach(self) -> Array:
        """How far from its centre each splat shows."""
        return np.asarray(3 * self.radius * np.sqrt(self.opacity))

    @cached_property
    def fence(self) -> Array:
        """The corners of a box that holds the subject, without any far background."""
        low, high = trimmed(self.position, _TAIL)
        slack = _FENCE * (high - low).max() or np.ptp(self.position, axis=0).max()
        slack = slack + self.usual_reach or 1.0
        return np.array([low - slack, high + slack])

    @cached_property
    def subject(self) -> "Sample":
        inside = self.within(self.fence)
        parts = (self.position, self.radius, self.longest, self.opacity)
        return Sample(round(self.kept * inside.mean()), *(part[inside] for part in parts))

    def within(self, box: Array) -> Array:
        return np.asarray(((self.position >= box[0]) & (self.position <= box[1])).all(axis=1))


def trimmed(points: Array, share: float) -> tuple[Array, Array]:
    """Return the corners of the box that holds all but this share at each end of each axis."""
    ranked, tail = np.sort(points, axis=0), int(share * len(points))
    return ranked[tail], ranked[-1 - tail]


def sampling(cloud: Cloud, context: PlanContext) -> Plan[Sample]:
    """Plan a sample. It leaves out any environment, which is no subject, unless that is all."""
    tasks = _TASKS_PER_SLOT * context.budget.slots
    names = [*_NAMES, *[ENVIRONMENT] * cloud.has(ENVIRONMENT)]
    surveying = Scan(cloud, names).plan("Surveying", tasks, context)

    def run(workspace: Workspace) -> Sample:
        counts, hashes, values = zip(*surveying.run(workspace, _lowest), strict=True)
        if not (kept := sum(counts)):
            raise nothing_kept(cloud)
        lowest, rows = _distinct(hashes, values)
        in_scene = np.count_nonzero(lowest < _OF_ENVIRONMENT)
        if not len(rows := rows[: in_scene or None].astype(np.float64)):
            raise SplatflowError(
                f"There is nothing to draw: none of the {kept:,} splats has a finite position, "
                "size and opacity."
            )
        a, b, c = sizes = np.exp(rows[:, 3:6].clip(max=80)).T
        radius = (((a * b) ** 2 + (b * c) ** 2 + (c * a) ** 2) / 3) ** 0.25
        return Sample(kept, rows[:, :3], radius, sizes.max(axis=0), opacity_of(rows[:, 6]))

    return Plan([surveying], run)


def _lowest(blocks: Iterator[Block], _: Sequence[int]) -> tuple[int, Array, Array]:
    """Count the kept splats, and return the distinct ones that hash lowest."""
    kept, ceiling = 0, np.uint64(_UNUSABLE)
    hashes, values = [np.empty(0, np.uint64)], [np.empty((0, 7), np.float32)]
    for block in blocks:
        rows = kept_rows(block)
        found, kept = np.empty(len(rows), np.uint64), kept + len(rows)
        flats, strides = zip(*(flat_rows(block[name], np.uint32) for name in _NAMES), strict=True)
        _hash(flats, strides, rows, found)
        if ENVIRONMENT in block:
            found[block[ENVIRONMENT][rows]] |= _OF_ENVIRONMENT
        low = np.flatnonzero(found < ceiling)
        hashes.append(found[low])
        values.append(np.column_stack([block[name][rows[low]] for name in _NAMES]))
        del block  # Or it is held while the next is read.
        if sum(map(len, hashes)) > 2 * _SAMPLED:
            hashes, values = ([each] for each in _distinct(hashes, values))
            ceiling = hashes[0][-1] if len(hashes[0]) == _SAMPLED else ceiling
    return kept, *_distinct(hashes, values)


def _distinct(hashes: Sequence[Array], values: Sequence[Array]) -> tuple[Array, Array]:
    joined = np.concatenate(hashes)
    order = np.argsort(joined)
    first = order[np.diff(joined[order], prepend=np.uint64(_UNUSABLE)) != 0][:_SAMPLED]
    return joined[first], np.concatenate(values).take(first, axis=0)


@kernel
def _hash(columns: tuple[Array, ...], strides: tuple[int, ...], rows: Array, hashes: Array) -> None:
    """Without its sign, a float's bits order as it does, with NaN above infinity."""
    u, magnitude, infinity = np.uint64, 0x7FFFFFFF, 0x7F800000
    position, log_scale, logit = columns
    for j in range(len(rows)):
        opacity = logit[u(rows[j] * strides[2])]
        mixed, usable = u(opacity), opacity & magnitude <= infinity
        for k in range(3):
            at, size = position[u(rows[j] * strides[0] + k)], log_scale[u(rows[j] * strides[1] + k)]
            usable &= at & magnitude < infinity
            usable &= (size & magnitude < infinity) | (size == 0xFF800000)
            mixed = (mixed ^ mixed >> u(32) ^ u(at) << u(32) ^ u(size)) * u(0xD6E8FEB86659FD93)
        mixed = (mixed ^ mixed >> u(32)) * u(0x9E3779B97F4A7C15)
        hashes[j] = mixed >> u(1) if usable else u(_UNUSABLE)
