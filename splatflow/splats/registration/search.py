"""Propose poses: match places that look alike, and find the similarities that many agree on."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from splatflow.formats.splat_values import Array
from splatflow.place.similarity import Similarity
from splatflow.splats.registration.features import OF_SHAPE, Features
from splatflow.splats.registration.pyramid import evenly
from splatflow.splats.registration.voting import SCALE_SLACK, SLACK, votes_for

_QUERIES, _BATCH = 3500, 128
# Descriptions are whole numbers of about this length. Their products are then exact in float32,
# so no order of summing in the maths library can change a match.
_LENGTH = 2000
_DRAWS, _VOTES = 600_000, 500_000
_TRIAL_PAIRS, _FEWEST_PAIRS, _MOST_PAIRS = 200, 2000, 30_000
_TRIED, _FEWEST_VOTES = 24, 4
# The maths library would share a longer sum among threads, whose number would change its rounding.
_MOST_FITTED = 2000


class Proposal(NamedTuple):
    pose: Similarity
    votes: float
    radius: float
    """The usual one of its matches, in the scan that moves. The pose is good to a part of that."""


def proposals(
    moving: list[Features], fixed: list[Features], by_colour: bool, scale: float | None
) -> list[Proposal]:
    """Return distinct poses, mirrored ones too, with the most votes first."""
    if not (moving and fixed):
        return []
    matches, likeness = _matches(moving, fixed, by_colour, scale)
    pairs = _pairs(matches, likeness)
    # Where many matches are right, votes are slow to count, and few pairs find every pose.
    usual = votes_for(pairs[:_TRIAL_PAIRS], matches)[0].sum() / _TRIAL_PAIRS
    pairs = pairs[: max(int(_VOTES / (usual + 1)), _FEWEST_PAIRS)]
    votes, thirds = votes_for(pairs, matches)
    found = [
        proposal
        for way in (0, 1)
        for proposal in _distinct(
            matches, np.column_stack([pairs, thirds[:, way]]), votes[:, way], scale, bool(way)
        )
    ]
    return sorted(found, key=lambda each: -each.votes)


def _matches(
    moving: list[Features], fixed: list[Features], by_colour: bool, scale: float | None
) -> tuple[Array, Array]:
    """Return rows as `votes_for` takes them, and how alike each one's two places are."""
    columns = slice(None) if by_colour else OF_SHAPE
    usual = np.vstack([evenly(each.description, 300)[:, columns] for each in (*moving, *fixed)])
    mean, spread = usual.mean(0, np.float32), usual.std(0, np.float32) + 1e-3

    def table(features: list[Features]) -> tuple[Array, Array]:
        places = [np.insert(each.places, 3, each.radius, axis=1) for each in features]
        values = np.vstack([each.description[:, columns] for each in features], dtype=np.float32)
        values -= mean
        values /= spread
        values *= _LENGTH / np.sqrt(np.einsum("ij,ij->i", values, values) + 1e-6)[:, None]
        return np.vstack(places), np.rint(values, out=values)

    (here, ours), (there, theirs) = table(moving), table(fixed)
    # From both sides, since either may be a small part of the other.
    forth = _nearest(ours, here[:, 3], theirs, there[:, 3], scale)
    back = _nearest(theirs, there[:, 3], ours, here[:, 3], scale and 1 / scale)
    found = np.unique(np.vstack([forth, back[:, [1, 0, 2]]]), axis=0)
    here, there = here[found[:, 0]], there[found[:, 1]]
    matches = np.column_stack([here[:, :3], there, np.log(there[:, 3] / here[:, 3])])
    order = np.argsort(matches[:, 7], kind="stable")
    return matches[order], found[order, 2]


def _nearest(
    ours: Array, our_radii: Array, theirs: Array, their_radii: Array, scale: float | None
) -> Array:
    """Return some of our rows, the most alike of theirs to each, and how alike that is."""
    found = [np.empty((0, 3), np.int64)]
    asked = evenly(np.arange(len(ours)), _QUERIES)
    for radius in np.unique(our_radii):
        fitting = np.arange(len(theirs))
        if scale:
            fitting = fitting[abs(np.log(their_radii / radius / scale)) < SCALE_SLACK]
        rows = asked[our_radii[asked] == radius]
        for start in range(0, len(rows) * bool(len(fitting)), _BATCH):
            batch = rows[start : start + _BATCH]
            likeness = ours[batch] @ theirs[fitting[0] : fitting[-1] + 1].T
            best = likeness.argmax(axis=1)
            alike = likeness[np.arange(len(batch)), best].astype(np.int64)
            found.append(np.column_stack([batch, fitting[0] + best, alike]))
    return np.vstack(found)


def _pairs(matches: Array, likeness: Array) -> Array:
    """Draw pairs of the better matches that lie apart, by as much as both of their scales say."""
    better = np.sort(np.argsort(-likeness, kind="stable")[: 2 * len(matches) // 3])
    if len(better) < 3:
        return np.empty((0, 2), np.int64)
    # Any start of this sequence covers all pairs evenly. Neighbours in order have like scales.
    draws = np.arange(min(_DRAWS, len(better) ** 2 // 8))
    first = (draws * 0.7548776662466927 % 1 * len(better)).astype(np.int64)
    second = first + 1 + (draws * 0.5698402909980532 % 1 * len(better) / 4).astype(np.int64)
    pairs = better[np.column_stack([first, second])[second < len(better)]]
    kept = [np.empty((0, 2), np.int64)]
    for batch in np.array_split(pairs, 16):
        one, other = matches[batch[:, 0]], matches[batch[:, 1]]
        here, there = (np.linalg.norm(one[:, at] - other[:, at], axis=1) for at in np.s_[:3, 3:6])
        scale = np.log((there + 1e-300) / (here + 1e-300))
        fits = np.maximum(abs(scale - one[:, 7]), abs(scale - other[:, 7])) < 0.7 * SCALE_SLACK
        kept.append(batch[fits & (there > one[:, 6] + other[:, 6])])
    return np.vstack(kept)[:_MOST_PAIRS]


def _distinct(
    matches: Array, triples: Array, votes: Array, scale: float | None, mirrored: bool
) -> Iterator[Proposal]:
    """Fit the triple with most votes to all that agree with it, set those aside, and go on."""
    here, there, radius = matches[:, :3], matches[:, 3:6], matches[:, 6]
    is_free, votes = np.ones(len(matches), bool), votes.copy()
    for _ in range(_TRIED):
        if not len(votes) or votes.max() < _FEWEST_VOTES:
            return
        rows = triples[best := votes.argmax()]
        votes[best] = 0
        for slack in (1.5, 1.2, 1, 1):
            rows = evenly(rows, _MOST_FITTED)
            weights = radius[rows] ** -2
            pose = Similarity.fit(here[rows], there[rows], weights, scale=scale, mirrored=mirrored)
            if not pose.scale > 0:
                break
            off = np.linalg.norm(pose(here) - there, axis=1) / (SLACK * radius)
            fits = abs(np.log(pose.scale) - matches[:, 7]) < 1.3 * SCALE_SLACK
            if len(rows := np.flatnonzero(fits & (off < slack))) < _FEWEST_VOTES:
                break
        else:
            is_new = 2 * is_free[rows].sum() > len(rows)
            is_free[fits & (off < 2)] = False
            votes[~is_free[triples[:, :2]].all(axis=1)] = 0
            if is_new:
                usual = float(np.median(radius[rows]))
                # Neighbours match alike, rightly or not, so they share a vote.
                apart = len(np.unique(np.floor(there[rows] / usual), axis=0))
                yield Proposal(pose, apart, usual / pose.scale)
