"""The map from heights to the 16-bit or 8-bit values of a PNG or RAW image."""

import math
from typing import NamedTuple

import numpy as np
import xarray as xr

from splatflow.core.arrays import Array
from splatflow.core.errors import SplatflowError, warn
from splatflow.terrain.heights import Terrain
from splatflow.terrain.quantize import Domain, claimed_domain
from splatflow.terrain.scratch_raster import Heights

# Edited heights that keep less of their domain than this would lose too much by spanning it.
LEAST_SHARE_OF_DOMAIN = 1 / 32
TERRACE_SLOPE = 0.1  # One step from a sample to the next shows as an edge from here on.


class Coding(NamedTuple):
    """The scale of an image: a height is ``offset + scale * value``."""

    offset: float
    scale: float
    exact: bool
    bits: int

    @property
    def top(self) -> int:
        return (1 << self.bits) - 1


class Coded(NamedTuple):
    """Heights that are read as the integers of an image."""

    heights: Heights
    coding: Coding

    def read(self, rows: range, columns: range) -> Array:
        scaled = self.heights.read(rows, columns).astype(np.float64)
        scaled -= self.coding.offset
        scaled /= self.coding.scale
        np.clip(np.rint(scaled, out=scaled), 0, self.coding.top, out=scaled)
        return scaled.astype(f"<u{self.coding.bits // 8}")


def coding_for(
    field: xr.DataArray, terrain: Terrain, name: str, bits: int, stated: tuple[float, float] | None
) -> Coding:
    """Span a stated range, or else the domain, so that windows exported apart match."""
    survey, top = terrain.survey, (1 << bits) - 1
    if stated:
        low, high = stated
        if (survey.low < low and survey.high <= low) or (survey.high > high and survey.low >= high):
            raise SplatflowError(
                f"{name} would be blank: its heights go from {survey.low:g} to {survey.high:g}, "
                f"outside the height_range (--height-range) of {low:g} to {high:g}."
            )
        if survey.low < low or survey.high > high:
            warn(
                f"{name}: heights go from {survey.low:g} to {survey.high:g}, and those outside "
                f"the range of {low:g} to {high:g} are cut off."
            )
        return Coding(low, (high - low) / top, False, bits)
    if field.dtype.kind == "b" or (bits == 8 and 0 <= survey.low <= survey.high <= 1):
        return Coding(0, 1 / top, survey.whole, bits)
    if bits == 8 and field.dtype == np.uint8 and not terrain.domain:
        return Coding(0, 1, True, bits)
    domain = terrain.domain or _domain_around(field, terrain)
    low, high = (domain.min, domain.top) if domain else (survey.low, survey.high)
    if not high - low < 1e300:
        raise SplatflowError(f"{name}: heights from {low:g} to {high:g} span too much to scale.")
    if not domain and _is_window(field):
        warn(
            f"{name} is scaled by its own heights, {low:g} to {high:g}, so other windows of this "
            "terrain will not match it. Give them all one height_range (--height-range)."
        )
    step = domain.step if domain else 1 if survey.whole or low == high else None
    steps = round((high - low) / step) if step else None
    if step and steps is not None and steps <= top:
        # A power of two spreads the levels over most of the bits, and keeps the way back exact.
        spread = 2 ** ((top // max(steps, 1)).bit_length() - 1)
        coding = Coding(low, step / spread, bool(terrain.domain or not domain), bits)
    else:
        coding = Coding(low, max((high - low) / top, 1e-300), False, bits)
    if not coding.exact and bits == 16:
        held = f"the {steps + 1:,} levels" if steps and steps > top else "the unquantized heights"
        warn(
            f"{name}: 16 bits cannot hold {held} from {low:g} to {high:g} exactly, so they are "
            f"rounded to a step of {coding.scale:.6g}. To keep them all, write .zarr or .tif."
        )
    return coding


def warn_of_terraces(domain: Domain, spacing: float, name: str) -> None:
    if domain.step >= TERRACE_SLOPE * spacing and 1 < domain.count <= 2**15:
        finest = (domain.top - domain.min) / (2**16 - 1)
        digit = 10.0 ** (math.floor(math.log10(finest)) - 2)
        warn(
            f"{name} uses {domain.count:,} of its 65,536 values, and steps of {domain.step:g} "
            f"between samples {spacing:g} apart will show as terraces. A step of "
            f"{math.ceil(finest / digit) * digit:.3g} (--step) would use all 16 bits."
        )


def _domain_around(field: xr.DataArray, terrain: Terrain) -> Domain | None:
    """Return the domain that edited heights, such as a blend, still lie in."""
    domain, (low, high) = claimed_domain(field.attrs), terrain.survey[:2]
    if domain and domain.min <= low and high <= domain.top:
        return domain if high - low >= LEAST_SHARE_OF_DOMAIN * (domain.top - domain.min) else None
    return None


def _is_window(field: xr.DataArray) -> bool:
    return not np.array_equal(field.attrs.get("world_size", field.shape[::-1]), field.shape[::-1])
