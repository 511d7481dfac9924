"""What a SOG file must know of all its splats before it rounds one, and that rounding.

A tally holds only whole numbers and extremes, so no order or grouping of the splats changes it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

import numpy as np
from numpy import float32 as f32

from splatflow.core.intrinsics import copy_items, prefetch
from splatflow.core.jit import inline, kernel
from splatflow.formats import splat_values
from splatflow.formats.rounding import ellipsoids
from splatflow.formats.rounding.ellipsoids import FLAT_LOG_SCALE
from splatflow.formats.sog.codebook import BINS, KNEE, fit_bins
from splatflow.formats.sog.decode import V3_FULL_OPACITY
from splatflow.formats.sog.positions import log_bounds
from splatflow.formats.sog.rotation import V2_STEPS, encode_rotations
from splatflow.formats.splat_values import EXCESS, MOST_EXCESS, Array, Block
from splatflow.formats.strided import counting, flat_rows

_BAND_BITS = 3
"""Weights are summed over bands of bins, whose table stays in cache."""
RECORD_WORDS = 6
"""A float32 position, and the pixels of rotation, scale and colour."""
TALLY_BYTES = 2 * BINS * 4 + (2 * BINS >> _BAND_BITS) * 16
AREA_POWER = 0.25
"""Large splats cover more pixels, but far less than their area says: most are far away."""

_SCALE_THRIFT, _COLOUR_THRIFT = 4, 3
"""With these, their errors stay well below those of positions or rotations in real captures."""
# A pixel's blur hides an axis as it gets shorter than the longest.
_FADING, _THINNEST = 0.3, 0.15
_FAINTEST = 0.03
"""Added to every opacity, so that no splat is ignored."""
# So the weights of a full file add up within 64 bits.
_HEAVIEST, _LARGEST_LOG_AREA = 2.0**34, 14
_LATTICE_SLACK = 0.08
"""In steps of rotation. Wide enough for values that have been through float16."""
_SLICE_ROWS = 1 << 15

# The columns of a tile, which a loop can vectorize over.
_TILE = 128
_PLACE, _SCALE, _COLOUR, _TURN, _LOGIT, _LOW, _HIGH, _END = (
    _TILE * column for column in (0, 3, 6, 9, 13, 14, 17, 20)
)


@dataclass
class Tally:
    """Of the valid splats. The bins of colours follow those of log scales."""

    splats: int = 0
    on_lattice: int = 0
    """Those with a rotation that version 2 holds exactly, as if read from it."""
    box: Array = field(default_factory=lambda: np.array([[np.inf] * 3, [-np.inf] * 3], f32))
    most_excess: float = 0.0
    farthest: Array = field(default_factory=lambda: np.zeros(2 * BINS, np.uint32))
    """For each bin, 1 more than the bits of its value that is farthest from zero, or else 0."""
    sums: Array = field(default_factory=lambda: np.zeros((2 * BINS >> _BAND_BITS, 2), np.int64))
    """The weight and the count of each band of bins."""

    def add(self, block: Block, rows: Array) -> None:
        tile, totals = np.zeros(_END, f32), np.zeros(2, np.int64)
        ends = tile[_LOW:].reshape(2, 3, _TILE)
        ends[:] = self.box[..., None]
        names = "position", "log_scale", "sh_dc", "rotation", "opacity_logit"
        tables: Any = [part for name in names for part in _flat(block[name])]
        _tally(rows, tile, self.farthest, self.sums.reshape(-1), totals, *tables)
        self.box = np.array([ends[0].min(axis=1), ends[1].max(axis=1)])
        self.splats += int(totals[0])
        self.on_lattice += int(totals[1])
        if EXCESS in block:
            excess = splat_values.excess_in(block)[rows]
            self.most_excess = float(excess.max(initial=self.most_excess))

    @classmethod
    def joined(cls, parts: Sequence["Tally"]) -> "Tally":
        fields = zip(*(vars(part).values() for part in parts), strict=True)
        splats, on_lattice, boxes, excesses, farthest, sums = fields
        box = np.array([np.min(boxes, axis=0)[0], np.max(boxes, axis=0)[1]])
        tables = reduce(np.maximum, farthest), reduce(np.add, sums)
        return cls(sum(splats), sum(on_lattice), box, max(excesses), *tables)

    def most_opacity(self, version: int) -> float:
        return 1 + min(self.most_excess, MOST_EXCESS * (version == 3))

    def fitted(self, of_colours: bool) -> tuple[Array, Array]:
        """Return a codebook, and the byte of each bin."""
        farthest, sums = (np.split(at, 2)[of_colours] for at in (self.farthest, self.sums))
        bands = (used := np.flatnonzero(farthest != 0)) >> _BAND_BITS
        sharers = np.bincount(bands)[bands]
        mass, counts = (column[bands] / sharers for column in sums.T)
        values = (farthest[used] - 1).view(f32).astype(np.float64)
        thrift = _COLOUR_THRIFT if of_colours else _SCALE_THRIFT
        return fit_bins(used, values, mass, counts * (thrift / 3 / self.splats))


@dataclass(frozen=True)
class Rounding:
    """Turns the valid splats of a tally into records."""

    version: int
    ways: int
    bounds: Array
    scales: Array
    colours: Array
    code_of_bin: Array

    @classmethod
    def of(cls, tally: Tally, version: int, is_2dgs: bool) -> "Rounding":
        ways = ellipsoids.SAME_THIRD if is_2dgs else ellipsoids.ANY_WAY
        if version == 3:  # Its steps are widest near the identity.
            ways = ellipsoids.AS_GIVEN
        elif 2 * tally.on_lattice > tally.splats:
            ways = ellipsoids.SAME_SCALES  # Any other would round them a second time.
        (scales, colours), codes = zip(*map(tally.fitted, (False, True)), strict=True)
        return cls(version, ways, log_bounds(tally.box), scales, colours, np.concatenate(codes))

    def pack(self, block: Block, records: Array, slots: Array) -> None:
        """Make `records[slots]` from all the splats of a block."""
        for start in range(0, len(slots), _SLICE_ROWS):
            part = slice(start, start + _SLICE_ROWS)
            some = {name: values[part] for name, values in block.items()}
            turned, scales = ellipsoids.least_turned(some["rotation"], some["log_scale"], self.ways)
            quats = encode_rotations(turned, scales, self.version, np.ones(len(scales), f32))
            excess = splat_values.excess_in(some).astype(f32, copy=False)
            given: list[Any] = [*_flat(some["position"]), scales.reshape(-1), quats]
            given += [*_flat(some["sh_dc"]), *_flat(some["opacity_logit"]), excess]
            given += [self.code_of_bin, self.version == 3, records.reshape(-1), slots[part]]
            _pack(*given)

    def records(self, block: Block) -> Array:
        records = np.empty((count := len(block["position"]), RECORD_WORDS), np.uint32)
        self.pack(block, records, counting(count))
        return records

    def log_scales_in(self, records: Array) -> Array:
        return np.asarray(self.scales[records.view(np.uint8)[:, 16:19]])


def _flat(values: Array) -> tuple[Array, int]:
    return flat_rows(np.asarray(values, f32))


@inline
def _bin(value: Any) -> Any:
    """It is in range for any value, though the source may have changed since it was tallied."""
    place = (value / (abs(value) + f32(KNEE)) + f32(1)) * f32(BINS // 2)
    return np.uint32(np.int32(min(place, f32(BINS - 1)) if place > 0 else f32(0)))


@inline
def _rough_exp(power: Any) -> Any:
    """Within 4%, for a power within ±80. A float's bits are about its logarithm."""
    return np.int32(power * f32(2**23 / 0.693147) + f32(126.95 * 2**23)).view(f32)


