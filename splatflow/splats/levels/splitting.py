"""Split the splats that are too wide for CesiumJS into several that it draws.

It holds four times each covariance as half floats, in metres whatever a tile's transform, so a
splat whose standard deviation reaches 128 m vanishes.
"""

from typing import NamedTuple

import numpy as np

from splatflow.formats.splat_values import Array, Block, logit_of, opacity_of, unit_quaternions

WIDEST = float(np.exp(237 / 16 - 10))
"""123 m: the widest size under that limit that an SPZ holds."""

_MOST_LOG_SCALE = np.log(WIDEST) + 0.03
_MOST_ALONG, _MOST_ROWS = 8, 1 << 17
# A row of pieces may fall short of a splat by this share of one, which opacity makes up for.
_SHORTFALL = 0.25
_MOST_OPAQUE = 0.999


class Split(NamedTuple):
    splats: Block
    wide: int
    """How many were too wide."""
    shrunk: int
    """How many of those would have needed too many pieces."""


def split_wide(splats: Block) -> Split:
    """Return splats that cover what these do, of which none is wider than `WIDEST`."""
    if splats["log_scale"].max() <= _MOST_LOG_SCALE:
        return Split(splats, 0, 0)
    wide = np.flatnonzero(is_wide := (splats["log_scale"] > _MOST_LOG_SCALE).any(axis=1))
    widths = np.exp(splats["log_scale"][wide].clip(max=40), dtype=np.float64) / WIDEST
    for most in range(_MOST_ALONG, 0, -1):
        along = np.ceil(widths - _SHORTFALL).clip(1, most).astype(np.intp)
        counts = along.prod(axis=1) // along.min(axis=1)
        if counts.sum() + len(is_wide) - len(wide) <= _MOST_ROWS:
            break
    shrunk = int(np.count_nonzero((widths > most + _SHORTFALL).any(axis=1)))
    widths = widths.clip(1, most + _SHORTFALL)
    whose = np.arange(len(wide)).repeat(counts)
    pieces = {name: values[wide[whose]] for name, values in splats.items()}
    # Evenly spaced, so that together they have the splat's variance along each of its axes.
    spacing = WIDEST * np.sqrt(12 * (widths**2 - 1) / np.maximum(along**2 - 1, 1))
    offsets = (_places(along, counts) - (along[whose] - 1) / 2) * spacing[whose]
    turn = unit_quaternions(pieces["rotation"])
    across = 2 * np.cross(turn[:, 1:], offsets)
    pieces["position"] += offsets + turn[:, :1] * across + np.cross(turn[:, 1:], across)
    pieces["log_scale"] = pieces["log_scale"].clip(max=np.float32(np.log(WIDEST)))
    # Seen face on, they let through as much light as the splat did.
    share = widths.prod(axis=1) / widths.min(axis=1) / counts
    clear = 1 - opacity_of(pieces["opacity_logit"]).clip(max=_MOST_OPAQUE)
    pieces["opacity_logit"] = logit_of(1 - clear ** share[whose])
    joined = {name: np.concatenate([splats[name][~is_wide], pieces[name]]) for name in splats}
    return Split(joined, len(wide), shrunk)


def _places(along: Array, counts: Array) -> Array:
    """Return each piece's place in its splat's lattice, which is full as seen along any axis."""
    number = np.arange(counts.sum()) - (counts.cumsum() - counts).repeat(counts)
    order = along.argsort(axis=1, kind="stable").repeat(counts, axis=0)
    fewest, middle, _ = np.sort(along, axis=1).repeat(counts, axis=0).T
    row, column = np.divmod(number, middle)
    places = np.empty_like(order)
    np.put_along_axis(places, order, np.column_stack([(row + column) % fewest, column, row]), 1)
    return places
