"""Limit the quantization error of the chunks that hold both scene splats and far outliers.

Only a file's last chunk may be short, so up to 255 splats of the bulk must share with outliers. The
steps there are as coarse as those are far, which may be thousands of times the size of the bulk. So
each such chunk gets a dense clump of the bulk, and a point of its grid is put amid that clump.
"""

import numpy as np

from splatflow.formats.ply.compressed import CHUNK_ROWS
from splatflow.formats.splat_values import Array

_TOPS, _SHIFTS = (2047, 1023, 2047), np.array([21, 11, 0], np.uint32)
# More seams make for smaller clumps, but each one coarsens the outliers that it holds. A window
# with under so much of the bulk may have no dense part, and gets more in proportion.
_USUAL_SEAMS, _AMPLE_BULK = 8, 8192
# Clumps are sought among so many of the tightest runs of the Morton order, around so many splats.
_RUNS, _CENTRES = 8, 32
# A run is measured by one splat in so many.
_STRIDE = 16
_OCTANTS = 8


def fill_seams(position: Array, window: Array, bulk: int) -> range:
    """Reorder a window of finite rows in Morton order, and return the places of its seams."""
    if not (shares := _shares(bulk, len(window))):
        return range(bulk, bulk)
    near, far = window[:bulk], window[bulk:]
    clumps = _clumps(position, near, shares)
    offsets = position[far].astype(np.float64) - _middle(position[near[clumps[0]]])
    fills = _fills(offsets, [CHUNK_ROWS - share for share in shares])
    seams = [
        rows for own in zip(clumps, fills, strict=True) for rows in (near[own[0]], far[own[1]])
    ]
    before, after = np.delete(near, np.hstack(clumps)), np.delete(far, np.hstack(fills))
    window[:] = np.concatenate([before, *seams, after])
    return range(len(before), len(window) - len(after))


def anchor_seams(position: Array, window: Array, bulk: int, bounds: Array, words: Array) -> None:
    """Encode again the positions of a window's seams. Its tables begin `bounds` and `words`."""
    finite = bulk + int(np.count_nonzero(np.isfinite(position[window[bulk:]]).all(axis=1)))
    for chunk, share in enumerate(_shares(bulk, finite), bulk // CHUNK_ROWS):
        rows = slice(chunk * CHUNK_ROWS, min((chunk + 1) * CHUNK_ROWS, finite))
        _anchor(position[window[rows]].astype(np.float64), share, bounds[chunk], words[rows])


def _shares(bulk: int, finite: int) -> list[int]:
    """Return how many of the bulk each seam holds. Several can each be filled from an octant."""
    if not (left := bulk % CHUNK_ROWS) or finite == bulk:
        return []
    wanted = max(_USUAL_SEAMS, _USUAL_SEAMS * _AMPLE_BULK // bulk)
    seams = min(wanted, left, max((finite - bulk) // CHUNK_ROWS - _OCTANTS + 1, 1))
    return [(left + seam) // seams for seam in range(seams)]


def _clumps(position: Array, rows: Array, sizes: list[int]) -> list[Array]:
    """Return which of some rows lie close together: so many, for each of the sizes."""
    glimpse = np.array(position[rows[::_STRIDE]].T, np.float64, order="C")
    starts = np.arange(0, len(rows), CHUNK_ROWS)
    low, high = (at.reduceat(glimpse, starts // _STRIDE, axis=1) for at in (np.minimum, np.maximum))
    runs = starts[np.argsort((high - low).max(axis=0), kind="stable")[:_RUNS]]
    pool = (runs[:, None] + np.arange(CHUNK_ROWS)).reshape(-1)
    pool = pool[pool < len(rows)]
    step, points = max(1, len(pool) // _CENTRES), position[rows[pool]].astype(np.float64)
    x, y, z = (along[::step, None] - along for along in np.ascontiguousarray(points.T))
    squares = x * x + y * y + z * z
    clumps = []
    for size in sizes:
        best = np.partition(squares, size - 1, axis=1)[:, size - 1].argmin()
        chosen = np.argsort(squares[best], kind="stable")[:size]
        squares[:, chosen] = np.inf
        clumps.append(pool[chosen])
    return clumps


def _fills(offsets: Array, sizes: list[int]) -> list[Array]:
    """Return the numbers of so many offsets that make a small box with zero, for each size.

    They lie towards one corner if they can, since only a bound decodes exactly in float32.
    """
    x, y, z = offsets.T
    left = np.argsort(np.maximum(np.maximum(abs(x), abs(y)), abs(z)), kind="stable")
    octant, fills = (4 * (x < 0) + 2 * (y < 0) + (z < 0)).astype(np.uint8)[left], []
    for size in sizes:
        choices = [np.flatnonzero(octant == each)[:size] for each in range(_OCTANTS)]
        choices = [*(at for at in choices if len(at) == size), np.arange(min(size, len(left)))]
        boxes = (offsets[left[at]] for at in choices)
        sides = [(box.max(axis=0).clip(0) - box.min(axis=0).clip(None, 0)).sum() for box in boxes]
        chosen = choices[np.argmin(sides)]
        fills.append(left[chosen])
        left, octant = np.delete(left, chosen), np.delete(octant, chosen)
    return fills


def _anchor(points: Array, near: int, bounds: Array, words: Array) -> None:
    """Put a grid point amid a chunk's first `near`, on each axis where that moves them less."""
    middle = _middle(points[:near])
    for axis, (top, shift) in enumerate(zip(_TOPS, _SHIFTS, strict=True)):
        low, high, at = float(bounds[axis]), float(bounds[3 + axis]), float(middle[axis])
        if (step := (high - low) / top) <= 1e-5:
            continue
        _, before = _rounded(points[:, axis], low, high, top)
        if at - low < step:
            low = at
        elif high - at < step:
            high = at
        else:
            low, high = _stretched(low, high, at, top)
        low, high = float(np.float32(low)), float(np.float32(high))
        codes, moves = _rounded(points[:, axis], low, high, top)
        if moves[:near].max() < before[:near].max():
            bounds[axis], bounds[3 + axis] = low, high
            words[:] = words & ~(np.uint32(top) << shift) | codes << shift


def _rounded(values: Array, low: float, high: float, top: int) -> tuple[Array, Array]:
    """Return the codes of values, and how far each moves."""
    codes = (np.clip((values - low) / (high - low or 1), 0, 1) * top + 0.5).astype(np.uint32)
    return codes, abs(low + (high - low) * (codes / top) - values)


def _stretched(low: float, high: float, at: float, top: int) -> tuple[float, float]:
    """Return slightly wider bounds in float32, between which one of `top` steps ends at `at`."""
    if at - low < high - at:  # Stretching the shorter side takes less.
        high, low = _stretched(-high, -low, -at, top)
        return -low, -high
    fraction = int((at - low) / (high - low) * top) / top
    with np.errstate(over="ignore", invalid="ignore"):
        # Rounding a bound moves the point, so many pairs are tried.
        lows = np.float32(low - np.arange(top) * abs(float(np.spacing(np.float32(low)))))
        highs = np.float32(lows + (at - np.float64(lows)) / fraction)
        misses = abs(lows + (np.float64(highs) - lows) * fraction - at)
    if not np.isfinite(misses).all():
        return low, high
    return float(np.take(lows, misses.argmin())), float(np.take(highs, misses.argmin()))


def _middle(points: Array) -> Array:
    return np.asarray((points.min(axis=0).astype(np.float64) + points.max(axis=0)) / 2)
