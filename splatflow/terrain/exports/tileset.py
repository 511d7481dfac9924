"""Terrain as a 3D Tiles 1.1 pyramid of glTF meshes."""

import math
from dataclasses import replace

import numpy as np
import xarray as xr

from splatflow.core import progress
from splatflow.core.arguments import choice, whole_number
from splatflow.core.errors import SplatflowError, require
from splatflow.core.sizes import MB, batches
from splatflow.core.written import Written
from splatflow.engine.calls import Call
from splatflow.engine.job import Job
from splatflow.engine.plan import Plan, PlanContext, Stage
from splatflow.engine.workspace.joining import joining
from splatflow.engine.workspace.workspace import Workspace
from splatflow.lod.rules import AUDIT_FILES, LodRules, rules_asked_by
from splatflow.lod.tileset_json import tileset_pieces
from splatflow.place.route import checked_offset
from splatflow.storage.location import Location
from splatflow.storage.pieces import Piece, Span
from splatflow.storage.requests import requests_to_write
from splatflow.terrain.exports import regions
from splatflow.terrain.exports.ground import ground_of
from splatflow.terrain.exports.job import exporting
from splatflow.terrain.exports.pyramid import SIMPLIFYING_ERROR_IN_CELLS, Measures, Pyramid, TileKey
from splatflow.terrain.exports.regions import LevelGroup, following_edges
from splatflow.terrain.heights import Raster, Terrain
from splatflow.terrain.noise.world import recipe_of
from splatflow.terrain.placement import check_on_earth, placement_of
from splatflow.terrain.relief import ColourScale
from splatflow.terrain.scratch_raster import Heights, ScratchRaster

DEFAULT_TILE_SIZE, LEAST_TILE_SIZE, MOST_TILE_SIZE = 129, 17, 257
REGION_CELLS = 1024
MOST_LEVELS_PER_GROUP = 4
JSON_BYTES_PER_TILE = 210
LEAST_ERROR_IN_EXTENTS = 2.0**-18  # Vertices are float32.
MOST_COMPACT_BYTES_PER_VERTEX = 10

Listings = dict[TileKey, Span]


def write(
    field: xr.DataArray,
    destination: Location,
    tile_size: int = DEFAULT_TILE_SIZE,
    statistics: bool | LodRules = False,
    fill_voids: bool = False,
    compact: bool = False,
    height_offset: float | None = None,
) -> Job[Written]:
    (rows, columns), rules = field.shape, rules_asked_by(statistics)
    if min(rows, columns) < 2:
        raise SplatflowError(
            f"{destination} needs at least 2x2 samples to make a mesh, not {columns}x{rows}."
        )
    size = whole_number("A tileset's tile_size", tile_size, LEAST_TILE_SIZE, MOST_TILE_SIZE)
    if choice("value for compact", compact, (False, True)):
        require("DracoPy", "meshes", "A compact tileset")
    check_on_earth(field, projected=True)
    raster = Raster(field, fill_voids=fill_voids)
    ground = ground_of(placement_of(field), checked_offset(height_offset))
    pyramid = Pyramid((rows - 1, columns - 1), size - 1, ground)

    def plan(context: PlanContext) -> Plan[None]:
        meshing, levels = _meshing(raster, pyramid, destination, context), range(pyramid.top + 1)
        tiles = sum(math.prod(pyramid.grid(level)) for level in levels)
        listings = len(meshing.stages()[0].tasks)
        file = joining(destination, JSON_BYTES_PER_TILE * tiles, listings, context)
        audits = []
        if rules:
            from splatflow.lod.audit import audit_plan

            audits.append(audit_plan(destination, rules, None, tiles, context))

        def run(workspace: Workspace, terrain: Terrain) -> None:
            built = replace(pyramid, leaf_error=_leaf_error(pyramid, terrain) if compact else 0)
            file.run(workspace, _json(field, built, *meshing.run(workspace, built, terrain)))
            for audit in audits:
                progress.show(audit.run(workspace).text())

        meshes = sum(_level_bytes(pyramid, level, compact) for level in levels)
        requests = tiles * requests_to_write(destination)
        return Plan(
            [meshing, file, *audits],
            run,
            output_bytes=meshes,
            files=tiles,
            folders=1,
            requests=requests,
        )

    companions = ["tiles", *(AUDIT_FILES if rules else ())]
    return exporting(raster, destination, plan, companions=companions)


