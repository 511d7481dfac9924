"""From splats to footprints, sixteen at a time, and from the footprints' gradients to a step.

The filter and the limits are those of `render/project.py`. A step is taken along and about each
splat's own axes, in proportion to its own sizes, so one set of rates suits splats of any shape.
"""

import math
from typing import Any, NamedTuple

from splatflow.core.jit import inline, kernel
from splatflow.core.lanes import (
    LANES,
    Lanes,
    bits,
    evens,
    least,
    load,
    most,
    odds,
    root,
    spread,
    store,
    where,
)
from splatflow.formats.splat_values import Array
from splatflow.splats.levels.refit import raster
from splatflow.splats.levels.refit.raster import FAINTEST
from splatflow.splats.levels.refit.table import (
    COLOUR,
    HARMONICS,
    OPACITY,
    POSITION,
    ROTATION,
    SCALE,
)
from splatflow.splats.levels.refit.viewing import TILE, Lens

# The gradient's lines: along each axis, by each log scale, about each axis, by log opacity, and
# by each colour. The state has their running mean squares, how full those are, and a least size.
MOVE, GROW, TURN, FADE, TINT, SLOPES = 0, 3, 6, 9, 10, 13
THINNEST, STATE_LINES = SLOPES + 1, SLOPES + 2
WORK_LINES = 2 * LANES + 24

_REACH = math.sqrt(8)
_BASIS = 2 * LANES
# Farther off the axis than this tangent, a footprint is a smear that no viewer's frame holds.
_WIDEST_RAY = 2.5
_MOST_GROWTH, _MOST_SHRINKING = 4.0, 8.0

Vector = tuple[Lanes, Lanes, Lanes]


class Rates(NamedTuple):
    move: float
    grow: float
    turn: float
    fade: float
    tint: float
    harmonics: float
    memory: float
    least_slope: float
    """A splat whose gradients are smaller hardly shows, and takes smaller steps."""
    thickness: float
    """A flat or thin splat steps as if it had this share of its breadth."""
    longest: float
    """A larger splat moves as if it had this size. Moves change the order of drawing, which the
    gradient does not foresee, and a large splat's place in that order shows most."""


@inline
def _three(table: Array, at: int) -> Vector:
    return load(table, at), load(table, at + 1), load(table, at + 2)


@inline
def _dot(a: Any, b: Any) -> Lanes:
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]


@inline
def _times(a: Vector, b: Vector) -> Vector:
    return a[0] * b[0], a[1] * b[1], a[2] * b[2]


@inline
def _offset(table: Array, at: int, lens: Lens) -> Vector:
    x, y, z = _three(table, at + POSITION)
    return x - lens.eye[0], y - lens.eye[1], z - lens.eye[2]


@inline
def _axes(table: Array, at: int) -> tuple[Vector, Vector, Vector]:
    w, (x, y, z) = load(table, at + ROTATION), _three(table, at + ROTATION + 1)
    return (
        (1 - 2 * (y * y + z * z), 2 * (x * y + w * z), 2 * (x * z - w * y)),
        (2 * (x * y - w * z), 1 - 2 * (x * x + z * z), 2 * (y * z + w * x)),
        (2 * (x * z + w * y), 2 * (y * z - w * x), 1 - 2 * (x * x + y * y)),
    )


@inline
def _on_screen(side: Any, ray: Lanes, zoom: Lanes, lens: Lens, axes: Any) -> Vector:
    """Return how many samples towards a `side` a unit along each of the axes goes."""
    ahead = lens.forward
    x, y, z = side[0] - ray * ahead[0], side[1] - ray * ahead[1], side[2] - ray * ahead[2]
    sheared = x * zoom, y * zoom, z * zoom
    return _dot(sheared, axes[0]), _dot(sheared, axes[1]), _dot(sheared, axes[2])


@inline
def _determinant(u: Vector, v: Vector) -> Lanes:
    """Of a footprint's covariance, as a sum of squares: a needle's would cancel in float32."""
    cross = u[1] * v[2] - u[2] * v[1], u[2] * v[0] - u[0] * v[2], u[0] * v[1] - u[1] * v[0]
    return most(_dot(cross, cross), 1e-20)


