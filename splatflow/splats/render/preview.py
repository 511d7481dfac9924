"""A picture of a cloud of any size, on the CPU: one pass to frame it, and one to draw it."""

import io
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from splatflow.core.arguments import number, whole_number
from splatflow.core.errors import SplatflowError
from splatflow.core.resources import Resources
from splatflow.core.sizes import MB, ceil_div
from splatflow.core.written import Written
from splatflow.engine.calls import Call
from splatflow.engine.job import Job
from splatflow.engine.plan import Plan, Setting, Stage
from splatflow.engine.workspace.workspace import Workspace
from splatflow.formats.splat_values import Array, Block
from splatflow.splats.cloud import Cloud
from splatflow.splats.quantities import opacity_in
from splatflow.splats.render import stipple
from splatflow.splats.render.camera import Camera, checked_up
from splatflow.splats.render.stipple import Brush
from splatflow.splats.scan import Scan, nothing_kept
from splatflow.splats.sort.morton import Landmarks
from splatflow.splats.sort.records import kept_rows
from splatflow.storage.address import PathLike
from splatflow.storage.location import Location

SMALLEST_SIZE, LARGEST_SIZE = 16, 8192
AZIMUTH, ELEVATION = 30.0, 25.0
BACKGROUND = (24, 26, 32)

_SURVEYS_PER_SLOT, _CANVASES_PER_SLOT, _MOST_CANVASES = 8, 2, 256
_SAMPLED_SPLATS = 16_384
_MOST_SAMPLES, _LARGE_CLOUD = 10**7, 10**6
# However small its splats, a cloud scatters about this many dots for each sample of the canvas.
_LEAST_OVERDRAW = 4
# That may blur a splat by this many pixels, or by more where the cloud would hardly show.
_WIDEST_BLUR, _WIDEST_SPARSE_BLUR, _SPARSE_OVERDRAW = 0.5, 1.5, 0.25
# However large its splats, it scatters no more dots than the sum of these.
_MOST_OVERDRAW, _MOST_DOTS_PER_SPLAT = 24, 4
_STRIP_ROWS = 64
_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2


def preview_cloud(
    cloud: Cloud,
    destination: PathLike,
    *,
    size: int = 1024,
    up: str | None = None,
    azimuth: float = AZIMUTH,
    elevation: float = ELEVATION,
    resources: Resources | None = None,
    overwrite: bool = False,
) -> Written:
    """Draw the kept splats as a PNG, `size` pixels along its longer side, framed on their bulk.

    Args:
        up: The axis that points up: "x", "y", "z", or one of them after a "-". By default it is "z"
            for a cloud with a CRS or flat along z, else "-y" unless it then stands on its head.
        azimuth: Degrees that the eye is moved to the right, around the subject.
        elevation: Degrees that it is raised; 90 looks straight down.
    """
    target = Location.of(destination)
    size = whole_number("size", size, SMALLEST_SIZE, LARGEST_SIZE)
    up = checked_up(up) if up is not None else "z" if cloud.attrs.get("crs") else None
    view = size, up, number("azimuth", azimuth), number("elevation", elevation)
    glance = Scan(cloud, ["position", "log_scale", "opacity_logit"])
    scan = Scan(cloud, ["position", "log_scale", "rotation", "sh_dc", "opacity_logit"])
    step = ceil_div(scan.rows, _SAMPLED_SPLATS)

    def plan(setting: Setting) -> Plan[Written]:
        surveying = glance.plan("Surveying", _SURVEYS_PER_SLOT * setting.budget.slots, setting)

        def run(workspace: Workspace) -> Written:
            glimpse = _joined(surveying.run(workspace, _glimpse, step), cloud)
            brush = _brush(glimpse, step, Camera.framing(glimpse.extents(), *view))
            return workspace.execute(_drawing(scan, brush, target, setting))

        return Plan([surveying], run)

    job = Job(plan, identity=(scan.name, view), inputs=cloud.inputs, destination=target)
    return job.run(resources, overwrite)


def _drawing(scan: Scan, brush: Brush, target: Location, setting: Setting) -> Plan[Written]:
    """Plan the second pass, whose canvas follows from what the first one saw."""
    pixels, canvas_bytes = brush.camera.width * brush.camera.height, 4 * math.prod(brush.shape)
    purpose = f"a preview of {max(brush.camera.width, brush.camera.height):,} pixels"
    canvases = min(_CANVASES_PER_SLOT * setting.budget.slots, _MOST_CANVASES)
    drawing = scan.plan("Drawing", canvases, setting, canvas_bytes, purpose)
    # The picture as an array, as Pillow's image and as a PNG, and the strips on their way.
    joining_bytes = 10 * pixels + 8 * _STRIP_ROWS * brush.samples * brush.shape[1] + 2 * MB
    joining = Stage("Joining", [None], joining_bytes, purpose=purpose)

    def run(workspace: Workspace) -> Written:
        folder = workspace.folder("canvases")
        files = [folder / name for name in drawing.run(workspace, _draw, brush, folder)]
        workspace.run(joining, lambda _: Call(_develop, files, brush, workspace.staged(target)))
        return Written(path="", count=pixels, bytes=0)

    return Plan(
        [drawing, joining], run, output_bytes=3 * pixels, scratch_bytes=canvases * canvas_bytes
    )


