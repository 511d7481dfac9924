"""What the terrain writers share: computing the heights, before their own stages."""

from collections.abc import Callable
from typing import Any

from dask.base import tokenize

from splatflow.core.written import Written
from splatflow.engine.job import Job
from splatflow.engine.plan import Plan, Setting
from splatflow.engine.workspace.workspace import Workspace
from splatflow.storage.location import Location
from splatflow.terrain.exports.layers import NO_LAYERS, Layers
from splatflow.terrain.heights import Raster


def exporting(
    raster: Raster,
    destination: Location,
    then: Callable[[Setting], Plan[None]],
    layers: Layers = NO_LAYERS,
    **more: Any,
) -> Job[Written]:
    """Return the job of a writer whose own plan runs as `run(workspace, terrain)`."""
    field, rasters = raster.field, [raster]
    if layers.around is not None:
        rasters.append(Raster(layers.around, keep_voids=True, fill_voids=raster.fill_voids))

    def plan(setting: Setting) -> Plan[Written]:
        computing, writing = [each.plan(setting) for each in rasters], then(setting)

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
    more.setdefault("expected", lambda _: field)
    return Job(plan, identity=identity, inputs=raster.inputs, destination=destination, **more)
