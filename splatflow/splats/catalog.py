"""Every splat format and edit. A new one is a module, and an entry here.

The command line imports this to build its flags, so it imports nothing heavy.
"""

import os
import re
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from splatflow.core.errors import SplatflowError
from splatflow.core.records import Conventions, Input, Option, Output, Step, numbers
from splatflow.core.sizes import parse_sides, parse_size
from splatflow.formats import sniff
from splatflow.formats.matrix_text import parse_matrix_or_path
from splatflow.lod.rules import AUDIT

_TARGET = re.compile(r"([0-9]{1,18}|[0-9]{1,3}(?:[,_][0-9]{3}){1,5})|([0-9]+\.?[0-9]*|\.[0-9]+) ?%")


def parse_target(text: str) -> dict[str, Any]:
    """Turn "50000" or "25%" into `decimate`'s `count` or `fraction`."""
    if not (match := _TARGET.fullmatch(text.strip())):
        raise SplatflowError(
            f"Cannot decimate to {text!r:.40}. Give a count above 0, such as 50000, or a "
            "percentage, such as 25%."
        )
    if match[1]:
        return {"count": int(re.sub("[,_]", "", match[1]))}
    return {"fraction": float(match[2]) / 100}


LEVEL = Option(
    "level",
    "level to read from a streamed SOG, a tileset or a .rad (default: 0, the finest)",
    int,
    "N",
)

NO_ENVIRONMENT = Option("no_environment", "leave out a streamed SOG's environment, such as its sky")
ORIGIN = numbers(
    "origin",
    "X,Y,Z",
    "the origin of a PLY, in place of the offset in its header",
    type=tuple[float, float, float],
)

LINEAR = Option(
    "linear",
    "what a PLY holds as plain values, in place of log sizes and opacity logits (default: judged "
    "from its values)",
    str,
    choices=("none", "sizes", "opacity", "both"),
)

KEEP_NOISE = Option("keep_noise", "keep the points that a LAS marks as noise or as withheld")

# The first that recognises a file opens it.
INPUTS = [
    Input("PLY", ".splats.sources.ply.open:open_ply", (".ply",), sniff.is_ply, [ORIGIN, LINEAR]),
    Input(
        "streamed SOG",
        ".splats.sources.sog:open_streamed",
        ("lod-meta.json",),
        sniff.is_streamed_sog,
        [LEVEL, NO_ENVIRONMENT],
    ),
    Input(
        "3D Tiles",
        ".splats.sources.tileset:open_tileset",
        ("tileset.json",),
        sniff.is_tileset,
        [LEVEL],
    ),
    Input("glTF", ".splats.sources.gltf:open_gltf", (".glb", ".gltf"), sniff.is_gltf),
    Input("SPZ", ".splats.sources.spz:open_spz", (".spz",), sniff.is_spz),
    Input("Spark's .rad", ".splats.sources.rad:open_rad", (".rad",), sniff.is_rad, [LEVEL]),
    # Before SOG, as CloudCompare's begins with //, like JSON with a comment.
    Input("CSV", ".splats.sources.ply.csv:open_csv", (".csv", ".tsv"), options=[LINEAR]),
    Input("SOG", ".splats.sources.sog:open_sog", (".sog", "meta.json"), sniff.is_json),
    Input(
        "a zip of SOG or of one PLY",
        ".splats.sources.zipped:open_zip",
        (),
        sniff.is_zip,
        [ORIGIN, LINEAR],
    ),
    Input(
        "LAS", ".splats.sources.points.las:open_las", (".las", ".laz"), sniff.is_las, [KEEP_NOISE]
    ),
    Input(".ksplat", ".splats.sources.ksplat:open_ksplat", (".ksplat",)),
    Input(".splat (by that ending)", ".splats.sources.dot_splat:open_dot_splat", (".splat",)),
]


def manifest_names() -> list[str]:
    """Return the names of the files that stand for their folders, such as tileset.json."""
    return [name for format in INPUTS for name in format.names if name[0] != "."]


