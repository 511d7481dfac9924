"""Lay out the report's map: the tiles of each level from above, with the faulty ones marked."""

import math
from collections import defaultdict
from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

import numpy as np

from splatflow.core.arrays import Array
from splatflow.core.wording import counted
from splatflow.lod.judge.cameras import footprints, volume_corners
from splatflow.lod.judge.findings import WORST_NAMED, number
from splatflow.lod.report.result import Audit
from splatflow.place.globe import east_north_up, is_near_the_ground

SIDE = 240
MOST_LINKED_BY_CAUSE = 256
# These bound the page's size. More tiles than are outlined are drawn as the pixels that they cover.
_MOST_LINKED, _MOST_OUTLINED, _MOST_VOLUMES, _MOST_ARROWS = 2048, 1024, 64, 8
_STYLES = ("sound", "advice", "fault")
_LEAST_ZOOM, _MOST_WIDENING = 2, 3
_PIN_SIZE = np.array([26, 17])


class Shape(NamedTuple):
    style: str
    path: str


class Mention(NamedTuple):
    """A place in the list of a cause, both from 1."""

    cause: int
    place: int
    words: str


class LinkedTile(NamedTuple):
    row: int
    name: str
    style: str
    path: str
    centre: tuple[float, float]
    rules: str
    mentions: list[Mention]
    away: str
    """If it is off the map, how far and which way. Its path is then an arrow at the edge."""


class Pin(NamedTuple):
    tile: LinkedTile
    label: str
    x: float
    y: float


class Panel(NamedTuple):
    caption: str
    shapes: list[Shape]
    tiles: list[LinkedTile]
    volumes: str
    pins: list[Pin]
    strays: list[LinkedTile]
    bar: float
    bar_label: str


class _Frame(NamedTuple):
    """A square, in world units along the page's axes."""

    centre: Array
    side: float

    @classmethod
    def around(cls, boxes: Array) -> "_Frame":
        low, high = boxes[:, :2].min(axis=0), boxes[:, 2:].max(axis=0)
        return cls((low + high) / 2, float((high - low).max()) or 1)

    def on_page(self, boxes: Array) -> Array:
        return np.asarray(((boxes - np.tile(self.centre, 2)) / self.side + 0.5) * SIDE)

    def misses(self, boxes: Array) -> Array:
        page = self.on_page(boxes)
        return np.asarray((page[:, :2] > SIDE + 1).any(axis=1) | (page[:, 2:] < -1).any(axis=1))


