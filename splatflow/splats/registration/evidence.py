"""Judge a pose on what the search never saw: the other half of each sample, in its finest detail.

The two halves of one scan also tell how much of that detail is real, and how much is noise.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from splatflow.formats.splat_values import Array
from splatflow.place.similarity import Similarity
from splatflow.splats.registration.contact import (
    FEWEST_PATCHES,
    FEWEST_SPLATS,
    Contact,
    Probe,
    dot,
    measured,
)
from splatflow.splats.registration.neighbourhoods import Moments
from splatflow.splats.registration.pyramid import Pyramid, evenly
from splatflow.splats.registration.refining import Equations

_PATCHES = 6000
# Detail that is less repeatable than this is taken for noise.
_NOISE, _FAINT = 0.2, 0.02
# In radii: how near a surface is to be on another, and to be in the same part of the scene.
_ON, _NEAR = 0.3, 3
_BLUR = 0.002


class Scan(NamedTuple):
    searched: Pyramid
    held_out: Pyramid


class Evidence(NamedTuple):
    pose: Similarity
    level: int
    colour: float | None
    """The correlation of fine colour, with noise allowed for. None if either scan has none."""
    shape: float | None
    """The same of edges, bumps and bends."""
    agreement: float
    """Of the surface that lies near the other scan, the share that lies on it."""
    hold: float
    """How far the scans agree on what resists the motion that is resisted least."""
    overlaps: tuple[float, float]
    """The share of each scan's splats that lie on the other."""


def weighed(moving: Scan, fixed: Scan, level: int, pose: Similarity, free: int) -> Evidence | None:
    """Return None if the scans hardly touch."""
    seen = Probe(moving.searched, fixed.searched, level, pose, _PATCHES).contact(pose)
    ours = moving.held_out.patches(seen.radius).moments(seen.places, seen.radius)
    theirs = measured(fixed.held_out, seen.places, seen.radius, pose)
    rows = np.flatnonzero(np.minimum(ours.splats, theirs.splats) >= FEWEST_SPLATS / 2)
    if len(rows) < FEWEST_PATCHES:
        return None
    ours, theirs = ours.part(rows), theirs.part(rows)
    contact = replace(seen, places=seen.places[rows], ours=ours, normal=ours.normal, theirs=theirs)
    halves = ours, theirs, seen.ours.part(rows), seen.theirs.part(rows)
    colour = _correlation(*(_colour_detail(contact, half) for half in halves))
    shape = _correlation(*(_shape_detail(contact, half) for half in halves))

    hold, _ = firmness(contact, Equations.of(contact), free)
    radius = contact.radius * pose.scale
    back = Similarity(pose.turn.T, 1 / pose.scale, -pose.shift @ pose.turn / pose.scale)
    forth = _lying_on(moving.held_out, fixed.held_out, contact.radius, pose)
    reverse = _lying_on(fixed.held_out, moving.held_out, radius, back)
    agreement = min(forth[0], reverse[0])
    return Evidence(pose, level, colour, shape, agreement, hold, (forth[1], reverse[1]))


def resemblance(contact: Contact) -> float:
    """Return a quick and rough measure of the same, to choose which poses to judge."""
    return sum(
        _correlation(*(detail(contact, half) for half in (contact.ours, contact.theirs) * 2)) or 0
        for detail in (_colour_detail, _shape_detail)
    )


def _colour_detail(contact: Contact, patches: Moments) -> Array:
    return _levelled(contact.along_surface(patches.slope).reshape(-1, 9), 1e-3)


def _shape_detail(contact: Contact, patches: Moments) -> Array:
    """The inverse stresses the way that a patch faces, and not how evenly splats cover it."""
    facing = np.linalg.inv(patches.covariance + _BLUR * np.eye(3)).reshape(-1, 9)
    facing /= facing[:, ::4].sum(axis=1, keepdims=True)
    return _levelled(contact.detail(facing, np.ones(len(facing))), 0.02)


def _levelled(values: Array, faint: float) -> Array:
    """Give all patches with clear detail one say, or a few sharp edges would decide."""
    power = dot(values, values)
    return np.asarray(values / np.sqrt(power + power.mean() + faint**2)[:, None])


def _correlation(ours: Array, theirs: Array, our_twin: Array, twin: Array) -> float | None:
    """Return None unless both scans have detail that their other halves repeat."""
    pairs = (ours, our_twin), (theirs, twin)
    real = np.array([dot(one, other).mean() for one, other in pairs])
    if (real < _NOISE * np.array([dot(one, one).mean() for one, _ in pairs]) + _FAINT).any():
        return None
    return min(float(dot(ours, theirs).mean() / np.sqrt(real.prod())), 1.0)


def firmness(contact: Contact, equations: Equations, free: int) -> tuple[float, Array]:
    """Return the hold, and the covariance of a step.

    Noise in one scan's normals and slopes seems to resist any motion. What resists in both is real.
    """
    normal = contact.theirs.normal
    normal = normal * np.sign(dot(normal, contact.normal))[:, None]
    sides = (contact.normal, contact.ours.slope), (normal, equations.gain * contact.theirs.slope)
    ours, theirs = (
        equations.rows(np.concatenate([facing[:, None], contact.along_surface(slope)], 1), free)
        for facing, slope in sides
    )
    real = equations.product(ours, theirs)
    real = (real + real.T) / 2
    seeming = (equations.product(ours, ours) + equations.product(theirs, theirs)) / 2
    seeming += 1e-6 * np.trace(seeming) * np.eye(free)
    unit = np.linalg.inv(np.linalg.cholesky(seeming))
    hold = float(np.linalg.eigvalsh(unit @ real @ unit.T)[0])
    # Neighbours err alike, as where one scan's wall is thicker. So whole blocks count as one.
    index = np.floor(3 * equations.levers).astype(np.int64)
    block = np.unique(index, axis=0, return_inverse=True)[1].ravel()
    pulls = np.einsum("nc,nci->in", equations.weight * equations.misfit, (ours + theirs) / 2)
    pulls = np.array([np.bincount(block, each) for each in pulls])
    moves = np.einsum("ij,jn->in", np.linalg.pinv(real), pulls)
    return hold, np.einsum("in,jn->ij", moves, moves)


def _lying_on(one: Pyramid, other: Pyramid, radius: float, pose: Similarity) -> tuple[float, float]:
    """Return the agreement and the overlap of one scan."""
    places = evenly(one.splats, 4096)
    ours = one.patches(radius).moments(places, radius)
    theirs = measured(other, places, radius, pose)
    around = measured(other, places, _NEAR * radius, pose)
    # Beyond the other's edge there is nothing to agree with.
    is_near = (ours.splats >= FEWEST_SPLATS) & (around.splats >= _NEAR**2 * FEWEST_SPLATS / 2)
    is_on = (theirs.splats > 0) & (abs(dot(ours.normal, theirs.middle - ours.middle)) < _ON)
    return (is_on & is_near).sum() / max(is_near.sum(), 1), float((theirs.splats > 0).mean())
