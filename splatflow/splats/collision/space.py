"""Plan the stages from a cloud to its carved tiles, which both kinds of output then encode."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from splatflow.core import progress
from splatflow.core.errors import SplatflowError
from splatflow.core.sizes import MB, ceil_div, round_up, slices
from splatflow.engine.calls import Call
from splatflow.engine.plan import Plan, PlanContext, Stage, surveyed
from splatflow.engine.workspace.workspace import Workspace
from splatflow.formats.splat_values import Array
from splatflow.splats.cloud import ENVIRONMENT
from splatflow.splats.collision import ellipsoids
from splatflow.splats.collision.carving import TileParts, carve, store_shafts
from splatflow.splats.collision.furniture import BYTES_PER_FLOOR, mark_furniture
from splatflow.splats.collision.grid import TILE, Tile, VoxelGrid, unsqueezed
from splatflow.splats.collision.reach import DEPTH, Runs, spaces
from splatflow.splats.collision.request import WalkRequest, moved
from splatflow.splats.collision.solids import solidify
from splatflow.splats.collision.start import (
    Place,
    Start,
    places_to_try,
    rooms_among,
    seed_of,
    start_in,
)
from splatflow.splats.render.framing import origin_of, point_text, whereabouts
from splatflow.splats.scan import Scan
from splatflow.splats.scene.survey import Scene
from splatflow.storage.location import Location
from splatflow.storage.pieces import Span

RIM = 4
"""The least solid around the air, in voxels."""

_TILE_BYTES, _TILES_IN_A_TASK, _TASKS_PER_SLOT = 48 * MB, 64, 8
_FEWEST_RECORDS, _MOST_RECORDS = 2**18, 2**20
_CELL_BYTES, _SORTING_BYTES, _RUN_BYTES, _SPACE_BYTES, _SHAFTS_BYTES = 8, 40, 9, 34, 48 * MB
# Upper bounds for an outline.
_SCRATCH_PER_SPLAT, _OUTLINED_TASKS = 32, range(1)
_PURPOSE = "making collision voxels"


class Carved(NamedTuple):
    grid: VoxelGrid
    tiles: dict[Tile, Span]
    """The blocks of those that have any air. All else is solid."""
    box: Array
    """The corners of the air, in voxels."""
    start: Start


class _Solids(NamedTuple):
    bits: dict[Tile, Span]
    runs: list[Span]
    run_count: int


class _Floors(NamedTuple):
    shafts: dict[Tile, list[Span]]
    box: Array
    start: Start


def in_tasks(tiles: Sequence[Any], context: PlanContext) -> list[Any]:
    step = ceil_div(len(tiles), _TASKS_PER_SLOT * context.budget.slots)
    return list(enumerate(slices(tiles, min(max(step, 1), _TILES_IN_A_TASK))))


def carving(
    request: WalkRequest, scene: Scene | None, grid: VoxelGrid | None, context: PlanContext
) -> Plan[Carved]:
    """Plan it for a scene and its grid. Without those, outline it."""
    cloud, budget = request.cloud, context.budget
    each = ellipsoids.BYTES_PER_RECORD
    held = min(max(budget.task_bytes // 3 // each, _FEWEST_RECORDS), _MOST_RECORDS, 8 * cloud.count)
    scan = Scan(cloud, [*ellipsoids.NAMES, *[ENVIRONMENT] * cloud.has(ENVIRONMENT)])
    sorting = scan.plan("Tiling", budget.slots, context, held * each, _PURPOSE)

    def sort(workspace: Workspace) -> dict[Tile, list[Span]]:
        folder = workspace.folder("ellipsoids")
        found = sorting.run(workspace, ellipsoids.spill_by_tile, grid, held, folder)
        return ellipsoids.spans_by_tile(spill for spills in found for spill in spills)

    def voxelizing(records: dict[Tile, list[Span]] | None) -> Plan[_Solids]:
        tasks = _OUTLINED_TASKS if records is None else in_tasks(list(records.items()), context)
        stage = Stage("Voxelizing", tasks, _TILE_BYTES, purpose=_PURPOSE)

        def run(workspace: Workspace) -> _Solids:
            folder = workspace.folder("solids")
            found = workspace.run(
                stage, lambda at: Call(solidify, at[1], grid, folder / str(at[0]))
            )
            bits = (span for spans, _ in found for span in spans[:-1])
            runs, count = [spans[-1] for spans, _ in found], sum(count for _, count in found)
            return _Solids(dict(zip(records or {}, bits, strict=True)), runs, count)

        return Plan([stage], run)

    def flooring(solids: _Solids | None) -> Plan[Carved]:
        cells, runs = (math.prod(grid.cells), solids.run_count) if grid and solids else (0, 0)
        # Nearly every space has a run of its own, and holes are few beside those.
        most = min(2 * runs, runs + cells) + 2**16
        space = _SPACE_BYTES + BYTES_PER_FLOOR * bool(grid and grid.pads_furniture)
        size = _CELL_BYTES * cells + max(_SORTING_BYTES * runs, _RUN_BYTES * runs + space * most)
        size += _SHAFTS_BYTES
        advice = "Or give a larger --voxel-size, or crop the scan."
        stage = Stage("Finding floors", range(1), size, purpose="finding floors", advice=advice)

        def find(workspace: Workspace) -> _Floors:
            assert scene
            assert grid
            assert solids
            places, folder = places_to_try(request, scene, grid), workspace.folder("shafts")
            aim = None if request.target is None else moved(grid.to_output, request.target[None])[0]
            call = Call(_find_floors, solids.runs, most, places, aim, grid, folder)
            found: _Floors | None = workspace.run(stage, lambda _: call)[0]
            if not found:
                raise _nowhere_to_stand(request, scene)
            return found

        def hollowing(floors: _Floors | None) -> Plan[Carved]:
            bits, shafts = (solids.bits, floors.shafts) if solids and floors else ({}, {})
            parts = [TileParts(tile, bits.get(tile), spans) for tile, spans in shafts.items()]
            tasks = in_tasks(parts, context) or _OUTLINED_TASKS
            carving = Stage("Carving", tasks, _TILE_BYTES, purpose=_PURPOSE)

            def run(workspace: Workspace) -> Carved:
                assert grid
                assert floors
                to = workspace.folder("carved")
                found = workspace.run(carving, lambda at: Call(carve, at[1], grid, to / str(at[0])))
                tiles = {tile: span for some in found for tile, span in some.items()}
                progress.note_once(f"Found {floors.start.area:,.0f} m2 of floor to walk on.")
                return Carved(grid, tiles, floors.box, floors.start)

            return Plan([carving], run)

        return surveyed(Plan([stage], find), hollowing)

    tiling = Plan([sorting], sort, scratch_bytes=_SCRATCH_PER_SPLAT * scan.rows)
    return surveyed(surveyed(tiling, voxelizing), flooring)


def enclosing_box(carved: Carved) -> Array:
    """Return corners around the air and a solid rim, in voxels. The low one is a tile's."""
    step = TILE // 8
    return np.array([(carved.box[0] - RIM) // TILE * TILE, round_up(carved.box[1] + RIM, step)])


def _find_floors(
    spans: list[Span],
    most: int,
    places: list[Place],
    target: Array | None,
    grid: VoxelGrid,
    folder: Location,
) -> _Floors | None:
    if not spans:
        return None
    runs = Runs.of(np.concatenate([unsqueezed(at, np.int32) for at in spans]).reshape(-1, 3), grid)
    seeds = [seed_of(place, runs, grid) for place in places]
    if not any(seeds) or (places[0].is_given and not seeds[0]):
        return None
    seeded = [(place, seed) for place, seed in zip(places, seeds, strict=True) if seed]
    if any(place.is_doubtful for place, _ in seeded):
        rooms = rooms_among(_flooded(runs, seeded, grid, most)[1], grid)
        seeded = [at for n, at in enumerate(seeded) if n in rooms or not at[0].is_doubtful]
    if not seeded:
        return None
    found, floors = _flooded(runs, seeded, grid, most)
    del runs
    tried = [(place, seed[1]) for place, seed in seeded]
    if grid.pads_furniture:
        mark_furniture(floors, grid)
    start = start_in(floors, tried, grid, target)
    return start and _Floors(*store_shafts(found, grid, folder), start)


def _flooded(
    runs: Runs, seeded: list[tuple[Place, tuple[int, int]]], grid: VoxelGrid, most: int
) -> tuple[Array, Array]:
    """Return all spaces, and those that are stood on."""
    found = spaces(runs, np.array([seed for _, seed in seeded], np.int64), grid, most)
    return found, found[: np.count_nonzero(found[:, DEPTH] == 0)]


def _nowhere_to_stand(request: WalkRequest, scene: Scene) -> SplatflowError:
    where = whereabouts(request.cloud, scene.sample).replace("Most", "Most splats")
    if request.eye is not None:
        return SplatflowError(
            f"A walker cannot stand at {point_text(request.eye + origin_of(request.cloud))}: no "
            f"floor with room over it lies under that. {where} Give another --eye, or none."
        )
    return SplatflowError(
        f"Cannot walk in this scan: it has no square metre of floor with 1.5 m of room over it. "
        f"{where} If that is not in metres, give --scale. If its splats are sparse, give a larger "
        "--voxel-size. Or give a point over its floor as --eye."
    )
