"""The rules on tiles that raise download or draw cost."""

from collections.abc import Iterator

import numpy as np

from splatflow.core.arrays import Array
from splatflow.core.sizes import MB, format_size
from splatflow.lod.judge.cost_impact import MEASURES, cost_share, effect
from splatflow.lod.judge.costs import Viewer
from splatflow.lod.judge.findings import RuleCheck, Tier, number

# Textures smaller than both are not worth a second version.
_LEAST_TEXTURE_BYTES, _LEAST_TEXTURE_GPU_BYTES = 40_000, 4 * MB
_SPHERE_AROUND_CUBE = 3**0.5


def waste(viewer: Viewer) -> Iterator[RuleCheck]:
    tables = viewer.tree.tables
    yield from _heavy_tiles(viewer)
    if not tables.is_streamed:
        yield from _textures(viewer)
    if tables.is_tileset:
        yield _fan_out(viewer)
        yield _loose_volumes(viewer)
    yield _growth(viewer)


def _heavy_tiles(viewer: Viewer) -> Iterator[RuleCheck]:
    tiles, rules, noun = viewer.tree.tiles, viewer.rules, viewer.tree.tables.noun
    split = f"Split these {noun}s, or simplify them and move the detail to a finer level."

    def too_many(rule: str, measure: str, counts: Array, most: float, advice: str) -> RuleCheck:
        harm = "makes in every frame" if measure == "draw_calls" else "loads and draws all at once"
        return RuleCheck(
            rule, counts > most, counts, counts,
            f"more than {number(most)} {MEASURES[measure]}, which a viewer {harm}",
            lambda row: f"{counts[row]:,}",
            advice,
            tier=Tier.WASTE, impact=lambda: cost_share(viewer, measure, (counts - most).clip(0)),
        )  # fmt: skip

    splats = tiles["splat_count"]
    yield too_many("TooManySplatsInTile", "splats", splats, rules.max_points_per_tile, split)
    if viewer.tree.tables.is_streamed:
        return
    triangles, points = tiles["triangle_count"], tiles["point_count"] - splats
    yield too_many(
        "TooManyTrianglesInTile", "triangles", triangles, rules.max_triangles_per_tile, split
    )
    yield too_many("TooManyPointsInTile", "points", points, rules.max_points_per_tile, split)
    yield too_many(
        "TooManyDrawCallsInTile", "draw_calls", tiles["primitive_count"],
        rules.max_draw_calls_per_tile,
        "Merge primitives that can share a material, with an atlas or vertex colours, and instance "
        "repeated meshes.",
    )  # fmt: skip


def _textures(viewer: Viewer) -> Iterator[RuleCheck]:
    tree, tiles, rules = viewer.tree, viewer.tree.tiles, viewer.rules
    gpu, most = tiles["texture_gpu_bytes"], rules.max_texture_megabytes_per_tile * MB

    def largest(row: int) -> str:
        return f"{tiles['texture_width'][row]:,} × {tiles['texture_height'][row]:,}"

    yield RuleCheck(
        "TexturesTooLarge", gpu > most, gpu, gpu,
        f"the textures take more than {format_size(int(most))} of GPU memory",
        lambda row: f"{format_size(int(gpu[row]))}, the largest {largest(row)}",
        "Scale these textures down and leave the detail to finer tiles, or store them as KTX2, "
        "which stays compressed on the GPU.",
        tier=Tier.WASTE, impact=lambda: cost_share(viewer, "gpu_bytes", (gpu - most).clip(0)),
    )  # fmt: skip
    if not tiles["texture_count"].any():
        return
    finer = viewer.textures.by_group(np.where(tree.is_node, tree.coarser, -1), tree.count)
    unknown = tree.over_finer(tiles["missing_count"] + tiles["missing_texture_count"]) > 0
    judged, needed = tree.refines & ~tree.adds & ~unknown, rules.per_level_min_triangle_increase
    stored = tiles["byte_count"] + tiles["texture_file_bytes"]
    textures = tiles["texture_byte_count"]
    stored_below = tree.over_finer(tiles["byte_count"]) + finer["file_bytes"]
    by_bytes = judged & (textures > np.maximum(stored / 2, _LEAST_TEXTURE_BYTES))
    by_bytes &= (stored_below < needed * stored) & (finer["byte_count"] < needed * textures)
    held = gpu + tiles["geometry_gpu_bytes"]
    held_below = tree.over_finer(tiles["geometry_gpu_bytes"]) + finer["gpu_bytes"]
    by_memory = judged & (gpu > np.maximum(held / 2, _LEAST_TEXTURE_GPU_BYTES))
    by_memory &= (held_below < needed * held) & (finer["gpu_bytes"] < needed * gpu)
    growth = np.where(by_bytes, stored_below / stored, held_below / held)

    def figure(row: int) -> str:
        sizes = (textures, stored, stored_below) if by_bytes[row] else (gpu, held, held_below)
        part, whole, below = (format_size(int(size[row])) for size in sizes)
        where = "" if by_bytes[row] else " on the GPU"
        return f"{part} of its {whole}{where} are textures; the finer tiles take {below}"

    measure, excess = (
        ("bytes", textures * by_bytes) if by_bytes.any() else ("gpu_bytes", gpu * by_memory)
    )
    yield RuleCheck(
        "TexturesNotReduced", by_bytes | by_memory, growth, -growth,
        "the tile is hardly lighter than the finer ones that replace it, because of its textures",
        figure,
        "Give each coarser level textures of half the width and height.",
        tier=Tier.WASTE, impact=lambda: cost_share(viewer, measure, excess, "These textures are"),
    )  # fmt: skip


