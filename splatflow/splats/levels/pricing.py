"""Price the merging of each splat with its neighbours along a curve, sixteen pairs at once.

The price of a merge is the pair's weight, times how much it swells their outline plus how much it
blurs their colours. The constants were chosen by the PSNR of pictures of real captures.
"""

import numpy as np

from splatflow.core.jit import inline
from splatflow.core.lanes import (
    LANES,
    aligned,
    least,
    load,
    load_columns,
    load_tile,
    root,
    spread,
    store,
    where,
)
from splatflow.formats.splat_values import Array
from splatflow.splats.levels.shapes import AREA
from splatflow.splats.levels.traits import WEIGHT, minors

REACH = 12
"""How many places apart a pair may be. It must be under sixteen."""
_COLOUR_PRICE = 3.0

# A tile has a column for each trait, one of prices for each gap, and two to work in. These lie at
# offsets that are known when compiling.
_BATCHES = 16
_COLUMN = _BATCHES + 1
_STRIDE = _COLUMN * LANES
_WIDTH, _TRAITS = WEIGHT + 1, AREA
_PRICES = (_TRAITS - 1) * _COLUMN
_BLURRINGS = (_TRAITS + REACH) * _COLUMN
_MINORS = _BLURRINGS + _COLUMN


def empty_tile() -> Array:
    return aligned(_TRAITS + REACH + 2, _STRIDE, zeroed=False)


@inline
def find_partners(
    traits: Array, order: Array, rows: int, reach: int, tile: Array, found: Array
) -> None:
    """For each of `rows` places, put in `found` its least price and how far ahead that partner is.

    `order[rows]` must be a row of NaN. `reach` is `REACH`, which as a constant would be unrolled.
    The loops are short, since a processor cannot overlap long chains of roots and divisions.
    """
    every, second = (rows + LANES - 1) // LANES, found.shape[1] // LANES
    for gap in range(1, reach + 1):
        store(tile, _PRICES + gap * _COLUMN, np.inf)
    for start in range(0, every, _BATCHES):
        batches = min(every - start, _BATCHES)
        for batch in range(batches + 1):
            own = load_columns(traits, LANES, order, (start + batch) * LANES, rows)
            # Covariances are multiplied by their weights, so that a pair's is just a sum.
            for column in range(_TRAITS):
                value = own[column] * own[WEIGHT] if column < WEIGHT else own[column]
                store(tile, column * _COLUMN + batch, value)
        for batch in range(batches + 1):
            xx, yy, zz, xy, xz, yz, weight = load_tile(tile, _WIDTH, batch * LANES, _STRIDE)
            width = root(weight * root(minors(xx, yy, zz, xy, xz, yz)))
            store(tile, _WIDTH * _COLUMN + batch, width)
        for batch in range(batches):
            a = load_tile(tile, _TRAITS, batch * LANES, _STRIDE)
            for gap in range(1, reach + 1):
                weight = load_tile(tile, _TRAITS, batch * LANES + gap, _STRIDE)[WEIGHT]
                store(tile, _BLURRINGS + gap, a[WEIGHT] * weight / (a[WEIGHT] + weight))
            for gap in range(1, reach + 1):
                b = load_tile(tile, _TRAITS, batch * LANES + gap, _STRIDE)
                lesser = load(tile, _BLURRINGS + gap)
                x, y, z = a[8] - b[8], a[9] - b[9], a[10] - b[10]
                lx, ly, lz = lesser * x, lesser * y, lesser * z
                xx, yy, zz = a[0] + b[0] + lx * x, a[1] + b[1] + ly * y, a[2] + b[2] + lz * z
                xy, xz, yz = a[3] + b[3] + lx * y, a[4] + b[4] + lx * z, a[5] + b[5] + ly * z
                store(tile, _MINORS + gap, minors(xx, yy, zz, xy, xz, yz))
                red, green, blue = a[11] - b[11], a[12] - b[12], a[13] - b[13]
                apart = red * red + green * green + blue * blue
                store(tile, _BLURRINGS + gap, lesser * apart)
            for gap in range(1, reach + 1):
                b = load_tile(tile, _TRAITS, batch * LANES + gap, _STRIDE)
                weight, width = a[WEIGHT] + b[WEIGHT], a[_WIDTH] + b[_WIDTH]
                swelling = abs(root(weight * root(load(tile, _MINORS + gap))) - width)
                price = swelling * (weight / width) + _COLOUR_PRICE * load(tile, _BLURRINGS + gap)
                store(tile, _PRICES + gap * _COLUMN + 1 + batch, price)
        for batch in range(batches):
            cheapest, step, forward = spread(np.inf), spread(-1), spread(0)
            for gap in range(1, reach + 1):
                at = (_PRICES + gap * _COLUMN + 1 + batch) * LANES
                ahead, behind = load_tile(tile, 2, at, -gap)
                forward += 1
                step, cheapest = where(ahead < cheapest, forward, step), least(ahead, cheapest)
                step, cheapest = (
                    where(behind < cheapest, 0 - forward, step),
                    least(behind, cheapest),
                )
            store(found, start + batch, cheapest)
            store(found, second + start + batch, step)
        for gap in range(1, reach + 1):
            store(tile, _PRICES + gap * _COLUMN, load(tile, _PRICES + gap * _COLUMN + batches))
