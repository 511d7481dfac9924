"""A recipe: everything that decides a generated world's heights, and their evaluation."""

import hashlib
import math
import struct
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from splatflow.core.arrays import Array, Doubles, Floats
from splatflow.core.sizes import MB, ceil_div, slices
from splatflow.terrain.noise import octaves
from splatflow.terrain.noise.hypsometry import Curve, fitted_curve, sink_edges
from splatflow.terrain.quantize import Domain, levels_at, levels_up_to_zero
from splatflow.terrain.water.landscape import Landscape, mean_heights
from splatflow.terrain.water.plains import Plains, lowered, pressed

# How the two coarsest octaves join, and how the finer ones do.
KINDS = {
    "eroded": (octaves.SLOPED, octaves.GULLY),
    "fbm": (octaves.PLAIN, octaves.PLAIN),
    "ridged": (octaves.RIDGE, octaves.RIDGE),
    "billow": (octaves.BILLOW, octaves.BILLOW),
    "fluvial": (octaves.PLAIN, octaves.PLAIN),
}
STEPS_PER_WAVELENGTH = 1.5  # measured: the noise's mean wavelength is this many lattice steps
ENDLESS = 2**30  # vertices before a field that is not tileable repeats
FINEST_WAVELENGTH = 0.5  # samples; any finer lattice is the same white noise
WARP_OCTAVES = 3
PATCH_ROWS, PATCH_COLUMNS = 128, 512  # all octaves of a patch are summed while it is in cache
# An overview keeps this many octaves however fine, or it would lose its peaks and its coast.
LEAST_SHOWN_OCTAVES = 2
MOST_VERTICES_ON_GRID = 7  # for each sample. With more, it is faster to hash only those in use.
CALIBRATION_SIDE = 160
FLUVIAL_PATCH_SIDE = 512
FLUVIAL_PATCH_BYTES = 24 * MB
LAND_PARTS = 2.0**24  # The noise that a fluvial world rises by has this many steps.


