"""Choose geometric errors, from the root downwards, so that every level is drawn in its turn.

Errors are scaled to world space here, as in the table of tiles.
"""

from typing import NamedTuple

import numpy as np

from splatflow.core.arrays import Array
from splatflow.lod.judge.faults import least_errors_to_show
from splatflow.lod.judge.findings import ROUNDING, rounded_up
from splatflow.lod.judge.tree import TileTree
from splatflow.lod.report.result import Audit

ABSENT, ZERO = "GeometricErrorAbsent", "ZeroGeometricErrorWithChildren"
BLANK, NOT_DECREASING = "EmptyTileErrorTooSmall", "GeometricErrorNotDecreasing"
TOP_TOO_SMALL = "TilesetErrorTooSmall"


class ErrorRepairs(NamedTuple):
    errors: Array
    rules: Array
    """The rule for which each tile's error changes, or ""."""
    tops: Array
    """For the root of each file, that file's own error."""
    top_rules: Array
    left: dict[str, Array]
    """By rule, the tiles that will still break it."""


def error_repairs(audit: Audit, listed: Array) -> ErrorRepairs:
    """`listed` flags the tiles that have an object in a tileset file."""
    tree, tiles, rules = audit.viewer.tree, audit.tables.tiles, audit.rules
    stated, implicit = tiles["geometric_error"], tiles["implicit"]
    least_top, least_if_empty = least_errors_to_show(audit.viewer)
    size = np.where(tree.width > 0, tree.width, np.nan_to_num(tiles["node_size"]))
    size = np.where(size > 0, size, size.max() or 1)
    least_below, most_below = _errors_below(tree)
    passes_on = ~tree.is_node & ~implicit
    # An empty tile should open while it is small, and one with content as it fills the screen.
    at_full_screen = size * rules.max_screen_space_error / rules.reference_screen_size
    usual = np.where(passes_on, np.fmax(size, least_if_empty), at_full_screen)
    usual = np.fmax(rounded_up(usual), 2 * most_below)
    is_leaf = ~tree.refines & (tiles["missing_count"] == 0)

    errors, reasons = np.array(stated), np.full(tree.count, "", object)
    limits, rescaled = np.full(tree.count, np.inf), np.zeros(tree.count, bool)
    left = {rule: np.zeros(tree.count, bool) for rule in (ABSENT, ZERO, BLANK, NOT_DECREASING)}
    for rows in (np.flatnonzero(tree.parent < 0), *tree.generations):
        parent = tree.parent[rows]
        limit = np.where(parent < 0, np.inf, limits[parent])
        follows = rescaled[parent] & ~listed[rows]
        error, below = np.where(follows, errors[parent] / 2, stated[rows]), most_below[rows]
        is_node, opens = tree.is_node[rows], tree.is_reference[rows]
        is_less = error < limit * (1 - ROUNDING)
        room = below < limit * (1 - ROUNDING)
        between = np.where(room & (2 * below >= limit), (limit + below) / 2, limit / 2)
        fitting = np.where(usual[rows] < limit * (1 - ROUNDING), usual[rows], between)
        fitting = np.where(passes_on[rows], np.minimum(usual[rows], limit), fitting)
        # If all the children that refine disagree with a tile, it is the tile that is wrong.
        outvoted = (least_below[rows] >= error * (1 - ROUNDING)) & room & (is_node | ~opens)
        raised = np.where(2 * below < limit * (1 - ROUNDING), 2 * below, between)
        is_blank = ~is_node & ~opens & is_less & (error > 0) & (error < least_if_empty[rows])
        cases = [
            (ABSENT, tiles["error_absent"][rows], np.where(is_leaf[rows], 0, fitting)),
            (ZERO, tree.refines[rows] & (error == 0) & (is_node | ~opens), fitting),
            (BLANK, is_blank, fitting),
            (NOT_DECREASING, is_node & np.isfinite(error) & ~is_less & (limit > 0), between),
            (NOT_DECREASING, outvoted & is_less & (error > 0) & ~implicit[rows], raised),
        ]
        undecided = np.ones(len(rows), bool)
        for rule, applies, value in cases:
            applies = applies & undecided & (rule not in rules.ignore)
            undecided &= ~applies
            # An implicit root's error sets all those below it, so it is only ever supplied.
            changes = applies & listed[rows] & (~implicit[rows] | (rule in (ABSENT, ZERO)))
            error[changes], reasons[rows[changes]] = value[changes], rule
            left[rule][rows[applies & ~changes]] = True
        errors[rows], rescaled[rows] = error, implicit[rows] & (follows | (reasons[rows] != ""))
        limits[rows] = np.where(
            is_node & np.isfinite(error), error, np.where(opens, limit, np.minimum(limit, error))
        )

    top, own = tiles["tileset_error"], np.where(np.isfinite(errors), errors, 0)
    top_rules = np.where((reasons != "") & (own > top) & (own > stated), reasons, "")
    top_rules[audit.breaks(TOP_TOO_SMALL)] = TOP_TOO_SMALL
    top_rules[np.isinf(top) & (ABSENT not in rules.ignore)] = ABSENT
    top_rules[~listed] = ""
    tops = np.fmax(rounded_up(np.fmax(size, least_top)), own * np.where(passes_on, 1, 2))
    return ErrorRepairs(errors, reasons, tops, top_rules, left)


def _errors_below(tree: TileTree) -> tuple[Array, Array]:
    """Return, of the nearest tiles with content that refine, the least error (or NaN) and the most.

    One that has no usable error counts as twice the most below it.
    """
    error, tiles = tree.tiles["geometric_error"], tree.tiles
    usable = tree.is_node & tree.refines & ~tiles["error_absent"] & (error > 0) & np.isfinite(error)
    least, most = np.full(tree.count, np.nan), np.zeros(tree.count)
    for rows in reversed(tree.generations):
        rows = rows[~tiles["implicit"][tree.parent[rows]]]
        passed = np.where(usable[rows], error[rows], most[rows] * (1 + tree.is_node[rows]))
        np.maximum.at(most, tree.parent[rows], passed)
        np.fmin.at(least, tree.parent[rows], np.where(usable[rows], error[rows], least[rows]))
    return least, most
