"""`render`, and the PNG output, which `preview` writes."""

import io
import re
from collections.abc import Callable, Sequence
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
from splatflow.engine.plan import Plan, PlanContext, Result, Stage, surveyed
from splatflow.engine.workspace.workspace import Workspace
from splatflow.formats.splat_values import Array
from splatflow.splats.cloud import Cloud
from splatflow.splats.datasets import from_dataset
from splatflow.splats.render.camera import Camera
from splatflow.splats.render.drawing import Develop, Patch, assembled, drawing, strips_of
from splatflow.splats.render.framing import whereabouts
from splatflow.splats.render.shot import Shot
from splatflow.splats.scene.survey import Scene, surveying
from splatflow.storage.address import PathLike
from splatflow.storage.location import Location
from splatflow.storage.requests import requests_to_read, requests_to_write

if TYPE_CHECKING:
    import xarray as xr

BACKGROUND = "#181a20"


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
        background: The colour behind the splats, as "#RRGGBB".
        resources: The memory, workers and scratch to use. The picture comes on top of the memory.

    Returns:
        Float32 over (y, x), top row first: `colour` by `channel` and `alpha`, both from 0 to 1,
        and `depth` along the view, where alpha reaches a half. It is NaN where nothing is drawn.

    >>> picture = splatflow.render(splatflow.open_cloud("scan.ply"), size=(320, 200), fov=50)
    >>> picture.colour.shape
    (200, 320, 3)
    """
    import xarray as xr

    splats, develop = from_dataset(cloud), partial(_layers, checked_colour(background))
    placing = {"eye": eye, "target": target, "fov": fov, "azimuth": azimuth, "elevation": elevation}

    def then(camera: Camera, _: PlanContext) -> Plan[Array]:
        return Plan([], lambda _, patches: assembled(patches, camera, develop))

    shot = Shot.of(splats, size, up, inside, grid, cameras, **placing)
    plan = partial(_plan, splats, shot, develop, then)
    layers = Job(plan, inputs=[*splats.inputs, *shot.own.files]).run(resources)
    return xr.Dataset(
        {
            "colour": (("y", "x", "channel"), layers[..., :3]),
            "alpha": (("y", "x"), layers[..., 3]),
            "depth": (("y", "x"), layers[..., 4]),
        }
    )


def write(
    cloud: Cloud,
    target: Location,
    /,
    size: int | tuple[int, int] = 1024,
    background: str = BACKGROUND,
    **placing: Any,
) -> Job[Written]:
    """Write what `render` draws as a PNG."""
    shot = Shot.of(cloud, size, **placing)
    develop = partial(colour_bytes, checked_colour(background))

    def then(camera: Camera, context: PlanContext) -> Plan[Written]:
        pixels = camera.width * camera.height
        purpose = f"a preview of {camera.width:,}x{camera.height:,} pixels"
        # The picture as an array, as Pillow's image and as a PNG.
        stage = Stage("Joining", [None], 10 * pixels + 2 * MB, purpose=purpose)

        def run(workspace: Workspace, patches: list[Patch]) -> Written:
            staged = workspace.staged(target)
            workspace.run(stage, lambda _: Call(_write_png, patches, camera, develop, staged))
            return Written(path="", count=pixels, bytes=0)

        requests = strips_of(camera) * requests_to_read(context.scratch) + requests_to_write(target)
        return Plan([stage], run, output_bytes=3 * pixels, files=1, requests=requests)

    plan, name = partial(_plan, cloud, shot, develop, then), cloud.kept_blocks(cloud.variables).name
    inputs = [*cloud.inputs, *shot.own.files]
    return Job(plan, identity=(name, shot.own.identity), inputs=inputs, destination=target)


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
    from PIL import Image

    Image.fromarray(pixels).save(encoded := io.BytesIO(), "PNG", compress_level=3)
    return encoded.getbuffer()


def _plan(
    cloud: Cloud,
    shot: Shot,
    develop: Develop,
    then: Callable[[Camera, PlanContext], Plan[Result]],
    context: PlanContext,
) -> Plan[Result]:
    """Plan a survey, and the picture that follows from it. `then` plans the use of its patches."""

    def rest(scene: Scene | None) -> Plan[Result]:
        (cameras, whole), sample = shot.cameras(scene), scene.sample if scene else None
        picturing, using = drawing(cloud, cameras, sample, develop, context), then(whole, context)

        def run(workspace: Workspace) -> Result:
            patches = shot.laid_out(picturing.run(workspace))
            if sample and not patches:
                warn(f"No splat shows in this view. {whereabouts(cloud, sample)}")
            result: Result = using.run(workspace, patches)
            return result

        return Plan([picturing, using], run)

    return surveyed(surveying(cloud, context, shot.up), rest)


def _layers(background: Triple, planes: Array) -> Array:
    return np.concatenate([over(background, planes), planes[3:]]).transpose(1, 2, 0)


def _write_png(patches: list[Patch], camera: Camera, develop: Develop, target: Location) -> None:
    target.write(png_of(assembled(patches, camera, develop)))
