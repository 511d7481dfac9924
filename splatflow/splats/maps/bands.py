"""Turn rendered colour, alpha and depth into an orthophoto's or a surface model's bands."""

import numpy as np

from splatflow.formats.splat_values import Array
from splatflow.splats.render.picture import to_bytes

COLOURS = ("red", "green", "blue", "alpha")

# Where splats cover less of a pixel than this, nothing was scanned.
_LEAST_COVER = 0.25


def colours(planes: Array) -> Array:
    """Return bytes by (row, column, band). As in any GeoTIFF, alpha does not darken the others."""
    alpha = to_bytes(planes[3:4])
    plain = planes[:3] / np.where(alpha, planes[3], np.float32(np.inf))
    return np.concatenate([to_bytes(plain.clip(0, 1)), alpha]).transpose(1, 2, 0)


def heights(datum: float, planes: Array) -> Array:
    found = (datum - planes[4].astype(np.float64)).astype(np.float32)
    found[planes[3] < _LEAST_COVER] = np.nan
    return np.atleast_3d(found)
