"""The options of looking at a cloud, which pictures, pages and scores share."""

import os
from dataclasses import replace

from splatflow.core.records import Option, numbers
from splatflow.core.sizes import parse_sides

UP = Option(
    "up",
    "the axis that points up: x, y, z, -x, -y or -z (default: the cloud's own, else z if it has a "
    "CRS, else a guess where one is needed)",
    str,
    "AXIS",
)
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
        "draw this many frames once around the scene, or on the spot inside a place (default for "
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
    Option("frames", "spread this many frames smoothly along the --track", int, "N"),
    Option("fps", "frames per second of a .mp4 or .webp (default: the track's, or 30)", float, "N"),
    Option("panorama", "draw all that is around the eye, equirectangular (default size: 2048)"),
    Option("background", "colour behind the splats (default: '#181a20')", str, "'#RRGGBB'"),
]
VOXEL_SIZE = Option(
    "voxel_size", "side of a voxel of collision data (default: 0.05)", float, "METRES"
)
PAGE = [
    EYE,
    TARGET,
    Option("walk", "start a page on foot, with a floor and walls that hold"),
    VOXEL_SIZE,
    VIEWER,
]
