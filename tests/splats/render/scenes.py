"""Clouds whose pictures are known."""

import numpy as np

from tests.splats.edits.scenes import ball, cloud_at
from tests.splats.reference import SH_C0


def painted(position, colour, size=0.03, logit=9):
    cloud = cloud_at(position, size)
    cloud.sh_dc.values[:] = (np.array(colour) - 0.5) / SH_C0
    cloud.opacity_logit.values[:] = logit
    return cloud


def globe(count=3000):
    """Return a closed ball with a pattern that fewer splats would blur."""
    points = ball(count)
    return painted(points, 0.5 + 0.4 * np.sin(14 * points), 2.5 / count**0.5, 3)


def lawn(side=100, spacing=0.1, height=lambda x, y: 0 * x):
    """Return ground from (0, 0) on, red to the east and green to the north."""
    x, y = (np.indices((side, side)).reshape(2, -1) + 0.5) * spacing
    colour = np.column_stack([x / x.max(), y / y.max(), 0 * x])
    return painted(np.column_stack([x, y, height(x, y)]), colour, 0.7 * spacing)
