"""Measure what the compressed PLY's quantization does to positions."""

import numpy as np
import xarray as xr

from splatflow.core.summary import Summary
from splatflow.engine.dask_arrays import inputs_of
from splatflow.engine.resources import Resources
from splatflow.engine.runner import Runner
from splatflow.engine.workspace.folders import TemporaryScratch
from splatflow.formats.ply.compressed import decode
from splatflow.formats.ply.compressed_encode import encode
from splatflow.splats.sort.records import Rows, positions_in
from splatflow.splats.writers.packing import Packer


def position_error(cloud: xr.Dataset, order: str, resources: Resources | None = None) -> Summary:
    """Summarize the distance from each splat to where a viewer would draw it."""
    arrangement = Packer(cloud, order).arrangement
    with (
        Runner(resources, inputs=inputs_of(cloud)) as runner,
        TemporaryScratch(resources) as scratch,
    ):
        arrangement.survey(runner, scratch.folder)
        return sum(arrangement.run("Measuring", _distances), Summary())


def _distances(rows: Rows) -> Summary:
    tables, _ = encode(rows.records, rows.order.windows(), len(rows), coeffs=0)
    drawn = decode(tables)["position"]
    return Summary.of(np.linalg.norm(drawn - positions_in(rows.records)[rows.order[:]], axis=1))
