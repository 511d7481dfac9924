"""Every terrain format and step. A new one is a module, and an entry here."""

from functools import partial
from typing import Any

from splatflow.core.records import Input, Option, Output, Step, numbers
from splatflow.lod.rules import AUDIT

TILE_SIZE = Option(
    "tile_size",
    "samples along a tile: cuts a 16-bit output into files, or sizes a tileset's meshes",
    int,
    "N",
)

LAYER_NAMES = ("flow", "slope", "normal", "land", "river")
LAYERS = Option(
    "layers",
    f"also write these, with commas between: {', '.join(LAYER_NAMES)}",
    lambda text: [name.strip() for name in text.split(",")],
    "NAMES",
    type=list[str],
)
FILL_VOIDS = Option("fill_voids", "fill no-data from its rim")
HEIGHT_RANGE = numbers(
    "height_range",
    "LOW,HIGH",
    "the heights of an image's black and white (default: the domain's ends)",
    type=tuple[float, float],
)
BITS = Option("bits", "8 for a PNG of weights (default: 16)", int, "N", choices=(8, 16))
COMPACT = Option("compact", "simplify, compress and colour a tileset's meshes")

HEIGHT_OFFSET = Option(
    "height_offset",
    "add this to heights on the way to a tileset, a web map or --to-crs, in place of a geoid grid",
    float,
    "METRES",
)
NO_DATA = Option(
    "no_data",
    "the stored value that marks a terrain's voids, or nan to take every value for a height",
    float,
    "VALUE",
)
ALLOW_HOSTS = Option(
    "allow_hosts",
    "let a VRT refer to HOST, HOST:PORT or SCHEME://HOST, or with '*' to any; may be repeated",
    str,
    "HOST",
    flag="--allow-host",
    repeats=True,
)
READING = [NO_DATA, ALLOW_HOSTS]
TO_CRS = Option("to_crs", "reproject what --from reads to this CRS, such as EPSG:32633", str, "CRS")

_GRID = [LAYERS, FILL_VOIDS]
_IMAGE = [TILE_SIZE, *_GRID, HEIGHT_RANGE]
_TILES = [TILE_SIZE, AUDIT, FILL_VOIDS, COMPACT, HEIGHT_OFFSET]
_WEB_MAP = [FILL_VOIDS, HEIGHT_OFFSET]
_format = partial(Output, readers=["open_terrain"], counts="samples")
OUTPUTS = [
    _format(".zarr", ".terrain.exports.store:write", _GRID),
    _format(".tif", ".terrain.exports.geotiff:write", _GRID),
    _format(".tiff", ".terrain.exports.geotiff:write", _GRID),
    _format(".png", ".terrain.exports.heightmap:write", [*_IMAGE, BITS]),
    _format(".r16", ".terrain.exports.heightmap:write", _IMAGE),
    _format(".raw", ".terrain.exports.heightmap:write", _IMAGE),
    _format("tileset.json", ".terrain.exports.tileset:write", _TILES, readers=["lod_stats"]),
    _format(".geojson", ".terrain.exports.river_lines:write", readers=[]),
    _format("layer.json", ".terrain.exports.web_maps.cesium:write", _WEB_MAP, readers=[]),
    _format(".pmtiles", ".terrain.exports.web_maps.maplibre:write", _WEB_MAP, readers=[]),
]

_HEIGHTMAP_NAMES = tuple(f".{n}{end}" for n in ("png", "r16", "raw") for end in ("", ".json"))
GEOTIFF, SRTM, ASCII_GRID, BINARY_GRID, VRT = "GeoTIFF", "SRTM", "ASCII grid", "binary grid", "VRT"
_RASTER = ".terrain.sources.raster:open_model"
INPUTS = [
    Input(GEOTIFF, _RASTER, (".tif", ".tiff")),
    Input(SRTM, _RASTER, (".hgt", ".hgt.zip", ".hgt.gz")),
    Input(ASCII_GRID, _RASTER, (".asc",)),
    Input(BINARY_GRID, _RASTER, (".bil", ".bip", ".bsq", ".flt")),
    Input(VRT, _RASTER, (".vrt",)),
    Input("heightmap", ".terrain.sources.heightmap:open_model", _HEIGHTMAP_NAMES),
]
"""The files that hold terrain. Any other path is taken for a store."""

