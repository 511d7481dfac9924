"""Bring models to another CRS, on the grid that `gdalwarp` would choose."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from splatflow.core.arrays import Doubles
from splatflow.core.errors import SplatflowError
from splatflow.place.crs import check_area, crs_text, map_of, parsed, refined, same_crs, to_degrees
from splatflow.place.route import Route, checked_offset
from splatflow.terrain.attributes import metres_in
from splatflow.terrain.placement import Axis, Placement
from splatflow.terrain.sources import mosaic
from splatflow.terrain.sources.model import Dem
from splatflow.terrain.sources.mosaic import Tile
from splatflow.terrain.sources.resample import checked_shape

PROBES = 21  # along each side, as in GDAL
# From the equator to Web Mercator's edge, lengths grow 11.6 times.
MOST_STRETCH = 30
_UNITS = ("m", "ft", "US survey foot")


def reprojected(tiles: Sequence[Tile], crs: Any, height_offset: Any, size: Any) -> Dem:
    """`size` sets the samples of the new grid, as `gdalwarp -ts` does."""
    system, offset = parsed(target := crs_text(crs), "to_crs"), checked_offset(height_offset)
    if not (system.is_projected or system.is_geographic):
        raise SplatflowError(
            f"The to_crs {target:.60} is no map. Use one such as the site's zone of UTM."
        )
    layers = mosaic.layers_of(tiles)
    if not layers[0].place.crs:
        raise SplatflowError(f"{layers[0]} has no CRS to change from. Name it with --crs.")
    by_crs: dict[str, list[Tile]] = {}
    for layer in layers:
        by_crs.setdefault(layer.place.crs or "", []).append(layer)
    routes = {source: _route(source, target, offset, at) for source, at in by_crs.items()}
    ways = [routes[layer.place.crs or ""] for layer in layers]
    footprints = mosaic.side_by_side([*map(_footprint, layers, ways)])
    grid = mosaic.common_grid(footprints, _meaning(layers[0].place, target))
    if size is not None:
        grid = _resized(grid, checked_shape(size))
    pieces = zip(layers, footprints, ways, strict=True)
    return mosaic.overlaid([mosaic.piece_on(grid, *each) for each in pieces], grid)


def _route(source: str, target: str, offset: float | None, layers: list[Tile]) -> Route | None:
    if same_crs(source, target) and not offset:
        return None
    probes = np.array([_probes(layer.place) for layer in layers])
    lon, lat = to_degrees(source, *probes[len(layers) // 2, PROBES // 2, PROBES // 2])
    # Probes past a pole are brought back to it, so metres that are called degrees all lie there.
    if np.isnan(lon + lat) or not np.ptp(probes[..., 1]):
        raise SplatflowError(f"{layers[0]} is no place on Earth in {source:.60}. Check its CRS.")
    check_area(target, float(lon), float(lat), "Choose a CRS for that place.", what="terrain")
    return Route.of(source, target, offset, probes.reshape(-1, 3))


def _probes(place: Placement) -> Doubles:
    """Return a grid of points at height 0, from edge to edge of the pixels."""
    rows, columns = (np.linspace(-0.5, side - 0.5, PROBES) for side in place.shape)
    x, y = np.meshgrid(place.x.at(columns), place.y.at(rows))
    if (units := place.frame.units).is_geographic:  # A row of samples may lie on a pole.
        y = y.clip(-90 / units.across, 90 / units.across)
    return np.stack([x, y, np.zeros_like(x)], axis=-1)


def _footprint(layer: Tile, route: Route | None) -> Placement:
    """Return a grid of square pixels around a layer, with as many along its diagonal."""
    place = layer.place
    if not route or refined(map_of(route.source).to_wkt(), map_of(route.target).to_wkt()):
        return replace(place, crs=route.target) if route else place
    x, y, _ = route(_probes(place).reshape(-1, 3)).T.reshape(3, PROBES, PROBES)
    new = replace(place, crs=route.target)
    is_geographic, across, _ = new.frame.units
    if not np.isfinite([x, y]).all() or (not is_geographic and _is_torn(x, y)):
        raise SplatflowError(
            f"Part of {layer} lies off the map of {route.target:.60}, or across its edge. Choose "
            "another CRS, or leave that part out."
        )
    if is_geographic:
        turn = 360 / across
        x[:, 0] = np.unwrap(x[:, 0], period=turn)
        x = np.unwrap(x, period=turn)
        x += turn * (x.min() < -turn / 2 - 1)
    left, right, bottom, top = x.min(), x.max(), y.min(), y.max()
    if is_geographic and (poles := _poles_in(place, route, turn)):
        # Square pixels would leave a few rows, or make far too many columns.
        bottom, top = min(bottom, *poles), max(top, *poles)
        rows, columns = math.ceil(math.hypot(*place.shape) / 2), 2 * sum(place.shape)
        axes = Axis(0, turn), Axis(float(top + bottom) / 2, float(bottom - top))
        return _resized(replace(new, x=axes[0], y=axes[1], shape=(1, 1)), (rows, columns))
    diagonal = math.hypot(x[-1, -1] - x[0, 0], y[-1, -1] - y[0, 0])
    step = (diagonal or math.hypot(right - left, top - bottom)) / math.hypot(*place.shape)
    shape = tuple(max(int(length / step + 0.5), 1) for length in (top - bottom, right - left))
    axes = Axis(float(left + step / 2), step), Axis(float(top - step / 2), -step)
    return replace(new, x=axes[0], y=axes[1], shape=shape)


def _is_torn(x: Doubles, y: Doubles) -> bool:
    steps = (np.hypot(np.diff(x, axis=at), np.diff(y, axis=at)) for at in (0, 1))
    return any(at.max() > MOST_STRETCH * np.median(at) for at in steps)


def _poles_in(place: Placement, route: Route, turn: float) -> list[float]:
    poles, corners = np.array([-turn, turn]) / 4, _probes(place)[[0, -1], [0, -1], :2]
    at = np.transpose(route.back(np.zeros(2), poles))
    inside = ((corners.min(axis=0) < at) & (at < corners.max(axis=0))).all(axis=1)
    return [float(pole) for pole in poles[inside]]


def _meaning(old: Placement, target: str) -> Placement:
    """Heights take the unit and direction that the new CRS gives them, or else keep their own."""
    if len(parsed(target).axis_info) > 2:
        return replace(old, crs=target, unit=None, positive=None)
    up = old.frame.units.up
    new = replace(old, crs=target, positive="down" if up < 0 else old.positive)
    if new.frame.units.up == up:
        return new
    alike = (name for name in _UNITS if np.isclose(metres_in(name) or 0, abs(up), 1e-9, 0))
    return replace(new, unit=next(alike, "m"))


def _resized(grid: Placement, shape: tuple[int, int]) -> Placement:
    y, x = (
        Axis(float(axis.at((old / new - 1) / 2)), axis.step * old / new)
        for axis, old, new in zip((grid.y, grid.x), grid.shape, shape, strict=True)
    )
    return replace(grid, x=x, y=y, shape=shape)
