"""Terrain as a cloud-optimized GeoTIFF."""

import json
import os
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import Any
from xml.sax.saxutils import escape

import numpy as np
import xarray as xr

from splatflow.core.errors import SplatflowError, require
from splatflow.core.sizes import MB, batches, ceil_div
from splatflow.core.written import Written
from splatflow.engine.calls import Call
from splatflow.engine.job import Job
from splatflow.engine.plan import Plan, PlanContext, Stage
from splatflow.engine.workspace.workspace import Workspace
from splatflow.place.crs import epsg_code, parsed, same_crs
from splatflow.storage.location import Location
from splatflow.storage.requests import requests_to_write
from splatflow.terrain.attributes import no_data_values
from splatflow.terrain.exports.job import exporting
from splatflow.terrain.exports.layers import NO_LAYERS, Layers, layer_file
from splatflow.terrain.field import provenance
from splatflow.terrain.heights import Raster, Terrain
from splatflow.terrain.layers import UNITS
from splatflow.terrain.placement import Placement, crs_of, placement_of
from splatflow.terrain.scratch_raster import Cast, Heights
from splatflow.terrain.sources.gdal import RasterFiles, stated_crs

TILE_SIDE = 512
COG_TRAILER_BYTES = 4  # follow every tile
COLUMNS_PER_READ = 2048
CACHE_BYTES = 24 * MB
GDAL_BYTES = 130 * MB  # the library, its cache and the buffers in which it makes overviews
THREAD_BYTES = 40 * MB
LEAST_BYTES = 40 * MB  # for a terrain too small to fill those


