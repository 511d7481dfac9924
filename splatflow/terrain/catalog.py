"""Every terrain format and step. A new one is a module, and an entry here."""

from splatflow.core.records import Option, Output, Step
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
