"""The curve that turns noise into heights which fill a domain and look like land and sea."""

import math
from typing import NamedTuple

import numpy as np

from splatflow.core.arrays import Array, Doubles, Floats
from splatflow.terrain.quantize import Domain, levels_up_to_zero

SPANS = 2048
# This share of the world lies in the tail at each end, which takes the last of the range at a
# falling slope. So peaks and trenches come near the end levels often, and are seldom cut off flat.
TAIL_SHARE = 0.002
TAIL_RANGE = 0.1
FLOOR_RANGE = 0.025
MOST_USUAL_ISLAND_LAND = 0.4  # With more, the coast begins to follow the world's edge.
DOME_DROP, RIM_WIDTH = 0.9, 0.25


class Curve(NamedTuple):
    """Level numbers, not yet rounded down, at even steps of noise from `low` to `high`."""

    low: float
    high: float
    table: Doubles


def fitted_curve(
    ranked: Floats, domain: Domain, land_fraction: float | None, island: bool
) -> Curve:
    """Fit the curve to sorted samples of the noise."""
    sea_levels = levels_up_to_zero(domain)
    land_levels = domain.count - sea_levels
    land = land_fraction
    if land is None and domain.min < 0 < domain.top:
        # Favours the shorter side of sea level: -7500..1000 gets 27% of land, and -100..100 half.
        land = math.sqrt(land_levels) / (math.sqrt(land_levels) + math.sqrt(sea_levels))
        land = min(land, MOST_USUAL_ISLAND_LAND) if island else land

    def value_at(share: float) -> float:
        return float(ranked[round(share * (ranked.size - 1))])

    low, high = value_at(0), max(value_at(1), value_at(0) + 1e-6)
    raw = low + (high - low) * (np.arange(SPANS + 1) / SPANS)

    def height_above(shore: float, share: float) -> Doubles:
        shoulder = value_at(1 - min(TAIL_SHARE, share / 4))
        body = _plains_to_peaks(_ramp(raw, shore, shoulder))
        return (1 - TAIL_RANGE) * body + TAIL_RANGE * _tail(raw, shoulder, high)

    if land is None or land in (0, 1):
        first = sea_levels if land == 1 else 0
        stop = sea_levels if land == 0 else domain.count
        # With no coast, the plains slope gently on to the lowest level.
        foot = value_at(TAIL_SHARE)
        share = FLOOR_RANGE * _ramp(raw, low, foot) + (1 - FLOOR_RANGE) * height_above(foot, 1)
        table = np.minimum(first + (stop - first) * share, np.nextafter(stop, 0))
    else:
        shore, foot = value_at(1 - land), value_at(min(TAIL_SHARE, (1 - land) / 4))
        depth = (1 - TAIL_RANGE) * _shelf_to_abyss(_ramp(-raw, -shore, -foot))
        depth += TAIL_RANGE * _tail(-raw, -foot, -low)
        table = np.maximum(sea_levels * (1 - depth) + land_levels * height_above(shore, land), 0)
    return Curve(low, high, np.append(table, table[-1]))


def sink_edges(
    raw: Floats, x: Array, y: Array, size: tuple[int, int], span: tuple[float, float]
) -> Floats:
    """Lay noise that fills `span` on a dome, whose rim is the first and last rows and columns."""
    u, v = (2 * at / max(side - 1, 1) - 1 for at, side in zip((x, y), size, strict=True))
    low, drop = span[0], DOME_DROP * (span[1] - span[0] + 1e-3)
    radius = np.minimum(u * u + v * v, 1)
    domed = raw - drop * radius * np.sqrt(radius)
    # The rim itself is lower than all the rest, so it is sea whatever the noise does.
    inland = np.maximum(1 - u * u, 0) * np.maximum(1 - v * v, 0)
    outward, deepest = 1 - np.minimum(inland / RIM_WIDTH, 1), low - 1.01 * drop
    return np.asarray(deepest + (1 - outward * outward) * (domed - deepest), np.float32)


def _ramp(raw: Doubles, start: float, stop: float) -> Doubles:
    return np.clip((raw - start) / max(stop - start, 1e-9), 0, 1)


def _tail(raw: Doubles, start: float, stop: float) -> Doubles:
    rest = 1 - _ramp(raw, start, stop)
    return 1 - rest * (0.3 + 0.7 * rest)


def _plains_to_peaks(rise: Doubles) -> Doubles:
    return rise * (0.35 + 0.65 * rise)


def _shelf_to_abyss(fall: Doubles) -> Doubles:
    return 0.06 * fall + 0.94 * fall * fall * (2.6 - 1.6 * fall)