@inline
def _transpose(work: Array) -> None:
    """Turn the first sixteen lines into sixteen rows, by way of the next sixteen."""
    for turn in range(4):
        source, target = turn % 2 * LANES, (turn + 1) % 2 * LANES
        for k in range(LANES // 2):
            first, second = load(work, source + 2 * k), load(work, source + 2 * k + 1)
            store(work, target + k, evens(first, second))
            store(work, target + LANES // 2 + k, odds(first, second))


@kernel
def _fill_basis(table: Array, at: int, lens: Lens, coeffs: int, work: Array) -> None:
    """The real basis of 3DGS, without its constant term."""
    ray = _offset(table, at, lens)
    each = 1 / root(most(_dot(ray, ray), 1e-20))
    x, y, z = ray[0] * each, ray[1] * each, ray[2] * each
    xx, yy, zz = x * x, y * y, z * z
    for k, term in enumerate((-0.48860251 * y, 0.48860251 * z, -0.48860251 * x)):
        store(work, _BASIS + k, term)
    if coeffs > 3:
        store(work, _BASIS + 3, 1.09254843 * x * y)
        store(work, _BASIS + 4, -1.09254843 * y * z)
        store(work, _BASIS + 5, 0.31539157 * (3 * zz - 1))
        store(work, _BASIS + 6, -1.09254843 * x * z)
        store(work, _BASIS + 7, 0.54627422 * (xx - yy))
    if coeffs > 8:
        store(work, _BASIS + 8, -0.59004359 * y * (3 * xx - yy))
        store(work, _BASIS + 9, 2.89061144 * x * y * z)
        store(work, _BASIS + 10, -0.4570458 * y * (5 * zz - 1))
        store(work, _BASIS + 11, 0.37317633 * z * (5 * zz - 3))
        store(work, _BASIS + 12, -0.4570458 * x * (5 * zz - 1))
        store(work, _BASIS + 13, 1.44530572 * z * (xx - yy))
        store(work, _BASIS + 14, -0.59004359 * x * (xx - 3 * yy))
    if coeffs > 15:
        store(work, _BASIS + 15, 2.50334294 * x * y * (xx - yy))
        store(work, _BASIS + 16, -1.77013077 * y * z * (3 * xx - yy))
        store(work, _BASIS + 17, 0.9461747 * x * y * (7 * zz - 1))
        store(work, _BASIS + 18, -0.66904654 * y * z * (7 * zz - 3))
        store(work, _BASIS + 19, 0.10578555 * (zz * (35 * zz - 30) + 3))
        store(work, _BASIS + 20, -0.66904654 * x * z * (7 * zz - 3))
        store(work, _BASIS + 21, 0.47308735 * (xx - yy) * (7 * zz - 1))
        store(work, _BASIS + 22, -1.77013077 * x * z * (xx - 3 * yy))
        store(work, _BASIS + 23, 0.62583574 * (xx * (xx - 3 * yy) - yy * (3 * xx - yy)))


@kernel
def project(table: Array, lens: Lens, footprints: Array, shown: Array, work: Array) -> int:
    """Fill the footprints of the splats that show, and their bits. Return the groups worked on."""
    lines, worked = table.shape[1], 0
    coeffs, width, height = (lines - HARMONICS) // 3, lens.across * TILE, lens.down * TILE
    for group in range(len(table)):
        at, shown[group] = group * lines, 0
        offset, sizes = _offset(table, at, lens), _three(table, at + SCALE)
        depth = _dot(lens.forward, offset)
        nearness = 1 / most(depth, 1e-6)
        ray_x, ray_y = _dot(lens.right, offset) * nearness, _dot(lens.below, offset) * nearness
        x, y, zoom = ray_x * lens.zoom + lens.x, ray_y * lens.zoom + lens.y, nearness * lens.zoom
        slant = ray_x * ray_x + ray_y * ray_y
        reach = _REACH * root(_dot(sizes, sizes) * zoom * zoom * (1 + slant) + lens.blur)
        shows = (depth > 1e-6) & (slant < _WIDEST_RAY**2) & (x + reach > 0) & (y + reach > 0)
        shows = shows & (x - reach < width) & (y - reach < height) & (reach < 1e8)
        if not bits(shows):
            continue
        worked += 1
        axes = _axes(table, at)
        u = _times(_on_screen(lens.right, ray_x, zoom, lens, axes), sizes)
        v = _times(_on_screen(lens.below, ray_y, zoom, lens, axes), sizes)
        a, b, c, determinant = _dot(u, u), _dot(u, v), _dot(v, v), _determinant(u, v)
        major = most((a + c) * 0.5 + root((a - c) * (a - c) * 0.25 + b * b), 1e-10)
        minor, peak = least(determinant / major, major), load(table, at + OPACITY)
        if lens.mip:
            peak *= root(determinant / ((major + lens.blur) * (minor + lens.blur)))
        long = least(major + lens.blur, lens.most_variance)
        short = least(minor + lens.blur, lens.most_variance)
        kept = least((long - short) / most(major - minor, 1e-10), 1)
        a, c = short + kept * most(a - minor, 0), short + kept * most(c - minor, 0)
        half_width, tall = _REACH * root(a), _REACH * root(c)
        shows = shows & (major > lens.least_variance) & (peak > FAINTEST)
        shows = shows & (x + half_width > 0) & (x - half_width < width)
        shown[group] = bits(shows & (y + tall > 0) & (y - tall < height))
        if not shown[group]:
            continue

        if coeffs:
            _fill_basis(table, at, lens, coeffs, work)
        for channel in range(3):
            colour = load(table, at + COLOUR + channel)
            for k in range(coeffs):
                colour += load(work, _BASIS + k) * load(
                    table, at + HARMONICS + channel * coeffs + k
                )
            store(work, raster.RED + channel, least(most(colour, 0), 4))
        narrowness = root(c / (long * short)) * (1 / _REACH)
        store(work, raster.X, x)
        store(work, raster.Y, y)
        store(work, raster.UX, narrowness)
        store(work, raster.UY, (0 - kept) * b / c * narrowness)
        store(work, raster.VY, 1 / tall)
        store(work, raster.PEAK, peak * raster.PEAK_SCALE)
        store(work, raster.DEPTH, depth)
        for k, edge in enumerate((x - half_width, x + half_width, y - tall, y + tall)):
            last = (lens.across if k < 2 else lens.down) - 1
            store(work, raster.LEFT + k, least(most(edge * (1 / TILE), 0), last))
        _transpose(work)
        for lane in range(LANES):
            store(footprints, group * LANES + lane, load(work, lane))
    return worked


@inline
def _form(m: Vector, p: Vector, q: Vector, i: int, j: int) -> Lanes:
    """Return (p[i], q[i]) M (p[j], q[j]), for a symmetric M given as its xx, xy and yy."""
    return p[i] * (m[0] * p[j] + m[1] * q[j]) + q[i] * (m[1] * p[j] + m[2] * q[j])


@inline
def _rows_as_lines(rows: Array, group: int, work: Array) -> None:
    for lane in range(LANES):
        store(work, lane, load(rows, group * LANES + lane))
    _transpose(work)


@kernel
def pull_back(
    table: Array, group: int, lens: Lens, footprints: Array, sums: Array, work: Array
) -> None:
    """Put a group's gradient in the first lines of `work`.

    It leaves out that a move changes the splat's distance and the direction to it, and so its size
    and colour. That is smaller than the rest by the splat's size over its distance.
    """
    at = group * table.shape[1]
    _rows_as_lines(footprints, group, work)
    (ux, uy, vy), colours = _three(work, raster.UX), _three(work, raster.RED)
    _rows_as_lines(sums, group, work)
    # The falloff's slope has a factor of 4, which the sums lack.
    by_u, by_v = load(work, raster.BY_U) * 8, load(work, raster.BY_V) * 8
    uu, uv, vv = _three(work, raster.BY_UU)
    by_peak, by_colours = load(work, raster.BY_PEAK), _three(work, raster.BY_COLOUR)

    offset, sizes, axes = _offset(table, at, lens), _three(table, at + SCALE), _axes(table, at)
    nearness = 1 / most(_dot(lens.forward, offset), 1e-6)
    zoom = nearness * lens.zoom
    p = _on_screen(lens.right, _dot(lens.right, offset) * nearness, zoom, lens, axes)
    q = _on_screen(lens.below, _dot(lens.below, offset) * nearness, zoom, lens, axes)
    # Twice the slope by the footprint's covariance.
    xx = 64 * ux * ux * uu
    xy = 64 * ux * (uy * uu + vy * uv)
    yy = 64 * (uy * (uy * uu + 2 * vy * uv) + vy * vy * vv)
    u, v = _times(p, sizes), _times(q, sizes)
    if lens.mip:
        each = by_peak / _determinant(u, v)
        xx += each * _dot(v, v) - 8 * by_peak * ux * ux
        xy -= each * _dot(u, v) + 8 * by_peak * ux * uy
        yy += each * _dot(u, u) - 8 * by_peak * (uy * uy + vy * vy)
    # A footprint that was cut down to the viewer's limit no longer follows the splat's shape.
    follows = _dot(u, u) + _dot(v, v) < lens.most_variance
    squares, by_shape = _times(sizes, sizes), (xx, xy, yy)
    for k in range(3):
        i, j = (k + 1) % 3, (k + 2) % 3
        store(work, MOVE + k, (ux * p[k] + uy * q[k]) * by_u + vy * q[k] * by_v)
        store(work, GROW + k, where(follows, squares[k] * _form(by_shape, p, q, k, k), 0))
        turn = (squares[i] - squares[j]) * _form(by_shape, p, q, i, j)
        store(work, TURN + k, where(follows, turn, 0))
        store(work, TINT + k, where((colours[k] > 0) | (by_colours[k] < 0), by_colours[k], 0))
    store(work, FADE, by_peak)


@kernel
def descend(
    table: Array,
    start: Array,
    state: Array,
    lens: Lens,
    rates: Rates,
    footprints: Array,
    shown: Array,
    sums: Array,
    work: Array,
) -> None:
    """Take a step of RMSProp for each splat that has a gradient in `sums`, and clear those."""
    lines = table.shape[1]
    coeffs = (lines - HARMONICS) // 3
    for group in range(len(state)):
        if not shown[group]:
            continue
        pull_back(table, group, lens, footprints, sums, work)
        for lane in range(LANES):
            store(sums, group * LANES + lane, 0)
        at, own, total = group * lines, group * STATE_LINES, spread(0)
        for k in range(SLOPES):
            total += abs(load(work, k))
        seen = (abs(load(work, FADE)) > 1e-12) & (total < 1e15)
        if not bits(seen):
            continue

        sizes = _three(table, at + SCALE)
        squares = _times(sizes, sizes)
        breadth = squares[0] * squares[1] + squares[2] * (squares[0] + squares[1])
        floor = rates.thickness**2 * root(breadth + 1e-4 * _dot(squares, squares))
        spans = root(squares[0] + floor), root(squares[1] + floor), root(squares[2] + floor)
        filled = load(state, own + SLOPES)
        filled = where(seen, filled * rates.memory + (1 - rates.memory), filled)
        store(state, own + SLOPES, filled)
        unbias = 1 / most(filled, 1e-6)
        for k in range(SLOPES):
            unit = spread(1)
            if k < GROW:
                unit = least(spans[k], rates.longest)
            elif TURN <= k < FADE:
                # The angle that changes the shape by as much as a unit of log scale does.
                i, j = (k - TURN + 1) % 3, (k - TURN + 2) % 3
                unit = least(spans[i] * spans[j] / abs(squares[i] - squares[j]), 3)
            slope = load(work, k) * unit
            square = load(state, own + k)
            newer = square * rates.memory + slope * slope * (1 - rates.memory)
            square = where(seen, most(newer, 1e-20), square)
            store(state, own + k, square)
            step = slope * unit / (root(square * unbias) + rates.least_slope)
            store(work, k, where(seen, step, 0))

        axes, moves, first = _axes(table, at), _three(work, MOVE), _three(start, at + SCALE)
        widest = _MOST_GROWTH * most(first[0], most(first[1], first[2]))
        thinnest = load(state, own + THINNEST)
        for k in range(3):
            move = _dot((axes[0][k], axes[1][k], axes[2][k]), moves) * rates.move
            store(table, at + POSITION + k, load(table, at + POSITION + k) - move)
            size = most(sizes[k] * _shrunk(load(work, GROW + k) * rates.grow), thinnest)
            store(
                table, at + SCALE + k, least(most(size, first[k] * (1 / _MOST_SHRINKING)), widest)
            )
            colour, was = load(table, at + COLOUR + k), load(start, at + COLOUR + k)
            colour -= load(work, TINT + k) * rates.tint
            store(table, at + COLOUR + k, least(most(colour, least(was, 0)), most(was, 1)))
        _turn(table, at + ROTATION, _three(work, TURN), -rates.turn / 2, seen)
        opacity, was = load(table, at + OPACITY), load(start, at + OPACITY)
        opacity *= _shrunk(load(work, FADE) * rates.fade)
        store(table, at + OPACITY, least(most(opacity, least(was, 3 * FAINTEST)), most(was, 1)))
        if coeffs:
            # Each harmonic's gradient is its colour's times the basis, so they share that step.
            _fill_basis(table, at, lens, coeffs, work)
            for channel in range(3):
                step = load(work, TINT + channel) * rates.harmonics
                for k in range(coeffs):
                    line = at + HARMONICS + channel * coeffs + k
                    store(table, line, load(table, line) - step * load(work, _BASIS + k))


@inline
def _shrunk(step: Lanes) -> Lanes:
    """About exp(-step), and never under a half."""
    return 1 + step * (step * 0.5 - 1)


@inline
def _turn(table: Array, at: int, steps: Vector, rate: float, seen: Any) -> None:
    """Multiply a quaternion from the right, by one with half these small angles."""
    w, (x, y, z) = load(table, at), _three(table, at + 1)
    a, b, c = steps[0] * rate, steps[1] * rate, steps[2] * rate
    w, x, y, z = (
        w - x * a - y * b - z * c,
        x + w * a + y * c - z * b,
        y + w * b + z * a - x * c,
        z + w * c + x * b - y * a,
    )
    each = where(seen, 1 / root(w * w + x * x + y * y + z * z), 1)
    for k, part in enumerate((w, x, y, z)):
        store(table, at + k, part * each)
