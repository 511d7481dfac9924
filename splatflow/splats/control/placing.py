"""`georeference`: move a scan to where its control points were surveyed."""

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from splatflow.core import progress
from splatflow.core.arguments import number
from splatflow.core.errors import SplatflowError, warn
from splatflow.core.resources import Resources
from splatflow.core.tokens import token
from splatflow.engine.job import Job
from splatflow.engine.plan import Plan, PlanContext
from splatflow.engine.workspace.workspace import Workspace
from splatflow.formats.splat_values import Array
from splatflow.place.axes import checked_axis, direction_of
from splatflow.place.crs import checked_crs
from splatflow.place.tangent import TangentRoute
from splatflow.splats.cloud import Cloud
from splatflow.splats.control.fit import SWAPPED, ControlFit
from splatflow.splats.control.points import ControlPoints, read_table
from splatflow.splats.datasets import from_dataset, on_datasets
from splatflow.splats.edits.motion import Motion
from splatflow.splats.edits.reprojection import Reprojection
from splatflow.splats.edits.transforms import LONGEST_SHIFT
from splatflow.splats.edits.turning import in_world_axes
from splatflow.splats.frames import frame_of, labelled, up_direction
from splatflow.splats.scene.sample import sampled_names
from splatflow.splats.scene.survey import Scene, surveying
from splatflow.storage.address import PathLike
from splatflow.storage.location import Location

if TYPE_CHECKING:
    import xarray as xr

# Cosines from the vertical. A stated axis may be 55 degrees from up, and a camera's is vaguer.
_UPRIGHT, _LEVEL = 0.2, 0.7


@on_datasets
def georeference(
    cloud: Cloud,
    control_points: PathLike,
    *,
    crs: str | None = None,
    cameras: PathLike | None = None,
    max_residual: float | None = None,
    up: str | None = None,
    resources: Resources | None = None,
) -> Cloud | Job[Cloud]:
    """Scale, turn and shift a scan to where its control points were surveyed. Lazy.

    The similarity is fitted in true metres, and each splat then goes onto the map. Points in a
    line, a mirrored fit and a blunder are refused. `fit_control_points` gives the residuals.

    Args:
        control_points: A CSV with the columns x, y and z, in this cloud's world coordinates, and
            easting, northing and height. Longitude and latitude may stand for the map's two.
        crs: That of the points and of the result; by default the cloud's own. With none, the points
            are on a flat grid of the site's own, in metres.
        cameras: A COLMAP model, transforms.json or cameras.json. It gives x, y and z to the rows
            that have a photo's name instead, and shows which way is up.
        max_residual: The metres by which a point may be off. By default 0.02 times the root of the
            points' width in metres, and at least 0.15 in a CRS. Photos get far more.
        up: The axis that is nearest to up now. Points in one plane fit a mirror image too, and
            this tells the two apart. Without it the cameras do, or a survey that this call makes.
        resources: The memory, workers and scratch for that survey.

    >>> rows = ["x,y,z,easting,northing,height", "0,0,0,691000,5335000,520",
    ...         "50,0,0,691100,5335000,520", "0,50,0,691000,5335100,520"]
    >>> with open("gcp.csv", "w") as file:
    ...     print(*rows, sep="\\n", file=file)
    >>> scan = splatflow.open_cloud("scan.ply")
    >>> splatflow.georeference(scan, "gcp.csv", crs="EPSG:32632", up="z").attrs["crs"]
    'EPSG:32632'
    """
    stated = None if up is None else direction_of(checked_axis(up))
    if cloud.is_made_up or (frame_of(cloud).crs and not cloud.has_known_place):
        read_table(Location.of(control_points))
        return labelled(cloud, crs=checked_crs(crs)) if crs else cloud
    cloud, fit = _fitted(cloud, control_points, crs, cameras, max_residual)
    fit.check()
    progress.note_once(fit.text())
    placed = _placed(cloud, fit)
    if fit.shows_no_mirror:
        return placed
    if stated is not None or (stated := up_direction(cloud)) is not None:
        _check_upright(fit, stated, "the axis that is said to be up")
    elif photos := fit.points.cameras:
        # A photo is taken upright, or else looks down.
        down = sum(photo.axes[1] + photo.axes[2] for photo in photos)
        _check_upright(fit, -np.asarray(down), "the way that its cameras look")
    else:
        return _checked_by_floor(cloud, fit, placed)
    return placed


def fit_control_points(
    cloud: "xr.Dataset",
    control_points: PathLike,
    *,
    crs: str | None = None,
    cameras: PathLike | None = None,
) -> "xr.Dataset":
    """Return the residuals of the fit that `georeference` makes, even of one that it refuses.

    Over `point`, in metres: `east`, `north` and `up` of where the point was surveyed, their length
    `residual`, and `left_out`, its distance from the fit of the others (NaN for fewer than five).
    The attributes are `rms`, the default `max_residual`, and `scale` in metres to a scan's unit.

    >>> rows = ["x,y,z,easting,northing,height", "0,0,0,10,10,0", "1,0,0,12,10,0", "0,1,0,10,12,0"]
    >>> with open("gcp.csv", "w") as file:
    ...     print(*rows, sep="\\n", file=file)
    >>> round(splatflow.fit_control_points(splatflow.open_cloud("scan.ply"), "gcp.csv").scale, 6)
    2.0
    """
    import xarray as xr

    _, fit = _fitted(from_dataset(cloud), control_points, crs, cameras, None)
    columns = *fit.residuals.T, fit.distances, fit.left_out
    names = "east", "north", "up", "residual", "left_out"
    return xr.Dataset(
        {name: ("point", values) for name, values in zip(names, columns, strict=True)},
        {"point": fit.points.names},
        {"rms": fit.rms, "scale": fit.similarity.scale, "max_residual": fit.limit},
    )