_UNREAD_NAMES = {
    "a DTED tile": (".dt0", ".dt1", ".dt2"),
    "a USGS DEM": (".dem",),
}
_UNREAD = [
    Input(title, ".terrain.sources.open:refuse", names) for title, names in _UNREAD_NAMES.items()
]


def input_for(name: str) -> Input | None:
    return next(
        (format for format in [*INPUTS, *_UNREAD] if name.lower().endswith(format.names)), None
    )


RECIPE = [
    Option(
        "kind",
        "the shape of the land; fluvial has rivers, and drains (default: eroded)",
        str,
        choices=("eroded", "fbm", "ridged", "billow", "fluvial"),
    ),
    Option("seed", "any 64-bit integer (default: 0)", int, "N"),
    Option("octaves", "layers of noise (default: down to a wavelength of 8 samples)", int, "N"),
    Option("wavelength", "crest to crest in the first octave (default: 1024)", float, "SAMPLES"),
    Option("lacunarity", "each octave's wavelength over the next's (default: 2)", float, "RATIO"),
    Option("gain", "each octave's amplitude over the last one's (default: 0.5)", float, "RATIO"),
    Option("warp", "how far a second noise pushes the first aside (default: 0)", float, "SAMPLES"),
    Option("land_fraction", "share of the world above height 0, from 0 to 1", float, "SHARE"),
    Option("island", "surround the world with sea"),
    Option("plains", "share of fluvial land that is lowland; widens valleys too", float, "SHARE"),
    Option("cell_size", "between samples, in the heights' unit (default: 30)", float, "LENGTH"),
]
PLACE = [
    numbers("window", "X,Y,W,H", "write only this part: its first column and row, and size", int),
    Option(
        "crs", "the CRS or height datum that the terrain lacks, such as EPSG:32633+5773", str, "CRS"
    ),
    numbers(
        "origin",
        "EAST,NORTH",
        "where the first sample of a terrain with no place lies (default: 0,0)",
    ),
]

GENERATE = Step(
    "heightfield", ".terrain.noise.heightfield:heightfield", takes=None, gives="terrain"
)
_READING: dict[str, Any] = {
    "takes": None,
    "reads": "path",
    "reads_as": "open_terrain",
    "contacts": ALLOW_HOSTS.name,
}
OPEN = Step(
    "open_terrain",
    ".terrain.sources.open:open_terrain",
    gives="terrain",
    resizes="size",
    **_READING,
)
WRITE = Step(
    "write_terrain",
    ".terrain.exports.write:terrain_job",
    takes="terrain",
    gives=None,
    formats=OUTPUTS,
    needs_size="window",
)
RENDER = Step("render_terrain", ".terrain.preview:preview_job", gives=None, **_READING)
INFO = Step(
    "terrain_info", ".terrain.info:info_job", gives=None, text=".terrain.info:info_text", **_READING
)
OVERVIEW = Step("overview", ".terrain.overview:overview", takes="terrain", gives="terrain")
RENDER_WORLD = Step(
    "render_world", ".terrain.preview:world_preview_job", takes="terrain", gives=None
)
STEPS = [
    GENERATE,
    Step("noise", ".terrain.noise.grid:noise", takes=None, gives="terrain"),
    OPEN,
    Step("terrain_layer", ".terrain.layers:terrain_layer", takes="terrain", gives="terrain"),
    Step("quantize", ".terrain.quantize:quantize", takes="terrain", gives="terrain"),
    OVERVIEW,
    WRITE,
    RENDER,
    RENDER_WORLD,
    INFO,
]
