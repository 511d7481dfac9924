"""Write any 2D field of heights, in the format that the destination's name picks."""

import os
from dataclasses import dataclass
from typing import Any

import xarray as xr

from splatflow.core import arguments
from splatflow.core.errors import SplatflowError
from splatflow.core.written import Written
from splatflow.engine.dask_arrays import inputs_of
from splatflow.engine.resources import Resources
from splatflow.engine.workspace.workspace import Job
from splatflow.lod.rules import LodRules, rules_asked_by
from splatflow.storage.location import Location, PathLike
from splatflow.terrain.earth import parse_crs
from splatflow.terrain.exports.export import Export
from splatflow.terrain.exports.geotiff import GeoTiffExport
from splatflow.terrain.exports.heightmap import HeightmapExport
from splatflow.terrain.exports.tileset import TilesetExport
from splatflow.terrain.field import as_field, crs_of, cut_window
from splatflow.terrain.heights import Source
from splatflow.terrain.store import StoreExport

MAX_WRITTEN_SIDE = 2**21
FORMATS = {
    ".zarr": "store",
    ".tif": "geotiff",
    ".tiff": "geotiff",
    ".png": "heightmap",
    ".r16": "heightmap",
    ".raw": "heightmap",
}


def write_terrain(
    field: xr.DataArray,
    destination: PathLike,
    *,
    window: tuple[int, int, int, int] | None = None,
    tile_size: int | None = None,
    crs: str | None = None,
    origin: tuple[float, float] | None = None,
    statistics: bool | LodRules = False,
    resources: Resources | None = None,
    overwrite: bool = False,
) -> Written:
    """Compute a 2D array of heights and write it, whole or not at all.

    Args:
        field: Heights with rows first, chunked in any way or in memory. Its coordinates give the
            spacing; without any it is 1. NaN is refused.
        destination: A path or URL: ``.zarr``, ``.tif`` (cloud-optimized GeoTIFF), ``.png``,
            ``.r16`` or ``.raw`` (16 bits, with ``NAME.json`` beside it) or ``tileset.json``.
        window: The part to write, as (x, y, width, height) in samples.
        tile_size: Samples along a tile's side. Tiles share their edge row and column. A 16-bit
            output becomes a grid of files named like ``land_x0_y0.png``. For a tileset it is 17 to
            257, and 129 by default.
        crs: The coordinates' reference system, such as ``"EPSG:32633"``. By default, the field's.
        origin: An (easting, northing) that is added to the coordinates.
        statistics: Audit a tileset, by the default rules or by these, and write ``stats.json``
            and ``report.html`` beside it.
        resources: The memory, workers and scratch to use.
        overwrite: Replace an earlier output.

    >>> import splatflow as sf, tempfile
    >>> land = sf.heightfield(2**20, 2**20, seed=7)
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     write_terrain(land[:513, :513], f"{folder}/land.r16").count
    263169
    """
    plan = plan_terrain(
        field,
        destination,
        window=window,
        tile_size=tile_size,
        crs=crs,
        origin=origin,
        statistics=statistics,
    )
    return plan.run(resources, overwrite)


@dataclass(frozen=True)
class Plan:
    """An export whose options have been checked. Sizes are upper bounds, in bytes."""

    source: Source
    export: Export
    options: tuple[Any, ...]

    @property
    def stages(self) -> dict[str, int]:
        return self.source.stages | self.export.stages

    @property
    def task_bytes(self) -> int:
        return max(self.source.task_bytes, self.export.task_bytes)

    @property
    def scratch_bytes(self) -> int:
        return self.source.scratch_bytes + self.export.scratch_bytes

    @property
    def output_bytes(self) -> int:
        return self.export.output_bytes

    def run(self, resources: Resources | None, overwrite: bool) -> Written:
        field, export = self.source.field, self.export
        inputs = inputs_of(field)
        versions = [found and found.version for found in map(Location.stat, inputs)]
        grid = [(field[dim].attrs, field[dim].values) for dim in field.dims if dim in field.coords]
        identity = (self.source.array.name, versions, field.attrs, grid, self.options)
        with Job(
            export.destination,
            resources,
            overwrite=overwrite,
            identity=identity,
            inputs=inputs,
            companions=export.companions,
        ) as job:
            job.need_space(output=self.output_bytes, scratch=self.scratch_bytes)
            rows, columns = self.source.array.chunksize
            blocks = f"computing chunks of {columns:,}x{rows:,} samples"
            job.budget.require(export.task_bytes, f"writing {export.destination}")
            job.budget.require(self.source.task_bytes, blocks)
            export.write(job, self.source.open(job))
            size = job.commit(obsolete=export.obsolete())
        return Written(path=str(job.destination), count=field.size, bytes=size)


def format_of(name: str) -> str:
    kind = "tileset" if name == "tileset.json" else FORMATS.get(os.path.splitext(name)[1].lower())
    if kind is None:
        raise SplatflowError(
            f"The name {name!r} picks no terrain format. End it in .zarr, .tif, .png, .r16 or "
            ".raw, or write FOLDER/tileset.json."
        )
    return kind


def plan_terrain(
    field: xr.DataArray,
    destination: PathLike,
    *,
    window: tuple[int, int, int, int] | None = None,
    tile_size: int | None = None,
    crs: str | None = None,
    origin: tuple[float, float] | None = None,
    statistics: bool | LodRules = False,
) -> Plan:
    """Check the arguments of `write_terrain`, and work out its costs without touching storage."""
    location = Location.of(destination)
    kind = format_of(location.name)
    field = as_field(field)
    if window is not None:
        field = cut_window(field, window)
    if max(field.shape) > MAX_WRITTEN_SIDE:
        raise SplatflowError(
            f"{location} would be {field.shape[1]:,}x{field.shape[0]:,} samples, and the limit is "
            f"{MAX_WRITTEN_SIDE:,} a side. Write a window of it."
        )
    if crs is not None:
        field = field.assign_attrs(crs=f"EPSG:{crs}" if isinstance(crs, int) else str(crs))
    if (crs is not None or kind == "geotiff") and (named := crs_of(field)):
        parse_crs(named)
    if origin is not None:
        place = [arguments.number("origin", value) for value in arguments.pair("origin", origin)]
        field = field.assign_attrs(world_origin=place)
    rules = rules_asked_by(statistics)
    if rules and kind != "tileset":
        raise SplatflowError(f"Statistics are for a tileset.json, and {location} has no levels.")
    if tile_size is not None and kind in ("store", "geotiff"):
        raise SplatflowError(
            f"{location} is tiled inside, and takes no tile size. That is for .png, .r16, .raw "
            "and tileset.json."
        )
    export: Export
    if kind == "store":
        export = StoreExport(field, location)
    elif kind == "geotiff":
        export = GeoTiffExport(field, location)
    elif kind == "heightmap":
        export = HeightmapExport(field, location, tile_size)
    else:
        export = TilesetExport(field, location, tile_size, rules)
    # GDAL encodes in one task, so the heights are computed ahead of it, in parallel.
    return Plan(Source(field, always_staged=kind == "geotiff"), export, (tile_size, repr(rules)))
