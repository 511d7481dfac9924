"""The exact way of a point from one CRS to another."""

from dataclasses import dataclass

import numpy as np

from splatflow.core.errors import warn
from splatflow.formats.splat_values import Array
from splatflow.splats.places.crs import (
    LON_LAT_HEIGHT,
    across,
    geoid_of,
    metres_per_unit,
    parsed,
    with_heights,
)


@dataclass(frozen=True)
class Route:
    source: str
    target: str
    height_offset: float | None
    """In metres. With None, PROJ converts the heights."""

    @classmethod
    def of(cls, source: str, target: str, height_offset: float | None, near: Array) -> "Route":
        """Have PROJ convert heights if it must and can, `near` this point."""
        old, new = geoid_of(source), geoid_of(target)
        if height_offset is not None or old == new:
            return cls(source, target, height_offset or 0.0)
        converting = cls(source, target, None)
        if with_heights(source, target) and np.isfinite(converting(near[None])).all():
            return converting
        warn(
            f"Heights above {old or 'the ellipsoid'} were not converted to heights above "
            f"{new or 'the ellipsoid'}, so they may be up to 100 m out: PROJ lacks the geoid's "
            "grid. Install it with `pyproj sync`, or give the metres to add as --height-offset."
        )
        return cls(source, target, 0.0)

    def __call__(self, points: Array) -> Array:
        """Return (n, 3) float64 points, which are not finite where the target has no place."""
        x, y, z = np.array(points.T, np.float64, order="C")
        ends = self.source, self.target
        is_round = [parsed(end).is_geocentric for end in ends]
        if self.height_offset is None:
            # A map with no heights of its own gets metres from PROJ.
            old, new = (
                metres_per_unit(at)[1] if len(parsed(at).axis_info) < 3 else 1 for at in ends
            )
            z *= old
            with_heights(*ends).transform(x, y, z, inplace=True)
            return np.column_stack([x, y, z / new])
        # By way of longitude and latitude, so that PROJ sees heights in no other unit than metres.
        stops = [self.source, LON_LAT_HEIGHT, self.target] if any(is_round) else ends
        across(*stops[:2]).transform(x, y, *[z] * is_round[0], inplace=True)
        z = (z * metres_per_unit(self.source)[1] + self.height_offset) / metres_per_unit(ends[1])[1]
        if any(is_round):
            across(*stops[1:]).transform(x, y, *[z] * is_round[1], inplace=True)
        return np.column_stack([x, y, z])
