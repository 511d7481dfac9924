"""Every terrain format and step. A new one is a module, and an entry here."""

from splatflow.core.records import Option, Output, Step, numbers
from splatflow.lod.rules import AUDIT

TILE_SIZE = Option(
    "tile_size",
    "samples along a tile: cuts a 16-bit output into files, or sizes a tileset's meshes",
    int,
    "N",
)

OUTPUTS = [
    Output(".zarr", ".terrain.exports.store:write", readers=["open_terrain"]),
    Output(".tif", ".terrain.exports.geotiff:write", readers=[]),
    Output(".tiff", ".terrain.exports.geotiff:write", readers=[]),
    Output(".png", ".terrain.exports.heightmap:write", [TILE_SIZE], []),
    Output(".r16", ".terrain.exports.heightmap:write", [TILE_SIZE], []),
    Output(".raw", ".terrain.exports.heightmap:write", [TILE_SIZE], []),
    Output("tileset.json", ".terrain.exports.tileset:write", [TILE_SIZE, AUDIT], ["lod_stats"]),
]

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
    Option("cell_size", "between samples, in the heights' unit (default: 30)", float, "LENGTH"),
]
PLACE = [
    numbers("window", "X,Y,W,H", "write only this part: its first column and row, and size", int),
    Option("crs", "coordinate reference system, such as EPSG:32633", str, "CRS"),
    numbers("origin", "EAST,NORTH", "where the world's first sample lies (default: 0,0)"),
]

STEPS = [
    Step("heightfield", ".terrain.noise.heightfield:heightfield", takes=None, gives="terrain"),
    Step("noise", ".terrain.noise.grid:noise", takes=None, gives="terrain"),
    Step("open_terrain", ".terrain.store:open_terrain", takes=None, gives="terrain"),
    Step("quantize", ".terrain.quantize:quantize", takes="terrain", gives="terrain"),
    Step(
        "write_terrain",
        ".terrain.exports.write:terrain_job",
        takes="terrain",
        gives=None,
        formats=OUTPUTS,
    ),
]
