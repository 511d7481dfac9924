"""`compare`: how alike two clouds look."""

import math
import os
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from splatflow.core.arguments import number
from splatflow.core.errors import SplatflowError, printable
from splatflow.core.resources import Resources
from splatflow.core.sizes import format_size
from splatflow.core.wording import counted
from splatflow.engine.calls import Call
from splatflow.engine.job import Job
from splatflow.engine.plan import Plan, PlanContext, Stage, surveyed
from splatflow.engine.workspace.folders import OUR_FOLDER
from splatflow.engine.workspace.workspace import Workspace
from splatflow.formats.splat_values import COEFFS_BY_DEGREE, Array
from splatflow.splats.cloud import Cloud
from splatflow.splats.maps.change.scans import Surveyed, comparable, on_one_map
from splatflow.splats.quality.alignment import aligned, shift_between, stood_like
from splatflow.splats.quality.metrics import Score
from splatflow.splats.quality.report import WORST_VIEWS, change_lines, write_report
from splatflow.splats.quality.scoring import PIXEL_BYTES, SIZE, Views
from splatflow.splats.render.framing import checked_size, origin_of
from splatflow.splats.render.views import OwnCameras
from splatflow.splats.scene.sample import Sample, sampling
from splatflow.splats.scene.survey import Scene, known_up, surveying
from splatflow.splats.sources.open import cloud_of
from splatflow.storage.address import PathLike
from splatflow.storage.location import Location

if TYPE_CHECKING:
    import xarray as xr

_FIGURES = (
    *("added_volume", "removed_volume", "added_area", "removed_area"),
    *("compared_area", "uncertain_area", "noise", "pixel_size"),
)


class Comparison(dict[str, Any]):
    """What `compare --json` prints."""

    failure = ""
    """Says so if the PSNR is under the least that was asked for."""


def compare(
    a: "xr.Dataset | PathLike",
    b: "xr.Dataset | PathLike",
    *,
    size: int | tuple[int, int] = SIZE,
    up: str | None = None,
    cameras: PathLike | None = None,
    report: PathLike | None = None,
    min_psnr: float | None = None,
    change: PathLike | None = None,
    pixel_size: float | None = None,
    noise: float | None = None,
    resources: Resources | None = None,
    overwrite: bool = False,
) -> "xr.Dataset":
    """Draw two clouds from the same views, and score `b` against `a`. This computes when called.

    The views suit `a`: around an object, from far and near over a site, or from where people
    would stand in a place. Only pixels in which either cloud shows are scored.

    Args:
        a: The original: a cloud, or a path or URL that `open_cloud` reads.
        b: The cloud to judge.
        size: Each picture's (width, height) in pixels, or the side of a square.
        up: "x", "y", "z", or one of them after a "-". By default that of `a`, or a guess.
        cameras: Use the views of a COLMAP model, a transforms.json or a cameras.json instead.
        report: Where to write a page that shows the worst views and their differences.
        min_psnr: Raise an error if the PSNR is lower than this, once any report is written.
        change: Where to write a GeoTIFF of the surface of `b` minus that of `a`. A crop of either
            cloud bounds it.
        pixel_size: The side of its pixels; by default at most about the splats' spacing.
        noise: The greatest difference of height that is no change; by default a third of that.
        overwrite: Replace an earlier report or map.

    Returns:
        `psnr` in dB, at most 100, and `ssim`. Over `cloud`: `count`, `sh_degree` and `bytes`, which
        is NaN unless a path was given. Over `view`: `view_psnr`, `view_ssim`, `view_pixels`,
        `view_fov`, `eye` and `target`. With `change`: `added_volume`, `removed_volume`,
        `added_area`, `removed_area`, `compared_area`, `uncertain_area`, `noise` and `pixel_size`,
        in the attribute `unit` if the clouds have a CRS.

    >>> cloud = splatflow.open_cloud("scan.ply")
    >>> float(splatflow.compare(cloud, cloud, size=64).psnr)
    100.0
    """
    import xarray as xr

    names = [given if isinstance(given, str | os.PathLike) else None for given in (a, b)]
    options: dict[str, Any] = {"size": size, "up": up, "report": report, "min_psnr": min_psnr}
    options |= {"change": change, "pixel_size": pixel_size, "noise": noise}
    job = comparison_job(
        cloud_of(a, resources), cloud_of(b, resources), names=names, cameras=cameras, **options
    )
    if (found := job.run(resources, overwrite)).failure:
        raise SplatflowError(found.failure)

    def per_cloud(key: str, kind: type) -> tuple[str, Array]:
        return "cloud", np.array([found[side][key] for side in "ab"], kind)

    def per_view(key: str, *dims: str) -> tuple[tuple[str, ...], Array]:
        return ("view", *dims), np.array([view[key] for view in found["views"]])

    variables = {
        **{key: found[key] for key in ("psnr", "ssim", *_FIGURES) if key in found},
        **{key: per_cloud(key, int) for key in ("count", "sh_degree")},
        "bytes": per_cloud("bytes", float),
        **{f"view_{key}": per_view(key) for key in ("psnr", "ssim", "pixels", "fov")},
        **{key: per_view(key, "axis") for key in ("eye", "target")},
    }
    attrs = {key: found[key] for key in ("up", "fov", "unit") if found.get(key)}
    return xr.Dataset(variables, {"cloud": ["a", "b"]}, attrs)


