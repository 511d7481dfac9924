"""Write our store: every value as it is, in shards that each know their bounds."""

import re

import numpy as np
import xarray as xr

from splatflow.core.errors import SplatflowError, warn
from splatflow.core.sizes import ceil_div
from splatflow.core.written import Written
from splatflow.engine.workspace.overwrite import MANIFEST, STORE_INDEX
from splatflow.formats.splat_values import Array
from splatflow.splats.schema import extra_variables, origin_of, splat_variables
from splatflow.splats.sort.arrange import Arrangement, Sink
from splatflow.splats.sort.records import Lossless, Rows
from splatflow.splats.sort.sizing import ZARR_CHUNK_ROWS, rows_per_block
from splatflow.splats.sources.store import KIND
from splatflow.splats.writers.common import Options, Outline, committed, surveyed_job
from splatflow.storage.location import Location
from splatflow.storage.shards import ArraySpec
from splatflow.storage.store import finish_store, write_shard

_SAFE_NAME = re.compile(r"(?!__)\w[\w .+-]{0,127}")
_ORIGIN = ArraySpec("origin", ("axis",), (3,), "float64", (3,), (3,))


def estimate(cloud: xr.Dataset, options: Options) -> tuple[Arrangement, float]:
    """Return the arrangement, and the most bytes a splat that the output takes."""
    for name in extra_variables(cloud):
        if not _SAFE_NAME.fullmatch(name) or name in (MANIFEST, STORE_INDEX.partition("/")[0]):
            raise SplatflowError(f"A store cannot hold a variable named {name!r}. Rename it.")
        if (
            cloud[name].dtype.kind not in "biuf"
            or cloud[name].dtype.itemsize > 8
            or 0 in cloud[name].shape[1:]
        ):
            raise SplatflowError(
                f"A store holds booleans and numbers, but {name!r} is {cloud[name].dtype} of shape "
                f"{cloud[name].shape}. Convert it or drop it."
            )
    layout = Lossless.of(cloud, splat_variables(cloud) + extra_variables(cloud))
    shard_rows = rows_per_block(4 * layout.words)
    widest = max(column.size for column in layout.columns.values())
    # One variable of one shard at a time: its values, its compressed chunks, and those joined.
    sink = Sink(layout, shard_rows, fixed_bytes=3 * widest * min(shard_rows, cloud.sizes["splat"]))
    return Arrangement(cloud, options.order or "morton", sink), 4 * layout.words


def outline(cloud: xr.Dataset, options: Options) -> Outline:
    sink = estimate(cloud, options)[0].sink
    shards = ceil_div(cloud.sizes["splat"], sink.granule)
    return Outline("Writing", files=(shards + 1) * len(sink.layout.variables) + 2)


def write(cloud: xr.Dataset, destination: Location, options: Options) -> Written:
    arrangement, row_bytes = estimate(cloud, options)
    layout = arrangement.sink.layout
    assert isinstance(layout, Lossless)
    with surveyed_job(cloud, arrangement, destination, options) as job:
        if lost := [
            str(name) for name in cloud.data_vars if name not in (*layout.columns, "keep", "origin")
        ]:
            warn(f"Left out {', '.join(lost)}: a store holds only variables over 'splat'.")
        job.need_space(output=arrangement.count * int(row_bytes), scratch=arrangement.scratch_bytes)
        specs = [
            ArraySpec(
                name,
                tuple(map(str, cloud[name].dims)),
                (arrangement.count, *column.shape),
                column.dtype,
                (arrangement.sink.granule, *column.shape),
                (ZARR_CHUNK_ROWS, *column.shape),
                attrs=dict(cloud[name].attrs),
            )
            for name, column in layout.columns.items()
        ]
        shards = [
            shard
            for part in arrangement.run("Writing", _write_shards, job.staged, specs)
            for shard in part
        ]
        checksums = {
            spec.name: [sums[index] for sums, _ in shards] for index, spec in enumerate(specs)
        }
        attrs = {name: value for name, value in cloud.attrs.items() if name != "coordinates"}
        if (origin := origin_of(cloud)) is not None:
            specs.append(_ORIGIN)
            checksums["origin"] = [write_shard(job.staged, _ORIGIN, (0,), np.array(origin))]
            attrs["coordinates"] = "origin"  # How xarray knows it for a coordinate.
        details = {"order": arrangement.order, "bounds": [bounds for _, bounds in shards]}
        if arrangement.morton:
            details |= arrangement.morton._asdict()
        finish_store(job.staged, KIND, specs, checksums, attrs=attrs, details=details)
        return committed(job, arrangement)


def _write_shards(
    rows: Rows, root: Location, specs: list[ArraySpec]
) -> list[tuple[list[int], list[float | None]]]:
    """Return each shard's checksums and bounds."""
    assert isinstance(rows.layout, Lossless)
    shard_rows, shards = specs[0].shard[0], []
    for start in range(0, len(rows), shard_rows):
        checksums = []
        for spec in specs:
            values = rows.layout.unpack(
                rows.records, rows.order[start : start + shard_rows], spec.name
            )
            index = ((rows.start + start) // shard_rows, *(0 for _ in spec.shape[1:]))
            checksums.append(write_shard(root, spec, index, values))
            if spec.name == "position":
                bounds = _bounds(values)
        shards.append((checksums, bounds))
    return shards


def _bounds(position: Array) -> list[float | None]:
    axes = np.ascontiguousarray(position.T)
    finite = np.isfinite(axes).all(axis=0)
    if not finite.any():
        return [None] * 6
    axes = axes if finite.all() else axes[:, finite]
    return [*axes.min(axis=1).tolist(), *axes.max(axis=1).tolist()]
