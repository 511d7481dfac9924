"""Terrain as a 3D Tiles 1.1 pyramid of glTF meshes."""

import json
import math
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr

from splatflow.core import arguments
from splatflow.core.errors import SplatflowError
from splatflow.core.sizes import MB
from splatflow.engine.calls import Call
from splatflow.engine.workspace.workspace import Job
from splatflow.lod.names import AUDIT_FILES
from splatflow.lod.rules import LodRules
from splatflow.storage.location import Location
from splatflow.storage.pieces import Piece, Span
from splatflow.terrain.earth import tangent_plane
from splatflow.terrain.exports import regions
from splatflow.terrain.exports.export import Export
from splatflow.terrain.exports.pyramid import Measures, Pyramid, Tile
from splatflow.terrain.exports.regions import Storey
from splatflow.terrain.field import Axis, placement_of
from splatflow.terrain.heights import Heights, Parcels, Terrain
from splatflow.terrain.noise.world import recipe_of

if TYPE_CHECKING:
    from splatflow.lod.audit import Audit

DEFAULT_TILE_SIZE, LEAST_TILE_SIZE, MOST_TILE_SIZE = 129, 17, 257
REGION_CELLS = 1024
MOST_LEVELS_PER_STOREY = 4
AUDITED = "tiles/.audited"  # says that the audit files beside the tileset are of this tileset


class TilesetExport(Export):
    def __init__(
        self,
        field: xr.DataArray,
        destination: Location,
        tile_size: int | None,
        rules: LodRules | None,
    ) -> None:
        super().__init__(destination)
        rows, columns = field.shape
        if min(rows, columns) < 2:
            raise SplatflowError(
                f"{destination} needs at least 2x2 samples to make a mesh, not {columns}x{rows}."
            )
        size = DEFAULT_TILE_SIZE if tile_size is None else tile_size
        cells = (
            arguments.whole_number("A tileset's tile_size", size, LEAST_TILE_SIZE, MOST_TILE_SIZE)
            - 1
        )
        self.field, self.rules = field, rules
        self.audit: Audit | None = None
        x, y, self.to_earth = _frame(field)
        self.pyramid = pyramid = Pyramid((rows - 1, columns - 1), cells, x, y)
        levels = min((REGION_CELLS // cells).bit_length(), MOST_LEVELS_PER_STOREY)
        self.storeys = [
            (base, min(base + levels - 1, pyramid.top))
            for base in range(0, pyramid.top + 1, levels)
        ]
        tasks = [math.prod(pyramid.grid(top)) for _, top in self.storeys]
        self.stages = {"Meshing": tasks[0]} | ({"Coarsening": sum(tasks[1:])} if tasks[1:] else {})
        self.files = sum(math.prod(pyramid.grid(level)) for level in range(pyramid.top + 1))
        self.companions = ["tiles", *(AUDIT_FILES if rules else ())]
        side = (cells << levels) * 3 // 4 + 64  # a region that a sliver has joined
        self.task_bytes = 16 * min(side, rows) * min(side, columns) + 16 * MB
        self.output_bytes = sum(_level_bytes(pyramid, level) for level in range(pyramid.top + 1))
        self.scratch_bytes = 10 * field.size // 4**levels + 400 * math.prod(pyramid.grid(0))

    def write(self, job: Job, terrain: Terrain) -> None:
        pyramid = self.pyramid
        storey = self._storey(job, terrain.heights, *self.storeys[0])
        listings = {
            region: job.scratch / "listings" / f"{region.i}-{region.j}"
            for region in pyramid.tiles(storey.top)
        }
        calls = [Call(regions.write_leaves, storey, *pair) for pair in listings.items()]
        results = job.run("Meshing", calls, task_bytes=self.task_bytes)
        sizes, deviations, low, high = zip(*results, strict=True)
        grid = pyramid.grid(storey.top)
        measures = Measures(
            Tile(storey.top, 0, 0),
            np.transpose(deviations).reshape(-1, *grid),
            np.reshape(low, grid),
            np.reshape(high, grid),
        )
        for base, top in self.storeys[1:]:
            assert storey.following
            storey = self._storey(job, storey.following, base, top)
            tiles = pyramid.tiles(storey.top)
            calls = [Call(regions.write_parents, storey, tile, measures) for tile in tiles]
            job.run("Coarsening", calls, task_bytes=self.task_bytes, version=str(storey.base))
        spans = {tile: Span(listings[tile], 0, n) for tile, n in zip(listings, sizes, strict=True)}
        self._write_json(job, measures, spans)
        if self.rules:
            from splatflow.lod.audit import audit_beside

            self.audit = audit_beside(job, self.rules, AUDITED)

    def _storey(self, job: Job, heights: Heights, base: int, top: int) -> Storey:
        pyramid, following = self.pyramid, None
        if top < pyramid.top:
            rows, columns = (
                regions.following_edges(n, pyramid.tile_cells, top) for n in pyramid.cells
            )
            following = Parcels(
                job.scratch / f"level-{top + 1}", rows, columns, np.dtype(np.float64)
            )
        return Storey(pyramid, base, top, heights, following, job.staging)

    def _write_json(self, job: Job, measures: Measures, spans: dict[Tile, Span]) -> None:
        pyramid, root = self.pyramid, Tile(self.pyramid.top, 0, 0)
        facts = measures.facts(pyramid, root)
        sides = abs(pyramid.y.step) * pyramid.cells[0], abs(pyramid.x.step) * pyramid.cells[1]
        recipe = recipe_of(self.field.attrs)
        opening: dict[str, Any] = {
            "asset": {"version": "1.1"} | ({"extras": {"recipe": recipe}} if recipe else {}),
            # What leaving out the whole terrain would cost.
            "geometricError": max(*sides, facts.high - facts.low, 2 * facts.error),
            "root": {"refine": "REPLACE"} | ({"transform": self.to_earth} if self.to_earth else {}),
        }
        first, *rest = regions.tile_json(pyramid, measures, root, spans.get)
        # The root's own members follow those above, in place of its opening brace.
        first = first[1:] if isinstance(first, bytes) else Span(first.location, 1, first.size - 1)
        pieces: list[Piece] = [json.dumps(opening).encode()[:-2] + b",\n", first, *rest, b"}\n"]
        job.concatenate(pieces)

    def obsolete(self) -> list[str]:
        return [*AUDIT_FILES] if (self.destination.parent / AUDITED).exists() else []


def _frame(field: xr.DataArray) -> tuple[Axis, Axis, list[float] | None]:
    """Return the axes in the tileset's own metres, and the matrix that puts those on Earth."""
    placement, (rows, columns) = placement_of(field), field.shape
    if placement.crs:
        step_x, step_y, to_earth = tangent_plane(placement, field.shape)
    elif placement.in_degrees:
        (step_x, step_y), to_earth = placement.ground_steps(rows), None
    else:
        return placement.x, placement.y, None
    x, y = Axis(-step_x * (columns - 1) / 2, step_x), Axis(-step_y * (rows - 1) / 2, step_y)
    return x, y, to_earth


def _level_bytes(pyramid: Pyramid, level: int) -> int:
    down, across = pyramid.grid(level)
    # Each tile repeats its neighbours' edge, and has a skirt on either side.
    rows, columns = (
        (n >> level) + 1 + 3 * t for n, t in zip(pyramid.cells, (down, across), strict=True)
    )
    index_bytes = 2 if pyramid.tile_cells <= 168 else 4
    return rows * columns * (24 + 6 * index_bytes) + 4096 * down * across