def comparison_job(
    a: Cloud,
    b: Cloud,
    *,
    size: int | tuple[int, int] = SIZE,
    up: str | None = None,
    cameras: PathLike | None = None,
    report: PathLike | None = None,
    min_psnr: float | None = None,
    change: PathLike | None = None,
    pixel_size: float | None = None,
    noise: float | None = None,
    names: Sequence[Any] = (None, None),
    labels: Sequence[str | None] = (None, None),
) -> Job[Comparison]:
    """`names` are the paths of those that are files as they stand. `labels` name the others."""
    least = -math.inf if min_psnr is None else number("min_psnr", min_psnr)
    size, target = checked_size(size), None if report is None else Location.of(report)
    if target and not target.name.lower().endswith((".html", ".htm")):
        raise SplatflowError(f"A report is a web page, so {target} must end in .html.")
    paths, clouds = [name and str(Location.of(name)) for name in names], (a, b)
    titles = [path or label for path, label in zip(paths, labels, strict=True)]
    if change is not None:  # The extra `geotiff` and xarray are imported only for this.
        from splatflow.splats.maps.change.measuring import ChangeRequest
    elif pixel_size is not None or noise is not None:
        raise SplatflowError("pixel_size and noise are those of a map of change. Give --change.")
    request = None if change is None else ChangeRequest.of(change, pixel_size, noise)
    if not (a.is_made_up or b.is_made_up):
        a, b = aligned(*on_one_map(a, b) if request else clouds)
    upward, own = known_up(a, up), OwnCameras.of(a, cameras)

    def plan(context: PlanContext) -> Plan[Comparison]:
        one, other = surveying(a, context, upward), sampling(b, context)
        both = Plan([one, other], lambda workspace: (one.run(workspace), other.run(workspace)))
        return surveyed(both, partial(comparing, context))

    def comparing(context: PlanContext, surveys: tuple[Scene, Sample] | None) -> Plan[Comparison]:
        scene, second = surveys or (None, None)
        first = scene.sample if scene else None
        views, judged, shift = Views.of(scene, size, own), b, np.zeros(3)
        if first and second:
            judged, second = stood_like(a, b, first, second)
            shift = shift_between(a, judged, first, second, titles)
        drawings = views.drawing(a, first, context), views.drawing(judged, second, context, shift)
        scoring, camera = views.scoring(), views.points[0].camera
        page_bytes = 2 * PIXEL_BYTES * camera.width * camera.height * bool(target)
        reporting = Stage("Reporting", [target] * bool(target), page_bytes, purpose="the report")
        changing = [request.outline(a, b, context)] if request and not surveys else []
        if request and scene and first and second:
            both = comparable(Surveyed(a, first), Surveyed(judged, second), scene, shift)
            changing = [request.plan(*both, shift, scene.up, context)]

        def run(workspace: Workspace) -> Comparison:
            changes = [plan.run(workspace) for plan in changing]
            patches = [drawing.run(workspace) for drawing in drawings]
            scores = scoring.run(workspace, *patches)
            total, origin = Score.pooled(scores), origin_of(a)
            found = Comparison(psnr=total.psnr, ssim=total.ssim)
            found |= changes[0].figures if changes else {}
            samples = filter(None, (first, second))
            found |= zip("ab", map(_described, clouds, paths, titles, samples), strict=True)
            found |= {"size": [camera.width, camera.height], "up": views.up, "fov": camera.fov}
            found["views"] = [
                {"psnr": score.psnr, "ssim": score.ssim, "pixels": score.pixels}
                | {"eye": (at.camera.eye + origin).tolist()}
                | {"target": (at.target + origin).tolist(), "fov": at.camera.fov}
                for at, score in zip(views.points, scores, strict=True)
            ]
            worst = sorted(range(len(scores)), key=lambda at: scores[at].psnr)[:WORST_VIEWS]
            pairs = {at: tuple(views.picture(side, at) for side in patches) for at in worst}
            shown = found, pairs, changes[0].small_map if changes else None
            workspace.run(reporting, lambda at: Call(write_report, *shown, workspace.staged(at)))
            if total.psnr < least:
                found.failure = f"The PSNR of {total.psnr:.2f} dB is below {least:g} dB."
            return found

        return Plan([*changing, *drawings, scoring, reporting], run)

    outputs = [*filter(None, [target]), *([request.destination] if request else [])]
    inputs = [*a.inputs, *b.inputs, *own.files]
    return Job(plan, inputs=inputs, destination=outputs[0] if outputs else None, others=outputs[1:])


def comparison_text(found: Comparison) -> str:
    def line(label: str, side: dict[str, Any]) -> str:
        text = f"{side['count']:,} splats, harmonics of degree {side['sh_degree']}"
        text += f", {format_size(side['bytes'])}" if side["path"] else ""
        return f"{label:<6}{printable(side['name']) + ': ' if side['name'] else ''}{text}"

    views, worst = found["views"], min(view["psnr"] for view in found["views"])
    psnr = (
        f"PSNR  {found['psnr']:.2f} dB over {counted(len(views), 'view')}; {worst:.2f} in the worst"
    )
    lines = [line("A", found["a"]), line("B", found["b"]), psnr, f"SSIM  {found['ssim']:.4f}"]
    return "\n".join([*lines, *(f"{label:<10}{text}" for label, text in change_lines(found))])


def _described(cloud: Cloud, path: str | None, name: str | None, sample: Sample) -> dict[str, Any]:
    files = {at.url: at for at in cloud.inputs if not OUR_FOLDER.search(at.url)}
    size = sum(at.total_bytes() for at in files.values()) if path else None
    degree = COEFFS_BY_DEGREE.index(cloud.coeffs)
    return {"path": path, "name": name, "count": sample.kept, "bytes": size, "sh_degree": degree}