def _meshing(
    raster: Raster, pyramid: Pyramid, destination: Location, context: PlanContext
) -> Plan[tuple[Measures, Listings]]:
    """Plan a stage for each group of levels. Its result is the measures, and each region's JSON."""
    levels = min((REGION_CELLS // pyramid.tile_cells).bit_length(), MOST_LEVELS_PER_GROUP)
    groups = [(at.start, at.stop - 1) for at in batches(pyramid.top + 1, levels)]
    metres = pyramid.ground.place.frame.units.up
    side = (pyramid.tile_cells << levels) * 3 // 4 + 64  # a region that a sliver has joined
    task_bytes = 16 * math.prod(min(side, samples) for samples in raster.field.shape)
    task_bytes += 8 * MB + 700 * pyramid.tile_cells**2 + raster.read_bytes
    first, *later = (
        Stage("Coarsening" if base else "Meshing", range(math.prod(pyramid.grid(top))), task_bytes)
        for base, top in groups
    )

    def run(workspace: Workspace, built: Pyramid, terrain: Terrain) -> tuple[Measures, Listings]:
        scale = ColourScale(*sorted(end * metres for end in terrain.survey[:2]))
        staging = workspace.staged(destination).parent

        def group(heights: Heights, base: int, top: int) -> LevelGroup:
            following, unit = None, 1 if base else metres
            if top < pyramid.top:
                rows, columns = (following_edges(n, pyramid.tile_cells, top) for n in pyramid.cells)
                following = ScratchRaster(workspace.folder("vertices"), rows, columns)
            return LevelGroup(built, base, top, heights, following, staging, scale, unit)

        below, folder = group(terrain.heights, *groups[0]), workspace.folder("listings")
        tiles = pyramid.tiles(below.top)
        calls = [Call(regions.write_leaves, below, at, folder / f"{at.i}-{at.j}") for at in tiles]
        spans, deviations, low, high = zip(*workspace.run(replace(first, tasks=calls)), strict=True)
        grid = pyramid.grid(below.top)
        measures = Measures(
            TileKey(below.top, 0, 0),
            np.transpose(deviations).reshape(-1, *grid),
            np.reshape(low, grid),
            np.reshape(high, grid),
        )
        for stage, (base, top) in zip(later, groups[1:], strict=True):
            assert below.following
            below = group(below.following, base, top)
            calls = [Call(regions.write_parents, below, measures, at) for at in pyramid.tiles(top)]
            workspace.run(replace(stage, tasks=calls))
        return measures, dict(zip(tiles, spans, strict=True))

    # A region writes its listing and its coarsest vertices, which the group above reads once.
    requests = len(first.tasks) * (1 + 2 * bool(later)) * requests_to_write(context.scratch)
    requests += raster.requests(context, regions.windows_read(pyramid, groups[0][1]))
    scratch_bytes = 10 * raster.field.size // 4**levels + 400 * math.prod(pyramid.grid(0))
    return Plan([first, *later], run, scratch_bytes=scratch_bytes, requests=requests)


def _json(
    field: xr.DataArray, pyramid: Pyramid, measures: Measures, spans: Listings
) -> list[Piece]:
    root, recipe = TileKey(pyramid.top, 0, 0), recipe_of(field.attrs)
    own, _, low, high = measures.bounds(pyramid, root)
    # What leaving out the whole terrain would cost.
    error = max(pyramid.ground.cell * max(pyramid.cells), high - low, 2 * own)
    tiles = regions.tile_json(pyramid, measures, root, spans.get)
    return tileset_pieces(
        tiles, error, pyramid.ground.to_earth, {"recipe": recipe} if recipe else {}
    )


def _leaf_error(pyramid: Pyramid, terrain: Terrain) -> float:
    """Return one step of the heights, or less where that would flatten them."""
    (low, high, whole, *_), ground = terrain.survey, pyramid.ground
    step = terrain.domain.step if terrain.domain else 1 if whole else (high - low) / (2**16 - 1)
    metres = abs(ground.place.frame.units.up)
    extent = max(2 * pyramid.tile_cells * ground.cell, (high - low) * metres)
    error = min(step * metres, SIMPLIFYING_ERROR_IN_CELLS * ground.cell)
    return max(error, LEAST_ERROR_IN_EXTENTS * extent)


def _level_bytes(pyramid: Pyramid, level: int, compact: bool) -> int:
    down, across = pyramid.grid(level)
    # Each tile repeats its neighbours' edge, and has a skirt on either side.
    rows, columns = (
        (n >> level) + 1 + 3 * t for n, t in zip(pyramid.cells, (down, across), strict=True)
    )
    index_bytes = 2 if pyramid.tile_cells <= 168 else 4
    vertex_bytes = MOST_COMPACT_BYTES_PER_VERTEX if compact else 24 + 6 * index_bytes
    return rows * columns * vertex_bytes + 4096 * down * across
