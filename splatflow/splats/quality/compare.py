"""`compare`: how alike two clouds look."""

import os
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from splatflow.core.errors import SplatflowError, warn
from splatflow.core.records import load
from splatflow.core.resources import Resources
from splatflow.engine.calls import Call
from splatflow.engine.job import Job, finished
from splatflow.engine.plan import Plan, Setting, Stage
from splatflow.engine.workspace.folders import OUR_FOLDER
from splatflow.engine.workspace.workspace import Workspace
from splatflow.formats.splat_values import COEFFS_BY_DEGREE, Array
from splatflow.place.axes import upright
from splatflow.place.crs import same_crs
from splatflow.splats.catalog import REPROJECT
from splatflow.splats.cloud import Cloud
from splatflow.splats.datasets import from_dataset
from splatflow.splats.edits.turning import in_world_axes, turned_up
from splatflow.splats.frames import frame_of, labelled
from splatflow.splats.quality.metrics import Score
from splatflow.splats.quality.report import WORST_VIEWS, write_report
from splatflow.splats.quality.scoring import PIXEL_BYTES, SIZE, reference_pictures, scored
from splatflow.splats.render.camera import turned
from splatflow.splats.render.framing import FOV, checked_size, known_up, origin_of, point_text
from splatflow.splats.render.sample import Sample, sampling, trimmed
from splatflow.splats.sources.open import opened
from splatflow.storage.address import PathLike
from splatflow.storage.location import Location

if TYPE_CHECKING:
    import xarray as xr

_STRAYS = 0.001
_QUANTILES = np.linspace(0.05, 0.95, 19)


class Side(NamedTuple):
    cloud: Cloud
    path: str | None = None
    bytes: int | None = None

    @classmethod
    def of(cls, given: "xr.Dataset | PathLike", resources: Resources | None, **how: Any) -> "Side":
        if not isinstance(given, str | os.PathLike):
            return cls(from_dataset(given))
        cloud = finished(opened(given, **how), resources)
        files = {at.url: at for at in cloud.inputs if not OUR_FOLDER.search(at.url)}
        return cls(cloud, str(Location.of(given)), sum(at.total_bytes() for at in files.values()))


def compare(
    a: "xr.Dataset | PathLike",
    b: "xr.Dataset | PathLike",
    *,
    size: int | tuple[int, int] = SIZE,
    up: str | None = None,
    report: PathLike | None = None,
    resources: Resources | None = None,
    overwrite: bool = False,
) -> "xr.Dataset":
    """Draw two clouds from the same views, and score `b` against `a`. This computes when called.

    The views suit `a`: around an object, or from far and near over a site. Only pixels in which
    either cloud shows are scored.

    Args:
        a: The original: a cloud, or a path or URL that `open_cloud` reads.
        b: The cloud to judge.
        size: Each picture's (width, height) in pixels, or the side of a square.
        up: "x", "y", "z", or one of them after a "-". By default that of `a`, or a guess.
        report: Where to write a page that shows the worst views and their differences.
        overwrite: Replace an earlier report.

    Returns:
        `psnr` in dB, at most 100, and `ssim`. Over `cloud`: `count`, `sh_degree` and `bytes`, which
        is NaN unless a path was given. Over `view`: `view_psnr`, `view_ssim`, `view_pixels`, `eye`
        and `target`.

    >>> cloud = splatflow.open_cloud("scan.ply")
    >>> float(splatflow.compare(cloud, cloud, size=64).psnr)
    100.0
    """
    import xarray as xr

    sides = Side.of(a, resources), Side.of(b, resources)
    found = comparison_job(*sides, size=size, up=up, report=report).run(resources, overwrite)

    def per_cloud(key: str, kind: type) -> tuple[str, Array]:
        return "cloud", np.array([found[side][key] for side in "ab"], kind)

    def per_view(key: str, *dims: str) -> tuple[tuple[str, ...], Array]:
        return ("view", *dims), np.array([view[key] for view in found["views"]])

    variables = {
        **{key: found[key] for key in ("psnr", "ssim")},
        **{key: per_cloud(key, int) for key in ("count", "sh_degree")},
        "bytes": per_cloud("bytes", float),
        **{f"view_{key}": per_view(key) for key in ("psnr", "ssim", "pixels")},
        **{key: per_view(key, "axis") for key in ("eye", "target")},
    }
    return xr.Dataset(variables, {"cloud": ["a", "b"]}, {key: found[key] for key in ("up", "fov")})


def checked_report(report: PathLike | None) -> Location | None:
    target = None if report is None else Location.of(report)
    if target and not target.name.lower().endswith((".html", ".htm")):
        raise SplatflowError(f"A report is a web page, so {target} must end in .html.")
    return target


