"""Write terrain as a zarr store: the variable `height` and its coordinates."""

import math
import re
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import xarray as xr

from splatflow.core.sizes import round_up
from splatflow.core.written import Written
from splatflow.engine.calls import Call
from splatflow.engine.job import Job
from splatflow.engine.plan import Plan, PlanContext, Stage
from splatflow.engine.workspace.workspace import Workspace
from splatflow.storage.location import Location
from splatflow.storage.requests import requests_to_write
from splatflow.storage.shards import ArraySpec, Index
from splatflow.storage.store import finish_store, write_shard
from splatflow.terrain.exports.job import exporting
from splatflow.terrain.exports.layers import NO_LAYERS, Layers
from splatflow.terrain.heights import Raster, Terrain
from splatflow.terrain.layers import UNITS, Layer
from splatflow.terrain.placement import crs_of, positions
from splatflow.terrain.scratch_raster import Cast, Heights
from splatflow.terrain.sources.model import HeightFacts
from splatflow.terrain.sources.store import KIND

SHARD_SIDE, LAYER_SHARD_SIDE, CHUNK_SIDE = 2048, 1024, 512
COORDINATE_SHARD, COORDINATE_CHUNK = 2**20, 2**16
# xarray would apply these to heights that are already unpacked, or look for what is not stored.
DECODING_ATTRIBUTES = ("scale_factor", "add_offset", "missing_value", "coordinates", "grid_mapping")


def write(
    field: xr.DataArray, destination: Location, layers: Layers = NO_LAYERS, fill_voids: bool = False
) -> Job[Written]:
    dims = tuple(map(str, field.dims))
    if len({*dims} - {"height", "component", *layers.names}) < 2 or not all(
        re.fullmatch(r"[A-Za-z]\w*", dim) for dim in dims
    ):
        dims = ("y", "x")
    chunk = tuple(min(side, CHUNK_SIDE) for side in field.shape)
    shard = tuple(min(round_up(n, c), SHARD_SIDE) for n, c in zip(field.shape, chunk, strict=True))
    raster = Raster(field, always_staged=bool(layers.names), keep_voids=True, fill_voids=fill_voids)
    widest = ArraySpec("height", dims, field.shape, raster.widest_dtype.name, shard, chunk, "zstd")
    beside = [_layer_spec(widest, layer) for layer in layers.of_field(field)]
    axes = {
        name: (_coordinate_spec(name, values, field[dim].attrs), values)
        for dim, name in zip(field.dims, dims, strict=True)
        if (values := positions(field, dim)) is not None
    }

    def writing(spec: ArraySpec, context: PlanContext) -> Stage:
        shards, itemsize = range(math.prod(spec.grid)), np.dtype(spec.dtype).itemsize
        size = math.prod(spec.shard) * itemsize
        # Heights compress to about 0.6 of their size.
        requests = len(shards) * requests_to_write(destination, size * 6 // 10)
        windows = (shard_window(spec, index) for index in np.ndindex(spec.grid))
        requests += raster.requests(context, windows)
        task_bytes = 3 * size + math.prod(shard) + raster.read_bytes
        return Stage("Writing", shards, task_bytes, requests=requests)

    def plan(context: PlanContext) -> Plan[None]:
        specs = [widest, *beside]
        stages = [writing(spec, context) for spec in specs]
        others = 2 + len(specs) + sum(1 + axis.grid[0] for axis, _ in axes.values())
        return Plan(
            stages,
            partial(run, stages),
            output_bytes=sum(math.prod(n.shape) * np.dtype(n.dtype).itemsize for n in specs),
            files=sum(len(stage.tasks) for stage in stages) + others,
            requests=others * requests_to_write(destination),
        )

    def run(stages: list[Stage], workspace: Workspace, terrain: Terrain) -> None:
        root, survey = workspace.staged(destination), terrain.survey
        dtype = raster.widest_dtype if survey.voids or not survey.whole else raster.dtype
        spec = replace(widest, dtype=dtype.name, attrs={})
        written = workspace.run(stages[0], partial(Call, _write, terrain.heights, root, spec))
        sums, facts = zip(*written, strict=True)
        left_out = (*DECODING_ATTRIBUTES, *(() if terrain.domain else ("domain",)))
        spec.attrs.update({k: v for k, v in field.attrs.items() if k not in left_out})
        if crs := crs_of(field):
            spec.attrs["crs"] = crs
        checksums = {"height": list(sums)}
        for name, (axis, places) in axes.items():
            parts = np.split(places, range(axis.shard[0], places.size, axis.shard[0]))
            checksums[name] = [
                write_shard(root, axis, (at,), part) for at, part in enumerate(parts)
            ]
        for layer, stage in zip(beside, stages[1:], strict=True):
            values = Cast(terrain.layers[layer.name], np.dtype(layer.dtype))
            checksums[layer.name] = workspace.run(
                stage, partial(Call, _write_layer, values, root, layer)
            )
        specs = [spec, *(axis for axis, _ in axes.values()), *beside]
        details = sum(facts, HeightFacts()).details()
        finish_store(root, KIND, specs, checksums, attrs=spec.attrs, details=details)

    return exporting(raster, destination, plan, layers)


def _coordinate_spec(name: str, values: Any, attrs: dict[Any, Any]) -> ArraySpec:
    chunk = min(values.size, COORDINATE_CHUNK)
    shard = min(round_up(values.size, chunk), COORDINATE_SHARD)
    kept = {key: value for key, value in attrs.items() if key not in DECODING_ATTRIBUTES}
    return ArraySpec(
        name, (name,), values.shape, values.dtype.name, (shard,), (chunk,), "zstd", kept
    )


def _layer_spec(heights: ArraySpec, layer: Layer) -> ArraySpec:
    extra = (len(layer.bands),) * (len(layer.bands) > 1)
    return ArraySpec(
        layer.name,
        heights.dims + ("component",) * len(extra),
        heights.shape + extra,
        "uint8" if layer.dtype.kind == "b" else layer.dtype.name,
        tuple(min(side, LAYER_SHARD_SIDE) for side in heights.shard) + extra,
        heights.chunk + extra,
        "zstd",
        {"units": UNITS[layer.name]} if layer.name in UNITS else {},
    )


def shard_window(spec: ArraySpec, index: Index) -> tuple[range, range]:
    top, left, *_ = (at * side for at, side in zip(index, spec.shard, strict=True))
    rows, columns, *_ = spec.shape_at(index)
    return range(top, top + rows), range(left, left + columns)


def _write(
    heights: Heights, root: Location, spec: ArraySpec, number: int
) -> tuple[int, HeightFacts]:
    index = divmod(number, spec.grid[1])
    values = heights.read(*shard_window(spec, index))
    return write_shard(root, spec, index, values), HeightFacts.of(values)


def _write_layer(layer: Heights, root: Location, spec: ArraySpec, number: int) -> int:
    index = (*divmod(number, spec.grid[1]), 0)[: len(spec.shape)]
    return write_shard(root, spec, index, layer.read(*shard_window(spec, index)))
