"""The rules on what is missing, broken or never drawn."""

from collections.abc import Iterator

import numpy as np

from splatflow.core.arrays import Array
from splatflow.lod.judge.cost_impact import CostImpact, cost_share, effect
from splatflow.lod.judge.costs import Viewer
from splatflow.lod.judge.findings import ROUNDING, RuleCheck, number
from splatflow.lod.judge.transitions import distance_per_error

FAULTY_OVERHANG = 0.05
"""Of a tile's size. Less only trims a sliver at the screen's edge, and is advice."""
BLANK_COVER = 0.5
"""The share of the screen's height that content may fill before it has appeared."""
BLANK_COVER_UNDER_ADD = 4.0
"""The same where an ancestor's content stays on the screen."""


def faults(viewer: Viewer) -> Iterator[RuleCheck]:
    yield from _files(viewer)
    yield from _volumes(viewer)
    if viewer.tree.tables.is_tileset:
        yield from _blanks(viewer)
        yield from _errors(viewer)


def _files(viewer: Viewer) -> Iterator[RuleCheck]:
    tiles = viewer.tree.tiles
    missing = tiles["missing_count"] + tiles.get("missing_texture_count", 0)
    yield RuleCheck(
        "MissingContent", missing > 0, missing, missing,
        "content is missing or damaged, so the figures are incomplete",
        lambda row: tiles["problem"][row],
        "Restore or export these files again, or remove the references to them.",
        faulty=True, names_itself=True,
    )  # fmt: skip
    if viewer.tree.tables.is_streamed:
        return
    damaged, unknown = tiles["damaged_texture"] != "", tiles["unknown_texture"] != ""
    yield RuleCheck(
        "DamagedTexture", damaged, damaged, damaged * 1,
        "an image is damaged or is no image, so viewers fail to draw the tile or its texture",
        lambda row: tiles["damaged_texture"][row],
        "Export these images again, as PNG, JPEG, WebP or KTX2.",
        faulty=True, names_itself=True,
    )  # fmt: skip
    yield RuleCheck(
        "UnknownTextureFormat", unknown, unknown, unknown * 1,
        "an image is in a format that not every viewer reads, and its pixels are not counted",
        lambda row: tiles["unknown_texture"][row],
        "Convert these images to PNG, JPEG, WebP or KTX2.",
        names_itself=True,
    )  # fmt: skip


def _volumes(viewer: Viewer) -> Iterator[RuleCheck]:
    tiles, tolerance = viewer.tree.tiles, viewer.rules.bounding_volume_tolerance
    outside, share = tiles["outside"], tiles["outside"] / tiles["node_size"]
    yield RuleCheck(
        "ContentOutsideBoundingVolume", share > tolerance, outside, share,
        "content lies outside the bounding volume, so viewers may cull it while it is in view",
        lambda row: f"by {number(outside[row])}, {number(100 * share[row])}% of its size",
        "Compute the volumes from the content. If it is far outside, check the up axis and the "
        "transforms.",
        faulty=share > FAULTY_OVERHANG,
    )  # fmt: skip
    # What already leaves its own volume is the first rule's to report.
    beyond = tiles["outside_ancestor"]
    further = (beyond - outside) / tiles["node_size"]
    yield RuleCheck(
        "ContentOutsideAncestorVolume", further > tolerance, beyond, beyond,
        "content lies outside an ancestor's bounding volume, so viewers cull it with that "
        "ancestor while it is in view",
        lambda row: f"by {number(beyond[row])} outside {tiles['name'][tiles['ancestor'][row]]}",
        "Widen each ancestor's volume to hold all content below it, or move these tiles to the "
        "right parent. If they are far outside, check their transforms.",
        faulty=further > FAULTY_OVERHANG,
    )  # fmt: skip


def least_errors_to_show(viewer: Viewer) -> tuple[Array, Array]:
    """Return the errors that show content in time: for a tileset, and for a tile if it is empty."""
    tree, tiles, rules = viewer.tree, viewer.tree.tiles, viewer.rules
    # The side of a square as large as the first content, which may be a few specks far apart.
    own = np.nan_to_num((tiles["aligned_high"] - tiles["aligned_low"]).max(axis=1))
    first = np.fmin(np.sqrt(tree.over_finer(own**2)), tree.width)
    size = np.where(tree.is_node, np.fmax(own, first), first)
    at_unit_error = size * rules.max_screen_space_error / rules.reference_screen_size
    allowed = np.where(tree.below(tree.is_node & tree.adds), BLANK_COVER_UNDER_ADD, BLANK_COVER)
    return at_unit_error / BLANK_COVER, at_unit_error / allowed


