"""What the terrain writers share: computing the heights, before their own stages."""

import math
import uuid
from collections.abc import Callable
from typing import Any

import xarray as xr
from dask.base import tokenize

from splatflow.core.sizes import cut
from splatflow.core.written import Written
from splatflow.engine.columns import Source
from splatflow.engine.dask_arrays import lazy_array
from splatflow.engine.job import Job
from splatflow.engine.plan import Plan, PlanContext
from splatflow.engine.workspace.workspace import Workspace
from splatflow.storage.location import Location
from splatflow.storage.requests import requests_to_read
from splatflow.terrain.exports.layers import NO_LAYERS, Layers
from splatflow.terrain.heights import Raster

OPENED_BLOCK_SIDE = 2048


def exporting(
    raster: Raster,
    destination: Location,
    then: Callable[[PlanContext], Plan[None]],
    layers: Layers = NO_LAYERS,
    **more: Any,
) -> Job[Written]:
    """Return the job of a writer whose own plan runs as `run(workspace, terrain)`."""
    field, rasters = raster.field, [raster]
    if layers.around is not None:
        rasters.append(Raster(layers.around, keep_voids=True, fill_voids=raster.fill_voids))

    def plan(context: PlanContext) -> Plan[Written]:
        computing, writing = [each.plan(context) for each in rasters], then(context)

        def run(workspace: Workspace) -> Written:
            terrains = [each.run(workspace) for each in computing]
            readers = layers.readers(raster, terrains[0].heights, terrains[-1].heights)
            writing.run(workspace, terrains[0]._replace(layers=readers))
            return Written(path="", count=field.size, bytes=0)

        return Plan([*computing, writing], run)

    grid = [(field[dim].attrs, field[dim].values) for dim in field.dims if dim in field.coords]
    # A file that xarray opened is known to dask by its name alone.
    versions = [found and found.version for found in map(Location.stat, raster.files)]
    identity = tokenize([each.name for each in rasters], versions, field.attrs, grid)

    def expected(_: Location) -> xr.DataArray:
        """Stand in for the output, which is no longer a world that tasks can generate."""
        name, blocks = uuid.uuid4().hex, tuple(cut(side, OPENED_BLOCK_SIDE) for side in field.shape)
        source = Source(
            f"height-{name}",
            (1,) * math.prod(map(len, blocks)),
            lambda _: tuple,
            dtype=raster.widest_dtype,
            inputs=[destination],
            requests=requests_to_read(destination),
        )
        return field.copy(deep=False, data=lazy_array(source, blocks))

    more |= {"identity": identity, "inputs": raster.inputs, "expected": expected}
    return Job(plan, destination=destination, **more)