class _Glimpse(NamedTuple):
    """What the first pass learns."""

    kept: int
    landmarks: Landmarks
    sample: Array
    """A row a sampled splat: its position, its usual radius as seen from any side, its opacity."""

    def extents(self) -> Array:
        """Return rows of a position, and how far from it the splat shows."""
        if len(self.sample) >= len(self.landmarks.positions) / 2:
            radius, alpha = self.sample[:, 3:].T
            return np.column_stack([self.sample[:, :3], 3 * radius * np.sqrt(alpha)])
        # Filters left little of the sample, which was drawn for the whole cloud.
        return np.pad(self.landmarks.positions.astype(np.float64), [(0, 0), (0, 1)])


def _joined(parts: Sequence[_Glimpse], cloud: Cloud) -> _Glimpse:
    kept, landmarks, samples = zip(*parts, strict=True)
    glimpse = _Glimpse(sum(kept), Landmarks.merged(*landmarks), np.concatenate(samples))
    if not glimpse.kept:
        raise nothing_kept(cloud)
    if not len(glimpse.landmarks.hashes):
        raise SplatflowError(
            f"There is nothing to draw: none of the {glimpse.kept:,} splats has a finite position."
        )
    return glimpse


def _glimpse(blocks: Iterator[Block], starts: Sequence[int], step: int) -> _Glimpse:
    kept, landmarks, samples = 0, Landmarks.none(), [np.empty((0, 5))]
    for start in starts:
        block = next(blocks)
        if len(rows := kept_rows(block)):
            kept, landmarks = kept + len(rows), landmarks.including(block["position"], rows)
            samples.append(_sample(block, start, step))
        del block  # Or it is held while the next is read.
    return _Glimpse(kept, landmarks, np.concatenate(samples))


def _sample(block: Block, start: int, step: int) -> Array:
    """Draw one of every `step` rows: not the first, which could fall in step with a pattern."""
    count = len(block["position"])
    runs = np.arange(start // step, ceil_div(start + count, step))
    rows = runs * step + (runs * _GOLDEN_RATIO % 1 * step).astype(np.int64) - start
    rows = rows[(rows >= 0) & (rows < count)]
    rows = rows[block["keep"][rows]] if "keep" in block else rows
    drawn = {name: values[rows] for name, values in block.items()}
    with np.errstate(all="ignore"):
        a, b, c = np.exp(drawn["log_scale"].astype(np.float64)).T
        radius = (((a * b) ** 2 + (b * c) ** 2 + (c * a) ** 2) / 3) ** 0.25
    sample = np.column_stack([drawn["position"], radius, opacity_in(drawn)])
    return np.asarray(sample[np.isfinite(sample).all(axis=1)])


def _brush(glimpse: _Glimpse, step: int, camera: Camera) -> Brush:
    pixels = camera.width * camera.height
    finest = 4 if glimpse.kept < _LARGE_CLOUD else 2
    samples = max(1, min(finest, math.isqrt(_MOST_SAMPLES // pixels)))
    area = pixels * samples**2

    position, radius, alpha = np.split(glimpse.sample, [3, 4], axis=1)
    fenced = ((position >= camera.fence[0]) & (position <= camera.fence[1])).all(axis=1)
    weights = (
        math.tau * (radius * camera.zoom * samples) ** 2 * alpha * (1 + stipple.OVERLAP * alpha)
    )
    dots = math.fsum(np.minimum(weights[fenced, 0], stipple.LARGEST_SHARE * area)) * step
    blur = samples * (_WIDEST_BLUR if dots > _SPARSE_OVERDRAW * area else _WIDEST_SPARSE_BLUR)
    variance = min(_LEAST_OVERDRAW * area / glimpse.kept / math.tau, blur**2)
    allowed = _MOST_OVERDRAW * area + _MOST_DOTS_PER_SPLAT * glimpse.kept
    return Brush(camera, samples, variance, allowed / max(dots, allowed))


def _draw(blocks: Iterator[Block], starts: Sequence[int], brush: Brush, folder: Location) -> str:
    canvas = np.full(brush.shape, stipple.EMPTY, np.uint32)
    for start in starts:
        block = next(blocks)
        brush.draw(block, start, kept_rows(block), canvas)
        del block
    (folder / str(starts[0])).write(canvas)
    return str(starts[0])


def _develop(files: Sequence[Location], brush: Brush, target: Location) -> None:
    """Merge the canvases a strip at a time, and write the picture."""
    from PIL import Image

    picture = np.empty((brush.camera.height, brush.camera.width, 3), np.uint8)
    for top in range(0, len(picture), _STRIP_ROWS):
        pixels = picture[top : top + _STRIP_ROWS]
        merged = np.full((len(pixels) * brush.samples, brush.shape[1]), stipple.EMPTY, np.uint32)
        strip = np.empty_like(merged)
        for file in files:
            file.read_into(strip, top * brush.samples * strip.strides[0])
            np.minimum(merged, strip, out=merged)
        pixels[:] = stipple.resolved(merged, brush.samples, BACKGROUND)
    Image.fromarray(picture).save(encoded := io.BytesIO(), "PNG", compress_level=3)
    target.write(encoded.getbuffer())