def _blanks(viewer: Viewer) -> Iterator[RuleCheck]:
    tree, tiles, per_error = viewer.tree, viewer.tree.tiles, distance_per_error(viewer.rules)
    least_top, least = least_errors_to_show(viewer)

    def blank_beyond(errors: Array, row: int) -> str:
        return (
            f"an error of {number(errors[row])}, so content {number(tree.width[row])} across is "
            f"not drawn from beyond {number(errors[row] * per_error)}"
        )

    top, is_root = tiles["tileset_error"], tree.parent < 0
    yield RuleCheck(
        "TilesetErrorTooSmall", is_root & (top < least_top), top, least_top,
        "the tileset's top-level geometricError is so small that it vanishes while it would fill "
        "much of the screen",
        lambda row: f"the tileset has {blank_beyond(top, row)}",
        "Raise the geometricError beside the root, at the top of the file, to about the asset's "
        f"size: {number(tree.width[0])} in world units.",
        faulty=True, impact=lambda: effect(viewer, viewer.with_errors(top=tree.width[0])),
    )  # fmt: skip
    error, above = tiles["geometric_error"], tiles["parent_error"]
    decides = (error > 0) & (error < above * (1 - ROUNDING)) & ~tiles["error_absent"]
    blank = ~tree.is_node & ~tree.is_reference & decides & (error < least)
    mended = np.where(blank, np.fmin(above, tree.width), error)
    yield RuleCheck(
        "EmptyTileErrorTooSmall", blank, error, least_top / error,
        "the tile is empty, and its geometric error is so small that the content below it stays "
        "blank until the camera is close",
        lambda row: blank_beyond(error, row),
        "Give each of these tiles its parent's error, or about its own size if that is less. Or "
        "give it coarse content.",
        faulty=True, impact=lambda: effect(viewer, viewer.with_errors(mended)),
        explains=_with_finer(viewer, blank),
    )  # fmt: skip


def _errors(viewer: Viewer) -> Iterator[RuleCheck]:
    tree, tiles, rules = viewer.tree, viewer.tree.tiles, viewer.rules
    error, above, size = tiles["geometric_error"], tiles["parent_error"], tiles["node_size"]
    own = tiles["error_absent"]
    absent = own | np.isinf(tiles["tileset_error"])
    yield RuleCheck(
        "GeometricErrorAbsent", absent, absent, own * 1,
        "the required geometricError is absent, so strict loaders reject the file and others guess",
        lambda row: "the tile has none" if own[row] else "its tileset has none at the top level",
        "Give every tile, and the tileset itself, a geometricError.",
        faulty=True, explains=_with_finer(viewer, own),
    )  # fmt: skip
    stuck = tree.refines & (error == 0) & ~tree.is_reference & ~own
    at_full_screen = size * rules.max_screen_space_error / rules.reference_screen_size
    mended = np.where(stuck, at_full_screen, error)
    yield RuleCheck(
        "ZeroGeometricErrorWithChildren", stuck, error, np.nan_to_num(size),
        "the geometric error is 0, so viewers never load the children",
        lambda row: f"{number(size[row])} across",
        "Give every tile that has children an error above 0, such as "
        f"{number(rules.max_screen_space_error / rules.reference_screen_size)} of its size.",
        faulty=True, impact=lambda: effect(viewer, viewer.with_errors(mended)),
        explains=_with_finer(viewer, stuck),
    )  # fmt: skip
    not_less = tree.is_node & np.isfinite(error) & (error >= above * (1 - ROUNDING)) & ~own
    # A smaller tile is still drawn while the camera is nearer to the rest of its parent.
    leeway = np.nan_to_num(size[tree.parent] - size).clip(0)
    skipped = (error * (1 + ROUNDING) - above) * distance_per_error(rules) >= leeway
    halved = np.where(not_less, above / 2, error)

    def halving() -> CostImpact:
        share = cost_share(viewer, "bytes", tiles["byte_count"] * not_less).share
        return effect(viewer, viewer.with_errors(halved))._replace(share=share)

    yield RuleCheck(
        "GeometricErrorNotDecreasing", not_less, error, error - above,
        "the geometric error is not below the parent's, so viewers skip the level or gain "
        "nothing by it",
        lambda row: f"{number(error[row])} against {number(above[row])}",
        "Give each tile a smaller error than its parent; half is usual.",
        faulty=skipped & tree.refines & ~tree.adds, impact=halving,
        explains=_with_finer(viewer, not_less),
    )  # fmt: skip


def _with_finer(viewer: Viewer, flags: Array) -> Array:
    """Add the tiles that appear when the flagged ones refine."""
    tree, found = viewer.tree, np.array(flags)
    for rows in tree.generations if flags.any() else ():
        above = tree.parent[rows]
        found[rows] |= flags[above] | found[above] & ~tree.is_node[above]
    return found