HEIGHT_OFFSET = Option(
    "height_offset",
    "add this to heights on the way to --to-crs, a tileset or a placed SPZ: from heights above "
    "sea level, the geoid's height at the site",
    float,
    "METRES",
)
CRS = Option(
    "crs",
    "the CRS of --control-points, or of inputs with none, such as EPSG:32633",
    str,
    "CODE",
)
PLACING = [
    CRS,
    Option("to_crs", "move each input to this CRS, before any edit", str, "CODE"),
    Option("trim_overlap", "where inputs cover the same ground, keep the splats of just one"),
]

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
    "adjust merged splats until they draw the original's pictures: those of --decimate, of a size "
    "limit and of coarser levels. It takes about 3 processor minutes per million of them",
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
UP = Option(
    "up",
    "the axis that points up: x, y, z, -x, -y or -z (default: the cloud's own, else z if it has a "
    "CRS, else a guess where one is needed)",
    str,
    "AXIS",
)
LOCATION = numbers(
    "location",
    "LON,LAT,HEIGHT",
    "where a tileset puts the origin of a cloud with no CRS, in degrees and in metres above the "
    "ellipsoid",
    type=tuple[float, float, float],
)
HEADING = Option("heading", "turn it there by this much, clockwise from above", float, "DEGREES")

