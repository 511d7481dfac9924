"""Improve a pose by robust least squares on surfaces and colour, from coarse patches to fine."""

from typing import NamedTuple

import numpy as np

from splatflow.formats.splat_values import Array
from splatflow.place.similarity import Similarity
from splatflow.splats.edits.motion import matrix_of
from splatflow.splats.registration.contact import FEWEST_PATCHES, Contact, Probe, dot
from splatflow.splats.registration.pyramid import Pyramid

_MOST_STEPS, _SETTLED, _LONGEST_STEP = 12, 0.01, 0.5
# In radii: differences under these are rounding.
_THINNEST, _LEAST_GAP = 0.03, 0.02
# Whole surfaces lie a little deeper in one scan than in another. A pattern does not slide so.
_FOR_COLOUR = 3
_DAMPING = 1e-4


class Equations(NamedTuple):
    """Each patch asks that `direction @ its_shift == misfit`: by its surface, and three colours."""

    levers: Array
    """From the middle of the patches, over their spread."""
    middle: Array
    spread: float
    direction: Array
    misfit: Array
    weight: Array
    gain: float
    """Takes the other scan's contrast to this one's."""

    @classmethod
    def of(cls, contact: Contact) -> "Equations":
        ours, theirs, normal = contact.ours, contact.theirs, contact.normal
        offset = theirs.middle - ours.middle
        # At the edge of one scan, the two patches do not cover the same ground.
        trust = 1 / (1 + ((dot(offset, offset) - contact.gap**2) / 0.2**2) ** 2)
        trust /= 1 + 10 / ours.splats + 10 / theirs.splats
        by_surface = trust * _robust(contact.gap, contact.thickness + _THINNEST, _LEAST_GAP)

        trust = trust / (1 + (contact.gap / 0.3) ** 4)
        own, other = (contact.detail(each.colour, trust) for each in (ours, theirs))
        powers = [np.einsum("n,nc->c", trust, at) + 1e-12 for at in (own**2, other**2, own * other)]
        gain = float(np.sqrt(powers[0].sum() / powers[1].sum()))
        slope = contact.along_surface(ours.slope + gain * theirs.slope) / 2
        tint = contact.detail(
            ours.colour - gain * theirs.colour + dot(slope, offset[:, None]), trust
        )
        # Lidar's colours may be missing, or be heights. They count as far as they prove alike.
        likeness = powers[2].clip(0) ** 2 / (powers[0] * powers[1])
        blur = 0.3 * np.sqrt(dot(slope, slope))
        blur += blur.mean(axis=0) + 1e-9
        by_colour = [
            _FOR_COLOUR * trust * likeness[k] * _robust(tint[:, k], blur[:, k], 0.05)
            for k in range(3)
        ]
        middle = contact.places.mean(axis=0)
        spread = float(np.sqrt(((contact.places - middle) ** 2).sum(axis=1).mean()))
        return cls(
            (contact.places - middle) / spread,
            middle,
            spread,
            np.concatenate([normal[:, None], slope], axis=1),
            np.column_stack([contact.gap, tint]),
            np.column_stack([by_surface, *by_colour]),
            gain,
        )

    def rows(self, direction: Array, free: int) -> Array:
        """Return how a shift, a turn and with 7 free a growth move each patch that way."""
        levers = self.levers[:, None]
        parts = direction, np.cross(levers, direction), dot(levers, direction)[..., None]
        return np.concatenate(parts, axis=2)[..., :free]

    def product(self, one: Array, other: Array) -> Array:
        """Not a matrix product, whose rounding depends on the threads of the maths library."""
        one = (one * self.weight[..., None]).reshape(-1, one.shape[2]).T.copy()
        return np.asarray(np.einsum("in,jn->ij", one, other.reshape(-1, other.shape[2]).T.copy()))

    def step(self, free: int) -> Array:
        rows = self.rows(self.direction, free)
        stiffness = self.product(rows, rows)
        stiffness += (_DAMPING * np.trace(stiffness) / free + 1e-300) * np.eye(free)
        step = np.linalg.solve(stiffness, self.product(rows, self.misfit[..., None]))[:, 0]
        return np.pad(step, (0, 7 - free))

    def moved(self, pose: Similarity, step: Array, radius: float) -> Similarity:
        shift, spin = step[:3] * radius, step[3:] * radius / self.spread
        turn, growth = matrix_of(np.array([1, *spin[:3] / 2])), float(np.exp(spin[3]))
        shift = self.middle + shift - growth * turn @ self.middle
        return Similarity(pose.turn @ turn, pose.scale * growth, pose(shift))


def refined(
    moving: Pyramid, fixed: Pyramid, level: int, pose: Similarity, free: int, patches: int
) -> tuple[Similarity, Contact] | None:
    """Return the pose that fits best at one level, or None if the scans do not touch."""
    probe = Probe(moving, fixed, level, pose, patches)
    for _ in range(_MOST_STEPS):
        if len((contact := probe.contact(pose)).places) < FEWEST_PATCHES:
            return None
        step = (equations := Equations.of(contact)).step(free)
        length = float(np.linalg.norm(step))
        # Noise in the directions makes every step too short.
        pose = equations.moved(pose, step * min(1.4, _LONGEST_STEP / (length or 1)), probe.radius)
        if length < _SETTLED * (1000 / patches) ** 0.5:
            break
    return pose, contact


def _robust(misfit: Array, expected: Array, least: float) -> Array:
    """Return Cauchy's weights, for misfits that are in proportion to what is `expected`."""
    usual = expected * max(1.5 * float(np.median(abs(misfit) / expected)), least)
    return np.asarray(1 / (usual**2 + misfit**2 / 3))
