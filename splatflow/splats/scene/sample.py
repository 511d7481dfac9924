"""A deterministic sample of the kept splats, independent of their order and chunking."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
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
# A dense sample has this share of the splats, up to about this many.
_DENSE_SHARE, _MOST_DENSE = 1 / 8, 131_072
UNUSABLE = 2**64 - 1
_OF_ENVIRONMENT = np.uint64(2**63)
"""No hash has this bit, so with it the environment ranks last."""
# The subject lies within three quarters of a side of the box that holds all but these tails.
_TAIL, _FENCE = 0.1, 0.75
_INNER_TAIL, _FAR = 0.3, 3
BODY_TAIL = 0.01
# From its body outwards, the bulk takes in what is this dense against the body, and a margin.
_BULK_TAIL, _SPARSEST, _MARGIN = 0.02, 0.03, 0.02


@dataclass(frozen=True)
class Sample:
    kept: int
    """The splats that it stands for."""
    position: Array
    """Each axis is contiguous, which makes sorts and sums along it several times faster."""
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
        if len(self.position) > _SAMPLED:
            return self.sparse.fence
        (low, high), inner = (trimmed(self.position, share) for share in (_TAIL, _INNER_TAIL))
        beyond = abs(np.array([low, high]) - inner) > _FAR * np.ptp(inner, axis=0).max()
        if beyond.sum() >= 4:  # So much background lies all around that it passes the tails.
            reach = _FAR * np.ptp(inner, axis=0).max()
            near = self.within(np.array([inner[0] - reach, inner[1] + reach]))
            if near.any():  # A few splats may have none in their middle.
                low, high = trimmed(self.position[near], _TAIL)
        slack = _FENCE * (high - low).max() or np.ptp(self.position, axis=0).max()
        slack = slack + self.usual_reach or 1.0
        return np.array([low - slack, high + slack])

    @cached_property
    def subject(self) -> "Sample":
        return self.part(np.flatnonzero(self.within(self.fence)))

    @property
    def sparse(self) -> "Sample":
        """The usual sample, which is the start of a dense one. Caching itself would be a cycle."""
        return self if len(self.position) <= _SAMPLED else self._start

    @cached_property
    def _start(self) -> "Sample":
        return replace(self.part(np.arange(_SAMPLED)), kept=self.kept)

    @cached_property
    def body(self) -> Array:
        """The lowest and highest corner of the subject, without its thin outskirts."""
        return np.array(trimmed(self.subject.position, BODY_TAIL))

    @cached_property
    def bulk(self) -> Array:
        """The corners of a box that ends where the splats thin out to floaters or a background."""
        ranked = np.sort(self.subject.position, axis=0)
        tail = int(_BULK_TAIL * len(ranked))
        side = ranked[-1 - tail] - ranked[tail]
        corners = []
        for outwards in (ranked[tail::-1], ranked[-1 - tail :]):
            shares = np.arange(len(outwards))[:, None] / len(ranked)
            gain = shares * side - _SPARSEST * abs(outwards - outwards[0])
            corners.append(outwards[gain.argmax(axis=0), range(3)])
        return np.asarray(corners + (_MARGIN * side + self.usual_reach) * np.array([[-1], [1]]))

    def within(self, box: Array) -> Array:
        return np.asarray(((self.position >= box[0]) & (self.position <= box[1])).all(axis=1))

    def part(self, rows: Array) -> "Sample":
        kept = round(self.kept * (len(rows) / len(self.position)))
        parts = self.position, self.radius, self.longest, self.opacity
        return Sample(kept, *(part.T.take(rows, axis=-1).T for part in parts))


def trimmed(points: Array, share: float) -> tuple[Array, Array]:
    """Return the corners of the box that holds all but this share at each end of each axis."""
    ranked, tail = np.sort(points, axis=0), int(share * len(points))
    return ranked[tail], ranked[-1 - tail]


def sampling(cloud: Cloud, context: PlanContext, dense: bool = False) -> Plan[Sample]:
    """Plan a sample. It leaves out any environment, which is no subject, unless that is all."""
    tasks = _TASKS_PER_SLOT * context.budget.slots
    surveying = Scan(cloud, sampled_names(cloud)).plan("Surveying", tasks, context)

    def run(workspace: Workspace) -> Sample:
        sampler = Sampler(dense, total := cloud.count * cloud.is_counted)
        for part in surveying.run(workspace, _sampled, dense, total):
            sampler.add(part)
        if not (kept := sampler.kept):
            raise nothing_kept(cloud)
        if (sample := sampler.sample()) is None:
            raise SplatflowError(
                f"There is nothing to survey: none of the {kept:,} splats has a finite position, "
                "size and opacity."
            )
        return sample

    return Plan([surveying], run)


def sampled_names(cloud: Cloud) -> list[str]:
    return [*_NAMES, *[ENVIRONMENT] * cloud.has(ENVIRONMENT)]


SamplePart = tuple[int, Array, Array]
"""A count of kept splats, and the hashes and values of those that may be in the sample."""


class Sampler:
    """Gathers the distinct splats that hash lowest, from blocks or from other samplers' parts."""

    def __init__(self, dense: bool, total: int = 0) -> None:
        """`total` is at most the cloud's kept splats. Knowing it keeps a dense part small."""
        self._dense, self._total, self.kept = dense, total, 0
        self._hashes, self._values = [np.empty(0, np.uint64)], [np.empty((0, 7), np.float32)]
        self._ceiling = np.uint64(UNUSABLE)

    def read(self, block: Block) -> None:
        rows = kept_rows(block)
        found = hashes_of(block, rows)
        if ENVIRONMENT in block:
            found[block[ENVIRONMENT][rows]] |= _OF_ENVIRONMENT
        low = np.flatnonzero(found < self._ceiling)
        self.add((len(rows), found[low], np.column_stack([block[n][rows[low]] for n in _NAMES])))

    def add(self, part: SamplePart) -> None:
        self.kept += part[0]
        self._hashes.append(part[1])
        self._values.append(part[2])
        if sum(map(len, self._hashes)) > 2 * max(_SAMPLED, len(self._hashes[0])):
            self.part()

    def part(self) -> SamplePart:
        """Drop what can no longer be in the sample, and return the rest."""
        share = self._dense * min(_DENSE_SHARE, _MOST_DENSE / max(self.kept, self._total, 1))
        joined, limit = np.concatenate(self._hashes), np.uint64(share * 2**63)
        order = np.argsort(joined)
        first = order[np.diff(joined[order], prepend=np.uint64(UNUSABLE)) != 0]
        first = first[: max(_SAMPLED, np.searchsorted(joined[first], limit))]
        self._hashes, self._values = [joined[first]], [np.concatenate(self._values).take(first, 0)]
        if len(first) >= _SAMPLED:
            self._ceiling = max(limit, joined[first[-1]])
        return self.kept, self._hashes[0], self._values[0]

    def sample(self) -> Sample | None:
        _, hashes, rows = self.part()
        in_scene = np.count_nonzero(hashes < _OF_ENVIRONMENT)
        if not len(rows := rows[: in_scene or None].astype(np.float64, "F")):
            return None
        a, b, c = sizes = np.exp(rows[:, 3:6].clip(max=80)).T
        radius = (((a * b) ** 2 + (b * c) ** 2 + (c * a) ** 2) / 3) ** 0.25
        return Sample(self.kept, rows[:, :3], radius, sizes.max(axis=0), opacity_of(rows[:, 6]))


def hashes_of(block: Block, rows: Array) -> Array:
    """Return 63 bits of each splat's position, size and opacity, or `UNUSABLE` for a NaN."""
    found = np.empty(len(rows), np.uint64)
    flats, strides = zip(*(flat_rows(block[name], np.uint32) for name in _NAMES), strict=True)
    _hash(flats, strides, rows, found)
    return found


def _sampled(blocks: Iterator[Block], _: Sequence[int], dense: bool, total: int) -> SamplePart:
    sampler = Sampler(dense, total)
    for block in blocks:
        sampler.read(block)
        del block  # Or it is held while the next is read.
    return sampler.part()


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
        hashes[j] = mixed >> u(1) if usable else u(UNUSABLE)
