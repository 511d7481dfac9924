"""A landscape with land to build on: lowlands, wide valley floors and river beds.

No change makes a pit, so the land still drains. As in the network, the heights come from
+ - * / and square roots alone.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy import float32

from splatflow.core.arrays import Doubles, Floats
from splatflow.terrain.water import channels, slopes
from splatflow.terrain.water.landscape import Landscape
from splatflow.terrain.water.network import AREA, Links

LOWLAND_RISE = 0.06  # the share of its rise that the noise keeps in a lowland
FOOTHILLS = 0.1  # of the rest of the range, over which the uplands reach their full slope
MOST_WIDENING = 4  # times its own width that a valley floor gains, at a share of 1
# Erosion leaves hillocks however low the noise is. Heights under about this are pressed down.
HILLOCKS, PRESSED = 0.08, 0.25
DEPTH_PER_WIDTH = float32(0.003)  # of the land's range, for each sample past the first two
LEAST_BED = float32(0.2)  # the share of its height that a bed keeps, so that it stays above the sea


def lowered(land: Doubles, ranked: Doubles, share: float) -> Doubles:
    """Return the noise with the lowest `share` of the land, of these sorted samples, laid low."""
    ranked = ranked[ranked >= 0]
    edge = float(ranked[round(share * (ranked.size - 1))]) if ranked.size else 0
    above = np.maximum(land - edge, 0) / max(1 - edge, FOOTHILLS)
    upland = above * above * (1 + FOOTHILLS) / (above + FOOTHILLS)
    return np.where(land < 0, land, LOWLAND_RISE * land + (1 - LOWLAND_RISE) * upland)


def pressed(heights: Floats, share: float) -> Floats:
    """Flatten the lowest land. Every step is monotone even as it is rounded."""
    land, hillocks = np.maximum(heights, 0), float32(max(HILLOCKS * share, 1e-9))
    kept = 1 - float32(1 - PRESSED) * hillocks / (land + hillocks)
    return np.where(heights < 0, heights, land * kept)


def _without_walls(heights: Floats, areas: Floats) -> Floats:
    """Lower streams that a floor has left on a wall, and return two samples fewer on each side.

    This is a grey opening. It takes no sample below its lowest neighbour, so it makes no pit.
    """
    opened = _of_nine(np.maximum, _of_nine(np.minimum, np.maximum(heights, 0)))
    by_stream = _of_nine(np.maximum, areas[1:-1, 1:-1]) > slopes.CAPTURED_AREA
    heights = heights[2:-2, 2:-2]
    return np.where(by_stream, np.minimum(heights, opened), heights)


def _of_nine(choose: np.ufunc, values: Floats) -> Floats:
    for _ in range(2):
        values = choose(choose(values[:-2], values[1:-1]), values[2:]).T
    return values


@dataclass(frozen=True)
class Plains(Landscape):
    share: float

    def window(self, rows: range, columns: range, level: int = 0) -> tuple[Floats, Floats]:
        if level:
            return super().window(rows, columns, level)
        wider = [range(at.start - 2, at.stop + 2) for at in (rows, columns)]
        heights, areas = self.around(wider[0], wider[1])
        banks, heights, areas = (
            _without_walls(heights, areas),
            heights[2:-2, 2:-2],
            areas[2:-2, 2:-2],
        )
        # A sample of a bed takes the depth of a river's middle, and all between are as low.
        # It must come from the network's own heights: only those never rise downstream.
        depths = DEPTH_PER_WIDTH * np.maximum(channels.widths_for(areas) - 2, 0)
        beds = np.maximum(heights - depths, LEAST_BED * heights)
        inner = np.s_[channels.REACH : -channels.REACH]
        return channels.spread(areas, beds, banks, np.minimum), areas[inner, inner]

    def _erode(self, nodes: Floats, links: Links, land: Floats, level: int) -> None:
        """Erode to the same slopes with wider floors, by counting areas in a smaller unit."""
        steepness, hillside_area, widest = self._erosion(level)
        wider, areas = 1 + MOST_WIDENING * self.share, nodes[AREA].copy()
        more = float32(wider * wider)
        steepness *= float32(wider / math.sqrt(math.sqrt(wider)))
        nodes[AREA] *= more
        slopes.erode(nodes, links, land, steepness, hillside_area * more, widest * float32(wider))
        nodes[AREA] = areas
