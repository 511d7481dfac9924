"""Where a scene is seen from and how large, and random views of one of its pieces.

A picture of the fitting is a sparse grid of samples of a viewer's screen. So its cost follows the
splats in it, while the viewer's blur keeps its true size. Only + - * / and square roots are used.
"""

import math
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from splatflow.engine.plan import Plan, PlanContext
from splatflow.formats.splat_values import Array, Block
from splatflow.place.axes import Up, direction_of, turned
from splatflow.splats.cloud import Cloud
from splatflow.splats.render.project import SPECK_VARIANCE
from splatflow.splats.scene.occupancy import Occupancy
from splatflow.splats.scene.sample import BODY_TAIL, trimmed
from splatflow.splats.scene.survey import Scene, known_up, surveying

Vector = tuple[float, float, float]

TILE, _MOST_TILES = 32, 32
_BLUR, _MIP_BLUR = 0.3, 0.1
# A small screen: the pixels across a whole object, and its focal length outside and inside.
_ACROSS, _FOCAL, _FOCAL_INSIDE = 400, 600, 330
# Quantiles of how much other screens and distances magnify that.
_ZOOMS = 0.55, 0.9, 1.05, 1.25, 1.7, 3.2
_CLOSEST_TO_A_SITE = 6.0
_BELOW_AN_OBJECT, _BELOW_GROUND = 0.3, 0.05
# In pixels. A scene whose usual splat would be smaller is looked at a part at a time.
_SMALLEST_SPLAT = 0.3
_RAYS, _EYES, _FEWEST_SIGHTLINES = 48, 1024, 16
# The shares of a place's views that are along a sightline, and from any other standing place.
_ALONG_SIGHTLINES, _FROM_STANDING = 0.7, 0.18
# Of this many sightlines, the one whose end has been seen least is taken. More would favour nooks.
_RIVALS = 3
# The quantile of the sightlines' lengths within which a wall seldom hides what is in the frame.
_IN_SIGHT = 0.8
_WIDEST_TANGENT, _TAIL = 1.0, 0.002


class Lens(NamedTuple):
    """A view in a piece's units. Its picture is `across` by `down` tiles of samples."""

    right: Vector
    below: Vector
    forward: Vector
    eye: Vector
    zoom: float
    """Samples per unit, at a depth of 1."""
    x: float
    y: float
    """Where the axis meets the picture."""
    across: int
    down: int
    blur: float
    least_variance: float
    most_variance: float
    mip: bool


@dataclass(frozen=True)
class Viewing:
    """Points are in the cloud's positions."""

    mode: str
    body: Array
    """The corners of the subject."""
    pixel: float
    """The length that a pixel covers on a small screen, from outside."""
    above: Array = field(default_factory=lambda: np.zeros(3))
    from_below: float = 0.5
    """The share of views from outside that are not from `above`."""
    sightlines: Array = field(default_factory=lambda: np.empty((0, 2, 3)))
    """In a place: eyes in its standing room, each with a point that it sees."""
    cell: float = 0.0
    """How exact those are."""
    farthest: float = 1.0
    """Half the views are made smaller, by up to this many times."""
    closest: float = 1.0
    """And the others larger: people come down to a site that was taken from the air."""

    @classmethod
    def of(cls, scene: Scene, mode: str) -> "Viewing":
        viewing = cls._sized(mode, scene.sample.body, scene.sample.subject.longest)
        below = _BELOW_AN_OBJECT if scene.kind == "object" else _BELOW_GROUND
        viewing = replace(viewing, above=direction_of(scene.likely_up), from_below=below)
        if scene.kind == "site" and not scene.is_walked:
            viewing = replace(viewing, closest=_CLOSEST_TO_A_SITE)
        if scene.is_walked and scene.floor and scene.eye_height > 0:
            space = Occupancy.of(scene.dense.subject, scene.floor, scene.eye_height)
            ends = _sightlines(space, bool(scene.floor.storey)).reshape(-1, 3)
            lines = turned(scene.floor.axes.T, ends).reshape(-1, 2, 3)
            viewing = replace(viewing, sightlines=lines, cell=float(space.grid.cell[0]))
        return viewing

    @classmethod
    def around(cls, block: Block, mode: str = "") -> "Viewing":
        """Return the views from all sides of some splats, with no survey."""
        body = np.array(trimmed(block["position"].astype(np.float64), BODY_TAIL))
        return cls._sized(mode, body, np.exp(block["log_scale"].max(axis=1).clip(max=80)))

    @classmethod
    def _sized(cls, mode: str, body: Array, longest: Array) -> "Viewing":
        usual = float(np.median(longest))
        pixel = min(
            (float(np.ptp(body, axis=0).max()) + 4 * usual) / _ACROSS, usual / _SMALLEST_SPLAT
        )
        # Rounding hides what differs between maths libraries.
        return cls(mode, body, float(f"{pixel or 1:.3g}"))

    @property
    def is_walked(self) -> bool:
        return len(self.sightlines) > 0

    def for_level(self, share: float) -> "Viewing":
        """Return the views of a level with this share of the splats, which shows from afar."""
        return replace(self, farthest=max(0.5 / math.sqrt(share), 1.0))

    def near(self, boxes: Array) -> "Viewing":
        """Keep few enough sightlines to send to a task: most of those that end in these boxes."""
        ends, is_near = self.sightlines[:, 1], np.zeros(len(self.sightlines), bool)
        for low, high in boxes:
            is_near |= ((ends > low - self.cell) & (ends < high + self.cell)).all(axis=1)
        lines = _thinned(self.sightlines[is_near], 4096), _thinned(self.sightlines[~is_near], 512)
        return replace(self, sightlines=np.concatenate(lines))

    def in_units(self, centre: Array, length: float) -> "Viewing":
        body, lines = ((points - centre) / length for points in (self.body, self.sightlines))
        pixel, cell = self.pixel / length, self.cell / length
        return replace(self, body=body, pixel=pixel, sightlines=lines, cell=cell)