VIEW_UP = replace(
    UP,
    parse=lambda text: text.lower().removeprefix("+"),
    choices=("x", "y", "z", "-x", "-y", "-z"),
    type=str,
)
VIEWER = Option(
    "viewer",
    "take the viewer's npm package from this folder, or from its node_modules, and not from a CDN",
    str,
    "DIR",
    type=str | os.PathLike[str],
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
    "min_psnr", "write the smallest output that compare scores at least so high", float, "DB"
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
SIZE = Option(
    "size",
    "a picture's longer side, or its width and height, from 16 to 8192 (default: 1024)",
    parse_sides,
    "N|WxH",
    type=int | tuple[int, int],
)
CAMERAS = Option(
    "cameras",
    "take the views of pictures, pages and scores from a COLMAP model, a transforms.json or a "
    "cameras.json",
    str,
    "FILE",
    type=str | os.PathLike[str],
)
_POINT = tuple[float, float, float]
EYE = numbers("eye", "X,Y,Z", "look from here in perspective, in world coordinates", type=_POINT)
TARGET = numbers(
    "target", "X,Y,Z", "look at this point (default: the middle of the scene)", type=_POINT
)
CAMERA = [
    Option("azimuth", "orbit the camera to the right (default: 30)", float, "DEGREES"),
    Option("elevation", "raise the camera; 90 looks straight down (default: 25)", float, "DEGREES"),
    EYE,
    TARGET,
    Option("fov", "vertical field of view, for perspective (with --eye: 45)", float, "DEGREES"),
    Option("inside", "look from the best place to stand in an interior or on a site"),
    Option("grid", "draw a sheet of six views: those of --inside, of --cameras or of compare"),
    CAMERAS,
    Option(
        "turntable",
        "draw so many frames once around the scene, or on the spot inside a place (default for "
        ".mp4: 120)",
        int,
        "N",
    ),
    Option(
        "track",
        "draw a frame for each camera of a file like that of --cameras, or an animation of "
        "SuperSplat or nerfstudio",
        str,
        "FILE",
        type=str | os.PathLike[str],
    ),
    Option("frames", "spread so many frames smoothly along the --track", int, "N"),
    Option("fps", "frames per second of a .mp4 or .webp (default: the track's, or 30)", float, "N"),
    Option("panorama", "draw all that is around the eye, equirectangular (default size: 2048)"),
    Option("background", "colour behind the splats (default: '#181a20')", str, "'#RRGGBB'"),
]
VOXEL_SIZE = Option(
    "voxel_size", "side of a voxel of collision data (default: 0.05)", float, "METRES"
)
_WALK = [VOXEL_SIZE, *(option for option in CAMERA if option.name in ("eye", "target")), UP]
PAGE = [
    EYE,
    TARGET,
    Option("walk", "start a page on foot, with a floor and walls that hold"),
    VOXEL_SIZE,
    VIEWER,
]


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
    _splats(".spz", "writers.spz", _SPZ, ORDER, SPZ_VERSION, COARSENESS, HEIGHT_OFFSET),
    _splats(".sog", "writers.sog", _SOG, ORDER, SOG_VERSION, COARSENESS),
    _splats("meta.json", "writers.sog", _SOG, ORDER, SOG_VERSION, COARSENESS),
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


_CROP = [
    numbers(
        "crop_box",
        "X0,Y0,Z0,X1,Y1,Z1",
        "keep what is between the lowest corner and the highest, in the input's world "
        "coordinates; -inf and inf leave a side open",
        expand=lambda given: {"box": (given[:3], given[3:])},
        repeats=True,
    ),
    numbers(
        "crop_sphere",
        "X,Y,Z,RADIUS",
        "keep what is in the sphere",
        expand=lambda given: {"sphere": (given[:3], given[3])},
        repeats=True,
    ),
    Option(
        "polygon",
        "keep what is in the polygons of a GeoJSON file: in longitude and latitude if the cloud "
        "has a CRS, and else along its two axes that are not up",
        str,
        "FILE",
        flag="--crop-polygon",
        repeats=True,
    ),
    replace(
        VIEW_UP,
        help="the input's axis that points up, for a polygon (default: --up if no edit turns the "
        "cloud, else the cloud's own)",
        flag="--crop-up",
        modifies=("--crop-polygon",),
    ),
    Option(
        "outside",
        "keep what is outside every crop instead",
        flag="--crop-outside",
        modifies=("--crop-box", "--crop-sphere", "--crop-polygon"),
    ),
]
_WHERE = Option(
    "condition",
    "keep what meets a condition on opacity, scale, red, green, blue, x, y, z or extra "
    "variables, such as "
    "'opacity > 0.05 and scale < 2'",
    str,
    "CONDITION",
    flag="--where",
    repeats=True,
)
_INVALID = Option(
    "drop_invalid", "drop splats with a NaN, a zero quaternion or a meaningless infinity"
)
_FLOATERS = [
    Option("drop_floaters", "drop isolated splats"),
    Option(
        "strength",
        "above 1 drops more floaters, and below 1 fewer (default: 1)",
        float,
        "S",
        flag="--floater-strength",
        modifies=("--drop-floaters",),
    ),
]
_CLUMPS = [
    Option("keep_connected", "drop clumps that are detached from the subject"),
    Option(
        "largest_clump",
        "a detached part with more splats stays (default: by the size of the cloud)",
        int,
        "N",
        modifies=("--keep-connected",),
    ),
    Option(
        "drop_background",
        "drop the environment, and all that lies far around the subject",
        modifies=("--keep-connected",),
    ),
]
ANY_OF_ITS_STEPS = ("*",)
"""For `modifies`: any flag that asks for a step which lists this one."""
MIN_KEPT = Option(
    "min_kept",
    "fail unless each filter keeps this share of what it is given, such as 0.9",
    float,
    "SHARE",
    modifies=ANY_OF_ITS_STEPS,
)
_DEGREE = Option(
    "degree",
    "drop the bands of harmonics above this degree, from 0 to 4",
    int,
    "N",
    flag="--sh-degree",
    choices=range(5),
)
_GRADE = [
    Option("exposure", "brighten by this many stops; below 0 darkens", float, "STOPS"),
    Option(
        "white_balance",
        "make this light white: its temperature in kelvins, where 6500 changes nothing, or the "
        "colour of something that should be grey",
        str,
        "KELVINS|'#RRGGBB'",
    ),
    Option("saturation", "0 gives greys, 1 no change, and more gives stronger colours", float, "S"),
]
_KEEP_ORIGIN = Option(
    "keep_origin",
    "add even a shift past 8192 to the positions",
    modifies=("--translate", "--matrix"),
)
_MATRIX = Option(
    "matrix",
    "move by a 4 x 4 similarity on world coordinates: its 16 numbers row by row, or a text file "
    "as CloudCompare saves it",
    parse_matrix_or_path,
    "NUMBERS|FILE",
    once=True,
)
_ALIGN = [
    Option(
        "reference",
        "turn, scale and shift onto this scan of the same place, and take its frame; --matrix or "
        "control points then give a rough start",
        str,
        "REFERENCE",
        flag="--align-to",
        once=True,
    ),
    Option(
        "from_here",
        "it lies roughly on the reference already (default: if both are on a map)",
        modifies=("--align-to",),
    ),
    Option("keep_scale", "align without changing the size", modifies=("--align-to",)),
]
_STRAIGHTEN = Option(
    "straighten",
    "level the floor, with -y up and any walls along the axes; --up then only tells roughly which "
    "way is up before",
)
_TRANSFORM = [
    numbers("scale", "FACTOR", "scale about the cloud's origin", once=True),
    numbers(
        "rotate",
        "X,Y,Z",
        "rotate about the origin, by degrees about the fixed x, y and z axes in turn",
        once=True,
    ),
    numbers("translate", "X,Y,Z", "shift; over 8192 it moves the origin instead", once=True),
    _KEEP_ORIGIN,
]
_DECIMATE = Option(
    "decimate",
    "merge similar splats until this many, or this share of them, remain",
    str,
    "N|P%",
    expand=parse_target,
)

_CONTROL = [
    Option(
        "control_points",
        "first place the input on the map of --crs, by a CSV of its x, y, z and their easting, "
        "northing, height; or by one of photos' names and places, with --cameras. Other edits "
        "then see the map's coordinates, and --up is the input's",
        str,
        "FILE",
        once=True,
    ),
    Option(
        "max_residual",
        "refuse a control point that is further off (default: by the size of the site)",
        float,
        "METRES",
        modifies=("--control-points",),
    ),
]
GEOREFERENCE = Step(
    "georeference",
    ".splats.control.placing:georeference",
    _CONTROL,
    also_reads="control_points cameras",
)

# The command line moves each input as it opens it, so that those of several CRSs merge.
REPROJECT = Step("reproject", ".splats.edits.reprojection:reproject")

# In the order in which `convert` applies them.
EDITS = [
    GEOREFERENCE,
    REPROJECT,
    Step("crop", ".splats.edits.filters:crop", [*_CROP, MIN_KEPT], also_reads="polygon"),
    Step("keep_where", ".splats.edits.filters:keep_where", [_WHERE, MIN_KEPT]),
    Step("drop_invalid", ".splats.edits.filters:drop_invalid", [_INVALID, MIN_KEPT]),
    Step("drop_floaters", ".splats.edits.floaters:drop_floaters", [*_FLOATERS, MIN_KEPT]),
    Step("keep_connected", ".splats.edits.connected.keeping:keep_connected", [*_CLUMPS, MIN_KEPT]),
    Step(
        "limit_sh_degree",
        ".splats.edits.transforms:limit_sh_degree",
        [_DEGREE],
        keeps_positions=True,
    ),
    Step("grade", ".splats.edits.grading:grade", _GRADE, keeps_positions=True),
    Step(
        "apply_matrix",
        ".splats.edits.matrix:apply_matrix",
        [_MATRIX, _KEEP_ORIGIN],
        also_reads="matrix",
    ),
    Step(
        "align_to", ".splats.registration.aligning:aligning", _ALIGN, arity=2, also_reads="matrix"
    ),
    Step("straighten", ".splats.edits.straighten:straighten", [_STRAIGHTEN]),
    Step("transform", ".splats.edits.transforms:transform", _TRANSFORM),
    Step("decimate", ".splats.levels.decimation:decimation_job", [_DECIMATE, REFIT]),
]

EACH_NAME = "{name}"
OPEN = Step(
    "open_cloud",
    ".splats.sources.open:opened",
    takes=None,
    formats=INPUTS,
    reads="paths",
    resizes="level",
)
EACH = Step(
    "convert_each",
    ".pipeline.each:converting_each",
    takes=None,
    gives=None,
    formats=[*INPUTS, *OUTPUTS],
    reads="paths",
    reads_as=OPEN.name,
    writes_many=True,
)
WRITE = Step("write_cloud", ".splats.writers.write:cloud_job", gives=None, formats=OUTPUTS)
RENDER = replace(WRITE, name="render", formats=PICTURES, also_reads="track")
COMPARE = Step(
    "compare",
    ".splats.quality.compare:comparison_job",
    arity=2,
    gives=None,
    text=".splats.quality.compare:comparison_text",
    destination="report",
    also_writes="change",
    gate="min_psnr",
)
INFO = Step("info", ".splats.info:info_job", gives=None, text=".splats.info:info_text")
STEPS = [
    OPEN,
    Step("merge_clouds", ".splats.merge:merging", arity=None),
    Step("surface_model", ".splats.maps.grids:surface_job", gives="terrain"),
    WRITE,
    EACH,
    RENDER,
    replace(WRITE, name="orthophoto", formats=MAPS),
    COMPARE,
    INFO,
]
