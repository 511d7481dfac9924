"""What pairing judges splats by: a row of shapes in local units, with a weight for an opacity.

The constants were chosen by the PSNR of pictures of real captures.
"""

import math

import numpy as np

from splatflow.core.jit import inline, kernel
from splatflow.core.lanes import (
    LANES,
    Lanes,
    aligned,
    exp,
    least,
    load_columns,
    log,
    most,
    root,
    spread,
    store,
    store_columns,
)
from splatflow.formats.splat_values import SH_C0, Array
from splatflow.splats.levels.shapes import LOG_SIZE, OPACITY, POSITION, SH_DC

WEIGHT = OPACITY

_OPACITY_POWER = 0.6
_CONTRAST_WEIGHT = 3.5
# In batches of sixteen rows, to either side.
_CONTRAST_BATCHES = 2
# Sizes are judged against those of the splats around. A distant backdrop has huge splats, which
# are no larger on screen, and by world size they would starve the subject.
_SIZE_BATCHES = 64
_WORLD_SIZE_POWER = 0.35
_BLUR = 0.005
# In units of the typical splat. Fourth powers of this must fit float32.
_FARTHEST = 1e8
_DARKEST, _BRIGHTEST = np.float32(-1 / SH_C0), np.float32(1 / SH_C0)
_SAMPLES = 128


def traits_of(shapes: Array) -> tuple[Array, float, float]:
    """Return the table, the usual step from a row to the next, and the largest coordinate.

    The table ends in one more row, of NaN. There must be at least two splats.
    """
    traits = aligned(len(shapes) + 1, LANES, zeroed=False)
    running = np.zeros((len(shapes) // LANES + 2, 5))
    return traits, *_fill_traits(shapes, running, traits)


@inline
def minors(xx: Lanes, yy: Lanes, zz: Lanes, xy: Lanes, xz: Lanes, yz: Lanes) -> Lanes:
    """Return the square of a covariance's typical projected area."""
    across = xx + yy
    trace = across + zz
    # Rounding can leave a long needle with no area.
    return most(xx * yy + across * zz - (xy * xy + xz * xz + yz * yz), 1e-5 * trace * trace)


@inline
def _usual(shapes: Array) -> tuple[int, float, float]:
    """Return a row in the thick of the splats, and the mean logs of their steps and sizes."""
    centre, closest, steps, moves, sizes, count = 0, np.inf, 0.0, 0, 0.0, 0
    for row in range(1, len(shapes), 1 + len(shapes) // _SAMPLES):
        step = 0.0
        for column in range(POSITION, POSITION + 3):
            step = max(step, abs(np.float64(shapes[row, column]) - shapes[row - 1, column]))
        sizes, count = sizes + shapes[row, LOG_SIZE], count + 1
        if step > 0:
            # By a float's bits, since the logarithm differs between maths libraries.
            steps, moves = steps + np.float64(step).view(np.int64) / 2.0**52 - 1023, moves + 1
            if step < closest:
                centre, closest = row, step
    return centre, min(math.log(2) * steps / max(moves, 1), 25.0), sizes / count


@kernel
def _fill_traits(shapes: Array, running: Array, traits: Array) -> tuple[float, float]:
    """`running` takes sums up to each batch: of colours by opacity, opacities and log sizes."""
    last, batches = len(shapes) - 1, (len(shapes) + LANES - 1) // LANES
    centre, log_step, log_unit = _usual(shapes)
    log_unit = max(log_unit, log_step - 7)
    reds = greens = blues = opacities = sizes = 0.0
    for row in range(last + 1):
        shown = shapes[row, OPACITY] + np.float32(1e-3)
        reds += shown * min(max(shapes[row, SH_DC], _DARKEST), _BRIGHTEST)
        greens += shown * min(max(shapes[row, SH_DC + 1], _DARKEST), _BRIGHTEST)
        blues += shown * min(max(shapes[row, SH_DC + 2], _DARKEST), _BRIGHTEST)
        opacities += shown
        sizes += min(max(shapes[row, LOG_SIZE] - log_unit, -7.0), 14.0)
        if row % LANES == LANES - 1 or row == last:
            to = row // LANES + 1
            running[to, 0], running[to, 1], running[to, 2] = reds, greens, blues
            running[to, 3], running[to, 4] = opacities, sizes

    per_unit, reach = exp(spread(-log_unit)), spread(0)
    for batch in range(batches):
        xx, yy, zz, xy, xz, yz, opacity, _, x, y, z, red, green, blue, _, _ = load_columns(
            shapes, LANES, None, batch * LANES, last
        )
        x = most(least((x - shapes[centre, POSITION]) * per_unit, _FARTHEST), -_FARTHEST)
        y = most(least((y - shapes[centre, POSITION + 1]) * per_unit, _FARTHEST), -_FARTHEST)
        z = most(least((z - shapes[centre, POSITION + 2]) * per_unit, _FARTHEST), -_FARTHEST)
        reach = most(most(reach, abs(x)), most(abs(y), abs(z)))

        low, high = max(batch - _SIZE_BATCHES, 0), min(batch + _SIZE_BATCHES + 1, batches)
        rows = min(high * LANES, last + 1) - low * LANES
        around, trace = spread((running[high, 4] - running[low, 4]) / rows), xx + yy + zz
        scale = least(per_unit * per_unit, _FARTHEST**2 / trace)
        blur = _BLUR * (exp(around + around) + scale * trace)
        xx, yy, zz = scale * xx + blur, scale * yy + blur, scale * zz + blur
        xy, xz, yz = scale * xy, scale * xz, scale * yz

        red = most(least(red, _BRIGHTEST), _DARKEST) * SH_C0
        green = most(least(green, _BRIGHTEST), _DARKEST) * SH_C0
        blue = most(least(blue, _BRIGHTEST), _DARKEST) * SH_C0
        low, high = max(batch - _CONTRAST_BATCHES, 0), min(batch + _CONTRAST_BATCHES + 1, batches)
        each = SH_C0 / (running[high, 3] - running[low, 3])
        r = red - (running[high, 0] - running[low, 0]) * each
        g = green - (running[high, 1] - running[low, 1]) * each
        b = blue - (running[high, 2] - running[low, 2]) * each
        weight = exp(_OPACITY_POWER * log(opacity + 1e-6) + (_WORLD_SIZE_POWER - 1) * around)
        weight *= root(root(minors(xx, yy, zz, xy, xz, yz)))
        weight *= 1 + _CONTRAST_WEIGHT * (r * r + g * g + b * b)
        none = spread(0)
        own = xx, yy, zz, xy, xz, yz, weight, none, x, y, z, red, green, blue, none, none
        store_columns(traits, own, None, batch * LANES, last)

    # The last row is the way out of a vector.
    store(traits, last + 1, reach)
    farthest = 1.0
    for lane in range(LANES):
        farthest = max(farthest, traits[last + 1, lane])
    store(traits, last + 1, exp(spread(max(log_step - log_unit, -7.0))))
    step = traits[last + 1, 0]
    store(traits, last + 1, np.nan)
    return step, farthest