def surveying_views(cloud: Cloud, context: PlanContext, up: Up | None = None) -> Plan[Viewing]:
    survey = surveying(cloud, context, up or known_up(cloud))
    mode = str(cloud.attrs.get("render_mode"))
    return Plan([survey], lambda workspace: Viewing.of(survey.run(workspace), mode))


def _sightlines(space: Occupancy, is_roofed: bool) -> Array:
    """Return (line, end, axis), along the grid's axes. Rays go every way, but most are level."""
    random, room = np.random.default_rng(0), np.flatnonzero(space.standing_room(is_roofed))
    lines = [np.empty((0, 2, 3))]
    for eyes in (
        np.split(room[(random.random(_EYES) * len(room)).astype(int)], 8) if len(room) else ()
    ):
        rays = np.array(
            [_unit(_direction(random) * (1, 1, 0.6) - (0, 0, 0.1)) for _ in range(_RAYS)]
        )
        cells, distances = space.hits(eyes, rays, 12 * space.eye)
        ends = np.stack(np.broadcast_arrays(eyes[:, None], cells), axis=-1)
        ends = ends[(cells >= 0) & (distances >= 0.5 * space.eye)]
        places = np.stack(np.unravel_index(ends, space.grid.shape), axis=-1)
        lines.append(space.grid.low + (places + 0.5) * space.grid.cell)
    return np.concatenate(lines)


