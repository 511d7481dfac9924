"""Lay out the report's map: the tiles of each level from above, with the faulty ones marked."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from splatflow.core.arrays import Array
from splatflow.core.wording import counted
from splatflow.lod.judge.cameras import footprints, volume_corners
from splatflow.lod.judge.costs import Viewer
from splatflow.lod.judge.findings import RuleCheck, number

SIDE = 240
# More tiles than this are drawn as the pixels that they cover, which bounds the page's size.
_MOST_OUTLINED, _MOST_NAMED = 1024, 64
_STYLES = ("sound", "advice", "fault")


class SvgPath(NamedTuple):
    style: str
    path: str
    tip: str = ""


class Panel(NamedTuple):
    caption: str
    shapes: list[SvgPath]


class TileMap(NamedTuple):
    width: int
    height: int
    across: str
    panels: list[Panel]


def map_of(viewer: Viewer, marked: Sequence[RuleCheck]) -> TileMap:
    tree, site = viewer.tree, viewer.site
    state = np.zeros(tree.count, np.int8)
    for check in marked:
        state = np.maximum(state, check.breaks * (np.int8(1) + check.faulty))
    ways = site.compass[:2].T * [1, -1]  # A page's y points south.
    low, high = footprints(tree)
    faulty = (state == _STYLES.index("fault")) & np.isfinite(low + high).all(axis=1)
    shown = np.vstack([site.low, site.high, low[faulty], high[faulty]]) @ ways
    origin, end = shown.min(axis=0), shown.max(axis=0)
    across = float((end - origin).max())
    scale = SIDE / (across or 1)
    width, height = np.ceil((end - origin) * scale).clip(1, SIDE).astype(int).tolist()

    def on_page(low: Array, high: Array) -> Array:
        """Return left, top, right and bottom, of the boxes that have a place."""
        corners = (np.sort([low @ ways, high @ ways], axis=0) - origin) * scale
        return np.hstack([*corners[:, ~np.isnan(corners).any(axis=(0, 2))].clip(-8, SIDE + 8)])

    def shapes(rows: Array, style: str) -> Iterator[SvgPath]:
        named = rows[:0] if style == "sound" else rows[:_MOST_NAMED]
        boxes = on_page(low[rows[len(named) :]], high[rows[len(named) :]])
        if len(boxes) > _MOST_OUTLINED:
            yield SvgPath(f"{style} dense", _outlines(_covered(boxes)))
        elif len(boxes):
            yield SvgPath(style, _outlines(boxes))
        for row in named.tolist():
            rules = ", ".join(check.id for check in marked if check.breaks[row])
            outline = _outlines(on_page(low[row, None], high[row, None]), least=3)
            yield SvgPath(style, outline, f"{tree.tiles['name'][row]}: {rules}")

    panels = []
    for level in range(tree.tables.level_count):
        here = (tree.level == level) & (tree.is_node | (state > 0))
        groups = [np.flatnonzero(here & (state == index)) for index in range(len(_STYLES))]
        drawn = [each for pair in zip(groups, _STYLES, strict=True) for each in shapes(*pair)]
        outlined = np.concatenate([[0], *(rows for rows in groups[1:] if len(rows) <= _MOST_NAMED)])
        drawn.append(SvgPath("volume", _outlines(on_page(*volume_corners(tree, outlined)))))
        caption = counted(int(here.sum()), tree.tables.noun)
        for rows, what in ((groups[2], "a fault"), (groups[1], "advice")):
            caption += f", {len(rows):,} with {what}" * bool(len(rows))
        panels.append(Panel(caption, drawn))
    return TileMap(width, height, number(across), panels)


def _outlines(boxes: Array, least: float = 0.5) -> str:
    sides = np.maximum(boxes[:, 2:] - boxes[:, :2], least)
    rows = np.hstack([boxes[:, :2], sides]).round(1).tolist()
    return "".join(dict.fromkeys(f"M{x:g} {y:g}h{w:g}v{h:g}h-{w:g}z" for x, y, w, h in rows))


def _covered(boxes: Array) -> Array:
    """Return the runs of pixels that any box touches, as boxes one pixel high."""
    left, top, right, bottom = boxes.clip(0, SIDE - 1).astype(int).T + np.array([[0, 0, 1, 1]]).T
    steps = np.zeros((SIDE + 1, SIDE + 1), int)
    for y, x, step in ((top, left, 1), (top, right, -1), (bottom, left, -1), (bottom, right, 1)):
        np.add.at(steps, (y, x), step)
    rows, edges = np.nonzero(np.diff(steps.cumsum(0).cumsum(1) > 0, axis=1, prepend=False))
    return np.stack([edges[::2], rows[::2], edges[1::2], rows[::2] + 1], axis=1)
