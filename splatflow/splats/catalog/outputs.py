"""All that a cloud is written as, and the options of each format."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from splatflow.core.records import Conventions, Option, Output, numbers
from splatflow.core.sizes import parse_size
from splatflow.lod.rules import AUDIT
from splatflow.splats.catalog.views import CAMERA, CAMERAS, EYE, PAGE, SIZE, TARGET, UP, VOXEL_SIZE

HEIGHT_OFFSET = Option(
    "height_offset",
    "add this to heights on the way to --to-crs, a tileset or a placed SPZ, in place of a geoid's "
    "grid. For heights above sea level, give the geoid's height at the site",
    float,
    "METRES",
)
ORDER = Option(
    "order",
    "order of the splats (default: tight for .compressed.ply and SOG, morton for .zarr and LAZ, "
    "keep for the others)",
    str,
    choices=("tight", "morton", "keep"),
)
SPZ_VERSION = Option("spz_version", "SPZ version (default: 4)", int, choices=(2, 3, 4))
EXTRAS = Option(
    "extra_properties", "give a .ply the extra variables, which strict importers refuse"
)
ALL_SPLATS = Option("all_splats", "write faint and huge splats to a .las or .laz too")
TWO_SCALES = Option("two_scales", "leave the third scale out of a .ply, as 2DGS trainers expect")
OPACITY_LOGITS = Option(
    "opacity_logits",
    "write the usual opacity logits to a .ply even if some opacities are above 1",
)
SOG_VERSION = Option(
    "sog_version", "SOG version (default: 2, or 3 for opacities above 1)", int, choices=(2, 3)
)
REFIT = Option(
    "refit",
    "adjust the merged splats of --decimate, --max-size, --min-psnr and coarser levels until they "
    "draw the original's pictures. It takes about 3 processor minutes per million of them",
    modifies=("--decimate",),
)
COARSENESS = Option(
    "coarseness",
    "from 0 to 10: store the splats of SOG or SPZ more coarsely, the less they show (default: 0, "
    "or what --max-size or --min-psnr finds best)",
    float,
    "LEVEL",
)
LEVELS = Option("levels", "levels of a streamed SOG (default: enough for its size)", int, "N")
RATIO = Option(
    "level_ratio", "share of splats that each coarser level keeps (default: 0.5)", float, "R"
)
SPLIT = Option(
    "split", "give each chunk of a .rad a file of its own, for hosts that serve no byte ranges"
)
LOCATION = numbers(
    "location",
    "LON,LAT,HEIGHT",
    "where a tileset puts the origin of a cloud with no CRS, in degrees and in metres above the "
    "ellipsoid",
    type=tuple[float, float, float],
)
HEADING = Option(
    "heading", "turn the cloud at its --location, clockwise from above", float, "DEGREES"
)

MAX_SIZE = Option(
    "max_size",
    "write the best-looking output of at most this size, such as 25MB, with fewer splats, "
    "fewer harmonics or coarser values",
    parse_size,
    "SIZE",
    type=int | str,
)
MIN_PSNR = Option(
    "min_psnr",
    "write the smallest output that reaches this PSNR, as compare scores it",
    float,
    "DB",
)
_MAP = [
    Option(
        "pixel_size",
        "side of a pixel of a .tif, in the cloud's unit (default: about that of the splats)",
        float,
        "LENGTH",
    ),
    numbers(
        "bounds",
        "WEST,SOUTH,EAST,NORTH",
        "what a .tif covers, in world coordinates (default: the cloud, without far floaters)",
        type=tuple[float, float, float, float],
    ),
    Option("surface", "write heights to a .tif, in place of an orthophoto"),
]
_WALK = [VOXEL_SIZE, EYE, TARGET, UP]


def _splats(name: str, module: str, conventions: Conventions, *own: Option, **more: Any) -> Output:
    """Return the record of a format that holds splats, and whose module has a function `write`."""
    options = [*own, MAX_SIZE, MIN_PSNR, REFIT, CAMERAS, UP]
    return Output(name, f".splats.{module}:write", options, conventions=conventions, **more)


def _points(name: str, module: str, conventions: Conventions, *own: Option) -> Output:
    function = f".splats.writers.points.{module}:write"
    return Output(name, function, [ORDER, *own, UP], conventions=conventions)


def _raster(name: str, module: str, *own: Option) -> Output:
    return Output(name, f".splats.{module}:write", [*own, UP], (), counts="pixels")


_PLY = Conventions("level", position_bits=24)
_PACKED = replace(_PLY, limits_opacity=True)
_SPZ = Conventions(
    "named",
    holds_origin=False,
    position_bits=23,
    limits_opacity=True,
    unnamed_with=("spz_version", 2),
)
# It stores the logarithm of a coordinate in float32.
_SOG = Conventions("level", position_bits=20)
_GLTF = Conventions("y up", limits_opacity=True)
_levels = partial(_splats, readers=("open_cloud", "lod_stats"))

PICTURES = [
    _raster(name, "render.picture", SIZE, *CAMERA)
    for name in (".png", ".jpg", ".jpeg", ".webp", ".mp4")
]
MAPS = [_raster(name, "maps.geotiff", *_MAP) for name in (".tif", ".tiff")]
COLLISION = [
    Output(".voxel.json", ".splats.collision.voxel_output:write", _WALK, (), _PLY, "nodes"),
    Output(".collision.glb", ".splats.collision.mesh_output:write", _WALK, (), counts="triangles"),
]
OUTPUTS = [
    _splats(".compressed.ply", "writers.compressed_ply", _PACKED, ORDER),
    _splats(".ply", "writers.standard_ply", _PLY, ORDER, EXTRAS, TWO_SCALES, OPACITY_LOGITS),
    _splats(".zarr", "writers.store", Conventions(), ORDER),
    _splats(
        ".splat", "writers.dot_splat", replace(_PACKED, axes="-y up", holds_origin=False), ORDER
    ),
    _splats(".spz", "writers.spz.write", _SPZ, ORDER, SPZ_VERSION, COARSENESS, HEIGHT_OFFSET),
    _splats(".sog", "writers.sog.write", _SOG, ORDER, SOG_VERSION, COARSENESS),
    _splats("meta.json", "writers.sog.write", _SOG, ORDER, SOG_VERSION, COARSENESS),
    _levels(
        "lod-meta.json", "writers.streamed_sog", _SOG, SOG_VERSION, LEVELS, RATIO, COARSENESS, AUDIT
    ),
    _splats(".glb", "writers.glb", _GLTF, ORDER),
    _levels("tileset.json", "writers.tileset", _GLTF, LOCATION, HEADING, HEIGHT_OFFSET, AUDIT),
    # An origin stays out of the positions, which Spark holds as float16.
    _levels(".rad", "writers.rad", Conventions("level"), SPLIT, AUDIT),
    _splats(".html", "viewer.embedded", Conventions(limits_opacity=True), *PAGE, readers=()),
    _points(".las", "las", Conventions("z up"), ALL_SPLATS),
    _points(".laz", "las", Conventions("z up"), ALL_SPLATS),
    _points(".csv", "csv", Conventions("world", limits_opacity=True)),
    *MAPS,
    *PICTURES,
    *COLLISION,
]

LEVELLED = ["lod-meta.json", "tileset.json", ".rad"]
"""The outputs whose `write` merges splats for coarser levels, and takes `refit`."""


def has_levels(format: Output) -> bool:
    return format.name in LEVELLED


def merges(format: Output, options: Mapping[str, Any]) -> bool:
    """Whether writing with these options may merge splats, which `refit` would then adjust."""
    is_limited = any(options.get(name) is not None for name in ("max_size", "min_psnr"))
    return is_limited or (has_levels(format) and options.get("levels") != 1)
