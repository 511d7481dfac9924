"""Blend footprints into one tile of a picture, nearest first.

A footprint is a record of nine 32-bit words:

    0-2  float32: its centre in pixels from the picture's left and top, and its depth
    3-5  float32: half its middle row's width, how far each row down moves right, half its height
    6    the upper halves of two float32: how its depth grows per pixel rightwards and downwards
    7-8  uint16: red, green, blue and peak opacity

A peak too faint to draw, under `CORE_CODES`, stands for an opacity above 1. Such a footprint has an
opaque core, whose radius the code gives, and the usual falloff from there to its rim.

A pixel's arithmetic uses its place in the whole picture, and stops by its own transmittance alone.
So no pixel depends on the tiles, nor on the work that is skipped.
"""

import math
from typing import TYPE_CHECKING, Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.cpython.unsafe.numbers import trailing_zeros
from numba.extending import intrinsic

from splatflow.core.intrinsics import prefetch
from splatflow.core.jit import inline, kernel
from splatflow.formats.splat_values import Array

WORDS = 9
COLOUR_UNIT, OPACITY_UNIT = 16_384, 65_535
FAINTEST = 1 / 255
CORE_CODES = 256
WIDEST_CORE = 0.2625
"""As a share of a footprint's radius."""
LARGEST_SIDE = 512
"""A row of a tile has one bit of a word for each group of lanes."""
PLANES = 5
"""Red, green and blue, each times alpha; then alpha, and depth."""

# A canvas holds transmittance in place of alpha, and then a ceiling for each colour. A viewer draws
# from the back and clips to white after each splat: so what lies behind one adds at most white.
_LANES, _CLEAR, _DEPTH, _LAYERS = 8, 3, 4, 8
_OPAQUE = 1 / 1024
_AHEAD = 12
# How far out a footprint of each opacity can still pass FAINTEST, as a share of its size.
_REACHES = np.array(
    [-math.log(math.exp(-4) + 0.9 * FAINTEST * 256 / (code + 1)) / 4 for code in range(256)]
)
_REACHES = np.sqrt(np.clip(_REACHES, 0, 1)).astype(np.float32)
_REACHES[0] = 1  # Those with a core.


Face = tuple[float, float]
"""The middle and the focal length of a panorama's face, in pixels.

A footprint is right only at its centre, so two faces would draw a large one differently. On a face
it lies in the plane that is square to its own direction, which is the same for every face.
"""
MOST_FLARE = 0.99
"""Of a footprint's reach in that plane: at 1 it would run to the face's horizon."""