@dataclass
class Views:
    """An endless series of views of one piece, each framed on a part of it."""

    viewing: Viewing
    points: Array
    """A sample of the piece's splats."""
    reaches: Array
    sightlines: Array
    """Those that end on it."""
    samples: float
    """What a picture of all of it would have."""
    random: np.random.Generator

    def __post_init__(self) -> None:
        self.sightlines = _thinned(self.sightlines, 1024)
        self._seen = np.zeros(len(self.sightlines))
        squares = ((self.sightlines[:, 1] - self.sightlines[:, 0]) ** 2).sum(axis=1)
        self._in_sight = squares.clip(np.quantile(squares, _IN_SIGHT) if len(squares) else 0)

    def next(self) -> Lens:
        (eye, aim, focal), draw = self._pose(), self.random.random
        rank, part = divmod(draw() * (len(_ZOOMS) - 1), 1)
        focal *= _ZOOMS[int(rank)] * (1 - part) + _ZOOMS[int(rank) + 1] * part
        away = 2 * draw() - 1
        focal /= 1 + (self.viewing.farthest - 1) * max(away, 0)
        focal *= 1 + (self.viewing.closest - 1) * max(-away, 0)
        forward = _unit(aim - eye)
        right = _unit(_cross(forward, _direction(self.random)))
        axes = np.array([right, _cross(forward, right), forward])
        low, high, share = self._frame(turned(axes, self.points - eye))
        if len(self.sightlines) >= _FEWEST_SIGHTLINES:
            self._note_seen(turned(axes, self.sightlines[:, 1] - eye), low, high)
        sides = np.maximum(high - low, 8 / focal)
        zoom = min(
            math.sqrt(max(self.samples * share, TILE * TILE) / sides.prod()),
            focal,
            _MOST_TILES * TILE / sides.max(),
        )
        tiles = np.rint(sides * zoom / TILE).clip(1, _MOST_TILES)
        x, y = tiles * TILE / 2 - (low + high) / 2 * zoom + draw(2)
        is_mip, pixel_area = self.viewing.mode == "mip", zoom * zoom / (focal * focal)
        return Lens._make(
            (
                *(tuple(row.tolist()) for row in (*axes, eye)),
                *map(float, (zoom, x, y)),
                *map(int, tiles),
                float((_MIP_BLUR if is_mip else _BLUR) * pixel_area),
                float(SPECK_VARIANCE * pixel_area),
                float(zoom * zoom * 0.3),
                is_mip,
            )
        )

    def _pose(self) -> tuple[Array, Array, float]:
        """Return an eye, a point to look at, and a small screen's focal length."""
        viewing, random, kind = self.viewing, self.random, self.random.random()
        aim = self._any(self.points)
        if viewing.is_walked and kind < _ALONG_SIGHTLINES + _FROM_STANDING:
            if kind < _ALONG_SIGHTLINES and len(self.sightlines) >= _FEWEST_SIGHTLINES:
                eye, aim = self._least_seen()
            else:
                eyes = np.array([self._any(viewing.sightlines)[0] for _ in range(6)])
                eye = eyes[((eyes - aim) ** 2).sum(axis=1).argmin()]
            return eye + viewing.cell * _direction(random), aim, _FOCAL_INSIDE
        side = _direction(random)
        if (side * viewing.above).sum() < 0 and random.random() > 2 * viewing.from_below:
            side = -side
        # A background is seen from near the subject.
        return aim.clip(*viewing.body) + side * (_FOCAL * viewing.pixel), aim, _FOCAL

    def _least_seen(self) -> Array:
        """Return a sightline. A wide room's views overlap, so by chance it would get most."""
        rows = (self.random.random(_RIVALS) * len(self._seen)).astype(int)
        self._seen[row := rows[self._seen[rows].argmin()]] += 1
        return np.asarray(self.sightlines[row])

    def _note_seen(self, ends: Array, low: Array, high: Array) -> None:
        """An end counts for less from afar, where a wall may hide it."""
        x, y, z = ends.T
        is_framed = (x > low[0] * z) & (x < high[0] * z) & (y > low[1] * z) & (y < high[1] * z)
        self._seen += is_framed * self._in_sight / (x * x + y * y + z * z).clip(self._in_sight)

    def _frame(self, local: Array) -> tuple[Array, Array, float]:
        """Return the tangents that bound the splats nearest the axis, and their share of all."""
        off_axis = np.maximum(abs(local[:, 0]), abs(local[:, 1]))
        ahead = np.flatnonzero(off_axis < _WIDEST_TANGENT * local[:, 2])
        if not len(ahead):
            return np.zeros(2), np.zeros(2), 0.0
        count = math.ceil(len(ahead) * min(0.5 + self.random.random(), 1))
        tangents = off_axis[ahead] / local[ahead, 2]
        rows = ahead[tangents <= np.partition(tangents, count - 1)[count - 1]]
        places, reaches, depths = local[rows, :2], self.reaches[rows, None], local[rows, 2:]
        low = trimmed((places - reaches) / depths, _TAIL)[0].clip(-_WIDEST_TANGENT)
        high = trimmed((places + reaches) / depths, _TAIL)[1].clip(max=_WIDEST_TANGENT)
        margin = 0.03 * (high - low).max()
        return low - margin, high + margin, count / len(local)

    def _any(self, rows: Array) -> Array:
        return np.asarray(rows[int(self.random.random() * len(rows))])


def _thinned(rows: Array, most: int) -> Array:
    return rows[:: len(rows) // most + 1]


def _direction(random: np.random.Generator) -> Array:
    while not 0.01 < ((point := 2 * random.random(3) - 1) ** 2).sum() < 1:
        pass
    return _unit(point)


def _cross(first: Array, second: Array) -> Array:
    """numpy's own takes as long as a small picture."""
    (a, b, c), (x, y, z) = first.tolist(), second.tolist()
    return np.array([b * z - c * y, c * x - a * z, a * y - b * x])


def _unit(vector: Array) -> Array:
    return np.asarray(vector / (math.sqrt((vector * vector).sum()) or 1))
