"""Find two scans' surfaces in one square of the map, and what speaks for a change between them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from splatflow.formats.splat_values import Array
from splatflow.splats.maps.change.layers import Layer, layer
from splatflow.splats.render.bins import Strip
from splatflow.splats.render.drawing import Trim, drawn

# In the splats' spacings, and in a footprint's radii: what is part of the surface that shows.
_THICKNESS, _OWN_THICKNESS = 3, 1.5
# Of the gap, from the upper surface down: where a wall would be.
_WALL_MIDDLE, _WALL_REACH = 0.42, 0.12


class Evidence(NamedTuple):
    """For each pixel. The upper surface is B's where the rise is above 0, and else A's."""

    rise: Array
    """B's height minus A's, or NaN where either covers less than half of the pixel."""
    echo: Array
    """The lower scan's opacity about the upper surface. With much, it is only more transparent."""
    wall: Array
    """The upper scan's opacity halfway down to the lower surface."""
    upper_splats: Array
    lower_splats: Array


def evidence(
    scans: Sequence[Sequence[Strip]], trim: Trim | None, spacing: float, pixel_size: float
) -> Evidence:
    a, b = (_surface(strips, trim, spacing, pixel_size) for strips in scans)
    rise, upper = a.depth - b.depth, np.minimum(a.depth, b.depth)
    gap, is_added = abs(rise), rise > 0
    in_a, in_b = (
        layer(
            strips,
            upper + np.where(is_lower, 0, _WALL_MIDDLE * gap),
            np.where(is_lower, gap / 2, _WALL_REACH * gap),
        ).opacity
        for strips, is_lower in zip(scans, (is_added, ~is_added), strict=True)
    )
    return Evidence(
        rise,
        *np.where(is_added, [in_a, in_b], [in_b, in_a]),
        *np.where(is_added, [b.splats, a.splats], [a.splats, b.splats]),
    )


def _surface(strips: Sequence[Strip], trim: Trim | None, spacing: float, size: float) -> Layer:
    """On a slope the splats uphill hide the rest, so the depth that shows is too high."""
    alpha, depth = np.concatenate([drawn(strip, trim)[3:] for strip in strips], axis=1)
    depth[alpha < 0.5] = np.nan
    reach = np.full(depth.shape, _THICKNESS * max(spacing, size), np.float32)
    return layer(strips, depth, reach, _OWN_THICKNESS * size)