class Canvas:
    """A tile of `side` pixels, of which `width` by `height` lie in the picture."""

    def __init__(
        self, left: int, top: int, width: int, height: int, face: Face | None = None
    ) -> None:
        assert max(width, height) <= LARGEST_SIDE
        self._face = face
        self._corner, self._width, groups = (left, top), width, -(-width // _LANES)
        self._values = np.zeros((height, groups, _LAYERS, _LANES), np.float32)
        self._values[:, :, _CLEAR:], self._values[:, :, _DEPTH] = 1, np.nan
        self._open = np.full(height, 2**groups - 1, np.uint64)

    @property
    def is_opaque(self) -> bool:
        return not self._open.any()

    def blend(self, records: Array, order: Array) -> None:
        """Draw `records[order]` behind what is there."""
        words, values = records.reshape(-1), self._values.reshape(-1)
        _blend(words, order, *self._corner, self._values.shape[1], values, self._open, self._face)

    def planes(self) -> Array:
        """Return (plane, row, column). Depth is where alpha reached a half, or else the last."""
        planes = self._values.transpose(2, 0, 1, 3).reshape(_LAYERS, len(self._open), -1)
        planes, ceilings = np.split(planes[:, :, : self._width].copy(), [PLANES])
        np.minimum(planes[:3], ceilings, out=planes[:3])
        planes[_CLEAR] = 1 - planes[_CLEAR]
        return planes


def depth_keys(records: Array, starts: Array, stops: Array) -> tuple[Array, Array]:
    """Return the rows of these spans of records, and keys that sort them nearest first.

    A hash of the footprint breaks ties. Its row would let the order of a file shift a flat scene.
    """
    assert not len(stops) or stops.max() <= len(records)
    count = int((stops - starts).sum())
    rows, keys = np.empty(count, np.uint32), np.empty(count, np.uint64)
    _depth_keys(records.reshape(-1), np.array(starts), np.array(stops), rows, keys)
    return rows, keys


@kernel
def _depth_keys(records: Array, starts: Array, stops: Array, rows: Array, keys: Array) -> None:
    u, filled = np.uint64, 0
    for span in range(len(starts)):
        for row in range(starts[span], stops[span]):
            at, mixed = row * WORDS, u(0)
            for k in (0, 1, 3, 5, 7, 8):
                mixed = (mixed ^ mixed >> u(29) ^ u(records[u(at + k)])) * u(0x9E3779B97F4A7C15)
            depth = np.int64(records[u(at + 2)])
            depth ^= -(depth >> 31) & 0xFFFFFFFF | 0x80000000
            rows[u(filled)], keys[u(filled)] = row, u(depth) << u(32) | mixed >> u(32)
            filled += 1


def _growth(share: Any) -> Any:
    """About exp(4 * share) - 1, for a share from 0 to 1."""
    power = (((share * (1 / 384) + 1 / 48) * share + 1 / 8) * share + 1 / 2) * share + 1
    for _ in range(3):
        power = power * power
    return power - 1


class _Lanes:
    """Eight float32 in LLVM. numba vectorizes no loop that is as short as a row of a footprint."""

    value: Any
    kind = ir.VectorType(ir.FloatType(), _LANES)

    def __init__(self, builder: Any, value: Any) -> None:
        if isinstance(value, _Lanes):
            value = value.value
        elif isinstance(value, int | float | list):
            value = ir.Constant(self.kind, value if isinstance(value, list) else [value] * _LANES)
        elif value.type != self.kind:
            one = builder.insert_element(self.kind(ir.Undefined), value, ir.IntType(32)(0))
            value = builder.shuffle_vector(one, one, ir.VectorType(ir.IntType(32), _LANES)(None))
        self.builder, self.value = builder, value

    def _with(self, operation: Any, other: Any) -> "_Lanes":
        return _Lanes(self.builder, operation(self.value, _Lanes(self.builder, other).value))

    def __add__(self, other: Any) -> "_Lanes":
        return self._with(self.builder.fadd, other)

    def __sub__(self, other: Any) -> "_Lanes":
        return self._with(self.builder.fsub, other)

    def __mul__(self, other: Any) -> "_Lanes":
        return self._with(self.builder.fmul, other)

    def __truediv__(self, other: Any) -> "_Lanes":
        return self._with(self.builder.fdiv, other)

    def __gt__(self, other: Any) -> Any:
        return self.builder.fcmp_ordered(">", self.value, _Lanes(self.builder, other).value)

    def root(self) -> "_Lanes":
        kind = ir.FunctionType(self.kind, [self.kind])
        name = f"llvm.sqrt.v{_LANES}f32"
        function = cgutils.get_or_insert_function(self.builder.module, kind, name)
        return _Lanes(self.builder, self.builder.call(function, [self.value]))

    def at_most(self, other: "_Lanes") -> "_Lanes":
        return self.where(other > self, other)

    def where(self, mask: Any, other: Any) -> "_Lanes":
        return self._with(lambda own, rest: self.builder.select(mask, own, rest), other)


def _past_core(inside: _Lanes, core: Any) -> _Lanes:
    """Turn one less the squared radius into the same for a falloff that begins at `core`."""
    builder, one = inside.builder, _Lanes(inside.builder, 1)
    plain = builder.block
    with builder.if_then(builder.fcmp_ordered(">", core, core.type(0)), likely=False):
        stretch = builder.fdiv(core.type(1), builder.fsub(core.type(1), core))
        past = ((one - inside).root() - core) * stretch
        cored, branch = one - (past * past).where(past > 0, 0), builder.block
    either = builder.phi(_Lanes.kind)
    either.add_incoming(inside.value, plain)
    either.add_incoming(cored.value, branch)
    return _Lanes(builder, either)


if TYPE_CHECKING:

    def _blend_lanes(values: Array, at: Any, core: Any, numbers: tuple[Any, ...]) -> bool:
        """Blend one footprint into eight pixels, and return whether any is still not opaque."""

else:

    @intrinsic
    def _blend_lanes(_, values, at, core, numbers):
        def generate(context, builder, signature, given):
            data = context.make_array(values)(context, builder, given[0]).data
            first = builder.bitcast(builder.gep(data, [given[1]]), _Lanes.kind.as_pointer())
            places = [builder.gep(first, [ir.IntType(32)(plane)]) for plane in range(_LAYERS)]
            layers = [_Lanes(builder, builder.load(place, align=4)) for place in places]
            colours, (clear, depth), ceilings = layers[:3], layers[3:PLANES], layers[PLANES:]
            left, x, lean, narrowness, room, peak, own_depth, slope, *rest = (
                _Lanes(builder, builder.extract_value(given[3], k)) for k in range(len(numbers))
            )
            across = left + [lane + 0.5 for lane in range(_LANES)] - x
            out = (across - lean) * narrowness
            own_colours, inside, one = rest[:3], room - out * out, _Lanes(builder, 1)
            if rest[3:]:
                away = rest[3] + rest[4] * across
                inside = (one - (one - inside) / (away * away)).where(away > 0, 0)
            inside = _past_core(inside, given[2])
            alpha = _growth(inside) * peak
            shows = builder.and_(builder.and_(inside > 0, alpha > FAINTEST), clear > _OPAQUE)
            weight = (alpha * clear).where(shows, 0)
            results = [old + weight * own for old, own in zip(colours, own_colours, strict=True)]
            depth = (own_depth + slope * across).where(builder.and_(shows, clear > 0.5), depth)
            clear -= weight
            ceilings = [
                (new + clear).at_most(old) for new, old in zip(results, ceilings, strict=True)
            ]
            for place, result in zip(places, [*results, clear, depth, *ceilings], strict=True):
                builder.store(result.value, place, align=4)
            bits = builder.bitcast(clear > _OPAQUE, ir.IntType(_LANES))
            return builder.icmp_unsigned("!=", bits, bits.type(0))

        assert numbers.dtype == types.float32
        return types.boolean(values, types.intp, types.float32, numbers), generate


_PEAK_SCALE = 1 / OPACITY_UNIT / _growth(1.0)


@inline
def _float(bits: Any) -> Any:
    return np.uint32(bits).view(np.float32)


@inline
def _groups(start: Any, stop: Any, left: int, groups: int) -> np.uint64:
    """Return a bit for each group of lanes that has a pixel centre from `start` to `stop`."""
    first = max(int(start + np.float32(0.49)) - left, 0) >> 3
    last = min(int(stop - np.float32(0.49)) - left >> 3, groups - 1)
    ones = ~np.uint64(0)
    return ones << np.uint64(first) & ones >> np.uint64(63 - last) if first <= last else ~ones


@kernel
def _blend(
    records: Array,
    order: Array,
    left: int,
    top: int,
    groups: int,
    values: Array,
    open_: Array,
    face: Face | None,
) -> None:
    u, f = np.uint64, np.float32
    for index in range(len(order)):
        ahead = np.int64(order[u(min(index + _AHEAD, len(order) - 1))]) * WORDS
        prefetch(records, ahead)
        prefetch(records, ahead + WORDS - 1)
        if index & 255 == 255 and not open_.any():
            return
        at = np.int64(order[index]) * WORDS
        x, y, depth = _float(records[u(at)]), _float(records[u(at + 1)]), _float(records[u(at + 2)])
        wide, lean = _float(records[u(at + 3)]), _float(records[u(at + 4)])
        tall, slopes = _float(records[u(at + 5)]), np.int64(records[u(at + 6)])
        one, other = np.int64(records[u(at + 7)]), np.int64(records[u(at + 8)])
        red, green = f(one & 0xFFFF) * f(1 / COLOUR_UNIT), f(one >> 16) * f(1 / COLOUR_UNIT)
        blue, peak = f(other & 0xFFFF) * f(1 / COLOUR_UNIT), f(other >> 16) * f(_PEAK_SCALE)
        core = f(0)
        if other >> 16 < CORE_CODES:
            core = f(other >> 16) * f(WIDEST_CORE / (CORE_CODES - 1))
            peak = f(OPACITY_UNIT) * f(_PEAK_SCALE)
        slope_x, slope_y = _float(slopes << 16), _float(slopes & 0xFFFF0000)

        reach, narrowness, flatness = _REACHES[u(other >> 24)], f(1) / wide, f(1) / tall
        flare_x = flare_y = f(0)
        if face is not None:
            off_x, off_y = x - f(face[0]), y - f(face[0])
            squared = f(face[1] * face[1]) + off_x * off_x + off_y * off_y
            flare_x, flare_y = off_x / squared, off_y / squared
            flare = reach * np.hypot(flare_x * wide, (flare_x * lean + flare_y) * tall)
            reach /= f(1) - min(flare, f(MOST_FLARE))
        half_width = reach * np.sqrt(wide * wide + lean * tall * lean * tall)
        box = _groups(x - half_width, x + half_width, left, groups)
        first = max(int(y - reach * tall + f(0.49)) - top, 0)
        for row in range(first, min(int(y + reach * tall + f(0.51)) - top, len(open_))):
            todo = box & open_[u(row)]
            if not todo:
                continue
            down = f(top + row) + f(0.5) - y
            room, shift = f(1) - down * flatness * down * flatness, lean * down
            if half_width > _LANES:
                half = wide * np.sqrt(max(room - f(1) + reach * reach, f(0)))
                todo &= _groups(x + shift - half, x + shift + half, left, groups)
            own_depth, closed = depth + slope_y * down, u(0)
            while todo:
                group = np.int64(trailing_zeros(todo))
                todo &= todo - u(1)
                start = f(left + _LANES * group)
                own = start, x, shift, narrowness, room, peak, own_depth, slope_x, red, green, blue
                lanes = (row * groups + group) * _LAYERS * _LANES
                if face is None:
                    is_open = _blend_lanes(values, lanes, core, own)
                else:
                    flaring = f(1) + flare_y * down, flare_x
                    is_open = _blend_lanes(values, lanes, core, own + flaring)
                closed |= u(not is_open) << u(group)
            open_[u(row)] &= ~closed
