"""Measure the same small patches in two scans, with one laid on the other."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from splatflow.formats.splat_values import Array
from splatflow.place.axes import turned
from splatflow.place.similarity import Similarity
from splatflow.splats.registration.neighbourhoods import Moments
from splatflow.splats.registration.pyramid import PATCH, Pyramid, evenly

FEWEST_PATCHES, FEWEST_SPLATS = 40, 10

# Light is taken to be even within a region, which is this many radii wide.
_REGION = 4


@dataclass(frozen=True)
class Contact:
    """The patches that both scans have. Vectors are in the moving one's axes, and in radii."""

    places: Array
    radius: float
    ours: Moments
    normal: Array
    theirs: Moments
    stands_for: float
    """How many of the level's patches each one stands for."""

    @cached_property
    def gap(self) -> Array:
        """From our surface to theirs, along the normal."""
        return dot(self.normal, self.theirs.middle - self.ours.middle)

    @cached_property
    def thickness(self) -> Array:
        """The standard deviation of that distance between two splats."""
        both = self.ours.covariance + self.theirs.covariance
        return np.asarray(np.einsum("ni,nij,nj->n", self.normal, both, self.normal).clip(0) ** 0.5)

    @cached_property
    def region(self) -> Array:
        index = np.floor(self.places / (_REGION * self.radius)).astype(np.int64)
        keys = (index[:, 0] * 2**21 + index[:, 1]) * 2**21 + index[:, 2]
        return np.unique(keys, return_inverse=True)[1]

    @property
    def patches(self) -> float:
        return len(self.places) * self.stands_for

    def detail(self, values: Array, weights: Array) -> Array:
        """Return each column less its mean over the region."""
        total = np.bincount(self.region, weights) + 1e-300
        means = [np.bincount(self.region, weights * column) / total for column in values.T]
        return np.asarray(values - np.transpose(means)[self.region])

    def along_surface(self, slope: Array) -> Array:
        normal = self.normal[:, None]
        return np.asarray(slope - normal * dot(slope, normal)[..., None])


class Probe:
    """Some patches of the moving scan at one level, to lay on the other in any pose."""

    def __init__(
        self, moving: Pyramid, fixed: Pyramid, level: int, pose: Similarity, most: int
    ) -> None:
        """It keeps at most so many, of those that touch the other scan in this pose."""
        self._fixed, self.radius = fixed, PATCH * moving.cell(level)
        places = evenly(every := moving[level].places, 8 * most).astype(np.float64)
        self._stands_for = len(every) / max(len(places), 1)
        radius = pose.scale * self.radius
        touching = places[fixed.patches(radius).weights(pose(places), radius) > 0]
        places = evenly(touching, most)
        self._stands_for *= len(touching) / max(len(places), 1)
        ours = moving[level].patches.moments(places, self.radius)
        rows = np.flatnonzero(ours.splats >= FEWEST_SPLATS)
        self._places, self._ours = places[rows], ours.part(rows)
        self._normal = self._ours.normal

    def contact(self, pose: Similarity) -> Contact:
        theirs = measured(self._fixed, self._places, self.radius, pose)
        rows = np.flatnonzero(theirs.splats >= FEWEST_SPLATS)
        both = self._ours.part(rows), self._normal[rows], theirs.part(rows)
        return Contact(self._places[rows], self.radius, *both, self._stands_for)


def measured(fixed: Pyramid, places: Array, radius: float, pose: Similarity) -> Moments:
    """Return the patches on which those of the moving scan come to lie, in its axes."""
    found = fixed.patches(pose.scale * radius).moments(pose(places), pose.scale * radius)

    def back(vectors: Array) -> Array:
        return turned(pose.turn.T, vectors.reshape(-1, 3)).reshape(vectors.shape)

    covariance = back(back(found.covariance).mT)
    return found._replace(middle=back(found.middle), covariance=covariance, slope=back(found.slope))


def dot(one: Array, other: Array) -> Array:
    return np.asarray(np.einsum("...i,...i->...", one, other))
