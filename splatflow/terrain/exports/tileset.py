"""Terrain as a 3D Tiles 1.1 pyramid of glTF meshes."""

import json
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr

from splatflow.core import progress
from splatflow.core.arguments import whole_number
from splatflow.core.errors import SplatflowError
from splatflow.core.sizes import MB, batches
from splatflow.core.written import Written
from splatflow.engine.calls import Call
from splatflow.engine.job import Job
from splatflow.engine.plan import Plan, Setting, Stage
from splatflow.engine.workspace.joining import joining
from splatflow.engine.workspace.workspace import Workspace
from splatflow.lod.names import AUDIT_FILES
from splatflow.lod.rules import LodRules, rules_asked_by
from splatflow.storage.location import Location
from splatflow.storage.pieces import Piece, Span
from splatflow.storage.requests import requests_to_write
from splatflow.terrain.earth import tangent_plane
from splatflow.terrain.exports import regions
from splatflow.terrain.exports.job import exporting
from splatflow.terrain.exports.pyramid import Measures, Pyramid, Tile
from splatflow.terrain.exports.regions import Storey, following_edges
from splatflow.terrain.field import Axis, placement_of
from splatflow.terrain.heights import Heights, Parcels, Raster, Terrain
from splatflow.terrain.noise.world import recipe_of

DEFAULT_TILE_SIZE, LEAST_TILE_SIZE, MOST_TILE_SIZE = 129, 17, 257
REGION_CELLS = 1024
MOST_LEVELS_PER_STOREY = 4
JSON_BYTES_PER_TILE = 210
AUDITED = "tiles/.audited"  # says that the audit files beside the tileset are of this tileset


def write(
    field: xr.DataArray,
    destination: Location,
    tile_size: int = DEFAULT_TILE_SIZE,
    statistics: bool | LodRules = False,
) -> Job[Written]:
    (rows, columns), rules = field.shape, rules_asked_by(statistics)
    if min(rows, columns) < 2:
        raise SplatflowError(
            f"{destination} needs at least 2x2 samples to make a mesh, not {columns}x{rows}."
        )
    size = whole_number("A tileset's tile_size", tile_size, LEAST_TILE_SIZE, MOST_TILE_SIZE)
    x, y, to_earth = _frame(field)
    raster, pyramid = Raster(field), Pyramid((rows - 1, columns - 1), size - 1, x, y)

    def plan(setting: Setting) -> Plan[None]:
        meshing, levels = _meshing(raster, pyramid, destination, setting), range(pyramid.top + 1)
        tiles = sum(math.prod(pyramid.grid(level)) for level in levels)
        listings = len(meshing.stages()[0].tasks)
        file = joining(destination, JSON_BYTES_PER_TILE * tiles, listings, setting)
        audits = []
        if rules:
            from splatflow.lod.audit import auditing

            audits.append(auditing(destination, rules, AUDITED, None, tiles, setting))

        def run(workspace: Workspace, terrain: Terrain) -> None:
            measures, spans = meshing.run(workspace, terrain.heights)
            file.run(workspace, _json(field, pyramid, to_earth, measures, spans))
            for audit in audits:
                progress.show(audit.run(workspace).text())

        meshes = sum(_level_bytes(pyramid, level) for level in levels)
        requests = tiles * requests_to_write(destination)
        return Plan(
            [meshing, file, *audits],
            run,
            output_bytes=meshes,
            files=tiles,
            folders=1,
            requests=requests,
        )

    def obsolete() -> Sequence[str]:
        return AUDIT_FILES if (destination.parent / AUDITED).exists() else ()

    companions = ["tiles", *(AUDIT_FILES if rules else ())]
    return exporting(raster, destination, plan, companions=companions, obsolete=obsolete)


def _meshing(
    raster: Raster, pyramid: Pyramid, destination: Location, setting: Setting
) -> Plan[tuple[Measures, dict[Tile, Span]]]:
    """Plan a stage for each storey. Its result is the measures, and each region's JSON."""
    levels = min((REGION_CELLS // pyramid.tile_cells).bit_length(), MOST_LEVELS_PER_STOREY)
    storeys = [(at.start, at.stop - 1) for at in batches(pyramid.top + 1, levels)]
    side = (pyramid.tile_cells << levels) * 3 // 4 + 64  # a region that a sliver has joined
    task_bytes = 16 * math.prod(min(side, samples) for samples in raster.field.shape) + 16 * MB
    first, *later = (
        Stage("Coarsening" if base else "Meshing", range(math.prod(pyramid.grid(top))), task_bytes)
        for base, top in storeys
    )

    def storey(workspace: Workspace, heights: Heights, base: int, top: int) -> Storey:
        following = None
        if top < pyramid.top:
            rows, columns = (following_edges(n, pyramid.tile_cells, top) for n in pyramid.cells)
            following = Parcels(workspace.folder("vertices"), rows, columns, np.dtype(np.float64))
        return Storey(pyramid, base, top, heights, following, workspace.staged(destination).parent)

    def run(workspace: Workspace, heights: Heights) -> tuple[Measures, dict[Tile, Span]]:
        below, folder = storey(workspace, heights, *storeys[0]), workspace.folder("listings")
        tiles = pyramid.tiles(below.top)
        calls = [Call(regions.write_leaves, below, at, folder / f"{at.i}-{at.j}") for at in tiles]
        spans, deviations, low, high = zip(*workspace.run(replace(first, tasks=calls)), strict=True)
        grid = pyramid.grid(below.top)
        measures = Measures(
            Tile(below.top, 0, 0),
            np.transpose(deviations).reshape(-1, *grid),
            np.reshape(low, grid),
            np.reshape(high, grid),
        )
        for stage, (base, top) in zip(later, storeys[1:], strict=True):
            assert below.following
            below = storey(workspace, below.following, base, top)
            calls = [Call(regions.write_parents, below, measures, at) for at in pyramid.tiles(top)]
            workspace.run(replace(stage, tasks=calls))
        return measures, dict(zip(tiles, spans, strict=True))

    # A region writes its listing and its coarsest vertices, which the storey above reads once.
    requests = len(first.tasks) * (1 + 2 * bool(later)) * requests_to_write(setting.scratch)
    requests += raster.requests(setting, regions.windows_read(pyramid, storeys[0][1]))
    scratch_bytes = 10 * raster.field.size // 4**levels + 400 * math.prod(pyramid.grid(0))
    return Plan([first, *later], run, scratch_bytes=scratch_bytes, requests=requests)


def _json(
    field: xr.DataArray,
    pyramid: Pyramid,
    to_earth: list[float] | None,
    measures: Measures,
    spans: dict[Tile, Span],
) -> list[Piece]:
    root, recipe = Tile(pyramid.top, 0, 0), recipe_of(field.attrs)
    facts = measures.facts(pyramid, root)
    sides = abs(pyramid.y.step) * pyramid.cells[0], abs(pyramid.x.step) * pyramid.cells[1]
    opening: dict[str, Any] = {
        "asset": {"version": "1.1"} | ({"extras": {"recipe": recipe}} if recipe else {}),
        # What leaving out the whole terrain would cost.
        "geometricError": max(*sides, facts.high - facts.low, 2 * facts.error),
        "root": {"refine": "REPLACE"} | ({"transform": to_earth} if to_earth else {}),
    }
    first, *rest = regions.tile_json(pyramid, measures, root, spans.get)
    # The root's own members follow those above, in place of its opening brace.
    first = first[1:] if isinstance(first, bytes) else Span(first.location, 1, first.size - 1)
    return [json.dumps(opening).encode()[:-2] + b",\n", first, *rest, b"}\n"]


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