def _fan_out(viewer: Viewer) -> RuleCheck:
    tree, most = viewer.tree, viewer.rules.max_children_per_tile
    counts = tree.over_finer(tree.is_node)
    crowded = counts > most
    # Of a chain of empty tiles, the one nearest to the crowd.
    breaks = crowded & ~tree.any_child(crowded & ~tree.is_node)
    crowd = tree.below(breaks) * tree.tiles["file_count"]
    return RuleCheck(
        "TooManyChildren", breaks, counts, counts,
        f"more than {number(most)} children follow with no coarser level to stand for them, so "
        "one view requests them all",
        lambda row: f"{counts[row]:,.0f} children with content",
        "Group the children under tiles that hold simplified content, 4 or 8 to a parent.",
        tier=Tier.WASTE, impact=lambda: cost_share(viewer, "requests", crowd, "They make"),
    )  # fmt: skip


def _loose_volumes(viewer: Viewer) -> RuleCheck:
    tree, tiles = viewer.tree, viewer.tree.tiles
    sides = [np.linalg.norm(tiles[f"volume_{part}"], axis=1) for part in "xyz"]
    size = np.where(tree.is_node, tiles["node_size"], 2 * np.max(sides, axis=0))
    ratio = size / tree.width
    # An implicit tile cannot choose its volume, and missing content may be what fills one.
    judged = ~tiles["implicit"] & ~tree.gathered(tiles["missing_count"] > 0, np.logical_or)
    judged &= tree.width > 0
    loose = judged & (ratio > viewer.rules.max_volume_to_content_ratio)
    # A cell at the rim of a regular grid may hold a sliver, and costs no more than its neighbours.
    for level in set(tree.level[loose].tolist()):
        here = tree.level == level
        widths = np.sort(tree.width[here & (tree.width > 0)])
        loose &= ~here | (
            size > viewer.rules.max_volume_to_content_ratio * widths[len(widths) // 2]
        )
    return RuleCheck(
        "BoundingVolumeTooLoose", loose, ratio, ratio,
        lambda rows: f"the bounding volumes are up to {number(ratio[rows].max())} times as wide as "
        "their content, so viewers load and refine tiles that are out of view or far away",
        lambda row: f"{number(size[row])} across, around content of {number(tree.width[row])}",
        "Compute each volume from the content in and below its tile.",
        tier=Tier.WASTE, impact=lambda: effect(viewer, viewer.with_volumes_fitted(judged)),
        explains=loose | judged & (ratio > _SPHERE_AROUND_CUBE),
    )  # fmt: skip


def _growth(viewer: Viewer) -> RuleCheck:
    tables, growth = viewer.tree.tables, viewer.transitions.growth
    needed = viewer.rules.per_level_min_triangle_increase
    wasted = tables.tiles["byte_count"] * (growth < needed)
    return RuleCheck(
        "TooLittleTriangleIncrease", growth < needed, growth, -growth,
        f"refining draws under {needed:g} times as many {tables.unit}s, so the finer level adds "
        "little",
        lambda row: f"{number(growth[row])} times",
        f"Simplify these {tables.noun}s further, or leave out one of the two levels.",
        impact=lambda: cost_share(viewer, "bytes", wasted, f"These {tables.noun}s are"),
    )  # fmt: skip
