"""Write terrain as a zarr store: the variable `height` and its coordinates."""

import math
import re
import uuid
from functools import partial
from typing import Any

import numpy as np
import xarray as xr

from splatflow.core.sizes import round_up
from splatflow.core.summary import Summary
from splatflow.core.written import Written
from splatflow.engine.calls import Call
from splatflow.engine.job import Job
from splatflow.engine.plan import Plan, Setting, Stage
from splatflow.engine.workspace.workspace import Workspace
from splatflow.storage.location import Location
from splatflow.storage.requests import requests_to_write
from splatflow.storage.shards import ArraySpec
from splatflow.storage.store import finish_store, write_shard
from splatflow.terrain.exports.job import exporting
from splatflow.terrain.field import crs_of, height_type, positions
from splatflow.terrain.heights import Heights, Raster, Terrain
from splatflow.terrain.store import KIND, lazy_heights, shard_window

SHARD_SIDE, CHUNK_SIDE = 2048, 512
COORDINATE_SHARD, COORDINATE_CHUNK = 2**20, 2**16
# xarray would apply these to heights that are already unpacked, or look for what is not stored.
DECODING_ATTRIBUTES = ("scale_factor", "add_offset", "missing_value", "coordinates", "grid_mapping")


def write(field: xr.DataArray, destination: Location) -> Job[Written]:
    dims = tuple(map(str, field.dims))
    if len({*dims, "height"}) < 3 or not all(re.fullmatch(r"[A-Za-z]\w*", dim) for dim in dims):
        dims = ("y", "x")
    chunk = tuple(min(side, CHUNK_SIDE) for side in field.shape)
    shard = tuple(min(round_up(n, c), SHARD_SIDE) for n, c in zip(field.shape, chunk, strict=True))
    raster, itemsize = Raster(field), height_type(field).itemsize
    spec = ArraySpec("height", dims, field.shape, raster.dtype.name, shard, chunk, "zstd")
    axes = {
        name: (_coordinate_spec(name, values, field[dim].attrs), values)
        for dim, name in zip(field.dims, dims, strict=True)
        if (values := positions(field, dim)) is not None
    }

    def plan(setting: Setting) -> Plan[None]:
        shards, size = range(math.prod(spec.grid)), math.prod(shard) * itemsize
        # Heights compress to about 0.6 of their size.
        requests = len(shards) * requests_to_write(destination, size * 6 // 10)
        windows = (shard_window(spec, index) for index in np.ndindex(spec.grid))
        requests += raster.requests(setting, windows)
        stage = Stage("Writing", shards, 3 * size + math.prod(shard), requests=requests)
        others = 3 + sum(1 + axis.grid[0] for axis, _ in axes.values())
        return Plan(
            [stage],
            partial(run, stage),
            output_bytes=field.size * itemsize,
            files=len(shards) + others,
            requests=others * requests_to_write(destination),
        )

    def run(stage: Stage, workspace: Workspace, terrain: Terrain) -> None:
        root = workspace.staged(destination)
        written = workspace.run(stage, partial(Call, _write, terrain.heights, root, spec))
        sums, summaries, land = zip(*written, strict=True)
        left_out = (*DECODING_ATTRIBUTES, *(() if terrain.domain else ("domain",)))
        spec.attrs.update({k: v for k, v in field.attrs.items() if k not in left_out})
        if crs := crs_of(field):
            spec.attrs["crs"] = crs
        checksums = {"height": list(sums)}
        for name, (axis, values) in axes.items():
            parts = np.split(values, range(axis.shard[0], values.size, axis.shard[0]))
            checksums[name] = [
                write_shard(root, axis, (at,), part) for at, part in enumerate(parts)
            ]
        total, specs = sum(summaries, Summary()), [spec, *(axis for axis, _ in axes.values())]
        details = {"min": total.min, "max": total.max, "mean": total.mean}
        details["land_fraction"] = sum(land) / total.count
        finish_store(root, KIND, specs, checksums, attrs=spec.attrs, details=details)

    def expected(_: Location) -> xr.DataArray:
        stand_in = lazy_heights(spec, uuid.uuid4().hex, lambda _: tuple, destination)
        return field.copy(deep=False, data=stand_in)

    return exporting(raster, destination, plan, expected=expected)


def _coordinate_spec(name: str, values: Any, attrs: dict[Any, Any]) -> ArraySpec:
    chunk = min(values.size, COORDINATE_CHUNK)
    shard = min(round_up(values.size, chunk), COORDINATE_SHARD)
    kept = {key: value for key, value in attrs.items() if key not in DECODING_ATTRIBUTES}
    return ArraySpec(
        name, (name,), values.shape, values.dtype.name, (shard,), (chunk,), "zstd", kept
    )


def _write(
    heights: Heights, root: Location, spec: ArraySpec, number: int
) -> tuple[int, Summary, int]:
    index = divmod(number, spec.grid[1])
    values = heights.read(*shard_window(spec, index))
    land = int(np.count_nonzero(values > 0))
    return write_shard(root, spec, index, values), Summary.of(values), land
