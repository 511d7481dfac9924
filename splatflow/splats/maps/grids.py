"""`orthophoto` and `surface_model`: lazy rasters, rendered a chunk at a time."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import xarray as xr

from splatflow.core.errors import SplatflowError
from splatflow.core.resources import Resources
from splatflow.core.sizes import cut
from splatflow.core.tokens import token
from splatflow.engine.columns import Source
from splatflow.engine.dask_arrays import lazy_array
from splatflow.engine.job import Job
from splatflow.engine.plan import Plan, PlanContext, surveyed
from splatflow.engine.workspace.workspace import Workspace
from splatflow.formats.splat_values import Array
from splatflow.splats.cloud import Cloud
from splatflow.splats.datasets import from_dataset
from splatflow.splats.edits.turning import in_world_axes
from splatflow.splats.frames import stating_up
from splatflow.splats.maps import bands
from splatflow.splats.maps.sheet import MapGrid, MapRequest
from splatflow.splats.render.bins import Strip
from splatflow.splats.render.drawing import (
    STRIP_BYTES,
    Develop,
    Footprints,
    Trim,
    drawn,
    footprints_held,
    projecting,
)
from splatflow.splats.render.framing import whereabouts
from splatflow.splats.scene.sample import Sample

_CHUNK_SIDE = 1024


def orthophoto(
    cloud: xr.Dataset,
    pixel_size: float | None = None,
    *,
    bounds: Sequence[float] | None = None,
    up: str | None = None,
    resources: Resources | None = None,
) -> xr.DataArray:
    """Return a cloud as seen from straight above, north up, as a lazy grid.

    This call projects the splats into scratch, which lasts as long as the grid. A chunk is drawn
    when it is computed. For a GeoTIFF, give `write_cloud` a name that ends in ``.tif``.

    Args:
        pixel_size: A pixel's side, in the cloud's unit; by default about that of the splats.
        bounds: (west, south, east, north) in world coordinates. By default the grid covers the
            kept splats, without far floaters. It may have 131,072 pixels a side.
        up: "x", "y", "z", or one of them after a "-". By default the cloud's own, or a guess.
        resources: The memory, workers and scratch to use. They never change a pixel.

    Returns:
        Red, green, blue and alpha as uint8 over (band, y, x). The coordinates are the middles of
        the pixels, and the attribute `crs` is the cloud's.

    >>> splatflow.orthophoto(splatflow.open_cloud("scan.ply"), 0.5, bounds=(0, 0, 30, 20)).shape
    (4, 40, 60)
    """
    return _job(False, from_dataset(cloud), pixel_size, bounds=bounds, up=up).run(resources)


def surface_model(
    cloud: xr.Dataset,
    pixel_size: float | None = None,
    *,
    bounds: Sequence[float] | None = None,
    up: str | None = None,
    resources: Resources | None = None,
) -> xr.DataArray:
    """Return the heights of what `orthophoto` shows, on the same grid, as a lazy terrain.

    A height is where the splats above it cover half of the pixel. It is NaN where all of them
    together cover less than a quarter.

    >>> splatflow.surface_model(splatflow.open_cloud("scan.ply"), 0.5, bounds=(0, 0, 30, 20)).dims
    ('y', 'x')
    """
    return surface_job(from_dataset(cloud), pixel_size, bounds=bounds, up=up).run(resources)


def labelled(values: Any, sheet: MapGrid, cloud: Cloud) -> xr.DataArray:
    """Give a grid, whose last dimensions are rows and columns, its place."""
    x, y = sheet.middles()
    attrs: dict[str, Any] = {"cell_size": sheet.pixel_size}
    attrs |= {"crs": str(crs)} if (crs := cloud.attrs.get("crs")) else {}
    return xr.DataArray(values, {"y": y, "x": x}, ("band", "y", "x")[-values.ndim :], attrs=attrs)


def _job(
    is_surface: bool,
    cloud: Cloud,
    pixel_size: float | None = None,
    *,
    bounds: Sequence[float] | None = None,
    up: str | None = None,
) -> Job[xr.DataArray]:
    cloud = in_world_axes(stating_up(cloud, up))
    request = MapRequest.of(cloud, pixel_size, bounds)
    blocks = cloud.kept_blocks(cloud.variables).name
    name = token("map", blocks, repr((request, is_surface, cloud.origin, cloud.attrs)))

    def plan(context: PlanContext) -> Plan[xr.DataArray]:
        return surveyed(request.plan(cloud, context), partial(mapping, context))

    def mapping(context: PlanContext, found: tuple[MapGrid, Sample] | None) -> Plan[xr.DataArray]:
        sheet, sample = found or (request.stand_in(cloud), None)
        projection = projecting(cloud, [sheet.camera], sample, context)

        def run(workspace: Workspace) -> xr.DataArray:
            footprints = projection.run(workspace)
            if sample and not any(run.offsets[-1] for run in footprints.runs):
                raise SplatflowError(f"No splat shows in this map. {whereabouts(cloud, sample)}")
            develop = partial(bands.heights, sheet.datum) if is_surface else bands.colours
            # Two grids of one cloud have scratch of their own, so dask must not take them for one.
            own = f"map-{token(name, footprints.folder.url)}"
            source = _source(own, footprints, develop, sheet.stencil, context)
            source = replace(
                source,
                dtype=np.dtype(np.float32 if is_surface else np.uint8),
                inputs=[*cloud.inputs, workspace.scratch],
                keeps=workspace.folders,
            )
            chunks = [cut(side, _CHUNK_SIDE) for side in (sheet.camera.height, sheet.camera.width)]
            if is_surface:
                return labelled(lazy_array(source, chunks), sheet, cloud).rename("height")
            grid = labelled(lazy_array(source, [(len(bands.COLOURS),), *chunks]), sheet, cloud)
            return grid.assign_coords(band=list(bands.COLOURS)).rename("orthophoto")

        return Plan([projection], run)

    return Job(plan, identity=name, inputs=cloud.inputs)


surface_job = partial(_job, True)


def _source(
    name: str, footprints: Footprints, develop: Develop, trim: Trim | None, context: PlanContext
) -> Source:
    count = sum(int(run.offsets[-1]) for run in footprints.runs)
    capacity = footprints_held(context.budget.task_bytes - 2 * STRIP_BYTES, count)
    squares = footprints.squares(_CHUNK_SIDE, capacity)
    return Source.of(name, [(1, partial(_chunk, strips, develop, trim)) for strips in squares])


def _chunk(strips: Sequence[Strip], develop: Develop, trim: Trim | None) -> Array:
    values = np.concatenate([develop(drawn(strip, trim)) for strip in strips]).transpose(2, 0, 1)
    return np.ascontiguousarray(values[0] if len(values) == 1 else values)
