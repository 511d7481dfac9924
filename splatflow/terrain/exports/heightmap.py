"""PNG or RAW heightmaps and masks, single or in tiles, with a JSON file that scales them."""

import json
from typing import Any

import xarray as xr

from splatflow.core import progress
from splatflow.core.arguments import interval, whole_number
from splatflow.core.errors import warn
from splatflow.core.written import Written
from splatflow.engine.job import Job
from splatflow.engine.plan import Plan, PlanContext
from splatflow.engine.workspace.workspace import Workspace
from splatflow.storage.location import Location
from splatflow.storage.requests import requests_to_write
from splatflow.terrain.exports import engines
from splatflow.terrain.exports.coding import Coded, Coding, coding_for, warn_of_terraces
from splatflow.terrain.exports.images import SMALL_FILE_BYTES, Image
from splatflow.terrain.exports.job import exporting
from splatflow.terrain.exports.layers import MEANINGS, NO_LAYERS, EightBits, Layers, layer_file
from splatflow.terrain.field import provenance
from splatflow.terrain.heights import Raster, Terrain
from splatflow.terrain.placement import describe_place, placement_of

MAX_TILE_SIZE = 16385


def write(
    field: xr.DataArray,
    destination: Location,
    tile_size: int | None = None,
    layers: Layers = NO_LAYERS,
    fill_voids: bool = False,
    height_range: tuple[float, float] | None = None,
    bits: int | None = None,
) -> Job[Written]:
    """With tiles, the JSON file is the job's destination: it lists them, and appears last."""
    folder, is_mask = destination.parent, field.dtype.kind == "b"
    description = folder / f"{destination.name}.json"
    stated = None if height_range is None else interval("height_range", height_range, 1e-290)
    raster = Raster(field, always_staged=bool(layers.names or stated), fill_voids=fill_voids)
    if tile_size is not None:
        tile_size = whole_number("tile_size", tile_size, 2, MAX_TILE_SIZE)
    bits = int(bits or (8 if is_mask and destination.name.lower().endswith(".png") else 16))
    image = Image(destination, field.shape, tile_size, bits)
    beside = {
        layer.name: Image(
            folder / layer_file(destination.name, layer.name, ".png"),
            *(field.shape, tile_size, 8, len(layer.bands)),
        )
        for layer in layers.of_field(field)
    }

    def plan(context: PlanContext) -> Plan[None]:
        own, *others = (each.plan(raster, context) for each in (image, *beside.values()))

        def run(workspace: Workspace, terrain: Terrain) -> None:
            coding = coding_for(field, terrain, str(destination), bits, stated)
            _warn_of_padding(image)
            own.run(workspace, Coded(terrain.heights, coding))
            for name, other in zip(beside, others, strict=True):
                other.run(workspace, EightBits(name, terrain.layers[name]))
            described = _describe(field, image, coding, terrain)
            if described["spacing"] is None:
                warn(f"{description} gives no spacing, since the coordinates are not even.")
            elif bits == 16 and not is_mask:
                described |= _for_engines(field, image, coding, terrain)
            if beside:
                described["layers"] = {
                    name: {"values": MEANINGS[name], "files": list(each.files)}
                    for name, each in beside.items()
                }
            if tile_size is not None:
                described["tile_size"] = tile_size
                described["tiles"] = [
                    {"file": name, "row": rows.start, "column": columns.start}
                    for name, (rows, columns) in image.files.items()
                ]
            workspace.staged(description).write((json.dumps(described, indent=1) + "\n").encode())

        requests = requests_to_write(destination)
        return Plan([own, *others], run, output_bytes=SMALL_FILE_BYTES, files=1, requests=requests)

    last = destination if tile_size is None else description
    names = [description.name, *(name for each in (image, *beside.values()) for name in each.files)]
    companions = [name for name in names if name != last.name]
    return exporting(raster, last, plan, layers, companions=companions, named=destination.name)


def _warn_of_padding(image: Image) -> None:
    if side := image.tile_side:
        bottom, right = (at.start + side for at in list(image.files.values())[-1])
        if (bottom, right) != image.shape:
            warn(
                f"{image.location}: {image.shape[1]:,}x{image.shape[0]:,} samples do not fill "
                f"whole tiles of {side:,}, so the last ones repeat the terrain's edge. A size of "
                f"{right}x{bottom} would fill them."
            )


def _describe(
    field: xr.DataArray, image: Image, coding: Coding, terrain: Terrain
) -> dict[str, Any]:
    domain = terrain.domain if coding.exact and field.dtype.kind != "b" else None
    return {
        "format": "png" if image.is_png else "raw uint16 little-endian",
        "bits": coding.bits,
        "width": field.shape[1],
        "height": field.shape[0],
        "offset": coding.offset,
        "scale": coding.scale,
        "exact": coding.exact,
        "min_height": coding.offset,
        "max_height": coding.offset + coding.top * coding.scale,
        "domain": domain and [domain.min, domain.max, domain.step],
        **describe_place(field),
        "recipe": None,
        **provenance(field),
    }


def _for_engines(
    field: xr.DataArray, image: Image, coding: Coding, terrain: Terrain
) -> dict[str, Any]:
    """Return the engines' settings, show them, and warn of what an engine would not like."""
    place, (rows, columns), name = placement_of(field), field.shape, str(image.location)
    sides = image.tile_side or columns, image.tile_side or rows
    engines.warn_of_size(name, sides)
    if terrain.domain and coding.exact:
        warn_of_terraces(terrain.domain, min(map(abs, place.middle_steps())), name)
    settings = engines.engine_settings(place, sides, coding)
    for line in engines.engine_lines(settings, image.is_png):
        progress.note(line)
    return settings