def comparison_job(
    a: Side, b: Side, *, size: Any = SIZE, up: str | None = None, report: PathLike | None = None
) -> Job[dict[str, Any]]:
    """Return the job whose result is what `compare --json` prints."""
    a, b = _in_common_axes(a, b)
    size, upward, target = checked_size(size), known_up(a.cloud, up), checked_report(report)

    def plan(setting: Setting) -> Plan[dict[str, Any]]:
        surveys = [sampling(side.cloud, setting) for side in (a, b)]

        def run(workspace: Workspace) -> dict[str, Any]:
            samples = [survey.run(workspace) for survey in surveys]
            judged, samples[1] = _stood_like(a.cloud, b.cloud, *samples)
            shift = _shift(a, b._replace(cloud=judged), *samples)
            reference = reference_pictures(workspace, a.cloud, samples[0], size, upward)
            other, scores = scored(workspace, reference, judged, samples[1], shift)
            total, origin = Score.pooled(scores), origin_of(a.cloud)
            found: dict[str, Any] = {"psnr": total.psnr, "ssim": total.ssim}
            for key, side, sample in zip("ab", (a, b), samples, strict=True):
                degree = COEFFS_BY_DEGREE.index(side.cloud.coeffs)
                found[key] = {"path": side.path, "count": sample.kept, "bytes": side.bytes}
                found[key]["sh_degree"] = degree
            camera = reference.views[0].camera
            found |= {"size": [camera.width, camera.height], "up": reference.up, "fov": FOV}
            found["views"] = [
                {"psnr": score.psnr, "ssim": score.ssim, "pixels": score.pixels}
                | {
                    "eye": (at.camera.eye + origin).tolist(),
                    "target": (at.target + origin).tolist(),
                }
                for at, score in zip(reference.views, scores, strict=True)
            ]
            if target:
                worst = sorted(range(len(scores)), key=lambda at: scores[at].psnr)[:WORST_VIEWS]
                pairs = {at: (reference.only(at), other.only(at)) for at in worst}
                stage = Stage("Reporting", [None], 2 * PIXEL_BYTES * camera.width * camera.height)
                stage = replace(stage, purpose="the report")
                staged = workspace.staged(target)
                workspace.run(stage, lambda _: Call(write_report, found, pairs, staged))
            return found

        return Plan(surveys, run)

    return Job(plan, inputs=[*a.cloud.inputs, *b.cloud.inputs], destination=target)


def _in_common_axes(a: Side, b: Side) -> tuple[Side, Side]:
    """Bring the second into the first's frame, as far as both state theirs."""
    first, second = frame_of(a.cloud), frame_of(b.cloud)
    if not second.crs:
        # A copy that lost its CRS has the map's axes, or those of the level frame.
        is_level = first.is_earth_centred and (first.up or first.heading is not None)
        cloud = turned_up(a.cloud, "-y") if is_level else in_world_axes(a.cloud)
        up = frame_of(cloud).up
        return a._replace(cloud=cloud), b._replace(cloud=turned_up(b.cloud, up)) if up else b
    if not first.crs:
        if second.is_earth_centred:
            raise SplatflowError(
                f"The second cloud stands on the globe, in {second.crs:.60}, and the first has no "
                "CRS, so they have no views in common. Compare a copy that was given no place."
            )
        return a, b
    if same_crs(first.crs, second.crs):
        moved = in_world_axes(b.cloud)
    elif second.is_earth_centred:
        moved = load(REPROJECT.function)(b.cloud, first.crs)
    else:
        raise SplatflowError(
            f"The clouds are in different coordinate systems, {first.crs:.60} and "
            f"{second.crs:.60}, so they have no views in common. Put both in one, with "
            "convert --to-crs."
        )
    return a._replace(cloud=in_world_axes(a.cloud)), b._replace(cloud=moved)


def _stood_like(a: Cloud, b: Cloud, first: Sample, second: Sample) -> tuple[Cloud, Sample]:
    """Turn back a copy that was stood up by a format which cannot say so, if it then fits best."""
    own, other, candidates = frame_of(a), frame_of(b), [(b, second)]
    if own.up and other.to_y_up is None:
        for up in ("-y", "y"):
            position = turned(upright(own.up).T @ upright(up), second.position)
            back = turned_up(labelled(b, up=up), own.up)
            candidates.append((back, replace(second, position=position)))

    def misfit(candidate: tuple[Cloud, Sample]) -> float:
        wanted, found = (
            np.quantile(sample.position, _QUANTILES, axis=0) for sample in (first, candidate[1])
        )
        return float(np.std(wanted - found, axis=0).sum())

    return min(candidates, key=misfit)


def _shift(a: Side, b: Side, first: Sample, second: Sample) -> Array:
    """Return what takes the positions of `a` to those of `b`, or refuse clouds that lie apart."""
    boxes = [
        trimmed(each.subject.position, _STRAYS) + each.usual_reach * np.array([[-1], [1]])
        for each in (first, second)
    ]

    def overlap(shift: Array) -> bool:
        return bool(
            ((boxes[0][0] + shift <= boxes[1][1]) & (boxes[0][1] + shift >= boxes[1][0])).all()
        )

    names = a.path or "the first cloud", b.path or "the second cloud"
    shift: Array = origin_of(a.cloud) - origin_of(b.cloud)
    if overlap(shift):
        return shift
    if None in (a.cloud.origin, b.cloud.origin) and overlap(np.zeros(3)):
        lost, other = names if a.cloud.origin is None else names[::-1]
        warn(f"There is no origin in {lost}, so it was given that of {other}.")
        return np.zeros(3)
    spans = [
        " to ".join(map(point_text, corners))
        for corners in (boxes[0] + origin_of(a.cloud), boxes[1] + origin_of(b.cloud))
    ]
    raise SplatflowError(
        f"The clouds do not overlap: {names[0]} spans {spans[0]}, and {names[1]} spans {spans[1]}. "
        "Move one onto the other first, with convert --translate."
    )
