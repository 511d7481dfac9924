"""The splat formats that are read, and the options of opening and placing them."""

from splatflow.core.records import Input, Option, numbers
from splatflow.formats import sniff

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
