"""Count the matches that agree with each pair of matches."""

import numpy as np

from splatflow.core.jit import inline, kernel
from splatflow.formats.splat_values import Array

SLACK, SCALE_SLACK = 0.45, 0.3
"""How far off a true match may be: in its radii, and in the logarithm of its scale."""

_ANGLES = 32


def votes_for(pairs: Array, matches: Array) -> tuple[Array, Array]:
    """Return each pair's votes, and the third match that has most say, if proper and if mirrored.

    A match is a place in each scan, its radius in the second, and the logarithm of the scale. They
    are in order of the last. Two fix all but a turn about their line, on which the others vote.
    """
    votes, thirds = np.zeros((len(pairs), 2)), np.zeros((len(pairs), 2), np.int64)
    first, second = matches[pairs[:, 0]], matches[pairs[:, 1]]
    lines = second[:, :6] - first[:, :6]
    scale = np.linalg.norm(lines[:, 3:], axis=1) / np.linalg.norm(lines[:, :3], axis=1)
    spans = np.searchsorted(matches[:, 7], np.log(scale)[:, None] + [-SCALE_SLACK, SCALE_SLACK])
    axes = np.hstack([_axes_along(lines[:, :3]) * scale[:, None], _axes_along(lines[:, 3:])])
    _vote(matches, (first[:, :6] + second[:, :6]) / 2, axes, spans, votes, thirds)
    return votes, thirds


def _axes_along(lines: Array) -> Array:
    across = np.cross(lines, np.eye(3)[abs(lines).argmin(axis=1)])
    axes = np.stack([lines, across, np.cross(lines, across)], axis=1)
    return np.asarray(axes / np.linalg.norm(axes, axis=2, keepdims=True)).reshape(-1, 9)


@inline
def _along(matches: Array, row: int, middle: Array, axes: Array, scan: int, axis: int) -> float:
    total = 0.0
    for k in range(3):
        total += (matches[row, 3 * scan + k] - middle[3 * scan + k]) * axes[9 * scan + 3 * axis + k]
    return total


@kernel
def _vote(
    matches: Array, middles: Array, frames: Array, spans: Array, votes: Array, thirds: Array
) -> None:
    tally, say = np.empty((2, _ANGLES)), np.empty((2, _ANGLES))
    speaker = np.zeros((2, _ANGLES), np.int64)
    for pair in range(len(spans)):
        middle, axes = middles[pair], frames[pair]
        for angle in range(_ANGLES):
            tally[0, angle] = tally[1, angle] = say[0, angle] = say[1, angle] = 0.0
        for row in range(np.uint64(spans[pair, 0]), np.uint64(spans[pair, 1])):
            slack = SLACK * matches[row, 6]
            along = _along(matches, row, middle, axes, 0, 0)
            if abs(along - _along(matches, row, middle, axes, 1, 0)) > slack:
                continue
            x = _along(matches, row, middle, axes, 0, 1)
            y = _along(matches, row, middle, axes, 0, 2)
            u = _along(matches, row, middle, axes, 1, 1)
            v = _along(matches, row, middle, axes, 1, 2)
            far = np.sqrt(u * u + v * v)
            if abs(far - np.sqrt(x * x + y * y)) > slack:
                continue
            for mirrored in range(2):
                side = (1 - 2 * mirrored) * y
                turn = np.arctan2(v * x - u * side, u * x + v * side)
                angle = int((turn / (2 * np.pi) + 1) * _ANGLES) % _ANGLES
                # Near the line, a match agrees with any turn.
                tally[mirrored, angle] += min(far / (6 * slack), 1.0)
                if far / slack > say[mirrored, angle]:
                    say[mirrored, angle], speaker[mirrored, angle] = far / slack, row
        for mirrored in range(2):
            for angle in range(_ANGLES):
                beside = tally[mirrored, angle - 1] + tally[mirrored, (angle + 1) % _ANGLES]
                count = tally[mirrored, angle] + 0.5 * beside
                if say[mirrored, angle] and count > votes[pair, mirrored]:
                    votes[pair, mirrored], thirds[pair, mirrored] = count, speaker[mirrored, angle]