Patch = Callable[[range, range], Array]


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
    island: bool = False
    size: tuple[int, int] | None = None
    """The world's width and height, where the heights depend on them."""
    plains: float = 0

    @property
    def landscape(self) -> Landscape | None:
        return _landscape(self) if self.kind == "fluvial" else None

    def heights(self, top: int, left: int, rows: int, columns: int) -> Array:
        """Return the heights of a window."""
        patch = self._fluvial_heights if self.landscape else self._noise_heights
        return self._window(patch, self.domain.dtype, top, left, rows, columns)

    def flow(self, top: int, left: int, rows: int, columns: int) -> Floats:
        """Return how many samples drain through each one in a window of a fluvial world."""
        return self._window(self._flow, np.dtype(np.float32), top, left, rows, columns)

    def river_widths(self, top: int, left: int, rows: int, columns: int) -> Floats:
        """Return the width in samples of the river at each one in a window of a fluvial world."""
        patch = _landscape(self).river_widths
        return self._window(patch, np.dtype(np.float32), top, left, rows, columns)

    def overview(self, rows: range, columns: range) -> Array:
        """Return about the heights of samples a power of two apart, at about their own cost."""
        out, landscape = np.empty((len(rows), len(columns)), self.domain.dtype), self.landscape
        has_valleys = landscape and landscape.shows_valleys(rows.step)
        tall = FLUVIAL_PATCH_SIDE if has_valleys else PATCH_ROWS
        for i, j in product(range(0, len(rows), tall), range(0, len(columns), PATCH_COLUMNS)):
            patch = rows[i : i + tall], columns[j : j + PATCH_COLUMNS]
            if not landscape:
                heights = self._levelled(self._rough(*patch))
            elif has_valleys:
                heights = self._levelled_land(landscape.overview(*patch))
            else:
                heights = self._levelled_land(mean_heights(self._as_land(self._rough(*patch))))
            out[i : i + tall, j : j + PATCH_COLUMNS] = heights
        return out

    def land_at(self, x: Doubles, y: Doubles) -> Floats:
        stack = _stack(self, "height")
        if not self.warp:
            return self._as_land(self._sunk(_at_points(stack, x, y), x, y))
        dx, dy = (_at_points(_stack(self, f"warp {axis}"), x, y) for axis in "xy")
        raw = _at_points(stack, x + self.warp * dx, y + self.warp * dy)
        return self._as_land(self._sunk(raw, x, y))

    def land_in(self, rows: range, columns: range) -> Floats:
        strips = slices(rows, PATCH_ROWS // 2)
        return np.concatenate([self._as_land(self._raw(strip, columns)) for strip in strips])

    def _window(
        self, patch: Patch, dtype: np.dtype[Any], top: int, left: int, rows: int, columns: int
    ) -> Array:
        # Evaluating inside the first period makes every repeat exact to the bit.
        width, height = self.period or (left + columns + 1, top + rows + 1)
        out = np.empty((min(rows, height), min(columns, width)), dtype)
        tall, wide = PATCH_ROWS, PATCH_COLUMNS
        if self.landscape:
            # Equal patches, since each pays for a halo: 513 is one, and not 512 and 1.
            most = FLUVIAL_PATCH_SIDE + FLUVIAL_PATCH_SIDE // 16
            tall, wide = (ceil_div(side, ceil_div(side, most) or 1) or 1 for side in out.shape)
        for (down, y), (across, x) in product(
            _runs(top, out.shape[0], height, tall), _runs(left, out.shape[1], width, wide)
        ):
            out[y : y + len(down), x : x + len(across)] = patch(down, across)
        if out.shape == (rows, columns):
            return out
        return np.pad(out, ((0, rows - out.shape[0]), (0, columns - out.shape[1])), mode="wrap")

    def _noise_heights(self, rows: range, columns: range) -> Doubles:
        return self._levelled(self._raw(rows, columns))

    def _levelled(self, raw: Floats) -> Doubles:
        index = np.empty(raw.size)
        octaves.level_numbers(index, raw.reshape(-1), *_calibrated(self), self.domain.count - 1.0)
        return levels_at(index, self.domain).reshape(raw.shape)

    def _fluvial_heights(self, rows: range, columns: range) -> Doubles:
        return self._levelled_land(_landscape(self).window(rows, columns)[0])

    def _levelled_land(self, shares: Floats) -> Doubles:
        index = (pressed(shares, self.plains) if self.plains else shares).astype(np.float64)
        sea_levels, land_levels = self._levels
        index = np.floor(index * land_levels) + sea_levels
        return levels_at(np.clip(index, 0, self.domain.count - 1, out=index), self.domain)

    def _flow(self, rows: range, columns: range) -> Floats:
        return _landscape(self).window(rows, columns)[1]

    @cached_property
    def _levels(self) -> tuple[int, int]:
        sea_levels = levels_up_to_zero(self.domain)
        return sea_levels, max(self.domain.count - sea_levels, 1)

    def _as_land(self, raw: Floats) -> Floats:
        parts = np.empty(raw.size)
        octaves.level_numbers(parts, raw.reshape(-1), *_land_curve(self), LAND_PARTS)
        return (parts.astype(np.float32) / np.float32(LAND_PARTS)).reshape(raw.shape)

    def _raw(self, rows: range, columns: range) -> Floats:
        window = rows.start, columns.start, (len(rows), len(columns))
        x, y = np.arange(columns.start, columns.stop), np.arange(rows.start, rows.stop)[:, None]
        if not self.warp:
            return self._sunk(_on_grid(_stack(self, "height"), *window), x, y)
        dx, dy = (_on_grid(_stack(self, f"warp {axis}"), *window) for axis in "xy")
        moved = np.empty((2, *dx.shape))
        octaves.displace(moved, dx, dy, rows.start, columns.start, self.warp)
        return self._sunk(_at_points(_stack(self, "height"), *moved), x, y)

    def _rough(self, rows: range, columns: range) -> Floats:
        """As `_raw` for samples that are a step apart, less the octaves that would not show."""
        stack, rest = _shown(self, rows.step)
        x, y = np.array(columns, np.float64), np.array(rows, np.float64)[:, None]
        if not self.warp:
            return self._sunk(_strided(stack, rows, columns) + rest, x, y)
        warps = (_showing(_stack(self, f"warp {axis}"), rows.step, 1) for axis in "xy")
        dx, dy = (_strided(warp, rows, columns) for warp in warps)
        return self._sunk(_at_points(stack, x + self.warp * dx, y + self.warp * dy) + rest, x, y)

    def _sunk(self, raw: Floats, x: Array, y: Array) -> Floats:
        if not (self.island and self.size):
            return raw
        return sink_edges(raw, x, y, self.size, _span(self))


@dataclass(frozen=True)
class Generated:
    """The heights of a recipe, from this row and column on."""

    recipe: Recipe
    top: int
    left: int

    def read(self, rows: range, columns: range) -> Array:
        top, left = self.top + rows.start, self.left + columns.start
        return self.recipe.heights(top, left, len(rows), len(columns))


def _runs(start: int, length: int, period: int, most: int) -> list[tuple[range, int]]:
    """Cut up to a period of samples where it wraps, and into runs of at most `most`.

    Return each run's samples in the period, and where it starts in the output.
    """
    first = min(length, period - start % period)
    parts = (range(start % period, start % period + first), 0), (range(length - first), first)
    return [
        (part[at : at + most], to + at) for part, to in parts for at in range(0, len(part), most)
    ]


def _blank_state(stack: list[Octave], shape: tuple[int, ...]) -> Floats:
    is_plain = all(octave.how == octaves.PLAIN for octave in stack)
    return np.zeros((1 if is_plain else 3, *shape), np.float32)


def _on_grid(stack: list[Octave], top: int, left: int, shape: tuple[int, ...]) -> Floats:
    state = _blank_state(stack, shape)
    for octave in stack:
        octaves.add_on_grid(state, top, left, *octave)
    return np.asarray(state[0])


def _strided(stack: list[Octave], rows: range, columns: range) -> Floats:
    state, step = _blank_state(stack, (len(rows), len(columns))), rows.step
    (top, down), (left, across) = divmod(rows.start, step), divmod(columns.start, step)
    for number, (lattice, how, amplitude) in enumerate(stack):
        if lattice[0] * step > MOST_VERTICES_ON_GRID:
            x, y = np.meshgrid(np.array(columns, np.float64), np.array(rows, np.float64))
            box = np.array([columns[0], columns[-1], rows[0], rows[-1]], np.float64)
            for octave in stack[number:]:
                octaves.add_at_points(state, x, y, box, *octave)
            break
        wider = lattice.copy()
        wider[[1, 5]] += lattice[[0, 4]] * (across, down)
        wider[[0, 4]] *= step
        octaves.add_on_grid(state, top, left, wider, how, amplitude)
    return np.asarray(state[0])


@lru_cache(maxsize=64)
def _shown(recipe: Recipe, step: int) -> tuple[list[Octave], np.float32]:
    """Return the octaves that show, and the mean of the others."""
    shown = _showing(_stack(recipe, "height"), step, LEAST_SHOWN_OCTAVES)
    if shown[-1].how == octaves.SLOPED:  # No gully is left to need the slopes.
        shown = [octave._replace(how=octaves.PLAIN) for octave in shown]
    raw, x, y = _surveyed(recipe)
    return shown, np.float32(math.fsum((raw - _at_points(shown, x, y)).flat) / raw.size)


def _showing(stack: list[Octave], step: int, least: int) -> list[Octave]:
    count = sum(2 * step * octave.lattice[0] <= STEPS_PER_WAVELENGTH for octave in stack)
    return stack[: max(count, least)]


def _at_points(stack: list[Octave], x: Doubles, y: Doubles) -> Floats:
    state = _blank_state(stack, x.shape)
    box = np.array([x.min(), x.max(), y.min(), y.max()])
    for octave in stack:
        octaves.add_at_points(state, x, y, box, *octave)
    return np.asarray(state[0])


@lru_cache(maxsize=64)
def _stack(recipe: Recipe, purpose: str) -> list[Octave]:
    is_height = purpose == "height"
    coarse, fine = KINDS[recipe.kind if is_height else "fbm"]
    wavelength, amplitude, stack = _longest_wavelength(recipe), 1.0, []
    for number in range(recipe.octaves if is_height else WARP_OCTAVES):
        lattice = _lattice(f"{recipe.seed % 2**64} {purpose} {number}", wavelength, recipe.period)
        stack.append(Octave(lattice, coarse if number < 2 else fine, amplitude))
        wavelength = max(wavelength / (recipe.lacunarity if is_height else 2), FINEST_WAVELENGTH)
        amplitude *= recipe.gain if is_height else 0.4
    return stack


def _longest_wavelength(recipe: Recipe) -> float:
    limit = recipe.size if recipe.island else recipe.period
    return min(recipe.wavelength, max(limit)) if limit else recipe.wavelength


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
    raw = recipe._sunk(*_surveyed(recipe))
    return fitted_curve(np.sort(raw, axis=None), recipe.domain, recipe.land_fraction, recipe.island)


@lru_cache(maxsize=64)
def _land_curve(recipe: Recipe) -> Curve:
    """Return the curve from noise to a fluvial world's rise, in `LAND_PARTS`."""
    (low, high, table), (sea_levels, land_levels) = _calibrated(recipe), recipe._levels
    table = (table - sea_levels) * (LAND_PARTS / land_levels)
    if recipe.plains:
        raw = np.sort(recipe._sunk(*_surveyed(recipe)), axis=None)
        ranked = np.empty(raw.size)
        octaves.level_numbers(ranked, raw, low, high, table, LAND_PARTS)
        table = LAND_PARTS * lowered(table / LAND_PARTS, ranked / LAND_PARTS, recipe.plains)
    return Curve(low, high, table)


@lru_cache(maxsize=64)
def _span(recipe: Recipe) -> tuple[float, float]:
    raw = _surveyed(recipe)[0]
    return float(raw.min()), float(raw.max())


def _surveyed(recipe: Recipe) -> tuple[Floats, Doubles, Doubles]:
    limit = recipe.size if recipe.island else recipe.period
    width, height = limit or (1000 * recipe.wavelength,) * 2
    # Steps of the plastic number spread points evenly and fall in with no lattice.
    count = np.arange(CALIBRATION_SIDE**2).reshape(CALIBRATION_SIDE, -1)
    x, y = count * 0.7548776662466927, count * 0.5698402909980532
    x, y = (x - np.floor(x)) * width, (y - np.floor(y)) * height
    return _at_points(_stack(recipe, "height"), x, y), x, y


@lru_cache(maxsize=64)
def _landscape(recipe: Recipe) -> Landscape:
    size, finest = recipe.period or recipe.size, recipe.wavelength
    assert size
    for _ in range(recipe.octaves - 1):
        finest /= recipe.lacunarity
    fields = recipe, recipe.seed, _longest_wavelength(recipe), finest, size, bool(recipe.period)
    return Plains(*fields, recipe.plains) if recipe.plains else Landscape(*fields)
