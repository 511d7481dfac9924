"""Terrain as the globe's own ground in CesiumJS: `layer.json`, and quantized-mesh tiles."""

import json
import math
from dataclasses import dataclass
from itertools import product

import xarray as xr

from splatflow.core import progress
from splatflow.core.arrays import Array
from splatflow.core.written import Written
from splatflow.engine.job import Job
from splatflow.engine.plan import Plan, PlanContext
from splatflow.engine.workspace.joining import joining
from splatflow.engine.workspace.workspace import Workspace
from splatflow.formats.web_maps import quantized_mesh
from splatflow.place.crs import LON_LAT_HEIGHT
from splatflow.place.globe import RADIUS
from splatflow.place.route import Route, checked_offset
from splatflow.storage.fingerprints import crc_of
from splatflow.storage.location import Location
from splatflow.storage.requests import requests_to_write
from splatflow.terrain.exports.ground import note_ellipsoid
from splatflow.terrain.exports.job import exporting
from splatflow.terrain.exports.web_maps import levels
from splatflow.terrain.exports.web_maps.bisection import triangulated
from splatflow.terrain.exports.web_maps.surface import Surface, Tiling, probes
from splatflow.terrain.heights import Raster, Terrain

CELLS = 128
FOLDER = "terrain"
TILES = FOLDER + "/{z}/{x}/{y}.terrain"
COARSE_ERROR_IN_CELLS = 1 / 8  # CesiumJS takes a level to be within half of such a cell.
SAG_WEIGHT = 8  # The coarse tiles are all that the rest of the globe has, so they must be round.
HIGHEST = 1e6
BYTES_PER_TILE, JSON_BYTES = 160_000, 2000  # A tile of rough ground keeps half its nodes.


def write(
    field: xr.DataArray,
    destination: Location,
    fill_voids: bool = False,
    height_offset: float | None = None,
) -> Job[Written]:
    (place, crs), offset = levels.place_on_earth(field, destination), checked_offset(height_offset)
    route = Route.of(crs, LON_LAT_HEIGHT, offset, probes(place))
    note_ellipsoid(crs, offset)
    surface = Surface.of(place, route, Tiling(CELLS, is_mesh=True))
    raster = Raster(field, fill_voids=fill_voids)

    def plan(context: PlanContext) -> Plan[None]:
        tiling, count = levels.tiling(raster, surface, context), levels.tile_count(surface)
        file = joining(destination, JSON_BYTES, 0, context)

        def run(workspace: Workspace, terrain: Terrain) -> None:
            low, high = sorted(h * place.frame.units.up + surface.lift for h in terrain.survey[:2])
            levels.check_heights(low, high, HIGHEST, destination)
            writer = _Meshes(surface, workspace.staged(destination).parent, (low, high))
            missed, blocks = tiling.run(workspace, terrain.heights, writer)
            error = levels.stated(missed + max(given_up for given_up, _ in blocks))
            assert workspace.output
            workspace.output.crcs = {path: crc for _, crcs in blocks for path, crc in crcs.items()}
            file.run(workspace, [_layer(surface, error)])
            progress.note(f"Level {surface.level} is within {error:g} m of every sample.")

        return Plan(
            [tiling, file],
            run,
            output_bytes=BYTES_PER_TILE * count,
            files=count,
            folders=1,
            requests=count * requests_to_write(destination),
        )

    return exporting(raster, destination, plan, companions=[FOLDER])


@dataclass(frozen=True)
class _Meshes:
    surface: Surface
    staging: Location
    heights: tuple[float, float]
    """The range of the whole terrain."""

    def __call__(
        self, level: int, rows: range, columns: range, nodes: Array
    ) -> tuple[float, dict[str, str]]:
        """Write a block's tiles. Return their error at the finest level, and their fingerprints."""
        cell, is_finest = math.pi / (CELLS << level), level == self.surface.level
        tolerance, reach = levels.allowance(self.surface, *self.heights), (math.inf, -math.inf)
        if not is_finest:
            tolerance = COARSE_ERROR_IN_CELLS * cell * RADIUS
            # A terrain may fall between a level's nodes, and CesiumJS would then not look for it.
            if max(map(len, levels.tiles_of(self.surface, level))) <= 2:
                reach = self.heights
        sag, crcs = SAG_WEIGHT * RADIUS * cell**2 / 2, {}
        for (i, row), (j, column) in product(enumerate(rows), enumerate(columns)):
            heights = nodes[i * CELLS :, j * CELLS :][: CELLS + 3, : CELLS + 3].copy()
            mesh = triangulated(heights[1:-1, 1:-1], tolerance, sag)
            corner = column * CELLS * cell - math.pi, math.pi / 2 - row * CELLS * cell
            path = TILES.format(z=level, x=column, y=(1 << level) - 1 - row)
            parts = quantized_mesh.encode(heights, *mesh, corner, cell, reach)
            (self.staging / path).write(*parts)
            crcs[path] = crc_of(parts)
        rounding = float(nodes.max() - nodes.min()) / quantized_mesh.LAST / 2
        return tolerance + rounding if is_finest else 0.0, crcs


def _layer(surface: Surface, error: float) -> bytes:
    available = []
    for level in range(surface.level + 1):
        (rows, columns), last = levels.tiles_of(surface, level), (1 << level) - 1
        ends = columns[0], last - rows[-1], columns[-1], last - rows[0]
        available.append([dict(zip(("startX", "startY", "endX", "endY"), ends, strict=True))])
    layer = {
        "tilejson": "2.1.0",
        "format": "quantized-mesh-1.0",
        "version": "1.0.0",
        "scheme": "tms",
        "projection": "EPSG:4326",
        "tiles": [TILES],
        "extensions": ["octvertexnormals"],
        "bounds": surface.bounds,
        "minzoom": 0,
        "maxzoom": surface.level,
        "available": available,
        "height_error": error,
    }
    return json.dumps(layer).encode()