class TileMap:
    """A box here is its left, top, right and bottom."""

    def __init__(self, audit: Audit) -> None:
        tree, site = audit.viewer.tree, audit.viewer.site
        self._audit, self._tree = audit, tree
        self._ways = site.compass[:2].T * [1, -1]  # A page's y points south.
        self._state = np.zeros(tree.count, np.int8)
        for check in audit.verdict.marked:
            self._state = np.maximum(self._state, check.breaks * (np.int8(1) + check.faulty))
        self._boxes = self._from_above(*footprints(tree))
        self._placed = np.isfinite(self._boxes).all(axis=1)
        bulk = self._from_above(site.low[None], site.high[None])
        page = _Frame.around(bulk).on_page(self._boxes)
        nearby = (np.abs(page / SIDE - 0.5) < _MOST_WIDENING / 2).all(axis=1)
        self._whole = _Frame.around(np.vstack([bulk, self._boxes[nearby & (self._state == 2)]]))

        is_on_earth = is_near_the_ground(site.centre)
        north = east_north_up(site.centre)[:, 1] if is_on_earth else site.compass[1] @ tree.axes
        x, y = north @ tree.axes.T @ self._ways
        self.north = round(math.degrees(math.atan2(x, -y)), 1)
        """Clockwise from the top of the page, in degrees."""
        axis = int(np.abs(north).argmax())
        self.north_axis = "" if is_on_earth else f"{'+' if north[axis] > 0 else '−'}{'xyz'[axis]}"

        self._mentions: dict[int, list[Mention]] = defaultdict(list)
        for rank, cause in enumerate(audit.verdict.causes, 1):
            for place, row in enumerate(cause.rows[:MOST_LINKED_BY_CAUSE].tolist(), 1):
                self._mentions[row].append(Mention(rank, place, cause.detail(row)))
        self._is_shown = self._placed & (tree.is_node | (self._state > 0))
        self.is_linked = np.zeros(tree.count, bool)
        """Whether a tile has an address on the map: those in lists, and then the coarsest."""
        listed = [*self._mentions, *(row for at in audit.findings for row in at.rows[:WORST_NAMED])]
        self.is_linked[listed] = True
        self.is_linked &= self._placed
        few = np.bincount(tree.level[self._is_shown], minlength=tree.tables.level_count).cumsum()
        self.is_linked |= self._is_shown & (few <= _MOST_LINKED)[tree.level]
        self.panels = [self._panel(level) for level in range(tree.tables.level_count)]

    def _from_above(self, low: Array, high: Array) -> Array:
        return np.hstack([*np.sort([low @ self._ways, high @ self._ways], axis=0)])

    def _panel(self, level: int) -> Panel:
        tree, state, boxes = self._tree, self._state, self._boxes
        here = (tree.level == level) & (tree.is_node | (state > 0))
        caption = counted(int(here.sum()), tree.tables.noun)
        for index, what in ((2, "a fault"), (1, "advice")):
            count = int((here & (state == index)).sum())
            caption += f", {count:,} with {what}" * bool(count)
        rows = np.flatnonzero(here & self._placed)
        is_off = self._whole.misses(boxes[rows])
        rows, strays = rows[~is_off], rows[is_off]
        caption += f", {len(strays):,} off the map" * bool(len(strays))
        frame = _Frame.around(boxes[rows]) if len(rows) else self._whole
        if _LEAST_ZOOM < (zoom := self._whole.side / frame.side) < math.inf:
            caption += f". Enlarged {number(zoom)} times"
        else:
            frame = self._whole

        shapes = []
        for index, style in enumerate(_STYLES):
            plain = frame.on_page(boxes[rows[~self.is_linked[rows] & (state[rows] == index)]])
            if len(plain) > _MOST_OUTLINED:
                shapes.append(Shape(f"{style} dense", _outlines(_covered(plain))))
            elif len(plain):
                shapes.append(Shape(style, _outlines(plain)))
        self.is_linked[strays[:_MOST_ARROWS]] = True
        linked = np.flatnonzero(self.is_linked & (tree.level == level))
        # Small tiles go last, so that none is buried under a large one.
        linked = linked[
            np.argsort(-(boxes[linked, 2:] - boxes[linked, :2]).prod(axis=1), kind="stable")
        ]
        tiles = list(self._linked(linked, frame))
        marked = rows[state[rows] > 0]
        outlined = np.append(0, marked[: len(marked) * (len(marked) <= _MOST_VOLUMES)])
        volumes = frame.on_page(self._from_above(*volume_corners(tree, outlined)))
        power = 10.0 ** math.floor(math.log10(frame.side / 3))
        bar = max(step * power for step in (1, 2, 5) if step == 1 or step * power <= frame.side / 3)
        return Panel(
            caption,
            shapes,
            tiles,
            _outlines(volumes[~np.isnan(volumes).any(axis=1)]),
            list(_pins(tiles)),
            [tile for tile in tiles if tile.away][:_MOST_ARROWS],
            round(bar / frame.side * SIDE, 1),
            self._length(bar),
        )

    def _linked(self, rows: Array, frame: _Frame) -> Iterator[LinkedTile]:
        boxes, marked = frame.on_page(self._boxes[rows]), self._audit.verdict.marked
        centres = boxes.clip(0, SIDE).reshape(-1, 2, 2).mean(axis=1).round(1).tolist()
        paths, is_off = _rectangles(boxes, least=3), frame.misses(self._boxes[rows])
        for at, row in enumerate(rows.tolist()):
            path, (x, y), away = (
                self._arrow(boxes[at], frame) if is_off[at] else (paths[at], centres[at], "")
            )
            rules = ", ".join(check.id for check in marked if check.breaks[row])
            name, style = self._tree.tiles["name"][row], _STYLES[self._state[row]]
            mentions = self._mentions.get(row, [])
            yield LinkedTile(row, name, style, path, (x, y), rules, mentions, away)

    def _arrow(self, box: Array, frame: _Frame) -> tuple[str, list[float], str]:
        """Return the path and centre of one that points to a box off the map, and how far."""
        offset = box.reshape(2, 2).mean(axis=0) - SIDE / 2
        way, tip = offset / np.hypot(*offset), SIDE / 2 * (1 + offset / np.abs(offset).max())
        centre, wing = tip - 9 * way, 8 * way[::-1] * [1, -1]
        corners = np.round([tip, tip - 18 * way + wing, tip - 18 * way - wing], 1).tolist()
        path = f"M{'L'.join(f'{x:g} {y:g}' for x, y in corners)}z"
        bearing = math.degrees(math.atan2(way[0], -way[1])) - self.north
        point = "N NE E SE S SW W NW".split()[round(bearing / 45) % 8]  # noqa: SIM905
        away = f"{self._length(np.hypot(*offset) / SIDE * frame.side)} {point}"
        return path, centre.round(1).tolist(), away

    def _length(self, length: float) -> str:
        if self._tree.tables.kind not in ("3D Tiles", "glTF"):
            return f"{number(length)} unit{'s' * (length != 1)}"
        return f"{number(length / 1000)} km" if length >= 1000 else f"{number(length)} m"


