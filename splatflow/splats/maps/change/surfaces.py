"""Find two scans' surfaces in one square of the map, and what speaks for a change between them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from splatflow.formats.splat_values import Array
from splatflow.splats.maps.change.layers import Layer, layer
from splatflow.splats.render.bins import Strip
from splatflow.splats.render.drawing import Trim, drawn

# What is part of the surface that shows: in spacings, or in pixels, and in a footprint's radii.
THICKNESS, _PIXELS_THICK, _OWN_THICKNESS = 3, 2, 1.5
# The edge of a surface has less opacity than this. What it juts over is within so many thicknesses.
_EDGE_OPACITY, _TALLEST_CLIFF = 2, 200
# Of the gap, from the upper surface down: where a wall would be.
_WALL_MIDDLE, _WALL_REACH = 0.42, 0.12


class Evidence(NamedTuple):
    """For each pixel. The upper surface is B's where the rise is above 0, and else A's.

    A scan's opacity "about" a surface is that within half of the gap of it.
    """

    rise: Array
    """B's height minus A's, or NaN where either covers less than half of the pixel."""
    top: Array
    """The upper scan's opacity about its own surface."""
    echo: Array
    """The lower scan's about the upper surface. With much, it is only more transparent."""
    bottom: Array
    """The lower scan's about its own surface."""
    beneath: Array
    """The upper scan's about the lower surface, as the ground under a floater."""
    wall: Array
    """The upper scan's halfway down to the lower surface."""
    upper_splats: Array
    lower_splats: Array
    bare_rise: Array
    """The rise without any faint surface that hides a more opaque one."""


def evidence(
    scans: Sequence[Sequence[Strip]], trim: Trim | None, spacing: float, pixel_size: float
) -> Evidence:
    thickness = max(THICKNESS * spacing, _PIXELS_THICK * pixel_size)
    a, b = (_surface(strips, trim, thickness, pixel_size) for strips in scans)
    rise, upper = a.depth - b.depth, np.minimum(a.depth, b.depth)
    gap, is_added = abs(rise), rise > 0
    depths = [upper + share * gap for share in (0, 1, _WALL_MIDDLE)]
    reaches = [share * gap for share in (0.5, 0.5, _WALL_REACH)]

    def probed(strips: Sequence[Strip], surface: Layer) -> Array:
        """Return the opacities at those depths, the surface's splats, and its bare depth."""
        far = np.float32(_TALLEST_CLIFF * thickness / 2) * (surface.opacity < _EDGE_OPACITY)
        hidden = surface.depth + thickness + far
        found = layer(strips, np.dstack([*depths, hidden]), np.dstack([*reaches, far]))
        *opacities, under = np.moveaxis(found.opacity, -1, 0)
        bare = np.where(under > surface.opacity, found.depth[..., -1], surface.depth)
        return np.array([*opacities, surface.splats, bare])

    in_a, in_b = probed(scans[0], a), probed(scans[1], b)
    top, beneath, wall, upper_splats, _ = np.where(is_added, in_b, in_a)
    echo, bottom, _, lower_splats, _ = np.where(is_added, in_a, in_b)
    bare_rise = in_a[-1] - in_b[-1]
    return Evidence(rise, top, echo, bottom, beneath, wall, upper_splats, lower_splats, bare_rise)


def _surface(strips: Sequence[Strip], trim: Trim | None, thickness: float, size: float) -> Layer:
    """On a slope the splats uphill hide the rest, so the depth that shows is too high."""
    alpha, depth = np.concatenate([drawn(strip, trim)[3:] for strip in strips], axis=1)
    depth[alpha < 0.5] = np.nan
    reach = np.full(depth.shape, thickness, np.float32)
    return layer(strips, depth, reach, _OWN_THICKNESS * size)
