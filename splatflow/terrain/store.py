"""Terrain as a zarr store: the variable `height` and its coordinates."""

import math
import re
from typing import Any

import numpy as np
import xarray as xr

from splatflow.core.errors import SplatflowError
from splatflow.core.sizes import round_up
from splatflow.core.summary import Summary
from splatflow.engine.calls import Call
from splatflow.engine.workspace.workspace import Job
from splatflow.storage.location import Location, PathLike
from splatflow.storage.shards import ArraySpec, Index
from splatflow.storage.store import Store, finish_store, open_store, write_shard
from splatflow.terrain.exports.export import Export
from splatflow.terrain.field import crs_of, height_type, positions
from splatflow.terrain.heights import Heights, Terrain

KIND = "terrain"
SHARD_SIDE, CHUNK_SIDE = 2048, 512
COORDINATE_SHARD, COORDINATE_CHUNK = 2**20, 2**16
# xarray would apply these to heights that are already unpacked, or look for what is not stored.
DECODING_ATTRIBUTES = ("scale_factor", "add_offset", "missing_value", "coordinates", "grid_mapping")


class StoreExport(Export):
    def __init__(self, field: xr.DataArray, destination: Location) -> None:
        super().__init__(destination)
        self.field = field
        dims = tuple(map(str, field.dims))
        if len({*dims, "height"}) < 3 or not all(re.fullmatch(r"[A-Za-z]\w*", dim) for dim in dims):
            dims = ("y", "x")
        chunk = tuple(min(side, CHUNK_SIDE) for side in field.shape)
        shard = tuple(
            min(round_up(n, c), SHARD_SIDE) for n, c in zip(field.shape, chunk, strict=True)
        )
        dtype = height_type(field)
        self.spec = ArraySpec("height", dims, field.shape, dtype.name, shard, chunk, "zstd")
        self.files = math.prod(self.spec.grid)
        self.stages = {"Writing": self.files}
        self.task_bytes = math.prod(shard) * (3 * dtype.itemsize + 1)
        self.output_bytes = field.size * dtype.itemsize

    def write(self, job: Job, terrain: Terrain) -> None:
        spec = self.spec
        calls = [
            Call(_write, terrain.heights, job.staged, spec, at) for at in np.ndindex(spec.grid)
        ]
        sums, summaries, land = zip(
            *job.run("Writing", calls, task_bytes=self.task_bytes), strict=True
        )
        left_out = (*DECODING_ATTRIBUTES, *(() if terrain.domain else ("domain",)))
        spec.attrs.update({k: v for k, v in self.field.attrs.items() if k not in left_out})
        if crs := crs_of(self.field):
            spec.attrs["crs"] = crs
        specs, checksums = [spec], {"height": list(sums)}
        for dim, name in zip(self.field.dims, spec.dims, strict=True):
            if (values := positions(self.field, dim)) is not None:
                specs.append(_coordinate_spec(name, values, self.field[dim].attrs))
                step = specs[-1].shard[0]
                checksums[name] = [
                    write_shard(job.staged, specs[-1], (at,), values[at * step : (at + 1) * step])
                    for at in range(specs[-1].grid[0])
                ]
        total = sum(summaries, Summary())
        details = {
            "min": total.min,
            "max": total.max,
            "mean": total.mean,
            "land_fraction": sum(land) / total.count,
        }
        finish_store(job.staged, KIND, specs, checksums, attrs=spec.attrs, details=details)


def _coordinate_spec(name: str, values: Any, attrs: dict[Any, Any]) -> ArraySpec:
    chunk = min(values.size, COORDINATE_CHUNK)
    shard = min(round_up(values.size, chunk), COORDINATE_SHARD)
    kept = {key: value for key, value in attrs.items() if key not in DECODING_ATTRIBUTES}
    return ArraySpec(
        name, (name,), values.shape, values.dtype.name, (shard,), (chunk,), "zstd", kept
    )


def _write(
    heights: Heights, root: Location, spec: ArraySpec, index: Index
) -> tuple[int, Summary, int]:
    values = heights.read(*shard_window(spec, index))
    land = int(np.count_nonzero(values > 0))
    return write_shard(root, spec, index, values), Summary.of(values), land


def shard_window(spec: ArraySpec, index: Index) -> tuple[range, range]:
    top, left = (at * side for at, side in zip(index, spec.shard, strict=True))
    rows, columns = spec.shape_at(index)
    return range(top, top + rows), range(left, left + columns)


def open_terrain_store(path: PathLike | Location) -> Store:
    store = open_store(Location.of(path), KIND)
    height = store.specs.get("height")
    sound = (
        height is not None
        and len(set(height.dims)) == 2
        and all(
            store.specs[dim].shape == (size,)
            for dim, size in zip(height.dims, height.shape, strict=True)
            if dim in store.specs
        )
    )
    if not sound:
        raise SplatflowError(
            f"{store.root} is damaged: it has no 2D variable 'height' that fits its coordinates. "
            "Write or copy it again."
        )
    return store


def field_of(store: Store) -> xr.DataArray:
    height = store.specs["height"]
    coords = {}
    for dim in height.dims:
        if spec := store.specs.get(dim):
            values = np.concatenate([store.shard(dim, at)() for at in np.ndindex(spec.grid)])
            coords[dim] = xr.Variable(dim, values, spec.attrs)
    data = store.array("height")
    return xr.DataArray(data, dims=height.dims, coords=coords, name="height", attrs=height.attrs)


def open_terrain(path: PathLike) -> xr.DataArray:
    """Open a store that `write_terrain` made, lazily.

    `xarray.open_zarr` reads the same heights, but takes a lost shard for sea level. Here a lost
    shard is refused at once, and a damaged one when it is read.

    >>> import splatflow as sf, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     _ = sf.write_terrain(sf.heightfield(300, 200, seed=7), f"{folder}/land.zarr")
    ...     land = open_terrain(f"{folder}/land.zarr")
    >>> land.shape, land.attrs["seed"]
    ((200, 300), 7)
    """
    return field_of(open_terrain_store(path))
