"""A recipe: everything that decides a generated world's heights, and their evaluation."""

import hashlib
import struct
from dataclasses import dataclass
from functools import lru_cache
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from splatflow.terrain.noise import octaves
from splatflow.terrain.noise.hypsometry import Curve, fitted_curve
from splatflow.terrain.noise.octaves import Doubles, Floats
from splatflow.terrain.quantize import Domain, levels_at

# How the two coarsest octaves join, and how the finer ones do.
KINDS = {
    "eroded": (octaves.PLAIN, octaves.GULLY),
    "fbm": (octaves.PLAIN, octaves.PLAIN),
    "ridged": (octaves.RIDGE, octaves.RIDGE),
    "billow": (octaves.BILLOW, octaves.BILLOW),
}
STEPS_PER_WAVELENGTH = 1.5  # measured: the noise's mean wavelength is this many lattice steps
ENDLESS = 2**30  # vertices before a field that is not tileable repeats
FINEST_WAVELENGTH = 0.5  # samples; any finer lattice is the same white noise
WARP_OCTAVES = 3
PATCH_ROWS, PATCH_COLUMNS = 128, 512  # all octaves of a patch are summed while it is in cache
CALIBRATION_SIDE = 160


class Octave(NamedTuple):
    lattice: Doubles
    how: int
    amplitude: float


@dataclass(frozen=True)
class Recipe:
    """Lengths are in samples. `period` is (x, y), or None for a world that never repeats."""

    seed: int
    domain: Domain
    kind: str
    octaves: int
    wavelength: float
    lacunarity: float
    gain: float
    warp: float
    land_fraction: float | None
    period: tuple[int, int] | None

    def heights(self, top: int, left: int, rows: int, columns: int) -> NDArray[Any]:
        """Return the heights of a window."""
        if self.period is None:
            return self._heights(top, left, rows, columns)
        # Evaluating inside the first period makes every repeat exact to the bit.
        width, height = self.period
        out = np.empty((min(rows, height), min(columns, width)), self.domain.dtype)
        for (y, at_y, tall), (x, at_x, wide) in product(
            _runs(top, out.shape[0], height), _runs(left, out.shape[1], width)
        ):
            out[at_y : at_y + tall, at_x : at_x + wide] = self._heights(y, x, tall, wide)
        return np.pad(out, ((0, rows - out.shape[0]), (0, columns - out.shape[1])), mode="wrap")

    def _heights(self, top: int, left: int, rows: int, columns: int) -> NDArray[Any]:
        curve = _calibrated(self)
        out = np.empty((rows, columns), self.domain.dtype)
        for y, x in product(range(0, rows, PATCH_ROWS), range(0, columns, PATCH_COLUMNS)):
            patch = out[y : y + PATCH_ROWS, x : x + PATCH_COLUMNS]
            raw = self._raw(top + y, left + x, patch.shape).reshape(-1)
            index = np.empty(raw.size)
            octaves.level_numbers(index, raw, *curve, self.domain.count - 1.0)
            patch[...] = levels_at(index, self.domain).reshape(patch.shape)
        return out

    def _raw(self, top: int, left: int, shape: tuple[int, ...]) -> Floats:
        if not self.warp:
            return _on_grid(_stack(self, "height"), top, left, shape)
        y, x = np.mgrid[top : top + shape[0], left : left + shape[1]].astype(np.float64)
        x += self.warp * _on_grid(_stack(self, "warp x"), top, left, shape)
        y += self.warp * _on_grid(_stack(self, "warp y"), top, left, shape)
        return _at_points(_stack(self, "height"), x, y)


def _runs(start: int, length: int, period: int) -> list[tuple[int, int, int]]:
    """Cut up to a period of samples where it wraps: (start in period, start in output, length)."""
    first = min(length, period - start % period)
    return [(start % period, 0, first)] + ([(0, first, length - first)] if first < length else [])


def _on_grid(stack: list[Octave], top: int, left: int, shape: tuple[int, ...]) -> Floats:
    state = np.zeros((3, *shape), np.float32)
    for octave in stack:
        octaves.add_on_grid(state, top, left, *octave)
    return np.asarray(state[0])


def _at_points(stack: list[Octave], x: Doubles, y: Doubles) -> Floats:
    state = np.zeros((3, *x.shape), np.float32)
    for octave in stack:
        octaves.add_at_points(state, x, y, *octave)
    return np.asarray(state[0])


@lru_cache(maxsize=64)
def _stack(recipe: Recipe, purpose: str) -> list[Octave]:
    is_height = purpose == "height"
    coarse, fine = KINDS[recipe.kind if is_height else "fbm"]
    wavelength, amplitude, stack = recipe.wavelength, 1.0, []
    if recipe.period:
        wavelength = min(wavelength, max(recipe.period))
    for number in range(recipe.octaves if is_height else WARP_OCTAVES):
        lattice = _lattice(f"{recipe.seed % 2**64} {purpose} {number}", wavelength, recipe.period)
        stack.append(Octave(lattice, coarse if number < 2 else fine, amplitude))
        wavelength = max(wavelength / (recipe.lacunarity if is_height else 2), FINEST_WAVELENGTH)
        amplitude *= recipe.gain if is_height else 0.4
    return stack


def _lattice(name: str, wavelength: float, period: tuple[int, int] | None) -> Doubles:
    key_x, key_y, shift_x, shift_y = struct.unpack_from(
        "<4I", hashlib.sha256(name.encode()).digest()
    )
    per_x = STEPS_PER_WAVELENGTH / wavelength
    per_y = per_x / octaves.ROW_SPACING
    columns = rows = ENDLESS
    if period:
        # Rows come in pairs, since odd ones are shifted.
        columns, rows = max(round(period[0] * per_x), 2), 2 * max(round(period[1] * per_y / 2), 1)
        per_x, per_y = columns / period[0], rows / period[1]
    return np.array([per_x, shift_x / 2**32, columns, key_x, per_y, shift_y / 2**31, rows, key_y])


@lru_cache(maxsize=64)
def _calibrated(recipe: Recipe) -> Curve:
    """Fit the curve to samples from all over the world: a fit to a window would make seams."""
    width, height = recipe.period or (1000 * recipe.wavelength,) * 2
    # Steps of the plastic number spread points evenly and fall in with no lattice.
    count = np.arange(CALIBRATION_SIDE**2).reshape(CALIBRATION_SIDE, -1)
    x, y = count * 0.7548776662466927, count * 0.5698402909980532
    raw = _at_points(
        _stack(recipe, "height"), (x - np.floor(x)) * width, (y - np.floor(y)) * height
    )
    return fitted_curve(np.sort(raw, axis=None), recipe.domain, recipe.land_fraction)
