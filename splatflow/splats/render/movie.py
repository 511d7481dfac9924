"""Frames as an MP4, an animated WebP, or numbered pictures."""

import os
import tempfile
from collections.abc import Iterator, Sequence
from functools import partial

from splatflow.core import progress
from splatflow.core.sizes import MB, ceil_div
from splatflow.engine.calls import Call
from splatflow.engine.plan import Plan, PlanContext, Stage
from splatflow.engine.workspace.joining import joining
from splatflow.engine.workspace.workspace import Workspace
from splatflow.formats import pictures
from splatflow.formats.splat_values import Array
from splatflow.splats.cloud import Cloud
from splatflow.splats.render.drawing import Develop
from splatflow.splats.render.filming import filming, takes_for
from splatflow.splats.render.shot import Still
from splatflow.splats.scene.sample import Sample
from splatflow.storage.location import Location
from splatflow.storage.pieces import Span, spilled
from splatflow.storage.requests import requests_to_read, requests_to_write

STILL_PIXEL_BYTES = 14
"""A picture as an array, as Pillow's image, and in its encoder."""

# Each clip starts with a whole picture. Their lengths decide the bytes, so no budget may set them.
_CLIP_FRAMES = 20
_TASKS_PER_SLOT = 4
_FFMPEG_BYTES = 40 * MB


def numbered(target: Location, frames: int) -> list[str]:
    stem, ending = os.path.splitext(target.name)
    return [f"{stem}.{number:0{max(4, len(str(frames - 1)))}}{ending}" for number in range(frames)]


def movie(
    cloud: Cloud,
    target: Location,
    format: str,
    fps: float,
    develop: Develop,
    stills: Sequence[Still],
    sample: Sample | None,
    context: PlanContext,
) -> Plan[bool]:
    """Plan the file or the files. It returns whether any splat showed."""
    count, first = len(stills), stills[0]
    size, held = count * first.pixels // 4, STILL_PIXEL_BYTES * first.pixels
    takes = takes_for(count, max(_TASKS_PER_SLOT * context.budget.slots, count // _CLIP_FRAMES))
    if format == "MP4":
        takes = takes_for(count, ceil_div(count, _CLIP_FRAMES))
        held += _FFMPEG_BYTES + pictures.X264_PIXEL_BYTES * first.pixels
    frames = filming(cloud, stills, sample, develop, takes, held, context)
    width, height = first.whole.width, first.whole.height

    def as_mp4(workspace: Workspace) -> bool:
        clips, shows = frames.run(workspace, partial(_keep_clip, width, height, fps))
        places = workspace.folder("video"), workspace.staged(target)
        workspace.run(muxing, lambda _: Call(_join_clips, clips, fps, *places))
        return bool(shows)

    def as_webp(workspace: Workspace) -> bool:
        spans, shows = frames.run(workspace, partial(_keep_webp, fps))
        header = pictures.webp_header(width, height, sum(span.size for span in spans))
        file.run(workspace, [header, *spans])
        return bool(shows)

    def as_files(workspace: Workspace) -> bool:
        staged = workspace.staged(target.parent / numbered(target, count)[0]).parent / target.name
        keep = partial(_keep_files, staged, count, format, first.kind == "panorama")
        _, shows = frames.run(workspace, keep)
        progress.note(f"The frames are {' to '.join(numbered(target, count)[:: count - 1 or 1])}.")
        return bool(shows)

    if format == "MP4":
        requests = len(takes) * requests_to_read(context.scratch) + requests_to_write(target, size)
        muxing = Stage("Joining", [None], held, scratch_bytes=2 * size, requests=requests)
        return Plan([frames, muxing], as_mp4, output_bytes=size, files=1)
    if format == "WEBP":
        file = joining(target, size, len(takes), context)
        return Plan([frames, file], as_webp, scratch_bytes=size)
    size, requests = size * (6 if format == "PNG" else 2), count * requests_to_write(target)
    return Plan([frames], as_files, output_bytes=size, files=count, requests=requests)


def _keep_clip(
    width: int, height: int, fps: float, frames: Iterator[Array], _: range, file: Location
) -> Span:
    return spilled(file, pictures.mp4_clip(frames, width, height, fps))


def _keep_webp(fps: float, frames: Iterator[Array], take: range, file: Location) -> Span:
    return spilled(file, *map(partial(pictures.webp_frame, fps=fps), frames, take))


def _keep_files(
    target: Location,
    count: int,
    format: str,
    is_panorama: bool,
    frames: Iterator[Array],
    take: range,
    _: Location,
) -> None:
    for name, pixels in zip(numbered(target, count)[take.start : take.stop], frames, strict=True):
        (target.parent / name).write(pictures.encoded(pixels, format, is_panorama))


def _join_clips(clips: Sequence[Span], fps: float, scratch: Location, target: Location) -> None:
    scratch.make_folder()
    with tempfile.TemporaryDirectory(dir=scratch.url if scratch.is_local else None) as folder:
        path = os.path.join(folder, "whole.mp4")
        pictures.join_mp4((clip.location.read() for clip in clips), fps, path)
        Location(path).copy_to(target)
