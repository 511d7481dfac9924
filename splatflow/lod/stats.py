"""The statistics of an asset as a lazy xarray Dataset."""

from collections.abc import Iterable
from numbers import Integral
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr

from splatflow.core.errors import SplatflowError
from splatflow.engine.resources import Resources
from splatflow.engine.runner import Runner
from splatflow.lod.measure.figures import LEVEL_ROW, TILE_ROW
from splatflow.lod.measure.survey import access_to, find_root, survey
from splatflow.lod.measure.tables import declared_columns, level_columns, measured_columns
from splatflow.storage.location import PathLike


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
        source: Path or URL of a 3D Tiles tileset, a glTF or GLB file, a Cogs ``.asset``, or the
            ``lod-meta.json`` of streamed SOG.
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
    if tiles_per_task is not None and not (
        isinstance(tiles_per_task, Integral) and tiles_per_task > 0
    ):
        raise SplatflowError(f"tiles_per_task must be 1 or more, not {tiles_per_task!r}.")
    root = find_root(source)
    access = access_to(root, allow_hosts, allow_local_files)
    with Runner(resources, inputs=[access.root]) as runner:
        plan = survey(access, runner, tiles_per_task)
    hierarchy = plan.hierarchy
    levels = _lazy_rows(plan.levels, hierarchy.levels, LEVEL_ROW)
    blocks = zip(plan.blocks, plan.block_sizes, strict=True)
    rows = da.concatenate([_lazy_rows(block, size, TILE_ROW) for block, size in blocks])
    tiles = {
        name: da.from_array(np.ascontiguousarray(column), chunks=rows.chunks, name=False)
        for name, column in declared_columns(hierarchy).items()
    } | measured_columns(hierarchy.kind, rows)
    stats = xr.Dataset(
        {name: ("level", column) for name, column in level_columns(hierarchy.kind, levels).items()}
        | {f"tile_{name}": (("tile", "axis")[: c.ndim], c) for name, c in tiles.items()},
        coords={"level": np.arange(hierarchy.levels)},
        attrs={"source": hierarchy.name, "format": hierarchy.kind},
    )
    stats.encoding["resources"] = resources
    return stats


def _lazy_rows(delayed: Any, count: int, dtype: np.dtype[np.void]) -> Any:
    return da.from_delayed(delayed, (count,), meta=np.empty(0, dtype))
