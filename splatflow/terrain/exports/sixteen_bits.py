"""The map from heights to the 16-bit values of a PNG or RAW heightmap."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from splatflow.core.errors import SplatflowError, warn
from splatflow.terrain.heights import Terrain

TOP_VALUE = 2**16 - 1


class Coding(NamedTuple):
    """A height is ``offset + scale * value``."""

    offset: float
    scale: float
    exact: bool

    def values(self, heights: NDArray[Any]) -> NDArray[np.uint16]:
        scaled = heights.astype(np.float64)
        scaled -= self.offset
        scaled /= self.scale
        return np.clip(np.rint(scaled, out=scaled), 0, TOP_VALUE, out=scaled).astype("<u2")


def coding_for(terrain: Terrain, name: str) -> Coding:
    """Span the domain where there is one, so that windows exported apart share their range."""
    survey, domain = terrain.survey, terrain.domain
    low, high = (domain.min, domain.top) if domain else (survey.low, survey.high)
    if not high - low < 1e300:
        raise SplatflowError(f"{name}: heights from {low:g} to {high:g} span too much to scale.")
    step = domain.step if domain else 1 if survey.whole or low == high else None
    steps = round((high - low) / step) if step else None
    if step and steps is not None and steps <= TOP_VALUE:
        # A power of two spreads the levels over most of the 16 bits, and keeps the way back exact.
        spread = 2 ** ((TOP_VALUE // max(steps, 1)).bit_length() - 1)
        return Coding(low, step / spread, exact=True)
    scale = max((high - low) / TOP_VALUE, 1e-300)
    held = f"the {steps + 1:,} levels" if steps else "the unquantized heights"
    warn(
        f"{name}: 16 bits cannot hold {held} from {low:g} to {high:g} exactly, so they are rounded "
        f"to a step of {scale:.6g}. Use at most 65,536 levels, or write .zarr or .tif."
    )
    return Coding(low, scale, exact=False)
