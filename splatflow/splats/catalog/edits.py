"""The edits of a cloud, with their flags."""

import re
from dataclasses import replace
from typing import Any

from splatflow.core.errors import SplatflowError
from splatflow.core.records import Option, Step, numbers
from splatflow.formats.matrix_text import parse_matrix_or_path
from splatflow.splats.catalog.outputs import REFIT
from splatflow.splats.catalog.views import VIEW_UP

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
    "add a shift to the positions even past 8192, and not to the origin",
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
        "align from where the scan lies (default: if both are on a map)",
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
