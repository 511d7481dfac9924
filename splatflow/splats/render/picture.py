"""`render`, and the outputs that `preview` writes: pictures, still or moving."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from splatflow.core.arguments import Triple
from splatflow.core.errors import SplatflowError, warn
from splatflow.core.resources import Resources
from splatflow.core.sizes import MB
from splatflow.core.written import Written
from splatflow.engine.calls import Call
from splatflow.engine.job import Job
from splatflow.engine.plan import Plan, PlanContext, Stage, surveyed
from splatflow.engine.workspace.workspace import Workspace
from splatflow.formats.pictures import encoded, video_library
from splatflow.formats.splat_values import Array
from splatflow.splats.cloud import Cloud
from splatflow.splats.datasets import from_dataset
from splatflow.splats.render.blend import PLANES
from splatflow.splats.render.drawing import Develop, Patch, drawing, strips_of
from splatflow.splats.render.filming import filming, takes_for
from splatflow.splats.render.framing import whereabouts
from splatflow.splats.render.movie import STILL_PIXEL_BYTES, movie, numbered
from splatflow.splats.render.panorama import BAND_BYTES
from splatflow.splats.render.shot import Shot, Still
from splatflow.splats.scene.sample import Sample
from splatflow.splats.scene.survey import Scene, surveying
from splatflow.storage.address import PathLike
from splatflow.storage.location import Location
from splatflow.storage.requests import requests_to_read, requests_to_write

if TYPE_CHECKING:
    import xarray as xr

BACKGROUND = "#181a20"

_FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG", ".webp": "WEBP", ".mp4": "MP4"}
_TURNTABLE = 120


def render(
    cloud: "xr.Dataset",
    *,
    size: int | tuple[int, int] = 1024,
    eye: Sequence[float] | None = None,
    target: Sequence[float] | None = None,
    fov: float | None = None,
    up: str | None = None,
    azimuth: float | None = None,
    elevation: float | None = None,
    inside: bool = False,
    grid: bool = False,
    cameras: PathLike | None = None,
    turntable: int | None = None,
    track: PathLike | None = None,
    frames: int | None = None,
    panorama: bool = False,
    background: str = BACKGROUND,
    resources: Resources | None = None,
) -> "xr.Dataset":
    """Draw a cloud's kept splats as a viewer would, on the CPU. This computes when called.

    The view is orthographic and framed on the bulk of the cloud, unless `eye` or `fov` is given.

    Args:
        size: (width, height) in pixels, or the longer side; from 16 to 8,192.
        eye: Where the camera is, in world coordinates.
        target: The point in the middle of the picture; by default the middle of the bulk.
        fov: The vertical field of view in degrees; 45 if only `eye` is given.
        up: "x", "y", "z", or one of them after a "-". By default the cloud's own, or a guess.
        azimuth: Without `eye`, degrees that the camera is moved to the right; by default 30.
        elevation: Without `eye`, degrees that it is raised; by default 25. 90 looks straight down.
        inside: Look from the best place to stand in an interior or on a site.
        grid: Draw a sheet of six views: those of `inside`, of `cameras`, or else of `compare`.
        cameras: Look through the first camera of a COLMAP model, transforms.json or cameras.json.
        turntable: Draw this many frames once around the cloud, or on the spot inside a place.
        track: Draw a frame for each of those cameras, or a SuperSplat or nerfstudio animation.
        frames: Spread this many frames smoothly along the track instead.
        panorama: Draw all that is around the eye, equirectangular and half as high as wide.
        background: The colour behind the splats, as "#RRGGBB".
        resources: The memory, workers and scratch to use. The picture comes on top of the memory.

    Returns:
        Float32 over (y, x), top row first: `colour` by `channel` and `alpha`, both from 0 to 1,
        and `depth` along the view, where alpha reaches a half. It is NaN where nothing is drawn.
        With `turntable` or `track` they are over `frame` first.

    >>> picture = splatflow.render(splatflow.open_cloud("scan.ply"), size=(320, 200), fov=50)
    >>> picture.colour.shape
    (200, 320, 3)
    """
    import xarray as xr

    splats, develop = from_dataset(cloud), partial(_layers, checked_colour(background))
    placing = {"eye": eye, "target": target, "fov": fov, "azimuth": azimuth, "elevation": elevation}
    switches = {"inside": inside, "grid": grid, "panorama": panorama}
    shot = Shot.of(splats, size, up, cameras, turntable, track, frames, None, **placing, **switches)
    drawn: list[Array] = []

    def then(stills: list[Still], sample: Sample | None, context: PlanContext) -> Plan[bool]:
        whole, takes = stills[0].whole, takes_for(len(stills), 4 * context.budget.slots)
        picturing = drawing(splats, stills[0].cameras, sample, develop, context)
        if shot.moves:
            held = 2 * 4 * PLANES * stills[0].pixels
            film = filming(splats, stills, sample, develop, takes, held, context)

        def one(workspace: Workspace) -> bool:
            drawn.append(stills[0].picture(patches := picturing.run(workspace), develop))
            return any(patches)

        def many(workspace: Workspace) -> bool:
            folders, shows = film.run(workspace, _keep_layers)
            drawn.append(np.empty((len(stills), whole.height, whole.width, PLANES), np.float32))
            for folder, take in zip(folders, takes, strict=True):
                for number in take:
                    (folder / str(number)).read_into(drawn[0][number])
            return bool(shows)

        return Plan([film], many) if shot.moves else Plan([picturing], one)

    Job(partial(_plan, splats, shot, then), inputs=[*splats.inputs, *shot.files]).run(resources)
    (layers,), dims = drawn, ("frame",) * shot.moves + ("y", "x")
    return xr.Dataset(
        {
            "colour": ((*dims, "channel"), layers[..., :3]),
            "alpha": (dims, layers[..., 3]),
            "depth": (dims, layers[..., 4]),
        }
    )


def write(
    cloud: Cloud, target: Location, /, background: str = BACKGROUND, **placing: Any
) -> Job[Written]:
    """Write what `render` draws, in the format that the name tells."""
    format = _FORMATS[os.path.splitext(f"_{target.name}")[1].lower()]
    placing = {name: at for name, at in placing.items() if at is not None and at is not False}
    if format == "MP4":
        video_library()
        if not placing.keys() & {"turntable", "track"}:
            if still := placing.keys() & {"panorama", "grid", "cameras"}:
                raise SplatflowError(
                    f"{target} is a video, and {min(still)} alone gives one picture. Give --track, "
                    "or end the name in .jpg, .png or .webp."
                )
            placing["turntable"] = _TURNTABLE
    shot = Shot.of(cloud, **{"size": 2048 if "panorama" in placing else 1024, **placing})
    develop = partial(colour_bytes, checked_colour(background))
    is_numbered = shot.moves and format in ("PNG", "JPEG")
    if "fps" in placing and (is_numbered or not shot.moves):
        raise SplatflowError("fps is for a turntable or a track in a .mp4 or a .webp.")

    def then(stills: list[Still], sample: Sample | None, context: PlanContext) -> Plan[bool]:
        if shot.moves:
            return movie(cloud, target, format, shot.fps, develop, stills, sample, context)
        (still,), cameras = stills, stills[0].cameras
        picturing = drawing(cloud, cameras, sample, develop, context)
        purpose = f"a preview of {still.whole.width:,}x{still.whole.height:,} pixels"
        held = (10 if format == "PNG" else STILL_PIXEL_BYTES) * still.pixels + 2 * MB
        held += BAND_BYTES * (still.kind == "panorama")
        stage = Stage("Joining", [None], held, purpose=purpose)

        def run(workspace: Workspace) -> bool:
            patches, staged = picturing.run(workspace), workspace.staged(target)
            workspace.run(stage, lambda _: Call(_write, still, patches, develop, format, staged))
            return any(patches)

        reads = len(cameras) * strips_of(cameras[0]) * requests_to_read(context.scratch)
        size, requests = 3 * still.pixels, reads + requests_to_write(target)
        return Plan([picturing, stage], run, output_bytes=size, files=1, requests=requests)

    if format == "MP4":
        shot = replace(shot, has_even_sides=True)
    *others, last = numbered(target, shot.frames) if is_numbered else [target.name]
    return Job(
        partial(_plan, cloud, shot, then),
        identity=(cloud.kept_blocks(cloud.variables).name, shot.identity),
        inputs=[*cloud.inputs, *shot.files],
        destination=target.parent / last if is_numbered else target,
        companions=others,
        named=target.name if is_numbered else None,
    )


def checked_colour(colour: object) -> Triple:
    if not isinstance(colour, str) or not re.fullmatch("#?[0-9a-fA-F]{6}", colour):
        raise SplatflowError(f"background must be a colour like '#1a2b3c', not {colour!r:.40}.")
    red, green, blue = (byte / 255 for byte in bytes.fromhex(colour[-6:]))
    return red, green, blue


def over(background: Triple, planes: Array) -> Array:
    """Return the colours as (channel, row, column), from 0 to 1."""
    behind = np.array(background, np.float32)[:, None, None] * (1 - planes[3])
    return np.asarray((planes[:3] + behind).clip(0, 1))


def to_bytes(shares: Array) -> Array:
    return np.asarray(shares * np.float32(255) + np.float32(0.5), np.uint8)


def colour_bytes(background: Triple, planes: Array) -> Array:
    return to_bytes(over(background, planes)).transpose(1, 2, 0)


def png_of(pixels: Array) -> memoryview:
    return encoded(pixels, "PNG")


def _plan(
    cloud: Cloud,
    shot: Shot,
    then: Callable[[list[Still], Sample | None, PlanContext], Plan[bool]],
    context: PlanContext,
) -> Plan[Written]:
    """Plan a survey, and the pictures that follow from it. `then` tells if any splat shows."""

    def rest(scene: Scene | None) -> Plan[Written]:
        stills, sample = shot.stills(scene), scene.sample if scene else None
        picturing = then(stills, sample, context)

        def run(workspace: Workspace) -> Written:
            if not picturing.run(workspace) and sample:
                warn(f"No splat shows in this view. {whereabouts(cloud, sample)}")
            return Written(path="", count=len(stills) * stills[0].pixels, bytes=0)

        return Plan([picturing], run)

    return surveyed(surveying(cloud, context, shot.up), rest)


def _layers(background: Triple, planes: Array) -> Array:
    return np.concatenate([over(background, planes), planes[3:]]).transpose(1, 2, 0)


def _keep_layers(frames: Iterator[Array], take: range, folder: Location) -> Location:
    for number, layers in zip(take, frames, strict=True):
        (folder / str(number)).write(layers)
    return folder


def _write(
    still: Still, patches: list[list[Patch]], develop: Develop, format: str, target: Location
) -> None:
    target.write(encoded(still.picture(patches, develop), format, still.kind == "panorama"))
