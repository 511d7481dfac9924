"""Find the poses in which two samples may agree, and refine them."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from splatflow.formats.splat_values import Array
from splatflow.place.similarity import Similarity
from splatflow.splats.registration.contact import Contact, Probe
from splatflow.splats.registration.evidence import Evidence, Scan, firmness, resemblance, weighed
from splatflow.splats.registration.features import Features, features_of
from splatflow.splats.registration.pyramid import PATCH, PER_OCTAVE, Pyramid
from splatflow.splats.registration.refining import Equations, refined
from splatflow.splats.registration.search import proposals

# Patches to refine on: for a guess, for a pose to judge, and for the result.
_FEW, _SOME, _MANY = 700, 2000, 24_000
# Patches that the scans share, past which finer ones add nothing: to judge, and for the result.
_TO_JUDGE, _TO_POLISH = 8000, 200_000
_TRIED, _JUDGED = 14, 5
SAME = 0.01
"""Poses that are less far apart are one."""


class Fit(NamedTuple):
    """Lengths are those of the fixed scan."""

    pose: Similarity
    residual: float
    uncertainty: float
    free_scale: float
    """The one that fits best, even if another is held."""


@dataclass
class Registration:
    moving: Scan
    fixed: Scan
    scale: float | None
    """The one to hold, if any."""

    @classmethod
    def of(cls, moving: list[Array], fixed: list[Array], scale: float | None) -> "Registration":
        return cls(Scan(*map(Pyramid, moving)), Scan(*map(Pyramid, fixed)), scale)

    @property
    def has_colour(self) -> bool:
        return self.moving.searched.has_colour and self.fixed.searched.has_colour

    def near(self, start: Similarity) -> Iterator[Evidence]:
        """Yield where a start leads, from ever coarser patches, which reach ever further."""
        size = min(self.moving.searched.width, self.fixed.searched.width / start.scale)
        for share in (0.02, 0.06):
            if (rough := self._rough(start, share * size)) and (found := self._judged(*rough[:2])):
                yield found

    def anywhere(self, by_colour: bool) -> list[Evidence]:
        """Return the likeliest distinct poses, mirrored ones too."""
        proposed = proposals(*self._features, by_colour, self.scale)[:_TRIED]
        tried = [
            (resemblance(rough[2]), *rough[:2])
            for each in proposed
            if 8 * each.votes >= proposed[0].votes
            and (rough := self._rough(each.pose, 0.7 * each.radius))
        ]
        tried.sort(key=lambda each: -each[0])
        poses, found = list[Similarity](), []
        for score, level, pose in tried:
            is_new = all(self.apart(pose, other) > SAME for other in poses)
            if is_new and score >= 0.6 * tried[0][0] and len(poses) < _JUDGED:
                poses.append(pose)
                found.append(self._judged(level, pose))
        return [each for each in found if each]

    def apart(self, one: Similarity, other: Similarity) -> float:
        """Return how far apart two poses put the moving scan, as a share of its width."""
        scan = self.moving.searched
        distances = np.linalg.norm(one(scan.splats) - other(scan.splats), axis=1)
        return float(np.median(distances)) / (scan.width * one.scale)

    @cached_property
    def _features(self) -> tuple[list[Features], list[Features]]:
        return features_of(self.moving.searched), features_of(self.fixed.searched)

    @property
    def _free(self) -> int:
        return 6 if self.scale else 7

    def _rough(self, pose: Similarity, radius: float) -> tuple[int, Similarity, Contact] | None:
        """Refine on few patches of this radius, and of half that if the samples show them."""
        scans = self.moving.searched, self.fixed.searched
        level = self.moving.searched.level_of(radius / PATCH)
        for coarser in range(level, level + 2 * PER_OCTAVE, 2):
            if first := refined(*scans, coarser, pose, self._free, _FEW):
                finer = max(coarser - PER_OCTAVE, 0)
                second = refined(*scans, finer, first[0], self._free, _FEW)
                is_shown = second and second[1].patches > first[1].patches
                return (finer, *second) if second and is_shown else (coarser, *first)
        return None

    def _judged(self, level: int, pose: Similarity) -> Evidence | None:
        scans = self.moving.searched, self.fixed.searched
        level, pose = _descended(*scans, level, pose, self._free, _TO_JUDGE, 1.3)
        return weighed(self.moving, self.fixed, level, pose, self._free)


def polished(moving: Pyramid, fixed: Pyramid, start: Similarity, radius: float, free: int) -> Fit:
    """Refine on whole samples, from patches of this radius down to the finest that they show."""
    level = moving.level_of(radius / PATCH)
    level, pose = _descended(moving, fixed, level, start, free, _TO_POLISH, 0.8)
    last = refined(moving, fixed, level, pose, free, _MANY)
    if last is None:
        return Fit(pose, np.inf, np.inf, pose.scale)
    pose, contact = last
    _, covariance = firmness(contact, equations := Equations.of(contact), free)
    levers = (moving.splats - equations.middle) / equations.spread
    moves = equations._replace(levers=levers).rows(np.tile(np.eye(3), (len(levers), 1, 1)), free)
    errors = np.sqrt(np.einsum("nai,ij,naj->n", moves, covariance, moves).clip(0))
    figures = np.array([np.median(abs(contact.gap)), np.quantile(errors, 0.9)])
    residual, uncertainty = (figures * contact.radius * pose.scale).tolist()
    freed = refined(moving, fixed, level, pose, 7, _SOME) if free < 7 else None
    return Fit(pose, residual, uncertainty, (freed or last)[0].scale)


def _descended(
    moving: Pyramid,
    fixed: Pyramid,
    level: int,
    pose: Similarity,
    free: int,
    enough: int,
    growth: float,
) -> tuple[int, Similarity]:
    """Refine at ever finer levels, while each has `growth` times the shared patches of the best."""
    most = Probe(moving, fixed, level, pose, _SOME).contact(pose).patches
    while level >= 2 and most < enough:
        finer = refined(moving, fixed, level - 2, pose, free, _SOME)
        if not finer or finer[1].patches < growth * most:
            break
        level, pose, most = level - 2, finer[0], max(most, finer[1].patches)
    return level, pose