@inline
def _opacity(logit: Any) -> Any:
    """Within 1e-9, for a logit that a byte can tell from its neighbours."""
    power, odds = (min(logit, 16.0) if logit > -16 else -16.0) * (-1 / 64), 1.0
    for term in range(7, 0, -1):
        odds = 1 + odds * (power * (1 / term))
    for _ in range(6):
        odds *= odds
    return 1 / (1 + odds)


@inline
def _is_on_lattice(part: Any, largest: Any, scale: Any) -> Any:
    code = abs(part) * scale
    return (abs(code - np.floor(code) - f32(0.5)) < f32(_LATTICE_SLACK)) | (abs(part) == largest)


@kernel
def _tally(
    rows: Array,
    tile: Array,
    farthest: Array,
    sums: Array,
    totals: Array,
    position: Array,
    position_stride: int,
    log_scale: Array,
    scale_stride: int,
    sh_dc: Array,
    colour_stride: int,
    rotation: Array,
    rotation_stride: int,
    logit: Array,
    logit_stride: int,
) -> None:
    u, zero, one = np.uint64, f32(0), f32(1)
    bins, weights = np.empty(6 * _TILE, np.uint32), np.empty(4 * _TILE, np.int64)
    validity = np.empty(_TILE, np.uint32)
    for start in range(0, len(rows), _TILE):
        held, on_lattice, valid = min(_TILE, len(rows) - start), np.int32(0), np.int32(0)
        for at in range(held):
            row = np.int64(rows[u(start + at)])
            for axis in range(3):
                cell = axis * _TILE + at
                tile[u(_PLACE + cell)] = position[u(row * position_stride + axis)]
                tile[u(_SCALE + cell)] = log_scale[u(row * scale_stride + axis)]
                tile[u(_COLOUR + cell)] = sh_dc[u(row * colour_stride + axis)]
            for part in range(4):
                tile[u(_TURN + part * _TILE + at)] = rotation[u(row * rotation_stride + part)]
            tile[u(_LOGIT + at)] = logit[u(row * logit_stride)]
        for at in range(_TILE):
            flaw = zero  # It becomes NaN, as zero times any value that is not finite is.
            for axis in range(3):
                size = tile[_SCALE + axis * _TILE + at]
                size = f32(FLAT_LOG_SCALE) if size < f32(FLAT_LOG_SCALE) else size
                flaw += zero * size + zero * tile[_PLACE + axis * _TILE + at]
                flaw += zero * tile[_COLOUR + axis * _TILE + at]
                tile[_SCALE + axis * _TILE + at] = size
            w, x = tile[_TURN + at], tile[_TURN + _TILE + at]
            y, z = tile[_TURN + 2 * _TILE + at], tile[_TURN + 3 * _TILE + at]
            largest, own = max(max(abs(w), abs(x)), max(abs(y), abs(z))), tile[_LOGIT + at]
            flaw += zero * w + zero * x + zero * y + zero * z
            is_valid = (flaw == 0) & (largest > 0) & (own == own) & (at < held)
            scale = f32(V2_STEPS) / np.sqrt(w * w + x * x + y * y + z * z)
            fits = _is_on_lattice(w, largest, scale) & _is_on_lattice(x, largest, scale)
            fits &= _is_on_lattice(y, largest, scale) & _is_on_lattice(z, largest, scale)
            valid, on_lattice = np.int32(valid + is_valid), np.int32(on_lattice + (fits & is_valid))
            validity[at] = is_valid
            for axis in range(3):
                cell = axis * _TILE + at
                own = tile[_PLACE + cell]
                tile[_LOW + cell] = min(tile[_LOW + cell], own if is_valid else f32(np.inf))
                tile[_HIGH + cell] = max(tile[_HIGH + cell], own if is_valid else f32(-np.inf))
        for at in range(_TILE):
            x, y, z = tile[_SCALE + at], tile[_SCALE + _TILE + at], tile[_SCALE + 2 * _TILE + at]
            top, log_area = max(max(x, y), z), max(x, y) + max(min(x, y), z)
            odds = _rough_exp(min(max(-tile[_LOGIT + at], f32(-20)), f32(20)))
            size = _rough_exp(f32(AREA_POWER) * min(log_area - f32(_LARGEST_LOG_AREA), zero))
            shows = (one / (one + odds) + f32(_FAINTEST)) * size
            for axis in range(3):
                shorter = top - tile[_SCALE + axis * _TILE + at]
                sharp = max(one - f32(_FADING) * shorter, f32(_THINNEST))
                weight = shows * shows * sharp * sharp * sharp
                weights[axis * _TILE + at] = weight * f32(_HEAVIEST) + one
            weights[3 * _TILE + at] = shows * f32(_HEAVIEST) + one
        for at in range(3 * _TILE):
            bins[at] = _bin(tile[_SCALE + at])
            bins[3 * _TILE + at] = _bin(tile[_COLOUR + at]) + BINS
        for at in range(_TILE):
            if not validity[at]:
                continue
            for column in range(6):
                cell = column * _TILE + at
                found, bits = u(bins[cell]), f32(tile[_SCALE + cell]).view(np.uint32)
                band = found >> u(_BAND_BITS) << u(1)
                sums[band] += weights[min(column, 3) * _TILE + at]
                sums[band + u(1)] += 1
                farthest[found] = max(farthest[found], np.uint32(bits + 1))
        totals[0] += valid
        totals[1] += on_lattice


