"""Describe the surroundings of places at many sizes, in numbers that no turn or light changes."""

from typing import NamedTuple

import numpy as np

from splatflow.formats.splat_values import Array
from splatflow.splats.registration.neighbourhoods import FIELDS, SHELLS
from splatflow.splats.registration.pyramid import PATCH, Pyramid

_FEWEST_PLACES, _MOST_PLACES, _FEWEST_SPLATS = 150, 12_000, 50
# The first level to describe, and how many levels finer the cells are that a description sums.
_COARSEST, _FINER = 24, 2
_DEGREES = slice(1, 4), slice(4, 9), slice(9, 16)
_FIELD = np.arange(FIELDS * SHELLS) // SHELLS
# The height has either sign, so it pairs only with itself. Hues pair with themselves and shape.
_PAIRED = (0, 0), (1, 1), (0, 2), (2, 2), (3, 3), (4, 4), (2, 3)
_ONE, _OTHER = np.array(
    [
        (i, j)
        for i, j in np.transpose(np.triu_indices(len(_FIELD)))
        if (_FIELD[i], _FIELD[j]) in _PAIRED
    ]
).T
_FAINT_RELIEF, _FAINT_COLOUR = 0.003, 0.01
OF_SHAPE = np.concatenate([_FIELD < 1, *[_FIELD[_OTHER] < 2] * len(_DEGREES)])
"""The numbers of a description that colour has no part in."""


class Features(NamedTuple):
    places: Array
    radius: float
    description: Array


def features_of(pyramid: Pyramid) -> list[Features]:
    """Return those of each size, down to where the sample is too thin or the places too many."""
    found: list[Features] = []
    most = 0
    for level in range(_COARSEST, _FINER, -1):
        places, radius = pyramid[level].places, PATCH * pyramid.cell(level)
        around = pyramid[level].patches.moments(places, radius)
        rows = np.flatnonzero(around.splats >= _FEWEST_SPLATS)
        if len(rows) > _MOST_PLACES or len(rows) < 0.7 * most:
            break
        if (most := max(most, len(rows))) >= _FEWEST_PLACES:
            near = pyramid[level - _FINER].within(radius)
            harmonics = near.harmonics(places[rows], radius, around.part(rows))
            found.append(Features(places[rows], radius, _invariants(harmonics).astype(np.float16)))
    return found


def _invariants(found: Array) -> Array:
    found = found.reshape(len(found), FIELDS, SHELLS, -1)
    area = found[:, 0, :, 0]
    shares = area / area.sum(axis=1, keepdims=True)
    found /= (area + 0.05 * area.sum(axis=1, keepdims=True))[:, None, :, None]
    found[:, 0, :, 0] = shares
    for fields, faint in ((slice(1, 2), _FAINT_RELIEF), (slice(2, 5), _FAINT_COLOUR)):
        part = found[:, fields]
        part /= np.sqrt(np.einsum("nfsh,nfsh->n", part, part) + faint**2)[:, None, None, None]
    found = found.reshape(len(found), FIELDS * SHELLS, -1)
    products = np.hstack(
        [(found[:, :, at] @ found[:, :, at].mT)[:, _ONE, _OTHER] for at in _DEGREES]
    )
    return np.hstack([found[:, :, 0], np.sign(products) * np.sqrt(abs(products))])
