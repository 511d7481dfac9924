"""Write any 2D field of heights, in the format that the destination's name picks."""

from dataclasses import replace
from typing import Any

import xarray as xr

from splatflow.core.errors import SplatflowError
from splatflow.core.records import load, output_for, taking_options_of
from splatflow.core.resources import Resources
from splatflow.core.written import Written
from splatflow.engine.job import Job
from splatflow.storage.address import PathLike
from splatflow.storage.location import Location
from splatflow.terrain.catalog import HEIGHT_RANGE, OUTPUTS
from splatflow.terrain.exports.layers import Layers
from splatflow.terrain.field import as_field, cut_window
from splatflow.terrain.placement import as_heights, backward_axes, check_on_earth, placed

MAX_WRITTEN_SIDE = 2**21


@taking_options_of(OUTPUTS)
def write_terrain(
    field: xr.DataArray,
    destination: PathLike,
    *,
    window: tuple[int, int, int, int] | None = None,
    crs: str | None = None,
    origin: tuple[float, float] | None = None,
    resources: Resources | None = None,
    overwrite: bool = False,
    **options: Any,
) -> Written:
    """Compute a 2D array of heights and write it, whole or not at all.

    Args:
        field: Heights with rows first, chunked in any way or in memory. Its coordinates give the
            spacing; without any it is 1. Voids, which are NaN, are kept by ``.zarr`` and ``.tif``.
            Booleans give a black and white image.
        destination: A path or URL: ``.zarr``, ``.tif`` (cloud-optimized GeoTIFF), ``.png``,
            ``.r16`` or ``.raw`` (16 bits, with ``NAME.json`` beside it), ``tileset.json``,
            ``layer.json`` (quantized-mesh) or ``.pmtiles`` (Terrarium).
            A ``.geojson`` gets the lines of a fluvial world's rivers.
        window: The part to write, as (x, y, width, height) in samples.
        tile_size: Samples along a tile's side. Tiles share their edge row and column. A 16-bit
            output becomes a grid of files named like ``land_x0_y0.png``. For a tileset it is 17 to
            257, and 129 by default.
        crs: The coordinates' reference system, such as ``"EPSG:32633"``. By default, the field's.
            To a field that has one, it can only add a height datum, as ``"EPSG:32633+5773"`` does.
        origin: An (easting, northing) that is added to the coordinates of a field with no CRS.
        layers: Any of ``"flow"``, ``"slope"``, ``"normal"``, ``"land"`` and ``"river"``, to write
            beside the heights. See `terrain_layer`.
        fill_voids: Fill voids from their rims.
        height_range: The heights of an image's black and white. By default, the domain's ends.
        bits: 8 for a PNG of weights, where 0 to 1 is black to white.
        compact: Simplify, compress and colour a tileset's meshes.
        height_offset: Metres that lift a tileset's heights from their datum to the ellipsoid, in
            place of a geoid grid. A web map adds them likewise.
        statistics: Audit a tileset, by the default rules or by these, and write ``stats.json``
            and ``report.html`` beside it.
        resources: The memory, workers and scratch to use.
        overwrite: Replace an earlier output.

    >>> import splatflow as sf, tempfile
    >>> land = sf.heightfield(2**20, 2**20, seed=7)
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     write_terrain(land[:505, :505], f"{folder}/land.r16").count
    255025
    """
    job = terrain_job(field, destination, window=window, crs=crs, origin=origin, **options)
    return job.run(resources, overwrite)


def terrain_job(
    field: xr.DataArray,
    destination: PathLike,
    *,
    window: tuple[int, int, int, int] | None = None,
    crs: str | None = None,
    origin: tuple[float, float] | None = None,
    **options: Any,
) -> Job[Written]:
    location = Location.of(destination)
    format, options = output_for(OUTPUTS, location.name, location, options)
    field, identity = as_field(field), repr(sorted(options.items()))
    whole = field = placed(field, crs, origin)
    if window is not None:
        field = cut_window(whole, window)
    if HEIGHT_RANGE in format.options:
        whole, window = _as_picture(whole, window)
        field = whole
        if window is not None:  # An image warns of windows that will not match.
            field = cut_window(whole, window)
            field = field.assign_attrs({"world_size": list(whole.shape[::-1])} | field.attrs)
    if max(field.shape) > MAX_WRITTEN_SIDE:
        raise SplatflowError(
            f"{location} would be {field.shape[1]:,}x{field.shape[0]:,} samples, and the limit is "
            f"{MAX_WRITTEN_SIDE:,} a side. Write a window of it."
        )
    check_on_earth(field, projected=crs is not None or origin is not None)
    if "layers" in options:
        options["layers"] = Layers.of(options["layers"], whole, window)
    job: Job[Written] = load(format.function)(field, location, **options)
    return replace(job, identity=(job.identity, identity))


def _as_picture(field: xr.DataArray, window: Any) -> tuple[xr.DataArray, Any]:
    """Engines take no flip and no depths: north is up, and white is high. The window follows."""
    runs_north, runs_west = backward_axes(field)
    if window is not None:
        (left, top, width, height), (rows, columns) = map(int, window), field.shape
        left = columns - left - width if runs_west else left
        top = rows - top - height if runs_north else top
        window = left, top, width, height
    if runs_north or runs_west:
        field = field[:: -1 if runs_north else 1, :: -1 if runs_west else 1]
    return as_heights(field), window