def _fitted(
    cloud: Cloud, file: PathLike, crs: str | None, cameras: PathLike | None, limit: float | None
) -> tuple[Cloud, ControlFit]:
    """Return the cloud in the Cartesian frame from which the fit starts, and that fit."""
    limit = None if limit is None else number("max_residual", limit, positive=True)
    own, origin = frame_of(cloud).crs, np.array(cloud.origin or (0.0, 0.0, 0.0))
    target = checked_crs(crs or own) if crs or own else None
    points = ControlPoints.read(file, target, cameras)
    # A cloud near zero is not yet on its map, and so the map says nothing of its up.
    if not own or abs(origin).max() <= LONGEST_SHIFT:
        return labelled(cloud, crs=None), ControlFit(points, limit)
    route = TangentRoute(checked_crs(own, "cloud's CRS"), tuple(origin.tolist()))
    if not (abs(scanned := route(points.scanned)) < 100 * LONGEST_SHIFT).all():
        raise SplatflowError(
            f"The scan is in {own:.60} already, so x, y and z in {points.file} must be in that "
            f"too, near ({', '.join(f'{at:,.0f}' for at in origin)})."
        )
    level = Reprojection.along(route, origin).of_cloud(in_world_axes(cloud))
    return labelled(level, crs=None, up="z"), ControlFit(replace(points, scanned=scanned), limit)


def _placed(cloud: Cloud, fit: ControlFit) -> Cloud:
    (turn, scale, _), crs, centre = fit.similarity, fit.points.crs, fit.points.centre
    shift = fit.similarity(np.array(cloud.origin or (0.0, 0.0, 0.0)))
    cloud = labelled(cloud, up=None if crs else "z", heading=None, position_step=None)
    if crs:
        route = TangentRoute(crs, tuple(centre.tolist())).inverse
        level = Motion(turn, scale, shift).of_cloud(cloud)
        return Reprojection.along(route, np.zeros(3)).of_cloud(level)
    origin = centre.round() * (abs(centre).max() > LONGEST_SHIFT)
    x, y, z = origin.tolist()
    moved = Motion(turn, scale, shift + centre - origin).of_cloud(cloud)
    return replace(moved, origin=(x, y, z) if origin.any() else None)


def _rise(fit: ControlFit, direction: Array) -> float:
    """Return the cosine between the map's up and where a direction of the scan comes to point."""
    return float(fit.similarity.turn[2] @ direction / (np.linalg.norm(direction) or np.nan))


def _is_level(fit: ControlFit) -> bool:
    """Whether the points' plane is about level, so that a mirrored fit turns the scan over."""
    points = fit.points.surveyed
    return bool(abs(np.linalg.svd(points - points.mean(axis=0), False)[2][2, 2]) > _LEVEL)


def _check_upright(fit: ControlFit, up: Array, evidence: str, least: float = _UPRIGHT) -> None:
    if (rise := _rise(fit, up)) < least:
        pose = "upside down" if rise < -0.5 else "on its side"
        raise SplatflowError(
            f"The points of {fit.points.file} lie in one plane, so they fit a mirror image too. By "
            f"{evidence}, this fit puts the scan {pose}. "
            f"{SWAPPED} If they are not, give the input's axis that is nearest to up as --up."
        )
    if not _is_level(fit):
        warn(
            f"The points of {fit.points.file} lie in one steep plane, so the scan stands upright "
            "even if two columns are swapped. To rule that out, add a point well off that plane."
        )


def _checked_by_floor(cloud: Cloud, fit: ControlFit, placed: Cloud) -> Job[Cloud]:
    def check(scene: Scene) -> None:
        if not (floor := scene.evident_floor) or floor.doubt:
            raise SplatflowError(
                f"The points of {fit.points.file} lie in one plane, so they fit a mirror image "
                "too, and the scan has no clear floor to tell the two apart. Give --cameras, or "
                "the input's axis that is nearest to up as --up, or add a point off that plane."
            )
        _check_upright(fit, floor.axes[2], "its floor", _LEVEL)

    def plan(context: PlanContext) -> Plan[Cloud]:
        survey = surveying(cloud, context, None)

        def run(workspace: Workspace) -> Cloud:
            check(survey.run(workspace))
            return placed

        return Plan([survey], run)

    name = token("georeference", cloud.kept_blocks(sampled_names(cloud)).name)
    return Job(plan, identity=name, inputs=cloud.inputs, expected=lambda _: placed)
