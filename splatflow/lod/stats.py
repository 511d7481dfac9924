"""The statistics of an asset as a lazy xarray Dataset."""

import uuid
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from operator import itemgetter
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr

from splatflow.core.arguments import whole_number
from splatflow.core.resources import Resources
from splatflow.core.sizes import slices
from splatflow.engine.workspace.workspace import Workspace
from splatflow.lod.measure.figures import LEVEL_ROW, TILE_ROW
from splatflow.lod.measure.survey import find_root, merged_levels, survey
from splatflow.lod.measure.tables import declared_columns, level_columns, measured_columns
from splatflow.lod.sources.files import Access
from splatflow.storage.address import PathLike

# Every column of the table costs a task for each block, so blocks are much larger than batches.
BATCHES_PER_BLOCK = 64


def lod_stats(
    source: PathLike,
    *,
    resources: Resources | None = None,
    allow_hosts: Iterable[str] = (),
    allow_local_files: bool = False,
    tiles_per_task: int | None = None,
) -> xr.Dataset:
    """Return an asset's figures over `level`, coarsest first, and as `tile_*` over `tile`.

    The hierarchy is read now, and the geometry when the result is computed. Lengths and areas are
    in world space, in the asset's units (metres in 3D Tiles and glTF).

    Args:
        source: Path or URL of a 3D Tiles tileset, a glTF or GLB file, a Cogs ``.asset``, the
            ``lod-meta.json`` of streamed SOG, or Spark's ``.rad``.
        resources: The memory that reading may take. `check_lod` also computes with them.
        allow_hosts: Other hosts that the asset may refer to, or ``"*"`` for any.
        allow_local_files: Whether a remote asset may refer to files on this machine.
        tiles_per_task: Tiles in one dask task; by default up to 512.

    >>> import tempfile, splatflow as sf
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     land = sf.heightfield(257, 257, seed=1, domain=sf.Domain(0, 100, step=1))
    ...     _ = sf.write_terrain(land, f"{folder}/tileset.json")
    ...     stats = sf.lod_stats(f"{folder}/tileset.json").compute()
    >>> int(stats.node_count[0]), bool(stats.triangle_count[1] > stats.triangle_count[0])
    (1, True)
    """
    if tiles_per_task is not None:
        whole_number("tiles_per_task", tiles_per_task, 1)
    root = find_root(source)
    access = Access.to(root, allow_hosts, allow_local_files)
    with Workspace(resources, inputs=[access.root]) as workspace:
        found = survey(access, workspace.context, tiles_per_task)
    hierarchy, boxed = found.hierarchy, np.empty(len(found.batches), object)
    boxed[:] = found.batches
    # The files may change between two calls, so no two calls share a key.
    name = uuid.uuid4().hex
    measured = _by_groups(
        _measured, da.from_array(boxed, 1, name=f"batches-{name}"), f"measure-{name}"
    )
    tallies = _by_groups(_tallies, measured, f"tallies-{name}")
    merge = partial(merged_levels, hierarchy.levels)
    levels = _by_groups(
        merge, tallies.rechunk(-1, method="tasks"), f"levels-{name}", [hierarchy.levels], LEVEL_ROW
    )
    sizes = [*map(sum, slices(found.sizes, BATCHES_PER_BLOCK))]
    blocks = measured.rechunk(BATCHES_PER_BLOCK, method="tasks")
    rows = _by_groups(_rows, blocks, f"tiles-{name}", sizes, TILE_ROW)
    tiles = {
        name: da.from_array(
            np.ascontiguousarray(column), chunks=(*rows.chunks, *column.shape[1:]), name=False
        )
        for name, column in declared_columns(hierarchy).items()
    } | measured_columns(hierarchy.kind, _fields(rows))
    stats = xr.Dataset(
        {
            name: ("level", column)
            for name, column in level_columns(hierarchy.kind, _fields(levels)).items()
        }
        | {f"tile_{name}": (("tile", "axis")[: c.ndim], c) for name, c in tiles.items()},
        coords={"level": np.arange(hierarchy.levels)},
        attrs={"source": hierarchy.name, "format": hierarchy.kind},
    )
    stats.encoding["resources"] = resources
    return stats


def _by_groups(
    function: Callable[[Any], Any],
    items: Any,
    name: str,
    sizes: Sequence[int] = (),
    dtype: Any = object,
) -> Any:
    """Map each block of objects to one of `sizes` rows, by default as long as it was."""
    chunks = {0: tuple(sizes)} if sizes else None
    return da.blockwise(
        function, (0,), items, (0,), adjust_chunks=chunks, token=name, meta=np.empty(0, dtype)
    )


def _fields(rows: Any) -> dict[str, Any]:
    """Not `rows[name]`, which dask's query planning lacks."""
    columns = {}
    for name, (kind, _) in rows.dtype.fields.items():
        sides, meta = dict(enumerate(kind.shape, 1)), np.empty((0, *kind.shape), kind.base)
        columns[name] = da.blockwise(
            itemgetter(name), (0, *sides), rows, (0,), new_axes=sides, meta=meta
        )
    return columns


def _measured(batch: Any) -> Any:
    boxed = np.empty(1, object)
    boxed[0] = batch[0]()
    return boxed


def _tallies(measured: Any) -> Any:
    return np.array([measured[0].tallies], object)


def _rows(measured: Any) -> Any:
    return np.concatenate([batch.parcel.rows for batch in measured])