def write(
    field: xr.DataArray, destination: Location, layers: Layers = NO_LAYERS, fill_voids: bool = False
) -> Job[Written]:
    require("rasterio", "geotiff", "Writing a GeoTIFF")
    if crs := crs_of(field):
        parsed(crs)
    # GDAL encodes in one task, so the heights are computed ahead of it, in parallel.
    raster = Raster(field, always_staged=True, keep_voids=True, fill_voids=fill_voids)
    placement, (rows, columns), beside = placement_of(field), field.shape, layers.of_field(field)
    names = [layer_file(destination.name, layer.name) for layer in beside]
    widths = [raster.widest_dtype.itemsize, *(n.dtype.itemsize * len(n.bands) for n in beside)]
    size = field.size * sum(widths) * 4 // 3

    def plan(context: PlanContext) -> Plan[None]:
        budget, fixed = context.budget, GDAL_BYTES + raster.read_bytes * bool(fill_voids or beside)
        spare = (budget.most_bytes - fixed) // THREAD_BYTES
        threads = 1 if context.on_cluster else max(1, min(budget.slots, spare))
        windows = _windows(rows, columns)
        requests = raster.requests(context, windows) + requests_to_write(destination, size // 2)
        stage = Stage(
            "Encoding",
            range(len(widths)),
            min(fixed + threads * THREAD_BYTES, fixed - GDAL_BYTES + LEAST_BYTES + 12 * size),
            # A plain copy for GDAL to read, and the overviews that it makes beside it.
            scratch_bytes=size * (1 if destination.is_local else 2),
            requests=requests * len(widths),
        )

        def run(workspace: Workspace, terrain: Terrain) -> None:
            def call(
                values: Cast, bands: Any, nodata: Any, place: Placement, tags: Any, target: Location
            ) -> Call:
                profile = {"width": columns, "height": rows, "dtype": values.dtype.name}
                profile |= {"bands": bands, "nodata": nodata}
                places = workspace.folder("gdal"), workspace.staged(target)
                return Call(_encode, values, profile, place, tags, threads, *places)

            facts = provenance(field)
            tags = {f"splatflow_{name}": json.dumps(fact) for name, fact in facts.items()}
            dtype, void = _stored_type(raster, terrain)
            heights = Cast(terrain.heights, dtype, np.nan if void is None else void)
            calls = [call(heights, ("height",), void, placement, tags, destination)]
            for layer, name in zip(beside, names, strict=True):
                is_mask = layer.dtype.kind == "b"
                values = Cast(terrain.layers[layer.name], np.dtype("u1" if is_mask else "f4"))
                void = np.nan if terrain.survey.voids and not is_mask else None
                place = replace(placement, unit=UNITS.get(layer.name), positive=None)
                calls.append(call(values, layer.bands, void, place, {}, destination.parent / name))
            workspace.run(stage, calls.__getitem__)

        return Plan([stage], run, output_bytes=size, files=len(widths))

    return exporting(raster, destination, plan, layers, companions=names)


def _windows(rows: int, columns: int) -> Iterator[tuple[range, range]]:
    return product(batches(rows, TILE_SIDE), batches(columns, COLUMNS_PER_READ))


def _stored_type(raster: Raster, terrain: Terrain) -> tuple[np.dtype[Any], float | None]:
    """Return the type and no-data value: those of the field's own file, if they still hold it."""
    field, (low, high, whole, _, voids, _) = raster.field, terrain.survey
    dtype = raster.widest_dtype if voids or not whole else raster.dtype
    marks = [*no_data_values(field.attrs), *no_data_values(field.encoding)]
    if marks and not low <= marks[0] <= high:
        own, mark = np.dtype(field.encoding.get("dtype", raster.dtype)), float(marks[0])
        if own.kind == "f" and own == dtype:
            return dtype, mark
        if own.kind in "iu" and whole and mark.is_integer():
            limits = np.iinfo(own)
            if limits.min <= min(low, mark) and max(high, mark) <= limits.max:
                return own, mark
    return dtype, np.nan if voids else None


def _encode(
    heights: Heights,
    profile: dict[str, Any],
    placement: Placement,
    tags: dict[str, str],
    threads: int,
    scratch: Location,
    target: Location,
) -> None:
    """`profile` has the width, height, dtype and the names of the `bands`, and may have `nodata`.

    Windows of several bands are (rows, columns, bands). Bands named red, green, blue and alpha
    are marked as colours.
    """
    rasterio = require("rasterio", "geotiff", "Writing a GeoTIFF")
    copy = require("rasterio.shutil", "geotiff", "Writing a GeoTIFF").copy
    scratch.make_folder()
    target.parent.make_folder()
    with (
        tempfile.TemporaryDirectory(dir=scratch.url if scratch.is_local else None) as folder,
        rasterio.Env(GDAL_CACHEMAX=CACHE_BYTES, GDAL_PAM_ENABLED=False, CPL_TMPDIR=folder),
    ):
        plain, optimized = (os.path.join(folder, name) for name in ("plain.tif", "optimized.tif"))
        try:
            # rasterio would hold a whole COG in memory if it were opened for writing.
            _write_plain(plain, heights, profile, placement, tags)
            _check_whole(rasterio, plain, 0)
            copy(
                plain,
                optimized,
                driver="COG",
                blocksize=TILE_SIDE,
                compress="DEFLATE",
                level=3,
                # The libtiff in rasterio 1.4 has none for 64-bit integers.
                predictor="NO" if profile["dtype"].endswith("int64") else "YES",
                overview_resampling="AVERAGE",
                bigtiff="IF_SAFER",
                num_threads=threads,
            )
            _check_whole(rasterio, optimized, COG_TRAILER_BYTES)
        except SplatflowError:
            raise
        except Exception as error:  # GDAL's errors have no public base class.
            cause = str(error.__cause__ or error).rstrip(".")
            raise SplatflowError(
                f"GDAL could not write {target}: {cause}. Check that the disk is not full."
            ) from error
        with RasterFiles(Location(optimized).pinned()).opened() as file:
            held = stated_crs(file.crs)
        if placement.crs and not (held and same_crs(held, placement.crs)):
            # GeoTIFF's keys hold only some CRSs. GDAL keeps the others in this side file.
            notes = (
                f"<PAMDataset><SRS>{escape(parsed(placement.crs).to_wkt())}</SRS></PAMDataset>\n"
            )
            (target.parent / f"{target.name}.aux.xml").write(notes.encode())
        if target.is_local and os.stat(folder).st_dev == os.stat(target.parent.url).st_dev:
            os.replace(optimized, target.url)
        else:
            Location(optimized).copy_to(target)


def _check_whole(rasterio: Any, path: str, trailer: int) -> None:
    """GDAL reports no error if the disk fills as it closes a file, or while its threads write."""
    size = os.path.getsize(path)
    with rasterio.open(path) as file:
        overviews = [{"overview_level": level} for level in range(len(file.overviews(1)))]
    for level in [{}, *overviews]:
        with rasterio.open(path, **level) as file:
            for i, j in np.ndindex(*(ceil_div(side, TILE_SIDE) for side in file.shape)):
                start, length = (
                    int(file.get_tag_item(f"BLOCK_{item}_{j}_{i}", "TIFF", bidx=1) or 0)
                    for item in ("OFFSET", "SIZE")
                )
                if not length or start + length + trailer > size:
                    raise OSError("the file was cut short")


def _write_plain(
    path: str, heights: Heights, profile: dict[str, Any], placement: Placement, tags: dict[str, str]
) -> None:
    rasterio = require("rasterio", "geotiff", "Writing a GeoTIFF")
    x, y = placement.x, placement.y
    # A sample is the middle of its pixel, where a GeoTIFF places the corner.
    transform = rasterio.Affine(x.step, 0, x.start - x.step / 2, 0, y.step, y.start - y.step / 2)
    crs = None
    if text := placement.crs:  # GDAL would take a URL or a file name, so pyproj reads the text.
        crs = rasterio.CRS.from_user_input(text if epsg_code(text) else parsed(text).to_wkt())
    tiling = {"tiled": True, "blockxsize": TILE_SIDE, "blockysize": TILE_SIDE}
    profile = {**profile, "transform": transform, "crs": crs, "photometric": "MINISBLACK"}
    bands = profile.pop("bands")
    if bands[:3] == ("red", "green", "blue"):
        profile |= {"photometric": "RGB", "alpha": "YES" if "alpha" in bands else "UNSPECIFIED"}
    with rasterio.open(path, "w", driver="GTiff", count=len(bands), **profile, **tiling) as file:
        file.update_tags(**tags)
        file.descriptions = bands
        if placement.unit:
            file.units = (placement.unit,) * len(bands)
        if placement.positive:
            file.update_tags(1, positive=placement.positive)
        for rows, columns in _windows(*file.shape):
            window = (rows.start, rows.stop), (columns.start, columns.stop)
            values = np.atleast_3d(heights.read(rows, columns))
            file.write(np.moveaxis(values, -1, 0), window=window)
