"""How a world drains, by pyflwdir. The benchmark measures with this too."""

import numpy as np
import pyflwdir
from scipy import ndimage


def _land(heights):
    return np.where(heights > 0, heights, -1).astype(np.float32)


def closed_share(heights):
    """Return the share of the land that pyflwdir raises to let it drain."""
    filled, _ = pyflwdir.dem.fill_depressions(_land(heights), nodata=-1)
    return np.mean((filled > _land(heights))[heights > 0])


def largest_rivers(heights, flow, count=10):
    """Return the mask of the flow layer's largest rivers, and whether each has its mouth.

    A river is a connected part of the samples that drain a twentieth of the `count`th largest
    basin, or more. It has its mouth if its largest area lies beside the sea or on the edge.
    """
    around = np.ones((3, 3))
    coast = ndimage.binary_dilation(heights <= 0, around, border_value=1)
    parts, total = ndimage.label(flow >= 100, around)
    least = np.sort(ndimage.maximum(flow, parts, range(1, total + 1)))[-count]
    parts, total = ndimage.label(flow >= least / 20, around)
    most, at_coast = (ndimage.maximum(f, parts, range(1, total + 1)) for f in (flow, flow * coast))
    return np.isin(parts, 1 + np.flatnonzero(most >= least)), at_coast == most


def share_near_peer(heights, flow, rivers):
    """Return the share of `rivers` within 2 samples of one by pyflwdir with half the area."""
    areas = pyflwdir.from_dem(_land(heights), nodata=-1).upstream_area()
    disc = np.hypot(*np.mgrid[-2:3, -2:3]) <= 2
    return np.mean(ndimage.maximum_filter(areas, footprint=disc)[rivers] >= flow[rivers] / 2)
