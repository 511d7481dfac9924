"""Where a 3D Tiles tile may break a limit on screen cover without harm.

Those limits come from Cogs, whose distances are set by hand. A tileset's follow from errors that
its maker may have measured, so a cover counts only where the tile's own detail bears it out.
"""

from typing import NamedTuple

import numpy as np

from splatflow.core.arrays import Array
from splatflow.lod.judge.costs import Viewer

COARSE_DETAIL_IN_ERRORS = 2
"""Detail is coarse if it spans this many times the viewer's screen-space error."""
DENSEST_SPLATS_PER_PIXEL = 16


class Exemptions(NamedTuple):
    """A flag for each tile, about the switch to its children."""

    early: Array
    """Refining while it is small on the screen shows more."""
    late: Array
    """It still looks fine while it is large on the screen."""
    coarsest: Array
    """The same, for the stricter limit of the coarsest level."""


def exemptions(viewer: Viewer) -> Exemptions:
    tree, tiles, at, rules = viewer.tree, viewer.tree.tiles, viewer.transitions, viewer.rules
    if not tree.tables.is_tileset:
        return Exemptions(*np.zeros((3, tree.count), bool))
    pixels, error = at.near_cover * rules.reference_screen_size, tiles["geometric_error"]
    coarse = COARSE_DETAIL_IN_ERRORS * rules.max_screen_space_error
    is_splats = (tiles["splat_count"] > 0) & (tiles["triangle_count"] == 0)
    spacing = np.where(is_splats, pixels / np.sqrt(tiles["splat_count"]), np.nan)
    # A few floaters can make a tile far wider than the scene, and its other splats no sparser.
    filled = np.minimum((viewer.site.high - viewer.site.low).max() / tiles["node_size"], 1)
    # A mesh can be off by as much as its longest edge, but only if the surface has such relief.
    thickness = (tree.extent[1] - tree.extent[0]).min(axis=1)
    is_rough = error <= np.minimum(tiles["triangle_max_edge_max"], 2 * thickness)
    late = (at.detail_pixels <= coarse) | (spacing * filled <= coarse)
    # Long edges beside short ones are a simplifier's choice for flat parts.
    is_simplified = tiles["triangle_min_edge_min"] * pixels / tiles["node_size"] <= coarse
    coarsest = late | is_simplified & (at.near_cover <= rules.split_point_screen_cover_max)
    return Exemptions(is_rough | (spacing**-2 <= DENSEST_SPLATS_PER_PIXEL), late, coarsest)
