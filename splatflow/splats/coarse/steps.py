"""The steps to which each splat's values may be rounded, so that all add the same to the error.

A file is smallest for its look when a bit saved anywhere costs the same squared error in pictures.
So a step is inversely proportional to how fast its value changes the splat's pixels.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from splatflow.core.arguments import number_between
from splatflow.core.errors import SplatflowError
from splatflow.formats.rounding.ellipsoids import FLAT_LOG_SCALE
from splatflow.formats.sog.palette import Map
from splatflow.formats.splat_values import Array, Block, opacity_of
from splatflow.splats.cloud import WINDOW_ROWS

MOST_COARSENESS = 10
FINEST_ERROR, ERROR_GROWTH = 0.0002, 1.55
"""What a step may change a splat's pixels by, and its factor for each unit of coarseness."""
WINDOW_BYTES = 32_000_000
"""What each thread of `coarsened` holds."""

# Each value's squared effect on the pixels, over opacity, area and exposure. The first three are
# integrals of a Gaussian. The last two are twice theirs, which real captures scored better with.
_EFFECTS = {"sh_dc": 0.0265, "opacity": 1, "position": 1 / 9, "log_scale": 0.6, "rotation": 1 / 18}
# Past these, errors no longer simply add. Positions are in splats, and rotations in radians.
_WIDEST = {"sh_dc": 1.5, "opacity": 0.3, "position": 3, "log_scale": 1, "rotation": 0.8}
# No splat counts as wholly hidden, or as wholly like what is behind it.
_LEAST_LIGHT, _LEAST_CONTRAST, _CONTRAST_IF_LOST = 0.008, 0.003, 0.02
_BLUR = 0.2
"""A pixel's variance, over that of the usual splat."""
# A trainer makes splats larger where its cameras were further, so sizes count against those nearby.
_NEARBY_ROWS, _NEARBY_POWER = 1024, 0.5
_WORTH_OF_A_SPLAT, _MOST_DROPPED = 8, 0.25
"""The squared error, in those of a step, that pays for a splat's bits; and a window's limit."""


class Coarse(NamedTuple):
    """What an encoder needs beside the splats."""

    steps: Block
    runs: Array
    """The rows at which the steps change much, or a run that was given begins."""


def checked_coarseness(coarseness: object, order: str = "tight") -> float:
    level = number_between("coarseness", coarseness, 0, MOST_COARSENESS)
    if level and order != "tight":
        raise SplatflowError(
            f"coarseness brings splats of like precision together, so their order cannot be "
            f"{order!r:.20}. Leave out --order."
        )
    return level


def coarsened(block: Block, coarseness: float, runs: Sequence[int] = (), each: Map = map) -> Coarse:
    """Work out the steps of valid splats in a spatial order, and bring like ones together.

    The block's arrays are replaced. With `runs`, splats move only between two of those rows.
    Without, they move freely, and those that are not worth their bits are dropped.
    """
    count, error = len(block["position"]), FINEST_ERROR * ERROR_GROWTH**coarseness

    def of_window(rows: range) -> Block:
        return _steps({name: at[rows.start : rows.stop] for name, at in block.items()}, error)

    edges = np.linspace(0, count, 1 + -(-count // WINDOW_ROWS)).astype(int).tolist()
    windows = list(each(of_window, map(range, edges, edges[1:])))
    steps = {name: np.concatenate([at.pop(name) for at in windows]) for name in [*windows[0]]}
    tier, is_kept = steps.pop("tier"), steps.pop("keep")
    if len(runs):
        run = np.repeat(np.arange(len(runs) - 1, dtype=np.int32), np.diff(runs))
        # Every other run is reversed, so that like steps meet at the ends too.
        tier = 256 * run + np.where(run & 1, -tier, tier)
    order = np.argsort(tier, kind="stable")
    order = order if len(runs) else order[is_kept[order]]
    for arrays in (block, steps):
        for name in arrays:
            arrays[name] = arrays[name].take(order, axis=0)
    changes = np.flatnonzero(np.diff(tier[order])) + 1
    return Coarse(steps, np.concatenate([[0], changes, [len(order)]]))


def _steps(block: Block, error: float) -> Block:
    """Also give each splat's "tier", which rises with its steps, and whether to "keep" it."""
    from splatflow.splats.coarse.exposure import exposure

    x, y, z = block["log_scale"].clip(FLAT_LOG_SCALE, -FLAT_LOG_SCALE).astype(np.float64).T
    size = (x + y + z - np.minimum(np.minimum(x, y), z)) / 2
    areas = np.exp(2 * size)
    most = np.sort(areas)[len(areas) * 99 // 100]
    light, contrast = exposure(block, float(np.sqrt(np.minimum(areas, most).mean())))
    light += _LEAST_LIGHT
    contrast += _LEAST_CONTRAST * light + _CONTRAST_IF_LOST * _LEAST_LIGHT

    # A needle's or a point's size must not stand for that of its neighbours.
    size, rows = size.clip(np.log(most) / 2 - 8), np.arange(len(size))
    sums = np.append(0, np.cumsum(size))
    low, high = (rows - _NEARBY_ROWS).clip(0), (rows + _NEARBY_ROWS).clip(max=len(size))
    nearby = (sums[high] - sums[low]) / (high - low)
    unit = _NEARBY_POWER * nearby + (1 - _NEARBY_POWER) * size.mean()
    sharp = np.exp(2 * (np.array([x, y, z]) - unit).clip(max=12))
    a, b, c = blurred = sharp + _BLUR
    area = np.sqrt((a * b + b * c + a * c) / 3)
    opaque = np.square(opacity_of(block["opacity_logit"])) + 1e-5
    unlike = sum(np.square(p - q) / np.sqrt(p * q) for p, q in ((a, b), (b, c), (a, c)))
    effects = {
        "sh_dc": opaque * light * area,
        "opacity": contrast * area,
        "position": opaque * contrast * (a + b + c) / area,
        "log_scale": opaque * contrast * area * (np.square(sharp / blurred).mean(axis=0) + 0.01),
        "rotation": opaque * contrast * (unlike + 0.03 * area),
    }
    steps = {
        name: np.minimum(error / np.sqrt(_EFFECTS[name] * effect), _WIDEST[name])
        for name, effect in effects.items()
    }
    steps["position"] *= np.exp(unit)
    steps = {name: at.astype(np.float32) for name, at in steps.items()}
    tier = np.frexp(steps["sh_dc"] * steps["log_scale"] * steps["rotation"])[1] // 3
    worth = (opaque * (contrast + _CONTRAST_IF_LOST * light) * area).astype(np.float32)
    least = min(_WORTH_OF_A_SPLAT * error**2, np.sort(worth)[int(_MOST_DROPPED * len(worth))])
    return steps | {"tier": tier.clip(-12).astype(np.int8), "keep": worth >= least}