def _pins(tiles: list[LinkedTile]) -> Iterator[Pin]:
    """Label each cause's worst tiles, at the nearest places that hide no such tile or label."""
    steps = np.array(list(product(range(-8, 9), repeat=2))) * _PIN_SIZE
    steps = steps[np.argsort(np.hypot(*steps.T), kind="stable")]
    worst = [(at, tile) for tile in tiles for at in tile.mentions if at.place <= WORST_NAMED]
    taken = np.array([tile.centre for _, tile in worst] + [at.centre for at in tiles if at.away])
    for mention, tile in sorted(worst, key=lambda pair: pair[0]):
        places = (tile.centre + steps).clip(_PIN_SIZE / 2, SIDE - _PIN_SIZE / 2)
        apart = np.abs(places[:, None] - taken)
        place = places[(apart >= _PIN_SIZE - 0.1).any(axis=2).all(axis=1).argmax()]
        taken = np.vstack([taken, place])
        yield Pin(tile, f"{mention.cause}.{mention.place}", *place.round(1).tolist())


def _outlines(boxes: Array) -> str:
    return "".join(dict.fromkeys(_rectangles(boxes, least=0.5)))


def _rectangles(boxes: Array, least: float) -> list[str]:
    boxes = boxes.clip(-8, SIDE + 8)
    sides = np.maximum(boxes[:, 2:] - boxes[:, :2], least)
    rows = np.hstack([boxes[:, :2], sides]).round(1).tolist()
    return [f"M{x:g} {y:g}h{w:g}v{h:g}h-{w:g}z" for x, y, w, h in rows]


def _covered(boxes: Array) -> Array:
    """Return the runs of pixels that any box touches, as boxes one pixel high."""
    left, top, right, bottom = boxes.clip(0, SIDE - 1).astype(int).T + np.array([[0, 0, 1, 1]]).T
    steps = np.zeros((SIDE + 1, SIDE + 1), int)
    for y, x, step in ((top, left, 1), (top, right, -1), (bottom, left, -1), (bottom, right, 1)):
        np.add.at(steps, (y, x), step)
    rows, edges = np.nonzero(np.diff(steps.cumsum(0).cumsum(1) > 0, axis=1, prepend=False))
    return np.stack([edges[::2], rows[::2], edges[1::2], rows[::2] + 1], axis=1)
