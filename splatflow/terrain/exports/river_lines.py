"""The rivers of a fluvial world as GeoJSON lines, which run downstream."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

import numpy as np
import xarray as xr

from splatflow.core.arrays import Doubles, Integers
from splatflow.core.errors import SplatflowError
from splatflow.core.sizes import ceil_div
from splatflow.core.written import Written
from splatflow.engine.calls import Call
from splatflow.engine.job import Job
from splatflow.engine.plan import Plan, PlanContext, Stage
from splatflow.engine.workspace.joining import joining
from splatflow.engine.workspace.workspace import Workspace
from splatflow.place.crs import LON_LAT
from splatflow.place.route import Route
from splatflow.storage.location import Location
from splatflow.storage.pieces import Piece, Span, spilled
from splatflow.storage.requests import requests_to_write
from splatflow.terrain.exports.job import exporting
from splatflow.terrain.heights import Raster, Terrain
from splatflow.terrain.noise.recipe import FLUVIAL_PATCH_BYTES
from splatflow.terrain.noise.world import unedited_window
from splatflow.terrain.placement import Placement, placement_of
from splatflow.terrain.rivers import NOT_FLUVIAL, Rivers, rivers_of
from splatflow.terrain.scratch_raster import Heights
from splatflow.terrain.water.channels import widths_for
from splatflow.terrain.water.network import ACROSS, DOWN

BLOCK_SIDE = 512
BYTES_PER_SAMPLE = 0.5  # measured, where all is land
HEAD, TAIL = b'{"type":"FeatureCollection","features":[\n', b"\n]}\n"


def write(field: xr.DataArray, destination: Location) -> Job[Written]:
    if not (rivers := rivers_of(field)):
        raise SplatflowError(f"{NOT_FLUVIAL} Give the kind fluvial to write {destination}.")
    raster, place, route = Raster(field), placement_of(field), None
    if place.crs:
        corners = np.array([*product(*((0, side - 1) for side in field.shape))])
        route = Route.of(place.crs, LON_LAT, 0.0, _points(place, corners[:, 0], corners[:, 1]))
    cell_size, is_unedited = float(field.attrs["cell_size"]), bool(unedited_window(field))
    blocks = range(ceil_div(field.shape[0], BLOCK_SIDE) * ceil_div(field.shape[1], BLOCK_SIDE))

    def plan(context: PlanContext) -> Plan[None]:
        requests = raster.requests(context, (_block(field.shape, at) for at in blocks))
        requests += len(blocks) * requests_to_write(context.scratch)
        size = int(BYTES_PER_SAMPLE * field.size)
        stage = Stage(
            "Tracing", blocks, 2 * FLUVIAL_PATCH_BYTES, scratch_bytes=size, requests=requests
        )
        file = joining(destination, size, len(blocks), context)

        def run(workspace: Workspace, terrain: Terrain) -> None:
            tracer = _Tracer(rivers, terrain.heights, is_unedited, place, route, cell_size)
            folder, pieces = workspace.folder("lines"), list[Piece]()
            for span in workspace.run(stage, lambda at: Call(tracer.spill, folder, at)):
                pieces += [b",\n", span] if span else []
            file.run(workspace, [HEAD, *pieces[1:], TAIL])

        return Plan([stage, file], run)

    return exporting(raster, destination, plan)


def _block(shape: tuple[int, ...], number: int) -> tuple[range, range]:
    top, left = (BLOCK_SIDE * at for at in divmod(number, ceil_div(shape[1], BLOCK_SIDE)))
    return range(shape[0])[top : top + BLOCK_SIDE], range(shape[1])[left : left + BLOCK_SIDE]


def _points(place: Placement, rows: Integers, columns: Integers) -> Doubles:
    return np.stack([place.x.at(columns), place.y.at(rows), np.zeros(len(rows))], axis=1)


@dataclass(frozen=True)
class _Tracer:
    rivers: Rivers
    heights: Heights
    is_unedited: bool
    place: Placement
    route: Route | None
    cell_size: float

    def spill(self, folder: Location, number: int) -> Span | None:
        text = ",\n".join(self._features(*_block(self.place.shape, number)))
        return spilled(folder / str(number), text.encode()) if text else None

    def _features(self, rows: range, columns: range) -> Iterator[str]:
        down, across = (
            range(max(at.start - 1, 0), min(at.stop + 1, side))
            for at, side in zip((rows, columns), self.place.shape, strict=True)
        )
        heights = self.heights.read(down, across)
        if not self.is_unedited:
            self.rivers.check(heights, down.start, across.start)
        areas, links = self.rivers.courses(down, across)
        widths = widths_for(areas)
        i, j = np.nonzero(widths)
        receivers = {
            (a, b): (c, d)
            for a, b, c, d in np.stack(
                [i, j, i + DOWN[links[i, j]], j + ACROSS[links[i, j]]], 1
            ).tolist()
            if (a, b) != (c, d) and 0 <= c < len(down) and 0 <= d < len(across)
        }
        own = {(a, b) for a, b in receivers if down[a] in rows and across[b] in columns}
        for reach in _reaches(receivers, own):
            i, j = np.array(reach).T
            points = _points(self.place, down.start + i, across.start + j)
            points = self.route(points) if self.route else points
            # The last sample is the sea, or the start of a line that may be a larger river.
            properties = {
                "width": round(float(widths[reach[-2]]) * self.cell_size, 9),
                "flow": float(areas[reach[-2]]),
                "heights": np.maximum(heights[i, j], 0).round(9).tolist(),
            }
            line = {"type": "LineString", "coordinates": points[:, :2].round(9).tolist()}
            feature = {"type": "Feature", "properties": properties, "geometry": line}
            yield json.dumps(feature, separators=(",", ":"), allow_nan=False)


Sample = tuple[int, int]


def _reaches(receivers: dict[Sample, Sample], own: set[Sample]) -> Iterator[list[Sample]]:
    """Cut the links that start in `own` into paths, which end where rivers meet or leave it."""
    donors: dict[Sample, list[Sample]] = {}
    for sample, receiver in receivers.items():
        donors.setdefault(receiver, []).append(sample)
    passed = {at for at in own if len(donors.get(at, ())) == 1 and donors[at][0] in own}
    for start in sorted(own - passed):
        reach = [start, receivers[start]]
        while reach[-1] in passed:
            reach.append(receivers[reach[-1]])
        yield reach
