"""An orthophoto or a surface model as a cloud-optimized GeoTIFF."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from splatflow.core.errors import SplatflowError, require
from splatflow.core.written import Written
from splatflow.engine.calls import Call
from splatflow.engine.job import Job
from splatflow.engine.plan import Plan, PlanContext, Stage, surveyed
from splatflow.engine.workspace.workspace import Workspace
from splatflow.place.crs import parsed
from splatflow.splats.cloud import Cloud
from splatflow.splats.edits.turning import in_world_axes
from splatflow.splats.maps import bands
from splatflow.splats.maps.grids import labelled
from splatflow.splats.maps.sheet import MapGrid, MapRequest
from splatflow.splats.render.drawing import Mosaic, drawing
from splatflow.splats.render.framing import whereabouts
from splatflow.splats.scene.sample import Sample
from splatflow.storage.location import Location
from splatflow.storage.requests import requests_to_write
from splatflow.terrain.exports.geotiff import GDAL_BYTES, LEAST_BYTES, THREAD_BYTES, _encode
from splatflow.terrain.placement import Axis, placement_of

_PIXEL_BYTES = 4


def write(
    cloud: Cloud,
    destination: Location,
    pixel_size: float | None = None,
    bounds: Any = None,
    surface: bool = False,
) -> Job[Written]:
    require("rasterio", "geotiff", "Writing a GeoTIFF")
    if crs := cloud.attrs.get("crs"):
        parsed(str(crs))
    cloud = in_world_axes(cloud)
    request = MapRequest.of(cloud, pixel_size, bounds)

    def writing(context: PlanContext, found: tuple[MapGrid, Sample] | None) -> Plan[Written]:
        sheet, sample = found or (request.stand_in(cloud), None)
        develop = partial(bands.heights, sheet.datum) if surface else bands.colours
        picturing = drawing(cloud, [sheet.camera], sample, develop, context, sheet.stencil)
        file = encoding(sheet, cloud, destination, "height" if surface else None, context)

        def run(workspace: Workspace) -> Written:
            (patches,) = picturing.run(workspace)
            if sample and not patches:
                raise SplatflowError(f"No splat shows in this map. {whereabouts(cloud, sample)}")
            file.run(workspace, Mosaic(patches, develop))
            return Written(path="", count=sheet.camera.width * sheet.camera.height, bytes=0)

        return Plan([picturing, file], run)

    def plan(context: PlanContext) -> Plan[Written]:
        return surveyed(request.plan(cloud, context), partial(writing, context))

    identity = cloud.kept_blocks(cloud.variables).name
    return Job(plan, identity=identity, inputs=cloud.inputs, destination=destination)


def encoding(
    sheet: MapGrid, cloud: Cloud, destination: Location, band: str | None, context: PlanContext
) -> Plan[None]:
    """Plan the file of one `band` of floats, or else of colours. `run` also takes a `Mosaic`."""
    camera, budget, step = sheet.camera, context.budget, sheet.pixel_size
    size = camera.width * camera.height * _PIXEL_BYTES * 4 // 3
    spare = (budget.most_bytes - GDAL_BYTES) // THREAD_BYTES
    threads = 1 if context.on_cluster else max(1, min(budget.slots, spare))
    stage = Stage(
        "Encoding",
        [None],
        min(GDAL_BYTES + threads * THREAD_BYTES, LEAST_BYTES + 12 * size),
        # A plain copy for GDAL to read, and the overviews that it makes beside it.
        scratch_bytes=size * (1 if destination.is_local else 2),
        requests=requests_to_write(destination, size // 2),
        purpose="encoding a GeoTIFF",
    )

    def run(workspace: Workspace, mosaic: Mosaic, tags: dict[str, str] | None = None) -> None:
        profile: dict[str, Any] = {"dtype": "uint8", "bands": bands.COLOURS}
        if band:
            profile = {"dtype": "float32", "bands": (band,), "nodata": np.nan}
        profile |= {"width": camera.width, "height": camera.height}
        grid = labelled(np.broadcast_to(0, (camera.height, camera.width)), sheet, cloud)
        # Steps that are worked out from the coordinates would be off in their last digits.
        x, y = Axis(sheet.west + step / 2, step), Axis(sheet.north - step / 2, -step)
        placement = replace(placement_of(grid), x=x, y=y)
        places = workspace.folder("gdal"), workspace.staged(destination)
        call = Call(_encode, mosaic, profile, placement, tags or {}, threads, *places)
        workspace.run(stage, lambda _: call)

    return Plan([stage], run, output_bytes=size, files=1)
