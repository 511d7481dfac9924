"""Terrain for MapLibre: Terrarium tiles in a PMTiles archive."""

import math
from dataclasses import dataclass
from itertools import chain, product

import xarray as xr

from splatflow.core import progress
from splatflow.core.arrays import Array
from splatflow.core.written import Written
from splatflow.engine.job import Job
from splatflow.engine.plan import Plan, PlanContext
from splatflow.engine.workspace.joining import joining
from splatflow.engine.workspace.workspace import Workspace
from splatflow.formats.web_maps import pmtiles, terrarium
from splatflow.place.crs import LON_LAT, height_datum, parsed
from splatflow.place.route import Route, checked_offset
from splatflow.storage.location import Location
from splatflow.storage.pieces import Span, spilled
from splatflow.storage.requests import requests_to_write
from splatflow.terrain.exports.job import exporting
from splatflow.terrain.exports.web_maps import levels
from splatflow.terrain.exports.web_maps.surface import Surface, Tiling, probes
from splatflow.terrain.heights import Raster, Terrain

PIXELS = 512
SEA_LEVEL = "EPSG:4326+5773"
BYTES_PER_PIXEL = 1
GEOID_RANGE = 200  # more than the geoid rises from any place to any other


def write(
    field: xr.DataArray,
    destination: Location,
    fill_voids: bool = False,
    height_offset: float | None = None,
) -> Job[Written]:
    (place, crs), offset = levels.place_on_earth(field, destination), checked_offset(height_offset)
    system = parsed(crs)
    if len(system.axis_info) == 3 and not system.is_compound and not height_datum(crs):
        route = Route.of(crs, SEA_LEVEL, offset, probes(place))
    else:
        route = Route.of(crs, LON_LAT, offset or 0.0, probes(place))
        if offset is None and not height_datum(crs):
            progress.note("The CRS names no height datum, so heights count from sea level.")
    surface = Surface.of(place, route, Tiling(PIXELS, is_mesh=False))
    raster = Raster(field, fill_voids=fill_voids)

    def plan(context: PlanContext) -> Plan[None]:
        tiling = levels.tiling(raster, surface, context)
        blocks = sum(len(task) for stage in tiling.stages() for task in stage.tasks)
        size = BYTES_PER_PIXEL * levels.tile_count(surface) * PIXELS**2
        file = joining(destination, size, blocks, context)

        def run(workspace: Workspace, terrain: Terrain) -> None:
            low, high = (h * place.frame.units.up + surface.lift for h in terrain.survey[:2])
            levels.check_heights(low, high, terrarium.HIGHEST - GEOID_RANGE, destination)
            writer = _Images(
                surface, workspace.folder("tiles"), levels.allowance(surface, low, high)
            )
            missed, made = tiling.run(workspace, terrain.heights, writer)
            ids, sizes, spans = zip(*sorted(made, key=lambda block: block[0][0]), strict=True)
            error = levels.stated(missed + writer.step(surface.level) / 2)
            about = {"encoding": "terrarium", "tileSize": PIXELS, "height_error": error}
            entries = [*chain(*ids)], [*chain(*sizes)]
            front = pmtiles.front(*entries, surface.level, surface.bounds, about)
            file.run(workspace, [front, *spans])
            progress.note(f"Zoom {surface.level} is within {error:g} m of every sample.")

        requests = blocks * requests_to_write(context.scratch)
        return Plan([tiling, file], run, scratch_bytes=size, requests=requests)

    return exporting(raster, destination, plan)


@dataclass(frozen=True)
class _Images:
    surface: Surface
    scratch: Location
    allowance: float

    def step(self, zoom: int) -> float:
        """Return what heights are rounded to. The bits below it would be most of a PNG."""
        finest = math.floor(math.log2(self.allowance)) - 1
        return min(max(2.0 ** (finest + self.surface.level - zoom), terrarium.FINEST_STEP), 1.0)

    def __call__(
        self, zoom: int, rows: range, columns: range, nodes: Array
    ) -> tuple[list[int], list[int], Span]:
        """Put a block's tiles in scratch, in the archive's order. Return their ids and sizes."""
        tiles = {}
        for (i, y), (j, x) in product(enumerate(rows), enumerate(columns)):
            heights = nodes[1 + i * PIXELS :, 1 + j * PIXELS :][:PIXELS, :PIXELS]
            tiles[pmtiles.tile_id(zoom, x, y)] = terrarium.encode(heights, self.step(zoom))
        ids = sorted(tiles)
        images = [tiles[number] for number in ids]
        return ids, [*map(len, images)], spilled(self.scratch / str(ids[0]), *images)
