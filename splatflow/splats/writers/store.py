"""Write a zarr store: lossless, in shards whose bounding boxes are recorded."""

import re
from itertools import chain
from typing import Any

import numpy as np

from splatflow.core.errors import SplatflowError, warn
from splatflow.core.sizes import cut
from splatflow.core.written import Written
from splatflow.engine.job import Job
from splatflow.engine.plan import Plan, PlanContext
from splatflow.engine.workspace.workspace import Workspace
from splatflow.formats.splat_values import Array
from splatflow.splats.cloud import (
    DIMS,
    Cloud,
    MortonCounts,
    StoredOrder,
    rows_per_block,
)
from splatflow.splats.sort.arrange import Arrangement, Sink
from splatflow.splats.sort.morton import ORDER_VERSION
from splatflow.splats.sort.records import Lossless, Rows
from splatflow.splats.sort.sizing import ZARR_CHUNK_ROWS
from splatflow.splats.sources.store import KIND
from splatflow.storage.location import Location
from splatflow.storage.requests import requests_to_read, requests_to_write
from splatflow.storage.shards import ArraySpec
from splatflow.storage.store import finish_store, write_shard
from splatflow.storage.store_names import MANIFEST, STORE_INDEX

_SAFE_NAME = re.compile(r"(?!__)\w[\w .+-]{0,127}")
_ORIGIN = ArraySpec("origin", ("axis",), (3,), "float64", (3,), (3,))


def write(cloud: Cloud, destination: Location, order: str = "morton") -> Job[Written]:
    _check_extras(cloud)
    layout = Lossless.of(cloud.columns, list(dict.fromkeys([*cloud.variables, *cloud.columns])))
    shard_rows = rows_per_block(4 * layout.words)
    widest = max(column.size for column in layout.columns.values())
    # One variable of one shard at a time: its values, its compressed chunks, and those joined.
    sink = Sink(layout, shard_rows, fixed_bytes=3 * widest * min(shard_rows, cloud.count))
    rows = Arrangement(cloud, order, sink)

    def plan(context: PlanContext) -> Plan[Written]:
        specs = [
            ArraySpec(
                name,
                tuple(map(str, cloud.columns[name].dims)),
                (rows.count, *column.shape),
                column.dtype,
                (shard_rows, *column.shape),
                (ZARR_CHUNK_ROWS, *column.shape),
                attrs=dict(cloud.columns[name].attrs),
            )
            for name, column in layout.columns.items()
        ]
        sizes = [n * c.size for n in cut(rows.count, shard_rows) for c in layout.columns.values()]
        requests = sum(requests_to_write(destination, size) for size in sizes)
        writing, metadata = rows.ranges("Writing", requests=requests), len(specs) + 2
        metadata += 2 * (cloud.origin is not None)

        def run(workspace: Workspace) -> Written:
            others = cloud.base.dataset.data_vars if cloud.base else ()
            stored = (*DIMS, *cloud.columns, "keep", "origin")
            if lost := [str(name) for name in others if name not in stored]:
                warn(f"Left out {', '.join(lost)}: a store holds only variables over 'splat'.")
            root = workspace.staged(destination)
            shards = writing.run(workspace, _write_shards, root, specs)
            _finish(root, rows, specs, list(chain.from_iterable(shards)))
            return rows.written()

        requests = metadata * requests_to_write(destination)
        return Plan(
            [writing], run, output_bytes=sum(sizes), files=len(sizes) + metadata, requests=requests
        )

    def expected(_: Location) -> Cloud:
        morton = MortonCounts(rows.count, rows.count) if order == "morton" else None
        stored = {"requests": requests_to_read(destination), "details": StoredOrder(morton)}
        return cloud.stand_in(cut(rows.count, shard_rows), apart=True, **stored)

    return rows.job(destination, plan, expected=expected)


def _check_extras(cloud: Cloud) -> None:
    for name in cloud.extras:
        column = cloud.columns[name]
        if not _SAFE_NAME.fullmatch(name) or name in (MANIFEST, STORE_INDEX.partition("/")[0]):
            raise SplatflowError(f"A store cannot hold a variable named {name!r}. Rename it.")
        if column.dtype.kind not in "biuf" or column.dtype.itemsize > 8 or 0 in column.shape:
            raise SplatflowError(
                f"A store holds booleans and numbers, but {name!r} is {column.dtype} of shape "
                f"{(cloud.count, *column.shape)}. Convert it or drop it."
            )


def _finish(root: Location, rows: Arrangement, specs: list[ArraySpec], shards: list[Any]) -> None:
    checksums = {spec.name: [sums[at] for sums, _ in shards] for at, spec in enumerate(specs)}
    attrs = {name: value for name, value in rows.cloud.attrs.items() if name != "coordinates"}
    if (origin := rows.cloud.origin) is not None:
        specs = [*specs, _ORIGIN]
        checksums["origin"] = [write_shard(root, _ORIGIN, (0,), np.array(origin))]
        attrs["coordinates"] = "origin"  # How xarray knows it for a coordinate.
    details: dict[str, Any] = {"order": rows.order, "bounds": [bounds for _, bounds in shards]}
    details |= {**rows.morton._asdict(), "order_version": ORDER_VERSION} if rows.morton else {}
    finish_store(root, KIND, specs, checksums, attrs=attrs, details=details)


def _write_shards(
    rows: Rows, root: Location, specs: list[ArraySpec]
) -> list[tuple[list[int], list[float | None]]]:
    """Return each shard's checksums and bounds."""
    assert isinstance(rows.layout, Lossless)
    shard_rows, shards = specs[0].shard[0], []
    for start in range(0, len(rows), shard_rows):
        checksums, order = [], rows.order[start : start + shard_rows]
        for spec in specs:
            values = rows.layout.unpack(rows.records, order, [spec.name])[spec.name]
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