@kernel
def _pack(
    position: Array,
    position_stride: int,
    log_scale: Array,
    quats: Array,
    sh_dc: Array,
    colour_stride: int,
    logit: Array,
    logit_stride: int,
    excess: Array,
    code_of_bin: Array,
    v3: bool,
    records: Array,
    slots: Array,
) -> None:
    u, values, bins = np.uint64, np.zeros(8 * _TILE, f32), np.empty(7 * _TILE, np.uint32)
    colours, logits, excesses, out = 3 * _TILE, 6 * _TILE, 7 * _TILE, records.view(np.uint8)
    for start in range(0, len(slots), _TILE):
        held = min(_TILE, len(slots) - start)
        copy_items(values, 0, log_scale, 3 * start, 3 * held)
        copy_items(values, excesses, excess, start, held)
        for at in range(held):
            prefetch(records, RECORD_WORDS * np.int64(slots[u(start + at)]) + 3)
            copy_items(values, colours + 3 * at, sh_dc, (start + at) * colour_stride, 3)
            copy_items(values, logits + at, logit, (start + at) * logit_stride, 1)
        for at in range(3 * _TILE):
            bins[at] = _bin(max(values[at], f32(FLAT_LOG_SCALE)))
            bins[colours + at] = _bin(values[colours + at]) + BINS
        for at in range(_TILE):
            opacity = _opacity(np.float64(values[logits + at]))
            whole = opacity + min(values[excesses + at], MOST_EXCESS)
            code = np.sqrt(f32(whole)) * V3_FULL_OPACITY if v3 else opacity * 255
            bins[logits + at] = np.int32(code + 0.5)
        for at in range(held):
            first = RECORD_WORDS * np.int64(slots[u(start + at)])
            copy_items(records, first, position, (start + at) * position_stride, 3)
            records[u(first + 3)] = quats[u(start + at)]
            for axis in range(3):
                out[u(4 * first + 16 + axis)] = code_of_bin[bins[u(3 * at + axis)]]
                out[u(4 * first + 20 + axis)] = code_of_bin[bins[u(colours + 3 * at + axis)]]
            out[u(4 * first + 19)], out[u(4 * first + 23)] = 255, bins[u(logits + at)]
