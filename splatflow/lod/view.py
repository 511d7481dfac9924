"""How each tile looks in the reference view, at the distances where it gives way to others."""

import math
from dataclasses import dataclass

import numpy as np

from splatflow.formats.gltf.buffers import Array
from splatflow.lod.measure.tables import Columns, Tables
from splatflow.lod.rules import LodRules

# The PlayCanvas engine states its distances for this field of view, and scales them for others.
_ENGINE_FIELD_OF_VIEW = math.radians(45)


def pixels_per_unit(distance: float | Array, rules: LodRules) -> float | Array:
    """Return the pixels that a world unit spans at a distance."""
    return (
        rules.reference_screen_size / (2 * math.tan(rules.reference_field_of_view / 2)) / distance
    )


@dataclass(frozen=True)
class View:
    """A value for each tile, which is NaN where it does not apply."""

    is_node: Array
    """Whether it has content of its own."""
    refines: Array
    """Whether content lies below it."""
    near: Array
    far: Array
    near_cover: Array
    far_cover: Array
    detail_pixels: Array
    """The mean longest edge, or the mean splat size, at the near distance."""
    growth: Array


def view_of(tables: Tables, rules: LodRules) -> View:
    tiles = tables.tiles
    is_node = tiles["content_count"] > 0
    generations = _generations(tiles)
    refines = np.zeros(len(is_node), bool)
    for rows in reversed(generations):
        refines[tiles["parent"][rows[is_node[rows] | refines[rows]]]] = True
    with np.errstate(all="ignore"):
        near, far = _distances(tables, rules, refines)

        def scale_at(distance: Array, applies: Array) -> Array:
            applies = applies & (distance > 0) & np.isfinite(distance)
            return np.where(applies, pixels_per_unit(distance, rules), np.nan)

        near_scale, far_scale = (
            scale_at(near, is_node),
            scale_at(far, is_node & (tiles["level"] > 0)),
        )
        cover = tiles["node_size"] / rules.reference_screen_size
        detail = tiles["splat_size_mean" if tables.unit == "splat" else "triangle_max_edge_mean"]
        growth = _growth(tiles, tiles[f"{tables.unit}_count"], is_node, generations)
        return View(
            is_node, refines, near, far, cover * near_scale, cover * far_scale, detail * near_scale,
            growth,
        )  # fmt: skip


def _generations(tiles: Columns) -> list[Array]:
    """Return the rows that have a parent, by depth."""
    rows = np.flatnonzero(tiles["parent"] >= 0)
    rows = rows[np.argsort(tiles["depth"][rows], kind="stable")]
    return np.split(rows, np.flatnonzero(np.diff(tiles["depth"][rows])) + 1)


def _distances(tables: Tables, rules: LodRules, refines: Array) -> tuple[Array, Array]:
    tiles = tables.tiles
    if tables.kind == "3D Tiles":
        per_error = pixels_per_unit(1.0, rules) / rules.max_screen_space_error
        # A leaf is drawn however near the camera comes, whatever its error.
        near = np.where(refines, tiles["geometric_error"], 0)
        return near * per_error, tiles["parent_error"] * per_error
    if tables.kind == "streamed SOG":
        zoom = math.tan(_ENGINE_FIELD_OF_VIEW / 2) / math.tan(rules.reference_field_of_view / 2)
        far = zoom * rules.lod_base_distance * rules.lod_multiplier ** tiles["lod"]
        near = np.where(tiles["level"] < tiles["level"].max(), far / rules.lod_multiplier, 0)
        return near, np.where(tiles["level"] > 0, far, np.inf)
    return tiles["min_distance"], tiles["max_distance"]


def _growth(tiles: Columns, counts: Array, is_node: Array, generations: list[Array]) -> Array:
    """Return what is drawn after each tile refines, as a multiple of what was drawn before."""
    parent, total = tiles["parent"], len(counts)
    coarser = np.full(total, -1)
    for rows in generations:
        coarser[rows] = np.where(is_node[parent[rows]], parent[rows], coarser[parent[rows]])
    finer = np.flatnonzero(is_node & (coarser >= 0))

    def summed_over_children(values: Array) -> Array:
        return np.bincount(coarser[finer], values[finer], total)

    children = summed_over_children(counts)
    adds = tiles["refine"] == "ADD" if "refine" in tiles else np.zeros(total, bool)
    # Under ADD ancestors stay drawn. Each child takes a share of them in proportion to its own.
    inherited = np.zeros(total)
    for generation in generations:
        rows = generation[is_node[generation] & (coarser[generation] >= 0)]
        above = coarser[rows]
        staying = inherited[above] + counts[above] * adds[above]
        inherited[rows] = staying * counts[rows] / np.maximum(children[above], 1)
    growth = (inherited + counts * adds + children) / (inherited + counts)
    unknown = tiles["missing_count"] + summed_over_children(tiles["missing_count"]) > 0
    if "point_count" in tiles:
        unknown |= (children == 0) & (summed_over_children(tiles["point_count"]) > 0)
    return np.where((summed_over_children(is_node) > 0) & (counts > 0) & ~unknown, growth, np.nan)
