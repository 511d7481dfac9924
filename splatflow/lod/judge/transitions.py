"""How each tile looks on the reference screen at its LOD switch distances."""

import math
from dataclasses import dataclass

import numpy as np

from splatflow.core.arrays import Array
from splatflow.lod.judge.tree import TileTree
from splatflow.lod.rules import LodRules

# The PlayCanvas engine states its distances for this field of view, and scales them for others.
_ENGINE_FIELD_OF_VIEW = math.radians(45)


def pixels_per_unit(distance: float | Array, rules: LodRules) -> float | Array:
    """Return the pixels that a world unit spans at a distance."""
    return (
        rules.reference_screen_size / (2 * math.tan(rules.reference_field_of_view / 2)) / distance
    )


def distance_per_error(rules: LodRules) -> float:
    """Return the distance within which a geometric error of 1 makes a tile refine."""
    return float(pixels_per_unit(1.0, rules)) / rules.max_screen_space_error


@dataclass(frozen=True)
class Transitions:
    """Each tile's switch distances and its look there. NaN where they do not apply."""

    near: Array
    far: Array
    near_cover: Array
    far_cover: Array
    detail_pixels: Array
    """The mean longest edge, or the mean splat size, at the near distance."""
    growth: Array


def transitions_of(tree: TileTree, rules: LodRules) -> Transitions:
    tiles, (near, far) = tree.tiles, _distances(tree, rules)

    def scale_at(distance: Array, applies: Array) -> Array:
        applies = applies & tree.is_node & (distance > 0) & np.isfinite(distance)
        return np.where(applies, pixels_per_unit(distance, rules), np.nan)

    near_scale, far_scale = scale_at(near, tree.is_node), scale_at(far, tree.level > 0)
    cover = tiles["node_size"] / rules.reference_screen_size
    detail = tiles["splat_size_mean" if tree.tables.is_streamed else "triangle_max_edge_mean"]
    return Transitions(
        near, far, cover * near_scale, cover * far_scale, detail * near_scale, _growth(tree)
    )


def _distances(tree: TileTree, rules: LodRules) -> tuple[Array, Array]:
    tiles = tree.tiles
    if tree.tables.is_tileset:
        per_error = distance_per_error(rules)
        # A leaf is drawn however near the camera comes, whatever its error.
        near = np.where(tree.refines, tiles["geometric_error"], 0)
        return near * per_error, tiles["parent_error"] * per_error
    if tree.tables.is_sog:
        zoom = math.tan(_ENGINE_FIELD_OF_VIEW / 2) / math.tan(rules.reference_field_of_view / 2)
        far = zoom * rules.lod_base_distance * rules.lod_multiplier ** tiles["lod"]
        near = np.where(tiles["level"] < tiles["level"].max(), far / rules.lod_multiplier, 0)
        return near, np.where(tiles["level"] > 0, far, np.inf)
    if tree.tables.is_rad:
        far, near = tiles["opening_size"] * pixels_per_unit(1.0, rules), np.zeros(tree.count)
        np.maximum.at(near, tree.parent[1:], far[1:])
        return near, np.where(tree.parent < 0, np.inf, far)
    return tiles["min_distance"], tiles["max_distance"]


def _growth(tree: TileTree) -> Array:
    """Return what is drawn after each tile refines, as a multiple of what was drawn before."""
    tiles, coarser, adds = tree.tiles, tree.coarser, tree.adds
    if tree.tables.is_rad:  # Its nodes refine one by one, so no chunk replaces another.
        return np.full(tree.count, np.nan)
    counts = tiles[f"{tree.tables.unit}_count"]
    children = tree.over_finer(counts)
    # Under ADD ancestors stay drawn. Each child takes a share of them in proportion to its own.
    inherited = np.zeros(tree.count)
    for generation in tree.generations:
        rows = generation[tree.is_node[generation] & (coarser[generation] >= 0)]
        above = coarser[rows]
        staying = inherited[above] + counts[above] * adds[above]
        inherited[rows] = staying * counts[rows] / np.maximum(children[above], 1)
    growth = (inherited + counts * adds + children) / (inherited + counts)
    unknown = tiles["missing_count"] + tree.over_finer(tiles["missing_count"]) > 0
    if "point_count" in tiles:
        unknown |= (children == 0) & (tree.over_finer(tiles["point_count"]) > 0)
    return np.where(tree.refines & (counts > 0) & ~unknown, growth, np.nan)
